"""Formulas of several widths run in stages: gathers, selections, and their gradients.

Results are held to the formula's `reference`, and gradients to the same evaluation of the
gradient's graph. The tests in `graph/` hold both of those to NumPy and PyTorch.
"""

import numpy as np
import pytest
from cases import (
    assert_close,
    assert_same_bits,
    bfloat16,
    coin_flips,
    combinations,
    float16,
    float32,
    float64,
    normal,
    poisoned,
)
from devices import (
    CPU,
    FORCED,
    GPU_CODE,
    HAS_GPU,
    OnHost,
    every_device,
    every_library,
    every_real_device,
    on,
)
from formula_cases import as_tuple, largest

import numbasoftmax as ns
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.graph.gradients import gradient, seeds_of
from numbasoftmax.ops import checking

thorough = pytest.mark.thorough
# For what does not depend on the device. The simulator compiles nothing.
any_device = pytest.mark.parametrize(
    "device",
    [pytest.param(GPU_CODE, id=str(GPU_CODE)), pytest.param(CPU, id="cpu", marks=thorough)],
    indirect=True,
)


@ns.rowwise
def distillation(x, ids, teacher):
    t = ns.log_softmax(teacher)
    return np.sum(np.exp(t) * (t - ns.log_softmax(x)[ids]))


@ns.rowwise
def router(x):
    weights, experts = ns.top_k(ns.softmax(x), 3)
    return weights / weights.sum(), experts


@ns.rowwise
def gather(x, ids):
    return x[ids]


@ns.rowwise
def likeliest(x):
    p = ns.softmax(x)
    return np.where(p >= ns.top_k(p, 3)[0][-1], p, 0)


def operands(formula, dtype=float32, shape=(5, 21), axis=-1):
    """Rows by their parameters' names. Ids repeat within a row."""
    short = list(shape)
    short[axis] = 6
    ids = np.random.default_rng(1).integers(0, min(shape[axis], 8), short) * (shape[axis] // 8 or 1)
    rows = {"x": normal(shape, dtype), "y": normal(shape, dtype, seed=1), "ids": ids}
    rows |= {"teacher": normal(short, dtype, seed=2), "gain": normal(shape[-1:], dtype, seed=3)}
    return [rows[name] for name in formula.rows]


def right_gradients(formula, dys, rows, axis=-1, mask=None, lengths=None, causal=False, **_):
    graph, _, values = formula.bind(rows, {})
    wanted = tuple(name for name in graph.results if name not in graph.integers)
    derived = gradient(graph, graph.inputs, wanted)
    given = [dy for name, dy in zip(graph.results, dys, strict=True) if name in wanted]
    seeds = dict(
        zip(seeds_of(derived, graph, map(graph.rows.__contains__, wanted)), given, strict=True)
    )
    if lengths is not None or causal:
        mask = checking.limited(graph, rows, axis, mask, None, lengths, causal)
    more = [seeds[name] for name in derived.inputs[len(rows) :]]
    found = checking.reference(derived, [*rows, *more], values | seeds, axis, False, mask, None)
    return [g.sum(tuple(range(g.ndim - row.ndim))) for g, row in zip(found, rows, strict=True)]


def check(device, formula, rows, **options):
    here, placed = [device.put(row) for row in rows], device.put_all(options)
    results = as_tuple(device.get_all(formula(*here, **placed)))
    for got, right in zip(results, as_tuple(formula.reference(*rows, **options)), strict=True):
        if got.dtype == np.int64:
            np.testing.assert_array_equal(got, right)
        else:
            assert_close(got, right, largest(right))
    dys = [normal(y.shape, rows[0].dtype, seed=9 + k) for k, y in enumerate(results)]
    dy = tuple(map(device.put, dys))
    found = formula.backward(dy if len(dy) > 1 else dy[0], *here, **placed)
    wanted = right_gradients(formula, dys, rows, **options)
    for got, right in zip(as_tuple(device.get_all(found)), wanted, strict=True):
        assert got.dtype == rows[0].dtype
        assert_close(got, right, max(largest(right), 1))
    return results


# fmt: off
FORMULAS = {
    "distillation": distillation,
    "router": router,
    "softmax at ids": lambda x, ids: ns.softmax(x, temperature=0.7)[ids],
    "threshold": likeliest,
    "two rows": lambda x, y, ids: (x * y - np.mean(y))[ids] + np.max(x[ids]),
    "a shared row": lambda x, gain: ns.logsumexp(ns.top_k(x * gain, 4)[0]),
    "computed ids": lambda x, ids: x[(ids + 1) % 5] * x[ids],
    "ids of ids": lambda x, y: y[ns.top_k(x, 5)[1]][ns.top_k(ns.top_k(x, 5)[0] ** 2, 2)[1]],
    "a selection's": lambda x: ns.top_k(ns.top_k(ns.softmax(x), 4)[0], 2)[0],
    "smallest": lambda x: (ns.softmax(x[np.argsort(-x)[:2]]), np.sort(x)[:3], np.sort(x)[-3:]),
    "back to the row": lambda x, ids, teacher: x * np.sum(x[ids] * teacher) / x[ids].size,
    "a scan": lambda x, ids: np.cumsum(np.cumsum(x)[ids]),
    "places": lambda x, ids: ((x * ns.positions(x))[ids][2], ids[np.argmax(x[ids])]),
    "maximum of a gather": lambda x, ids: np.max(ns.log_softmax(x)[ids]) * np.max(ns.softmax(x)),
    "a gradient to reduce": lambda x, ids: (np.tanh(x) / np.linalg.norm(x))[ids],
}
# fmt: on
FORMULAS = {name: ns.rowwise(each) for name, each in FORMULAS.items()}
MAIN = "distillation", "router"


@every_device
@combinations("name", FORMULAS, quick=MAIN.__contains__)
def test_results_and_gradients(device, name):
    check(device, FORMULAS[name], operands(FORMULAS[name]))


LIMITS = {
    "mask": {"mask": coin_flips((5, 21)) | (np.arange(21) > 17)},
    "lengths": {"lengths": np.array([21, 4, 9, 3, 20])},
    "causal": {"causal": "bottom_right"},
}


@any_device
@combinations("name limit", FORMULAS, LIMITS)
def test_a_mask_applies_to_the_long_rows(device, name, limit):
    check(device, FORMULAS[name], operands(FORMULAS[name]), **LIMITS[limit])


@on(GPU_CODE)
def test_a_bad_length_on_a_gpu_makes_its_row_nan(device):
    both = ns.rowwise(lambda x, ids: (x[ids], ns.top_k(x, 2)[0]))
    *rows, lengths = map(device.put, (*operands(both), np.array([21, 22, -1, 0, 9])))
    results = both(*rows, lengths=lengths)
    for each in (*results, both.backward(results, *rows, lengths=lengths)[0]):
        assert np.isnan(device.get(each)).mean(-1).tolist() == [0, 1, 1, 0, 0]


@any_device
@combinations("name dtype", MAIN, [bfloat16, float64, float16])
def test_every_type(device, name, dtype):
    results = check(device, FORMULAS[name], operands(FORMULAS[name], dtype))
    numbers = float64 if dtype == float64 else float32
    assert [y.dtype for y in results] == ([dtype, np.int64] if name == "router" else [numbers])


@every_device
@combinations("name axis", MAIN, [1, 0], quick=lambda *case: case == ("distillation", 1))
def test_any_axis(device, name, axis):
    rows = operands(FORMULAS[name], shape=(9, 10, 3), axis=axis)
    check(device, FORMULAS[name], rows, axis=axis, keepdims=bool(axis))


@on(*FORCED, sanitize=True)
def test_gathers_in_every_strategy(device):
    x, ids, teacher = operands(distillation, shape=(3, device.width))
    check(device, distillation, [x, ids, teacher])


@every_real_device
@combinations("name", MAIN, quick=lambda name: HAS_GPU)
def test_a_vocabulary(device, name):
    x, formula = normal((7, 50_257), float32), FORMULAS[name]
    ids = np.random.default_rng(0).integers(0, 50_257, (7, 70))
    check(device, formula, [x, ids, normal(ids.shape)][: len(formula.rows)])


@any_device
def test_the_other_axes_broadcast(device):
    x, ids, teacher = operands(distillation)
    check(device, distillation, [x[0], ids, teacher[0]])
    check(device, distillation, [x[:, ::-1] if device.negative_strides else x, ids[0], teacher])


@every_library
def test_ids_may_be_a_list_or_on_the_host_or_of_any_integer_type(device):
    x, ids = operands(gather)
    for given in (ids.tolist(), ids.view(OnHost), device.put(ids.astype(np.uint8))):
        assert_same_bits(device.get(gather(device.put(x), given)), np.take_along_axis(x, ids, -1))
    assert gather([10, 20, 30], [2, 0]).tolist() == [30, 10]


@any_device
def test_gathered_integers_keep_digits_that_float32_lacks(device):
    best = ns.rowwise(lambda scores, documents: documents[ns.top_k(scores, 2)[1]])
    rows = np.array([[1, 5, 2, 4]], float32), np.array([[0, 2**24 + 3, 0, 2**40 + 1]])
    assert device.get(best(*map(device.put, rows))).tolist() == [[2**24 + 3, 2**40 + 1]]


@every_device
def test_an_index_outside_the_row_gives_nan(device):
    shifted = ns.rowwise(lambda x, ids: x[ids + 1])
    x, ids = device.put(normal((2, 4))), device.put(np.array([[0, 3, -2, 2**40], [0, 1, 2, -1]]))
    assert np.isnan(device.get(shifted(x, ids))).tolist() == [[0, 1, 1, 1], [0, 0, 0, 0]]
    dx, _ = device.get_all(shifted.backward(1.0, x, ids))
    assert np.isnan(dx[0]).all() and dx[1].tolist() == [1, 1, 1, 1]


@every_device
def test_repeated_ids_add_their_gradients_before_they_are_rounded(device):
    """The likeliest token's is `1 - p`, which two roundings to 16 bits would make 0."""
    x, ids = np.array([[9, 0, 1, 0]], bfloat16), np.array([[0, 0, 0, 0]])
    dy = device.put(np.full(ids.shape, 0.25, float32))
    dx = device.get(ns.log_probs.backward(dy, device.put(x), device.put(ids)))
    p = ns.softmax(x.astype(float64))
    assert dx.dtype == bfloat16
    np.testing.assert_allclose(dx.astype(float64), [[1, 0, 0, 0]] - p, 2**-8)


@every_real_device
def test_they_add_in_the_order_of_their_row(device):
    x, ids, dy = normal((50, 21)), np.arange(50 * 300).reshape(50, 300) % 3, normal((50, 300))
    right = np.zeros_like(x)
    np.add.at(right, (np.arange(50)[:, None], ids), dy)
    assert_same_bits(device.get(gather.backward(*map(device.put, (dy, x, ids)))[0]), right)


@every_real_device
def test_a_threshold_from_a_selection_keeps_exactly_k(device):
    kept = device.get(likeliest(device.put(normal((300, 3001)))))
    assert (np.count_nonzero(kept, axis=-1) == 3).all()


@every_real_device
def test_equal_logits_have_equal_probabilities_so_ties_go_by_id(device):
    x = np.round(normal((200, 1500))).clip(max=2)
    x[:, 700] = 5
    np.testing.assert_array_equal(device.get(router(device.put(x))[1]), router.reference(x)[1])


@any_device
def test_out(device):
    x, ids = operands(gather)
    out = device.put(poisoned((5, 3))), device.put(np.zeros((5, 3), np.int64))
    results = router(here := device.put(x), out=out)
    assert results[0] is out[0] and results[1] is out[1]
    for got, right in zip(out, router(here), strict=True):
        assert_same_bits(device.get(got), device.get(right))
    square, order = device.put(x[:, :6].copy()), ids % 6  # a gather in place
    gather(square, device.put(order), out=square)
    assert_same_bits(device.get(square), np.take_along_axis(x, order, -1))


@any_device
@pytest.mark.parametrize("shape", [(0, 7), (3, 0, 7)])
def test_an_empty_batch(device, shape):
    for formula in (distillation, router):
        rows = [device.put(row) for row in operands(formula, shape=shape)]
        results = as_tuple(formula(*rows))
        assert device.get(results[0]).shape[: len(shape) - 1] == shape[:-1]
        found = formula.backward(results if formula is router else results[0], *rows)
        assert device.get(as_tuple(found)[0]).shape == shape


@any_device
def test_no_ids(device):
    rows = [normal((2, 7)), np.zeros((2, 0), np.int64), normal((2, 0))]
    assert check(device, distillation, rows)[0].tolist() == [0, 0]


@on(GPU_CODE)
@thorough
def test_more_operands_than_a_short_stage_has_room_for(device):
    @ns.rowwise
    def mixture(a, b, c, d, e, f, g, ids):
        return np.log(sum(ns.softmax(z - np.mean(z)) for z in (a, b, c, d, e, f, g)))[ids]

    check(device, mixture, [*normal((7, 2, 9)), np.array([[0, 3, 3], [8, 1, 2]])])


X, IDS = operands(gather)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: gather(X, IDS + 20), ValueError, r"ids holds 2\d, but must lie in \[0, 21\)"),
        (lambda: gather(X, -IDS - 1), ValueError, "ids holds -"),
        (lambda: gather(X, IDS[:3]), ValueError, r"ids has shape \(3, 6\), but their other axes"),
        (lambda: gather(X, np.zeros(1025, int)), ValueError, "1025 ids, but may have up to 1024"),
        (lambda: distillation(X, IDS, X), ValueError, r"teacher has shape \(5, 21\)"),
        (lambda: gather(X, IDS, axis=None), ValueError, "needs one axis"),
        (lambda: gather(X, IDS, offsets=[0, 5]), ValueError, "offsets is given"),
        (lambda: gather(X, IDS, mask=IDS > 0), ValueError, r"mask has shape \(5, 6\)"),
        (lambda: gather(X, IDS, out=X.copy()), ValueError, r"must have shape \(5, 6\)"),
        (lambda: gather(x := X.copy(), IDS, out=x[:, 3:9]), ValueError, "out overlaps x"),
        (lambda: gather.backward(X, X, IDS), ValueError, r"dy has shape \(5, 21\)"),
        (lambda: router(X[:, :2]), ValueError, "k is 3, but must be at most 2"),
        (lambda: ns.rowwise(lambda x, ids, *, i: x[ids][i])(X, IDS, i=6), ValueError, r"\[0, 6\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


LOGITS, TOKENS = Phantom((64, 50_000), "bfloat16"), Phantom((64, 16), "int64")


@pytest.mark.parametrize(
    ("function", "arguments", "widths"),
    [
        (ns.top_k, (LOGITS, 16), [50_000]),
        (ns.top_log_probs, (LOGITS, 16), [50_000, 16]),
        (router, (LOGITS,), [50_000, 3]),
        (ns.log_probs, (LOGITS, TOKENS), [50_000, 16]),
        (distillation, (LOGITS, TOKENS, Phantom((64, 16))), [50_000, 16]),
        (ns.log_probs.backward, (Phantom((64, 16)), LOGITS, TOKENS), [16, 50_000, 16]),
    ],
)
def test_the_long_row_is_read_once(function, arguments, widths):
    assert [each.placed.job.columns for each in programs(function, *arguments)] == widths
