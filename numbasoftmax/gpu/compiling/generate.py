"""An operation as the source of the classes that `language.py` describes."""

import functools
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from ...compile_thread import imported
from ...graph.moments import is_gradient
from ...graph.nodes import Node, as_node, node, ordered
from ...graph.primitives import PRIMITIVES
from ...graph.rounds import (
    LISTED,
    Operation,
    Round,
    is_hook,
    is_state,
    ranked,
    ranking_phase,
    settled,
    threshold_of,
)
from ...graph.source import Body, Writer, as_tuple, class_names, executed, literal

# How the GPU writes the nodes that depend on the device. NAME is the node's operand.
_SPELLINGS = {
    "logits": "load_logits(params, slice)",
    "value": "load_value(params, params.NAME, ROW)",
    "converted": "as_float(load(params, params.NAME, slice, 0), FLOAT)",
    "integer": "row_value(params, params.NAME, ROW.number)",
    "element": "load_element(params, params.NAME, ROW, {})",
    "position": "(arange(1) + NAME)",
    "size": "constant(ROW.length, FLOAT)",
    "is_inside": "is_inside(ROW, {})",
    "is_column": "is_column(slice, scalar({}))",
    "is_counted": "load(params, params.NAME, slice, 0) != {}",
    "lookup": "lookup(params.table, load(params, params.NAME, slice, -1), {})",
    "indexed": "gather(params, params.NAME, ROW, {}, {}, {})",
    "matching": "matching_sum(params, params.NAME, params.NAME_ids, ROW, {}, {}, {}, {})",
    "put": "put_at(params, params.NAME, slice, {}, {}, {}, {})",
    "epsilon": "constant(EPSILON, FLOAT)",
    "is_kept": "is_kept(params, slice)",
    "perturbed": "perturbed(params, slice, {})",
    "column": "columns(slice)",
    "exists": "present(slice)",
    "keep_scale": "params.scale",
    "chain_rule": "chain_rule({}, ROW)",
    "zero_rows": "zero_rows({}, {})",
}
_FREE = ("input", "is_column", "column", "exists")  # never worth holding as something computed


class Variant(NamedTuple):
    """What a call's layouts add to an operation."""

    broadcast: frozenset[str] = frozenset()  # inputs that the caches hold, and a thread need not
    tallies: tuple[str, ...] = ()


@functools.lru_cache(maxsize=1024)
def generated(operation: Operation, variant: Variant = Variant()) -> Any:  # noqa: B008
    return executed(_Generator(operation, variant).source(), class_names(operation)[-1])


class _Holding(NamedTuple):
    """What each phase computes, and hands on. The phases are the rounds, then `epilogue`."""

    roots: list[list[Node]]
    held: list[list[Node]]

    @property
    def tiles(self) -> int:
        return max(sum(not each.per_row for each in held) for held in [[], *self.held])


def _holding(operation: Operation, variant: Variant) -> _Holding:
    """Hold what is computed, or the inputs to compute it again: whichever takes fewer tiles."""
    phases = [
        [_terms_of(each) for each in (*now.maxes, *now.sums)]
        + [each.args[1] for each in now.sums if each.op == "pick"]
        + ([*now.scan.args, now.scan] if now.scan else [])
        + ([now.cut.args[0]] if now.cut else [])
        for now in operation.rounds
    ]
    phases.append(list(operation.outputs.values()))
    known = [
        [row_max for now in operation.rounds[:k] for row_max in now.maxes]
        for k in range(len(phases))
    ]

    def plan(roots: list[list[Node]], computed: bool) -> _Holding:
        born: dict[Node, int] = {}
        last: dict[Node, int] = {}
        for phase, wanted in enumerate(roots):
            if phase == 0 and len(roots) > 1:  # early, so that they arrive beside the tile
                wanted = wanted + _loads((each for later in roots[1:] for each in later), variant)
            for each in ordered(wanted, lambda v: v in born or is_state(v) or is_hook(v)):
                loaded = each.op in ("input", "logits") and each.data not in variant.broadcast
                derived = computed and not each.per_row and each.op not in _FREE
                if each in born:
                    last[each] = phase
                elif loaded or derived or each.op in ("own_max", "scan", "value", "integer"):
                    born[each] = phase
        held = [[v for v in born if born[v] <= k < last.get(v, 0)] for k in range(len(roots) - 1)]
        return _Holding(roots, [sorted(each, key=lambda v: v.per_row) for each in held])

    again = [settled(roots, maxes) for roots, maxes in zip(phases, known, strict=True)]
    ways = [plan(phases, True), plan(again, False)]
    if any(map(_is_costly, (row_max.args[0] for now in operation.rounds for row_max in now.maxes))):
        ways.insert(1, plan(again, True))  # hold the logits, and take their exponentials again
    return min(ways, key=lambda holding: holding.tiles)


def _terms_of(reduction: Node) -> Node:
    """Of a first place, only the condition, or the row in which to look for NaN."""
    terms = reduction.args[0]
    if reduction.op == "first":
        return terms.args[0].args[0] if reduction.data == "nan" else terms.args[0]
    return terms


def _is_load(value: Node) -> bool:
    """These come first in a function, so that they are in flight together."""
    return value.op in ("input", "logits", "value", "integer")


def _is_costly(value: Node) -> bool:
    steps = ordered([value], lambda each: each.per_row or is_hook(each))
    return any(not v.per_row and v.op in PRIMITIVES and PRIMITIVES[v.op].costly for v in steps)


def _loads(roots: Iterable[Node], variant: Variant) -> list[Node]:
    """The row values and inputs that come from memory, and not from a cache."""
    found = ordered(roots, lambda each: is_state(each) or is_hook(each))
    read = (each for each in found if each.op in ("value", "integer", "input"))
    return [each for each in read if each.data not in variant.broadcast]


def _grouped(texts: list[str], empty: str = "") -> str:
    """Several as a tuple, and one by itself."""
    return as_tuple(texts) if len(texts) > 1 else (*texts, empty)[0]


class _Generator:
    def __init__(self, operation: Operation, variant: Variant) -> None:
        self.operation, self.variant = operation, variant
        self.holding, self.row = _holding(operation, variant), "slice.row"
        self.is_gradient = is_gradient(operation.graph)  # which has many divisions for each row
        language = imported("numbasoftmax.gpu.language")
        self.writer = Writer(operation, language, self.spell, "constant({}, FLOAT)")

    def spell(self, value: Node) -> Any:
        op, args = value.op, value.args
        if op == "input":
            fill = literal(self.operation.fills[value.data])
            return f"load_masked(params, params.{value.data}, slice, {fill})"
        if op == "tempered":  # beside a bias, `tempered` leaves the dividing to the load
            return f"{'divided' if self.operation.uses('logits') else 'tempered'}({{}}, {self.row})"
        if op == "exp_shifted" and args[0].op == "tempered" and not self.operation.uses("logits"):
            return f"exp_tempered({{}}, {self.row})", args[0].args[:1]
        if op == "divide" and value.data != "exact" and (self.is_gradient or not value.per_row):
            return "quotient({}, {})"
        if op == "where" and (args[0].op, args[1].op) == ("is_column", "subtract"):
            values, amount = args[1].args
            if values is args[2] and amount.per_row and not values.per_row:
                return "less_at_column({}, slice, {}, {})", (values, args[0].args[0], amount)
        template = _SPELLINGS.get(op)
        return template and template.replace("ROW", self.row).replace("NAME", str(value.data))

    def source(self) -> str:
        names, rounds = class_names(self.operation), self.operation.rounds
        members = [
            self.selecting(k, now.cut)
            if now.cut
            else [self.reduce(k), *self.rescale(now), *self.looping(k), *self.skipping(k)]
            for k, now in enumerate(rounds)
        ] or [[]]
        members[-1] += self.epilogues()
        return self.writer.module((self.attributes(k, names), m) for k, m in enumerate(members))

    def attributes(self, phase: int, names: list[str]) -> list[str]:
        operation, lines = self.operation, []
        if operation.rounds:
            now = operation.rounds[phase]
            if now.scan:
                lines.append("reverse, exclusive = {1}, {2}".format(*now.scan.data))
            elif now.cut:
                key = now.cut.args[0]
                lines += ["maxes, sums = 1, 0", f"is_ranked = {key is ranked(operation)}"]
                lines += [f'key = "{key.data}"'] * (key.op == "input")
            else:
                lines.append(f"maxes, sums = {len(now.maxes)}, {len(now.sums)}")
            firsts = sum(each.op == "first" for each in now.sums)
            totals = sum(each.op == "sum" for each in now.maxes)
            lines += [f"totals = {totals}"] * bool(totals)
            lines += [f"argmaxes = {firsts}"] * bool(firsts)
            lines += [f"previous_round = {names[phase - 1]}"] * (phase > 0)
        if phase == len(names) - 1:
            lines.append(f"masked = {literal(operation.graph.masked)}")
            lines += ["allows_fma = False"] * (not operation.fuses)
            inputs = set(operation.operands) & set(operation.graph.inputs) - self.variant.broadcast
            lines += [f"tiles = {self.holding.tiles}"] * (self.holding.tiles > max(len(inputs), 1))
            lines.append(f"operands = {operands_of(operation, self.variant)!r}".replace("'", '"'))
        return lines

    def body(self, phase: int, roots: Iterable[Node], after: int = -1, last: bool = False) -> Body:
        """A function that has unpacked the earlier states, and what round `after` held."""
        held = self.holding.held[after] if after >= 0 else []
        body = Body(self.writer, roots, held)
        if held and (scan := self.operation.rounds[after].scan):  # apart, for `reduce.py` to end
            name, others = self.writer.name(scan), [each for each in held if each is not scan]
            body.lines.append(f"{name}, {_grouped([*map(self.writer.name, others)], '_')} = held")
            body.lines += [f"{name} = end_scan(params, slice, {name}, state)"] * last
        elif held:
            body.lines.append(f"{self.listed(held)} = held")
        for k, now in enumerate(self.operation.rounds[:phase]):
            if body.needs.keys() & {*now.maxes, *now.iterates, *now.sums, now.cut}:
                maxes, sums = (
                    [self.writer.name(v) if v in body.needs else "_" for v in part]
                    for part in ([now.cut] if now.cut else now.maxes or now.iterates, now.sums)
                )
                row_max = _grouped(maxes, "_")
                whence = "state" if last and k == phase - 1 else f"{self.row}.states[{k}]"
                body.lines.append(
                    f"{row_max}, {as_tuple(sums) if set(sums) - {'_'} else '_'} = {whence}"
                )
        return body

    def listed(self, values: Collection[Node]) -> str:
        return ", ".join(map(self.writer.name, values))

    def reduced(self, body: Body, reduction: Node, terms: Node) -> str:
        """An expression for this thread's part of a reduction."""
        op, is_bare = reduction.op, self.operation.is_neutral(reduction)
        if op == "pick" and terms.op == "input":
            return (
                f"pick_stored(params, params.{terms.data}, slice, {body.text(reduction.args[1])})"
            )
        if op == "sum" and is_bare and terms.op == "where" and terms not in body.given:
            condition, yes, no = terms.args
            # Terms that a product needs anyway, as in entmax, are quicker added as they are.
            is_factor = any(v.op == "multiply" and terms in v.args for v in self.operation.nodes)
            if not (condition.per_row or is_factor) and as_node(0) in (yes, no):
                condition, yes = (condition, yes) if no is as_node(0) else (~condition, no)
                return f"sum_where({body.text(condition)}, {body.text(yes)}, slice)"
        if op == "sum" and is_bare and (shifted := self.under_entropy(terms)):
            return f"entropy_sum({body.text(terms.args[0])}, {body.text(shifted)}, slice)"
        text = body.text(terms)
        if op == "sum":
            return f"tile_sum({text}, slice)" if is_bare else f"live_sum(params, slice, {text})"
        if op == "first":  # "exists" is false only past the row's end, and not where it is masked
            is_bare &= terms.op != "exists"
        if not is_bare and (self.operation.ragged or op != "pick"):
            if not any(line.startswith("live = ") for line in body.lines):
                body.lines.append("live = live_places(params, slice)")
            ignored = {"row_max": "-math.inf", "first": "False", "pick": "0.0"}[op]
            text = f"where(live, {text}, {ignored})"
        if op == "pick":
            return f"pick({text}, slice, {body.text(reduction.args[1])})"
        if op == "first":
            return f"first_{reduction.data or 'place'}({text}, slice)"
        return f"maximum(tile_max({text}, slice), LOWEST)"

    def under_entropy(self, terms: Node) -> Node | None:
        """The shifted logits, if the terms are their tempered exponentials times themselves."""
        if terms.op != "multiply" or terms.args[1].op != "floored" or self.operation.uses("logits"):
            return None
        exps, [logs] = terms.args[0], terms.args[1].args
        return logs.args[0] if logs.op == "tempered" and exps is node("exp_shifted", logs) else None

    def reduce(self, phase: int) -> str:
        now, roots, held = (
            self.operation.rounds[phase],
            self.holding.roots[phase],
            self.holding.held[phase],
        )
        self.row = "slice.row"
        body = self.body(phase + bool(now.iterates), [*roots, *held], phase - 1)
        body.start_with(_is_load)
        owns = {each.args[0]: each for each in body.needs if each.op == "own_max"}
        terms = dict(zip((*now.maxes, *now.sums), roots, strict=False))
        # What branches comes first, while only the inputs are held.
        for each in sorted(terms, key=lambda v: v.op != "pick" and v.data != "nan"):
            text = self.reduced(body, each, terms[each])
            body.lines.append(f"{self.writer.name(owns.get(each, each))} = {text}")
        maxes = [self.writer.name(owns.get(row_max, row_max)) for row_max in now.maxes]
        kept = _grouped([body.variable(each) for each in held if each is not now.scan], "0")
        sums = as_tuple([self.writer.name(each) for each in now.sums])
        state = f"({_grouped(maxes, 'constant(0.0, FLOAT)')}, {sums})"
        if now.scan:
            name, rows = self.writer.name(now.scan), ", ".join(map(body.text, roots[:-1]))
            body.lines.append(f"{name}, state = start_scan(params, slice, OP.lift({rows}))")
            kept, state = f"({name}, {kept})", "state"
        body.lines.append(f"return {kept}, {state}")
        return body.function(f"reduce(params, slice{', held' * bool(phase)})")

    def rescale(self, now: Round) -> list[str]:
        if not now.maxes:
            return []
        self.row = "row"
        body = Body(self.writer, now.rescaled)
        owns = {each.args[0]: self.writer.name(each) for each in body.needs if each.op == "own_max"}
        mine = [owns.get(row_max, "_") for row_max in now.maxes]
        sums = as_tuple([self.writer.name(each) for each in now.sums])
        body.lines.append(f"{_grouped(mine)}, {sums} = state")
        risen = "maxes" if len(mine) > 1 else self.writer.name(now.maxes[0])
        body.lines += [f"{self.listed(now.maxes)} = maxes"] * (len(mine) > 1)
        body.lines.append(f"return {as_tuple([body.text(each) for each in now.rescaled])}")
        return [body.function(f"rescale(row, state, {risen})")]

    def looping(self, phase: int) -> list[str]:
        now, self.row = self.operation.rounds[phase], "row"
        if not now.iterates:
            return []

        def listed(body: Body, values: Iterable[Node]) -> str:
            return _grouped([body.text(each) for each in values])

        starts = [each.args[0] for each in now.iterates]
        first = self.body(phase, starts)
        first.lines.append(f"return {listed(first, starts)}")
        later = self.body(phase + 1, [*now.again, *now.nexts], last=True)
        later.lines.append(f"return {listed(later, now.again)}, {listed(later, now.nexts)}")
        return [
            first.function("first_iterate(params, row)"),
            later.function("next_iterate(params, row, state)"),
        ]

    def selecting(self, phase: int, cut: Node) -> list[str]:
        self.row, held = "slice.row", self.holding.held[phase]
        key, *numbers = self.holding.roots[phase][0], *cut.args[1:]
        reading = self.body(phase, [key, *held], phase - 1)
        keys, kept = self.keys(reading, key), [reading.variable(each) for each in held]
        reading.lines.append(f"return {_grouped(kept, '0')}, {keys}")
        self.row = "row"
        body, name = self.body(phase, numbers), "list_top" if cut.data == LISTED else "filter_cut"
        body.lines.append(
            f"return {name}(params, row, source, {', '.join(map(body.text, numbers))})"
        )
        return [
            reading.function("reduce(params, slice, held)"),
            "def rescale(row, state, row_max):\n    return ()\n",
            body.function("select(params, row, source)"),
        ]

    def keys(self, body: Body, key: Node) -> str:
        """The keys of a selection, and -inf wherever no element takes part."""
        if self.operation.is_neutral(node("row_max", key)):
            return body.text(key)
        return f"where(live_places(params, slice), {body.text(key)}, -math.inf)"

    def skipping(self, phase: int) -> list[str]:
        if phase == ranking_phase(self.operation) and (key := ranked(self.operation)):
            self.row = "slice.row"
            body = self.body(phase, [key], phase)
            body.lines.append(f"return highest({self.keys(body, key)})")
            return [body.function("chunk_max(params, slice, held)")]
        self.row = "row"
        if not (threshold := threshold_of(self.operation, phase)):
            return []
        body = self.body(phase + bool(self.operation.rounds[phase].iterates), [threshold])
        body.lines.append(f"return {body.text(threshold)}")
        return [body.function("threshold(params, row)")]

    def epilogues(self) -> list[str]:
        operation, phase = self.operation, len(self.operation.rounds)
        outputs = dict(zip(operation.outputs, self.holding.roots[-1], strict=True))
        tallies = {name: outputs.pop(name) for name in self.variant.tallies}
        methods = []
        self.row = "slice.row"
        if outputs:
            body = self.body(phase, outputs.values(), phase - 1, last=True)
            if not phase:  # after a round, they would crowd the registers that hold the row
                body.start_with(_is_load)
            body.start_with(lambda each: each.per_row)
            texts = {name: self.written(body, name, value) for name, value in outputs.items()}
            first = texts.pop("out")
            body.lines += [
                f"store(params, params.{name}, slice, {text})" for name, text in texts.items()
            ]
            body.lines.append(f"return {first}")
            methods.append(
                body.function(
                    "epilogue(params, slice, held, state)" if phase else "compute(params, slice)"
                )
            )
        if tallies:
            body = self.body(phase, tallies.values(), phase - 1, last=True)
            texts_ = [
                f"whole(slice, blanked(params, slice, {body.text(v)}))" for v in tallies.values()
            ]
            body.lines.append(f"return {functools.reduce('join({}, {})'.format, texts_)}")
            methods.append(body.function("column_terms(params, slice, held, state)"))
        if results := {name: each for name, each in operation.results.items() if name != LISTED}:
            self.row = "row"
            body = self.body(phase, results.values(), last=True)
            for name, value in results.items():
                body.lines.append(f"set_row_value(params, params.{name}, row, {body.text(value)})")
            methods.append(body.function("row_epilogue(params, row, state)"))
        return methods

    def written(self, body: Body, name: str, value: Node) -> str:
        """`store_result` sees to a masked element of `out` that comes out as NaN."""
        if value.boolean:
            return "present(slice)" if value.is_constant else body.text(value)
        reduces = bool(self.operation.rounds) and name == "out"
        blank = reduces and self.operation.is_blank(self.operation.outputs[name])
        return body.text(value) if blank else f"blanked(params, slice, {body.text(value)})"


def operands_of(operation: Operation, variant: Variant = Variant()) -> tuple[str, ...]:  # noqa: B008
    """All that the source depends on, of a call. An edit of it serves the calls that agree."""
    counts = operation.ragged and any(
        each.op == "pick" or each.data for now in operation.rounds for each in now.maxes + now.sums
    )
    options = ["bias"] * operation.uses("logits") + ["mask"] * counts
    return (
        *operation.operands,
        *options,
        *operation.outputs,
        *operation.results,
        *(f"tally {n}" for n in variant.tallies),
    )
