"""Cut a graph of several widths into stages: graphs of one width, each of which is one job.

    weights, experts = ns.top_k(ns.softmax(x), 8)       stage 1, as wide as x, selects
    return weights / weights.sum(), experts             stage 2, 8 wide, divides

So no strategy knows two widths. `indexing.py` lists the tasks, and this file groups them. A stage
works out the reductions of its own width itself, and takes those of other widths as row values.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .indexing import Indexed, Task, Tasks
from .mistakes import TooLarge
from .nodes import SIZED, Graph, Node, Top, Width, node, ordered, result_names, substituted
from .saving import fits, saved
from .widths import one_width

_BY_INDEX = ("indexed", "matching", "put")


class Stage(NamedTuple):
    """Its graph's operands are the whole graph's, earlier stages' arrays, and `Cut`'s own."""

    graph: Graph
    width: Width
    makes: tuple[str, ...]  # the array of each output of its job, or "" for that of a "put"
    top: Top | None  # it selects: its graph's first result is the key, and has two outputs
    reads: frozenset[str]  # the arrays that it needs, whole or by index


class Cut(NamedTuple):
    stages: tuple[Stage, ...]
    results: Mapping[str, str]  # the array that holds each of the graph's
    widths: Mapping[Width, Width]  # `Graph.widths`, with those of the stages' arrays
    indexed: Mapping[str, Indexed]  # row values that point at a row. Each has a "step_" in bytes
    sizes: Mapping[str, Width]  # row values that say how wide a row is


@functools.lru_cache(maxsize=256)
def cut(graph: Graph, limits: tuple[str, ...] = (), in_float64: bool = False) -> Cut:
    """`limits` are those of the options "mask", "lengths" and "causal" that the call has."""
    graph = replace(graph, in_float64=in_float64)
    try:
        return _Cutter(Tasks(graph, limits, repeats=True)).cut()
    except TooLarge:
        return _Cutter(Tasks(graph, limits, repeats=False)).cut()


def graphs_of(graph: Graph) -> list[Graph]:
    """The graphs of one width that run any graph, in order."""
    return (
        [s.graph for s in cut(graph, (), graph.in_float64).stages]
        if graph.has_short_rows
        else [graph]
    )


class _Cutter:
    def __init__(self, found: Tasks) -> None:
        self.found, self.graph, self.results = found, found.graph, dict(found.results)
        self.owners: dict[Node, frozenset[Width]] = {}
        self.numbers: dict[Node, Task] = {}  # the task of each that another width needs
        self.needs: dict[Task, list[Task]] = {}
        wanted = [task for task in found.tasks if task.makes[-1] in self.results.values()]
        wanted = [task if task.width else self.placed(task) for task in wanted]
        self.pending: list[Task] = ordered(wanted, arguments=self.needs_of)  # type: ignore[arg-type, assignment]
        self.rows = {name for task in found.tasks if task.width for name in task.makes}
        self.forward_values()

    def owners_of(self, number: Node) -> frozenset[Width]:
        """The widths of the reductions that a number is worked out from."""
        owners = self.owners
        for each in ordered([number], lambda v: v in owners or _reduces(v)):
            if each in owners:
                continue
            if not _reduces(each):
                owners[each] = frozenset().union(*(owners[arg] for arg in each.args))
            elif each.op in SIZED:
                owners[each] = frozenset([self.found.widths[each.data or self.graph.inputs[0]]])
            else:
                rows = [v for v in ordered([each], lambda v: not v.per_row) if not v.per_row]
                owners[each] = frozenset([self.found.width_of(rows[-1])])
        return owners[number]

    def steps(self, task: Task) -> tuple[list[Node], list[Node]]:
        """What a stage computes for a task, and the numbers that it takes from earlier ones.

        A "put" takes all its numbers, since the row that it amends has needed them already.
        """

        def is_foreign(each: Node) -> bool:
            owners = self.owners_of(each) if each.per_row else frozenset()
            return len(owners) == 1 and (task.amends or task.width not in owners)

        found = ordered([task.value], is_foreign)
        return [v for v in found if not is_foreign(v)], list(filter(is_foreign, found))

    def arrays(self, steps: Sequence[Node]) -> list[str]:
        whole = [each.data for each in steps if each.op in ("input", "converted")]
        return whole + [self.found.indexed[name].array for name in _by_index(steps)]

    def needs_of(self, task: Task) -> list[Task]:
        if task not in self.needs:
            steps, foreign = self.steps(task)
            for each in foreign:
                if each not in self.numbers:
                    name, [width] = self.found.new_array("number", None), self.owners[each]
                    self.numbers[each] = Task((name,), saved(each, each)[0], width)
            arrays = set(self.arrays(steps))
            makers = (other for other in self.found.tasks if arrays.intersection(other.makes))
            self.needs[task] = [self.numbers[each] for each in foreign]
            self.needs[task] += [t for t in makers if not (t.amends and t.makes == task.makes)]
        return self.needs[task]

    def placed(self, number: Task) -> Task:
        """A result that is one a row, in the width where it waits for the fewest stages."""

        @functools.cache
        def delay(task: Task) -> int:
            return 1 + max(map(delay, self.needs_of(task)), default=0)

        widths = self.owners_of(number.value) or [self.found.widths[self.graph.inputs[0]]]
        ways = [number._replace(width=width) for width in sorted(widths, key=str)]
        return min(ways, key=lambda task: (delay(task), task.width in self.graph.masked_widths))

    def forward_values(self) -> None:
        """Let a selection write a result itself, where that is all that its values are for."""
        for selection in [task for task in self.pending if task.top]:
            values = selection.makes[0]
            readers = [task for task in self.pending if values in self.arrays(self.steps(task)[0])]
            if len(readers) == 1 and readers[0].value.op == "input":
                for name, array in self.results.items():
                    if (array,) == readers[0].makes:
                        self.results[name] = values
                        self.pending.remove(readers[0])

    def cut(self) -> Cut:
        stages = []
        while self.pending:
            tasks = self.next_tasks()
            while not fits((stage := self.stage(tasks)).graph):
                if len(tasks) == 1:
                    raise TooLarge(f"{self.graph.name} has too many operands: use two formulas")
                tasks = tasks[: len(tasks) // 2]
            stages.append(stage)
            self.pending = [task for task in self.pending if task not in tasks]
        sizes = {name: width for width, name in self.found.sizes.items()}
        return Cut(tuple(stages), self.results, self.found.widths, self.found.indexed, sizes)

    def next_tasks(self) -> list[Task]:
        """The next stage's tasks. Work that nothing waits for is put off, and short rows go
        first, so that a long row is read as seldom as it can be."""
        pending = set(self.pending)
        ready = [task for task in self.pending if pending.isdisjoint(self.needs[task])]
        awaited = {need for task in pending for need in self.needs[task]}
        is_long = self.graph.masked_widths.__contains__
        width = min(ready, key=lambda task: (task not in awaited, is_long(task.width))).width
        tasks = [task for task in ready if task.width == width]
        if selections := [task for task in tasks if task.top]:  # its key is its job's one row
            return [selections[0], *(task for task in tasks if task.makes[0] not in self.rows)]
        return sorted(tasks, key=lambda task: task.makes[0] not in self.rows)

    def passes_integers_on(self, task: Task) -> bool:
        """Whether it gives integers from a row of the caller's, which float32 might round."""
        if task.value.op != "cast" or "int" not in task.value.data:
            return False
        steps = ordered([task.value], lambda each: each.boolean or each.op in _BY_INDEX)
        integers = {each.data for each in self.graph.find("converted")}
        return not integers.isdisjoint(self.arrays(steps))

    def stage(self, tasks: Sequence[Task]) -> Stage:
        """The tasks come in the order of a job's outputs: rows, and then numbers."""
        graph, width, top = self.graph, tasks[0].width, tasks[0].top
        assert width
        swaps = {
            each: saved(each, node("value", data=self.numbers[each].makes[0]))[1]
            for task in tasks
            for each in self.steps(task)[1]
        }
        made = substituted((task.value for task in tasks), swaps)
        steps = ordered(made[task.value] for task in tasks)
        are_rows = [task.makes[0] in self.rows for task in tasks]
        names = result_names(are_rows)
        own = [name for name in graph.inputs if graph.widths[name] == width]
        inputs = [each.data for each in steps if each.op in ("input", "converted")]
        values = [each.data for each in steps if each.op in ("value", "integer")]
        labels = {self.found.made.get(each): name for each, name in graph.labels.items()}
        stage = replace(
            graph,
            # The first of the graph's own rows comes too, since new rows follow its layout.
            inputs=tuple(dict.fromkeys([*own[:1], *inputs])) or graph.inputs[:1],
            values=tuple(dict.fromkeys([*values, *_by_index(steps)])),
            results={name: made[task.value] for name, task in zip(names, tasks, strict=True)},
            rows=frozenset(names[: sum(are_rows)]),
            in_float64=graph.in_float64 or any(map(self.passes_integers_on, tasks)),
            labels={made[each]: name for each, name in labels.items() if each in made},
        )
        makes = ("" if task.amends else name for task in tasks for name in task.makes)
        amended = (task.makes[0] for task in tasks if task.amends)
        reads = frozenset([*self.arrays(steps), *values]).difference(amended)
        return Stage(one_width(stage), width, tuple(makes), top, reads)


def _reduces(number: Node) -> bool:
    """Whether it takes a whole row. So does the end of a loop, whose steps must stay together."""
    takes_row = any(not arg.per_row for arg in number.args)
    return takes_row or number.op in (*SIZED, "final", "root")


def _by_index(steps: Sequence[Node]) -> list[str]:
    """The `Indexed` operands of some steps."""
    names = [each.data for each in steps if each.op in _BY_INDEX]
    return names + [f"{each.data}_ids" for each in steps if each.op == "matching"]
