"""The launch shape for rows that stay in registers: how many threads and blocks share each."""

from .access import Placed
from .demand import BLOCK, FULL_TILE, TILE, Demand
from .plan import Card, Overrides, Plan, ceil_div, power_of_two

ROOMY_TILE = 40  # registers of data that still fit in 64, where little else is kept
BUSY = 256  # threads to an SM, below which rows are spread thinner


def rounded(vectors: int) -> int:
    """Rounded up to three significant bits, so that a growing width compiles few kernels."""
    step = max(power_of_two(vectors) // 8, 1)
    return ceil_div(vectors, step) * step


def _fewest_blocks(blocks: int, needed: int) -> int:
    """A cluster may have any size, though edits that 0.1.0 forked take it for a power of two. Each
    size is another kernel, so a sixteenth is not worth saving."""
    return needed if 2 < needed <= blocks * 7 // 8 else blocks


def in_registers(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> Plan | None:
    threads, blocks = _team(placed, row, card, overrides)
    if overrides.vectors:
        team = power_of_two(ceil_div(row.vectors, overrides.vectors))
        most = overrides.threads or max(threads, 8 * row.warp)
        blocks = overrides.blocks or max(min(team // most, card.cluster), 1)
        threads = power_of_two(ceil_div(team, power_of_two(blocks)))
    elif overrides.threads:
        blocks = power_of_two(ceil_div(row.vectors * row.registers, FULL_TILE * overrides.threads))
    elif overrides.blocks:
        threads = max(threads * blocks // power_of_two(overrides.blocks), row.warp)
    threads, blocks = overrides.threads or threads, overrides.blocks or blocks
    vectors = overrides.vectors or rounded(ceil_div(row.vectors, threads * blocks))
    tile = vectors * row.registers
    if tile > (row.room if blocks > 1 else FULL_TILE) and vectors > 1 and not overrides.sets_shape:
        return None
    trims = not (overrides.blocks or placed.edits) and row.sets * blocks > 16 * card.sms
    plain_double = row.itemsize == 8 and row.width > 1 and placed.tiles == 1 and not row.heavy
    if trims and plain_double and (threads, tile) == (512, TILE) and not overrides.sets_shape:
        vectors, tile = vectors + 1, ROOMY_TILE  # fewer blocks, with as many to an SM
    if vectors * threads * blocks < row.vectors or tile > 4 * FULL_TILE:
        raise ValueError(
            f"{blocks} block(s) of {threads} threads with {vectors} vectors each cannot hold a row "
            f"of {row.vectors} vectors in registers"
        )
    cap = _cap(placed, row, threads, blocks, tile)
    if trims:
        blocks = _fewest_blocks(blocks, ceil_div(row.vectors, threads * vectors))
    if blocks > 1:
        reason = "the row needs the registers of several blocks"
        return row.plan("cluster", reason, threads, vectors, blocks=blocks, registers=cap)
    block = 256 if vectors * row.size < 16 else 128  # blocks can only be started so fast
    groups = max((overrides.block_size or block) // (threads * row.across), 1)
    name = "block" if threads > row.warp else "warp"
    reason = f"a {name} can hold the row"
    return row.plan(name, reason, threads, vectors, groups=groups, registers=cap)


def _cap(placed: Placed, row: Demand, threads: int, blocks: int, tile: int) -> int:
    """A limit on registers, where the compiler would take a few too many for one more block."""
    if row.heavy and threads in (256, 512) and tile <= TILE and row.itemsize < 8:
        # 1,024 threads to an SM hide the barriers, even where a few registers spill.
        # The sampler's many rounds would spill too many.
        return 80 if placed.rounds > 2 and not row.writes and threads == 256 else 64
    narrow = row.itemsize == 2 and row.writes and placed.has_one_round
    if narrow and row.heavy and threads == 256 and tile <= ROOMY_TILE:
        return 64
    if narrow and placed.job.get("index") and placed.limited and placed.tiles == 1:
        return 128 if TILE < tile <= FULL_TILE else 0  # its two paths would take 168
    if row.heavy and threads == 256 and tile > FULL_TILE:
        return 128
    if row.width == 1 or placed.tiles > 1 or any(map(placed.job.get, ("mask", "bias", "index"))):
        return 0
    if row.itemsize == 2 and threads <= 256 and TILE < tile <= FULL_TILE:
        two_suffice = tile == FULL_TILE and blocks <= 4 and not placed.peeled(row.width)
        return 0 if two_suffice else 80  # three blocks to an SM, at the risk of a spill
    if row.itemsize == 8 and threads == 512 and tile <= ROOMY_TILE:
        return 64  # two, not one
    return 0


def _crowds_full_tile(placed: Placed, row: Demand) -> bool:
    """Whether sums, peeled ends and further loads would make it spill from 80 registers."""
    threads = power_of_two(ceil_div(row.vectors * row.registers, FULL_TILE))
    tile = rounded(ceil_div(row.vectors, threads)) * row.registers
    shifted = any(placed.access(o, row.width, 1) == "shifted" for o in placed.fetched)
    loads = (
        placed.job.get("mask") or placed.job.get("bias") or (shifted and not placed.job.invariant)
    )
    return tile + 4 * (placed.operation.sums + placed.peeled(row.width)) + 16 * bool(loads) > 76


def _to_read_lines(row: Demand) -> int:
    """The fewest threads to a row with which a warp still makes good use of each cache line."""
    if row.width * row.pack * row.itemsize < 16:  # L1 serves up to four loads and 28 bytes a thread
        return min(power_of_two(max(ceil_div(row.vectors, 4), ceil_div(row.read, 28))), 8)
    return min(power_of_two(row.vectors), 16 if row.itemsize == 4 and row.vectors >= 32 else 8)


def _team(placed: Placed, row: Demand, card: Card, overrides: Overrides) -> tuple[int, int]:
    """The threads of a block, and the blocks, that share a row."""
    team = power_of_two(ceil_div(row.vectors * row.registers, TILE))
    if row.across > 1 and team * row.across > 128 and (team > 4 or row.itemsize == 2):
        team //= 2  # each thread merges the summaries of many warps, so fewer do better
    if row.across == 1:
        large = team > ((16 if placed.limited else 32) if placed.job.get("index") else 64)
        if row.itemsize == 2 and large and not (row.heavy or _crowds_full_tile(placed, row)):
            team //= 2  # they fill registers by half: it takes a full tile to keep memory busy
        fewest = power_of_two(ceil_div(row.vectors, max(FULL_TILE // row.registers, 1)))
        team = max(min(team, power_of_two(row.vectors)), fewest, _to_read_lines(row))
    busy = power_of_two(ceil_div(card.sms * BUSY, row.sets * row.across))
    team, warp = max(team, min(busy, power_of_two(row.vectors))), row.warp
    if overrides.strategy == "warp":
        return min(team, warp), 1
    if overrides.strategy == "block":
        return max(min(team, 16 * warp), 2 * warp), 1
    if card.cluster == 1 or (row.held <= BLOCK and overrides.strategy != "cluster"):
        return min(team, 16 * warp), 1
    overflows = row.itemsize > 2 and row.held > card.cluster * 256 * row.room
    threads = max(min(team // 2, (16 if overflows else 8) * warp), warp)
    return threads, max(2, min(team // threads, card.cluster))
