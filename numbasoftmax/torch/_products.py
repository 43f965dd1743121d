"""Any program on logits that are a matrix product, which is made a chunk of tokens at a time.

    forward    product -> the program
    backward   product -> the program's gradient, over the logits -> two products

A mean or a sum of the loss does all of the second line in the forward pass, and so takes three
products and not four. Each of these is one more program of `evaluate`, whose text is `head` and
then the text of the program inside. The parts of a product `x` are its operands `x.hidden`,
`x.weight` and `x.bias`, and then one number for each step, such as `x.0.div`. In eager mode
there is also `x.buffer`, in which the forward pass leaves one chunk for the backward pass.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..formulas.loss import cross_entropy
from ..ops.arguments import floats
from ..ops.dispatch import launched
from ..ops.loss import run_step
from ._autograd import (
    WRITTEN,
    Gradients,
    Written,
    _saving,
    as_operand,
    evaluate,
    gradient_program,
    with_saving,
)
from ._loss import may_overwrite
from ._operators import is_differentiated, is_direct, needs_real, row_type
from ._programs import (
    WHOLE,
    Call,
    Names,
    Operands,
    Steps,
    _prepared,
    call_of,
    empty_results,
    program_of,
)

CHUNKS = 4  # of the tokens. With more, a 16-bit total of the weight's gradient would lose digits
LONG_CHUNK = 2048  # tokens, at which a product takes far longer than reading its weight
SHORT_CHUNK = 256  # tokens, below which reading the weight takes longer than the product
PARTS = "hidden", "weight", "bias"
CASTS = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
CURVES = "tanh", "pow"  # the steps whose gradient needs their input

Step = tuple[str, float]  # "add", "mul", "div", a curve or a cast; and its number, or 0


@dataclass(frozen=True, eq=False)
class Product:
    """`F.linear` of a layer's tensors, and then some steps on each element."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    steps: tuple[Step, ...] = ()

    @property
    def layer(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.hidden, self.weight, self.bias

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.weight.shape[0])

    @property
    def dtype(self) -> torch.dtype:
        casts = [CASTS[name] for name, _ in self.steps if name in CASTS]
        return casts[-1] if casts else self.hidden.dtype

    @property
    def requires_grad(self) -> bool:
        return any(x is not None and x.requires_grad for x in self.layer)

    def detach(self) -> "Product":
        bias = None if self.bias is None else self.bias.detach()
        return Product(self.hidden.detach(), self.weight.detach(), bias, self.steps)

    def with_hidden(self, hidden: Tensor) -> "Product":
        return Product(hidden, self.weight, self.bias, self.steps)

    def with_steps(self, steps: Sequence[Step]) -> "Product":
        return Product(self.hidden, self.weight, self.bias, tuple(steps))

    def whole(self) -> Tensor:
        """All the logits, with all of autograd."""
        with torch.autocast("cuda" if self.hidden.is_cuda else "cpu", enabled=False):
            x = torch.nn.functional.linear(self.hidden, self.weight, self.bias)
            for name, number in self.steps:
                x = _after_step(x, name, number)
        return x


def _after_step(x: Tensor, name: str, number: float) -> Tensor:
    if name in CASTS:
        return x.to(CASTS[name])
    return getattr(x, name)() if name.startswith("tanh") else getattr(x, name)(number)


def spread(operands: Operands) -> dict[str, Any]:
    """With the parts of each product in its place."""
    parts: dict[str, Any] = {}
    for name, x in operands.items():
        if isinstance(x, Product):
            parts |= {f"{name}.{part}": each for part, each in zip(PARTS, x.layer, strict=True)}
            parts |= {f"{name}.{k}.{step[0]}": step[1] for k, step in enumerate(x.steps)}
    return parts | {name: x for name, x in operands.items() if not isinstance(x, Product)}


def gathered(parts: Operands) -> dict[str, Any]:
    """The reverse of `spread`."""
    operands = {}
    for name in _owners(parts):
        own = {key.partition(".")[2]: x for key, x in parts.items() if key.startswith(name + ".")}
        keys = sorted((key.split(".") for key in own if "." in key), key=lambda k: int(k[0]))
        steps = tuple((step, own[f"{place}.{step}"]) for place, step in keys)
        if own:
            operands[name] = Product(own["hidden"], own["weight"], own.get("bias"), steps)
        else:
            operands[name] = parts[name]
    return operands


def _owners(names: Any) -> Names:
    """The operands of the program inside, of which these names are parts."""
    return tuple(dict.fromkeys(name.partition(".")[0] for name in names))


def constant(function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)`, which the compiler runs and does not trace."""
    if not torch.compiler.is_dynamo_compiling():
        return function(argument)
    from ._compiling import call_while_tracing

    return call_while_tracing(function, argument)


def rows_of(program: str) -> tuple[Names, str]:
    """The names of a program's rows, and the widest that it gives: numbers, short rows or rows."""
    return constant(_rows_of, program)


def _rows_of(program: str) -> tuple[Names, str]:
    name = program.partition(" ")[0]
    if name in WHOLE:
        return (("logits",), "numbers") if name in ("loss", "sample") else (("x",), "rows")
    graph = program_of(program).graph
    if not graph.has_short_rows:
        return graph.inputs, "rows" if graph.rows else "numbers"
    is_wide = any(graph.widths[name] in graph.masked_widths for name in graph.rows)
    return graph.inputs, "rows" if is_wide else "short rows" if graph.rows else "numbers"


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
    parts, products = spread(operands), _products_of(operands)
    is_learned = any(x.requires_grad for x in products.values())
    if is_learned and may_overwrite() and is_direct(x.hidden for x in products.values()):
        tokens = _chunks(products)[0].stop
        plain = {name: x for name, x in products.items() if not x.steps}
        parts |= {f"{name}.buffer": _empty_logits(x, tokens) for name, x in plain.items()}
    return parts


def _products_of(operands: Operands) -> dict[str, Product]:
    return {name: x for name, x in operands.items() if isinstance(x, Product)}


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
    return call_of(text, _owners(call.names), *call.options)


# The products of one call, and its other operands, chunk by chunk.


class _Layer:
    """Makes a product's logits for some tokens, and adds up what their gradient gives its parts."""

    def __init__(
        self, product: Product, learned: Sequence[str], chunks: Sequence[slice], buffer: Any
    ) -> None:
        hidden, weight = product.hidden, product.weight
        self.product, self.wide = product, row_type(hidden)
        self.hidden = hidden.reshape(prod(hidden.shape[:-1]), hidden.shape[-1])
        self.step_inputs: list[Any] = []
        # The quick products need sizes that are multiples of 8, so the last few classes go apart.
        classes, most = len(weight), len(weight) // 8 * 8
        self.widths = [most, classes - most] if 0 < most < classes else [classes]
        self.weights = weight.split(self.widths)
        self.biases = [None] * 2 if product.bias is None else product.bias.split(self.widths)
        self.buffer = _empty_logits(product, chunks[0].stop) if buffer is None else buffer
        self.columns = self.buffer.split(self.widths, 1)
        shapes = {"hidden": self.hidden.shape, "weight": weight.shape, "bias": (classes,)}
        types = {"weight": self.wide if len(chunks) > CHUNKS else None, "bias": self.wide}
        self.totals = {n: hidden.new_empty(shapes[n], dtype=types.get(n)) for n in learned}

    def logits(self, rows: slice, is_kept: bool = False) -> Tensor:
        hidden, x = self.hidden[rows], self.buffer
        is_full = len(x) == len(hidden)  # the last chunk may be shorter
        for weight, bias, columns in zip(self.weights, self.biases, self.columns, strict=False):
            out = columns if is_full else columns[: len(hidden)]
            if bias is not None and not is_kept:
                torch.addmm(bias, hidden, weight.T, out=out)
            elif not is_kept:
                torch.mm(hidden, weight.T, out=out)
        x = x if is_full else x[: len(hidden)]
        for name, number in self.product.steps:
            if self.totals:
                self.step_inputs.append(x if name in CURVES else x.dtype)
            if name in CASTS or (name in CURVES and self.totals):
                x = _empty_logits(self.product, len(x), CASTS.get(name, x.dtype)).copy_(x)
            if name not in CASTS:
                _after_step(x, name + "_", number)
        return x

    def take_gradient(self, rows: slice, dx: Tensor) -> None:
        """That of the last `logits`. It may be overwritten."""
        for name, number in reversed(self.product.steps):
            before = self.step_inputs.pop()
            if name == "tanh":
                torch.ops.aten.tanh_backward(dx, before.tanh_(), grad_input=dx)
            elif name == "pow":
                dx.mul_(before.pow_(number - 1).mul_(number))
            elif name in CASTS:
                dx = _empty_logits(self.product, len(dx), before).copy_(dx)
            elif name != "add":
                _after_step(dx, name + "_", number)
        totals, parts = self.totals, dx.split(self.widths, 1)
        if "hidden" in totals:
            total = totals["hidden"][rows]
            for place in reversed(range(len(parts))):  # the large sum is rounded once, at the end
                _add_product(total, parts[place], self.weights[place], place == len(parts) - 1)
        if "weight" in totals:
            hidden = self.hidden[rows]
            for total, part in zip(totals["weight"].split(self.widths), parts, strict=True):
                _add_product(total, part.T, hidden, not rows.start)
        if "bias" in totals:
            (sums,) = evaluate("total", {"x": dx}, 0)
            totals["bias"] = totals["bias"] + sums if rows.start else sums

    def gradient(self, part: str) -> Tensor:
        like = getattr(self.product, part)
        return self.totals.pop(part).to(like.dtype).view(like.shape)


def _empty_logits(product: Product, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each row starts on a line of the cache, which the quick products need too."""
    classes = product.weight.shape[0]
    return product.hidden.new_empty(tokens, _rounded_up(classes, 64), dtype=dtype)[:, :classes]


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """`total` may be float32 beside 16-bit factors. Before the `first` product it holds nothing."""
    if total.dtype == left.dtype:
        torch.addmm(total, left, right, beta=int(not first), out=total)
    elif total.is_cuda:
        torch.addmm(total, left, right, torch.float32, beta=int(not first), out=total)
    else:  # the CPU has no such product, so the factors are widened, a little at a time
        for part in _pieces(len(right), 256):
            is_first = first and not part.start
            _add_product(total, left[:, part].float(), right[part].float(), is_first)


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _pieces(size: int, step: int) -> list[slice]:
    """There is one even of nothing, so that results get their shapes."""
    return [slice(start, min(start + step, size)) for start in range(0, max(size, 1), step)]


def _chunks(products: dict[str, Product]) -> list[slice]:
    """The same in both passes, since a product of another shape may round differently."""
    tokens = prod(next(iter(products.values())).shape[:-1])
    return _pieces(tokens, min(map(_chunk_length, products.values())))


def _chunk_length(product: Product) -> int:
    hidden, tokens = product.hidden, prod(product.shape[:-1])
    features, size = hidden.shape[-1], hidden.element_size()
    copies = 1 + sum(name in CURVES for name, _ in product.steps)
    copies *= 1 + sum(-(-CASTS[n].itemsize // size) for n, _ in product.steps if n in CASTS)
    long = -(-tokens // CHUNKS)
    short = min(-(-long // copies), LONG_CHUNK)
    # Short chunks need a float32 total, which is as large as twice `features` tokens' logits.
    total = 0 if hidden.dtype == row_type(hidden) else 2 * features
    length = short if copies * short + total < copies * long else long
    length = max(length, min(SHORT_CHUNK, features // CHUNKS), 1)
    return _rounded_up(length, 8) if length > SHORT_CHUNK else length


class _Work:
    """A call's operands, with their tokens on one axis."""

    def __init__(self, parts: Operands, wanted: Names = ()) -> None:
        needs_real(*parts.values())
        self.operands, self.wanted = gathered(parts), wanted
        products = _products_of(self.operands)
        self.lead = next(iter(products.values())).shape[:-1]
        self.tokens, chunks = prod(self.lead), _chunks(products)
        self.layers = {}
        for name, x in products.items():
            learned = [part for part in PARTS if f"{name}.{part}" in wanted]
            self.layers[name] = _Layer(x, learned, chunks, parts.get(f"{name}.buffer"))
        # The forward pass ends with the chunk that the backward pass begins with.
        self.chunks = chunks if wanted else chunks[::-1]
        self.kept = [name for name in products if wanted and f"{name}.buffer" in parts]
        self.joined: dict[Any, Tensor] = {}

    def logits(self, name: str, rows: slice) -> Tensor:
        return self.layers[name].logits(rows, is_kept=name in self.kept and not rows.start)

    def aligned(self, x: Tensor, is_row: bool) -> Tensor:
        """With an axis for each of the tokens' axes, and one along the row."""
        if not is_row and x.shape == self.lead:
            return x[..., None]
        return x[(None,) * (len(self.lead) + 1 - x.ndim)]

    def cutter(self, x: Any, is_row: bool) -> Callable[[slice], Any]:
        """A function that gives the operand for some of the tokens."""
        if not isinstance(x, Tensor) or (self.lead and not x.ndim):
            return lambda _: x
        x = self.aligned(x, is_row)
        if prod(x.shape[:-1]) == 1 != self.tokens:
            return lambda _: x.reshape((1, -1) if is_row else ())
        x = x.expand(*self.lead, -1)
        if not is_row:
            return x.reshape(self.tokens).__getitem__
        try:
            return x.view(self.tokens, x.shape[-1]).__getitem__
        except RuntimeError:  # a copy of it all could be as large as the logits
            places = torch.unravel_index(torch.arange(self.tokens, device=x.device), self.lead)
            return lambda rows: x[tuple(each[rows] for each in places)]

    def each(self, inner: Call) -> Iterator[tuple[slice, dict[str, Any]]]:
        """Each chunk's tokens and operands. They are freed before the next are made."""
        cutters = {}
        for name, x in self.operands.items():
            if name == "lengths" and isinstance(x, Tensor):  # it has no axis along the row
                cutters[name] = self.cutter(x.expand(self.lead), False)
            elif name in self.layers:
                cutters[name] = partial(self.logits, name)
            else:
                cutters[name] = self.cutter(x, _is_row(inner, name))
        for rows in self.chunks:
            operands = {name: cut(rows) for name, cut in cutters.items()}
            yield rows, operands
            operands.clear()

    def join(self, key: Any, rows: slice, piece: Tensor) -> None:
        """Keep a result for these tokens."""
        if key not in self.joined:
            self.joined[key] = piece.new_empty((*self.lead, *piece.shape[1:]))
        self.joined[key].view(self.tokens, *piece.shape[1:])[rows] = piece

    def gradients(self) -> list[Tensor]:
        pairs = (name.partition(".") for name in self.wanted)
        return [self.layers[n].gradient(part) if part else self.joined[n] for n, _, part in pairs]


def _is_row(inner: Call, name: str) -> bool:
    return name in ("mask", *rows_of(inner.text)[0])


def _with_placeholders(parts: Operands) -> dict[str, Any]:
    """In place of each product, a tensor of its shape and type that takes no memory."""
    return {
        name: x.hidden.new_empty((), dtype=x.dtype).expand(x.shape) if isinstance(x, Product) else x
        for name, x in gathered(parts).items()
    }


# Any program.


def _run(call: Call, given: Operands) -> list[Tensor]:
    work, inner = _Work(given), _inner(call)
    for rows, operands in work.each(inner):
        if inner.name == "sample" and not getattr(operands["seed"], "ndim", 0):  # all rows share it
            operands["first_row"] = rows.start
        for place, result in enumerate(evaluate(inner.text, operands, *call.options)):
            work.join(place, rows, result)
    return list(work.joined.values())


def _empty(call: Call, given: Operands) -> list[Tensor]:
    return empty_results(_inner(call), list(_with_placeholders(given).values()))


def _run_backward(call: Call, given: Operands) -> list[Tensor]:
    work, inner = _Work(given, _wanted(call)), _inner(call, 1)
    owners = _owners(work.wanted)
    likes = {n: work.aligned(given[n], _is_row(inner, n)) for n in owners if n not in work.layers}
    sums: dict[str, Tensor] = {}
    for rows, operands in work.each(inner):
        if owners[0] in work.layers:
            operands["out"] = operands[owners[0]]
        found = dict(zip(owners, evaluate(inner.text, operands, *call.options), strict=True))
        for name in owners:
            if name in work.layers:
                work.layers[name].take_gradient(rows, found.pop(name))
            elif prod(likes[name].shape[:-1]) == 1:  # all tokens share it
                sums[name] = found.pop(name).to(row_type(given[name])) + sums.get(name, 0)
            else:
                work.join(name, rows, found.pop(name))
    for name, like in likes.items():
        total = sums.get(name)
        if total is None:
            total = work.joined[name].view(*work.lead, like.shape[-1]).sum_to_size(like.shape)
        work.joined[name] = total.to(like.dtype).reshape(given[name].shape)
    return work.gradients()


def _wanted(call: Call) -> Names:
    return tuple(call.words[0].split(","))


def _empty_gradients(given: Operands, wanted: Names) -> list[Tensor]:
    return [given[name].new_empty(given[name].shape) for name in wanted]


def _count(call: Call) -> int:
    inner = _inner(call)
    program = program_of(inner.text)
    return len(program.graph.results) - program.saved


def _saving_inner(call: Call, wanted: Names) -> str:
    return "head " + _nested(_saving(_inner(call), _owners(wanted))[0].text)


def _backward(call: Call, saved: dict[str, Any], dys: Sequence[Any], wanted: Names) -> Gradients:
    if is_differentiated():
        return _unfused_gradients(call, saved, dys, wanted)
    program, operands = gradient_program(_inner(call), gathered(saved), dys, _owners(wanted))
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


def _unfused_gradients(call: Call, saved: Operands, dys: Sequence[Any], wanted: Names) -> Gradients:
    used = [place for place, dy in enumerate(dys) if dy is not None]

    def results(learned: Operands) -> list[Tensor]:
        made = _unfused(call, {**saved, **learned})
        return [made[place] for place in used]

    needs_real(*dys)
    backward = torch.func.vjp(results, {name: saved[name] for name in wanted})[1]
    return backward([dys[place] for place in used])[0]


# The loss, whose mean and class weights look at the labels of all the chunks.


def _losses(call: Call, given: Operands, reduction: str, wanted: Names) -> list[Tensor]:
    """The loss, and the gradients of the `wanted` parts for a `dy` that is 1 by default."""
    work, whole = _Work(given, wanted), _with_placeholders(given)
    layer, like = work.layers["logits"], whole["logits"]
    loss = _prepared(call_of("loss " + reduction, (), *call.options), whole).counted()
    values = {name: work.cutter(as_operand(name, x), False) for name, x in loss.values.items()}
    scale = work.cutter(given.get("dy"), False)
    targets = work.cutter(given["labels"] if "targets" in loss.inputs else None, True)
    losses = like.new_empty(work.lead, dtype=row_type(like))
    table, flat = loss.inputs.get("class_weight"), losses.view(-1)
    for rows in work.chunks:
        logits, cut = work.logits("logits", rows), {n: each(rows) for n, each in values.items()}
        operands = logits, targets(rows), table and table.array, loss.share, scale(rows)
        _chunk_loss(flat[rows], bool(wanted), *operands, **cut)
        if wanted:
            layer.take_gradient(rows, logits)
        del logits, operands  # before the next are made
    return [loss.reduced(losses)[0], *work.gradients()]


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
    x = _with_placeholders(given)["logits"]
    loss = x.new_empty(x.shape[:-1] if call.words[0] == "none" else (), dtype=row_type(x))
    return [loss, *_empty_gradients(given, _early_parts(call))]


def _saving_gradients(call: Call, wanted: Names) -> str:
    is_early = "early" in call.words and _owners(wanted) == ("logits",)
    return with_saving(call, wanted) if is_early else call.text


def _loss_backward(call: Call, saved: dict[str, Any], dys: Sequence[Any], wanted: Names) -> Any:
    if _owners(wanted) != ("logits",) or is_differentiated():
        return _unfused_gradients(call, saved, dys, wanted)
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
    "head": Written(lambda x, *_: x, _backward, _saving_inner, _count, from_formulas=_unfused),
    "head_loss": Written(
        lambda x, *_: x, _loss_backward, _saving_gradients, lambda _: 1, from_formulas=_unfused
    ),
}
