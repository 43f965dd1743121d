"""What it means for a formula's results and gradients to be right, and random formulas.

The expected values come from running the formula's own function: on NumPy rows for the results, and
on PyTorch rows under autograd for the gradients. Neither goes through the library's tracer.
"""

import re
from itertools import pairwise
from random import Random
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
from cases import assert_close, float32, float64, normal

import numbasoftmax as ns


def _tensor(value):
    return torch.as_tensor(value, dtype=None if torch.is_tensor(value) else torch.float64)


def _on_tensors(function):
    return lambda *values: function(*map(_tensor, values))


def _expectation(values, logits):
    weights = logits.softmax(0)
    return (weights * torch.where(weights == 0, 0, _tensor(values))).sum()


_SAME = "abs exp expm1 isfinite isnan log log1p logaddexp maximum minimum sqrt square tanh where"
TORCH_NP = SimpleNamespace(
    **{name: _on_tensors(getattr(torch, name)) for name in _SAME.split()},
    clip=_on_tensors(torch.clamp),
    sum=lambda x: x.double().sum(),
    mean=lambda x: x.double().mean(),
    max=torch.amax,
    min=torch.amin,
    inf=np.inf,
)
TORCH_NS = SimpleNamespace(
    softmax=lambda x, temperature=1.0: (x / temperature).softmax(0),
    log_softmax=lambda x, temperature=1.0: (x / temperature).log_softmax(0),
    logsumexp=lambda x: x.logsumexp(0),
    expectation=_expectation,
)


def in_pytorch(formula):
    function = formula.definition.function
    scope = function.__globals__ | {"np": TORCH_NP, "ns": TORCH_NS}
    twin = FunctionType(function.__code__, scope, closure=function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def each_row(shape, axis, offsets):
    """The index of each row in the inputs, and of its number in the results."""
    if offsets is not None:
        for k, (start, stop) in enumerate(pairwise(offsets)):
            yield from (((slice(start, stop), *head), (k, *head)) for head in np.ndindex(shape[1:]))
        return
    axis %= len(shape)
    for place in np.ndindex(shape[:axis] + shape[axis + 1 :]):
        yield (*place[:axis], slice(None), *place[axis:]), place


def autograd(formula, rows, dys, axis=-1, mask=None, offsets=None, **values):
    """The gradient of each row, and the largest term in each. Rows of nothing add nothing."""
    leaves = [torch.tensor(row.astype(float64), requires_grad=True) for row in rows]
    whole, function = torch.broadcast_tensors(*leaves), in_pytorch(formula)
    keep, total = (
        np.broadcast_to(True if mask is None else mask, whole[0].shape),
        0 * leaves[0].sum().nan_to_num(0, 0, 0).detach(),
    )
    for inside, number in each_row(tuple(whole[0].shape), axis, offsets):
        kept = torch.tensor(keep[inside])
        mine = {k: v[number].item() if np.ndim(v) else v for k, v in values.items()}
        if kept.any():
            results = as_tuple(function(*(row[inside][kept] for row in whole), **mine))
            for result, dy in zip(results, dys, strict=True):
                is_row = dy.shape == keep.shape and result.ndim
                weight = torch.tensor(np.asarray(dy[inside if is_row else number], float64))
                total = total + (result * (weight[kept] if is_row else weight)).sum()
    if not total.requires_grad:
        return [(np.zeros(row.shape), 0) for row in rows]
    found = torch.autograd.grad(total, [*leaves, *whole], allow_unused=True, materialize_grads=True)
    sizes = [
        term.abs().sum_to_size(leaf.shape)
        for leaf, term in zip(leaves, found[len(leaves) :], strict=True)
    ]
    return [
        (g.numpy(), size.nan_to_num(0, 0, 0).max().item())
        for g, size in zip(found, sizes, strict=False)
    ]


def largest(values):
    return np.max(np.abs(values), initial=0, where=np.isfinite(values))


def check_formula(device, formula, *rows, gradient=True, scale=0, **options):
    """Results against the reference, and gradients against PyTorch, by the largest term."""
    here, placed = [device.put(row) for row in rows], device.put_all(options)
    results = as_tuple(device.get_all(formula(*here, **placed)))
    for got, expected in zip(results, as_tuple(formula.reference(*rows, **options)), strict=True):
        assert_close(got, expected, max(largest(expected), scale))
    if gradient:
        dys = [normal(each.shape, each.dtype, seed=9 + k) for k, each in enumerate(results)]
        dy = tuple(map(device.put, dys))
        found = formula.backward(dy if formula.graph().tupled else dy[0], *here, **placed)
        expected = autograd(formula, rows, dys, **options)
        for got, row, (right, size) in zip(
            as_tuple(device.get_all(found)), rows, expected, strict=True
        ):
            assert got.dtype == row.dtype
            assert_close(got, right, max(size, scale))
    return results


# Random formulas. Each step keeps its values near 1 and its slope moderate, so that rounding is not
# amplified, and one bound serves them all.
_UNARY = [
    "np.tanh({0})", "np.abs({0})", "np.log1p(np.square({0}))", "np.sqrt({0} * {0} + 1)",
    "np.exp(-np.abs({0}))", "np.expm1(np.tanh({0}))", "np.log(np.abs({0}) + 1.5)", "-{0} / 2",
    "np.clip({0}, -0.7, 1.1)", "np.maximum({0}, 0.1)", "np.tanh({0}) ** 3",
    "(np.abs({0}) + 1) ** 0.3",
]  # fmt: skip
_BINARY = [
    "({0} + {1}) / 2", "{0} - 0.5 * {1}", "np.tanh({0}) * {1}", "{0} / (1 + {1} ** 2)",
    "np.logaddexp({0}, {1})", "np.minimum({0}, {1} + 0.01)", "(1.5 + np.tanh({0})) ** np.tanh({1})",
]  # fmt: skip
_OF_ROWS = [
    "np.where((x > 0.3) | ~(x > -1), {0}, {1})", "ns.softmax({0}) * 3", "ns.log_softmax({0}) / 4",
    "ns.softmax({0}, temperature=1.5) + {1}", "np.where(np.isfinite({0}), {0}, 0) * (x < 1)",
]  # fmt: skip
_REDUCING = [
    "np.mean({0})", "np.sum({0} * {1}) / (np.sum({1} * {1}) + 4)", "np.max({0} + x / 7)",
    "np.min({0} - x / 7)", "ns.logsumexp({0}) / 2", "ns.expectation({1}, {0})",
    "ns.expectation(ns.log_softmax({0}), {0}) / 2", "np.mean(ns.log_softmax({0})) / 4",
    "ns.expectation(2 * ns.log_softmax({0}) - ns.log_softmax({1}) - {0}, {0}) / 4",
]  # fmt: skip


def random_formula(seed):
    """A formula, its source, and a call of it: any number of inputs, types, layouts and options."""
    draw = Random(seed)
    inputs = ["x", "y", "z", "w"][: draw.choice((1, 1, 2, 2, 3, 4))]
    rows, numbers, lines = list(inputs), ["t"], []
    how = draw.choice(("plain", "plain", "mask", "offsets", "both"))
    for step in range(draw.randint(3, 7)):
        kind = draw.choice((_UNARY, _BINARY, _OF_ROWS, _REDUCING, _REDUCING))
        pool = rows + numbers if kind in (_UNARY, _BINARY) else rows
        args = draw.choice(pool[-2:] + rows[-1:]), draw.choice(pool)
        text = draw.choice(kind + ["{0}[i]"] * (kind is _REDUCING and how == "plain")).format(*args)
        used = [name for name in pool if re.search(rf"\b{name}\b", text)]
        is_number = kind is _REDUCING or (kind is not _OF_ROWS and set(used) <= set(numbers))
        (numbers if is_number else rows).append(name := f"{'n' if is_number else 'r'}_{step}")
        lines.append(f"{name} = {text}")
    mixed = f"{rows[-1]} * np.tanh({numbers[-1]})"
    ending = draw.choice(
        (
            mixed,
            f"np.mean({mixed})",
            f"{mixed}, {numbers[-1]}",
            f"{numbers[-1]}, {rows[-1]}, {mixed}",
        )
    )
    source = f"def formula({', '.join(inputs)}, *, t, i):\n    " + "\n    ".join(
        [*lines, f"return {ending}"]
    )
    exec(source, scope := {"np": np, "ns": ns})
    return ns.rowwise(scope["formula"]), source, len(inputs), how, draw


def random_call(seed, widths):
    formula, source, count, how, draw = random_formula(seed)
    width, dtype = draw.choice(widths), draw.choice((float32, float32, float32, float64))
    shape, axis = draw.choice((((3, width), -1), ((2, width, 3), 1), ((width, 4), 0)))
    options = {"axis": axis}
    numbers = tuple(np.delete(shape, axis))
    if how in ("offsets", "both"):
        shape = (3 * width, *draw.choice(((), (2,))))
        cuts = sorted(draw.randrange(3 * width + 1) for _ in range(2))
        options, axis = {"offsets": np.array([0, *cuts, cuts[-1], 3 * width])}, 0
        numbers = (4, *shape[1:])
    if how in ("mask", "both"):
        options["mask"] = np.random.default_rng(seed).random(shape) < 0.8
    along = tuple(n if a == axis % len(shape) else 1 for a, n in enumerate(shape))
    across = tuple(1 if a == axis % len(shape) else n for a, n in enumerate(shape))
    shapes = [shape] + [draw.choice((shape, shape, along, across)) for _ in range(count - 1)]
    rows = [normal(each, dtype, seed + k) / 2 for k, each in enumerate(shapes)]
    rows = [np.asfortranarray(row) if draw.random() < 0.2 else row for row in rows]
    options["t"] = draw.choice((0.75, normal(numbers, dtype, seed) / 2))
    options["i"] = draw.choice(
        (width // 2, np.random.default_rng(seed).integers(width, size=numbers))
    )
    return formula, source, rows, options
