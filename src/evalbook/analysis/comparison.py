"""Compares two experiments, and reaches the verdict."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from evalbook.analysis.changes import Change, Changes, Stored, moved_pairs
from evalbook.analysis.corrections import Corrector, LabelNames
from evalbook.analysis.differences import (
    Difference,
    Measured,
    Test,
    Verdict,
    allowing_for_outage,
    judge,
    measure,
    possible_loss,
    test_runs,
    where_both_succeeded,
    with_possible_loss,
)
from evalbook.analysis.display import Reported
from evalbook.analysis.doubts import Doubt, find_doubts, replay_warnings
from evalbook.analysis.explanation import Depth, Explanation, explain
from evalbook.analysis.failures import Failure
from evalbook.analysis.groups import SliceName
from evalbook.analysis.pairing import PairedScores, Pairing, pair_scores
from evalbook.analysis.results import (
    SUCCEEDED,
    Floats,
    Indices,
    Results,
    cost_is_known,
    default_metrics,
    example_means,
)
from evalbook.analysis.steadiness import Attempts
from evalbook.analysis.stopping import in_turn, largest_cluster, mark_of
from evalbook.analysis.subjects import ScoredSide, Subject, no_scores_to_explain
from evalbook.analysis.summary import Unpriced, latency_percentiles, task_usage, unpriced_runs
from evalbook.analysis.summary_metrics import PairedSummary, SummaryMetric
from evalbook.arguments import require_count
from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.records import ExperimentStatus, Run, Usage
from evalbook.rows.experiments import ExperimentRecord, StopRule
from evalbook.rows.results import RunKey
from evalbook.stats.betting import SHARE_OF_ALPHA, sequential_test
from evalbook.stats.means import PairedTest, is_binary
from evalbook.store.liveness import status_of
from evalbook.values import Json

_Parts: TypeAlias = dict[SliceName | None, Indices]
"""The pairs of each slice, or under `None` those of the whole."""

_REGRESSIONS_LISTED = 5


@dataclass(frozen=True)
class Side:
    """One of the two experiments, on the examples compared."""

    id: str
    name: str
    status: ExperimentStatus
    finished: bool
    """Completed, or stopped early by this very comparison."""
    examples: int
    """All that the experiment has, compared or not."""
    runs: int
    failed: int
    latency_p50: float | None
    latency_p95: float | None
    task_usage: Usage
    cost_per_run: float | None
    """`None` when a price is unknown or no model call was seen."""
    params: dict[str, Json] = field(default_factory=dict, kw_only=True)
    models: list[str] = field(default_factory=list, kw_only=True)
    """Those that the task's spans name."""
    unpriced_runs: Unpriced | None = None


class _Evidence(NamedTuple):
    """The numbers behind a comparison, from which its changed examples are found."""

    baseline: Stored
    candidate: Stored
    pairing: Pairing
    scores: dict[str, PairedScores]
    pairs: Indices
    summaries: Collection[str]
    """The names of the summary metrics."""
    labelled: Corrector


@dataclass(frozen=True, repr=False)
class Comparison(Reported):
    """A verdict with its evidence. Printed, it opens with the verdict in one sentence.

    >>> old, new = (run_experiment([{"input": "a "}], task, [len], progress=False)
    ...             for task in (str.upper, str.strip))
    >>> found = compare(old, new)
    >>> found.regressions("len")[0].candidate_output, len(found.improvements("len"))
    ('a', 0)
    >>> found.to_dict()["verdict"], found.to_markdown()[:14]
    ('inconclusive', '**Inconclusive')
    >>> found.explain().findings
    []
    """

    verdict: Verdict
    baseline: Side
    candidate: Side
    metrics: dict[str, Difference]
    by: str | None
    slices: dict[SliceName, "Comparison"]
    paired: int
    unpaired: int
    """Examples that are missing on a side, or whose input or expected value differs."""
    alpha: float
    stopped_early: bool
    """The intervals are then confidence sequences, which allow for the stop."""
    warnings: list[str]
    pairable: int
    """The examples that would be paired had both sides run them all."""
    doubts: list[Doubt] = field(default_factory=list, kw_only=True)
    """Those of the warnings that fail a strict check."""
    unit: str = field(default="example", kw_only=True)
    """What is counted: `"session"` for live traffic, where `paired` counts the candidate's."""
    evidence: InitVar[_Evidence]

    def __post_init__(self, evidence: _Evidence) -> None:
        self._evidence: _Evidence
        object.__setattr__(self, "_evidence", evidence)

    def regressions(self, metric: str) -> Sequence[Change]:
        """The examples that got worse on `metric`, largest first, each with both outputs."""
        return self._changes(metric, improved=False)

    def improvements(self, metric: str) -> Sequence[Change]:
        """The examples that got better on `metric`, largest first, each with both outputs."""
        return self._changes(metric, improved=True)

    def explain(self, metric: str | None = None) -> Explanation:
        """Search for the examples on which `metric` fared worst, and describe the regressions.

        By default it is a metric that is worse, or else the one with the most regressions.
        """
        if subject := self._subject(metric):
            return explain(subject)
        raise UsageError("No metric of this comparison scores each example, as a search needs.")

    def to_label(self, n: int = 60, metric: str | None = None) -> list[tuple[Run, Run]]:
        """The `n` pairs of runs, the baseline's and the candidate's, whose labels would tell most.

        None has equal outputs or is labelled already. Label both runs of each by `add_evaluation`,
        as `METRIC_human`, and the next comparison allows for them. A failed run needs no label. By
        default `metric` is one that a model judged, or else the first.

        >>> old, new = (run_experiment([{"input": "a "}], task, [len], progress=False)
        ...             for task in (str.upper, str.strip))
        >>> [(before.output, after.output) for before, after in compare(old, new).to_label()]
        [('A ', 'a')]
        """
        require_count("n", n, least=1)
        return self._evidence.labelled.runs(self._keys_to_label(n, metric))

    def _keys_to_label(self, count: int, metric: str | None) -> list[tuple[RunKey, RunKey]]:
        return self._evidence.labelled.to_label(metric, self._evidence.pairs, count)

    def to_dict(self) -> dict[str, Json]:
        """Every field as strict JSON, with `headline`, `steadiness` and the worst `regressions`."""
        return super().to_dict() | self._details()

    def _details(self) -> dict[str, Json]:
        steadiness = {
            attempts.name: {"baseline": old, "candidate": new}
            for attempts, (old, new) in self._steadiness().items()
        }
        scores, subject = self._evidence.scores, self._subject()
        found = self.metrics.items()
        worse = [name for name, each in found if name in scores and each.verdict == "worse"]
        try:
            regressions = [
                Failure.of(change, name).to_dict()
                for name in worse or ([subject.metric] if subject else [])
                for change in self.regressions(name)[:_REGRESSIONS_LISTED]
            ]
        except NotFoundError:  # A side has been deleted since, and the figures still hold.
            regressions = None
        return {"steadiness": steadiness, "regressions": regressions}

    def _steadiness(self) -> dict[Attempts, tuple[float, float]]:
        """Both sides' `correct^k` and `correct@k`, for each 0/1 metric that was repeated."""
        found, pairs = {}, self._evidence.pairs
        for name, paired in self._evidence.scores.items():
            sides = paired.baseline.runs, paired.candidate.runs
            k = min(each.shape[1] for each in sides)
            is_plain = name != SUCCEEDED and paired.candidate.source == name
            if k < 2 or not is_plain or not all(map(is_binary, sides)):
                continue
            for attempts in (Attempts(name, k, every=True), Attempts(name, k, every=False)):
                old, new = (attempts.chances(each[pairs]) for each in sides)
                if (both := ~np.isnan(old + new)).any():
                    found[attempts] = float(old[both].mean()), float(new[both].mean())
        return found

    def _search(self, depth: Depth) -> Explanation | None:
        subject = self._subject()
        return explain(subject, depth) if subject and subject.values[subject.rows].any() else None

    def _subject(self, metric: str | None = None) -> Subject | None:
        """`None` if no metric is named, and none has a score for each example."""
        baseline, candidate, pairing, scores, pairs, summaries, _ = self._evidence
        if metric is None:
            found = {name: each for name, each in self.metrics.items() if name in scores}
            if not found:
                return None
            metric = max(
                found, key=lambda name: (found[name].verdict == "worse", found[name].regressed)
            )
        paired = self._scores(metric)
        sides = [
            ScoredSide(baseline, pairing.baseline, paired.baseline),
            ScoredSide(candidate, pairing.candidate, paired.candidate),
        ]
        clusters, alpha = pairing.clusters, self.alpha
        return Subject(metric, paired.direction, sides, pairs, clusters, alpha, metric in summaries)

    def _changes(self, metric: str, *, improved: bool) -> Changes:
        baseline, candidate, pairing, _, pairs, *_ = self._evidence
        scores = self._scores(metric)
        moved = moved_pairs(scores, pairs, improved=improved)
        return Changes(baseline, candidate, pairing, scores, moved)

    def _scores(self, metric: str) -> PairedScores:
        scores = self._evidence.scores
        if metric in scores:
            return scores[metric]
        if metric in self.metrics:
            raise no_scores_to_explain(metric)
        raise UsageError(f"{metric!r} was not compared. {suggest(str(metric), scores)}")


def stop_rule_between(baseline: ExperimentRecord, candidate: ExperimentRecord) -> StopRule | None:
    """The rule that stopped the candidate, if it did so against this baseline."""
    rule = candidate.stop_rule
    stopped = candidate.stop_reason == "verdict" and candidate.status == ExperimentStatus.STOPPED
    return rule if stopped and rule and rule.baseline_id == baseline.id else None


def compare_results(
    baseline: Results,
    candidate: Results,
    pairing: Pairing,
    *,
    metrics: Sequence[str] | None = None,
    summaries: Mapping[str, SummaryMetric] | None = None,
    alpha: float = 0.05,
    order: Sequence[int] | None = None,
    labels: LabelNames = None,
) -> Comparison:
    """`order` is the shuffle of the candidate's ordinals, if its stop rule ended it."""
    rule = candidate.record.stop_rule if order is not None else None
    if rule and rule.clusters != mark_of(pairing):  # The bets settle nothing about other clusters.
        rule = None
    pairs = _pairs_run(baseline, candidate, pairing, order if rule else None)
    names = default_metrics(baseline, candidate) if metrics is None else metrics
    scores = _paired_scores(baseline, candidate, pairing, pairs, names)
    totals = {
        name: PairedSummary(each, baseline, candidate, pairing)
        for name, each in (summaries or {}).items()
    }
    slices = _slices_run(pairing, pairs)
    judged = _Judge(scores, totals, pairing, alpha, rule).all(pairs, slices)
    corrector = Corrector((baseline, candidate), pairing, scores, labels, stopped_early=bool(rule))
    for key, members in [(None, pairs), *slices.items()]:
        tests = len(judged[key]) * (1 if key is None else len(slices))
        judged[key] = corrector.corrected(judged[key], members, alpha, alpha / 2 / max(1, tests))
    scores |= {name: each.scores for name, each in totals.items() if each.scores}
    stored = [Stored(side.store, side.record) for side in (baseline, candidate)]

    def part(name: SliceName | None, pairs: Indices, worse_slice: bool = False) -> Comparison:
        old = _side(baseline, pairing.baseline[pairs], stopped_early=False)
        new = _side(candidate, pairing.candidate[pairs], stopped_early=bool(rule))
        verdict = overall([each.verdict for each in judged[name].values()], worse_slice)
        if not (old.finished and new.finished and pairs.size):
            verdict = "incomplete"
        count, early = pairs.size, bool(rule)
        evidence = _Evidence(stored[0], stored[1], pairing, scores, pairs, list(totals), corrector)
        return Comparison(
            verdict, old, new, judged[name], None, {}, count, 0, alpha, early, [], count, evidence
        )

    sliced = {name: part(name, members) for name, members in slices.items() if name is not None}
    whole = part(None, pairs, any(each.verdict == "worse" for each in sliced.values()))
    sources = {each.candidate.source or name: each for name, each in scores.items()}
    doubts = [*find_doubts(baseline, candidate, pairing, sources), *corrector.doubts()]
    return replace(
        whole,
        # What stopped the run settled another question than the one that is asked now.
        verdict="incomplete" if rule and whole.verdict == "inconclusive" else whole.verdict,
        by=pairing.by,
        slices=sliced,
        unpaired=pairing.unpaired + (0 if rule else len(pairing.candidate) - pairs.size),
        doubts=doubts,
        warnings=[
            *(doubt.message for doubt in doubts),
            *replay_warnings(baseline, candidate, pairing, scores),
            *_warnings(baseline, candidate, sources),
            *corrector.warnings(),
            *_left_out(baseline, candidate, [*names, *scores, *totals]),
        ],
        pairable=len(pairing.candidate),
        evidence=whole._evidence,
    )


def judge_whole(
    baseline: Results, candidate: Results, pairing: Pairing, metrics: Sequence[str], alpha: float
) -> tuple[dict[str, PairedScores], dict[str, Difference]]:
    """The evaluators' verdicts alone, for those who need hundreds."""
    pairs = _pairs_run(baseline, candidate, pairing, None)
    scores = _paired_scores(baseline, candidate, pairing, pairs, metrics)
    judging = _Judge(scores, {}, pairing, alpha, None, bounds_losses=False)
    return scores, judging.all(pairs, {})[None]


def _paired_scores(
    baseline: Results, candidate: Results, pairing: Pairing, pairs: Indices, metrics: Sequence[str]
) -> dict[str, PairedScores]:
    sides = (baseline, pairing.baseline), (candidate, pairing.candidate)
    if any(results.runs.failed[ordinals[pairs]].any() for results, ordinals in sides):
        metrics = [*metrics, SUCCEEDED]
    return {name: pair_scores(baseline, candidate, pairing, name) for name in metrics}


@dataclass(frozen=True, slots=True)
class _Judge:
    scores: dict[str, PairedScores]
    summaries: dict[str, PairedSummary]
    pairing: Pairing
    alpha: float
    rule: StopRule | None
    bounds_losses: bool = True
    """Only a margin needs that."""

    def all(self, pairs: Indices, slices: _Parts) -> dict[SliceName | None, dict[str, Difference]]:
        """The metrics are one family and the slices another, of which only losses count.

        A loss in the whole is always tested at `alpha`. Each further look for one, in slices or
        among the successes, is paid for by halving the level of a gain.
        """
        if self.rule:
            level = for_gains = self.alpha * SHARE_OF_ALPHA
        else:
            level = self.alpha
            for_gains = level / 2 ** (bool(slices) + self._baseline_alone_failed(pairs))
        shares = len(self.rule.bounds) if self.rule else None
        whole = self._family({None: pairs}, level, shares, for_gains)
        return whole | self._family(slices, self.alpha / 2)

    def _family(
        self, parts: _Parts, level: float, shares: int | None = None, for_gains: float | None = None
    ) -> dict[SliceName | None, dict[str, Difference]]:
        names = [*self.scores, *self.summaries]
        least = (for_gains or level) / max(1, len(parts) * len(names))
        measured = {
            (part, name): self._measure(self.scores, name, pairs, least, is_whole=part is None)
            for part, pairs in parts.items()
            for name in names
            if part is None or name in self.summaries or _applies(self.scores[name], pairs)
        }
        judged: dict[SliceName | None, dict[str, Difference]] = {part: {} for part in parts}
        for (part, name), found in judge(measured, level, shares, for_gains).items():
            judged[part][name] = found
        if any(map(self._baseline_alone_failed, parts.values())):
            successes = {name: where_both_succeeded(each) for name, each in self.scores.items()}
            again = {
                (part, name): self._measure(
                    successes, name, self._succeeded(name, parts[part]), least, part is None
                )
                for part, name in measured
                if name != SUCCEEDED and self._baseline_alone_failed(parts[part])
            }
            for (part, name), found in judge(again, level, shares).items():
                judged[part][name] = allowing_for_outage(judged[part][name], found)
        return judged

    def _measure(
        self,
        scores: dict[str, PairedScores],
        name: str,
        pairs: Indices,
        least: float,
        is_whole: bool,
    ) -> Measured:
        if name not in scores:
            return self.summaries[name].measure(pairs, self.alpha, None if self.rule else least)
        measured = measure(scores[name], pairs, self._test(name))
        if not (is_whole and self.bounds_losses):
            return measured
        loss = possible_loss(scores[name], pairs, self.pairing.clusters_at(pairs), self.alpha)
        return with_possible_loss(measured, loss)

    def _baseline_alone_failed(self, pairs: Indices) -> bool:
        found = self.scores.get(SUCCEEDED)
        return bool(found and (found.baseline.mean < found.candidate.mean)[pairs].any())

    def _succeeded(self, name: str, pairs: Indices) -> Indices:
        """A summary metric cannot leave out single runs, so it leaves out their examples."""
        found = self.scores[SUCCEEDED]
        is_whole = (found.baseline.mean * found.candidate.mean)[pairs] == 1
        return pairs[is_whole] if name in self.summaries else pairs

    def _test(self, name: str) -> Test:
        def test(old: Floats, new: Floats, pairs: Indices) -> PairedTest | None:
            clusters = self.pairing.clusters_at(pairs)
            if not self.rule:
                scores = self.scores[name]
                return test_runs(scores, old, new, clusters, self.alpha, favours_losses=True)
            if name not in self.rule.bounds:
                return None
            old, new = example_means(old), example_means(new)
            (low, high), seen = self.rule.bounds[name], np.concatenate([old, new])
            # Rounding may carry a mean of repetitions just past a bound.
            if np.ptp(seen) > (high - low) * (1 + 1e-9):
                return None
            span, largest = max(high - low, float(np.ptp(seen))), largest_cluster(self.pairing)
            return sequential_test(old, new, span, self.alpha, clusters, largest)

        return test


def _applies(scores: PairedScores, pairs: Indices) -> bool:
    return not all(np.isnan(side.mean[pairs]).all() for side in (scores.baseline, scores.candidate))


def overall(verdicts: list[Verdict], worse_slice: bool) -> Verdict:
    if worse_slice or "worse" in verdicts:
        return "worse"
    if not verdicts or "incomplete" in verdicts:
        return "incomplete"
    return "better" if "better" in verdicts else "inconclusive"


def _pairs_run(
    baseline: Results, candidate: Results, pairing: Pairing, order: Sequence[int] | None
) -> Indices:
    """The pairs that ran on both sides, in the order in which they count."""
    old, new = baseline.runs.present[pairing.baseline], candidate.runs.present[pairing.candidate]
    if order is None:
        return np.flatnonzero(old.any(axis=1) & new.any(axis=1))
    pairs = np.flatnonzero(ran := old.any(axis=1) & new.all(axis=1))
    if pairing.clusters is not None:
        pairs = pairs[~np.isin(pairing.clusters[pairs], pairing.clusters[~ran])]
    turns = np.argsort(in_turn(order, pairing))[pairing.candidate[pairs]]
    return pairs[np.argsort(turns)]


def _slices_run(pairing: Pairing, pairs: Indices) -> _Parts:
    turn = np.full(len(pairing.candidate), -1)
    turn[pairs] = np.arange(pairs.size)
    turns = {name: np.sort(turn[members]) for name, members in pairing.slices.items()}
    return {name: pairs[each[each >= 0]] for name, each in turns.items() if each[-1] >= 0}


def _side(results: Results, ordinals: Indices, *, stopped_early: bool) -> Side:
    record, runs = results.record, results.runs.take(ordinals)
    status, usage, count = status_of(record), task_usage(runs), int(runs.present.sum())
    p50, p95, _ = latency_percentiles(runs)
    return Side(
        id=record.id,
        name=record.name,
        status=status,
        finished=stopped_early or status == ExperimentStatus.COMPLETED,
        examples=record.example_count,
        runs=count,
        failed=int(runs.failed.sum()),
        latency_p50=p50,
        latency_p95=p95,
        task_usage=usage,
        cost_per_run=(usage.cost or 0) / count if cost_is_known(runs) else None,
        params=record.params,
        models=record.models,
        unpriced_runs=unpriced_runs(runs),
    )


def _warnings(baseline: Results, candidate: Results, names: Iterable[str]) -> Iterable[str]:
    versions = [side.record.selection.version_id for side in (baseline, candidate)]
    # An import has a dataset of its own, in the order of its rows. Its pairing tells the rest.
    if versions[0] != versions[1] and not (baseline.record.imported or candidate.record.imported):
        yield f"The two sides used different dataset versions, {versions[0]} and {versions[1]}."
    for name in names:
        if name not in baseline.metrics or name not in candidate.metrics:
            continue
        old, new = baseline.metrics[name].evaluator, candidate.metrics[name].evaluator
        if old.direction != new.direction:
            yield f"Only one side declares that {name!r} is minimised. Both are read that way."


def _left_out(baseline: Results, candidate: Results, names: list[str]) -> Iterable[str]:
    """What no test can take, unless the caller chose other metrics than the default."""
    default = default_metrics(baseline, candidate)
    if names[: len(default)] != default:
        return
    reasons = {}
    for side in (baseline, candidate):
        for name, grid in side.metrics.items():
            if not (name in names or grid.gives_scores or grid.by_people):
                reasons[name] = "labels without scores"
        reasons |= {name: "a summary evaluator" for name in side.record.totals if name not in names}
    if reasons:
        listed = ", ".join(f"{name!r} ({reason})" for name, reason in reasons.items())
        untested = "".join(_untested(name, baseline, candidate) for name in reasons)
        advice = (
            "To test a summary evaluator, pass it in summary_evaluators=, or name a classification "
            "in metrics=."
            if "a summary evaluator" in reasons.values()
            else "Only scores count towards the verdict."
        )
        yield f"Not compared: {listed}. {untested}{advice}"


def _untested(name: str, *sides: Results) -> str:
    """A summary evaluator's stored results, if they differ."""
    totals = [side.record.totals.get(name) for side in sides]
    figures = [
        f"{result.score:.3g}" + (f" ({result.label})" if result.label else "")
        for total in totals
        if total and (result := total.result) and result.score is not None
    ]
    return f"{name!r} went from {' to '.join(figures)}. " if len(set(figures)) > 1 else ""
