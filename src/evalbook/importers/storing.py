"""Stores a source's runs as an experiment, all or nothing."""

import contextlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from evalbook import words
from evalbook.analysis.results import example_means, load_results
from evalbook.attachments import Attachment, attachments_in
from evalbook.binding.evaluator import read_metric_name
from evalbook.errors import EvalbookError, UsageError, option, suggest
from evalbook.files.options import ResultOptions
from evalbook.files.reading import Counting, faults_of, find_column, log
from evalbook.importers.formats import read_runs
from evalbook.importers.runs import (
    About,
    ImportedCall,
    ImportedMetric,
    ImportedRun,
    ImportedScore,
)
from evalbook.importers.spool import PlacedRun, RunSpool
from evalbook.records import ExperimentStatus
from evalbook.rows.clock import SECOND, now
from evalbook.rows.datasets import Selection
from evalbook.rows.experiments import (
    Code,
    EvaluatorRecord,
    ExperimentRecord,
    Imported,
    new_id,
    project_of,
)
from evalbook.rows.results import TASK, Batch, EvaluationRow, RunRow
from evalbook.store import liveness
from evalbook.store.paging import by_position
from evalbook.store.protocol import PAGE_CHARACTERS, Store, VersionDraft
from evalbook.tracing.spans import new_trace_id
from evalbook.values import Json, decode, encode, storable

_RUNS_PER_BATCH = 2000


@dataclass(frozen=True, slots=True, kw_only=True)
class Details:
    """What the caller says of the experiment. It comes before what the source says."""

    name: str | None = None
    description: str | None = None
    params: dict[str, Json] = field(default_factory=dict)
    metadata: dict[str, Json] = field(default_factory=dict)


def store_import(
    store: Store,
    source: Any,
    options: ResultOptions,
    details: Details,
    counting: Counting,
    selection: Selection | None = None,
    accept: Callable[[ExperimentRecord], object] | None = None,
) -> ExperimentRecord:
    """`selection` has the examples that the runs belong to. `accept` may still refuse them."""
    if selection:
        first = next(by_position(store.examples, selection))
        options = replace(options, known_input=decode(first.input))
    with contextlib.ExitStack() as undo, RunSpool() as spool:
        held: set[Attachment] = set()
        about = _read(spool, source, options, store, selection, held, counting)
        if about.planned_runs > spool.run_count:  # The gap explains why the means differ.
            about.disputes.clear()
        evaluators = _evaluators(spool, about, options.minimize or ())
        if selection is None:
            earlier = {row.id for row in store.datasets()}
            version = store.put_version(VersionDraft(None), spool.examples())
            selection = Selection(version.dataset_id, version.id)
            if version.dataset_id not in earlier:
                undo.callback(_discard_dataset, store, version.dataset_id)
        record = _record(spool, about, details, selection, evaluators)
        undo.callback(_discard_experiment, store, record.id)
        record = _write(store, record, spool, about, counting)
        if accept:
            accept(record)
        _say_what_differs(store, record, spool, about)
        undo.pop_all()
    return record


def _read(
    spool: RunSpool,
    source: Any,
    options: ResultOptions,
    store: Store,
    selection: Selection | None,
    held: set[Attachment],
    counting: Counting,
) -> About:
    """The spool keeps only text, so attachments go to `held`, which keeps their bytes at hand."""

    def holding(run: ImportedRun) -> ImportedRun:
        held.update(
            attachments_in((run.input, run.expected, run.output, run.metadata, run.dataset_row))
        )
        return run

    about, runs = read_runs(source, options)
    with faults_of(about.origin), contextlib.closing(runs):
        with counting("Reading", runs, None) as counted:
            spool.fill(map(holding, counted), to_match=selection is not None)
        examples = by_position(store.examples, selection) if selection else None
        spool.arrange(about.origin, examples)
    return about


def _evaluators(
    spool: RunSpool, about: About, minimize: Collection[str]
) -> dict[str, EvaluatorRecord]:
    scales = about.metrics | {
        name: ImportedMetric() for name in spool.metrics if name not in about.metrics
    }
    for name in (find_column(each, scales) or each for each in minimize):
        if name not in scales:
            raise UsageError(
                option("minimize") + f" names {name!r}, which is no score. {suggest(name, scales)}"
            )
        scales[name] = replace(scales[name], direction="minimize")
    return {
        read_metric_name(name): EvaluatorRecord(
            Code(storable(name)), scale.kind, scale.direction, scale.bounds, finished=True
        )
        for name, scale in scales.items()
        if scale.kind != "HUMAN"  # People label a sample, and are no evaluator that can be missed.
    }


def _record(
    spool: RunSpool,
    about: About,
    details: Details,
    selection: Selection,
    evaluators: dict[str, EvaluatorRecord],
) -> ExperimentRecord:
    lacking = (spool.example_count - spool.examples_with_runs) * spool.repetitions
    due = max(about.planned_runs, spool.run_count + lacking)
    return ExperimentRecord(
        id=(experiment_id := new_id()),
        name=storable(details.name or about.name),
        description=details.description,
        metadata=about.metadata | details.metadata,
        project_name=project_of(experiment_id),
        created_at=now(),
        selection=selection,
        example_count=spool.example_count,
        repetitions=spool.repetitions,
        task=Code("import"),
        params=about.params | details.params,
        models=about.models,
        imported=Imported(due),
        evaluators=evaluators,
        status=ExperimentStatus.INTERRUPTED
        if due > spool.run_count
        else ExperimentStatus.COMPLETED,
    )


def _write(
    store: Store, record: ExperimentRecord, spool: RunSpool, about: About, counting: Counting
) -> ExperimentRecord:
    """Until its last run is there, the experiment must not pass for finished."""
    owner = liveness.new_owner()
    try:
        running = replace(record, status=ExperimentStatus.RUNNING, owner=owner)
        record = replace(record, created_by=store.add_experiment(running))
        batch, size = Batch(record.id, owner.token), 0
        with counting("Storing", spool.runs(), spool.run_count) as runs:
            for run in runs:
                if run.step.cost == 0 and not spool.has_costs:
                    run.step.cost = None  # Failures that cost nothing say nothing of the others.
                size += _add(batch, run, record, about)
                if len(batch.runs) == _RUNS_PER_BATCH or size > PAGE_CHARACTERS:
                    store.write([batch])
                    batch, size = Batch(record.id, owner.token), 0
        store.write([batch])
        store.replace_experiment(record, owner.token)
        return record
    finally:
        liveness.release(owner)


def _add(batch: Batch, run: PlacedRun, record: ExperimentRecord, about: About) -> int:
    """Returns about how many characters were added."""
    key, trace_id, step = (record.id, run.ordinal, run.repetition), new_trace_id(), run.step
    batch.runs.append(
        RunRow(
            *key,
            run.example_id,
            trace_id,
            *_times(step, record.created_at),
            *_calls(step),
            cost=step.cost,
            error=step.error,
            traceback=step.traceback,
            output=run.output,
            untimed=int(step.latency is None),
            **run.fields,
        )
    )
    for score in run.scores:
        if (dispute := about.disputes.get(score.name)) and (score.score is not None or score.label):
            score = ImportedScore(score.name, step=ImportedCall(dispute))
        name, scoring = storable(score.name), score.step or ImportedCall()
        batch.evaluations.append(
            EvaluationRow(
                *key,
                name,
                name,
                0,
                about.metrics[score.name].kind if score.name in about.metrics else "CODE",
                score.score,
                score.label,
                *_times(scoring, record.created_at),
                *_calls(scoring),
                # A score that only came with the file must not hide what later scoring costs.
                cost=scoring.cost if scoring.input_tokens else scoring.cost or 0.0,
                error=scoring.error,
                explanation=score.explanation,
                metadata=encode(score.metadata) if score.metadata else None,
                traceback=scoring.traceback,
            )
        )
    batch.spans += (
        span._replace(trace_id=trace_id, experiment_id=record.id, step=TASK, project=None)
        for span in run.spans
    )
    texts = [run.output, *(each.explanation or "" for each in run.scores)]
    return sum(map(len, texts)) + sum(len(span.attributes) for span in run.spans)


def _times(step: ImportedCall, default: int) -> tuple[int, int]:
    start = default if step.start_time is None else step.start_time
    return start, start + round((step.latency or 0) * SECOND)


def _calls(step: ImportedCall) -> tuple[int, int, int]:
    """A cost counts as known only where a model was called."""
    was_called = bool(step.input_tokens or step.output_tokens or step.cost or step.is_free)
    return step.model_calls or int(was_called), step.input_tokens, step.output_tokens


def _say_what_differs(
    store: Store, record: ExperimentRecord, spool: RunSpool, about: About
) -> None:
    if record.due_runs > spool.run_count:
        log.warning(
            f"{about.origin} has {spool.run_count:,} of {record.due_runs:,} runs, so the "
            "experiment is unfinished."
        )
    for dispute in about.disputes.values():
        log.warning(f"{about.origin}: {dispute} Its scores are stored as errors.")
    if not about.stated_means:
        return
    results, differences = load_results(store, record), []
    for name, grid in results.metrics.items():
        if name in about.stated_means and grid.has_scores:
            ours = float(np.nanmean(example_means(grid.counting_failures(grid.worst_score()))))
            if not math.isclose(ours, theirs := about.stated_means[name], abs_tol=1e-6):
                differences.append(f"{name!r} is {ours:.6g} here and {theirs:.6g} there")
    why = "evalbook averages the runs in the file"
    if failed := int(results.runs.failed.sum()):
        why += f", and gives {words.count(failed, 'failed run')} the worst score"
    if differences:
        listed = "; ".join(differences)
        log.warning(f"{about.origin}: the means differ from the tool's own. {listed}. {why}.")


def _discard_experiment(store: Store, experiment_id: str) -> None:
    with contextlib.suppress(EvalbookError):  # The first error is the one to report.
        store.discard_import(experiment_id)


def _discard_dataset(store: Store, dataset_id: str) -> None:
    with contextlib.suppress(EvalbookError):
        store.discard_dataset(dataset_id)
