"""Trains one GPT-2-shaped model with several ways to do its attention and its loss."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from itertools import cycle
from math import nan
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from numbasoftmax.lab.bench import charts
from numbasoftmax.lab.colours import COLOURS
from numbasoftmax.lab.devices import open_device
from numbasoftmax.lab.timing import measure
from numbasoftmax.lab.workbench.display import Table, titled

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # each is (batch, heads, time, channels)
Recipe = tuple[Attention, Callable[[Tensor, Tensor], Tensor]]


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    batch: int


GPT2 = Size(layers=12, heads=12, width=768, context=1024, vocabulary=50257, batch=8)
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
        return self.norm(x) @ self.words.T


def train(recipes: Mapping[str, Recipe], *, steps: int = 30, size: Size | None = None) -> Table:
    """Train from the same weights and batches with each `(attention, loss)`, and time a step.

    A GPU trains GPT-2's 124M weights under bfloat16 autocast, and a CPU a tiny model in float32.
    """
    if not recipes or steps < 1:
        raise ValueError("give at least one recipe, and at least one step")
    on_gpu = torch.cuda.is_available()
    device, size = open_device("gpu" if on_gpu else "cpu"), size or (GPT2 if on_gpu else TINY)
    with device.active(), torch.random.fork_rng(range(on_gpu)):
        torch.manual_seed(0)
        with torch.device("cuda" if on_gpu else "cpu"):
            model, batches = Gpt(size), _batches(size, steps)
        start, curves, steppers = deepcopy(model.state_dict()), {}, {}
        rate = 0.08 / size.width  # a wider model needs smaller steps
        optimiser = torch.optim.AdamW(model.parameters(), rate, fused=True)
        for name, recipe in recipes.items():
            model.load_state_dict(start)
            optimiser.state.clear()
            step = partial(_step, model, optimiser, recipe)
            curves[name] = torch.stack([step(batch) for batch in batches]).cpu()
            steppers[name] = partial(step, batches[0])
        peaks = {name: device.peak_bytes(step) for name, step in steppers.items()}
        timings: Any = measure({name: [step] for name, step in steppers.items()}, device, wall=True)
    first, rows = next(iter(recipes)), {}
    for name, curve in curves.items():
        if isinstance(timings[name], Exception):
            raise timings[name]
        rows[name] = {
            "last loss": curve[-1].item(),
            "largest gap": (curve - curves[first]).abs().max().item(),
            "ms a step": 1e3 * timings[name].median,
            "± ms": 1e3 * timings[name].spread / 2,
            "peak MiB": nan if (peak := peaks[name]) is None else peak / 2**20,
        }
    shape = ", ".join(f"{key} {value:,}" for key, value in size._asdict().items())
    where = f"Measured on {device.name}"
    notes = f"Gaps are from the run {first!r}; memory is beyond the weights and Adam's state"
    table = Table.of(rows, f"{shape.capitalize()}. {notes}. {where}.")
    table.figure = _plot(table, curves, where)
    return table


def _step(model: Gpt, optimiser: Any, recipe: Recipe, tokens: Tensor) -> Tensor:
    attention, loss_of = recipe
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        loss = loss_of(model(tokens[:, :-1], attention).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()


def _batches(size: Size, steps: int) -> Tensor:
    """Random passages of Python's language reference, a word a token. Rare words share the last."""
    words = re.findall(r"\w+|\S", " ".join(topics.values()))
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(words).most_common())}
    tokens = torch.tensor([min(ranks[word], size.vocabulary - 1) for word in words])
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
    units = {"ms a step": "Step time (ms)", "peak MiB": "Peak memory (MiB)"}
    for axes, (column, label) in zip(panels, units.items(), strict=True):
        bars = axes.barh(table.index, table[column], color=colours)
        axes.bar_label(bars, fmt="{:,.1f}" if table[column].max() < 100 else "{:,.0f}", padding=3)
        axes.set(xlabel=label, yticks=[], ylim=(len(table) - 0.4, -0.6))
        axes.margins(x=0.25)
    panels[0].set_yticks(range(len(table)), table.index, fontsize=9)
    gap, fastest = table["largest gap"].max(), table["ms a step"].idxmin()
    return titled(figure, f"The losses differ by at most {gap:.2g}. Fastest step: {fastest}", where)
