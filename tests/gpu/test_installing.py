"""The extras resolve to packages that work together, and a bad install says how to mend it."""

import importlib.metadata
import json
import os
import runpy
import shlex
import subprocess
import sys
import tomllib
import zipfile
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from numbasoftmax.gpu import toolchain
from numbasoftmax.gpu.compiling import compiler, toolkit
from numbasoftmax.gpu.runtime import contexts

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# What NVIDIA's and PyTorch's releases ask of each other, cut down to the parts that clash.
RELEASES = {
    "numba-cuda 0.22.2": ["cuda-core>=0.3.2", "cuda-bindings>=12.9.1"],
    "numba-cuda 0.30.4": [
        "cuda-bindings>=12.9.1",
        "cuda-core>=0.5.1",
        'cuda-bindings<13; extra == "cu12"',
        'cuda-toolkit[nvcc]==12.*; extra == "cu12"',
        'nvidia-nvjitlink-cu12>=12.3; extra == "cu12"',
        'cuda-bindings==13.*; extra == "cu13"',
        'cuda-toolkit[nvvm]==13.*; extra == "cu13"',
        'nvidia-nvjitlink>=13; extra == "cu13"',
    ],
    "cuda-core 0.3.2": [],
    "cuda-core 1.3.1": [
        'cuda-bindings<13,>=12.9.8; extra == "minimal-sysctk12"',
        'cuda-bindings<14,>=13.5.0; extra == "minimal-sysctk13"',
    ],
    "torch 2.14.1": ["cuda-toolkit[nvjitlink,nvtx]==13.0.3", "cuda-bindings<14,>=13.0.3"],
}
RELEASES |= {
    f"cuda-bindings {version}": [] for version in ("12.9.7", "12.9.11", "13.0.3", "13.5.1")
}
for version in ("12.8.1", "12.9.2", "13.0.3", "13.5.1"):
    parts = {"nvvm": "nvidia-nvvm", "nvjitlink": "nvidia-nvjitlink", "nvtx": "nvidia-nvtx"}
    if version < "13":
        parts = {"nvcc": "nvidia-cuda-nvcc-cu12", "nvjitlink": "nvidia-nvjitlink-cu12"}
    RELEASES |= {f"{name} {version}": [] for name in parts.values()}
    RELEASES[f"cuda-toolkit {version}"] = [
        f'{name}=={version}; extra == "{extra}"' for extra, name in parts.items()
    ]
RELEASES["numbasoftmax 0"] = [
    f'{requirement}; extra == "{extra}"'
    for extra in ("cu12", "cu13", "torch")
    for requirement in PROJECT["optional-dependencies"][extra]
]
COLAB = ["numba-cuda 0.22.2", "cuda-core 0.3.2", "cuda-bindings 12.9.7"]
COLAB += ["nvidia-nvjitlink-cu12 12.8.1"]


def write_wheel(folder, release):
    name, version = release.split()
    stem, needs = f"{name.replace('-', '_')}-{version}", RELEASES[release]
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += {f"Provides-Extra: {need.split(chr(34))[1]}" for need in needs if "extra" in need}
    lines += [f"Requires-Dist: {need}" for need in needs]
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0")
    return path


@pytest.mark.parametrize(
    ("before", "extras", "after"),
    [
        ([], "cu13,torch", ["torch 2.14.1", "nvidia-nvvm 13.0.3", "cuda-bindings 13.5.1"]),
        (COLAB, "cu12", ["cuda-bindings 12.9.11", "nvidia-nvjitlink-cu12 12.9.2"]),
        ([*COLAB, "cuda-toolkit 12.8.1"], "cu12", ["nvidia-cuda-nvcc-cu12 12.8.1"]),
        (
            ["cuda-core 0.3.2", "cuda-bindings 13.0.3", "nvidia-nvjitlink 13.0.3"],
            "cu13",
            ["cuda-bindings 13.5.1", "nvidia-nvvm 13.5.1", "nvidia-nvjitlink 13.5.1"],
        ),
    ],
    ids=["beside PyTorch", "over an older linker", "over a toolkit", "over older CUDA 13"],
)
def test_pip_chooses_packages_that_work_together(tmp_path, before, extras, after):
    """With this Python's own pip, which is 23.2 in Python 3.11."""
    site = tmp_path / "site"
    site.mkdir()
    # An import of pip would stop setuptools, and so Inductor, from loading in any later test.
    if not (pip := PathFinder.find_spec("pip")):
        pytest.skip("needs pip")
    (site / "pip").symlink_to(Path(pip.origin).parent)
    for release in RELEASES:
        with zipfile.ZipFile(write_wheel(tmp_path, release)) as wheel:
            if release in before:
                wheel.extractall(site)
    command = [sys.executable, "-S", "-m", "pip", "install", "--isolated", "--dry-run", "--quiet"]
    command += ["--report=-", "--no-index", f"--find-links={tmp_path}", f"numbasoftmax[{extras}]"]
    settings = os.environ | {"PYTHONPATH": str(site), "PIP_CONFIG_FILE": os.devnull}
    report = json.loads(subprocess.check_output(command, env=settings, cwd=site))
    chosen = {"{name} {version}".format(**each["metadata"]) for each in report["install"]}
    assert {"numba-cuda 0.30.4", "cuda-core 1.3.1", *after} <= chosen


@pytest.mark.parametrize("extra", ["cu12", "cu13"])
def test_the_extras_ask_for_the_numba_cuda_that_is_accepted(extra):
    bounds = f"numba-cuda[{extra}]=={toolkit.NUMBA_CUDA}.*"
    assert bounds in PROJECT["optional-dependencies"][extra]


@pytest.fixture
def machine(monkeypatch):
    """Pretend that only these packages are installed, and that PyTorch and the driver have these
    versions of CUDA."""

    def pretend(packages, pytorch=None, driver=None):
        monkeypatch.setattr(toolkit, "installed", packages.get)
        monkeypatch.setattr("torch.version.cuda", pytorch)
        monkeypatch.setattr(toolkit, "_cuda_of_driver", lambda: driver)

    return pretend


def command_in(error):
    """The arguments of pip on a message's last line."""
    python, *words = shlex.split(str(error.value).splitlines()[-1])
    assert (python, *words[:2]) == (sys.executable, "-m", "pip")
    return words[2:]


@pytest.mark.parametrize(
    ("version", "pytorch", "driver", "extra"),
    [
        (None, None, None, "cu13"),
        (None, None, 12, "cu12"),
        ("0.22.2", "12.8", 13, "cu12"),
        ("0.29.0", "13.0", 13, "cu13"),
        ("0.31.0", None, 13, "cu13"),
        ("0.300", "13.0", 12, "cu12"),
    ],
)
def test_a_missing_or_unfit_numba_cuda_gets_the_command_for_this_machine(
    machine, version, pytorch, driver, extra
):
    machine({"numba-cuda": version}, pytorch, driver)
    with pytest.raises(ImportError, match=f"numba-cuda.*{version or 'not installed'}") as error:
        toolkit.require_toolchain.__wrapped__()
    assert command_in(error) == ["install", "--editable", f"{ROOT}[{extra}]"]


def test_an_unfit_numba_cuda_is_refused_before_it_is_imported(machine):
    machine({"numba-cuda": "0.22.2"})
    with pytest.raises(ImportError, match=r"0\.22\.2 is installed"):
        runpy.run_path(toolchain.__file__, {}, toolchain.__name__)


def test_a_numba_cuda_that_cannot_be_imported_gets_the_command(monkeypatch):
    monkeypatch.delattr("numba.cuda")
    monkeypatch.setitem(sys.modules, "numba.cuda", None)
    with pytest.raises(ImportError, match="cannot be imported") as error:
        runpy.run_path(toolchain.__file__, {}, toolchain.__name__)
    assert "install" in command_in(error)


def test_going_back_to_cuda_12_removes_the_compilers_that_would_hide_it(machine):
    machine({"nvidia-nvvm": "13.5", "nvidia-nvjitlink": "13.5"}, pytorch="12.8")
    with pytest.raises(RuntimeError, match="PyTorch is built for CUDA 12") as error:
        raise toolkit.old_linker(ValueError())
    assert command_in(error)[:5] == ["uninstall", "--yes", "nvidia-nvjitlink", "nvidia-nvvm", "&&"]
    assert command_in(error)[-1] == f"{ROOT}[cu12]"


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        ({"url": "file:///content/my%20clone", "dir_info": {}}, "file:///content/my%20clone"),
        (
            {"url": "https://example.com/n.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+https://example.com/n.git@abc",
        ),
    ],
)
def test_an_installed_copy_names_where_it_came_from(tmp_path, monkeypatch, origin, url):
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(
        toolkit, "__file__", str(tmp_path / "numbasoftmax/gpu/compiling/toolkit.py")
    )
    record = importlib.metadata.PathDistribution(tmp_path)
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: record)
    monkeypatch.setattr(toolkit, "installed", {}.get)
    assert shlex.split(toolkit.install_command(13))[-1] == f"numbasoftmax[cu13] @ {url}"


@pytest.mark.parametrize(
    ("toolkit_version", "parts"),
    [((12, 8), "[nvcc,nvjitlink,nvrtc]==12.*"), ((13, 0), "[nvjitlink,nvrtc,nvvm]==13.*")],
)
def test_a_card_newer_than_the_toolkit(monkeypatch, toolkit_version, parts):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [75, 90, 120]))
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, *toolkit_version))
    with pytest.raises(RuntimeError, match=r"sm_121\) is newer than the installed CUDA") as error:
        compiler.link(b"no compiler takes this", (12, 1), "cubin")
    assert f"install --upgrade 'cuda-toolkit{parts}'" in str(error.value)


@pytest.mark.parametrize(
    ("bindings", "driver", "words"),
    [
        (13000, 12040, r"(?s)runs CUDA 12\.4.*driver 580 or later.*pip install.*\[cu12\]"),
        (12090, 11080, r"runs CUDA 11\.8.*driver 525 or later$"),
    ],
)
def test_a_driver_older_than_the_packages(monkeypatch, bindings, driver, words):
    monkeypatch.setattr(cu, "CUDA_VERSION", bindings)
    monkeypatch.setattr(cu, "cuDriverGetVersion", lambda: (0, driver))
    with pytest.raises(RuntimeError, match=words):
        contexts.Contexts(0)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        ("CALL_REQUIRES_NEWER_DRIVER", "too old.*pip install"),
        ("UNSUPPORTED_PTX_VERSION", "too old.*pip install"),
        ("INVALID_IMAGE", "too old.*pip install"),
        ("SYSTEM_DRIVER_MISMATCH", "Restart the machine"),
        ("STUB_LIBRARY", "LD_LIBRARY_PATH"),
        ("NO_DEVICE", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_status_that_the_installation_causes_is_explained(status, words):
    with pytest.raises(RuntimeError, match=f"(?s){status}.*{words}"):
        contexts.check((getattr(cu.CUresult, f"CUDA_ERROR_{status}"),))
