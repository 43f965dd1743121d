"""What the GPU kernels compile to. None of this needs a card."""

import re

import numpy as np
import pytest

import numbasoftmax as ns
from numbasoftmax.gpu.compiling import compiler
from numbasoftmax.gpu.instructions import constant, mailbox, put
from numbasoftmax.gpu.planning.plan import H100, STRATEGIES, forced
from numbasoftmax.gpu.runtime import machine
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.gpu.values import Format

ROWS = 65536


def kernels(function, *args, **options):
    return [step.kernel for p in programs(function, *args, **options) for step in p.launches]


def ptx_of(function, *args, **options):
    """The kernels' PTX, which must keep its tile in registers and never widen to float64."""
    text = "".join(map(compiler.to_ptx, kernels(function, *args, **options)))
    assert ".local" not in text
    assert ".f64" not in text
    assert not re.search(r"\bcall", text)
    return text


MARKS = {
    "warp": (256, "ld.global.v4", "st.global.v4", "shfl.sync.bfly"),
    "block": (4096, "ld.global.v4", "st.global.v4", "bar"),
    "cluster": (50257, "ld.global.v4", "st.global.v4", "st.async", "mbarrier.try_wait"),
    "parked": (2**20, "cp.async.cg.shared.global", "st.global.v4"),
    "split": (2**22 + 1, "ld.global.v4", "st.global.cs.v4", "atom.acq_rel"),
    "streamed": (50257, "ld.global.v4", "shfl.sync.bfly"),
    "staged": (10, "ld.v4", "st.v4"),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_moves_whole_vectors(strategy):
    width, *instructions = MARKS[strategy]
    x = Phantom((max(ROWS, 2**24 // width), width))
    function = ns.logsumexp if strategy == "streamed" else ns.softmax
    assert programs(function, x)[0].plan.strategy == strategy
    text = ptx_of(function, x)
    assert [name for name in instructions if name not in text] == []


def test_log_softmax_takes_one_exponential_an_element():
    """Twice the tile adds exactly one for each new element. The few others rebase the sums."""
    counts = []
    for vectors in (4, 8):
        with forced(threads=32, vectors=vectors):
            text = ptx_of(ns.log_softmax, Phantom((ROWS, 32 * 4 * vectors)), temperature=0.7)
        counts.append(text.count("ex2.approx"))
    assert counts == [16 + 1, 32 + 1]


def test_an_operand_that_starts_off_the_grid_is_read_in_words_and_the_other_in_vectors():
    y, dy = Phantom((ROWS, 197), "bfloat16"), Phantom((ROWS, 197), "bfloat16", address=6)
    [program] = programs(ns.softmax_backward, dy, y)
    vectors, text = program.plan.vectors, ptx_of(ns.softmax_backward, dy, y)
    assert (text.count("ld.global.v4"), text.count("ld.global.b32")) == (vectors, 5 * vectors)


def test_a_peak_of_products_is_made_with_no_fused_step():
    """Or its gradient, which makes the values again, may find none that equals the peak."""
    highest = ns.rowwise(lambda x: np.max(x * x + x / 7))
    text = ptx_of(highest.backward, Phantom((64,)), Phantom((64, 256)))
    assert "add.rn" in text
    assert not re.search(r"fma\.|(mul|add|sub)\.f32", text)


def test_the_simulator_refuses_a_global_store_to_shared_memory_as_a_gpu_does():
    def store(space):
        kind = Format("float32", space=space)
        return lambda: put(mailbox(16, 0), (constant(1.0, kind), ()), kind)

    machine.run(store("generic"), 1, 1, 1, ())
    with pytest.raises(ValueError, match='not "global"'):
        machine.run(store("global"), 1, 1, 1, ())


def test_a_masked_result_that_is_the_same_in_every_column_compiles():
    """The simulator has no types, and so cannot tell."""
    formula, x = ns.rowwise(lambda x, y: np.sum(y)), Phantom((64, 256))
    mask = Phantom((64, 256), "bool")
    assert "st.global" in ptx_of(formula.backward, Phantom((64,)), x, x, mask=mask)


def test_every_option_is_one_launch():
    x, keep = Phantom((64, 256, 256), "float16"), Phantom((256, 256), "bool")
    options = {"mask": keep, "bias": Phantom((256, 256), "float16"), "temperature": 0.5}
    options |= {"lengths": Phantom((64, 1), "int32"), "causal": True, "seed": 1}
    assert len(kernels(ns.softmax_dropout, x, 0.1, **options)) == 1
    assert "mul.wide.u32" in ptx_of(ns.softmax_dropout, x, 0.1, **options)


def test_dropout_stores_vectors_of_result_and_mask():
    text = ptx_of(ns.dropout, Phantom((ROWS, 1024), "bfloat16"), 0.1, seed=1, return_mask=True)
    assert re.findall(r"st\.global\.\w+", text) == ["st.global.v2", "st.global.v4"]


def test_sequences_take_four_launches_and_no_float_atomics():
    x, offsets = Phantom((2**22,)), Phantom((1000,), "int32")
    assert len(kernels(ns.sequence_softmax, x, offsets)) == 4
    assert not re.search(r"\b(atom|red)\.[\w.]*f32", ptx_of(ns.sequence_softmax, x, offsets))


def test_a_kernel_is_compiled_once_for_every_process(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBASOFTMAX_CACHE_DIR", str(tmp_path))
    [kernel] = kernels(ns.cross_entropy, Phantom((ROWS, 8), "float64"), Phantom((ROWS,), "int64"),
                       reduction="none", card=H100)  # fmt: skip
    cubin = compiler.to_cubin(kernel)
    monkeypatch.delattr(compiler, "to_lto")
    assert compiler.to_cubin(kernel) == cubin
    assert not re.search(r"0x[0-9a-f]{8}", str(kernel)), "an address would change with the process"
