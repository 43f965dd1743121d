"""Which CUDA context a stream's work runs in, and how much of the card that context has."""

import contextlib
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver as cu

from ..compiling import toolkit
from ..planning.plan import CARDS, PORTABLE_CLUSTER, Card, architecture_of

AS_CARD = "NUMBASOFTMAX_AS_CARD"  # an environment variable: a name for `as_another_card`
_DEFAULT_STREAMS = (0, 1, 2)  # null, legacy and per-thread: each is the current context's own
_LARGEST_CLUSTER = 16
_EMPTY_KERNEL = b""".version 7.8
.target sm_90
.address_size 64
.visible .entry empty() { ret; }
\0"""


def check(result: tuple[Any, ...]) -> Any:
    """The value that a driver call returned."""
    if result[0]:
        raise _error_for(cu.CUresult(result[0]).name)
    return result[-1]


def _error_for(status: str) -> Exception:
    """Where the installation is at fault, the error says how to mend it."""
    message = f"the CUDA driver reports {status}"
    match status.removeprefix("CUDA_ERROR_"):
        case "OUT_OF_MEMORY":
            return MemoryError(message)
        case "NO_DEVICE":
            message += ": it sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        case "STUB_LIBRARY":
            message += ": the toolkit's stub was loaded. Take its folder off LD_LIBRARY_PATH"
        case "SYSTEM_DRIVER_MISMATCH" | "COMPAT_NOT_SUPPORTED_ON_DEVICE":
            message += (
                ": its library and its kernel module have different versions. Restart the machine "
                "if the driver was just updated, or else install the NVIDIA driver again"
            )
        case (
            "CALL_REQUIRES_NEWER_DRIVER"
            | "UNSUPPORTED_PTX_VERSION"
            | "INVALID_IMAGE"
            | "NO_BINARY_FOR_GPU"
        ):
            message += (
                ": it is too old for the CUDA toolkit that compiled the kernel. Install a newer "
                f"NVIDIA driver, or else a toolkit that suits this one. {toolkit.advice()}"
            )
    return RuntimeError(message)


@contextlib.contextmanager
def entered(context: Any) -> Iterator[None]:
    check(cu.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


class Contexts:
    """Those of one card."""

    def __init__(self, ordinal: int) -> None:
        driver, bindings = check(cu.cuDriverGetVersion()), cu.CUDA_VERSION // 1000
        if 0 < driver < 1000 * bindings:
            raise RuntimeError(toolkit.old_driver(driver, bindings))
        check(cu.cuInit(0))
        self.device = check(cu.cuDeviceGet(ordinal))
        self.retained = check(cu.cuDevicePrimaryCtxRetain(self.device))

    def primary(self) -> Any:
        if cu.cuCtxGetId(self.retained)[0]:  # it was reset, as `numba.cuda.close` does
            self.retained = check(cu.cuDevicePrimaryCtxRetain(self.device))
        return self.retained

    def of_stream(self, stream: int) -> Any:
        if stream in _DEFAULT_STREAMS:
            failed, device = cu.cuCtxGetDevice()
            on_this_card = not failed and int(device) == int(self.device)
            return check(cu.cuCtxGetCurrent()) if on_this_card else self.primary()
        reply = cu.cuStreamGetCtx(stream)
        if reply[0] == cu.CUresult.CUDA_ERROR_NOT_SUPPORTED:  # some drivers, for a green context
            reply = cu.cuCtxFromGreenCtx(check(cu.cuStreamGetGreenCtx(stream)))
        return check(reply)


def card_of(context: Any, device: Any) -> Card:
    """What the driver says of a card, and of the part of it that a context has."""

    def ask(name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, device)))

    major, minor = ask("COMPUTE_CAPABILITY_MAJOR"), ask("COMPUTE_CAPABILITY_MINOR")
    if (major, minor) < (7, 5):
        raise RuntimeError(f"the GPU has compute capability {major}.{minor}, but needs 7.5")
    facts = architecture_of((major, minor))._replace(
        sms=ask("MULTIPROCESSOR_COUNT"),
        l2=ask("L2_CACHE_SIZE"),
        shared=ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        threads=ask("MAX_THREADS_PER_MULTIPROCESSOR"),
        blocks=ask("MAX_BLOCKS_PER_MULTIPROCESSOR"),
    )
    card = Card((major, minor), facts.sms, reported=facts)
    with entered(context):
        if check(cu.cuDriverGetVersion()) >= 12040:  # the first with green contexts
            kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            failed, resource = cu.cuCtxGetDevResource(context, kind)
            card = card if failed else card._replace(sms=resource.sm.smCount)
        return card._replace(largest_cluster=_largest_cluster(card)) if major >= 9 else card


def as_another_card(card: Card, name: str) -> Card:
    """A card that plans and compiles as an older one does, but keeps its own SMs and L2.

    That checks the other card's kernels, and shows what its plans cost. It cannot show its speed.
    """
    older = {each: other for each, other in CARDS.items() if other.capability <= card.capability}
    if name not in older:
        raise ValueError(f"{AS_CARD} is {name!r}, but this GPU can play only {', '.join(older)}")
    facts = older[name].architecture
    if facts.shared > card.shared:
        raise ValueError(f"{AS_CARD} is {name!r}, which has more shared memory than this GPU")
    return card._replace(capability=older[name].capability, reported=facts._replace(l2=card.l2))


def _largest_cluster(card: Card) -> int | None:
    """Of blocks that each fill an SM, so that it holds for every kernel."""
    failed, module = cu.cuModuleLoadData(_EMPTY_KERNEL)
    if failed:  # some containers leave out the driver's own compiler
        return None
    function = check(cu.cuModuleGetFunction(module, b"empty"))
    allow(function, _LARGEST_CLUSTER, card.shared)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = _LARGEST_CLUSTER, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = 1024, 1, 1
    config.sharedMemBytes = card.shared
    failed, blocks = cu.cuOccupancyMaxPotentialClusterSize(function, config)
    return None if failed else min(1 << max(blocks.bit_length() - 1, 0), _LARGEST_CLUSTER)


def allow(function: Any, cluster: int, shared: int) -> None:
    """Lift a kernel's default limits, to these blocks in a cluster and bytes of shared memory."""
    which = cu.CUfunction_attribute
    if cluster > PORTABLE_CLUSTER:
        large = which.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        check(cu.cuFuncSetAttribute(function, large, 1))
    if shared:
        fixed = check(cu.cuFuncGetAttribute(which.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
        dynamic = which.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, dynamic, shared - fixed))
