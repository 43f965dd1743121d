"""Every private name of PyTorch that the package uses, with the reason why no public one will do.

Each is an attribute of this module, found on first use, so importing this does not import PyTorch.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

NAMES = {
    # The public ways take longer than a small kernel does.
    "raw_stream": "torch._C:_cuda_getCurrentRawStream",  # only in builds for CUDA
    "current_device": "torch._C:_cuda_getDevice",  # likewise
    "empty_strided_cpu": "torch._C:_dynamo.guards._empty_strided_cpu",  # as Inductor allocates
    "empty_strided_cuda": "torch._C:_dynamo.guards._empty_strided_cuda",
    "FunctionBase": "torch._C:_FunctionBase",
    "dual_level": "torch.autograd.forward_ad:_current_level",
    "is_tracing": "torch._C:_is_tracing",
    # So that an operator can have our own autograd function, as `register_autograd` gives it one.
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    # Whether a call has to go through the dispatcher.
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "transforms_active": "torch._C:_are_functorch_transforms_active",
    # Whether a backward pass may overwrite a saved tensor.
    "keeps_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "view_base": "torch:Tensor._base",
    # A tensor with no memory, which must notice writes to its sources, and autograd functions.
    "wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "without_subclasses": "torch._C:DisableTorchFunctionSubclass",
    "compile_context": "torch._guards:CompileContext.try_get",
    "forbid_address": "torch._C:_set_throw_on_mutable_data_ptr",
    "translator": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "version": "torch:Tensor._version",
    "forward_mode_enabled": "torch._C:_is_fwd_grad_enabled",
    # The only collectives that the compiler keeps in order, and a group by its name.
    "all_reduce": "torch:ops._c10d_functional.all_reduce.default",
    "wait": "torch:ops._c10d_functional.wait_tensor.default",
    "group_named": "torch.distributed.distributed_c10d:_resolve_process_group",
    # Whether the compiler may run a forward operation again in the backward pass.
    "memory_budget": "torch._functorch.config:activation_memory_budget",
    # `torch.compiler.disable` needs PyTorch at import, and wraps every call.
    "set_frame_strategy": "torch._C:_dynamo.eval_frame.set_code_exec_strategy",
    "FrameStrategy": "torch._C:_dynamo.eval_frame._FrameExecStrategy",
    "skip_frame": "torch._C:_dynamo.eval_frame._FrameAction.SKIP",
    # PyTorch's own backward kernels, for the benchmark.
    "softmax_backward": "torch:_softmax_backward_data",
    "log_softmax_backward": "torch:_log_softmax_backward_data",
}


def find(name: str) -> Any:
    """The present value of one of `NAMES`."""
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"numbasoftmax needs {NAMES[name].replace(':', '.')}, which this PyTorch does not have"
        ) from error


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, find(name))


def dual_level_reader() -> Callable[[], int]:
    """A quick way to read the level of forward-mode AD, which is -1 while it is off."""
    find("dual_level")
    forward_ad = sys.modules["torch.autograd.forward_ad"]
    return lambda: forward_ad._current_level


def hide_from_compiler(functions: Iterable[Any]) -> None:
    """Make `torch.compile` break its graph at these functions, and run them as they are.

    The marks cost a call nothing. One needs PyTorch, so it may have to wait for its import.
    """
    functions = list(functions)
    for function in functions:
        function._torchdynamo_disable = True  # a caller's graph does not take it in

    def skip_frames() -> None:  # nor does it, or anything that it calls, get a graph of its own
        with suppress(ImportError):  # a name that moved must not break anyone's import
            skip = find("skip_frame")
            for function in functions:
                find("set_frame_strategy")(function.__code__, find("FrameStrategy")(skip, skip))

    def find_spec(name: str, *_: Any) -> None:
        if name == "torch._dynamo":
            skip_frames()

    if "torch._C" in sys.modules:
        skip_frames()
    else:
        sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))
