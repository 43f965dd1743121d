"""Arithmetic on shapes and strides. Strides count elements."""

from collections.abc import Sequence
from math import prod

Shape = tuple[int, ...]


def resolve_axes(axis: int | Shape | None, ndim: int) -> Shape:
    """An integer, a tuple or None, as sorted axes from 0. A 0-d array takes 0 and -1."""
    if axis is None:
        return tuple(range(ndim))
    given = axis if isinstance(axis, tuple) else (axis,)
    count, shown = max(ndim, 1), given[0] if len(given) == 1 else given
    if not all(-count <= a < count for a in given):
        raise ValueError(f"axis is {shown}, but must lie in [{-count}, {count - 1}]")
    axes = sorted(a % count for a in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis is {shown}, but must not name an axis twice")
    return tuple(axes) if ndim else ()


def slowest_first(shape: Shape, strides: Shape) -> list[int]:
    """The axes in the order of memory. A broadcast array has no such order, and gets C order."""
    order = list(range(len(shape)))
    moving = [a for a in order if shape[a] > 1]
    if all(strides[a] for a in moving):
        for place, axis in zip(moving, sorted(moving, key=lambda a: -abs(strides[a])), strict=True):
            order[place] = axis
    return order


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """The strides of a new array whose axes lie in `order`, by default C order."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def broadcast(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """Strides that repeat an array over `target`, or None when it does not broadcast to it."""
    missing = len(target) - len(shape)
    if missing < 0 or any(n not in (1, m) for n, m in zip(shape, target[missing:], strict=True)):
        return None
    return (0,) * missing + tuple(s if n > 1 else 0 for n, s in zip(shape, strides, strict=True))


def merge(shape: Shape, axes: Sequence[int], operands: Sequence[Shape]) -> list[Shape]:
    """Walk `axes` in as few loops as every operand allows.

    Each loop is its size, followed by the stride of each operand.
    """
    loops: list[Shape] = []
    for axis in axes:
        size, steps = shape[axis], tuple(strides[axis] for strides in operands)
        if size == 1:
            continue
        if loops and loops[-1][1:] == tuple(step * size for step in steps):
            size *= loops.pop()[0]
        loops.append((size, *steps))
    return loops


def extent(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The bytes that an array spans, from its first element: the lowest, and past the highest."""
    if not prod(shape):
        return 0, 0
    reach = [(n - 1) * s * itemsize for n, s in zip(shape, strides, strict=True)]
    return sum(r for r in reach if r < 0), sum(r for r in reach if r > 0) + itemsize


def overlaps_itself(shape: Shape, strides: Shape) -> bool:
    """Whether two elements may share an address. Exact for whatever slicing can make."""
    reach = 0
    for stride, size in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (size - 1)
    return False
