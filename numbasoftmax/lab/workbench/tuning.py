"""Searches for the launch shape that serves a call best on this card, and stores it."""

import json
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from math import nan, prod
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ... import accuracy, arrays
from ...gpu.planning.access import FULL_TILE, Placed, demand_of
from ...gpu.planning.plan import H100, HELD, NO_OVERRIDES, Card, Plan, power_of_two
from ...gpu.planning.planner import plan
from ...gpu.runtime import tunings
from ...gpu.runtime import tunings as store
from ...gpu.runtime.phantom import programs
from ...gpu.runtime.tunings import Kind, Settings, Trial, Tuning, with_settings
from ...ops.dispatch import forget_plans
from ..arrays import Call
from ..bench import charts
from ..colours import colour
from ..devices import open_device
from ..implementations import in_words
from ..results import OURS, counted, locked, write_whole
from ..timing import Timing, measure, progress
from .display import Table, titled

MOST_SHAPES = 14  # beside the planner's. Each compiles for a second or two
STRETCHES, STRETCH = 16, 2**16  # of each result, and their elements, that the check compares
PLANNER = "the planner's"


@dataclass
class _Candidate:
    plan: Plan
    call: Call
    settings: Settings
    timing: Timing | None = None
    fault: str = ""

    def seconds(self) -> float:
        return self.timing.median if self.timing else np.inf


def tune(function: Callable[..., Any], *arrays: Any, **options: Any) -> Table:
    """Search the launch shapes of `function(*arrays, **options)` on the GPU, and store the best.

    Later calls of this kind use it, in any process. Arrays on the host are copied to the GPU. With
    no GPU, this lists the shapes that it would start with.
    """
    if not callable(function) or not any(map(_is_array, (*arrays, *options.values()))):
        raise TypeError("tune takes a function and its arrays, as in lab.tune(ns.softmax, x)")
    if options.get("out") is not None:
        raise ValueError("out would be overwritten: leave it out, and the tuning serves it too")
    device = open_device()
    if device.kind != "gpu":
        return _untimed(_heaviest([p.placed for p in programs(function, *arrays, **options)]))
    with device.active():
        there = partial(_on_gpu, device)
        call = partial(function, *map(there, arrays), **{k: there(v) for k, v in options.items()})
        first = Trial()
        _under(first, call)
        placed = _heaviest([placed for placed, _ in first.seen])
        gpu = next(gpu for each, gpu in first.seen if each is placed)
        kind = store.kind_of(placed, gpu)

        def candidate(shape: Plan, settings: Settings) -> _Candidate:
            return _Candidate(shape, partial(_under, Trial(kind, settings), call), settings)

        base = candidate(bare(plan(placed, gpu.card)), {})
        expected = _sample(base.call, device)
        if _mismatch(_sample(base.call, device), expected):
            raise ValueError("two calls gave different results, so none can be checked: fix a seed")
        tried = _search(base, candidate, partial(around, placed, gpu.card), device)
        winner = _winner(base, tried, lambda each: _mismatch(_sample(each.call, device), expected))
    speedup = base.seconds() / winner.seconds()
    tuning = Tuning(winner.settings, round(speedup, 3), date.today().isoformat())
    replace_tuning(kind, None if winner is base else tuning)
    finding = f"Stored a shape that is {speedup:.2f} times as fast as the planner's"
    if winner is base:
        finding = "No shape is clearly faster than the planner's, so none is stored"
    where = f"{_title(placed)}. Measured on {device.name}"
    table = Table.of(_lines(base, tried, winner), f"{finding}. {where}.")
    table.figure = _plot(table, finding, where)
    return table


def list_tunings() -> Table:
    """The stored tunings, for every card. `rows` and `columns` are the most that each serves."""
    rows = {
        number: kind._asdict() | tuning._asdict() | {"settings": in_words(tuning.settings)}
        for number, (kind, tuning) in enumerate(store.stored().items(), 1)
    }
    return Table.of(rows, f"{counted(len(rows), 'stored tuning')}.")


def forget_tunings(*operations: str) -> int:
    """Delete the stored tunings of operations, named as in `list_tunings`, or else all.

    Returns how many there were.
    """
    with changing() as stored:
        known = sorted({kind.operation for kind in stored})
        for name in operations:
            if name not in known:
                raise ValueError(f"no tuning is stored for {name!r}. Those with one: {known}")
        gone = [kind for kind in stored if kind.operation in (operations or known)]
        for kind in gone:
            del stored[kind]
    return len(gone)


def _search(
    base: _Candidate,
    candidate: Callable[[Plan, Settings], _Candidate],
    near: Callable[[Plan], dict[Plan, Settings]],
    device: Any,
) -> list[_Candidate]:
    """Climb from the planner's shape, until the fastest has no neighbour that is new."""
    tried, best = {base.plan: base}, base
    with progress("Tuning", 0) as bar:
        while True:
            new = [candidate(*pair) for pair in near(best.plan).items() if pair[0] not in tried]
            new = new[: MOST_SHAPES + 1 - len(tried)]
            bar.total += len(new)
            for each in new:
                bar.set_postfix_str(_name(each.plan))
                tried[each.plan] = each
                try:
                    each.call()
                except Exception as error:  # the linker and the driver each have their own
                    each.fault = f"failed: {error}"
                device.synchronize()
                bar.update()
            # The last time round adds nothing, so the winner is not picked for one lucky time.
            running = {shape: [each.call] for shape, each in tried.items() if not each.fault}
            for shape, timing in measure(running, device).items():
                if isinstance(timing, Exception):
                    raise timing
                tried[shape].timing = timing
            if not new:
                return list(tried.values())
            best = min(tried.values(), key=_Candidate.seconds)


def _winner(
    base: _Candidate, tried: list[_Candidate], check: Callable[[_Candidate], str]
) -> _Candidate:
    """The fastest that is right, and ahead of the planner's by more than the noise."""
    for each in sorted(tried, key=_Candidate.seconds):
        if each is base:
            break
        if each.timing and base.timing and each.timing.differs_from(base.timing):
            if not (fault := check(each)):
                return each
            each.fault, each.timing = f"wrong: {fault}", None
    return base


def _under(trial: Trial, call: Call) -> Any:
    with trial.active():
        return call()


def _heaviest(jobs: list[Placed]) -> Placed:
    """Of a call's kernels, the one that moves the most."""
    if not jobs:
        raise ValueError("the call runs none of the library's GPU kernels, so nothing can be tuned")
    return max(jobs, key=lambda each: each.job.rows * each.job.columns * len(each.streamed))


def _is_array(value: Any) -> bool:
    return arrays.kind_of(value) is not None and not isinstance(value, np.generic)


def _on_gpu(device: Any, value: Any) -> Any:
    """As an array whose work goes to the device's stream, which is the one that is timed."""
    if isinstance(value, tuple):
        return tuple(_on_gpu(device, each) for each in value)
    if not _is_array(value):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if value.is_cuda and value.device.index != torch.cuda.current_device():
            raise ValueError(f"an array is on {value.device}, but must be on the current GPU")
        return value.detach().cuda()
    if not hasattr(value, "__cuda_array_interface__"):
        return device.put(np.asarray(value))
    if device.torch:
        return device.torch.as_tensor(value, device="cuda")
    view = device.cuda.as_cuda_array(value)
    view.stream = device.empty((1,), "float32").stream
    return view


def _sample(call: Call, device: Any) -> list[Any]:
    """Stretches of each of a call's results, from its start to its end, on the host."""

    def results() -> list[Any]:
        made = call()
        return [a for a in (made if isinstance(made, tuple | list) else [made]) if _is_array(a)]

    # PyTorch would hand out memory that holds right results already, and so hide an unwritten one.
    freed = [(a.new_empty(0), a.shape) for a in results() if hasattr(a, "new_empty")]
    [like.new_full(shape, nan) for like, shape in freed if like.is_floating_point()]
    samples = []
    for result in results():
        if size := prod(result.shape):
            length = size if size <= STRETCHES * STRETCH else STRETCH
            starts = np.unique(np.linspace(0, size - length, STRETCHES).astype(np.int64))
            samples.append(device.gather(result, starts[:, None] + np.arange(length)))
    if not samples:
        raise ValueError("the call returns no array, so no shape can be checked")
    return samples


def _mismatch(got: list[Any], expected: list[Any]) -> str:
    """Terms may cancel, so each bound is relative to the typical size of a result at the least."""
    for ours, right in zip(got, expected, strict=True):
        if right.dtype.kind in "iub":
            if (ours != right).any():
                return f"{(ours != right).sum():,} ids differ"
            continue
        wide = right.astype(np.float64)
        finite = np.abs(wide[np.isfinite(wide)])
        if found := accuracy.mismatch(ours, wide, scale=finite.mean() if finite.size else None):
            return str(found)
    return ""


def _untimed(placed: Placed) -> Table:
    first = plan(placed, H100)
    shapes = first, *around(placed, H100, first)
    numbers = "threads", "blocks", "vectors", "block_size"
    rows = {_name(shape): {name: getattr(shape, name) for name in numbers} for shape in shapes}
    caption = "No GPU here, so nothing is timed or stored. On an H100, the search would start with"
    return Table.of(rows, f"{_title(placed)}. {caption} these; the first is {PLANNER}.")


def _lines(base: _Candidate, tried: list[_Candidate], winner: _Candidate) -> dict[str, Any]:
    lines = {}
    for each in sorted(tried, key=_Candidate.seconds):
        line: dict[str, Any] = dict.fromkeys(("µs", "± µs", "speedup"), nan)
        if each.timing:
            line["µs"], line["± µs"] = 1e6 * each.timing.median, 5e5 * each.timing.spread
            line["speedup"] = base.seconds() / each.seconds()
        note = PLANNER if each is base else "checked, and stored" if each is winner else each.fault
        lines[_name(each.plan)] = line | {"note": note}
    return lines


def _plot(table: Table, finding: str, where: str) -> Figure:
    timed = table.dropna(subset=["µs"])
    figure, (axes,) = charts.canvas(1.6 + 0.3 * len(timed))
    colours = [colour(OURS) if note else "#bbbbbb" for note in timed["note"]]
    charts.listed(axes, timed.index, timed["µs"], timed["note"], xerr=timed["± µs"], color=colours)
    axes.set(xlabel="Time of a call (µs)")
    return titled(figure, finding, where)


def _title(placed: Placed) -> str:
    job = placed.job
    size = f"{job.rows:,} rows of {job.columns:,} {job.sources[0].dtype}"
    return f"{placed.operation.__name__}, {size}"


def _name(shape: Plan) -> str:
    blocks = f"{shape.blocks} blocks of " if shape.blocks > 1 else ""
    rows = f", {shape.rows_per_block} rows a block" if shape.rows_per_block > 1 else ""
    name = f"{shape.strategy}: {blocks}{shape.threads} threads, {shape.vectors} vectors{rows}"
    return f"{name}, any width" if shape.any_width else name


# The launch shapes that are worth a compile

# The numbers that each strategy heeds. A held row's vectors follow from its threads and blocks.
KNOBS = {
    "warp": ("threads", "blocks", "block_size"),
    "block": ("threads", "blocks"),
    "cluster": ("threads", "blocks"),
    "parked": ("threads", "blocks", "vectors"),
    "streamed": ("threads", "blocks", "vectors"),
    "split": ("threads", "vectors"),
    "staged": ("block_size",),
    "pointwise": ("vectors", "block_size"),
    "segments": ("vectors", "block_size"),
    "ragged": ("vectors",),
}
REDUCING = (*HELD, "parked", "streamed", "split", "staged")
WIDE = 2048  # columns: a narrower row gains nothing by being parked, split or shared by a cluster
MOST_VECTORS = 16  # in a chunk of a row that is not held


def around(placed: Placed, card: Card, plan: Plan) -> dict[Plan, Settings]:
    """The settings for each plan near this one, the likeliest first. Plans come `bare`."""
    found: dict[Plan, Settings] = {}
    for settings in (*_steps(plan), *_strategies(placed, card, plan)):
        if program := with_settings(placed, card, settings):
            near = bare(program.plan)
            if near != bare(plan) and _is_sensible(placed, card, near):
                named = {"strategy": near.strategy} if near.strategy in REDUCING else {}
                found.setdefault(near, {**named, **settings})
    return found


def bare(plan: Plan) -> Plan:
    """Without its reason, so that equal launches are equal."""
    return replace(plan, reason="")


def _settings(plan: Plan) -> dict[str, Any]:
    """A held row's strategy is left out, since it follows from the numbers."""
    named = plan.strategy in REDUCING and plan.strategy not in HELD
    numbers = {name: getattr(plan, name) for name in KNOBS.get(plan.strategy, ())}
    return {"strategy": plan.strategy} | numbers if named else numbers


def _steps(plan: Plan) -> Iterator[Settings]:
    """Each number halved and doubled, and threads traded for blocks."""
    now = _settings(plan)
    moves = [{name: factor} for name in KNOBS.get(plan.strategy, ()) for factor in (0.5, 2)]
    if plan.blocks > 1 or plan.threads >= 256:
        moves += [{"threads": 2, "blocks": 0.5}, {"threads": 0.5, "blocks": 2}]
    for move in moves:
        if move.keys() <= now.keys():
            moved = {name: int(now[name] * factor) for name, factor in move.items()}
            if min(moved.values()) >= 1:
                yield now | moved


def _strategies(placed: Placed, card: Card, plan: Plan) -> Iterator[Settings]:
    for strategy in REDUCING if plan.strategy in REDUCING else ():
        program = with_settings(placed, card, {"strategy": strategy})
        if program and strategy != plan.strategy:
            yield _settings(program.plan)


def _is_sensible(placed: Placed, card: Card, plan: Plan) -> bool:
    """Not if it would spill registers, or leave most of its threads idle."""
    if plan.strategy not in REDUCING or plan.strategy == "staged":
        return plan.vectors <= MOST_VECTORS or plan.strategy == "staged"
    row = demand_of(placed, card, NO_OVERRIDES)
    shared = plan.blocks > 1 or plan.strategy in ("parked", "split")
    if shared and placed.job.columns * plan.across < WIDE:
        return False
    fits = plan.vectors * row.vector_registers <= FULL_TILE * (1 if plan.block_size <= 512 else 0.5)
    return fits and plan.threads * plan.blocks <= power_of_two(row.vectors)


# The file of tunings, which other processes may be reading and changing too


@contextmanager
def changing() -> Iterator[dict[Kind, Tuning]]:
    """All the tunings, to change in place. A damaged file is set aside, and a newer one refused."""
    file = tunings.path()
    with locked(file.parent):
        try:
            before = tunings.read(file)
        except tunings.Damaged as error:
            kept = file.rename(file.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}.json"))
            warnings.warn(f"{error}. It is kept as {kept.name}.", stacklevel=1)
            before = {}
        yield (after := dict(before))
        if after != before:
            entries = [kind._asdict() | tuning._asdict() for kind, tuning in after.items()]
            text = json.dumps({"format": tunings.FORMAT, "tunings": entries}, indent=1)
            write_whole(file, f"{text}\n".encode())
    forget_plans()


def replace_tuning(call: Kind, tuning: Tuning | None) -> None:
    """Store a search's result, in place of every entry that served such a call until now."""
    with changing() as stored:
        for kind in [kind for kind in stored if kind.serves(call)]:
            del stored[kind]
        if tuning:
            stored[call] = tuning
