"""Prepares a run that is to stop once its comparison with a baseline is settled."""

import secrets
from dataclasses import replace

from evalbook.analysis.changes import Stored
from evalbook.analysis.groups import Outlines
from evalbook.analysis.pairing import pair_examples
from evalbook.analysis.results import load_results
from evalbook.analysis.stopping import EarlyStopper, in_turn, mark_of, scales_for
from evalbook.engine.jobs import shuffled
from evalbook.engine.options import Log
from evalbook.engine.plans import Plan
from evalbook.errors import UsageError
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import StopRule
from evalbook.rows.results import EvaluationRow, RunRow
from evalbook.store.liveness import status_of


def new_seed() -> int:
    return secrets.randbits(32)


def stopping_early(plan: Plan, baseline: Stored, log: Log) -> Plan:
    """The plan with a random order, and a test that ends it."""
    record, name = plan.record, baseline.record.name
    if (status := status_of(baseline.record)) != ExperimentStatus.COMPLETED:
        raise UsageError(
            f"stop_early needs a completed baseline, and {name!r} is {status.lower()}. Resume it."
        )
    results = load_results(*baseline)
    scales = scales_for(results, record.evaluators)
    pairing = pair_examples(Outlines(*baseline), outlines := Outlines(plan.store, record))
    if not pairing.candidate.size:
        raise UsageError(
            f"stop_early has nothing to compare: the baseline {name!r} has no example with the "
            "same id, input and expected value. Run both on one dataset."
        )
    bounds = {metric: scale.bounds for metric, scale in scales.items()}
    rule = StopRule(baseline.record.id, new_seed(), bounds, mark_of(pairing))
    order = shuffled(record.example_count, rule.seed)
    stopper = EarlyStopper(results, pairing, scales, order, record.repetitions, log.warning)

    def to_stop(run: RunRow, evaluations: list[EvaluationRow]) -> list[str]:
        scores = {row.name: row.score for row in evaluations if row.score is not None}
        return [record.id] if stopper.is_decided(run.ordinal, None if run.error else scores) else []

    keys = [(ordinal, outlines.rows[ordinal].id) for ordinal in in_turn(order, pairing)]
    return replace(plan, record=replace(record, stop_rule=rule), order=keys, to_stop=to_stop)
