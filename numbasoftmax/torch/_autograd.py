"""`evaluate`, which every function calls: one autograd function and one operator for any program.

    evaluate ── plain tensors, in eager mode ──> a launcher: the kernels, then Evaluate
        └──> torch.ops.numbasoftmax.evaluate ──> Evaluate ──> the operator again ──> the kernels

A call that needs no gradient skips `Evaluate`. A derivative is one more program, which goes the
same way, so there are derivatives of every order. It comes from the program's graph, unless
`_gradients.py` has one that is written by hand.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import __version__, torch_private
from ..job import ONE
from ..launcher import STAND_INS, example, in_turn, on_host
from ..ops.dispatch import launched
from ._operands import Dim, as_axis, as_operand, packed, unpacked
from ._operators import (
    LIBRARY,
    Context,
    eager,
    eager_mode,
    is_differentiated,
    is_direct,
    is_learned,
    is_transformed,
    needs_real,
    operator,
    result_like,
)
from ._programs import (
    WHOLE,
    Call,
    Names,
    Operands,
    Shapes,
    call_of,
    empty_results,
    program_of,
    run,
    unsaved,
)

Saved = dict[str, Any]  # what a backward pass gets, by name
Gradients = Mapping[str, Tensor]
_SLOTS = 32  # as many tensors as a kernel takes


class Slot(NamedTuple):
    """Stands for an operand or a result, while it is decided what to save."""

    place: int  # among the operands, and then the results
    dtype: torch.dtype | None  # None for a number


class Written(NamedTuple):
    """A gradient that is written by hand. By default it is that of a program's first result."""

    backward: Callable[[Call, Saved, Any, Names], Gradients]
    # From the operands, the results and the names that need a gradient: the slots and constants
    # that `backward` gets. With None, this call takes the gradient of the graph after all.
    saves: Callable[[Saved, Sequence[Slot], Names], Saved | None] = lambda operands, *_: operands
    # The text that adds statistics to the results, for the gradients of these names.
    saving: Callable[[Call, Names], str] = lambda call, _: call.text
    # How many results come before those. With it, `backward` gets them too, and every `dy`.
    results: Callable[[Call], int] | None = None
    is_linear: bool = False  # and its own transpose, so `backward` serves forward mode too
    # The same results from formulas, for `torch.func` and forward mode, if there is no graph.
    from_formulas: Callable[[Call, Operands], Sequence[Tensor]] | None = None


WRITTEN: dict[str, Written] = {}  # `_gradients.py` fills it

# For each kind of tensor that has no memory of its own: its test, and what replaces `evaluate`.
ROUTES: list[tuple[Callable[[Any], bool], Callable[..., Sequence[Tensor]]]] = []


def evaluate(
    program: str,
    operands: Operands,
    dim: Dim = -1,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
    causal: bool | str = False,
) -> Sequence[Tensor]:
    """A program's results. An operand that is None is left out."""
    given = {n: as_operand(n, x) for n, x in operands.items() if x is not None}
    if torch.compiler.is_dynamo_compiling() or not is_direct(_tensors_of(given.values())):
        for takes, route in ROUTES:
            if any(takes(x) for x in given.values()):
                return route(program, given, dim, keepdim, dtype, causal)
        return _evaluate(*packed(program, given, dim, keepdim, dtype, causal))
    given = {name: x for name, x in given.items() if x is not ONE}
    call = call_of(program, tuple(given), as_axis(dim), keepdim, dtype, causal)
    return _launch(call, _beside_first(tuple(given.values())))


def _tensors_of(values: Iterable[Any]) -> list[Tensor]:
    return [x for x in values if isinstance(x, Tensor)]


def _beside_first(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """The kernels take a row value from the host, but the gradient of one is made on the GPU."""
    tensors = _tensors_of(map(example, operands))
    if not (tensors and tensors[0].is_cuda and any(x.is_cpu and x.requires_grad for x in tensors)):
        return operands
    needs_real(*operands)
    return tuple(x.to(tensors[0].device) if is_learned(x) else x for x in operands)


# The autograd function.


@launched("call")
def _launch(call: Call, operands: tuple[Any, ...]) -> Sequence[Tensor]:
    """An eager call. Its launcher runs the kernels, and then hands their results to autograd."""
    if torch.is_grad_enabled() and any(type(x) in STAND_INS and x.late for x in operands):
        needs_real(*operands)  # to tell whether the result of an earlier call has a gradient
    if not (wanted := _wanted(call, operands)):
        return run(call, operands)
    saving, count = saving_call(call, wanted)
    with torch.no_grad():
        # The host reads a value of no axes as a number, and PyTorch warns if it is learned.
        read = [on_host(Tensor.detach, x) if is_learned(x) and not x.ndim else x for x in operands]
        results = run(saving, tuple(read))
    everything = *operands, *results
    plan = _plan(saving, wanted, _types_of(everything))
    in_turn(_apply, plan, (tuple(results[:count]), *plan.saved_of(everything)), *operands)
    return results[:count]


def _wanted(call: Call, operands: Sequence[Any]) -> Names:
    return tuple(compress(call.names, map(is_learned, operands))) if torch.is_grad_enabled() else ()


@functools.lru_cache(maxsize=4096)
def saving_call(call: Call, wanted: Names) -> tuple[Call, int | None]:
    """The call that saves statistics for these gradients, and how many results come before them."""
    if "|" in call.text:
        return call, None
    if written := WRITTEN.get(call.name):
        saving = call_of(written.saving(call, wanted), call.names, *call.options)
        return saving, None if saving.text == call.text else _count(call, written)
    text = with_saving(call, wanted)
    # `dtype` would round the statistics.
    if call.name in WHOLE or call.dtype is not None or not (count := program_of(text).saved):
        return call, None
    saving = call_of(f"{text} {count},{__version__}", call.names, *call.options)
    return saving, len(program_of(call.text).graph.results)


def with_saving(call: Call, wanted: Names) -> str:
    return f"{call.text}|saving {','.join(wanted)}"


def _count(call: Call, written: Written | None) -> int:
    return written.results(call) if written and written.results else 1


@dataclass(frozen=True, eq=False)
class Plan:
    """What a call saves for its backward pass. Places count its operands, and then its results."""

    call: Call
    wanted: Names
    written: Written | None
    tensors: Mapping[str, int]  # the place of each
    numbers: Mapping[str, int]
    constants: Mapping[str, Any]
    differentiable: int  # so many of the first results are

    def saved_of(self, everything: Sequence[Any]) -> tuple[tuple[Any, ...], ...]:
        groups = self.tensors, self.numbers
        return tuple(tuple(everything[place] for place in each.values()) for each in groups)


@functools.lru_cache(maxsize=4096)
def _plan(call: Call, wanted: Names, types: tuple[torch.dtype | None, ...]) -> Plan:
    slots = [Slot(*each) for each in enumerate(types)]
    operands, results = dict(zip(call.names, slots, strict=False)), slots[len(call.names) :]
    written = WRITTEN.get(call.name)
    count = _count(call, written)
    if not written or (saved := written.saves(dict(operands), results, wanted)) is None:
        written = None
        count = len(results) - (0 if call.name in WHOLE else program_of(call.text).saved)
        saved = operands
    if not written or written.results:
        saved |= {f"statistic {k}": each for k, each in enumerate(results[count:])}
    kept = {name: each for name, each in saved.items() if isinstance(each, Slot)}
    tensors = {name: slot.place for name, slot in kept.items() if slot.dtype}
    numbers = {name: slot.place for name, slot in kept.items() if not slot.dtype}
    constants = {name: each for name, each in saved.items() if name not in kept}
    return Plan(call, wanted, written, tensors, numbers, constants, count)


def _types_of(values: Iterable[Any]) -> tuple[torch.dtype | None, ...]:
    """A stand-in has the name of its type, and a number has none."""
    types = (getattr(x, "dtype", None) for x in values)
    return tuple(getattr(torch, each) if isinstance(each, str) else each for each in types)


class Evaluate(torch.autograd.Function):
    """Its arguments are a `Plan`, what a launcher made, and the operands.

    What it made is the results, and the tensors and numbers to save. The operator has no launcher,
    so it gives the `Call` and None.
    """

    @staticmethod
    def forward(plan: Any, made: Any, *operands: Any) -> tuple[Tensor, ...]:
        return made[0] if made else tuple(_dispatched(plan, operands))

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], results: Sequence[Tensor]) -> None:
        if made := inputs[1]:
            plan, (_, tensors, numbers) = inputs[0], made
        else:
            call, _, *operands = inputs
            wanted = tuple(compress(call.names, ctx.needs_input_grad[2:]))
            plan = _plan(call, wanted, _types_of([*operands, *results]))
            tensors, numbers = plan.saved_of([*operands, *results])
            ctx.save_for_forward(*_tensors_of(operands))
            ctx.operands = [None if isinstance(x, Tensor) else x for x in operands]
            ctx.results = len(results)
        if len(results) > 1:
            ctx.mark_non_differentiable(*results[plan.differentiable :])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.state = plan, numbers

    @staticmethod
    def backward(ctx: Context, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, numbers = ctx.state
        return _backward(plan, numbers, ctx.saved_tensors, dys)

    @staticmethod
    def jvp(ctx: Context, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, written, tensors = ctx.state[0].call, ctx.state[0].written, iter(ctx.saved_tensors)
        values = [next(tensors) if x is None else x for x in ctx.operands]
        operands = dict(zip(call.names, values, strict=True))
        moved = {n: t for n, t in zip(call.names, tangents[2:], strict=True) if t is not None}
        if written and written.is_linear:
            (change,) = written.backward(call, operands, moved["x"], ("x",)).values()
            return change, *[None] * (ctx.results - 1)
        text = f"{_with_graph(call)}|tangent {','.join(moved)}"
        operands |= zip(program_of(text).seeds, moved.values(), strict=True)
        graph, changes = program_of(call.text).graph, evaluate(text, operands, *call.options)
        pairs = zip(graph.results, changes, strict=True)
        return tuple(None if name in graph.integers else change for name, change in pairs)

    @staticmethod
    def vmap(
        info: Any, places: Sequence[int | None], call: Call, _: None, *operands: Any
    ) -> tuple[tuple[Tensor, ...], int]:
        given = dict(zip(call.names, operands, strict=True))
        batched = {
            n: place for n, place in zip(call.names, places[2:], strict=True) if place is not None
        }
        # Random numbers go by an element's place in its sample, so samples cannot share a call.
        apart = call.name in WHOLE or "offsets" in batched
        return (_one_by_one if apart else _as_more_rows)(call, given, batched, info.batch_size)


# `Evaluate.apply`, less its first microseconds, which only `torch.func` needs.
_apply = torch_private.FunctionBase.__dict__["apply"].__get__(None, Evaluate)


def linked(result: Tensor, backward: Callable[[Tensor], Gradients], inputs: Operands) -> Tensor:
    """Give a tensor that no program made a place in autograd's graph."""
    made = (result,), (), (backward,)
    return _apply(_link_plan(tuple(inputs)), made, *inputs.values())[0]


@functools.cache
def _link_plan(names: Names) -> Plan:
    call = call_of("link", names, -1, False, None, False)
    written = Written(lambda call, saved, dy, wanted: saved["backward"](dy))
    return Plan(call, names, written, {}, {"backward": 0}, {}, 1)


def _backward_mode() -> bool | None:
    """A backward pass that will have derivatives of its own takes no launcher."""
    return None if torch.is_grad_enabled() else eager_mode()


@eager("plan", setting=_backward_mode)
def _backward(
    plan: Plan, numbers: Sequence[Any], tensors: Sequence[Tensor], dys: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The gradient of each argument of `Evaluate`."""
    saved = dict(zip([*plan.tensors, *plan.numbers], [*tensors, *numbers], strict=True))
    saved |= plan.constants
    if not plan.written:
        found = gradients(plan.call, saved, dys, plan.wanted)
    elif all(dy is None for dy in dys[: plan.differentiable]):
        found = {}
    else:
        above = dys[: plan.differentiable] if plan.written.results else dys[0]
        found = plan.written.backward(plan.call, saved, above, plan.wanted)
    return None, None, *map(found.get, plan.call.names)


def gradients(
    call: Call, saved: Operands, dys: Sequence[Tensor | None], wanted: Names
) -> Gradients:
    """The gradients of a call, from its graph. `saved` has its operands, and any statistics."""
    if all(dy is None for dy in dys):
        return {}
    text, operands = gradient_program(call, saved, dys, wanted)
    return dict(zip(wanted, evaluate(text, operands, *call.options), strict=True))


def gradient_program(
    call: Call, saved: Operands, dys: Sequence[Tensor | None], wanted: Names
) -> tuple[str, Operands]:
    """The program that gives them, and its operands."""
    text, seeds = _with_graph(call), [dy for dy in dys if dy is not None]
    if call.saves and is_differentiated():  # the statistics would be constants
        text = unsaved(text)
    given = (
        name
        for name, dy in zip(program_of(text).graph.results, dys, strict=False)
        if dy is not None
    )
    text = f"{text}|gradient {','.join(wanted)} {','.join(given)}"
    program = program_of(text)
    seeds += [saved[f"statistic {place}"] for place in program.reads]
    operands = {name: saved[name] for name in call.names}
    return text, operands | dict(zip(program.seeds, seeds, strict=True))


def gradients_from_formulas(
    call: Call, saved: Operands, dys: Sequence[Tensor | None], wanted: Names
) -> Gradients:
    """For what a gradient that is written by hand leaves out, such as its own derivatives."""
    needs_real(*dys)
    from_formulas: Any = WRITTEN[call.name].from_formulas
    used = [place for place, dy in enumerate(dys) if dy is not None]

    def results(learned: Operands) -> list[Tensor]:
        made = from_formulas(call, {**saved, **learned})
        return [made[place] for place in used]

    backward = torch.func.vjp(results, {name: saved[name] for name in wanted})[1]
    return backward([dys[place] for place in used])[0]


def _with_graph(call: Call) -> str:
    """The text of a call that is to be differentiated by its graph."""
    if call.name in WHOLE or call.name.startswith("slice_"):  # a slice's statistics are constants
        raise RuntimeError(
            "this function has no second derivatives or forward mode: use PyTorch's own here"
        )
    return call.text


def _one_by_one(
    call: Call, operands: Operands, batched: Mapping[str, int], size: int
) -> tuple[tuple[Tensor, ...], int]:
    """`vmap` as a loop. It gives the results, and the axis of their batch."""
    samples = []
    for k in range(size):
        own = {name: operands[name].select(axis, k) for name, axis in batched.items()}
        samples.append(evaluate(call.text, {**operands, **own}, *call.options))
    return tuple(map(torch.stack, zip(*samples, strict=True))), 0


def _as_more_rows(
    call: Call, operands: Operands, batched: Mapping[str, int], size: int
) -> tuple[tuple[Tensor, ...], int]:
    """`vmap` as one call, in which the batch is one more axis of rows."""
    graph, _, likes, *_ = program_of(call.text)
    tensors = {
        name: x.movedim(batched[name], 0) if name in batched else x[None]
        for name, x in operands.items()
        if isinstance(x, Tensor)
    }
    own = {name: tensor.shape[1:] for name, tensor in tensors.items()}
    shapes, first = Shapes(graph, own, call.dim), next(n for n in graph.inputs if n in tensors)
    at = 1 if "offsets" in tensors else 0  # sequences lie along axis 0

    def lifted(name: str, tensor: Tensor) -> Tensor:
        if name == "offsets":
            return tensor[0]
        shape = shapes.aligned(own[name]) if name in graph.values else shapes.padded(own[name])
        if name == "lengths" and shapes.axes:  # it has no axis for the row
            shape = shape[1:]
        tensor = tensor.reshape(len(tensor), *shape)
        if name == first or name in likes:  # each sample has a gradient of its own
            tensor = tensor.expand(size, *shape)
        return tensor.movedim(0, at)

    dim = 0 if at else tuple(axis + 1 for axis in shapes.axes)
    operands = {**operands, **{name: lifted(name, tensor) for name, tensor in tensors.items()}}
    results = evaluate(call.text, operands, dim, *call.options[1:])
    if not likes:
        return tuple(results), at
    pairs = zip(results, likes, strict=True)
    return tuple(result.movedim(at, 0).reshape(size, *own[name]) for result, name in pairs), 0


# The operator.


@operator(lambda *arguments: empty_results(*unpacked(*arguments)))
def _evaluate(
    program: str,
    names: str,
    tensors: Sequence[Tensor],
    reals: Sequence[float],
    integers: Sequence[int],
    dim: Sequence[int] | None,
    keepdim: bool,
    dtype: torch.dtype | None,
    causal: str,
) -> list[Tensor]:
    options = dim, keepdim, dtype, causal
    return _as_promised(*unpacked(program, names, tensors, reals, integers, *options))


def _as_promised(call: Call, operands: Sequence[Any]) -> list[Tensor]:
    """The results, with the strides of `empty_results`, on which a compiled graph relies."""
    results = list(run(call, tuple(operands)))
    for place, name in enumerate(() if call.name in WHOLE else program_of(call.text).likes):
        got, like = results[place], operands[call.names.index(name)]
        if got.stride() != like.stride():  # a sum may have others
            promised = result_like(like.to("meta"))
            if got.stride() != promised.stride():
                results[place] = torch.empty_like(promised, device=got.device).copy_(got)
    return results


def _dispatched(call: Call, operands: Sequence[Any]) -> Sequence[Tensor]:
    """The operator from below autograd, which is where tracers and tensor subclasses see it."""
    if is_direct(_tensors_of(operands)):  # as when compiled code runs
        return _as_promised(call, operands)
    arguments = packed(call.text, dict(zip(call.names, operands, strict=True)), *call.options)
    with torch_private.below_autograd():
        return _evaluate(*arguments)


def _differentiated(*arguments: Any) -> list[Tensor]:
    """The operator, as autograd and `torch.func` meet it."""
    call, operands = unpacked(*arguments)
    if is_transformed():
        if call.name in WRITTEN and (from_formulas := WRITTEN[call.name].from_formulas):
            return list(from_formulas(call, dict(zip(call.names, operands, strict=True))))
        return list(Evaluate.apply(call, None, *operands))
    if not (wanted := _wanted(call, operands)):
        return list(_dispatched(call, operands))
    saving, count = saving_call(call, wanted)
    return list(_apply(saving, None, *_beside_first(tuple(operands)))[:count])


def _evaluate_one(place: int, program: str, names: str, *rest: Any) -> Tensor:
    options, slots = rest[:6], rest[6:]
    return _evaluate(program, names, [x for x in slots if x is not None], *options)[place]


def _looped(program: str, names: str, tensors: Sequence[Tensor], *options: Any) -> list[Tensor]:
    """The operator under `is_grads_batched=True` and `vectorize=True`.

    They use an older vmap, which loops over an operator only if it has no lists of tensors.
    """
    call, operands = unpacked(program, names, tensors, *options)
    is_whole = call.name in WHOLE
    count = len(empty_results(call, operands) if is_whole else program_of(call.text).graph.results)
    one = torch.ops.numbasoftmax.evaluate_one
    return [one(place, program, names, *options, *tensors) for place in range(count)]


ONE_RESULT = (
    "(int place, str program, str names, float[] reals, int[] integers, int[]? dim, bool keepdim, "
    "ScalarType? dtype, str causal, "
    + ", ".join(f"Tensor? tensor{k}=None" for k in range(_SLOTS))
    + ") -> Tensor"
)
LIBRARY.define("evaluate_one" + ONE_RESULT)
LIBRARY.impl("evaluate_one", _evaluate_one, "CompositeImplicitAutograd")
LIBRARY.impl("evaluate", _looped, "Batched")
LIBRARY.impl("evaluate", _differentiated, "Autograd")
LIBRARY.impl("evaluate", _differentiated, "FuncTorchDynamicLayerFrontMode")
