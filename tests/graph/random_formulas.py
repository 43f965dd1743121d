"""Seeded random formulas and calls of them, and what their results and gradients must be.

The right results are those of the formula's own function on real NumPy rows. The right gradients
are PyTorch's, from the same function on tensors. Neither goes near the library's record of it.

Rounding can decide a row: a mean that equals an element in one arithmetic may not in another. So
each row is also run with its inexact steps nudged, and counts only if that changes little.
"""

import math
from dataclasses import dataclass
from random import Random
from types import SimpleNamespace

import numpy as np
import scipy.special as sp
import torch
from cases import bfloat16, float16, float32, float64
from formula_cases import as_tuple, each_row, largest

import numbasoftmax as ns
from numbasoftmax import reference

# In a step, `a` and `b` are any values, `r` and `s` are rows, and `n` is a number. The steps keep
# values near 1 and slopes moderate, so that one tolerance serves them all.
ELEMENTWISE = [
    "np.tanh({a})", "np.abs({a})", "np.log1p(np.square({a}))", "np.sqrt({a} * {a} + 1)",
    "np.exp(-np.abs({a}))", "np.expm1(np.tanh({a}))", "np.log(np.abs({a}) + 1.5)", "-{a} / 2",
    "np.clip({a}, -0.5, 1.1)", "np.maximum({a}, 0)", "np.tanh({a}) ** 3", "{a} ** 0 - {b} ** 1",
    "(np.abs({a}) + 1) ** 0.3", "(np.abs({a}) + 1) ** -0.5", "np.sqrt(np.maximum({a}, 0))",
    "({a} + {b}) / 2", "{a} - 0.5 * {b}", "np.tanh({a}) * {b}", "{a} / (1 + {b} ** 2)", "{a} * t",
    "np.logaddexp({a}, {b})", "np.minimum({a}, {b})", "(2 + np.tanh({a})) ** np.tanh({b} + 0.3)",
    "{a} / (1 + np.exp(-{b}))", "np.tanh({a}) ** 2 + t", "np.abs(np.tanh({a})) ** (1 + heat)",
    "np.where(flag, {a}, {b})", "np.where({n} > 0, {a}, {b} * {a})", "np.tanh(1 / (0 - x))",
    "np.where(np.isfinite({a}), {a}, 0)", "np.tanh(1 / (x + 0))", "inner({r}, {s}, t={n}) + {r}",
    "np.sin({a}) * np.cos({b})", "np.arccos(np.tanh({a}) / 2)", "np.arctan({a}) + sp.erf({b})",
    "np.floor(2 * {a}) / 2 + {b}", "np.rint({a}) - np.ceil({b})", "np.sign({a}) * {b}",
    "np.exp2(np.tanh({a}))", "np.log2(1 + {a} ** 2)", "sp.expit({a}) + sp.log_expit({b})",
    "sp.xlogy({a}, 1 + {b} ** 2)", "ns.stop_gradient({a}) * np.tanh({a})",
    "{a} * ns.positions(x) / x.shape[-1]", "{r}.copy(); {new}[{s} > 0] = np.mean({n})",
    "{r}.copy(); {new}[{s} < 0] *= 2", "{r}.copy(); {new}[i] = np.mean({n})",
    "{r}.copy(); {new}[np.argmax({s})] = 0",
]  # fmt: skip
SOFTMAXES = [
    "ns.softmax({r})", "ns.softmax({r} + {s}) * 3", "ns.log_softmax({r})",
    "ns.softmax({r}, temperature=1.5) + {a}", "ns.softmax({r}, temperature=heat)",
    "ns.log_softmax({r} * t, temperature=heat)", "ns.softmax({r}, mask={s} > -0.5)",
]  # fmt: skip
REDUCTIONS = [
    "np.mean({r})", "np.sum({r} * {s}) / (np.sum({s} * {s}) + 4)", "np.max({r})", "np.min({r})",
    "ns.logsumexp({r}) / 2", "ns.expectation({s}, {r})", "np.mean(ns.log_softmax({r})) / 4",
    "ns.expectation(ns.log_softmax({r}), {r}) / 2", "np.mean({r}, axis=-1, keepdims=True)",
    "ns.expectation(2 * ns.log_softmax({r}) - ns.log_softmax({s}) - {r}, {r}) / 4", "{r}[i]",
    "np.mean(np.tanh({s}) * ns.log_softmax({r}))", "np.max({r}, keepdims=True)", "{r}[i] * {n}",
    "np.mean(np.tanh({r}) - {n})", "np.tanh(1 / x[i])", "np.var({r})", "np.std({r}, ddof=1)",
    "np.tanh(np.linalg.norm({r}))", "np.tanh({r} @ {s})", "np.prod(1 + np.tanh({r}) / x.size)",
    "np.sum({r}[{s} > 0]) / x.size", "1.0 * np.any({r} > 1) - np.all({s} > -1)",
    "{r}[np.argmax({s})]", "ns.log_softmax({r})[np.argmin({s})]",
    "ns.positions(x)[np.argmax({r})] / x.shape[-1]",
]  # fmt: skip
COMPARISONS = [
    "np.where({r} == np.max({r}), {a}, {b})", "({r} > {r}[i]) * {a}", "np.maximum({r}, {r}[i])",
    "np.sum({r} >= {r}[i]) / x.size", "1.0 * ({r}[i] == np.max({r}))", "np.abs({r} - np.min({r}))",
    "np.where(0.3 * {r} + {n} >= 0.3 * np.max({r}) + {n}, {a}, 0)", "np.where({r} < {n}, {a}, {b})",
    "np.mean(np.abs({r}) / np.max(np.abs({r})) == 1)", "np.where({r} > 0, np.sqrt({r}), {b})",
    "np.where(({r} > 0) & flag | ~(x > -1), {a}, 1)",
]  # fmt: skip
# Whole statements, each after `new = a`, which makes `new` another name for it.
IN_PLACE = [
    "{a} += np.tanh({b})", "{a} *= 0.5", "{a} -= {n}", "{a} /= 1 + {b} * {b}",
    "np.tanh({b}, out={a})", "np.multiply({b}, 0.5, out={a})", "np.greater({b}, 0, out={a})",
]  # fmt: skip
SCANS = [
    "np.cumsum({r}) / np.sqrt(x.size)", "np.cumsum(ns.softmax({r})[::-1])[::-1]",
    "np.cumprod(1 - ns.softmax({r}))", "np.cumprod(np.clip({r}[::-1], 0, 1))[::-1]",
    "np.logaddexp.accumulate({r}) / 2", "np.logaddexp.accumulate(30 * {r}[::-1])[::-1] / 30 - {s}",
    "np.maximum.accumulate({r})", "np.minimum.accumulate({r}[::-1])[::-1] * {a}",
    "np.mean(np.cumsum(ns.softmax({r})) * {s})", "np.cumsum({r} > 0) / x.size",
]  # fmt: skip
# These make short rows of `K` elements, or use one. `u` is a whole row, and `ids` has repeats.
SELECTIONS = [
    "np.sort({r})[-K:]", "np.sort({r})[:K]", "np.sort({r})[::-1][:K]", "np.sort({r})[-K] * {a}",
    "{r}[np.argsort(-{s}, stable=True)[:K]]", "{r}[np.argsort({s}, stable=True)[-K:]]",
    "ns.positions(x)[np.argsort({u}, stable=True)[::-1][:K]] / x.shape[-1]", "{u}[ids]",
    "ns.log_softmax({u})[ids]", "np.where({r} >= np.sort({r})[-K], {a}, 0)",
    "np.sort(ns.softmax({r}))[::-1][:K]", "{u} * np.mean({r})",
]  # fmt: skip
PLAIN = ELEMENTWISE, ELEMENTWISE, SOFTMAXES, REDUCTIONS, COMPARISONS, IN_PLACE
INNER = """
@ns.rowwise
def inner(x, y, *, t):
    x -= t * np.mean(y)
    return x
"""
SPECIAL = [0.0, -0.0, 0.0, -math.inf, -math.inf, math.inf, math.nan]


def numpy_softmax(x, temperature=1.0, mask=None):
    return reference.softmax(x, temperature=float(temperature), mask=mask)


def numpy_expectation(values, logits):
    weights = numpy_softmax(logits)
    return np.array(np.sum(np.where(weights == 0, 0, weights * values)))


def copying(function):
    """A formula leaves its caller's arrays as they are."""
    return lambda *rows, **values: function(*(row.copy() for row in rows), **values)


ON_ARRAYS = SimpleNamespace(
    rowwise=copying,
    softmax=numpy_softmax,
    log_softmax=lambda x, temperature=1.0: reference.log_softmax(x / temperature),
    logsumexp=lambda x: np.array(reference.logsumexp(x)),
    expectation=numpy_expectation,
    stop_gradient=lambda v: v,
)


def on_arrays(places, width):
    """The library for one real row. It holds only the elements at `places`, of `width`."""
    return SimpleNamespace(**vars(ON_ARRAYS), positions=lambda x: places, width=width)


def defined(source, library):
    if library is not ns:
        source = source.replace("x.shape[-1]", "ns.width")  # masked elements count too
    exec(INNER + source, scope := {"np": np, "sp": sp, "ns": library})
    return scope["formula"]


@np.errstate(all="ignore")
def random_source(draw, inputs, tables, k, width):
    """Each statement is tried on real arrays, which says what is a row and what NumPy refuses.

    There a whole row has 3 elements, and a short one 2.
    """
    scope = {name: np.array([0.5, -1, 2]) for name in inputs} | {"t": np.float64(0.5)}
    shared = {"np": np, "sp": sp, "ns": on_arrays(np.arange(3), 3)}
    shared |= {"i": 1, "flag": np.True_, "heat": np.float64(2), "K": 2, "ids": np.array([2, 2])}
    exec(INNER, shared)
    lines = []

    def recent(*sizes):
        names = [name for name, value in scope.items() if np.size(value) in sizes]
        return draw.choice(names[-2:] if draw.random() < 0.6 else names)

    def has_short_rows():
        return any(np.size(value) == 2 for value in scope.values())

    steps = draw.randint(2, 7)
    while len(lines) < steps:
        table = draw.choice(tables)
        size = 2 if has_short_rows() and draw.random() < 0.6 else 3
        names = {
            "a": recent(1, size),
            "b": recent(1, size),
            "r": recent(size),
            "s": recent(size),
            "n": recent(1),
            "u": recent(3) if table is SELECTIONS else "",
            "new": f"v{len(lines)}",
        }
        text = draw.choice(table).format(**names)
        line = f"v{len(lines)} = {names['a'] + '; ' if table is IN_PLACE else ''}{text}"
        if table is IN_PLACE and names["a"] == "t":
            continue
        if size == 2 and table is not SELECTIONS and ("[i]" in text or "positions" in text):
            continue
        try:
            exec(line, shared, trial := dict(scope))
        except (TypeError, ValueError):
            continue
        scope = trial
        lines.append(line)
    last = f"v{steps - 1}"
    if is_short := np.size(scope[last]) == 2:
        last = last if k < width else f"np.mean({last})"  # so that a result's shape says what it is
    mixed = f"{recent(3)} * np.tanh({f'np.mean({last})' if is_short else last})"
    ending = (last, mixed, f"np.mean({mixed})", f"{mixed}, {recent(1)}", f"{last}, {recent(1, 3)}")
    body = "\n    ".join([*lines, f"return {draw.choice(ending)}"]).replace("K", str(k))
    if "[ids]" in body:  # which must be used, or they would have to be as wide as `x`
        inputs, body = [*inputs, "ids"], body + ", np.max(x[ids])"
    return f"def formula({', '.join(inputs)}, *, t, heat, i, flag):\n    {body}"


@dataclass
class Call:
    source: str
    rows: list
    values: dict  # each a number, or an array with one for each row
    options: dict  # axis or offsets, and perhaps mask
    shape: tuple
    numbers: tuple  # the shape of what is one a row
    k: int  # the width of its short rows, or 0
    ids: list  # the row of ids that follows the other rows, if it takes one

    def __str__(self):
        rows = [f"{row.dtype}{list(row.shape)}" for row in self.rows]
        return f"{self.source}\n{rows}, {list(self.options)}"

    @property
    def formula(self):
        return ns.rowwise(defined(self.source, ns))

    @property
    def compute(self):
        return float64 if any(row.dtype == float64 for row in self.rows) else float32


def random_call(seed, widths, tables=PLAIN):
    draw, generator = Random(seed), np.random.default_rng(seed)
    inputs = ["x", "y", "z", "w"][: draw.choice((1, 1, 2, 2, 2, 3, 4))]
    width = draw.choice(widths)
    k = min(width, draw.choice((1, 2, 2, 3, 8, 33, 150))) if SELECTIONS in tables else 0
    source = random_source(draw, inputs, tables, k, width)
    shape, axis = draw.choice((((4, width), -1), ((2, width, 2), 1), ((width, 4), 0)))
    options, numbers = {"axis": axis}, tuple(np.delete(shape, axis).tolist())
    lengths = np.full(numbers, width)
    if draw.random() < 0.25 and not k:
        least = int("[i]" in source)  # an empty sequence has no element to index
        sizes = [draw.randint(least, width), least, width, draw.randint(least, width)]
        sizes[2] += sum(sizes) == len(sizes)  # so that a result's shape says if it is a row
        shape, axis = (sum(sizes), *draw.choice(((), (2,)))), 0
        options, numbers = {"offsets": np.cumsum([0, *sizes])}, (4, *shape[1:])
        lengths = np.broadcast_to(np.reshape(sizes, (4, 1)[: len(shape)]), numbers)
    along = tuple(n if a == axis % len(shape) else 1 for a, n in enumerate(shape))
    across = tuple(1 if a == axis % len(shape) else n for a, n in enumerate(shape))
    if draw.random() < 0.4:  # which leaves some rows with nothing
        options["mask"] = (generator.random(shape) < 0.8) & (generator.random(across) < 0.75)

    ties, special = draw.random() < 0.4, draw.random() < 0.3
    types = draw.choice(([float32], [float32], [float64], [float32, bfloat16, float16, float64]))

    def values_of(shape, dtype):
        values = generator.normal(size=shape)
        return np.asarray(np.round(2 * values) / 2 if ties else values).astype(dtype)

    narrow = shape if k else across  # beside short rows, one that meets no other keeps its width
    shapes = [shape] + [draw.choice((shape, along, along, narrow)) for _ in inputs[1:]]
    rows = [values_of(each, draw.choice(types)) for each in shapes]
    for row in rows if special else ():
        for _ in range(draw.randint(0, 3) * (row.shape == shape)):
            row.flat[draw.randrange(row.size)] = draw.choice(SPECIAL)
    rows = [np.asfortranarray(row) if draw.random() < 0.2 else row for row in rows]
    values = {
        "t": draw.choice((0.75, 0.0, values_of(numbers, float32), values_of(numbers, float32))),
        "heat": draw.choice((0.5, 1.0, 1 + np.abs(values_of(numbers, float32)))),
        "i": draw.choice((0, generator.integers(np.maximum(lengths, 1)))),
        "flag": draw.choice((True, generator.random(numbers) < 0.5)),
    }
    ids = []
    if "[ids]" in source:
        short = tuple(k if a == axis % len(shape) else n for a, n in enumerate(shape))
        ids = [generator.integers(draw.choice((width, min(width, 3))), size=short)]
    return Call(source, rows, values, options, shape, numbers, k, ids)


def running_logsumexp(x):
    """PyTorch's own has a wrong second derivative wherever a first one is 0."""
    for step in (2**n for n in range(len(x).bit_length()) if 2**n < len(x)):
        x = torch.cat([x[:step], torch.stack([x[step:], x[:-step]]).logsumexp(0)])
    return x


class Twin(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor that takes NumPy's functions, and changes in place as an array or a scalar would.

    It follows the manual where NumPy raises: for a row with nothing in it, and a masked `x[i]`.
    """

    INEXACT = ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "power", "logaddexp", "matmul")
    INEXACT += ("sin", "cos", "arccos", "arctan", "erf", "exp2", "log2", "expit", "log_expit")
    INEXACT += ("xlogy",)
    ALONG = {  # noqa: RUF012
        "cumsum": lambda x: x.cumsum(0), "cumprod": lambda x: x.cumprod(0),
        "logaddexp": running_logsumexp, "maximum": lambda x: x.cummax(0).values,
        "minimum": lambda x: x.cummin(0).values, "sort": lambda x: x.sort(stable=True).values,
        "argsort": lambda x: x.argsort(stable=True),
    }  # fmt: skip
    SUMS = ("sum", "mean", "var", "std", "norm", "prod")
    FUNCTIONS = {  # noqa: RUF012
        "power": torch.pow, "equal": torch.eq, "invert": torch.logical_not, "max": torch.amax,
        "min": torch.amin, "rint": torch.round, "expit": torch.sigmoid,
        "log_expit": lambda x: -torch.logaddexp(torch.zeros_like(x), -x),
        "var": lambda x: x.var(correction=0),
        "std": lambda x: x.std() if len(x) > 1 else x.sum() * math.nan,  # with ddof=1
    }  # fmt: skip
    EMPTY = {"sum": 0.0, "max": -math.inf, "min": math.inf, "norm": 0.0, "prod": 1.0}  # noqa: RUF012
    EMPTY |= {"any": 0.0, "all": 1.0, "argmax": -1.0, "argmin": -1.0}

    def __init__(self, tensor, run, is_array=False):
        self.tensor, self.run, self.is_array = tensor, run, is_array or tensor.ndim > 0

    def function(self, name):
        return self.FUNCTIONS.get(name) or getattr(torch, name)

    def along(self, name):
        """A scan's last bits depend on the order of its steps, so even equal ones may differ."""
        result = self.ALONG[name](self.tensor.to(self.run.dtype))
        if name in ("cumsum", "cumprod", "logaddexp"):
            result = self.run.nudged(result, torch.arange(len(result)))
        return Twin(result, self.run)

    def __array_ufunc__(self, ufunc, method, *given, out=None):
        name = ufunc.__name__
        if method == "accumulate":
            return self.along(name)
        result = self.function(name)(*map(self.run.tensor, given))
        result = self.run.nudged(result) if name in self.INEXACT else result
        if not (out and out[0].is_array):
            return Twin(result, self.run)
        out[0].tensor = result.to(out[0].tensor.dtype).expand(out[0].tensor.shape)
        return out[0]

    def __array_function__(self, function, types, args, options):
        name, tensors = function.__name__, list(map(self.run.tensor, args))
        if name in self.ALONG:
            return self.along(name)
        if name in ("where", "clip"):
            return Twin(getattr(torch, name)(*tensors), self.run, name == "where")
        row = tensors[0].to(self.run.dtype)
        if not row.numel():
            result = self.run.tensor(self.EMPTY.get(name, math.nan))
        else:
            result = self.function(name)(row).to(self.run.dtype)
        result = self.run.nudged(result) if name in self.SUMS else result
        return Twin(result[None] if options.get("keepdims") else result, self.run)

    def __getitem__(self, index):
        if isinstance(index, slice | np.ndarray):  # an id past the end is a masked element's
            ids = torch.tensor(
                np.arange(len(self.tensor))[index].copy() if type(index) is slice else index
            )
            return Twin(torch.cat([self.tensor, self.tensor.new_zeros(1)])[ids], self.run)
        is_computed = isinstance(index, Twin)
        if is_computed:
            index = index.tensor if index.tensor.ndim else int(index.tensor)
        if index is None or (is_computed and isinstance(index, int) and index < 0):
            return Twin(self.run.tensor(0 if index is None else math.nan), self.run)
        return Twin(self.tensor[index], self.run)

    def __setitem__(self, index, value):
        if isinstance(index, Twin):
            index = index.tensor if index.tensor.ndim else int(index.tensor)
        if index is not None and len(self.tensor):
            self.tensor = self.tensor.clone()
            self.tensor[index] = self.run.tensor(value)

    def copy(self):
        return Twin(self.tensor, self.run)

    @property
    def size(self):
        return Twin(self.run.tensor(self.tensor.numel()), self.run)


class Run:
    """One run of a formula on `Twin`s, for which it stands in for `ns` too."""

    rowwise = staticmethod(copying)

    def __init__(self, places, width, dtype, nudge=0.0, seed=0):
        self.places, self.width = places, width
        self.dtype, self.nudge, self.draw = dtype, nudge, Random(seed)

    def positions(self, x):
        return Twin(self.tensor(self.places), self)

    def stop_gradient(self, v):
        return Twin(v.tensor.detach(), self)

    def tensor(self, value):
        return value.tensor if isinstance(value, Twin) else torch.tensor(value, dtype=self.dtype)

    def nudged(self, result, apart=0):
        """Equal elements stay equal, and those that are only close may change places."""
        if not self.nudge:
            return result
        phase = result.detach().double().nan_to_num(0, 0, 0) * self.draw.uniform(1e6, 1e7)
        phase += apart + self.draw.uniform(0, 7)
        return result * (1 + self.nudge * torch.sin(phase)).to(self.dtype)

    def softmax(self, x, temperature=1.0, mask=None):
        logits = (x / temperature).tensor
        if mask is not None:
            logits = logits.where(mask.tensor, -math.inf if mask.tensor.any() else 0)
        weights = self.nudged(logits.softmax(0))
        return Twin(weights if mask is None else weights.where(mask.tensor, 0), self)

    def log_softmax(self, x, temperature=1.0):
        return Twin(self.nudged((x / temperature).tensor.log_softmax(0)), self)

    def logsumexp(self, x):
        total = x.tensor.logsumexp(0) if x.tensor.numel() else self.tensor(-math.inf)
        return Twin(self.nudged(total), self, True)

    def expectation(self, values, logits):
        weights = self.softmax(logits)
        return Twin(np.sum(weights * np.where(weights == 0, 0, values)).tensor, self, True)


def by_autograd(source, run, rows, values, dys, directions):
    """One row's results; the gradients of its rows, `t` and `heat`; and their derivatives."""
    learned = [*rows, values["t"], values["heat"]]
    leaves = [torch.tensor(each, dtype=run.dtype, requires_grad=True) for each in learned]
    *twins, t, heat = (Twin(leaf, run) for leaf in leaves)
    flag = Twin(torch.tensor(bool(values["flag"])), run)
    results = as_tuple(
        defined(source, run)(*twins, **values | {"t": t, "heat": heat, "flag": flag})
    )
    found = [[each.tensor for each in results]]
    for weights in (dys, directions)[: 1 + bool(directions)]:
        pairs = zip(found[-1], weights, strict=True)
        total = sum((each * run.tensor(weight)).sum() for each, weight in pairs)
        if not total.requires_grad:
            found.append([torch.zeros_like(leaf) for leaf in leaves])
            continue
        found.append(torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True))
    return [[each.detach().double().numpy(force=True) for each in order] for order in found]


def tolerance(compute):
    return 1e-4 if compute == float32 else 1e-10


def is_close(got, right, allowed):
    return (got == right) | (np.abs(got - right) <= allowed) | (np.isnan(got) & np.isnan(right))


@np.errstate(all="ignore")
def of_one_row(call, kept, rows, values, dys, directions):
    """What `by_autograd` gives, with each array masked where it is not known."""
    given = call.source, rows, values, dys, directions
    places = np.flatnonzero(kept), len(kept)
    right = by_autograd(call.source, Run(*places, torch.float64), *given[1:])
    if values["i"] is not None and np.all(values.get("ids", 0) < len(rows[0])):
        results = defined(call.source, on_arrays(*places))(*(row.copy() for row in rows), **values)
        right[0] = [np.asarray(each, float) for each in as_tuple(results)]
    dtype, allowed = getattr(torch, call.compute.name), tolerance(call.compute)
    runs = [Run(*places, dtype, allowed / 100, seed) for seed in range(4)]
    nudged = [by_autograd(call.source, run, *given[1:]) for run in runs]
    found, is_sound = [], True
    for order, arrays in enumerate(right):
        for place, array in enumerate(arrays):
            room = allowed / 3 * max(1, largest(array))
            is_sound &= all(is_close(each[order][place], array, room).all() for each in nudged)
        unknown = [(not is_sound) | (np.isnan(each) & bool(order)) for each in arrays]
        found.append(list(map(np.ma.masked_array, arrays, unknown)))
        # Past a NaN or an infinity, a derivative is a convention.
        is_sound &= not len(rows[0]) or all(np.isfinite(each).all() for each in arrays)
    return found


def expected(call, dys, directions=()):
    """The results, the gradients given `dys`, and their derivatives along any `directions`.

    Each is a masked array of the call's whole shape, or with one number for each row.
    """
    keep = np.broadcast_to(call.options.get("mask", True), call.shape)
    learned = [*[call.shape] * len(call.rows), call.numbers, call.numbers]
    shapes = [[dy.shape for dy in dys], learned, learned][: 2 + bool(directions)]
    is_rows = [[dy.shape == call.shape for dy in dys]]
    is_rows += [[True] * len(call.rows) + [False] * 2] * 2
    found = [[np.ma.zeros(shape) for shape in order] for order in shapes]
    places = each_row(call.shape, call.options.get("axis", 0), call.options.get("offsets"))
    for inside, number in places:
        kept = keep[inside]

        def part(array, is_row, inside=inside, number=number, kept=kept):
            if is_row:
                return np.broadcast_to(array, call.shape)[inside][kept].astype(float)
            if np.ndim(array) > len(call.numbers):  # a short row
                return array[inside]
            return np.broadcast_to(array, call.numbers)[number]

        values = {name: part(value, False) for name, value in call.values.items()}
        index = values["i"]
        values |= {name: np.float64(values[name]) for name in ("t", "heat")}
        values["i"] = int(kept[:index].sum()) if kept[index:][:1].any() else None
        for ids in (each[inside] for each in call.ids):
            values["ids"] = np.where(kept[ids], kept.cumsum()[ids] - 1, kept.sum())
        rows = [part(row, True) for row in call.rows]
        if kept.sum() < call.k:  # no real row has the padding that a selection then gets
            for wholes in found:
                for whole in wholes:
                    whole[number if whole.shape == call.numbers else inside] = np.ma.masked
            continue
        weights = [list(map(part, *pair)) for pair in zip((dys, directions), is_rows, strict=False)]
        weights = [[np.asarray(each, float) for each in order] for order in weights]
        for order, arrays in enumerate(of_one_row(call, kept, rows, values, *weights)):
            for whole, array, is_row in zip(found[order], arrays, is_rows[order], strict=True):
                if is_row:
                    row = np.ma.zeros(kept.shape)
                    row[kept] = array
                    whole[inside] = row
                elif whole.shape == call.numbers:
                    whole[number] = array.reshape(())
                else:
                    whole[inside] = array
    return found


@np.errstate(all="ignore")
def assert_matches(what, got, right, compute):
    """`right` is summed to the shape of `got`. Returns how many elements could be checked."""
    padded = (1,) * (right.ndim - got.ndim) + got.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != right.shape[axis])
    known = ~np.ma.getmaskarray(right).any(axes, keepdims=True)
    terms = right.filled(0)
    scale = max(1, largest(np.abs(terms).sum(axes)))
    rounding = {float16: 2e-3, bfloat16: 1.6e-2}.get(got.dtype, tolerance(got.dtype))
    right = terms.sum(axes, keepdims=True)
    stored = right.astype(got.dtype).astype(float)  # which may overflow
    got, allowed = got.astype(float).reshape(padded), max(rounding, tolerance(compute)) * scale
    wrong = known & ~is_close(got, right, allowed) & (got != stored)
    places = np.argwhere(wrong)[:3].tolist()
    assert not places, f"{what} at {places} is {got[wrong][:3]}, and not {right[wrong][:3]}"
    return int(known.sum())
