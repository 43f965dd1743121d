"""What a strategy runs. A formula compiles to such a class, and one may be written by hand.

An operation that reduces has these members:

    summarise(work, span) -> held, (peak, sums)   load a thread's tile; `held` stays in registers
    rebase(row, summary, peak) -> sums            the sums, relative to a peak that is no lower
    finish(work, span, held, summary) -> tile     what to store in `out`, given the row's summary
    report(work, row, summary)                    write the results that are one a row, if any
    sums, peaked, masked                          how many sums; whether the peak is used (if not,
                                                  `rebase` is never called); a masked entry's result

and these, where they apply:

    peaks       how many, if `peak` is a tuple of several
    greatest    how many of the first sums are not added, but keep the greatest. None is below 0
    earlier     the class of the round before. Then `summarise` also takes what that one held, and
                `row.summaries` has the whole row's summary from each round so far
    tiles       how many a thread holds at once, if not one for each input
    fuses       False rounds every product, so that a value has the same bits wherever it is made
    start(work, row) -> guesses                   for a round that repeats, and has no peak. Its
    advance(work, row, summary) -> again, guesses     guesses stand where a summary's peak does,
                                                      and `summarise` finds them in `row.summaries`
    ceiling(held) -> number                       in a first round, with `floor` in later ones: a
    floor(work, row) -> number                        tile whose ceiling is at or below a round's
                                                      floor adds nothing to it, and may be skipped
    tally(work, span, held, summary) -> tile      what to add up over the rows; several are joined

An operation that reduces nothing has `compute(work, span) -> tile` alone.
"""

from ..registry import Registry

OPERATIONS = Registry()  # those written by hand, under the names that a `Request` gives
