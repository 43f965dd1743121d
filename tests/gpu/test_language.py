"""The one module of each device that a kernel's author imports."""

import ast
import inspect
import re
from collections import Counter
from importlib import import_module

import pytest
from cases import assert_close, normal
from devices import GPU_CODE, on

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.gpu import language as gl
from numbasoftmax.gpu import settings
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.lab.workbench import forking
from numbasoftmax.lab.workbench.library import library_parts

DEVICES = pytest.mark.parametrize("where", ["gpu", "cpu"])


@DEVICES
def test_every_function_and_class_has_a_docstring(where):
    members = vars(import_module(f"numbasoftmax.{where}.language"))
    ours = {
        name: inspect.getdoc(value) or ""
        for name, value in members.items()
        if callable(value) and getattr(value, "__module__", "").startswith("numbasoftmax")
    }
    assert len(ours) > 40
    assert [name for name, text in ours.items() if not text or text.startswith(f"{name}(")] == []


def test_every_setting_says_what_it_is():
    lines = [
        line for line in inspect.getsource(settings).splitlines() if re.match("[A-Z_]+[: ]", line)
    ]
    assert len(lines) > 50 and all("  # " in line for line in lines)


def test_no_name_hides_another():
    def defined_by(module):
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                yield from defined_by(import_module(f".{node.module}", module.__package__))
            for each in getattr(node, "targets", [getattr(node, "target", node)]):
                yield getattr(each, "id", getattr(each, "name", None))

    assert [name for name, count in Counter(defined_by(gl)).items() if name and count > 1] == []


@DEVICES
def test_a_fork_imports_the_library_from_one_module(where):
    for name in library_parts() if where == "gpu" else ["Softmax", "Sample", "CrossEntropy"]:
        cell = forking.cell(name, device=where)
        homes = set(re.findall(r"^from (numbasoftmax\S+)", cell, re.MULTILINE))
        assert homes <= {f"numbasoftmax.{where}.language"}, name
        exec(cell.rpartition("\nmine = ")[0], {})


@on(GPU_CODE)
def test_a_setting_reached_through_the_module_is_the_kernels_own(device):
    def store_result(params, slice, values):
        gl.store(params, params.out, slice, values * gl.THREADS_PER_ROW)

    x = normal((3, 75))
    with forced(strategy="block", threads=64, edits=(("store_result", store_result),)):
        assert_close(device.get(ns.softmax(device.put(x))) / 64, reference.softmax(x))
