"""The disk cache is never stale, and the compilers' failures name their cause."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest
from cases import assert_close, normal
from processes import start, succeed

import numbasoftmax as ns
from numbasoftmax import cache, formulas
from numbasoftmax.cpu.compiling import generate as cpu_generate
from numbasoftmax.cpu.formats import load
from numbasoftmax.gpu.compiling import compiler, toolkit
from numbasoftmax.gpu.compiling import generate as gpu_generate
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.graph.rounds import schedule
from numbasoftmax.ops.formula import built_in, hand_written


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBASOFTMAX_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_an_edit_at_any_time_is_never_cached_as_another_version(tmp_path):
    package = Path(ns.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    prologue = """
import pathlib, numbasoftmax as ns
from numbasoftmax import cache
assert pathlib.Path(ns.__file__).parents[1].samefile(".")
def append(name, text):
    with open(f"numbasoftmax/{name}", "a") as file:
        file.write(text)
def fetch(built, meanwhile=lambda: None):
    return cache.fetch("cpu", ["kernel"], lambda: meanwhile() or built)
"""
    steps = [
        'assert fetch(b"1") == b"1"',
        'append("lab/cases.py", "#"); append("torch/__init__.py", "#"); assert fetch(b"") == b"1"',
        'append("cpu/hooks.py", "#"); assert fetch(b"old or new") == b"old or new"',
        'assert fetch(b"2", lambda: os.utime("numbasoftmax/job.py"))',
        'assert fetch(b"3") == b"3"; append("layout.py", "#")',
        'assert fetch(b"4") == b"4"',
    ]
    for step in steps:
        succeed(start(f"import os; {step}", tmp_path / "cache", prologue, cwd=tmp_path))


def test_numbas_version_and_settings_are_in_the_key(folder, monkeypatch):
    assert cache.fetch("cpu", [], lambda: b"first") == b"first"
    for owner, name, value in [(numba, "__version__", "9"), (numba.config, "BOUNDSCHECK", 1)]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert cache.fetch("cpu", [], lambda: b"second") == b"second"
    assert cache.fetch("cpu", [], lambda: b"third") == b"first"


@pytest.mark.parametrize("changed", ["nvvm", "nvJitLink", "device"])
def test_each_of_nvidias_compilers_is_in_the_key(tmp_path, monkeypatch, changed):
    from cuda import pathfinder

    for name in ("nvvm", "nvJitLink", "device"):
        (tmp_path / name).write_text("13.0")
    monkeypatch.setattr(toolkit, "_library", tmp_path.joinpath)
    monkeypatch.setattr(pathfinder, "find_bitcode_lib", tmp_path.joinpath)
    before = toolkit.versions.__wrapped__()
    (tmp_path / changed).write_text("13.1")
    assert toolkit.versions.__wrapped__() != before


def test_the_drafts_of_killed_processes_are_cleared(folder):
    abandoned, fresh = (folder / f"{'a' * 64}.{digit * 32}" for digit in "01")
    foreign = folder / "notes.txt"
    for file in (abandoned, fresh, foreign):
        file.touch()
    for file in (abandoned, foreign):
        os.utime(file, (0, 0))
    cache.fetch("cpu", [], lambda: b"")
    assert (abandoned.exists(), fresh.exists(), foreign.exists()) == (False, True, True)


def test_the_folder_keeps_the_entries_that_were_used_last(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    (foreign := folder / "notes.txt").write_bytes(bytes(9000))
    built = []
    for name in "abcadaec":
        cache.fetch("cpu", [name], lambda name=name: built.append(name) or bytes(1000))
        time.sleep(0.02)  # a file's times are coarse
    assert built == list("abcdec")
    assert foreign.exists() and len(os.listdir(folder)) == 4


@pytest.mark.parametrize(("kind", "generator"), [("cpu", cpu_generate), ("gpu", gpu_generate)])
def test_every_operation_of_the_library_is_cached(kind, generator):
    scopes = map(vars, (formulas.softmax, formulas.loss, formulas.dropout))
    own = [f for scope in scopes for f in scope.values() if hasattr(f, "formula_traits")]
    graphs = [
        built_in(f).graph(*["labels", "ignored"] * (f is formulas.loss.cross_entropy)) for f in own
    ]
    assert len(graphs) > 10
    for graph in graphs:
        assert cache.operation_key(generator.generated(schedule(graph, False)), kind)


def test_a_generated_operation_is_known_by_its_source_and_its_subclass_is_not():
    generated = type("Generated", (), {"source": "text", "finish": lambda: None})
    assert cache.operation_key(generated, "gpu") == "text"
    assert cache.operation_key(SimpleNamespace(source="text"), "cpu") == "text"
    assert cache.operation_key(type("Edited", (generated,), {}), "gpu") is None


def test_a_cpu_operation_of_your_own_is_never_stale(folder):
    def doubled(at, row, kept):
        return 2 * load(at.x, at.live)

    def tripled(at, row, kept):
        return 3 * load(at.x, at.live)

    x = normal((3, 5))
    for factor, write in [(2, doubled), (3, tripled)]:
        operation = type("Own", (), {"epilogue": staticmethod(write)})
        assert_close(hand_written(operation, device="cpu", results=["out"])(x), factor * x)
    assert not os.listdir(folder)


def gpu_kernel():
    return programs(ns.softmax, Phantom((64, 32)))[0].launches[0].kernel


def test_a_gpu_operation_of_your_own_is_never_stale(folder, monkeypatch):
    monkeypatch.setattr(compiler, "to_lto", lambda kernel: dict(kernel.settings)["OP"].finish())
    monkeypatch.setattr(compiler, "link", lambda lto, *_: lto)
    ours = dict(gpu_kernel().settings)["OP"]
    for finish in (lambda: b"first", lambda: b"second"):
        members = {"finish": staticmethod(finish), "__module__": ours.__module__}
        own = hand_written(type(ours.__name__, (ours,), members), results=["out"])
        [program] = programs(own, Phantom((64, 32)))
        assert compiler.to_cubin(program.launches[0].kernel) == finish()
    assert not os.listdir(folder)


@pytest.mark.parametrize("where", ["create", "add_data", "version"])
def test_an_old_nvjitlink_is_named(monkeypatch, where):
    def refuse(*_, **__):
        raise RuntimeError("ERROR_OUTDATED_LIBRARY (14)")

    monkeypatch.setattr(f"cuda.bindings.nvjitlink.{where}", refuse)
    with pytest.raises(RuntimeError, match=r"nvJitLink \(.+\) is too old.*OUTDATED"):
        compiler.link(b"code", (9, 0), "cubin")
