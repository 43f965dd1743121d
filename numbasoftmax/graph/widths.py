"""Which of a formula's rows must be equally wide, and which of them a call's mask applies to.

Only a call knows how wide an argument is. So until then a width goes by the name of an operand
that has it, or is the `k` of a selection. Rows that meet element by element share one width.
"""

from dataclasses import replace

from .nodes import SIZED, Graph, Node, Width, node, ordered


def with_widths(graph: Graph) -> Graph:
    """A graph as it was recorded, with its `widths` and `masked_widths` if it has short rows."""
    short_rows, widths = graph.find("gather", "top_ids"), _groups(graph)
    if not short_rows and not any(isinstance(width, int) for width in widths):
        return one_width(graph)
    widths |= {name: widths[graph.results[name].width or graph.inputs[0]] for name in graph.rows}
    whole = {widths[name] for name in graph.inputs} - {widths[x.width or ""] for x in short_rows}
    masked = frozenset(whole or [widths[graph.inputs[0]]])
    return replace(graph, widths=widths, masked_widths=masked)


def _groups(graph: Graph) -> dict[Width, Width]:
    """For each name of a width, the one that stands for all that must equal it.

    That is the number if there is one, and otherwise the first operand.
    """
    found: dict[Width, Width] = {name: name for name in graph.inputs}
    for each in ordered(graph.results.values()):
        if each.op in SIZED and each.data:
            found.setdefault(each.data, each.data)
        rows = [each] if each.op in ("gather", "top_ids") else each.args
        met = {found.setdefault(row.width, row.width) for row in rows if row.width}
        if len(met) > 1:
            if len(numbers := sorted(width for width in met if isinstance(width, int))) > 1:
                raise TypeError(
                    f"in {graph.name}, one row meets rows of {numbers[0]} and of {numbers[1]} "
                    "elements. Instead, give it an argument for each width"
                )
            kept = numbers[0] if numbers else next(name for name in found if name in met)
            found = {name: kept if width in met else width for name, width in found.items()}
    return found


def one_width(graph: Graph) -> Graph:
    """The graph as a kernel takes it, in which all rows are equally wide and no node says so."""
    made: dict[Node, Node] = {}
    for each in ordered(graph.results.values()):
        data = None if each.op in SIZED else each.data
        made[each] = node(each.op, *(made[arg] for arg in each.args), data=data)
    labels = {made[each]: name for each, name in reversed([*graph.labels.items()]) if each in made}
    results = {name: made[each] for name, each in graph.results.items()}
    return replace(graph, results=results, labels=labels, widths={}, masked_widths=frozenset())
