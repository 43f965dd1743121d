"""Each operation in plain float64 NumPy: the definition that everything is checked against.

The functions take the public functions' arguments in all their forms, less `out`, `dtype` and
`accumulate`. They refuse only a boolean bias. A value that a GPU cannot refuse, such as a bad label
or temperature, gives what the GPU gives.
"""

import functools
import inspect
from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Axis = int | tuple[int, ...] | None

Function = TypeVar("Function", bound=Callable[..., Any])

_ROW_VALUES = ("temperature", "top_k", "top_p", "min_p")
_ELEMENTS = ("x", "y", "dy", "mask", "bias", "b")


def _definition(function: Function) -> Function:
    """The function on NumPy copies of any library's arrays. NaN and inf are results here, not
    accidents, so they raise no warning."""

    @functools.wraps(function)
    def on_host(*given: Any, **named: Any) -> Any:
        with np.errstate(all="ignore"):
            return function(*map(_host, given), **{name: _host(named[name]) for name in named})

    return on_host  # type: ignore[return-value]


def _host(given: Any) -> Any:
    if hasattr(given, "detach"):  # NumPy cannot read a tensor of bfloat16
        return (given.double() if given.is_floating_point() else given).numpy(force=True)
    if hasattr(given, "__cuda_array_interface__"):
        return given.get() if hasattr(given, "get") else given.copy_to_host()
    return given


def _or_sequences(function: Function) -> Function:
    """The function with the option `offsets`, which applies it to each sequence along axis 0."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def over_sequences(*given: Any, offsets: Any = None, **named: Any) -> Any:
        if offsets is None:
            return function(*given, **named)
        named = signature.bind(*given, **named).arguments | {"axis": 0}
        elements = {name: named[name] for name in _ELEMENTS if named.get(name) is not None}
        elements = dict(zip(elements, np.broadcast_arrays(*elements.values()), strict=True))
        heads = next(iter(elements.values())).shape[1:]
        places = [slice(*ends) for ends in pairwise(np.asarray(offsets))]
        values = {
            name: np.broadcast_to(named[name], (len(places), *heads))
            for name in _ROW_VALUES
            if name in named
        }
        named |= {"keepdims": True} if "keepdims" in signature.parameters else {}
        parts = [
            function(
                **named
                | {name: array[place] for name, array in elements.items()}
                | {name: array[k] for name, array in values.items()}
            )
            for k, place in enumerate(places)
        ]
        nothing = np.empty((0, *heads))
        if named.get("return_sign"):
            return tuple(np.concatenate([nothing, *(part[k] for part in parts)]) for k in (0, 1))
        return np.concatenate([nothing, *parts])

    return over_sequences  # type: ignore[return-value]


@_definition
@_or_sequences
def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    causal: bool | str = False,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
) -> Array:
    """`z - log(sum(exp(z)))` for `z = x / temperature + bias`; -inf where masked or filtered."""
    x = _wide(x)
    temperature = _wide(_by_row(temperature, x.shape, axis))
    keep = _taking_part(x.shape, axis, mask, lengths, causal, bias)
    legal = np.isfinite(temperature) & (temperature >= 0 if bias is None else temperature > 0)
    logits = np.where(keep, x if bias is None else x / temperature + _wide(bias), -np.inf)
    shifted = logits - _peak(logits, axis)
    if bias is None:
        shifted = np.where(shifted == 0, 0.0, shifted / np.abs(temperature))
    if np.any(top_k) or np.any(np.not_equal(top_p, 1)) or np.any(min_p):
        shifted = np.where(_filtered(logits, shifted, axis, top_k, top_p, min_p), -np.inf, shifted)
    result = np.where(legal, shifted - _log_total(shifted, axis), np.nan)
    return np.where(keep, result, -np.inf)


def _filtered(logits: Array, shifted: Array, axis: Any, *settings: ArrayLike) -> Array:
    """What top-k, top-p and min-p drop, by sorting each row."""
    shape, axes = logits.shape, _axes(axis, logits.ndim)
    last = range(len(shape) - len(axes), len(shape))
    moved = np.moveaxis(logits, axes, last).shape
    batch = moved[: last.start]
    flat = (*batch, prod(moved[last.start :]))
    logits, shifted = (np.moveaxis(each, axes, last).reshape(flat) for each in (logits, shifted))
    given = [_wide(_by_row(each, shape, axis)).reshape(batch) for each in settings]
    dropped = np.zeros(flat, bool)
    for at in np.ndindex(batch):
        (top_k, top_p, min_p), order = (each[at] for each in given), np.argsort(-logits[at])
        larger = np.searchsorted(-logits[at][order], -logits[at])  # tokens with a larger logit
        drops = larger >= top_k if top_k > 0 else np.zeros(larger.shape, bool)
        weights = np.where(drops, 0, np.exp(shifted[at]))
        mass = np.concatenate([[0], np.cumsum(weights[order])])
        drops |= (mass[larger] >= top_p * mass[-1]) & (larger > 0) & (top_p < 1)
        dropped[at] = (drops | (shifted[at] < np.log(min_p))) & ~np.isnan(logits[at])
    return np.moveaxis(dropped.reshape(moved), last, axes)


@_definition
def softmax(x: ArrayLike, axis: Axis = -1, **options: Any) -> Array:
    """The exponential of `log_softmax`, whose options it takes."""
    return np.asarray(np.exp(log_softmax(x, axis, **options)))


@_definition
@_or_sequences
def softmax_backward(
    dy: ArrayLike,
    y: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    causal: bool | str = False,
) -> Array:
    """`y * (dy - sum(dy * y)) / temperature`; 0 where masked."""
    dy, y = _wide(dy), _wide(y)
    keep = _taking_part(y.shape, axis, mask, lengths, causal)
    return _unscale(y * (dy - _sum(np.where(keep, dy * y, 0), axis)), temperature, keep, axis)


@_definition
@_or_sequences
def log_softmax_backward(
    dy: ArrayLike,
    y: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    causal: bool | str = False,
) -> Array:
    """`(dy - exp(y) * sum(dy)) / temperature`; 0 where masked."""
    dy, y = _wide(dy), _wide(y)
    keep = _taking_part(y.shape, axis, mask, lengths, causal)
    return _unscale(dy - np.exp(y) * _sum(np.where(keep, dy, 0), axis), temperature, keep, axis)


@_definition
@_or_sequences
def logsumexp(
    x: ArrayLike,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    mask: ArrayLike | None = None,
    b: ArrayLike | None = None,
    return_sign: bool = False,
) -> Any:
    """`log(sum(b * exp(x)))` over the entries that take part."""
    x, weights = np.broadcast_arrays(_wide(x), _wide(1 if b is None else b))
    logits = np.where(_taking_part(x.shape, axis, mask) & (weights != 0), x, -np.inf)
    peak = _peak(logits, axis)
    shifted = np.where(logits == peak, 0, logits - peak)
    gone = () if keepdims else _axes(axis, x.ndim)
    if b is None and not return_sign:
        return (peak + _log_total(shifted, axis)).squeeze(gone)
    terms = weights * np.exp(np.where(logits == np.inf, logits, shifted))
    total = _sum(np.where(logits == -np.inf, 0, terms), axis)
    logged = np.log(np.abs(total) if return_sign else total)
    result = (peak + (_log_total(shifted, axis) if b is None else logged)).squeeze(gone)
    return (result, np.sign(total).squeeze(gone)) if return_sign else result


@_definition
def sequence_softmax(x: ArrayLike, offsets: ArrayLike, *, temperature: ArrayLike = 1.0) -> Array:
    """The softmax of each `x[offsets[i]:offsets[i + 1]]` along axis 0."""
    return softmax(x, offsets=offsets, temperature=temperature)


@_definition
def sequence_softmax_backward(
    dy: ArrayLike, y: ArrayLike, offsets: ArrayLike, *, temperature: ArrayLike = 1.0
) -> Array:
    """`softmax_backward` of each sequence."""
    return softmax_backward(dy, y, offsets=offsets, temperature=temperature)  # type: ignore[call-arg]


@_definition
def philox(counter: ArrayLike, key: ArrayLike) -> Array:
    """Philox4x32-10: counters of shape `(..., 4)` and a key of two words give words `(..., 4)`."""
    a, b, c, d = np.moveaxis(np.asarray(counter, np.uint64), -1, 0)
    low, high = (int(word) for word in np.asarray(key))
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (right >> 32) ^ b ^ low, right % 2**32, (left >> 32) ^ d ^ high, left % 2**32
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)


def is_kept(index: ArrayLike, p: float, seed: int, offset: int = 0) -> Array:
    """Whether dropout keeps the elements at these flat places of its mask."""
    seed, offset = (int(np.asarray(each).item()) % 2**64 for each in (seed, offset))
    group, word = np.divmod(np.asarray(index, np.uint64), 4)
    stream = np.array([offset % 2**32, offset >> 32], np.uint64)
    counter = np.stack(np.broadcast_arrays(group % 2**32, group >> 32, *stream), axis=-1)
    words = philox(counter, [seed % 2**32, seed >> 32])
    chosen = np.take_along_axis(words, np.asarray(word, np.intp)[..., None], axis=-1)[..., 0]
    return np.asarray(chosen.astype(np.int64) >= round(float(p) * 2**32))


@_definition
def sample(
    logits: ArrayLike,
    *,
    seed: ArrayLike | None = None,
    offset: ArrayLike = 0,
    return_log_prob: bool = True,
    **settings: Any,
) -> Any:
    """The token that the seed gives in each row, and by default its log-probability."""
    temperature = _by_row(settings.pop("temperature", 1.0), np.shape(logits), -1)
    log_probs = log_softmax(logits, temperature=temperature, **settings)
    noise = gumbel_noise(log_probs.shape, _fresh_seed() if seed is None else seed, offset)
    ids, drawn = np.full(noise.shape[:-1], -1), np.full(noise.shape[:-1], np.nan)
    for at in np.ndindex(ids.shape):
        if not np.isnan(log_probs[at]).any() and (log_probs[at] > -np.inf).any():
            ids[at] = np.argmax(log_probs[at] + noise[at] * (temperature[at] > 0))
            drawn[at] = log_probs[at][ids[at]]
    return (ids, drawn) if return_log_prob else ids


def gumbel_noise(shape: tuple[int, ...], seed: ArrayLike, offset: ArrayLike) -> Array:
    """What `sample` adds to logits of this shape. Rows that share a seed each have a stream."""
    batch, width = shape[:-1], shape[-1]
    seeds, offsets = _by_row(seed, shape, -1), _by_row(offset, shape, -1)
    own = np.shape(seed) + (1,) * (np.shape(seed) == batch)
    own = ((1,) * (len(batch) + 1) + own)[len(own) :]
    sharing = [size if mine == 1 else 1 for size, mine in zip(batch, own, strict=False)]
    streams = np.broadcast_to(np.arange(prod(sharing)).reshape(sharing), batch)
    noise = np.empty(shape)
    for at in np.ndindex(batch):
        key, count = (int(each[at][0]) % 2**64 for each in (seeds, offsets))
        rest = streams[at], count % 2**32, count >> 32
        counters = np.stack(np.broadcast_arrays(2**31 + np.arange(-(-width // 4)), *rest), -1)
        words = philox(counters, [key % 2**32, key >> 32]).ravel()[:width]
        noise[at] = -np.log(-np.log1p(-(words + 0.5) * (2.0**-32 - 2.0**-55)))
    return noise


def _fresh_seed() -> int:
    return int(np.random.default_rng().integers(2**64, dtype=np.uint64))


@_definition
def dropout(
    x: ArrayLike,
    p: float = 0.5,
    *,
    seed: int | None = None,
    offset: int = 0,
    training: bool = True,
    mode: str = "upscale_in_train",
    axis: Axis = None,
    return_mask: bool = False,
) -> Any:
    """Zero the elements that `is_kept` drops, and scale the rest as `mode` says."""
    x = _wide(x)
    varies = _axes(axis, x.ndim)
    shape = tuple(size if k in varies else 1 for k, size in enumerate(x.shape))
    seed = _fresh_seed() if seed is None else seed
    kept = is_kept(np.arange(prod(shape)), p if training else 0, seed, offset).reshape(shape)
    y = dropout_backward(x, p, mask=kept, training=training, mode=mode)
    return (y, kept) if return_mask else y


@_definition
def dropout_backward(
    dy: ArrayLike,
    p: float = 0.5,
    *,
    mask: ArrayLike | None = None,
    seed: int | None = None,
    offset: int = 0,
    training: bool = True,
    mode: str = "upscale_in_train",
    axis: Axis = None,
) -> Array:
    """The forward pass's mask and scale, applied to `dy`."""
    dy, p, upscale = _wide(dy), float(p), mode == "upscale_in_train"
    if not training:
        return dy.copy() if upscale else np.where(p < 1, dy * (1 - p), 0.0)
    if mask is None:
        return dropout(dy, p, seed=seed, offset=offset, mode=mode, axis=axis)
    return np.where(np.asarray(mask) & (p < 1), dy / (1 - p) if upscale else dy, 0.0)


@_definition
def softmax_dropout(
    x: ArrayLike, p: float, *, seed: int | None = None, offset: int = 0, **options: Any
) -> Array:
    """`dropout(softmax(x))` over the last axis, with `softmax`'s options."""
    return dropout(softmax(x, **options), p, seed=seed, offset=offset)


@_definition
def softmax_dropout_backward(
    dy: ArrayLike,
    x: ArrayLike,
    p: float,
    *,
    seed: int,
    offset: int = 0,
    temperature: ArrayLike = 1.0,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    causal: bool | str = False,
) -> Array:
    """The chain rule through `dropout`, then `softmax`."""
    keep = _taking_part(np.shape(x), -1, mask, lengths, causal, bias)
    y = softmax(x, temperature=temperature, mask=keep, bias=bias)
    dy = dropout_backward(dy, p, seed=seed, offset=offset)
    return softmax_backward(dy, y, temperature=temperature, mask=keep)


def cross_entropy(logits: ArrayLike, labels: ArrayLike, **options: Any) -> Array:
    """The loss of `cross_entropy_with_grad`, whose options it takes."""
    return cross_entropy_with_grad(logits, labels, **options)[0]


@_definition
def cross_entropy_with_grad(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    axis: int = -1,
    weight: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    grad_scale: ArrayLike = 1.0,
) -> tuple[Array, Array]:
    """`-sum(target * log_softmax(logits))`, and its gradient `softmax(logits) - target`."""
    z, labels, slope = np.moveaxis(_wide(logits), axis, -1), np.asarray(labels), 1.0
    label_smoothing, z_loss = float(label_smoothing), float(z_loss)  # which may be float32
    if softcap:
        slope = 1 / np.cosh(z / softcap) ** 2
        z = np.where(z == -np.inf, z, softcap * np.tanh(z / softcap))
    log_p, classes = log_softmax(z), z.shape[-1]
    weights = _wide(1 if weight is None else weight)
    if labels.shape == np.shape(logits):
        chosen = np.moveaxis(_wide(labels), axis, -1)
        counted = legal = np.ones(z.shape[:-1], bool)
        shares = _wide(counted)
    else:
        chosen, counted = np.arange(classes) == labels[..., None], labels != ignore_index
        legal = chosen.any(-1)
        shares = counted * np.where(legal, (chosen * weights).sum(-1), 1)
    target = weights * ((1 - label_smoothing) * chosen + np.divide(label_smoothing, classes))
    count, rows = (shares.sum(), counted.sum()) if reduction == "mean" else (1, 1)
    loss = -np.where(target != 0, target * log_p, 0).sum(-1)
    mass = target.sum(-1) + (1 - label_smoothing) * ~legal
    grad = (np.exp(log_p) * mass[..., None] - target) / count
    loss = np.where(counted, np.where(legal, loss, np.nan), 0)
    loss = loss if reduction == "none" else loss.sum() / count
    if z_loss:
        normaliser = logsumexp(z)
        extra = np.where(counted, z_loss * normaliser**2, 0)
        loss = loss + (extra if reduction == "none" else extra.sum() / rows)
        grad += 2 * z_loss * normaliser[..., None] * np.exp(log_p) / rows
    grad = np.where(counted[..., None], grad * slope * _wide(grad_scale).item(), 0)
    return np.asarray(loss), np.moveaxis(grad, -1, axis)


def valid_bias(dtype: str) -> None:
    """The one thing that is refused here too, since no result would be the one that was meant."""
    if dtype == "bool":
        raise TypeError(
            "bias is boolean, and would be added as 0 and 1. To leave entries out, pass it as "
            "mask=, where True takes part"
        )


def _wide(values: ArrayLike) -> Array:
    return np.asarray(values).astype(np.float64, copy=False)


def _axes(axis: Axis, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None or ndim == 0 else normalize_axis_tuple(axis, ndim)


def _by_row(value: ArrayLike, shape: tuple[int, ...], axis: Axis) -> Array:
    """A row value in any of its forms, as one for each row with size 1 on the axes."""
    array, axes = np.asarray(value), _axes(axis, len(shape))
    kept = tuple(1 if a in axes else size for a, size in enumerate(shape))
    lacks_axes = array.shape == tuple(size for a, size in enumerate(shape) if a not in axes)
    return array.reshape(kept) if lacks_axes else np.broadcast_to(array, kept)


def _sum(values: Array, axis: Axis) -> Array:
    # NumPy adds float64 one by one along a strided axis, which drifts past 1e-13 on long rows.
    axes = _axes(axis, values.ndim)
    return np.asarray(values.sum(axes, np.longdouble, keepdims=True), np.float64)


def _peak(logits: Array, axis: Axis) -> Array:
    return np.max(logits, _axes(axis, logits.ndim), keepdims=True, initial=-np.inf)


def _log_total(shifted: Array, axis: Axis) -> Array:
    """`log(sum(exp(shifted)))`, with the peak's own 1 left out so that small terms survive."""
    peaks = shifted == 0
    return np.log1p(_sum(np.where(peaks, 0, np.exp(shifted)), axis) + (_sum(peaks, axis) - 1))


def _unscale(gradient: Array, temperature: ArrayLike, keep: Array, axis: Axis) -> Array:
    """A gradient in the logits as a gradient in `x`."""
    temperature = _wide(_by_row(temperature, keep.shape, axis))
    legal = np.isfinite(temperature) & (temperature >= 0)
    return np.where(keep & (temperature != 0), np.where(legal, gradient / temperature, np.nan), 0)


def _taking_part(
    shape: tuple[int, ...],
    axis: Any,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    causal: bool | str = False,
    bias: ArrayLike | None = None,
) -> Array:
    """The intersection of every kind of mask."""
    keep = np.ones(shape, bool)
    if mask is not None:
        keep &= np.asarray(mask)
    if bias is not None:
        valid_bias(np.asarray(bias).dtype.name)
        keep &= _wide(bias) != -np.inf
    if lengths is not None:
        rows = np.moveaxis(np.atleast_1d(keep), _axes(axis, len(shape)) or 0, -1)  # a view
        rows &= np.arange(rows.shape[-1]) < np.asarray(lengths)[..., None]
    if causal:
        queries, keys = shape[-2:]
        keep &= np.tri(queries, keys, keys - queries if causal == "bottom_right" else 0, bool)
    return keep
