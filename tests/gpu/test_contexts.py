"""Green contexts, and a context that is reset: on a model of the driver, and on a GPU."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from cases import assert_close, normal
from cuda.bindings import driver as cu
from devices import GPU, on
from processes import start, succeed

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu.planning.plan import Card
from numbasoftmax.gpu.runtime import contexts, driver, memory
from numbasoftmax.gpu.runtime.contexts import check, entered
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.ops.dispatch import forget_plans

PRIMARY, GREEN, STREAM = 100, 200, 50
WIDE = (64, 400_000)  # takes clusters of 16 on a whole H100
FACTS = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 132,
    "L2_CACHE_SIZE": 60 << 20,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 << 10,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
}


class Driver:
    """An H100 with a green context. A kernel's handle is the identity of its context."""

    def __init__(self):
        self.stack, self.streams, self.launched = [PRIMARY], {}, []
        self.identities, self.sms = {PRIMARY: 1, GREEN: 2}, {PRIMARY: 132, GREEN: 16}
        word = ctypes.c_void_p
        self.callbacks = {
            b"cuCtxGetId": ctypes.CFUNCTYPE(ctypes.c_int, word, word)(self.identify),
            b"cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 4)(self.launch),
        }

    def identify(self, _, address):
        if self.stack:
            ctypes.c_uint64.from_address(address).value = self.identities[self.stack[-1]]
        return 0 if self.stack else 201

    def launch(self, config, function, *_):
        stream = ctypes.c_uint64.from_address(config + 32).value
        context = self.streams.get(stream, self.stack[-1])
        if function != self.identities[context]:
            return 400
        self.launched.append(context)
        return 0

    def __getattr__(self, name):
        answers = {
            "cuInit": lambda _: 0,
            "cuDeviceGet": lambda ordinal: ordinal,
            "cuDriverGetVersion": lambda: 13000,
            "cuDeviceGetAttribute": lambda a, _: FACTS[a.name.removeprefix("CU_DEVICE_ATTRIBUTE_")],
            "cuGetProcAddress": lambda name, *_: (
                ctypes.cast(self.callbacks[name], ctypes.c_void_p).value
            ),
            "cuDevicePrimaryCtxRetain": lambda _: PRIMARY,
            "cuCtxPushCurrent": self.stack.append,
            "cuCtxPopCurrent": self.stack.pop,
            "cuCtxGetCurrent": lambda: self.stack[-1],
            "cuCtxGetDevice": lambda: 0 if self.stack else -1,
            "cuCtxGetId": self.identities.get,
            "cuStreamGetCtx": self.streams.get,
            "cuCtxGetDevResource": lambda c, _: SimpleNamespace(
                sm=SimpleNamespace(smCount=self.sms[c])
            ),
            "cuModuleLoadData": lambda _: self.identities[self.stack[-1]],
            "cuModuleGetFunction": lambda module, _: module,
            "cuFuncGetAttribute": lambda *_: 0,
            "cuFuncSetAttribute": lambda *_: 0,
            "cuMemsetD32Async": lambda *_: 0,
            "cuDeviceGetName": lambda *_: b"NVIDIA H100",
            "cuStreamIsCapturing": lambda _: 0,
            "cuOccupancyMaxPotentialClusterSize": lambda *_: 9 if self.stack[-1] == GREEN else 18,
        }
        return (lambda *given: (0, answers[name](*given))) if name[0] == "c" else getattr(cu, name)


@pytest.fixture
def model(monkeypatch):
    model = Driver()
    monkeypatch.delenv(contexts.AS_CARD, raising=False)
    for module in (driver, contexts):
        monkeypatch.setattr(module, "cu", model)
    monkeypatch.setattr(driver, "to_cubin", lambda *_: b".nv.constant0.kernel")
    monkeypatch.setattr(driver, "_launch_attributes", driver._launch_attributes.__wrapped__)
    monkeypatch.setitem(memory.DEVICES, "cuda:99", driver.Gpu(0))

    def softmax(stream):
        """The context that it ran in."""
        model.stream = stream
        ns.softmax(Phantom(WIDE, device="cuda:99"))
        [context], model.launched = model.launched, []
        return context

    kind = type(ns.arrays.kind_of(Phantom(())))
    monkeypatch.setattr(kind, "stream", lambda *_: model.stream, raising=False)
    model.softmax = softmax
    yield model
    forget_plans()


def test_work_is_planned_for_the_context_of_its_stream(model):
    model.streams[STREAM] = GREEN
    assert [model.softmax(s) for s in (0, STREAM, STREAM, 0)] == [PRIMARY, GREEN, GREEN, PRIMARY]
    model.stack.append(GREEN)
    assert model.softmax(0) == GREEN
    model.stack.clear()
    assert model.softmax(0) == PRIMARY
    family = memory.DEVICES["cuda:99"].family.values()
    assert [gpu.card[:3] for gpu in family] == [((9, 0), 132, 16), ((9, 0), 16, 8)]
    assert {gpu.card.l2 for gpu in family} == {60 << 20}
    kernels = [kernel for gpu in family for kernel in gpu.functions]
    blocks = [(dict(each.settings)["CLUSTER_SIZE"], each.cooperative) for each in kernels]
    assert blocks[0] == (16, False) and blocks[1][0] <= 8


def test_a_gpu_plays_an_older_card_and_says_so(model, monkeypatch):
    monkeypatch.setenv(contexts.AS_CARD, "T4")
    gpu = driver.Gpu(0)
    assert (gpu.name, gpu.capability) == ("NVIDIA H100 with T4 plans", (9, 0))
    assert (gpu.card.capability, gpu.card.cluster, gpu.card.shared) == ((7, 5), 1, 64 << 10)
    for name in ("B200", "t4"):
        monkeypatch.setenv(contexts.AS_CARD, name)
        with pytest.raises(ValueError, match="can play only T4, A100"):
            driver.Gpu(0)


def test_a_streams_handle_may_pass_to_another_context(model):
    for context in (PRIMARY, GREEN, PRIMARY):
        model.streams[STREAM] = context
        assert [model.softmax(STREAM), model.softmax(STREAM)] == [context] * 2


def test_a_context_that_was_reset_loads_its_kernels_again(model):
    model.softmax(0)
    model.identities[PRIMARY] = 3
    assert model.softmax(0) == PRIMARY


@pytest.mark.parametrize("largest", [1, 2, 4, 8])
def test_no_plan_needs_a_larger_cluster_than_the_driver_allows(largest):
    for width in (1000, 20_000, 50_257, 400_000, 2**20, 2**22):
        for shape, axis in [((1, width), 1), ((512, width), 1), ((width, 64), 0)]:
            [program] = programs(ns.softmax, Phantom(shape), axis, card=Card((9, 0), 16, largest))
            assert program.plan.blocks <= (8 if program.plan.cooperative else largest)


@on(*GPU)
def test_the_driver_confirms_a_whole_h100s_clusters(device):
    card = memory.device("cuda:0").card
    assert card.sms == torch.cuda.get_device_properties(0).multi_processor_count
    if (card.capability, card.sms) == ((9, 0), 132):
        assert card.largest_cluster == 16


@on(*GPU)
def test_a_green_context(device):
    if check(cu.cuDriverGetVersion()) < 12050:
        pytest.skip("needs green contexts")
    x = normal(WIDE)
    here = device.put(x)
    outs = [torch.zeros_like(here) for _ in range(3)]
    torch.cuda.synchronize()
    card = check(cu.cuDeviceGet(0))
    whole = check(cu.cuDeviceGetDevResource(card, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    parts = check(cu.cuDevSmResourceSplitByCount(1, whole, 0, 16)[:2])
    description = check(cu.cuDevResourceGenerateDesc(parts[:1], 1))
    flags = int(cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    green = check(cu.cuGreenCtxCreate(description, card, flags))  # lasts as long as the process
    stream = check(
        cu.cuGreenCtxStreamCreate(green, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), 0)
    )

    ns.softmax(here, out=outs[0])
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        ns.softmax(here, out=outs[1])
    check(cu.cuStreamSynchronize(stream))
    with entered(check(cu.cuCtxFromGreenCtx(green))):
        ns.softmax(here, out=outs[2])
        check(cu.cuCtxSynchronize())
    assert memory.device("cuda:0").owner(int(stream)).card.sms == parts[0].sm.smCount
    for out in outs:
        assert_close(device.get(out[::21]), reference.softmax(x[::21]))


@on(*GPU)
def test_a_call_after_numba_closes_the_gpu(device, tmp_path):
    program = """
        from cuda.bindings import driver
        from numbasoftmax.gpu.toolchain import cuda

        for _ in range(3):
            y = ns.softmax(cuda.to_device(x)).copy_to_host()
            np.testing.assert_allclose(y, reference.softmax(x), 1e-5)
            cuda.close()
            driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])  # numba-cuda may not
    """
    succeed(start(program, tmp_path))
