"""Run a program in a Python of its own, with a cache of its own."""

import os
import subprocess
import sys
from textwrap import dedent

PROLOGUE = """
import os, threading, numba, numpy as np, numbasoftmax as ns
from numbasoftmax import reference
x = np.random.default_rng(0).normal(size=(2000, 100)).astype("float32")
def check():
    np.testing.assert_allclose(ns.softmax(x), reference.softmax(x), 1e-5)
def helpers():
    return sum(thread.name == "numbasoftmax" for thread in threading.enumerate())
"""


def start(program, cache, prologue=PROLOGUE, cwd=None, **variables):
    """A variable that is None is left unset."""
    variables = {"NUMBASOFTMAX_CACHE_DIR": str(cache), "NUMBA_NUM_THREADS": "4"} | variables
    env = {name: value for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, "-c", prologue + dedent(program)]
    return subprocess.Popen(command, cwd=cwd, env=env, stderr=subprocess.PIPE, text=True)


def succeed(*processes):
    try:
        errors = [process.communicate(timeout=300)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "".join(errors)
