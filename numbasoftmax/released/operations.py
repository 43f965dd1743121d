"""What the cells that 0.1.0 forked import from its hand-written operations, as it was then.

The library's own are generated from `formulas/`. These run only as part of such a cell.
"""

import math

from ..gpu.hooks import load_logits, log_total
from ..gpu.instructions import constant, maximum, reciprocal, scalar, tile_max, tile_sum, where
from ..gpu.philox import is_kept
from ..gpu.settings import (
    FLOAT,
    HAS_GAP,
    HAS_INDEX,
    HAS_LABELS,
    HAS_PEAK,
    HAS_WEIGHT,
    LOWEST,
    SMOOTHED,
)
from ..gpu.temperature import exp_tempered, tempered
from ..gpu.tile import is_column, load, may_hold, present, row_value, set_row_value
from ..gpu.values import Row, Span, Summary, Sums, Tile, Work

Held = tuple[Tile, Tile, int, Tile]  # exponentials, their peak, the label, and the row's weight


class Softmax:
    sums, peaked, masked = 1, True, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[tuple[Tile, Tile], Summary]:
        logits = load_logits(work, span)
        peak = maximum(tile_max(logits, span), LOWEST)
        exps = exp_tempered(logits - peak, span.row)
        return (exps, peak), (peak, (tile_sum(exps, span),))

    @staticmethod
    def rebase(row: Row, summary: Summary, peak: Tile) -> Sums:
        own_peak, (total,) = summary
        return (total * exp_tempered(own_peak - peak, row),)

    @staticmethod
    def finish(work: Work, span: Span, held: tuple[Tile, Tile], summary: Summary) -> Tile:
        (exps, own_peak), (peak, (total,)) = held, summary
        factor = exp_tempered(own_peak - peak, span.row) * reciprocal(total)
        if HAS_WEIGHT:
            factor = factor * row_value(work, work.weight, span.row.number)
        if HAS_INDEX:
            return where(is_kept(work, span), exps * (factor * work.scale), 0.0)
        return exps * factor


class LogSoftmax:
    """One exponential an element, for the sum alone: the result comes from the logits.

    Near 0 the result is `-log(1 + rest)`, where `rest` sums all but the maximum. `total` would
    round `rest` away, so both are kept.
    """

    sums, peaked, masked = 2, True, -math.inf

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[Tile, Summary]:
        logits = load_logits(work, span)
        peak = maximum(tile_max(logits, span), LOWEST)
        exps = exp_tempered(logits - peak, span.row)
        rest = tile_sum(where(logits == peak, 0.0, exps), span)
        return logits, (peak, (tile_sum(exps, span), rest))

    @staticmethod
    def rebase(row: Row, summary: Summary, peak: Tile) -> Sums:
        own_peak, (total, rest) = summary
        lowered = total * exp_tempered(own_peak - peak, row)
        return where(own_peak == peak, (total, rest), lowered)

    @staticmethod
    def finish(work: Work, span: Span, logits: Tile, summary: Summary) -> Tile:
        peak, (total, rest) = summary
        return tempered(logits - peak, span.row) - log_total(total, rest)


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


class Normalise:
    @staticmethod
    def compute(work: Work, span: Span) -> Tile:
        logits, number = load(work, work.x, span, 0.0), span.row.number
        return logits - row_value(work, work.peak, number) - row_value(work, work.log_total, number)
