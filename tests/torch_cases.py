"""Inputs, a call of every function, and comparisons, for the tests of `numbasoftmax.torch`."""

import gc
from math import prod

import pytest
import torch
import torch.nn.functional as F
from cases import inf
from devices import GPU, TORCH_CPU, on
from torch.utils._python_dispatch import TorchDispatchMode

import numbasoftmax.torch as nst
from numbasoftmax.torch._products import Product

everywhere = on(TORCH_CPU, *GPU)
SHAPE = (2, 3, 7)
EVERY_LOSS_OPTION = {"label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.05}


def randn(device, shape=SHAPE, dtype=torch.float64, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(device.place, dtype).requires_grad_()


def counting(x, shape):
    return torch.arange(prod(shape), device=x.device).view(shape)


def every_mask(x):
    """Each kind at once. Every row keeps its first entry."""
    return {
        "mask": counting(x, x.shape[-1:]) != 2,
        "lengths": 1 + counting(x, x.shape[:-1]) % x.shape[-1],
        "causal": "bottom_right",
        "temperature": 0.7,
    }


def finite(y):
    return y.where(y > -inf, 0)


def labels_for(x):
    return counting(x, x.shape[:-1]) % x.shape[-1]


# Each takes `x`, and a `bias` that lacks its first axis.
CALLS = {
    "softmax": lambda x, bias: nst.softmax(x),
    "softmax, transposed": lambda x, bias: nst.softmax(x.transpose(1, 2), 1),
    "softmax, masked": lambda x, bias: nst.softmax(x, bias=bias, **every_mask(x)),
    "log_softmax": lambda x, bias: nst.log_softmax(x, (1, 2)),
    "logsumexp": lambda x, bias: nst.logsumexp(x),
    "logsumexp, keepdims": lambda x, bias: nst.logsumexp(x, (2, 1), keepdims=True),
    "sequence_softmax": lambda x, bias: nst.sequence_softmax(x.flatten(), [0, 2, 2, x.numel()]),
    "dropout": lambda x, bias: nst.dropout(x, 0.3, seed=2**64 - 1, offset=2**63),
    "dropout, with mask": lambda x, bias: nst.dropout(x, 0.3, seed=1, return_mask=True)[0],
    "softmax_dropout": lambda x, bias: nst.softmax_dropout(x, 0.3, seed=1, bias=bias),
    "cross_entropy": lambda x, bias: nst.cross_entropy(x, labels_for(x), ignore_index=1),
    "cross_entropy, smoothed": lambda x, bias: nst.cross_entropy(
        x, labels_for(x), label_smoothing=0.1, reduction="none"
    ),
}
MORE_CALLS = {
    "log_softmax, masked": lambda x, bias: finite(nst.log_softmax(x, bias=bias, **every_mask(x))),
    "softmax, a temperature a row": lambda x, bias: nst.softmax(
        x, bias=bias, temperature=0.5 + counting(x, (*x.shape[:-1], 1)).to(x.dtype)
    ),
    "softmax, first axis": lambda x, bias: nst.softmax(x, 0),
    "logsumexp, masked": lambda x, bias: nst.logsumexp(x, 1, mask=counting(x, x.shape) % 4 > 0),
    "logsumexp of everything": lambda x, bias: nst.logsumexp(x, None),
    "sequence_softmax, heads": lambda x, bias: nst.sequence_softmax(
        x.flatten(0, 1), counting(x, (x.shape[0] + 1,)) * x.shape[1], temperature=0.7
    ),
    "dropout, shared": lambda x, bias: nst.dropout(x.mT, seed=1, axis=(0, 1), return_mask=True)[0],
    "dropout, inference": lambda x, bias: nst.dropout(x, training=False, mode="downscale_in_infer"),
    "softmax_dropout, masked": lambda x, bias: nst.softmax_dropout(
        x, 0.3, seed=1, bias=bias, **every_mask(x)
    ),
    "cross_entropy, sum": lambda x, bias: nst.cross_entropy(x, labels_for(x), reduction="sum"),
}
every_call = pytest.mark.parametrize(
    "call",
    [pytest.param(call, id=name) for name, call in CALLS.items()]
    + [pytest.param(f, id=name, marks=pytest.mark.thorough) for name, f in MORE_CALLS.items()],
)


def inputs_on(device, shape=SHAPE, dtype=torch.float64, seed=0):
    return randn(device, shape, dtype, seed), randn(device, shape[1:], dtype, seed + 1)


def result_and_gradients(call, *inputs):
    y = call(*inputs)
    dy = (counting(y, y.shape) + 1).to(y.dtype).sin()
    gradients = torch.autograd.grad(y, inputs, dy, allow_unused=True)
    return [y.detach(), *(g for g in gradients if g is not None)]


def learned_gradients(call, inputs):
    """`result_and_gradients`, where only some of the inputs need a gradient."""
    learned = [x for x in inputs if getattr(x, "requires_grad", False)]
    return result_and_gradients(lambda *_: call(*inputs), *learned)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-14)


def assert_near(got, expected):
    """For longer chains of arithmetic."""
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-12)


def assert_all_of_autograd(call, inputs):
    """The inputs are checked as one, since each subset of them would compile kernels of its own."""

    def joined(flat):
        parts = flat.split([x.numel() for x in inputs])
        return call(*(part.view(x.shape).clone() for part, x in zip(parts, inputs, strict=True)))

    flat = torch.cat([x.detach().flatten() for x in inputs]).requires_grad_()
    assert torch.autograd.gradcheck(joined, flat, check_forward_ad=True, fast_mode=True)
    options = {"fast_mode": True, "check_undefined_grad": False}  # it would try subsets again
    assert torch.autograd.gradgradcheck(joined, flat, check_fwd_over_rev=True, **options)


def head_inputs(device, classes, shape=(3, 9), dtype=torch.float64):
    """Hidden states, a weight and a bias."""
    shapes = (*shape, 8), (classes, 8), (classes,)
    return tuple(randn(device, each, dtype, seed) for seed, each in enumerate(shapes))


def token_labels(x, classes):
    """All over the classes, and every fourth ignored."""
    places = counting(x, x.shape[:-1])
    return ((37 * places + classes - 1) % classes).masked_fill(places % 4 == 1, -100)


def plain_loss(logits, labels, softcap=None, z_loss=0, reduction="mean", **options):
    z = logits if softcap is None else softcap * (logits / softcap).tanh()
    soft = labels.is_floating_point()
    flat = z.reshape(-1, z.shape[-1]), labels.flatten(0, -2 if soft else -1)
    loss = F.cross_entropy(*flat, reduction=reduction, **options)
    counted = torch.ones_like(z[..., 0]) if soft else labels != -100
    extra = z_loss * z.logsumexp(-1).square() * counted
    if reduction == "none":
        return loss.view(extra.shape) + extra
    return loss + extra.sum() / (counted.sum() if reduction == "mean" else 1)


def plain_log_probs(logits, ids, temperature=1.0, softcap=None, return_entropy=False):
    z = logits if softcap is None else softcap * (logits / softcap).tanh()
    per_row = getattr(temperature, "shape", None) == ids.shape
    log_p = (z / (temperature[..., None] if per_row else temperature)).log_softmax(-1)
    picked = log_p.gather(-1, ids.clamp(min=0)[..., None])[..., 0]
    if return_entropy:
        picked = torch.stack([picked, -(log_p.exp() * log_p).sum(-1)])
    return picked * (ids != -100)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "numbasoftmax":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def compiled_or_not(function, compiled):
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function


def capture(step):
    """Warm up on a side stream, as PyTorch asks, and record `step`."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    gc.collect()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, step()


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Runs after each test of a module that imports it."""
    yield
    torch.compiler.reset()


@pytest.fixture
def logits_made(monkeypatch):
    """The shape of each `Logits` that is made whole."""
    shapes, whole = [], Product.whole

    def noted(product):
        if not torch.compiler.is_compiling():
            shapes.append(product.shape)
        return whole(product)

    monkeypatch.setattr(Product, "whole", noted)
    return shapes
