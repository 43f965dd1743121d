"""What the benchmark measures. `SUITES` is the table: for each suite, its cases and its peers."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from random import Random
from typing import Any

import numbasoftmax as ns

from ...job import FLOATS
from .. import examples
from ..arrays import Device, Shape
from ..cases import SHAPES, Case, File
from ..implementations import LIBRARY, LIBRARY_IN_PLACE, Variant
from ..logits import read_logits
from ..peers import CHUNKED, PEERS
from ..problems import BACKWARD, DIVERGENCES, FORWARD, HEADS, IN_NJIT, LOSS, SPARSE, Operand
from ..results import BARE, PRODUCTS
from . import formulas as more
from . import waiting

TYPES = ("float32", "bfloat16")
ELEMENTS = {"gpu": 2**27, "cpu": 2**24}  # far more than the caches hold
READ_ELEMENTS = {"gpu": 2**28, "cpu": 2**24}  # for functions that only read, and are done sooner
HEAD_BYTES = 22  # for each logit: the memory that a head needs beside its peers
PLAIN_CASES, MIXED_CASES = 208, 48  # that are drawn at random
OF_LOGITS = ("log_probs", *DIVERGENCES, *SPARSE)
# The `formulas` suite has a user's divergence under the same name.
TAGS = {"log_probs": "+entropy", "kl_divergence": "built-in"}
TEMPERATURES = Operand("temperature", "number")
LOSS_OPTIONS = (("label_smoothing", 0.1), ("softcap", 30.0), ("z_loss", 1e-4))
case = Case.of


def mask(*sizes: int) -> Operand | None:
    """Of this shape, which broadcasts to the logits; with no sizes, None."""
    return Operand("mask", sizes=sizes, type="bool", values="mask") if sizes else None


def bias(*sizes: int) -> Operand | None:
    return Operand("bias", sizes=sizes) if sizes else None


def against(*names: str) -> tuple[Variant, ...]:
    """The library, and the peers with these names."""
    return LIBRARY, *(peer for peer in PEERS if peer.name in names)


@dataclass(frozen=True)
class Suite:
    """`cases` gives the work for a kind of device, "cpu" or "gpu"."""

    name: str
    cases: Callable[[str], Iterable[Case]]
    variants: Sequence[Variant] = (LIBRARY, *PEERS)
    memory: bool = False  # the peak is measured too
    rungs: bool = False  # the ladder's take part


def rows_of(width: int, elements: int = ELEMENTS["gpu"]) -> Shape:
    return elements // width, width


def quick(kind: str) -> list[Case]:
    """A first look: few kernels to compile, on arrays that any card holds and no cache does."""
    # Older cards have no bfloat16.
    size, half = (2**25, "float16") if kind == "gpu" else (3 * 2**23, "float32")
    return [
        case("softmax", rows_of(128, size)),
        case("softmax", rows_of(4096, size)),
        case("softmax", rows_of(50257, size), half),
        case("log_softmax", rows_of(32000, size), half),
        case("softmax", (size // 512**2, 512, 512), half, causal=True),
        case(LOSS, rows_of(32000, size), half),
        case(examples.entropy, rows_of(32000, size), half),
    ]


def core(kind: str) -> list[Case]:
    if kind == "cpu":
        shapes = [(65536, 8), (65536, 10), (16384, 32), (4096, 128), (256, 1024)]
        shapes += [(16384, 1024), (4096, 4096), (512, 50257)]
        return [case("softmax", shape, out=out) for out in (True, False) for shape in shapes]
    widths = {
        "softmax": (8, 128, 197, 1024, 4096, 32768, 50257, 65536, 131072),
        "log_softmax": (8, 1024, 32768, 50257, 131072),
        "softmax_backward": (128, 4096, 128256),
        "log_softmax_backward": (4096, 128256),
    }
    return [case(name, rows_of(w), t) for name in widths for t in TYPES for w in widths[name]]


def hard(kind: str) -> list[Case]:
    if kind == "cpu":
        shape = (4096, 1024)
        cases = [case("softmax", (8, 128256)), case("softmax", (1, 2**24))]
        cases += [case("softmax", (8, 21, 256, 256), axis=1)]
        cases += [case(name, shape) for name in ("log_softmax", *BACKWARD)]
        cases += [case("softmax", shape, dtype) for dtype in FLOATS if dtype != "float32"]
        return [replace(each, out=True) for each in cases]
    layouts = [(rows_of(width), -1) for width in (10, 2**18, 2**20)]
    layouts += [((24, 21, 512, 512), 1), ((128, 1000, 1024), 1)]
    layouts += [((65536, 2048), 0), ((1024, 65536, 2), 1)]
    cases = [case("softmax", shape, dtype, axis) for shape, axis in layouts for dtype in TYPES]
    cases += [case("softmax", rows_of(width), "float64") for width in (1024, 32000)]
    return cases + [case("softmax", (rows, 128256), cached=True) for rows in (1, 8, 64)]


def dropout(kind: str) -> list[Case]:
    shape = rows_of(4096) if kind == "gpu" else (1024, 4096)
    return [case("dropout", shape, dtype) for dtype in TYPES]


def sequences(kind: str) -> list[Case]:
    """Each kind of lengths at two sizes, ten times apart; and few enough sentences to loop over."""

    def four(name: str, total: int) -> list[Case]:
        shapes = [(total,)] * 3 + [(total // 8, 8)]
        laws = zip(shapes, ("1-40", "10-500", "zipf", "zipf"), strict=True)
        return [case(name, shape, axis=0, lengths=lengths) for shape, lengths in laws]

    total = 2**25 if kind == "gpu" else 2**22
    cases = four("sequence_softmax", total) + four("sequence_softmax", total // 10)
    return [*cases, replace(cases[1], shape=(2**18,)), *four("sequence_softmax_backward", total)]


def fused(kind: str) -> list[Case]:
    if kind == "gpu":
        dtype, scores, batches = "bfloat16", (4, 16, 2048, 2048), [(8192, 50257), (4096, 128256)]
    else:
        dtype, scores, batches = "float32", (1, 12, 1024, 1024), [(256, 50257)]
    cases = [case(name, scores, dtype, causal=True) for name in ("softmax", "softmax_dropout")]
    return cases + [case(LOSS, shape, dtype) for shape in batches]


def formulas(kind: str) -> list[Case]:
    """The examples of `docs/formulas.md`."""

    def at(widths: Shape, formula: Any, dtype: str = "bfloat16", **options: Any) -> list[Case]:
        return [case(formula, rows_of(w, READ_ELEMENTS[kind]), dtype, **options) for w in widths]

    entropy, divergence, vocabularies = examples.entropy, examples.kl_divergence, (32000, 151936)
    if kind == "cpu":
        passes = entropy, entropy.backward, divergence, divergence.backward
        return [each for formula in passes for each in at((1024, 32000), formula, "float32")]
    cases = [each for dtype in TYPES for each in at((1024, *vocabularies), entropy, dtype)]
    for formula in (
        entropy.backward,
        divergence,
        examples.plain_softmax,
        examples.focal_loss,
        examples.sink_softmax,
    ):
        cases += at(vocabularies, formula)
    cases += at(vocabularies, examples.gumbel_softmax, temperature=0.5)
    for norm, weights in (examples.rms_norm, "gain"), (examples.layer_norm, ("gain", "shift")):
        for formula in norm, norm.backward:
            cases += at((1024, 4096, 16384), formula, shared=weights)
    return cases


def logits(kind: str) -> list[Case]:
    """Log-probabilities, divergences, sparse maps and the loss with its options."""
    half, vocabularies = ("bfloat16", (32000, 151936)) if kind == "gpu" else ("float32", (32000,))

    def at(widths: Shape, name: str, dtype: str = half, **options: Any) -> list[Case]:
        return [case(name, rows_of(w, READ_ELEMENTS[kind]), dtype, **options) for w in widths]

    cases = []
    for name in ("log_probs", *DIVERGENCES):
        for autograd in False, True:
            cases += at(vocabularies, name, autograd=autograd, tag=TAGS.get(name, ""))
    for name in SPARSE:
        cases += at((1024, 32000), name, "float32")
    weight = Operand("weight", "shared", type="float32", values="class weights")
    cases += at(vocabularies, LOSS, weight=weight, softcap=30.0, z_loss=1e-4, tag="+options")
    if kind == "gpu":
        cases += at((1024, 50257), "softmax")
        twins = ("log_probs", "kl_divergence", "softmax", LOSS)
        cases += [replace(each, invariant=True) for each in cases if each.operation in twins]
    return cases


def sampling(kind: str) -> list[Case]:
    """One token from each row of a vocabulary, under the usual filters."""
    dtype, counts = ("bfloat16", (1, 64, 512)) if kind == "gpu" else ("float32", (1, 64))
    filters = [(0, 1, "zipf"), (50, 0.9, "zipf"), (0, 0.9, "zipf"), (0, 0.9, "flat")]
    return [
        case("sample", (rows, 128256), dtype, temperature=0.7, top_k=k, top_p=p, logits=law)
        for k, p, law in filters
        for rows in counts
    ]


def widths(kind: str) -> list[Case]:
    sweep = sorted([*(2**power for power in range(3, 21)), 10, 197, 50257])
    chosen = {"float32": sweep, "bfloat16": sweep, "float16": (128, 197, 4096, 50257, 131072)}
    return [case("softmax", rows_of(w, ELEMENTS[kind]), t) for t in chosen for w in chosen[t]]


def training(kind: str) -> list[Case]:
    """From one row up, to find the size below which the cost of the Python call decides."""
    dtype, most = ("bfloat16", 8192) if kind == "gpu" else ("float32", 512)
    counts = [rows for rows in (1, 8, 32, 128, 512, 2048, 8192) if rows <= most]
    work = [(name, (rows, 50257)) for name in ("softmax", "cross_entropy") for rows in counts]
    work += [("log_softmax", (most, 50257)), ("cross_entropy", (most // 2, 128256))]
    cases = [_trained(name, shape, dtype) for name, shape in work]
    return cases + [replace(each, temporary=True) for each in (cases[-3], cases[-1])]


def torch(kind: str) -> list[Case]:
    """A model's head, and calls so small that only their overhead counts."""
    if kind == "gpu":
        dtype, sizes = "bfloat16", [(8192, 768, 50304), (8192, 4096, 128256)]
    else:
        dtype, sizes = "float32", [(1024, 256, 32000)]
    cases = [_trained(name, (n, v), dtype, hidden=h) for name in HEADS[:2] for n, h, v in sizes]
    cases += [_trained("softmax", (4, 16), layers=layers) for layers in (1, 24)]
    cases.append(_trained("cross_entropy", (4, 16)))
    if kind == "gpu":
        cases.append(_trained("cross_entropy", (2048, 50257), dtype))  # one of `training`'s
    return cases


def ladder(kind: str) -> list[Case]:
    shape = SHAPES[kind]
    if kind == "cpu":
        return [case("softmax", shape, out=True)]
    return [
        case("softmax", shape, out=True),
        case("log_softmax", shape, out=True),
        case("softmax", shape, out=True, temperature=0.5),
        case("softmax", (2**19, 128), out=True),
        case("log_softmax", (2**19, 128), out=True),
        case("softmax", shape, "bfloat16", out=True),
        case(examples.plain_softmax.backward, shape),
        case("dropout", shape),
    ]


def awkward(kind: str) -> list[Case]:
    """Odd sizes beside an option or another axis. The CPU gets about an eighth of each."""

    def at(name: str, rows: int, *more: int, dtype: str = "bfloat16", **options: Any) -> Case:
        return case(name, (rows if kind == "gpu" else rows // 8, *more), dtype, **options)

    layouts = [(16, 150, 257, 257), (2048, 20001, 3), (3600, 4001, 9), (8, 1855088, 9)]
    vocabulary = at("softmax", 384, 128256, mask=mask(384, 128256), temperature=TEMPERATURES)
    return [
        *(at("softmax", *shape, dtype=dtype, axis=1) for shape in layouts for dtype in TYPES),
        at(LOSS, 16, 21, 513, 513, dtype="float32", axis=1),
        at("cross_entropy", 16, 21, 513, 513, dtype="float32", axis=1, autograd=True),
        at("softmax", 4096, 12, 49, 49, bias=bias(12, 49, 49)),
        at("softmax", 4096, 12, 49, 49, mask=mask(49, 49)),
        at("softmax", 256, 12, 197, 197, bias=bias(12, 197, 197)),
        at("softmax", 32, 12, 577, 577, mask=mask(1, 1, 577)),
        *([vocabulary] if kind == "gpu" else []),
        at(LOSS, 4096, 32001),
        at(LOSS, 8, 511, 32001, sliced=True),
        at(LOSS, 4096, 32001, label_smoothing=0.1),
        at("logsumexp", *rows_of(128256)),
        at("logsumexp", *rows_of(73)),
        at("sample", 512, 50257, logits="zipf"),
        at("softmax", 1335, 50257, dtype="float64"),
        at("dropout", 32767, 4097),
        at("softmax_dropout", 128, 1023, 1023, causal=True),
    ]


def selection(kind: str) -> list[Case]:
    """The top k of a vocabulary and of a router's experts, and a filter on many or flat rows."""
    router = case(more.route, (65536, 256))
    if kind == "cpu":
        return [*(case("top_k", (64, 128256), k=k) for k in (8, 256, 1024)), router]
    sizes = (1, 64), (64, 64), (2048, 64), (64, 1024)
    return [
        *(case("top_log_probs", (rows, 128256), "bfloat16", k=k) for rows, k in sizes),
        case("top_k", (8192, 12288), "bfloat16", k=32),  # as in a sparse autoencoder
        case(more.label_rank, (2048, 128256), "bfloat16"),
        router,
        case(more.route, (64, 128), cached=True),
        case("softmax", (256, 151936), top_p=0.9, logits="zipf"),  # as in a step of `generate`
        *(case("sample", (rows, 151936), "bfloat16", top_p=0.9, logits="flat") for rows in (2, 48)),
    ]


def scans(kind: str) -> list[Case]:
    functions = more.cumulative_softmax, more.running_logsumexp
    return [case(f, rows_of(width, ELEMENTS[kind])) for f in functions for width in (256, 32000)]


def reductions(kind: str) -> list[Case]:
    """Layer norm at models' widths, rounds on a vocabulary, and rows of millions of columns."""
    half, batch = ("bfloat16", 16) if kind == "gpu" else ("float32", 2)
    vocabulary = rows_of(151936, READ_ELEMENTS[kind])
    cases = [
        case(formula, rows_of(width, ELEMENTS[kind]), half, shared=("gain", "shift"))
        for formula in (examples.layer_norm, examples.layer_norm.backward)
        for width in (896, 5120)
    ]
    cases += [
        case(ns.expectation, vocabulary, half),
        case(more.overlap, vocabulary, half),
        case(more.standardise, (batch, 2048, 4097), axes=(1, 2)),
        case(more.standardise, (2 * batch, 256, 128, 128), axes=(0, 2, 3)),
        case(more.normalise, (1024 * batch, 8192), axes=(0, 1)),
        case(more.squared_error, (1024 * batch, 8192), axes=(0, 1), shared="target"),
        *(case(f, (8 * batch, 4096, 255), axis=1) for f in (more.total, more.largest)),
    ]
    in_njit = [case(IN_NJIT, (65536, width), "float64") for width in (3, 8)]
    return cases + in_njit if kind == "cpu" else cases


def heads(kind: str) -> list[Case]:
    """Logits that are never made: behind a loss, a teacher's divergence or ids, and in a model."""
    dtype, fewer, hidden = ("bfloat16", 1, 1024) if kind == "gpu" else ("float32", 32, 256)
    cases = [
        _trained("linear_cross_entropy", (6000 // fewer, 50257), dtype, hidden=hidden),
        _trained("linear_kl_divergence", (8192 // fewer, 128256), dtype, hidden=hidden),
        _trained("linear_log_probs_at", (8192 // fewer, 128256), dtype, hidden=hidden, k=64),
    ]
    if kind == "gpu":
        cases.append(_trained("gpt2_step", (16384, 50257), dtype, hidden=768, layers=12))
        cases.append(_trained("qwen_step", (16384, 151936), dtype, hidden=896, layers=24))
    return cases


def cards(kind: str) -> list[Case]:
    """Work on a vocabulary, which is where a card with no clusters has plans of its own."""
    shapes = [rows_of(width, ELEMENTS[kind]) for width in (50257, 151936)]
    filters: dict[str, Any] = {"top_k": 50, "top_p": 0.9, "logits": "zipf"}
    cases = [case(name, shape, "float16") for name in ("softmax", LOSS) for shape in shapes]
    return cases + [case("sample", (rows, 151936), "float16", **filters) for rows in (1, 48)]


def headlines(kind: str) -> dict[Case, str]:
    """The other suites' cases that the README's table shows, with its words for them."""
    if kind == "cpu":
        return {
            case("softmax", (512, 50257)): "softmax",
            case("softmax", (512, 50257), out=True): "softmax with `out=`",
            case(examples.entropy, (524, 32000)): "the `entropy` formula",
            selection(kind)[1]: "the top 256",
        }
    return {
        case("softmax", rows_of(50257)): "softmax",
        case("softmax", rows_of(131072), "bfloat16"): "softmax",
        case("softmax", (1, 128256), cached=True): "softmax",
        sequences(kind)[1]: "sequences of 10 to 500",
        fused(kind)[1]: "causal softmax with dropout",
        fused(kind)[2]: "cross-entropy with its gradient",
        case(examples.entropy, (8388, 32000), "bfloat16"): "the `entropy` formula",
        case(more.route, (65536, 256)): "a router's top 8, as a formula",
        selection(kind)[1]: "the top 64 log-probabilities",
        sampling(kind)[4]: "sampling with top-k and top-p",
        heads(kind)[0]: "a head and its loss, both passes",
    }


def _trained(name: str, shape: Shape, dtype: str = "float32", **options: Any) -> Case:
    """Both passes through autograd, on the clock."""
    return case(name, shape, dtype, autograd=True, wall=True, **options)


# Seeded random work, to find the kinds of shape that the planner serves badly


def _width(random: Random, least: float, most: float) -> int:
    width = round(2 ** random.uniform(least, most))
    return width - width % 8 if width > 8 and random.random() < 0.4 else width


def cliffs(kind: str, seed: int = 0) -> list[Case]:
    """The softmax family alone, at any width and along any axis."""
    random, most = Random(seed), 26 if kind == "gpu" else 22
    cases = []
    for _ in range(PLAIN_CASES):
        width = _width(random, 0, 22)
        rows = max(1, round(2 ** random.uniform(most - 10, most) / width))
        inner = round(rows ** random.random()) if random.random() < 0.35 else 1
        shape, axis = ((rows // inner, width, inner), 1) if inner > 1 else ((rows, width), -1)
        name = random.choice((*FORWARD, *FORWARD, *BACKWARD, "logsumexp"))
        cases.append(case(name, shape, random.choice((*FLOATS, *TYPES)), axis))
    return cases


def mixed(kind: str, seed: int = 1) -> list[Case]:
    """In turn: masks, biases and slices; the loss's options; the logits functions; formulas."""
    random, most = Random(seed), 26 if kind == "gpu" else 22
    cases = []
    for draw in (_masked, _loss, _of_logits, _formula) * (MIXED_CASES // 4):
        width = _width(random, 3, 18)
        rows = max(4, round(2 ** random.uniform(most - 6, most) / width))
        batch = max(2, round(rows ** random.uniform(0, 0.5)))
        dtype = random.choice(("float32", "bfloat16"))
        cases.append(draw(random, (batch, rows // batch, width), dtype))
    return cases


def _masked(random: Random, shape: Shape, dtype: str) -> Case:
    masked, biased = random.sample([(), shape, shape[1:], (shape[0], 1, shape[2]), ()], 2)
    temperature, sliced = TEMPERATURES if random.random() < 0.3 else 1, random.random() < 0.3
    options = {"mask": mask(*masked), "bias": bias(*biased), "temperature": temperature}
    return case(random.choice(FORWARD), shape, dtype, -1, sliced=sliced, **options)


def _loss(random: Random, shape: Shape, dtype: str) -> Case:
    options = {name: value for name, value in LOSS_OPTIONS if random.random() < 0.4}
    if shape[2] < 1000 and random.random() < 0.5:
        return case(LOSS, (shape[0], shape[2], shape[1]), dtype, 1, **options)
    return case(LOSS, shape, dtype, -1, sliced=random.random() < 0.4, **options)


def _of_logits(random: Random, shape: Shape, dtype: str) -> Case:
    name = random.choice(OF_LOGITS)
    return case(name, (shape[0] * shape[1], shape[2]), dtype, tag=TAGS.get(name, ""))


def _formula(random: Random, shape: Shape, dtype: str) -> Case:
    formula = getattr(more, f"random_{random.randrange(10_000)}")
    return case(formula, (shape[0] * shape[1], shape[2]), dtype, backward=random.random() < 0.3)


_COMPILERS = ("PyTorch", "torch.compile")
_OF_LOGITS = against(*_COMPILERS, "Liger", "TRL", "entmax")
_OF_HEADS = against(*_COMPILERS, "Liger", CHUNKED, PRODUCTS, BARE)
SUITES = {
    suite.name: suite
    for suite in (
        Suite("quick", quick, against("PyTorch", "cuDNN", "SciPy")),
        Suite("core", core),
        Suite("hard", hard),
        Suite("dropout", dropout),
        Suite("sequences", sequences),
        Suite("fused", fused, (LIBRARY, LIBRARY_IN_PLACE, *PEERS), memory=True),
        Suite("formulas", formulas),
        Suite("logits", logits, _OF_LOGITS, memory=True),
        Suite("sampling", sampling),
        Suite("selection", selection, against(*_COMPILERS)),
        Suite("scans", scans),
        Suite("reductions", reductions, against(*_COMPILERS, "plain loop")),
        Suite("waiting", waiting.cases, against("PyTorch", "SciPy")),
        Suite("widths", widths, against("PyTorch", "cuDNN", "Liger", "ONNX Runtime")),
        Suite("training", training, against("PyTorch", "Liger"), memory=True),
        Suite("torch", torch, _OF_HEADS, memory=True),
        Suite("heads", heads, _OF_HEADS, memory=True),
        Suite("ladder", ladder, against("PyTorch"), rungs=True),
        Suite("awkward", awkward, against(*_COMPILERS)),
        Suite("cliffs", cliffs, against("PyTorch", "cuDNN")),
        Suite("mixed", mixed, _OF_LOGITS),
        Suite("cards", cards, against("PyTorch")),
        Suite("headlines", headlines),
    )
}
GROUPS = {
    "standard": list(SUITES)[1 : list(SUITES).index("widths")],
    "all": list(SUITES)[1:],
}


def of_file(path: Path, key: str | None = None) -> Suite:
    """The suite for a file of real logits."""
    values = read_logits(path, key)
    functions = (*FORWARD, examples.entropy)
    plain = [case(f, values.shape, values.dtype.name, logits=File(path, key)) for f in functions]
    buffered = [replace(each, out=True) for each in plain[:2]]
    return Suite("logits", lambda kind: plain + buffered if kind == "cpu" else plain)


def named(names: Iterable[str]) -> list[Suite]:
    """The suites with these names, or in groups with these names, in the table's order."""
    wanted = {each for name in names for each in GROUPS.get(name, [name])}
    return [suite for name, suite in SUITES.items() if name in wanted]


def suited(case: Case, device: Device) -> Case:
    """The case in the GPU's own 16-bit type, and small enough for its memory."""
    if case.dtype == "bfloat16" and not isinstance(case.logits, File):
        case = replace(case, dtype=device.half_dtype)
    heads = sum(each.kind == "classifier" for each in case.problem.arguments)
    if heads * prod(case.shape) * HEAD_BYTES > device.free_bytes:
        case = replace(case, shape=(case.shape[0] // 4, case.shape[1]))
    return case


def select(
    suites: Iterable[Suite], kind: str, pattern: str = "", device: Device | None = None
) -> list[tuple[Suite, Case]]:
    """The suites' cases whose names match. A shared one belongs to the first in `SUITES`.

    With a `device`, they are `suited` to it.
    """
    owners = {each: suite for suite in reversed(SUITES.values()) for each in suite.cases(kind)}
    chosen = {
        suited(each, device) if device else each: owners.get(each, suite)
        for suite in suites
        for each in suite.cases(kind)
    }
    return [(suite, each) for each, suite in chosen.items() if re.search(pattern, each.name)]
