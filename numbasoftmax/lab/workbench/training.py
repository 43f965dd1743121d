"""Trains one GPT-2-shaped model with several ways to do its attention and its loss."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from itertools import cycle
from math import nan
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from numbasoftmax.lab.arrays import Device
from numbasoftmax.lab.bench import charts
from numbasoftmax.lab.colours import COLOURS
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.workbench.comparing import costs, draw_costs
from numbasoftmax.lab.workbench.display import Table, titled
from numbasoftmax.lab.workbench.language import corpus
from numbasoftmax.lab.workbench.variant import arrays_of
from numbasoftmax.torch import linear_cross_entropy

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # each is (batch, heads, time, channels)
Recipe = tuple[Attention, Callable[..., Tensor]]


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    batch: int


GPT2 = Size(layers=12, heads=12, width=768, context=1024, vocabulary=50257, batch=8)
GPT2_BYTES = 16 * 2**30  # with eager attention, and room to spare. Less gets half the batch
TINY = Size(layers=2, heads=2, width=32, context=32, vocabulary=1000, batch=4)


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.split = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.join = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed = nn.Sequential(nn.LayerNorm(width), up, nn.GELU("tanh"), down)

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.split(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.join(attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed(x)


class Gpt(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.words = nn.Parameter(0.02 * torch.randn(size.vocabulary, size.width))
        self.places = nn.Parameter(0.01 * torch.randn(size.context, size.width))
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        x = nn.functional.embedding(tokens, self.words) + self.places
        for block in self.blocks:
            x = block(x, attention)
        return self.norm(x).flatten(0, 1)


def train(recipes: Mapping[str, Recipe], *, steps: int = 30, size: Size | None = None) -> Table:
    """Train from the same weights and batches with each `(attention, loss)`, and time a step.

    A loss takes `(logits, labels)`, or as a fused head does, `(hidden, weight, labels)`. One that
    takes `(hidden, weight, teacher_hidden, teacher_weight)` distils the model from a teacher of its
    own size, which is trained first.

    A GPU trains GPT-2's 124M weights under autocast to `half_dtype()`, and a CPU a tiny model in
    float32.
    """
    if not isinstance(recipes, Mapping) or not all(map(_is_recipe, recipes.values())):
        raise TypeError('train takes pairs by name, as in lab.train({"mine": (attention, loss)})')
    if not recipes or steps < 1:
        raise ValueError("give at least one recipe, and at least one step")
    on_gpu = torch.cuda.is_available()
    device = open_device("gpu" if on_gpu else "cpu")
    size = size or _size_for(device)
    dtype = getattr(torch, getattr(device, "half_dtype", "float32"))
    with device.active(), torch.random.fork_rng(range(on_gpu)):
        torch.manual_seed(0)
        with torch.device("cuda" if on_gpu else "cpu"):
            model, batches = Gpt(size), _batches(size, steps)
        start, curves, steppers = deepcopy(model.state_dict()), {}, {}
        rate = 0.08 / size.width  # a wider model needs smaller steps
        optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)

        def run(recipe: Recipe, teacher: Gpt | None) -> tuple[Callable[..., Tensor], Tensor]:
            """A function that takes a step, and the loss on each batch."""
            model.load_state_dict(start)
            optimiser.state.clear()
            # In float16 the logits' gradients would underflow, unless the loss is scaled up.
            scaler = torch.GradScaler(batches.device.type, 2.0**12, enabled=dtype == torch.float16)
            step = partial(_step, model, teacher, optimiser, scaler, dtype, recipe)
            return step, torch.stack([step(batch) for batch in batches]).cpu()

        teacher = None
        if distilling := [each for each in recipes.values() if len(arrays_of(each[1])) == 4]:
            run((distilling[0][0], linear_cross_entropy), None)
            teacher = deepcopy(model).requires_grad_(False)
        for name, recipe in recipes.items():
            steppers[name], curves[name] = run(recipe, teacher)
        first, rows = next(iter(recipes)), {}
        for name, cost in costs(
            {n: partial(s, batches[0]) for n, s in steppers.items()}, device
        ).items():
            rows[name] = {
                "last loss": curves[name][-1].item(),
                "largest gap": (curves[name] - curves[first]).abs().max().item(),
                "ms a step": cost.pop("ms"),
                **cost,
            }
            if on_gpu and size.batch > 1:
                rows[name]["largest batch"] = _largest_batch(steppers[name], batches[0], device)
    shape = ", ".join(f"{key} {value:,}" for key, value in size._asdict().items())
    where = f"Measured on {device.name}"
    notes = f"Gaps are from the run {first!r}; memory is beyond the weights and Adam's state"
    notes += "; the largest batch is extrapolated from two sizes" * ("largest batch" in rows[first])
    table = Table.of(rows, f"{shape.capitalize()}. {notes}. {where}.")
    table.figure = _plot(table, curves, where)
    return table


def _is_recipe(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and all(map(callable, given))


def _size_for(device: Device) -> Size:
    if device.kind == "cpu":
        return TINY
    return GPT2 if getattr(device, "free_bytes", 0) > GPT2_BYTES else GPT2._replace(batch=4)


def _step(
    model: Gpt,
    teacher: Any,
    optimiser: Any,
    scaler: Any,
    dtype: torch.dtype,
    recipe: Recipe,
    tokens: Tensor,
) -> Tensor:
    attention, loss_of = recipe
    with torch.autocast(tokens.device.type, dtype, enabled=dtype != torch.float32):
        hidden, labels = model(tokens[:, :-1], attention), tokens[:, 1:].flatten()
        if (arrays := len(arrays_of(loss_of))) == 4:
            taught = teacher(tokens[:, :-1], attention)
            loss = loss_of(hidden, model.words, taught, teacher.words)
        elif arrays == 3:
            loss = loss_of(hidden, model.words, labels)
        else:
            loss = loss_of(hidden @ model.words.T, labels)
    scaler.scale(loss).backward()
    scaler.step(optimiser)
    scaler.update()
    optimiser.zero_grad()
    return loss.detach()


def _largest_batch(step: Callable[[Tensor], Tensor], batch: Tensor, gpu: Device) -> float:
    """That fits in the card's memory, if each sequence adds what those of this batch did."""
    fewer = batch[: len(batch) // 2]
    less, peak = (gpu.peak_bytes(partial(step, each)) or 0 for each in (fewer, batch))
    room = torch.cuda.mem_get_info()[1] - torch.cuda.memory_allocated() - peak
    return len(batch) + room * (len(batch) - len(fewer)) // (peak - less) if peak > less else nan


def _batches(size: Size, steps: int) -> Tensor:
    """Random passages of the corpus."""
    tokens, _ = corpus(size.vocabulary)
    starts = torch.randint(len(tokens) - size.context, (steps, size.batch, 1))
    return tokens[starts + torch.arange(size.context + 1)]


def _plot(table: Table, curves: Mapping[str, Tensor], where: str) -> Figure:
    figure, (losses, *panels) = charts.canvas(3.8, 3)
    spare = cycle(("#999999", "#882255", "#44aa99", "#999933"))
    colours = [COLOURS.get(name) or next(spare) for name in curves]
    for place, curve in enumerate(curves.values()):
        width = 1.3 * (len(curves) - place) - 0.5  # so that curves which agree all show
        losses.plot(curve, color=colours[place], linewidth=width)
    losses.set(xlabel="Step", ylabel="Loss (nats a token)")
    # Matplotlib leaves out a label that starts with an underscore, unless it is set afterwards.
    legend = losses.legend(losses.lines, ["name"] * len(curves), frameon=False, fontsize=8)
    for text, name in zip(legend.get_texts(), curves, strict=True):
        text.set_text(name)
    draw_costs(table, "ms a step", panels, colours)
    gap, fastest = table["largest gap"].max(), table["ms a step"].idxmin()
    finding = f"The losses differ by at most {gap:.2g}. Fastest step: {fastest}"
    if "largest batch" in table and (batches := table["largest batch"]).max() > batches.iloc[0]:
        finding += (
            f". Largest batch: {batches.idxmax()}, {batches.max() / batches.iloc[0]:.1f} times"
        )
        finding += f" that of {table.index[0]}"
    return titled(figure, finding, where)
