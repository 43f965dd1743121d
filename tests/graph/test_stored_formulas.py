"""A formula that the first release exported keeps its meaning under today's names."""

from pathlib import Path

from cases import assert_close, float64, normal
from devices import Simulator
from formula_cases import run_graph

import numbasoftmax as ns
from numbasoftmax.graph import stored

# Release 0.1.0 wrote this, of `same` below. It holds every operation that has been renamed since.
TEXT = Path(__file__).with_name("formula_of_0_1_0.json").read_text("utf-8").strip()


@ns.rowwise
def same(dy, *, temperature):
    return ns.sparsemax(dy, temperature=temperature) + ns.log_probs(dy, 0, top_p=0.75)


def test_its_operands_and_the_seeds_of_its_derivatives_are_renamed():
    program, names = stored.upgraded(f"{TEXT}|gradient dy out", "dy temperature_ mask dy2")
    assert program.endswith("}|gradient arg_dy out")
    assert names == "arg_dy arg_temperature_ mask dy"
    assert stored.upgraded(program, names) == (program, names)


def test_it_computes_the_same():
    graph, x = stored.from_text(stored.upgraded(TEXT, "")[0]), normal((3, 9), float64)
    x[:, 0] = x.max(-1) - 0.125
    operands = {"arg_dy": x, "arg_temperature_": 2.0}
    [found] = run_graph(Simulator("simulator"), graph, operands, [x.shape], float64)
    assert_close(found, same.reference(x, temperature=2.0), 1)
