"""The planner, as a table and over random shapes and cards; and launch shapes that only large
inputs reach, forced onto small ones.
"""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from cases import LOSSES, WRITES_OUT, arguments_for, assert_right, combinations, normal
from devices import FORCED, GPU_CODE, on

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.planning import access
from numbasoftmax.gpu.planning.plan import H100, STRATEGIES, Card, forced
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.job import FLOATS

CARDS = [Card((7, 5), 40), Card((8, 0), 108), Card((8, 9), 128), H100, Card((12, 0), 170)]


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "strategy"),
    [
        ((2**22, 3), -1, "float32", "staged"),
        ((2**18, 3), -1, "float32", "warp"),
        ((2**20, 8), -1, "float32", "warp"),
        ((2**16, 1024), -1, "float32", "warp"),
        ((2**14, 4096), -1, "bfloat16", "block"),
        ((2048, 50257), -1, "bfloat16", "cluster"),
        ((1, 128256), -1, "float32", "cluster"),
        ((128, 2**19 + 12), -1, "float32", "parked"),
        ((128, 2**20), -1, "float32", "parked"),
        ((128, 2**23), -1, "float32", "split"),
        ((1, 2**20), -1, "float32", "split"),
        ((24, 21, 512, 512), 1, "float32", "block"),
        ((24, 21, 513, 513), 1, "float32", "warp"),
        ((16, 150, 257, 257), 1, "float32", "staged"),
        ((8, 1855088, 9), 1, "float32", "interleaved"),
        ((3600, 4001, 9), 1, "bfloat16", "interleaved"),
        ((1024, 65536, 2), 1, "float32", "cluster"),
        ((8, 1855088, 33), 1, "float32", "split"),
        ((65536, 2048), 0, "float32", "split"),
    ],
)
def test_the_strategy_for_a_shape(shape, axis, dtype, strategy):
    [program] = programs(ns.softmax, Phantom(shape, dtype), axis)
    assert program.plan.strategy == strategy


@pytest.mark.parametrize(
    ("card", "kilobytes", "cluster"),
    [
        (Card((7, 5), 40), 64, 1),
        (Card((8, 0), 108), 163, 1),
        (Card((8, 9), 128), 99, 1),
        (H100, 227, 16),
        (Card((9, 0), 60), 227, 8),
        (Card((9, 0), 132, largest_cluster=4), 227, 4),
        (Card((10, 0), 148), 227, 16),
        (Card((12, 0), 170), 99, 8),
    ],
)
def test_the_facts_of_a_card(card, kilobytes, cluster):
    assert (card.shared, card.cluster) == (kilobytes * 1024, cluster)


@pytest.mark.parametrize(
    ("function", "shape", "options", "strategy"),
    [
        (ns.logsumexp, (4096, 128256), {}, "streamed"),
        (ns.logsumexp, (64, 128256), {}, "cluster"),
        (ns.logsumexp, (1, 2**22), {}, "split"),
        (ns.logsumexp, (16, 4096, 4095), {"axis": 1}, "streamed"),
        (ns.logsumexp, (1, 65536, 1023), {"axis": 1}, "split"),
        (ns.entropy, (4096, 1024), {}, "warp"),
        (ns.sample, (64, 128256), {"top_k": 50, "seed": 1}, "streamed"),
        (ns.rowwise(lambda x: x / np.sum(abs(x - np.mean(x)))), (4096, 32000), {}, "parked"),
        (ns.rowwise(lambda x: np.sum(ns.softmax(x) > 0.01)), (4096, 151936), {}, "streamed"),
        (ns.rowwise(lambda x: np.sum(ns.softmax(x) > 0.01)), (64, 151936), {}, "cluster"),
        (ns.dropout, (4096, 4096), {"p": 0.1, "seed": 1}, "pointwise"),
        (ns.sequence_softmax, (10**6,), {"offsets": Phantom((999,), "int64")}, "segments"),
        (ns.rowwise(lambda x: np.max(x)), (10**6,), {"offsets": Phantom((9,), "int64")}, "ragged"),
    ],
)
def test_the_strategy_for_an_operation(function, shape, options, strategy):
    [program] = programs(function, Phantom(shape, "bfloat16"), **options)
    assert program.plan.strategy == strategy


def test_a_large_tile_for_a_list_whose_formula_has_no_round():
    with forced(threads=128, vectors=8):
        program, *_ = programs(ns.top_k, Phantom((4096, 8192), "bfloat16"), 8)
    assert (program.plan.threads, program.plan.vectors) == (128, 8)


@pytest.mark.parametrize(
    ("shape", "axis"), [((8192, 33000), -1), ((24, 21, 513, 513), 1), ((2048, 20001, 3), 1)]
)
def test_a_fork_gets_the_plan_and_the_settings_of_its_original(shape, axis):
    [original] = programs(ns.softmax, Phantom(shape), axis)
    with forced(edits=(("load_logits", lambda params, slice: None),)):
        [fork] = programs(ns.softmax, Phantom(shape), axis)
    assert fork.plan == original.plan
    assert fork.launches[0].kernel.settings == original.launches[0].kernel.settings


@pytest.mark.parametrize("strategy", [None, *STRATEGIES, "interleaved"])
def test_every_plan_holds_its_row_and_fits_its_card(strategy):
    draw = random.Random(strategy)
    for _ in range(500):
        outer, width, inner = (round(2 ** draw.uniform(0, top)) for top in (12, 22, 8))
        shape = (outer, width, draw.choice((1, inner)))
        x, card = Phantom(shape, draw.choice(FLOATS)), draw.choice(CARDS)
        function, *args = draw.choice(
            [(ns.softmax, x), (ns.logsumexp, x), (ns.softmax_backward, x, x)]
        )
        if np.prod(shape) > 2**34:
            continue
        with forced(strategy=strategy):
            [program] = programs(function, *args, axis=1, card=card)
        plan, [launch] = program.plan, program.launches
        sizes = dict(launch.kernel.settings)
        fixed = sizes["WARP_SLOTS"] * (sizes["WARPS"] > 1) + sizes["MAILBOX_ROOM"]
        fixed += sizes["TABLE_BYTES"]
        assert plan.block_size in (32, 64, 128, 256, 512, 1024), (shape, plan)
        assert plan.blocks <= (card.sms // 2 if plan.cooperative else card.cluster)
        assert fixed <= 48 * 1024
        assert not launch.shared or launch.shared + fixed <= card.shared
        if not plan.slack and plan.strategy not in ("parked", "streamed"):  # those go by chunks
            vectors = (plan.interleaved_rows or 1) * width // plan.width
            assert (plan.loaders or plan.threads) * plan.blocks * plan.vectors >= vectors


@pytest.mark.parametrize(
    ("batch", "dtype", "masked"),
    [((1, 12), "float32", False), ((32, 32), "bfloat16", False), ((4, 8), "float16", True)],
)
def test_a_growing_width_needs_few_kernels(batch, dtype, masked):
    kernels = set()
    for width in range(2 if masked else 1, 2049):
        mask = {"mask": Phantom((batch[0], 1, width), "bool")} if masked else {}
        [program] = programs(ns.softmax, Phantom((*batch, width), dtype), **mask)
        kernels.add(program.launches[0].kernel)
    assert len(kernels) <= 6


def test_kernels_that_differ_only_in_their_divisors_are_not_equal():
    def kernel(rows):
        x, mask = Phantom((rows, 1024, 128), "float16"), Phantom((rows, 1, 128), "bool")
        return programs(ns.softmax, x, mask=mask)[0].launches[0].kernel

    assert kernel(2**21).settings == kernel(2**19).settings
    assert kernel(2**21) != kernel(2**19) == kernel(2**18)


@pytest.mark.parametrize("heads", [(), (3,), (8,), (100,)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_sequences_need_little_scratch(heads, dtype):
    x = Phantom((10**6, *heads), dtype)
    [program] = programs(ns.sequence_softmax, x, Phantom((10**5,), "int64"))
    assert program.scratch < 0.05 * np.prod(x.shape) * np.dtype(dtype).itemsize


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"strategy": "quick"}, "must be one of"),
        ({"threads": 48}, "power of two"),
        ({"vectors": 0}, "must lie in"),
        ({"threads": 32, "vectors": 1, "blocks": 1}, "cannot hold"),
        ({"threads": 32, "blocks": 256}, "cannot be launched"),
    ],
)
def test_overrides_that_cannot_be_met(overrides, message):
    with pytest.raises(ValueError, match=message), forced(**overrides):
        programs(ns.softmax, Phantom((8, 4096)))


@on(GPU_CODE, sanitize=True)
@combinations("heads borders_a_warp", [(), (3,)], [4, 1])
def test_sequences_over_many_stretches(device, heads, borders_a_warp):
    """Both sides of the length at which `link_kernel` takes over."""
    stretch = 32 // (4 if heads else 1)
    lengths = [5, 16 * stretch, 3, 17 * stretch, 0, stretch - 8, stretch, 35 * stretch + 1, 2]
    offsets = np.cumsum([0, *lengths])
    x = np.random.default_rng(0).normal(0, 3, (offsets[-1], *heads)).astype(np.float32)
    with forced(block_size=32, vectors=1, steps=borders_a_warp):  # strided: an element a thread
        device.check("sequence_softmax", x=np.repeat(x, 2, axis=0)[::2], offsets=offsets)


@on(*FORCED)
def test_the_manuals_new_operation(device):
    manual = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text()
    names = {"__name__": "manual"}
    exec(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1], names)
    x = np.random.default_rng(0).normal(0, 3, (9, device.width)).astype(np.float32)
    got = device.get(names["collision"](device.put(x)))
    np.testing.assert_allclose(got, (reference.softmax(x) ** 2).sum(-1), rtol=1e-5)


@on(GPU_CODE, sanitize=True)
@combinations("name threads", ("softmax_dropout", "softmax_dropout_backward"), (8, 64))
def test_rows_on_both_sides_of_the_length_that_half_a_tile_holds(device, name, threads):
    half = 2 * 4 * threads
    lengths = np.repeat([0, half - 1, half, half + 1, half + 4, 2 * half - 1], 4)
    x = normal((len(lengths), 2 * half - 1))
    arguments = arguments_for(name, x, lengths=lengths)
    with forced(threads=threads, vectors=4, block_size=64):
        assert dict(programs(getattr(ns, name), **arguments)[0].launches[0].kernel.settings)[
            "HALVES"
        ]
        device.check(name, **arguments)


@on(GPU_CODE, sanitize=True)
@combinations("blocks name", (3, 7), ("cross_entropy_with_grad", "log_softmax"))
def test_a_cluster_of_any_size(device, blocks, name):
    x = normal((5, blocks * 32 * 8 - 3))
    x[0, -1], x[1, 0], x[2, x.shape[1] // 2] = 12, 12, 12
    with forced(threads=32, blocks=blocks):
        assert programs(ns.softmax, x)[0].plan.blocks == blocks
        device.check(name, **arguments_for(name, x))


@on(GPU_CODE, sanitize=True)
def test_rows_that_share_a_bias_are_taken_together(device, monkeypatch):
    monkeypatch.setattr(access, "REUSE_DISTANCE", 0)
    x, bias = normal((3, 2, 5, 131)), normal((2, 5, 131), seed=1)
    options = {
        "bias": bias,
        "causal": "bottom_right",
        "temperature": np.arange(1, 4.0).reshape(3, 1, 1, 1),
    }
    params = programs(ns.softmax, x, **options)[0].launches[0].params
    assert (params.sizes[-1].size, params.bias.batch[-1]) == (3, 0)
    device.check("softmax_dropout", **arguments_for("softmax_dropout", x, **options))


@on(GPU_CODE, sanitize=True)
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "strategy"),
    [
        ("softmax", (2, 5, 701), "float32", "warp"),
        ("log_softmax_backward", (2, 12, 301), "float32", "warp"),
        ("cross_entropy_with_grad", (2, 7, 601), "float16", "warp"),
        ("log_softmax", (2, 40, 301), "float32", "staged"),
        ("softmax_backward", (3, 35, 129), "float32", "staged"),
    ],
    ids=str,
)
def test_rows_side_by_side_off_the_grid_of_sectors(
    device, name, shape, dtype, strategy, monkeypatch
):
    """Into a new array, and in place."""
    monkeypatch.setattr(access, "MIN_ELEMENTS_FOR_SEAMS", 0)
    x = normal(shape, dtype)
    if name in LOSSES:  # its classes come last, and lie apart in memory
        arguments = arguments_for(name, x.swapaxes(1, 2))
    else:
        arguments = arguments_for(name, x, axis=1)
    with forced(strategy=strategy):
        plans = [program.plan for program in programs(getattr(ns, name), **arguments)]
        assert any(plan.seams or plan.strategy == "staged" for plan in plans)
        new = device.get_all(getattr(ns, name)(**device.put_all(arguments)))
        assert_right(name, arguments, new)
        device.check(name, **arguments, out=arguments[WRITES_OUT[name]])


@on(GPU_CODE, sanitize=True)
@pytest.mark.parametrize(
    ("inner", "start", "dtype", "width"),
    [(24, 0, "float32", 4), (24, 0, "bfloat16", 8), (24, 2, "float16", 2), (23, 0, "float32", 1)],
)
def test_a_row_over_several_axes_has_vectors_that_fit_the_last(device, inner, start, dtype, width):
    x, bias = normal((5, 3, 32), dtype)[..., start : start + inner], normal((inner + 1,), dtype)[1:]
    [program] = programs(ns.logsumexp, x, (0, 2))
    assert program.plan.width == width
    device.check("logsumexp", x=x, axis=(0, 2))
    device.check("softmax", x=x, axis=(0, 2), mask=normal((5, 1, inner)) > -1)
    device.check("softmax", x=np.ascontiguousarray(x), axis=None, bias=bias)


@on(GPU_CODE, sanitize=True)
@pytest.mark.parametrize(("columns", "dtype"), [(261, "float32"), (515, "float16")])
def test_a_block_streams_through_several_sets_of_rows_side_by_side(device, columns, dtype):
    x = normal((device.size(600, 3), columns, 45), dtype)
    [program] = programs(ns.logsumexp, Phantom((600, columns, 45), dtype), 1)
    assert (program.plan.strategy, program.plan.rows_per_block) == ("streamed", 4)
    device.check("logsumexp", x=x, axis=1)


@on(GPU_CODE, sanitize=True)
@combinations(
    "name transposed columns dtype strategy",
    ("softmax", "log_softmax_backward", "cross_entropy_with_grad", "softmax_dropout"),
    ("input", "out"),
    (72, 77),
    ("float32", "bfloat16"),
    ("block", "cluster", "split", "streamed"),
)
def test_operands_that_are_dense_along_different_axes(
    device, name, transposed, columns, dtype, strategy
):
    x = normal((19, columns), dtype)
    options = {} if name in LOSSES else {"lengths": np.arange(19) * 4}
    arguments = arguments_for(name, x, **options if columns == 77 and dtype == "float32" else {})
    arguments["out"] = np.empty_like(x)
    changed = "out" if transposed == "out" else WRITES_OUT[name]
    arguments[changed] = np.asfortranarray(arguments[changed])
    with forced(strategy=strategy):
        plans = [program.plan for program in programs(getattr(ns, name), **arguments)]
        assert any(plan.across == 16 for plan in plans)
        device.check(name, **arguments)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "options", "strategy", "threads"),
    [
        (ns.logsumexp, (2**20, 24), "bfloat16", {}, "warp", 1),
        (ns.logsumexp, (2**20, 73), "bfloat16", {}, "warp", 2),
        (ns.logsumexp, (2**20, 47), "float32", {}, "warp", 4),
        (ns.log_softmax, (2**16, 1100), "bfloat16", {}, "warp", 32),
        (ns.top_k, (8192, 12288), "bfloat16", {"k": 32}, "streamed", 64),
        (ns.top_k, (64, 12288), "bfloat16", {"k": 32}, "block", 512),
    ],
)
def test_many_rows_get_few_threads_each(function, shape, dtype, options, strategy, threads):
    program, *_ = programs(function, Phantom(shape, dtype), **options)
    assert (program.plan.strategy, program.plan.threads) == (strategy, threads)


def test_a_sampler_draws_four_random_words_at_once_at_any_width():
    [program] = programs(ns.sample, Phantom((512, 50257), "bfloat16"), seed=1)
    assert dict(program.launches[0].kernel.settings)["ALIGNED_INDEX"]
