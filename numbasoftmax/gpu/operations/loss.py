"""Cross-entropy, and the small reductions around it."""

import math

from ..hooks import load_logits
from ..instructions import constant, maximum, reciprocal, scalar, tile_max, tile_sum, where
from ..settings import FLOAT, HAS_GAP, HAS_LABELS, HAS_PEAK, HAS_WEIGHT, LOWEST, SMOOTHED
from ..temperature import exp_tempered
from ..tile import is_column, load, may_hold, present, row_value, set_row_value
from ..values import Row, Span, Summary, Sums, Tile, Work
from .forward import LogSoftmax, log_total

Held = tuple[Tile, Tile, int, Tile]  # exponentials, their peak, the label, and the row's weight


class CrossEntropy:
    """The sums are log-softmax's two and the label's logit, which only one thread adds to."""

    sums, peaked, masked = 3, True, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[Held, Summary]:
        return summarise_logits(work, span, load_logits(work, span))

    @staticmethod
    def rebase(row: Row, summary: Summary, peak: Tile) -> Sums:
        own_peak, sums = summary
        total, rest = LogSoftmax.rebase(row, (own_peak, (sums[0], sums[1])), peak)
        return total, rest, sums[2]

    @staticmethod
    def finish(work: Work, span: Span, held: Held, summary: Summary) -> Tile:
        (exps, own_peak, label, weight), (peak, sums) = held, summary
        weight = where(0 <= label < work.columns, weight, math.nan)
        factor = exp_tempered(own_peak - peak, span.row) * reciprocal(sums[0]) * weight
        return less_target(work, span, exps * factor, label, weight)

    @staticmethod
    def report(work: Work, row: Row, summary: Summary) -> None:
        peak, sums = summary
        logarithm = log_total(sums[0], sums[1])
        if HAS_LABELS:
            label, excess = scalar(row_value(work, work.labels, row.number)), peak - sums[2]
            if SMOOTHED:
                excess = where(work.confidence > 0, excess * work.confidence, 0.0)
                excess += sums[3] * work.smoothing
            loss = where(0 <= label < work.columns, excess + logarithm, math.nan)
            set_row_value(work, work.result, row, where(label == work.ignore_index, 0.0, loss))
        if HAS_PEAK:
            set_row_value(work, work.peak, row, where(sums[0] == 0, -math.inf, peak))
            set_row_value(work, work.log_total, row, logarithm)
        if HAS_GAP:
            set_row_value(work, work.gap, row, sums[3])


class SmoothedCrossEntropy(CrossEntropy):
    """Two more sums: `mean(peak - x)`, and the share of the columns that it has seen."""

    sums = 5

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[Held, Summary]:
        logits = load_logits(work, span)
        held, (peak, (total, rest, picked)) = summarise_logits(work, span, logits)
        gap = tile_sum(where(present(span), (peak - logits) * work.per_column, 0.0), span)
        share = tile_sum(where(present(span), work.per_column, 0.0), span)
        return held, (peak, (total, rest, picked, gap, share))

    @staticmethod
    def rebase(row: Row, summary: Summary, peak: Tile) -> Sums:
        own_peak, (_, _, _, gap, share) = summary
        total, rest, picked = CrossEntropy.rebase(row, summary, peak)
        return total, rest, picked, gap + where(share > 0, (peak - own_peak) * share, 0.0), share


def summarise_logits(work: Work, span: Span, logits: Tile) -> tuple[Held, Summary]:
    label, picked, weight = 0, constant(0.0, FLOAT), constant(1.0, FLOAT)
    if HAS_WEIGHT:
        weight = row_value(work, work.weight, span.row.number)
    if HAS_LABELS:
        label = scalar(row_value(work, work.labels, span.row.number))
        if may_hold(span, label):
            picked = tile_sum(where(is_column(span, label) & present(span), logits, 0.0), span)
    peak = maximum(tile_max(logits, span), LOWEST)
    exps = exp_tempered(logits - peak, span.row)
    rest = tile_sum(where(logits == peak, 0.0, exps), span)
    return (exps, peak, label, weight), (peak, (tile_sum(exps, span), rest, picked))


def less_target(work: Work, span: Span, gradient: Tile, label: int, weight: Tile) -> Tile:
    """From `weight * probabilities` to the gradient of the loss."""
    if SMOOTHED:
        gradient = gradient - weight * work.floor
    if label == work.ignore_index or may_hold(span, label):  # most threads skip this
        gradient = where(is_column(span, label), gradient - weight * work.confidence, gradient)
        gradient = where(label == work.ignore_index, 0.0, gradient)
    return gradient


class Total:
    sums, peaked, masked = 1, False, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[int, Summary]:
        return 0, (constant(0.0, FLOAT), (tile_sum(load(work, work.x, span, 0.0), span),))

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
        counted = (load(work, work.labels, span, 0) != work.ignore_index) & present(span)
        ones = where(counted, constant(1.0, FLOAT), 0.0)
        return 0, (constant(0.0, FLOAT), (tile_sum(ones, span),))

    @staticmethod
    def report(work: Work, row: Row, summary: Summary) -> None:
        _, (count,) = summary
        set_row_value(work, work.result, row, 1 / count)
