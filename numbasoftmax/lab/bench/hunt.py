"""Seeded random work, to find the kinds of shape that the planner serves badly."""

from collections.abc import Callable
from random import Random
from typing import Any

import numpy as np

import numbasoftmax as ns
from numbasoftmax.job import FLOATS
from numbasoftmax.lab.arrays import Shape
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.problems import BACKWARD, DIVERGENCES, FORWARD, LOSS, SPARSE, Operand

PLAIN_CASES, MIXED_CASES = 208, 48
TYPES = (*FLOATS, "float32", "bfloat16")
OF_LOGITS = ("log_probs", *DIVERGENCES, *SPARSE)
# The `formulas` suite has a user's divergence under the same name.
TAGS = {"log_probs": "+entropy", "kl_divergence": "built-in"}
TEMPERATURES = Operand("temperature", "number")
LOSS_OPTIONS = (("label_smoothing", 0.1), ("softcap", 30.0), ("z_loss", 1e-4))


def mask(*sizes: int) -> Operand | None:
    """Of this shape, which broadcasts to the logits; with no sizes, None."""
    return Operand("mask", sizes=sizes, type="bool", values="mask") if sizes else None


def bias(*sizes: int) -> Operand | None:
    return Operand("bias", sizes=sizes) if sizes else None


def _width(random: Random, least: float, most: float) -> int:
    width = round(2 ** random.uniform(least, most))
    return width - width % 8 if width > 8 and random.random() < 0.4 else width


def cliffs(kind: str, seed: int = 0) -> list[Case]:
    """The softmax family alone, at any width and along any axis."""
    random, most = Random(seed), 26 if kind == "gpu" else 22
    cases = []
    for _ in range(PLAIN_CASES):
        width = _width(random, 0, 22)
        rows = max(1, round(2 ** random.uniform(most - 10, most) / width))
        inner = round(rows ** random.random()) if random.random() < 0.35 else 1
        shape, axis = ((rows // inner, width, inner), 1) if inner > 1 else ((rows, width), -1)
        name = random.choice((*FORWARD, *FORWARD, *BACKWARD, "logsumexp"))
        cases.append(Case.of(name, shape, random.choice(TYPES), axis))
    return cases


def mixed(kind: str, seed: int = 1) -> list[Case]:
    """In turn: masks, biases and slices; the loss's options; the logits functions; formulas."""
    random, most = Random(seed), 26 if kind == "gpu" else 22
    cases = []
    for draw in (_masked, _loss, _of_logits, _formula) * (MIXED_CASES // 4):
        width = _width(random, 3, 18)
        rows = max(4, round(2 ** random.uniform(most - 6, most) / width))
        batch = max(2, round(rows ** random.uniform(0, 0.5)))
        dtype = random.choice(("float32", "bfloat16"))
        cases.append(draw(random, (batch, rows // batch, width), dtype))
    return cases


def _masked(random: Random, shape: Shape, dtype: str) -> Case:
    masked, biased = random.sample([(), shape, shape[1:], (shape[0], 1, shape[2]), ()], 2)
    temperature, sliced = TEMPERATURES if random.random() < 0.3 else 1, random.random() < 0.3
    options = {"mask": mask(*masked), "bias": bias(*biased), "temperature": temperature}
    return Case.of(random.choice(FORWARD), shape, dtype, -1, sliced=sliced, **options)


def _loss(random: Random, shape: Shape, dtype: str) -> Case:
    options = {name: value for name, value in LOSS_OPTIONS if random.random() < 0.4}
    if shape[2] < 1000 and random.random() < 0.5:
        return Case.of(LOSS, (shape[0], shape[2], shape[1]), dtype, 1, **options)
    return Case.of(LOSS, shape, dtype, -1, sliced=random.random() < 0.4, **options)


def _of_logits(random: Random, shape: Shape, dtype: str) -> Case:
    name = random.choice(OF_LOGITS)
    return Case.of(name, (shape[0] * shape[1], shape[2]), dtype, tag=TAGS.get(name, ""))


def _formula(random: Random, shape: Shape, dtype: str) -> Case:
    formula = __getattr__(f"random_{random.randrange(10_000)}")
    return Case.of(formula, (shape[0] * shape[1], shape[2]), dtype, backward=random.random() < 0.3)


_STEPS: tuple[Callable[..., Any], ...] = (
    lambda x, y: x + y / 2,
    lambda x, y: np.tanh(x) * y,
    lambda x, y: np.where(y > 0, x, x / 4),
    lambda x, y: np.sqrt(x * x + 1),
    lambda x, y: x - np.mean(x),
    lambda x, y: x / np.sqrt(np.mean(y * y) + 1),
    lambda x, y: x - ns.logsumexp(y),
)
_ENDINGS: tuple[Callable[..., Any], ...] = (
    lambda x, y: ns.softmax(x) * y,
    lambda x, y: ns.log_softmax(x + y),
    lambda x, y: ns.expectation(y, x),
    lambda x, y: np.mean(np.square(x - y)),
)


def __getattr__(name: str) -> Any:
    """`random_7` is the formula of seed 7. Worker processes import it by that name."""
    if not name.startswith("random_"):
        raise AttributeError(name)
    random = Random(name)
    steps = (*random.sample(_STEPS, random.randint(1, 3)), random.choice(_ENDINGS))

    def function(x: Any, y: Any) -> Any:
        for step in steps:
            x = step(x, y)
        return x

    function.__name__ = function.__qualname__ = name
    return globals().setdefault(name, ns.rowwise(function))
