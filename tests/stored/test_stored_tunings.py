"""The tunings that an earlier release stored still apply, and outlive a change to their file.

`tunings.json` has an entry for each of `CALLS`, in order, as `lab.tune` of 0.1.0 wrote it. Never
write it again: it stands for the files that users have.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import numbasoftmax as ns
from numbasoftmax import lab
from numbasoftmax.gpu.planning.plan import H100
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.gpu.runtime.tunings import REASON, Tuning, kind_of
from numbasoftmax.lab.workbench.tuning import replace_tuning
from numbasoftmax.ops.dispatch import forget_plans

PINNED = Path(__file__).with_name("tunings.json")
ENTRIES = json.loads(PINNED.read_text())["tunings"]
CARD = "NVIDIA H100 80GB HBM3"


@ns.rowwise
def rms_norm(x, gain, *, eps=1e-6):
    return gain * x / np.sqrt(np.mean(x * x) + eps)


@ns.rowwise
def shifted_softmax(x, bias, *, scale, temperature):
    return scale * ns.softmax(x + bias, temperature=temperature)


@ns.rowwise
def focal_loss(x, *, label, gamma=2.0):
    log_p = ns.log_softmax(x)[label]
    return -((-np.expm1(log_p)) ** gamma) * log_p


X, GAIN = Phantom((8192, 2048)), Phantom((2048,))
LOGITS, LABELS = Phantom((2670, 50257), "bfloat16"), Phantom((2670,), "int64")
SCORES = Phantom((16, 12, 512, 512), "float16")
CALLS = {
    "softmax": (ns.softmax, [X], {}),
    "unaligned": (ns.softmax, [LOGITS], {}),
    "strided": (ns.logsumexp, [Phantom((8192, 2048), strides=(4096, 2))], {}),
    "side by side": (ns.softmax, [Phantom((128, 1000, 1024))], {"axis": 1}),
    "few side by side": (ns.log_softmax, [Phantom((1024, 65536, 2))], {"axis": 1}),
    "causal": (ns.softmax, [SCORES], {"causal": True}),
    "mask": (ns.softmax, [SCORES], {"mask": Phantom((16, 1, 1, 512), "bool"), "temperature": 0.5}),
    "bias": (ns.softmax, [SCORES], {"bias": Phantom((12, 512, 512), "float16")}),
    "lengths": (ns.softmax, [X], {"lengths": Phantom((8192,), "int32")}),
    "temperatures": (ns.softmax, [X], {"temperature": Phantom((8192, 1))}),
    "backward": (ns.softmax_backward, [X, X], {}),
    "logsumexp": (ns.logsumexp, [LOGITS], {}),
    "dropout": (ns.dropout, [X, 0.1], {"seed": 1}),
    "softmax dropout": (ns.softmax_dropout, [SCORES, 0.1], {"seed": 1}),
    "sequences": (ns.sequence_softmax, [Phantom((2**22,)), Phantom((9999,), "int64")], {}),
    "loss": (ns.cross_entropy, [LOGITS, LABELS], {}),
    "loss and gradient": (ns.cross_entropy_with_grad, [LOGITS, LABELS], {}),
    "smoothed": (
        ns.cross_entropy_with_grad,
        [X, Phantom((8192,), "int64")],
        {"label_smoothing": 0.1},
    ),
    "log_probs": (ns.log_probs, [LOGITS, LABELS], {}),
    "divergence": (ns.kl_divergence, [X, X], {}),
    "formula": (rms_norm, [X, GAIN], {}),
    "formula backward": (focal_loss.backward, [Phantom((2670,)), LOGITS], {"label": LABELS}),
    "named like options": (shifted_softmax, [X, X], {"scale": 2.0, "temperature": 0.5}),
    "formula with an index": (focal_loss, [LOGITS], {"label": LABELS}),
}


def tuned(call, card_name=CARD):
    """The plans of a call that a tuning chose."""
    function, arguments, options = call
    queued = programs(function, *arguments, card_name=card_name, **options)
    return [program.plan for program in queued if program.plan.reason == REASON]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBASOFTMAX_DATA_DIR", str(tmp_path))
    forget_plans()
    yield Path(shutil.copy(PINNED, tmp_path))
    forget_plans()


@pytest.mark.parametrize(("name", "entry"), list(zip(CALLS, ENTRIES, strict=True)), ids=CALLS)
def test_each_entry_applies_to_its_call(name, entry):
    [plan] = tuned(CALLS[name])
    assert {key: getattr(plan, key) for key in entry["settings"]} == entry["settings"]


@pytest.mark.parametrize(
    "call",
    [
        (ns.log_softmax, [X], {}),
        (ns.softmax, [Phantom(X.shape, "float16")], {}),
        (ns.softmax, [X], {"mask": Phantom(X.shape, "bool")}),
        (ns.softmax, [X], {"bias": X}),
        (ns.softmax, [SCORES], {}),
        (rms_norm, [X, Phantom(GAIN.shape, "float16")], {}),
    ],
)
def test_no_entry_applies_to_another_call(call):
    assert not tuned(call)


def test_no_entry_applies_to_another_card():
    assert not tuned(CALLS["softmax"], "NVIDIA H200")


def test_the_other_entries_stay_as_they_were_when_the_file_changes(file):
    assert len(lab.list_tunings()) == len(ENTRIES)
    assert lab.forget_tunings("FocalLoss") == 1
    assert json.loads(file.read_text()) == {"format": 1, "tunings": ENTRIES[:-1]}


def test_a_new_search_replaces_only_the_entry_of_its_call(file):
    [program] = programs(ns.softmax, X)
    kind = kind_of(program.placed, SimpleNamespace(name=CARD, card=H100))
    replace_tuning(kind, Tuning({"threads": 512}, 1.2, "2027-01-02"))
    assert tuned(CALLS["softmax"])[0].threads == 512
    assert json.loads(file.read_text())["tunings"][:-1] == ENTRIES[1:]
    replace_tuning(kind, None)
    assert not tuned(CALLS["softmax"])
    assert json.loads(file.read_text())["tunings"] == ENTRIES[1:]
