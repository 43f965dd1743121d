"""Memory traffic, from the GPU's own counters. Nsight Compute runs this module on the variants."""

import csv
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numba import cloudpickle

from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.implementations import Variant
from numbasoftmax.lab.workbench.variant import card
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


def bytes_moved(variants: Sequence[Variant], case: Case) -> dict[str, dict[str, float]] | str:
    """What reached each level of memory, in sizes of the input; or why that cannot be known."""
    if isinstance(found := measure([(each, case) for each in variants], list(METRICS)), str):
        return found
    size = prod(case.shape) * ITEMSIZE[case.dtype]
    rows = (
        {name: counters[metric] / size for metric, name in METRICS.items()} for counters in found
    )
    return {variant.name: row for variant, row in zip(variants, rows, strict=True)}


def measure(
    work: Sequence[tuple[Variant, Case]], metrics: Sequence[str]
) -> list[Counter[str]] | str:
    """The counters of each variant on its case, summed over its launches; or why there are none."""
    if not shutil.which("ncu"):
        return "Nsight Compute's ncu is not on the PATH."
    owners = [k for k, (variant, case) in enumerate(work) for _ in variant.code(case, card())]
    with TemporaryDirectory() as folder:
        with (path := Path(folder, "work")).open("wb") as file:
            _Pickler(file).dump(work)
        command = "ncu --csv --print-units base --clock-control none --profile-from-start off"
        replay = ["--metrics", ",".join(metrics), sys.executable, "-m", __name__, str(path)]
        run = subprocess.run(command.split() + replay, capture_output=True, text=True)
    if run.returncode or not (launches := read_counters(run.stdout)):
        return f"Nsight Compute could not read the counters:\n{run.stdout}{run.stderr}"
    totals = [Counter[str]() for _ in work]
    for owner, counters in zip(owners, launches, strict=True):
        totals[owner].update(counters)
    return totals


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

    pairs = cloudpickle.loads(work.read_bytes())
    device = open_device("gpu")
    with device.active():
        inputs = {case: Inputs.random(case, device) for case in {case for _, case in pairs}}
        calls = [variant.bind(inputs[case]) for variant, case in pairs]
        device.synchronize()
        driver.cuProfilerStart()
        for call in calls:
            call()
        device.synchronize()
        driver.cuProfilerStop()


if __name__ == "__main__":
    _replay(Path(sys.argv[1]))
