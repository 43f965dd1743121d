"""A vocabulary split over real processes, which talk over gloo; and one rank over NCCL."""

import sys
from datetime import timedelta
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from cases import assert_close, bfloat16, float32, inf, nan, normal, scale_of
from devices import GPU, TORCH_CPU, on, to_numpy
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as partitioner
from torch_cases import (
    assert_near,
    counting,
    head_inputs,
    randn,
    result_and_gradients,
    token_labels,
)

import numbasoftmax.torch as nst
from numbasoftmax import reference

CLASSES = 75
LABELS = np.array([[0, 74, -100, 5], [40, 41, 1, 0]])
SPLITS = [(0, 5, 41, 75), (0, 0, 74, 75), (0, 41, 41, 75), (0, 75, 75, 75)]


def logits_for(dtype, awkward):
    x = normal((2, 4, CLASSES))
    x[0, 0], x[0, 0, 0] = -20, 10  # a loss near 0
    x[0, 1] += 1e4 if dtype == float32 else 0
    x[0, 2] = nan  # ignored by the loss
    if awkward:
        x[0, 3, 41:], x[1, 0, :5], x[1, 1], x[1, 2, -1] = -inf, -inf, -inf, inf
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
    x = device.put(normal((2, 25)))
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
    options |= {"weight": counting(hidden, (CLASSES,)) / 50, "label_smoothing": 0.1}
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


def check_the_heads_refusals(device):
    """The last rank alone is wrong. All raise, and are still in step for the next call."""
    hidden, weight, bias = head_inputs(device, CLASSES // 3)
    labels, last = token_labels(hidden, CLASSES), dist.get_rank() == 2
    good = {"hidden": hidden, "linear_weight": weight, "labels": labels, "group": dist.group.WORLD}
    for wrong, message in [
        ({"linear_weight": weight.T}, "features" if last else "rank 2"),
        ({"linear_bias": bias.float()}, "linear_bias" if last else "rank 2"),
        ({"labels": labels[1:]}, "labels has shape" if last else "rank 2"),
        ({"labels": labels.flip(0)}, "differ in their labels"),
        ({"hidden": hidden[1:], "labels": labels[1:]}, "shape or type of hidden"),
        ({"hidden": hidden.detach()}, "needs a gradient"),
        ({"reduction": "average"}, "differ in their options"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            nst.linear_cross_entropy(**good | (wrong if last else {}))
    with pytest.raises(ValueError, match="labels holds"):
        nst.linear_cross_entropy(**good | {"labels": labels.cpu().clamp(min=CLASSES)})


def rank_main(rank, device, store, thorough):
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=240), world_size=3, rank=rank
    )
    check_the_heads_refusals(device)
    for cuts in SPLITS:
        check_everything(device, cuts, None)
        check_head(device, cuts, dist.group.WORLD)
    pair = dist.new_group([0, 2])
    if rank != 1:
        check_everything(device, (0, 41, 75), pair, bfloat16 if device in GPU else float32)
        check_head(device, (0, 41, 75), pair)
    check_refusals(device)
    check_in_place(device, SPLITS[0])
    if thorough:
        check_compiled(device, SPLITS[0])
        check_two_heads(device, [(512, 488, 7), (500, 500, 7)], "inductor")
        check_two_heads(device, [(0, 500, 500), (300, 500, 200)], "aot_eager", budget=0.5)
    dist.destroy_process_group()


@on(TORCH_CPU, *GPU)
def test_one_two_and_three_ranks_with_uneven_and_empty_slices(
    device, tmp_path, monkeypatch, request
):
    """One test, since each process takes seconds to start. All ranks share one GPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    thorough = device in GPU or request.config.option.thorough
    dist.init_process_group("gloo", f"file://{tmp_path / 'alone'}", world_size=1, rank=0)
    try:
        check_everything(device, (0, CLASSES), None)  # the other ranks then find kernels compiled
        check_head(device, (0, CLASSES), dist.group.WORLD)
        if thorough:
            check_compiled(device, (0, CLASSES))
    finally:
        dist.destroy_process_group()
    torch.multiprocessing.spawn(rank_main, (device, tmp_path / "store", thorough), nprocs=3)


@on(*GPU)
def test_one_rank_over_nccl(device, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), world_size=1, rank=0)
    try:
        x = logits_for(float32, False)
        check_log_softmax(device, x, ..., None)
        check_loss(device, x, ..., None, label_smoothing=0.1)
        check_head(device, (0, CLASSES), dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def test_cpu_the_compiler_sees_every_collective(tmp_path, monkeypatch):
    """It keeps those that it sees in order, and neither repeats nor merges these."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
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
    assert counts == [2 + 1 + 4, 2]


def test_cpu_no_process_group_is_a_clear_error():
    with pytest.raises(RuntimeError, match="init_process_group"):
        nst.sharded_log_softmax(torch.zeros(2, 3))
