"""Compares two experiments by asking a model which of each two outputs is better."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from evalbook.analysis.groups import Cluster, Outlines
from evalbook.analysis.pairing import pair_examples
from evalbook.analysis.pairwise import (
    Judgement,
    Outcome,
    Pairwise,
    conclude,
    pairs_of_runs,
    plain_outcome,
)
from evalbook.api.client import ClientLike
from evalbook.api.finding import ExperimentLike, file_reader, resolve
from evalbook.api.launch import showing
from evalbook.api.planning import store_examples
from evalbook.arguments import require_alpha
from evalbook.binding.steps import task_step
from evalbook.engine.options import Options
from evalbook.engine.scheduler import run_plans
from evalbook.errors import EvalbookError, UsageError
from evalbook.evaluators.judges.models import is_async_client, require_client, require_model
from evalbook.evaluators.judges.pairwise import PairwiseJudge, pairwise_template
from evalbook.records import Example, ExperimentStatus, Usage
from evalbook.report.run_progress import experiment_progress
from evalbook.rows.results import RunRow
from evalbook.store.liveness import status_of
from evalbook.store.paging import by_position, judgement_pages, run_pages
from evalbook.store.protocol import RunQuery
from evalbook.tracing.prices import Prices
from evalbook.values import decode

_NOT_ASKED: tuple[Outcome, str] = "error", "max_cost was reached before this pair was judged."
_GO_ON = "The judgements so far are stored, so calling pairwise again goes on from here."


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
        for example, before, after in pairs_of_runs(old, new, ordinals):
            found = plain_outcome(before, after)
            judgements.append(Judgement(example.id, after.repetition, *found or _NOT_ASKED))
            if found is None:
                shown = [dict(example), decode(before.output), decode(after.output)]
                yield Example(id=str(len(judgements) - 1), input=shown)

    usage = Usage()
    for run in _ask_all(questions(), lambda input: judge.in_both_orders(template, *input), options):
        asked = judgements[place := int(run.example_id)]
        found = decode(run.output) or ("error", str(run.error).removeprefix("DataError: "))
        judgements[place] = Judgement(asked.example_id, asked.repetition, *found)
        usage += Usage(run.input_tokens, run.output_tokens, run.cost)
    finished = all(status_of(side.record) == ExperimentStatus.COMPLETED for side in (old, new))
    unpaired = pairing.unpaired + len(ids) - len({each.example_id for each in judgements})
    clusters = dict(zip(ids, numbers, strict=True))
    return conclude(judgements, clusters, unpaired, finished, usage, alpha)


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
