"""The one path of a call: its key, and the table from each key to a launcher.

    softmax(x, ...) --> key --> table --hit--> launcher --> results
                                  \\--miss--> the function's own body, on stand-ins

The key has the type, shape, strides and device of each array, the type of each number, and the
value of each option. `launcher.py` says what a miss writes.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np

from .._shortcuts import forget_shortcuts, shortened
from ..arrays import HOST, NUMPY, Layout, kind_of
from ..gpu.runtime import memory
from ..graph.tracing import Value
from ..job import ONE
from ..launcher import MOST_ITEMS, STAND_INS, Draft, Launcher, Variable

Function = TypeVar("Function", bound=Callable[..., Any])
Launch = Callable[..., Any]

MOST_LAUNCHERS = 4096  # in the table, which starts afresh when it is full
MOST_VARIANTS = 16  # for one key: each alignment, context, override and branch has a launcher

table: dict[Hashable, Launch] = {}
_IS_GENERAL = operator.attrgetter("is_general")
_batch_invariant = False


def forget_plans() -> None:
    """Drop all launchers, after a change to what plans depend on and keys lack, such as tunings."""
    table.clear()
    forget_shortcuts()


def set_batch_invariant(on: bool) -> bool:
    """Make a row's bits independent of the rows that come with it, in the whole process.

    It returns the setting before.

    >>> before = set_batch_invariant(True)
    >>> set_batch_invariant(before)
    True
    """
    global _batch_invariant
    if on not in (True, False):
        raise TypeError(f"the setting is {on!r}, but must be True or False")
    before, _batch_invariant = _batch_invariant, bool(on)
    if before != _batch_invariant:
        forget_plans()
    return before


def is_batch_invariant() -> bool:
    return _batch_invariant


class Unplanned(Exception):
    """A body raises it on stand-ins, to run on the real arguments in each call with that key."""


class _NoKey(TypeError):
    """The call is part of a formula, or of a launcher that is being written."""


def _no_key(_: Any) -> NoReturn:
    raise _NoKey


def _itself(value: Any) -> Any:
    return value


def _key_of_tuple(items: tuple[Any, ...]) -> Hashable:
    if len(items) > MOST_ITEMS:
        return tuple
    key: tuple[Hashable, ...] = ()
    for each in items:  # on so few, a comprehension takes longer
        key += (_KEY_OF[type(each)](each),)
    return key


def _key_of_keywords(named: dict[str, Any]) -> Hashable:
    return tuple([(name, _KEY_OF[type(each)](each)) for name, each in named.items()])


def _is_option(value: Any) -> bool:
    """Whether an argument is the same in all the calls of a launcher, by its nature."""
    torch_type = type(value).__name__ == "dtype"
    return value is None or value is ONE or isinstance(value, str | type | np.dtype) or torch_type


def _key_of_other(value: Any) -> Any:
    """The key of any other type. A list's has no layout: its launcher converts and checks it."""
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
    {first}
    try:
        _key = {head}, {key}
        _launcher = _table.get(_key) or _partial(_write, _key)
    except (TypeError, RuntimeError):  # an argument has no key, or cannot be read
        _launcher = _unplanned
    return _launcher({names})

def _unplanned({names}):
    return _body({passed})
"""


def launched(
    *static: str, setting: Callable[[], Hashable] | None = None
) -> Callable[[Function], Function]:
    """Give a function a launcher for each kind of call, so that its body runs once for each.

    The body gets stand-ins for arrays and numbers, and may launch any number of kernels. It returns
    arrays, or a tuple or list of them. Arguments that are `static` or left to their defaults are
    constants. The table holds the static ones, so those must hold nothing of a user's.

    `setting()` is any state that the body depends on, which joins the key. Where it is None, the
    body runs as it is.
    """

    def decorate(body: Any) -> Any:
        signature = inspect.signature(body)
        parameters = list(signature.parameters.values())
        scope = {"_body": body, "_table": table, "_partial": functools.partial, "_key_of": _KEY_OF}
        scope |= {"_keywords": _key_of_keywords, "_setting": setting}
        if not setting:  # `torch.compile` traces the others, and would look for these in the module
            scope["__name__"] = body.__module__
        scope |= {f"_default_{each.name}": each.default for each in parameters}
        bare = [each.replace(default=each.empty, annotation=each.empty) for each in parameters]
        passed = ", ".join(f"{p}={p}" if p.kind == p.KEYWORD_ONLY else str(p) for p in bare)
        source = _ENTRY.format(
            signature=inspect.Signature(bare),
            first=f"if (_state := _setting()) is None: return _body({passed})" if setting else "",
            head="(_body, _state)" if setting else "_body",
            key=", ".join(_key_source(each, static) for each in parameters),
            names=", ".join(signature.parameters),
            passed=passed,
        )
        exec(compile(source, f"<numbasoftmax entry of {body.__name__}>", "exec"), scope)
        scope["_write"] = _Writer(body.__name__, parameters, static, scope["_unplanned"]).first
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


class _Writer:
    """Writes the launchers of one function. Its methods take a key and the call's arguments."""

    def __init__(
        self, name: str, parameters: list[inspect.Parameter], static: Sequence[str], body: Launch
    ) -> None:
        self.name, self.body, self.names = name, body, [each.name for each in parameters]
        # For each parameter: its default, whether it is static, and whether it gathers keywords.
        self.forms = [(p.default, p.name in static, p.kind == p.VAR_KEYWORD) for p in parameters]

    def first(self, key: tuple[Any, ...], *arguments: Any) -> Any:
        """The results of a key's first call. Most differ from an earlier key only in sizes."""
        layouts: list[Layout] = []
        family: list[Any] = [key[0]]
        try:
            for (default, static, keywords), value in zip(self.forms, arguments, strict=True):
                if value is default:
                    family.append(True)
                elif static:
                    family.append((type(value), value))
                else:
                    family.append(_outline(tuple(value.items()) if keywords else value, layouts))
        except (TypeError, ValueError, RuntimeError):  # the body copies that array, or refuses it
            return self.another(key, *arguments)
        write = functools.partial(self.draft, arguments)
        draft = shortened(tuple(family), write, tuple(layouts), is_general=_IS_GENERAL)
        return self.added(key, draft)(*arguments)

    def another(self, key: Hashable, *arguments: Any) -> Any:
        """The results of a call that failed the checks of each launcher for its key."""
        return self.added(key, self.draft(arguments, ()))(*arguments)

    def draft(self, arguments: Sequence[Any], layouts: Sequence[Layout]) -> Draft:
        """Run the body on stand-ins. Arrays get these layouts, or else their own."""
        launcher, given, remaining = Launcher(self.name, self.names), [], iter(layouts)
        for name, (default, static, keywords), value in zip(
            self.names, self.forms, arguments, strict=True
        ):
            if value is default or static:
                given.append(value)
            elif keywords:
                items = _stand_in(launcher, f"{name}.values()", tuple(value.values()), remaining)
                given.append(dict(zip(value, items, strict=True)))
            else:
                given.append(_stand_in(launcher, name, value, remaining))
        try:
            results = self.body(*given)
        except Unplanned:
            launcher = Launcher(self.name, self.names)
            launcher.is_general = False
            call = f"{launcher.constant(self.body, 'body')}({launcher.parameters})"
            return launcher.draft(Variable(launcher, call, None, True))
        _keep_temporaries(launcher, results)
        return launcher.draft(results)

    def added(self, key: Hashable, draft: Draft) -> Launch:
        """The launcher, which goes into the table ahead of the key's earlier ones."""
        earlier: Any = table.get(key)
        if earlier is None or earlier.variants >= MOST_VARIANTS:
            earlier = None
        launch = draft.launcher(earlier or functools.partial(self.another, key))
        launch.variants = earlier.variants + 1 if earlier else 1
        if len(table) >= MOST_LAUNCHERS:
            table.clear()
        table[key] = launch
        return launch


def _has_items(value: Any) -> bool:
    return type(value) is tuple and len(value) <= MOST_ITEMS


def _outline(value: Any, layouts: list[Layout]) -> Hashable:
    """An argument's key, less the layouts of its arrays, which join the list."""
    if _has_items(value):
        return tuple([_outline(each, layouts) for each in value])
    if not (kind := kind_of(value)):
        return _KEY_OF[type(value)](value)
    learns = kind.is_differentiated(value)  # which only some bodies refuse
    value = value.detach() if learns else value
    readable, signature = kind.take("", value)
    if readable is not value:
        raise _NoKey
    layouts.append(kind.layout(signature))
    return kind, signature[1], kind.writable(value), learns


def _stand_in(launcher: Launcher, name: str, value: Any, layouts: Iterator[Layout]) -> Any:
    if _has_items(value):
        names = [launcher.variable("item") for _ in value]
        if names:
            launcher.add(f"{', '.join(names)}, = {name}", late=False)
        return tuple(
            [_stand_in(launcher, *pair, layouts) for pair in zip(names, value, strict=True)]
        )
    if _is_option(value):
        return value
    return launcher.stand_in(name, value, layout=next(layouts, None) if kind_of(value) else None)


def _keep_temporaries(launcher: Launcher, results: Any) -> None:
    """A CUDA graph uses them at each replay, and only PyTorch's allocator knows that."""
    returned = results if type(results) in (tuple, list) else [results]
    names = {each.name for each in returned if type(each) in STAND_INS}
    for name, (origin, layout) in launcher.made.items():
        if name not in names and layout.device != HOST and not layout.kind.pools_graph_memory:
            keep = launcher.constant(memory.keep_for_replay, "keep_for_replay")
            launcher.add(f"{keep}({origin}, {launcher.constant(layout)}, {name})")
