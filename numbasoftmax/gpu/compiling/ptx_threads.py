"""The compiled twins of `instructions/threads.py`."""

from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder

from ...job import ITEMSIZE
from .. import instructions
from ..instructions import nested
from ..values import Format
from .ptx import F32, I1, I8, I32, I64, asm, cast, each, shared_address, twin

_EXPECT = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"


def _shuffle(b: IRBuilder, mode: str, limit: int, value: Any, distance: Any) -> Any:
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {limit}, -1;"

    def move(item: Any) -> Any:
        if item.type in (F32, I32):
            return asm(b, text, [item.type], item, cast(b, distance, I32), memory=True)[0]
        bits = b.bitcast(item, I64)
        low, high = (b.zext(move(b.trunc(b.lshr(bits, I64(s)), I32)), I64) for s in (0, 32))
        return b.bitcast(b.or_(low, b.shl(high, I64(32))), item.type)

    return nested(
        lambda leaf: each(move, leaf) if isinstance(leaf, np.ndarray) else move(leaf), value
    )


@twin
def shuffle_xor(b: IRBuilder, value: Any, distance: Any) -> Any:
    return _shuffle(b, "bfly", 31, value, distance)


@twin
def shuffle_up(b: IRBuilder, value: Any, distance: Any) -> Any:
    return _shuffle(b, "up", 0, value, distance)


@twin
def shuffle_from(b: IRBuilder, value: Any, lane: Any) -> Any:
    return _shuffle(b, "idx", 31, value, lane)


@twin
def any_lane(b: IRBuilder, flag: Any) -> Any:
    vote = "setp.ne.u32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.u32 $0, 1, 0, p;"
    text = f"{{ .reg .pred p; {vote} }}"
    return b.trunc(asm(b, text, [I32], cast(b, flag, I32), memory=True)[0], I1)


@twin
def wait_for_earlier_kernels(b: IRBuilder) -> None:
    asm(b, "griddepcontrol.wait;", [], memory=True)


@twin
def mailbox(b: IRBuilder, size: int, number: int = 0) -> Any:
    name = f"mailbox{number}"
    if name not in b.module.globals:
        array = ir.GlobalVariable(b.module, ir.ArrayType(I8, size), name, addrspace=3)
        array.linkage, array.align = "linkonce_odr", 16
        array.initializer = array.value_type(ir.Undefined)
    return b.ptrtoint(b.addrspacecast(b.module.globals[name], I8.as_pointer()), I64)


@twin
def expect(b: IRBuilder, barrier: Any, size: int) -> None:
    text = f"mbarrier.init.shared::cta.b64 [$0], 1; {_EXPECT} fence.mbarrier_init.release.cluster;"
    asm(b, text, [], shared_address(b, barrier), cast(b, size, I32), memory=True)


@twin
def expect_again(b: IRBuilder, barrier: Any, size: int) -> None:
    asm(b, _EXPECT, [], shared_address(b, barrier), cast(b, size, I32), memory=True)


@twin
def cluster_arrive(b: IRBuilder) -> None:
    asm(b, "barrier.cluster.arrive.relaxed;", [], memory=True)


@twin
def cluster_wait(b: IRBuilder) -> None:
    asm(b, "barrier.cluster.wait;", [], memory=True)


@twin
def send(b: IRBuilder, address: Any, barrier: Any, rank: Any, state: Any, kind: Format) -> None:
    target, counter = (
        asm(b, "mapa.shared::cluster.u32 $0, $1, $2;", [I32], place, cast(b, rank, I32))[0]
        for place in (shared_address(b, address), shared_address(b, barrier))
    )
    size = ITEMSIZE[kind.dtype]
    store = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f{8 * size}"
    for i, value in enumerate(np.concatenate(instructions.tiles_of(state, kind)).flat):
        asm(b, f"{store} [$0+{i * size}], $1, [$2];", [], target, value, counter, memory=True)


@twin
def receive(b: IRBuilder, barrier: Any, before: Any = 0) -> None:
    wait = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [$0], $1"
    text = f"{{ .reg .pred p; again: {wait}; @!p bra again; }}"
    parity = b.and_(cast(b, before, I32), I32(1))
    asm(b, text, [], shared_address(b, barrier), parity, memory=True)
