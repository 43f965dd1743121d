"""A formula's graph as JSON, and back. Exported models hold this text, so it is a stored format.

Each node is `[op, data, *arguments]`, and names its arguments by their places in the list.
The first release's operands lack the prefix `arg_`, which `upgraded` gives them.
"""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Any

from .nodes import (
    ARGUMENT,
    Draw,
    Graph,
    Node,
    Scan,
    Top,
    identifier,
    node,
    ordered,
    result_names,
    unused,
    where,
)
from .widths import with_widths

VERSION = 1
# The first release's names of some operations.
_RENAMED = {"peak": "row_max", "guess": "iterate", "exp_gap": "exp_shifted"}
_RECORDS = {"scan": Scan, "top_ids": Top, "perturbed": Draw}  # which JSON holds as lists
MOST_SEEDS = 32  # more operands than a kernel takes


def _between(low: Node, high: Node) -> Node:
    """A number strictly between the two, if there is one."""
    return where(low > -math.inf, low / 2 + high / 2, high - (node("absolute", high) + 1))


# The first release's filters searched for their cut with these.
_RETIRED: dict[str, Callable[..., Node]] = {"between": _between, "as_stored": lambda value: value}


def to_text(graph: Graph) -> str:
    places = {each: place for place, each in enumerate(ordered(graph.results.values()))}
    stored = {
        "version": VERSION,
        "name": identifier(graph.name),
        "inputs": {name: graph.public[name] for name in graph.inputs},
        "values": {name: graph.public[name] for name in graph.values},
        "nodes": [[each.op, each.data, *map(places.get, each.args)] for each in places],
        "results": [[places[each], name in graph.rows] for name, each in graph.results.items()],
    }
    if graph.in_float64:
        stored["float64"] = True
    return json.dumps(stored, separators=(",", ":"))


def from_text(text: str) -> Graph:
    try:
        stored = json.loads(text)
        if stored["version"] == VERSION:
            return _graph(stored)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"a stored formula is damaged: {error}") from None
    raise ValueError(
        f"a stored formula has version {stored['version']}, but this numbasoftmax reads only "
        f"version {VERSION}: upgrade it"
    )


@functools.lru_cache(maxsize=256)
def upgraded(program: str, names: str) -> tuple[str, str]:
    """A program that an exported model holds, and its operands' names, as they are today.

    The program is a formula's text and any derivatives, each after a bar. Others come back as
    they are.
    """
    text, *derivatives = program.split("|")
    try:
        stored = json.loads(text)
        renamed = {old: ARGUMENT + old for old in (*stored["inputs"], *stored["values"])}
        if stored["version"] != VERSION or all(old.startswith(ARGUMENT) for old in renamed):
            return program, names
        for group in ("inputs", "values"):
            stored[group] = {renamed[old]: public for old, public in stored[group].items()}
        for step in stored["nodes"]:
            if step[0] in ("input", "value", "integer"):
                step[1] = renamed[step[1]]
    except (ValueError, LookupError, TypeError, AttributeError):  # `from_text` says what is wrong
        return program, names
    # A derivative's seeds were dy, dy2 and so on, less those that the formula's operands had taken.
    for _ in range(MOST_SEEDS):
        renamed[unused("dy", renamed)] = unused("dy", renamed.values())

    def rename(words: str) -> str:
        return re.sub(r"\w+", lambda word: renamed.get(word[0], word[0]), words)

    steps = [json.dumps(stored, separators=(",", ":"))]
    for derivative in derivatives:
        kind, operands, *results = derivative.split(" ")
        steps.append(" ".join([kind, rename(operands), *results]))
    return "|".join(steps), rename(names)


def _graph(stored: dict[str, Any]) -> Graph:
    """Names and numbers go into a kernel's source, so nothing else may pass for one."""
    public = stored["inputs"] | stored["values"]
    for name in public:
        if not _word(name).startswith(ARGUMENT):
            raise ValueError(f"{name!r} cannot name an operand")
    nodes: list[Node] = []
    for op, data, *args in stored["nodes"]:
        for each in data if op in _RECORDS else [data]:
            if not isinstance(each, int | float | None):
                _word(each)
        data = _RECORDS[op](*data) if op in _RECORDS else data
        given = [nodes[place] for place in args]
        if op in _RETIRED:
            nodes.append(_RETIRED[op](*given))
        else:
            nodes.append(node(_RENAMED.get(_word(op), op), *given, data=data))
    places, per_element = zip(*stored["results"], strict=True)
    names = result_names(per_element)
    graph = Graph(
        identifier(stored["name"]),
        tuple(stored["inputs"]),
        tuple(stored["values"]),
        {name: nodes[place] for name, place in zip(names, places, strict=True)},
        frozenset(name for name, is_row in zip(names, per_element, strict=True) if is_row),
        in_float64=bool(stored.get("float64")),
        public=public,
    )
    return with_widths(graph)


def _word(text: Any) -> str:
    if not re.fullmatch(r"[A-Za-z]\w*", text, re.ASCII):
        raise ValueError(f"{text!r} is not a name")
    return text
