"""From what a user passes, a name or a callable, to a variant."""

from dataclasses import dataclass, replace
from difflib import get_close_matches
from inspect import getdoc
from typing import Any

import numbasoftmax as ns
from numbasoftmax.job import FLOATS
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.ladder import RUNGS
from numbasoftmax.lab.peers import PEERS
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.workbench.display import Table
from numbasoftmax.lab.workbench.kernels import kernel
from numbasoftmax.lab.workbench.variant import Variant, function, library, timed


@dataclass(frozen=True, eq=False, repr=False)
class Peer(Variant):
    """Another library, which `peers.py` knows how to call."""


def variants() -> Table:
    """The ladder's rungs, each with its idea."""
    rows = {
        name: {
            "device": rung.device,
            "operation": rung.operation,
            "settings": ", ".join(f"{key}={value}" for key, value in rung.settings.items()),
            "idea": getdoc(vars(rung)["body"]),
        }
        for name, rung in RUNGS.items()
    }
    return Table.of(rows)


def resolve(given: Any, *, peers: bool = False) -> Variant:
    if isinstance(given, Variant):
        return given
    if is_public(given):
        return replace(library(), operation=given.__name__)
    if callable(given):
        if type(given).__name__ == "CUDADispatcher":
            return kernel(given)
        return replace(function(given), device=None, operation=None)  # those of the others
    known = {**RUNGS, OURS: library()}
    if peers:
        known |= {peer.name: Peer(peer.name, None, None) for peer in PEERS}
    return pick(given, known)


def is_public(given: Any) -> bool:
    return any(given is getattr(ns, name) for name in ns.__all__)


def resolve_all(given: tuple[Any, ...], *, peers: bool = False) -> list[Variant]:
    """With distinct names: two runs of one cell give two variants of the same name."""
    if not given:
        raise ValueError("name at least one variant: lab.variants() lists the ladder's")
    found = [resolve(item, peers=peers) for item in given]
    names = [variant.name for variant in found]
    repeats = [names[:place].count(name) for place, name in enumerate(names)]
    pairs = zip(found, repeats, strict=True)
    return [replace(v, name=f"{v.name} #{n + 1}") if n else v for v, n in pairs]


def pick(name: Any, known: dict[str, Any]) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"{name!r} is not a variant, the name of one, or a callable")
    if name not in known:
        near = get_close_matches(name, known) or known
        raise ValueError(f"nothing is called {name!r}. Try: {', '.join(near)}")
    return known[name]


def case_for(chosen: list[Variant], shape: Any, dtype: str, **options: Any) -> Case:
    """The work that all these variants do."""
    operations = {v.operation for v in chosen if v.operation} | {options.pop("operation", None)}
    heats = {v.temperature for v in chosen if "body" in vars(v)} or {1.0}
    if len(operations - {None}) > 1 or len(heats) > 1:
        raise ValueError(
            "these variants differ in operation or temperature, so they do not compare"
        )
    sizes = shape if isinstance(shape, tuple | list) else ()
    if not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError(f"shape is {shape!r}, but must be positive integers, such as (4096, 1024)")
    if not -len(shape) <= options.get("axis", -1) < len(shape):
        raise ValueError(f"axis is {options['axis']}, but must be an axis of {shape}")
    operation = timed(next(filter(None, operations), "softmax"))
    if dtype not in FLOATS:
        raise ValueError(f"dtype is {dtype!r}, but must be one of {FLOATS}")
    defaults: dict[str, Any] = {"temperature": heats.pop()}
    if operation.startswith("sequence"):
        defaults |= {"axis": 0, "lengths": "10-500"}
    return Case(operation, tuple(shape), dtype, **defaults | options)
