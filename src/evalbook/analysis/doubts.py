"""Finds what would make a verdict say something other than which system is better."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from evalbook.analysis.lineup import Lineup
from evalbook.analysis.pairing import PairedScores, Pairing
from evalbook.analysis.results import FIRST_OUTPUT, LATENCY, Indices, Results, RunGrid
from evalbook.binding.fingerprints.changes import (
    changed_parts,
    changed_user,
    corrections,
    is_known,
)
from evalbook.rows.datasets import hash_text, sample_rank
from evalbook.store.paging import by_position, chunks, run_pages
from evalbook.store.protocol import RunQuery
from evalbook.values import canonical, decode


@dataclass(frozen=True, slots=True)
class Doubt:
    """A warning that is shown above the verdict, and that fails a strict check."""

    name: str
    """The condition that is not met."""
    message: str
    certain: bool = False
    """It cannot be meant, so it fails every check."""


def find_doubts(
    baseline: Results, candidate: Results, pairing: Pairing, scores: dict[str, PairedScores]
) -> Iterator[Doubt]:
    if baseline.record.id == candidate.record.id:
        yield Doubt("two experiments", "Both sides are the same experiment.")
    elif are_the_same_runs(baseline, candidate, pairing):
        yield Doubt(
            "two experiments",
            "Nothing new was measured of the task: on the examples that both sides have, one "
            "reuses the other's runs.",
        )
    total = baseline.record.example_count
    missing = total - len(pairing.baseline)
    # With no example in common, the verdict itself says so.
    if 0 < missing < total and not _is_random_sample(baseline, candidate, pairing):
        yield Doubt(
            "every example of the baseline",
            f"The candidate lacks or has changed {missing:,} of the baseline's {total:,} examples, "
            "so a loss on those would not be seen.",
        )
    if changed := changed_user(baseline.record.task, candidate.record.task):
        yield Doubt(
            "the same simulated user",
            f"The two sides met different simulated users ({', '.join(changed)}), so a difference "
            "may be the user's. Run both with the same one.",
        )
    for name, paired in scores.items():
        if name in baseline.metrics and name in candidate.metrics:
            yield from _changed_evaluator(baseline, candidate, pairing, name, paired.sign)


def _is_random_sample(baseline: Results, candidate: Results, pairing: Pairing) -> bool:
    """Whether the paired examples are those that the candidate's seed draws from the baseline's."""
    if (seed := candidate.record.selection.seed) is None:
        return False
    outlines = by_position(baseline.store.outlines, baseline.record.selection)
    ranks = [sample_rank(seed, each.id) for each in outlines]
    return bool(np.isin(np.argsort(ranks)[: pairing.baseline.size], pairing.baseline).all())


def _changed_evaluator(
    baseline: Results, candidate: Results, pairing: Pairing, name: str, sign: int
) -> Iterator[Doubt]:
    old, new = baseline.metrics[name].evaluator, candidate.metrics[name].evaluator
    changed, corrected = changed_parts(old.code, new.code), corrections(old.code, new.code)
    # An earlier release's hashes say nothing, so then only the scores can show a change.
    is_unknown = bool(old.code.fingerprint) and not is_known(old.code) and new.kind == "CODE"
    if not (changed or corrected or is_unknown):
        return
    moves = list(_moves_on_equal_outputs(baseline, candidate, pairing, name, sign))
    gains = [ordinal for ordinal, gained in moves if gained]
    certain = bool(gains) and new.kind == "CODE" and not _called_a_model(candidate, name, gains)
    advice = "Score both with one version"
    if changed:
        message = (
            f"The two sides used different code for the evaluator {name!r} (the "
            f"{', the '.join(changed)}), so a difference may be the evaluator's."
        )
    elif corrected:
        message = f"evalbook's {' and '.join(corrected)} changed between the two sides' scoring."
        advice = "Score the older side again"
    elif certain:
        message = f"The evaluator {name!r} is not the one that scored the baseline."
    else:
        return
    reference, code = baseline.reference or baseline.record.id, new.code.location
    command = shlex.join(["evalbook", "evaluate", reference, "-e", code or "FILE.py:EVALUATOR"])
    if moves:
        message += (
            f" On {name!r}, the same output scored differently for {len(moves):,} of the examples, "
            f"and better in the candidate for {len(gains):,}."
        )
    yield Doubt(f"{name} scored alike on both sides", f"{message} {advice}: {command}", certain)


def _moves_on_equal_outputs(
    baseline: Results, candidate: Results, pairing: Pairing, name: str, sign: int
) -> Iterator[tuple[int, bool]]:
    """The candidate's ordinals at which one output got two scores, and whether it gained."""
    old, new = baseline.metrics[name].score, candidate.metrics[name].score
    both = np.hstack([old[pairing.baseline], new[pairing.candidate]])
    varied = np.flatnonzero(np.fmax.reduce(both, axis=1) > np.fmin.reduce(both, axis=1))
    for pairs in chunks(varied.tolist()):
        before = _scores_by_output(baseline, name, pairing.baseline[pairs], sign)
        after = _scores_by_output(candidate, name, pairing.candidate[pairs], sign)
        for ordinal, first, second in zip(pairing.candidate[pairs], before, after, strict=True):
            gains = [second[output] - first[output] for output in first.keys() & second.keys()]
            if gains := [gain for gain in gains if abs(gain) > 1e-9]:
                yield int(ordinal), max(gains) > 0


def _scores_by_output(
    results: Results, name: str, ordinals: Indices, sign: int
) -> list[dict[str, float]]:
    """For each example, the best score of each distinct output."""
    scores = results.metrics[name].score
    found: dict[int, dict[str, float]] = defaultdict(dict)
    for page in run_pages(results.store, RunQuery(results.record.id, ordinals.tolist())):
        for run in page:
            if not np.isnan(score := sign * scores[run.ordinal, run.repetition - 1]):
                output, seen = hash_text(canonical(decode(run.output))), found[run.ordinal]
                seen[output] = max(float(score), seen.get(output, -np.inf))
    return [found[ordinal] for ordinal in ordinals.tolist()]


def _called_a_model(results: Results, name: str, ordinals: list[int]) -> bool:
    evaluator = results.metrics[name].evaluator.code.name
    return any(
        row.model_calls and row.evaluator == evaluator
        for chunk in chunks(ordinals)
        for row in results.store.evaluations(results.record.id, chunk)
    )


def are_the_same_runs(baseline: Results, candidate: Results, pairing: Pairing) -> bool:
    """Whether one side's runs of the paired examples are all copies of the other's."""
    sides = baseline.runs.take(pairing.baseline), candidate.runs.take(pairing.candidate)
    is_copy = any(runs.reused.any() and runs.reused[runs.present].all() for runs in sides)
    return is_copy and _agree(baseline, candidate, pairing, "start_time", "end_time", "output")


def replay_warnings(
    baseline: Results, candidate: Results, pairing: Pairing, metrics: Collection[str]
) -> Iterator[str]:
    sides = baseline.runs.take(pairing.baseline), candidate.runs.take(pairing.candidate)
    if _are_the_same_answers(baseline, candidate, pairing):
        yield (
            "Nothing new was measured: both sides gave the same answers, replayed from the cache. "
            "If the system has changed, the cache does not see that: run with cache=False "
            "(--no-cache)."
        )
    count = sum(int((each.cached_calls > 0).sum()) for each in sides)
    for name in (LATENCY, FIRST_OUTPUT):
        if count and name in metrics and name not in baseline.metrics:
            yield f"{name} leaves out the runs that had a call replayed: {count:,} in all."


def echoes_in(lineup: Lineup) -> Iterator[tuple[int, int]]:
    """Each row whose answers are an earlier row's, replayed or reused, with that row."""
    first_with: dict[bytes, int] = {}
    for row, means in enumerate(lineup.means):
        first = first_with.setdefault(np.nan_to_num(means, nan=np.inf).tobytes(), row)
        if first != row:
            ordinals = lineup.ordinals[[first, row]]
            old, new = ordinals[:, (ordinals >= 0).all(axis=0)]
            pair = lineup.results[first], lineup.results[row], Pairing(old, new, 0)
            if _are_the_same_answers(*pair) or are_the_same_runs(*pair):
                yield row, first


def _are_the_same_answers(baseline: Results, candidate: Results, pairing: Pairing) -> bool:
    sides = baseline.runs.take(pairing.baseline), candidate.runs.take(pairing.candidate)
    # Of two that ran at the same time, either may have been the first to ask.
    groups: list[tuple[RunGrid, ...]] = [sides[:1], sides[1:]]
    if sides[0].present.shape == sides[1].present.shape:
        groups.append(sides)
    return any(map(_is_all_replayed, groups)) and _agree(baseline, candidate, pairing, "output")


def _is_all_replayed(sides: Sequence[RunGrid]) -> bool:
    """Whether each run was replayed or reused on one of these sides."""
    replayed = np.any(
        [(runs.cached_calls > 0) & ~(runs.cache_misses > 0) & (runs.paid == 0) for runs in sides], 0
    )
    reused = np.any([runs.reused for runs in sides], 0)
    succeeded = np.all([runs.succeeded for runs in sides], 0)
    return bool(replayed.any() and (replayed | reused)[succeeded].all())


def _agree(baseline: Results, candidate: Results, pairing: Pairing, *fields: str) -> bool:
    """Whether each run that succeeded on both sides has the same values there."""

    def read(side: Results, ordinals: Indices) -> dict[tuple[str, int], int]:
        query = RunQuery(side.record.id, ordinals.tolist(), failed=False)
        return {
            (run.example_id, run.repetition): hash(tuple(getattr(run, each) for each in fields))
            for page in run_pages(side.store, query)
            for run in page
        }

    for pairs in map(np.array, chunks(range(len(pairing.baseline)))):
        old, new = (
            read(baseline, pairing.baseline[pairs]),
            read(candidate, pairing.candidate[pairs]),
        )
        if any(old[key] != new[key] for key in old.keys() & new.keys()):
            return False
    return True
