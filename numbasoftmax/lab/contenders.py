"""What takes part in a comparison, and the library's own entries. `peers.py` has the others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numbasoftmax as ns
from numbasoftmax.lab.cases import DROPOUT, FORMULAS, Case, Inputs
from numbasoftmax.lab.devices import Call, Device, as_tensor
from numbasoftmax.lab.results import IN_PLACE, OURS


class Skip(Exception):
    """Raised by `Contender.prepare` to stay out of a case, with the reason."""


@dataclass(frozen=True)
class Contender:
    """One way to run some operations. Where several share a name, the fastest stands for it.

    `prepare` does the untimed set-up and returns the call to time, whose result is checked: the
    gradient, for a loss or under autograd. With `compiles`, it must be a module's own function.
    """

    name: str
    prepare: Callable[[Inputs], Call]
    operations: tuple[str, ...]
    devices: tuple[str, ...] = ("cpu", "gpu")
    needs: tuple[str, ...] = ()  # modules
    autograd: bool = False  # takes the cases that run through autograd, and no others
    strict: bool = False  # held to the library's accuracy; if it is wrong, the run fails
    captures: bool = True  # never waits for the GPU, so a CUDA graph can replay it
    compiles: bool = False  # into a cache on disk, which other processes can fill ahead

    def takes(self, case: Case, device: Device) -> bool:
        suited = case.family in self.operations and case.autograd == self.autograd
        return suited and device.kind in self.devices and (self.strict or not case.invariant)

    def lacks(self, device: Device) -> str:
        for module in self.needs:
            if not find_spec(module):
                return f"{module} is not installed"
        if device.kind == "gpu" and "torch" in self.needs and not hasattr(device, "torch"):
            return "this build of PyTorch cannot use the GPU"
        return ""

    def call(self, inputs: Inputs) -> Call:
        """`prepare`, or `Skip` if something that it needs is missing."""
        if reason := self.lacks(inputs.device):
            raise Skip(reason)
        return self.prepare(inputs)


FORWARD = ("softmax", "log_softmax")
BACKWARD = ("softmax_backward", "log_softmax_backward")
DROPPING = ("dropout", "softmax_dropout")
SEQUENCES = ("sequence_softmax",)
LOSS = ("cross_entropy_with_grad",)
TRAINED = (*FORWARD, "cross_entropy")


def tensors(inputs: Inputs) -> list[Any]:
    return [as_tensor(array) for array in inputs.operands]


def gradient(function: Callable[[Any], Any], inputs: Inputs) -> Call:
    """A call that runs `function(inputs.x)` and its backward pass through autograd."""
    import torch

    leaf = as_tensor(inputs.x).detach().requires_grad_()
    upstream = None if inputs.dy is None else as_tensor(inputs.dy)
    if inputs.case.temporary:
        return lambda: torch.autograd.grad(function(leaf.clone()), leaf, upstream)[0]
    return lambda: torch.autograd.grad(function(leaf), leaf, upstream)[0]


def _ours(inputs: Inputs) -> Call:
    if problem := inputs.case.problem:
        rows, values = problem.arguments(inputs.operands)
        values |= {"axis": inputs.case.axis} if inputs.case.axis != -1 else {}
        formula = problem.function
        return partial(formula.backward if problem.backward else formula, *rows, **values)
    case, function = inputs.case, getattr(ns, inputs.case.operation)
    arguments = [a for a in (inputs.dy, inputs.x, inputs.offsets, inputs.labels) if a is not None]
    options: dict[str, Any] = {"out": inputs.out} if case.out else {}
    if case.causal:
        options["causal"] = True
    if case.temperature != 1:
        options["temperature"] = case.temperature
    if case.operation in LOSS:
        return lambda: function(*arguments, **options)[1]
    if case.operation in DROPPING:
        return partial(function, *arguments, DROPOUT, seed=1, **options)
    if not case.lengths:
        arguments.append(case.axis)
    return partial(function, *arguments, **options)


def _in_place(inputs: Inputs) -> Call:
    logits = ns.dropout(inputs.x, training=False)  # a copy, for any kind of array
    return lambda: ns.cross_entropy_with_grad(logits, inputs.labels, out=logits)[1]


def _trained(inputs: Inputs) -> Call:
    import numbasoftmax.torch as nst

    function = getattr(nst, inputs.case.operation)
    if inputs.case.temporary:
        function = partial(function, inplace_backward=True)
    second = inputs.case.axis if inputs.labels is None else as_tensor(inputs.labels)
    return gradient(lambda x: function(x, second), inputs)


_entry = partial(Contender, strict=True, compiles=True)
_OTHERS = ("logsumexp", "sequence_softmax_backward")
LIBRARY = (
    _entry(OURS, _ours, FORWARD + BACKWARD + DROPPING + SEQUENCES + LOSS + _OTHERS),
    _entry(OURS, _ours, FORMULAS),
    _entry(IN_PLACE, _in_place, LOSS),
    _entry(OURS, _trained, TRAINED, needs=("torch",), autograd=True),
)
