"""Comparing experiments, and gating on them."""

import functools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evalbook.analysis.comparison import Comparison, compare_results, stop_rule_between
from evalbook.analysis.corrections import LabelNames, require_label_names
from evalbook.analysis.gate import Checked, Limits, examine, examine_traffic
from evalbook.analysis.groups import Cluster, Key, Outlines
from evalbook.analysis.pairing import pair_examples
from evalbook.analysis.results import Results, default_metrics, load_results, require_metrics
from evalbook.analysis.traffic import Traffic, require_live_metrics
from evalbook.analysis.unpaired import compare_traffic
from evalbook.api.client import ClientLike, remembering
from evalbook.api.finding import (
    ExperimentLike,
    Found,
    file_reader,
    resolve,
)
from evalbook.api.selections import as_traces
from evalbook.api.traffic import load_traffic
from evalbook.arguments import is_finite, require_alpha, require_count
from evalbook.binding.steps import Evaluators
from evalbook.engine.jobs import shuffled
from evalbook.errors import CheckFailed, UsageError
from evalbook.evaluators.summaries import summary_metrics, with_totals
from evalbook.records import Trace
from evalbook.report import gate
from evalbook.report.comparison import body
from evalbook.report.terminal import plain, render
from evalbook.values import printable


def compare(
    baseline: ExperimentLike | Sequence[Trace],
    candidate: ExperimentLike | Sequence[Trace],
    *,
    metrics: Iterable[str] | None = None,
    by: Key | None = None,
    cluster: Cluster = None,
    alpha: float = 0.05,
    summary_evaluators: Evaluators = None,
    labels: LabelNames = None,
    client: ClientLike = None,
) -> Comparison:
    """Say whether the candidate is better or worse than the baseline, or that it cannot be told.

    Two selections of traces or sessions are compared unpaired, session by session. `by` and
    `cluster` then name attributes, and the metrics are those that both have, and `task_succeeded`.

    Args:
        baseline: An experiment's object, id or name, or the path of a log, table or export.
        candidate: The experiment to judge against it.
        metrics: The names of those that decide. By default, the baseline's evaluators.
        by: A metadata key, a path such as `"input.language"` or `"expected"`, or a function of
            the `Example`. Each of its values is also judged, as a slice.
        cluster: Like `by`, but it groups examples which are not independent. By default, what
            either side declared. Copies of an example are one cluster too, unless it is `False`.
        alpha: How often equally good systems may be called better or worse.
        summary_evaluators: Their results are metrics too, worked out from the stored outputs.
            A stored `classification` needs only to be named in `metrics`.
        labels: For a metric, the name of people's labels that correct it. By default those are
            `METRIC_human`, and `False` ignores them.
        client: The store, if not the default.

    >>> def correct(output, expected):
    ...     return output == expected
    >>> examples = [{"input": word, "expected": word.upper()} for word in "abcdefgh"]
    >>> old = run_experiment(examples, str.lower, [correct], progress=False)
    >>> new = run_experiment(examples, str.upper, [correct], progress=False)
    >>> compare(old, new).verdict
    'better'
    """
    names = None if metrics is None else read_names(metrics)
    options: dict[str, Any] = {"metrics": names, "by": by, "cluster": cluster, "alpha": alpha}
    options |= {"summary_evaluators": summary_evaluators, "labels": labels}
    named: list[Any] = [baseline, candidate]
    if sides := _as_traffic(named, client, summary_evaluators, labels):
        return _compare_live(*sides, **options)
    found = resolve(*named, client=client, read_file=file_reader(names or ()))
    return compare_loaded(*map(_loaded, found), **options)


def check(
    experiment: ExperimentLike | Sequence[Trace],
    *,
    minimum: Mapping[str, float] | None = None,
    maximum: Mapping[str, float] | None = None,
    max_errors: int = 0,
    baseline: ExperimentLike | Sequence[Trace] | None = None,
    margin: Mapping[str, float] | None = None,
    metrics: Iterable[str] | None = None,
    by: Key | None = None,
    cluster: Cluster = None,
    alpha: float = 0.05,
    summary_evaluators: Evaluators = None,
    labels: LabelNames = None,
    strict: bool = True,
    client: ClientLike = None,
) -> Comparison | None:
    """Raise `CheckFailed`, with every reason, unless the experiment is sound and good enough.

    Returns the comparison, if there is a baseline. It also takes traces or sessions, as `compare`
    does. Their failed requests count in the metrics, and not towards `max_errors`.

    Args:
        experiment: Its object, id, name or file. It must be finished and scored.
        minimum: The lowest mean to accept, by metric.
        maximum: The highest mean to accept, by metric.
        max_errors: How many tasks and evaluations may fail.
        baseline: Fail if the verdict against this experiment is worse or incomplete.
        margin: By metric and in its units, the largest loss that the interval may allow.
        metrics: The names of those that decide. By default, the baseline's evaluators.
        by: A metadata key, a path such as `"input.language"` or `"expected"`, or a function of
            the `Example`. Each of its values is also judged, as a slice.
        cluster: Like `by`, but it groups examples which are not independent. By default, what
            either side declared. Copies of an example are one cluster too, unless it is `False`.
        alpha: How often equally good systems may be called better or worse.
        summary_evaluators: Their results are metrics too, worked out from the stored outputs.
            A stored `classification` needs only to be named in `metrics`.
        labels: For a metric, the name of people's labels that correct it. By default those are
            `METRIC_human`, and `False` ignores them.
        strict: Fail when the sides are not like for like, or a limit rests on few scores.
            `False` only warns of that.
        client: The store, if not the default.

    >>> experiment = run_experiment([{"input": "abc"}], str.upper, [len], progress=False)
    >>> check(experiment, minimum={"len": 3})
    """
    checked = run_check(**locals())
    __tracebackhide__ = True  # pytest then points at the caller's line.
    comparison = checked.comparison
    if checked.reasons:
        lines = [printable(f"Warning: {warning}") for warning in checked.warnings]
        lines.append(gate.headline(checked))
        lines += (printable(f"- {reason}") for reason in checked.reasons)
        if comparison:
            lines += ["", plain(render(body(comparison, compact=True)))]
        raise CheckFailed("\n".join(lines), checked.reasons)
    for warning in dict.fromkeys(checked.warnings + (comparison.warnings if comparison else [])):
        logging.getLogger("evalbook").warning(warning)
    return comparison


def run_check(
    experiment: ExperimentLike | Sequence[Trace],
    *,
    minimum: object,
    maximum: object,
    max_errors: int,
    baseline: ExperimentLike | Sequence[Trace] | None,
    margin: object,
    strict: bool,
    summary_evaluators: Evaluators,
    client: ClientLike,
    **options: Any,
) -> Checked:
    """`check` without the raising. `options` are those of `compare`."""
    require_count("max_errors", max_errors, least=0)
    require_alpha(options["alpha"])
    limits = Limits(
        minimum=_read_limits("minimum", minimum),
        maximum=_read_limits("maximum", maximum),
        margin=read_margins(margin),
        max_errors=max_errors,
        strict=strict,
        labels=options["labels"],
    )
    for name in ("margin", "metrics", "by", "cluster") if baseline is None else ():
        if {"margin": limits.margin or None, **options}[name] not in (None, False):
            raise UsageError(f"{name} applies to a comparison. Pass a baseline too.")

    if options["metrics"] is not None:
        options["metrics"] = read_names(options["metrics"])
    wanted = [*limits.minimum, *limits.maximum, *limits.margin, *(options["metrics"] or ())]
    named: list[Any] = [experiment] if baseline is None else [baseline, experiment]
    if sides := _as_traffic(named, client, summary_evaluators, limits.labels):
        for name, limited in (("minimum", limits.minimum), ("maximum", limits.maximum)):
            require_live_metrics(name, limited, sides[-1])
        live = None if baseline is None else _compare_live(*sides, margins=limits.margin, **options)
        return examine_traffic(sides[-1], limits, live)
    found = resolve(*named, client=client, read_file=file_reader(wanted))
    if isinstance(summary_evaluators, Iterator):  # It is read twice.
        summary_evaluators = list(summary_evaluators)
    loaded, comparison = _loaded(found[-1]), None
    summaries = summary_metrics([loaded], summary_evaluators, [])
    if baseline is None and summaries and not summaries.keys() & {*limits.minimum, *limits.maximum}:
        raise UsageError(
            f"Nothing would judge {min(summaries)!r}. Give it a limit, or pass a baseline."
        )
    results = with_totals(loaded, summaries)
    for name, limited in (("minimum", limits.minimum), ("maximum", limits.maximum)):
        require_metrics(
            name, (each for each in limited if each not in results.record.totals), results
        )
    if baseline is None:
        require_label_names(limits.labels, loaded)
    else:
        options |= {"summary_evaluators": summary_evaluators, "margins": limits.margin}
        comparison = compare_loaded(_loaded(found[0]), loaded, **options)
    return examine(results, limits, comparison)


def compare_loaded(
    baseline: Results,
    candidate: Results,
    /,
    *,
    metrics: Iterable[str] | None = None,
    by: Key | None = None,
    cluster: Cluster = None,
    alpha: float = 0.05,
    summary_evaluators: Evaluators = None,
    labels: LabelNames = None,
    margins: Iterable[str] = (),
) -> Comparison:
    """A metric with a margin is compared too."""
    require_alpha(alpha)
    require_label_names(labels, baseline, candidate)
    names = None if metrics is None else read_names(metrics)
    summaries = summary_metrics(
        [baseline, candidate], summary_evaluators, [*(names or ()), *margins]
    )
    for option, named in (("metrics", names or ()), ("margin", margins)):
        require_metrics(
            option, (each for each in named if each not in summaries), baseline, candidate
        )
    names = [*(names or default_metrics(baseline, candidate)), *margins]
    names = [each for each in names if each not in summaries]
    old, new = (Outlines(each.store, each.record) for each in (baseline, candidate))
    pairing = pair_examples(old, new, by, cluster)
    rule = stop_rule_between(old.record, new.record)
    order = shuffled(new.record.example_count, rule.seed) if rule else None
    return compare_results(
        baseline,
        candidate,
        pairing,
        metrics=names,
        summaries=summaries,
        alpha=float(alpha),
        order=order,
        labels=labels,
    )


def _as_traffic(
    given: list[object], client: ClientLike, summary_evaluators: object, labels: object
) -> list[Traffic]:
    """Empty, if these are experiments."""
    selections = [each for side in given if (each := as_traces(side, client)) is not None]
    if selections and len(selections) < len(given):
        raise UsageError(
            "Traces can be compared only with other traces. To compare them with an experiment, "
            "make one of them with import_experiment."
        )
    if selections and (summary_evaluators or labels):
        option = "labels" if labels else "summary_evaluators"
        raise UsageError(f"{option} applies to experiments, and not to traces.")
    return load_traffic(*selections)


def _compare_live(
    old: Traffic, new: Traffic, /, *, margins: Iterable[str] = (), **options: Any
) -> Comparison:
    require_alpha(options["alpha"])
    for option, named in (("metrics", options["metrics"] or ()), ("margin", margins)):
        require_live_metrics(option, named, old, new)
    shared = {name: options[name] for name in ("metrics", "by", "cluster")}
    return compare_traffic(old, new, margins=[*margins], alpha=float(options["alpha"]), **shared)


def _loaded(found: Found) -> Results:
    handle_on = functools.partial(remembering, found.client)
    return replace(load_results(*found.stored), handle_on=handle_on, reference=found.file)


def read_names(metrics: object) -> list[str]:
    names = (
        [metrics] if isinstance(metrics, str) or not isinstance(metrics, Iterable) else [*metrics]
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"metrics must be a list of one or more names, not {metrics!r}.")
    return list(map(str, names))


def read_margins(margin: object) -> dict[str, float]:
    margins = _read_limits("margin", margin)
    if any(each < 0 for each in margins.values()):
        raise UsageError("A margin is the size of the loss to allow, so it cannot be negative.")
    return margins


def _read_limits(option: str, limits: object) -> dict[str, float]:
    if limits is None:
        return {}
    if not isinstance(limits, Mapping) or not all(
        isinstance(name, str) and is_finite(limit) for name, limit in limits.items()
    ):
        raise UsageError(
            f"{option} must give each metric a finite number, as in {{'correct': 0.1}}, "
            f"not {limits!r}."
        )
    return {name: float(limit) for name, limit in limits.items()}
