"""The files of logits that the benchmark reads."""

import io
import os
import sys

import numpy as np
import pytest
import torch
from cases import bfloat16, float32, normal
from stand_ins import short_timing as short_timing

from numbasoftmax.__main__ import main
from numbasoftmax.lab.arrays import as_tensor
from numbasoftmax.lab.logits import read_logits
from numbasoftmax.lab.results import OURS, read_folder

SAVERS = {
    ".npz": lambda path, arrays: np.savez(path, **arrays),
    ".pt": lambda path, arrays: torch.save({k: as_tensor(v) for k, v in arrays.items()}, path),
    ".safetensors": lambda path, a: pytest.importorskip("safetensors.numpy").save_file(a, path),
}
every_format = pytest.mark.parametrize("suffix", SAVERS)
X = normal((2, 4, 100))


@pytest.fixture
def refusal(tmp_path, capsys):
    def run(*arguments):
        assert main(["bench", *map(str, arguments), "--out", str(tmp_path / "out")]) == 2
        assert not (tmp_path / "out").exists()
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@every_format
@pytest.mark.parametrize("dtype", ["float16", bfloat16, float32, "float64"], ids=str)
def test_the_only_array_is_read_in_its_type(tmp_path, suffix, dtype):
    SAVERS[suffix](path := tmp_path / f"a{suffix}", {"logits": X.astype(dtype)})
    values = read_logits(path)
    assert (values.dtype, values.shape) == (dtype, (8, 100))
    assert values.tobytes() == X.astype(dtype).tobytes()


def test_a_tensor_may_be_alone_or_nested(tmp_path, refusal):
    tensor = torch.tensor(X[0], requires_grad=True)
    torch.save(tensor, path := tmp_path / "a.pth")
    np.testing.assert_array_equal(read_logits(path), X[0])
    assert "leave out --key" in refusal(path, "--key", "a")
    torch.save({"step": 3, "outputs": [tensor, tensor.T]}, path)
    np.testing.assert_array_equal(read_logits(path, "outputs.1"), X[0].T)
    torch.save({"step": 3}, path)
    assert "holds no arrays" in refusal(path)


@every_format
def test_several_arrays_are_listed(tmp_path, refusal, suffix):
    SAVERS[suffix](path := tmp_path / f"a{suffix}", {"labels": np.arange(8), "logits": X})
    assert "holds 2 arrays. Pick one with --key: 'labels', 'logits'" in refusal(path)
    assert "no array 'x'. Pick one with --key: 'labels', 'logits'" in refusal(path, "--key", "x")
    assert "holds int64" in refusal(path, "--key", "labels")
    assert "no file is named" in refusal("--key", "logits")


def test_the_command_times_the_array_that_was_picked(tmp_path, monkeypatch, short_timing):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    np.savez(path := tmp_path / "中$_$.npz", first=X[0], second=X.astype(bfloat16))
    options = ["--key", "second", "--device", "cpu", "--no-peers", "--match", "^softmax.*out"]
    assert main(["bench", str(path), *options, "--out", str(tmp_path)]) == 0
    (ours,) = [row for row in read_folder(tmp_path / "data") if row.contender == OURS]
    assert (ours.case, ours.status) == ("softmax bfloat16 8x100 out 中$_$:second", "ok")


@every_format
def test_a_damaged_or_missing_file_gets_one_line(tmp_path, refusal, suffix):
    path = tmp_path / f"a{suffix}"
    assert "No such file" in refusal(path)
    SAVERS[suffix](path, {"logits": X})
    for content in path.read_bytes()[:-100], b"", b"1,2,3":
        path.write_bytes(content)
        assert f"cannot read {path}: it is not a whole" in refusal(path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_code_is_not_run(tmp_path, refusal):
    pickled = MakesAFolder(tmp_path / "made")
    torch.save(pickled, tmp_path / "a.pt")
    np.savez(tmp_path / "a.npz", logits=np.array([pickled]))
    assert "would run code" in refusal(tmp_path / "a.pt")
    assert "file of numbers" in refusal(tmp_path / "a.npz")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("suffix", "library"), [(".pt", "torch"), (".safetensors", "safetensors")])
def test_a_missing_library_is_named(tmp_path, refusal, monkeypatch, suffix, library):
    (path := tmp_path / f"a{suffix}").touch()
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install {library}" in refusal(path)
