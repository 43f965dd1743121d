"""Find the values whose last bit can decide something, such as `p` in `p == np.max(p)`.

The other passes spell a value in whichever way is quickest, and may spell it in two ways in two
places. One rule keeps that from being seen: **a value that is compared has one spelling.** Such a
value has the same bits in every thread, in every round and in `x[i]`, and equal elements give equal
results. `lowering` and `saving` follow the rule, and the GPU's compiler is told when it must too.
"""

import math
from collections.abc import Iterable, Sequence

from .nodes import COMPARISONS, REDUCTIONS, Node, ordered

SUMS = ("sum", "logsumexp", "expectation", "log_total")  # computed once, so any spelling will do
_SEARCHES = ("loop", "final", "root")  # the library's own, which allow for rounding
_SOFTMAXES = ("softmax", "log_softmax")
# These give the same bits in any kernel, and no compiler can fuse one with the next.
EXACT = {"input", "spread", "add", "subtract", "negative", "absolute"}
EXACT |= {"maximum", "minimum", "clip", "where"}
_HIDE_SIGNS = {"add", "subtract", "absolute", "exp", "log", *_SOFTMAXES, *REDUCTIONS} - {"pick"}


def compared(results: Iterable[Node]) -> set[Node]:
    """All that a comparison or a maximum is computed from, and each row read twice by `x[i]`."""
    results = list(results)
    nodes = ordered(results, lambda each: each.op in _SEARCHES)
    sides = [arg for each in nodes if _is_maximum(each) or is_decision(each) for arg in each.args]
    sides += [each.args[0] for each in nodes if each.op == "cut"]
    as_rows = set(ordered(results, arguments=_whole_arguments))
    for row in (each.args[0] for each in nodes if each.op == "pick"):
        steps = ordered([row], lambda each: each.per_row or each.op in _SOFTMAXES)
        if any(each in as_rows and not each.per_row for each in steps):
            sides.append(row)
    return set(ordered(sides, lambda each: each.boolean or each.op in SUMS + _SEARCHES))


def _is_maximum(value: Node) -> bool:
    if value.op == "scan":
        return bool(value.data.kind == "max")
    return value.op in ("max", "ranked")


def is_decision(value: Node) -> bool:
    """Whether it is a comparison that rounding could turn. Rounding to a whole number is one."""
    if value.op in ("floor", "rint"):
        return True
    if value.op not in COMPARISONS or value.data == "loose":
        return False
    first, second = value.args
    # Two softmaxes are always spelt alike, so those of equal rows are equal.
    is_alike = first is second or first.op == second.op == "softmax"
    return not (is_alike or any(arg.is_constant and math.isinf(arg.data) for arg in value.args))


def _whole_arguments(value: Node) -> Sequence[Node]:
    """The arguments that a kernel computes for every element. A summed log-softmax is not one."""
    if value.op == "pick":
        return ()
    if value.op in (*SUMS, "centred") and value.args[0].op == "log_softmax":
        return *value.args[0].args, *value.args[1:]
    return value.args


def needs_one_kernel(results: Iterable[Node]) -> bool:
    """Whether a row is compared that a second kernel, given the statistics, might round otherwise.

    That is a softmax, which it spells in another way, or a row from which a statistic that it is
    compared with was computed.
    """
    nodes = ordered(results, lambda each: each.op in _SEARCHES)
    sides = (arg for each in nodes if is_decision(each) and not each.per_row for arg in each.args)
    steps = ordered(sides, lambda each: each.per_row or each.boolean)
    rounded = {each for each in steps if not (each.per_row or each.boolean or each.op in EXACT)}
    behind_statistics = ordered(
        (each for each in steps if each.per_row), lambda v: v.op in _SEARCHES
    )
    return any(each.op == "softmax" for each in rounded) or not rounded.isdisjoint(
        behind_statistics
    )


def signed(results: Iterable[Node]) -> set[Node]:
    """The sums, and the rows under an `x[i]`, whose zeros show their sign."""

    def with_the_sign_of(roots: Iterable[Node]) -> list[Node]:
        return ordered(roots, lambda each: each.boolean or each.op in _HIDE_SIGNS)

    results = list(results)
    nodes = ordered(results)
    results += [each.args[1] for each in nodes if each.op == "divide"]  # 1 / -0.0 is -inf
    results += [each.args[0] for each in nodes if each.op == "power"]
    return set(with_the_sign_of(v for v in with_the_sign_of(results) if v.op in ("pick", "sum")))
