"""The `sampling` suite: one token from each row of a vocabulary, under the usual filters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from math import inf, prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

import numbasoftmax as ns
from numbasoftmax import reference
from numbasoftmax.job import ITEMSIZE
from numbasoftmax.lab.cases import Inputs, Judge, Task
from numbasoftmax.lab.contenders import Contender, tensors
from numbasoftmax.lab.devices import Call, Device
from numbasoftmax.lab.peers import compiled
from numbasoftmax.lab.problems import Operand
from numbasoftmax.lab.results import OURS

USUAL = {"top_k": 50, "top_p": 0.9}
VOCABULARY, TEMPERATURE = 128256, 0.7
DISTINCT = 16  # rows, which repeat
SLACK = 1e-3  # of mass at the cut, for a peer's running sum in float32


@dataclass(frozen=True)
class Sampling(Task):
    top_k: int = 0
    top_p: float = 1.0
    flat: bool = False  # logits with no favourites, in place of Zipf's law

    @property
    def words(self) -> list[str]:
        filters = [f"top_k={self.top_k}"] * bool(self.top_k)
        filters += [f"top_p={self.top_p:g}"] * (self.top_p < 1)
        return [*filters, "flat" if self.flat else "zipf"]

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords of `ns.sample`."""
        filters = {"top_k": self.top_k, "top_p": self.top_p}
        return filters | {"temperature": self.temperature, "seed": 1}

    @property
    def results(self) -> list[Operand]:
        return [Operand("ids", "index")]

    @property
    def least_bytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]

    def arrays(self, device: Device, seed: int) -> list[Any]:
        return [device.repeat(_logits(self.width, self.dtype, self.flat), self.shape)]

    def judge(self, inputs: Inputs) -> Judge:
        """Each token must be one that the filters keep. And since a fair draw lands uniformly
        in the kept mass, sorted by likelihood, the mean of the landings must be near a half."""
        count = self.shape[0]
        rows = _logits(self.width, self.dtype, self.flat)[:count].astype(np.float64)
        ranked = [self._ranked(row) for row in rows]

        def fault(ids: Any, *, strict: bool) -> str | None:
            landings = []
            for k, token in enumerate(inputs.device.gather(ids, np.arange(count)[None])[0]):
                if not 0 <= token < self.width:
                    return f"row {k} drew {token}, which is no token"
                ranks, mass, kept = ranked[k % DISTINCT]
                if (rank := ranks[token]) + 1 >= mass.size or mass[rank] >= self.top_p + SLACK:
                    return f"row {k} drew {token}, which the filters remove"
                landings.append((mass[rank] + mass[rank + 1]) / 2 / kept)
            if abs((mean := np.mean(landings)) - 0.5) > 6 / sqrt(12 * count):
                return f"the draws land at {mean:.3f} of the kept mass on average, and not at 0.5"
            return None

        return fault

    def _ranked(self, row: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], float]:
        """Each token's rank among distinct logits, the mass before each rank, and all kept."""
        values, ranks, ties = np.unique(-row, return_inverse=True, return_counts=True)
        stays = np.cumsum(ties) - ties < (self.top_k or inf)
        shares = reference.softmax((np.log(ties) - values / self.temperature)[stays])
        mass = np.r_[0, np.cumsum(shares)]
        return ranks, mass, mass[min(np.searchsorted(mass, self.top_p), mass.size - 1)]


class Requests(Sampling):
    """For a check: each row has settings of its own, at which a wrong cut often changes a draw."""

    @property
    def settings(self) -> dict[str, Any]:
        random = np.random.default_rng(self.shape)
        choices: dict[str, list[float]] = {
            "temperature": [4, 4, 4, 4, 4, 0, 0.5, 1],
            "top_k": [50, 0, 0, 1, 2, 3],
            "top_p": [0.6, 1, 1, 1, 0, 0.3, 0.9],
            "min_p": [0.3, 0, 0, 0, 0.6],
        }
        settings = {  # the first row has every filter
            name: np.r_[each[0], random.choice(each, self.shape[0] - 1)]
            for name, each in choices.items()
        }
        return settings | {"seed": self.width, "offset": 2**32 + 1}


@lru_cache(maxsize=2)
def _logits(width: int, dtype: str, flat: bool) -> NDArray[Any]:
    random = np.random.default_rng(0)
    trend = np.zeros(width) if flat else -1.05 * np.log(np.arange(1, width + 1))
    return random.permuted(random.normal(trend, 0.7, (DISTINCT, width)), axis=1).astype(dtype)


def cases(kind: str) -> list[Sampling]:
    dtype, counts = ("bfloat16", (1, 64, 512)) if kind == "gpu" else ("float32", (1, 64))
    filters: list[dict[str, Any]] = [{}, USUAL, {"top_p": 0.9}, {"top_p": 0.9, "flat": True}]
    return [
        Sampling("sample", (count, VOCABULARY), dtype, temperature=TEMPERATURE, **each)
        for each in filters
        for count in counts
    ]


def _plain(case: Any) -> Callable[..., Any]:
    """As a server does it in PyTorch: `topk` where that is enough, and else a sort."""
    import torch

    top_k, top_p, temperature = case.top_k, case.top_p, case.temperature

    def sample(x: Any) -> Any:
        ids = None
        if top_k or top_p < 1:
            x, ids = x.topk(top_k) if top_k else x.sort(descending=True)
        p = (x.float() / temperature).softmax(-1)
        if top_p < 1:
            p = torch.where(p.cumsum(-1) - p < top_p, p, 0.0)
        drawn = (p / torch.empty_like(p).exponential_()).argmax(-1)  # `multinomial`, unchecked
        return drawn if ids is None else ids.gather(-1, drawn[:, None])[:, 0]

    return sample


def _ours(inputs: Inputs) -> Call:
    case: Any = inputs.case
    return partial(ns.sample, inputs.x, **case.settings)


def _eager(inputs: Inputs) -> Call:
    return partial(_plain(inputs.case), *tensors(inputs))


def _compiled(inputs: Inputs) -> Call:
    return partial(compiled(_plain(inputs.case), inputs.case), *tensors(inputs))


CONTENDERS = (
    Contender(OURS, _ours, ("sample",), strict=True, compiles=True),
    Contender("PyTorch", _eager, ("sample",), needs=("torch",)),
    Contender("torch.compile", _compiled, ("sample",), ("gpu",), ("torch",), compiles=True),
)
