"""Turn a function on tensors into a `torch.library` operator with a quick eager path."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..layout import dense_strides, slowest_first

Context = Any  # autograd's `ctx`, on which a forward pass leaves what its backward pass needs
Function = Callable[..., Any]

_LIBRARY = torch.library.Library("numbasoftmax", "DEF")
_PLAIN = Tensor, torch.nn.Parameter
_dual_level = torch_private.dual_level_reader()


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
    tags: Sequence[torch.Tag] = (),
) -> Callable[[Function], Function]:
    """Register a kernel as `torch.ops.numbasoftmax.<name>`, with its annotations as the schema.

    `fake` gives empty outputs for tracing. `save(ctx, inputs, output)` follows the kernel, and
    `gradients(ctx, dy)` turns the first output's gradient into those of the leading inputs.
    Exported models store the name and the schema, and rely on the layout of the results.
    """

    def register(kernel: Function) -> Function:
        arity = kernel.__code__.co_argcount
        types = list(kernel.__annotations__.values())[:arity]
        places = [i for i, given in enumerate(types) if given in (Tensor, Tensor | None)]

        def setup(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
            ctx.set_materialize_grads(False)
            if isinstance(output, tuple):
                ctx.mark_non_differentiable(*output[1:])
            save(ctx, inputs, output)

        def forward(ctx: Context, *inputs: Any) -> Any:
            output = kernel(*inputs)
            setup(ctx, inputs, output)
            return output

        def backward(ctx: Context, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
            leading = () if dy is None else gradients(ctx, dy)
            return *leading, *[None] * (arity - len(leading))

        traced = _define(kernel, "CompositeExplicitAutograd", torch.Tag.needs_exact_strides, *tags)
        torch.library.register_fake(traced, fake, lib=_LIBRARY)
        torch.library.register_autograd(traced, backward, setup_context=setup, lib=_LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        eager: Any = type(_name(kernel), (torch.autograd.Function,), methods)
        # `Function.apply` adds only what `torch.func` needs, and those calls are traced.
        record = torch_private.FunctionBase.__dict__["apply"].__get__(None, eager)

        def call(*inputs: Any) -> Any:
            if torch.compiler.is_compiling():
                return traced(*inputs)
            if _dual_level() >= 0:  # this refuses a tangent; the others would drop it
                return eager.apply(*inputs)
            if is_watched():
                return traced(*inputs)
            differentiable = False
            for place in places:
                if (tensor := inputs[place]) is not None:
                    if not is_plain(tensor):
                        return traced(*inputs)
                    differentiable |= tensor.requires_grad
            if differentiable and torch.is_grad_enabled():
                return record(*inputs)
            return kernel(*inputs)

        return call

    return register


def composite(function: Function) -> Function:
    """Register a function made of other operators. Autograd and the compiler see those instead."""
    traced = _define(function, "CompositeImplicitAutograd")
    return lambda *inputs: (traced if torch.compiler.is_compiling() else function)(*inputs)


def _name(function: Function) -> str:
    return function.__name__.removeprefix("_")


def _define(function: Function, dispatch_key: str, *tags: torch.Tag) -> Any:
    name = _name(function)
    schema = torch.library.infer_schema(function, mutates_args=(), op_name=name)
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, function, dispatch_key)
    return getattr(torch.ops.numbasoftmax, name).default


def is_watched() -> bool:
    """Whether every call must go through the dispatcher, which costs more than a small kernel."""
    return bool(
        torch_private.dispatch_modes()
        or torch_private.transforms_active()
        or torch.jit.is_tracing()
    )


def is_plain(x: Tensor) -> bool:
    """Whether a kernel can read `x` as it is. The dispatcher unwraps or fills the others."""
    return type(x) in _PLAIN and not x.is_meta and not torch_private.is_zero_tensor(x)


def result_type(x: Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.float64)


def result_like(x: Tensor, dtype: torch.dtype | None = None, shape: Any = None) -> Tensor:
    """An empty tensor with the type and strides that the library gives a result of `x`."""
    dtype, shape = result_type(x, dtype), x.shape if shape is None else shape
    if x.is_contiguous():
        return x.new_empty(shape, dtype=dtype)
    strides = dense_strides(shape, slowest_first(x.shape, x.stride()))
    return x.new_empty_strided(shape, strides, dtype=dtype)


def contiguous_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty tensor with the type and strides that PyTorch gives a softmax of `x`."""
    return x.new_empty(x.shape, dtype=result_type(x, dtype))


def contiguous_out(x: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
    """The `out` that makes a result contiguous. None is quicker, where it does the same."""
    return None if x.is_contiguous() else contiguous_like(x, dtype)


def contiguous_first(x: Tensor, *_: Any) -> Tensor:
    return contiguous_like(x)


def like_first(x: Tensor, *_: Any) -> Tensor:
    return result_like(x)


def like_second(dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    return result_like(x)
