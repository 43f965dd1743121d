"""Models that a release exported still load, and keep their values and gradients.

Release 0.1.0 wrote these files. Never write them again: they stand for the files that users have.

    functions.pt2    a call of every function, and two formulas with awkward argument names
    decomposed.pt2   the same after `run_decompositions`
    backward.pt2     their traced backward passes, and some second derivatives
    by_hand.pt2      the operators that none of those holds
    results.pt       the inputs of those four, and the values and gradients that the release gave
    version_1.pt2    a model from before the release, which holds the first 15 operators
    schemas.txt      every operator of the release
"""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import normal
from test_stored_seeds import bits
from torch.nn import functional

import numbasoftmax.torch  # noqa: F401

FOLDER = Path(__file__).parent
SCHEMAS = (FOLDER / "schemas.txt").read_text("utf-8").splitlines()
RESULTS = torch.load(FOLDER / "results.pt")
INPUTS = RESULTS.pop("inputs")


@functools.cache
def loaded(name):
    return torch.export.load(FOLDER / f"{name}.pt2")


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda text: text.split("(")[0])
def test_an_operator_keeps_its_schema(schema):
    name = schema.split("(")[0].removeprefix("numbasoftmax::")
    assert str(getattr(torch.ops.numbasoftmax, name).default._schema) == schema


def test_the_models_call_every_operator():
    nodes = (node for name in RESULTS for node in loaded(name).graph.nodes)
    assert {str(getattr(node.target, "_schema", "")) for node in nodes} >= set(SCHEMAS)


@pytest.mark.parametrize("model", RESULTS)
def test_cpu_a_model_keeps_its_values_and_gradients(model, one_rank):
    trains = model != "backward"
    inputs = {
        name: x.clone().requires_grad_(trains and x.is_floating_point())
        for name, x in INPUTS.items()
    }
    got = {}
    for name, y in loaded(model).module()(*inputs.values()).items():
        got[name] = {"value": y}
        if learned := [key for key in RESULTS[model][name] if key != "value"]:
            dy = (torch.arange(y.numel(), dtype=y.dtype) + 1).sin().view(y.shape)
            found = torch.autograd.grad(y, [inputs[key] for key in learned], dy, retain_graph=True)
            got[name] |= zip(learned, found, strict=True)
    torch.testing.assert_close(got, RESULTS[model], rtol=1e-10, atol=1e-12)


def in_plain_pytorch(x, bias, labels, offsets):
    """What the model computes with each forward operator."""
    scale = torch.from_numpy(bits((7, 0, 0.25))) / 0.75
    loss = functional.cross_entropy(x, labels, label_smoothing=0.1)
    return {
        "softmax": (x / 2 + bias).softmax(-1),
        "log_softmax": x.log_softmax(-1),
        "logsumexp": x.logsumexp(-1),
        "sequence_softmax": torch.cat([s.softmax(0) for s in x.split(offsets.diff().tolist())]),
        "dropout": x * scale,
        "dropout_with_mask": x * scale,
        "softmax_dropout": x.softmax(-1) * scale,
        "cross_entropy": loss,
        "sharded_log_softmax": x.log_softmax(-1),
        "sharded_cross_entropy": loss,
    }


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a model saved by PyTorch 2.13 needs 2.13")
def test_cpu_a_model_of_version_1_keeps_its_values_and_gradients(one_rank):
    """The model returns each forward operator's result, each backward operator's, and a mask."""
    program = loaded("version_1")
    used = {str(getattr(node.target, "_schema", "")) for node in program.graph.nodes}
    assert len(used & set(SCHEMAS)) == 15

    x, bias, dy = (
        torch.from_numpy(normal(s, seed=k)) for k, s in enumerate([(4, 16), 16, (4, 16)])
    )
    leaves = x.requires_grad_(), bias.requires_grad_()
    integers = torch.tensor([0, 15, -100, 3]), torch.tensor([0, 1, 4])
    forward, backward, mask = program.module()(x, bias, dy, *integers)
    np.testing.assert_array_equal(mask, bits((7, 0, 0.25)))

    def gradients(y):
        upstream = (dy[0, 0], dy[:, 0], dy)[y.ndim]
        return torch.autograd.grad(y, leaves, upstream, retain_graph=True, materialize_grads=True)

    rights = in_plain_pytorch(x.double(), bias.double(), *integers)
    for name, right in rights.items():
        got = {name: (forward[name], gradients(forward[name]))}
        torch.testing.assert_close(got, {name: (right.float(), gradients(right.float()))})
    torch.testing.assert_close(backward, {n: gradients(rights[n].float())[0] for n in backward})
