"""Defining `torch.ops.numbasoftmax` operators, and telling when a call must go through one.

PyTorch's dispatcher costs more than a small kernel, so an eager call on plain tensors avoids it.
Exported models store an operator's name and schema, and rely on the layout of its results.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import torch_private
from ..graph.tracing import Value
from ..launcher import STAND_INS, example, launcher_of
from ..layout import dense_strides, slowest_first
from ..ops.dispatch import Unplanned, launched
from ..ops.inside import called_by_torch_name

Context = Any  # autograd's `ctx`, on which a forward pass leaves what its backward pass needs
Function = Callable[..., Any]
Body = TypeVar("Body", bound=Function)

LIBRARY = torch.library.Library("numbasoftmax", "DEF")
PLAIN = Tensor, torch.nn.Parameter
NUMBERS = float, int, bool, torch.SymInt, torch.SymFloat

# Every eager call asks these, so each is looked up once.
_is_dynamo_compiling, _is_tracing = torch.compiler.is_dynamo_compiling, torch_private.is_tracing
_dispatch_modes, _transforms_active = torch_private.dispatch_modes, torch_private.transforms_active
_dual_level, _is_autocast_enabled = torch_private.dual_level_reader(), torch.is_autocast_enabled


def operator(fake: Function, *tags: torch.Tag) -> Callable[[Function], Any]:
    """Make a function an operator that the compiler calls as it is. `fake` gives empty results."""

    def register(kernel: Function) -> Any:
        made = _define(kernel, "CompositeExplicitAutograd", torch.Tag.needs_exact_strides, *tags)
        torch.library.register_fake(made, fake, lib=LIBRARY)
        return made

    return register


def composite(function: Function) -> Function:
    """Make a function of other operators one step of an exported model.

    It runs anew for that model's real inputs. Autograd and the compiler see the operators inside.
    """
    made = _define(function, "CompositeImplicitAutograd")
    return lambda *inputs: (made if torch.compiler.is_compiling() else function)(*inputs)


def _define(function: Function, dispatch_key: str, *tags: torch.Tag) -> Any:
    """The schema comes from the annotations, and the name is the function's less its underscore."""
    name = function.__name__.removeprefix("_")
    schema = torch.library.infer_schema(function, mutates_args=(), op_name=name)
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    LIBRARY.impl(name, function, dispatch_key)
    return getattr(torch.ops.numbasoftmax, name).default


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


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work."""
    return _transforms_active() or _dual_level() >= 0


def is_differentiated() -> bool:
    """Whether a backward pass will have derivatives of its own."""
    return torch.is_grad_enabled() or is_transformed()


def eager_mode() -> bool | None:
    """Whether autocast is on; or None if a compiler, tracer, mode or transform must see a call."""
    if (
        _is_dynamo_compiling()
        or _dispatch_modes()
        or _transforms_active()
        or _is_tracing()
        or _dual_level() >= 0
    ):
        return None
    return _is_autocast_enabled()


def eager(*static: str, setting: Callable[[], Hashable] = eager_mode) -> Callable[[Body], Body]:
    """`launched`, for a function that calls `evaluate`: a warm eager call runs none of its lines.

    The body gets stand-ins only where every argument is a plain tensor or a Python number. It reads
    a tensor's type or device from its `example`.
    """

    def decorate(body: Any) -> Any:
        @functools.wraps(body)
        def checked(*given: Any, **named: Any) -> Any:
            if not _is_dynamo_compiling():
                if any(type(each) is Value for each in (*given, *named.values())):
                    return called_by_torch_name(body, given, named)
                if not all(map(_is_plain, (*given, *named.values()))):
                    raise Unplanned
            return body(*given, **named)

        return launched(*static, setting=setting)(checked)

    return decorate


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    if type(value) not in STAND_INS or value.late:
        return True
    return type(value.example) in NUMBERS or is_direct([value.example])


def constant(function: Function, *arguments: Any) -> Any:
    """`function(*arguments)`, which the compiler runs and does not trace."""
    if not torch.compiler.is_dynamo_compiling():
        return function(*arguments)
    from ._compiling import call_while_tracing

    return call_while_tracing(function, *arguments)


def is_distributed(x: Any) -> bool:
    """Whether it is a `DTensor`, whose module is slow to import."""
    return type(x).__name__ == "DTensor"


def needs_real(*values: Any) -> None:
    """In an `eager` function: what follows is more than launches, so it cannot run on stand-ins."""
    if not _is_dynamo_compiling() and launcher_of(values):
        raise Unplanned


def is_direct(tensors: Iterable[Tensor]) -> bool:
    """Whether kernels may work on these tensors now. The dispatcher unwraps or fills others."""
    try:
        return eager_mode() is not None and all(type(x) in PLAIN and x.data_ptr() for x in tensors)
    except RuntimeError:  # one has no storage
        return False


def is_last_pass(*tensors: Tensor | None) -> bool:
    """Whether a backward pass on these tensors may overwrite what the forward pass saved."""
    needs_real(*tensors)
    return is_direct(x for x in tensors if x is not None) and not torch_private.keeps_graph()


def is_learned(x: object) -> bool:
    return isinstance(real := example(x), Tensor) and real.requires_grad


def result_type(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.float64


def row_type(x: Tensor) -> torch.dtype:
    """The type of the arithmetic on `x`, and of a result that is one number a row."""
    return torch.promote_types(result_type(x), torch.float32)


def result_like(
    x: Tensor, dtype: torch.dtype | None = None, shape: Sequence[int] | None = None
) -> Tensor:
    """An empty tensor whose axes lie in memory in the order of those of `x`."""
    dtype, sizes = dtype or result_type(x), tuple(x.shape if shape is None else shape)
    if x.is_contiguous():
        return x.new_empty(sizes, dtype=dtype)
    strides = dense_strides(sizes, slowest_first(x.shape, x.stride()))
    return x.new_empty_strided(sizes, strides, dtype=dtype)
