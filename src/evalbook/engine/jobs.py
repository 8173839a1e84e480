"""Streams the work that a plan leaves to do, by asking the store what it lacks."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from evalbook.binding.steps import Step
from evalbook.engine.plans import Plan
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.results import TASK, EvaluationRow, RunRow, SpanRow
from evalbook.store.paging import (
    by_position,
    chunks,
    examples_by_id,
    in_pages,
    run_pages,
    with_evaluations,
)
from evalbook.store.protocol import RunQuery

_SHUFFLED_PER_PAGE = 100


class Job(Struct):
    example: ExampleRow
    ordinal: int
    repetition: int
    evaluators: Sequence[Step]
    stored: RunRow | None = None
    """The earlier run. One that failed is made again, and one that succeeded is only scored."""
    scored_by: frozenset[str] = frozenset()
    """The evaluators that have left something on the earlier run."""
    task_spans: Sequence[SpanRow] = ()


class JobPage(NamedTuple):
    jobs: list[Job]
    idle: int
    """How many of the page's runs need no work."""


def shuffled(count: int, seed: int) -> list[int]:
    """The ordinals of `count` examples in a seeded random order."""
    ordinals = list(range(count))
    random.Random(seed).shuffle(ordinals)
    return ordinals


def job_pages(plan: Plan) -> Iterator[JobPage]:
    """Reads the store, so each page is drawn on a thread."""
    repetitions = range(1, plan.record.repetitions + 1)
    for examples in _example_pages(plan):
        stored = {} if plan.is_new else _jobs_for_stored_runs(plan, examples)
        jobs = []
        for ordinal, example in examples.items():
            for repetition in repetitions:
                fresh = Job(example, ordinal, repetition, plan.evaluators) if plan.task else None
                if job := stored.get((ordinal, repetition), fresh):
                    jobs.append(job)
        yield JobPage(jobs, idle=len(examples) * len(repetitions) - len(jobs))


def _example_pages(plan: Plan) -> Iterator[dict[int, ExampleRow]]:
    """Examples by ordinal, in the order in which they run."""
    store, selection = plan.store, plan.record.selection
    if plan.order_seed is None:
        start = 0
        for page in in_pages(by_position(store.examples, selection)):
            yield dict(enumerate(page, start))
            start += len(page)
        return
    ids = [outline.id for outline in by_position(store.outlines, selection)]
    for ordinals in chunks(shuffled(len(ids), plan.order_seed), _SHUFFLED_PER_PAGE):
        examples = examples_by_id(store, selection, (ids[ordinal] for ordinal in ordinals))
        yield {ordinal: examples[ids[ordinal]] for ordinal in ordinals}


def _jobs_for_stored_runs(
    plan: Plan, examples: dict[int, ExampleRow]
) -> dict[tuple[int, int], Job | None]:
    """`None` for a run that needs nothing more."""
    jobs: dict[tuple[int, int], Job | None] = {}
    for page in run_pages(plan.store, RunQuery(plan.record.id, list(examples))):
        spans = defaultdict(list)
        for span in plan.store.spans([run.trace_id for run in page]) if plan.needs_trace else ():
            if span.step in (TASK, None):
                spans[span.trace_id].append(span)
        for run, evaluations in with_evaluations(plan.store, page):
            job = Job(examples[run.ordinal], run.ordinal, run.repetition, plan.evaluators, run)
            if run.error is None:
                job.evaluators = [
                    step for step in job.evaluators if _is_due(plan, step, evaluations)
                ]
                job.scored_by = frozenset(row.evaluator for row in evaluations)
                job.task_spans = spans[run.trace_id]
            has_work = job.evaluators if run.error is None else plan.task
            jobs[run.ordinal, run.repetition] = job if has_work else None
    return jobs


def _is_due(plan: Plan, step: Step, evaluations: list[EvaluationRow]) -> bool:
    revision = plan.record.evaluators[step.name].revision
    return not any(
        row.evaluator == step.name and row.revision == revision and row.error is None
        for row in evaluations
    )
