"""Rows whose blocks meet in global memory, as on a card with no clusters."""

import numpy as np
import pytest
import torch
from cases import arguments_for, combinations, normal
from devices import GPU, GPU_CODE, on

import numbasoftmax as ns
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.gpu.runtime import memory
from numbasoftmax.gpu.runtime.phantom import programs


@ns.rowwise
def second_softmax(x):
    """Two rounds, of which the second needs the first."""
    return ns.softmax(x * ns.softmax(x))


@on(GPU_CODE, sanitize=True)
@pytest.mark.parametrize(
    ("name", "strategy", "blocks", "dtype"),
    [
        ("softmax", "cluster", 3, "float16"),
        ("cross_entropy_with_grad", "parked", 2, "float32"),
        ("logsumexp", "streamed", 5, "float64"),
    ],
)
def test_one_round(device, name, strategy, blocks, dtype):
    x = normal((device.size(3000, 5), blocks * 32 * 8 - 3), dtype)
    x[0, -1], x[1, 0], x[2, x.shape[1] // 2] = 12, 12, 12
    with forced(strategy=strategy, threads=32, blocks=blocks, cooperative=True):
        assert programs(ns.softmax, x)[0].plan.cooperative
        device.check(name, **arguments_for(name, x))


@on(GPU_CODE, sanitize=True)
@combinations("function strategy", (second_softmax, ns.sparsemax), ("cluster", "streamed"))
def test_rounds_that_follow_each_other_or_repeat(device, function, strategy):
    x = normal((device.size(2000, 3), 403))
    with forced(strategy=strategy, threads=64, blocks=2, cooperative=True):
        got = device.get(function(device.put(x)))
    np.testing.assert_allclose(got, function(x), rtol=1e-4, atol=1e-6)


@on(GPU_CODE, sanitize=True)
def test_rows_side_by_side(device):
    x = normal((3, 70, 20))
    with forced(strategy="streamed", across=8, threads=8, blocks=3, cooperative=True):
        device.check("softmax", x=x, axis=1)


@on(*GPU)
def test_many_streams_and_their_graphs_with_the_most_blocks_to_a_row(device):
    x = torch.randn(40, 300_001, device="cuda")
    streams = [torch.cuda.Stream(priority=-(n % 4)) for n in range(24)]
    results, graphs = [], [torch.cuda.CUDAGraph() for _ in streams]
    with forced(strategy="streamed", blocks=memory.device("cuda:0").card.most_blocks):
        expected = ns.softmax(x)
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.graph(graph, stream=stream):
                results.append(ns.softmax(x))
        for _ in range(3):
            for stream, graph in zip(streams, graphs, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
                    results.append(ns.softmax(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(expected, x.softmax(-1))
    assert all(torch.equal(each, expected) for each in results)
