"""What importing the package loads and offers, and the examples in its docstrings."""

import doctest
import inspect
import subprocess
import sys

import pytest
from cases import EVERY_FUNCTION

import numbasoftmax as ns
from numbasoftmax import accuracy

FORMULAS = "entmax15 entropy expectation js_divergence kl_divergence log_probs sparsemax".split()  # noqa: SIM905


def test_importing_loads_no_framework_plotting_or_cuda():
    code = "import sys, numbasoftmax; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"torch", "cupy", "jax", "matplotlib", "pandas", "numba.cuda", "ml_dtypes", "scipy"}
    assert not heavy & set(loaded)
    assert not [name for name in loaded if name.startswith("cuda.bindings")]


def test_cpu_bfloat16_needs_no_import_of_the_callers():
    code = "import numbasoftmax as ns; print(ns.softmax([0.0, 0.0], dtype='bfloat16').dtype)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "bfloat16\n"


def test_the_public_names():
    others = "positions", "rowwise", "sample", "set_batch_invariant", "stop_gradient"
    selections = "top_k", "top_log_probs"
    assert sorted(ns.__all__) == sorted([*EVERY_FUNCTION, *FORMULAS, *others, *selections])


@pytest.mark.parametrize(
    "function", [*(getattr(ns, name) for name in ns.__all__), accuracy.mismatch]
)
def test_cpu_docstring_examples(function):
    names = vars(inspect.getmodule(function))
    (examples,) = doctest.DocTestFinder().find(function, globs=names)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed
