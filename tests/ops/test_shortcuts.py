"""A shortcut gives just what its function gives, and serves most of the sizes that follow."""

import math
import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import pytest
from cases import normal
from devices import GPU, on

import numbasoftmax as ns
from numbasoftmax import _shortcuts
from numbasoftmax._shortcuts import shortened
from numbasoftmax.gpu.runtime import launch
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.lab.examples import entropy, rms_norm
from numbasoftmax.ops.dispatch import forget_plans


class Pair(NamedTuple):
    first: int
    second: int


@dataclass(frozen=True)
class Box:
    size: int
    label: str = ""


def quick(function, runs=None):
    """The function with shortcuts of its own. `runs` gets the arguments of each run in full."""
    runs = [] if runs is None else runs
    return partial(shortened, object(), lambda *given: runs.append(given) or function(*given))


@pytest.mark.parametrize(
    ("function", "general"),
    [
        (lambda a, b: (-(-a // 7), a * b - 3, abs(a - b) % 5, 1 << a.bit_length(), a >> 1), True),
        (lambda a, b: (max(a, b, 9), min(a, 1.5 * b), "odd" if a & 1 else a == b), True),
        (lambda a, b: Box(Pair(a + 0, math.prod((a, b))), "even" * (b % 2 == 0)), True),
        (lambda a, b: sorted((a, b, 3))[1] if a != 4 else (a, a), True),
        (lambda a, b: (math.gcd(a, 12), sum(range(a)), (0,) * b, f"{a}", math.sqrt(abs(b))), False),
        (lambda a, b: ({4: "four"}.get(a), [a, b], {"b": b}, a**2, divmod(b, 3)), False),
        (lambda a, b: a if isinstance(a, int) else b, False),
    ],
    ids=range(7),
)
def test_any_function_gives_what_it_would(function, general):
    runs, draw = [], random.Random(0)
    shorter = quick(function, runs)
    for _ in range(400):
        a, b = draw.randint(-20, 60), draw.randint(-20, 60)
        assert repr(shorter(a, b)) == repr(function(a, b))
    assert len(runs) < 150 or not general


def test_a_size_that_a_closure_keeps_is_not_stale():
    shorter = quick(lambda size: lambda: size + 1)
    assert [shorter(size)() for size in range(2, 9)] == list(range(3, 10))


def test_arguments_that_differ_in_more_than_sizes_share_no_shortcut():
    shorter = quick(lambda given: (given,))
    for size in range(2, 6):
        for given in size, None, (size,), (size, 1), (size, 2), Pair(size, 2), Box(size, "a"):
            assert repr(shorter(given)) == repr((given,))


def like(x, dtype=None, axes=slice(None)):
    return Phantom(x.shape[axes], dtype or x.dtype)


CALLS = {
    "softmax": lambda x: (ns.softmax, x),
    "another axis": lambda x: (ns.log_softmax, x, 0),
    "masked": lambda x: (lambda x, m: ns.softmax(x, mask=m, temperature=2), x, like(x, "bool")),
    "loss": lambda x: (ns.cross_entropy_with_grad, x, like(x, "int64", slice(1))),
    "sample": lambda x: (lambda x: ns.sample(x, top_k=5, seed=1), x),
    "sequences": lambda x: (ns.sequence_softmax, x, Phantom((x.shape[0] // 9 + 2,), "int64")),
    "formula": lambda x: (entropy, x),
    "gradient": lambda x: (rms_norm.backward, x, x, like(x, axes=slice(1, 2))),
}


@pytest.mark.parametrize("name", CALLS)
def test_programs_are_the_planners_own(monkeypatch, name):
    draw, arrays = random.Random(name), []
    for _ in range(5):
        shape = [round(2 ** draw.uniform(0, 17)) for _ in range(2)]
        for _ in range(12):
            shape[draw.randrange(2)] += draw.choice((1, 1, 8, 100))
            arrays.append(Phantom(tuple(shape), "bfloat16"))
    forget_plans()
    quick = [programs(*CALLS[name](x)) for x in arrays]
    forget_plans()
    monkeypatch.setattr(_shortcuts, "_written", lambda *_: None)
    assert quick == [programs(*CALLS[name](x)) for x in arrays]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("growing", ["rows", "columns"])
def test_few_sizes_of_a_growing_shape_are_planned_in_full(monkeypatch, name, growing):
    """It fails once a planner uses a size in a way that a shortcut cannot follow."""
    forget_plans()
    planned, add_launch = [], launch.add_launch
    monkeypatch.setattr(launch, "add_launch", lambda *given: planned.append(add_launch(*given)))
    for size in range(1100, 1300):
        found = programs(*CALLS[name](Phantom((size, 64) if growing == "rows" else (64, size))))
    assert len(planned) <= 40 * len(found)


@on(*GPU)
def test_a_growing_shape_on_a_gpu(device):
    for size in range(1100, 1124):
        x = normal((size - 1090, size))
        device.check("softmax", x=x, mask=x[:1] < 1, temperature=0.5)
