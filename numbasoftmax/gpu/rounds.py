"""Operations of several rounds. What one round holds of a tile goes on to the next."""

from typing import Any

from .instructions import informed
from .reduce import across_row, in_any_row
from .settings import OP, REPEATS, ROUND
from .values import EachEarlierRound, Row, Span, Summary, Work

State = tuple[Span, Any]  # a span, and what the round before held of it


def summarise_state(work: Work, state: State) -> tuple[Any, Summary]:
    if ROUND:
        return OP.summarise(work, state[0], state[1])
    return OP.summarise(work, state[0])


def next_guesses(work: Work, row: Row, summary: Summary) -> tuple[bool, Any]:
    """Whether any row that these threads meet needs another turn, and this row's next guesses."""
    again, guesses = OP.advance(work, row, summary)
    return in_any_row(again), guesses


def exchange(work: Work, state: State) -> tuple[Any, Summary]:
    """A round of a row that is held: what the thread holds now, and the whole row's summary."""
    span = state[0]
    if REPEATS:
        guesses, turn = OP.start(work, span.row), 0
        while True:
            guessing = informed(span, (guesses, turn))
            held, own = OP.summarise(work, guessing, state[1])
            sums = across_row(guessing.row, own)[1]
            again, guesses = next_guesses(work, span.row, (guesses, sums))
            if not again:
                return held, (guesses, sums)
            turn += 1
    else:
        held, own = summarise_state(work, state)
        return held, across_row(span.row, own)


def exchange_round(work: Work, state: State) -> State:
    held, summary = exchange(work, state)
    return informed(state[0], summary), held


def replay_round(work: Work, state: State) -> State:
    """A round whose summary the span knows already, for what it holds."""
    return state[0], summarise_state(work, state)[0]


exchange_earlier: Any = EachEarlierRound(exchange_round)
replay_earlier: Any = EachEarlierRound(replay_round)
