"""Memory traffic, from the GPU's own counters. Nsight Compute runs this module on the variants."""

import csv
import shutil
import subprocess
import sys
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numba import cloudpickle

from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.cases import SHAPES, Inputs
from numbasoftmax.lab.devices import open_device
from numbasoftmax.ops.formula import Formula

METRICS = {
    "dram__bytes_read.sum": "read from memory",
    "dram__bytes_write.sum": "written to memory",
    "lts__t_bytes.sum": "through L2",
}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Another process cannot find a notebook's formula by its name."""
        if type(value) is Formula:
            return Formula, (value.function,)
        return super().reducer_override(value)  # type: ignore[no-untyped-call]


def traffic(*variants: Any, shape: tuple[int, ...] = SHAPES["gpu"], dtype: str = "float32") -> Any:
    """The bytes that each variant moves, in sizes of its input. It needs a GPU and `ncu`."""
    from numbasoftmax.lab.workbench.comparing import buffered, verdict
    from numbasoftmax.lab.workbench.display import Table, Text
    from numbasoftmax.lab.workbench.lookup import case_for, resolve_all
    from numbasoftmax.lab.workbench.variant import card, has_gpu

    chosen = resolve_all(variants)
    case = buffered(case_for(chosen, shape, dtype))
    if not has_gpu() or not shutil.which("ncu"):
        return Text("Counting memory traffic needs a GPU, and Nsight Compute's ncu on the PATH.")
    for variant in chosen:
        if fault := variant.refusal(case) or verdict(variant, case, brief=True):
            raise ValueError(f"{variant.name} {fault}")
    owners = [variant.name for variant in chosen for _ in variant.code(case, card())]
    with TemporaryDirectory() as folder:
        with (work := Path(folder, "work")).open("wb") as file:
            _Pickler(file).dump((case, chosen))
        command = "ncu --csv --print-units base --clock-control none --profile-from-start off"
        replay = ["--metrics", ",".join(METRICS), sys.executable, "-m", __name__, str(work)]
        run = subprocess.run(command.split() + replay, capture_output=True, text=True)
    if run.returncode or not (launches := read_counters(run.stdout)):
        return Text(f"Nsight Compute could not read the counters:\n{run.stdout}{run.stderr}")
    rows = {name: dict.fromkeys(METRICS.values(), 0.0) for name in owners}
    for name, counters in zip(owners, launches, strict=True):
        for metric, count in counters.items():
            rows[name][METRICS[metric]] += count / (prod(case.shape) * ITEMSIZE[case.dtype])
    return Table.of(rows, f"Bytes moved, in sizes of the input. Measured on {open_device().name}.")


def read_counters(report: str) -> list[dict[str, float]]:
    """Each launch's metrics, from what `ncu --csv` prints."""
    launches: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        count = float(row["Metric Value"].replace(",", ""))
        launches.setdefault(row["ID"], {})[row["Metric Name"]] = count
    return list(launches.values())


def _replay(work: Path) -> None:
    from cuda.bindings import driver

    from numbasoftmax.gpu import toolchain  # noqa: F401  (before a kernel brings in numba.cuda)

    case, variants = cloudpickle.loads(work.read_bytes())
    device = open_device("gpu")
    with device.active():
        inputs = Inputs.random(case, device)
        calls = [variant.bind(inputs) for variant in variants]
        device.synchronize()
        driver.cuProfilerStart()
        for call in calls:
            call()
        device.synchronize()
        driver.cuProfilerStop()


if __name__ == "__main__":
    _replay(Path(sys.argv[1]))
