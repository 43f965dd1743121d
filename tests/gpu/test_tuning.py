"""`lab.tune` stores only what is faster and right, and the file of tunings is never lost."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cases import normal
from devices import GPU, GPU_CODE, GPU_LIBRARIES, HAS_GPU, on, to_numpy
from processes import start, succeed

import numbasoftmax as ns
from numbasoftmax import accuracy, lab, reference
from numbasoftmax.gpu.planning.plan import H100, forced
from numbasoftmax.gpu.runtime import memory, tunings
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.gpu.runtime.simulator import SimulatedArray
from numbasoftmax.gpu.runtime.tunings import REASON, Trial, Tuning
from numbasoftmax.lab.examples import entropy, layer_norm, rms_norm
from numbasoftmax.lab.timing import Timing
from numbasoftmax.lab.workbench import inspecting, tuning
from numbasoftmax.lab.workbench.tuning import around, bare, changing
from numbasoftmax.ops.dispatch import forget_plans

PINNED = Path(__file__).with_name("one_tuning.json")
CARD = SimpleNamespace(name="A card", card=H100)
SETTINGS = {"strategy": "block", "threads": 256, "blocks": 1}
X = Phantom((4096, 1024))


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBASOFTMAX_DATA_DIR", str(tmp_path))
    for when in "before", "after":
        forget_plans()
        if when == "before":
            yield tmp_path / "tunings.json"


def planned(function=ns.softmax, x=X, name=CARD.name, **options):
    return programs(function, x, card_name=name, **options)[0]


def store(settings=SETTINGS, function=ns.softmax, x=X):
    kind = tunings.kind_of(planned(function, x).placed, CARD)
    with changing() as stored:
        stored[kind] = Tuning(settings, 1.1, "2026-01-01")


@pytest.mark.parametrize(
    ("call", "used"),
    [
        ({}, True),
        ({"x": Phantom((3000, 1000))}, True),
        ({"x": Phantom((4, 1024, 1024))}, True),
        ({"out": Phantom((4096, 1024), address=1 << 40)}, True),
        ({"name": "Another card"}, False),
        ({"function": ns.log_softmax}, False),
        ({"x": Phantom((4096, 1024), "float16")}, False),
        ({"x": Phantom((4096, 1023))}, False),
        ({"x": Phantom((4096, 2048))}, False),
        ({"x": Phantom((64, 1024))}, False),
        ({"x": Phantom((1024, 4096)), "axis": 0}, False),
        ({"causal": "top_left"}, False),
    ],
)
def test_a_tuning_serves_its_own_card_and_kind_of_shape(call, used):
    store()
    plan = planned(**call).plan
    assert (plan.reason == REASON) == used
    assert plan.threads == 256 or not used


def test_a_changed_formula_is_not_tuned():
    def scaled(factor):
        return ns.rowwise(lambda x: factor * x / np.sum(x))

    store(function=scaled(2))
    assert [planned(scaled(k)).plan.reason == REASON for k in (2, 3)] == [True, False]


def test_a_formula_with_new_names_for_its_variables_is_still_tuned():
    store(function=ns.rowwise(lambda x: x / np.sum(x)))
    assert planned(ns.rowwise(lambda row: row / np.sum(row))).plan.reason == REASON


@pytest.mark.parametrize(
    "settings",
    [{"threads": 1, "blocks": 1}, {"threads": 32, "blocks": 256}, {"strategy": "staged"}],
    ids=str,
)
def test_settings_that_cannot_hold_the_row_leave_it_to_the_planner(settings):
    before = planned().plan
    store(settings)
    assert planned().plan == before


def test_forced_settings_come_first_and_one_function_turns_tunings_off(monkeypatch):
    store()
    with forced(threads=64):
        assert planned().plan.threads == 64
    monkeypatch.setattr(tunings, "stored_settings", lambda placed, gpu: {})
    assert planned().plan.reason != REASON


def test_a_warm_call_does_not_look_for_tunings(monkeypatch):
    store()
    planned()
    monkeypatch.setattr(tunings, "stored", None)
    assert planned().plan.reason == REASON


def test_explain_says_so(monkeypatch):
    monkeypatch.setattr(inspecting, "has_gpu", lambda: True)
    monkeypatch.setattr(inspecting, "card", lambda architecture: H100)
    monkeypatch.setitem(memory.DEVICES, "cuda:0", CARD)
    store()
    assert lab.explain(X.shape).why.item() == REASON
    assert lab.explain(X.shape, architecture="sm_90").why.item() != REASON


def test_format_1_is_read_and_written(file):
    shutil.copy(PINNED, file)
    row = lab.list_tunings().loc[1]
    assert (row.card, row["rows"], row["columns"]) == ("NVIDIA H200, 132 SMs", 4096, 57344)
    assert row.settings == "strategy=cluster, threads=512, blocks=4"
    store(function=entropy)
    assert lab.forget_tunings("Entropy") == 1
    assert json.loads(file.read_text()) == json.loads(PINNED.read_text())


def test_format_1_describes_a_call_in_these_words():
    kind = tunings.kind_of(planned(x=Phantom((2670, 50257), "bfloat16")).placed, CARD)
    (pinned,) = tunings.read(PINNED)
    assert kind == pinned._replace(card="A card, 132 SMs", code=kind.code)


def test_forgetting():
    store()
    with pytest.raises(ValueError, match="Softmax"):
        lab.forget_tunings("Sofmax")
    assert lab.forget_tunings() == 1
    assert lab.list_tunings().empty and planned().plan.reason != REASON


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "\0\xff",
        PINNED.read_text()[:200],
        PINNED.read_text().replace("512", "500"),
        PINNED.read_text().replace("512", '"512"'),
        PINNED.read_text().replace('"threads"', '"edits"'),
    ],
    ids=range(7),
)
def test_a_damaged_file_is_reported_and_kept(file, text):
    file.write_bytes(text.encode("latin-1"))
    with pytest.warns(UserWarning, match="damaged"):
        assert planned().plan.reason != REASON
    with pytest.warns(UserWarning, match="kept as"):
        store()
    assert [kept.read_bytes() for kept in file.parent.glob("*damaged*")] == [text.encode("latin-1")]
    assert planned().plan.reason == REASON


def test_a_newer_format_is_left_alone(file):
    file.write_text('{"format": 2}')
    with pytest.warns(UserWarning, match="newer"):
        planned()
    with pytest.raises(ValueError, match="newer"):
        store()
    assert file.read_text() == '{"format": 2}'


def test_two_writers_lose_nothing(tmp_path):
    program = """
        import os
        from numbasoftmax.lab.workbench.tuning import Kind, Tuning, changing
        for rows in range(40):
            with changing() as stored:
                stored[Kind(str(os.getpid()), "", "", "", "", rows, 1)] = Tuning({}, 1.1, "")
        """
    succeed(*(start(program, tmp_path / "cache", prologue="") for _ in range(2)))
    assert len(tunings.stored()) == 80


@pytest.mark.parametrize(
    ("function", "shapes", "options"),
    [
        (ns.softmax, [(2**20, 10)], {}),
        (ns.softmax, [(8192, 1024)], {}),
        (ns.softmax, [(4096, 50257)], {}),
        (ns.softmax, [(4, 2**22)], {}),
        (ns.softmax, [(4096, 4096)], {"axis": 0}),
        (ns.dropout, [(4096, 4096)], {"p": 0.1, "seed": 1}),
        (ns.sequence_softmax, [(2**20,)], {"offsets": Phantom((999,), "int64")}),
        (layer_norm, [(4096, 8192), (8192,), (8192,)], {}),
    ],
)
def test_each_candidate_is_a_new_plan_that_its_stored_settings_give_again(
    function, shapes, options
):
    (program,) = programs(function, *map(Phantom, shapes), **options)
    near = around(program.placed, H100, program.plan)
    assert 2 <= len(near) <= tuning.MOST_SHAPES and bare(program.plan) not in near
    for plan, settings in near.items():
        tunings._check_ranges(settings)
        assert bare(tunings.with_settings(program.placed, H100, settings).plan) == plan


@pytest.fixture
def simulated(monkeypatch):
    """`tune` on the simulator, with `seconds(settings)` for a clock."""
    device = SimpleNamespace(kind="gpu", name="the simulator", active=nullcontext)
    device.put, device.synchronize = SimulatedArray, lambda: None
    device.gather = lambda array, index: array.host.reshape(-1)[index]
    monkeypatch.setattr(SimulatedArray, "shape", property(lambda a: a.host.shape), raising=False)
    monkeypatch.setattr(tuning, "open_device", lambda: device)

    def tune(seconds, *arguments, **options):
        monkeypatch.setattr(tuning, "measure", fake_clock(seconds))
        return lab.tune(*arguments, **options)

    return tune


def fake_clock(seconds):
    def measure(contenders, device):
        times = {key: seconds(calls[0].args[0].settings) for key, calls in contenders.items()}
        return {key: Timing(time, 0.0) for key, time in times.items()}

    return measure


def test_the_search_climbs_and_stores_and_a_later_one_may_undo_it(simulated):
    x = normal((2, 256))
    table = simulated(lambda settings: 1 / settings.get("threads", 8), entropy, x)
    assert table.note.iloc[0] == "checked, and stored" and table.figure
    assert [each.settings["threads"] for each in tunings.stored().values()] == [64]
    assert not accuracy.mismatch(entropy(SimulatedArray(x)).host, entropy.reference(x))
    table = simulated(lambda settings: 0.99 if settings else 1, entropy, x)
    assert "none is stored" in table.caption and not tunings.stored()


def test_a_wrong_winner_is_not_stored(simulated):
    def wrong_when_tuned(x):
        return ns.softmax(x, temperature=1.01 if tunings.overridden.get().settings else 1)

    table = simulated(lambda settings: 0.5 if settings else 1, wrong_when_tuned, normal((2, 16)))
    assert table.note.str.startswith("wrong").sum() == len(table) - 1
    assert not tunings.stored()


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((ns.softmax, (8, 8)), {}, TypeError, "its arrays"),
        (("softmax", normal((2, 8))), {}, TypeError, "a function"),
        ((ns.softmax, normal((2, 8))), {"out": normal((2, 8))}, ValueError, "overwritten"),
        ((ns.dropout, normal((4, 32))), {"p": 0.5}, ValueError, "seed"),
        ((lambda x: x, normal((2, 8))), {}, ValueError, "none of the library's"),
    ],
)
def test_what_cannot_be_tuned(simulated, arguments, options, error, words):
    with pytest.raises(error, match=words):
        simulated(None, *arguments, **options)


@pytest.mark.skipif(HAS_GPU, reason="a GPU would be used")
def test_with_no_gpu_it_lists_the_shapes_and_stores_nothing(file):
    table = lab.tune(entropy, np.empty((4096, 50257), "float32"))
    assert len(table) > 3 and "No GPU" in table.caption and not file.exists()


@pytest.mark.parametrize("shape", [(3, 100), pytest.param((2, 4099), marks=pytest.mark.thorough)])
@on(GPU_CODE)
def test_each_candidate_is_right(device, shape):
    x, first = normal(shape), Trial()
    with first.active():
        ns.softmax(device.put(x))
    placed, gpu = first.seen[0]
    for settings in around(placed, gpu.card, tunings.build(placed, gpu.card).plan).values():
        with Trial(tunings.kind_of(placed, gpu), settings).active():
            y = device.get(ns.softmax(device.put(x)))
        assert not accuracy.mismatch(y, reference.softmax(x)), settings


@on(*GPU)
def test_a_real_search_times_every_shape(device):
    x = torch.randn(1024, 50257, device="cuda", dtype=torch.bfloat16)
    before = x.clone()
    table = lab.tune(ns.softmax, x)
    assert len(table) > 3 and table["µs"].gt(0).all(), table.to_string()
    assert torch.equal(x, before)
    stored = table.note.eq("checked, and stored").any()
    assert (lab.explain(x).why.item() == REASON) == stored == bool(len(lab.list_tunings()))
    y = to_numpy(ns.softmax(x)[:8])
    assert not accuracy.mismatch(y, reference.softmax(to_numpy(x[:8])))


@on(*GPU_LIBRARIES)
def test_a_real_search_takes_any_library_and_a_gradient(device, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_SHAPES", 2)
    x, gain = normal((512, 1024)), normal((1024,))
    table = lab.tune(rms_norm.backward, device.put(x[::-1].copy()), device.put(x), gain)
    assert len(table) == 3 and table["µs"].gt(0).all(), table.to_string()


@on(*GPU)
def test_another_process_uses_the_winner_and_explain_says_so(device, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MOST_SHAPES", 1)
    monkeypatch.setattr(tuning, "measure", fake_clock(lambda settings: 0.5 if settings else 1))
    assert "Stored" in lab.tune(ns.softmax, normal((2000, 100))).caption
    assert lab.explain((2000, 100)).why.item() == REASON
    assert torch.cuda.get_device_name() in lab.list_tunings().card.item()
    program = """
        import torch
        from numbasoftmax.gpu.runtime import driver, tunings
        reasons, launcher = [], driver.Gpu.launcher
        driver.Gpu.launcher = lambda gpu, p: reasons.append(p.plan.reason) or launcher(gpu, p)
        y = ns.softmax(torch.from_numpy(x).cuda()).cpu().numpy()
        np.testing.assert_allclose(y, reference.softmax(x), 1e-5)
        assert reasons == [tunings.REASON], reasons
        """
    succeed(start(program, tmp_path / "cache"))
