"""The launch shape for outputs that are added up over the rows: see `strategies/tallied.py`."""

from ...job import ITEMSIZE
from .access import Placed
from .plan import Card, Plan, ceil_div, power_of_two

SM_THREADS = 512  # that stay on each SM, with 128 registers each
LEAST_TURNS = 8  # rows to a team. With fewer, the teams' totals would be a large array themselves
EXCHANGE_ROOM = 8 * 1024  # bytes of shared memory


def _tile(columns: int, compute: str) -> int:
    """The most columns that a thread takes: 16 fit its registers, and 32 spill a few."""
    if compute == "float64":
        return 8
    return 16 if columns <= 16 * SM_THREADS else 32


def _threads(columns: int, compute: str) -> int:
    return max(power_of_two(ceil_div(columns, _tile(columns, compute))), 4)


def teams_for(card: Card, rows: int, columns: int, tallies: int, compute: str) -> int:
    """How many teams fill the card, or 0 if this strategy cannot serve."""
    threads = _threads(columns, compute)
    teams = max(card.sms * SM_THREADS, 128, threads) // threads
    totals = tallies * SM_THREADS * _tile(columns, compute) * ITEMSIZE[compute]
    fits = threads <= SM_THREADS and totals + EXCHANGE_ROOM <= card.shared
    return teams if fits and rows >= LEAST_TURNS * teams else 0


def for_tallies(placed: Placed) -> Plan:
    """A thread must have the same columns in every row, so no row may have peeled ends."""
    job, width = placed.job, placed.widest()
    while placed.peeled(width) or any(
        placed.access(o, width, 1) == "shifted" and placed.by_words(o, width) for o in job.operands
    ):
        width //= 2
    threads = _threads(job.columns, job.compute)
    vectors, groups = ceil_div(job.columns, threads * width), max(128 // threads, 1)
    reason = "each team takes many rows, and adds up what they share"
    turns = ceil_div(job.rows, job.teams)
    return Plan(
        "tallied", reason, threads, vectors, width, groups=groups, turns=turns, registers=128
    )
