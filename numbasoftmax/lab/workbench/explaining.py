"""Which kernel the library picks for an array, and why."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numbasoftmax as ns
from numbasoftmax.cpu.planning.plan import plan as cpu_plan
from numbasoftmax.gpu.planning.plan import H100
from numbasoftmax.gpu.runtime import memory
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.lab.cases import SHAPES
from numbasoftmax.lab.problems import formula_of
from numbasoftmax.lab.workbench.display import Table, numbered
from numbasoftmax.lab.workbench.variant import card, has_gpu

_LIKE_A_CPU = H100._replace(capability=(7, 5))  # it too sums a gradient's rows in a second stage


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
    forward = formula or function
    needs = _arrays_needed(getattr(formula, "resolve", formula.function) if formula else forward)
    whole = leads and len(given) > 1 and (needs > 1 or backward)
    calls = [given] if whole else [[x] * (needs if formula else 1) for x in given]
    on_card: dict[str, Any] = {"card": card(architecture) if device == "gpu" else _LIKE_A_CPU}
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
            stage = f", {program.placed.operation.__name__}" * (len(found) > 1)
            names.append(f"{tuple(x.shape)} {str(x.dtype).removeprefix('torch.')}{stage}")
            rows.append(_on_gpu(program) if device == "gpu" else _on_cpu(program.placed.job))
    table = Table(rows, index=numbered(names))
    target = on_card["card"]
    where = "sm_{}{} with {} SMs".format(*target.capability, target.sms)
    title = f"{formula.name}{'.backward' * backward}" if formula else function.__name__
    table.caption = f"{title}, planned for {where if device == 'gpu' else 'this CPU'}."
    return table


def _is_shape(given: Any) -> bool:
    return isinstance(given, tuple | list) and not any(getattr(n, "shape", ()) for n in given)


def _arrays_needed(function: Any) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)


def _backward_programs(formula: Any, rows: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """The results stand in for their own gradients."""

    def both(*rows: Any, **options: Any) -> None:
        formula.backward(formula(*rows, **options), *rows, **options)

    return programs(both, *rows, **options)[len(programs(formula, *rows, **options)) :]


def _on_gpu(program: Any) -> dict[str, Any]:
    plan = program.plan
    return {
        "strategy": plan.strategy,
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
