"""What the benchmark measures. `SUITES` is a table that other modules may add to."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from numbasoftmax.job import FLOATS
from numbasoftmax.lab import examples
from numbasoftmax.lab.bench import autograd, hunt, ladder, logits, options, sampling, waiting
from numbasoftmax.lab.bench.contest import contest
from numbasoftmax.lab.bench.options import WithOptions
from numbasoftmax.lab.cases import Case
from numbasoftmax.lab.contenders import BACKWARD, FORWARD, LIBRARY, LOSS, Contender
from numbasoftmax.lab.devices import Device, Shape
from numbasoftmax.lab.logits import read_logits
from numbasoftmax.lab.peers import PEERS
from numbasoftmax.lab.problems import Problem
from numbasoftmax.lab.results import IN_PLACE, Result

TYPES = ("float32", "bfloat16")
ELEMENTS = {"gpu": 2**27, "cpu": 2**24}  # far more than the caches hold
FORMULA_ELEMENTS = 2**28  # on a GPU: some formulas only read, so they are done sooner


@dataclass(frozen=True)
class Suite:
    """`cases` gives the work for a kind of device, "cpu" or "gpu"; `run` measures one case."""

    name: str
    cases: Callable[[str], Sequence[Case]]
    contenders: Sequence[Contender] = LIBRARY + PEERS
    run: Callable[[Case, Device, Sequence[Contender]], list[Result]] = contest


def rows_of(width: int, kind: str = "gpu") -> Shape:
    return ELEMENTS[kind] // width, width


def quick(kind: str) -> list[Case]:
    """A first look: few kernels to compile, on arrays that any card holds and no cache does."""
    elements = {"gpu": 2**25, "cpu": 3 * 2**23}[kind]
    half = "float16" if kind == "gpu" else "float32"  # older cards have no bfloat16

    def rows(width: int) -> Shape:
        return elements // width, width

    return [
        Case("softmax", rows(128)),
        Case("softmax", rows(4096)),
        Case("softmax", rows(50257), half),
        Case("log_softmax", rows(32000), half),
        Case("softmax", (elements // 512**2, 512, 512), half, causal=True),
        Case("cross_entropy_with_grad", rows(32000), half),
        Case.of(Problem(examples.entropy), rows(32000), half),
    ]


def core(kind: str) -> list[Case]:
    if kind == "cpu":
        shapes = [(65536, 8), (65536, 10), (16384, 32), (4096, 128), (256, 1024)]
        shapes += [(16384, 1024), (4096, 4096), (512, 50257)]
        return [Case("softmax", shape, out=out) for out in (True, False) for shape in shapes]
    widths = {
        "softmax": (8, 128, 197, 1024, 4096, 32768, 50257, 65536, 131072),
        "log_softmax": (8, 1024, 32768, 50257, 131072),
        "softmax_backward": (128, 4096, 128256),
        "log_softmax_backward": (4096, 128256),
    }
    return [Case(name, rows_of(w), t) for name in widths for t in TYPES for w in widths[name]]


def hard(kind: str) -> list[Case]:
    if kind == "cpu":
        shape = (4096, 1024)
        cases = [Case("softmax", (8, 128256)), Case("softmax", (1, 2**24))]
        cases += [Case("softmax", (8, 21, 256, 256), axis=1)]
        cases += [Case(name, shape) for name in ("log_softmax", *BACKWARD)]
        cases += [Case("softmax", shape, dtype) for dtype in FLOATS if dtype != "float32"]
        return [replace(case, out=True) for case in cases]
    layouts = [(rows_of(width), -1) for width in (10, 2**18, 2**20)]
    layouts += [((24, 21, 512, 512), 1), ((128, 1000, 1024), 1)]
    layouts += [((65536, 2048), 0), ((1024, 65536, 2), 1)]
    cases = [Case("softmax", shape, dtype, axis) for shape, axis in layouts for dtype in TYPES]
    cases += [Case("softmax", rows_of(width), "float64") for width in (1024, 32000)]
    return cases + [Case("softmax", (rows, 128256), cached=True) for rows in (1, 8, 64)]


def dropout(kind: str) -> list[Case]:
    shape = rows_of(4096) if kind == "gpu" else (1024, 4096)
    return [Case("dropout", shape, dtype) for dtype in TYPES]


def sequences(kind: str) -> list[Case]:
    """Each kind of lengths at two sizes, ten times apart; and few enough sentences to loop over."""
    total = 2**25 if kind == "gpu" else 2**22
    kinds = [("1-40", 1), ("10-500", 1), ("zipf", 1), ("zipf", 8)]
    cases = [
        Case("sequence_softmax", (n // heads, heads)[: 1 + (heads > 1)], axis=0, lengths=lengths)
        for n in (total, total // 10)
        for lengths, heads in kinds
    ]
    cases += [replace(cases[1], shape=(2**18,))]
    return cases + [replace(case, operation="sequence_softmax_backward") for case in cases[:4]]


def fused(kind: str) -> list[Case]:
    if kind == "gpu":
        dtype, scores, batches = "bfloat16", (4, 16, 2048, 2048), [(8192, 50257), (4096, 128256)]
    else:
        dtype, scores, batches = "float32", (1, 12, 1024, 1024), [(256, 50257)]
    cases = [Case(name, scores, dtype, causal=True) for name in ("softmax", "softmax_dropout")]
    return cases + [Case("cross_entropy_with_grad", shape, dtype) for shape in batches]


def formulas(kind: str) -> list[Case]:
    """The examples of `docs/formulas.md`."""
    entropy, divergence = Problem(examples.entropy), Problem(examples.kl_divergence)
    vocabularies = (32000, 151936)
    if kind == "cpu":
        problems = [replace(p, backward=b) for p in (entropy, divergence) for b in (False, True)]
        return [Case.of(p, rows_of(width, kind)) for p in problems for width in (1024, 32000)]
    work = [(entropy, width, dtype) for dtype in TYPES for width in (1024, *vocabularies)]
    problems = [replace(entropy, backward=True), divergence]
    problems += map(Problem, (examples.plain_softmax, examples.focal_loss, examples.sink_softmax))
    problems += [Problem(examples.gumbel_softmax, values=(("temperature", 0.5),))]
    work += [(problem, width, "bfloat16") for problem in problems for width in vocabularies]
    norms = {examples.rms_norm: ("gain",), examples.layer_norm: ("gain", "shift")}
    problems = [Problem(f, backward, norms[f]) for f in norms for backward in (False, True)]
    work += [(problem, width, "bfloat16") for problem in problems for width in (1024, 4096, 16384)]
    return [Case.of(p, (FORMULA_ELEMENTS // width, width), dtype) for p, width, dtype in work]


def widths(kind: str) -> list[Case]:
    sweep = sorted([*(2**power for power in range(3, 21)), 10, 197, 50257])
    chosen = {"float32": sweep, "bfloat16": sweep, "float16": (128, 197, 4096, 50257, 131072)}
    return [Case("softmax", rows_of(w, kind), dtype) for dtype in chosen for w in chosen[dtype]]


def training(kind: str) -> list[Case]:
    """From one row up, to find the size below which the cost of the Python call decides."""
    dtype, most = ("bfloat16", 8192) if kind == "gpu" else ("float32", 512)
    counts = [rows for rows in (1, 8, 32, 128, 512, 2048, 8192) if rows <= most]
    work = [(name, (rows, 50257)) for name in ("softmax", "cross_entropy") for rows in counts]
    work += [("log_softmax", (most, 50257)), ("cross_entropy", (most // 2, 128256))]
    cases = [Case(name, shape, dtype, wall=True, autograd=True) for name, shape in work]
    return cases + [replace(case, temporary=True) for case in (cases[-3], cases[-1])]


def awkward(kind: str) -> list[Case]:
    """Odd sizes beside an option or another axis. The CPU gets about an eighth of each."""
    half, loss, smoothed = "bfloat16", LOSS[0], (("label_smoothing", 0.1),)
    layouts = [(16, 150, 257, 257), (2048, 20001, 3), (3600, 4001, 9), (8, 1855088, 9)]
    cases = [Case("softmax", shape, dtype, 1) for shape in layouts for dtype in TYPES]
    cases += [
        WithOptions(loss, (16, 21, 513, 513), axis=1),
        WithOptions("softmax", (4096, 12, 49, 49), half, bias=(12, 49, 49)),
        WithOptions("softmax", (4096, 12, 49, 49), half, mask=(49, 49)),
        WithOptions("softmax", (256, 12, 197, 197), half, bias=(12, 197, 197)),
        WithOptions("softmax", (32, 12, 577, 577), half, mask=(1, 1, 577)),
        WithOptions("softmax", (384, 128256), half, mask=(384, 128256), heated=True),
        WithOptions(loss, (4096, 32001), half),
        WithOptions(loss, (8, 511, 32001), half, sliced=True),
        WithOptions(loss, (4096, 32001), half, numbers=smoothed),
        Case("logsumexp", rows_of(128256), half),
        Case("softmax", (1335, 50257), "float64"),
        Case("dropout", (32767, 4097), half),
        Case("softmax_dropout", (128, 1023, 1023), half, causal=True),
    ]
    if kind == "cpu":
        cases = [c for c in cases if not isinstance(c, WithOptions) or c.mask != c.shape]
        return [replace(case, shape=(case.shape[0] // 8, *case.shape[1:])) for case in cases]
    return cases


def of_file(path: Path, key: str | None = None) -> Suite:
    """The suite for a file of real logits."""
    values = read_logits(path, key)
    plain = [Case(name, values.shape, values.dtype.name, logits=path, key=key) for name in FORWARD]
    buffered = [replace(case, out=True) for case in plain]
    plain += [replace(plain[0], operation="entropy", problem=Problem(examples.entropy))]
    return Suite("logits", lambda kind: plain + buffered if kind == "cpu" else plain)


def _against(*names: str) -> tuple[Contender, ...]:
    return LIBRARY + tuple(peer for peer in PEERS if peer.name in names)


_with_memory = partial(contest, memory=True)
_UNCOMPILED = _against("PyTorch", "cuDNN", "Liger", "ONNX Runtime")  # no seconds spent a shape
_OPTIONED = _against("PyTorch", "torch.compile") + options.CONTENDERS
SUITES = {
    suite.name: suite
    for suite in (
        Suite(
            "quick",
            quick,
            [each for each in _against("PyTorch", "cuDNN", "SciPy") if each.name != IN_PLACE],
        ),
        Suite("core", core),
        Suite("hard", hard),
        Suite("dropout", dropout),
        Suite("sequences", sequences),
        Suite("fused", fused, run=_with_memory),
        Suite("formulas", formulas),
        Suite("logits", logits.cases, logits.CONTENDERS, _with_memory),
        Suite("sampling", sampling.cases, sampling.CONTENDERS),
        Suite("waiting", waiting.cases, _against("PyTorch", "SciPy"), waiting.run),
        Suite("widths", widths, _UNCOMPILED),
        Suite("training", training, run=_with_memory),
        Suite("torch", autograd.cases, autograd.CONTENDERS, _with_memory),
        Suite("ladder", ladder.cases, _against("PyTorch"), ladder.run),
        Suite("awkward", awkward, _OPTIONED),
        Suite("cliffs", hunt.cliffs, _against("PyTorch", "cuDNN")),
        Suite("mixed", hunt.mixed, _OPTIONED + hunt.LOGITS_CONTENDERS),
    )
}

GROUPS = {
    "standard": [
        "core",
        "hard",
        "dropout",
        "sequences",
        "fused",
        "formulas",
        "logits",
        "sampling",
        "waiting",
    ],
    "all": [name for name in SUITES if name != "quick"],
}


def named(names: Iterable[str]) -> list[Suite]:
    """The suites with these names, or in groups with these names, in the table's order."""
    wanted = {each for name in names for each in GROUPS.get(name, [name])}
    return [suite for name, suite in SUITES.items() if name in wanted]


def select(suites: Iterable[Suite], kind: str, pattern: str = "") -> list[tuple[Suite, Case]]:
    """The suites' cases whose names match. A shared one belongs to the first in `SUITES`."""
    owners = {case: suite for suite in reversed(SUITES.values()) for case in suite.cases(kind)}
    chosen = {case: owners.get(case, suite) for suite in suites for case in suite.cases(kind)}
    return [(suite, case) for case, suite in chosen.items() if re.search(pattern, case.name)]
