"""Which kernel the library picks for an array, and why."""

from collections.abc import Callable
from typing import Any

import numbasoftmax as ns
from numbasoftmax.cpu.planning.plan import plan as cpu_plan
from numbasoftmax.gpu.runtime.phantom import Phantom, programs
from numbasoftmax.lab.workbench.display import Table
from numbasoftmax.lab.workbench.variant import card


def explain(
    *arrays: Any,
    dtype: str = "float32",
    device: str = "gpu",
    architecture: str | None = None,
    function: Callable[..., Any] = ns.softmax,
    **options: Any,
) -> Table:
    """The plan of `function(x, **options)` for each array, or shape of `dtype`. Nothing runs."""
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device is {device!r}, but must be 'cpu' or 'gpu'")
    target, names, rows = card(architecture), [], []
    for given in arrays:
        x = Phantom(tuple(given), dtype) if isinstance(given, tuple | list) else given
        for program in programs(function, x, card=target, **options):
            names.append(f"{tuple(x.shape)} {str(x.dtype).removeprefix('torch.')}")
            rows.append(_on_gpu(program) if device == "gpu" else _on_cpu(program.placed.job))
    table = Table(rows, index=names)
    where = "sm_{}{} with {} multiprocessors".format(*target.capability, target.sms)
    table.caption = f"{function.__name__}, planned for {where if device == 'gpu' else 'this CPU'}."
    return table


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
