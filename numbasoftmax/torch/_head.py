"""A model's last layer fused with what follows it, so that it never holds all its logits."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ops.arguments import valid_causal
from ..ops.describe import first_causal_length
from ._autograd import ROUTES, evaluate
from ._functions import log_probs
from ._head_programs import in_chunks
from ._logits import Logits, is_lazy, logits_of, product_of, real
from ._loss import cross_entropy
from ._operators import PLAIN
from ._programs import Operands, is_row_of, rows_of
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


class LogitsLinear(torch.nn.Linear):
    """What `fuse_head` turns a head into: the same layer, whose result is a `Logits`."""

    def forward(self, input: Tensor) -> Tensor:
        # A quantized or tensor-parallel weight has a product of its own, and a step of decoding
        # needs its logits at once.
        if type(self.weight) not in PLAIN or (input.ndim > 2 and input.shape[-2] == 1):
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
    if isinstance(head, LogitsLinear):
        return model
    if getattr(kind, "forward", None) is not torch.nn.Linear.forward or "forward" in vars(head):
        raise TypeError(
            f"the head is a {kind.__module__}.{kind.__name__} with a forward of its own, as under "
            "an adapter, quantization or offloading, but must be a plain torch.nn.Linear"
        )
    head.__class__ = _fused_class(kind)
    return model


def _fused_class(kind: Any) -> Any:
    """FSDP, parametrizations and some models make subclasses of `Linear`, which must stay."""
    if kind is torch.nn.Linear:
        return LogitsLinear
    pickled = {"__reduce__": lambda head: (_empty_head, (kind,), head.__getstate__())}
    return type(kind.__name__, (kind, LogitsLinear), pickled)


def _empty_head(kind: Any) -> Any:
    """For `pickle`, which cannot find a class that was made on the spot."""
    return object.__new__(_fused_class(kind))


# Any function's call of `evaluate`, where some operand is a `Logits`.


def _evaluate(
    program: str, given: Operands, dim: Any, keepdim: bool, dtype: Any, causal: Any
) -> Sequence[Tensor]:
    rows, gives = rows_of(program)
    lazy = [name for name in rows if isinstance(given.get(name), Logits) and is_lazy(given[name])]
    shape = tuple(given[lazy[0]].shape) if lazy else ()
    if not lazy or gives == "rows" or not _has_chunks(program, given, shape, dim):
        made = {name: real(x) for name, x in given.items()}
        return evaluate(program, made, dim, keepdim, dtype, causal)
    operands = {}
    for name, x in given.items():
        is_chunked = name in lazy and tuple(x.shape[:-1]) == shape[:-1]
        x = product_of(x) if is_chunked else real(x)
        # The arithmetic is float32 anyway, and so are the numbers that it gives.
        if is_chunked and gives == "numbers" and x.steps[-1:] == (("float32", 0),):
            narrow = x.with_steps(x.steps[:-1])
            x = x if narrow.dtype == torch.float64 else narrow
        operands[name] = x
    if causal is not False:  # a chunk does not know the places of its tokens, so they get lengths
        device, (queries, keys) = given[lazy[0]].device, (1, *shape)[-2:]
        first = first_causal_length(valid_causal(causal), shape, (len(shape) - 1,))
        lengths = torch.arange(first, first + queries, device=device).clamp(min=0)
        limit = torch.as_tensor(operands.get("lengths", keys), device=device)
        operands["lengths"] = lengths.minimum(limit).expand(shape[:-1])
    return in_chunks(program, operands, keepdim, dtype)


def _has_chunks(program: str, given: Operands, shape: tuple[int, ...], dim: Any) -> bool:
    """Whether a call is on the last axis, and has just the tokens of logits of this shape.

    Any other runs on the real logits, which is also how a wrong shape gets its error.
    """
    lead, axes = shape[:-1], list(dim) if isinstance(dim, tuple | list) else [dim]
    if axes not in ([-1], [len(lead)]) or "offsets" in given:
        return False
    if program.startswith("loss "):  # whose operands do not broadcast
        labels = given["labels"]
        return tuple(labels.shape) == (shape if labels.is_floating_point() else lead)
    for name, x in given.items():
        own = tuple(x.shape) if isinstance(x, Tensor) else ()
        is_row = is_row_of(program, name)
        if name == "lengths" or (not is_row and len(own) == len(lead) and own == lead):
            own = (*own, 1)
        if name == "seed" and prod(own) != 1 and own != (*lead, 1):
            return False  # the rows that share each seed would be counted anew in each chunk
        sizes = zip(own[:-1][::-1], lead[::-1], strict=False)
        if len(own) > len(shape) or any(mine != size and mine != 1 for mine, size in sizes):
            return False
        if own and not is_row and own[-1] != 1:
            return False
    return True


# First, since the parts of a `Logits` may be `DTensor`s, which then take their own route.
ROUTES.insert(0, (lambda x: isinstance(x, Logits), _evaluate))
