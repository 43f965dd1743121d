"""The gradients that are written by hand. Each saves less, or reads less, than its graph's would.

They call `evaluate`, as any function does, so they too can be compiled and differentiated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..launcher import example
from ..layout import overlaps_itself, resolve_axes
from ..ops.loss import valid_options
from ._autograd import (
    WRITTEN,
    Gradients,
    Saved,
    Slot,
    Written,
    evaluate,
    gradients,
    gradients_from_formulas,
    with_saving,
)
from ._head_programs import gradients_in_chunks
from ._loss import reduced
from ._operators import is_differentiated, is_last_pass, needs_real, result_type, row_type
from ._products import gathered
from ._programs import RANDOM, Call, Names, Operands, call_of
from ._sharding import SUMMARY, slice_log_softmax_backward, sum_over_ranks

_DROPOUT = "dropout upscale_in_train training"


def _all_but_x(operands: Saved, results: Sequence[Slot], wanted: Names) -> Saved:
    del operands["x"]
    return operands


def _result_for_x(operands: Saved, results: Sequence[Slot], wanted: Names) -> Saved | None:
    """The result will not do for a learned temperature, nor for a learned bias with more digits."""
    y = results[0]
    if "temperature" in wanted:
        return None
    if (
        "bias" in wanted
        and y.dtype
        and torch.promote_types(y.dtype, operands["bias"].dtype) != y.dtype
    ):
        return None
    x = operands.pop("x")
    return operands | {"y": y, "dtype": x.dtype}


def _softmax(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    """The bias goes along because it masks where it is -inf."""
    program, dtype = call.name + "_backward", saved.pop("dtype")
    saved["dy"] = dy
    if "bias" not in wanted:
        return {"x": evaluate(program, saved, call.dim, False, dtype, call.causal)[0]}
    found = evaluate(f"{program} with_bias|into y,bias", saved, call.dim, causal=call.causal)
    return {name: x for name, x in zip(("x", "bias"), found, strict=True) if name in wanted}


def _logsumexp(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    return {"x": evaluate("logsumexp_backward|into x", saved | {"weight": dy}, call.dim)[0]}


def _dropout(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    """Dropout is its own backward pass. It draws the mask again from the seed."""
    program = call.text.removesuffix(" return_mask")
    return {"x": evaluate(program, {**saved, "x": dy}, call.dim)[0]}


def _softmax_dropout(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    if wanted == ("x",) and not is_differentiated():
        return {
            "x": evaluate("softmax_dropout_backward", saved | {"dy": dy}, causal=call.causal)[0]
        }
    random = {name: saved.pop(name) for name in RANDOM}
    kept = evaluate(_DROPOUT, {"x": dy, **random}, None, False, row_type(example(dy)))
    return gradients(call_of("softmax", tuple(saved), *call.options), saved, kept, wanted)


def _softmax_then_dropout(call: Call, operands: Operands) -> Sequence[Tensor]:
    """The same mask, in two steps. It rounds once, as the fused kernel does."""
    x, rest = operands["x"], dict(operands)
    random = {name: rest.pop(name) for name in RANDOM}
    (weights,) = evaluate("softmax", rest, dtype=row_type(x), causal=call.causal)
    return evaluate(_DROPOUT, {"x": weights, **random}, None, False, result_type(x))


def _statistics(operands: Saved, results: Sequence[Slot], wanted: Names) -> Saved:
    operands.update(zip(("peak", "log_total", "share"), results[1:], strict=False))
    return operands


def _loss(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    if wanted != ("logits",) or is_differentiated():
        return gradients_from_formulas(call, saved, [dy], wanted)
    saved["dy"], saved["out"] = dy, _place_for_gradient(saved, saved["logits"], dy)
    return {"logits": evaluate("loss_backward " + call.words[0], saved, call.dim)[0]}


def _loss_from_formulas(call: Call, given: Operands) -> Sequence[Tensor]:
    logits, labels, weight = given["logits"], given["labels"], given.get("weight")
    (reduction,), wide, soft = call.words, row_type(logits), labels.is_floating_point()
    (axis,) = resolve_axes(call.dim, logits.ndim)
    rows = logits.shape if soft else logits.shape[:axis] + logits.shape[axis + 1 :]
    for name, x, shape in ("labels", labels, rows), ("weight", weight, (logits.shape[axis],)):
        if x is not None and tuple(x.shape) != tuple(shape):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have {tuple(shape)}")
    if weight is not None:
        weight = weight.to(logits.device).view(-1, *[1] * (logits.ndim - 1 - axis))

    options = given["label_smoothing"], given.get("softcap"), given["z_loss"]
    operands, shares = {"x": logits, **valid_options(*options, reduction)}, None
    if soft or operands["label_smoothing"]:
        operands["class_weight"] = weight
    if soft:
        operands["targets"] = labels
    else:
        hard = {"labels": labels, "ignored": given["ignore_index"]}
        operands |= hard
        table = {"x": logits.detach(), "class_weight": weight, **hard}
        shares, counted = evaluate("label_weights", table, axis, False, wide)
        if weight is not None:
            operands["label_weight"] = shares
            if operands["z_loss"] and reduction == "mean":
                (operands["z_share"],) = evaluate("average", {"x": shares, "counts": counted}, None)
    return [reduced(evaluate("cross_entropy", operands, axis, False, wide)[0], shares, reduction)]


def _place_for_gradient(saved: Saved, x: Tensor, dy: Tensor) -> Tensor | None:
    """The saved logits, if `inplace_backward` lets their gradient take their place, and it can.

    The write bumps their version, so another layer that saved them raises instead of reading them.
    """
    if not saved.pop("overwrite", False) or not is_last_pass(x, dy) or torch.is_grad_enabled():
        return None
    base = torch_private.view_base.__get__(x)
    is_leaf = (x if base is None else base).is_leaf  # its `grad` would share its memory
    return None if is_leaf or overlaps_itself(x.shape, x.stride()) else x.detach()


def _slice_statistics(operands: Saved, results: Sequence[Slot], wanted: Names) -> Saved:
    """The forward pass merged the ranks' summaries. It took this rank's logits only for this."""
    unsummarised = {n: x for n, x in operands.items() if n not in (*SUMMARY, "entropies")}
    return unsummarised | {"peak": results[-2], "log_total": results[-1]}


def _slice_gradients(program: str, saved: Saved, wanted: Names) -> Gradients:
    """The program gives the gradient of the logits, and then any of the temperature."""
    if "x" in saved:
        saved["out"] = _place_for_gradient(saved, saved["x"], saved["dy"])
        return dict(zip(("x", "temperature"), evaluate(program, saved), strict=False))
    if is_differentiated():
        raise RuntimeError("a split vocabulary has no second derivatives")
    with_logits = ("x.hidden", *wanted) if wanted == ("temperature",) else wanted
    return gradients_in_chunks(program, gathered(saved), with_logits)


def _slice_loss(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    return _slice_gradients("slice_loss_backward", saved | {"dy": dy}, wanted)


def _slice_log_probs(call: Call, saved: Saved, dys: Sequence[Any], wanted: Names) -> Gradients:
    if len(dys) > 1 and dys[1] is not None:
        saved |= {"entropy": saved["statistic 0"], "entropy_dy": dys[1]}
    saved = {name: x for name, x in saved.items() if not name.startswith("statistic")}
    saved["dy"] = 0.0 if dys[0] is None else dys[0]
    switch = " with_temperature" if "temperature" in wanted else ""
    return _slice_gradients("slice_log_probs_backward" + switch, saved, wanted)


def _slice_share(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    """Every rank has this tensor, and its own classes' share of the gradient."""
    needs_real(dy)
    group = call.words[0].removeprefix("group=")
    return {"x": sum_over_ranks(dy.to(row_type(dy)), group).to(dy.dtype)}


def _result(operands: Saved, results: Sequence[Slot], wanted: Names) -> Saved:
    return {"y": results[0]}


def _slice_log_softmax(call: Call, saved: Saved, dy: Tensor, wanted: Names) -> Gradients:
    """The program's first word names the process group."""
    needs_real(dy)
    return {"x": slice_log_softmax_backward(dy, saved["y"], call.words[0].removeprefix("group="))}


WRITTEN |= {
    "softmax": Written(_softmax, _result_for_x),
    "log_softmax": Written(_softmax, _result_for_x),
    "logsumexp": Written(_logsumexp),
    "dropout": Written(_dropout, _all_but_x, is_linear=True),
    "softmax_dropout": Written(_softmax_dropout, from_formulas=_softmax_then_dropout),
    "loss": Written(_loss, _statistics, with_saving, from_formulas=_loss_from_formulas),
    "slice_loss": Written(_slice_loss, _slice_statistics),
    "slice_log_probs": Written(
        _slice_log_probs, _slice_statistics, results=lambda call: 1 + ("entropies" in call.names)
    ),
    "slice_share": Written(_slice_share, _all_but_x),
    "slice_log_softmax": Written(_slice_log_softmax, _result),
}
