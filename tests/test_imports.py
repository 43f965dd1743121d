"""Imports point one way, between the package's parts and between its modules."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import networkx

import numbasoftmax

ROOT = Path(numbasoftmax.__file__).parent
# A part may import those on later lines. The other modules of the top floor may be used by all.
FLOORS = [
    {"__main__"},
    {"lab"},
    {"torch"},
    {"__init__"},
    {"ops"},
    {"formulas", "gpu", "cpu"},
    {"job"},
    {"graph"},
]


def name_of(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts)


MODULES = {name_of(path): path for path in ROOT.rglob("*.py")}


def imports_of(module):
    """Wherever they stand: inside a function too."""
    for each in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(each, ast.Import):
            wanted = [(alias.name,) for alias in each.names]
        elif isinstance(each, ast.ImportFrom):
            home = resolve_name("." * each.level + (each.module or ""), module.rpartition(".")[0])
            wanted = [(f"{home}.{alias.name}", home) for alias in each.names]
        else:
            continue
        for names in wanted:
            forms = (form for name in names for form in (name, f"{name}.__init__"))
            yield from [form for form in forms if form in MODULES][:1]


EDGES = [(module, other) for module in MODULES for other in imports_of(module)]


def test_no_module_imports_itself_by_way_of_others():
    assert len(EDGES) > len(MODULES)
    assert list(networkx.simple_cycles(networkx.DiGraph(EDGES), length_bound=12)) == []
    assert networkx.is_directed_acyclic_graph(networkx.DiGraph(EDGES))


def test_no_part_imports_one_above_it_or_beside_it():
    floor = {part: number for number, parts in enumerate(FLOORS) for part in parts}
    pairs = [(first.split(".")[1], second.split(".")[1], first) for first, second in EDGES]
    wrong = [
        (module, other)
        for own, other, module in pairs
        if own != other and own in floor and floor.get(other, len(FLOORS)) <= floor[own]
    ]
    assert wrong == []
