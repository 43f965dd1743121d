"""`DTensor`, DDP and FSDP, in real processes that talk over gloo."""

from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from devices import TORCH_CPU
from ranks import on_ranks
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch_cases import EVERY_LOSS_OPTION, assert_near, head_inputs, randn, token_labels

import numbasoftmax.torch as nst
from numbasoftmax.torch._products import Product

CLASSES = 21  # and 3 x 9 tokens, so two ranks never hold equal parts
LABELS = token_labels(torch.empty(3, 9, 1), CLASSES)
WEIGHTS = torch.arange(CLASSES).double() / 20


@nst.rowwise
def norm(x, gain, *, shift):
    return gain * x / np.sqrt(np.mean(x * x)) + shift


# Each takes logits, a row that all share, and a number for each token.
CALLS = {
    "softmax": lambda x, row, each: nst.softmax(x, bias=row, causal="top_left"),
    "log_softmax": lambda x, row, each: nst.log_softmax(x, 1),
    "logsumexp": lambda x, row, each: nst.logsumexp(x, keepdim=True),
    "dropout": lambda x, row, each: nst.dropout(x, seed=1),
    "sample": lambda x, row, each: nst.sample(x, seed=1, return_log_prob=True)[1],
    "kl_divergence": lambda x, row, each: nst.kl_divergence(row, x),
    "top_k": lambda x, row, each: nst.top_k(x, 3)[0],
    "sequence_softmax": lambda x, row, each: nst.sequence_softmax(x, [0, 1, 3]),
    "softmax_dropout": lambda x, row, each: nst.softmax_dropout(x, 0.3, seed=1, bias=row),
    "causal_lm_loss": lambda x, row, each: nst.causal_lm_loss(x, LABELS, None, torch.tensor(9)),
    "CrossEntropyLoss": lambda x, row, each: nst.CrossEntropyLoss()(x.mT, LABELS),
    "a formula": lambda x, row, each: norm(x, row, shift=each),
    "loss": lambda x, row, each: nst.cross_entropy(x, LABELS),
    "weighted loss": lambda x, row, each: nst.cross_entropy(x, LABELS, weight=WEIGHTS),
    "loss with every option": lambda x, row, each: nst.cross_entropy(
        x, LABELS, weight=WEIGHTS, **EVERY_LOSS_OPTION
    ),
    "log_probs": lambda x, row, each: sum(
        nst.log_probs(x, LABELS, temperature=each.exp(), return_entropy=True)
    ),
}


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def results(call, inputs):
    y = whole(call(*inputs))
    gradients = torch.autograd.grad(y.sin().sum(), inputs, allow_unused=True)
    return [y, *(whole(each) for each in gradients if each is not None)]


def spread(mesh, inputs, placements):
    pairs = zip(inputs, placements, strict=True)
    return [distribute_tensor(x.detach(), mesh, each).requires_grad_() for x, each in pairs]


def check_dtensors(mesh, layouts, names):
    inputs = [randn(TORCH_CPU, s, seed=k) for k, s in enumerate([(3, 9, CLASSES), CLASSES, (3, 9)])]
    same = [Replicate()] * mesh.ndim
    for name, layout in product(names, layouts):
        call = CALLS[name]
        got = results(call, spread(mesh, inputs, [layout, same, same]))
        assert_near({(name, str(layout)): got}, {(name, str(layout)): results(call, inputs)})


def check_what_is_sent(mesh):
    x = randn(TORCH_CPU, (3, 9, CLASSES)).detach()
    rows, classes = (distribute_tensor(x, mesh, [Shard(axis)]) for axis in (0, 2))
    with CommDebugMode() as sent:
        assert nst.softmax(rows).placements == nst.entropy(rows).placements == (Shard(0),)
    assert not sent.get_total_counts()
    with CommDebugMode() as sent:
        nst.cross_entropy(classes, LABELS), nst.log_probs(classes, LABELS)
    assert not [name for name in sent.get_comm_counts() if "gather" in str(name)]
    with pytest.raises(TypeError, match="knows its own group"):
        nst.sharded_cross_entropy(classes, LABELS)
    halves = DTensor.from_local(x / 2, mesh, [Partial()])
    assert_near(nst.entropy(halves).full_tensor(), nst.entropy(x))
    torch.manual_seed(dist.get_rank())
    mine = nst.dropout(distribute_tensor(x, mesh, [Replicate()])).to_local()
    torch.manual_seed(0)
    assert torch.equal(mine, nst.dropout(x))


def check_logits_of_dtensors(mesh):
    inputs, same = head_inputs(TORCH_CPU, CLASSES), [Replicate()]
    uses = (
        partial(nst.cross_entropy, labels=LABELS),
        partial(nst.log_probs, ids=LABELS),
        nst.entropy,
    )
    for use, layout in product(uses, [([Shard(1)], same, same), (same, [Shard(0)], [Shard(0)])]):
        with patch.object(Product, "whole", None):
            got = results(lambda *x, f=use: f(nst.Logits(*x)), spread(mesh, inputs, layout))
        assert_near(got, results(lambda *x, f=use: f(F.linear(*x)), inputs))


class Model(torch.nn.Module):
    """It ends as a causal model of Transformers does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = torch.nn.Embedding(CLASSES, 8), torch.nn.Linear(8, CLASSES)

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids):
        logits = self.head(self.words(ids).sin()) / 2
        loss = F.cross_entropy(logits.float().view(-1, CLASSES), ids.flip(0).flatten())
        return {"loss": loss, "logits": logits}


def sharded(model, head_apart):
    for part in [model.words, *[model.head] * head_apart, model]:
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    return model


WRAPPERS = {
    "DDP": torch.nn.parallel.DistributedDataParallel,
    "DDP, as in Trainer": partial(
        torch.nn.parallel.DistributedDataParallel, find_unused_parameters=True
    ),
    "FSDP": partial(sharded, head_apart=False),
    "FSDP, the head apart": partial(sharded, head_apart=True),
    "the first FSDP": partial(
        FullyShardedDataParallel,
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
        device_id=torch.device("cpu"),
    ),
}


def trained(model, loss_of):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.5), []
    for step in range(3):
        ids = (LABELS.clamp(min=0) + dist.get_rank() + step) % CLASSES
        (loss := loss_of(model(ids))).backward()
        found += [loss, *(whole(x.grad).clone() for x in model.parameters())]
        optimizer.step()
        optimizer.zero_grad()
    return found


def check_training():
    for name, wrap in WRAPPERS.items():
        with patch.object(Product, "whole", None):
            got = trained(wrap(nst.fuse_head(Model())), lambda output: output["loss"])
        expected = trained(wrap(Model()), lambda output: output["loss"])
        torch.testing.assert_close({name: got}, {name: expected})
        for use in nst.entropy, torch.sin:
            models = wrap(nst.fuse_head(Model())), wrap(Model())
            found = ({name: trained(m, lambda y, f=use: f(y["logits"]).mean())} for m in models)
            torch.testing.assert_close(*found)


def rank_main(names):
    if dist.get_world_size() == 4:
        layouts = [Shard(0), Shard(2)], [Shard(1), Shard(1)], [Shard(2), Shard(2)]
        check_dtensors(init_device_mesh("cpu", (2, 2)), layouts, names)
    else:
        mesh = init_device_mesh("cpu", (2,))
        check_dtensors(mesh, [[Shard(0)], [Shard(1)], [Shard(2)]], names)
        check_what_is_sent(mesh)
        check_logits_of_dtensors(mesh)
        check_training()


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.thorough)])
def test_cpu_dtensors_ddp_and_fsdp(ranks, tmp_path, request):
    """One test, since each process takes seconds to start."""
    names = list(CALLS) if request.config.option.thorough else ["softmax", "a formula", "loss"]
    on_ranks(ranks, tmp_path, rank_main, names)


def test_cpu_a_dtensor_works_in_compiled_code(one_rank):
    (x,) = spread(init_device_mesh("cpu", (1,)), [randn(TORCH_CPU, (3, 9, CLASSES))], [[Shard(0)]])
    for name in "logsumexp", "loss":
        call = partial(CALLS[name], row=None, each=None)
        compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
        assert_near(results(compiled, [x]), results(call, [x]))
