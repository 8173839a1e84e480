"""Reaches a verdict from judgements of which of two outputs is better."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from evalbook.analysis.changes import Stored
from evalbook.analysis.differences import Verdict
from evalbook.analysis.display import Reported
from evalbook.analysis.summary import within
from evalbook.records import Example, Usage
from evalbook.rows.results import RunRow
from evalbook.stats.means import mean_interval, paired_test
from evalbook.stats.tests import Interval
from evalbook.store.paging import chunks, examples_by_id, run_pages
from evalbook.store.protocol import RunQuery
from evalbook.values import canonical, decode

Outcome: TypeAlias = Literal["win", "loss", "tie", "error"]

_EXAMPLES_PER_PAGE = 100
_BASELINE_FAILED, _CANDIDATE_FAILED = _FAILURES = (
    "The baseline's task failed.",
    "The candidate's task failed.",
)
_POINTS = {"win": 1, "tie": 0, "loss": -1}


@dataclass(frozen=True, slots=True)
class Judgement:
    """The candidate's run against the baseline's, on one example."""

    example_id: str
    repetition: int
    outcome: Outcome
    """For the candidate."""
    explanation: str
    order_mattered: bool | None = None
    """`None` when the model was not asked, or gave no verdict."""


@dataclass(frozen=True, repr=False)
class Pairwise(Reported):
    """How the candidate did against the baseline. The counts are of examples."""

    verdict: Verdict
    wins: int
    losses: int
    ties: int
    errored: int
    unpaired: int
    win_rate: float | None
    """The share of wins among the wins and losses."""
    interval: Interval | None
    p_value: float
    judged: int
    """Pairs of runs that the model judged in both orders."""
    order_mattered: int
    """Those of them on which it disagreed with itself. Each is a tie."""
    judgements: list[Judgement]
    usage: Usage
    """Of this call alone."""
    alpha: float


def pairs_of_runs(
    old: Stored, new: Stored, ordinals: dict[str, tuple[int, int]]
) -> Iterator[tuple[Example, RunRow, RunRow]]:
    for ids in chunks(ordinals, _EXAMPLES_PER_PAGE):
        examples = examples_by_id(new.store, new.record.selection, ids)
        before = _runs(old, [ordinals[id][0] for id in ids])
        for key, run in _runs(new, [ordinals[id][1] for id in ids]).items():
            if key in before:
                yield examples[run.example_id].to_example(), before[key], run


def _runs(side: Stored, ordinals: list[int]) -> dict[tuple[str, int], RunRow]:
    pages = run_pages(side.store, RunQuery(side.record.id, ordinals))
    return {(run.example_id, run.repetition): run for page in pages for run in page}


def plain_outcome(baseline: RunRow, candidate: RunRow) -> tuple[Outcome, str] | None:
    """`None` if it takes a judge."""
    match baseline.error is not None, candidate.error is not None:
        case True, True:
            return "tie", "Both tasks failed."
        case True, False:
            return "win", _BASELINE_FAILED
        case False, True:
            return "loss", _CANDIDATE_FAILED
    is_same = canonical(decode(baseline.output)) == canonical(decode(candidate.output))
    return ("tie", "The outputs are the same.") if is_same else None


def conclude(
    judgements: list[Judgement],
    clusters: dict[str, int],
    unpaired: int,
    finished: bool,
    usage: Usage,
    alpha: float,
) -> Pairwise:
    def verdict(points: Mapping[str, int], level_of_gains: float) -> Verdict:
        lead, p_value = sum(points.values()), _p_value(points, clusters, alpha)
        if p_value > (level_of_gains if lead > 0 else alpha):
            return "inconclusive"
        return "better" if lead > 0 else "worse"

    points = _points(judgements)
    answered = _points(each for each in judgements if each.explanation not in _FAILURES)
    errored = {each.example_id for each in judgements} - points.keys()
    had_outage = any(each.explanation == _BASELINE_FAILED for each in judgements)

    def verdict_if(errors_score: int) -> Verdict:
        guessed = dict.fromkeys(errored, errors_score)
        found = verdict(points | guessed, alpha / 2 if had_outage else alpha)
        # Wins over a baseline that failed must not pay for losses where both sides answered.
        if had_outage and found != "worse" and sum((answered | guessed).values()) < 0:
            return verdict(answered | guessed, alpha)
        return found

    # The examples without a verdict are no fair sample, so either side may have won them all.
    extremes = {verdict_if(1), verdict_if(-1)}
    wins, losses = (list(points.values()).count(each) for each in (1, -1))
    decided = {id: float(each > 0) for id, each in points.items() if each}
    return Pairwise(
        verdict=extremes.pop() if finished and points and len(extremes) == 1 else "incomplete",
        wins=wins,
        losses=losses,
        ties=len(points) - wins - losses,
        errored=len(errored),
        unpaired=unpaired,
        win_rate=wins / (wins + losses) if decided else None,
        interval=_win_interval(decided, clusters, alpha),
        p_value=_p_value(points, clusters, alpha),
        judged=sum(each.order_mattered is not None for each in judgements),
        order_mattered=sum(bool(each.order_mattered) for each in judgements),
        judgements=judgements,
        usage=usage,
        alpha=alpha,
    )


def _points(judgements: Iterable[Judgement]) -> dict[str, int]:
    """An example counts once, by the balance of its repetitions, which are not independent."""
    balance: Counter[str] = Counter()
    for each in judgements:
        if each.outcome in _POINTS:
            balance[each.example_id] += _POINTS[each.outcome]
    return {id: (each > 0) - (each < 0) for id, each in balance.items()}


def _p_value(points: Mapping[str, int], clusters: dict[str, int], alpha: float) -> float:
    if not points:
        return 1.0
    each, numbers = np.array([*points.values()]), np.array([clusters[id] for id in points])
    return paired_test((each < 0).astype(float), (each > 0).astype(float), alpha, numbers).p_value


def _win_interval(won: dict[str, float], clusters: dict[str, int], alpha: float) -> Interval | None:
    values, numbers = np.array([*won.values()]), np.array([clusters[id] for id in won], int)
    return within(mean_interval(values, alpha, numbers), (0, 1), values)
