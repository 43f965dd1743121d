"""`rowwise`: a user's formula, with autograd."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..graph.tracing import Value
from ..ops.formula import Formula, sequence_axis
from . import _watched
from ._autograd import differentiable
from ._operator import result_type
from ._options import as_tensor, row_value, unfrozen


class TorchFormula(Formula):
    """What `rowwise` makes. Call it on tensors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._source = function
        _watched.watch(self)

    def __reduce__(self) -> Any:
        found = super().__reduce__()
        return found if isinstance(found, str) else (TorchFormula, (self._source,))

    def __call__(self, /, *rows: Any, **options: Any) -> Any:
        """The options are the formula's row values, and `dim=-1, keepdim=False, mask=None,
        offsets=None, dtype=None`."""
        for each in (*rows, *options.values()):
            if type(each) is Value:
                return Formula.__call__(self, *rows, **options)
        return call_formula(self, *rows, **options)


def rowwise(function: Callable[..., Any]) -> Any:
    """`numbasoftmax.rowwise`, differentiable in each row and row value. It takes a formula too."""
    if torch.compiler.is_dynamo_compiling():
        from ._compiling import watch

        if isinstance(function, Formula):  # PyTorch 2.11 takes a function as a constant, not this
            function = function.definition.function
        watch(function)
        return functools.partial(call_formula, function)
    return TorchFormula(function)


def call_formula(
    formula: Any,
    /,
    *rows: Any,
    dim: Any = -1,
    keepdim: bool = False,
    keepdims: bool = False,
    mask: Any = None,
    offsets: Any = None,
    dtype: torch.dtype | None = None,
    **values: Any,
) -> Any:
    bind = _guarded if torch.compiler.is_dynamo_compiling() else _watched.bound
    program, tupled, inputs, numbers = bind(formula, rows, values)
    operands = {name: as_tensor(row) for name, row in inputs if not isinstance(row, int | float)}
    first = next(iter(operands.values())) if operands else torch.empty((), dtype=torch.float64)
    for name, row in inputs:
        if name not in operands:  # a number broadcasts, and widens nothing
            operands[name] = first.new_full((), row, dtype=result_type(first))
    for name, value in numbers:
        operands[name] = row_value(unfrozen(value, first), first)
    operands |= {"mask": as_tensor(mask), "offsets": as_tensor(offsets)}
    dim = sequence_axis(dim, offsets)
    results = differentiable(program, operands, dim, bool(keepdim or keepdims), dtype)
    return tuple(results) if tupled else results[0]


def _guarded(formula: Any, rows: Any, values: dict[str, Any]) -> tuple[Any, ...]:
    """`_watched.bound`, for the compiler."""
    given = {str(place): row for place, row in enumerate(rows)} | values
    words = [("_" if each is None else "a") + word for word, each in given.items()]
    program, tupled, *groups = getattr(_watched, "__and__".join([f"formula_{id(formula)}", *words]))
    filled = [[(n, given[w] if isinstance(w, str) else w) for n, w in group] for group in groups]
    return program, tupled, *filled
