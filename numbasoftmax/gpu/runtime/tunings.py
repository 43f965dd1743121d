"""The launch shapes that `lab.tune` stored, which overrule the planner.

They are the user's data, so they lie apart from the cache, in a format that later releases read.
`lab/workbench/tuning.py` writes them.

A tuning is keyed by what its formula computes, never by generated source. Another release may
record the same formula as another graph, and so its entries are matched on their other fields.
"""

import contextlib
import contextvars
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from ...graph.nodes import ordered
from ...job import IMMEDIATE, UNUSED
from ..planning.access import MAX_INTERLEAVED_ROWS, Placed
from ..planning.plan import NO_OVERRIDES, Card, Overrides, coarse, forced, overridden, power_of_two
from ..planning.program import Program, build

FORMAT = 1
DIGEST_PREFIX = "graph1:"  # change it when a release records or differentiates formulas another way
SETTINGS = {"strategy": str, "threads": int, "blocks": int, "vectors": int, "block_size": int}
REASON = "lab.tune found it fastest on this card, for this kind of shape"

# Operands that keep their names from release to release: the options and the results.
_FIXED_NAME = re.compile(
    r"mask|bias|lengths|causal|temperature|offsets|table|seed|counter|index|(out|result)\d*"
)

Settings = Mapping[str, Any]  # some of `SETTINGS`


class Kind(NamedTuple):
    """The calls that one tuning serves."""

    card: str
    operation: str
    code: str  # a digest of what it computes, so a changed formula is not tuned
    operands: str
    layout: str
    rows: int  # rounded up to a power of two
    columns: int  # rounded up to one of four steps in each doubling

    def serves(self, call: "Kind") -> bool:
        """Whether a tuning that is stored under this kind applies to a call."""
        if self.code.startswith(DIGEST_PREFIX) and self.code != call.code:
            return False
        same_otherwise = self._replace(code=call.code, operands=call.operands) == call
        return same_otherwise and _unnamed(self.operands) == _unnamed(call.operands)


def _unnamed(operands: str) -> list[tuple[str, str]]:
    """`Kind.operands` without what a release may change: their order, the names of a formula's own
    arguments, and those that are plain numbers."""
    found = []
    for operand in operands.split(", "):
        name, _, dtype = operand.partition(" ")
        if _FIXED_NAME.fullmatch(name):
            found.append((name, dtype))
        elif dtype not in IMMEDIATE:
            found.append(("", dtype))
    return sorted(found)


class Tuning(NamedTuple):
    settings: Settings
    speedup: float  # over the planner's choice, when it was measured
    date: str


class Damaged(ValueError):
    """The file is not one that any release wrote."""


@dataclass(eq=False)
class Trial:
    """Settings to try for one kind of shape, in place of any that are stored. Empty ones leave it
    to the planner."""

    kind: Kind | None = None
    settings: Settings = field(default_factory=dict)
    seen: list[tuple[Placed, Any]] = field(default_factory=list)  # each job, with its GPU

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = overridden.set(self)  # type: ignore[arg-type]  # the one thing that calls look at
        try:
            yield
        finally:
            overridden.reset(token)


def program_for(placed: Placed, gpu: Any, overrides: Overrides | Trial) -> Program:
    """What `forced` asks for; or else what was tuned; or else the planner's choice."""
    if isinstance(overrides, Trial):
        overrides.seen.append((placed, gpu))
        tried = kind_of(placed, gpu) == overrides.kind
        settings = overrides.settings if tried else stored_settings(placed, gpu)
    elif overrides == NO_OVERRIDES:
        settings = stored_settings(placed, gpu)
    else:
        return build(placed, gpu.card, overrides)
    return (settings and with_settings(placed, gpu.card, settings)) or build(placed, gpu.card)


def stored_settings(placed: Placed, gpu: Any) -> Settings:
    """The only way by which the file reaches a kernel. Plans are cached: see `forget_plans`."""
    if placed.job.invariant or not (tunings := stored()):
        return {}
    call = kind_of(placed, gpu)
    newest_first = reversed(list(tunings.items()))
    return next((tuning.settings for kind, tuning in newest_first if kind.serves(call)), {})


def with_settings(placed: Placed, card: Card, settings: Settings) -> Program | None:
    """None if they cannot hold the row, which may be wider than the one that was tuned."""
    try:
        program = build(placed, card, Overrides(**settings))
    except ValueError:
        return None
    if settings.get("strategy") not in (None, program.plan.strategy):
        return None
    return program._replace(plan=replace(program.plan, reason=REASON))


def kind_of(placed: Placed, gpu: Any) -> Kind:
    job, width = placed.job, placed.widest()
    if placed.lies_across():
        layout = "side by side" + ", in pairs" * placed.can_pack(2)
        layout += ", few" * (placed.neighbours <= MAX_INTERLEAVED_ROWS)
    else:
        layout = "strided" if width == 1 else "unaligned" if placed.peeled(width) else "aligned"
    if job.get("offsets"):
        layout += f", {power_of_two(job.sequences)} sequences"
    return Kind(
        card=f"{gpu.name}, {gpu.card.sms} SMs",
        operation=placed.operation.__name__,
        code=DIGEST_PREFIX + hashlib.sha256(_computation(placed).encode()).hexdigest()[:12],
        operands=", ".join(f"{o.name} {o.dtype}" for o in job.operands if o.role != UNUSED),
        layout=layout,
        rows=power_of_two(job.rows),
        columns=coarse(job.columns),
    )


def _computation(placed: Placed) -> str:
    """What the job computes, as text that no name of a variable or an argument is part of."""
    job = placed.job
    if not placed.formula:
        return str(getattr(placed.operation, "source", ""))
    graph = placed.formula.graph
    arguments = {name: f"#{place}" for place, name in enumerate((*graph.inputs, *graph.values))}
    places = {node: place for place, node in enumerate(ordered(graph.results.values()))}
    steps = [(n.op, arguments.get(n.data, n.data), [places[a] for a in n.args]) for n in places]
    results = [places[node] for node in graph.results.values()]
    not_broadcast = [arguments.get(operand.name) for operand in job.sources]
    return repr((steps, results, not_broadcast))


def path() -> Path:
    folder = os.environ.get("NUMBASOFTMAX_DATA_DIR") or platformdirs.user_data_dir("numbasoftmax")
    return Path(folder, "tunings.json")


def stored() -> Mapping[Kind, Tuning]:
    """A file that cannot be read costs speed and a warning, and never a call."""
    try:
        status = (file := path()).stat()
    except (OSError, RuntimeError):  # there is none, or no home to hold it
        return {}
    return _read_once(file, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(maxsize=1)
def _read_once(file: Path, stamp: tuple[int, ...]) -> Mapping[Kind, Tuning]:
    try:
        return read(file)
    except (OSError, ValueError) as error:
        warnings.warn(f"numbasoftmax uses no stored tunings: {error}", stacklevel=1)
        return {}


def read(file: Path) -> dict[Kind, Tuning]:
    try:
        contents = json.loads(file.read_bytes())
        if not contents["format"] > FORMAT:
            return dict(map(_entry, contents["tunings"]))
    except FileNotFoundError:
        return {}
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Damaged(f"{file} is damaged ({type(error).__name__}: {error})") from None
    raise ValueError(f"{file} has format {contents['format']}, which needs a newer numbasoftmax")


def _entry(fields: dict[str, Any]) -> tuple[Kind, Tuning]:
    settings = fields["settings"]
    if any(type(value) is not SETTINGS[name] for name, value in settings.items()):
        raise TypeError(f"{settings} are not the settings of a launch")
    contextvars.Context().run(_check_ranges, settings)  # apart from whatever is overridden now
    kind = Kind(*(fields[name] for name in Kind._fields))
    return kind, Tuning(settings, float(fields["speedup"]), fields["date"])


def _check_ranges(settings: Settings) -> None:
    with forced(**settings):
        pass
