"""Other libraries, each called in the fastest way that it offers. `PEERS` is the table.

Each is imported only when it is called, so a missing one costs nothing.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from math import inf, prod
from typing import Any

import numba
import numpy as np

from .. import torch_private
from ..cpu.runtime.threads import most_threads
from . import examples
from .arrays import Array, Call, Host, as_tensor
from .cases import Case, Inputs, Skip, offsets
from .implementations import Variant
from .problems import (
    BACKWARD,
    DIVERGENCES,
    DROPPING,
    FORMULAS,
    FORWARD,
    HEADS,
    IN_NJIT,
    LOSS,
    MODELS,
    SELECTING,
    SPARSE,
)
from .results import BARE, PRODUCTS

CHUNKED = "F.linear_cross_entropy"
MOST_LOOPED = 4096  # sequences; a loop over millions would take most of a minute
MOST_PADDED = 4  # times the elements
ACCURATE, LOG = 1, 2  # cudnnSoftmaxAlgorithm_t
INSTANCE, CHANNEL = 0, 1  # cudnnSoftmaxMode_t
NCHW, CUDNN_TYPES = 0, {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
_CUDNN_HANDLES: dict[int, ctypes.c_void_p] = {}  # by stream


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Peer(Variant):
    """One way to call another library. `prepare` is a function of this module, so it pickles."""

    prepare: Callable[[Inputs], Call]
    runs: tuple[Any, ...] = ()  # families of problems, or single formulas
    trains: tuple[str, ...] = ()  # those that it runs through autograd

    def enters(self, case: Case, kind: str) -> bool:
        known = self.trains if case.autograd else self.runs
        suited = case.problem.family in known or (
            case.problem.function in known and not case.problem.backward
        )
        return suited and super().enters(case, kind) and not case.invariant

    def bind(self, inputs: Inputs) -> Call:
        return self.prepare(inputs)


def _as_written(inputs: Inputs, compiled: bool = False) -> Call:
    from . import pytorch

    return pytorch.compiled(inputs) if compiled else pytorch.eager(inputs)


def _cudnn(inputs: Inputs) -> Call:
    """In the library that PyTorch has loaded. PyTorch itself never calls cuDNN's softmax."""
    import torch

    case, arrays = inputs.case, inputs.arrays[::-1]  # a backward pass takes y, and then dy
    if case.problem.options or case.sliced:
        raise Skip("it takes no mask or temperature")
    library = ctypes.CDLL(f"libcudnn.so.{(torch.backends.cudnn.version() or 0) // 10000}")
    library.cudnnGetErrorString.restype = ctypes.c_char_p

    def cudnn(name: str, *arguments: Any) -> None:
        if status := getattr(library, f"cudnn{name}")(*arguments):
            raise RuntimeError(library.cudnnGetErrorString(status).decode())

    stream = torch.cuda.current_stream().cuda_stream
    if (handle := _CUDNN_HANDLES.get(stream)) is None:
        cudnn("Create", ctypes.byref(handle := ctypes.c_void_p()))
        cudnn("SetStream", handle, ctypes.c_void_p(stream))
        _CUDNN_HANDLES[stream] = handle
    outer, inner = prod(case.shape[: case.axis]), prod(case.shape[case.axis :][1:])
    cudnn("CreateTensorDescriptor", ctypes.byref(layout := ctypes.c_void_p()))
    cudnn(
        "SetTensor4dDescriptor", layout, NCHW, CUDNN_TYPES[case.dtype], outer, case.width, inner, 1
    )

    out = arrays[0].new_empty(case.shape)
    scalar = ctypes.c_double if case.dtype == "float64" else ctypes.c_float
    one, zero = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))
    *read, written = ((layout, ctypes.c_void_p(each.data_ptr())) for each in (*arrays, out))
    algorithm = LOG if case.problem.name.startswith("log") else ACCURATE
    options = algorithm, INSTANCE if inner == 1 else CHANNEL

    def call() -> Array:
        name = "SoftmaxForward" if len(arrays) == 1 else "SoftmaxBackward"
        cudnn(name, handle, *options, one, *chain(*read), zero, *written)
        return out

    return call


def _liger(inputs: Inputs) -> Call:
    from liger_kernel.ops import cross_entropy, jsd, kl_div, softmax, sparsemax

    from .pytorch import gradients

    case, name, numbers = inputs.case, inputs.case.problem.name, inputs.case.problem.numbers
    _, (x, *others), keywords = inputs.split()
    suited = case.axis == -1 and case.dtype != "float64" and not case.sliced
    if not suited or (case.problem.options and name != LOSS):
        raise Skip("it computes in float32, along the last axis, with no mask or temperature")
    if name == LOSS:  # the forward pass writes the gradient over the logits
        logits, labels = x.flatten(0, -2).clone().requires_grad_(), others[0].flatten()
        scales = numbers.get("z_loss", 0.0), numbers.get("label_smoothing", 0.0)
        options = keywords.get("weight"), -100, *scales, "mean", numbers.get("softcap"), False
        return lambda: cross_entropy.cross_entropy_forward(logits, labels, *options)[-1]
    if name == "cross_entropy":
        loss = cross_entropy.LigerCrossEntropyFunction.apply
        copied = replace(inputs, arrays=(x.clone(), *others))
        return gradients(lambda logits, labels: loss(logits, labels, None)[0], copied)
    if name in DIVERGENCES:

        def divergence(p: Array, q: Array) -> Array:
            """It takes log-probabilities, the student's first."""
            logs = [each.float().log_softmax(-1) for each in (q, p)]
            if name == "js_divergence":
                return jsd.LigerJSDFunction.apply(*logs)
            return kl_div.LigerKLDivLossFunction.apply(*logs, "batchmean", True)

        return gradients(divergence, inputs, mean=True)
    if name == "sparsemax":
        return partial(sparsemax.LigerSparsemaxFunction.apply, x, -1)
    if name == "softmax_backward":
        dy, y = inputs.arrays
        return partial(softmax._softmax_backward, dy, y, *softmax._softmax_forward(y[:1])[1:])
    forward = softmax.LigerSoftmaxFunction.apply
    return gradients(forward, inputs) if case.autograd else partial(forward, x)


def _liger_head(inputs: Inputs) -> Call:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.fused_linear_jsd import LigerFusedLinearJSDFunction

    from .pytorch import gradients, training_step

    def loss(*arrays: Array) -> Array:
        return LigerFusedLinearCrossEntropyFunction.apply(*arrays)[0]

    def of_model(model: Any, tokens: Array) -> Array:
        hidden = model.base_model(tokens).last_hidden_state[:, :-1].flatten(0, 1)
        return loss(hidden, model.get_output_embeddings().weight, tokens[:, 1:].flatten())

    def divergence(*arrays: Array) -> Array:
        """It takes the student first. With a beta of 0, its JSD is the KL divergence."""
        return LigerFusedLinearJSDFunction.apply(*arrays[2:], *arrays[:2], None, 0.0)

    if (name := inputs.case.problem.name) in MODELS:
        return training_step(inputs, of_model)
    return gradients(divergence if name == "linear_kl_divergence" else loss, inputs)


def _chunked_head(inputs: Inputs) -> Call:
    import torch

    from .pytorch import gradients

    if not hasattr(torch.nn, "LinearCrossEntropyOptions"):
        raise Skip("this release of PyTorch does not have it")
    options = torch.nn.LinearCrossEntropyOptions()  # without which it makes all the logits
    return gradients(partial(torch.nn.functional.linear_cross_entropy, options=options), inputs)


def _trl(inputs: Inputs) -> Call:
    from trl.kernels.logprob_entropy import selective_log_softmax_and_entropy

    from . import pytorch

    return pytorch.bind(selective_log_softmax_and_entropy, inputs)


def _entmax(inputs: Inputs) -> Call:
    import entmax

    return partial(getattr(entmax, inputs.case.problem.name), as_tensor(inputs.arrays[0]))


def _products(inputs: Inputs) -> Call:
    """The head's three matrix products, with the gradient of the logits made beforehand."""
    import torch

    hidden, weight, labels = map(as_tensor, inputs.arrays)
    logits = (hidden @ weight.T).requires_grad_()
    loss = torch.nn.functional.cross_entropy(logits.float(), labels)
    (dlogits,) = torch.autograd.grad(loss, logits)

    def call() -> tuple[Array, Array]:
        hidden.matmul(weight.T)
        return dlogits @ weight, dlogits.T @ hidden

    return call


def _bare(inputs: Inputs) -> Call:
    """PyTorch's own kernels in an `autograd.Function`: the least that any extension pays."""
    import torch

    from .pytorch import gradients

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            ctx.save_for_backward(y := torch.softmax(x, -1))
            return y

        @staticmethod
        def backward(ctx: Any, dy: torch.Tensor) -> Any:
            (y,) = ctx.saved_tensors
            return torch_private.softmax_backward(dy, y, -1, y.dtype)

    return gradients(Softmax.apply, inputs)


def _owners(inputs: Inputs) -> tuple[Array, Array]:
    """The offsets, and the sequence that each element belongs to."""
    import torch

    starts = as_tensor(inputs.arrays[1])
    return starts, torch.repeat_interleave(starts.diff())


def _pyg_softmax(inputs: Inputs, by_index: bool = False) -> Call:
    from torch_geometric.utils import softmax

    x, (starts, owner) = as_tensor(inputs.arrays[0]), _owners(inputs)
    if by_index:
        return partial(softmax, x, owner, num_nodes=len(starts) - 1)
    return partial(softmax, x, ptr=starts)


def _loop(inputs: Inputs) -> Call:
    import torch

    starts, x = offsets(inputs.case), as_tensor(inputs.arrays[0])
    if starts.size > MOST_LOOPED:
        raise Skip(f"there are over {MOST_LOOPED:,} sequences")
    y = torch.empty_like(x)
    parts = [(x[start:stop], y[start:stop]) for start, stop in pairwise(starts.tolist())]

    def call() -> Array:
        for part, out in parts:
            torch.softmax(part, 0, out=out)
        return y

    return call


def _padded(inputs: Inputs) -> Call:
    import torch

    lengths, x = np.diff(offsets(inputs.case)), as_tensor(inputs.arrays[0])
    padded = (lengths.size, int(lengths.max()))
    if prod(padded) > MOST_PADDED * len(x):
        raise Skip(f"it would be over {MOST_PADDED} times the size")
    starts, owner = _owners(inputs)
    slots = owner * padded[1] + torch.arange(len(x), device=x.device) - starts[owner]

    def call() -> Array:
        table = x.new_full((*padded, *x.shape[1:]), -inf)
        table.flatten(0, 1).index_copy_(0, slots, x)
        return table.softmax(1).flatten(0, 1).index_select(0, slots)

    return call


def _reduceat(inputs: Inputs) -> Call:
    x, starts, lengths = inputs.arrays[0], inputs.arrays[1][:-1], np.diff(inputs.arrays[1])

    def call() -> Array:
        y = x - np.maximum.reduceat(x, starts).repeat(lengths, axis=0)
        np.exp(y, out=y)
        y /= np.add.reduceat(y, starts).repeat(lengths, axis=0)
        return y

    return call


@numba.njit
def _logsumexp_by_hand(x: Host) -> Host:
    totals = np.empty(len(x), x.dtype)
    for row in range(len(x)):
        largest, total = x[row, 0], 0.0
        for value in x[row]:
            largest = max(largest, value)
        for value in x[row]:
            total += np.exp(value - largest)
        totals[row] = largest + np.log(total)
    return totals


def _plain_loop(inputs: Inputs) -> Call:
    return partial(_logsumexp_by_hand, *inputs.arrays)


def _plain_float(case: Case) -> None:
    if case.problem.options or case.dtype != "float32":
        raise Skip("it is timed in float32, with no mask or temperature")


def _scipy(inputs: Inputs) -> Call:
    from scipy import special

    case, problem, (x, *others) = inputs.case, inputs.case.problem, inputs.arrays
    if case.causal and len(problem.options) == 1 and case.dtype == "float32":
        seen, function = np.tri(case.width, dtype=bool), getattr(special, problem.name)
        return lambda: function(np.where(seen, x, -inf), -1)
    _plain_float(case)

    def loss() -> Host:
        rows, log_p = np.arange(len(x)), special.log_softmax(x, -1)
        log_p[rows, others[0]].mean()  # the loss itself, of which only the gradient is checked
        gradient = np.exp(log_p, out=log_p)
        gradient[rows, others[0]] -= 1
        return np.divide(gradient, len(x), out=gradient)

    def entropy() -> Host:
        log_p = special.log_softmax(x, case.axis)
        return -(np.exp(log_p) * log_p).sum(case.axis)

    if problem.family not in FORWARD:
        return loss if problem.built_in else entropy
    return partial(getattr(special, problem.name), x, case.axis)


def _jax(inputs: Inputs) -> Call:
    import jax

    _plain_float(inputs.case)
    function = jax.jit(partial(getattr(jax.nn, inputs.case.problem.name), axis=inputs.case.axis))
    x = jax.device_put(inputs.arrays[0], jax.devices("cpu")[0])
    return lambda: function(x).block_until_ready()


def _onnx(inputs: Inputs) -> Call:
    import onnxruntime
    from onnx import TensorProto, helper

    case = inputs.case
    _plain_float(case)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, case.shape) for name in "xy")
    operator = case.problem.name.title().replace("_", "")
    node = helper.make_node(operator, ["x"], ["y"], axis=case.axis)
    graph = helper.make_graph([node], operator, [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = most_threads()
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    if not case.out:
        return lambda: session.run(None, {"x": inputs.arrays[0]})[0]
    binding = session.io_binding()
    binding.bind_cpu_input("x", inputs.arrays[0])
    binding.bind_output("y", "cpu", 0, np.float32, case.shape, inputs.out[0].ctypes.data)

    def call() -> Array:
        session.run_with_iobinding(binding)
        return inputs.out[0]

    return call


_TORCH = ("torch",)
_COMMON = (*FORWARD, *BACKWARD, *DROPPING, *SELECTING, "logsumexp", "sample")
_NUMBERS = ("log_probs", *DIVERGENCES)  # these peers take milliseconds, which hide Python
_SEQUENCES = ("sequence_softmax",)
_pytorch = partial(Peer, "PyTorch", prepare=_as_written, needs=_TORCH)
_inductor = partial(
    Peer, "torch.compile", prepare=partial(_as_written, compiled=True), needs=_TORCH, compiles=True
)
_triton = partial(Peer, device="gpu", compiles=True)
_ligers = partial(_triton, "Liger", prepare=_liger, needs=("torch", "liger_kernel"))
_trls = partial(_triton, "TRL", prepare=_trl, needs=("torch", "trl"))
_pyg = partial(Peer, "PyG", runs=_SEQUENCES, needs=("torch", "torch_geometric"), captures=False)

PEERS = (
    _pytorch(runs=(*_COMMON, LOSS, "formula"), trains=(*FORWARD, "cross_entropy", *_NUMBERS)),
    _pytorch(runs=(*_NUMBERS, "formula_backward"), trains=HEADS + MODELS, captures=False),
    _inductor(runs=_COMMON, device="gpu", needs=("torch", "triton")),
    _inductor(runs=(LOSS, *FORMULAS), trains=(*_NUMBERS, *HEADS)),
    _inductor(runs=_NUMBERS, captures=False),
    Peer("cuDNN", "gpu", prepare=_cudnn, runs=FORWARD + BACKWARD, needs=_TORCH),
    _ligers(runs=("softmax", BACKWARD[0]), trains=("softmax", "cross_entropy", *DIVERGENCES)),
    _ligers(runs=(LOSS, "sparsemax"), captures=False),
    _ligers(prepare=_liger_head, trains=("linear_cross_entropy", "linear_kl_divergence", *MODELS)),
    _trls(runs=("log_probs",), trains=("log_probs",), captures=False),
    Peer(CHUNKED, prepare=_chunked_head, trains=HEADS[:1]),
    Peer("plain loop", "cpu", prepare=_plain_loop, runs=(IN_NJIT,)),
    Peer("entmax", prepare=_entmax, runs=SPARSE, needs=("torch", "entmax"), captures=False),
    _pyg(prepare=partial(_pyg_softmax, by_index=True)),
    _pyg(prepare=_pyg_softmax),
    Peer("PyTorch loop", prepare=_loop, runs=_SEQUENCES, needs=_TORCH),
    Peer("PyTorch padded", prepare=_padded, runs=_SEQUENCES, needs=_TORCH),
    Peer("NumPy reduceat", "cpu", prepare=_reduceat, runs=_SEQUENCES),
    Peer("ONNX Runtime", "cpu", prepare=_onnx, runs=FORWARD, needs=("onnxruntime", "onnx")),
    Peer("JAX", "cpu", prepare=_jax, runs=FORWARD, needs=("jax",)),
    Peer("SciPy", "cpu", prepare=_scipy, runs=(*FORWARD, LOSS, examples.entropy), needs=("scipy",)),
    Peer(PRODUCTS, prepare=_products, trains=HEADS[:1]),
    Peer(BARE, prepare=_bare, trains=("softmax",)),
)
