"""Seeded random formulas: results against NumPy, and derivatives against PyTorch's autograd.

`FORMULA_SEEDS=0:3000` runs that range of seeds in each test, in place of its own few.
"""

import os
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from cases import float32
from devices import CPU, FORCED, GPU, GPU_CODE, TORCH_CPU, on, to_numpy
from formula_cases import as_tuple, run_graph, seeded
from random_formulas import PLAIN, SCANS, SELECTIONS, assert_matches, expected, random_call

import numbasoftmax.torch as nst
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.graph.gradients import gradient, seeds_of, smoothed, tangent
from numbasoftmax.graph.saving import with_statistics

SMALL = (1, 3, 8, 37)
# A seed's formula draws its steps from one of these.
MIXES = (
    PLAIN,
    (*PLAIN, *[SCANS] * 4),
    (*PLAIN, *[SELECTIONS] * 5),
    (*PLAIN, SCANS, *[SELECTIONS] * 3),
)


def drawn(seed, widths):
    return random_call(seed, widths, MIXES[seed % len(MIXES)])


def seeds(quick, most, start=0):
    if chosen := os.environ.get("FORMULA_SEEDS"):
        return pytest.mark.parametrize("seed", range(*map(int, chosen.split(":"))))
    marks = [[] if k < quick else [pytest.mark.thorough] for k in range(most)]
    params = [pytest.param(start + k, marks=each) for k, each in enumerate(marks)]
    return pytest.mark.parametrize("seed", params)


@contextmanager
def checking(call, record_property):
    """A function that holds arrays to the right ones. A failure shows the formula."""
    counts = np.zeros(2, int)

    def check(what, arrays, rights):
        for place, (got, right) in enumerate(zip(arrays, rights, strict=False)):
            counts[:] += assert_matches(f"{what} {place}", got, right, call.compute), got.size

    try:
        yield check
    except Exception as error:
        error.add_note(str(call))
        raise
    record_property("elements checked, of all", counts.tolist())


def like(arrays, seed):
    draw = np.random.default_rng(seed).normal
    return [np.asarray(draw(size=each.shape)).astype(each.dtype) for each in arrays]


def check_both_passes(device, call, check):
    formula, rows = call.formula, list(map(device.put, call.rows + call.ids))
    options = device.put_all(call.values | call.options)
    results = device.get_all(as_tuple(formula(*rows, **options)))
    dys = like(results, 1)
    right = expected(call, dys)
    check("result", results, right[0])
    exact = formula.reference(*call.rows, *call.ids, **call.values, **call.options)
    check("reference", as_tuple(exact), right[0])
    dy = tuple(map(device.put, dys))
    found = as_tuple(formula.backward(dy if len(dy) > 1 else dy[0], *rows, **options))
    found = found[: len(call.rows)]
    assert [each.dtype for each in device.get_all(found)] == [row.dtype for row in call.rows]
    check("gradient", device.get_all(found), right[1])


@on(CPU)
@seeds(4, 60)
def test_on_the_cpu(device, seed, record_property):
    call = drawn(seed, (*SMALL, 200, 700, 1500, 40_000))
    with checking(call, record_property) as check:
        check_both_passes(device, call, check)


@on(GPU_CODE, sanitize=True)
@seeds(14 if GPU else 28, 300, start=100)
def test_in_each_strategy(device, seed, record_property):
    call = drawn(seed, (*SMALL, 200, 1500, 9001) if GPU else SMALL)
    strategy = FORCED[seed // len(MIXES) % len(FORCED)].strategy
    with checking(call, record_property) as check, forced(strategy=strategy):
        check_both_passes(device, call, check)


@on(TORCH_CPU, *GPU)
@seeds(2, 40, start=400)
def test_two_derivatives_in_pytorch(device, seed, record_property):
    call = drawn(seed, (*SMALL, 700))
    values = {name: np.asarray(call.values[name], float32) for name in ("t", "heat")}
    learned = [*call.rows, *values.values()]
    leaves = [device.put(each).clone().requires_grad_() for each in learned]
    options = device.put_all(call.values | call.options) | {"t": leaves[-2], "heat": leaves[-1]}
    options["dim"] = options.pop("axis", -1)

    def derivative(of, weights, **more):
        total = sum((y * device.put(w)).sum() for y, w in zip(of, weights, strict=True))
        return torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True, **more)

    with checking(call, record_property) as check:
        results = as_tuple(
            nst.rowwise(call.formula)(*leaves[:-2], *map(device.put, call.ids), **options)
        )
        dys, directions = like(list(map(to_numpy, results)), 1), like(learned, 2)
        right = expected(call, dys, directions)
        check("result", map(to_numpy, results), right[0])
        check("gradient", map(to_numpy, derivative(results, dys)), right[1])
        second = derivative(derivative(results, dys, create_graph=True), directions)
        check("second derivative", map(to_numpy, second), right[2])


@on(GPU_CODE)
@seeds(2 if GPU else 20, 100, start=500)
def test_the_graphs_that_autograd_runs(device, seed, record_property):
    """The simulator takes no tensors. These are saved statistics, two derivatives and tangents."""
    call = random_call(seed, SMALL, MIXES[seed % 2])
    options = {"axis": 0} | call.options
    graph, rows, values = call.formula.bind(call.rows, call.values)
    operands = dict(zip(graph.inputs, rows, strict=True)) | values
    wanted = (*graph.inputs, *graph.values[:2])

    def run(graph, shapes, more):
        made = run_graph(device, graph, operands | more, shapes, call.compute, **options)
        pairs = zip(graph.results, made, strict=True)
        return [each if name in graph.rows else each.reshape(call.numbers) for name, each in pairs]

    with checking(call, record_property) as check:
        saving, using = with_statistics(graph, wanted)
        results = run(saving, [call.shape] * len(saving.results), {})
        dys, saved = like(results[: len(graph.results)], 1), results[len(graph.results) :]
        first, shapes = gradient(graph, wanted), [row.shape for row in rows] + [call.numbers] * 2
        whole = [call.shape] * len(rows) + [call.numbers] * 2
        directions = like([np.empty(shape, call.compute) for shape in whole], 2)
        right = expected(call, dys, directions)
        check("result", results[: len(dys)], right[0])

        given = seeded(first, graph, dys)
        statistics = dict(zip(using.values[len(first.values) :], saved, strict=True))
        check("gradient", run(using, shapes, given | statistics), right[1])
        second = gradient(smoothed(first, tuple(given)), wanted)
        given |= seeded(second, first, directions)
        check("second derivative", run(second, shapes, given), right[2])

        forward = tangent(graph, wanted)
        names = seeds_of(forward, graph, (name in graph.inputs for name in wanted))
        changes = run(forward, [call.shape] * len(dys), dict(zip(names, directions, strict=True)))
        products = [np.ma.ravel(a * b) for a, b in zip(right[1], directions, strict=True)]
        with np.errstate(all="ignore"):
            along = sum(np.sum(a * b, dtype=float) for a, b in zip(changes, dys, strict=True))
        check("tangent along dy", [np.asarray(along)], [np.ma.concatenate(products)])
