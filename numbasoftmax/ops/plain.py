"""`call.run` for one array, one result and no numbers. On a small array it costs half as much."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ..arrays import KINDS, Array, Signature
from ..job import FLOATS, Scalars
from ..registry import PLAN_CACHES
from .arguments import floats, type_of
from .call import MOST_CALLS, Call, prepare, run
from .describe import Request, public
from .overlap import check_overlap

_caches: weakref.WeakSet[Any] = weakref.WeakSet()


def plain(request: Request, scalars: Scalars) -> Callable[[Any, Any], Array]:
    """The call, as a function of `x` and `out`."""
    name, prepared = request.operation.inputs[0], _plans(request)  # type: ignore[union-attr]
    label = public(name, request)

    def run_plain(x: Any, out: Any) -> Array:
        if kind := KINDS.get(type(x)):
            x, signature = kind.take(label, x)
            address = kind.address
            if out is None:
                if call := prepared(signature):
                    out = call.allocators[0](x)
                    call.runner((address(x), address(out)), scalars, x)
                    return out
            elif type(out) is type(x) and kind.has_current_stream and kind.writable(out):
                target, its_signature = kind.take("out", out)
                if target is out and (call := prepared(signature, its_signature)):
                    addresses, (read, written) = (address(x), address(out)), call.extents
                    apart = addresses[1] - addresses[0]
                    if read.low - written.high < apart < read.high - written.low:
                        check_overlap(call.extents, addresses)
                    call.runner(addresses, scalars, x)
                    kind.written(out)
                    return out
        return run(request, {name: floats(label, x)}, scalars, out)[0]

    return run_plain


@functools.lru_cache(maxsize=256)
def _plans(request: Request) -> Callable[..., Any]:
    """`prepare` for one request, so that no call hashes it. None where only `run` will do."""

    @functools.lru_cache(maxsize=MOST_CALLS)
    def prepared(x: Signature, *outs: Signature) -> Call | None:
        if type_of(x) not in FLOATS or 0 in x[2]:
            return None
        return prepare.__wrapped__(request, outs, (request.operation.inputs[0], x))  # type: ignore[union-attr]

    _caches.add(prepared)
    return prepared


def _forget() -> None:
    for cache in list(_caches):
        cache.cache_clear()


PLAN_CACHES.append(_forget)
