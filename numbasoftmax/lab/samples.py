"""Checks a benchmark's result against float64, on a sample of its rows."""

from math import prod, sqrt
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numbasoftmax import accuracy, reference
from numbasoftmax.lab.cases import DROPOUT, PERIOD, Case, Inputs, labels, offsets
from numbasoftmax.lab.problems import Expected, Problem, several

Array = NDArray[Any]
Block = tuple[int, Array, Array, Any]  # which result, places in it, right values and their scale

SAMPLE, REAL_SAMPLE = 2**16, 2**24  # elements, of random logits and of a file's
FORMULA_SAMPLE = 2**21  # of a file's: each step of a formula is an array of float64
# Loose enough for one running float32 sum, which drifts by 1e-3 over a million terms.
PEER_BOUND = {"float64": 1e-9, "float32": 1e-2, "float16": 1e-2, "bfloat16": 2**-4}


class Sample:
    """The right values for some rows of a case: the last, the first and others at random."""

    def __init__(self, inputs: Inputs) -> None:
        self.case, self.device = inputs.case, inputs.device
        self.blocks: list[Block] = []
        if self.case.problem:
            self.blocks = _of_problem(self.case.problem, inputs)
            return
        for index in (_sequences if self.case.lengths else sampled_rows)(self.case):
            x = self.device.gather(inputs.x, index)
            dy = None if inputs.dy is None else self.device.gather(inputs.dy, index)
            rows = _row_numbers(self.case, index)
            places = rows[:, None] if self.case.operation == "logsumexp" else index
            self.blocks.append((0, *_thinned(places, *_expected(self.case, x, dy, rows))))

    def fault(self, result: Any, *, strict: bool) -> str | None:
        """What is wrong with a result, if anything.

        `strict` asks for the library's own accuracy. Peers promise less, so theirs only has to be
        the same function: within `PEER_BOUND` of the largest term in the row.
        """
        for which, places, expected, scale in self.blocks:
            got = self.device.gather(several(result)[which], places)
            if self.case.family.endswith("dropout"):
                kept = got.astype(np.float64) != 0
                if fault := _wrong_rate(kept[np.abs(expected) > 1e-6]):
                    return fault
                expected = np.where(kept, expected / (1 - DROPOUT), 0)
            if strict and not self.case.autograd:
                found = accuracy.mismatch(got, expected, scale=scale)
                fault = str(found) if found else None
            else:
                fault = far_off(self.case, got.astype(np.float64), expected, scale)
            if fault:
                return fault
        return None


def _of_problem(problem: Problem, inputs: Inputs) -> list[Block]:
    case = inputs.case

    def places(index: Array, kind: str) -> Array:
        if kind == "shared":
            return np.arange(case.width)[None]
        return index if kind == "row" else _row_numbers(case, index)[:, None]

    def expected(index: Array, counts: Any = 1) -> list[Expected]:
        pairs = zip(inputs.operands, problem.operands, strict=True)
        arrays = [inputs.device.gather(array, places(index, each.kind)) for array, each in pairs]
        return problem.expected(arrays, case.dtype, counts)

    (index,) = sampled_rows(case)
    sampled = whole = expected(index)
    if case.periodic:
        counts = np.bincount(np.arange(prod(case.shape[:-1])) % PERIOD)[:, None]
        whole = expected(np.arange(counts.size * case.width).reshape(-1, case.width), counts)
    return [
        (k, places(index, result.kind), *(whole if result.kind == "shared" else sampled)[k])
        for k, result in enumerate(problem.results)
    ]


def _thinned(places: Array, expected: Array, scale: Array | None) -> tuple[Array, Array, Any]:
    """Of a very long row: both ends, the largest term, and columns at random."""
    if (width := places.shape[1]) <= SAMPLE:
        return places, expected, scale
    size = np.abs(expected) if scale is None else np.fmax(np.abs(expected), scale)
    chosen = np.r_[:256, width - 256 : width, size.argmax(1), _choose(width, SAMPLE // 4)]
    return places[:, chosen], expected[:, chosen], None if scale is None else scale[:, chosen]


def sampled_rows(case: Case) -> list[Array]:
    """The flat places of the sampled rows."""
    inner = prod(case.shape[case.axis :][1:])
    elements = SAMPLE if not case.logits else FORMULA_SAMPLE if case.problem else REAL_SAMPLE
    count = max(2 if case.problem else 1, min(256, elements // case.width))
    outer, lane = np.divmod(_choose(prod(case.shape) // case.width, count), inner)
    return [(outer * case.width * inner + lane)[:, None] + inner * np.arange(case.width)]


def _sequences(case: Case) -> list[Array]:
    """The first and last head of some sequences, the longest among them."""
    starts, heads = offsets(case), prod(case.shape[1:])
    chosen = {*_choose(starts.size - 1, 12), np.diff(starts).argmax()}
    lanes = np.unique([0, heads - 1])[:, None]
    return [heads * np.arange(starts[k], starts[k + 1]) + lanes for k in chosen]


def _choose(total: int, count: int) -> Array:
    if total <= count:
        return np.arange(total)
    return np.unique([total - 1, 0, *np.random.default_rng(0).integers(total, size=count)][:count])


def _row_numbers(case: Case, index: Array) -> Array:
    inner = prod(case.shape[case.axis :][1:])
    return np.asarray(index[:, 0] // (case.width * inner) * inner + index[:, 0] % inner)


def _expected(case: Case, x: Array, dy: Any, rows: Array) -> tuple[Array, Array | None]:
    """The right values before any dropout, and the size of the terms that cancel in them."""
    name = case.operation.removeprefix("sequence_").removesuffix("_dropout")
    if name == "dropout":
        return x.astype(np.float64), None
    if name == "logsumexp":
        return reference.logsumexp(x, keepdims=True), np.abs(x.astype(np.float64).max(1)[:, None])
    if name.startswith("cross_entropy"):
        every = labels(case).reshape(-1)
        target = np.arange(case.width) == every[rows, None]
        return (reference.softmax(x) - target) / every.size, target / every.size
    if case.autograd:
        x, name = getattr(reference, name)(x), f"{name}_backward"
    if name.endswith("_backward"):
        scale = accuracy.gradient_scale(dy, x, log=name.startswith("log"))
        return getattr(reference, name)(dy, x), scale
    lengths = rows % case.width + 1 if case.causal else None
    return getattr(reference, name)(x, temperature=case.temperature, lengths=lengths), None


def _wrong_rate(kept: Array) -> str | None:
    dropped, allowed = kept.size - kept.sum(), 6 * sqrt(kept.size * DROPOUT * (1 - DROPOUT))
    if abs(dropped - DROPOUT * kept.size) > allowed:
        return f"dropped {dropped:,} of {kept.size:,}, at a rate of {DROPOUT}"
    return None


@np.errstate(invalid="ignore")
def far_off(case: Case, got: Array, expected: Array, scale: Array | None) -> str | None:
    size = np.abs(expected) if scale is None else np.fmax(np.abs(expected), scale)
    floor = 1.0 if case.operation in ("log_softmax", "logsumexp") else 0.0  # log(1 + tiny) is lost
    largest = np.max(size, axis=1, keepdims=True, initial=floor, where=np.isfinite(size))
    bound = PEER_BOUND[case.dtype] * largest + float(ml_dtypes.finfo(case.dtype).smallest_subnormal)
    right = (np.abs(got - expected) <= bound) | (got == expected)
    wrong = ~(right | (np.isnan(got) & np.isnan(expected)))
    if not wrong.any():
        return None
    first = f"got {got[wrong][0]:.6g}, expected {expected[wrong][0]:.6g}"
    return f"{wrong.sum():,} wrong, the first: {first}"
