"""The private names of Numba and numba-cuda: where they are kept, and that each still exists."""

import ast
import re
from pathlib import Path
from pkgutil import resolve_name

import pytest

import numbasoftmax
from numbasoftmax.gpu import toolchain  # noqa: F401  (must load before numba.cuda)

ROOT = Path(numbasoftmax.__file__).parent
PUBLIC = r"numba(\.cuda)?(\.(types|extending))?|numba\.core\.cgutils|numba\.cuda\.cgutils"
# What is reached through those imports, or by name.
ATTRIBUTES = [
    "numba.core.compiler_lock:global_compiler_lock.is_locked",
    "numba.core.registry:cpu_target.target_context.call_internal_no_propagate",
    "numba.core.registry:cpu_target.target_context.add_linking_libs",
    "numba.core.registry:cpu_target.target_context.push_code_library",
    "numba.core.registry:cpu_target.typing_context",
    "numba.cuda.descriptor:cuda_target.target_context.remove_user_function",
    "numba.cuda.descriptor:cuda_target.target_context._get_constants._cache",
    "llvmlite.binding.newpassmanagers:NewPassManager._dispose",
    "numba.cuda.dispatcher:get_current_device",
    "numba.cuda.np.arrayobj",
]


def imports(file):
    nodes = ast.walk(ast.parse(file.read_text()))
    return [
        (node.module, alias.name) if isinstance(node, ast.ImportFrom) else (alias.name, "")
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0)
        for alias in node.names
    ]


@pytest.mark.parametrize(
    "name",
    [":".join(pair) for file in sorted(ROOT.rglob("internals.py")) for pair in imports(file)]
    + ATTRIBUTES,
)
def test_a_private_name_has_not_moved(name):
    resolve_name(name)


def test_no_other_module_imports_a_private_name_or_a_mock():
    strays = [
        f"{file.relative_to(ROOT)}: {module} {name}"
        for file in ROOT.rglob("*.py")
        for module, name in imports(file)
        if file.name != "internals.py" and re.match(r"(numba|unittest)\b", module)
        if not (re.fullmatch(PUBLIC, module) or re.fullmatch(PUBLIC, f"{module}.{name}"))
    ]
    assert strays == []
