"""Any program on logits that are a matrix product, which is made a chunk of tokens at a time.

    forward    product -> the program
    backward   product -> the program's gradient, over the logits -> two products

A mean or a sum of the loss does all of the second line in the forward pass, and so takes three
products and not four. Each of these is one more program of `evaluate`, whose text is `head` and
then the text of the program inside. Its operands are the parts that `spread` gives. In eager
mode there is also `x.buffer`, where the forward pass leaves a chunk of `x` for the backward pass.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..formulas.loss import cross_entropy
from ..ops.arguments import floats
from ..ops.dispatch import launched
from ..ops.loss import prepare, run_step
from ._autograd import (
    WRITTEN,
    Gradients,
    Saved,
    Written,
    evaluate,
    gradient_program,
    gradients_from_formulas,
    saving_call,
    with_saving,
)
from ._chunks import Work, chunks_of, empty_logits, products_of
from ._loss import may_overwrite
from ._operands import as_operand
from ._operators import is_differentiated, is_direct, is_last_pass, row_type
from ._products import CASTS, Product, gathered, owners_of, spread
from ._programs import (
    WHOLE,
    Call,
    Names,
    Operands,
    Steps,
    call_of,
    empty_results,
    is_row_of,
    prepared_loss,
    program_of,
)


def in_chunks(program: str, operands: Operands, *options: Any) -> Sequence[Tensor]:
    """`evaluate` on the last axis, where some rows are products with the same tokens."""
    if not program.startswith("loss "):
        return evaluate("head " + program, _with_buffers(operands), -1, *options)
    logits, cap = operands["logits"], operands.get("softcap")
    size = logits.steps[-1][1] if logits.steps else 0
    is_capped = size > 0 and logits.steps[-3:] == (("div", size), ("tanh", 0), ("mul", size))
    # The loss's own cap takes no pass over the logits. But it would leave a bias of -inf as it is.
    if is_capped and cap is None and logits.bias is None:
        logits, cap = logits.with_steps(logits.steps[:-3]), size
    # In float16, a gradient that is made before its loss scale is known would underflow.
    types = logits.hidden.dtype, *(CASTS.get(name) for name, _ in logits.steps)
    operands = {**operands, "logits": logits, "softcap": cap}
    if program == "loss none" or torch.float16 in types:
        return evaluate(f"head_{program}", _with_buffers(operands))
    return evaluate(f"head_{program} early", spread(operands))


def _with_buffers(operands: Operands) -> Operands:
    """`spread`, with the memory of a chunk where the backward pass may then write over it."""
    parts, products = spread(operands), products_of(operands)
    is_learned = any(x.requires_grad for x in products.values())
    if is_learned and may_overwrite() and is_direct(x.hidden for x in products.values()):
        tokens = chunks_of(products)[0].stop
        plain = {name: x for name, x in products.items() if not x.steps}
        parts |= {f"{name}.buffer": empty_logits(x, tokens) for name, x in plain.items()}
    return parts


def gradients_in_chunks(
    program: str, operands: Operands, wanted: Names, *options: Any
) -> Gradients:
    """Those of the `wanted` parts, from a program that gives the gradient of each one's owner."""
    text = f"head_backward {','.join(wanted)} {_nested(program)}"
    return dict(zip(wanted, evaluate(text, spread(operands), -1, *options), strict=True))


def _nested(text: str) -> str:
    """A text as part of another, whose own bars come after it."""
    return text.replace("|", "\t")


def _inner(call: Call, skipped: int = 0) -> Call:
    text = " ".join(call.words[skipped:]).replace("\t", "|")
    return call_of(text, owners_of(call.names), *call.options)


def _with_placeholders(operands: Operands) -> dict[str, Any]:
    return {n: x.placeholder() if isinstance(x, Product) else x for n, x in operands.items()}


# Any program.


def _run(call: Call, given: Operands) -> list[Tensor]:
    work, inner, pieces = Work(given), _inner(call), []
    for rows, operands in work.each(inner):
        if inner.name == "sample" and not getattr(operands["seed"], "ndim", 0):  # all rows share it
            operands["first_row"] = rows.start
        pieces.append(evaluate(inner.text, operands, *call.options))
    return [work.joined(each) for each in zip(*reversed(pieces), strict=True)]


def _empty(call: Call, given: Operands) -> list[Tensor]:
    return empty_results(_inner(call), list(_with_placeholders(gathered(given)).values()))


def _run_backward(call: Call, given: Operands) -> list[Tensor]:
    work, inner = Work(given, _wanted(call)), _inner(call, 1)
    owners = owners_of(work.wanted)
    others = [name for name in owners if name not in work.layers]
    likes = {name: work.aligned(given[name], is_row_of(inner.text, name)) for name in others}
    totals: dict[str, Tensor] = {}
    for rows, operands in work.each(inner):
        if owners[0] in work.layers:
            operands["out"] = operands[owners[0]]
        found = dict(zip(owners, evaluate(inner.text, operands, *call.options), strict=True))
        for name in owners:
            if name in work.layers:
                work.layers[name].take_gradient(rows, found.pop(name))
            elif prod(likes[name].shape[:-1]) == 1:  # all tokens share it
                totals[name] = found.pop(name).to(row_type(given[name])) + totals.get(name, 0)
            else:
                if name not in totals:
                    totals[name] = found[name].new_empty(work.tokens, *found[name].shape[1:])
                totals[name][rows] = found.pop(name)
    for name, like in likes.items():
        if prod(like.shape[:-1]) != 1:
            totals[name] = totals[name].view(*work.lead, like.shape[-1]).sum_to_size(like.shape)
        totals[name] = totals[name].to(like.dtype).reshape(given[name].shape)
    return [totals[name] if name in likes else work.gradient(name) for name in work.wanted]


def _wanted(call: Call) -> Names:
    """The parts whose gradients a program gives. Only a loss does so in the forward pass."""
    if call.name != "head_loss":
        return tuple(call.words[0].split(","))
    return tuple(call.text.rpartition(" ")[2].split(",")) if call.saves else ()


def _empty_gradients(call: Call, given: Operands) -> list[Tensor]:
    return [given[name].new_empty(given[name].shape) for name in _wanted(call)]


def _count(call: Call) -> int:
    inner = _inner(call)
    program = program_of(inner.text)
    return len(program.graph.results) - program.saved


def _saving_inner(call: Call, wanted: Names) -> str:
    return "head " + _nested(saving_call(_inner(call), owners_of(wanted))[0].text)


def _backward(call: Call, saved: Saved, dys: Sequence[Any], wanted: Names) -> Gradients:
    if is_differentiated():
        return gradients_from_formulas(call, saved, dys, wanted)
    program, operands = gradient_program(_inner(call), gathered(saved), dys, owners_of(wanted))
    operands = {**operands, **_buffers(saved, dys)}
    return gradients_in_chunks(program, operands, wanted, *call.options[1:])


def _buffers(saved: Operands, dys: Sequence[Any]) -> Operands:
    """Each, or None in its place if another backward pass may need what it holds."""
    is_last = is_last_pass(*dys)
    return {name: x if is_last else None for name, x in saved.items() if name.endswith(".buffer")}


def _unfused(call: Call, given: Operands) -> Sequence[Tensor]:
    """The same results with all of autograd, from the whole logits."""
    program = "loss " + call.words[0] if call.name == "head_loss" else _inner(call).text
    operands = gathered({name: given[name] for name in call.names})
    operands = {n: x.whole() if isinstance(x, Product) else x for n, x in operands.items()}
    return evaluate(program.partition("|")[0], operands, *call.options)


# The loss, whose mean and class weights look at the labels of all the chunks.


def _losses(call: Call, given: Operands) -> list[Tensor]:
    """The loss, unless this is a backward pass; and any gradients, for a `dy` of 1 by default."""
    is_forward, wanted = call.name == "head_loss", _wanted(call)
    work, reduction = Work(given, wanted), call.words[0 if is_forward else 1]
    whole = _with_placeholders(work.operands)
    layer, like = work.layers["logits"], whole["logits"]
    loss = prepared_loss(call_of("loss " + reduction, (), *call.options), whole)
    share = loss.share
    if reduction == "mean" and share is None:
        share = _share(like, loss.values["labels"], loss.values["ignored"])
    numbers = loss.values | ({"weight": share, "grad_scale": given.get("dy")} if wanted else {})
    values = {name: work.cutter(as_operand(name, x), False) for name, x in numbers.items()}
    targets = work.cutter(given["labels"] if "targets" in loss.inputs else None, True)
    losses = like.new_empty(work.lead, dtype=row_type(like))
    table, flat = loss.inputs.get("class_weight"), losses.view(-1)
    for rows in work.chunks:
        logits, cut = work.logits("logits", rows), {n: each(rows) for n, each in values.items()}
        _chunk_loss(flat[rows], bool(wanted), (logits, targets(rows), table and table.array), **cut)
        if wanted:
            layer.take_gradient(rows, logits)
        del logits  # before the next are made
    if is_forward and reduction != "none":
        (losses,) = evaluate("total", {"x": losses, "weight": share}, None)
    gradients = [work.gradient(name) for name in wanted]
    return [losses, *gradients] if is_forward else gradients


@launched()
def _share(logits: Any, labels: Any, ignored: int) -> Any:
    """That of each token in a mean over the labels that are not ignored."""
    return prepare(logits, labels, -1, None, ignored, 0.0, None, 0.0, "mean").counted().share


@launched("with_gradient")
def _chunk_loss(out: Any, with_gradient: bool, rows: Any, **values: Any) -> tuple[()]:
    """Write each token's loss to `out`, and any gradient over the first of the `rows`."""
    pairs = zip(("x", "targets", "class_weight"), rows, strict=True)
    inputs = {name: floats(name, each) for name, each in pairs if each is not None}
    switches, outs = (["with_gradient"], (rows[0], out)) if with_gradient else ([], out)
    run_step(cross_entropy, inputs, values, -1, switches, out=outs)
    return ()


def _empty_loss(call: Call, given: Operands) -> list[Tensor]:
    x = gathered(given)["logits"].placeholder()
    loss = x.new_empty(x.shape[:-1] if call.words[0] == "none" else (), dtype=row_type(x))
    return [loss, *_empty_gradients(call, given)]


def _saving_gradients(call: Call, wanted: Names) -> str:
    is_early = "early" in call.words and owners_of(wanted) == ("logits",)
    return with_saving(call, wanted) if is_early else call.text


def _loss_backward(call: Call, saved: Saved, dys: Sequence[Any], wanted: Names) -> Any:
    if owners_of(wanted) != ("logits",) or is_differentiated():
        return gradients_from_formulas(call, saved, dys, wanted)
    if call.saves:
        made = (saved[f"statistic {place}"] for place in range(len(wanted)))
        return {name: _scaled(x, dys[0]) for name, x in zip(wanted, made, strict=True)}
    text = f"head_loss_backward {','.join(wanted)} {call.words[0]}"
    found = evaluate(text, {**saved, **_buffers(saved, dys), "dy": dys[0]})
    return dict(zip(wanted, found, strict=True))


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """In place, where nothing reads it again. The factor is not rounded to 16 bits."""
    out = gradient if is_last_pass(gradient, factor) else None
    return evaluate("scaled", {"x": gradient, "factor": factor, "out": out}, None)[0]


WHOLE |= {
    "head": Steps(_run, _empty),
    "head_backward": Steps(_run_backward, _empty_gradients),
    "head_loss": Steps(_losses, _empty_loss),
    "head_loss_backward": Steps(_losses, _empty_gradients),
}
WRITTEN |= {
    "head": Written(_backward, saving=_saving_inner, results=_count, from_formulas=_unfused),
    "head_loss": Written(
        _loss_backward, saving=_saving_gradients, results=lambda _: 1, from_formulas=_unfused
    ),
}
