"""A call that was valid in a release still means the same: functions and commands."""

import inspect
from pathlib import Path
from pkgutil import resolve_name

import pytest

import numbasoftmax as ns
from numbasoftmax import __main__ as command_line

LINES = (Path(__file__).parent / "data" / "signatures.txt").read_text().splitlines()
SIGNATURES = dict(line.partition(" ")[::2] for line in LINES if not line.startswith("#"))


def breaks(released, function):
    """The released parameters that `function` changed, and new ones that old calls would meet."""
    old = inspect.signature(eval(f"lambda {released}: None", {"ns": ns})).parameters
    new = inspect.signature(function).parameters

    def form(parameters, name):
        if name not in parameters:
            return None
        p = parameters[name]
        place = list(parameters).index(name) if p.kind <= p.VAR_POSITIONAL else None
        return p.kind, place, repr(p.default)

    changed = [name for name in old if form(old, name) != form(new, name)]
    added = [p for name, p in new.items() if name not in old]
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    required = [p.name for p in added if p.default is p.empty and p.kind not in variadic]
    return changed + required


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters(name):
    assert not breaks(SIGNATURES[name], resolve_name(name))


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda x, axis=-1, *, out=None: 0, []),
        (lambda x, axis=-1, *, new=0, out=None: 0, []),
        (lambda x, axis=-1, *, out=None, new: 0, ["new"]),
        (lambda x, axis=-1: 0, ["out"]),
        (lambda x, dim=-1, *, out=None: 0, ["axis"]),
        (lambda x, new=0, axis=-1, *, out=None: 0, ["axis"]),
        (lambda x, *, axis=-1, out=None: 0, ["axis"]),
        (lambda x, axis=0, *, out=None: 0, ["axis"]),
    ],
)
def test_only_a_new_optional_parameter_is_no_break(function, broken):
    assert breaks("x, axis=-1, *, out=None", function) == broken


FOLDER = {"out": Path("figures")}
# Where `bench` writes depends on the suite, so `lab/test_bench.py` runs it to see.
BENCH = dict.fromkeys(["out", "logits", "device", "suite", "commit"])
BENCH |= {"match": "", "no_peers": False}
SUITES = "core hard dropout sequences fused waiting widths training ladder cliffs all"
COMMANDS = {
    "figures": FOLDER,
    "figures --out here": {"out": Path("here")},
    "bench": BENCH,
    "bench a.npy --out here": BENCH | {"logits": Path("a.npy"), "out": Path("here")},
    "bench --device cpu --no-peers": BENCH | {"device": "cpu", "no_peers": True},
    "bench --device gpu --commit abc": BENCH | {"device": "gpu", "commit": "abc"},
    "bench --match x.8": BENCH | {"match": "x.8"},
    "bench --suite " + " --suite ".join(SUITES.split()): BENCH | {"suite": SUITES.split()},
}


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line[:36])
def test_a_command_keeps_its_flags_and_defaults(line):
    options = vars(command_line._parser().parse_args(line.split()))
    assert options["command"].__name__ == line.split()[0]
    assert {name: options[name] for name in COMMANDS[line]} == COMMANDS[line]
