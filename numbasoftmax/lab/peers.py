"""Other libraries, each called in the fastest way that it offers. `PEERS` is the table."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import inf, prod
from typing import Any

import numpy as np

from numbasoftmax import torch_private
from numbasoftmax.cpu.runtime.threads import most_threads
from numbasoftmax.lab import examples
from numbasoftmax.lab.cases import DROPOUT, FORMULAS, Case, Inputs, offsets
from numbasoftmax.lab.contenders import (
    BACKWARD,
    DROPPING,
    FORWARD,
    LOSS,
    SEQUENCES,
    TRAINED,
    Contender,
    Skip,
    gradient,
    tensors,
)
from numbasoftmax.lab.devices import Call, as_tensor

MOST_LOOPED = 4096  # sequences; a loop over millions would take most of a minute
MOST_PADDED = 4  # times the elements

_latest: dict[Hashable, Callable[..., Any]] = {}  # what `compiled` made last


def _torch_function(case: Case) -> Callable[..., Any]:
    """The case as a PyTorch user writes it: a function of `x`, and of `dy` or the labels."""
    import torch
    from torch.nn import functional

    if case.problem:
        if not case.problem.is_formula:
            raise Skip("it is made from a formula, and the reference is a NumPy function")
        from numbasoftmax.lab.translation import translate

        return translate(case.problem, case.shape, case.dtype, case.axis)
    name, axis, causal, width = case.operation, case.axis, case.causal, case.width
    if name.startswith("cross_entropy"):
        return lambda x, labels: functional.cross_entropy(x, labels)
    if name == "dropout":
        return lambda x: functional.dropout(x, DROPOUT)
    if case.backward:
        backward = getattr(torch.ops.aten, f"_{name}_data").default
        return lambda y, dy: backward(dy, y, axis, y.dtype)
    drops, temperature = name == "softmax_dropout", case.temperature
    forward = getattr(torch, name.removesuffix("_dropout"))

    def function(x: Any) -> Any:
        if temperature != 1:
            x = x / temperature
        if causal:
            place = torch.arange(width, device=x.device)
            x = x.masked_fill(place > place[:, None], -inf)
        y = forward(x, axis)
        return functional.dropout(y, DROPOUT) if drops else y

    return function


def _bind(function: Callable[..., Any], inputs: Inputs) -> Call:
    if inputs.operands:
        return partial(function, *tensors(inputs))
    x = as_tensor(inputs.x)
    if inputs.labels is not None:
        labels = as_tensor(inputs.labels)
        return gradient(lambda logits: function(logits, labels), inputs)
    if inputs.case.autograd:
        return gradient(function, inputs)
    return partial(function, x) if inputs.dy is None else partial(function, x, as_tensor(inputs.dy))


def _eager(inputs: Inputs) -> Call:
    import torch

    case, x = inputs.case, as_tensor(inputs.x)
    if case.out and case.backward:
        into = {"grad_input" if case.operation == BACKWARD[0] else "out": as_tensor(inputs.out)}
        backward = getattr(torch_private, case.operation)
        return partial(backward, as_tensor(inputs.dy), x, case.axis, x.dtype, **into)
    if case.family in FORWARD and case.plain and not case.autograd:
        into = {"out": as_tensor(inputs.out)} if case.out else {}
        return partial(getattr(torch, case.operation), x, case.axis, **into)
    return _bind(_torch_function(case), inputs)


def compiled(function: Callable[..., Any], key: Hashable) -> Callable[..., Any]:
    """`torch.compile` of a function. Calls in a row with one key share it: a case's buffers do."""
    import torch

    if key not in _latest:
        torch.compiler.reset()  # or it would stop compiling after eight shapes of one function
        options: dict[str, Any] = {
            "compile_threads": 1,  # one kernel does not repay a pool of processes
            "autotune_local_cache": False,  # a choice made on a busy GPU must not be kept
        }
        _latest.clear()
        _latest[key] = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    return _latest[key]


def _compiled(inputs: Inputs) -> Call:
    """A formula's graph is part of the key, since a later cell may change what it computes."""
    case = inputs.case
    key = case, case.problem and case.problem.graph
    return _bind(compiled(_torch_function(case), key), inputs)


def _eager_formula(inputs: Inputs) -> Call:
    """As `_eager`, but with the kernels that PyTorch has for the two norms among the examples."""
    import torch

    problem = inputs.case.problem
    if not (problem and problem.function in (examples.rms_norm, examples.layer_norm)):
        return _eager(inputs)
    dys, rows, values = problem.split(tensors(inputs))
    if [row.kind for row in problem.rows] != ["row", *["shared"] * (len(rows) - 1)]:
        return _eager(inputs)
    norm = getattr(torch.nn.functional, problem.function.__name__)
    x, *weights = leaves = [row.detach().requires_grad_(problem.backward) for row in rows]
    forward = partial(norm, x, x.shape[-1:], *weights, eps=values["eps"])
    return (lambda: torch.autograd.grad(forward(), leaves, dys)) if dys else forward


def _cudnn(inputs: Inputs) -> Call:
    from numbasoftmax.lab import cudnn

    case, x = inputs.case, inputs.x
    if not case.plain:
        raise Skip("it takes no mask or temperature")
    arrays = (x, inputs.dy) if case.backward else (x,)
    log = case.operation.startswith("log")
    return partial(cudnn.softmax, *arrays, out=x.new_empty(x.shape), axis=case.axis, log=log)


def _liger(inputs: Inputs) -> Call:
    from liger_kernel.ops import cross_entropy, softmax

    case, x = inputs.case, inputs.x
    if case.axis != -1 or not case.plain or case.dtype == "float64":
        raise Skip("it computes in float32, along the last axis, with no mask or temperature")
    if case.operation in LOSS:  # the forward pass writes the gradient over the logits
        logits, options = x.clone().requires_grad_(), (None, -100, 0.0, 0.0, "mean", None, False)
        return lambda: cross_entropy.cross_entropy_forward(logits, inputs.labels, *options)[-1]
    if inputs.labels is not None:
        loss = cross_entropy.LigerCrossEntropyFunction.apply
        return gradient(
            lambda logits: loss(logits, inputs.labels, None)[0], replace(inputs, x=x.clone())
        )
    if case.autograd:
        return gradient(softmax.LigerSoftmaxFunction.apply, inputs)
    if case.backward:
        settings = softmax._softmax_forward(x[:1])[1:]
        return partial(softmax._softmax_backward, inputs.dy, x, *settings)
    return partial(softmax.LigerSoftmaxFunction.apply, x)


def _owners(inputs: Inputs) -> tuple[Any, Any]:
    """The offsets, and the sequence that each element belongs to."""
    import torch

    starts = as_tensor(inputs.offsets)
    return starts, torch.repeat_interleave(starts.diff())


def _pyg_by_index(inputs: Inputs) -> Call:
    from torch_geometric.utils import softmax

    starts, owner = _owners(inputs)
    return partial(softmax, as_tensor(inputs.x), owner, num_nodes=len(starts) - 1)


def _pyg_by_offsets(inputs: Inputs) -> Call:
    from torch_geometric.utils import softmax

    return partial(softmax, as_tensor(inputs.x), ptr=as_tensor(inputs.offsets))


def _loop(inputs: Inputs) -> Call:
    import torch

    starts, x = offsets(inputs.case), as_tensor(inputs.x)
    if starts.size > MOST_LOOPED:
        raise Skip(f"there are over {MOST_LOOPED:,} sequences")
    y = torch.empty_like(x)
    parts = [(x[start:stop], y[start:stop]) for start, stop in pairwise(starts.tolist())]

    def call() -> Any:
        for part, out in parts:
            torch.softmax(part, 0, out=out)
        return y

    return call


def _padded(inputs: Inputs) -> Call:
    import torch

    lengths, x = np.diff(offsets(inputs.case)), as_tensor(inputs.x)
    padded = (lengths.size, int(lengths.max()))
    if prod(padded) > MOST_PADDED * len(x):
        raise Skip(f"it would be over {MOST_PADDED} times the size")
    starts, owner = _owners(inputs)
    slots = owner * padded[1] + torch.arange(len(x), device=x.device) - starts[owner]

    def call() -> Any:
        table = x.new_full((*padded, *x.shape[1:]), -inf)
        table.flatten(0, 1).index_copy_(0, slots, x)
        return table.softmax(1).flatten(0, 1).index_select(0, slots)

    return call


def _reduceat(inputs: Inputs) -> Call:
    x, starts, lengths = inputs.x, inputs.offsets[:-1], np.diff(inputs.offsets)

    def call() -> Any:
        y = x - np.maximum.reduceat(x, starts).repeat(lengths, axis=0)
        np.exp(y, out=y)
        y /= np.add.reduceat(y, starts).repeat(lengths, axis=0)
        return y

    return call


def _plain_float(case: Case) -> None:
    if not case.plain or case.dtype != "float32":
        raise Skip("it is timed in float32, with no mask or temperature")


def _scipy(inputs: Inputs) -> Call:
    import scipy.special

    _plain_float(inputs.case)
    return partial(getattr(scipy.special, inputs.case.operation), inputs.x, inputs.case.axis)


def _jax(inputs: Inputs) -> Call:
    import jax

    _plain_float(inputs.case)
    function = jax.jit(partial(getattr(jax.nn, inputs.case.operation), axis=inputs.case.axis))
    x = jax.device_put(inputs.x, jax.devices("cpu")[0])
    return lambda: function(x).block_until_ready()


def _onnx(inputs: Inputs) -> Call:
    import onnxruntime
    from onnx import TensorProto, helper

    case = inputs.case
    _plain_float(case)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, case.shape) for name in "xy")
    operator = case.operation.title().replace("_", "")
    node = helper.make_node(operator, ["x"], ["y"], axis=case.axis)
    graph = helper.make_graph([node], operator, [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = most_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    if not case.out:
        return lambda: session.run(None, {"x": inputs.x})[0]
    binding = session.io_binding()
    binding.bind_cpu_input("x", inputs.x)
    binding.bind_output("y", "cpu", 0, np.float32, case.shape, inputs.out.ctypes.data)

    def call() -> Any:
        session.run_with_iobinding(binding)
        return inputs.out

    return call


_CPU, _GPU = ("cpu",), ("gpu",)
_ROWS = (*FORWARD, *BACKWARD, *DROPPING, "logsumexp")
_torch = partial(Contender, needs=("torch",))
_inductor = partial(Contender, devices=_GPU, needs=("torch", "triton"), compiles=True)
_triton = partial(Contender, devices=_GPU, needs=("torch", "liger_kernel"), compiles=True)
_pyg = partial(Contender, operations=SEQUENCES, needs=("torch", "torch_geometric"), captures=False)

PEERS = (
    _torch("PyTorch", _eager, _ROWS),
    _torch("PyTorch", _eager, LOSS, captures=False),
    _torch("PyTorch", _eager, TRAINED, autograd=True),
    _torch("PyTorch", _eager_formula, FORMULAS[:1]),
    _torch("PyTorch", _eager_formula, FORMULAS[1:], captures=False),
    _inductor("torch.compile", _compiled, _ROWS + FORMULAS),
    _torch("torch.compile", _compiled, FORMULAS, _CPU, compiles=True),
    _inductor("torch.compile", _compiled, LOSS, captures=False),
    _torch("cuDNN", _cudnn, FORWARD + BACKWARD, _GPU),
    _triton("Liger", _liger, ("softmax", "softmax_backward")),
    _triton("Liger", _liger, LOSS, captures=False),
    _triton("Liger", _liger, ("softmax", "cross_entropy"), autograd=True),
    _pyg("PyG", _pyg_by_index),
    _pyg("PyG", _pyg_by_offsets),
    _torch("PyTorch loop", _loop, SEQUENCES),
    _torch("PyTorch padded", _padded, SEQUENCES),
    Contender("NumPy reduceat", _reduceat, SEQUENCES, _CPU),
    Contender("ONNX Runtime", _onnx, FORWARD, _CPU, ("onnxruntime", "onnx")),
    Contender("JAX", _jax, FORWARD, _CPU, ("jax",)),
    Contender("SciPy", _scipy, FORWARD, _CPU, ("scipy",)),
)
