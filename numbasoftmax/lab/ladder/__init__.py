"""The ladder: short kernels that each add one idea. Tests, benchmark and plots all read `RUNGS`."""

from numbasoftmax.lab.implementations import Variant
from numbasoftmax.lab.ladder import cpu, gpu, plain

RUNGS: dict[str, Variant] = {
    name: rung
    for module in (gpu, plain, cpu)
    for name, rung in vars(module).items()
    if isinstance(rung, Variant)
}
