"""What an operation hands to a scan or a selection, and what it reads back from a scan."""

from .compiling.compiler import inline
from .compiling.frame import Cursor, Frame
from .compiling.memory import peek, peek_lane, poke
from .compiling.vectors import Vector, cast, compressed, count_set, every, view, where
from .hooks import Row
from .spec import COUNT, FLOOR_VALUE, HIGH, IDS, KEYS, LIST, LOW, LOW_VALUE


@inline
def to_scan(at: Cursor, row: Row, plane: int, values: Vector) -> None:
    """Put a vector in one of the buffer's planes, which is scanned in place after this pass."""
    poke(row.slot + plane * at.job.plane, values)


@inline
def scanned(at: Cursor, row: Row, plane: int) -> Vector:
    """What an earlier round's scan left in a plane."""
    return peek(row.slot + plane * at.job.plane, at.job.zero)


@inline
def ordered(job: Frame, values: Vector) -> Vector:
    """Floats as integers in the same order, with one zero and one NaN. None is below `-most`."""
    bits = view(values + 0, job.integers)
    numbers = where(bits < 0, bits ^ job.most, bits)
    return where(values == values, numbers, -job.most if job.nan_least else job.most)


@inline
def unordered(job: Frame, keys: Vector) -> Vector:
    """The reverse of `ordered`, but for NaN."""
    return view(where(keys < 0, keys ^ job.most, keys), job.zero)


@inline
def offer(at: Cursor, row: Row, values: Vector, payloads: Vector) -> Vector:
    """Add the values in a selection's present bracket to its candidates, each with a payload: the
    value to write, or its weight. Returns the payloads that count towards the total weight."""
    job, scratch = at.job, row.known.scratch
    if not job.along:  # rows that lie side by side offer all that they have
        key = scratch + KEYS + at.column * job.size
        poke(key, where(at.live & (values == values), ordered(job, values), -job.most))
        poke(key + LIST, payloads)
        return payloads
    # In a short row the branch would cost more than it saves.
    if not (job.skips_chunks and every(values < peek_lane(scratch + LOW_VALUE, values))):
        keys, count = ordered(job, values), peek(scratch + COUNT, at.column)
        low, high = peek_lane(scratch + LOW, keys), peek_lane(scratch + HIGH, keys)
        wanted, end = at.live & (keys >= low) & (keys <= high), scratch + count * job.itemsize
        poke(end + KEYS, compressed(keys, wanted))
        poke(end + KEYS + LIST, compressed(payloads, wanted))
        if job.takes_top[row.known.round_index]:
            poke(end + IDS, compressed(cast(job.lane_column, keys) + at.column, wanted))
        poke(scratch + COUNT, count + count_set(wanted))
    return where(at.live & (values >= peek_lane(scratch + FLOOR_VALUE, values)), payloads, 0)
