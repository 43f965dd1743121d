"""What a formula is told when it cannot be recorded: its own line and words, and what to write.

Advice must give the result that the refused line would have given.
"""

import ast
import linecache
import sys
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import islice
from types import FrameType, ModuleType
from typing import NoReturn

import numpy as np

OUTSIDE = "that step outside the formula, and pass its result as an argument"
NO_IDS = "a row of ids must hold integers", "x[ids.astype(int)]"
NO_SCATTERS = (
    "a formula cannot scatter to a row of ids",
    "x[i] = value for each of a few, or return the values and the ids, and scatter after the call",
)
_SEPARATE = f"each part by itself, as in np.logaddexp(ns.logsumexp(x), sink), or {OUTSIDE}"
NO_SLICES = (
    "a formula cannot slice a whole row, since it keeps each element in its place",
    f"a condition on ns.positions(x), or {OUTSIDE}",
)
NO_FLIPS = (
    "a formula keeps each element in its place, so a flipped row must be flipped back",
    "[::-1] both before and after a scan, as in np.cumsum(x[::-1])[::-1]",
)
NO_SORTS = (
    "a formula cannot sort a whole row, but only take a fixed count from one end of it",
    f"np.sort(x)[-k:] or np.argsort(-x)[:k], or {OUTSIDE}",
)
_STAND_INS = ("Value", "RowType", "a formula's", "object_")  # as other libraries' errors name them
WITH_DIM = "dim=-1 in the max or min. With no dim=, the method is NumPy's and gives one number"
_LIBRARIES = ("numpy", "scipy", "torch")
_CLOSED = ("scipy.", "torch.distributions.")  # whose Python code takes nothing but real arrays
_RECORDING = ("numbasoftmax.graph.", "numbasoftmax.ops.")

# These never look for a stand-in among their arguments, so each fails in a way of its own.
_NEED_REAL_VALUES = {
    "arange": "ns.positions(x) for the row 0, 1, 2 ...",
    "linspace": "start + (stop - start) * ns.positions(x) / (x.shape[-1] - 1)",
    "eye": "ns.positions(x) == label for a row of it",
    **{name: f"{name}_like(x)" for name in ("zeros", "ones", "empty")},
    "full": "full_like(x, value)",
    **dict.fromkeys(("array", "tensor"), "x.copy() for a formula's value, or a plain number"),
    **dict.fromkeys(("asarray", "as_tensor"), "the value itself, which is an array already"),
    "finfo": "np.finfo(x.dtype), or the limit as a keyword-only argument",
}
_INSTEAD = _NEED_REAL_VALUES | {
    "len": "x.shape[-1]",
    "entropy": "np.sum(scipy.special.entr(p / p.sum())), or with q, rel_entr of the two",  # SciPy's
    "Categorical": "ns.log_probs(logits, action) and ns.entropy(logits)",
    **{name: f"ns.{name}" for name in ("softmax", "log_softmax", "logsumexp")},  # SciPy's
    **dict.fromkeys(("values", "indices"), WITH_DIM),
    **{name: f".astype(np.{name})" for name in ("float32", "float64", "int32", "int64")},
    **dict.fromkeys(("item", "cpu", "cuda", "numpy"), "the value itself"),
    "stack": "the items with +, np.maximum or np.logaddexp, or return them as a tuple",
    **dict.fromkeys(("sum", "mean"), "the items of the list with +, as in (a + b + c) / 3"),
    **dict.fromkeys(("max", "min"), "np.maximum(a, b) or np.minimum(a, b) for the items of a list"),
    **dict.fromkeys(("nonzero", "flatnonzero", "argwhere"), "the condition itself, as in x[x > 0]"),
    **dict.fromkeys(("cat", "concatenate", "append"), _SEPARATE),
    **dict.fromkeys(("rand_like", "randn_like", "gumbel_softmax"), "the noise as an argument"),
    "multinomial": "ns.sample(logits, seed=seed), where seed is a keyword-only argument",
}
_WITHOUT_NUMBERS = {
    "float": "the value itself",
    "int": ".astype(int)",
    "range": "a loop of a fixed length, or ns.positions(x)",
}
_REASONS = {
    "does not put a whole row in order": "median quantile percentile unique",
    "keeps each element in its place": "roll diff reshape view concatenate cat stack append "
    "pad split chunk",
    "draws only tokens": "dropout rand_like randn_like gumbel_softmax multinomial",
}


class TooLarge(ValueError, TypeError):
    """A formula past a stated limit: too much of what is allowed."""


class NeedsConstants(Exception):
    """The formula can be recorded only with these operands as the Python numbers that they are."""


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_formulas(frame: FrameType) -> bool:
    module = _module(frame)
    return not module.startswith(_RECORDING) and module.partition(".")[0] not in _LIBRARIES


def formulas_frames() -> Iterator[FrameType]:
    """The frames of the formula that is being recorded and of its helpers, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != "Trace.run":
        if _is_formulas(frame):
            yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    is_ours = _module(frame).startswith(("numbasoftmax.formulas.", "numbasoftmax.torch."))
    is_generated = frame.f_code.co_filename.startswith("<numbasoftmax")
    return _is_formulas(frame) and not (is_ours or is_generated)


def _place(frame: FrameType, number: int) -> str:
    file = frame.f_code.co_filename
    line = linecache.getline(file, number, frame.f_globals).strip()
    return f'\n  File "{file}", line {number}, in {frame.f_code.co_name}\n    {line}'.rstrip()


def _called(frame: FrameType, instruction: int) -> str | None:
    """The function that an instruction calls, as its line spells it: `sp.digamma` or `.sort`."""
    first, last, start, stop = next(islice(frame.f_code.co_positions(), instruction // 2, None))
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)[(first or 1) - 1 : last]
    if not lines or start is None or stop is None:
        return None
    text = "".join(lines[:-1]).encode() + lines[-1].encode()[:stop]  # columns count bytes
    try:
        call = ast.parse(f"({text[start:].decode()})", mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if not isinstance(call, ast.Call):
        return None
    name = ast.unparse(call.func)
    return name if name.replace(".", "_").isidentifier() else f".{name.rpartition('.')[2]}"


def users_place() -> str:
    frame = next(filter(_is_users, formulas_frames()), None)
    return _place(frame, frame.f_lineno) if frame else ""


def refuse(
    problem: str, instead: str, kind: type[Exception] = TypeError, place: str = ""
) -> NoReturn:
    raise kind(f"{problem}. Instead, write {instead}{place or users_place()}")


def as_typed(otherwise: str) -> str:
    """The function that the user's line is calling."""
    frame = next(filter(_is_users, formulas_frames()), None)
    return (frame and _called(frame, frame.f_lasti)) or otherwise


def is_written_in_torch() -> bool:
    """Whether the user's function that is running names PyTorch, and not NumPy."""
    if not (frame := next(filter(_is_users, formulas_frames()), None)):
        return False
    named = [*map(frame.f_globals.get, frame.f_code.co_names), *frame.f_locals.values()]
    modules = {each.__name__.partition(".")[0] for each in named if isinstance(each, ModuleType)}
    return "torch" in modules and "numpy" not in modules


def expected_type(asker: FrameType) -> type | None:
    """The type of array that a user's function tests for. Libraries must see the stand-in."""
    names = asker.f_code.co_names
    is_library = _module(asker).partition(".")[0] in ("numbasoftmax", "numba", *_LIBRARIES)
    if "isinstance" in names and (not is_library or asker.f_code.co_name == "is_tensor"):
        if "Tensor" in names:
            return getattr(sys.modules.get("torch"), "Tensor", None)
        return np.ndarray if "ndarray" in names else None
    return None


def _advice(shown: str) -> tuple[str, str]:
    name = shown.rpartition(".")[2]
    reason = next((f", since it {why}" for why, its in _REASONS.items() if name in its.split()), "")
    return f"a formula cannot use {shown}{reason}", _INSTEAD.get(name, OUTSIDE)


def unknown(shown: str, meant: Sequence[str] = ()) -> NoReturn:
    """A name that no library has may be a slip for one of those that were `meant`."""
    problem, instead = _advice(shown)
    if near := get_close_matches(shown.lstrip("."), meant, 1):
        raise TypeError(f"no array has {shown}. Did you mean {near[0]}?{users_place()}")
    refuse(problem, instead)


def needs_a_number(shown: str) -> NoReturn:
    """Refuse a formula's value in one of Python's own functions, or as a size."""
    library, _, name = shown.rpartition(".")
    if name in _NEED_REAL_VALUES:
        unknown(shown)
    instead = _WITHOUT_NUMBERS.get(name, "a constant there, or NumPy's function, such as np.exp")
    if library == "math" and hasattr(np, name):
        instead = f"np.{name}"
    refuse(f"{shown} needs a Python number, and a formula's values are known only later", instead)


def explained(error: Exception) -> Exception | None:
    """A better error, if any, for one that Python or another library raised in a formula."""
    if "Instead, write" in str(refusal := error.__context__) and str(refusal) in str(error):
        return TypeError(str(refusal))  # a function that wanted a real array has wrapped it
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    if not (users := [each for each in entries if _is_users(each.tb_frame)]):
        return None
    frame, place = users[-1].tb_frame, _place(users[-1].tb_frame, users[-1].tb_lineno)
    inside = [each.tb_frame for each in entries[entries.index(users[-1]) + 1 :]]
    closed = [each.f_code.co_name for each in inside if _module(each).startswith(_CLOSED)]
    shown = _called(frame, users[-1].tb_lasti) or (closed[0] if closed else "")
    is_ours = "Instead, write" in str(error)
    is_about_us = is_ours or any(name in str(error) for name in _STAND_INS)
    if closed or (is_about_us and shown.rpartition(".")[2] in _NEED_REAL_VALUES):
        return TypeError("{}. Instead, write {}{}".format(*_advice(shown), place))
    if isinstance(error, NameError | AttributeError) and error.name:
        if isinstance(error, NameError):
            known = [*frame.f_locals, *frame.f_globals, *frame.f_builtins]
        else:
            known = dir(error.obj)
        near = get_close_matches(error.name, known, 1)
        return type(error)(f"{error}{f'. Did you mean {near[0]}?' if near else ''}{place}")
    if isinstance(error, TypeError) and shown and is_about_us and not is_ours:
        return TypeError(
            f"a formula cannot give its values to {shown} in this way. "
            f"Instead, write {OUTSIDE}{place}"
        )
    return None
