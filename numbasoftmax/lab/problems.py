"""What is computed: a function, its options, and the arrays that it reads and writes.

`LIBRARY` is the table of the library's own functions. For a formula, or any NumPy function of
rows, `problem_of` works out the same facts.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..graph.gradients import gradient
from ..graph.nodes import REDUCTIONS, Graph, ordered
from ..ops.formula import Formula, PublicFormula
from .arrays import Host, Shape, arithmetic, several

Options = tuple[tuple[str, Any], ...]  # pairs, since a problem is hashed
Parameters = Mapping[str, inspect.Parameter]

DROPOUT = 0.1  # the rate in every timed case that drops
IDS = 8  # in a formula's row of ids


class Operand(NamedTuple):
    """An array that is read or written. Its `kind` gives its shape, beside that of the logits:

    - "row": the same shape, or `sizes`, which broadcast to it
    - "short": `width` elements for each row
    - "shared": one vector for all rows
    - "number" or "index": one for each row
    - "offsets": where each sequence starts
    - "hidden" and "classifier": the two matrices of a head, whose product is the logits. They are
      `width` times as wide as the case says
    """

    name: str
    kind: str = "row"
    sizes: Shape = ()
    type: str = ""  # if it is not the kind's own; also "same" as the logits, or "wide" as a number
    values: str | tuple[float, ...] = ""  # if not random: a case of `cases._draw`, or choices
    width: int = 1

    @property
    def per_row(self) -> bool:
        return self.kind in ("number", "index")

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype("float32")

    def dtype(self, logits: str) -> str:
        by_kind = {"index": "int64", "offsets": "int64", "number": arithmetic(logits)}
        relative = {"": by_kind.get(self.kind, logits), "same": logits, "wide": arithmetic(logits)}
        return relative.get(self.type, self.type)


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
        ids = [each.name for each in self.operands if each.dtype("float32") == "int64"]
        return _graph(self.function, self.numbers, ids)

    @property
    def computed(self) -> Graph:
        """That graph; or for a backward pass, the gradient of its floats in its floats."""
        graph = self.graph
        pairs = zip(graph.inputs, self.arguments, strict=True)
        wanted = tuple(name for name, row in pairs if row.is_float)
        floats = tuple(name for name in graph.results if name not in graph.integers)
        return gradient(graph, wanted, floats) if self.backward else graph

    @property
    def narrowest(self) -> int:
        """The fewest columns that it takes: it may select `k` of them, or read `x[3]`."""
        if not self.is_formula:
            return int(self.numbers.get("k", 1)) if self.built_in else 1
        counts = [each.data.k for each in self.graph.find("top_ids")]
        return max([1, *counts, *(max(place + 1, -place) for place in self.graph.positions)])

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

    @property
    def passes(self) -> list["Problem"]:
        """A formula's forward pass, and its backward pass unless it gives only ids."""
        forward = self.in_pass(backward=False)
        has_gradient = any(result.is_float for result in forward.results)
        return [forward, self.in_pass(backward=True)] if has_gradient else [forward]

    def in_pass(self, backward: bool) -> "Problem":
        """A formula's forward or backward pass."""
        return problem_of(self.function, backward, self.shared, dict(self.options))


FORWARD = ("softmax", "log_softmax")
BACKWARD = ("softmax_backward", "log_softmax_backward")
DROPPING = ("dropout", "softmax_dropout")
SEQUENCES = ("sequence_softmax", "sequence_softmax_backward")
LOSS = "cross_entropy_with_grad"
DIVERGENCES, SPARSE = ("kl_divergence", "js_divergence"), ("sparsemax", "entmax15")
SELECTING = ("top_k", "top_log_probs")
HEADS = ("linear_cross_entropy", "linear_log_probs", "linear_kl_divergence", "linear_log_probs_at")
MODELS = ("gpt2_step", "qwen_step")
IN_NJIT = "logsumexp_in_njit"
FORMULAS = ("formula", "formula_backward")

_X, _Y, _DX, _DY, _P, _Q = map(Operand, ("x", "y", "dx", "dy", "p", "q"))
_SAVED = Operand("y", values="forward")
_NUMBER, _LABELS = Operand("y", "number"), Operand("labels", "index")
_OFFSETS = Operand("offsets", "offsets")
_SHORT, _IDS = Operand("values", "short"), Operand("ids", "short", type="int64", values="ids")
_HEAD = Operand("hidden", "hidden"), Operand("weight", "classifier")
_TEACHER = tuple(each._replace(name=f"teacher_{each.name}", width=2) for each in _HEAD)
_K = (("k", 1),)
_SEED = (("seed", 1),)
_DROPS = (("p", DROPOUT), *_SEED)

# Of a loss, the gradient is the result that counts. From `cross_entropy` on, they are timed
# only through autograd. A model's step gives the gradient of its head.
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
        Problem("softmax_dropout_backward", (_DY, _X), (_DX,), defaults=_DROPS),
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
        Problem("top_k", (_X,), (_SHORT, _IDS), defaults=_K),
        Problem("top_log_probs", (_X,), (_SHORT._replace(type="wide"), _IDS), defaults=_K),
        Problem(IN_NJIT, (_X,), (_NUMBER,)),
        Problem("cross_entropy", (_X, _LABELS), ()),
        Problem("linear_cross_entropy", (*_HEAD, _LABELS), ()),
        Problem("linear_log_probs", (*_HEAD, _LABELS), (_NUMBER,)),
        Problem("linear_kl_divergence", (*_TEACHER, *_HEAD), ()),
        Problem("linear_log_probs_at", (*_HEAD, _IDS), (_SHORT,), defaults=_K),
        *(Problem(name, (_HEAD[1], _LABELS), ()) for name in MODELS),
    )
}
# The options that the lab can check, each with the value that leaves it out.
_OF_SOFTMAX = {"temperature": 1, "causal": False, "mask": None, "bias": None}
OPTIONS: dict[str, Mapping[str, Any]] = {
    "softmax": _OF_SOFTMAX | {"top_p": 1},
    **dict.fromkeys(("log_softmax", "softmax_dropout"), _OF_SOFTMAX),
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
    arguments, results = (
        tuple(x._replace(width=options.get("k", 1)) if x.kind == "short" else x for x in group)
        for group in (problem.arguments, problem.results)
    )
    problem = replace(problem, arguments=arguments, results=results)
    problem = replace(problem, options=tuple(chosen.items()), keywords=arrays)
    if not autograd:
        return problem
    # A divergence trains its second argument, the student, on the mean: all that Liger can give.
    dy_values = "mean" if name in DIVERGENCES else ""
    learned = [each for each in arguments if each.is_float and each not in (_P, *_TEACHER)]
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
        arguments, keywords, results = _arrays_of_formula(formula, options, values)
    else:
        rows = [p.name for p in required if p.kind < p.VAR_POSITIONAL]
        arguments, keywords = [*map(Operand, rows)], [Operand(each, "number") for each in values]
        numbers = defaults | options | dict.fromkeys(values, 1.0)
        returned = one_row(function, [np.linspace(1, 2, 64) for _ in rows], numbers)
        if any(each.shape not in ((), (1,), (64,)) for each in returned):
            raise TypeError(f"{name} must return a row, a number, or a tuple of those")
        results = [Operand("", "row" if each.size > 1 else "number") for each in returned]
    results = [each._replace(name=f"y{n}" if n > 1 else "y") for n, each in enumerate(results, 1)]

    rows = [each.name for each in arguments if each.kind == "row"]
    shared = (shared,) if isinstance(shared, str) else tuple(shared)
    if shared and not set(shared) < set(rows):
        raise ValueError(f"shared is {shared}, but must name some of {rows}, not all")
    arguments = [x._replace(kind="shared") if x.name in shared else x for x in arguments]
    dys = [gradient_of(each) for each in results if each.is_float and backward]
    if backward and not dys:
        raise ValueError(f"{name} returns only integers or booleans, so it has no gradient")
    return Problem(
        f"{name}_backward" if backward else name,
        tuple(arguments),
        tuple([gradient_of(each) for each in arguments if each.is_float] if backward else results),
        function,
        tuple(keywords),
        tuple(dys),
        backward=backward,
        defaults=tuple(defaults.items()),
        options=tuple(options.items()),
    )


def _arrays_of_formula(
    formula: Formula, options: Mapping[str, Any], values: Sequence[str]
) -> tuple[list[Operand], list[Operand], list[Operand]]:
    """Its rows, the row values with these names, and its results."""
    ids = [name for name in _integers(formula, options) if name in (*formula.rows, *values)]
    graph = _graph(formula, options, ids)
    longest = max([IDS, *(width for width in graph.widths.values() if isinstance(width, int))])
    as_wide_as_ids = {graph.widths[name] for name in graph.inputs if graph.public[name] in ids}

    def row(name: str) -> Operand:
        width = graph.widths.get(name)
        if isinstance(width, int) or width in as_wide_as_ids:
            return Operand("", "short", width=width if isinstance(width, int) else longest)
        return Operand("")

    def argument(name: str) -> Operand:
        operand = row(name)._replace(name=graph.public[name])
        if operand.name in ids:
            return operand._replace(type="int64", values="ids")
        return operand._replace(type="bool", values="mask") if name in graph.conditions else operand

    indices = [*ids, *(graph.public[name] for name in graph.indices)]
    keywords = [Operand(name, "index" if name in indices else "number") for name in values]
    results = [
        (row(name) if name in graph.rows else _NUMBER)._replace(type=graph.types.get(name, ""))
        for name in graph.results
    ]
    return [*map(argument, graph.inputs)], keywords, results


def _integers(formula: Formula, numbers: Mapping[str, Any]) -> list[str]:
    """The rows and row values that an index is worked out from, and a draw's seed.

    Only its type tells `x[ids]` from `x[condition]`, so the formula is recorded on integers alone.
    """
    try:
        graph = _graph(formula, numbers, [*formula.rows, *formula.values])
    except Exception:  # it is recorded again, and a mistake that is real is raised then
        return []
    indices = [each.args[-1] for each in graph.find("gather", "pick", "is_column")]
    terms = ordered(indices, lambda each: each.boolean or each.op in (*REDUCTIONS, "top_ids"))
    names = [each.data for each in terms if each.op in ("input", "value", "integer")]
    names += [word for each in graph.find("perturbed") for word in each.data]
    return [graph.public[name] for name in names if name in graph.public]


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


def _graph(formula: Formula, numbers: Mapping[str, Any], ids: Collection[str]) -> Graph:
    """As a call records it. 1.0 stands for an array of floats: it has no type of its own."""
    given: dict[str, Any] = dict.fromkeys([*formula.rows, *formula.values], 1.0)
    given |= {name: np.zeros(1, np.int64) for name in ids}
    for name, parameter in _parameters(formula).items():
        if isinstance(number := numbers.get(name, parameter.default), int | None):
            given[name] = number  # which may be a `k` or a switch, or leave an argument out
    values = {name: given[name] for name in formula.values}
    return formula.bind([given[name] for name in formula.rows], values)[0]
