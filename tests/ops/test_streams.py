"""Streams, CUDA graphs and threads."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from cases import (
    EVERY_FUNCTION,
    WRITES_OUT,
    arguments_for,
    assert_close,
    assert_right,
    normal,
    poisoned,
)
from devices import FORCED, GPU, GPU_LIBRARIES, OnHost, every_real_device, on

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.lab.examples import rms_norm

SHAPE = (5, 75)
WITH_SCRATCH = ("softmax", "sequence_softmax", "cross_entropy_with_grad")


def call(name, arguments):
    return getattr(ns, name)(**arguments)


def floats_of(arguments):
    return sorted({"x", "y", "dy", "logits"} & set(arguments))


def side_stream(device, arrays):
    """A stream that the default one does not wait for, as PyTorch and as the library sees it."""
    if device.name == "gpu-cupy":
        stream = pytest.importorskip("cupy").cuda.Stream(non_blocking=True)
        return torch.cuda.ExternalStream(stream.ptr), stream
    stream = torch.cuda.Stream()
    if device.name == "gpu-numba":
        from numbasoftmax.gpu.toolchain import cuda

        for array in arrays:
            if hasattr(array, "stream"):
                array.stream = cuda.external_stream(stream.cuda_stream)
        return stream, nullcontext()
    return stream, torch.cuda.stream(stream)


@on(*GPU_LIBRARIES)
@pytest.mark.parametrize("name", EVERY_FUNCTION)
def test_work_waits_for_its_input_on_the_callers_stream(device, name):
    arguments = arguments_for(name, normal(SHAPE))
    here = device.put_all(arguments)
    call(name, here)  # compiling would outlast the delay
    torch.cuda.synchronize()
    late = torch.as_tensor(here[floats_of(here)[0]], device="cuda")
    values = late.clone()
    late.fill_(np.nan)
    stream, current = side_stream(device, here.values())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        late.copy_(values)
    with current:
        result = call(name, here)
    stream.synchronize()
    assert_right(name, arguments, device.get_all(result))


def capture(function):
    gc.collect()  # a finaliser that frees GPU memory would end the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def assert_replays(device, name, **on_host):
    copies = {key: np.array(values).view(OnHost) for key, values in on_host.items()}
    here = device.put_all(arguments_for(name, normal(SHAPE), **copies))
    graph, result = capture(lambda: call(name, here))
    for copy in copies.values():
        copy[...] = 0  # the graph must not read the caller's array again
    for seed in (1, 2):
        arguments = arguments_for(name, normal(SHAPE, seed=seed), **on_host)
        for key in floats_of(arguments):
            here[key].copy_(device.put(arguments[key]))
        litter = [torch.full((2**k,), -1, device="cuda") for k in range(16)]
        graph.replay()
        assert_right(name, arguments, device.get_all(result))
        assert all((array == -1).all() for array in litter), "the graph used freed memory"


@on(*GPU)
@pytest.mark.parametrize("name", EVERY_FUNCTION)
def test_a_graph_replays_on_new_input(device, name):
    assert_replays(device, name)


@on(*FORCED if GPU else [])
def test_a_graph_replays_in_every_strategy(device):
    assert_replays(device, "softmax")


@on(*GPU)
def test_a_graph_keeps_the_small_arrays_that_came_from_the_host(device):
    assert_replays(device, "softmax", lengths=[0, 75, 7, 40, 1])
    assert_replays(device, "cross_entropy_with_grad", labels=[0, 74, -100, 7, 1])
    assert_replays(device, "sequence_softmax", offsets=[0, 2, 2, 5])


@on(*GPU)
@pytest.mark.parametrize("rows", [5, 40_000])
def test_a_graph_replays_a_formula_and_its_gradient(device, rows):
    """With many rows the gain's gradient is tallied, and with few it has a second stage."""
    x, gain = normal((rows, 256)), normal(256, seed=1)
    here = [device.put(x), device.put(gain)]

    def both():
        y = rms_norm(*here)
        return y, *rms_norm.backward(y, *here)

    graph, results = capture(both)
    here[0].copy_(device.put(normal(x.shape, seed=2)))
    graph.replay()
    assert all(map(torch.equal, results, both()))


@on(*GPU_LIBRARIES[1:2])
@pytest.mark.parametrize("name", WITH_SCRATCH)
def test_a_cupy_graph_replays(device, name):
    import cupy

    shape = (2, 300_000) if name == "softmax" else SHAPE
    arguments = arguments_for(name, normal(shape))
    here = device.put_all(arguments | {"out": poisoned(shape)})
    torch.cuda.synchronize()
    gc.collect()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = call(name, here)
        graph = stream.end_capture()
        arguments[WRITES_OUT[name]] = normal(shape, seed=1)
        here[WRITES_OUT[name]].set(arguments[WRITES_OUT[name]])
        litter = [cupy.full(2**k, -1, np.int32) for k in range(16)]
        graph.launch(stream)
        stream.synchronize()
    assert_right(name, arguments, device.get_all(result))
    assert all((array.get() == -1).all() for array in litter), "the graph used freed memory"


@on(*GPU_LIBRARIES[2:])
def test_a_graph_captures_numba_arrays_when_nothing_is_allocated(device):
    x = normal(SHAPE)
    here, out = device.put(x), device.put(poisoned(SHAPE))
    ns.softmax(here, out=device.put(poisoned(SHAPE)))
    stream, _ = side_stream(device, [here, out])
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        ns.softmax(here, out=out)
    graph.replay()
    torch.cuda.synchronize()
    assert_close(device.get(out), reference.softmax(x))


@on(*GPU)
@pytest.mark.parametrize("name", ["dropout", "softmax_dropout"])
def test_a_graph_never_silently_repeats_a_mask(device, name):
    x = normal(SHAPE)
    here, seed = device.put(x), torch.zeros(1, dtype=torch.int64, device="cuda")

    def record():
        with pytest.raises(RuntimeError, match="seed"):
            getattr(ns, name)(here, 0.5)
        return getattr(ns, name)(here, 0.5, seed=seed)

    graph, y = capture(record)
    for value in (3, -1):
        seed.fill_(value)
        graph.replay()
        assert_close(device.get(y), getattr(reference, name)(x, 0.5, seed=value % 2**64))


@every_real_device
def test_eight_threads_on_their_own_streams(device):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()) if device in GPU else nullcontext():
            for name in WITH_SCRATCH:
                shape = (2, 300_000) if name == "softmax" else (70 + seed, 523)
                arguments = arguments_for(name, normal(shape, seed=seed))
                here = device.put_all(arguments)
                results = [call(name, here) for _ in range(10)]
                for result in results[::3]:
                    assert_right(name, arguments, device.get_all(result))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@on(*GPU)
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_work_runs_on_the_arrays_own_gpu(device):
    x = normal(SHAPE)
    second = device.put(x).to("cuda:1")
    y = ns.softmax(second)
    assert (y.device, torch.cuda.current_device()) == (second.device, 0)
    assert_close(device.get(y), reference.softmax(x))
    with pytest.raises(ValueError, match="dy"):
        ns.softmax_backward(device.put(x), y)
