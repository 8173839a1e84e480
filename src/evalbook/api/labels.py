"""People's labels on runs, and how far a judge agrees with them."""

import re
import weakref
from dataclasses import replace

from evalbook.analysis.agreement import Agreement, measure_agreement
from evalbook.analysis.results import load_results
from evalbook.api.client import ClientLike, client_for, location_of, store_of
from evalbook.api.experiments import find_run
from evalbook.api.finding import ExperimentLike, file_reader, resolve
from evalbook.arguments import require_alpha
from evalbook.binding.evaluator import KindLike, read_kind, read_metric_name, read_results
from evalbook.errors import DataError, NotFoundError, UsageError
from evalbook.records import EvaluationResult, EvaluationRun, Run, Trace
from evalbook.rows.clock import now
from evalbook.rows.results import IN_A_PAIR, Batch, EvaluationRow
from evalbook.rows.traces import Feedback, evaluation_on, id_of, label_row
from evalbook.store.callers import not_yours
from evalbook.store.protocol import Store

_MAX_ANNOTATOR = 100
_TRACE_ID = re.compile("[0-9a-fA-F]{32}")

# Checking a name reads all of an experiment's evaluations. Once a label holds it, none can take it.
_established: weakref.WeakKeyDictionary[Store, set[tuple[str, str, str]]]
_established = weakref.WeakKeyDictionary()


def add_evaluation(
    run: Run | Trace | str,
    name: str,
    result: object,
    *,
    kind: KindLike = "HUMAN",
    annotator: str | None = None,
    client: ClientLike = None,
) -> EvaluationRun:
    """Store a label on a run, trace or session, in place of the same person's of this name.

    Args:
        run: Its object, or a run's or a trace's id. That trace may have yet to arrive.
        name: The metric's name. It cannot be an evaluator's.
        result: Anything that an evaluator may return. `None` or an empty text withdraws the label.
        kind: Who labelled: `"HUMAN"`, `"LLM"` or `"CODE"`.
        annotator: The person's name. Under a server's named key it is the key's, and no other.
        client: The store, if not the default.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> [run] = experiment.runs.values()
    >>> add_evaluation(run, "polite", True).result.score
    1.0
    """
    if not isinstance(run, Run | Trace | str):
        raise UsageError(f"A run or trace is given as its object or id, not {type(run).__name__}.")
    name, kind, label = read_metric_name(name), read_kind(kind), _read_label(result)
    client = client_for(client, run)
    if isinstance(run, Trace) or (isinstance(run, str) and _TRACE_ID.fullmatch(run)):
        row = label_row(name, kind, label, now(), _annotator(annotator, kind))
        return _add_feedback(store_of(client), run, row)
    store, run_id = store_of(client), run if isinstance(run, str) else run.id
    found = find_run(store, run_id)
    if found is None:
        raise NotFoundError(
            f"There is no run {run_id!r} in {location_of(client)}. "
            "An experiment's runs are in experiment.runs, by id."
        )
    annotator = _signature(store, annotator, kind)
    _require_free_name(store, found.experiment_id, name, kind)
    if hasattr(run, IN_A_PAIR) and (label.score is not None or label.label):
        label = replace(label, metadata={**(label.metadata or {}), IN_A_PAIR: True})
    row = label_row(name, kind, label, now(), annotator)._replace(**found.key._asdict())
    store.write([Batch(found.experiment_id, evaluations=[row])])
    _established.setdefault(store, set()).add((found.experiment_id, name, kind))
    return row.to_record()


def agreement(
    experiment: ExperimentLike,
    judge: str,
    human: str,
    *,
    alpha: float = 0.05,
    client: ClientLike = None,
) -> Agreement:
    """Measure a judge against people's labels, and correct its mean by them.

    If several people labelled, it also says how well they agree with each other.

    Args:
        experiment: Its object, id or name.
        judge: The name of the judge's metric.
        human: The name of the labels. Their runs may be chosen by the judge's verdict, as in
            all that it flagged and a few others, but otherwise at random.
        alpha: How often the interval may miss.
        client: The store, if not the default.

    >>> examples = [{"input": n} for n in range(4)]
    >>> experiment = run_experiment(examples, abs, {"judge": lambda n: n > 0}, progress=False)
    >>> for run in experiment.runs.values():
    ...     _ = add_evaluation(run, "person", run.output > 1)
    >>> agreement(experiment, "judge", "person").accuracy
    0.75
    """
    require_alpha(alpha)
    [found] = resolve(experiment, client=client, read_file=file_reader([judge, human]))
    return measure_agreement(load_results(*found.stored), judge, human, alpha)


def read_annotator(given: object) -> str:
    name = given.strip() if isinstance(given, str) else ""
    if not (0 < len(name) <= _MAX_ANNOTATOR and name.isprintable()):
        raise UsageError(
            f"An annotator is a name of up to {_MAX_ANNOTATOR} characters on one line, "
            f"not {given!r:.120}."
        )
    return name


def _add_feedback(store: Store, trace: Trace | str, row: EvaluationRow) -> EvaluationRun:
    id = trace.lower() if isinstance(trace, str) else id_of(trace)
    feedback = Feedback("trace", id, row)
    if isinstance(trace, Trace) and trace.turns and trace.session_id:
        feedback = Feedback("session", trace.session_id, row, project=trace.project)
    return evaluation_on(id, row._replace(annotator=store.add_feedback(feedback)))


def _annotator(given: str | None, kind: str) -> str | None:
    if kind != "HUMAN" and given is not None:
        raise UsageError(f"Only a person's label has an annotator, and this is of kind {kind}.")
    return None if given is None else read_annotator(given)


def _signature(store: Store, annotator: str | None, kind: str) -> str | None:
    given = _annotator(annotator, kind)
    name = store.key_name() if kind == "HUMAN" else None
    if name and given and given != name:
        raise not_yours(name, given)
    return name or given


def _read_label(result: object) -> EvaluationResult:
    try:
        label, *others = read_results(result, None)
    except DataError as error:
        raise UsageError(f"This result cannot be stored as a label. {error}") from None
    if others:
        raise UsageError("add_evaluation stores one result. Call it once for each name.")
    found = label.to_record()
    return found if (found.label or "").strip() else replace(found, label=None)


def _require_free_name(store: Store, experiment_id: str, name: str, kind: str) -> None:
    """A label must not overwrite an evaluator's score, nor be mixed into its mean."""
    owners = [name for record in store.experiments(experiment_id) if name in record.evaluators]
    is_known = (experiment_id, name, kind) in _established.get(store, ())
    stored = (
        [] if is_known else [each for each in store.metrics(experiment_id) if each.name == name]
    )
    owners += (metric.evaluator for metric in stored if metric.evaluator != name)
    if owners:
        raise UsageError(
            f"In this experiment, the name {name!r} belongs to the evaluator {owners[0]!r}. "
            f"Give the label another name, such as '{name}_human'."
        )
    if other := next((metric.kind for metric in stored if metric.kind != kind), None):
        raise UsageError(
            f"In this experiment, {name!r} is of kind {other}, not {kind}. "
            f"Pass kind={other!r}, or give the label another name."
        )
