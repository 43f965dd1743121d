"""An operation as the source of the classes that `language.py` describes."""

import functools
import math
from collections.abc import Iterable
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
    "matching": "matching_sum(at, at.NAME, at.NAME_ids, {}, {}, {}, {})",
    "put": "put_at(at, at.NAME, {}, {}, {}, {})",
    "epsilon": "epsilon(at.job.zero)",
    "is_kept": "is_kept(at, row.words)",
    "perturbed": "perturbed(at, row, {})",
    "column": "columns(at, row)",
    "exists": "at.inside",
    "as_stored": "as_stored(at.NAME, {})",
    "keep_scale": "full_like(at.job.zero, at.job.scale)",
    "tempered": "tempered(at, row, {})",
    "chain_rule": "chain_rule(at, row, {})",
    "zero_rows": "where({}, 0.0, {})",
}


@functools.lru_cache(maxsize=1024)
def generated(operation: Operation, takes_top: bool = False) -> Any:
    """With `takes_top`, the row `out` is not written: one more round selects by it."""
    top = None
    if takes_top:
        top = node("row_max", operation.outputs["out"], data="top")
        rounds = *operation.rounds, Round((top,), (), ())
        purposes = {**operation.purposes, top: "the keys, of which the largest are selected"}
        operation = replace(operation, rounds=rounds, outputs={}, purposes=purposes)
    return executed(_Generator(operation, top).source(), class_names(operation)[-1])


def _is_leaf(value: Node) -> bool:
    return is_state(value) or is_hook(value)


def _is_known(value: Node) -> bool:
    """Whether a pass reads it, and computes nothing behind it."""
    return value.per_row or is_state(value)


class _Generator:
    """A row's passes follow each other, so a maximum is the whole row's before any sum is taken."""

    def __init__(self, operation: Operation, top: Node | None) -> None:
        self.operation, self.top, rounds = operation, top, operation.rounds
        language = imported("numbasoftmax.cpu.language")
        self.writer = Writer(operation, language, self.spell, "full_like(at.job.zero, {})")
        maxes = [row_max for now in rounds for row_max in now.maxes]
        self.bases = [settled((row_max.args[0] for row_max in now.maxes), maxes) for now in rounds]
        self.terms = [settled((total.args[0] for total in now.sums), maxes) for now in rounds]
        self.scans = {
            phase: scan for phase, now in enumerate(rounds) if (scan := getattr(now, "scan", None))
        }
        self.scanned = {phase: settled(scan.args, maxes) for phase, scan in self.scans.items()}
        # The first plane is for what is kept. A linear scan has a second, for its factors.
        self.planes, self.plane_count = dict[Node, int](), 1
        for scan in self.scans.values():
            self.planes[scan], self.plane_count = (
                self.plane_count,
                self.plane_count + len(scan.args),
            )
        self.outputs = dict(
            zip(operation.outputs, settled(operation.outputs.values(), maxes), strict=True)
        )
        self.phases = {
            each: phase
            for phase, now in enumerate(rounds)
            for each in (*now.maxes, *now.iterates, *now.sums)
        }
        self.phases |= {scan: phase for phase, scan in self.scans.items()}
        self.iterates = [each for now in rounds for each in now.iterates]
        self.state = {iterate: place for place, iterate in enumerate(self.iterates)}
        self.remembered: list[list[Node]] = [[] for _ in rounds]  # by each round's `row_epilogue`
        self.logits = self.bases[0][0] if len(rounds) == 1 and maxes and not top else None
        self.kept = None if self.iterates else self.worth_keeping()

    def worth_keeping(self) -> Node | None:
        """The last costly value that both the last terms and the result need."""
        summed = set(ordered(self.terms[-1] if self.terms else (), _is_known))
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
                self.remembered[self.phase(each)].append(each)
            body.lines.append(f"{self.writer.name(each)} = recall(at, row, {self.state[each]})")
        for each in found:
            if each in self.planes:
                plane = self.planes[each]
                body.lines.append(f"{self.writer.name(each)} = scanned(at, row, {plane})")
            elif is_state(each) and not is_past(each):
                now = self.operation.rounds[phase]
                reader, among = (
                    ("max_of", now.maxes) if each.op == "row_max" else ("sum_of", now.sums)
                )
                body.lines.append(
                    f"{self.writer.name(each)} = {reader}(at, row, {among.index(each)})"
                )
        return body

    def source(self) -> str:
        operation, names = self.operation, class_names(self.operation)
        members: list[list[str]] = [[] for _ in names]
        writing = self.epilogue() if self.outputs else []
        for phase in reversed(range(len(operation.rounds))):  # later ones say what to remember
            members[phase] = [*self.passes(phase), *self.rescale(phase), *self.looping(phase)]
            members[phase] += [*self.threshold(phase), *self.row_epilogue(phase)]
        members[-1] += writing
        most = max((max(len(now.maxes), len(now.sums)) for now in operation.rounds), default=0)
        if most > MOST_SUMS or len(self.state) + 2 * most > MOST_FIELDS or len(names) > MOST_ROUNDS:
            raise TooLarge(f"{operation.name} has too many reductions: use two formulas")
        return self.writer.module((self.attributes(k, names), m) for k, m in enumerate(members))

    def attributes(self, phase: int, names: list[str]) -> list[str]:
        operation, lines = self.operation, []
        if operation.rounds:
            now = operation.rounds[phase]
            lines.append(f"maxes, sums = {len(now.maxes)}, {len(now.sums)}")
            lines += [f"previous_round = {names[phase - 1]}"] * (phase > 0)
            is_top = self.top in now.maxes
            lines += ["notes = True"] * (
                is_top or (phase == 0 and not self.top and bool(ranked(operation)))
            )
            lines += ['selects = "top"'] * is_top
        if scan := self.scans.get(phase):
            values = *scan.data, self.planes[scan]
            lines.append(f"scan, reverse, exclusive, plane = {', '.join(map(repr, values))}")
        if phase == len(names) - 1:
            summed = ordered(each for terms in self.terms for each in terms)
            out = self.outputs.get("out")
            scales = (
                len(self.outputs) == len(names) == len(self.state) == 1 and not operation.results
            )
            scales = scales and bool(out and out.data == "weights" and out.args[0] is self.kept)
            flags = {
                "keeps": self.kept,
                "scales": scales
                and not operation.uses("logits")
                and len(operation.rounds[0].maxes) == 1,
                "loads_logits": self.logits and self.logits.op == "input",
                "drops_terms": any(each.op == "is_kept" for each in summed),
            }
            lines.append(f"state, masked = {len(self.state)}, {literal(operation.graph.masked)}")
            lines += [f"planes = {self.plane_count}"] * bool(self.scans)
            lines += [f"{name} = True" for name, value in flags.items() if value]
        return lines

    def padded(self, body: Body, reduction: Node, value: Node) -> str:
        """The value, and what the reduction ignores in the lanes that take no part."""
        text, live = body.text(value), [] if self.operation.is_neutral(reduction) else ["at.live"]
        if reduction.op == "pick":
            live.append(f"is_column(at, row, {body.text(reduction.args[1])})")
        neutral = "-math.inf" if reduction.op == "row_max" else "0.0"
        return f"where({' & '.join(live)}, {text}, {neutral})" if live else text

    def passes(self, phase: int) -> list[str]:
        now, methods, given = self.operation.rounds[phase], [], (self.logits, "logits")
        if self.logits:
            body = self.body(phase, [self.logits])
            body.lines.append(f"return {body.text(self.logits)}")
            methods.append(body.function("logits(at, row)"))
        if now.maxes:
            body = self.body(phase, self.bases[phase], given)
            texts = [
                self.padded(body, *pair) for pair in zip(now.maxes, self.bases[phase], strict=True)
            ]
            body.lines.append(f"return bundled(at, {as_tuple(texts)})")
            methods.append(body.function("maxima(at, row, logits)"))
        kept = [self.kept] if self.kept and phase == len(self.terms) - 1 else []
        indices = [total.args[1] for total in now.sums if total.op == "pick"]
        offered = self.bases[phase] * 2 if self.top in now.maxes else []
        handed = [*offered, *self.scanned.get(phase, ())]
        body = self.body(phase, [*self.terms[phase], *kept, *indices, *handed], given)
        if offered:
            body.lines.append(f"offer(at, row, {', '.join(map(body.text, offered))})")
        if scan := self.scans.get(phase):
            skipped = _SKIPPED[scan.data.kind], 1.0
            for place, value in enumerate(reversed(self.scanned[phase])):
                text = f"where(at.live, {body.text(value)}, {literal(skipped[place])})"
                body.lines.append(f"to_scan(at, row, {self.planes[scan] + place}, {text})")
        texts = [self.padded(body, *pair) for pair in zip(now.sums, self.terms[phase], strict=True)]
        first = body.text(kept[0]) if kept else "logits"
        body.lines.append(f"return {first}, bundled(at, {as_tuple(texts)})")
        return [*methods, body.function("terms(at, row, logits)")]

    def rescale(self, phase: int) -> list[str]:
        now = self.operation.rounds[phase]
        if not (now.maxes and now.sums):
            return []
        body = Body(self.writer, now.rescaled)
        for each in filter(is_state, body.needs):
            row_max = each.args[0] if each.op == "own_max" else each
            whence = {"own_max": "own", "row_max": "maxes"}.get(each.op, "sums")
            place = now.sums.index(each) if whence == "sums" else now.maxes.index(row_max)
            body.lines.append(f"{self.writer.name(each)} = {whence}[{place}]")
        body.lines.append(
            f"return bundled(at, {as_tuple([body.text(each) for each in now.rescaled])})"
        )
        return [body.function("rescale(at, row, own, sums, maxes)")]

    def looping(self, phase: int) -> list[str]:
        now = self.operation.rounds[phase]
        if not now.iterates:
            return []
        first = self.body(phase, [each.args[0] for each in now.iterates])
        later = self.body(phase, [*now.again, *now.nexts])
        again = later.variable(*now.again)
        for iterate, following in zip(now.iterates, now.nexts, strict=True):
            later.lines.append(f"remember(row, {self.state[iterate]}, {later.text(following)})")
            first.lines.append(
                f"remember(row, {self.state[iterate]}, {first.text(iterate.args[0])})"
            )
        later.lines.append(f"return {again}")
        return [first.function("first_iterate(at, row)"), later.function("next_iterate(at, row)")]

    def threshold(self, phase: int) -> list[str]:
        if self.top or not (threshold := threshold_of(self.operation, phase)):
            return []
        body = self.body(phase, [threshold])
        body.lines.append(f"return {body.text(threshold)}")
        return [body.function("threshold(at, row)")]

    def row_epilogue(self, phase: int) -> list[str]:
        results = self.operation.results if phase == len(self.terms) - 1 else {}
        body = self.body(phase, [*self.remembered[phase], *results.values()])
        for each in self.remembered[phase]:
            body.lines.append(f"remember(row, {self.state[each]}, {body.text(each)})")
        for name, value in results.items():
            body.lines.append(f"store(at.{name}, {body.text(value)})")
        return [body.function("row_epilogue(at, row)")] if body.lines else []

    def epilogue(self) -> list[str]:
        body = self.body(len(self.terms), self.outputs.values(), (self.kept or self.logits, "kept"))
        texts = {
            name: "at.live" if v.is_constant and v.boolean else body.text(v)
            for name, v in self.outputs.items()
        }
        first = texts.pop("out")
        for name, text in texts.items():
            blank = text if self.outputs[name].boolean else f"where(at.live, {text}, 0.0)"
            body.lines.append(f"store(at.{name}, {blank})")
        body.lines.append(f"return {first}")
        return [body.function("epilogue(at, row, kept)")]
