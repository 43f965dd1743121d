"""A vocabulary split over real processes, which talk over gloo; and one rank over NCCL."""

import sys
from functools import partial
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from cases import assert_close, bfloat16, float32, inf, nan, normal, scale_of
from devices import GPU, TORCH_CPU, on, to_numpy
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from ranks import LOOPBACK, on_ranks
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as partitioner
from torch_cases import (
    EVERY_LOSS_OPTION,
    assert_near,
    counting,
    head_inputs,
    randn,
    result_and_gradients,
    token_labels,
)

import numbasoftmax.torch as nst
from numbasoftmax import reference
from numbasoftmax.torch import _sharding

CLASSES = 36  # so few that most slices share the kernels of the whole
LABELS = np.array([[0, 35, -100, 5], [20, 21, 1, 0]])
SPLITS = [(0, 5, 21, 36), (0, 0, 35, 36), (0, 21, 21, 36), (0, 36, 36, 36)]


def logits_for(dtype, awkward):
    x = normal((2, 4, CLASSES))
    x[0, 0], x[0, 0, 0] = -20, 10  # a loss near 0
    x[0, 1] += 1e4 if dtype == float32 else 0
    x[0, 2] = nan  # ignored by the loss
    if awkward:
        x[0, 3, 21:], x[1, 0, :5], x[1, 1], x[1, 2, -1] = -inf, -inf, -inf, inf
    return x.astype(dtype)


def check_log_softmax(device, x, mine, group, function=nst.sharded_log_softmax):
    dy, shard = normal(x.shape, x.dtype, seed=1), device.put(x[mine]).detach().requires_grad_()
    y = function(shard, group=group)
    y.backward(device.put(dy[mine]))
    whole = {"dy": dy, "y": reference.log_softmax(x).astype(x.dtype)}
    assert_close(to_numpy(y), reference.log_softmax(x)[mine])
    scale = scale_of("log_softmax_backward", whole)[mine]
    assert_close(to_numpy(shard.grad), reference.log_softmax_backward(**whole)[mine], scale)


def check_loss(device, x, mine, group, function=nst.sharded_cross_entropy, **options):
    shard = device.put(x[mine]).detach().requires_grad_()
    loss = function(shard, device.put(LABELS), group=group, **options)
    (2 * loss).sum().backward()
    right, grad = reference.cross_entropy_with_grad(x, LABELS, **options)
    scale = scale_of("cross_entropy_with_grad", {"logits": x, "labels": LABELS} | options)
    assert_close(to_numpy(loss), right)
    assert_close(to_numpy(shard.grad), 2 * grad[mine], 2 * scale[mine])
    losses = [None] * dist.get_world_size(group)
    dist.all_gather_object(losses, to_numpy(loss).tobytes(), group)
    assert len(set(losses)) == 1


def check_everything(device, cuts, group, dtype=float32):
    rank = dist.get_rank(group)
    mine = np.s_[..., cuts[rank] : cuts[rank + 1]]
    for awkward in (False, True):
        x = logits_for(dtype, awkward)
        check_log_softmax(device, x, mine, group)
        for reduction, smoothing in product(["mean", "sum", "none"], [0, 0.1]):
            check_loss(device, x, mine, group, reduction=reduction, label_smoothing=smoothing)


def check_refusals(device):
    x = device.put(normal((2, CLASSES // 3)))
    with pytest.raises(ValueError, match="labels"):
        nst.sharded_cross_entropy(x, [0, CLASSES])
    with pytest.raises(ValueError, match="labels"):
        nst.sharded_cross_entropy(x, [0])
    with pytest.raises(ValueError, match="reduction"):
        nst.sharded_cross_entropy(x, [0, 1], reduction="average")
    if x.is_cuda:
        loss = nst.sharded_cross_entropy(x, device.put(np.array([CLASSES, 0])), reduction="none")
        assert loss.isnan().tolist() == [True, False]


def check_compiled(device, cuts):
    rank = dist.get_rank()
    mine, x = np.s_[..., cuts[rank] : cuts[rank + 1]], logits_for(float32, False)
    for check, function in [
        (check_log_softmax, nst.sharded_log_softmax),
        (check_loss, nst.sharded_cross_entropy),
    ]:
        compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
        check(device, x, mine, None, compiled)
    compiler = partial(torch.compile, fullgraph=True, backend="aot_eager")
    check_head(device, cuts, dist.group.WORLD, compiler)


def check_in_place(device, cuts):
    rank, seen = dist.get_rank(), []

    def loss(shard, labels, group):
        logits = shard.clone()
        logits.register_hook(lambda gradient: seen.append(gradient.data_ptr()))
        seen.append(logits.data_ptr())
        return nst.sharded_cross_entropy(logits, labels, group=group, inplace_backward=True)

    check_loss(
        device, logits_for(float32, False), np.s_[..., cuts[rank] : cuts[rank + 1]], None, loss
    )
    assert seen[0] == seen[1]


def two_heads(first, second, labels):
    """Nothing but their order tells these collectives apart, and one is PyTorch's own."""
    heads = first.sin(), second.sin()
    losses = [nst.sharded_log_softmax(head).square().sum() for head in heads]
    total = collectives.all_reduce(first.detach().square().sum(-1), "sum", dist.group.WORLD)
    return losses[0] + 2 * losses[1], total, *(nst.sharded_cross_entropy(h, labels) for h in heads)


def check_two_heads(device, widths, backend, budget=1.0):
    """Which head is the larger depends on the rank, and the compiler schedules by size."""
    rank, labels, results = dist.get_rank(), device.put(np.arange(64) * 15), []
    for function in (two_heads, torch.compile(two_heads, fullgraph=True, backend=backend)):
        heads = [
            device.put(normal((64, of_head[rank]), seed=2 * rank + i)).clone().requires_grad_()
            for i, of_head in enumerate(widths)
        ]
        with partitioner.patch(activation_memory_budget=budget):
            own, total, first, second = function(*heads, labels)
            (own / 1000 + first + 3 * second).backward()
        results.append([own, 1 * total, first, second, *(head.grad for head in heads)])
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)
    torch.compiler.reset()


def head_loss(hidden, weight, bias, temperature, **options):
    options |= EVERY_LOSS_OPTION | {"weight": counting(hidden, (CLASSES,)).double() / 20}
    labels = token_labels(hidden, CLASSES)
    return nst.linear_cross_entropy(hidden, weight, labels, linear_bias=bias, **options)


def head_log_probs(hidden, weight, bias, temperature, **options):
    options |= {"linear_bias": bias, "temperature": temperature, "return_entropy": True}
    ids = token_labels(hidden, CLASSES)
    return torch.stack(nst.linear_log_probs(hidden, weight, ids, softcap=3.0, **options))


def check_head(device, cuts, group, wrap=lambda f: f):
    """Each rank gets the whole layer's results, and its own rows of the layer's gradients."""
    mine = slice(*cuts[dist.get_rank(group) :][:2])
    hidden, *layer = head_inputs(device, CLASSES)
    temperature = randn(device, (3, 9), seed=4).detach().exp().requires_grad_()
    shards = [x.detach()[mine].requires_grad_() for x in layer]
    for function in head_loss, head_log_probs:
        expected = result_and_gradients(function, hidden, *layer, temperature)
        expected[2:4] = [gradient[mine] for gradient in expected[2:4]]
        sharded = wrap(partial(function, group=group))
        assert_near(result_and_gradients(sharded, hidden, *shards, temperature), expected)


def assert_all_raise(function, good, table):
    """The last rank alone is wrong. All raise, and are still in step for the next call.

    A line has what that rank changes, its message, and the others' if it is not the same.
    """
    last = dist.get_rank() == 2
    for wrong, own, *others in table:
        with pytest.raises((TypeError, ValueError), match=own if last or not others else others[0]):
            function(**good | (wrong if last else {}))


VALUES, FACTS, TOLD = "differ in their labels", "differ in their options", "rank 2"


def other_labels(labels):
    """Changes that a sum, plain or weighted by place, would miss."""
    for change in [1, -1, 0], [2, -1, 0], [1, -2, 1]:
        other = labels.clone()
        other.view(-1)[2:5] += torch.tensor(change, device=labels.device)
        yield other


def check_the_heads_refusals(device):
    hidden, weight, bias = head_inputs(device, CLASSES // 3)
    labels, ones = token_labels(hidden, CLASSES), torch.ones(CLASSES, device=device.place)
    layer = {"hidden": hidden, "linear_weight": weight, "group": dist.group.WORLD}
    good = layer | {"labels": labels, "weight": ones}
    table = [
        ({"linear_weight": weight.T}, "features", TOLD),
        ({"linear_bias": bias.float()}, "linear_bias", TOLD),
        ({"labels": labels[1:]}, "labels has shape", TOLD),
        ({"labels": "abc"}, "labels", TOLD),
        ({"reduction": "average"}, "reduction", TOLD),
        ({"z_loss": None}, "z_loss", TOLD),
        ({"labels": labels.flip(0)}, VALUES),
        *(({"labels": other}, VALUES) for other in other_labels(labels)),
        ({"weight": ones.cumsum(0)}, VALUES),
        ({"weight": None}, FACTS),
        ({"hidden": hidden[1:], "labels": labels[1:]}, "shape or type"),
        ({"hidden": hidden.float(), "linear_weight": weight.float()}, "shape or type"),
        ({"hidden": hidden.detach()}, "needs a gradient"),
        ({"reduction": "sum"}, FACTS),
        ({"ignore_index": 3}, FACTS),
    ]
    assert_all_raise(nst.linear_cross_entropy, good, table)
    with pytest.raises(ValueError, match="labels holds"):
        nst.linear_cross_entropy(**good | {"labels": labels.cpu().clamp(min=CLASSES)})
    t = 1 + counting(hidden, labels.shape).double()
    table = [({"temperature": each}, VALUES) for each in (t + 1e-12, t.flip(0), -t)]
    table += [({"temperature": 2.0}, FACTS), ({"return_entropy": True}, FACTS)]
    assert_all_raise(nst.linear_log_probs, layer | {"ids": labels, "temperature": t}, table)


def sharded_inputs(device):
    return device.put(normal((2, 4, CLASSES // 3))), torch.tensor(LABELS.clip(0) // 2 + 2)


def check_ranks_that_differ(device):
    """With labels on the host, the loss may wait for a GPU."""
    x, labels = sharded_inputs(device)
    table = [
        *(({"labels": other}, VALUES) for other in other_labels(labels)),
        ({"labels": labels + 1}, VALUES),
        ({"labels": labels + CLASSES}, VALUES),
        ({"labels": labels[1:]}, "labels has shape", TOLD),
        ({"labels": labels.float()}, "integers", TOLD),
        ({"label_smoothing": 2}, "label_smoothing", TOLD),
        ({"logits": x[1:], "labels": labels[1:]}, "shape or type"),
        ({"logits": x.double()}, "shape or type"),
        ({"label_smoothing": 0.1}, FACTS),
        ({"reduction": "sum"}, FACTS),
        ({"ignore_index": 2}, FACTS),
    ]
    assert_all_raise(nst.sharded_cross_entropy, {"logits": x, "labels": labels}, table)
    table = [
        ({"x": x[0, 0, 0]}, "last axis", TOLD),
        ({"x": x[1:]}, "shape or type"),
        ({"x": x.transpose(0, 1)}, "shape or type"),
        ({"x": x.half()}, "shape or type"),
        ({"x": x.clone().requires_grad_()}, "needs a gradient"),
    ]
    assert_all_raise(nst.sharded_log_softmax, {"x": x}, table)


def check_ranks_that_differ_and_may_not_wait(device):
    """As over NCCL, with labels on the GPU."""
    (x, labels), last = sharded_inputs(device), dist.get_rank() == 2
    labels = labels.to(x.device)
    good = {"logits": x, "labels": labels}
    with patch.multiple(_sharding, _may_wait=lambda _: False, _is_on_host=lambda _: False):
        assert nst.sharded_cross_entropy(**good).isfinite()
        for wrong in [
            {"labels": labels.flip(0)},
            {"labels": torch.full_like(labels, -100), "reduction": "sum"},
            {"label_smoothing": 0.1},
            {"logits": x.double()},
        ]:
            assert nst.sharded_cross_entropy(**good | (wrong if last else {})).isnan().all()
        assert nst.sharded_log_softmax(x.double() if last else x).isnan().all()
        if last:
            with pytest.raises(ValueError, match="labels has shape"):
                nst.sharded_cross_entropy(x, labels[1:])
        else:
            assert nst.sharded_cross_entropy(**good).isnan()


def rank_main(device, thorough):
    check_the_heads_refusals(device)
    check_ranks_that_differ(device)
    check_ranks_that_differ_and_may_not_wait(device)
    for cuts in SPLITS:
        check_everything(device, cuts, None)
        check_head(device, cuts, dist.group.WORLD)
    pair = dist.new_group([0, 2])
    if dist.get_rank() != 1:
        check_everything(device, (0, 21, 36), pair, bfloat16 if device in GPU else float32)
        check_head(device, (0, 21, 36), pair)
    check_refusals(device)
    check_in_place(device, SPLITS[0])
    if thorough:
        check_compiled(device, SPLITS[0])
        check_two_heads(device, [(512, 488, 7), (500, 500, 7)], "inductor")
        check_two_heads(device, [(0, 500, 500), (300, 500, 200)], "aot_eager", budget=0.5)


@on(TORCH_CPU, *GPU)
def test_one_two_and_three_ranks_with_uneven_and_empty_slices(
    device, tmp_path, monkeypatch, request
):
    """One test, since each process takes seconds to start. All ranks share one GPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    thorough = request.config.option.thorough
    dist.init_process_group("gloo", f"file://{tmp_path / 'alone'}", world_size=1, rank=0)
    try:
        check_everything(device, (0, CLASSES), None)  # the other ranks then find kernels compiled
        check_head(device, (0, CLASSES), dist.group.WORLD)
        if thorough:
            check_compiled(device, (0, CLASSES))
    finally:
        dist.destroy_process_group()
    # A fork saves each rank the imports, but is not safe with CUDA or Inductor.
    method = "spawn" if GPU or thorough or sys.platform != "linux" else "fork"
    on_ranks(3, tmp_path, rank_main, device, thorough, method=method)


@on(*GPU)
def test_one_rank_over_nccl(device, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), world_size=1, rank=0)
    try:
        x = logits_for(float32, False)
        check_log_softmax(device, x, ..., None)
        check_loss(device, x, ..., None, label_smoothing=0.1)
        check_head(device, (0, CLASSES), dist.group.WORLD)
        check_nothing_waits(device)
    finally:
        dist.destroy_process_group()


def check_nothing_waits(device):
    x, labels = sharded_inputs(device)
    x, labels = x.detach().requires_grad_(), labels.to(x.device) % x.shape[-1]

    def both(x):
        loss = nst.sharded_cross_entropy(x, labels, label_smoothing=0.1)
        return loss + nst.sharded_log_softmax(x)

    expected = result_and_gradients(both, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = result_and_gradients(both, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, expected)


def test_cpu_the_compiler_sees_every_collective(tmp_path, monkeypatch):
    """It keeps those that it sees in order, and neither repeats nor merges these."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    counts = []

    def count(graph, inputs):
        counts.append(sum("all_reduce" in str(node.target) for node in graph.graph.nodes))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=count, partition_fn=min_cut_rematerialization_partition)
    dist.init_process_group("gloo", f"file://{tmp_path / 'alone'}", world_size=1, rank=0)
    try:
        check_two_heads(TORCH_CPU, [(1000,), (1000,)], backend)
    finally:
        dist.destroy_process_group()
    assert counts == [4 + 1 + 4, 2]


def test_cpu_what_a_split_vocabulary_cannot_differentiate_is_refused(one_rank):
    x, labels = sharded_inputs(TORCH_CPU)
    x = x.detach().requires_grad_()
    for function in nst.sharded_log_softmax, partial(nst.sharded_cross_entropy, labels=labels % 12):
        with pytest.raises(RuntimeError, match="forward mode"):
            torch.func.jvp(function, (x,), (x,))
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivatives"):
            first.square().sum().backward()


def test_cpu_no_process_group_is_a_clear_error():
    with pytest.raises(RuntimeError, match="init_process_group"):
        nst.sharded_log_softmax(torch.zeros(2, 3))
