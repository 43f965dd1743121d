"""Seeded random formulas: results against NumPy, and gradients against PyTorch's autograd."""

import numpy as np
import pytest
from cases import assert_close
from devices import CPU, FORCED, GPU, GPU_CODE, on
from formula_cases import as_tuple, check_formula, each_row, random_call

from numbasoftmax import reference
from numbasoftmax.gpu.planning.plan import forced


def seeds(quick, most):
    return [
        seed if seed < quick else pytest.param(seed, marks=pytest.mark.thorough)
        for seed in range(most)
    ]


def check(device, seed, widths):
    formula, source, rows, options = random_call(seed, widths)
    try:
        check_formula(device, formula, *rows, scale=4, **options)
    except AssertionError as error:
        error.add_note(f"{source}\n{[row.shape for row in rows]}, {list(options)}")
        raise


@on(CPU)
@pytest.mark.parametrize("seed", seeds(5, 60))
def test_on_the_cpu(device, seed):
    check(device, seed, (1, 3, 37, 200, 700, 1500, 40_000))


@on(GPU_CODE)
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=pytest.mark.sanitize) for seed in range(28)] + [*range(28, 300)]
    if GPU
    else seeds(21, 100),
)
def test_in_each_strategy(device, seed):
    with forced(strategy=FORCED[seed % len(FORCED)].strategy):
        check(device, seed, (1, 3, 37, 200, 1500, 9001) if GPU else (1, 3, 8, 37))


@pytest.mark.parametrize("seed", range(100))
def test_the_reference_is_the_function_itself_run_by_numpy(seed):
    formula, _, rows, options = random_call(seed, (1, 5))
    function, results = formula.definition.function, as_tuple(formula.reference(*rows, **options))
    function.__globals__["ns"] = NumPyFamily
    whole = [row.astype(float) for row in np.broadcast_arrays(*rows)]
    keep = np.broadcast_to(options.get("mask", True), whole[0].shape)
    for inside, number in each_row(keep.shape, options.get("axis", 0), options.get("offsets")):
        values = {k: v[number].item() if np.ndim(v := options[k]) else v for k in "ti"}
        if (kept := keep[inside]).any():
            expected = as_tuple(function(*(row[inside][kept] for row in whole), **values))
            for got, right in zip(results, expected, strict=True):
                assert_close(got[inside][kept] if np.ndim(right) else got[number], right, 4)


class NumPyFamily:
    softmax, log_softmax, logsumexp = reference.softmax, reference.log_softmax, reference.logsumexp

    def expectation(values, logits):
        return np.sum(reference.softmax(logits) * values)
