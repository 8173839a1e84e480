"""Compares two experiments by asking a model which of each two outputs is better."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from evalbook import words
from evalbook.analysis.changes import Stored
from evalbook.analysis.differences import Verdict
from evalbook.analysis.groups import Cluster, Outlines
from evalbook.analysis.pairing import pair_examples
from evalbook.analysis.summary import within
from evalbook.api.client import ClientLike
from evalbook.api.finding import (
    ExperimentLike,
    file_reader,
    resolve,
)
from evalbook.api.launch import showing
from evalbook.api.planning import store_examples
from evalbook.arguments import require_alpha
from evalbook.binding.steps import task_step
from evalbook.engine.options import Options
from evalbook.engine.scheduler import run_plans
from evalbook.errors import EvalbookError, UsageError
from evalbook.evaluators.judges.models import is_async_client, require_client, require_model
from evalbook.evaluators.judges.pairwise import SIDES, PairwiseJudge, pairwise_template
from evalbook.evaluators.judges.prompts import Template, example_value
from evalbook.records import Example, ExperimentStatus, Usage
from evalbook.report.progress import experiment_progress
from evalbook.rows.results import RunRow
from evalbook.stats.means import mean_interval, paired_test
from evalbook.stats.tests import Interval
from evalbook.store.liveness import status_of
from evalbook.store.paging import by_position, chunks, examples_by_id, judgement_pages, run_pages
from evalbook.store.protocol import RunQuery
from evalbook.tracing.prices import Prices
from evalbook.values import Json, canonical, decode

Outcome: TypeAlias = Literal["win", "loss", "tie", "error"]

_EXAMPLES_PER_PAGE = 100
_NOT_ASKED: tuple[Outcome, str] = "error", "max_cost was reached before this pair was judged."
_GO_ON = "The judgements so far are stored, so calling pairwise again goes on from here."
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
class Pairwise:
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

    def __repr__(self) -> str:
        counts = f"won {self.wins:,}, lost {self.losses:,}, tied {self.ties:,}"
        counts += f", errored {self.errored:,}" * bool(self.errored)
        counts += f", unpaired {self.unpaired:,}" * bool(self.unpaired)
        lines = [f"{self.verdict}: the candidate {counts}"]
        if self.interval:
            low, high = map(words.number, self.interval)
            lines.append(
                f"Win rate without ties: {words.number(self.win_rate)}, "
                f"{100 * (1 - self.alpha):g}% interval [{low}, {high}], "
                f"p = {words.number(self.p_value)}"
            )
        judged = words.count(self.judged, "judged pair")
        lines.append(f"Order mattered in {self.order_mattered:,} of {judged}")
        errors = (each.explanation for each in self.judgements if each.outcome == "error")
        if error := next(errors, None):
            lines.append(f"First error: {words.brief(error, 200)}")
        if self.usage != Usage():
            lines.append(f"Judge: {words.usage(self.usage)}")
        return "\n".join(lines)


def pairwise(
    baseline: ExperimentLike,
    candidate: ExperimentLike,
    prompt: str,
    *,
    model: str,
    llm: Any = None,
    concurrency: int = 1,
    timeout: float | None = None,
    max_cost: float | None = None,
    prices: Prices | None = None,
    cluster: Cluster = None,
    alpha: float = 0.05,
    progress: bool | None = None,
    client: ClientLike = None,
) -> Pairwise:
    """Ask a model which output is better on each example, in both orders.

    A model that disagrees with itself gives a tie. Judgements are stored with the candidate, so
    asking again costs nothing.

    Args:
        baseline: The experiment to beat, its id or its name.
        candidate: The new one.
        prompt: Says what better means, and may use the example's names, such as `{input}`. The two
            outputs follow it, unless it places `{first}` and `{second}` itself.
        model: The judge's name at the endpoint.
        llm: A sync OpenAI client. The default is made from the `OPENAI_*` variables.
        concurrency: How many pairs are judged at once.
        timeout: Seconds for each pair. One that takes longer counts as an error.
        max_cost: Stop asking once this many US dollars are spent. The rest count as errors.
        prices: `{model: (input, output)}`, in dollars for a million tokens.
        cluster: As in `compare`, it groups examples which are not independent.
        alpha: How often equally good systems may be called better or worse.
        progress: Whether to show a bar. By default only a person sees it.
        client: Where results live.

    >>> same = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> pairwise(same, same, "Which is the better reply to {input}?", model="gpt-4o-mini").ties
    1
    """
    options = Options(
        concurrency=concurrency,
        timeout=timeout,
        max_cost=max_cost,
        prices=prices,
        progress=progress,
        set_global_tracer_provider=False,
    )
    template = pairwise_template(prompt)
    require_model(model)
    require_client(llm, "pairwise")
    if is_async_client(llm):
        raise UsageError("pairwise needs a sync client. Pass openai.OpenAI(), with concurrency=.")
    require_alpha(alpha)
    sides = resolve(baseline, candidate, client=client, read_file=file_reader())
    old, new = (each.stored for each in sides)
    examples = by_position(new.store.examples, new.record.selection)
    template.require_supplied(example.to_example() for example in examples)

    known: dict[str, str] = {}
    for side in (old, new):
        for page in judgement_pages(side.store, side.record.id):
            known |= page
    keep = functools.partial(new.store.put_judgements, new.record.id)
    judge = PairwiseJudge(llm, model, known, keep)
    pairing = pair_examples(Outlines(*old), outlines := Outlines(*new), cluster=cluster)
    ids = [outlines.rows[at].id for at in pairing.candidate.tolist()]
    places = zip(pairing.baseline.tolist(), pairing.candidate.tolist(), strict=True)
    ordinals = dict(zip(ids, places, strict=True))
    numbers = range(len(ids)) if pairing.clusters is None else pairing.clusters.tolist()
    judgements: list[Judgement] = []

    def questions() -> Iterator[Example]:
        for example, before, after in _pairs(old, new, ordinals):
            found = _plain_outcome(before, after)
            judgements.append(Judgement(example.id, after.repetition, *found or _NOT_ASKED))
            if found is None:
                shown = [dict(example), decode(before.output), decode(after.output)]
                yield Example(id=str(len(judgements) - 1), input=shown)

    usage = Usage()
    for run in _ask_all(questions(), lambda input: _judged(template, judge, *input), options):
        asked = judgements[place := int(run.example_id)]
        found = decode(run.output) or ("error", str(run.error).removeprefix("DataError: "))
        judgements[place] = Judgement(asked.example_id, asked.repetition, *found)
        usage += Usage(run.input_tokens, run.output_tokens, run.cost)
    finished = all(status_of(side.record) == ExperimentStatus.COMPLETED for side in (old, new))
    unpaired = pairing.unpaired + len(ids) - len({each.example_id for each in judgements})
    clusters = dict(zip(ids, numbers, strict=True))
    return _conclude(judgements, clusters, unpaired, finished, usage, alpha)


def _ask_all(
    questions: Iterator[Example], ask: Callable[[Any], object], options: Options
) -> Iterator[RunRow]:
    """Run the questions as an experiment that is not recorded."""
    if (first := next(questions, None)) is None:
        return
    staged = store_examples(itertools.chain([first], questions), None, record=False)
    plan, faults = staged.plan("pairwise", task_step(ask), []), []

    def to_stop(run: RunRow, evaluations: object) -> list[str]:
        if run.error and not run.error.startswith(("DataError", "TimeoutError")):
            faults.append(run.error)
        return [run.experiment_id] if faults else []

    try:
        with showing(options, experiment_progress("pairwise", staged.example_count, plan.stats)):
            run_plans([replace(plan, to_stop=to_stop)], options)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(_GO_ON) from None
    if faults:
        raise EvalbookError(f"The judge cannot be asked. {faults[0]} {_GO_ON}")
    for page in run_pages(plan.store, RunQuery(plan.record.id)):
        yield from page


def _pairs(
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


def _plain_outcome(baseline: RunRow, candidate: RunRow) -> tuple[Outcome, str] | None:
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


def _judged(
    template: Template, judge: PairwiseJudge, fields: dict[str, Any], old: Json, new: Json
) -> tuple[str, str, bool]:
    def shown(*outputs: Json) -> list[str]:
        sides, example = dict(zip(SIDES, outputs, strict=True)), Example(**fields)
        return template.fill(
            lambda name: sides[name] if name in sides else example_value(example, name)
        )

    forward, backward = map(judge.judge, [shown(old, new), shown(new, old)])
    outcome = {"first": "loss", "second": "win"}.get(forward.label, "tie")
    steady = outcome == {"first": "win", "second": "loss"}.get(backward.label, "tie")
    explanation = "\n".join(
        f"With the {side} first, {found.label!r}: {found.explanation or 'no reason given'}"
        for side, found in (("baseline", forward), ("candidate", backward))
    )
    return outcome if steady else "tie", explanation, not steady


def _conclude(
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
