"""See what a call would launch on some card, with no GPU and no data.

>>> import numbasoftmax as ns
>>> [program] = programs(ns.softmax, Phantom((8192, 50257), "bfloat16"))
>>> program.plan.strategy
'cluster'
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ... import arrays
from ...layout import Shape, dense_strides
from ..planning.plan import H100, Card
from ..planning.program import Program
from . import memory


@dataclass
class Phantom:
    """An array with a layout and no memory. Strides count elements, and default to C order."""

    shape: Shape
    dtype: str = "float32"
    strides: Shape | None = None
    address: int = 0
    device: str = ""


class _Kind(arrays.DeviceKind):
    def take(self, name: str, array: Phantom) -> tuple[Phantom, arrays.Signature]:
        return array, self.signature(array)

    def signature(self, array: Phantom) -> arrays.Signature:
        strides = array.strides or dense_strides(array.shape)
        return self, array.dtype, array.shape, strides, array.device

    def layout(self, signature: arrays.Signature) -> arrays.Layout:
        return arrays.Layout(*signature)

    def address(self, array: Phantom) -> int:
        return array.address

    def allocator(self, new: arrays.Layout, like: arrays.Layout) -> Callable[[Any], Phantom]:
        return lambda _: Phantom(new.shape, new.dtype, new.strides, 0, new.device)


arrays.KINDS[Phantom] = _Kind()


@dataclass(eq=False)
class _Recorder:
    """Stands where `driver.Gpu` does."""

    card: Card
    name: str
    programs: list[Program] = field(default_factory=list)

    def launcher(self, program: Program) -> Callable[[list[Any]], None]:
        return lambda _: self.programs.append(program)

    def capturing(self, stream: int) -> bool:
        return False

    def write(self, address: int, values: np.ndarray, stream: int) -> None:
        pass


def programs(
    function: Any, *args: Any, card: Card | None = H100, card_name: str = "", **options: Any
) -> list[Program]:
    """What a public function would queue. Each array, of any kind, counts as being on `card`.

    With the name of a real card, the tunings that are stored for it apply. With no card, each
    program's job is the one that the CPU would get.
    """
    name = f"phantom {card} {card_name}" if card else arrays.HOST_PHANTOM
    recorder = memory.DEVICES.setdefault(name, _Recorder(card or H100, card_name))

    def on_card(value: Any) -> Any:
        if type(value) is tuple:  # a gradient for each result
            return tuple(map(on_card, value))
        if not (kind := arrays.kind_of(value)):
            return value
        layout = kind.layout(kind.signature(value))
        return Phantom(layout.shape, layout.dtype, layout.strides, kind.address(value), name)

    recorder.programs = []
    function(*map(on_card, args), **{key: on_card(value) for key, value in options.items()})
    return recorder.programs
