"""A call like an earlier one runs that one's launcher, and takes nothing from it that differs."""

import gc
import weakref

import numpy as np
import pytest
import torch
from cases import assert_close, coin_flips, nan, normal, poisoned
from devices import CPU, GPU_CODE, GPU_LIBRARIES, TORCH_CPU, on

import numbasoftmax as ns
from numbasoftmax import launcher, reference
from numbasoftmax.cpu.runtime import launch
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.graph.nodes import Graph
from numbasoftmax.lab.examples import focal_loss, rms_norm
from numbasoftmax.ops import call, dispatch

X = normal((3, 5))


def like(x, dtype="float32", axes=slice(1)):
    return Phantom(x.shape[axes], dtype)


# Each takes the logits, and a number from 1 to 4.
CALLS = {
    "a temperature": lambda x, n: programs(ns.softmax, x, temperature=n / 2),
    "an integer one": lambda x, n: programs(ns.log_softmax, x, temperature=n),
    "beside a mask": lambda x, n: programs(ns.softmax, x, mask=like(x, "bool", slice(2)), top_k=n),
    "an id": lambda x, n: programs(ns.log_probs, x, n, temperature=n / 2),
    "a row value": lambda x, n: programs(focal_loss, x, label=like(x, "int64"), gamma=n / 2),
    "a number as a row": lambda x, n: programs(rms_norm, x, n / 2),
    "a gradient": lambda x, n: programs(rms_norm.backward, x, x, like(x, axes=slice(1, 2)), eps=n),
    "dropout": lambda x, n: programs(ns.dropout, x, n / 8, seed=n),
    "a draw": lambda x, n: programs(ns.sample, x, temperature=n / 2, top_p=n / 8, seed=n),
    "a list": lambda x, n: programs(ns.top_log_probs, x, 3, temperature=n / 2),
    "the loss": lambda x, n: programs(ns.cross_entropy, x, like(x, "int64"), label_smoothing=n / 8),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_new_number_needs_no_new_launcher_and_no_new_kernel(name, monkeypatch):
    first = CALLS[name](Phantom((8, 100)), 1)
    monkeypatch.setattr(dispatch, "Launcher", None)
    assert first and all(CALLS[name](Phantom((8, 100)), n) == first for n in (2, 3, 4))


@pytest.mark.parametrize("name", CALLS)
def test_a_new_shape_needs_no_new_source(name):
    CALLS[name](Phantom((8, 100)), 3)
    before = launcher._compiled.cache_info().misses
    CALLS[name](Phantom((9, 104)), 3)
    assert launcher._compiled.cache_info().misses == before


@pytest.mark.parametrize(
    "function",
    [ns.softmax, ns.entropy, ns.sparsemax, lambda x, **given: ns.softmax_backward(x, x, **given)],
)
def test_a_temperature_of_1_has_the_kernel_of_any_other(function):
    x = Phantom((8, 100))
    one, other, none = (
        programs(function, x, **given)[0].launches[0].kernel
        for given in ({"temperature": 1.0}, {"temperature": 0.7}, {})
    )
    assert one == other and not dict(none.settings)["SCALED"]


@on(CPU, TORCH_CPU, *GPU_LIBRARIES or [GPU_CODE])
def test_each_call_has_its_own_values_and_results(device):
    x, results = device.put(X), []
    for temperature in (0.5, 2.0, 0.0, 0.5):
        results.append(ns.softmax(x, temperature=temperature))
    for got, temperature in zip(results, (0.5, 2.0, 0.0, 0.5), strict=True):
        assert_close(device.get(got), reference.softmax(X, temperature=temperature))


@on(GPU_CODE)
def test_a_number_may_choose_another_kernel_and_back(device):
    for top_k in (-1, 2, -1, 3, 0):
        got = ns.softmax(device.put(X), top_k=top_k)
        assert_close(device.get(got), reference.softmax(X, top_k=top_k))


@on(CPU, GPU_CODE)
def test_a_list_may_change_its_shape_and_type(device):
    x = normal(6)
    for offsets in ([0, 2, 6], [0, 1, 3, 6], (0, 6), [0, 2, 6]):
        got = ns.sequence_softmax(device.put(x), offsets)
        assert_close(device.get(got), reference.sequence_softmax(x, offsets))
    with pytest.raises(ValueError, match="offsets"):
        ns.sequence_softmax(device.put(x), [0, 2.5, 6])


@on(GPU_CODE)
def test_the_same_layout_may_start_anywhere(device):
    buffer = normal(3 * 64 + 4)
    for start in (0, 1, 2, 0, 3):
        x = buffer[start:][: 3 * 64].reshape(3, 64)
        with forced(strategy="warp"):  # whose loads are 16 bytes wide
            device.check("softmax", x=x)


def test_a_setting_joins_the_key_and_a_body_may_decline_a_launcher():
    state, seen = ["a"], []

    @dispatch.launched(setting=lambda: state[0])
    def function(x, *, declines=False):
        seen.append("real" if type(x) is Phantom else "stand-in")
        if seen[-1] == "stand-in" and declines:
            raise dispatch.Unplanned
        return ns.softmax(x) if state[0] == "a" else ns.log_softmax(x)

    def run(setting, **options):
        state[0], seen[:] = setting, []
        [program] = programs(function, Phantom((8, 100)), **options)
        return program.placed.operation.__name__, *seen

    assert [run(each) for each in ("a", "b", "a", None)] == [
        ("Softmax", "stand-in"),
        ("LogSoftmax", "stand-in"),
        ("Softmax",),
        ("LogSoftmax", "real"),
    ]
    assert run("a", declines=True) == ("Softmax", "stand-in", "real")
    assert run("a", declines=True) == ("Softmax", "real")


def test_an_override_holds_only_while_it_lasts():
    def strategy():
        return programs(ns.softmax, Phantom((4096, 1024)))[0].plan.strategy

    before = strategy()
    with forced(strategy="streamed"):
        assert strategy() == "streamed"
    assert strategy() == before != "streamed"


@on(CPU, GPU_CODE)
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("softmax", {"temperature": 2.0}, {"temperature": -1.0}),
        ("softmax", {"temperature": 2.0}, {"temperature": nan}),
        ("softmax", {"temperature": [1.0, 2.0, 3.0]}, {"temperature": [1.0, -2.0, 3.0]}),
        ("softmax", {"lengths": [1, 2, 3]}, {"lengths": [1, 2, 6]}),
        ("softmax", {"axis": 1}, {"axis": True}),
        ("softmax", {"causal": False}, {"causal": 0}),
        ("dropout", {"p": 0.5}, {"p": 1.5}),
        ("dropout", {"seed": 1}, {"seed": -1}),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_after_a_good_one(device, name, good, bad):
    x = device.put(X)
    getattr(ns, name)(x, **good, out=device.put(poisoned(X.shape)))
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        getattr(ns, name)(x, **bad, out=(out := device.put(poisoned(X.shape))))
    assert np.isnan(device.get(out)).all()


def test_cpu_an_array_is_looked_at_again_in_each_call():
    buffer, tensor = normal(40), torch.ones(3, 5)
    ns.softmax(buffer[:15], out=buffer[20:35])
    with pytest.raises(ValueError, match="overlaps"):
        ns.softmax(buffer[:15], out=buffer[1:16])
    buffer.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ns.softmax(buffer[:15], out=buffer[20:35])
    ns.softmax(tensor)
    with pytest.raises(RuntimeError, match="gradient"):
        ns.softmax(tensor.requires_grad_())


def test_cpu_no_shortcut_cuts_a_gradient():
    for rows in (21, 22, 23):
        ns.softmax(torch.ones(rows, 5))
    with pytest.raises(RuntimeError, match="gradient"):
        ns.softmax(torch.ones(24, 5, requires_grad=True))


def test_cpu_a_fresh_seed_is_drawn_in_each_call():
    assert len({ns.dropout(np.ones(100, "f4")).tobytes() for _ in range(3)}) == 3


def test_cpu_nothing_keeps_a_calls_arrays_or_a_formulas_objects():
    class Model:
        def __init__(self):
            self.scale, self.gain = 2.0, np.ones(5, "f4")
            self.formula = ns.rowwise(lambda x, gain=self.gain: x * gain * self.scale)

    gc.disable()  # an array must die at once, as it may fill a GPU
    try:
        for rows in (11, 12, 13):  # a full plan, then one that writes a shortcut, then that
            arrays = [normal((rows, 5)), coin_flips((rows, 5))]
            arrays.append(ns.softmax(arrays[0], mask=arrays[1]))
            alive = list(map(weakref.ref, arrays))
            del arrays
            assert not any(each() is not None for each in alive)
    finally:
        gc.enable()
    model = Model()
    programs(model.formula, Phantom((3, 5)), Phantom((5,)))
    model.formula(X)
    alive = weakref.ref(model), weakref.ref(model.gain)
    del model
    gc.collect()
    assert not any(each() is not None for each in alive)


def test_cpu_a_kernel_is_unloaded_with_its_last_launcher():
    specs, compiled = [], launch.compiled
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "compiled", lambda spec: specs.append(spec) or compiled(spec))
        dispatch.forget_plans()
        ns.softmax(X)
    engine = weakref.ref(compiled(specs[0]).engine)
    compiled.cache_clear()
    gc.collect()
    assert_close(ns.softmax(X), reference.softmax(X))
    dispatch.forget_plans()
    gc.collect()
    assert engine() is None


def test_the_plans_of_many_formulas_are_forgotten(monkeypatch):
    monkeypatch.setattr(call, "MOST_OPERATIONS", 8)
    for _ in range(30):
        programs(ns.rowwise(lambda x: x * 2.5), Phantom((3, 5)))
    graphs = {part for key in dispatch.table for part in key if isinstance(part, Graph)}
    assert 0 < len(graphs) <= 8
