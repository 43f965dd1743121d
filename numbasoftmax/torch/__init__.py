"""The softmax family for PyTorch models: autograd, `torch.compile` and sharded vocabularies."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "numbasoftmax.torch needs PyTorch: pip install 'numbasoftmax[torch]'", name=error.name
    ) from error

from . import _released  # noqa: F401
from ._dropout import dropout, softmax_dropout
from ._head import linear_cross_entropy, linear_log_probs
from ._logits import entmax15, entropy, js_divergence, kl_divergence, log_probs, sparsemax
from ._loss import CrossEntropyLoss, causal_lm_loss, cross_entropy
from ._rowwise import rowwise
from ._sampling import sample
from ._sharded import sharded_log_softmax
from ._sharded_loss import sharded_cross_entropy
from ._softmax import log_softmax, logsumexp, sequence_softmax, softmax

__all__ = [
    "CrossEntropyLoss",
    "causal_lm_loss",
    "cross_entropy",
    "dropout",
    "entmax15",
    "entropy",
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
]
