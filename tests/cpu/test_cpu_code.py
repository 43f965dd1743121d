"""The machine code of the CPU kernels, for processors other than this one too."""

import platform
import re

import numpy as np
import pytest
from cases import bfloat16, float16, float32, normal
from devices import CPU
from test_cpu_plan import AVX2, AVX512, softmax_job

import numbasoftmax as ns
from numbasoftmax.cpu.compiling import machine
from numbasoftmax.cpu.planning import plan
from numbasoftmax.cpu.runtime import launch
from numbasoftmax.ops.dispatch import forget_plans

ARM = machine.Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
SSE2 = machine.Machine(AVX2.triple, "x86-64", "")


def assembly(target, shape, dtype=float32):
    spec = plan.plan(softmax_job(shape, dtype=dtype), target).spec
    return target.target().emit_assembly(launch.module(spec))


@pytest.mark.parametrize(
    ("target", "vector_fma", "scalar_arithmetic", "call"),
    [
        (AVX2, r"vfmadd\d+ps.*ymm", r"v(fmadd\d+|mul|add|div)s[sd]\b", r"\bcall"),
        (AVX512, r"vfmadd\d+ps.*zmm", r"v(fmadd\d+|mul|add|div)s[sd]\b", r"\bcall"),
        (ARM, r"fmla\s+v\d+\.4s", r"f(madd|mul|add|div)\s+[sd]\d", r"\bblr?\b"),
    ],
    ids=["avx2", "avx512", "arm"],
)
@pytest.mark.parametrize("dtype", [float32, float16])
def test_the_arithmetic_is_all_on_vectors(target, vector_fma, scalar_arithmetic, call, dtype):
    code = assembly(target, (512, 50257), dtype)
    assert re.search(vector_fma, code)
    assert not re.search(scalar_arithmetic, code)
    assert not re.search(call, code)


def test_large_results_are_streamed_while_the_next_row_is_fetched():
    code = assembly(AVX2, (512, 50257))
    assert "vmovnt" in code and "prefetch" in code
    assert re.search(r"mfence|lock\s", code)


def test_float16_calls_no_library_without_f16c():
    assert not re.search(r"\bcall|cvtph2ps", assembly(SSE2, (64, 100), float16))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for x86-64")
def test_every_float16_is_converted_without_f16c(monkeypatch, request):
    oldest = SSE2._replace(triple=machine.host().triple)
    monkeypatch.setattr(plan, "host", lambda: oldest)
    forget_plans()
    request.addfinalizer(forget_plans)
    x = np.arange(1 << 16, dtype=np.uint16).view(float16)
    got = ns.dropout(x, 0.25, training=False, mode="downscale_in_infer")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got, (x.astype(float32) * 0.75).astype(float16))
    CPU.check("softmax", x=normal((64, 100), float16))


@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_a_ragged_end_of_every_length(dtype):
    for width in range(1, 34):
        CPU.check("softmax", x=normal((3, width + 1), dtype)[:, :width])
