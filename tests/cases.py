"""Inputs for each public function, and what it means for its result to be right."""

from itertools import pairwise, product

import ml_dtypes
import numpy as np
import pytest

from numbasoftmax import reference
from numbasoftmax.accuracy import gradient_scale, mismatch

inf, nan = np.inf, np.nan
float16, bfloat16, float32, float64 = map(np.dtype, ("f2", ml_dtypes.bfloat16, "f4", "f8"))
FLOATS = (float32, bfloat16, float16, float64)

FORWARD = ("softmax", "log_softmax")
BACKWARD = ("softmax_backward", "log_softmax_backward")
FUSED = ("softmax_dropout", "softmax_dropout_backward")
LOSSES = ("cross_entropy", "cross_entropy_with_grad")
SEQUENCES = ("sequence_softmax", "sequence_softmax_backward")
DROPOUT = ("dropout", "dropout_backward")
ANY_AXIS = (*FORWARD, *BACKWARD, "logsumexp")
MASKED = (*FORWARD, *BACKWARD, *FUSED)
ROW_WISE = (*ANY_AXIS, *FUSED, *LOSSES)
EVERY_FUNCTION = (*ROW_WISE, *SEQUENCES, *DROPOUT)

# The functions that take `out`, and the argument whose shape and type it has.
WRITES_OUT = dict.fromkeys((*FORWARD, *FUSED, "sequence_softmax", "dropout"), "x")
WRITES_OUT |= dict.fromkeys((*BACKWARD, "sequence_softmax_backward"), "y")
WRITES_OUT |= {"dropout_backward": "dy", "cross_entropy_with_grad": "logits"}


def combinations(names, *tables, quick=None):
    """Parametrize over every combination of the tables' entries.

    Each may compile a kernel, so all but a few are marked `thorough`. Those few are the diagonal,
    which holds every entry once, or else the ones for which `quick(*entries)` is true.
    """
    longest = max(map(len, tables))
    diagonal = {tuple(k % len(table) for table in tables) for k in range(longest)}
    params = []
    for places in product(*(range(len(table)) for table in tables)):
        entries = [list(table)[k] for table, k in zip(tables, places, strict=True)]
        is_quick = quick(*entries) if quick else places in diagonal
        marks = [] if is_quick else [pytest.mark.thorough]
        label = "-".join(str(entry).replace(" ", "") for entry in entries)
        params.append(pytest.param(*entries, marks=marks, id=label))
    return pytest.mark.parametrize(names.split(), params)


def normal(shape, dtype=float32, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(0, 2, shape)).astype(dtype)


def coin_flips(shape, seed=0):
    return np.asarray(np.random.default_rng(seed).random(shape) < 0.7)


def poisoned(shape, dtype=float32):
    return np.full(shape, nan, dtype)


def shifted(array, by=1):
    """A copy that starts `by` elements past a 16-byte boundary."""
    result = np.empty(array.size + by, array.dtype)[by:].reshape(array.shape)
    result[...] = array
    return result


def pick(arguments, *names):
    return {name: arguments[name] for name in names if name in arguments}


def arguments_for(name, x, **options):
    """A whole call of `ns.<name>` on the logits `x`, by keyword, with a random `dy`."""
    rng = np.random.default_rng(1)
    if name in LOSSES:
        labels = np.asarray(rng.integers(0, max(x.shape[-1], 1), x.shape[:-1]))
        return {"logits": x, "labels": labels} | options
    if name in SEQUENCES:
        cuts = np.sort(rng.integers(0, len(x) + 1, 3))
        options = {"offsets": np.array([0, *cuts, len(x)])} | options
    if name in FUSED + DROPOUT:
        options = {"p": 0.25, "seed": 2**63 + 5, "offset": 2**40 + 3} | options
    if not name.endswith("_backward"):
        return {"x": x} | options
    dy = normal(x.shape, x.dtype, seed=2)
    if name == "dropout_backward":
        return {"dy": x} | options
    if name == "softmax_dropout_backward":
        return {"dy": dy, "x": x} | options
    forward = pick(options, "axis", "offsets", "temperature", "mask", "bias", "lengths", "causal")
    y = getattr(reference, name.removesuffix("_backward"))(x, **forward)
    options.pop("bias", None)
    return {"dy": dy, "y": y.astype(x.dtype)} | options


def assert_close(got, expected, scale=None):
    wrong = mismatch(got, expected, scale=scale)
    assert wrong is None, str(wrong)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert got.tobytes() == expected.tobytes()


def assert_right(name, arguments, result):
    """`result` has the type and the values that `ns.<name>(**arguments)` must have."""
    given = {k: v for k, v in arguments.items() if k not in ("out", "dtype", "accumulate")}
    expected = getattr(reference, name)(**given)
    dtype = arguments.get("dtype") or next(
        given[key].dtype for key in ("y", "x", "logits", "dy") if key in given
    )
    if name in LOSSES:
        loss, right = (result, expected) if name == "cross_entropy" else (result[0], expected[0])
        assert loss.dtype == (float64 if dtype == float64 else float32)
        assert_close(loss, right)
        if name == "cross_entropy":
            return
        result, expected = result[1], expected[1]
    if given.get("return_mask"):
        assert_same_bits(result[1], expected[1])
        result, expected = result[0], expected[0]
    scale = scale_of(name, given)
    if arguments.get("accumulate"):
        before = arguments["out"].astype(float64)
        expected, scale = expected + before, np.fmax(scale, np.abs(before))
    assert result.dtype == dtype
    assert_close(result, expected, scale)


@np.errstate(all="ignore")
def scale_of(name, given):
    """The size of the terms that cancel in each element of the result."""
    if name == "logsumexp":
        x = np.where(given.get("mask", True), given["x"].astype(float64), -inf)
        axis, keepdims = given.get("axis", -1) if x.ndim else None, given.get("keepdims", False)
        return np.abs(x.max(axis, keepdims=keepdims, initial=-inf))
    if name == "cross_entropy_with_grad":
        return _target_scale(**given)
    if name == "sequence_softmax_backward":
        pieces = [slice(*ends) for ends in pairwise(np.asarray(given["offsets"]))]
        scales = [gradient_scale(given["dy"][piece], given["y"][piece], 0) for piece in pieces]
        return _unscaled(np.concatenate(scales), given) if scales else None
    if name not in (*BACKWARD, "softmax_dropout_backward"):
        return None
    masks = pick(given, "axis", "mask", "lengths", "causal", "bias")
    dy, y = given["dy"].astype(float64), given.get("y")
    keep = reference.log_softmax(np.zeros(dy.shape), **masks) != -inf
    if y is None:
        y = reference.softmax(given["x"], **masks, **pick(given, "temperature"))
        dy = reference.dropout_backward(dy, **pick(given, "p", "seed", "offset"))
    log = name == "log_softmax_backward"
    dy, y = np.where(keep, dy, 0), np.where(keep, y.astype(float64), -inf if log else 0)
    axis = given.get("axis", -1) if dy.ndim else None
    return _unscaled(gradient_scale(dy, y, axis, log=log), given)


def _unscaled(scale, given):
    temperature = np.asarray(given.get("temperature", 1.0)).astype(float64)
    return np.where(temperature > 0, scale / temperature, 0)


def _target_scale(logits, labels, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
    labels, classes = np.asarray(labels)[..., None], logits.shape[-1]
    counted = labels != ignore_index
    target = (1 - label_smoothing) * (np.arange(classes) == labels) + label_smoothing / classes
    return np.where(counted, target / (counted.sum() if reduction == "mean" else 1), 0)
