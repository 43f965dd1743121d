"""Run a graph of several widths: a launch for each of its stages, all in one launcher."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..graph.nodes import Graph, Node, node
from ..graph.stages import Stage, cut
from ..job import FLOATS, ITEMSIZE, Scalars
from ..launcher import Launcher, view
from ..layout import Shape, broadcast, dense_strides, slowest_first
from .arguments import Input, is_plain_number, take
from .call import DEFAULTS, empty, launching, number_row, run
from .describe import Request, Widths, common_type, compute_type, first_causal_length, public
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
    call = _CallInStages(
        launcher, request, inputs, dict(zip(request.numbers, numbers, strict=True))
    )
    results = list(call.cut.results.values())
    given = {array: out for array, out in zip(results, outs, strict=False) if out is not None}
    call.check_overlaps(given.values())
    direct = {array: out for array, out in given.items() if call.can_fill(array)}
    for stage in call.cut.stages:
        call.launch(stage, scalars, direct)
    return [
        call.copy(array, given[array]) if array in given.keys() - direct else call.made[array]
        for array in results
    ]


class _CallInStages:
    """It knows each array by its name in the `Cut`: the caller's `arrays`, and those `made`."""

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
        first, shapes = next(iter(inputs.values())), {n: inputs[n].shape for n in graph.inputs}
        self.like, self.widths = launcher.array(first.array), Widths(graph, shapes, request.axis)
        common = common_type([inputs[name].dtype for name in graph.inputs])
        likes = request.like or [(request.type_of(name, common), None) for name in graph.results]
        self.compute = compute_type([common, *(dtype for dtype, _ in likes)], graph)
        has = {*inputs, "causal"} if request.causal else inputs
        self.cut = cut(graph, tuple(n for n in _LIMITS if n in has), self.compute == "float64")
        self.likes = dict(zip(self.cut.results.values(), likes, strict=True))
        self.made: dict[str, Any] = {}  # what the stages have written
        self.arrays = {
            name: number_row(x.array, self.compute, first) if is_plain_number(x.array) else x
            for name, x in inputs.items()
        }

    # The caller's outputs

    def check_overlaps(self, outs: Iterable[Any]) -> None:
        """Check the outputs against every input, since each stage's job knows only its own."""
        operands = [*self.arrays.items(), *(("out", take("out", out)) for out in outs)]
        rows = ("out", *self.graph.inputs)
        extents = [
            Extent.of(public(name, self.request), x.layout, name == "out", name in rows)
            for name, x in operands
        ]
        require_apart(self.launcher, extents, [self.launcher.array(x.array) for _, x in operands])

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
        graph = _COPYING if source.dtype in FLOATS else _COPYING_INTEGERS
        request = Request(graph, None, like=((source.dtype, None),))
        return run(request, {"x": source}, DEFAULTS, out)[0]

    # A stage's job

    def launch(self, stage: Stage, scalars: Scalars, direct: Mapping[str, Any]) -> None:
        """`direct` has the caller's arrays for some of the results."""
        graph, inputs, numbers = stage.graph, self.rows(stage), dict[str, Any]()
        likes = self.outputs(stage)
        outs = tuple(
            direct[array] if array in direct else self.allocated(array, *like, inputs)
            for array, like in zip(stage.makes, likes, strict=True)
        )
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
        made = run(request, inputs, scalars, outs, list(numbers.values()))
        self.made |= dict(zip(stage.makes, made, strict=True))

    def outputs(self, stage: Stage) -> list[tuple[str, Shape]]:
        """The type and the shape of each. What only a later stage reads is never rounded."""
        graph, widths = stage.graph, self.widths
        if stage.top:
            rows = [(dtype, widths.shapes[stage.top.k]) for dtype in (self.compute, "int64")]
        else:
            rows = [(self.compute, widths.shapes[stage.width])] * len(graph.rows)
        found = []
        for place, array in enumerate(stage.makes):
            is_dropped = array in self.likes and not self.request.keepdims
            number = self.compute, widths.dropped if is_dropped else widths.kept
            dtype, shape = rows[place] if place < len(rows) else number
            dtype, own = self.likes.get(array, (dtype, None))
            found.append((dtype, shape if own is None else own))
        return found

    def allocated(self, array: str, dtype: str, shape: Shape, rows: Mapping[str, Input]) -> Any:
        """A new array, whose axes lie in memory in the same order as in a row of its shape."""
        alike = [x.layout.strides for x in rows.values() if x.shape == shape]
        in_c_order = not alike or (self.request.contiguous and array in self.likes)
        order = None if in_c_order else slowest_first(shape, alike[0])
        return empty(self.like, shape, dtype, dense_strides(shape, order))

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


def _of_one_row(name: str, out: Node, *values: str) -> Graph:
    return Graph(name, ("x",), values, {"out": out}, frozenset(["out"]))


_COPYING = _of_one_row("copy", node("input", data="x"))
_COPYING_INTEGERS = replace(_of_one_row("copy", node("converted", data="x")), in_float64=True)
_COUNTING = _of_one_row("count", node("column") + node("value", data="start"), "start")
