"""Operations that reduce nothing."""

from ..instructions import exp2, scalar, where
from ..philox import is_kept
from ..settings import HAS_DY, HAS_INDEX, HAS_KEPT, HAS_LABELS, HAS_MASK
from ..temperature import LOG2E
from ..tile import load, present, row_value, store
from ..values import Span, Tile, Work
from .loss import less_target


class Dropout:
    @staticmethod
    def compute(work: Work, span: Span) -> Tile:
        values = load(work, work.x, span, 0.0)
        if HAS_INDEX:
            kept = is_kept(work, span)
        elif HAS_MASK:
            kept = load(work, work.mask, span, False)
        else:
            kept = present(span)
        if HAS_KEPT:
            store(work, work.kept, span, kept)
        return where(kept & (work.scale != 0), values * work.scale, 0.0)


class Normalise:
    @staticmethod
    def compute(work: Work, span: Span) -> Tile:
        logits, number = load(work, work.x, span, 0.0), span.row.number
        return logits - row_value(work, work.peak, number) - row_value(work, work.log_total, number)


class ExpGradient:
    @staticmethod
    def compute(work: Work, span: Span) -> Tile:
        weight = row_value(work, work.weight, span.row.number)
        if HAS_DY:
            dy = load(work, work.dy, span, 0.0)
        gradient = exp2(Normalise.compute(work, span) * LOG2E) * weight
        if HAS_LABELS:
            label = scalar(row_value(work, work.labels, span.row.number))
            gradient = less_target(work, span, gradient, label, weight)
        if HAS_DY:
            gradient = gradient + dy
        return gradient
