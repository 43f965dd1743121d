"""The operators that only exported models of release 0.1.0 call, each in terms of today's programs.

`STORED` maps each schema, which may never change, to a function of its arguments. A stored graph
may view a result, so results keep the layout that they had.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import torch_private
from ..formulas.slices import EMPTY
from ..graph import stored
from . import _sharding
from ._autograd import ONE_RESULT, evaluate
from ._head import linear_cross_entropy, linear_log_probs
from ._operands import BOOLEANS
from ._operators import LIBRARY, result_like, result_type, row_type
from ._sharding import SUMMARY, Split

MOST_STATISTICS = 8  # that the release saved for a formula
ELSEWHERE, IGNORED = -1, -2  # what a label was that is no column of a rank's slice


def _laid_out_as(x: Tensor, y: Tensor) -> Tensor:
    """`y`, with its axes in memory in the order of those of `x`."""
    return y if x.is_contiguous() and y.is_contiguous() else result_like(x, y.dtype).copy_(y)


def _in_order_of_x(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *rest: _laid_out_as(x, function(x, *rest))


def _formula(program: str, names: str, tensors: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    """Today's statistics are not the release's. So stand-ins are saved, and none is read."""
    program, names = stored.upgraded(program, names)
    if not program.startswith("{"):  # the functions of logits had other names for two operands
        program, names = (
            re.sub(r"\b(temperature|ignore_index)_\b", r"\1", s) for s in (program, names)
        )
        program = re.sub(r"^kept_log_softmax", "filtered_log_softmax", program)
        program = re.sub(r"^softmax(?=[^|]* top_k)", "filtered_softmax", program)
        program = program.replace("logsumexp|gradient x result", "logsumexp_backward|into x")
    reals, integers, dim, keepdim, dtype, causal = rest
    operands = dict(zip(names.split(), [*tensors, *reals, *integers], strict=True))
    operands = {name: x for name, x in operands.items() if not re.fullmatch(r"statistic\d*", name)}
    saves = program.rpartition("|")[2].startswith("saving ")
    program = re.sub(r"\|saving [^|]*", "", program)
    results = list(evaluate(program, operands, dim, keepdim, dtype, BOOLEANS.get(causal, causal)))
    return results + [results[0].new_empty(0) for _ in range(MOST_STATISTICS) if saves]


def _formula_result(place: int, program: str, names: str, *rest: Any) -> Tensor:
    return _formula(program, names, [x for x in rest[6:] if x is not None], *rest[:6])[place]


def _masked(
    program: str, rows: dict[str, Any], masks: Sequence[Any], dim: Any, dtype: Any
) -> Tensor:
    """`masks` are the five arguments that `_MASKS` names."""
    mask, lengths, temperatures, temperature, causal = masks
    divisor = None if temperature == 1 else temperature
    options = {"mask": mask, "lengths": lengths}
    options["temperature"] = divisor if temperatures is None else temperatures
    return evaluate(program, rows | options, dim, False, dtype, BOOLEANS.get(causal, causal))[0]


def _softmax(x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    *masks, dim, log, dtype = rest
    return _masked("log_softmax" if log else "softmax", {"x": x, "bias": bias}, masks, dim, dtype)


def _softmax_backward(dy: Tensor, y: Tensor, *rest: Any) -> Tensor:
    *masks, dim, log, dtype = rest
    program = "log_softmax_backward" if log else "softmax_backward"
    return _laid_out_as(y, _masked(program, {"y": y, "dy": dy}, masks, dim, dtype))


def _sequence_softmax(x: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    masks = None, None, None, temperature, False
    return _masked("softmax", {"x": x, "offsets": offsets}, masks, 0, None)


def _sequence_backward(dy: Tensor, y: Tensor, offsets: Tensor, temperature: float) -> Tensor:
    rows, masks = {"y": y, "dy": dy, "offsets": offsets}, (None, None, None, temperature, False)
    return _laid_out_as(y, _masked("softmax_backward", rows, masks, 0, None))


def _logsumexp(x: Tensor, mask: Tensor | None, dim: Any, keepdims: bool, dtype: Any) -> Tensor:
    return evaluate("logsumexp", {"x": x, "mask": mask}, dim, keepdims, dtype or result_type(x))[0]


def _logsumexp_backward(dy: Tensor, x: Tensor, mask: Tensor | None, dim: Any, _: bool) -> Tensor:
    return evaluate("logsumexp_backward|into x", {"x": x, "mask": mask, "weight": dy}, dim)[0]


def _random(stored_seed: Tensor | None, seed: int, offset: int, p: float) -> dict[str, Any]:
    """The numbers were stored as signed integers."""
    key = seed % 2**64 if stored_seed is None else stored_seed
    return {"p": p, "seed": key, "offset": offset % 2**64}


def _dropout(x: Tensor, *rest: Any, switch: str = "") -> tuple[Tensor, ...]:
    *random, training, mode, axis = rest
    program = f"dropout {mode}{' training' if training else ''}{switch}"
    return tuple(evaluate(program, {"x": x, **_random(*random)}, axis))


def _softmax_dropout(
    x: Tensor, bias: Tensor | None, *rest: Any, dy: Tensor | None = None
) -> Tensor:
    program = "softmax_dropout" if dy is None else "softmax_dropout_backward"
    operands = {"x": x, "dy": dy, "bias": bias, **_random(*rest[5:])}
    return _masked(program, operands, rest[:5], -1, None)


def _sample(logits: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    """A tensor takes the place of its number."""
    names = "temperature", "top_p", "min_p", "top_k", "seed", "offset"
    numbers = *rest[6:10], rest[10] % 2**64, rest[11] % 2**64
    given = zip(names, rest[:6], numbers, strict=True)
    operands = {"logits": logits, "mask": mask}
    operands |= {name: number if tensor is None else tensor for name, tensor, number in given}
    if rest[-1]:
        return tuple(evaluate("sample return_log_prob", operands))
    return evaluate("sample", operands)[0], logits.new_empty(0, dtype=row_type(logits))


def _loss_operands(logits: Tensor, labels: Tensor, weight: Any, *numbers: Any) -> dict[str, Any]:
    names = "logits", "labels", "weight", "ignore_index", "label_smoothing", "softcap", "z_loss"
    return dict(zip(names, (logits, labels, weight, *numbers), strict=True))


def _loss(logits: Tensor, labels: Tensor, weight: Any, dim: int, *rest: Any) -> Sequence[Tensor]:
    """The loss, `peak` and `log_total`. Under `torch.func` there is only the loss."""
    operands = _loss_operands(logits, labels, weight, *rest[:-1])
    loss, *statistics = evaluate(f"loss {rest[-1]}|saving logits", operands, dim)
    return loss, *(statistics[:2] or [loss.new_empty(0), loss.new_empty(0)])


def _loss_backward(logits: Tensor, labels: Tensor, weight: Any, dim: int, *rest: Any) -> Tensor:
    *numbers, reduction, dy, peak, log_total = rest
    operands = _loss_operands(logits, labels, weight, *numbers)
    operands |= {"dy": dy, "peak": peak, "log_total": log_total}
    return evaluate(f"loss_backward {reduction}", operands, dim)[0]


def _share(loss: Tensor, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    """The weight of each row in the loss."""
    return loss.new_ones(()) / ((labels != ignore_index).sum() if reduction == "mean" else 1)


def _cross_entropy(
    logits: Tensor, labels: Tensor, ignore_index: int, smoothing: float, reduction: str
) -> tuple[Tensor, ...]:
    results = _loss(logits, labels, None, -1, ignore_index, smoothing, None, 0.0, reduction)
    return *results, _share(results[0], labels, ignore_index, reduction)


def _cross_entropy_backward(
    dy: Tensor, x: Tensor, peak: Tensor, log_total: Tensor, *rest: Any
) -> Tensor:
    """With every rank's `widths`, `x` is a slice, and the labels are its columns."""
    labels, widths, ignore_index, smoothing = rest
    operands: dict[str, Any] = {"x": x, "dy": dy, "peak": peak, "log_total": log_total}
    operands |= {"labels": labels, "label_column": labels, "ignored": ignore_index}
    operands["classes"] = x.shape[-1] if widths is None else widths.sum()
    operands["label_smoothing"] = smoothing or None
    return _laid_out_as(x, evaluate("slice_loss_backward", operands)[0])


def _marked(columns: Tensor, width: int, labels: Tensor, ignore_index: int) -> Tensor:
    inside = columns.where((columns >= 0) & (columns < width), ELSEWHERE)
    return inside.masked_fill(labels.to(columns) == ignore_index, IGNORED)


def _slice_width(x: Tensor) -> Tensor:
    return x.new_full((), x.shape[-1], dtype=torch.int64)


def _split_loss(x: Tensor, labels: Tensor, ignored: int, smoothing: float, reduction: str) -> Split:
    numbers = 1.0, ignored, smoothing, None, 0.0
    return Split(x, None, None, None, None, labels, None, *numbers, reduction, "loss")


def _sharded_cross_entropy(
    logits: Tensor, labels: Tensor, group: str, *rest: Any
) -> tuple[Tensor, ...]:
    ignore_index, _, reduction = rest
    merged, columns = _sharding.split_rows(_split_loss(logits, labels, *rest), group, False)
    share = _share(merged[0], labels, ignore_index, reduction)
    columns = _marked(columns, logits.shape[-1], labels, ignore_index)
    return *merged, share, columns, _sharding.gather(_slice_width(logits), group)


def _slice_loss_summary(
    logits: Tensor, labels: Tensor, widths: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """There is no room for the `masses`, which are the widths."""
    rank, ignore_index, smoothing = rest
    place = torch.stack([widths[:rank].sum(), widths.sum()])
    columns = _sharding.label_columns(labels, place, ignore_index)
    mine = _sharding.summary_of(logits, {"label_column": columns}, SUMMARY[: 5 if smoothing else 3])
    return torch.stack(list(mine[:4])), _marked(columns, logits.shape[-1], labels, ignore_index)


def _slice_loss(
    logits: Tensor, summaries: Tensor, labels: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    columns, widths, ignore_index, smoothing, reduction = rest
    masses = widths.to(summaries).view(-1, *[1] * labels.ndim)
    values = {"labels": labels, "ignored": ignore_index, "label_column": columns}
    values |= {"classes": widths.sum(), "label_smoothing": smoothing or None}
    call = _split_loss(logits, labels, ignore_index, smoothing, reduction)
    merged = _sharding.merged(call, values, [*summaries.unbind(1), masses], None, False)
    return *merged, _share(merged[0], labels, ignore_index, reduction)


def _slice_log_softmax_backward(dy: Tensor, y: Tensor, total: Tensor) -> Tensor:
    operands = {"y": y, "dy": dy, "total": total}
    return _laid_out_as(y, evaluate("slice_log_softmax_backward", operands)[0])


def _linear_head(*given: Any) -> Tensor:
    call, group = Split(*given[:-1]), given[-1] and torch_private.group_named(given[-1])
    layer: Any = call.hidden, call.linear_weight, call.labels
    options: Any = {"linear_bias": call.linear_bias, "ignore_index": call.ignore_index}
    options |= {"softcap": call.softcap, "group": group}
    if call.gives == "loss":
        options |= {"weight": call.weight, "label_smoothing": call.smoothing, "z_loss": call.z_loss}
        return linear_cross_entropy(*layer, reduction=call.reduction, **options)
    options["temperature"] = call.temperature if call.temperatures is None else call.temperatures
    found = linear_log_probs(*layer, return_entropy=call.gives != "log_probs", **options)
    return found if call.gives == "log_probs" else torch.stack(found)


def _placed(given: Sequence[Any]) -> Split:
    call = Split(*given[: len(Split._fields)])
    whole = torch.tensor([0, call.logits.shape[-1]])
    return call._replace(place=whole if call.place is None else call.place)


def _head_summaries(*given: Any) -> Tensor:
    """The release cut a rank's classes into four slices. Here three of those are empty."""
    mine = _sharding.own_summary(call := _placed(given), _sharding.slice_values(call))
    pairs = zip(call.summary_names, (x.reshape(1, -1) for x in mine), strict=True)
    return torch.stack([F.pad(x, (0, 0, 0, 3), value=EMPTY.get(name, 0)) for name, x in pairs])


def _head_merged(*given: Any) -> tuple[Tensor, Tensor]:
    """The statistics, which only `head_gradients` reads, are now the summaries themselves."""
    call, (summaries, group) = _placed(given), given[-2:]
    rows = summaries.reshape(*summaries.shape[:2], *call.labels.shape).unbind()
    found = _sharding.merged(call, _sharding.slice_values(call), rows, group, group is not None)
    return torch.stack(list(found[:2])) if call.gives.endswith("entropy") else found[0], summaries


def _with_gradients(
    function: Callable[..., Tensor], head: Sequence[Any], dy: Any, needs: Sequence[bool]
) -> list[Tensor]:
    """The result, and the gradient of each of the first four arguments, or else an empty tensor."""
    first = [
        x if x is None else x.detach().requires_grad_(n) for x, n in zip(head, needs, strict=False)
    ]
    with torch.enable_grad():
        result = function(*first, *head[4:])
    learned: Any = [x for x, need in zip(first, needs, strict=True) if need]
    found = iter(torch.autograd.grad(result, learned, dy))
    return [result.detach(), *(next(found) if need else result.new_empty(0) for need in needs)]


def _head_gradients(*given: Any) -> Sequence[Tensor]:
    call, (dy, summaries, needs) = _placed(given), given[-3:]
    if call.temperatures is not None:
        call = call._replace(temperatures=_sharding.per_row(call.temperatures, call.labels))
    found = _with_gradients(lambda *head: _head_merged(*head, summaries, None)[0], call, dy, needs)
    return found[1].to(row_type(call.hidden)), *found[2:]


def _head_with_gradients(*given: Any) -> Sequence[Tensor]:
    return _with_gradients(lambda *head: _linear_head(*head, None), given[:-1], None, given[-1])[:4]


def _head_description(*given: Any) -> Tensor:
    shared = _sharding.shared_by_ranks(Split(*given[:-1]), False)
    return _sharding.describe_rank(*shared, _sharding.WAITS)[:3]


def _head_place(*given: Any) -> Tensor:
    everyone = F.pad(given[-2], (0, 1), value=_sharding.WAITS)
    return _sharding.compare_ranks(everyone, given[-1], True, True)[:2].cpu()


_FORMULA = (
    "(str program, str names, Tensor[] tensors, float[] reals, SymInt[] integers, SymInt[]? dim, "
    "bool keepdim, ScalarType? dtype, str causal) -> Tensor[]"
)
_MASKS = "Tensor? mask, Tensor? lengths, Tensor? temperatures, float temperature, str causal"
_RANDOM = "Tensor? stored_seed, SymInt seed, SymInt offset, float p"
_SOFTMAX = (
    f"(Tensor x, Tensor? bias, {_MASKS}, SymInt[]? dim, bool log, ScalarType? dtype) -> Tensor"
)
_SEQUENCES = "Tensor offsets, float temperature) -> Tensor"
_DROPOUT = f"(Tensor x, {_RANDOM}, bool training, str mode, SymInt[]? axis)"
_SOFTMAX_DROPOUT = f"Tensor x, Tensor? bias, {_MASKS}, {_RANDOM}) -> Tensor"
_SMOOTHING = "SymInt ignore_index, float smoothing"
_OPTIONS = f"{_SMOOTHING}, float? softcap, float z_loss, str reduction"
_LOSS = f"Tensor logits, Tensor labels, Tensor? weight, SymInt dim, {_OPTIONS}"
_HEAD = (
    "Tensor hidden, Tensor linear_weight, Tensor? linear_bias, Tensor? temperatures, "
    f"Tensor? weight, Tensor labels, Tensor? place, float temperature, {_OPTIONS}, str gives"
)
_FOUR = "Tensor, Tensor, Tensor, Tensor"

STORED: dict[str, Callable[..., Any]] = {
    f"formula{_FORMULA}": _formula,
    f"run_formula{_FORMULA}": _formula,
    f"formula_result{ONE_RESULT}": _formula_result,
    f"run_formula_result{ONE_RESULT}": _formula_result,
    # The softmax family.
    f"contiguous_softmax{_SOFTMAX}": _softmax,
    f"softmax{_SOFTMAX}": _in_order_of_x(_softmax),
    f"softmax_backward(Tensor dy, Tensor y, {_MASKS}, SymInt[]? dim, bool log, ScalarType dtype) "
    "-> Tensor": _softmax_backward,
    f"contiguous_sequence_softmax(Tensor x, {_SEQUENCES}": _sequence_softmax,
    f"sequence_softmax(Tensor x, {_SEQUENCES}": _in_order_of_x(_sequence_softmax),
    f"sequence_softmax_backward(Tensor dy, Tensor y, {_SEQUENCES}": _sequence_backward,
    "logsumexp(Tensor x, Tensor? mask, SymInt[]? dim, bool keepdims, ScalarType? dtype) "
    "-> Tensor": _logsumexp,
    "logsumexp_backward(Tensor dy, Tensor x, Tensor? mask, SymInt[]? dim, bool keepdims) "
    "-> Tensor": _logsumexp_backward,
    # Random numbers.
    f"dropout{_DROPOUT} -> Tensor": lambda *given: _dropout(*given)[0],
    f"dropout_with_mask{_DROPOUT} -> (Tensor, Tensor)": partial(_dropout, switch=" return_mask"),
    f"contiguous_softmax_dropout({_SOFTMAX_DROPOUT}": _softmax_dropout,
    f"softmax_dropout({_SOFTMAX_DROPOUT}": _in_order_of_x(_softmax_dropout),
    f"softmax_dropout_backward(Tensor dy, {_SOFTMAX_DROPOUT}": (
        lambda dy, x, *rest: _laid_out_as(x, _softmax_dropout(x, *rest, dy=dy))
    ),
    "sample(Tensor logits, Tensor? mask, Tensor? temperatures, Tensor? top_ps, Tensor? min_ps, "
    "Tensor? top_ks, Tensor? seeds, Tensor? offsets, float temperature, float top_p, float min_p, "
    "SymInt top_k, SymInt seed, SymInt offset, bool with_log_prob) -> (Tensor, Tensor)": _sample,
    # The loss.
    f"loss({_LOSS}) -> (Tensor, Tensor, Tensor)": _loss,
    f"loss_backward({_LOSS}, Tensor dy, Tensor peak, Tensor log_total) -> Tensor": _loss_backward,
    f"cross_entropy(Tensor logits, Tensor labels, {_SMOOTHING}, str reduction) "
    f"-> ({_FOUR})": _cross_entropy,
    "cross_entropy_backward(Tensor dy, Tensor logits, Tensor peak, Tensor log_total, "
    f"Tensor labels, Tensor? widths, {_SMOOTHING}) -> Tensor": _cross_entropy_backward,
    # A split vocabulary, and the steps into which `run_decompositions` took it apart.
    f"sharded_cross_entropy(Tensor logits, Tensor labels, str group, {_SMOOTHING}, str reduction) "
    f"-> ({_FOUR}, Tensor, Tensor)": _sharded_cross_entropy,
    "slice_width(Tensor x) -> Tensor": _slice_width,
    f"slice_loss_summary(Tensor logits, Tensor labels, Tensor widths, SymInt rank, {_SMOOTHING}) "
    "-> (Tensor, Tensor)": _slice_loss_summary,
    "slice_loss(Tensor logits, Tensor summaries, Tensor labels, Tensor columns, Tensor widths, "
    f"{_SMOOTHING}, str reduction) -> ({_FOUR})": _slice_loss,
    "contiguous_sharded_log_softmax(Tensor x, str group) -> Tensor": _sharding.split_log_softmax,
    "sharded_log_softmax(Tensor x, str group) -> Tensor": _in_order_of_x(
        _sharding.split_log_softmax
    ),
    "sharded_log_softmax_backward(Tensor dy, Tensor y, str group) -> Tensor": (
        lambda dy, y, group: _laid_out_as(y, _sharding.slice_log_softmax_backward(dy, y, group))
    ),
    "slice_summary(Tensor x) -> Tensor": lambda x: torch.stack(
        list(_sharding.summary_of(x, {}, SUMMARY[:2]))
    ),
    "slice_log_softmax(Tensor x, Tensor summaries, str group) -> Tensor": (
        lambda x, summaries, group: _sharding.slice_log_softmax(x, summaries.unbind(1), group)
    ),
    "slice_total(Tensor x) -> Tensor": lambda x: evaluate("total", {"x": x})[0],
    "slice_log_softmax_backward(Tensor dy, Tensor y, Tensor total) "
    "-> Tensor": _slice_log_softmax_backward,
    # The head.
    f"linear_head({_HEAD}, str? group) -> Tensor": _linear_head,
    f"head_summaries({_HEAD}) -> Tensor": _head_summaries,
    f"head_merged({_HEAD}, Tensor summaries, str? group) -> (Tensor, Tensor)": _head_merged,
    f"head_gradients({_HEAD}, Tensor dy, Tensor statistics, bool[] needs) "
    f"-> ({_FOUR})": _head_gradients,
    f"head_with_gradients({_HEAD}, bool[] needs) -> ({_FOUR})": _head_with_gradients,
    f"head_description({_HEAD}, bool[] needs) -> Tensor": _head_description,
    f"head_place({_HEAD}, Tensor everyone, SymInt rank) -> Tensor": _head_place,
}

for _schema, _function in STORED.items():
    _name = LIBRARY.define(_schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(_name, _function, "CompositeImplicitAutograd")
