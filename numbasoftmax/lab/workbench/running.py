"""A variant on the user's own array."""

from collections.abc import Mapping
from typing import Any

import numpy as np

import numbasoftmax as ns
from numbasoftmax.gpu.planning.plan import forced
from numbasoftmax.lab.cases import Case, Inputs
from numbasoftmax.lab.contenders import Skip
from numbasoftmax.lab.devices import Device, open_device
from numbasoftmax.lab.workbench.lookup import resolve
from numbasoftmax.lab.workbench.variant import Function, Library, Simulator, has_gpu


def run(variant: Any, x: Any, *, simulate: bool = False, **options: Any) -> Any:
    """The result of a variant on host values, as a NumPy array.

    GPU code runs on the GPU. With none, or with `simulate`, it runs on the simulator, where
    `print` and `breakpoint` work. The options are a variant's settings, or the keywords of one
    of the library's functions: `run(ns.dropout, x, p=0.1, seed=7)`.
    """
    chosen, x = resolve(variant), np.asarray(x)
    device: Device = Simulator() if simulate or not has_gpu() else open_device()
    if isinstance(chosen, Library):
        return _library(chosen, x if x.dtype.kind in "fV" else x.astype(float), device, options)
    if isinstance(chosen, Function):
        device = open_device(chosen.device or "cpu")
    rows = np.ascontiguousarray(x, np.float32).reshape(-1, x.shape[-1])
    chosen = chosen.tuned(**options) if options else chosen
    with device.active():
        source, target = device.put(rows), device.put(np.full_like(rows, np.nan))
        try:
            call = chosen.bind(Inputs(Case("softmax", rows.shape), device, source, out=target))
        except Skip as reason:
            raise ValueError(f"{chosen.name} cannot run on {x.shape}: {reason}") from None
        return _on_host(call(), device).reshape(x.shape)


def _library(variant: Library, x: Any, device: Device, options: Mapping[str, Any]) -> Any:
    from numbasoftmax.gpu.runtime.simulator import SimulatedArray

    function = getattr(ns, variant.operation or "softmax")
    with device.active(), forced(**variant.overrides()):
        if device.kind == "simulator":
            result = function(SimulatedArray(x), **options)
        else:
            result = function(device.put(x), **options)
        if isinstance(result, tuple):
            return tuple(_on_host(array, device) for array in result)
        return _on_host(result, device)


def _on_host(array: Any, device: Device) -> Any:
    array = getattr(array, "host", array)
    places = np.arange(np.prod(array.shape, dtype=int))[None]
    return device.gather(array, places).reshape(array.shape)
