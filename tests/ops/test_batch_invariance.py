"""In batch-invariant mode a row has the same bits alone, in any batch, and at any address."""

import random

import numpy as np
import pytest
from cases import assert_same_bits, bfloat16, combinations, float32, normal, shifted
from devices import GPU, every_device
from formula_cases import as_tuple

import numbasoftmax as ns
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.job import FLOATS
from numbasoftmax.lab.examples import layer_norm


@pytest.fixture(autouse=True)
def invariant():
    before = ns.set_batch_invariant(True)
    yield
    ns.set_batch_invariant(before)


# Each takes two arrays of rows, an id and a float for each row, and a row that all share.
CALLS = {
    "log_probs": lambda x, y, i, t, w: ns.log_probs(x, i, temperature=t, return_entropy=True),
    "softmax": lambda x, y, i, t, w: ns.softmax(x, temperature=0.7),
    "log_softmax": lambda x, y, i, t, w: ns.log_softmax(x, lengths=i, bias=w),
    "softmax_backward": lambda x, y, i, t, w: ns.softmax_backward(x, y),
    "log_probs.backward": lambda x, y, i, t, w: ns.log_probs.backward(t, x, i),
    "kl_divergence.backward": lambda x, y, i, t, w: ns.kl_divergence.backward(t, x, y),
    "js_divergence": lambda x, y, i, t, w: ns.js_divergence(x, y),
    "entmax15": lambda x, y, i, t, w: ns.entmax15(x, temperature=t),
    "loss": lambda x, y, i, t, w: ns.cross_entropy_with_grad(x, i, reduction="none"),
    "layer_norm.backward": lambda x, y, i, t, w: layer_norm.backward(y, x, w, w)[0],
}
QUICK = {("log_probs", 75), ("softmax", 75), ("layer_norm.backward", 8)}


@every_device
@combinations(
    "name width", CALLS, [8, 75, 50_257, 131_072], quick=lambda name, width: (name, width) in QUICK
)
def test_a_rows_bits_are_its_own(device, name, width):
    if device.name == "simulator" and width > 100:
        pytest.skip("too large to simulate")
    rows = device.size(min(2**22 // width, 9000 if GPU else 300), 11)
    dtype = bfloat16 if width in (75, 131_072) and name != "softmax" else float32
    x, y, shared = (normal(s, dtype, k) for k, s in enumerate([(rows, width)] * 2 + [width]))
    ids, floats = np.arange(rows) * 7 % width, np.linspace(0.5, 2, rows, dtype=float32)

    def results(pick, lay=np.ascontiguousarray):
        operands = lay(x[pick]), lay(y[pick]), ids[pick], floats[pick], shared
        return as_tuple(device.get_all(CALLS[name](*map(device.put, operands))))

    whole = results(slice(None))
    for pick, *lay in [([rows - 2],), ([5, 0, 5], shifted), ([3, 2, 1, 9], np.asfortranarray)]:
        for got, right in zip(results(pick, *lay), whole, strict=True):
            assert_same_bits(got, right[pick])


def test_the_arrangement_of_a_gpus_sums_follows_the_width_and_type_alone():
    draw = random.Random(0)
    for _ in range(150):
        width = round(2 ** draw.uniform(0, 19)) * draw.choice((1, 8))
        dtype, found = draw.choice(FLOATS), set()
        function, count = draw.choice([(ns.softmax, 1), (ns.entropy, 1), (ns.js_divergence, 2)])
        for rows, address in [(1, 0), (3, 8), (50_000, 0)]:
            [program] = programs(
                function, *[Phantom((rows, width), dtype, address=address)] * count
            )
            settings = dict(program.launches[0].kernel.settings)
            names = (
                "THREADS_PER_ROW",
                "CLUSTER_SIZE",
                "VECTORS",
                "WIDTH",
                "EDGES",
                "MARGIN",
                "ACROSS",
                "OP",
            )
            found.add((program.plan.strategy, *map(settings.get, names)))
        assert len(found) == 1, (width, dtype, found)


def test_the_setting_before_comes_back():
    assert ns.set_batch_invariant(False) is True
    assert ns.set_batch_invariant(True) is False
    with pytest.raises(TypeError, match="True or False"):
        ns.set_batch_invariant("off")
