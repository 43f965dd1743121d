"""The gradients. `work.x` is the forward result, except after dropout, where it is the input."""

import math

from ..hooks import load_masked
from ..instructions import constant, exp2, reciprocal, tile_sum, where
from ..philox import is_kept
from ..settings import FLOAT
from ..temperature import LOG2E, chain_rule, exp_tempered
from ..values import Row, Span, Summary, Sums, Tile, Work
from .forward import Softmax


class SoftmaxBackward:
    sums, peaked, masked = 1, False, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[tuple[Tile, Tile], Summary]:
        y, dy = load_masked(work, work.x, span, 0.0), load_masked(work, work.dy, span, 0.0)
        return (y, dy), (constant(0.0, FLOAT), (tile_sum(y * dy, span),))

    @staticmethod
    def finish(work: Work, span: Span, held: tuple[Tile, Tile], summary: Summary) -> Tile:
        (y, dy), (_, (dot,)) = held, summary
        return chain_rule(y * (dy - dot), span.row)


class LogSoftmaxBackward:
    sums, peaked, masked = 1, False, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[tuple[Tile, Tile], Summary]:
        y, dy = load_masked(work, work.x, span, -math.inf), load_masked(work, work.dy, span, 0.0)
        return (y, dy), (constant(0.0, FLOAT), (tile_sum(dy, span),))

    @staticmethod
    def finish(work: Work, span: Span, held: tuple[Tile, Tile], summary: Summary) -> Tile:
        (y, dy), (_, (total,)) = held, summary
        return chain_rule(dy - exp2(y * LOG2E) * total, span.row)


class SoftmaxDropoutBackward:
    """Works out the softmax and the mask again, which costs less than reading them."""

    sums, peaked, masked = 2, True, 0.0

    @staticmethod
    def summarise(work: Work, span: Span) -> tuple[tuple[Tile, Tile, Tile], Summary]:
        dy = load_masked(work, work.dy, span, 0.0)
        (exps, peak), (_, (total,)) = Softmax.summarise(work, span)
        dy = where(is_kept(work, span), dy, 0.0)
        return (exps, dy, peak), (peak, (total, tile_sum(exps * dy, span)))

    @staticmethod
    def rebase(row: Row, summary: Summary, peak: Tile) -> Sums:
        own_peak, (total, dot) = summary
        factor = exp_tempered(own_peak - peak, row)
        return total * factor, dot * factor

    @staticmethod
    def finish(work: Work, span: Span, held: tuple[Tile, Tile, Tile], summary: Summary) -> Tile:
        (exps, dy, own_peak), (peak, (total, dot)) = held, summary
        share = reciprocal(total)
        factor = exp_tempered(own_peak - peak, span.row) * share * work.scale
        return chain_rule(exps * factor * (dy - dot * share), span.row)
