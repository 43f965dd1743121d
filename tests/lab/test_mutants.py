"""The check catches every change of a barrier, bound, mask or index of a rung that does harm."""

import re

import pytest
from mutants import every_mutant

from numbasoftmax import lab
from numbasoftmax.lab.ladder import RUNGS
from numbasoftmax.lab.workbench import checking

# The mutants that pass, by a pattern of their text, with the reason why each is still right.
HARMLESS = {
    r"^(?!warp_per_row).*(max\(\w*peak, |total \+= math.exp\(|logit = )"
    r"(x\[row, column|values\[k) - 1\]"
    r"|(values\[k|y\[row, column) - 1\] \*=|s\[thread - 1\], half =|x\[row, 0 - 1\]": (
        "-1 is the last place, as in Python, so each place is still visited once"
    ),
    r"range\(thread - 1, columns, threads\): (peak|y)": (
        "the last column is visited twice, which neither a maximum nor an equal store notices"
    ),
    r"loop: .* range\(1, x.shape\[1\]\): peak": "the maximum starts from column 0",
    r"distance \+ 1\)": "17, 9, 5, 3 and 2 reach every lane by xor, as 16, 8, 4, 2 and 1 do",
    r"1, 1\): \w+ = max": "one more step does not change a maximum",
    r"distance < threads - 1": "both are powers of two, and threads is above 2",
    r"laneid == 0 \+ 1": "every lane has the warp's result",
    r"packed_loads: for warp in range\((1, threads // 32|threads // 32 - 1)\): peak": (
        "a warp may sum below any peak from its own up; the sum overflows only where y underflows"
    ),
    r"range\((first|4 \* cuda.threadIdx.x|0), (columns|x.shape\[1\]) \+ 1, "
    r"|\(tile \+ 1\): if|// 4 \+ 1, threads|\(tile, places \+ 1\)|\(0, tile \+ 1, width": (
        "the extra step is past the row, where its own test lets nothing be loaded or stored"
    ),
    r"\(places \+ 1\): (stored|values\[k\] = float32)": "that place holds -inf, and is not stored",
    r"range\(0, (tile|len\(values\)) - 1, |wide\.(load|store)\(.*column < columns - 1"
    r"|load4: return (\(x\[row, column\] if column < columns \+ 1|.*column \+ 3 < columns - 1)": (
        "a multiple of 4 cannot tell that bound from the right one"
    ),
}
MUTANTS = every_mutant()


def is_sampled(place, mutant):
    """Every barrier, and a spread of the rest. A CPU rung must compile, and a pass takes longer."""
    quick = RUNGS[mutant.rung].device == "gpu" and not is_harmless(mutant)
    return quick and (mutant.kind == "barrier" or place % 8 == 0)


def is_harmless(mutant):
    return any(re.search(pattern, str(mutant)) for pattern in HARMLESS)


@pytest.mark.parametrize(
    "mutant",
    [
        pytest.param(each, id=str(k), marks=() if is_sampled(k, each) else pytest.mark.thorough)
        for k, each in enumerate(MUTANTS)
    ],
)
def test_a_mutant_is_caught_unless_it_is_harmless(monkeypatch, mutant):
    monkeypatch.setattr(checking, "has_gpu", lambda: False)
    monkeypatch.setattr(checking, "_compile", lambda *_: "")
    monkeypatch.setattr(checking, "_smallest", lambda *_: checking.Report("", "", "caught"))
    faults = (lab.check(each, dtype=each.dtypes[:1] or None).fault for each in mutant.variants())
    assert next(filter(None, faults), "") == ("" if is_harmless(mutant) else "caught"), str(mutant)


def test_every_rung_has_mutants_of_every_kind():
    assert {mutant.kind for mutant in MUTANTS} == {"barrier", "bound", "mask", "index"}
    bodies = {RUNGS[mutant.rung].body for mutant in MUTANTS}
    assert bodies == {rung.body for rung in RUNGS.values()}
