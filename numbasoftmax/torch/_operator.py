"""Turn a function on tensors into a `torch.library` operator with a quick eager path."""

import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..layout import dense_strides, slowest_first
from ._replay import replaying

Context = Any  # autograd's `ctx`, on which a forward pass leaves what its backward pass needs
Function = Callable[..., Any]

LIBRARY = torch.library.Library("numbasoftmax", "DEF")
_PLAIN = Tensor, torch.nn.Parameter
_dual_level = torch_private.dual_level_reader()


def _save_nothing(ctx: Context, inputs: Sequence[Any], output: Any) -> None:
    pass


def _refuse(ctx: Context, dy: Tensor) -> Sequence[Tensor]:
    raise RuntimeError(
        "this function has no second derivatives: use PyTorch's own function for this layer"
    )


def operator(
    fake: Function,
    save: Function = _save_nothing,
    gradients: Function = _refuse,
    *,
    general: Function | None = None,
    replays: bool = False,
    tags: Sequence[torch.Tag] = (),
) -> Callable[[Function], Function]:
    """Register a kernel as `torch.ops.numbasoftmax.<name>`, with its annotations as the schema.

    `fake` gives empty outputs for tracing. `save(ctx, inputs, output)` follows the kernel, and
    `gradients(ctx, dy)` turns the first output's gradient into those of the leading inputs.
    `general` computes the same from formulas, which have all of autograd. It serves `torch.func`
    and forward mode, and every derivative if there are no `gradients`.
    A kernel that `replays` must do nothing but run the library's kernels.
    Exported models store the name and the schema, and rely on the layout of the results.
    """

    def register(kernel: Function) -> Function:
        types = [each.annotation for each in inspect.signature(kernel).parameters.values()]
        places = [i for i, kind in enumerate(types) if kind in (Tensor, Tensor | None)]
        arity, given, kernel = len(types), kernel, replaying(kernel, places) if replays else kernel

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

        traced = define(kernel, "CompositeExplicitAutograd", torch.Tag.needs_exact_strides, *tags)
        torch.library.register_fake(traced, fake, lib=LIBRARY)
        torch.library.register_autograd(traced, backward, setup_context=setup, lib=LIBRARY)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        eager: Any = type(_name(kernel), (torch.autograd.Function,), methods)
        record = general if general and gradients is _refuse else recorder(eager)

        def call(*inputs: Any) -> Any:
            if is_transformed():  # `eager` refuses a tangent, which `traced` would drop
                return (general or (eager.apply if _dual_level() >= 0 else traced))(*inputs)
            tensors = [tensor for place in places if (tensor := inputs[place]) is not None]
            direct = not is_watched() and are_plain(tensors)
            if torch.is_grad_enabled() and (direct or record is general):
                for tensor in tensors:
                    if tensor.requires_grad:
                        return record(*inputs)
            return (kernel if direct else traced)(*inputs)

        call.kernel = given  # type: ignore[attr-defined]
        return call

    return register


def flattened(kernel: Function) -> Function:
    """A kernel whose first argument is a named tuple, as one that takes each of its fields."""
    signature = inspect.signature(kernel)
    first, *others = signature.parameters.values()
    kind, count = first.annotation, len(first.annotation._fields)

    @functools.wraps(kernel)
    def flat(*inputs: Any) -> Any:
        return kernel(kind._make(inputs[:count]), *inputs[count:])

    fields = inspect.signature(kind).parameters.values()
    flat.__signature__ = signature.replace(parameters=[*fields, *others])  # type: ignore[attr-defined]
    return flat


def is_differentiated() -> bool:
    """Whether a backward pass will have derivatives of its own."""
    return torch.is_grad_enabled() or is_transformed()


def gradients_of(
    general: Function, inputs: Sequence[Any], needs: Sequence[bool], dy: Tensor
) -> Any:
    """A backward pass that has all of autograd, from a forward pass that has."""

    def of_needed(*needed: Tensor) -> Tensor:
        given = iter(needed)
        return general(*(next(given) if need else x for x, need in zip_longest(inputs, needs)))

    needed = [x for x, need in zip(inputs, needs, strict=False) if need]
    found = iter(torch.func.vjp(of_needed, *needed)[1](dy))
    return [next(found) if need else None for need in needs]


def composite(function: Function) -> Function:
    """Register a function made of other operators. Autograd and the compiler see those instead."""
    traced = define(function, "CompositeImplicitAutograd")
    return lambda *inputs: (traced if torch.compiler.is_compiling() else function)(*inputs)


def _name(function: Function) -> str:
    return function.__name__.removeprefix("_")


def define(function: Function, dispatch_key: str, *tags: torch.Tag) -> Any:
    name = _name(function)
    schema = torch.library.infer_schema(function, mutates_args=(), op_name=name)
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, function, dispatch_key)
    return getattr(torch.ops.numbasoftmax, name).default


def recorder(function: Any) -> Function:
    """`function.apply`, less what only `torch.func` needs."""
    return torch_private.FunctionBase.__dict__["apply"].__get__(None, function)


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return torch_private.transforms_active() or _dual_level() >= 0


def is_watched() -> bool:
    """Whether every call must go through the dispatcher, which costs more than a small kernel."""
    return bool(
        torch.compiler.is_compiling() or torch_private.dispatch_modes() or torch.jit.is_tracing()
    )


def is_direct(tensors: Sequence[Tensor]) -> bool:
    """Whether a call may go straight to its kernel."""
    return not (is_watched() or is_transformed()) and are_plain(tensors)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can read them as they are. The dispatcher unwraps or fills the others."""
    try:
        for x in tensors:
            if type(x) not in _PLAIN or not x.data_ptr():
                return False
    except RuntimeError:  # it has no storage
        return False
    return True


def result_type(x: Tensor, dtype: torch.dtype | None = None) -> torch.dtype:
    return dtype or (x.dtype if x.is_floating_point() else torch.float64)


def row_type(logits: Tensor) -> torch.dtype:
    return torch.promote_types(result_type(logits), torch.float32)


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
