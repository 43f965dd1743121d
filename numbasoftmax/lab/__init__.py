"""The workbench: change a kernel, and see whether it is right, whether it is faster, and why.

`__init__.pyi` lists its names. They load on first use, so the benchmark runs without pandas.

The workbench (`workbench/`) and the benchmark (`bench/`) stand on the files of this folder:

    problems, cases             what is computed, and at which shape and type
    implementations, peers      who computes it: the library, or another
    pytorch, translation        how a case, or any formula, is written in PyTorch
    checks, references          whether a result is right
    timing                      how long it takes
    devices, gpus, arrays       where it runs, and on what
    results                     what was measured, on disk

`ladder/` has short kernels that each add one idea, and `exporting/` writes a formula as one page.
"""

from typing import Any

import lazy_loader

from ..tracebacks import with_short_tracebacks

_EXTRAS = {
    "IPython": "lab",
    "matplotlib": "lab",
    "pandas": "lab",
    "pygments": "lab",
    "torch": "torch",
}
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    try:
        globals()[name] = with_short_tracebacks(_load(name))
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
            raise
        advice = f"In a clone: pip install '.[{extra}]'"
        raise ImportError(f"lab.{name} needs the {extra} extra. {advice}") from None
    return globals()[name]
