"""Repeat the launches of an earlier call, when only the tensors' addresses have changed.

Checking a call and finding its plans takes several times as long as launching a small kernel.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..ops.call import Launch, launches
from ..registry import PLAN_CACHES

MOST_RECORDINGS = 4096


class Recording(NamedTuple):
    """Places count the call's tensors, and then each result as it is made."""

    steps: list[tuple[Any, ...]]  # runner, allocators, its inputs' places, numbers, scalars
    results: list[int]


_recordings: dict[Hashable, Recording | None] = {}
PLAN_CACHES.append(_recordings.clear)


def replayed(
    function: Callable[..., Sequence[Tensor]], key: Hashable, tensors: Sequence[Tensor], *args: Any
) -> Sequence[Tensor]:
    """`function(*args)`, which must only run our kernels. `key` names all but its `tensors`."""
    key = key, *[(x.dtype, x.shape, x.stride(), x.device, x.is_neg()) for x in tensors]
    if (recording := _recordings.get(key)) is None:
        return function(*args) if key in _recordings else _record(function, key, tensors, args)
    arrays = list(tensors)
    for runner, allocators, places, numbers, scalars in recording.steps:
        like, addresses = arrays[places[0]], [arrays[place].data_ptr() for place in places]
        for allocate in allocators:
            arrays.append(result := allocate(like))
            addresses.append(result.data_ptr())
        runner(addresses + numbers, scalars, like)
    return [arrays[place] for place in recording.results]


def _record(
    function: Callable[..., Sequence[Tensor]], key: Hashable, tensors: Sequence[Tensor], args: Any
) -> Sequence[Tensor]:
    token = launches.set(seen := [])
    try:
        results = function(*args)
    finally:
        launches.reset(token)
    if len(_recordings) >= MOST_RECORDINGS:
        _recordings.clear()
    if len(set(map(id, tensors))) == len(tensors):  # or else nothing tells which one a kernel read
        _recordings[key] = _recording(seen, tensors, results)
    return results


def _recording(
    seen: list[Launch], tensors: Sequence[Tensor], results: Sequence[Tensor]
) -> Recording | None:
    """None if the call did more than launch: if it copied a tensor, or read one on the host."""
    places = {id(x): place for place, x in enumerate(tensors)}
    steps, unread = [], {id(x) for x in tensors if x.is_cpu}
    for call, inputs, made, numbers, scalars in seen:
        read = [id(array) for array, _ in inputs.values()]
        if call.runner is None or None in call.allocators or not places.keys() >= set(read):
            return None
        if "temperature" in inputs and inputs["temperature"][0].is_cpu:  # its values are checked
            return None
        steps.append((call.runner, call.allocators, [places[k] for k in read], numbers, scalars))
        places |= {id(result): place for place, result in enumerate(made, len(places))}
        unread.difference_update(read)
    if unread or not all(id(result) in places for result in results):
        return None
    return Recording(steps, [places[id(result)] for result in results])
