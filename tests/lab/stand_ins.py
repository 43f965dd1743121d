"""Variants that run a test's own function, and a fixture that makes timing brief."""

from dataclasses import dataclass
from functools import partial

import pytest

from numbasoftmax.lab import timing
from numbasoftmax.lab.implementations import Ours
from numbasoftmax.lab.peers import Peer


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AsOurs(Ours):
    function: object

    def bind(self, inputs):
        return partial(self.function, inputs)


def entry(name, function, strict=False, **options):
    """`function(inputs)` as a peer's softmax; or with `strict`, as the library's."""
    if strict:
        return AsOurs(name, function=function)
    return Peer(
        name, prepare=lambda inputs: partial(function, inputs), runs=("softmax",), **options
    )


@pytest.fixture
def short_timing(monkeypatch):
    monkeypatch.setattr(timing, "WALL_BUDGET", 1e-3)
    monkeypatch.setattr(timing, "_let_threads_sleep", lambda: None)
