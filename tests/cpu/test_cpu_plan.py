"""Which kernel the CPU takes for a shape, and that those for large shapes are right."""

import numpy as np
import pytest
import torch
from cases import (
    arguments_for,
    assert_right,
    bfloat16,
    coin_flips,
    combinations,
    float32,
    normal,
    poisoned,
    shifted,
)
from devices import CPU

import numbasoftmax as ns
from numbasoftmax.cpu.compiling.machine import Machine
from numbasoftmax.cpu.planning import plan as planning
from numbasoftmax.cpu.planning.plan import plan
from numbasoftmax.cpu.runtime import launch
from numbasoftmax.cpu.runtime.launch import statistics_bytes
from numbasoftmax.ops import dispatch

AVX2 = Machine("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+f16c,+fma")
AVX512 = AVX2._replace(name="skylake-avx512", features=AVX2.features + ",+avx512f,+avx512bw")
TRAITS = {"long", "overlapped", "streams", "parks", "staged"}


class Planned(Exception):
    """Carries a job out of a call, in place of compiling it."""


def job_of(function, *arguments, **options):
    def stop(launcher, job, *_):
        raise Planned(job)

    dispatch.forget_plans()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Planned) as planned:
        patch.setattr(launch, "add_launch", stop)
        function(*arguments, **options)
    return planned.value.args[0]


def softmax_job(shape, axis=-1, dtype=float32):
    return job_of(ns.softmax, np.empty(shape, dtype), axis, out=np.empty(shape, dtype))


def traits(spec):
    return {name for name in TRAITS if getattr(spec, name)}


@pytest.mark.parametrize(
    ("shape", "axis", "strategy", "layout", "expected"),
    [
        ((4, 3), -1, "rows", "rows", ""),
        ((65536, 1), -1, "columns", "columns", "staged"),
        ((65536, 3), -1, "packed", "packed", "staged"),
        ((65536, 10), -1, "rows", "rows", ""),
        ((4096, 197), -1, "rows", "rows", "long"),
        ((16384, 512), -1, "rows", "rows", "long overlapped streams"),
        ((256, 2048), -1, "rows", "rows", "long overlapped"),
        ((512, 50257), -1, "rows", "rows", "long overlapped streams"),
        ((64, 262144), -1, "rows", "rows", "long overlapped streams"),
        ((8, 128256), -1, "split", "rows", "long parks"),
        ((1, 128256), -1, "split", "rows", "long parks"),
        ((1, 2**24), -1, "split", "rows", "long streams"),
        ((8, 21, 65536), 1, "columns", "columns", "staged"),
        ((64, 1000, 2), 1, "interleaved", "interleaved", "staged"),
        ((1000, 2), 0, "interleaved", "interleaved", "staged"),
        ((65536, 2, 3), 1, "columns", "columns", "staged"),
        ((65536, 2048), 0, "split", "columns", "staged"),
    ],
)
@pytest.mark.parametrize("machine", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_the_plan_for_a_shape(machine, shape, axis, strategy, layout, expected):
    chosen = plan(softmax_job(shape, axis), machine)
    assert (chosen.strategy, chosen.spec.layout.name) == (strategy, layout)
    assert traits(chosen.spec) == set(expected.split())


@pytest.mark.parametrize(("rows", "most"), [(1, 3), (16, 5), (1000, 12)])
@pytest.mark.parametrize("machine", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_a_growing_width_needs_few_kernels(machine, rows, most):
    assert len({plan(softmax_job((rows, w)), machine).spec for w in range(2, 1200)}) <= most


@pytest.mark.parametrize("heads", [1, 2, 3, 8, 9, 64])
@pytest.mark.parametrize("machine", [AVX2, AVX512], ids=["avx2", "avx512"])
def test_the_scratch_for_sequences_is_under_5_percent(machine, heads):
    x = np.empty((100_000, heads), bfloat16)
    chosen = plan(job_of(ns.sequence_softmax, x, np.array([0, 7, len(x)])), machine)
    assert 0 < statistics_bytes(chosen) < 0.05 * x.nbytes


@pytest.fixture
def specs(monkeypatch):
    """The specs that a test's calls are planned with. Small results are streamed too."""
    add_launch, planned = launch.add_launch, []

    def spy(launcher, job, *rest):
        planned.append(plan(job).spec)
        add_launch(launcher, job, *rest)

    monkeypatch.setattr(planning, "STREAM_FROM", 1 << 16)
    monkeypatch.setattr(launch, "add_launch", spy)
    dispatch.forget_plans()
    yield planned
    dispatch.forget_plans()


WIDE = (37, 1101)
OPTIONS = {
    "plain": {},
    "mask": {"mask": coin_flips(WIDE), "temperature": np.linspace(0, 2, 37)[:, None]},
    "lengths": {"lengths": np.linspace(0, 1101, 37).astype(int)},
}


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("softmax", float32, "plain"),
        ("softmax", bfloat16, "mask"),
        ("softmax_backward", float32, "plain"),
        ("log_softmax", float32, "lengths"),
        ("softmax_dropout", float32, "lengths"),
    ],
)
def test_wide_rows_are_streamed_to_any_alignment_and_in_place(specs, name, dtype, options):
    arguments = arguments_for(name, normal(WIDE, dtype), **OPTIONS[options])
    for out in (shifted(poisoned(WIDE, dtype), 3), arguments.get("x", arguments.get("dy"))):
        CPU.check(name, **arguments, out=out)
    assert {(spec.streams, spec.overlapped) for spec in specs} == {(True, "dropout" not in name)}


def test_the_bits_do_not_depend_on_where_out_lies(specs):
    x = normal(WIDE)
    results = {ns.softmax(x, out=shifted(poisoned(WIDE), by)).tobytes() for by in range(17)}
    assert len(results) == 1 and specs[0].streams


def test_a_tensor_that_starts_between_elements_is_not_streamed_to(specs):
    x = normal(WIDE)
    out = torch.frombuffer(bytearray(x.nbytes + 1), dtype=torch.float32, offset=1).view(WIDE)
    ns.softmax(torch.from_numpy(x), out=out)
    assert specs[0].streams
    assert_right("softmax", {"x": x}, out.numpy())


@pytest.mark.parametrize(("shape", "axis"), [((5, 70_001), -1), ((5000, 37), 0)])
def test_parked_pieces_with_far_apart_peaks(specs, shape, axis):
    x = normal(shape)
    rows = np.moveaxis(x, axis, -1)
    rows[0] += np.linspace(0, 30, shape[axis], dtype=float32)
    rows[1, :-3], rows[2, -1], rows[3] = -np.inf, np.nan, -np.inf
    CPU.check("softmax", x=x, axis=axis, out=x)
    assert specs[0].parks


@pytest.mark.parametrize(
    ("shape", "axis", "layout"),
    [((3001, 3), -1, "packed"), ((7, 1001, 3), 1, "interleaved"), ((3, 1001, 2, 3), 2, "columns")],
)
def test_short_axes_fill_the_lanes(specs, shape, axis, layout):
    CPU.check("softmax", x=normal(shape), axis=axis)
    assert specs[0].layout.name == layout


def crowded(array):
    """A transposed copy whose columns are 1,024 elements apart."""
    copy = np.empty((array.shape[1], 1024), array.dtype).T[: len(array)]
    copy[...] = array
    return copy


@combinations("name width", ["softmax_backward", "softmax", "cross_entropy_with_grad"], [333, 4200])
def test_rows_take_turns_when_a_transposed_operand_crowds_the_cache(specs, name, width):
    arguments = arguments_for(name, normal((70, width)), out=poisoned((70, width)))
    key = next(key for key in ("dy", "x", "logits") if key in arguments)
    CPU.check(name, **arguments | {key: crowded(arguments[key])})
    assert [spec.split for spec in specs if spec.crossed] == [width > 4096]


@pytest.mark.parametrize(("shape", "axis"), [((16, 262_144), -1), ((2000, 160), 0)])
def test_many_blocks_of_equal_terms_do_not_drift(shape, axis):
    x = np.full(shape, -0.1, float32)
    np.moveaxis(x, axis, -1)[:, 0] = 0
    CPU.check("softmax", x=x, axis=axis)
