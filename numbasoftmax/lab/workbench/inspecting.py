"""What the planner and the compiler make of a kernel. It needs no GPU."""

import difflib
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numbasoftmax as ns

from ...arrays import dtype_name
from ...cpu.planning.plan import plan as cpu_plan
from ...gpu.planning.plan import Card, architecture_of
from ...gpu.runtime import memory
from ...gpu.runtime.phantom import Phantom, programs
from ..cases import SHAPES, Case
from ..implementations import Code, Variant
from ..problems import formula_of
from .display import Table, Text, numbered
from .forking import source
from .library import Library
from .lookup import case_for, resolve_all
from .mistakes import explained
from .variant import arrays_of, card, has_gpu, type_names

_BITS = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "128": 128, "256": 256}


def inspect(
    *variants: Any,
    show: str | None = None,
    shape: tuple[int, ...] = SHAPES["gpu"],
    dtype: str = "float32",
    architecture: str | None = None,
    backward: bool = False,
    shared: Any = (),
) -> Any:
    """A table of registers, spills, occupancy and instructions; or, to `show`, "ptx" or "sass".

    The library picks its kernel by `shape` and `dtype`. `architecture` is one such as "sm_80".
    `backward` and `shared` are as in `compare`.
    """
    chosen, target = resolve_all(variants), card(architecture)
    launches = {}
    for variant in chosen:
        codes = _code(variant, chosen, shape, dtype, target, backward=backward, shared=shared)
        for place, code in enumerate(codes):
            launches[f"{variant.name}, launch {place + 1}" if place else variant.name] = code
    if show:
        return Text.of("\n".join(_listing(code, show) for code in launches.values()), "text")
    caption = "Compiled for sm_{}{}.".format(*target.capability)
    rows = {name: facts(code, target) for name, code in launches.items()}
    return Table.of(rows, f"{caption} Instructions are counted in the code, not as they run.")


def diff(
    first: Any,
    second: Any,
    show: str = "source",
    *,
    shape: tuple[int, ...] = SHAPES["gpu"],
    dtype: str = "float32",
    architecture: str | None = None,
) -> Text:
    """How two variants differ in their "source", "ptx" or "sass", with registers unnumbered."""
    pair = resolve_all((first, second))

    def lines(variant: Variant) -> list[str]:
        if show == "source":
            return source(_shown(variant)).splitlines()
        codes = _code(variant, pair, shape, dtype, card(architecture))
        text = "\n".join(_listing(code, show) for code in codes)
        text = re.sub(r"(%[a-z]+|\bU?[RP]|\$L__BB|\.L_x_)[\d_]+", r"\1", text)
        return re.sub(r"\w*_ZN\w+|\w+_kernel\w*", "name", text).splitlines()

    old, new = pair
    changes = difflib.unified_diff(lines(old), lines(new), old.name, new.name, lineterm="")
    return Text.of("\n".join(changes) or "They are the same.", "diff")


def facts(code: Code, target: Card) -> dict[str, Any]:
    usage = _dump("cuobjdump", "-res-usage", code)
    registers, stack, shared = (
        int(re.findall(rf"{name}:(\d+)", usage)[0]) for name in ("REG", "STACK", "SHARED")
    )
    sass, shared = _listing(code, "sass"), shared + code.shared
    return {
        "block": code.block_size,
        "registers": registers,
        "spilled bytes": stack,
        "shared bytes": shared,
        "occupancy": occupancy(code.block_size, registers, shared, target.capability),
        "loads": _widths(sass, "LDG"),
        "stores": _widths(sass, "STG"),
        "exponentials": sass.count("MUFU.EX2"),
        "shuffles": sass.count("SHFL."),
        "barriers": sass.count("BAR.SYNC"),
        "instructions": sass.count(";") - sass.count("NOP"),
    }


def occupancy(threads: int, registers: int, shared: int, capability: tuple[int, int]) -> float:
    """The share of a multiprocessor's warps that can be resident at once."""
    limits = architecture_of(capability)
    warps, most_warps = ceil(threads / 32), limits.threads // 32
    by_registers = 4 * (64 // ceil(registers / 8))  # four files; a warp takes 256 at a time
    blocks = min(most_warps, by_registers) // warps
    return min(blocks, limits.blocks, limits.shared // max(shared, 1)) * warps / most_warps


def _shown(variant: Variant) -> Any:
    """What `source` takes: an unedited formula as itself."""
    if not (isinstance(variant, Library) and variant.problem and not variant.edits):
        return variant
    formula = variant.problem.function
    return formula.backward if variant.problem.backward else formula


def _code(
    variant: Variant, among: list[Variant], shape: Any, dtype: str, on: Card, **options: Any
) -> list[Code]:
    """The library does the operation of the variants beside it. A kernel keeps to its own types."""
    leader = variant if variant.operation else next((v for v in among if v.operation), variant)
    if variant.dtypes and not set(type_names(dtype)) <= set(variant.dtypes):
        dtype = variant.dtypes[0]
    held = [variant, leader] if leader.problem else [variant]
    operation = None if leader.problem else leader.operation
    case = case_for(held, shape, dtype, operation=operation, **options)
    if isinstance(variant, Library) and (reason := variant.refusal(case)):
        raise ValueError(f"{variant.name} has no code for {case.operation}: {reason}")

    def link(code: Code, output: str) -> bytes:
        with explained(variant.parts):
            return code.link(output)

    return [code._replace(link=partial(link, code)) for code in variant.code(case, on)]


def _widths(sass: str, instruction: str) -> str:
    forms = (form.split(".") for form in re.findall(rf"\b{instruction}\.(\S+)", sass))
    counts = Counter(next((_BITS[part] for part in form if part in _BITS), 32) for form in forms)
    return ", ".join(f"{counts[bits]}x{bits // 8}B" for bits in sorted(counts, reverse=True))


def _listing(code: Code, language: str) -> str:
    if language == "ptx":
        lines = code.link("ptx").decode().splitlines()
        return "\n".join(line for line in lines if line.strip() and "//" not in line[:4])
    if language != "sass":
        raise ValueError(f"show is {language!r}, but must be 'ptx' or 'sass'")
    sass = _dump("nvdisasm", "--print-code", code)
    return "\n".join(a or b for a, b in re.findall(r"\*/\s+(.*;)|^(\.L_x_\d+:)", sass, re.M))


def _dump(tool: str, flag: str, code: Code) -> str:
    wheels = [str(path) for root in sys.path for path in Path(root).glob("nvidia/cu*/bin")]
    if not (program := shutil.which(tool, path=os.pathsep.join(wheels + os.get_exec_path()))):
        raise ImportError(f"{tool} comes with the lab extra. In a clone: pip install '.[lab]'")
    with TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(code.link("cubin"))
        return subprocess.check_output([program, flag, cubin], text=True)


# Which kernel the library picks for an array, and why


def explain(
    *arrays: Any,
    dtype: str = "float32",
    device: str = "gpu",
    architecture: str | None = None,
    function: Callable[..., Any] = ns.softmax,
    **options: Any,
) -> Table:
    """The plan of `function(x, **options)` for each array, or shape of `dtype`. Nothing runs.

    The function may come first, as in `tune`: `explain(rms_norm, x, gain)` is one call. A formula's
    `backward` needs no `dy`.
    """
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device is {device!r}, but must be 'cpu' or 'gpu'")
    leads = bool(arrays) and callable(arrays[0])
    if leads:
        function, arrays = arrays[0], arrays[1:]
    formula, backward = formula_of(function)
    arrays = arrays or (SHAPES[device],)
    given = [Phantom(tuple(a), dtype) if _is_shape(a) else a for a in arrays]
    if not any(getattr(each, "shape", ()) for each in given):
        raise TypeError("explain takes arrays or shapes, as in lab.explain((4096, 1024))")
    forward: Any = formula or function
    needs = len(arrays_of(getattr(formula, "resolve", formula.function) if formula else forward))
    whole = leads and len(given) > 1 and (needs > 1 or backward)
    calls = [given] if whole else [_rows_like(x, formula, needs) if formula else [x] for x in given]
    on_card: dict[str, Any] = {"card": card(architecture) if device == "gpu" else None}
    if device == "gpu" and not architecture and has_gpu():
        on_card["card_name"] = memory.device("cuda:0").name

    names, rows = [], []
    for call in calls:
        if formula and backward and len(call) == needs:
            found = _backward_programs(forward, call, on_card | options)
        else:
            found = programs(function, *call, **on_card, **options)
        x = max((a for a in call if hasattr(a, "shape")), key=lambda a: len(a.shape))
        for program in found:
            stage = f", {program.placed.operation.__name__}" if len(found) > 1 else ""
            names.append(f"{tuple(x.shape)} {dtype_name(x.dtype)}{stage}")
            rows.append(_on_gpu(program) if device == "gpu" else _on_cpu(program.placed.job))
    table = Table(rows, index=numbered(names))
    target = on_card["card"]
    where = "sm_{}{} with {} SMs".format(*target.capability, target.sms) if target else "this CPU"
    title = f"{forward.__name__}.backward" if backward else forward.__name__
    table.caption = f"{title}, planned for {where}."
    return table


def _rows_like(x: Any, formula: Any, count: int) -> list[Any]:
    """`x` for each of a formula's rows, unless that holds ids or is as short as those."""
    case = Case.of(formula, tuple(x.shape), dtype_name(x.dtype))
    rows = [
        x if row.kind == "row" and row.is_float else Phantom(*case.layout(row))
        for row in case.problem.arguments
    ]
    return rows if any(each is not x for each in rows) else [x] * count


def _is_shape(given: Any) -> bool:
    return isinstance(given, tuple | list) and not any(getattr(n, "shape", ()) for n in given)


def _backward_programs(formula: Any, rows: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """The results stand in for their own gradients."""

    def both(*rows: Any, **options: Any) -> None:
        formula.backward(formula(*rows, **options), *rows, **options)

    return programs(both, *rows, **options)[len(programs(formula, *rows, **options)) :]


def _on_gpu(program: Any) -> dict[str, Any]:
    plan = program.plan
    return {
        "strategy": f"{plan.strategy}, cooperative" if plan.cooperative else plan.strategy,
        "kernel": ", ".join(launch.kernel.name.split(".")[1] for launch in program.launches),
        "threads": plan.threads,
        "blocks": plan.blocks,
        "vectors": plan.vectors,
        "elements a vector": plan.width * plan.pack,
        "why": plan.reason,
    }


def _on_cpu(job: Any) -> dict[str, Any]:
    plan = cpu_plan(job)
    return {"strategy": plan.strategy, "why": plan.reason}
