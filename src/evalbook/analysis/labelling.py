"""Which runs a person labels, in which order, and with what."""

import math
import re
import string
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from evalbook.analysis.results import Flags, Indices, Results, ScoreGrid
from evalbook.rows.datasets import hash_text

_KEYS = "123456789abcdefghijk"
_MAX_CHOICES = len(_KEYS)
_MAX_GRADES = 101
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,9}")


class Choice(NamedTuple):
    score: float | None
    label: str | None


class Answers(NamedTuple):
    """All that a person may say of a run."""

    choices: list[Choice]
    is_closed: bool
    """Whether the judge can give nothing but `choices`."""

    @property
    def keys(self) -> dict[str, Choice]:
        """Each choice by its key, in the order to show them in. Empty if they are too many."""
        if len(self.choices) > _MAX_CHOICES:
            return {}
        if (grades := _grades(self.choices)) is None:
            return dict(zip(_KEYS, self.choices, strict=False))
        letters = iter(string.ascii_lowercase)
        return {str(at) if 0 <= at <= 9 else next(letters): grades[at] for at in sorted(grades)}


_YES_OR_NO = Answers([Choice(1.0, "True"), Choice(0.0, "False")], is_closed=True)


class Sample(NamedTuple):
    """All that labelling for one judge needs, and that no label changes."""

    order: Indices
    answers: Answers


def sample_for(results: Results, judge: ScoreGrid | None) -> Sample:
    return Sample(sample_order(results, judge), answers_for(judge))


def sample_order(results: Results, judge: ScoreGrid | None) -> Indices:
    """The judged runs, as places in a flattened grid, in the experiment's own random order.

    Any beginning of it is a random sample, which the corrected mean needs. All planned runs are
    shuffled, so that those which arrive later leave the others' order as it was.
    """
    eligible = (judge.scored if judge else results.runs.succeeded).ravel()
    # Unlike the newer generators, this one gives the same order in every release of NumPy.
    generator = np.random.RandomState(int(hash_text(results.record.id)[:8], 16))
    order = generator.permutation(eligible.size)
    return order[eligible[order]]


def next_open(done: Flags, after: int) -> int:
    """The next place to label, counted from 1 and going round. Past the end if there is none."""
    places = np.flatnonzero(~done) + 1
    return int([*places[places > after][:1], *places[:1], done.size + 1][0])


def answers_for(judge: ScoreGrid | None) -> Answers:
    """Those that the judge could have given, as its record says or else its results suggest."""
    if judge is None:
        return _YES_OR_NO
    if declared := judge.evaluator.choices:
        return Answers(_best_first(map(Choice, declared.values(), declared)), is_closed=True)
    scores = [None if math.isnan(each) else each for each in judge.score[judge.scored].tolist()]
    seen = set(map(Choice._make, set(zip(scores, judge.label[judge.scored], strict=True))))
    labels, numbers = {each.label for each in seen}, {each.score for each in seen}
    bounds = judge.evaluator.bounds
    grades = _whole_numbers(bounds)
    if seen <= set(spelt := [Choice(each, f"{each:.0f}") for each in grades]):
        return Answers(spelt, is_closed=True)
    is_binary = numbers <= {0, 1} and bounds in (None, (0, 1))
    is_named = None not in labels and len(labels) == len(seen) <= _MAX_CHOICES
    if is_binary and (not is_named or len(seen) == 1 or seen == set(_YES_OR_NO.choices)):
        return _YES_OR_NO
    if is_named and (len(seen) > 1 or grades):
        unseen = [Choice(each, None) for each in grades if each not in numbers]
        fits = len(seen) + len(unseen) <= _MAX_CHOICES and judge.has_scores
        return Answers(_best_first([*seen, *(unseen if fits else [])]), is_closed=False)
    unnamed = [Choice(each, None) for each in grades] if numbers <= set(grades) else []
    return Answers(unnamed, is_closed=False)


def _whole_numbers(bounds: tuple[float, float] | None) -> list[float]:
    if bounds is None or any(end % 1 for end in bounds) or bounds[1] - bounds[0] >= _MAX_GRADES:
        return []
    return [float(each) for each in range(int(bounds[0]), int(bounds[1]) + 1)]


def _best_first(choices: Iterable[Choice]) -> list[Choice]:
    """An order that does not tell what the judge said."""
    return sorted(choices, key=lambda each: (-(each.score or 0), each.label or ""))


def _grades(choices: list[Choice]) -> dict[int, Choice] | None:
    """The choices by number, if a person would take a digit for one's name or score."""
    names = [f"{each.score:g}" if each.label is None else each.label for each in choices]
    if not all(map(_WHOLE_NUMBER.fullmatch, names)):
        names = ["" if each.score is None else f"{each.score:g}" for each in choices]
        if not all(map(_WHOLE_NUMBER.fullmatch, names)) or max(map(int, names)) <= 1:
            return None
    grades = dict(zip(map(int, names), choices, strict=True))
    return grades if len(grades) == len(choices) else None
