"""A case is a problem at one shape and type, with the way it is called. `Inputs` are its arrays."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from math import prod, sqrt
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

import numbasoftmax as ns

from .arrays import Array, Device, Host, Shape, noise
from .logits import read_logits
from .problems import MODELS, Operand, Problem, library_problem, problem_of
from .results import one_line

SHAPES = {"gpu": (16384, 4096), "cpu": (8192, 2048)}  # the workbench's default, and the ladder's
LONGEST = 1_000_000  # sequence, under the power law
PERIOD = 61  # rows. Where a gradient sums over all of them they repeat, so float64 needs only these
DISTINCT = 16  # rows of a vocabulary's logits, which repeat


class Skip(Exception):
    """Raised by a variant to stay out of a case, with the reason."""


class File(NamedTuple):
    """A user's logits."""

    path: Path
    key: str | None = None  # which of its arrays


@dataclass(frozen=True)
class Case:
    """`shape` and `dtype` are those of the logits."""

    problem: Problem
    shape: Shape
    dtype: str = "float32"
    axis: int = -1
    axes: Shape = ()  # several, in its place

    # The data
    logits: File | str = ""  # normal by default; "zipf" or "flat" for a vocabulary's
    lengths: str = ""  # of sequences: a range such as "1-40", or "zipf"
    sliced: bool = False  # the logits are `x[:, :-1]`, as a language model's are
    hidden: int = 0  # the width of a head's input

    # The call
    out: bool = False  # into a buffer that exists, for each variant that can
    cached: bool = False  # on the same buffers each time, so that they stay in the GPU's cache
    wall: bool = False  # on the clock, so that the Python call counts
    layers: int = 1  # of a model; or calls under autograd, each on the last one's result
    temporary: bool = False  # each call first copies the logits, as a model's last layer makes them
    invariant: bool = False  # in batch-invariant mode, which no peer has

    # The name
    alias: str = ""  # in place of the function's name
    tag: str = ""  # in place of its options

    @classmethod
    def of(
        cls, function: Any, shape: Shape, dtype: str = "float32", axis: int = -1, **options: Any
    ) -> "Case":
        """Of a name in `problems.LIBRARY`, a formula, its `backward`, or a NumPy function.

        The options are the fields of a case, and those of `library_problem` or `problem_of`.
        """
        own = {each.name: options.pop(each.name) for each in fields(cls) if each.name in options}
        if isinstance(function, str):
            problem = library_problem(function, options.pop("autograd", False), options)
        else:
            backward, shared = options.pop("backward", False), options.pop("shared", ())
            problem = problem_of(function, backward, shared, options)
        return cls(problem, shape, dtype, axis, **own)

    @property
    def operation(self) -> str:
        return self.alias or self.problem.name

    @property
    def name(self) -> str:
        """Identifies the case among a machine's results, those of earlier releases too."""
        words = [self.operation, self.dtype, _dimensions(self.shape)]
        if self.lengths:
            words.append(f"lengths={self.lengths}")
        elif self.axes or self.axis != -1:
            words.append(f"axis={','.join(map(str, self.along))}")
        words += [self.tag] if self.tag else [_word(*pair) for pair in self.problem.options]
        words += [f"{n}={getattr(self, n)}" for n in ("hidden", "layers") if getattr(self, n) > 1]
        flags = ("sliced", "out", "cached", "wall", "autograd", "temporary", "invariant")
        words += [flag for flag in flags if getattr(self, flag)]
        if isinstance(file := self.logits, File):
            words.append(one_line(file.path.stem + (f":{file.key}" if file.key else "")))
        else:
            words.append(file)
        return " ".join(words).strip()

    @property
    def autograd(self) -> bool:
        return self.problem.autograd

    @property
    def needs(self) -> tuple[str, ...]:
        """The modules without which it can be neither run nor checked."""
        if self.problem.family in MODELS:
            return "torch", "transformers"
        return ("torch",) if self.autograd or self.axes else ()

    @property
    def causal(self) -> bool:
        return self.problem.built_in and "causal" in self.problem.numbers

    @property
    def along(self) -> Shape:
        """The axes of a row."""
        return self.axes or (self.axis,)

    @property
    def width(self) -> int:
        return prod(self.shape[axis] for axis in self.along)

    @property
    def rows(self) -> int:
        return prod(self.shape) // self.width

    @property
    def periodic(self) -> bool:
        """Whether its rows repeat: see `PERIOD`."""
        return any(result.kind == "shared" for result in self.problem.results)

    @property
    def least_bytes(self) -> int:
        """What any implementation must read and write."""
        problem, whole = self.problem, replace(self, sliced=False)
        moved = [*problem.operands, *problem.results]
        if self.autograd and problem.dys:
            # The backward pass starts from a row that was written, or else reads the logits again.
            rows = [each for each in problem.arguments if each.kind == "row"]
            moved += rows if problem.dys[0].per_row else 2 * rows
        if self.temporary:
            moved += 2 * problem.arguments[:1]
        size = sum(prod(shape) * np.dtype(t).itemsize for shape, t in map(whole.layout, moved))
        masked = prod(self.shape) * (self.width - 1) // (2 * self.width) if self.causal else 0
        return size - masked * np.dtype(self.dtype).itemsize

    def layout(self, operand: Operand) -> tuple[Shape, str]:
        """The shape and the type of its array."""
        shape = list(operand.sizes or self.shape)
        match operand.kind:
            case "number" | "index":
                shape = np.delete(shape, self.along).tolist()
            case "short":
                shape[self.axis] = operand.width
            case "shared":
                shape = [self.shape[self.along[-1]]]
            case "offsets":
                shape = [offsets(self).size]
            case "hidden":
                shape = [self.rows, self.hidden * operand.width]
            case "classifier":
                shape = [self.width, self.hidden * operand.width]
            case "row" if self.sliced and operand == self.problem.arguments[0]:
                shape[1] += 1
        return tuple(shape), operand.dtype(self.dtype)

    @contextmanager
    def mode(self) -> Iterator[None]:
        before = ns.set_batch_invariant(self.invariant)
        try:
            yield
        finally:
            ns.set_batch_invariant(before)


@dataclass(frozen=True)
class Inputs:
    """A case's arrays on a device: one for each operand, and perhaps one for each result."""

    case: Case
    device: Device
    arrays: tuple[Array, ...]
    out: tuple[Array, ...] = ()

    @classmethod
    def random(cls, case: Case, device: Device, number: int = 0) -> "Inputs":
        """The case's `number`th set of buffers, the same in every run."""
        seed, problem = crc32(case.name.encode()) + 2 * number, case.problem
        arrays = [
            _draw(case, each, device, seed + 97 * k) for k, each in enumerate(problem.operands)
        ]
        out = [device.empty(*case.layout(each)) for each in problem.results if case.out]
        return cls(case, device, tuple(arrays), tuple(out))

    def split(self) -> tuple[list[Array], list[Array], dict[str, Array]]:
        """The `dys`, the arguments and the keywords, as a call takes them."""
        dys, arguments, keywords = self.case.problem.split(self.arrays)
        if self.case.sliced:
            arguments[0] = arguments[0][:, :-1]
        return dys, arguments, keywords


def row_values(operand: Operand, count: int, width: int, seed: int) -> Host:
    """Its own choices, starting with the first; or else indices in the row; or else numbers near
    1, which suit a temperature or an exponent too."""
    if isinstance(choices := operand.values, tuple):
        random = np.random.default_rng([seed, count, width])
        return np.r_[choices[0], random.choice(choices, count - 1)]
    if operand.kind == "index":
        return _labels(count, width)
    return np.random.default_rng(seed).uniform(0.5, 2, count)


def offsets(case: Case) -> Host:
    """Random sequences that fill the first axis; the last one is cut to fit."""
    return _offsets(case.shape[0], case.lengths)


def _draw(case: Case, operand: Operand, device: Device, seed: int) -> Array:
    shape, dtype = case.layout(operand)
    match operand.values or operand.kind:
        case "offsets":
            return device.put(offsets(case))
        case "forward":
            return _forward(case, device.random(shape, dtype, seed), device)
        case "mask":  # of a prime length, so that few rows lose all their columns
            return device.repeat(np.arange(4099) % 10 > 0, shape)
        case "ids":
            return device.put(_labels(prod(shape), case.width).reshape(shape))
        case "class weights":
            weights = np.random.default_rng(1).uniform(0.5, 2, case.width)
            weights /= weights[_labels(case.rows, case.width)].mean()
            return device.put(weights.astype(dtype))
        case "mean":
            return device.put(np.full(shape, 1 / case.rows, dtype))
        case "hidden":  # scaled so that the logits spread as other cases' do
            return device.random(shape, dtype, seed) / (2 * sqrt(shape[-1]))
        case _ if operand.per_row:
            values = row_values(operand, PERIOD if case.periodic else case.rows, case.width, seed)
            return device.repeat(values.astype(dtype), shape)
        case "row" if case.periodic:
            return device.repeat(np.resize(noise(dtype, seed), PERIOD * case.width), shape)
        case "row" if isinstance(case.logits, File):
            return device.put(np.array(read_logits(*case.logits), dtype, order="C"))
        case "row" if case.logits:
            return device.repeat(_vocabulary(case.width, dtype, case.logits == "flat"), shape)
    return device.random(shape, dtype, seed)


def _labels(count: int, width: int) -> Host:
    return np.random.default_rng(0).integers(width, size=count)


@lru_cache(maxsize=1)
def _offsets(total: int, law: str) -> Host:
    random = np.random.default_rng(0)
    if law == "zipf":
        lengths = np.minimum(random.zipf(1.8, total // 8 + 1), LONGEST)
        lengths[min(100, lengths.size - 1)] = min(LONGEST, total // 4)  # never left to chance
    else:
        low, high = map(int, law.split("-"))
        lengths = random.integers(low, high + 1, 4 * total // (low + high) + 1)
    ends = np.cumsum(lengths)
    return np.concatenate([[0], ends[ends < total], [total]])


@lru_cache(maxsize=2)
def _vocabulary(width: int, dtype: str, flat: bool) -> Host:
    """Logits that follow Zipf's law, or `flat` ones with no favourites."""
    random = np.random.default_rng(0)
    trend = np.zeros(width) if flat else -1.05 * np.log(np.arange(1, width + 1))
    return random.permuted(random.normal(trend, 0.7, (DISTINCT, width)), axis=1).astype(dtype)


def _forward(case: Case, x: Array, device: Device) -> Array:
    """The result that a backward pass starts from."""
    name = case.problem.name.removesuffix("_backward")
    if case.lengths:
        return getattr(ns, name)(x, device.put(offsets(case)))
    if hasattr(x, name):  # a tensor's own method, which saves compiling a kernel
        return getattr(x, name)(case.axis)
    return getattr(ns, name)(x, case.axis)


def _word(name: str, value: Any) -> str:
    """An option, as a case's name has it."""
    if isinstance(value, Operand):
        return f"{name}={_dimensions(value.sizes)}" if value.sizes else f"{name}s"
    return name if value is True else f"{name}={value:g}"


def _dimensions(shape: Shape) -> str:
    return "x".join(map(str, shape))
