"""Which passes each kind of round takes, over a whole tile or in one stage of a piece."""

from ..compiling.compiler import inline
from ..compiling.frame import each_round, only_if
from ..spec import RESULT, SUMMARISE, TERMS, WHOLE, WRITE
from .passes import find_maxes, note_maxima, reduce, sweep
from .scans import merge_scan, scan
from .selection import select
from .statistics import finish, iterate_again, merge_sums, start_iterating
from .tiles import Tile, in_round


@only_if("iterates")
def _repeat(tile: Tile) -> None:
    """The rows of a round that repeats are never cut into pieces."""
    start_iterating(tile)
    again = True
    while again:
        find_maxes(tile)
        reduce(tile, TERMS)
        again = iterate_again(tile)


@inline
def _round(whole: Tile, stage: int, now: int) -> None:
    """A piece has a stage for each round. What earlier ones left in its buffer is made again."""
    job, tile = whole.job, in_round(whole, now)
    is_due = stage == WHOLE or (stage == SUMMARISE and now == whole.round_index)
    if job.scan_kind[now]:
        if stage == WHOLE or now <= whole.round_index:
            scan(tile, not is_due, is_due and stage != WHOLE)
    elif not is_due:
        if stage == WRITE and job.keeps and job.segmented and now == whole.round_index:
            sweep(tile, TERMS)
    elif job.selecting[now]:
        if job.notes[now]:
            note_maxima(tile)
        if stage == WHOLE:
            select(tile)
    elif job.iterating[now]:
        _repeat(tile)
    else:
        find_maxes(tile)
        reduce(tile, TERMS)
    if stage == WHOLE:
        finish(tile)


@inline
def process(tile: Tile, stage: int) -> None:
    """Take a tile through a stage of its round, or through the `WHOLE` of every round."""
    each_round(_round, tile, stage)
    if tile.job.has_out and stage != SUMMARISE:
        sweep(tile, RESULT)


@inline
def _select_in(whole: Tile, now: int) -> None:
    if whole.job.selecting[now] and now == whole.round_index:
        select(in_round(whole, now))


@inline
def merge(tile: Tile, own: int, others: int, stride: int, count: int) -> None:
    """End a round for whole rows, from the statistics of their first piece and `count` more."""
    job = tile.job
    carries = job.fields * tile.pitch
    merge_sums(tile, own, others, stride, count)
    each_round(merge_scan, tile, own + carries, others + carries, stride, count)
    if job.split:  # which a sequence never is, if it selects
        each_round(_select_in, tile)
    finish(tile)
