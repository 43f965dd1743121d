"""The one path of a call: its key, and the table from each key to a launcher.

    softmax(x, ...) --> key --> table --hit--> launcher --> results
                                  \\--miss--> the function's own body, on stand-ins

The key has the type, shape, strides and device of each array, the type of each number, and the
value of each option. `launcher.py` says what a miss writes.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeVar

import numpy as np

from ..arrays import NUMPY, kind_of
from ..gpu.runtime import memory
from ..graph.tracing import Value
from ..job import ONE
from ..launcher import MOST_ITEMS, STAND_INS, Launcher
from ..registry import PLAN_CACHES
from ..registry import forget_plans as forget_plans

Function = TypeVar("Function", bound=Callable[..., Any])
Launch = Callable[..., Any]

MOST_LAUNCHERS = 4096  # in the table, which starts afresh when it is full
MOST_VARIANTS = 16  # for one key: each alignment, context, override and branch has a launcher

table: dict[Hashable, Launch] = {}
PLAN_CACHES.append(table.clear)


class _NoKey(TypeError):
    """The call is part of a formula, or of a launcher that is being written."""


def _no_key(_: Any) -> NoReturn:
    raise _NoKey


def _itself(value: Any) -> Any:
    return value


def _key_of_tuple(items: tuple[Any, ...]) -> Hashable:
    if len(items) > MOST_ITEMS:
        return tuple
    return tuple([each if each is None else _KEY_OF[type(each)](each) for each in items])


def _key_of_keywords(named: dict[str, Any]) -> Hashable:
    return tuple([(name, _KEY_OF[type(each)](each)) for name, each in named.items()])


def _is_option(value: Any) -> bool:
    """Whether an argument is the same in all the calls of a launcher, by its nature."""
    torch_type = type(value).__name__ == "dtype"
    return value is None or value is ONE or isinstance(value, str | type | np.dtype) or torch_type


def _key_of_other(value: Any) -> Hashable:
    """For a list, it is the launcher that converts it, and checks what layout it has."""
    if kind := kind_of(value):
        _KEY_OF[type(value)] = kind.key
        return kind.key(value)
    return value if _is_option(value) else (type(value), "any")


class _Keys(dict[type, Callable[[Any], Hashable]]):
    def __missing__(self, _: type) -> Callable[[Any], Hashable]:
        return _key_of_other


# For each type of argument, the function that gives its part of a key. No two types share a part.
_KEY_OF = _Keys({np.ndarray: NUMPY.key, tuple: _key_of_tuple, str: _itself, type(None): _itself})
_KEY_OF |= {int: lambda _: 2, bool: lambda _: 3, float: lambda number: 4 if number is ONE else 5}
_KEY_OF |= dict.fromkeys((Value, *STAND_INS), _no_key)

# It has the function's own signature, since packing and looping over arguments would cost as much
# as the rest of a call.
_ENTRY = """
def _entry{signature}:
    try:
        _key = _body, {key}
        _launcher = _table.get(_key) or _partial(_write, _key)
    except (TypeError, RuntimeError):  # an argument has no key, or cannot be read
        _launcher = _unplanned
    return _launcher({names})

def _unplanned({names}):
    return _body({passed})
"""


def launched(*static: str) -> Callable[[Function], Function]:
    """Give a function a launcher for each kind of call, so that its body runs once for each.

    The body gets stand-ins for arrays and numbers, and may launch any number of kernels. It returns
    arrays, or a tuple or list of them. Arguments that are `static` or left to their defaults are
    constants. The table holds the static ones, so those must hold nothing of a user's.
    """

    def decorate(body: Any) -> Any:
        signature = inspect.signature(body)
        parameters = list(signature.parameters.values())
        scope = {"_body": body, "_table": table, "_partial": functools.partial, "_key_of": _KEY_OF}
        scope |= {"_keywords": _key_of_keywords, "__name__": body.__module__}
        scope |= {f"_default_{each.name}": each.default for each in parameters}
        bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
        source = _ENTRY.format(
            signature=inspect.Signature(bare),
            key=", ".join(_key_source(each, static) for each in parameters),
            names=", ".join(signature.parameters),
            passed=", ".join(f"{p}={p}" if p.kind == p.KEYWORD_ONLY else str(p) for p in bare),
        )
        exec(compile(source, f"<numbasoftmax entry of {body.__name__}>", "exec"), scope)
        scope["_write"] = functools.partial(_write, body.__name__, parameters, static, scope)
        entry: Any = functools.update_wrapper(scope.pop("_entry"), body)
        signed = inspect.unwrap(body)
        entry.__defaults__, entry.__kwdefaults__ = signed.__defaults__, signed.__kwdefaults__
        return entry

    return decorate


def _key_source(parameter: inspect.Parameter, static: tuple[str, ...]) -> str:
    name = parameter.name
    if parameter.kind == parameter.VAR_KEYWORD:
        return f"not {name} or _keywords({name})"
    if name in static:  # with its type, since 1 == 1.0 == True
        return f"type({name}), {name}"
    key = f"_key_of[type({name})]({name})"
    return key if parameter.default is parameter.empty else f"{name} is _default_{name} or {key}"


def _write(
    name: str,
    parameters: list[inspect.Parameter],
    static: tuple[str, ...],
    scope: dict[str, Any],
    key: Hashable,
    *arguments: Any,
) -> Any:
    """The call's results, from a new launcher, which joins the table."""
    launcher, given = Launcher(name, [each.name for each in parameters]), []
    for parameter, value in zip(parameters, arguments, strict=True):
        if value is parameter.default or parameter.name in static:
            given.append(value)
        elif parameter.kind == parameter.VAR_KEYWORD:
            items = _stand_ins(launcher, f"{parameter.name}.values()", tuple(value.values()))
            given.append(dict(zip(value, items, strict=True)))
        else:
            given.append(_stand_in(launcher, parameter.name, value))
    results = scope["_unplanned"](*given)
    _keep_temporaries(launcher, results)

    earlier: Any = table.get(key)
    if earlier is None or earlier.variants >= MOST_VARIANTS:
        earlier = None
    launch: Any = launcher.finish(results, earlier or functools.partial(scope["_write"], key))
    launch.variants = earlier.variants + 1 if earlier else 1
    if len(table) >= MOST_LAUNCHERS:
        table.clear()
    table[key] = launch
    return launch(*arguments)


def _stand_in(launcher: Launcher, name: str, value: Any) -> Any:
    if type(value) is tuple and len(value) <= MOST_ITEMS:
        return _stand_ins(launcher, name, value)
    return value if _is_option(value) else launcher.stand_in(name, value)


def _stand_ins(launcher: Launcher, source: str, items: tuple[Any, ...]) -> tuple[Any, ...]:
    names = [launcher.variable("item") for _ in items]
    if names:
        launcher.add(f"{', '.join(names)}, = {source}", late=False)
    return tuple(_stand_in(launcher, *pair) for pair in zip(names, items, strict=True))


def _keep_temporaries(launcher: Launcher, results: Any) -> None:
    """A CUDA graph uses them at each replay, and only PyTorch's allocator knows that."""
    returned = results if type(results) in (tuple, list) else [results]
    names = {each.name for each in returned if type(each) in STAND_INS}
    for name, (origin, layout) in launcher.made.items():
        if name not in names and layout.device != "cpu" and not layout.kind.pools_graph_memory:
            keep = launcher.constant(memory.keep_for_replay, "keep_for_replay")
            launcher.add(f"{keep}({origin}, {launcher.constant(layout)}, {name})")
