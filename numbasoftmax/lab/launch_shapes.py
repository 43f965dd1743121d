"""Which launch shapes are worth a compile: those one step from a plan, and the other strategies."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from numbasoftmax.gpu.planning.access import FULL_TILE, Placed, demand_of
from numbasoftmax.gpu.planning.plan import HELD, NO_OVERRIDES, Card, Plan, power_of_two
from numbasoftmax.gpu.runtime.tunings import Settings, with_settings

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
