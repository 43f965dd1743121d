"""A case's results, read as ratios: to the copy limit, and to the best peer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from numbasoftmax.lab.colours import COLOURS
from numbasoftmax.lab.results import BARE, COPY, IN_PLACE, OURS, PRODUCTS, Result, by_case


@dataclass(frozen=True)
class Comparison:
    """All the rows of one case on one machine. A ratio is NaN where a time is missing."""

    rows: tuple[Result, ...]

    @property
    def case(self) -> Result:
        """Any row, for the columns that they share."""
        return self.rows[0]

    @property
    def timed(self) -> list[str]:
        """The contenders that have a time, without the copy."""
        return [row.contender for row in self.rows if row.nanoseconds and row.contender != COPY]

    @property
    def best_peer(self) -> str:
        peers = [name for name in self.timed if name not in (OURS, IN_PLACE, PRODUCTS, BARE)]
        return min(peers, key=self.seconds, default="")

    def row(self, contender: str) -> Result | None:
        return next((row for row in self.rows if row.contender == contender), None)

    def seconds(self, contender: str = OURS) -> float:
        row = self.row(contender)
        return row.nanoseconds / 1e9 if row and row.nanoseconds else float("nan")

    def share(self, contender: str = OURS) -> float:
        """Of the copy limit: the time of a copy of the least bytes, over the contender's time."""
        return self.seconds(COPY) / self.seconds(contender)

    def speedup(self, over: str | None = None) -> float:
        """Of the library over a peer, by default the best."""
        return self.seconds(over or self.best_peer) / self.seconds()


def comparisons(results: Iterable[Result]) -> list[Comparison]:
    return [Comparison(tuple(rows)) for rows in by_case(results).values()]


def contenders(cases: Sequence[Comparison]) -> list[str]:
    """Those with a time, in one order everywhere."""
    names = dict.fromkeys(name for case in cases for name in case.timed)
    return [name for name in dict.fromkeys([*COLOURS, *names]) if name in names]
