"""Repeat the launches of an earlier call, when only the tensors' addresses have changed.

Checking a call and finding its plans takes several times as long as launching a small kernel.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..ops.call import Launch, launches
from ..registry import PLAN_CACHES

MOST_RECORDINGS = 4096
_CHECKED = {"temperature", "top_k", "top_p", "min_p"}  # on the host, their values are


class Recording(NamedTuple):
    """Places count the call's tensors, and then each result as it is made."""

    steps: list[tuple[Any, ...]]  # runner, allocators, its inputs' places, numbers, scalars
    results: list[int]


_recordings: dict[Hashable, Recording | None] = {}
PLAN_CACHES.append(_recordings.clear)


def replaying(kernel: Callable[..., Any], places: Sequence[int]) -> Callable[..., Any]:
    """An operator's kernel, `replayed`. Its tensors, which may be None, are in these places."""
    signature = inspect.signature(kernel)
    others = operator.itemgetter(*(k for k in range(len(signature.parameters)) if k not in places))
    single = signature.return_annotation is Tensor
    listed = (lambda *inputs: [kernel(*inputs)]) if single else kernel

    @functools.wraps(kernel)
    def run(*inputs: Any) -> Any:
        given = [place for place in places if inputs[place] is not None]
        key = kernel, repr(others(inputs)), *given  # which tells 1 from True, and 0.0 from -0.0
        results = replayed(listed, key, [inputs[place] for place in given], *inputs)
        return results[0] if single else tuple(results)

    return run


def replayed(
    function: Callable[..., Sequence[Tensor]], key: Hashable, tensors: Sequence[Tensor], *args: Any
) -> Sequence[Tensor]:
    """`function(*args)`, which must only run our kernels. `key` names all but its `tensors`."""
    key = (key,)
    for x in tensors:
        key += x.dtype, x.shape, x.stride(), x.device, x.is_neg()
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
    seen: list[Launch] = []
    token = launches.set(seen)
    try:
        results = function(*args)
    finally:
        launches.reset(token)
    if len(_recordings) >= MOST_RECORDINGS:
        _recordings.clear()
    if any(hasattr(each, "shape") and all(each is not x for x in tensors) for each in args):
        return results  # an array stands for a number, and the key may not hold all its digits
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
        if any(inputs[name][0].is_cpu for name in inputs.keys() & _CHECKED):
            return None
        steps.append((call.runner, call.allocators, [places[k] for k in read], numbers, scalars))
        places |= {id(result): place for place, result in enumerate(made, len(places))}
        unread.difference_update(read)
    if unread or not all(id(result) in places for result in results):
        return None
    return Recording(steps, [places[id(result)] for result in results])
