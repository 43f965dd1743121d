"""The softmax family at the memory limit, in Numba, for GPU and CPU."""

from . import cache  # noqa: F401  (first, to see each file before it is imported)
from . import compile_thread as _compile_thread
from . import torch_private as _torch_private
from .ops.dispatch import set_batch_invariant
from .ops.dropout import dropout, dropout_backward, softmax_dropout, softmax_dropout_backward
from .ops.formula import Formula as _Formula
from .ops.formula import PublicFormula as _PublicFormula
from .ops.formula import rowwise
from .ops.inside import positions, stop_gradient
from .ops.logits import (
    entmax15,
    entropy,
    expectation,
    js_divergence,
    kl_divergence,
    log_probs,
    sparsemax,
    top_k,
    top_log_probs,
)
from .ops.loss import cross_entropy, cross_entropy_with_grad
from .ops.sampling import sample
from .ops.softmax import (
    log_softmax,
    log_softmax_backward,
    logsumexp,
    sequence_softmax,
    sequence_softmax_backward,
    softmax,
    softmax_backward,
)

__version__ = "0.2.0"
__all__ = [
    "cross_entropy",
    "cross_entropy_with_grad",
    "dropout",
    "dropout_backward",
    "entmax15",
    "entropy",
    "expectation",
    "js_divergence",
    "kl_divergence",
    "log_probs",
    "log_softmax",
    "log_softmax_backward",
    "logsumexp",
    "positions",
    "rowwise",
    "sample",
    "sequence_softmax",
    "sequence_softmax_backward",
    "set_batch_invariant",
    "softmax",
    "softmax_backward",
    "softmax_dropout",
    "softmax_dropout_backward",
    "sparsemax",
    "stop_gradient",
    "top_k",
    "top_log_probs",
]

_compile_thread.after_import("numba", f"{__name__}.ops.njit")
_torch_private.hide_from_compiler(
    [each for each in map(globals().get, __all__) if not isinstance(each, _Formula)]
    + [
        getattr(kind, method)
        for kind in (_Formula, _PublicFormula)
        for method in ("__call__", "backward", "reference")
    ]
)
