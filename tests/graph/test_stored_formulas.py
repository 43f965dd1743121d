"""A formula that was exported keeps its meaning, under today's names."""

from pathlib import Path

import numpy as np
from cases import assert_close, float64, normal
from devices import Simulator
from formula_cases import run_graph

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.graph import stored
from numbasoftmax.graph.evaluate import evaluate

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


def ranks(x, ids, *, seed):
    best = np.sort(x.half().double() + np.cumsum(x[::-1])[::-1])[-2:]
    return best * ns.sample(x[ids], seed=seed, offset=3), np.argsort(-x)[:3]


def test_scans_selections_and_draws_keep_their_meaning():
    """The text is that of `ranks`."""
    text = Path(__file__).with_name("formula_with_short_rows.json").read_text("utf-8")
    graph, x, ids = stored.from_text(text), normal((3, 9), float64), np.array([[1, 8, 1, 4]] * 3)
    found = evaluate(graph, {"arg_x": x, "arg_ids": ids, "arg_seed": ids[:, :1] + 0}, x[:, :1] < 9)
    for k in range(3):
        rounded = np.float16(x[k]) + np.cumsum(x[k, ::-1])[::-1]
        token = reference.sample(x[k, ids[k]], seed=1, offset=3, return_log_prob=False)
        np.testing.assert_allclose(found["out"][k], np.sort(rounded)[-2:] * token)
        np.testing.assert_array_equal(found["out2"][k], np.argsort(-x[k])[:3])
