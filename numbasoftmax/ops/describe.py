"""From the layouts of a call's arrays to its job. Whatever depends on shapes is checked here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from types import MappingProxyType
from typing import Any, NamedTuple

from .. import layout as geometry
from ..arrays import HOST, HOST_PHANTOM, Layout
from ..graph.nodes import WIDEST, Graph, Node, Width, node
from ..graph.rounds import Operation, schedule
from ..job import (
    BITS,
    FLOATS,
    INPUT,
    OPTION,
    OUTPUT,
    POSITION,
    RESULT,
    TALLY,
    TOP,
    UNUSED,
    VALUE,
    Job,
    Operand,
)
from ..layout import Shape
from .arguments import ArgumentTypeError, Input
from .dispatch import is_batch_invariant

_LIMITS = {"mask", "bias", "lengths", "offsets"}
_OPTIONS = dict.fromkeys(("mask", "bias", "offsets", "seed", "counter", "table"), OPTION)
_OPTIONS |= dict.fromkeys(("lengths", "temperature"), VALUE)
_SELECTED = dict.fromkeys(("top_values", "top_ids"), TOP)
FIRST_WORD, STREAM_WORDS = 2**33, 2**34  # a sampler's words start where few dropout masks reach


@dataclass(frozen=True, eq=False)
class HandWritten:
    """Stands where a formula's `Graph` does, for an operation that is a class written by hand."""

    operation: type
    on_gpu: bool  # or else on the CPU
    inputs: tuple[str, ...]
    values: tuple[str, ...]
    results: tuple[str, ...]  # `out` is a row, and any other is one number a row

    # What a graph would know from its nodes.
    bounds = public = types = MappingProxyType(dict[str, Any]())
    biases = conditions = exact = indices = ()
    counts = selects = has_short_rows = lists_numbers = in_float64 = False
    rows = frozenset(["out"])

    @property
    def tupled(self) -> bool:
        return len(self.results) > 1

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for name in self.values if name != "temperature")

    @property
    def temperature(self) -> Node | None:
        return node("value", data="temperature") if "temperature" in self.values else None


class Request(NamedTuple):
    """A call, less its arrays and numbers."""

    operation: Graph | HandWritten
    axis: int | Shape | None = -1
    scaled: bool = False
    causal: bool | str = False
    dtype: str | None = None  # of the outputs; by default that of the inputs
    accumulate: bool = False
    random: bool = False  # each element has a random word
    keepdims: bool = False
    row_dtype: str | None = None  # the same, for the results that are one a row
    numbers: tuple[str, ...] = ()  # the row values that are Python numbers
    number_rows: tuple[str, ...] = ()  # the inputs that are. They have the type of the arithmetic
    contiguous: bool = False  # new outputs lie in C order, and not in that of the inputs
    varies: Shape | None = None  # the axes along which dropout's mask does; by default all
    broadcasts: bool = False  # the inputs do, against each other
    like: tuple[tuple[str, Shape | None], ...] = ()  # the type and shape of each, for gradients
    along: tuple[str, ...] = ()  # the inputs of one axis, which every row shares
    tallies: tuple[str, ...] = ()  # the outputs that are added up over the rows
    teams: int = 0  # into so many partial totals
    first_row: int = 0  # a sampler's, among all the rows that share its seed
    top: tuple[int, bool, bool] = (0, False, False)  # `Job.top`, `last_first` and `nan_least`

    def type_of(self, result: str, common: str) -> str:
        """The type of one of the operation's results, given the `common` type of its rows."""
        graph, own = self.operation, self.operation.types.get(result)
        if own and not (own in FLOATS and self.dtype):  # the call's dtype is that of its floats
            return own
        if result in graph.rows and not graph.lists_numbers:
            return self.dtype or common
        return self.row_dtype or (compute_type([common]) if self.broadcasts else common)


class Description(NamedTuple):
    job: Job | None  # None when there are no elements
    outputs: dict[str, Layout]
    starts: tuple[int, ...]  # of the positions, which follow the arrays; then come the numbers
    shape: Shape


def describe(
    request: Request, inputs: dict[str, Layout], outs: Sequence[Layout | None]
) -> Description:
    """The first input sets the device and the kind of the outputs. `outs` are the caller's own."""
    graph = request.operation if isinstance(request.operation, Graph) else None
    ragged = bool(request.causal or _LIMITS & inputs.keys())
    online = next(iter(inputs.values())).device not in (HOST, HOST_PHANTOM)
    operation = schedule(graph, ragged, "offsets" in inputs, online) if graph else None
    roles = _roles(request, operation)
    given = [("out", out) for out in outs if out]
    _check_devices([(public(name, request), array) for name, array in inputs.items()] + given)
    work = _Work(request, inputs, roles)
    by_hand = None if graph else _class_for(request.operation, work.first.device)
    written = list(request.operation.results)
    if request.top[0]:
        written = [*_SELECTED, *(name for name in written if name != "out")]
    padded = [*outs, *[None] * (len(written) - len(outs))]
    outputs = {
        name: work.output(name, padded[place], *request.like[place] if request.like else ())
        for place, name in enumerate(written)
    }
    counts = request.top[0] or (graph and graph.counts)
    if counts and (tokens := prod(work.shape[a] for a in work.axes)) > WIDEST:
        raise ValueError(f"a row has {tokens} tokens, but may have up to {WIDEST} to choose from")
    if len(work.axes) > 1 and operation and operation.uses("scan"):  # rows follow memory's order
        raise ValueError(f"axis is {work.axes}, but must be a single axis for a formula that scans")
    arrays, shape, axes = inputs | outputs, work.shape, work.axes
    strides = {name: work.spread(name, array) for name, array in arrays.items()}
    widening = (n for n in arrays if roles[n] not in (VALUE, OPTION) and n not in request.along)
    compute = compute_type([arrays[name].dtype for name in widening], request.operation)
    dtypes = {name: array.dtype for name, array in arrays.items()}
    dtypes |= dict.fromkeys(request.number_rows, compute)

    starts = []
    if request.causal:
        starts.append(first_causal_length(request.causal, shape, axes))
        strides["causal"] = (0,) * (len(shape) - 2) + (1, 0)
    if operation and operation.uses("perturbed"):
        starts.append(FIRST_WORD + request.first_row * STREAM_WORDS)
        strides["index"] = work.streams(inputs.get("seed"))
    elif request.random:
        starts.append(0)
        dense = geometry.dense_strides(work.varying)
        strides["index"] = geometry.broadcast(work.varying, dense, shape) or ()
    for name in request.numbers:
        strides[name], roles[name] = (0,) * len(shape), VALUE
        dtypes[name] = POSITION if graph and name in graph.indices else BITS[compute]
    if not prod(shape):
        return Description(None, outputs, (), shape)

    steps = list(strides.values())
    if operation and not work.sequenced and _ignores_rows(request, operation, inputs):
        loops = geometry.merge(shape, work.order, steps)
        batch, row = loops[:-1], loops[-1:]
    else:
        batch = geometry.merge(shape, [a for a in work.order if a not in axes], steps)
        row = geometry.merge(shape, [a for a in work.order if a in axes], steps)
    if work.sequenced or request.top[0]:  # one element has a stride too: to the next sequence or id
        row = [(shape[axes[0]], *(step[axes[0]] for step in steps))]
    single = [(1,) + (0,) * len(steps)]
    sizes, *batch_strides = zip(*batch or single, strict=True)
    width, *row_strides = zip(*row or single, strict=True)
    if width == (1,):
        pairs = zip(strides, row_strides, strict=True)
        row_strides = [(1,) if roles.get(n) in (INPUT, OUTPUT) else step for n, step in pairs]
    operands = tuple(
        Operand(name, dtypes.get(name, POSITION), across, along, roles.get(name, OPTION))
        for name, across, along in zip(strides, batch_strides, row_strides, strict=True)
    )
    # The CPU adds a cut's masses in floats, in an order that depends on its plan.
    cuts_in_floats = operation and not online and any(now.cut for now in operation.rounds)
    is_fragile = cuts_in_floats or (graph and graph.selects_by_sums)
    on_last_axis = work.axes == (len(shape) - 1,) and not work.sequenced
    job = Job(
        operation or by_hand,
        sizes,
        width,
        operands,
        compute,
        scaled=request.scaled,
        accumulate=request.accumulate,
        fresh="out" in outputs and outputs["out"] not in outs,
        sequences=work.sequences,
        teams=request.teams,
        entries=inputs["table"].shape[0] if "table" in inputs else 0,
        numbers=len(request.numbers),
        invariant=on_last_axis and (is_batch_invariant() or bool(is_fragile)),
        top=request.top[0],
        last_first=request.top[1],
        nan_least=request.top[2],
    )
    return Description(job, outputs, tuple(starts), shape)


def public(name: str, request: Request) -> str:
    """What the caller calls an operand."""
    return request.operation.public.get(name, name)


def common_shape(shapes: Sequence[tuple[str, Shape]]) -> Shape:
    common: Shape = ()
    for _, shape in shapes:
        common, short = (shape, common) if len(shape) > len(common) else (common, shape)
        if short and short != common:
            lead = len(common) - len(short)
            pairs = list(zip(common[lead:], short, strict=True))
            if any(a != 1 and b != 1 and a != b for a, b in pairs):
                listed = " and ".join(f"{name} has shape {shape}" for name, shape in shapes)
                raise ValueError(f"{listed}, but they must broadcast against each other")
            common = (*common[:lead], *(b if a == 1 else a for a, b in pairs))
    return common


class Widths:
    """The `shapes` of the rows of each width, for a graph that has several. Sizes may be symbolic.

    `kept` and `dropped` are those of what is one a row, with size 1 on the `axis` and without it.
    """

    def __init__(self, graph: Graph, rows: Mapping[str, Shape], axis: Any) -> None:
        rank = max(map(len, rows.values()))
        if len(axes := geometry.resolve_axes(axis, rank)) != 1:
            raise ValueError(f"axis is {axis}, but {graph.name} needs one axis to index its rows")
        [self.axis], named = axes, [(graph.public.get(n, n), tuple(s)) for n, s in rows.items()]
        padded = [(1,) * (rank - len(shape)) + shape for _, shape in named]
        try:
            self.kept = common_shape([("", self.resized(shape, 1)) for shape in padded])
        except ValueError:
            listed = " and ".join(f"{name} has shape {shape}" for name, shape in named)
            raise ValueError(f"{listed}, but their other axes must broadcast") from None
        self.dropped = self.kept[: self.axis] + self.kept[self.axis + 1 :]
        self.shapes: dict[Width, Shape] = {}
        for width in dict.fromkeys(graph.widths.values()):
            alike = [
                pair for name, pair in zip(rows, named, strict=True) if graph.widths[name] == width
            ]
            if isinstance(width, int):
                alike.append(("a selection", self.resized(self.kept, width)))
            size = ((1,) * rank + common_shape(alike))[self.axis - rank]
            self.shapes[width] = self.resized(self.kept, size)
        self.masked = next(width for width in self.shapes if width in graph.masked_widths)

    def resized(self, shape: Shape, size: int) -> Shape:
        return (*shape[: self.axis], size, *shape[self.axis + 1 :])


def shape_of(
    graph: Graph | HandWritten, inputs: Mapping[str, Input], axis: Any, like: Any = None
) -> Shape:
    """What the inputs broadcast to. With short rows, those of the width that `like` names, or by
    default those that a mask applies to."""
    if isinstance(graph, Graph) and graph.has_short_rows:
        widths = Widths(graph, {name: inputs[name].shape for name in graph.inputs}, axis)
        return widths.shapes[graph.widths[like] if like else widths.masked]
    return common_shape([(graph.public.get(n, n), inputs[n].shape) for n in graph.inputs])


def common_type(dtypes: Sequence[str]) -> str:
    """float16 beside bfloat16 is float32. Integers count for nothing."""
    floats = {dtype for dtype in dtypes if "float" in dtype}
    return floats.pop() if len(floats) == 1 else "float64" if "float64" in floats else "float32"


def compute_type(dtypes: Collection[str | None], graph: Graph | HandWritten | None = None) -> str:
    """The type of the arithmetic on arrays of these types."""
    return "float64" if "float64" in dtypes or (graph and graph.in_float64) else "float32"


def _class_for(by_hand: Any, device: str) -> type:
    if by_hand.on_gpu == (device == HOST):
        raise TypeError(
            f"{by_hand.inputs[0]} is on {device}, but {by_hand.operation.__name__} is written for "
            + ("a GPU" if by_hand.on_gpu else "the CPU")
        )
    return by_hand.operation


def _roles(request: Request, operation: Operation | None) -> dict[str, str]:
    graph = request.operation
    read = operation.operands if operation else graph.inputs
    roles = {name: INPUT if name in read else UNUSED for name in graph.inputs}
    if INPUT not in roles.values():
        roles[graph.inputs[0]] = INPUT  # a strategy follows the layout of some input
    roles |= {name: OUTPUT if name in graph.rows else RESULT for name in graph.results}
    return (
        roles
        | dict.fromkeys(request.tallies, TALLY)
        | dict.fromkeys(graph.values, VALUE)
        | _OPTIONS
        | _SELECTED
    )


def _ignores_rows(request: Request, operation: Operation, inputs: dict[str, Layout]) -> bool:
    by_row = {*operation.graph.values, "temperature", "lengths"} & inputs.keys()
    uses_rows = operation.rounds or operation.uses("size", "column", "is_column", "is_inside")
    return not (by_row or uses_rows or request.causal or request.tallies or request.top[0])


def _check_devices(arrays: list[tuple[str, Layout]]) -> None:
    (first, x), *others = arrays
    if not x.device.startswith((HOST, "cuda", "simulator", "phantom")):
        raise TypeError(f"{first} is on {x.device}, but must be on the CPU or a CUDA GPU")
    for name, array in others:
        if array.device != x.device:
            raise ValueError(f"{name} is on {array.device}, but must be on {x.device} with {first}")


class _Work:
    """The shape that a call works on, and how each operand lies over it."""

    def __init__(self, request: Request, inputs: dict[str, Layout], roles: dict[str, str]) -> None:
        self.request, self.roles, self.first = request, roles, next(iter(inputs.values()))
        rows = {name: array for name, array in inputs.items() if roles[name] in (INPUT, UNUSED)}
        self.shape, self.dtype = self.first.shape, self.first.dtype
        if request.broadcasts:
            self.shape = common_shape([(public(n, request), a.shape) for n, a in rows.items()])
            self.dtype = common_type([array.dtype for array in rows.values()])
        whole = next((array for array in rows.values() if array.shape == self.shape), None)
        steps = whole.strides if whole else geometry.dense_strides(self.shape)
        self.order = geometry.slowest_first(self.shape, steps)
        self.axes = geometry.resolve_axes(request.axis, len(self.shape))
        self.varying = self.only(geometry.resolve_axes(request.varies, len(self.shape)))
        self.sequenced = "offsets" in inputs
        self.sequences = inputs["offsets"].shape[0] - 1 if self.sequenced else 0
        # The two shapes of what is one a row: with size 1 on the axes, and without them.
        self.kept = self.only([a for a in range(len(self.shape)) if a not in self.axes])
        self.dropped = tuple(n for a, n in enumerate(self.shape) if a not in self.axes)
        if self.sequenced:
            self.kept = self.dropped = (self.sequences, *self.shape[1:])

    def only(self, axes: Sequence[int]) -> Shape:
        return tuple(n if a in axes else 1 for a, n in enumerate(self.shape))

    def streams(self, seed: Layout | None) -> Shape:
        """The strides of a sampler's random words. Rows that share a seed each have a stream."""
        own = () if seed is None else seed.shape + (1,) * (seed.shape == self.dropped)
        sizes = ((1,) * len(self.shape) + own)[len(own) :]
        sharing = self.only([a for a, size in enumerate(sizes[:-1]) if size == 1])
        steps = geometry.broadcast(sharing, geometry.dense_strides(sharing), self.shape) or ()
        return (*(step * STREAM_WORDS for step in steps[:-1]), 1)

    def output(
        self, name: str, out: Layout | None, dtype: str | None = None, own: Shape | None = None
    ) -> Layout:
        """An output's layout. Its `own` shape may differ from the usual one in axes of size 1."""
        request, role = self.request, self.roles[name]
        shape, dtype = self.shape, dtype or request.type_of(name, self.dtype)
        order = list(range(len(shape))) if request.contiguous else self.order
        if role == RESULT:
            shape = self.kept if request.keepdims else self.dropped
            order = list(range(len(shape)))
        elif role == TALLY:
            shape, order = (request.teams, self.shape[self.axes[0]]), [0, 1]
        elif role == TOP:
            shape = tuple(request.top[0] if a in self.axes else n for a, n in enumerate(shape))
            dtype = "int64" if name == "top_ids" else dtype
        elif isinstance(request.operation, Graph) and request.operation.results[name].boolean:
            shape, dtype = self.varying, "bool"
        if own is not None and own != shape:
            shape, order = own, list(range(len(own)))
        if not out:
            strides = geometry.dense_strides(shape, order)
            return self.first._replace(dtype=dtype, shape=shape, strides=strides)
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, but must have shape {shape}")
        if out.dtype != dtype:
            raise ArgumentTypeError(f"out is {out.dtype}, but must be {dtype}")
        if geometry.overlaps_itself(out.shape, out.strides):
            raise ValueError(f"out has strides {out.strides}, but must not overlap itself")
        return out

    def spread(self, name: str, array: Layout) -> Shape:
        """An operand's stride along each axis of the work."""
        request, role, rank = self.request, self.roles[name], len(self.shape)
        if name in request.along:
            return tuple(array.strides[0] * (a in self.axes) for a in range(rank))
        if name in ("seed", "counter") and prod(array.shape) != 1:
            role = VALUE
        elif name in ("offsets", "seed", "counter", "table"):
            return (array.strides * (name == "offsets") + (0,) * rank)[:rank]
        if role == TALLY:
            return tuple(int(a in self.axes) for a in range(rank))
        if role == TOP:
            return array.strides
        if role == RESULT and request.like:
            moving = (step for size, step in zip(*array[2:4], strict=True) if size != 1)
            return tuple(0 if size == 1 else next(moving) for size in self.kept)
        if name == "lengths" and len(self.axes) > 1:
            raise ValueError(f"axis is {self.axes}, but must be a single axis beside lengths")
        is_index = name in request.operation.indices
        exact = not request.broadcasts and (is_index or role in (INPUT, UNUSED))
        exact = exact and name not in request.number_rows
        target = self.shape
        if role in (VALUE, RESULT):
            lacks_axes = exact or name == "lengths" or array.shape == self.dropped
            target = self.dropped if lacks_axes else self.kept
        strides = geometry.broadcast(array.shape, array.strides, target)
        if strides is None or (exact and array.shape != target):
            must = "have shape" if exact else "broadcast to"
            either = f"have shape {self.dropped} or " * (role == VALUE and target != self.dropped)
            raise ValueError(
                f"{public(name, request)} has shape {array.shape}, but must {either}{must} {target}"
            )
        if len(target) == rank:
            return strides
        remaining = iter(strides)
        return tuple(0 if a in self.axes else next(remaining) for a in range(rank))


def first_causal_length(causal: bool | str, shape: Shape, axes: Shape) -> int:
    """How many entries the first query keeps. Each later one keeps one more."""
    if len(shape) < 2 or axes != (len(shape) - 1,):
        raise ValueError(
            f"causal needs scores of two axes or more, normalised along the last, "
            f"but the shape is {shape} and axis is {axes}"
        )
    queries, keys = shape[-2:]
    if causal is True and queries != keys:
        raise ValueError(
            f"causal is True, but the scores are {queries} x {keys}: for scores that are not "
            'square it must be "top_left" or "bottom_right"'
        )
    return 1 + (keys - queries if causal == "bottom_right" else 0)
