"""What a formula makes of padding, worked out before it compiles.

A thread's tile has places past the row's end, and masked ones. Its inputs read as a fill there.
Where a fill comes through the arithmetic as what a reduction ignores, no test is needed.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .nodes import Node, is_moderate, ordered
from .primitives import PRIMITIVES


class Known(NamedTuple):
    value: float
    sure: bool = True  # or else it may also be NaN


class Padding:
    """What each value is in a place of padding, given the inputs' fills.

    With the outcomes of some `tests` given, it is of any element, and the inputs are unknown.
    """

    def __init__(
        self, fills: Mapping[str, float], tests: Mapping[Node, bool] | None = None
    ) -> None:
        self.fills = fills
        self.found: dict[Node, Known | None] = {k: Known(v) for k, v in (tests or {}).items()}

    def is_neutral(self, reduction: Node) -> bool:
        """Whether it adds nothing to a reduction, with no test for it."""
        return self.of(reduction.args[0]) == Known(_ignored_by(reduction))

    def vanishes(self, reduction: Node) -> bool:
        """Whether it adds nothing to a reduction, in a row with no NaN."""
        return self.is_blank(reduction.args[0], _ignored_by(reduction))

    def is_blank(self, output: Node, masked: float) -> bool:
        """Whether it comes out as `masked` by arithmetic alone, or else as NaN."""
        known = self.of(output)
        return known is not None and known.value == masked

    def of(self, root: Node) -> Known | None:
        found = self.found
        for each in ordered([root], lambda v: v in found or v.per_row or v.op == "logits"):
            if each in found:
                continue
            if each.per_row:
                found[each] = _known(each.data) if each.is_constant else None
            elif each.op in ("input", "logits"):
                fill = self.fills.get(each.data, -math.inf)
                found[each] = Known(fill) if self.fills else None
            else:
                found[each] = _step(each, [found[arg] for arg in each.args])
        return found[root]


def _ignored_by(reduction: Node) -> float:
    return -math.inf if reduction.op == "row_max" else 0


@np.errstate(all="ignore")
def _known(value: float, sure: bool = True) -> Known | None:
    """Only a value that float32 holds exactly is the same in every kernel's arithmetic."""
    return Known(value, sure) if float(np.float32(value)) == value else None


@np.errstate(all="ignore")
def _step(result: Node, args: list[Known | None]) -> Known | None:
    op, first, last = result.op, *(args[:1] + args[-1:] or [None, None])
    known = [arg for arg in args if arg]
    if op == "exists":  # true at masked places on purpose, so no test for padding may hide them
        return Known(False)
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
    if first == Known(-math.inf) and op == "less_equal":  # as in sparsemax, whose row a NaN spoils
        return Known(True) if result.args[1].op == "iterate" else None
    if first == Known(-math.inf) and result.args[-1].op in ("row_max", "own_max"):  # never -inf
        return {"subtract": first, "equal": Known(False)}.get(op)
    if op in PRIMITIVES and len(known) == len(args):
        sure = all(arg.sure for arg in known)
        if op in ("divide", "power", "reciprocal") and known[-(op == "divide")].value == 0:
            return None  # the sign of that 0 is not known
        value = PRIMITIVES[op].numpy(*(arg.value for arg in known))
        return _known(value, sure) if sure or not result.boolean else None
    if op == "multiply" and (zeros := [arg for arg in known if arg.value == 0]):
        return Known(0.0, zeros[0].sure and any(map(is_moderate, result.args)))
    if first and (op, first.value) in (("divide", 0), ("subtract", -math.inf), ("add", -math.inf)):
        return Known(first.value, first.sure and is_moderate(result.args[1]))
    if op in ("multiply", "divide") and (scale := _scale(result)) and known:
        return Known(scale * known[0].value, known[0].sure) if math.isinf(known[0].value) else None
    return None


def _scale(product: Node) -> float | None:
    """The constant of a product or a quotient, if it has one that is no numerator."""
    args = product.args[product.op == "divide" :]
    return next((arg.data for arg in args if is_moderate(arg)), None)
