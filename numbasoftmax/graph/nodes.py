"""The values of a formula, as an immutable graph in which equal expressions are one node.

Also what a graph's operands and results are called in a kernel.
"""

import functools
import itertools
import keyword
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

# What gives one number a row from a whole row, and what has one for each element by itself.
REDUCTIONS = {"sum", "max", "pick", "row_max", "own_max", "logsumexp", "log_total", "expectation"}
REDUCTIONS |= {"cut", "argmax", "first"}
_ELEMENTS = {"input", "bias", "spread", "centred", "is_column", "is_kept", "is_counted"}
_ELEMENTS |= {"lookup", "column", "exists", "converted", "scan", "top_ids", "gather", "scatter"}
# These depend on a row's width and take no row. In a graph of several widths, `data` says which.
SIZED = {"size", "width", "column", "spread", "is_column", "is_inside"}
_ADDED_UP = {"sum", "softmax", "log_softmax", "logsumexp", "log_total", "expectation", "centred"}
_ADDED_UP |= {"scan"}
_ON_INTEGERS = {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum"}
_ON_INTEGERS |= {"clip", "where", "spread", "sum"}
_WHOLE = {"value", "size", "width"}  # or may be
COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_LOGIC = {"logical_and", "logical_or", "logical_xor", "logical_not"}
_TESTS = {"is_column", "is_kept", "is_counted", "is_ignored", "is_inside", "is_within", "exists"}
WIDEST = 2**24  # columns, up to which float32 counts exactly
ARGUMENT = "arg_"  # starts each operand of a user's formula, and no name of the library's
MOST_SELECTED = 1024
FLOATS = ("float16", "bfloat16", "float32", "float64")
Width = str | int  # that of the operand with this name, or the `k` of a selection


class Scan(NamedTuple):
    """The `data` of "scan", which carries a state along the elements that take part.

    Its kind is "sum", "prod", "max" or "logsumexp" of one row. Or it is "linear", which gradients
    use: of two rows `a` and `b`, each element turns the state `h` into `weighted(a, h) + b`.
    """

    kind: str
    reverse: bool = False  # from the last element to the first
    exclusive: bool = False  # each element gets the state before it, and not the one after


class Top(NamedTuple):
    """The `data` of "top_ids": the ids of the `k` largest elements, largest first, and then -1s."""

    k: int
    last_first: bool = False  # among ties the higher id comes first, and not the lower
    nan_least: bool = False  # NaN ranks below -inf, and not above +inf


class Draw(NamedTuple):
    """The `data` of "perturbed" in a user's formula. Each is a number, or a row value's name."""

    seed: int | str
    offset: int | str


def _operator(op: str, reflected: bool = False) -> Callable[..., "Node"]:
    return lambda *args: node(op, *(args[::-1] if reflected else args))


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """`data` is a constant's value, or the name of an operand. `==` is identity."""

    op: str
    args: tuple["Node", ...]
    data: Any
    per_row: bool  # one number a row, and not one an element
    boolean: bool
    width: Width | None  # None for a number, and for a row that fits any

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
    __neg__, __invert__ = _operator("negative"), _operator("logical_not")

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def __repr__(self) -> str:
        return f"<{self.op} {self.data}>" if self.data is not None else f"<{self.op}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """What a formula computes. Its operands go by the names that they have in a kernel."""

    name: str
    inputs: tuple[str, ...]  # rows
    values: tuple[str, ...]  # row values
    results: Mapping[str, Node]
    rows: frozenset[str]  # the results that have a value for each element
    masked: float = 0.0  # what a masked element is in those
    tupled: bool = False  # the formula returns a tuple, even of one
    exact_sums: bool = False  # few terms that may cancel: the CPU adds them in float64
    in_float64: bool = False  # its arithmetic is, whatever the types of its rows
    lists_numbers: bool = False  # its short rows have the type of numbers, and pad a narrower row
    labels: Mapping[Node, str] = field(default_factory=dict)  # the formula's own variables
    public: Mapping[str, str] = field(default_factory=dict)  # what callers call an operand
    # With short rows: for each row operand, row result and `Node.width`, the one name of its width.
    widths: Mapping[Width, Width] = field(default_factory=dict)
    masked_widths: frozenset[Width] = frozenset()  # those that a call's mask applies to: no ids'

    def find(self, *ops: str) -> list[Node]:
        return [each for each in ordered(self.results.values()) if each.op in ops]

    @property
    def has_short_rows(self) -> bool:
        """Whether its rows may differ in width, so that no one kernel can run it."""
        return bool(self.widths)

    @functools.cached_property
    def temperature(self) -> Node | None:
        """The row value or constant that "tempered" divides by. Kernels have a hook for one."""
        return next((each.args[0] for each in self.find("temperature")), None)

    @functools.cached_property
    def selects(self) -> bool:
        """Whether it filters or draws tokens."""
        return bool(self.find("cut", "perturbed"))

    @functools.cached_property
    def selects_by_sums(self) -> bool:
        """Whether the last bit of a sum could change those tokens, so no batch may change one."""
        steps = ordered(self.find("cut", "perturbed"))
        return any(each.op in _ADDED_UP for each in steps)

    @functools.cached_property
    def draw(self) -> Draw | None:
        """Where its random words come from, if it is a user's formula that samples."""
        return next((each.data for each in self.find("perturbed")), None)

    @functools.cached_property
    def reads(self) -> tuple[str, ...]:
        """The row values that it needs as such, and not only as the temperature."""
        found = ordered(self.results.values(), lambda each: each.op == "temperature")
        names = {each.data for each in found if each.op in ("value", "integer")}
        return tuple(name for name in self.values if name in names)

    @functools.cached_property
    def counts(self) -> bool:
        """Whether it counts columns in floats, which limits a row to `WIDEST`."""
        return bool(self.find("cut", "argmax")) or self.has_places

    @functools.cached_property
    def has_places(self) -> bool:
        """Whether it or its gradient computes with the elements' places, in floats."""
        has_first = any(each.data for each in self.find("max"))
        return has_first or bool(self.find("column")) or any(map(is_computed, self._picked))

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """The type of each result that has one of its own: ids, and what was cast."""
        return {name: each.data for name, each in self.results.items() if each.op == "cast"}

    @functools.cached_property
    def integers(self) -> frozenset[str]:
        """The results of an integer or boolean type, which have no derivative."""
        return frozenset(name for name, dtype in self.types.items() if dtype not in FLOATS)

    @functools.cached_property
    def bounds(self) -> dict[str, tuple[Any, ...]]:
        """The least and the most that some row values may be, and whether they are integers."""
        tests = (each.args for each in self.find("is_within"))
        return {value.data: tuple(each.data for each in limits) for value, *limits in tests}

    @functools.cached_property
    def conditions(self) -> tuple[str, ...]:
        """The operands that must be booleans, since &, | and ~ do something else to integers."""
        return tuple(each.args[0].data for each in self.find("not_equal") if each.data == "bits")

    @functools.cached_property
    def biases(self) -> tuple[str, ...]:
        """The operands that a softmax takes as its `bias`, and so must not be booleans."""
        return tuple(each.args[1].data for each in self.find("add") if each.data == "bias")

    @functools.cached_property
    def exact(self) -> tuple[str, ...]:
        """The row values that NumPy would add, subtract or compare exactly, if they were integers.

        A kernel has them as floats, so in float32 such an integer must be below `WIDEST` in size.
        """
        whole, met = set[Node](), list[Node]()
        for each in ordered(self.results.values()):
            if each.op in _WHOLE or (each.is_constant and each.data % 1 == 0):
                whole.add(each)
            elif each.op in _ON_INTEGERS and all(a in whole or a.boolean for a in each.args):
                whole.add(each)
                met += [each] if each.op in ("add", "subtract") else []
            elif each.op in COMPARISONS and whole.issuperset(each.args):
                met += [] if any(map(_is_small, each.args)) else [each]
        terms = ordered(met, arguments=lambda each: filter(whole.__contains__, each.args))
        names = {each.data for each in terms if each.op == "value"}
        return tuple(name for name in self.values if name in names)

    @functools.cached_property
    def positions(self) -> tuple[int, ...]:
        """The constant indices."""
        return tuple(each.data for each in self._picked if each.op == "position")

    @functools.cached_property
    def _picked(self) -> list[Node]:
        return [each.args[-1] for each in self.find("pick", "is_column")]

    @functools.cached_property
    def indices(self) -> tuple[str, ...]:
        """The row values that must be integers."""
        return tuple(each.data for each in self.find("integer"))


_known: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def node(op: str, *given: Node | float, data: Any = None) -> Node:
    """The one node for this expression, simplified only in ways that keep NaN, inf and -0.0."""
    args = tuple(map(as_node, given))
    if simpler := _simplified(op, args):
        return simpler
    per_row = op in REDUCTIONS or (op not in _ELEMENTS and all(arg.per_row for arg in args))
    boolean = op in COMPARISONS | _LOGIC | _TESTS or isinstance(data, bool)
    key = op, args, repr(data)  # tells 0.0 from -0.0, and finds NaN
    width = None if per_row else _width(op, args, data)
    return _known.setdefault(key, Node(op, args, data, per_row, boolean, width))


def _width(op: str, args: Sequence[Node], data: Any) -> Width | None:
    if op in ("input", "bias", "converted", "scatter") or op in SIZED:
        return data  # type: ignore[no-any-return]
    if op == "top_ids":
        return int(data.k)
    return common_width(arg.width for arg in (args[1:] if op == "gather" else args))


def common_width(widths: Iterable[Width | None]) -> Width | None:
    """The width of rows that meet element by element: a number if one has it, or else a name."""
    return max(filter(None, widths), key=lambda width: isinstance(width, int), default=None)


def as_node(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    return node(
        "constant", data=bool(value) if isinstance(value, bool | np.bool_) else float(value)
    )


def where(condition: Node, yes: Node | float, no: Node | float) -> Node:
    return node("where", condition, yes, no)


def equal(first: Node | float, second: Node | float) -> Node:
    return node("equal", first, second)


def weighted(weight: Node | float, value: Node | float) -> Node:
    """`weight * value`, but 0 where the weight is 0, whatever the value."""
    return node("weighted", weight, value)


def scan(kind: str, *rows: Node, reverse: bool = False, exclusive: bool = False) -> Node:
    return node("scan", *rows, data=Scan(kind, reverse, exclusive))


def is_unused(gradient: Node) -> Node:
    """Whether a gradient is 0. The comparison is *loose*: no last bit matters to it."""
    return node("equal", gradient, 0, data="loose")


def is_computed(index: Node) -> bool:
    """Whether an index is a float that the formula worked out, and not a given integer."""
    return index.op not in ("integer", "position")


def is_moderate(value: Node) -> bool:
    """Whether it is a constant that stays finite and not 0 in float32, as its reciprocal does."""
    return value.is_constant and 1e-30 < abs(value.data) < 1e30


def _is_small(value: Node) -> bool:
    """Rounding takes no large integer across such a one."""
    return value.op in ("size", "width") or (value.is_constant and abs(value.data) < WIDEST)


def _is(value: Node, number: float) -> bool:
    return value.is_constant and value.data == number


def _simplified(op: str, args: tuple[Node, ...]) -> Node | None:
    if not args:
        return None
    first, last = args[0], args[-1]
    if all(arg.is_constant for arg in args) and isinstance(ufunc := getattr(np, op, 0), np.ufunc):
        with np.errstate(all="ignore"):
            return as_node(ufunc(*(arg.data for arg in args)))
    match op:
        case "add" if first is as_node(-0.0):  # adding 0.0 would change -0.0
            return last
        case "add" if last is as_node(-0.0):
            return first
        case "subtract" if last is as_node(0.0):
            return first
        case "add" if last.op == "negative":
            return first - last.args[0]
        case "subtract" if last.op == "negative":
            return first + last.args[0]
        case "multiply" if _is(first, 1) or _is(first, -1):
            return last if first.data > 0 else -last
        case "multiply" | "divide" if _is(last, 1) or _is(last, -1):
            return first if last.data > 0 else -first
        case "negative" | "logical_not" if first.op == op:
            return first.args[0]
        case "weighted" if first.is_constant:
            return first * last if first.data else first
        case "weighted" if is_moderate(last) or _is(last, 0):
            return first * last
        case "where" if first.is_constant:
            return args[1 if first.data else 2]
        case "where" if args[1] is last:
            return last
        case "logical_and" | "logical_or" | "logical_xor" if first.is_constant or last.is_constant:
            fixed, other = (first, last) if first.is_constant else (last, first)
            if op == "logical_xor":
                return ~other if fixed.data else other
            return fixed if fixed.data == (op == "logical_or") else other
        case "fall" if first is last:
            return as_node(0)
        case "tempered" if _is(first, 0):
            return first
        case "exp_shifted" if _is(first, 0):
            return as_node(1)
    return None


def ordered(
    roots: Iterable[Node],
    stop: Callable[[Node], bool] = lambda _: False,
    arguments: Callable[[Node], Iterable[Node]] = lambda each: each.args,
) -> list[Node]:
    """All that the roots need, each after its arguments. It does not look behind a `stop`."""
    done: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        top = pending[-1]
        missing = [] if top in done or stop(top) else [a for a in arguments(top) if a not in done]
        if missing:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def substituted(
    roots: Iterable[Node],
    swaps: Mapping[Node, Node],
    stop: Callable[[Node], bool] = lambda _: False,
) -> dict[Node, Node]:
    """What each node becomes when some are swapped for others. A `stop` stays as it is."""
    made = dict(swaps)
    for old in ordered(roots, lambda each: each in swaps or stop(each)):
        if old not in made:
            made[old] = old if stop(old) else node(old.op, *map(made.get, old.args), data=old.data)  # type: ignore[arg-type]
    return made


@functools.lru_cache(maxsize=256)
def nan_if_rounded(graph: Graph, integers: tuple[str, ...]) -> Graph:
    """The graph with NaN in each row where float32 may have rounded one of these row values.

    It is for those in `Graph.exact` that lie on a GPU, where a call cannot check them.
    """
    tests = (node("absolute", node("value", data=name)) < WIDEST for name in integers)
    is_exact = functools.reduce(lambda a, b: a & b, tests)

    def spoilt(name: str, result: Node) -> Node:
        if result.op != "cast":
            return where(is_exact, result, np.nan)
        nan = 0 if name in graph.integers else np.nan
        return node("cast", where(is_exact, result.args[0], nan), data=result.data)

    return replace(graph, results={name: spoilt(name, v) for name, v in graph.results.items()})


@functools.lru_cache(maxsize=256)
def converting(graph: Graph, rows: tuple[str, ...]) -> Graph:
    """The graph for a call in which these rows hold integers or booleans."""
    inputs = (each for each in graph.find("input") if each.data in rows)
    return with_swaps(graph, {each: node("converted", data=each.data) for each in inputs})


@functools.lru_cache(maxsize=256)
def without_columns(graph: Graph) -> Graph:
    """The graph for rows of width 0, which a kernel sees as one masked element."""
    swaps = {each: each + np.nan for each in graph.find("pick")}  # no index lies in such a row
    return with_swaps(graph, swaps | dict.fromkeys(graph.find("width"), as_node(0)))


def with_swaps(graph: Graph, swaps: Mapping[Node, Node]) -> Graph:
    """The graph with some nodes swapped for others."""
    made = substituted(graph.results.values(), swaps)
    results = {name: made[each] for name, each in graph.results.items()}
    return replace(graph, results=results) if swaps else graph


# Names


def unused(name: str, taken: Collection[str]) -> str:
    """The name, with a number if it is taken."""
    numbered = (f"{name}{'_' * name[-1].isdigit()}{n}" for n in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def identifier(text: str) -> str:
    """Any text as a name that is safe in source, and as the field of a named tuple."""
    name = re.sub(r"\W", "_", text, flags=re.ASCII).lstrip("_0123456789")[:40] or "value"
    return name + "_" * keyword.iskeyword(name)


def result_names(per_element: Sequence[bool]) -> list[str]:
    """Rows are `out`, `out2` and so on, and numbers `result`, `result2` and so on."""
    names: list[str] = []
    for is_row in per_element:
        names.append(unused("out" if is_row else "result", names))
    return names
