"""The GPU times that come with the library, for a comparison where there is no GPU."""

from collections.abc import Sequence
from dataclasses import replace
from math import isfinite, log2, prod

from numbasoftmax.lab import examples, results
from numbasoftmax.lab.bench.comparison import Comparison, comparisons
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.ladder import RUNGS
from numbasoftmax.lab.results import COPY, OURS, Result
from numbasoftmax.lab.workbench.library import Library
from numbasoftmax.lab.workbench.variant import Variant


def stored(case: Case, variants: Sequence[Variant]) -> list[Result]:
    """This case's rows, from the card with the most of them."""
    names = {COPY: COPY} | {name: v.name for v in variants if (name := _recorded_name(v, case))}
    for each in (case, replace(case, out=False)):
        rows = [row for row in _rows(case) if row.case == each.name and row.contender in names]
        rows = [replace(row, contender=names[row.contender]) for row in rows]
        if any(row.contender != COPY for row in rows):
            return max(results.by_case(rows).values(), key=len)
    return []


def nearest(case: Case, variant: Variant) -> str:
    """A sentence on the most similar case in which it was timed, or ""."""

    def distance(other: Comparison) -> float:
        row, words = other.case, set(case.name.split()[3:]) ^ set(other.case.case.split()[3:])
        sizes = (row.width or 1) / case.width, ((row.elements or 1) / prod(case.shape)) ** 0.25
        unlike = (row.dtype != case.dtype) + 2 * len(words - {"out"})
        return sum(abs(log2(ratio)) for ratio in sizes) + 2 * unlike

    name = _recorded_name(variant, case)
    timed = [each for each in comparisons(_rows(case)) if name and isfinite(each.share(name))]
    if not timed:
        return ""
    best = min(timed, key=distance)
    where = f"{best.case.case.removesuffix(' out')}, on {best.case.hardware}"
    return f"Nearest recorded: {best.share(name):.0%} of the copy limit for {where}"


def _rows(case: Case) -> list[Result]:
    """A formula has recorded times only if it computes what the example of its name does."""
    if problem := case.problem:
        example = getattr(examples, getattr(problem.function, "__name__", ""), None)
        known = problem.is_formula and hasattr(example, "graph")
        if not known or replace(problem, function=example).graph.results != problem.graph.results:
            return []
    rows = [row for row in results.read_folder(results.recorded()) if row.device == "gpu"]
    return [row for row in rows if row.operation == case.operation]


def _recorded_name(variant: Variant, case: Case) -> str:
    """A user's variant never borrows its namesake's time."""
    if variant in RUNGS.values():
        return variant.name
    if variant.device:
        return ""
    if isinstance(variant, Library) and variant.problem and case.problem:
        return OURS * (variant.problem.function is case.problem.function)
    return OURS if isinstance(variant, Library) else variant.name
