"""Exchanges with other threads: shuffles, and the mailboxes of blocks and clusters."""

from typing import Any

import numpy as np

from ..runtime import machine
from ..values import (
    Format,
    State,
)
from .memory import address_of, put


def shuffle_xor(value: Any, distance: int) -> Any:
    """The value of the lane whose number differs from ours in the bits of `distance`; nested."""
    return machine.shuffle(value, lambda lane: lane ^ distance)


def shuffle_up(value: Any, distance: int) -> Any:
    """The value of the lane `distance` below ours, or our own if there is none; nested."""
    return machine.shuffle(value, lambda lane: lane - distance)


def shuffle_from(value: Any, lane: int) -> Any:
    """The value of one of the warp's lanes; nested."""
    return machine.shuffle(value, lambda _: lane)


def any_lane(flag: bool) -> bool:
    """Whether it is true in any thread of the warp."""
    return any(machine.vote(flag).values())


def wait_for_earlier_kernels() -> None:
    """Until those before ours on the stream have ended, and their writes can be seen."""


def mailbox(size: int, number: int = 0) -> int:
    """Shared memory that is the same for every caller, which Numba's own arrays cannot be."""
    return address_of(machine.shared_array(("mailbox", number), size, np.uint8))


def expect(barrier: int, size: int) -> None:
    """Set up a barrier in shared memory that opens once `size` bytes have been sent to it."""


def expect_again(barrier: int, size: int) -> None:
    """Make a barrier that has opened wait for `size` more bytes."""


def cluster_arrive() -> None:
    """Say that this block is running, with its mailbox set up."""


def cluster_wait() -> None:
    """Wait until every block of the cluster has said so."""
    machine.barrier("cluster")


def cluster_barrier() -> None:
    """Wait for all the cluster's threads. Afterwards, each sees what the others wrote before."""
    machine.barrier("cluster")


def send(address: int, barrier: int, rank: int, state: State, kind: Format) -> None:
    """`put`, at the same place in the shared memory of any block of the cluster."""
    put(machine.in_block(address, rank), state, kind)


def receive(barrier: int, before: int = 0) -> None:
    """Wait for the bytes expected by a barrier that has opened `before` times.

    A cluster barrier would wait for a fence on all of memory.
    """
    machine.barrier("cluster")
