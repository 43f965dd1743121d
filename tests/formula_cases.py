"""What it means for a formula's results and gradients to be right.

Results are held to the formula's `reference`, which the random formulas hold to NumPy. Gradients
come from running its own function on PyTorch rows, under autograd.
"""

from itertools import pairwise
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
from cases import assert_close, float64, normal

from numbasoftmax.graph.gradients import seeds_of
from numbasoftmax.ops.arguments import floats
from numbasoftmax.ops.backward import summed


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
    function = formula.function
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


def run_graph(device, graph, operands, shapes, dtype, axis=-1, **options):
    """A derived graph's results, each summed to a shape, as autograd gets them for `nst`."""
    here = device.put_all(operands)
    inputs = {name: floats(name, here[name]) for name in graph.inputs}
    likes = tuple((dtype.name, shape) for shape in shapes)
    made = summed(graph, likes, inputs, here, axis, **device.put_all(options))
    return list(map(device.get, made))


def seeded(derived, graph, arrays):
    """The operands that a gradient has beyond its graph's."""
    names = seeds_of(derived, graph, (name in graph.rows for name in graph.results))
    return dict(zip(names, arrays, strict=True))
