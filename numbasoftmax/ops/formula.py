"""`Formula`, the one type of operation: a user's, the library's, or a class written by hand."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..arrays import Array, dtype_name
from ..graph import definitions, inlining
from ..graph.builtin import builtin
from ..graph.mistakes import NeedsConstants, refuse
from ..graph.nodes import Graph
from ..graph.staleness import watcher
from ..graph.tracing import Value, check_axis, limited
from ..job import FLOATS, INTEGERS, ONE
from ..tracebacks import shorten, with_short_tracebacks
from . import arguments, backward, checking
from .apply import Operation, apply, check_booleans
from .arguments import Axis, Input, as_row, floats, is_plain_number, sequence_axis, take
from .describe import HandWritten
from .dispatch import launched
from .indices import ids_of

MOST_GRAPHS = 16  # of earlier states of a formula, which keep their plans if it changes back
MOST_FORMS = 64  # combinations of its arguments' types
NO_LIMITS = None, False  # `lengths` and `causal`


class Call(NamedTuple):
    """A call in a formula's own terms: its rows, and its row values and options by name."""

    formula: "Formula"
    rows: tuple[Any, ...]
    options: dict[str, Any]


class Placeholder(NamedTuple):
    """Stands for an argument in `Formula.bind`, where only the name of its type is known."""

    key: str
    type_name: str


class Formula:
    """What `rowwise` makes. Call it on arrays; `backward` is its gradient.

    `rows` and `values` map its function's parameters to the names that they have in a kernel.
    """

    by_hand: HandWritten | None = None  # in place of a graph

    def __init__(self, function: Callable[..., Any]) -> None:
        function = function.function if isinstance(function, Formula) else function
        functools.update_wrapper(self, function, updated=())
        del self.__wrapped__  # type: ignore[attr-defined]  # whose signature lacks the options
        self.function: Callable[..., Any] = function
        self.name = definitions.name_of(function)
        self._earlier: dict[Hashable, Graph] = {}  # by what they compute
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Forget what was recorded, since the function may now compute something else."""
        is_unchanged = watcher(self.function, Formula)
        self._parameters = definitions.parameters_of(self.function)
        self.signature, self.rows, self.values, self._switches = self._parameters
        parameters, operands = self.signature.parameters, self.rows | self.values
        self._operands = tuple(operands.get(name, name) for name in parameters)
        self._is_ours = definitions.traits_of(self.function) is not None
        # Any argument of a user's formula may be None.
        self._optional = [n for n in parameters if parameters[n].default is None]
        self._optional = self._optional if self._is_ours else list(parameters)
        self._in_order = _binder(self.name, self.signature)
        self._graphs: dict[Hashable, Graph] = {}  # by absent arguments, switches and types
        self._by_types: dict[tuple[Any, ...], Operation] = {}  # the same, found sooner
        self._constants: frozenset[str] = frozenset()  # the operands that are sizes or switches
        self._is_unchanged = is_unchanged

    def __repr__(self) -> str:
        return f"<formula {self.name}{self.signature}>"

    def __reduce__(self) -> Any:
        """By name, as a function is, if it was made by a decorator."""
        home = inspect.getmodule(self)
        scope = vars(home) if home else getattr(self.function, "__globals__", {})
        return self.name if scope.get(self.name) is self else (Formula, (self.function,))

    def __call__(
        self,
        /,
        *rows: Any,
        axis: Axis = -1,
        keepdims: bool = False,
        mask: Array | None = None,
        offsets: Array | None = None,
        dtype: Any = None,
        out: Array | tuple[Array, ...] | None = None,
        **values: Any,
    ) -> Any:
        if not self._is_unchanged():
            self._start_afresh()
        try:
            given, limits = self._in_order(*rows, **values), NO_LIMITS
        except TypeError:
            limits = self.take_limits(values)
            given = self._arguments(rows, values)  # which says what else is wrong
        by_types = self._by_types  # another thread may start afresh
        types = tuple([Value if type(x) is Value else getattr(x, "dtype", type(x)) for x in given])
        if (operation := by_types.get(types)) is None:
            if any(each is Value for each in types):
                others = {"offsets": offsets, "dtype": dtype, "out": out, "causal": limits[1]}
                return self._inline(given, axis, keepdims, mask, limits[0], **others)
            try:
                operation = self._operation(given)
            except Exception as error:  # a mistake in the formula
                shorten(error)
                raise
            is_typed = self._is_ours or all(map(_shows_its_type, given))
            if is_typed and not (self._switches or self._constants) and len(by_types) < MOST_FORMS:
                by_types[types] = operation
        names, (lengths, causal) = self._operands, limits
        return _call(
            operation, names, given, axis, keepdims, mask, offsets, dtype, out, lengths, causal
        )

    def take_limits(self, values: dict[str, Any]) -> tuple[Any, Any]:
        """Remove the options `lengths` and `causal` from a call's keywords, and give them.

        They are no options of a formula that has an argument of their name.
        """
        own = self.signature.parameters
        lengths = None if "lengths" in own else values.pop("lengths", None)
        return lengths, False if "causal" in own else values.pop("causal", False)

    def apply(self, /, *rows: Any, **named: Any) -> list[Array]:
        """The results, for the library's own functions: rows do not broadcast, and what is not the
        formula's own argument is an option of `apply.apply`."""
        values = {name: named.pop(name) for name in self.signature.parameters if name in named}
        given = self._arguments(rows, values)
        if any(type(each) is Value for each in given):
            return [self._inline(given, **named)]
        operation, operands = self._operation(given), dict(zip(self._operands, given, strict=True))
        inputs = {name: floats(operation.public[name], operands[name]) for name in operation.inputs}
        inputs |= named.pop("more_inputs", {})
        return apply(operation, inputs, operands, bias=operands.get("bias"), **named)

    def backward(
        self,
        dy: Any,
        /,
        *rows: Any,
        axis: Axis = -1,
        keepdims: bool = False,
        mask: Array | None = None,
        offsets: Array | None = None,
        **values: Any,
    ) -> Any:
        """The gradient of each row, in its shape and type; a tuple if there are several.

        `dy` has the shape of the result, and is a tuple if that is.
        """
        limits = self.take_limits(values)
        try:
            graph, rows_, values = self.bind(rows, values)
        except Exception as error:
            shorten(error)
            raise
        dys = tuple(dy) if graph.tupled and isinstance(dy, tuple | list) else (dy,)
        if len(dys) != len(graph.results) or (isinstance(dy, tuple) and not graph.tupled):
            count = len(graph.results)
            raise ValueError(f"dy must have an array for each result, and there are {count}")
        numbers = tuple([values[name] for name in graph.values])
        return _backward(graph, dys, tuple(rows_), numbers, axis, mask, offsets, *limits)

    @with_short_tracebacks
    def reference(
        self,
        /,
        *rows: Any,
        axis: Axis = -1,
        keepdims: bool = False,
        mask: Array | None = None,
        offsets: Array | None = None,
        **values: Any,
    ) -> Any:
        """The same function, computed by NumPy in float64 on arrays that are on the host."""
        lengths, causal = self.take_limits(values)
        graph, rows_, values = self.bind(rows, values)
        check_booleans(graph, dict(zip(graph.inputs, rows_, strict=True)) | values)
        axis = sequence_axis(axis, offsets)
        if lengths is not None or causal is not False:
            mask = checking.limited(graph, rows_, axis, mask, offsets, lengths, causal)
        results = checking.reference(graph, rows_, values, axis, keepdims, mask, offsets)
        return tuple(results) if graph.tupled else results[0]

    def bind(
        self, rows: Sequence[Any], values: Mapping[str, Any]
    ) -> tuple[Graph, list[Any], dict[str, Any]]:
        """The graph for a call's arguments, its rows, and its row values by operand."""
        if not self._is_unchanged():
            self._start_afresh()
        graph = self._operation(given := self._arguments(rows, values))
        if not isinstance(graph, Graph):
            raise self._no_graph()
        operands = dict(zip(self._operands, given, strict=True))
        named = {operand: operands[operand] for operand in self.values.values()}
        return graph, [operands[name] for name in graph.inputs], named

    def graph(self, *present: str, absent: Collection[str] | None = None) -> Graph:
        """What it computes now, with the `absent` arguments None.

        By default they are those that default to None and are not `present`. So are switches off.
        """
        if self.by_hand:
            raise self._no_graph()
        if not self._is_unchanged():
            self._start_afresh()
        if absent is None:
            optional = (p.name for p in self.signature.parameters.values() if p.default is None)
            absent = [name for name in optional if name not in present]
        return self._recorded(frozenset(absent), frozenset(self._switches).intersection(present))

    @staticmethod
    def inputs(graph: Operation, rows: Sequence[Any]) -> dict[str, Input]:
        """The arrays, and then any Python numbers, which go where the first array is.

        Beside a float row, integers and booleans stay as they are, and a kernel converts them.
        """
        pairs = list(zip(graph.inputs, rows, strict=True))
        check_booleans(graph, dict(pairs))
        arrays = [pair for pair in pairs if not is_plain_number(pair[1])] or pairs
        taken = {name: take(graph.public.get(name, name), row) for name, row in arrays}
        converts = isinstance(graph, Graph) and any(x.dtype in FLOATS for x in taken.values())
        ids = [x.data for x in ids_of(graph).values()] if isinstance(graph, Graph) else []
        for name, each in taken.items():
            stays = name in ids or (converts and each.dtype in (*INTEGERS, "bool"))
            if each.dtype not in FLOATS and not stays:
                taken[name] = floats(graph.public.get(name, name), each.array)
        first = next(iter(taken.values()))
        return taken | {name: as_row(row, first) for name, row in pairs if name not in taken}

    def _arguments(self, rows: Sequence[Any], values: Mapping[str, Any]) -> tuple[Any, ...]:
        """One for each parameter."""
        try:
            return self._in_order(*rows, **values)
        except TypeError:
            try:  # for a message that does not count the options among the arguments
                self.signature.bind(*rows, **values)
            except TypeError as error:
                raise TypeError(f"{self.name}: {error}; its options are keywords") from None
            raise

    def _operation(self, given: Sequence[Any]) -> Operation:
        if self.by_hand:
            return self.by_hand
        named = dict(zip(self.signature.parameters, given, strict=True))
        absent = frozenset([name for name in self._optional if named[name] is None])
        switched_on = frozenset([name for name in self._switches if named[name]])
        types = () if self._is_ours else tuple(map(self._type_or_constant, named, given))
        try:
            return self._recorded(absent, switched_on, types)
        except NeedsConstants as needed:
            self._constants = self._constants.union(needed.args)
        return self._operation(given)

    def _type_or_constant(self, name: str, argument: Any) -> str | int:
        if self.values.get(name) in self._constants:
            if type(argument) in (int, bool):
                return argument  # type: ignore[no-any-return]
            if _type_of(name, argument) in ("int", "flag"):  # only the caller has the number
                is_inside = type(argument) is Value
                raise NeedsConstants(argument.node.data if is_inside else argument.key)
        return _type_of(name, argument)

    def _recorded(
        self, absent: frozenset[str], switched_on: frozenset[str], types: tuple[str | int, ...] = ()
    ) -> Graph:
        graphs = self._graphs  # another thread may start afresh
        if graph := graphs.get((absent, switched_on, types)):
            return graph
        typed = dict(zip(self.signature.parameters, types, strict=False))
        graph = definitions.record(self.function, self._parameters, absent, switched_on, typed)
        # The same mathematics is the same graph, and so has the same plans.
        key = graph.inputs, graph.values, graph.tupled, graph.in_float64, *graph.results.items()
        if key not in (earlier := self._earlier):
            if not self._is_ours:
                definitions.check_limits(graph)
            self._earlier = earlier = dict([*earlier.items(), (key, graph)][-MOST_GRAPHS:])
        graphs[absent, switched_on, types] = earlier[key]
        return earlier[key]

    def _no_graph(self) -> TypeError:
        return TypeError(f"{self.name} is written by hand, so it has no gradient and no reference")

    def _inline(
        self,
        given: Sequence[Any],
        axis: Axis = -1,
        keepdims: bool = False,
        mask: Any = None,
        lengths: Any = None,
        **others: Any,
    ) -> Any:
        """A call inside another formula."""
        check_axis(axis)
        if self.by_hand:
            refuse(f"{self.name} is written by hand, so no formula can call it", "it in NumPy")
        for name, option in others.items():
            if option is not None and option is not False:
                refuse(f"{name}= has no meaning inside a formula", "it in the outer call")
        graph: Any = self._operation(given)
        named = dict(zip(self.signature.parameters, given, strict=True))
        mask = limited(next(each for each in given if type(each) is Value), mask, lengths)
        results = inlining.inlined(self.function, self._parameters, graph, named, mask)
        results = [each.keeping_dims(keepdims) for each in results]
        return tuple(results) if graph.tupled else results[0]


def _shows_its_type(argument: Any) -> bool:
    """A list does not."""
    return argument is None or hasattr(argument, "dtype") or is_plain_number(argument)


def _type_of(name: str, argument: Any) -> str:
    """The name of an argument's type, or "" if it has none of its own."""
    if type(argument) is Value:
        return inlining.type_of(argument)
    if type(argument) is Placeholder:
        return argument.type_name
    if not _shows_its_type(argument):
        return take(name, argument).dtype
    if hasattr(argument, "dtype"):
        return _type_name(argument.dtype)
    return {int: "int", bool: "flag"}.get(type(argument), "")


_type_name = functools.lru_cache(maxsize=64)(dtype_name)


@launched("operation", "names", "axis", "causal")
def _call(
    operation: Operation,
    names: tuple[str, ...],
    given: tuple[Any, ...],
    axis: Axis = -1,
    keepdims: bool = False,
    mask: Any = None,
    offsets: Any = None,
    dtype: Any = None,
    out: Any = None,
    lengths: Any = None,
    causal: Any = False,
) -> Any:
    count, operands = len(operation.results), dict(zip(names, given, strict=True))
    if out is not None and len(out if type(out) is tuple else [out]) != count:
        raise ValueError(f"out must have an array for each of the {count} results")
    results = apply(
        operation,
        Formula.inputs(operation, [operands[name] for name in operation.inputs]),
        operands,
        sequence_axis(axis, offsets),
        mask=mask,
        bias=operands.get("bias"),
        lengths=lengths,
        causal=causal,
        offsets=offsets,
        keepdims=keepdims,
        dtype=dtype,
        row_dtype=None if dtype is None else arguments.result_type(dtype),
        out=out,
        broadcasts=True,
    )
    return tuple(results) if operation.tupled else results[0]


@launched("graph", "axis", "causal")
def _backward(
    graph: Graph,
    dys: Any,
    rows: Any,
    numbers: Any,
    axis: Axis,
    mask: Any,
    offsets: Any,
    lengths: Any,
    causal: Any,
) -> Any:
    pairs = zip(graph.results, dys, strict=True)
    if not (seeds := {name: dy for name, dy in pairs if name not in graph.integers}):
        raise TypeError(f"{graph.name} returns only integers or booleans, so it has no gradient")
    inputs, values = Formula.inputs(graph, rows), dict(zip(graph.values, numbers, strict=True))
    axis = sequence_axis(axis, offsets)
    options = {"mask": mask, "offsets": offsets, "lengths": lengths, "causal": causal}
    wanted = tuple(name for name in graph.inputs if name != "ids")  # those of `log_probs`
    found = backward.gradients(graph, wanted, seeds, inputs, values, axis, **options)
    return tuple(found) if len(found) > 1 else found[0]


def _binder(name: str, signature: inspect.Signature) -> Callable[..., tuple[Any, ...]]:
    """A function with this signature that returns its arguments. `Signature.bind` takes 30 times
    as long."""
    parameters = signature.parameters.values()
    defaults = [each for each in parameters if each.default is not each.empty]
    positional = tuple(each.default for each in defaults if each.kind != each.KEYWORD_ONLY)
    binder = FunctionType(_binding(*[(p.name, p.kind) for p in parameters]), {}, name, positional)
    binder.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind == p.KEYWORD_ONLY}
    return binder


@functools.lru_cache(maxsize=256)
def _binding(*parameters: tuple[str, Any]) -> CodeType:
    signature = inspect.Signature([inspect.Parameter(*each) for each in parameters])
    return eval(f"lambda {str(signature)[1:-1]}: ({', '.join(signature.parameters)},)").__code__


class PublicFormula(Formula):
    """One of the library's formulas under a signature of its own, such as `entropy(x, axis)`.

    `resolve` has that signature. It checks the arguments, and returns them as a `Call`.
    """

    def __init__(self, function: Callable[..., Any], resolve: Callable[..., Call]) -> None:
        super().__init__(function)
        functools.update_wrapper(self, resolve, updated=())
        self.resolve = resolve

        @launched("axis")
        @functools.wraps(resolve)
        def call(*given: Any, **named: Any) -> Any:
            formula, rows, options = resolve(*given, **named)
            return Formula.__call__(formula, *rows, **options)

        self._launched = call

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        return self._launched(*given, **named)

    def backward(self, dy: Any, /, *given: Any, **named: Any) -> Any:
        """The gradient of the logits. After `dy` come the arguments of the call."""
        formula, rows, options = self._unwritten(given, named)
        return Formula.backward(formula, dy, *rows, **options)

    def reference(self, /, *given: Any, **named: Any) -> Any:
        """The same call, computed by NumPy in float64."""
        formula, rows, options = self._unwritten(given, named)
        return Formula.reference(formula, *rows, **options)

    def _unwritten(self, given: Sequence[Any], named: Mapping[str, Any]) -> Call:
        call = self.resolve(*given, **named)
        if call.options.pop("out", None) is not None:
            raise TypeError(f"only {self.name} itself takes out")
        return call


@functools.cache
def built_in(function: Callable[..., Any]) -> Formula:
    """The formula of one of the library's functions in `formulas/`."""
    return Formula(function)


def hand_written(
    operation: type,
    *,
    device: str = "gpu",
    rows: Sequence[str] = ("x",),
    values: Sequence[str] = ("temperature",),
    results: Sequence[str] = (),
) -> Formula:
    """A class in a device's kernel language, as a formula with no graph: see `gpu.language`."""
    if not results:
        writes_row = hasattr(operation, "epilogue") or hasattr(operation, "compute")
        results = ["out"] if writes_row else ["result"]
        if writes_row and device == "gpu" and hasattr(operation, "row_epilogue"):
            results = ["out", "result"]

    def function() -> None: ...

    kinds = inspect.Parameter
    parameters = [kinds(name, kinds.POSITIONAL_OR_KEYWORD) for name in rows]
    for name in values:
        default = ONE if name == "temperature" else kinds.empty
        parameters.append(kinds(name, kinds.KEYWORD_ONLY, default=default))
    functools.update_wrapper(function, operation, updated=())
    vars(function)["__signature__"] = inspect.Signature(parameters)
    formula = Formula(builtin()(function))
    names = tuple(rows), tuple(values), tuple(results)
    formula.by_hand = HandWritten(operation, device == "gpu", *names)
    return formula


def rowwise(function: Callable[..., Any]) -> Formula:
    """Make a NumPy function of one row into an operation on any array, on any device.

    Positional arguments are rows, and keyword-only ones are numbers, one a row.

    >>> import numpy as np
    >>> spread = rowwise(lambda x: np.max(x) - np.min(x))
    >>> spread([[1.0, 4.0, 2.0], [0.0, 0.0, 0.0]])
    array([3., 0.])
    >>> spread.backward(1.0, [1.0, 4.0, 2.0])
    array([-1.,  1.,  0.])
    """
    return Formula(function)
