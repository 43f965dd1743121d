"""The ladder: short kernels that each add one idea. Tests, benchmark and plots all read `RUNGS`."""

from dataclasses import replace

from numbasoftmax import lab
from numbasoftmax.lab.implementations import Variant
from numbasoftmax.lab.ladder import cpu, gpu, plain, warp


def _rungs(module: object) -> dict[str, Variant]:
    return {name: rung for name, rung in vars(module).items() if isinstance(rung, Variant)}


def _top(operation: str) -> Variant:
    """`warp.py` knows nothing of the workbench, so its kernel becomes a rung here."""
    rung: Variant = lab.kernel(
        warp.warp_softmax,
        dtype=("float32", "float16", "bfloat16"),
        widest=lambda threads, tile: threads * tile,
        fit=warp.launch_shape,
    )
    settings = {**rung.settings, "log": operation == "log_softmax"}
    return replace(rung, name=f"warp_{operation}", operation=operation, settings=settings)


TOP = {rung.name: rung for rung in map(_top, ("softmax", "log_softmax"))}
RUNGS = _rungs(gpu) | _rungs(plain) | TOP | _rungs(cpu)
