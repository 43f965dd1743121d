"""What is computed: a function, its options, and the arrays that it reads and writes.

`LIBRARY` is the table of the library's own functions. For a formula, or any NumPy function of
rows, `problem_of` works out the same facts.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from numbasoftmax.graph.nodes import Graph
from numbasoftmax.lab.devices import Host, Shape, arithmetic, several
from numbasoftmax.ops.formula import Formula, PublicFormula

Options = tuple[tuple[str, Any], ...]  # pairs, since a problem is hashed
Parameters = Mapping[str, inspect.Parameter]

DROPOUT = 0.1  # the rate in every timed case that drops


class Operand(NamedTuple):
    """An array that is read or written. Its `kind` gives its shape, beside that of the logits:

    - "row": the same shape, or `sizes`, which broadcast to it
    - "shared": one vector for all rows
    - "number" or "index": one for each row
    - "offsets": where each sequence starts
    - "hidden" and "classifier": the two matrices of a head, whose product is the logits
    """

    name: str
    kind: str = "row"
    sizes: Shape = ()
    type: str = ""  # if it is not the kind's own; "same" is that of the logits
    values: str | tuple[float, ...] = ""  # if not random: a case of `cases._draw`, or choices

    @property
    def per_row(self) -> bool:
        return self.kind in ("number", "index")

    def dtype(self, logits: str) -> str:
        by_kind = {"index": "int64", "offsets": "int64", "number": arithmetic(logits)}
        return logits if self.type == "same" else self.type or by_kind.get(self.kind, logits)


@dataclass(frozen=True)
class Problem:
    """A function with its options. A call takes `dys`, then `arguments`, then `keywords`."""

    name: str
    arguments: tuple[Operand, ...]
    results: tuple[Operand, ...]
    function: Any = None  # a formula or a NumPy function; None for one of `LIBRARY`
    keywords: tuple[Operand, ...] = ()
    dys: tuple[Operand, ...] = ()  # the gradients of the forward results, for a backward pass
    backward: bool = False  # a formula's derived gradient
    autograd: bool = False  # both passes, through PyTorch. The results are gradients
    defaults: Options = ()  # of a formula, its own; else what the lab passes in every call
    options: Options = ()  # in place of those, and shown in a case's name

    @property
    def operands(self) -> tuple[Operand, ...]:
        return *self.dys, *self.arguments, *self.keywords

    @property
    def numbers(self) -> dict[str, Any]:
        """The keywords that are the same for every row."""
        pairs = dict(self.defaults + self.options).items()
        return {name: value for name, value in pairs if not isinstance(value, Operand)}

    @property
    def shared(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.arguments if each.kind == "shared")

    @property
    def built_in(self) -> bool:
        return self.function is None

    @property
    def is_formula(self) -> bool:
        return isinstance(self.function, Formula)

    @property
    def family(self) -> str:
        """What a variant must list among the functions that it runs."""
        return self.name if self.built_in else FORMULAS[self.backward]

    @property
    def graph(self) -> Graph:
        """A formula's forward pass, as the notebook defines it now."""
        return _graph(self.function, self.numbers)

    def split(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """An array for each operand, as the `dys`, the arguments, and the keywords by name."""
        first, last = len(self.dys), len(self.dys) + len(self.arguments)
        keywords = dict(zip((each.name for each in self.keywords), arrays[last:], strict=True))
        return list(arrays[:first]), list(arrays[first:last]), keywords

    def given(self, settings: Mapping[str, Any]) -> "Problem":
        """With those of these settings that are options of its function."""
        if self.built_in:
            known = set(OPTIONS.get(self.name, ())) | set(dict(self.defaults))
        else:
            known = {p.name for p in _parameters(self.function).values() if _is_keyword(p)}
        options = dict(self.options) | {n: value for n, value in settings.items() if n in known}
        if self.built_in:
            return library_problem(self.name, self.autograd, options)
        return problem_of(self.function, self.backward, self.shared, options)

    def in_pass(self, backward: bool) -> "Problem":
        """A formula's forward or backward pass."""
        return problem_of(self.function, backward, self.shared, dict(self.options))


FORWARD = ("softmax", "log_softmax")
BACKWARD = ("softmax_backward", "log_softmax_backward")
DROPPING = ("dropout", "softmax_dropout")
SEQUENCES = ("sequence_softmax", "sequence_softmax_backward")
LOSS = "cross_entropy_with_grad"
DIVERGENCES, SPARSE = ("kl_divergence", "js_divergence"), ("sparsemax", "entmax15")
HEADS = ("linear_cross_entropy", "linear_log_probs")
FORMULAS = ("formula", "formula_backward")

_X, _Y, _DX, _DY, _P, _Q = map(Operand, ("x", "y", "dx", "dy", "p", "q"))
_SAVED = Operand("y", values="forward")
_NUMBER, _LABELS = Operand("y", "number"), Operand("labels", "index")
_OFFSETS = Operand("offsets", "offsets")
_HEAD = Operand("hidden", "hidden"), Operand("weight", "classifier"), _LABELS
_SEED = (("seed", 1),)
_DROPS = (("p", DROPOUT), *_SEED)

# Of a loss, the gradient is the result that counts. The last three run only through autograd.
LIBRARY = {
    problem.name: problem
    for problem in (
        Problem("softmax", (_X,), (_Y,)),
        Problem("log_softmax", (_X,), (_Y,)),
        Problem("softmax_backward", (_DY, _SAVED), (_DX,)),
        Problem("log_softmax_backward", (_DY, _SAVED), (_DX,)),
        Problem("logsumexp", (_X,), (_NUMBER._replace(type="same"),)),
        Problem("dropout", (_X,), (_Y,), defaults=_DROPS),
        Problem("softmax_dropout", (_X,), (_Y,), defaults=_DROPS),
        Problem("sequence_softmax", (_X, _OFFSETS), (_Y,)),
        Problem("sequence_softmax_backward", (_DY, _SAVED, _OFFSETS), (_DX,)),
        Problem(LOSS, (_X, _LABELS), (_DX,)),
        Problem("sample", (_X,), (Operand("ids", "index"),), defaults=_SEED),
        Problem(
            "log_probs",
            (_X, _LABELS),
            (_NUMBER, Operand("entropy", "number")),
            defaults=(("return_entropy", True),),
        ),
        *(Problem(name, (_P, _Q), (_NUMBER,)) for name in DIVERGENCES),
        *(Problem(name, (_X,), (_Y,)) for name in SPARSE),
        Problem("cross_entropy", (_X, _LABELS), ()),
        Problem("linear_cross_entropy", _HEAD, ()),
        Problem("linear_log_probs", _HEAD, (_NUMBER,)),
    )
}
# The options that the lab can check, each with the value that leaves it out.
_OF_SOFTMAX = {"temperature": 1, "causal": False, "mask": None, "bias": None}
OPTIONS: dict[str, Mapping[str, Any]] = {
    **dict.fromkeys((*FORWARD, "softmax_dropout"), _OF_SOFTMAX),
    "sequence_softmax": {"temperature": 1},
    LOSS: {"weight": None, "label_smoothing": 0, "softcap": None, "z_loss": 0},
    "sample": {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "offset": 0},
}


def library_problem(name: str, autograd: bool, options: Mapping[str, Any]) -> Problem:
    """One of `LIBRARY`. An option is a number, or the `Operand` that describes an array."""
    problem = LIBRARY[name]
    usual = {**OPTIONS.get(name, {}), **dict(problem.defaults)}
    if unknown := options.keys() - usual.keys():
        raise ValueError(f"{name} has no option {min(unknown)!r}")
    chosen = {key: value for key, value in options.items() if value != usual[key]}
    arrays = tuple(value for value in chosen.values() if isinstance(value, Operand))
    problem = replace(problem, options=tuple(chosen.items()), keywords=arrays)
    if not autograd:
        return problem
    # A divergence trains its second argument, the student, on the mean: all that Liger can give.
    dy_values = "mean" if name in DIVERGENCES else ""
    learned = [each for each in problem.arguments if each not in (_P, _LABELS)]
    dys = tuple(gradient_of(each)._replace(values=dy_values) for each in problem.results)
    return replace(problem, autograd=True, dys=dys, results=tuple(map(gradient_of, learned)))


def problem_of(
    given: Any,
    backward: bool = False,
    shared: str | Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
) -> Problem:
    """Of a formula, a formula's `backward`, or a NumPy function of rows.

    `shared` names the rows that are one vector, as a layer's weights are. The options are numbers
    for its row values. A row value with no number and no default is an operand.
    """
    if not callable(given):
        raise TypeError(f"reference is {given!r}, but must be a formula or a NumPy function")
    formula, is_backward = formula_of(given)
    function, backward, options = formula or given, backward or is_backward, dict(options or {})
    name = getattr(function, "__name__", "function").strip("<>")
    if backward and not formula:
        raise ValueError(f"only a formula has a derived gradient: ns.rowwise({name})")

    parameters = _parameters(function).values()
    defaults = {
        p.name: p.default
        for p in parameters
        if _is_keyword(p) and isinstance(p.default, int | float | None)
    }
    required = [p for p in parameters if p.default is p.empty and p.name not in options]
    values = [p.name for p in required if _is_keyword(p)]
    if formula:
        graph = _graph(formula, options)
        rows, indices = (
            [graph.public[n] for n in names] for names in (graph.inputs, graph.indices)
        )
        are_rows = [result in graph.rows for result in graph.results]
    else:
        rows, indices = [p.name for p in required if p.kind < p.VAR_POSITIONAL], []
        numbers = defaults | options | dict.fromkeys(values, 1.0)
        returned = one_row(function, [np.linspace(1, 2, 64) for _ in rows], numbers)
        if any(each.shape not in ((), (1,), (64,)) for each in returned):
            raise TypeError(f"{name} must return a row, a number, or a tuple of those")
        are_rows = [each.size > 1 for each in returned]
    shared = (shared,) if isinstance(shared, str) else tuple(shared)
    if shared and not set(shared) < set(rows):
        raise ValueError(f"shared is {shared}, but must name some of {rows}, not all")

    arguments = tuple(Operand(row, "shared" if row in shared else "row") for row in rows)
    results = tuple(
        Operand(f"y{place}" if place > 1 else "y", "row" if is_row else "number")
        for place, is_row in enumerate(are_rows, 1)
    )
    return Problem(
        f"{name}_backward" if backward else name,
        arguments,
        tuple(map(gradient_of, arguments)) if backward else results,
        function,
        keywords=tuple(Operand(each, "index" if each in indices else "number") for each in values),
        dys=tuple(map(gradient_of, results)) if backward else (),
        backward=backward,
        defaults=tuple(defaults.items()),
        options=tuple(options.items()),
    )


def gradient_of(operand: Operand) -> Operand:
    return operand._replace(name=f"d{operand.name}")


@np.errstate(all="ignore")
def one_row(
    function: Callable[..., Any], rows: Sequence[Host], numbers: Mapping[str, Any]
) -> list[Host]:
    return [np.asarray(each, np.float64) for each in several(function(*rows, **numbers))]


def formula_of(given: Any) -> tuple[Formula | None, bool]:
    """The formula that this is or belongs to, if any, and whether this is its `backward`."""
    if inspect.ismethod(given) and isinstance(given.__self__, Formula):
        return given.__self__, given.__name__ == "backward"
    return given if isinstance(given, Formula) else None, False


def _parameters(function: Any) -> Parameters:
    if isinstance(function, Formula):
        own = function.signature.parameters
        if not isinstance(function, PublicFormula):
            return own
        # The public signature has the defaults. What may be left out, as a filter may, stays out.
        outer = dict(inspect.signature(function.resolve).parameters)
        outer |= {name: p for name, p in own.items() if p.default is None}
        return {name: p.replace(default=outer.get(name, p).default) for name, p in own.items()}
    if isinstance(function, np.ufunc):
        names = [f"x{k}" for k in range(function.nin)]
        return {name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names}
    return inspect.signature(function).parameters


def _is_keyword(parameter: inspect.Parameter) -> bool:
    return parameter.kind == parameter.KEYWORD_ONLY


def _graph(formula: Formula, numbers: Mapping[str, Any]) -> Graph:
    absent = [n for n, p in _parameters(formula).items() if numbers.get(n, p.default) is None]
    return formula.graph(absent=absent)
