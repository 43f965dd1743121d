"""Options, markers and the `device` fixture.

Test names carry their device, so `-k cpu`, `-k simulator` and `-k gpu` select by it.
"""

import gc
import os
import re
import tempfile
from collections import Counter, defaultdict

import pytest
from left_out import REASON, Tally

pytest.register_assert_rewrite("cases", "devices")

MARKERS = {
    "gpu": "runs on a real GPU, where there is one; set from the test's name and device",
    "thorough": "further combinations, with more to compile; runs only with --thorough",
    "sanitize": "for compute-sanitizer: every operation and strategy, on all but large inputs",
    "huge": "arrays past 2^32 elements, on a GPU with about 20 GB free",
    "soak": "100,000 calls; runs only with -m soak",
    "model": "logits of a real language model; runs only with -m model",
}
OPT_IN = ("soak", "model")
GPU_CASES = 3  # of each test, without --thorough


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="every combination on every device")
    parser.addoption("--as-card", help="a real GPU runs the plans of an older one, such as T4")
    parser.addoption("--logits", help="-m model reads this .npz, and first writes it if missing")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    config.pluginmanager.register(Tally())
    data = tempfile.TemporaryDirectory()  # so that no test meets the user's own tunings
    os.environ["NUMBASOFTMAX_DATA_DIR"] = data.name
    config.add_cleanup(data.cleanup)
    if config.option.as_card:
        os.environ["NUMBASOFTMAX_AS_CARD"] = config.option.as_card


def pytest_report_header():
    if card := os.environ.get("NUMBASOFTMAX_AS_CARD"):
        return f"the GPU runs {card} plans: that checks their kernels, and not that card's speed"


def why_left_out(item, options):
    marks = {mark.name for mark in item.iter_markers()}
    for name in OPT_IN:
        if name in marks and name not in options.markexpr:
            return f"marked {name}; run with -m {name}"
    if "thorough" in marks and not options.thorough:
        return "marked thorough; run with --thorough"
    return None


def spare_gpu_cases(items):
    """On a GPU nearly every case compiles a kernel, so each test keeps only a few of its own.

    It keeps those whose parameters have run least so far. So the tests cover every strategy, type
    and option between them, though each alone does not.
    """
    tests, runs = defaultdict(list), Counter()
    for item in items:
        if hasattr(item, "callspec") and str(item.callspec.params.get("device")).startswith("gpu"):
            tests[item.function].append(item)

    def parts(item):
        return item.callspec.id.split("-")

    for cases in tests.values():
        for _ in range(min(GPU_CASES, len(cases))):
            cases.remove(
                rarest := min(cases, key=lambda case: sorted(runs[p] for p in parts(case)))
            )
            runs.update(parts(rarest))
        yield from cases


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the markers
def pytest_collection_modifyitems(config, items):
    for item in items:
        if re.search(r"(^test_|[\[-])gpu(_|\b)", item.name):
            item.add_marker("gpu")
        if reason := why_left_out(item, config.option):
            item.stash[REASON] = reason
        # Only the lists of GPU devices can be empty.
        skips = [mark.kwargs.get("reason", "") for mark in item.iter_markers("skip")]
        if any(re.match(r"got empty parameter set\b.*\bdevice\b", text) for text in skips):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"), append=False)
    if not config.option.thorough:
        for item in spare_gpu_cases([item for item in items if REASON not in item.stash]):
            item.stash[REASON] = "further cases on a GPU; run with --thorough"
    config.hook.pytest_deselected(items=[item for item in items if REASON in item.stash])
    items[:] = [item for item in items if REASON not in item.stash]


def pytest_collection_finish():
    """The compilers make many objects, and each collection would walk all of PyTorch's too."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def device(request):
    """A device of `devices.py`, with its strategy forced for the length of the test."""
    if request.param.strategy is None:
        yield request.param
        return
    from numbasoftmax.gpu.planning.plan import forced

    with forced(strategy=request.param.strategy):
        yield request.param


@pytest.fixture
def one_rank():
    """A default process group of this process alone."""
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
