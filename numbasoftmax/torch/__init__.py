"""The softmax family for PyTorch models: autograd, `torch.compile` and sharded vocabularies."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'numbasoftmax.torch needs PyTorch: pip install torch, or ".[torch]" in a clone',
        name=error.name,
    ) from error

from . import _dtensor, _gradients, _stored  # noqa: F401
from ._functions import (
    dropout,
    entmax15,
    entropy,
    js_divergence,
    kl_divergence,
    log_probs,
    log_softmax,
    logsumexp,
    sample,
    sequence_softmax,
    softmax,
    softmax_dropout,
    sparsemax,
    top_k,
    top_log_probs,
)
from ._head import fuse_head, linear_cross_entropy, linear_log_probs
from ._logits import Logits
from ._loss import CrossEntropyLoss, causal_lm_loss, cross_entropy
from ._rowwise import rowwise
from ._sharding import sharded_cross_entropy, sharded_log_softmax

__all__ = [
    "CrossEntropyLoss",
    "Logits",
    "causal_lm_loss",
    "cross_entropy",
    "dropout",
    "entmax15",
    "entropy",
    "fuse_head",
    "js_divergence",
    "kl_divergence",
    "linear_cross_entropy",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "logsumexp",
    "rowwise",
    "sample",
    "sequence_softmax",
    "sharded_cross_entropy",
    "sharded_log_softmax",
    "softmax",
    "softmax_dropout",
    "sparsemax",
    "top_k",
    "top_log_probs",
]
