"""A real graph against PyG, and a real language model's logits against PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from cases import assert_close, bfloat16, float32, normal, scale_of
from devices import every_device, every_real_device, to_numpy

import numbasoftmax.torch as nst
from numbasoftmax import lab

TEXTS = [  # the openings of three novels in the public domain
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife.",
    "Call me Ishmael. Some years ago, never mind how long precisely,",
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the "
    "age of foolishness, it was the epoch of belief,",
]


@every_device
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_attention_over_a_graph_matches_pyg(device):
    graph = pytest.importorskip("networkx").les_miserables_graph()
    pyg_softmax = pytest.importorskip("torch_geometric.utils").softmax
    degrees = np.array([degree for _, degree in graph.degree])
    number = {node: k for k, node in enumerate(graph)}
    sources = [number[neighbour] for node in graph for neighbour in graph[node]]
    targets = np.repeat(np.arange(len(graph)), degrees)
    queries, keys = normal((2, len(graph), 4, 8)) / 2
    scores = (queries[targets] * keys[sources]).sum(-1)
    dy, offsets = normal(scores.shape, seed=1), np.cumsum([0, *degrees])

    x = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    theirs = pyg_softmax(x, torch.tensor(targets))
    theirs.backward(torch.tensor(dy, dtype=torch.float64))

    y = device.run("sequence_softmax", x=scores, offsets=offsets)
    assert_close(y, to_numpy(theirs))
    backward = {"dy": dy, "y": y, "offsets": offsets}
    dx = device.run("sequence_softmax_backward", **backward)
    assert_close(dx, to_numpy(x.grad), scale_of("sequence_softmax_backward", backward))


def run_distilgpt2():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**batch).logits
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    return logits.numpy(), labels.numpy()


@pytest.fixture(scope="module")
def language_model(request):
    """Logits and padded labels. A file holds the logits as the bits of bfloat16."""
    path = request.config.option.logits
    if path is None:
        return run_distilgpt2()
    if not Path(path).exists():
        logits, labels = run_distilgpt2()
        with open(path, "wb") as file:
            np.savez_compressed(file, logits=logits.astype(bfloat16).view(np.uint16), labels=labels)
    with np.load(path) as stored:
        return stored["logits"].view(bfloat16), stored["labels"]


@pytest.mark.model
@every_real_device
@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
@pytest.mark.parametrize("label_smoothing", [0, 0.1])
def test_distilgpt2_loss_and_gradient_match_pytorch(device, language_model, dtype, label_smoothing):
    logits, labels = language_model[0].astype(dtype)[:, :-1], language_model[1][:, 1:]
    assert (labels == -100).any()
    x = torch.tensor(logits.astype(np.float64), requires_grad=True)
    theirs = torch.nn.functional.cross_entropy(
        x.flatten(0, 1), torch.tensor(labels).flatten(), label_smoothing=label_smoothing
    )
    theirs.backward()

    arguments = {"logits": logits, "labels": labels, "label_smoothing": label_smoothing}
    loss, grad = device.run("cross_entropy_with_grad", **arguments, out=logits)
    assert_close(loss, to_numpy(theirs))
    assert_close(grad, to_numpy(x.grad), scale_of("cross_entropy_with_grad", arguments))


@pytest.mark.model
def test_distilgpt2_at_temperature_0_gives_the_tokens_of_transformers_greedy_search():
    pytest.importorskip("transformers")
    model = lab.language_model()
    assert model.name == "distilbert/distilgpt2"
    for text in TEXTS:
        tokens = prompt = next(model.network.parameters()).new_tensor(model.encode(text)).long()
        for _ in range(20):
            tokens = torch.cat([tokens, nst.sample(model.network(tokens)[-1:], temperature=0)])
        assert torch.equal(tokens, model.greedy(prompt, 20))
