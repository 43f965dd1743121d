"""What leans on PyTorch's private names. After an upgrade, a failure here says which one moved."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch_cases import assert_same, everywhere, labels_for, randn
from torch_cases import fresh_compiler as fresh_compiler

import numbasoftmax as ns
from numbasoftmax import torch_private


@pytest.mark.parametrize("name", torch_private.NAMES, ids=torch_private.NAMES.values())
def test_pytorch_still_has(name):
    if name in ("raw_stream", "current_device") and not torch.backends.cuda.is_built():
        pytest.skip("this PyTorch is not built for CUDA")
    torch_private.find(name)


def test_a_name_that_moved_is_named(monkeypatch):
    monkeypatch.setitem(torch_private.NAMES, "gone", "torch._C:_gone")
    with pytest.raises(ImportError, match=r"torch\._C\._gone"):
        _ = torch_private.gone


def test_no_other_module_uses_a_private_name():
    private = re.compile(r"\b(torch|dist|forward_ad)(\.\w+)*\._[a-zA-Z]")
    sources = Path(ns.__file__).parent.rglob("*.py")
    users = [path.name for path in sources if private.search(path.read_text("utf-8"))]
    assert users == ["torch_private.py"]


doubled = ns.rowwise(lambda x: 2 * x)
TAKE_NO_ARRAY = "rowwise", "set_batch_invariant"
FUNCTIONS = {name: getattr(ns, name) for name in ns.__all__ if name not in TAKE_NO_ARRAY}
FUNCTIONS |= {"a formula": doubled, "a formula's gradient": doubled.backward}


def arguments_of(name, x):
    pairs = "softmax_backward", "x_dropout_backward", "expectation", "s gradient", "divergence"
    first = (x, x) if name.endswith(pairs) else (x,)
    if "cross_entropy" in name or name == "log_probs":
        return (x, labels_for(x)), {}
    if name in ("sample", "top_k", "top_log_probs"):
        return first, {"seed": 1} if name == "sample" else {"k": 2}
    if "sequence" in name:
        return (*first, [0, len(x)]), {}
    return ((*first, 0.5), {"seed": 1}) if "dropout" in name else (first, {})


@everywhere
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_compiler_breaks_its_graph_at_a_function_without_autograd(device, name):
    graphs, function = [], FUNCTIONS[name]
    args, options = arguments_of(name, randn(device).detach())

    def model(x, *rest):
        return function(x.cos(), *rest, **options)

    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert_same(compiled(*args), model(*args))
    assert len(graphs) == 1


def test_cpu_it_does_so_when_pytorch_is_imported_later():
    code = """if True:
        import numbasoftmax as ns, torch
        x = torch.zeros(2, dtype=torch.float64)
        print(torch.compile(lambda x: 2 * ns.softmax(x + 1), backend="eager")(x).tolist())
        print(torch.compile(ns.softmax, backend=lambda *_: 1 / 0)(x).tolist())
    """
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "[1.0, 1.0]\n[0.5, 0.5]\n"
