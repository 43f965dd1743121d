"""A call's tokens in chunks: the matrix products of each, and its part of the other operands."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from ._autograd import evaluate
from ._operators import needs_real, row_type
from ._products import CASTS, CURVES, PARTS, Product, after_step, gathered
from ._programs import Call, Names, Operands, is_row_of

CHUNKS = 4  # of the tokens. With more, a 16-bit total of the weight's gradient would lose digits
LONG_CHUNK = 2048  # tokens, at which a product takes far longer than reading its weight
SHORT_CHUNK = 256  # tokens, below which reading the weight takes longer than the product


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
        self.weights = self.split(weight)
        self.transposed = [each.t() for each in self.weights]
        self.biases = [None] * 2 if product.bias is None else self.split(product.bias)
        self.buffer = empty_logits(product, chunks[0].stop) if buffer is None else buffer
        self.columns = self.split(self.buffer, 1)
        shapes = {"hidden": self.hidden.shape, "weight": weight.shape, "bias": (classes,)}
        types = {"weight": self.wide if len(chunks) > CHUNKS else None, "bias": self.wide}
        self.totals = {n: hidden.new_empty(shapes[n], dtype=types.get(n)) for n in learned}

    def split(self, x: Tensor, dim: int = 0) -> Sequence[Tensor]:
        return x.split_with_sizes(self.widths, dim) if len(self.widths) > 1 else [x]

    def logits(self, rows: slice, is_kept: bool = False) -> Tensor:
        hidden, x = self.hidden[rows], self.buffer
        is_full = len(x) == len(hidden)  # the last chunk may be shorter
        for weight, bias, columns in zip(self.transposed, self.biases, self.columns, strict=False):
            out = columns if is_full else columns[: len(hidden)]
            if bias is not None and not is_kept:
                torch.addmm(bias, hidden, weight, out=out)
            elif not is_kept:
                torch.mm(hidden, weight, out=out)
        x = x if is_full else x[: len(hidden)]
        for name, number in self.product.steps:
            if self.totals:
                self.step_inputs.append(x if name in CURVES else x.dtype)
            if name in CASTS or (name in CURVES and self.totals):
                x = empty_logits(self.product, len(x), CASTS.get(name, x.dtype)).copy_(x)
            if name not in CASTS:
                after_step(x, name + "_", number)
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
                dx = empty_logits(self.product, len(dx), before).copy_(dx)
            elif name != "add":
                after_step(dx, name + "_", number)
        if dx.stride(0) % 8:  # only one head's gradient is written over its logits
            dx = self.buffer[: len(dx)].copy_(dx)
        totals, parts = self.totals, self.split(dx, 1)
        if "hidden" in totals:
            total = totals["hidden"][rows]
            for place in reversed(range(len(parts))):  # the large sum is rounded once, at the end
                _add_product(total, parts[place], self.weights[place], place == len(parts) - 1)
        if "weight" in totals:
            hidden = self.hidden[rows]
            for total, part in zip(self.split(totals["weight"]), parts, strict=True):
                _add_product(total, part.t(), hidden, not rows.start)
        if "bias" in totals:
            (sums,) = evaluate("total", {"x": dx}, 0)
            totals["bias"] = totals["bias"] + sums if rows.start else sums


def empty_logits(product: Product, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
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


def products_of(operands: Operands) -> dict[str, Product]:
    return {name: x for name, x in operands.items() if isinstance(x, Product)}


def chunks_of(products: dict[str, Product]) -> list[slice]:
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


class Work:
    """A call's operands, with their tokens on one axis."""

    def __init__(self, parts: Operands, wanted: Names = ()) -> None:
        needs_real(*parts.values())
        self.operands, self.wanted = gathered(parts), wanted
        products = products_of(self.operands)
        self.lead = next(iter(products.values())).shape[:-1]
        self.tokens, chunks = prod(self.lead), chunks_of(products)
        self.layers = {}
        for name, x in products.items():
            learned = [part for part in PARTS if f"{name}.{part}" in wanted]
            self.layers[name] = _Layer(x, learned, chunks, parts.get(f"{name}.buffer"))
        # The forward pass ends with the chunk that the backward pass begins with.
        self.chunks = chunks if wanted else chunks[::-1]
        self.kept = [name for name in products if wanted and f"{name}.buffer" in parts]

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
                cutters[name] = self.cutter(x, is_row_of(inner.text, name))
        for rows in self.chunks:
            operands = {name: cut(rows) for name, cut in cutters.items()}
            yield rows, operands
            operands.clear()

    def joined(self, pieces: Sequence[Tensor]) -> Tensor:
        """A result, from that of each chunk."""
        whole = pieces[0].new_empty((*self.lead, *pieces[0].shape[1:]))
        torch.cat(tuple(pieces), out=whole.view(self.tokens, *pieces[0].shape[1:]))
        return whole

    def gradient(self, name: str) -> Tensor:
        """That of a part of a product, after the last chunk."""
        owner, _, part = name.partition(".")
        like = getattr(self.operands[owner], part)
        return self.layers[owner].totals.pop(part).to(like.dtype).view(like.shape)
