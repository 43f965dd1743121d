"""A formula's graph as JSON, and back. Exported models hold this text, so it is a stored format.

Each node is `[op, data, *arguments]`, and names its arguments by their places in the list.
"""

import json
import re
from typing import Any

from .names import identifier, operand_name, result_names
from .nodes import Graph, Node, node, ordered

VERSION = 1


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


def _graph(stored: dict[str, Any]) -> Graph:
    """Names and numbers go into a kernel's source, so nothing else may pass for one."""
    public = stored["inputs"] | stored["values"]
    for name in public:
        if operand_name(_word(name)[:40], ()) != name[:40]:
            raise ValueError(f"{name!r} cannot name an operand")
    nodes: list[Node] = []
    for op, data, *args in stored["nodes"]:
        if not isinstance(data, int | float | None):
            _word(data)
        nodes.append(node(_word(op), *(nodes[place] for place in args), data=data))
    places, per_element = zip(*stored["results"], strict=True)
    names = result_names(per_element)
    return Graph(
        identifier(stored["name"]),
        tuple(stored["inputs"]),
        tuple(stored["values"]),
        {name: nodes[place] for name, place in zip(names, places, strict=True)},
        frozenset(name for name, is_row in zip(names, per_element, strict=True) if is_row),
        public=public,
    )


def _word(text: Any) -> str:
    if not re.fullmatch(r"[A-Za-z]\w*", text, re.ASCII):
        raise ValueError(f"{text!r} is not a name")
    return text
