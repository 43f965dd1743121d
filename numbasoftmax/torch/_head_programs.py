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

from .. import torch_private
from ..formulas.loss import cross_entropy, label_weight
from ..ops.arguments import floats, take
from ..ops.dispatch import launched
from ..ops.loss import run_step
from ..ops.partial import compute_type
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
from ._chunks import Work, chunks_of, empty_logits, is_row_of, products_of
from ._loss import may_overwrite
from ._operands import as_operand
from ._operators import is_differentiated, is_direct, needs_real, row_type
from ._products import CASTS, Product, gathered, owners_of, spread
from ._programs import (
    WHOLE,
    Call,
    Names,
    Operands,
    Steps,
    call_of,
    empty_results,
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
    likes = {n: work.aligned(given[n], is_row_of(inner, n)) for n in owners if n not in work.layers}
    totals: dict[str, Tensor] = {}  # for the operands that are no products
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
    return tuple(call.words[0].split(","))


def _empty_gradients(given: Operands, wanted: Names) -> list[Tensor]:
    return [given[name].new_empty(given[name].shape) for name in wanted]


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
    return gradients_in_chunks(
        program, {**operands, **_buffers(saved, dys)}, wanted, *call.options[1:]
    )


def _buffers(saved: Operands, dys: Sequence[Any]) -> Operands:
    """Each, or None in its place if another backward pass may need what it holds."""
    needs_real(*dys)
    is_last = not torch_private.keeps_graph() and is_direct(dy for dy in dys if dy is not None)
    return {name: x if is_last else None for name, x in saved.items() if name.endswith(".buffer")}


def _unfused(call: Call, given: Operands) -> Sequence[Tensor]:
    """The same results with all of autograd, from the whole logits."""
    program = "loss " + call.words[0] if call.name == "head_loss" else _inner(call).text
    operands = gathered({name: given[name] for name in call.names})
    operands = {n: x.whole() if isinstance(x, Product) else x for n, x in operands.items()}
    return evaluate(program.partition("|")[0], operands, *call.options)


# The loss, whose mean and class weights look at the labels of all the chunks.


def _losses(call: Call, given: Operands, reduction: str, wanted: Names) -> list[Tensor]:
    """The loss, and the gradients of the `wanted` parts for a `dy` that is 1 by default."""
    work = Work(given, wanted)
    whole = _with_placeholders(work.operands)
    layer, like = work.layers["logits"], whole["logits"]
    loss = prepared_loss(call_of("loss " + reduction, (), *call.options), whole)
    share = loss.share
    if reduction == "mean" and share is None:
        share = _share(
            loss.values["labels"], loss.values["ignored"], compute_type(loss.inputs["x"])
        )
    values = {name: work.cutter(as_operand(name, x), False) for name, x in loss.values.items()}
    scale = work.cutter(given.get("dy"), False)
    targets = work.cutter(given["labels"] if "targets" in loss.inputs else None, True)
    losses = like.new_empty(work.lead, dtype=row_type(like))
    table, flat = loss.inputs.get("class_weight"), losses.view(-1)
    for rows in work.chunks:
        logits, cut = work.logits("logits", rows), {n: each(rows) for n, each in values.items()}
        operands = logits, targets(rows), table and table.array, share, scale(rows)
        _chunk_loss(flat[rows], bool(wanted), *operands, **cut)
        if wanted:
            layer.take_gradient(rows, logits)
        del logits, operands  # before the next are made
    if reduction != "none":
        (losses,) = evaluate("total", {"x": losses, "weight": share}, None)
    return [losses, *map(work.gradient, wanted)]


@launched()
def _share(labels: Any, ignored: int, dtype: str) -> Any:
    """That of each token in a mean over the labels that are not ignored."""
    inputs = {"labels": take("labels", labels)}
    return run_step(label_weight, inputs, {"ignored": ignored}, None, row_dtype=dtype)[0]


@launched("with_gradient")
def _chunk_loss(
    out: Any,
    with_gradient: bool,
    x: Any,
    targets: Any,
    table: Any,
    share: Any,
    scale: Any,
    **values: Any,
) -> tuple[()]:
    """Write each token's loss to `out`, and any gradient over `x`."""
    rows = {"x": x, "targets": targets, "class_weight": table}
    inputs = {name: floats(name, each) for name, each in rows.items() if each is not None}
    if with_gradient:
        values |= {"weight": share, "grad_scale": scale}
    switches, outs = (["with_gradient"], (x, out)) if with_gradient else ([], out)
    run_step(cross_entropy, inputs, values, -1, switches, out=outs)
    return ()


def _early_parts(call: Call) -> Names:
    return tuple(call.text.rpartition(" ")[2].split(",")) if call.saves else ()


def _empty_loss(call: Call, given: Operands) -> list[Tensor]:
    x = gathered(given)["logits"].placeholder()
    loss = x.new_empty(x.shape[:-1] if call.words[0] == "none" else (), dtype=row_type(x))
    return [loss, *_empty_gradients(given, _early_parts(call))]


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
    return dict(
        zip(wanted, evaluate(text, {**saved, **_buffers(saved, dys), "dy": dys[0]}), strict=True)
    )


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """In place, where nothing reads it again. The factor is not rounded to 16 bits."""
    needs_real(gradient)
    in_place = is_direct((gradient, factor)) and not torch_private.keeps_graph()
    operands = {"x": gradient, "factor": factor, "out": gradient if in_place else None}
    return evaluate("scaled", operands, None)[0]


WHOLE |= {
    "head": Steps(_run, _empty),
    "head_backward": Steps(_run_backward, lambda c, given: _empty_gradients(given, _wanted(c))),
    "head_loss": Steps(
        lambda c, given: _losses(c, given, c.words[0], _early_parts(c)), _empty_loss
    ),
    "head_loss_backward": Steps(
        lambda c, given: _losses(c, given, c.words[1], _wanted(c))[1:],
        lambda c, given: _empty_gradients(given, _wanted(c)),
    ),
}
WRITTEN |= {
    "head": Written(_backward, saving=_saving_inner, results=_count, from_formulas=_unfused),
    "head_loss": Written(
        _loss_backward, saving=_saving_gradients, results=lambda _: 1, from_formulas=_unfused
    ),
}
