"""Cross-entropy, and the small reductions around it."""

import math

from ..hooks import load_logits
from ..instructions import constant, load, maximum, reciprocal, scalar, tile_max, tile_sum, where
from ..settings import FLOAT, HAS_GAP, HAS_LABELS, HAS_PEAK, HAS_WEIGHT, LOWEST, SMOOTHED
from ..temperature import exp_tempered
from ..tile import is_column, present, row_address, row_value, set_row_value
from ..tile import load as load_tile
from ..values import Row, Span, Summary, Sums, Tile, Work
from .forward import LogSoftmax, log_total


class CrossEntropy:
    """The sums: log-softmax's two, the label's logit, and for smoothing `mean(peak - x)` and its
    share of the columns. The label's logit is a sum so that it is read before `out` overwrites it.
    """

    sums, peaked, masked = 5, True, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[tuple[Tile, Tile], Summary]:
        picked = gap = share = constant(0.0, FLOAT)
        logits = load_logits(work, span)
        if HAS_LABELS:
            label = scalar(row_value(work, work.labels, span.row.number))
            if span.leads and 0 <= label < span.row.length:
                place = row_address(work, work.x, span.row.number) + label * work.x.row[0]
                picked = load(work.x, place, True, 0.0)
        peak = maximum(tile_max(logits, span), LOWEST)
        exps = exp_tempered(logits - peak, span.row)
        rest = tile_sum(where(logits == peak, 0.0, exps), span)
        if SMOOTHED or HAS_GAP:
            gap = tile_sum(where(present(span), (peak - logits) * work.per_column, 0.0), span)
            share = tile_sum(where(present(span), work.per_column, 0.0), span)
        return (exps, peak), (peak, (tile_sum(exps, span), rest, picked, gap, share))

    @staticmethod
    def rebase(row: Row, summary: Summary, peak: Tile) -> Sums:
        own_peak, (total, rest, picked, gap, share) = summary
        total, rest = LogSoftmax.rebase(row, (own_peak, (total, rest)), peak)
        return total, rest, picked, gap + where(share > 0, (peak - own_peak) * share, 0.0), share

    @staticmethod
    def report(work: Work, row: Row, summary: Summary) -> None:
        peak, (total, rest, picked, gap, _) = summary
        label = scalar(row_value(work, work.labels, row.number))
        excess = peak - picked
        if SMOOTHED:
            excess = (
                where(work.confidence > 0, excess * work.confidence, 0.0) + gap * work.smoothing
            )
        loss = where(0 <= label < work.columns, excess + log_total(total, rest), math.nan)
        set_row_value(work, work.result, row, where(label == work.ignore_index, 0.0, loss))
        if HAS_PEAK:
            RowSummary.report(work, row, summary)

    @staticmethod
    def finish(work: Work, span: Span, held: tuple[Tile, Tile], summary: Summary) -> Tile:
        (exps, own_peak), (peak, sums) = held, summary
        label = scalar(row_value(work, work.labels, span.row.number))
        weight = constant(1.0 if 0 <= label < work.columns else math.nan, FLOAT)
        if HAS_WEIGHT:
            weight = weight * row_value(work, work.weight, span.row.number)
        factor = exp_tempered(own_peak - peak, span.row) * reciprocal(sums[0]) * weight
        return less_target(work, span, exps * factor, label, weight)


def less_target(work: Work, span: Span, weighted: Tile, label: int, weight: Tile) -> Tile:
    """From `weight * probabilities` to the gradient of the loss."""
    if SMOOTHED:
        weighted = weighted - weight * work.floor
    gradient = where(is_column(span, label), weighted - weight * work.confidence, weighted)
    return where(label == work.ignore_index, 0.0, gradient)


class RowSummary(CrossEntropy):
    @staticmethod
    def report(work: Work, row: Row, summary: Summary) -> None:
        peak, (total, rest, _, gap, _) = summary
        set_row_value(work, work.peak, row, where(total == 0, -math.inf, peak))
        set_row_value(work, work.log_total, row, log_total(total, rest))
        if HAS_GAP:
            set_row_value(work, work.gap, row, gap)


class Total:
    sums, peaked, masked = 1, False, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[int, Summary]:
        return 0, (constant(0.0, FLOAT), (tile_sum(load_tile(work, work.x, span, 0.0), span),))

    @staticmethod
    def report(work: Work, row: Row, summary: Summary) -> None:
        _, (total,) = summary
        if HAS_WEIGHT:
            total = total * row_value(work, work.weight, row.number)
        set_row_value(work, work.result, row, total)


class LabelWeight:
    sums, peaked, masked = 1, False, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[int, Summary]:
        counted = (load_tile(work, work.labels, span, 0) != work.ignore_index) & present(span)
        ones = where(counted, constant(1.0, FLOAT), 0.0)
        return 0, (constant(0.0, FLOAT), (tile_sum(ones, span),))

    @staticmethod
    def report(work: Work, row: Row, summary: Summary) -> None:
        _, (count,) = summary
        set_row_value(work, work.result, row, 1 / count)
