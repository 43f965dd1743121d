"""Turn a function on tensors into a `torch.library` operator with a quick eager path."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..layout import dense_strides, slowest_first

Context = Any  # autograd's `ctx`, on which a forward pass leaves what its backward pass needs
Function = Callable[..., Any]

_LIBRARY = torch.library.Library("numbasoftmax", "DEF")
_PLAIN = Tensor, torch.nn.Parameter


def _save_nothing(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
    pass


def _refuse(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    raise RuntimeError(
        "numbasoftmax.torch has no second derivatives: use PyTorch's own function for this layer"
    )


def operator(
    fake: Function,
    save: Function = _save_nothing,
    gradients: Function = _refuse,
    *,
    recycles: bool = False,
) -> Callable[[Function], Function]:
    """Register a kernel as `torch.ops.numbasoftmax.<name>`, with its annotations as the schema.

    `fake` gives empty outputs for tracing. `save(ctx, inputs, output)` follows the kernel, and
    `gradients(ctx, dy)` turns the first output's gradient into those of the leading inputs.

    With `recycles`, an eager `save` gets a detached alias of the first input, for `is_spent`.
    It must save the second output too, through which a second derivative still finds the graph.
    """

    def register(kernel: Function) -> Function:
        name, arity = kernel.__name__.removeprefix("_"), kernel.__code__.co_argcount

        def setup(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
            ctx.set_materialize_grads(False)
            if isinstance(output, tuple):
                ctx.mark_non_differentiable(*output[1 + hasattr(ctx, "recycles") :])
            save(ctx, inputs, output)

        def forward(ctx: Context, *inputs: Any) -> Any:
            output = kernel(*inputs)
            if recycles and not torch._C._autograd._top_saved_tensors_default_hooks(True):
                ctx.recycles, inputs = True, (inputs[0].detach(), *inputs[1:])
            setup(ctx, inputs, output)
            return output

        def backward(ctx: Context, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
            leading = () if dy is None else gradients(ctx, dy)
            return *leading, *[None] * (arity - len(leading))

        schema = torch.library.infer_schema(kernel, mutates_args=(), op_name=name)
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        traced = getattr(torch.ops.numbasoftmax, name).default
        torch.library.register_fake(traced, fake, lib=_LIBRARY)
        torch.library.register_autograd(traced, backward, setup_context=setup, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        eager: Any = type(name, (torch.autograd.Function,), methods)
        # `Function.apply` adds only what `torch.func` needs, and those calls are traced.
        record = torch._C._FunctionBase.__dict__["apply"].__get__(None, eager)

        def call(*inputs: Any) -> Any:
            if torch.compiler.is_compiling():
                return traced(*inputs)
            if forward_ad._current_level >= 0:  # this refuses a tangent; the others would drop it
                return eager.apply(*inputs)
            if _is_watched(inputs[0]):
                return traced(*inputs)
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
                return record(*inputs)
            return kernel(*inputs)

        return call

    return register


def _is_watched(x: Tensor) -> bool:
    """Whether the call must go through the dispatcher, which costs more than a small kernel."""
    return bool(
        type(x) not in _PLAIN
        or x.is_meta
        or x._is_zerotensor()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def _holders(x: Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


_SOLE_HOLDER = _holders(torch.empty(1, device="cpu"))


def is_spent(ctx: Context, x: Tensor, dy: Tensor) -> bool:
    """Whether a backward pass may write over the saved `x`, since nothing can read it again.

    No other tensor may share its memory, be it the caller's or one that another layer saved.
    """
    return (
        hasattr(ctx, "recycles")
        and not (torch.compiler.is_compiling() or torch.is_grad_enabled())
        and not (_is_watched(x) or _is_watched(dy))
        and not torch._C._autograd._get_current_graph_task_keep_graph()
        and x.is_contiguous()
        and x.untyped_storage().resizable()  # or the memory is another library's
        and _holders(x) == _SOLE_HOLDER
    )


def result_like(x: Tensor, dtype: torch.dtype | None = None, shape: Any = None) -> Tensor:
    """An empty tensor with the type and strides that the library gives a result of `x`."""
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.float64)
    shape = x.shape if shape is None else shape
    if x.is_contiguous():
        return x.new_empty(shape, dtype=dtype)
    strides = dense_strides(shape, slowest_first(x.shape, x.stride()))
    return x.new_empty_strided(shape, strides, dtype=dtype)


def like_first(x: Tensor, *_: Any) -> Tensor:
    return result_like(x)


def like_second(dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    return result_like(x)
