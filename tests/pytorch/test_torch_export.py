"""Every function exports with any sizes, as calls of a few operators."""

import pytest
import torch
import torch.distributed as dist
from devices import TORCH_CPU
from torch.fx.experimental.proxy_tensor import make_fx
from torch_cases import CALLS, assert_near, counting, inputs_on, labels_for, result_and_gradients

import numbasoftmax as ns
import numbasoftmax.torch as nst

EVALUATE = torch.ops.numbasoftmax.evaluate.default


@nst.rowwise
def centred(x, gain, *, by):
    return gain * (x - x.mean()) * by


def every_function(x, bias):
    labels, layer, world = labels_for(x), bias.T @ bias, dist.group.WORLD
    temperature = 1 + counting(x, labels.shape).double()
    calls = (call for name, call in CALLS.items() if name != "softmax, transposed")
    results = [
        *(call(x, bias) for call in calls),
        nst.softmax(x, top_k=3, temperature=temperature),
        nst.cross_entropy(x, x.exp(), reduction="none"),
        nst.cross_entropy(x, labels, weight=bias[0].detach().abs()),
        nst.causal_lm_loss(x, labels),
        nst.CrossEntropyLoss()(x.mT, labels),
        *nst.log_probs(x, labels, return_entropy=True),
        nst.kl_divergence(x, bias),
        nst.sparsemax(x),
        nst.sample(x, seed=1, return_log_prob=True)[1],
        centred(x, bias, by=temperature),
        nst.linear_cross_entropy(x, layer, labels),
        nst.linear_cross_entropy(x, layer, labels, group=world),
        nst.linear_log_probs(x, layer, labels, temperature=temperature),
        nst.sharded_cross_entropy(x, labels, label_smoothing=0.1),
        nst.sharded_log_softmax(x),
    ]
    return torch.stack([y.sin().sum() for y in results])


class Model(torch.nn.Module):
    def forward(self, x, bias):
        return every_function(x, bias)


def operators_of(program):
    targets = (node.target for node in program.graph.nodes)
    return {t.__name__ for t in targets if getattr(t, "namespace", "") == "numbasoftmax"}


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_cpu_every_function_exports_with_any_sizes(strict, one_rank):
    batch, time, width = (torch.export.Dim(name, min=2, max=5000) for name in "btw")
    sizes = {0: batch, 1: time, 2: width}, {0: time, 1: width}
    program = torch.export.export(
        Model(), inputs_on(TORCH_CPU), dynamic_shapes=sizes, strict=strict
    )
    names = "evaluate", "split_rows", "split_log_softmax"
    assert operators_of(program) == {f"{name}.default" for name in names}
    decomposed = program.run_decompositions({})
    inputs = inputs_on(TORCH_CPU, (3, 4, 6))
    expected = result_and_gradients(every_function, *inputs)
    for each in program, decomposed:
        assert_near(result_and_gradients(each.module(), *inputs), expected)


def test_cpu_an_exported_model_has_forward_mode_and_torch_func():
    class Softmax(torch.nn.Module):
        def forward(self, x):
            return nst.softmax(x)

    x = inputs_on(TORCH_CPU)[0].detach()
    exported = torch.export.export(Softmax(), (x,)).module()
    assert_near(*(torch.func.jvp(f, (x,), (x,)) for f in (exported, lambda x: x.softmax(-1))))


def test_cpu_a_traced_backward_pass_reads_no_statistics_of_another_release():
    def step(x):
        return result_and_gradients(nst.entropy, x)

    x = inputs_on(TORCH_CPU)[0]
    traced, changed = make_fx(step)(x), 0
    for node in traced.graph.find_nodes(op="call_function", target=EVALUATE):
        changed += ns.__version__ in node.args[0]
        node.update_arg(0, node.args[0].replace(ns.__version__, "0.0.1"))
    traced.recompile()
    assert changed == 2
    assert_near(traced(x.detach()), step(x))
