"""Operations of several rounds. What one round holds of a tile goes on to the next."""

from typing import Any

from .instructions import informed
from .reduce import across_row
from .settings import OP, ROUND
from .values import EachEarlierRound, Span, Summary, Work

State = tuple[Span, Any]  # a span, and what the round before held of it


def summarise_state(work: Work, state: State) -> tuple[Any, Summary]:
    if ROUND:
        return OP.summarise(work, state[0], state[1])
    return OP.summarise(work, state[0])


def exchange_round(work: Work, state: State) -> State:
    """A round of a row that is held. The span learns its summary."""
    held, summary = summarise_state(work, state)
    return informed(state[0], across_row(state[0].row, summary)), held


def replay_round(work: Work, state: State) -> State:
    """A round whose summary the span knows already, for what it holds."""
    return state[0], summarise_state(work, state)[0]


exchange_earlier: Any = EachEarlierRound(exchange_round)
replay_earlier: Any = EachEarlierRound(replay_round)
