"""`Product`: logits as the tensors of a layer and some steps, and as the operands of a program."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._programs import Names, Operands

PARTS = "hidden", "weight", "bias"
CASTS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
CURVES = "tanh", "pow"  # the steps whose gradient needs their input

Step = tuple[str, float]  # "add", "mul", "div", a curve or a cast; and its number, or 0


@dataclass(frozen=True, eq=False)
class Product:
    """`F.linear` of a layer's tensors, and then some steps on each element."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    steps: tuple[Step, ...] = ()

    @property
    def layer(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.hidden, self.weight, self.bias

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.weight.shape[0])

    @property
    def dtype(self) -> torch.dtype:
        casts = [CASTS[name] for name, _ in self.steps if name in CASTS]
        return casts[-1] if casts else self.hidden.dtype

    @property
    def requires_grad(self) -> bool:
        return any(x is not None and x.requires_grad for x in self.layer)

    @property
    def learned(self) -> dict[str, Tensor]:
        parts = zip(PARTS, self.layer, strict=True)
        return {name: x for name, x in parts if x is not None and x.requires_grad}

    def detach(self) -> "Product":
        bias = None if self.bias is None else self.bias.detach()
        return Product(self.hidden.detach(), self.weight.detach(), bias, self.steps)

    def with_hidden(self, hidden: Tensor) -> "Product":
        return Product(hidden, self.weight, self.bias, self.steps)

    def with_steps(self, steps: Sequence[Step]) -> "Product":
        return Product(self.hidden, self.weight, self.bias, tuple(steps))

    def placeholder(self) -> Tensor:
        """A tensor of its shape and type that takes no memory."""
        return self.hidden.new_empty((), dtype=self.dtype).expand(self.shape)

    def whole(self) -> Tensor:
        """All the logits, with all of autograd."""
        with torch.autocast("cuda" if self.hidden.is_cuda else "cpu", enabled=False):
            x = torch.nn.functional.linear(self.hidden, self.weight, self.bias)
            for name, number in self.steps:
                x = after_step(x, name, number)
        return x


def after_step(x: Tensor, name: str, number: float) -> Tensor:
    if name in CASTS:
        return x.to(CASTS[name])
    return getattr(x, name)() if name.startswith("tanh") else getattr(x, name)(number)


def steps_of(name: str, x: Tensor, args: Sequence[Any]) -> Any:
    """Arithmetic as steps of a `Product`, which round just as PyTorch does; or else None."""
    if not args:
        return {"neg": [("mul", -1)], "tanh": [("tanh", 0)], "clone": []}.get(name)
    if len(args) > 1 or type(n := args[0]) not in (int, float):
        return None
    add, mul, div = ("add", n), ("mul", n), ("div", n)
    steps = {"add": [add], "radd": [add], "sub": [("add", -n)], "rsub": [("mul", -1), add]}
    steps |= {"mul": [mul], "rmul": [mul], "div": [div], "truediv": [div]}
    if name in ("pow", "rdiv") and n != 0 and not is_autocast(x):  # which may widen these
        return [("pow", n)] if name == "pow" else [("pow", -1), mul]
    return steps.get(name)


def checked_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    """A layer's tensors, cast as autocast does for `F.linear`."""
    given = {"hidden": hidden, "linear_weight": weight, "linear_bias": bias}
    for name, x in given.items():
        if not isinstance(x, Tensor) and (x is not None or name != "linear_bias"):
            raise TypeError(f"{name} is a {type(x).__name__}, but must be a tensor")
    hidden, weight, bias = [_autocast(x) for x in (hidden, weight, bias)]
    if not hidden.is_floating_point():
        raise TypeError(f"hidden is {hidden.dtype}, but must be floats")
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"hidden has shape {tuple(hidden.shape)} and linear_weight {tuple(weight.shape)}, "
            "but they must have (..., features) and (classes, features)"
        )
    for name, x in ("linear_weight", weight), ("linear_bias", bias):
        if x is not None and x.dtype != hidden.dtype:
            raise TypeError(f"{name} is {x.dtype}, but must be {hidden.dtype} as hidden is")
        if x is not None and x.device != hidden.device:
            raise ValueError(f"{name} is on {x.device}, but must be on {hidden.device} with hidden")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear_bias has shape {tuple(bias.shape)}, but must have {tuple(weight.shape[:1])}"
        )
    return Product(hidden, weight, bias)


def _autocast(x: Any) -> Any:
    if x is None or x.dtype == torch.float64 or not x.is_floating_point() or not is_autocast(x):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def is_autocast(x: Tensor) -> bool:
    return x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)


def spread(operands: Operands) -> dict[str, Any]:
    """For each product `x`: `x.hidden`, `x.weight`, `x.bias`, and its steps, such as `x.0.div`."""
    parts: dict[str, Any] = {}
    for name, x in operands.items():
        if isinstance(x, Product):
            parts |= {f"{name}.{part}": each for part, each in zip(PARTS, x.layer, strict=True)}
            parts |= {f"{name}.{k}.{step[0]}": step[1] for k, step in enumerate(x.steps)}
    return parts | {name: x for name, x in operands.items() if not isinstance(x, Product)}


def gathered(parts: Operands) -> dict[str, Any]:
    """The reverse of `spread`."""
    owned: dict[str, dict[str, Any]] = {name: {} for name in owners_of(parts)}
    for key, x in parts.items():
        name, _, part = key.partition(".")
        owned[name][part] = x
    return {name: own[""] if "" in own else _product_of(own) for name, own in owned.items()}


def _product_of(own: Operands) -> Product:
    keys = sorted((key.split(".") for key in own if "." in key), key=lambda k: int(k[0]))
    steps = tuple((step, own[f"{place}.{step}"]) for place, step in keys)
    return Product(own["hidden"], own["weight"], own.get("bias"), steps)


def owners_of(names: Iterable[str]) -> Names:
    """The operands of which these names are parts."""
    return tuple(dict.fromkeys(name.partition(".")[0] for name in names))
