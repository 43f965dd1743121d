"""What a user saved with a release still holds: an exported model, results, and a seed's mask."""

import numpy as np
import pytest
import torch
from cases import float32, normal
from devices import every_device
from pinned import FOLDER, lines
from torch.nn import functional

import numbasoftmax.torch  # noqa: F401
from numbasoftmax import reference
from numbasoftmax.lab import results

# What dropout keeps of 4 x 16 elements, by seed, offset and rate.
MASKS = {
    (7, 0, 0.25): "1100110100111100111111111101111101111001111111101110010101100010",
    (2**63 + 12345, 0, 0.5): "0110110000100011001111001100101011010111111110010011000001010101",
    (7, 2**32 + 3, 0.1): "1111111111011101111111111111111111111111111111111111101111111111",
}


def bits(key):
    return np.array([bit == "1" for bit in MASKS[key]]).reshape(4, 16)


@every_device
@pytest.mark.parametrize("key", MASKS, ids=str)
def test_a_seed_keeps_its_mask(device, key):
    options = dict(zip(("seed", "offset", "p"), key, strict=True))
    x = np.ones((4, 16), float32)
    for name in "dropout", "softmax_dropout":
        np.testing.assert_array_equal(device.run(name, x=x, **options) != 0, bits(key))
        np.testing.assert_array_equal(getattr(reference, name)(x, **options) != 0, bits(key))


def test_a_results_file_reads():
    rows = results.read(FOLDER.parent / "data" / "results_v1.csv")
    assert len(rows) == 16
    assert [(row.contender, row.nanoseconds) for row in rows[:2]] == [
        ("numbasoftmax", 89395),
        ("PyTorch", 216869),
    ]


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
def test_an_exported_model_keeps_its_values_and_gradients(one_rank):
    """The model returns each forward operator's result, each backward operator's, and a mask."""
    program = torch.export.load(FOLDER / "model.pt2")
    used = {str(getattr(node.target, "_schema", "")) for node in program.graph.nodes}
    assert used >= set(lines("schemas.txt"))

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
