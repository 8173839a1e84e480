"""Decides which examples a search may see, and what a test on the others can show."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from evalbook import words
from evalbook.analysis.groups import Outlines, joined, numbered, own_clusters
from evalbook.analysis.optimization import level_of
from evalbook.engine.options import Log
from evalbook.engine.plans import Plan
from evalbook.engine.racing import sweep_order
from evalbook.errors import UsageError
from evalbook.rows.datasets import ExampleRow, Selection, hash_text
from evalbook.rows.experiments import ExperimentRecord
from evalbook.stats.tests import normal_quantile
from evalbook.store.paging import by_position
from evalbook.store.protocol import Store
from evalbook.values import canonical, decode

_TEST = "test"
_SPACING = re.compile(r"\s|\\[nrt]")
"""In JSON."""
_MOST_TO_LEARN_FROM = 300
"""The writer sees three at a time, so few searches get through more."""
_MOST_COPIES = 3
_LEAST_TO_SEARCH = 12
_LIKELY_GAIN = 0.1
_CHANGED_SHARE = 0.2
"""Of the examples, which a new prompt is assumed to turn from right to wrong or back."""
_POWER = 0.8


class _Division(NamedTuple):
    """Ids. The held-out ones are in the dataset's order, and the others in a seeded one."""

    held_out: list[str]
    others: list[str]
    left_out: int
    """Examples outside the split `test` that are a copy of one in it, or share its cluster."""


def arranged(plan: Plan, max_runs: int | None, home: Store, log: Log) -> ExperimentRecord:
    """The plan's record on the held-out examples alone, with the others given to its search.

    `home` holds the earlier searches.
    """
    store, search = plan.store, plan.record.search
    assert search
    held_out, others, left_out = _divide(store, plan.record)
    record = on_examples(plan.record, held_out, store)
    test_runs, repetitions = 2 * record.planned_runs, record.repetitions
    room = None if max_runs is None else (max_runs - test_runs) // repetitions
    if room is not None and room < _LEAST_TO_SEARCH:
        raise UsageError(
            f"max_runs={max_runs:,} leaves no room for a search. The final test takes "
            f"{test_runs:,} runs, on {words.count(len(held_out), 'held-out example')}, and a good "
            f"search {300 * repetitions:,} or more. Raise it, or pass a sample of the examples."
        )
    if left_out:
        log.warning(
            f"The search leaves out {words.count(left_out, 'example')}: each is a copy of one in "
            f"the split {_TEST!r}, or shares its cluster."
        )
    if warning := _weakness(store, record, level_of(next_use(store, record, home), search.alpha)):
        log.warning(warning)
    learning, scoring = _for_learning_and_scoring(others, room)
    return replace(record, search=replace(search, learning=learning, scoring=scoring))


def _divide(store: Store, record: ExperimentRecord) -> _Division:
    """Hold out the split `test`, or else a third. Copies and clusters stay on one side."""
    ids, is_test, contents, inputs = [], [], [], []
    for row in by_position(store.examples, record.selection):
        ids.append(row.id)
        is_test.append(_is_test(row))
        contents.append(_content(row, record.task.reads or ()))
        inputs.append(_content(row, ["input"]))
    clusters = own_clusters(Outlines(store, record))
    groupings = [numbered(contents), numbered(_telling(inputs))]
    groupings += [] if clusters is None else [clusters]
    wanted = 0 if any(is_test) else round(len(ids) / 3)
    held_out: list[int] = []
    others: list[int] = []
    for group in sweep_order(ids, joined(groupings)):
        marked = [at for at in group if is_test[at]]
        if marked:
            held_out += marked
        elif len(held_out) >= wanted:
            others += group
        else:
            held_out += group
    if not others or not held_out:
        raise UsageError(
            f"A search needs some examples, and its test needs others. Of these {len(ids):,}, "
            f"{len(held_out):,} would be held out and {len(others):,} left to the search. Add "
            f"examples that are outside the split {_TEST!r}, and no copies or cluster of those."
        )
    left_out = len(ids) - len(held_out) - len(others)
    return _Division([ids[at] for at in sorted(held_out)], [ids[at] for at in others], left_out)


def _is_test(row: ExampleRow) -> bool:
    """Without `split_key`, a file's column of splits is metadata, and means the same."""
    columns = decode(row.metadata).items()
    named = [value for name, value in columns if name.casefold() in ("split", "splits")]
    return _TEST in decode(row.splits) or _TEST in named or [_TEST] in named


def _content(row: ExampleRow, reads: Iterable[str]) -> str | None:
    """What the task is given, apart from case and spacing, whatever is expected of it."""
    given = {
        "input": lambda: decode(row.input),
        "example": lambda: decode(row.input),
        "metadata": lambda: decode(row.metadata),
        "dataset_row": row.dataset_row,
    }
    values = [given[name]() for name in reads if name in given]
    if all(each in (None, "", {}) for each in values):
        return None
    return hash_text(_SPACING.sub("", canonical(values)).casefold())


def _telling(inputs: list[str | None]) -> list[str | None]:
    """A copy may have an id of its own in its metadata or row, so its input alone marks it.

    But an input that many examples share is an instruction, and their content is elsewhere.
    """
    counts, most = Counter(inputs), max(_MOST_COPIES, len(inputs) // 10)
    return [each if counts[each] <= most else None for each in inputs]


def _for_learning_and_scoring(ids: list[str], runs: int | None) -> tuple[list[str], list[str]]:
    """`runs` is how many examples the search can pay for, if that is known.

    Each candidate is scored on all of the second list. So a longer one tells them apart more
    surely, and leaves room for fewer.
    """
    wanted = 50 if runs is None else min(max(30, runs // 15), runs // 4, 200)
    count = max(1, min(wanted, len(ids) // 2))
    return ids[count:][:_MOST_TO_LEARN_FROM] or ids, ids[:count]


def _weakness(store: Store, record: ExperimentRecord, alpha: float) -> str | None:
    """A warning, if the experiment's examples are too few to confirm a likely gain."""
    clusters = own_clusters(Outlines(store, record))
    units = record.example_count if clusters is None else np.unique(clusters).size
    reach = (normal_quantile(1 - alpha / 2) + normal_quantile(_POWER)) ** 2
    needed = math.ceil(reach * _CHANGED_SHARE / _LIKELY_GAIN**2)
    if units >= needed:
        return None
    # A gain is never larger than the share of examples that changed.
    gain = max(math.sqrt(reach * _CHANGED_SHARE / units), reach / units)
    found = f"only a gain of about {100 * gain:.0f} points" if gain < 1 else "hardly any gain"
    held_out = words.count(units, f"held-out {'example' if clusters is None else 'cluster'}")
    return (
        f"Too few examples: on a pass rate, {held_out} can confirm {found}. A gain of "
        f"{100 * _LIKELY_GAIN:.0f} points takes about {words.examples_needed(needed, units)}."
    )


def next_use(store: Store, record: ExperimentRecord, among: Store) -> int:
    """Which use of its held-out examples a search would be, after those that `among` holds.

    Examples go by their content, and are the same if half of the smaller set is in the larger.
    """
    own, uses = _pairings(store, record.selection), [0]
    for other in among.experiments():
        if other.search and other.search.use and other.id != record.id:
            theirs = _pairings(among, other.selection)
            if 2 * len(own & theirs) >= min(len(own), len(theirs)):
                uses.append(other.search.use)
    return max(len(uses), max(uses) + 1)  # An earlier one may have been deleted.


def _pairings(store: Store, selection: Selection) -> set[str]:
    return {each.pairing for each in by_position(store.outlines, selection)}


def on_examples(record: ExperimentRecord, ids: Iterable[str], store: Store) -> ExperimentRecord:
    """The record, with these examples of its version as its own."""
    version = Selection(record.selection.dataset_id, record.selection.version_id)
    rows = by_position(store.outlines, replace(version, ids=list(dict.fromkeys(ids))))
    in_order = [each.id for each in sorted(rows)]
    return replace(record, selection=replace(version, ids=in_order), example_count=len(in_order))
