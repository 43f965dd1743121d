"""A language model to take real logits from, with or without a network."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn

NAME = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
WORDS, WORD = 2000, r" ?(?:\w+|\S)"  # as in GPT-2, a token has the space before it


@dataclass(frozen=True, repr=False)
class LanguageModel:
    name: str
    network: nn.Module  # from a sequence of token ids, to a row of logits for each next token
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]

    def __repr__(self) -> str:
        return self.name

    def greedy(self, tokens: Tensor, steps: int) -> Tensor:
        """`tokens`, and then the likeliest each time: by Transformers' own search, if it can be."""
        if isinstance(self.network, _Logits):
            return self.network.greedy(tokens, steps)
        for _ in range(steps):
            tokens = torch.cat([tokens, self.network(tokens)[-1:].argmax(-1)])
        return tokens


class _Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Any:
        return self.model(tokens[None]).logits[0]

    def greedy(self, tokens: Tensor, steps: int) -> Any:
        options = {"attention_mask": torch.ones_like(tokens)[None], "eos_token_id": None}
        return self.model.generate(tokens[None], max_new_tokens=steps, do_sample=False, **options)[
            0
        ]


def language_model() -> LanguageModel:
    """distilgpt2, which is 350 MB to download and needs `transformers`.

    Failing that, a small model is made on the spot, and its name says why.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "IProgress not found")  # its bars fall back to text
            model = _pretrained()
    except ImportError:
        model = _counted("distilgpt2 needs `pip install transformers`")
    except OSError:
        model = _counted("distilgpt2 could not be downloaded")
    model.network.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
    return model


def corpus(vocabulary: int) -> tuple[Tensor, list[str]]:
    """Python's language reference as tokens, and the word of each. Rare words share the last."""
    words = re.findall(WORD, " ".join(" ".join(topics.values()).split()))
    known = [word for word, _ in Counter(words).most_common(vocabulary - 1)]
    ranks = {word: rank for rank, word in enumerate(known)}
    return torch.tensor([ranks.get(word, len(known)) for word in words]), [*known, " ..."]


def _pretrained() -> LanguageModel:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(NAME, allow_patterns=FILES)  # first, as it fails the soonest
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    network = _Logits(AutoModelForCausalLM.from_pretrained(folder))
    return LanguageModel(NAME, network, lambda text: tokenizer.encode(text).ids, tokenizer.decode)


def _counted(reason: str) -> LanguageModel:
    """Each word's logits are the logarithms of how often each other word has followed it."""
    tokens, words = corpus(WORDS)
    ranks, size = {word: rank for rank, word in enumerate(words)}, len(words)
    pairs = torch.bincount(tokens[:-1] * size + tokens[1:], minlength=size**2).view(size, size)
    network = nn.Embedding.from_pretrained(torch.log(pairs + pairs.sum(0) / len(tokens)))
    return LanguageModel(
        f"A small model, made on the spot from pairs of words in Python's manual: {reason}",
        network,
        lambda text: [ranks.get(word, size - 1) for word in re.findall(WORD, f" {text}")],
        lambda ids: "".join(words[k] for k in ids),
    )
