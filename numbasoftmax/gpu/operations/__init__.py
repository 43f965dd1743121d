"""What to compute on a row. Each operation is a few small functions, and runs in every strategy.

An operation that reduces is a class with these members:

    summarise(work, span) -> held, (peak, sums)   load a thread's tile; `held` stays in registers
    rebase(row, summary, peak) -> sums            the sums, relative to a peak that is no lower
    finish(work, span, held, summary) -> tile     what to store, given the whole row's summary
    report(work, row, summary)                    write the values that are one a row, if any
    sums, peaked, masked                          how many sums; whether the peak is used (if not,
                                                  `rebase` is never called); a masked entry's result

An operation that reduces nothing has `compute(work, span) -> tile` alone.
"""

from typing import Any

from ...job import Job
from ...registry import Registry
from .backward import LogSoftmaxBackward, SoftmaxBackward, SoftmaxDropoutBackward
from .forward import LogSoftmax, LogSumExp, Softmax
from .loss import CrossEntropy, LabelWeight, SmoothedCrossEntropy, Total
from .pointwise import Dropout, ExpGradient, Normalise

_LIBRARY = {
    "softmax": Softmax,
    "log_softmax": LogSoftmax,
    "logsumexp": LogSumExp,
    "softmax_dropout": Softmax,
    "sequence_softmax": Softmax,
    "softmax_backward": SoftmaxBackward,
    "log_softmax_backward": LogSoftmaxBackward,
    "softmax_dropout_backward": SoftmaxDropoutBackward,
    "sequence_softmax_backward": SoftmaxBackward,
    "cross_entropy": CrossEntropy,
    "summary": CrossEntropy,
    "label_weight": LabelWeight,
    "total": Total,
    "dropout": Dropout,
    "normalise": Normalise,
    "exp_gradient": ExpGradient,
}
OPERATIONS = Registry(_LIBRARY)


def operation_of(job: Job) -> Any:
    operation = OPERATIONS[job.operation]
    smoothed = operation is CrossEntropy and (job.smoothed or job.get("gap"))
    return SmoothedCrossEntropy if smoothed else operation
