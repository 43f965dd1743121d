"""The one check: whether the results of a case are right. The benchmark and the workbench use it.

It compares rows with NumPy's float64. What has no rows to sample, such as a head's gradient, is
compared whole with PyTorch's. A random draw is judged by its distribution.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from math import inf, prod, sqrt
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .. import accuracy, reference
from .arrays import Array, Host, as_tensor, several
from .cases import DISTINCT, PERIOD, Case, File, Inputs, offsets
from .devices import open_device
from .problems import DROPPING, IN_NJIT, Operand
from .references import Expected, Rows, expected_of, in_units

SAMPLE, REAL_SAMPLE = 2**16, 2**24  # elements, of random logits and of a file's
FORMULA_SAMPLE = 2**21  # of a file's: each step of a formula is an array of float64
LONG_ROW = 2**18  # columns. Of a longer row, only some are compared
# Loose enough for one running float32 sum, which drifts by 1e-3 over a million terms.
PEER_BOUND = {"float64": 1e-9, "float32": 1e-2, "float16": 1e-2, "bfloat16": 2**-4}
SLACK = 1e-3  # of mass at a filter's cut, for a peer's running sum in float32


class Promise(Enum):
    """How close to float64 a result must be."""

    LIBRARY = auto()  # the documented accuracy, and the documented mask for a seed
    KERNEL = auto()  # the same, except that a log-softmax near 0 has an absolute bound
    PEER = auto()  # the same function: within `PEER_BOUND` of the largest term in the row


class Part(NamedTuple):
    """The right values of some elements of one result."""

    result: int
    places: Host  # flat indices, in two dimensions: a line for each row
    values: Host
    scale: Host
    unsure: Host  # which of the rows have no one right answer
    empty: Host  # which of them a mask leaves nothing of


class Check:
    """Checks the first row, the last and others at random; or with `every_row`, all."""

    def __init__(self, inputs: Inputs, *, every_row: bool = False) -> None:
        self.inputs, self.every_row = inputs, every_row
        self.case, self.problem, self.device = inputs.case, inputs.case.problem, inputs.device
        # Worked out now, since a wrong variant may change its inputs.
        self.parts = [part for places in self._sampled() for part in self._parts(places)]

    def fault(
        self, returned: Array | tuple[Array, ...], promise: Promise, excused: Host | None = None
    ) -> str:
        """What is wrong with these results, or "". `excused` marks rows with no right answer."""
        results = several(returned)
        if self.problem.family == "sample":
            ids = self.device.gather(results[0], np.arange(self.case.rows)[None])[0]
            return self._wrong_token(ids) if self.every_row else self._unfair_draws(ids)
        # Under autograd the steps between kernels are PyTorch's. A filter may cut a token away.
        if self.case.autograd or (self.problem.built_in and "top_p" in self.problem.numbers):
            promise = Promise.PEER
        if fault := self._far_from_pytorch(results, promise):
            return fault
        for part in self.parts:
            got = self.device.gather(results[part.result], part.places)
            if fault := self._compare(got, part, promise, excused):
                name = self.problem.results[part.result].name
                return f"{name}: {fault}" if len(self.problem.results) > 1 else fault
        return ""

    def _sampled(self) -> list[Host]:
        """The flat places of the rows to check, in groups of one width."""
        case, built_in = self.case, self.problem.built_in
        if case.hidden or case.axes or self.problem.family == "sample":
            return []
        if case.lengths:  # the first and last head of some sequences, the longest among them
            starts, heads = offsets(case), prod(case.shape[1:])
            chosen = {*_choose(starts.size - 1, 12), np.diff(starts).argmax()}
            lanes = np.unique([0, heads - 1])[:, None]
            return [heads * np.arange(starts[k], starts[k + 1]) + lanes for k in chosen]
        elements = SAMPLE
        if isinstance(case.logits, File):
            elements = REAL_SAMPLE if built_in else FORMULA_SAMPLE
        count = max(1 if built_in else 2, min(256, elements // case.width))
        count = case.rows if self.every_row else min(count, case.rows)
        draws = self.problem.is_formula and self.problem.graph.find("perturbed")
        # A draw depends on how many rows come before its own.
        return [_places(case, np.arange(count) if draws else _choose(case.rows, count))]

    def _parts(self, places: Host) -> Iterator[Part]:
        case, problem = self.case, self.problem
        rows = self._rows(places)
        expected = self._by_autograd(rows) if case.autograd else expected_of(problem, rows)
        summed = expected
        if case.periodic and not self.every_row:
            repeats = np.bincount(np.arange(case.rows) % PERIOD)[:, None]
            period = self._rows(_places(case, np.arange(repeats.size)))
            summed = expected_of(problem, period._replace(repeats=repeats))
        mask = problem.split(rows.arrays)[2].get("mask") if problem.built_in else None
        for k, result in enumerate(problem.results):
            own = self._places_in(result, places)
            values, scale, unsure = (summed if result.kind == "shared" else expected)[k]
            arrays = [np.broadcast_to(each, own.shape) for each in (own, values, scale)]
            if own.shape[1] > LONG_ROW and problem.built_in and not self.every_row:
                arrays = _thinned(*arrays)
            none = np.zeros(len(places), bool)
            unsure = none | (np.any(unsure) if result.kind == "shared" else unsure)
            empty = none if mask is None else ~mask.any(1)
            yield Part(k, arrays[0], arrays[1], arrays[2], unsure, empty)

    def _rows(self, places: Host) -> Rows:
        arrays = [
            self.device.gather(array, self._places_in(operand, places))
            for array, operand in zip(self.inputs.arrays, self.problem.operands, strict=True)
        ]
        return Rows(arrays, self.case.dtype, _row_indices(self.case, places), self.case.rows)

    def _places_in(self, operand: Operand, places: Host) -> Host:
        """Where an operand has its values for these places of the logits."""
        if operand.per_row:
            return _row_indices(self.case, places)[:, None]
        if operand.kind == "short":
            short = replace(self.case, shape=self.case.layout(operand)[0])
            return _places(short, _row_indices(self.case, places))
        if operand.kind != "row":
            return np.arange(self.case.width if operand.kind == "shared" else 1)[None]
        if (shape := self.case.layout(operand)[0]) == self.case.shape:
            return places
        coordinates = np.unravel_index(places, self.case.shape)[-len(shape) :]
        return np.asarray(np.ravel_multi_index(coordinates, shape, mode="clip"))

    def _compare(self, got: Host, part: Part, promise: Promise, excused: Host | None) -> str:
        name = self.problem.name if self.problem.built_in else ""
        values, scale, result = part.values, part.scale, self.problem.results[part.result]
        if name in DROPPING:
            p, seed = (self.problem.numbers[each] for each in ("p", "seed"))
            if promise is not Promise.PEER:
                kept = reference.is_kept(part.places, p, seed)
            else:  # which has random numbers of its own
                kept = got.astype(np.float64) != 0
                if fault := _wrong_rate(kept[np.abs(values) > 1e-6], p):
                    return fault
            values = reference.dropout_backward(values, p, mask=kept)
        # Zeros stand in for the rows that are not judged. PyTorch gives NaN for an empty one.
        ignored: Any = part.unsure | (part.empty & (promise is Promise.PEER))
        ignored |= False if excused is None else excused
        ignored = ignored.any(keepdims=True) if result.kind == "shared" else ignored[:, None]
        got, values, scale = (np.where(ignored, x.dtype.type(0), x) for x in (got, values, scale))
        if not result.is_float:  # PyTorch's `topk` orders ties in any way
            is_free = promise is Promise.PEER and result.kind == "short"
            return "" if is_free else _first_wrong(got != values, got, values)
        if promise is Promise.PEER:
            floor = (
                1.0 if name in ("log_softmax", "logsumexp", IN_NJIT) else 0.0
            )  # log(1 + tiny) is lost
            return _far_off(got, values, np.fmax(scale, floor), self.case.dtype)
        if promise is Promise.KERNEL and name == "log_softmax":
            scale = np.fmax(scale, in_units(1.0, self.case.dtype))
        if result.kind not in ("row", "short"):
            got, values, scale = got.ravel(), values.ravel(), scale.ravel()
        return str(accuracy.mismatch(got, values, scale=scale) or "")

    def _by_autograd(self, rows: Rows) -> list[Expected]:
        """PyTorch's gradient of these rows alone, in float64."""
        from . import pytorch

        count = len(rows.indices)
        case = replace(self.case, shape=(count, self.case.width), axis=-1, dtype="float64")
        arrays = tuple(
            array.reshape(shape).astype(dtype)
            for array, (shape, dtype) in zip(
                rows.arrays, map(case.layout, case.problem.operands), strict=True
            )
        )
        share = 1 if self.problem.dys else count / rows.total  # with no dy, it is a mean loss
        gradients = pytorch.eager(Inputs(case, open_device("cpu"), arrays))()
        return [Expected(share * each.numpy()) for each in gradients]

    @cached_property
    def _whole_results(self) -> Sequence[Array]:
        """PyTorch's, in a wider type: where no rows are sampled, and of a small gradient."""
        case = self.case
        if not (case.hidden or case.axes or (case.autograd and prod(case.shape) <= SAMPLE)):
            return ()
        from . import pytorch

        tensors = map(as_tensor, self.inputs.arrays)
        arrays = tuple(each.double() if case.axes else pytorch.widened(each) for each in tensors)
        wide = replace(case, dtype="float64") if case.axes else case
        return several(pytorch.eager(replace(self.inputs, case=wide, arrays=arrays))())

    def _far_from_pytorch(self, results: Sequence[Array], promise: Promise) -> str:
        bound = PEER_BOUND[self.case.dtype]
        if promise is not Promise.PEER:
            bound = accuracy.RELATIVE_BOUND.get(self.case.dtype, bound)
        for k, expected in enumerate(self._whole_results):
            size = expected.abs().max()  # or a long chain's squares would underflow
            errors = (as_tensor(results[k]) - expected) / size
            # A head's gradient is a noisy sum in 16 bits, so only its norm is held to the bound.
            error = (
                errors.norm() / (expected / size).norm()
                if self.case.autograd
                else errors.abs().max()
            )
            if size > 0 and not error <= bound:
                return f"a result of shape {tuple(expected.shape)} is off by {float(error):.2g}"
        return ""

    def _wrong_token(self, ids: Host) -> str:
        """The stream of random numbers is defined, so each draw has one right token."""
        rows = self._rows(_places(self.case, np.arange(self.case.rows)))
        _, (logits,), keywords = self.problem.split(rows.arrays)
        settings = {name: each[:, 0] for name, each in keywords.items()}
        right, _ = reference.sample(logits, **self.problem.numbers, **settings)
        for row in np.flatnonzero(ids != right):
            asked = ", ".join(f"{name}={each[row]:g}" for name, each in settings.items())
            return f"Row {row} drew token {ids[row]}, and its seed gives {right[row]}, with {asked}"
        return ""

    def _unfair_draws(self, ids: Host) -> str:
        """Each token must be one that the filters keep. And since a fair draw lands uniformly in
        the kept mass, sorted by likelihood, the mean of the landings must be near a half."""
        top_p, landings = self.problem.numbers.get("top_p", 1), []
        for k, token in enumerate(ids):
            if not 0 <= token < self.case.width:
                return f"row {k} drew {token}, which is no token"
            ranks, mass = self._rankings[k % DISTINCT]
            if (rank := ranks[token]) + 1 >= mass.size or mass[rank] >= top_p + SLACK:
                return f"row {k} drew {token}, which the filters remove"
            kept = mass[min(np.searchsorted(mass, top_p), mass.size - 1)]
            landings.append((mass[rank] + mass[rank + 1]) / 2 / kept)
        if abs((mean := np.mean(landings)) - 0.5) > 6 / sqrt(12 * len(ids)):
            return f"the draws land at {mean:.3f} of the kept mass on average, and not at 0.5"
        return ""

    @cached_property
    def _rankings(self) -> list[tuple[Host, Host]]:
        """For each distinct row: each token's rank among its values, and the mass before a rank."""
        numbers, rankings = self.problem.numbers, []
        rows = self._rows(_places(self.case, np.arange(min(self.case.rows, DISTINCT))))
        for row in rows.arrays[0].astype(np.float64):
            values, ranks, ties = np.unique(-row, return_inverse=True, return_counts=True)
            stays = np.cumsum(ties) - ties < numbers.get("top_k", inf)
            shares = reference.softmax(
                (np.log(ties) - values / numbers.get("temperature", 1))[stays]
            )
            rankings.append((ranks, np.r_[0, np.cumsum(shares)]))
        return rankings


def _choose(total: int, count: int) -> Host:
    """The last, the first, and others at random."""
    if total <= count:
        return np.arange(total)
    return np.unique([total - 1, 0, *np.random.default_rng(0).integers(total, size=count)][:count])


def _places(case: Case, rows: Host) -> Host:
    inner = prod(case.shape[case.axis :][1:])
    outer, lane = np.divmod(rows, inner)
    return np.asarray((outer * case.width * inner + lane)[:, None] + inner * np.arange(case.width))


def _row_indices(case: Case, places: Host) -> Host:
    inner = prod(case.shape[case.axis :][1:])
    return np.asarray(places[:, 0] // (case.width * inner) * inner + places[:, 0] % inner)


def _thinned(places: Host, values: Host, scale: Host) -> list[Host]:
    """Both ends of each row, its largest term, and columns at random."""
    width, largest = places.shape[1], np.fmax(np.abs(values), scale).argmax(1)
    chosen = np.r_[:256, width - 256 : width, largest, _choose(width, SAMPLE // 4)]
    return [each[:, chosen] for each in (places, values, scale)]


def _wrong_rate(kept: Host, p: float) -> str:
    dropped = kept.size - kept.sum()
    if abs(dropped - p * kept.size) > 6 * sqrt(kept.size * p * (1 - p)):
        return f"dropped {dropped:,} of {kept.size:,}, at a rate of {p}"
    return ""


@np.errstate(invalid="ignore")
def _far_off(got: Host, expected: Host, scale: Host, dtype: str) -> str:
    got, size = got.astype(np.float64), np.fmax(np.abs(expected), scale)
    largest = np.max(size, axis=1, keepdims=True, initial=0, where=np.isfinite(size))
    bound = PEER_BOUND[dtype] * largest + float(ml_dtypes.finfo(dtype).smallest_subnormal)
    right = (np.abs(got - expected) <= bound) | (got == expected)
    return _first_wrong(~(right | (np.isnan(got) & np.isnan(expected))), got, expected)


def _first_wrong(wrong: Host, got: Host, expected: Host) -> str:
    if not wrong.any():
        return ""
    first = f"got {got[wrong][0]:.7g}, expected {expected[wrong][0]:.7g}"
    return f"{wrong.sum():,} wrong, the first at {np.argwhere(wrong)[0].tolist()}: {first}"
