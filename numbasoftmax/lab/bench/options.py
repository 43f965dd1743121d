"""Softmax and the loss with what real models add: masks, biases, slices and the loss's options."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

import numbasoftmax as ns
from numbasoftmax import accuracy, reference
from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.cases import Inputs, Judge, Task
from numbasoftmax.lab.contenders import LOSS, Contender, tensors
from numbasoftmax.lab.devices import Call, Device, Shape, as_tensor
from numbasoftmax.lab.peers import compiled
from numbasoftmax.lab.problems import arithmetic
from numbasoftmax.lab.results import OURS
from numbasoftmax.lab.samples import far_off, sampled_rows

FAMILY = "options"


@dataclass(frozen=True)
class WithOptions(Task):
    """`mask` and `bias` are shapes that broadcast, or () for none. A loss is the mean."""

    mask: Shape = ()
    bias: Shape = ()
    heated: bool = False  # each row has a temperature of its own
    sliced: bool = False  # the logits are `x[:, :-1]`, as a language model's are
    numbers: tuple[tuple[str, float], ...] = ()  # the loss's options

    @property
    def family(self) -> str:
        return FAMILY

    @property
    def words(self) -> list[str]:
        shapes = {"mask": self.mask, "bias": self.bias}
        words = [f"{name}={'x'.join(map(str, shape))}" for name, shape in shapes.items() if shape]
        words += [f"{name}={value:g}" for name, value in self.numbers]
        return words + ["temperatures"] * self.heated + ["sliced"] * self.sliced

    @property
    def layouts(self) -> dict[str, tuple[Shape, str]]:
        """Of each operand. Those with a value for each row keep the axis, at a size of 1."""
        whole, per_row = list(self.shape), list(self.shape)
        whole[1], per_row[self.axis] = whole[1] + self.sliced, 1
        layouts = {
            "x": (tuple(whole), self.dtype),
            "labels": (tuple(per_row) * (self.operation in LOSS), "int64"),
            "mask": (self.mask, "bool"),
            "bias": (self.bias, self.dtype),
            "temperature": (tuple(per_row) * self.heated, arithmetic(self.dtype)),
        }
        return {name: layout for name, layout in layouts.items() if layout[0]}

    @property
    def least_bytes(self) -> int:
        _, *options = self.layouts.values()
        arrays = [(self.shape, self.dtype)] * 2 + options
        return sum(prod(shape) * ITEMSIZE[dtype] for shape, dtype in arrays)

    def arrays(self, device: Device, seed: int) -> list[Any]:
        random = np.random.default_rng(seed)
        drawn = {
            "labels": random.integers(self.width, size=4099),
            "mask": np.arange(4099) % 10 > 0,  # so that few rows lose all their columns
            "temperature": random.uniform(0.5, 2, 4099),
        }
        return [
            device.repeat(drawn[name].astype(dtype), shape)
            if name in drawn
            else device.random(shape, dtype, seed + place)
            for place, (name, (shape, dtype)) in enumerate(self.layouts.items())
        ]

    def judge(self, inputs: Inputs) -> Judge:
        (index,) = sampled_rows(self)
        place, given = np.unravel_index(index, self.shape), {}
        for (name, (shape, _)), array in zip(self.layouts.items(), inputs.operands, strict=True):
            own: Any = np.ravel_multi_index(place[-len(shape) :], shape, mode="clip")
            given[name] = inputs.device.gather(array, own)
        right, scale = self._expected(**given)

        def fault(result: Any, *, strict: bool) -> str | None:
            got = inputs.device.gather(result, index)
            if not strict:  # PyTorch gives NaN for a row with nothing left
                rows = given.get("mask", index >= 0).any(1)
                return far_off(self, got[rows].astype(np.float64), right[rows], None)
            found = accuracy.mismatch(got, right, scale=scale)
            return str(found) if found else None

        return fault

    def _expected(self, x: Any, labels: Any = None, **options: Any) -> tuple[Any, Any]:
        """Some rows' right values, and the size of the terms that cancel in them."""
        if labels is None:
            options["temperature"] = options.get("temperature", np.ones(x.shape))[:, :1]
            return getattr(reference, self.operation)(x, **options), None
        numbers: Any = dict(self.numbers)
        share = self.width / prod(self.shape)
        _, right = reference.cross_entropy_with_grad(x, labels[:, 0], reduction="sum", **numbers)
        target = (np.arange(self.width) == labels) + numbers.get("label_smoothing", 0) / self.width
        if cap := numbers.get("softcap"):
            x = cap * np.tanh(x.astype(np.float64) / cap)
        return right * share, (target + reference.softmax(x)) * share


def _named(case: Any, operands: Any) -> tuple[Any, dict[str, Any]]:
    options = dict(zip(case.layouts, operands, strict=True))
    if "labels" in options:
        options["labels"] = options["labels"].squeeze(case.axis)
    x = options.pop("x")
    return x[:, :-1] if case.sliced else x, options


def _ours(inputs: Inputs) -> Call:
    case: Any = inputs.case
    x, options = _named(case, inputs.operands)
    call = partial(getattr(ns, case.operation), x, axis=case.axis, **options, **dict(case.numbers))
    return (lambda: call()[1]) if case.operation in LOSS else call


def _plain(case: Any) -> Callable[..., Any]:
    """As a PyTorch user writes it, with the arithmetic in float32 or wider."""
    import torch

    axis, name, numbers = case.axis, case.operation, dict(case.numbers)
    wide = getattr(torch, arithmetic(case.dtype))

    def softmax(x: Any, mask: Any = None, bias: Any = None, temperature: Any = None) -> Any:
        z = x.to(wide) if temperature is None else x / temperature
        z = z if bias is None else z + bias
        z = z if mask is None else z.masked_fill(~mask, -inf)
        return getattr(z, name)(axis).to(x.dtype)

    def loss(x: Any, labels: Any) -> Any:
        z = x.to(wide)
        if axis == -1:
            z, labels = z.flatten(0, -2), labels.flatten()
        if "softcap" in numbers:
            z = numbers["softcap"] * torch.tanh(z / numbers["softcap"])
        smoothing = numbers.get("label_smoothing", 0.0)
        nats = torch.nn.functional.cross_entropy(z, labels, label_smoothing=smoothing)
        if "z_loss" in numbers:
            nats = nats + numbers["z_loss"] * z.logsumexp(1).square().mean()
        return nats

    return loss if name in LOSS else softmax


def _bind(function: Callable[..., Any], inputs: Inputs) -> Call:
    import torch

    x, options = _named(inputs.case, tensors(inputs))
    if inputs.case.operation not in LOSS:
        return partial(function, x, **options)
    leaf = as_tensor(x).detach().requires_grad_()
    return lambda: torch.autograd.grad(function(leaf, **options), leaf)[0]


def _eager(inputs: Inputs) -> Call:
    return _bind(_plain(inputs.case), inputs)


def _compiled(inputs: Inputs) -> Call:
    return _bind(compiled(_plain(inputs.case), inputs.case), inputs)


CONTENDERS = (
    Contender(OURS, _ours, (FAMILY,), needs=("torch",), strict=True, compiles=True),
    Contender("PyTorch", _eager, (FAMILY,), needs=("torch",)),
    Contender("torch.compile", _compiled, (FAMILY,), ("gpu",), ("torch", "triton"), compiles=True),
)
