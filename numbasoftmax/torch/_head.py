"""A model's last layer fused with what follows it, so that it never holds all its logits."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ._functions import log_probs
from ._logits import is_distributed, logits_of
from ._loss import cross_entropy
from ._sharding import split_call

Model = TypeVar("Model", bound=torch.nn.Module)


def linear_cross_entropy(
    hidden: Tensor,
    linear_weight: Tensor,
    labels: Any,
    *,
    linear_bias: Tensor | None = None,
    weight: Any = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: str = "mean",
    group: Any = None,
) -> Tensor:
    """`cross_entropy` of `Logits(hidden, linear_weight, linear_bias)`.

    With `group`, each rank holds some rows of the layer, in rank order. All else is the same on
    every rank, and so are the loss and the gradient of `hidden`.
    """
    layer = hidden, linear_weight, linear_bias
    options: dict[str, Any] = {"weight": weight, "ignore_index": ignore_index, "softcap": softcap}
    options |= {"label_smoothing": label_smoothing, "z_loss": z_loss, "reduction": reduction}
    if group is None:
        return cross_entropy(logits_of(*layer, may_leave=False), labels, **options)
    return split_call("loss", layer, labels, group, **options)[0]


def linear_log_probs(
    hidden: Tensor,
    linear_weight: Tensor,
    ids: Any,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Any = None,
) -> Any:
    """`log_probs` of `Logits(hidden, linear_weight, linear_bias)`, as `linear_cross_entropy`."""
    layer = hidden, linear_weight, linear_bias
    options: Any = {"temperature": temperature, "softcap": softcap, "ignore_index": ignore_index}
    if group is None:
        return log_probs(
            logits_of(*layer, may_leave=False), ids, return_entropy=return_entropy, **options
        )
    gives = "log_probs and entropy" if return_entropy else "log_probs"
    results = split_call(gives, layer, ids, group, **options)
    return tuple(results) if return_entropy else results[0]


class LazyLinear(torch.nn.Linear):
    """What `fuse_head` turns a head into: the same layer, whose result is a `Logits`."""

    def forward(self, input: Tensor) -> Tensor:
        # A step of decoding needs its logits at once.
        # Around a tensor-parallel head are hooks that expect a `DTensor`.
        is_decoding = input.ndim > 2 and input.shape[-2] == 1
        if is_decoding or is_distributed(self.weight):
            return super().forward(input)
        # FSDP may free the weight as soon as this returns.
        is_sharded = getattr(self, "_is_fsdp_managed_module", False)
        return logits_of(input, self.weight, self.bias, copy=is_sharded)


def fuse_head(model: Model) -> Model:
    """Make a causal model of Transformers give `Logits`, so that its loss holds none of them.

    It changes the model, and returns it. Weights, results and saved files stay as they were.
    """
    if not hasattr(model, "get_output_embeddings"):
        raise TypeError(
            f"a {type(model).__name__} has no get_output_embeddings() to name its head: pass the "
            "model of Transformers inside it, or call Logits yourself"
        )
    head: Any = model.get_output_embeddings()  # type: ignore[operator]
    kind = type(head)
    if head is None:
        raise ValueError(f"a {type(model).__name__} has no head: load it as a causal model")
    if isinstance(head, LazyLinear):
        return model
    if getattr(kind, "forward", None) is not torch.nn.Linear.forward or "forward" in vars(head):
        raise TypeError(
            f"the head is a {kind.__module__}.{kind.__name__} with a forward of its own, as under "
            "an adapter, quantization or offloading, but must be a plain torch.nn.Linear"
        )
    is_plain = kind is torch.nn.Linear  # FSDP and parametrizations make subclasses of their own
    head.__class__ = LazyLinear if is_plain else type(kind.__name__, (kind, LazyLinear), {})
    return model
