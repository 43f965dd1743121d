"""A piece of work to time, and its inputs on a device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

import numbasoftmax as ns
from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.devices import Device, Shape, noise
from numbasoftmax.lab.logits import read_logits
from numbasoftmax.lab.names import one_line
from numbasoftmax.lab.problems import Operand, Problem

DROPOUT = 0.1  # the rate in every case that drops
LONGEST = 1_000_000  # sequence, under the power law
PERIOD = 61  # rows. Where a gradient sums over all of them they repeat, so float64 needs only these
FORMULAS = ("formula", "formula_backward")

Judge = Callable[..., str | None]  # says what is wrong with a result, as `Sample.fault` does


@dataclass(frozen=True)
class Case:
    """A public function or a `problem`, named by `operation`, on contiguous arrays of one type."""

    operation: str
    shape: Shape
    dtype: str = "float32"
    axis: int = -1
    temperature: float = 1.0  # of a forward softmax or log-softmax
    causal: bool = False
    lengths: str = ""  # of sequences: a range such as "1-40", or "zipf"
    out: bool = False  # into a buffer that exists, for each contender that can
    cached: bool = False  # on the same buffers each time, so that they stay in the GPU's cache
    wall: bool = False  # on the clock, so that the Python call counts
    autograd: bool = False  # forward and backward, through PyTorch's autograd
    temporary: bool = False  # each call first copies the logits, as a model's last layer makes them
    invariant: bool = False  # in batch-invariant mode, which no peer has
    logits: Path | None = field(default=None, repr=False)  # a file in place of random data
    key: str | None = field(default=None, repr=False)  # which of that file's arrays
    problem: Problem | None = field(default=None, repr=False)

    @classmethod
    def of(cls, problem: Problem, shape: Shape, dtype: str = "float32", **options: Any) -> "Case":
        return cls(problem.name, shape, dtype, problem=problem, **options)

    @property
    def family(self) -> str:
        """What a contender must list among its operations."""
        return FORMULAS[self.problem.backward] if self.problem else self.operation

    @property
    def name(self) -> str:
        """Identifies the case among a machine's results."""
        flags = ("causal", "out", "cached", "wall", "autograd", "temporary", "invariant")
        words = [self.operation, self.dtype, "x".join(map(str, self.shape))]
        words += [f"axis={self.axis}"] * (self.axis != -1 and not self.lengths)
        words += [f"lengths={self.lengths}"] * bool(self.lengths)
        words += [f"temperature={self.temperature:g}"] * (self.temperature != 1)
        words += self.words + [flag for flag in flags if getattr(self, flag)]
        if self.logits:
            words.append(one_line(self.logits.stem + (f":{self.key}" if self.key else "")))
        return " ".join(words).strip()

    @property
    def words(self) -> list[str]:
        """Its other settings, as its name has them."""
        return [f"{name}={value:g}" for name, value in self.problem.values] if self.problem else []

    @property
    def width(self) -> int:
        return self.shape[self.axis]

    @property
    def plain(self) -> bool:
        return self.temperature == 1 and not self.causal

    @property
    def backward(self) -> bool:
        return self.family.endswith("_backward")

    @property
    def least_bytes(self) -> int:
        """What any implementation must read and write."""
        if self.problem:
            arrays = map(self.layout, (*self.operands, *self.results))
            return sum(prod(shape) * np.dtype(dtype).itemsize for shape, dtype in arrays)
        passes = 1 if self.operation == "logsumexp" else 2 + self.backward
        if self.autograd and self.operation != "cross_entropy":
            passes += 3
        passes += 2 * self.temporary
        size = prod(self.shape) * ITEMSIZE[self.dtype]
        unread = size * (self.width - 1) // (2 * self.width) if self.causal else 0
        return passes * size - unread + (offsets(self).nbytes if self.lengths else 0)

    @property
    def periodic(self) -> bool:
        return bool(self.problem and self.problem.backward and self.problem.shared)

    @property
    def operands(self) -> list[Operand]:
        """What a kernel reads."""
        return self.problem.operands if self.problem else [Operand("x", "row")]

    @property
    def results(self) -> list[Operand]:
        return self.problem.results if self.problem else [Operand("y", "row")]

    def layout(self, operand: Operand) -> tuple[Shape, str]:
        return operand.shape(self.shape, self.axis), operand.dtype(self.dtype)

    @contextmanager
    def mode(self) -> Iterator[None]:
        before = ns.set_batch_invariant(self.invariant)
        try:
            yield
        finally:
            ns.set_batch_invariant(before)


@dataclass(frozen=True)
class Task(Case):
    """A case that makes its own operands and checks its own results. Its suite has contenders."""

    def arrays(self, device: Device, seed: int) -> list[Any]:
        raise NotImplementedError

    def judge(self, inputs: "Inputs") -> Judge:
        raise NotImplementedError


@dataclass(frozen=True)
class Inputs:
    """A case's arrays on a device. In a backward pass, `x` is the forward result.

    A problem or a task has `operands` instead: `x` is the first row, and `out` is a tuple.
    """

    case: Case
    device: Device
    x: Any
    dy: Any = None
    labels: Any = None
    offsets: Any = None
    out: Any = None
    operands: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls, case: Case, device: Device, operands: Sequence[Any], results: Sequence[Any] = ()
    ) -> "Inputs":
        """From an array for each of the case's operands, and perhaps for each of its results."""
        if not case.problem:
            return cls(case, device, operands[0], out=results[0] if results else None)
        x = operands[len(case.problem.dys)]
        return cls(case, device, x, out=tuple(results) or None, operands=tuple(operands))


def make_inputs(case: Case, device: Device, number: int = 0) -> Inputs:
    """The case's `number`th set of buffers, the same in every run."""
    seed = crc32(case.name.encode()) + 2 * number
    if isinstance(case, Task):
        made = case.arrays(device, seed)
        return Inputs(case, device, made[0], operands=tuple(made))
    if case.problem:
        made = [_operand(case, device, o, seed + 97 * k) for k, o in enumerate(case.operands)]
        return Inputs.of(case, device, made)
    arrays, x = {}, _logits(case, device, seed)
    if case.lengths:
        arrays["offsets"] = device.put(offsets(case))
    if case.backward:
        x = _forward(case, x, arrays.get("offsets"))
    if case.operation.startswith("cross_entropy"):
        arrays["labels"] = device.put(labels(case))
    elif case.backward or case.autograd:
        arrays["dy"] = device.random(case.shape, case.dtype, seed + 1)
    if case.out:
        arrays["out"] = device.empty(case.shape, case.dtype)
    return Inputs(case, device, x, **arrays)


def _logits(case: Case, device: Device, seed: int) -> Any:
    if case.logits:
        return device.put(np.array(read_logits(case.logits, case.key), case.dtype, order="C"))
    return device.random(case.shape, case.dtype, seed)


def _operand(case: Case, device: Device, operand: Operand, seed: int) -> Any:
    shape, dtype = case.layout(operand)
    if operand.per_row:
        values = row_values(operand, PERIOD if case.periodic else prod(shape), case.width, seed)
        return device.repeat(values.astype(dtype), shape)
    if operand.kind == "shared":
        return device.random(shape, dtype, seed)
    if case.periodic:
        return device.repeat(np.resize(noise(dtype, seed), PERIOD * case.width), shape)
    return _logits(case, device, seed)


def row_values(operand: Operand, count: int, width: int, seed: int) -> NDArray[Any]:
    """Indices in the row, or numbers near 1, which suit a temperature or an exponent too."""
    random = np.random.default_rng(seed)
    if operand.kind == "index":
        return random.integers(width, size=count)
    return random.uniform(0.5, 2, count)


def labels(case: Case) -> NDArray[np.int64]:
    return np.random.default_rng(0).integers(case.width, size=case.shape[:-1])


@lru_cache(maxsize=1)
def offsets(case: Case) -> NDArray[np.int64]:
    """Random sequences that fill the first axis; the last one is cut to fit."""
    total, random = case.shape[0], np.random.default_rng(0)
    if case.lengths == "zipf":
        lengths = np.minimum(random.zipf(1.8, total // 8 + 1), LONGEST)
        lengths[min(100, lengths.size - 1)] = min(LONGEST, total // 4)  # never left to chance
    else:
        low, high = map(int, case.lengths.split("-"))
        lengths = random.integers(low, high + 1, 4 * total // (low + high) + 1)
    ends = np.cumsum(lengths)
    return np.concatenate([[0], ends[ends < total], [total]])


def _forward(case: Case, x: Any, starts: Any) -> Any:
    name = case.operation.removesuffix("_backward")
    if case.lengths:
        return getattr(ns, name)(x, starts)
    if hasattr(x, name):  # a tensor's own method, which saves compiling a kernel
        return getattr(x, name)(case.axis)
    return getattr(ns, name)(x, case.axis)
