"""Run a graph of several widths: a launch for each of its stages, all in one launcher."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ..graph.nodes import Graph, Node, node
from ..graph.stages import Stage, cut
from ..job import FLOATS, ITEMSIZE, Scalars
from ..launcher import Launcher, view
from ..layout import Shape, broadcast, dense_strides, slowest_first
from .arguments import Input, is_plain_number, take
from .call import DEFAULTS, empty, launching, number_row, run
from .describe import Request, Widths, common_type, first_causal_length, public
from .overlap import Extent, require_apart

_LIMITS = ("mask", "lengths", "causal")


@launching
def run_stages(
    launcher: Launcher,
    request: Request,
    inputs: dict[str, Input],
    scalars: Scalars,
    outs: Sequence[Any],
    numbers: Sequence[Any],
) -> list[Any]:
    """As `call.run`. Of `request.like`, a number's shape must be None."""
    call = _StagedCall(launcher, request, inputs, dict(zip(request.numbers, numbers, strict=True)))
    results = list(call.cut.results.values())
    given = {array: out for array, out in zip(results, outs, strict=False) if out is not None}
    call.check_overlaps(given)
    direct = {array: out for array, out in given.items() if call.can_fill(array)}
    for stage in call.cut.stages:
        call.launch(stage, scalars, direct)
    return [
        call.copy(array, given[array]) if array in given.keys() - direct else call.made[array]
        for array in results
    ]


class _StagedCall:
    def __init__(
        self,
        launcher: Launcher,
        request: Request,
        inputs: dict[str, Input],
        numbers: dict[str, Any],
    ) -> None:
        graph = request.operation
        assert isinstance(graph, Graph)
        self.launcher, self.request, self.graph, self.numbers = launcher, request, graph, numbers
        self.first = next(iter(inputs.values()))
        self.widths = Widths(
            graph, {name: inputs[name].shape for name in graph.inputs}, request.axis
        )
        common = common_type([inputs[name].dtype for name in graph.inputs])
        likes = request.like or [(self.usual_type(name, common), None) for name in graph.results]
        in_float64 = graph.in_float64 or "float64" in (common, *(dtype for dtype, _ in likes))
        self.compute = "float64" if in_float64 else "float32"
        has = {*inputs, "causal"} if request.causal else inputs
        self.cut = cut(graph, tuple(name for name in _LIMITS if name in has), in_float64)
        self.likes = dict(zip(self.cut.results.values(), likes, strict=True))
        self.made: dict[str, Any] = {}  # what the stages have written
        self.arrays = {
            name: number_row(x.array, self.compute, self.first) if is_plain_number(x.array) else x
            for name, x in inputs.items()
        }

    def usual_type(self, result: str, common: str) -> str:
        request, own = self.request, self.graph.types.get(result)
        if own and not (own in FLOATS and request.dtype):
            return own
        if result in self.graph.rows and not self.graph.lists_numbers:
            return request.dtype or common
        return request.row_dtype or common_type([common, "float32"])

    # The caller's outputs

    def check_overlaps(self, given: Mapping[str, Any]) -> None:
        """Each job checks only its own operands, and only a whole row of each."""
        if given:
            pairs = [(n, x, False) for n, x in self.arrays.items()]
            pairs += [("out", take("out", out), True) for out in given.values()]
            extents = [
                Extent.of(public(name, self.request), x.layout, written, name in self.graph.inputs)
                for name, x, written in pairs
            ]
            extents = [
                each._replace(per_element=True) if each.written else each for each in extents
            ]
            require_apart(
                self.launcher, extents, [self.launcher.array(x.array) for _, x, _ in pairs]
            )

    def can_fill(self, array: str) -> bool:
        """Whether a stage may write a result into the caller's array, which may be an input too."""
        stages, width = self.cut.stages, self.cut.widths[array]
        stage, *later = stages[next(k for k, each in enumerate(stages) if array in each.makes) :]
        shape, indexed = self.widths.shapes[width], self.cut.indexed
        alike = {name for name in self.graph.inputs if self.arrays[name].shape == shape}
        read = {indexed[name].array for name in stage.graph.values if name in indexed}
        return read.union(*(each.reads for each in later)).isdisjoint({array, *alike})

    def copy(self, array: str, out: Any) -> Any:
        source = take(array, self.made[array])
        graph = _copying("float" in source.dtype, self.compute == "float64")
        request = Request(graph, None, like=((source.dtype, None),))
        return run(request, {"x": source}, DEFAULTS, out)[0]

    # A stage's job

    def launch(self, stage: Stage, scalars: Scalars, direct: Mapping[str, Any]) -> None:
        graph, shape = stage.graph, self.widths.shapes[stage.width]
        inputs, numbers = self.rows(stage), dict[str, Any]()
        leader = next((x for x in inputs.values() if x.shape == shape), None)
        order = slowest_first(shape, leader.layout.strides) if leader else None
        for name in graph.values:
            if type(value := self.value(name)) is Input:
                inputs[name] = value
            elif value is not None:
                numbers[name] = value
        is_masked = stage.width in self.graph.masked_widths
        options = ["mask", "lengths"] if is_masked else []
        options += ["temperature"] if graph.temperature else []
        options += ["seed", "counter"] if graph.draw else []
        inputs |= {name: self.arrays[name] for name in options if name in self.arrays}

        are_rows = [True] * bool(stage.top) + [name in graph.rows for name in graph.results]
        outs, likes = [], []
        for place, (array, is_row) in enumerate(zip(stage.makes, are_rows, strict=True)):
            usual = "int64" if stage.top and place == 1 else self.compute
            dtype, own = self.likes.get(array or "", (usual, None))
            whole = self.widths.shapes[stage.top.k] if stage.top and is_row else shape
            if not is_row:
                is_dropped = array in self.likes and not self.request.keepdims
                own = self.widths.dropped if is_dropped else self.widths.kept
            elif own is None:
                own = whole
            if array in direct:
                outs.append(direct[array])
            else:
                strides = dense_strides(own, order if own == whole and is_row else None)
                is_plain = self.request.contiguous and array in self.likes
                outs.append(empty(self.like, own, dtype, None if is_plain else strides))
            likes.append((dtype, own))

        request = Request(
            graph,
            self.widths.axis,
            scaled=self.request.scaled and bool(graph.temperature),
            causal=is_masked and self.request.causal,
            numbers=tuple(numbers),
            broadcasts=True,
            like=tuple(likes),
            top=tuple(stage.top or (0, False, False)),  # type: ignore[arg-type]
        )
        made = run(request, inputs, scalars, tuple(outs), list(numbers.values()))
        self.made |= {array: each for array, each in zip(stage.makes, made, strict=True) if array}

    @property
    def like(self) -> Any:
        return self.launcher.array(self.first.array)

    def array(self, name: str) -> Input:
        return self.arrays[name] if name in self.arrays else take(name, self.made[name])

    def rows(self, stage: Stage) -> dict[str, Input]:
        """The inputs, which must broadcast to the whole batch even if the stage reads none."""
        shape, (first, *others) = self.widths.shapes[stage.width], stage.graph.inputs
        rows = {name: self.array(name) for name in others}
        x = self.array(first) if self.cut.widths[first] == stage.width else self.nothing()
        if all(each.shape != shape for each in (x, *rows.values())):
            x = self.seen(x, shape, self.strides(first, x, shape))
        return {first: x} | rows

    def value(self, name: str) -> Any:
        """A row value of a stage: an `Input`, a number, or None if only its job's hook reads it."""
        widths, cut = self.widths, self.cut
        if name in cut.sizes:
            return widths.shapes[cut.sizes[name]][widths.axis]
        if (operand := name.removeprefix("step_")) in cut.indexed:
            array, width = cut.indexed[operand]
            strides = self.strides(array, x := self.array(array), widths.shapes[width])
            if name != operand:
                return strides[widths.axis] * ITEMSIZE[x.dtype]
            return self.seen(x, widths.kept, strides)
        if name == "row_lengths":
            strides = self.strides("lengths", x := self.arrays["lengths"], widths.dropped)
            return self.seen(x, widths.kept, (*strides[: widths.axis], 0, *strides[widths.axis :]))
        if name == "row_causal":
            return self.causal_lengths
        if name in self.arrays or name in self.made:
            return self.array(name)
        return self.numbers.get(name)

    @functools.cached_property
    def causal_lengths(self) -> Input:
        """How many keys each query keeps. An array, since the short rows have no such option."""
        shape = self.widths.shapes[self.widths.masked]
        start = first_causal_length(self.request.causal, shape, (self.widths.axis,))
        request = Request(_COUNTING, numbers=("start",), like=((self.compute, None),))
        queries = self.seen(self.nothing(), shape[-2:-1], (0,))
        [lengths] = run(request, {"x": queries}, DEFAULTS, None, [start])
        return self.seen(take("causal", lengths), (shape[-2], 1), (1, 0))

    def nothing(self) -> Input:
        """An input for a job that reads none."""
        return take("", empty(self.like, (), self.compute))

    def strides(self, name: str, x: Input, shape: Shape) -> Shape:
        if (strides := broadcast(x.shape, x.layout.strides, shape)) is None:
            shown = public(name, self.request)
            raise ValueError(f"{shown} has shape {x.shape}, but must broadcast to {shape}")
        return strides

    def seen(self, x: Input, shape: Shape, strides: Shape) -> Input:
        return take("", view(self.launcher.array(x.array), shape, strides))


def _of_one_row(name: str, out: Node, *values: str, in_float64: bool = False) -> Graph:
    return Graph(name, ("x",), values, {"out": out}, frozenset(["out"]), in_float64=in_float64)


@functools.cache
def _copying(is_float: bool, in_float64: bool) -> Graph:
    return _of_one_row(
        "copy", node("input" if is_float else "converted", data="x"), in_float64=in_float64
    )


_COUNTING = _of_one_row("count", node("column") + node("value", data="start"), "start")
