"""`Logits`: a tensor that stands for a matrix product, and is made only if something must read it.

PyTorch shows every use of a tensor subclass to its `__torch_function__`. There a use is a fact, a
lazy step or view, or the loss; anything else runs on the real logits, which are then kept. The
library's own functions come through `evaluate`, and run in chunks: see `_head.py`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ._autograd import Gradients, linked
from ._changes import Sources, check_unchanged
from ._loss import cross_entropy, may_overwrite
from ._operators import PLAIN, constant, is_transformed
from ._products import CASTS, Product, Step, checked_product, is_autocast, steps_of

_is_tracing = torch.compiler.is_dynamo_compiling
_requires_grad = vars(Tensor.__base__)["requires_grad"].__get__
_version_of = torch_private.version.__get__


class Logits(Tensor):
    """Stands for `F.linear(hidden, linear_weight, linear_bias)`, and computes nothing yet.

    A function or formula of `numbasoftmax.torch` that gives numbers or short rows never holds all
    of it. Casts, arithmetic with a number, `tanh`, and slices and reshapes of the leading axes
    stay lazy. Anything else makes the real logits.
    """

    _memory: "_Memory"
    _place: int  # among the views of that memory

    def __new__(
        cls, hidden: Tensor, linear_weight: Tensor, linear_bias: Tensor | None = None
    ) -> Any:
        return logits_of(hidden, linear_weight, linear_bias)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _use(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """What PyTorch's C++ does without asking, as `torch.tensor(logits)` does."""
        args, kwargs = _each(lambda x: real(x).detach(), (args, kwargs or {}))
        return operator(*args, **kwargs)


class _OnInstances:
    """An attribute that a class hides, and its instances show."""

    def __get__(self, instance: Any, owner: Any) -> Any:
        return (Tensor if instance is None else Logits).__torch_dispatch__


class LazyLogits(Logits):
    """The type of every `Logits`.

    `torch.compile` traces a subclass only if its class has no `__torch_dispatch__`, and PyTorch's
    C++ asks the instance. Compiled code does not need it, since there the tensor is real.
    """

    __torch_dispatch__ = _OnInstances()  # type: ignore[assignment]


LazyLogits.__name__ = "Logits"  # as error messages name it


class _Memory:
    """Logits that are not made yet, and the views of them. All are made at once, so that a write
    to one shows in the others just as it would have."""

    def __init__(self, product: Product, sources: Sources | None, is_copy: bool) -> None:
        self.products = [product]  # the first is the whole
        self.views: list[tuple[int, str, Any]] = []  # an earlier one, its method and the arguments
        self.reals: list[Tensor] = []
        self.traced: list[Tensor] = []  # the same as the compiler has them, until they are read
        self.graph = ""  # that those belong to
        self.sources = sources  # None where nothing else can reach the layer's tensors
        self.is_copy = is_copy  # the weight is this memory's own
        self.is_compiled = _is_tracing()  # so its tensors have no place in autograd's graph
        self.is_cut_off = False  # an `autograd.Function` has cloned one of those
        self.is_bypassed = False  # a gradient will reach the layer, and not pass through these


def _is_exporting() -> bool:
    """For `constant`. Traced by an older PyTorch, this is True under `torch.compile` too."""
    return torch.compiler.is_exporting()


def logits_of(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, may_leave: bool = True, copy: bool = False
) -> Tensor:
    """Logits that `may_leave` the library do so from a graph too. A `copy` outlives the layer."""
    product = checked_product(real(hidden), real(weight), real(bias))
    is_exported = may_leave and constant(_is_exporting)
    if is_exported or is_transformed() or torch.jit.is_tracing() or hidden.is_nested:
        return product.whole()
    # Compiled code cannot read versions. The compiler drops a copy that stays in its graph.
    copy = copy or (may_leave and _is_tracing())
    given: Any = hidden, weight, bias
    if copy:  # a cast is one already
        pairs: Any = zip(product.layer, given, strict=True)
        product = Product(*[x if x is None or x is not old else x.clone() for x, old in pairs])
    sources = Sources(given) if may_leave and not copy else None
    return _lazy(_Memory(_as_recorded(product), sources, copy))


def _as_recorded(product: Product) -> Product:
    return product if torch.is_grad_enabled() else product.detach()


def _lazy(memory: _Memory) -> Any:
    """The tensor for the newest view of a memory."""
    product, place = memory.products[-1], len(memory.products) - 1
    x: Any
    if _is_tracing():
        x = _traced(memory)[-1].as_subclass(LazyLogits)
    elif product.requires_grad and not memory.is_compiled:
        backward = functools.partial(_layer_gradients, memory, place)
        x = linked(_empty_tensor(product), backward, product.learned)
    else:
        x = _empty_tensor(product)
    x._memory, x._place = memory, place
    return x


def _empty_tensor(product: Product) -> Tensor:
    options = {"dtype": product.dtype, "device": product.hidden.device}
    x = torch_private.wrapper_subclass(Logits, product.shape, **options)
    x.__class__ = LazyLogits
    torch_private.forbid_address(x)  # C++ would get a null pointer
    return x


def _traced(memory: _Memory) -> list[Tensor]:
    """Each view of a memory, as nodes of the graph that is being compiled."""
    from ._compiling import current_graph, mark_as_unread

    if memory.graph != (graph := current_graph()[0]):
        memory.graph, memory.traced = graph, []
    for product in memory.products[len(memory.traced) :]:
        product.placeholder()  # which takes the place of logits that only leave the graph
        start = current_graph()[1]
        with torch.enable_grad():
            memory.traced.append(_next_view(memory, memory.traced))
        mark_as_unread(start)
    return memory.traced


def _is_passed_to_subgraph(x: Logits) -> bool:
    """As to a compiled `autograd.Function`, whose gradient can reach only the real logits."""
    if not _is_tracing():
        return False
    from ._compiling import current_graph

    name, _, is_subgraph = current_graph()
    return is_subgraph and name != x._memory.graph


# The real logits.


def real(x: Any) -> Any:
    """The tensor that a `Logits` stands for. Anything else comes back as it is."""
    if not isinstance(x, Logits):
        return x
    memory = x._memory
    if _is_tracing():
        if _is_adopted(x):
            raise RuntimeError("compiled code cannot take logits from an autograd.Function")
        if not memory.reals and _is_passed_to_subgraph(x):
            return _fact(Tensor.view_as, x, x)
        if not memory.reals:
            check_unchanged(memory.sources)
            with torch.enable_grad():
                memory.reals = [each.view_as(each) for each in _traced(memory)]
        return memory.reals[x._place]
    if _would_be_cut_off(x):
        raise RuntimeError(_CUT_OFF)
    if not memory.reals:
        check_unchanged(memory.sources, values=True)
        with torch.inference_mode(False), torch.enable_grad(), _outside_checkpoints():
            made: list[Tensor] = []
            for _ in memory.products:
                made.append(_next_view(memory, made))
        memory.reals = made
    if _is_adopted(x) and not memory.reals[x._place].requires_grad:
        memory.reals[x._place] = _adopted(x, memory.reals[x._place])
    elif not _fact(Tensor.is_inference, x) and _fact(_version_of, x):
        raise RuntimeError("an autograd.Function has written to these logits: give it a clone")
    return memory.reals[x._place]


def _next_view(memory: _Memory, made: Sequence[Tensor]) -> Tensor:
    """The real tensor that comes after those which are `made`."""
    if not made:
        return memory.products[0].whole()
    place, method, args = memory.views[len(made) - 1]
    view: Tensor = getattr(made[place], method)(*args)
    return view if memory.products[len(made)].requires_grad else view.detach()


def _outside_checkpoints() -> Any:
    """The logits are made once, so a checkpoint that runs again must not count what they save."""

    def unpack(packed: tuple[Tensor, int]) -> Tensor:
        if _version_of(packed[0]) != packed[1]:
            raise RuntimeError("a tensor that the logits saved has been changed in place")
        return packed[0]

    if may_overwrite():  # there are no hooks
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(lambda x: (x.detach(), _version_of(x)), unpack)


# An `autograd.Function` takes a `Logits` without asking, so that needs a place in autograd's graph.

_CUT_OFF = (
    "logits that compiled code left lazy cannot take a gradient from an autograd.Function: "
    "give it logits.clone()"
)


def _would_be_cut_off(x: Logits) -> bool:
    """Whether such a function is reading logits that have no place there.

    Only in its forward pass, and in inference mode, is forward mode switched off.
    """
    if _is_tracing() or not (x._memory.is_compiled and x._memory.products[x._place].requires_grad):
        return False
    return not (torch_private.forward_mode_enabled() or torch.is_inference_mode_enabled())


def _is_adopted(x: Logits) -> bool:
    """Whether such a function returned `x`, so that its gradient must go back through that."""
    if x._memory.products[x._place].requires_grad:
        return False
    return x._memory.is_cut_off or _fact(_requires_grad, x)


def _layer_gradients(memory: _Memory, place: int, dy: Tensor) -> Gradients:
    """The backward pass of an empty tensor. Only such a function ever sends it a gradient."""
    check_unchanged(memory.sources)
    if memory.reals and _version_of(memory.reals[place]):
        raise RuntimeError("logits that an autograd.Function took were written to: clone them")
    product = memory.products[place]
    return torch.func.vjp(lambda x: replace(product, **x).whole(), product.learned)[1](dy)[0]


def _adopted(x: Logits, made: Tensor) -> Tensor:
    """The real logits, whose gradient goes to the empty tensor."""
    is_cut_off = x._memory.is_cut_off

    def backward(dy: Tensor) -> Gradients:
        if is_cut_off:
            raise RuntimeError(_CUT_OFF)
        return {"empty": dy}

    with torch.inference_mode(False), torch.enable_grad():
        return linked(made.detach(), backward, {"empty": x, "made": made.detach().requires_grad_()})


# What a use does.


_FACTS = {"shape", "dtype", "device", "ndim", "layout", "size", "dim", "numel", "base"}
_FACTS |= {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_leaf", "grad_fn"}
_FACTS |= {"is_floating_point", "is_complex", "element_size", "get_device"}
_TYPES = {"half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64"}
_RESHAPES = "view", "reshape", "flatten", "squeeze", "unsqueeze"
_IN_PLACE = {"iadd": "add", "isub": "sub", "imul": "mul", "idiv": "div", "itruediv": "div"}


def _use(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    x: Any = args[0] if args else None
    name = constant(_name_of, function)
    if isinstance(x, Logits) and _is_inspected(x):
        return _fact(function, *args, **kwargs)
    if isinstance(x, Logits) and not x._memory.reals:
        if name.strip("_") in _FACTS:
            return _fact(function, *args, **kwargs)
        if name == "__len__":
            return x.size(0)
        if name == "requires_grad":
            return x._memory.products[x._place].requires_grad or _is_adopted(x)
        if name == "clone" and _would_be_cut_off(x):  # as DDP does to outputs, used or not
            x = _copy_of(x, x._memory.products[x._place].detach())
            x._memory.is_cut_off = True
            return x
        if is_lazy(x) and (result := _lazily(name, x, args[1:], kwargs)) is not None:
            return result
    if name in ("register_hook", "retain_grad"):
        _check_has_gradient(x)
    elif name in ("grad", "backward"):
        _each(_check_has_gradient, kwargs.get("inputs", args[1:2]))
    real_args, real_kwargs = _each(real, (args, kwargs))
    result = function(*real_args, **real_kwargs)
    return x if isinstance(x, Logits) and result is real_args[0] else result


def _name_of(function: Any) -> str:
    """That of a function or a method, or of a property that is read."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _is_inspected(x: Logits) -> bool:
    """Whether the compiler is looking at an argument, and so means the empty tensor itself."""
    if _is_tracing() or torch_private.compile_context() is None:
        return False
    return type(x._memory.products[0].hidden) in PLAIN


def _each(function: Callable[[Any], Any], value: Any) -> Any:
    """Arguments, with the function applied to each `Logits` among them."""
    if type(value) in (tuple, list):
        return type(value)([_each(function, each) for each in value])
    if isinstance(value, tuple) and any(isinstance(each, Logits) for each in value):
        return _each(function, tuple(value))
    if type(value) is dict:
        return {name: _each(function, each) for name, each in value.items()}
    return function(value) if isinstance(value, Logits) else value


def _fact(function: Any, *args: Any, **kwargs: Any) -> Any:
    with torch_private.without_subclasses():
        return function(*args, **kwargs)


def is_lazy(x: Logits) -> bool:
    return not (
        x._memory.reals
        or _is_passed_to_subgraph(x)
        or _is_adopted(x)
        or is_transformed()
        or _would_be_cut_off(x)
    )


def _check_has_gradient(x: Logits) -> None:
    if x._memory.is_bypassed:
        raise RuntimeError(
            "these logits were used without being made, so no gradient of them will be: call "
            "retain_grad() or register_hook() before their first use, or do without fuse_head"
        )


def product_of(x: Any, is_read: bool = True) -> Any:
    """The `Product` of a `Logits` that is still lazy, or else the real tensor."""
    if not isinstance(x, Logits) or not is_lazy(x):
        return real(x)
    differs = check_unchanged(x._memory.sources, values=is_read, waits=False)
    product = _as_recorded(x._memory.products[x._place])
    if differs is not None:  # as for any bad value on a GPU, the results are NaN
        product = product.with_hidden(product.hidden.masked_fill(differs, math.nan))
    if product.requires_grad:
        x._memory.is_bypassed = True
    return product


def _lazily(name: str, x: Logits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a use that needs no real logits, or None."""
    memory, product = x._memory, x._memory.products[x._place]
    if name == "cross_entropy" and len(args) < 2:
        return _loss(x, *args, **kwargs)
    if name == "register_hook" and memory.is_copy and _is_fsdps(args[0]):
        # It only asks when the backward pass begins, which the copies of the layer can tell it.
        copies = [each for each in product.layer if each is not None and each.grad_fn]
        return [each.register_hook(*args) for each in copies][-1]
    if name == "to" or name in _TYPES:
        cast = _TYPES.get(name) or _cast_name(x, [*args, *kwargs.values()])
        if cast is None or CASTS[cast] == product.dtype:
            return None if cast is None else x
        return _stepped(x, [(cast, 0)])
    if kwargs or any(isinstance(each, torch.dtype | torch.memory_format) for each in args):
        return None
    if name == "contiguous":
        return _view(x, product, name, args) if x._place else x
    if name == "detach":
        return _view(x, product.detach(), name, args)
    if name == "__getitem__":
        return _indexed(x, product, args[0])
    if name in _RESHAPES:
        shape = getattr(torch.empty(product.shape, device="meta"), name)(*args).shape
        if shape[-1:] != product.shape[-1:]:
            return None
        hidden = product.hidden.reshape(*shape[:-1], product.hidden.shape[-1])
        return _view(x, product.with_hidden(hidden), name.replace("view", "reshape"), args)
    bare = name.strip("_")
    if (steps := steps_of(_IN_PLACE.get(bare, bare), x, args)) is None:
        return None
    if bare not in _IN_PLACE and name != bare + "_":
        return _stepped(x, steps)
    if memory.views or _is_tracing() or (product.requires_grad and not torch.is_grad_enabled()):
        return None
    memory.products[0] = product.with_steps([*product.steps, *steps])
    return x


def _is_fsdps(hook: Any) -> bool:
    return "torch.distributed.fsdp" in (getattr(hook, "func", hook).__module__ or "")


def _cast_name(x: Logits, given: Sequence[Any]) -> str | None:
    """For the arguments of `to`, unless they ask for more than a floating type."""
    dtype = x.dtype
    for each in given:
        if isinstance(each, torch.dtype):
            dtype = each
        elif not isinstance(each, str | torch.device) or torch.device(each) != x.device:
            return None
    return next((name for name, each in CASTS.items() if each == dtype), None)


def _stepped(x: Logits, steps: Sequence[Step]) -> Tensor:
    product = product_of(x, is_read=False)
    return _copy_of(x, product.with_steps([*product.steps, *steps]))


def _copy_of(x: Logits, product: Product) -> Any:
    return _lazy(_Memory(product, x._memory.sources, x._memory.is_copy))


def _view(x: Logits, product: Product, method: str, args: Sequence[Any]) -> Tensor:
    x._memory.products.append(_as_recorded(product))
    x._memory.views.append((x._place, method, tuple(args)))
    return _lazy(x._memory)


def _indexed(x: Logits, product: Product, index: Any) -> Tensor | None:
    """An index of the leading axes is one of the hidden states."""
    items = index if type(index) is tuple else (index,)
    tensors = [each for each in items if isinstance(each, Tensor)]
    if any(type(each) in (list, bool) or isinstance(each, Logits) for each in items):
        return None
    taken = sum(each is not None for each in items)
    taken += sum(each.ndim - 1 for each in tensors if each.dtype in (torch.bool, torch.uint8))
    reaches_classes = taken >= x.ndim or any(each is Ellipsis for each in items)
    if reaches_classes and not (type(items[-1]) is slice and items[-1] == slice(None)):
        return None
    if any(each.ndim for each in tensors):  # which makes a copy
        return _copy_of(
            x, product_of(x, is_read=False).with_hidden(_as_recorded(product).hidden[index])
        )
    if all(each is None or each is Ellipsis or type(each) in (int, slice) for each in items):
        return _view(x, product.with_hidden(product.hidden[index]), "__getitem__", (index,))
    return None


def _loss(x: Logits, target: Tensor, **options: Any) -> Tensor | None:
    """`F.cross_entropy`, which is how a model's own code usually ends."""
    legacy = [options.pop(name, None) for name in ("size_average", "reduce")]
    is_legacy = legacy != [None, None] or options.get("reduction") == "elementwise_mean"
    if x.ndim != 2 or is_legacy or target.dtype != torch.int64:
        return None
    loss = cross_entropy(x, target, **options)
    return loss if is_autocast(x) else loss.to(x.dtype)
