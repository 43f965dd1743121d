"""`call.run` for an array or two, one result and no numbers, at half its cost on small arrays."""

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
from .overlap import check_pair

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
                    addresses = address(x), address(out)
                    check_pair(call.extents, addresses)
                    call.runner(addresses, scalars, x)
                    kind.written(out)
                    return out
        return run(request, {name: floats(label, x)}, scalars, out)[0]

    return run_plain


def plain_pair(request: Request, scalars: Scalars) -> Callable[[Any, Any], Array]:
    """The call, as a function of its two inputs."""
    names, prepared = request.operation.inputs, _plans(request)  # type: ignore[union-attr]
    label, other_label = (public(name, request) for name in names)

    def run_pair(x: Any, other: Any) -> Array:
        if (kind := KINDS.get(type(x))) and type(other) is type(x) and kind.has_current_stream:
            x, signature = kind.take(label, x)
            other, its_signature = kind.take(other_label, other)
            if call := prepared(signature, its_signature):
                out, address = call.allocators[0](x), kind.address
                call.runner((address(x), address(other), address(out)), scalars, x)
                return out
        inputs = floats(label, x), floats(other_label, other)
        return run(request, dict(zip(names, inputs, strict=True)), scalars)[0]

    return run_pair


@functools.lru_cache(maxsize=256)
def _plans(request: Request) -> Callable[..., Any]:
    """`prepare` for one request, so that no call hashes it. None where only `run` will do.

    It takes the inputs' signatures, and then that of any `out`.
    """

    @functools.lru_cache(maxsize=MOST_CALLS)
    def prepared(*signatures: Signature) -> Call | None:
        inputs = list(zip(request.operation.inputs, signatures, strict=False))  # type: ignore[union-attr]
        if any(type_of(x) not in FLOATS or 0 in x[2] for _, x in inputs):
            return None
        return prepare.__wrapped__(request, signatures[len(inputs) :], *inputs)

    _caches.add(prepared)
    return prepared


def _forget() -> None:
    for cache in list(_caches):
        cache.cache_clear()


PLAN_CACHES.append(_forget)
