"""Softmax, log-softmax, their gradients and logsumexp: the numbers, at every shape."""

from itertools import pairwise

import numpy as np
import pytest
from cases import (
    ANY_AXIS,
    BACKWARD,
    FLOATS,
    FORWARD,
    FUSED,
    LOSSES,
    MASKED,
    ROW_WISE,
    arguments_for,
    assert_close,
    assert_same_bits,
    bfloat16,
    combinations,
    float16,
    float32,
    float64,
    inf,
    nan,
    normal,
)
from devices import (
    CPU,
    FORCED,
    GPU,
    GPU_CODE,
    STAGED,
    WARP,
    every_device,
    every_real_device,
    every_strategy,
    on,
)

import numbasoftmax as ns
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.gpu.runtime.phantom import programs

LOG_HALF = -0.6931471805599453
SIGMOID_1 = 0.7310585786300049

KNOWN_VALUES = {
    "plain": ("softmax", [1, 2], [1 - SIGMOID_1, SIGMOID_1]),
    "-inf is exactly 0": ("softmax", [-inf, 3, 3], [0, 0.5, 0.5]),
    "-inf stays -inf": ("log_softmax", [-inf, 3, 3], [-inf, LOG_HALF, LOG_HALF]),
    "accurate near 0": ("log_softmax", [20, 0], [-2.0611536e-9, -20]),
    "log-sum not rounded away": ("log_softmax", [1e8, 1e8], [LOG_HALF, LOG_HALF]),
    "no probabilities formed": ("log_softmax", [0, -1000], [0, -1000]),
    "whole range": ("softmax", [3e38, -3e38], [1, 0]),
    "NaN beside -inf": ("softmax", [-inf, nan], [nan, nan]),
    "logsumexp": ("logsumexp", [1000, 1000], 1000 - LOG_HALF),
    "logsumexp of NaN and inf": ("logsumexp", [inf, nan], nan),
    "logsumexp of inf": ("logsumexp", [inf, -inf, inf, 0], inf),
    "logsumexp of -inf": ("logsumexp", [-inf, -inf], -inf),
}


@every_device
@pytest.mark.parametrize("case", KNOWN_VALUES)
def test_known_values(device, case):
    name, x, expected = KNOWN_VALUES[case]
    assert_close(device.check(name, x=np.float32(x)), expected)


@on(*FORCED)
def test_forcing_a_strategy_takes_effect(device):
    [program] = programs(ns.softmax, normal((2, device.width)))
    assert program.plan.strategy == device.strategy


@every_strategy
@pytest.mark.parametrize("name", ROW_WISE)
def test_every_operation_in_every_strategy(device, name):
    device.check(name, **arguments_for(name, normal((device.size(5, 2), device.width))))


def check_pieces(device, name, width):
    """Each piece of a row has another maximum, and each option that leaves a trace in a summary."""
    x = normal((3, width)) + np.linspace([0, 4, 0], [4, 0, 0], width, dtype=float32).T
    options = {"label_smoothing": 0.1} if name in LOSSES else {}
    if name in MASKED:
        options = {"temperature": 0.7, "lengths": np.array([width, width - 1, width // 3])}
    device.check(name, **arguments_for(name, x, **options))


@on(CPU)
@combinations("name", ROW_WISE, quick=lambda name: name in ROW_WISE[::2])
def test_a_row_in_pieces_for_several_threads(device, name):
    check_pieces(device, name, 40_003)


SMALL_STEPS = {
    "parked, with no room for the last chunks": {"strategy": "parked", "steps": 2},
    "split, with several chunks to a part": {"strategy": "split", "steps": 2, "slack": 1},
}


@on(GPU_CODE, sanitize=True)
@combinations("steps name", SMALL_STEPS, ROW_WISE, quick=lambda _, name: name in ROW_WISE[::2])
def test_a_row_in_more_chunks_than_a_block_holds(device, steps, name):
    with forced(**SMALL_STEPS[steps], threads=32, vectors=1):
        check_pieces(device, name, 603)


@every_device
@combinations("name dtype", ROW_WISE, FLOATS[1:])
def test_every_operation_in_every_type(device, name, dtype):
    device.check(name, **arguments_for(name, normal((device.size(5, 2), device.width), dtype)))


@on(*FORCED, sanitize=True)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("softmax", bfloat16),
        ("cross_entropy_with_grad", bfloat16),
        ("softmax_dropout_backward", float16),
        ("log_softmax", float64),
    ],
    ids=str,
)
def test_every_type_in_every_strategy(device, name, dtype):
    device.check(name, **arguments_for(name, normal((device.size(5, 2), device.width), dtype)))


@every_device
@combinations("source dtype", FLOATS, FLOATS[::-1])
def test_dtype_sets_the_type_of_the_result(device, source, dtype):
    device.check("softmax", x=normal((3, 75), source), dtype=dtype)


@every_device
@combinations("name dtype", FORWARD + BACKWARD, FLOATS, quick=lambda _, dtype: dtype == float32)
def test_logits_that_span_50(device, name, dtype):
    x = np.random.default_rng(0).uniform(-20, 30, device.size((64, 523), (2, 75)))
    x[0] = np.linspace(-20, -10, x.shape[1])
    x[0, 7] = 30
    device.check(name, **arguments_for(name, x.astype(dtype)))


def widths_around_thresholds(low, high):
    """Both sides of every power of two, and of one and a half times it."""
    edges = [edge for k in range(low, high) for edge in (2**k, 3 * 2**k // 2)]
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)} - {0})


# Short bands, so that parallel workers share the compiling evenly.
WIDTHS = {f"to {2**high}": (low, high) for low, high in pairwise([0, 4, 6, 8, 10, 13, 16, 20])}


@every_real_device
@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("softmax", float32),
        pytest.param("log_softmax", float16, marks=pytest.mark.thorough),
        pytest.param("softmax_backward", float64, marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_widths_on_both_sides_of_every_threshold(device, name, dtype, widths):
    for width in widths_around_thresholds(*WIDTHS[widths]):
        x = normal((3, width), dtype)
        x[0], x[1, 0], x[2, -1] = 0, 12, 12  # an end that is skipped or read twice must show
        device.check(name, **arguments_for(name, x))


@on(*GPU)
@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(
    ("name", "dtype"), [("softmax", bfloat16), ("softmax_backward", float32)], ids=str
)
def test_every_tile_size_with_rows_enough_to_fill_a_gpu(device, name, dtype, widths):
    """A few rows are spread thinly over many threads, so only many reach the large tiles."""
    for width in widths_around_thresholds(*WIDTHS[widths]):
        if width % 4 != 3:
            device.check(name, **arguments_for(name, normal((2**20 // width + 2, width), dtype)))


@on(WARP, sanitize=True)
@pytest.mark.parametrize("width", [1, 2, 3, 8, 10, 31, 33, 128, 197])
def test_short_rows_in_numbers_that_leave_a_block_part_full(device, width):
    device.check("softmax", x=normal((device.size(1031, 700 // width + 2), width)))


@on(WARP, sanitize=True)
@combinations("name width", ROW_WISE, (6, 12))
def test_short_rows_in_vectors_narrower_than_16_bytes(device, name, width):
    options = {"mask": normal((37, width), seed=5) > -2} if name in MASKED else {}
    device.check(name, **arguments_for(name, normal((37, width), bfloat16), **options))


@on(CPU, WARP, sanitize=True)
@combinations("name rows", FORWARD + BACKWARD, (260, 262, 263))
def test_rows_of_one_column_stay_apart(device, name, rows):
    """A vector holds four, two or one of them, as their number allows."""
    x = normal((rows, 1), float16)
    x[[1, 6, -1], 0] = nan, inf, -inf
    device.check(name, **arguments_for(name, x))


@on(GPU_CODE, sanitize=True)
@pytest.mark.parametrize("width", [1, 5, 30])
def test_a_block_stages_rows_for_several_turns(device, width):
    with forced(strategy="staged", steps=3):
        device.check("softmax", x=normal((2001 // width + 2, width), bfloat16))


@on(CPU, *GPU, sanitize=True)
@combinations(
    "name shape",
    ("softmax", "log_softmax_backward", "cross_entropy_with_grad"),
    [(300, 4099), (20011, 10), (140, 50257), (1, 2**21 + 3)],
)
def test_enough_work_to_fill_the_device(device, name, shape):
    device.check(name, **arguments_for(name, normal(shape)))


@every_strategy
@pytest.mark.parametrize("name", [*FORWARD, "logsumexp"])
def test_a_row_with_nan_or_inf_is_nan_and_spares_the_others(device, name):
    x = normal((6, device.width))
    x[0, 2], x[1, -1], x[3, 20], x[4], x[5], x[5, -5] = nan, nan, inf, -inf, -inf, nan
    result = device.check(name, x=x)
    assert np.isfinite(result[2]).all()
    assert not np.isfinite(result[[0, 1, 3, 4, 5]]).any()


@every_strategy
@pytest.mark.parametrize("width", [523, 100_000])
def test_threads_that_see_only_minus_inf(device, width):
    if width > device.size(width, 1000):
        pytest.skip("too wide to simulate")
    x = np.full((3, width), -inf, float32)
    x[[0, 1, 2], [0, width // 2, -1]] = 10
    assert_close(device.run("softmax", x=x), x == 10)


@every_strategy
@combinations("dtype", FLOATS, quick=lambda dtype: dtype == float32)
def test_no_finite_number_stands_in_for_minus_inf(device, dtype):
    lowest = np.nextafter(dtype.type(-inf), dtype.type(0))
    levels = np.maximum([[-1e5], [-1e30], [float(lowest)]], float(lowest))
    device.check("softmax", x=(levels + normal((3, device.width), float64)).astype(dtype))


@every_real_device
@combinations("name dtype", ("softmax", "logsumexp"), FLOATS[::2])
def test_long_sums_do_not_drift(device, name, dtype):
    assert_close(device.run("softmax", x=np.zeros(70_000, dtype)), np.full(70_000, 1 / 70_000))
    x = np.zeros(2**22 + 1, dtype)
    x[0] = 0.1  # so that the terms are not whole numbers
    device.check(name, x=x)


@on(CPU, *GPU, *FORCED if GPU else [])
def test_the_same_call_gives_the_same_bits(device):
    x = device.put(normal((2048, device.width if device.strategy else 4096)))
    first = device.get(ns.softmax(x))
    for _ in range(30):
        assert_same_bits(device.get(ns.softmax(x)), first)


AXES = {
    "first": ((37, 12), 0),
    "middle": ((2, 21, 9), 1),
    "middle, two columns": ((2, 67, 2), -2),
    "last two": ((3, 5, 15), (1, 2)),
    "first two": ((3, 5, 7), (1, 0)),
    "apart": ((3, 5, 7), (0, 2)),
    "everything": ((3, 5, 5), None),
    "of size one": ((3, 1, 7), 1),
    "none at all": ((3, 5), ()),
}


@every_device
@combinations("axes name", AXES, ANY_AXIS)
def test_any_axis(device, axes, name):
    shape, axis = AXES[axes]
    device.check(name, **arguments_for(name, normal(shape), axis=axis))


@every_strategy
def test_columns_with_nan_and_inf(device):
    x = normal((2, device.size(523, 37), 6))
    x[0, 2, 0], x[0, -1, 1], x[0, 5, 2], x[1, :, 3], x[1, 1:, 4] = nan, nan, inf, -inf, -inf
    device.check("softmax", x=x, axis=1)


INTERLEAVED = {
    9: ("softmax", bfloat16),
    3: ("log_softmax", float64),
    6: ("softmax_backward", float32),
    2: ("log_softmax_backward", float16),
    21: ("logsumexp", bfloat16),
}
TEAMS = {"one team": {}, "cluster": {"blocks": 2}, "split": {"steps": 2, "vectors": 1}}


@on(GPU_CODE, sanitize=True)
@combinations("rows teams", INTERLEAVED, TEAMS)
def test_a_few_rows_that_interleave(device, rows, teams):
    """Each set of them starts at another place within a vector, and ends where it must show."""
    name, dtype = INTERLEAVED[rows]
    x = normal((device.size(9, 3), device.size(4099, 1300) // rows | 1, rows), dtype)
    x[0, 0], x[1, -1], x[2, :2, 0], x[2, -1, 1], x[1, 5, 1] = 9, 9, -inf, -inf, nan
    with forced(strategy="interleaved", **TEAMS[teams]):
        [program] = programs(ns.softmax, x, axis=1)
        device.check(name, **arguments_for(name, x, axis=1))
    assert (program.plan.strategy, program.plan.interleaved_rows) == ("interleaved", rows)


@on(GPU_CODE, sanitize=True)
@pytest.mark.parametrize("teams", TEAMS)
def test_interleaved_rows_with_a_mask_and_a_temperature_for_each_set(device, teams):
    x, mask = normal((3, 301, 5)), normal((3, 301, 5), seed=1) > -1
    mask[1, :, 2], temperature = False, np.array([0.5, 2, 0], float32).reshape(3, 1, 1)
    options = {"axis": 1, "mask": mask, "temperature": temperature}
    with forced(strategy="interleaved", **TEAMS[teams]):
        [program] = programs(ns.log_softmax, x, **options)
        device.check("log_softmax", x=x, **options)
    assert program.plan.strategy == "interleaved"


@on(STAGED, sanitize=True)
@pytest.mark.parametrize(
    ("name", "dtype", "columns"),
    [
        ("softmax", bfloat16, 70),
        ("log_softmax", float32, 3),
        ("softmax_backward", float16, 21),
        ("log_softmax_backward", float64, 5),
        (LOSSES[1], float32, 21),
    ],
    ids=str,
)
def test_rows_side_by_side_at_an_odd_pitch(device, name, dtype, columns):
    """The last block of each image gets fewer rows than a vector holds."""
    x = normal((2, columns, 257), dtype)
    if name in LOSSES:  # its classes come last, and lie apart in memory
        arguments = arguments_for(name, x.swapaxes(1, 2))
        device.check(name, **arguments, out=np.full_like(x, nan).swapaxes(1, 2))
    else:
        device.check(name, **arguments_for(name, x, axis=1))


@every_real_device
@combinations(
    "shape name dtype",
    [
        (70_000, 2, 2),
        (2, 2, 70_000),
        (1, 70_000, 8),
        (2, 430_001, 5),
        (3, 1000, 260),
        (4, 21, 4096),
    ],
    ("softmax", "log_softmax_backward"),
    FLOATS[:2],
    quick=lambda _, name, dtype: (name, dtype) == ("softmax", float32),
)
def test_many_or_long_columns(device, shape, name, dtype):
    device.check(name, **arguments_for(name, normal(shape, dtype), axis=1))


@every_device
@pytest.mark.parametrize("axis", [-1, (1, 2), None])
def test_logsumexp_keepdims(device, axis):
    device.check("logsumexp", x=normal((2, 3, 25)), axis=axis, keepdims=True)


@every_device
@combinations("name", FORWARD + BACKWARD + FUSED, quick=lambda name: name not in FUSED)
def test_temperature_as_a_number(device, name):
    for temperature in (0.7, 30):
        device.check(name, **arguments_for(name, normal((2, 75)), temperature=temperature))


TIES = np.float32([[1, 3, 3, -inf], [1e10, 0, 0, 0], [-3e38, 3e38, 0, 0]])


@every_device
@pytest.mark.parametrize("temperature", [0, 1e-300, 1e-44, 1e-38, 1e-30, 1e-3])
def test_at_and_near_temperature_0_the_maxima_share_the_mass(device, temperature):
    y = device.run("softmax", x=TIES, temperature=temperature)
    assert_close(y, [[0, 0.5, 0.5, 0], [1, 0, 0, 0], [0, 1, 0, 0]])


@every_device
def test_at_temperature_0_the_rest_have_log_minus_inf(device):
    y = device.check("log_softmax", x=TIES, temperature=0)
    assert_close(y[0], [-inf, LOG_HALF, LOG_HALF, -inf])


@every_device
@pytest.mark.parametrize("name", BACKWARD)
def test_at_temperature_0_the_gradient_is_0(device, name):
    assert not device.check(name, **arguments_for(name, TIES, temperature=0)).any()


@every_device
def test_the_maximum_is_subtracted_before_scaling(device):
    assert_close(device.run("softmax", x=np.float32([1e10, 0]), temperature=0.7), [1, 0])
    device.check("softmax", x=1e6 + normal((2, 75)), temperature=0.7)


@every_device
def test_a_huge_temperature_keeps_minus_inf_at_0(device):
    y = device.run("softmax", x=np.float32([1, -inf, 2]), temperature=1e300)
    assert_close(y, [0.5, 0, 0.5])


@every_strategy
@combinations("name", FORWARD + BACKWARD[:1], quick=lambda name: name == "softmax")
def test_a_temperature_for_each_row(device, name):
    x = normal((3, device.width))
    x[1, [0, -1]] = 20
    device.check(name, **arguments_for(name, x, temperature=np.float32([[0.5], [0], [3]])))


@every_device
@combinations("axis dtype", [0, 1], [float32, float64])
def test_temperatures_broadcast_over_the_other_axes(device, axis, dtype):
    temperature = np.linspace(0.5, 2, 5).astype(dtype)
    device.check("softmax", x=normal((3, 4, 5)), axis=axis, temperature=temperature)


@on(GPU_CODE)
@pytest.mark.parametrize("name", FORWARD + BACKWARD)
def test_a_bad_temperature_on_a_gpu_gives_a_row_of_nan(device, name):
    temperature = np.float32([[-1], [nan], [inf], [2]])
    arguments = arguments_for(name, normal((4, 75))) | {"temperature": temperature}
    result = device.check(name, **arguments)
    assert np.isnan(result[:3]).all()


@on(GPU_CODE)
def test_temperature_0_beside_a_bias_on_a_gpu_gives_a_row_of_nan(device):
    options = {"temperature": np.float32([[0], [2]]), "bias": normal(75, seed=3)}
    assert np.isnan(device.check("softmax", x=normal((2, 75)), **options)[0]).all()


@every_strategy
@combinations("name", BACKWARD, quick=lambda name: name == "softmax_backward")
def test_accumulate_adds_to_out(device, name):
    x = normal((2, device.width))
    device.check(name, **arguments_for(name, x), out=normal(x.shape, seed=3), accumulate=True)


@every_device
@combinations("name", BACKWARD, quick=lambda name: name == "softmax_backward")
def test_a_gradient_has_the_type_of_y(device, name):
    arguments = arguments_for(name, normal((2, 75), bfloat16)) | {"dy": normal((2, 75), seed=3)}
    assert device.check(name, **arguments, out=None).dtype == bfloat16
