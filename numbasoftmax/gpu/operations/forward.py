"""Softmax, log-softmax and logsumexp.

A thread takes its exponentials relative to its own peak, without waiting for the others. Once the
row's peak is known, one factor corrects them all. A peak is never below LOWEST, so that a thread
which holds only -inf adds 0, not NaN.
"""

import math

from ..hooks import load_logits
from ..instructions import constant, log1p, maximum, reciprocal, tile_max, tile_sum, where
from ..philox import is_kept
from ..settings import FLOAT, HAS_INDEX, HAS_WEIGHT, LOWEST
from ..temperature import exp_tempered, tempered
from ..tile import row_value, set_row_value
from ..values import Row, Span, Summary, Sums, Tile, Work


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


def log_total(total: Tile, rest: Tile) -> Tile:
    """`log(total)`. A total near 1 has a single maximum, so `rest` is all that it has above 1."""
    return log1p(where((total > 0.5) & (total < 1.5), rest, total - 1))


class LogSumExp(LogSoftmax):
    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[Tile, Summary]:
        logits = load_logits(work, span)
        peak = maximum(tile_max(logits, span), LOWEST)
        top = logits == peak  # +inf counts as 1 here, where inf - inf would make the row NaN
        rest = tile_sum(where(top, 0.0, exp_tempered(logits - peak, span.row)), span)
        return logits, (peak, (rest + tile_sum(where(top, constant(1.0, FLOAT), 0.0), span), rest))

    @staticmethod
    def report(work: Work, row: Row, summary: Summary) -> None:
        peak, (total, rest) = summary
        set_row_value(work, work.result, row, peak + log_total(total, rest))
