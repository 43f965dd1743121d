"""`rowwise`: a user's formula, with autograd."""

import functools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..graph.mistakes import NeedsConstants
from ..graph.tracing import Value
from ..launcher import example
from ..ops.arguments import Axis, sequence_axis
from ..ops.formula import Formula, Placeholder
from ..tracebacks import shorten
from ._autograd import evaluate
from ._operands import as_operand
from ._operators import constant, eager, needs_real
from ._programs import Names, text_of

# A program; whether it gives a tuple; the names of its operands; its rows; and its row values.
Bound = tuple[str, bool, Names, tuple[Any, ...], tuple[Any, ...]]


class TorchFormula(Formula):
    """What `rowwise` makes. Call it on tensors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._source = function
        _formulas[id(self)] = self

    def __reduce__(self) -> Any:
        found = super().__reduce__()
        return found if isinstance(found, str) else (TorchFormula, (self._source,))

    def __call__(self, /, *rows: Any, **options: Any) -> Any:
        """The options are the formula's row values, and `dim=-1, keepdim=False, mask=None,
        lengths=None, causal=False, offsets=None, dtype=None`."""
        for each in (*rows, *options.values()):
            if type(each) is Value:
                return Formula.__call__(self, *rows, **options)
        if torch.compiler.is_dynamo_compiling():
            return call_formula(self, *rows, **options)
        try:
            return call_formula(self, *rows, **options)
        except Exception as error:  # which may be a mistake in the formula
            shorten(error)
            raise


def rowwise(function: Callable[..., Any]) -> Any:
    """`numbasoftmax.rowwise`, differentiable in each row and row value. It takes a formula too."""
    if torch.compiler.is_dynamo_compiling():
        if isinstance(function, Formula):  # PyTorch 2.11 takes a function as a constant, not this
            function = function.function
        constant(_register, function)
        return functools.partial(call_formula, function)
    return TorchFormula(function)


def call_formula(
    formula: Any,
    /,
    *rows: Any,
    dim: Axis = -1,
    keepdim: bool = False,
    keepdims: bool = False,
    mask: Any = None,
    offsets: Any = None,
    dtype: torch.dtype | None = None,
    **values: Any,
) -> Any:
    bind = _bind_when_compiling if torch.compiler.is_dynamo_compiling() else _bind
    program, tupled, names, rows, numbers = bind(formula, rows, values)
    kept, causal = bool(keepdim or keepdims), False
    if names[-1] == "causal":  # which is part of the program, and no operand
        names, numbers, causal = names[:-1], numbers[:-1], numbers[-1]
    results = _evaluate_formula(
        program, names, rows, numbers, dim, kept, mask, offsets, dtype, causal
    )
    return tuple(results) if tupled else results[0]


@eager("program", "names", "dim", "keepdim", "causal")
def _evaluate_formula(
    program: str,
    names: Names,
    rows: tuple[Any, ...],
    values: tuple[Any, ...],
    dim: Axis,
    keepdim: bool,
    mask: Any = None,
    offsets: Any = None,
    dtype: torch.dtype | None = None,
    causal: bool | str = False,
) -> Sequence[Tensor]:
    named_rows = dict(zip(names, rows, strict=False))
    operands = formula_operands(
        named_rows, dict(zip(names[len(rows) :], values, strict=True)), dtype
    )
    operands |= {"mask": mask, "offsets": offsets}
    return evaluate(program, operands, sequence_axis(dim, offsets), keepdim, dtype, causal)


def formula_operands(
    rows: dict[str, Any], values: dict[str, Any], dtype: torch.dtype | None = None
) -> dict[str, Any]:
    """A formula's rows and row values, ready for `evaluate`."""
    for row in rows.values():
        if not isinstance(example(row), Tensor):
            needs_real(*rows.values())
            rows = _with_tensors(rows, dtype)
            break
    if torch.compiler.is_dynamo_compiling():
        first = next(row for row in rows.values() if isinstance(row, Tensor))
        values = {name: _unfrozen(value, first) for name, value in values.items()}
    return rows | values


def _with_tensors(rows: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """Python's floats have no type of their own, so a list of them takes that of the arithmetic.

    A number stays one, unless no row is a tensor.
    """
    made = {name: as_operand(name, row) for name, row in rows.items()}
    lists = [name for name, row in rows.items() if isinstance(row, list | tuple)]
    typed = [
        row.dtype for name, row in made.items() if isinstance(row, Tensor) and name not in lists
    ]
    if torch.float64 not in (dtype, *typed):
        made |= {name: made[name].float() for name in lists if made[name].is_floating_point()}
    if not typed and not lists:
        return {name: torch.tensor(row, dtype=torch.float64) for name, row in made.items()}
    return made


def _unfrozen(value: Any, like: Tensor) -> Any:
    """A float that the compiler has seen change, as a tensor. An operator would freeze it."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if isinstance(value, float) and not has_static_value(value):
        return like.new_ones((), dtype=torch.float64) * value
    return value


def _bind(formula: Callable[..., Any], rows: Sequence[Any], values: dict[str, Any]) -> Bound:
    """Match a call's arguments to the formula's, which is recorded again if it has changed."""
    if not isinstance(formula, Formula):  # the compiler broke its graph after `rowwise`
        formula = _formulas.get(id(formula)) or Formula(formula)
    lengths, causal = formula.take_limits(values)
    graph, rows, values = formula.bind(rows, values)
    if lengths is not None:
        values["lengths"] = lengths
    if causal is not False:
        values["causal"] = causal
    names = (*graph.inputs, *values)
    return text_of(graph), graph.tupled, names, tuple(rows), tuple(values.values())


torch_private.hide_from_compiler([_bind])

# `torch.compile` cannot trace `_bind`, which runs the user's function on stand-ins. Nor may it take
# the answer for a constant: the function may read a variable that changes later.
#
# But when compiled code reads an attribute of a module, the compiler just fetches the value, and
# fetches it again before every call to see whether it must recompile. So compiled code asks for
# `_bind` by reading an attribute of this module, whose name spells the call:
#
#     norm(x, gain, eps=None)  reads  formula_<id>__and__float32_0__and__float32_1__and__none_eps
#
# and the module's `__getattr__` answers.

_formulas: weakref.WeakValueDictionary[int, Formula] = weakref.WeakValueDictionary()
_THIS_MODULE = sys.modules[__name__]
_SEPARATOR = "__and__"


def _register(function: Callable[..., Any]) -> None:
    """Give a formula to a function that `rowwise` met in compiled code. The function keeps it."""
    if id(function) not in _formulas:
        _formulas[id(function)] = vars(function)["_numbasoftmax_formula"] = Formula(function)


def _bind_when_compiling(formula: Any, rows: Sequence[Any], values: dict[str, Any]) -> Bound:
    given = {str(place): row for place, row in enumerate(rows)} | values
    states = {key: _state_of(key, each) for key, each in given.items()}
    while True:
        words = [f"{state}_{key}" for key, state in states.items()]
        answer = getattr(_THIS_MODULE, _SEPARATOR.join([f"formula_{id(formula)}", *words]))
        if not isinstance(answer, str):
            break
        # The graph depends on this argument's value, as on a `k`, so the compiler must fix it.
        states[answer] = f"is{operator.index(given[answer])}"
    # The answer has a key of `given` in place of each argument, and defaults as they are.
    rows, numbers = (
        tuple([given[each] if isinstance(each, str) else each for each in group])
        for group in answer[3:]
    )
    return answer[0], answer[1], answer[2], rows, numbers


def _state_of(key: str, argument: Any) -> str:
    """All that a formula's graph depends on, of an argument: its type, or that it is None."""
    if argument is None:
        return "none"
    operand = None if isinstance(argument, str) else as_operand(key, argument)
    if isinstance(operand, Tensor):
        return str(operand.dtype).removeprefix("torch.").replace("_", "")
    if isinstance(operand, int | torch.SymInt):
        return "flag" if type(operand) is bool else "int"
    return "given"


def _argument(state: str, key: str) -> Placeholder | int | None:
    if state.startswith("is"):
        return int(state.removeprefix("is"))
    return None if state == "none" else Placeholder(key, "" if state == "given" else state)


def __getattr__(attribute: str) -> Bound | str:
    first, *words = attribute.split(_SEPARATOR)
    identity = first.removeprefix("formula_")
    if not identity.isdigit() or int(identity) not in _formulas:
        raise AttributeError(f"module {__name__!r} has no attribute {attribute!r}")
    states = (word.split("_", 1) for word in words)
    keys = {key: _argument(state, key) for state, key in states}
    rows = [keys.pop(key) for key in list(keys) if key.isdigit()]
    try:
        text, tupled, names, *groups = _bind(_formulas[int(identity)], rows, keys)
    except NeedsConstants as needed:
        return str(needed.args[0])
    rows_, values = (tuple(x.key if type(x) is Placeholder else x for x in each) for each in groups)
    return text, tupled, names, rows_, values
