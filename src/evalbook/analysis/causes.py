"""Says where live traffic fared worse than before, and how the traffic itself has changed."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from evalbook import words
from evalbook.analysis.explanation import (
    EXAMPLES_SHOWN,
    Depth,
    Explanation,
    Finding,
    explanation_of,
    strongest,
)
from evalbook.analysis.results import Flags, Indices
from evalbook.analysis.slices import Catalogue, quoted
from evalbook.analysis.subjects import Case, Reply
from evalbook.analysis.traffic import (
    SHARES_LEVEL,
    Scored,
    Scoring,
    Traffic,
    describes_traffic,
    is_machinery,
    release_rank,
)
from evalbook.binding.evaluator import BOOLEAN_LABELS
from evalbook.records import Example, Trace
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.traces import TraceOutline, id_of
from evalbook.stats.means import PairedTest
from evalbook.stats.search import low_slices
from evalbook.stats.tests import z_test
from evalbook.stats.unpaired import shares_test, unpaired_test
from evalbook.tracing.messages import turns_of
from evalbook.values import Json, encode

_MOST_SEARCHED = {"first": 1000, "quick": 2500, "full": 25_000}
"""The rows of a side."""
_LEAST_ROWS = 5
_HARDLY_ANY, _SOME, _NEARLY_ALL = 0.02, 0.05, 0.9
"""Shares of a side's sessions."""
_MOST_SHIFTS = 3


@dataclass(frozen=True, eq=False)
class LiveSubject:
    """What `Subject` is for experiments. The rows of its cases and findings are the candidate's."""

    metric: str
    scoring: Scoring
    old: Scored
    new: Scored
    alpha: float

    is_comparison: ClassVar = True
    is_classifier: ClassVar = False
    is_paired: ClassVar[bool] = False

    @cached_property
    def noun(self) -> str:
        items = self.new.traffic.items
        return "session" if all(each.id == each.session for each in items) else "trace"

    @property
    def rows(self) -> Indices:
        """One for each that could be searched, on either side."""
        return np.arange(self.old.rows.size + self.new.rows.size)

    def worst_first(self, rows: Indices) -> Indices:
        return rows[np.argsort(self.scoring.sign * self.new.values[rows], kind="stable")]

    def cases(self, rows: Indices, start: int, count: int) -> list[Case]:
        """Some of these rows, counted from the one that fared worst."""
        side, cases = self.new.traffic, []
        for row in self.worst_first(rows)[start : start + count].tolist():
            item = side.items[row]
            for trace in side.read([item.id]):
                example = Example(id=_shown_id(item), input=trace.input, metadata=item.attributes)
                reply = Reply(encode(trace.output), trace.error, item)
                score = float(self.new.values[row])
                cases.append(Case(example, [score], [reply], _reason(trace, self.metric)))
        return cases

    def test(self, old: Scored, new: Scored) -> PairedTest:
        return unpaired_test(old.sample(), new.sample(), self.alpha, self.alpha / 50)


class _Found(NamedTuple):
    description: str
    rows: Indices
    inside: float
    outside: float | None
    p_value: float


def explain_traffic(subject: LiveSubject, depth: Depth = "full") -> Explanation:
    """What is new in the candidate, such as a release, and then where the change is largest."""
    old, new = subject.old, subject.new
    novelty = _novelty(subject) if old.rows.size and new.rows.size else None
    if novelty:
        key, first = novelty
        is_cause = release_rank(key) is not None or first.outside is None
        new = new.only(first.rows if is_cause else np.setdiff1d(new.rows, first.rows))
    drawn = [_drawn(side, _MOST_SEARCHED[depth]) for side in (old, new)]
    count = sum(side.rows.size for side in drawn)
    catalogue = Catalogue(itertools.chain(*map(_as_examples, drawn)), count)
    found = itertools.chain(
        [novelty[1]] if novelty else [], _concentrations(subject, catalogue, drawn[0], drawn[1])
    )
    findings = strongest((_finding(subject, each) for each in found), depth)
    searched = subject.rows.size - (old.rows.size + new.rows.size - count)
    direction = subject.scoring.record.direction
    return explanation_of(subject, direction, findings, [], catalogue, searched)


def _novelty(subject: LiveSubject) -> tuple[str, _Found] | None:
    """An attribute's value that the baseline lacks, if the loss lies with it."""
    old, new, sign = subject.old, subject.new, subject.scoring.sign
    before, sessions = old.traffic.attributes, new.traffic.count_sessions()
    rare = _HARDLY_ANY * old.traffic.count_sessions()
    values = [
        (key, value)
        for key, counts in new.traffic.attributes.items()
        for value, count in counts.items()
        if key not in new.traffic.chosen_by and count >= max(_LEAST_ROWS, _SOME * sessions)
        if before.get(key, {}).get(value, 0) <= rare
    ]
    ranked = []
    for key, value in values:
        has: Flags = np.array([each == value for each in new.traffic.values_of(key)])
        inside, rest = new.only(has), new.only(~has)
        if not inside.rows.size or sign * (test := subject.test(old, inside)).difference >= 0:
            continue
        # That a chosen release ran on a new host only says again that it is that release.
        if new.traffic.chosen_by and is_machinery(key) and not rest.rows.size:
            continue
        others = subject.test(old, rest) if rest.rows.size else None
        is_alone = others is None or inside.rows.size >= _NEARLY_ALL * new.rows.size
        if others and not is_alone:
            is_spared = others.p_value > subject.alpha and others.difference / test.difference < 0.5
            apart = subject.test(rest, inside)
            is_apart = sign * apart.difference < 0 and apart.p_value * len(values) <= subject.alpha
            is_alone = is_spared or is_apart
        if is_alone and (p_value := test.p_value * len(values)) <= subject.alpha:
            outside = others.difference if others else None
            found = _Found(
                f"{key} is {quoted(value)}", inside.rows, test.difference, outside, p_value
            )
            # A new release also brings new hosts and ids, which say less.
            rank = release_rank(key)
            kind = 0 if rank is not None else 1 if describes_traffic(key) else 2
            strength = sign * test.difference * math.sqrt(inside.rows.size)
            ranked.append(((kind, strength, rank or 0), key, found))
    return min(ranked, key=lambda each: each[0])[1:] if ranked else None


def _concentrations(
    subject: LiveSubject, catalogue: Catalogue, old: Scored, new: Scored
) -> Iterator[_Found]:
    """The slices that changed for the worse by more than the rest did."""
    if not (old.rows.size and new.rows.size):
        return
    sign, rows, size = subject.scoring.sign, (old.rows, new.rows), old.rows.size
    # A slice's sum of these is its part in the change, beyond what a uniform change would give it.
    pulls = [
        way * (side.values[at] - side.values[at].mean()) / np.unique(side.units[at]).size
        for way, side, at in zip((-sign, sign), (old, new), rows, strict=True)
    ]
    units = np.concatenate([old.units[rows[0]], old.values.size + new.units[rows[1]]])
    search = np.concatenate(pulls), catalogue.candidates(), units, subject.alpha
    for at, p_value in low_slices(*search, signs=True):
        members = catalogue.slices[at].members
        before, after = rows[0][members[members < size]], rows[1][members[members >= size] - size]
        rest = old.only(np.setdiff1d(old.rows, before)), new.only(np.setdiff1d(new.rows, after))
        if after.size < _LEAST_ROWS or not rest[1].rows.size:
            continue
        # What the baseline hardly has is held against all of it.
        had, others = (
            each if each.rows.size >= _LEAST_ROWS else subject.old
            for each in (subject.old.only(before), rest[0])
        )
        inside, outside = subject.test(had, subject.new.only(after)), subject.test(others, rest[1])
        # A weak slice that only grew pulls the mean down too, but did not change.
        gap = inside.difference - outside.difference
        error = math.hypot(inside.standard_error, outside.standard_error)
        is_clear = not error or z_test(gap, error) <= subject.alpha
        if sign * inside.difference < 0 and sign * gap < 0 and is_clear:
            old, new = rest
            description = catalogue.describe(catalogue.slices[at])
            yield _Found(description, after, inside.difference, outside.difference, p_value)


def _finding(subject: LiveSubject, found: _Found) -> tuple[Finding, Indices]:
    description, rows = found.description, found.rows
    ids = [_shown_id(subject.new.traffic.items[row]) for row in rows.tolist()]
    examples = [case.example for case in subject.cases(rows, 0, EXAMPLES_SHOWN)]
    return Finding(description, ids, found.inside, found.outside, found.p_value, examples), rows


def worst_sessions(subject: LiveSubject, explanation: Explanation) -> list[str]:
    """The ids of a few to read: of the narrowest finding, if there is one."""
    rows = min(explanation._evidence.rows.values(), key=len, default=subject.new.rows)
    worst = subject.worst_first(rows)[:EXAMPLES_SHOWN].tolist()
    return [_shown_id(subject.new.traffic.items[row]) for row in worst]


def _drawn(side: Scored, most: int) -> Scored:
    return side.only(np.random.default_rng(0).permutation(side.rows)[:most])


def _as_examples(side: Scored) -> Iterator[ExampleRow]:
    items = [side.traffic.items[row] for row in side.rows.tolist()]
    asked = {id_of(each): _asked(each) for each in side.traffic.read([each.id for each in items])}
    for item in items:
        yield ExampleRow.pack(item.id, asked.get(item.id), None, item.attributes, {}, [])


def _asked(trace: Trace) -> Json:
    """What the user said. The system's prompt and replies would only name its faults again."""
    turns = turns_of(trace.input)
    return "\n".join(each.text for each in turns if each.role == "user") if turns else trace.input


def _shown_id(item: TraceOutline) -> str:
    return item.session_id if item.session_id and item.id == item.session else item.id


def _reason(trace: Trace, metric: str) -> str | None:
    found = (each.evaluations.get(metric) for each in (trace, *trace.turns))
    results = sorted((e.result for e in found if e and e.result), key=lambda e: not e.explanation)
    reasons = (each.explanation or each.label for each in results)
    return trace.error or next((each for each in reasons if each not in BOOLEAN_LABELS), None)


def mix_shifts(old: Traffic, new: Traffic, by: str | None) -> dict[str, str]:
    """The attributes of the requests whose shares clearly differ, each with its largest shift."""
    sizes = old.count_sessions(), new.count_sessions()
    tried: list[tuple[str, Json, tuple[int, int]]] = []
    for key in sorted(old.attributes.keys() & new.attributes.keys() - {by, *new.chosen_by}):
        before, after = old.attributes[key], new.attributes[key]
        # One whose values are all new, such as a date or an id, tells nothing of the mix.
        if describes_traffic(key) and before.keys() & after.keys():
            tried += ((key, value, (before[value], after[value])) for value in before | after)
    tried = [each for each in tried if max(np.divide(each[2], sizes)) >= _SOME]
    shifts: dict[str, str] = {}
    for key, value, counts in sorted(tried, key=lambda each: -_gap(each[2], sizes)):
        is_clear = shares_test(counts, sizes) <= SHARES_LEVEL / len(tried)
        if key not in shifts and is_clear and abs(_gap(counts, sizes)) >= _SOME:
            first, second = np.divide(counts, sizes)
            where = f"{words.name(key)} is {quoted(value)}"
            shifts[key] = f"{where} in {second:.0%} of the sessions, and was in {first:.0%}"
    return dict([*shifts.items()][:_MOST_SHIFTS])


def _gap(counts: tuple[int, int], sizes: tuple[int, int]) -> float:
    return counts[1] / sizes[1] - counts[0] / sizes[0]
