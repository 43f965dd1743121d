"""No modules import each other in a circle. `make lint` checks the layers of the package."""

import graphlib

import pytest


def test_no_module_imports_itself_by_way_of_others():
    graph = pytest.importorskip("grimp").build_graph("numbasoftmax", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert graph.count_imports() > len(imports)
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError, which names the modules
