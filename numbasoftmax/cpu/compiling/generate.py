"""An operation as the source of the classes that `language.py` describes."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...compile_thread import imported
from ...graph.mistakes import TooLarge
from ...graph.nodes import Node, node, ordered
from ...graph.primitives import PRIMITIVES
from ...graph.rounds import Operation, Round, is_hook, is_state, ranked, settled, threshold_of
from ...graph.source import Body, Writer, as_tuple, class_names, executed, literal
from ..spec import MOST_FIELDS, MOST_ROUNDS, MOST_SUMS

# What a scan passes over, in the places that take no part.
_SKIPPED = {"sum": -0.0, "prod": 1.0, "max": -math.inf, "logsumexp": -math.inf, "linear": -0.0}

# How the CPU writes the nodes that depend on the device. NAME is the node's operand.
_SPELLINGS = {
    "logits": "load_logits(at, row)",
    "value": "load(at.NAME, at.inside)",
    "converted": "load(at.NAME, at.live)",
    "integer": "load_integers(at.NAME, at.inside)",
    "position": "position(at, NAME)",
    "size": "full_like(at.job.zero, at.job.width)",
    "is_inside": "is_inside(at, {})",
    "is_column": "is_column(at, row, {})",
    "is_counted": "load_integers(at.NAME, at.live) != {}",
    "lookup": "lookup(at.table, load_integers(at.NAME, at.live), {})",
    "indexed": "gather(at, at.NAME, {}, {}, {})",
    "matching": "sum_by_id(at, row, NUMBER, at.NAME, at.NAME_ids, {}, {}, {}, {})",
    "put": "put_at(at, at.NAME, {}, {}, {}, {})",
    "epsilon": "epsilon(at.job.zero)",
    "is_kept": "is_kept(at, row.words)",
    "perturbed": "perturbed(at, row, {})",
    "column": "columns(at, row)",
    "exists": "at.inside",
    "keep_scale": "full_like(at.job.zero, at.job.scale)",
    "tempered": "tempered(at, row, {})",
    "chain_rule": "chain_rule(at, row, {})",
    "zero_rows": "where({}, 0.0, {})",
}


@functools.lru_cache(maxsize=1024)
def generated(operation: Operation, takes_top: bool = False) -> Any:
    """With `takes_top`, the row `out` is not written: one more round selects by it."""
    if takes_top:
        top = node("row_max", operation.outputs["out"], data="top")
        rounds = *operation.rounds, Round((top,), (), ())
        purposes = {**operation.purposes, top: "the keys, of which the largest are selected"}
        operation = replace(operation, rounds=rounds, outputs={}, purposes=purposes)
    return executed(_Generator(operation).source(), class_names(operation)[-1])


class _Round:
    """What a round's class computes, once the maxima are settled."""

    def __init__(self, now: Round, all_maxes: list[Node]) -> None:
        cut = now.cut
        self.maxes = (cut,) if cut else now.maxes  # a cut is stored in a maximum's place
        self.sums, self.scan, self.iterates = now.sums, now.scan, now.iterates
        self.bases = settled((each.args[0] for each in self.maxes), all_maxes)
        self.terms = settled((each.args[0] for each in self.sums), all_maxes)
        self.scanned = settled(now.scan.args, all_maxes) if now.scan else []
        self.offered: list[Node] = []  # a selection's keys and their payloads
        self.settings: list[Node] = []
        if cut:
            key, scale, *self.settings, peak = settled(cut.args, all_maxes)
            self.offered = [key, node("exp_shifted", (key - peak) * scale)]
        elif self.maxes and self.maxes[0].data == "top":
            self.offered = self.bases * 2
        self.notes = False  # its first pass notes the maximum of each chunk
        self.remembered: list[Node] = []  # by its `row_epilogue`


def _choose_notes(rounds: list[_Round]) -> None:
    """A selection needs notes of its keys. They are free where a round takes their maximum."""
    since, noted = 0, None
    for phase, now in enumerate(rounds):
        if now.offered and (key := now.offered[0]) is not noted:
            next(each for each in rounds[since:] if each.bases[:1] == [key]).notes = True
        if now.offered:
            since, noted = phase + 1, key


def _is_leaf(value: Node) -> bool:
    return is_state(value) or is_hook(value)


def _is_known(value: Node) -> bool:
    """Whether a pass reads it, and computes nothing behind it."""
    return value.per_row or is_state(value)


class _Generator:
    """A row's passes follow each other, so a maximum is the whole row's before any sum is taken."""

    def __init__(self, operation: Operation) -> None:
        self.operation, language = operation, imported("numbasoftmax.cpu.language")
        self.writer = Writer(operation, language, self.spell, "full_like(at.job.zero, {})")
        self.maxes = [row_max for now in operation.rounds for row_max in now.maxes]
        self.rounds = rounds = [_Round(now, self.maxes) for now in operation.rounds]
        _choose_notes(rounds)
        outputs = settled(operation.outputs.values(), self.maxes)
        self.outputs = dict(zip(operation.outputs, outputs, strict=True))
        self.phases = {
            each: phase
            for phase, now in enumerate(rounds)
            for each in (*now.maxes, *now.iterates, *now.sums, now.scan)
            if each
        }
        # The buffer's first plane is for what is kept. A scan has one for each of its rows.
        self.planes, self.plane_count = dict[Node, int](), 1
        for scan in (now.scan for now in rounds if now.scan):
            self.planes[scan] = self.plane_count
            self.plane_count += len(scan.args)
        iterates = [each for now in rounds for each in now.iterates]
        self.state = {iterate: place for place, iterate in enumerate(iterates)}
        is_plain = len(rounds) == 1 and self.maxes and not rounds[0].offered
        self.logits = rounds[0].bases[0] if is_plain else None
        # A row that one thread takes whole may be too long for the buffer.
        self.kept = None if iterates or any(now.offered for now in rounds) else self.worth_keeping()

    def worth_keeping(self) -> Node | None:
        """The last costly value that both the last terms and the result need."""
        summed = set(ordered(self.rounds[-1].terms if self.rounds else (), _is_known))
        both = ordered(self.outputs.values(), _is_known)
        costly = (each for each in both if each.op in PRIMITIVES and PRIMITIVES[each.op].costly)
        return next((v for v in reversed(list(costly)) if v in summed and not v.per_row), None)

    def spell(self, value: Node) -> Any:
        if value.op == "input":
            fill, loaded = self.operation.fills[value.data], f"load(at.{value.data}, at.live)"
            return f"where(at.live, {loaded}, {literal(fill)})" if fill else loaded
        if value.op == "exp_shifted" and value.args[0].op == "tempered":
            return "exp_tempered(at, row, {})", value.args[0].args[:1]
        template = _SPELLINGS.get(value.op)
        if template and value.op == "matching":
            names = dict.fromkeys(v.data for v in self.operation.nodes if v.op == "matching")
            template = template.replace("NUMBER", str(list(names).index(value.data)))
        return template and template.replace("NAME", str(value.data))

    def phase(self, value: Node) -> int:
        """The last round that it waits for, or -1. What is costly is worked out in the first."""
        phases = self.phases
        for each in ordered([value], lambda v: v in phases or _is_leaf(v)):
            if each not in phases:
                args = () if _is_leaf(each) else each.args
                phases[each] = max((phases[arg] for arg in args), default=-1)
        costly = value.op in PRIMITIVES and PRIMITIVES[value.op].costly
        return max(phases[value], 0) if costly else phases[value]

    def body(
        self, phase: int, roots: Iterable[Node], given: tuple[Node | None, str] = (None, "")
    ) -> Body:
        """A function in a round. What earlier rounds alone decide is worked out in those."""
        roots, value, name = list(roots), *given

        def is_past(each: Node) -> bool:
            earlier = each.per_row and not each.boolean and 0 <= self.phase(each) < phase
            return earlier or each.op == "iterate"

        found = ordered(roots, lambda each: each is value or is_past(each) or _is_leaf(each))
        past = [each for each in found if is_past(each)]
        body = Body(self.writer, roots, [*past, *(each for each in found if each is value)])
        if value in found:
            body.lines.append(f"{self.writer.name(value)} = {name}")
        for each in past:
            if each not in self.state:
                self.state[each] = len(self.state)
                self.rounds[self.phase(each)].remembered.append(each)
            body.lines.append(f"{self.writer.name(each)} = recall(at, row, {self.state[each]})")
        for each in found:
            if is_state(each) and not is_past(each):
                body.lines.append(f"{self.writer.name(each)} = {self.reading(each, phase)}")
        return body

    def reading(self, state: Node, phase: int) -> str:
        """An expression for a scan, or for one of the present round's reductions."""
        if state in self.planes:
            return f"scanned(at, row, {self.planes[state]})"
        now = self.rounds[phase]
        if state in now.maxes:
            return f"max_of(at, row, {now.maxes.index(state)})"
        return f"sum_of(at, row, {now.sums.index(state)})"

    def returning(self, phase: int, signature: str, value: Node) -> str:
        body = self.body(phase, [value])
        body.lines.append(f"return {body.text(value)}")
        return body.function(signature)

    def source(self) -> str:
        rounds, names = self.rounds, class_names(self.operation)
        members: list[list[str]] = [[] for _ in names]
        writing = [self.epilogue()] if self.outputs else []
        writers = (
            self.maxima,
            self.terms,
            self.rescale,
            self.looping,
            self.limits,
            self.row_epilogue,
        )
        for phase in reversed(range(len(rounds))):  # later ones say what to remember
            members[phase] = [member for write in writers for member in write(phase)]
        members[-1] += writing
        most = max((max(len(now.maxes), len(now.sums)) for now in rounds), default=0)
        if most > MOST_SUMS or len(self.state) + 2 * most > MOST_FIELDS or len(names) > MOST_ROUNDS:
            raise TooLarge(f"{self.operation.name} has too many reductions: use two formulas")
        attributes = [list(self.round_attributes(k, names)) for k in range(len(rounds))] or [[]]
        attributes[-1] += self.last_attributes()
        return self.writer.module(zip(attributes, members, strict=True))

    def round_attributes(self, phase: int, names: list[str]) -> Iterator[str]:
        now = self.rounds[phase]
        yield f"maxes, sums = {len(now.maxes)}, {1 if now.settings else len(now.sums)}"
        if phase:
            yield f"previous_round = {names[phase - 1]}"
        if now.notes:
            yield "notes = True"
        if now.offered:
            yield f'selects = "{"cut" if now.settings else "top"}"'
        if now.scan:
            values = *now.scan.data, self.planes[now.scan]
            yield f"scan, reverse, exclusive, plane = {', '.join(map(repr, values))}"

    def last_attributes(self) -> list[str]:
        operation, out = self.operation, self.outputs.get("out")
        summed = ordered(each for now in self.rounds for each in now.terms)
        is_single = len(self.outputs) == len(self.rounds) == len(self.state) == len(self.maxes) == 1
        is_softmax = is_single and out and out.data == "weights" and out.args[0] is self.kept
        flags = {
            "keeps": self.kept,
            "scales": is_softmax and not (operation.results or operation.uses("logits")),
            "loads_logits": self.logits and self.logits.op == "input",
            "drops_terms": any(each.op == "is_kept" for each in summed),
        }
        lines = [f"state, masked = {len(self.state)}, {literal(operation.graph.masked)}"]
        if self.planes:
            lines.append(f"planes = {self.plane_count}")
        return lines + [f"{name} = True" for name, value in flags.items() if value]

    def padded(self, body: Body, reduction: Node, value: Node) -> str:
        """The value, and what the reduction ignores in the lanes that take no part."""
        is_neutral = reduction.op != "cut" and self.operation.is_neutral(reduction)
        text, live = body.text(value), [] if is_neutral else ["at.live"]
        if reduction.op == "pick":
            live.append(f"is_column(at, row, {body.text(reduction.args[1])})")
        neutral = "0.0" if reduction.op in ("sum", "pick") else "-math.inf"
        return f"where({' & '.join(live)}, {text}, {neutral})" if live else text

    def maxima(self, phase: int) -> Iterator[str]:
        now = self.rounds[phase]
        if self.logits:
            yield self.returning(phase, "logits(at, row)", self.logits)
        if now.maxes:
            body = self.body(phase, now.bases, (self.logits, "logits"))
            texts = [self.padded(body, *pair) for pair in zip(now.maxes, now.bases, strict=True)]
            body.lines.append(f"return bundled(at, {as_tuple(texts)})")
            yield body.function("maxima(at, row, logits)")

    def terms(self, phase: int) -> Iterator[str]:
        now = self.rounds[phase]
        kept = [self.kept] if self.kept and now is self.rounds[-1] else []
        indices = [total.args[1] for total in now.sums if total.op == "pick"]
        roots = [*now.terms, *kept, *indices, *now.offered, *now.scanned]
        body = self.body(phase, roots, (self.logits, "logits"))
        texts = [self.padded(body, *pair) for pair in zip(now.sums, now.terms, strict=True)]
        if now.offered:
            texts.append(f"offer(at, row, {', '.join(map(body.text, now.offered))})")
        if now.scan:  # a linear scan's terms come before its factors
            skipped = _SKIPPED[now.scan.data.kind], 1.0
            for place, value in enumerate(reversed(now.scanned)):
                text = f"where(at.live, {body.text(value)}, {literal(skipped[place])})"
                body.lines.append(f"to_scan(at, row, {self.planes[now.scan] + place}, {text})")
        first = body.text(kept[0]) if kept else "logits"
        body.lines.append(f"return {first}, bundled(at, {as_tuple(texts)})")
        yield body.function("terms(at, row, logits)")

    def rescale(self, phase: int) -> Iterator[str]:
        now = self.operation.rounds[phase]
        if not (now.maxes and now.sums):
            return
        body = Body(self.writer, now.rescaled)
        for each in filter(is_state, body.needs):
            row_max = each.args[0] if each.op == "own_max" else each
            whence = {"own_max": "own", "row_max": "maxes"}.get(each.op, "sums")
            place = now.sums.index(each) if whence == "sums" else now.maxes.index(row_max)
            body.lines.append(f"{self.writer.name(each)} = {whence}[{place}]")
        texts = [body.text(each) for each in now.rescaled]
        body.lines.append(f"return bundled(at, {as_tuple(texts)})")
        yield body.function("rescale(at, row, own, sums, maxes)")

    def looping(self, phase: int) -> Iterator[str]:
        now = self.operation.rounds[phase]
        if not now.iterates:
            return
        first = self.body(phase, [each.args[0] for each in now.iterates])
        later = self.body(phase, [*now.again, *now.nexts])
        again = later.variable(*now.again)
        for iterate, following in zip(now.iterates, now.nexts, strict=True):
            place = self.state[iterate]
            later.lines.append(f"remember(row, {place}, {later.text(following)})")
            first.lines.append(f"remember(row, {place}, {first.text(iterate.args[0])})")
        later.lines.append(f"return {again}")
        yield first.function("first_iterate(at, row)")
        yield later.function("next_iterate(at, row)")

    def limits(self, phase: int) -> Iterator[str]:
        """A cut's settings, or the threshold of a round that may use the last notes."""
        now = self.rounds[phase]
        noted = [each.bases[0] for each in self.rounds[: phase + 1] if each.notes][-1:]
        if now.settings:
            body = self.body(phase, now.settings)
            texts = [body.text(each) for each in now.settings]
            body.lines.append(f"return bundled(at, {as_tuple(texts)})")
            yield body.function("settings(at, row)")
        elif noted and not (now.offered or now.notes):
            threshold, row = threshold_of(self.operation, phase), ranked(self.operation)
            if threshold and row and settled([row], self.maxes) == noted:
                yield self.returning(phase, "threshold(at, row)", threshold)

    def row_epilogue(self, phase: int) -> Iterator[str]:
        now = self.rounds[phase]
        results = self.operation.results if now is self.rounds[-1] else {}
        body = self.body(phase, [*now.remembered, *results.values()])
        for each in now.remembered:
            body.lines.append(f"remember(row, {self.state[each]}, {body.text(each)})")
        for name, value in results.items():
            body.lines.append(f"store(at.{name}, {body.text(value)})")
        if body.lines:
            yield body.function("row_epilogue(at, row)")

    def epilogue(self) -> str:
        given = self.kept or self.logits, "kept"
        body = self.body(len(self.rounds), self.outputs.values(), given)
        texts = {
            name: "at.live" if v.is_constant and v.boolean else body.text(v)
            for name, v in self.outputs.items()
        }
        first = texts.pop("out")
        for name, text in texts.items():
            blank = text if self.outputs[name].boolean else f"where(at.live, {text}, 0.0)"
            body.lines.append(f"store(at.{name}, {blank})")
        body.lines.append(f"return {first}")
        return body.function("epilogue(at, row, kept)")
