"""What a formula makes of padding, worked out before it compiles.

A thread's tile has places past the row's end, and masked ones. Its inputs read as a fill there.
Where a fill comes through the arithmetic as what a reduction ignores, no test is needed.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .nodes import Node, ordered
from .primitives import PRIMITIVES


class Known(NamedTuple):
    value: float
    sure: bool = True  # or else it may also be NaN


def is_neutral(reduction: Node, fills: Mapping[str, float]) -> bool:
    return _of_padding(reduction.args[0], fills) == Known(_ignored_by(reduction))


def vanishes(reduction: Node, tests: Mapping[Node, bool]) -> bool:
    """Whether an element for which the tests come out so adds nothing, in a row with no NaN."""
    known = _of_padding(reduction.args[0], {}, {test: Known(tests[test]) for test in tests})
    return known is not None and known.value == _ignored_by(reduction)


def _ignored_by(reduction: Node) -> float:
    return -math.inf if reduction.op == "peak" else 0


def is_blank(output: Node, masked: float, fills: Mapping[str, float]) -> bool:
    known = _of_padding(output, fills)
    return known is not None and known.value == masked


def _of_padding(
    root: Node, fills: Mapping[str, float], given: Mapping[Node, Known] | None = None
) -> Known | None:
    """With some values `given`, it is of any element, and the inputs are unknown."""
    found: dict[Node, Known | None] = {}
    for each in ordered([root], lambda value: value.per_row or value.op == "logits"):
        if each.per_row:
            found[each] = Known(each.data) if each.is_constant else None
        elif given and (each in given or each.op in ("input", "logits")):
            found[each] = given.get(each)
        elif each.op in ("input", "logits"):
            found[each] = Known(fills[each.data] if each.op == "input" else -math.inf)
        else:
            found[each] = _step(each, [found[arg] for arg in each.args])
    return found[root]


@np.errstate(all="ignore")
def _step(result: Node, args: list[Known | None]) -> Known | None:
    op, first, last = result.op, *(args[:1] + args[-1:] or [None, None])
    known = [arg for arg in args if arg]
    if op == "where":
        if first:
            return args[1 if first.value else 2]
        same = args[1] and last and args[1].value == last.value
        return min(known, key=lambda arg: arg.sure) if same else None
    if op in ("tempered", "chain_rule"):
        return first if first and first.value in (0, -math.inf) else None
    if op in ("perturbed", "capped"):
        return first if first and first.value == -math.inf else None
    if first == Known(-math.inf) and op == "greater":
        return Known(False)
    if op in ("logical_or", "logical_and") and Known(op == "logical_or") in args:
        return Known(op == "logical_or")
    if op == "zero_rows":
        return last if last and last.value == 0 else None
    if op == "weighted" and first and first.value == 0:
        return first
    if first == Known(-math.inf) and op == "less_equal":  # a NaN beside it spoils the row anyway
        return Known(True) if result.args[1].op == "guess" else None
    if first == Known(-math.inf) and result.args[-1].op in ("peak", "own_peak"):  # never -inf
        return {"subtract": first, "equal": Known(False)}.get(op)
    if op in PRIMITIVES and len(known) == len(args):
        sure = all(arg.sure for arg in known)
        value = PRIMITIVES[op].numpy(*(arg.value for arg in known))
        return Known(value, sure) if sure or not result.boolean else None
    if op == "multiply" and any(arg.value == 0 for arg in known):
        return Known(0.0, False)
    if first and (op, first.value) in (("divide", 0), ("subtract", -math.inf), ("add", -math.inf)):
        return Known(first.value, False)
    return None
