"""Watching live traffic for a fall in quality."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Unpack

from evalbook import words
from evalbook.analysis.monitoring import Monitoring
from evalbook.analysis.traffic import release_rank
from evalbook.api.client import Client, ClientLike, client_for
from evalbook.api.comparing import read_margins, read_names
from evalbook.api.passes import Monitor, Pass
from evalbook.api.selections import Traces
from evalbook.api.signatures import awaitable, takes_options
from evalbook.api.traffic import load_traffic
from evalbook.api.webhooks import announce, require_webhook
from evalbook.arguments import is_finite, read_name, require_alpha
from evalbook.binding.steps import Evaluators, evaluator_steps
from evalbook.engine.options import EngineOptions, Options
from evalbook.errors import UsageError
from evalbook.records import Trace
from evalbook.rows.clock import now
from evalbook.rows.traces import TraceFilter


@takes_options
def monitor(
    project: str,
    evaluators: Evaluators = None,
    *,
    reference: Sequence[Trace],
    metrics: Iterable[str] | None = None,
    margin: Mapping[str, float] | None = None,
    sample: float | None = None,
    alpha: float = 0.05,
    webhook: str | None = None,
    client: ClientLike = None,
    **options: Unpack[EngineOptions],
) -> Monitoring:
    """Make one pass: score the sessions that are new, and raise an alarm if quality has fallen.

    A session counts once it has been idle for 30 minutes. The store remembers each pass, so a
    call with the same arguments goes on from the last.

    Args:
        project: The name that its spans were sent under.
        evaluators: They score whole sessions, or single traces if `reference` has those.
        reference: A good period, from `get_sessions` or `get_traces` with a fixed `until`. All
            later traffic is held against it.
        metrics: Those to watch, beside `task_succeeded`. By default, all that the reference has.
        margin: By metric and in its units, the size of a fall that raises no alarm.
        sample: The share of the sessions that the evaluators score, such as 0.1.
        alpha: The chance that unchanged traffic ever raises an alarm, in any number of passes.
        webhook: An address that is told of alarms and outages. If it does not accept a message,
            an `EvalbookError` is raised, and the next pass sends it again.
        client: The store, if not the one that the reference came from.
        **options: How it runs, as in `run_experiment`. `max_cost` is for one pass.

    >>> for project in list_projects():
    ...     print(monitor(project, reference=get_sessions(project, until="2026-03-01")))
    """
    if not isinstance(reference, Traces) or reference.wanted is None:
        raise UsageError(
            "reference takes what get_sessions or get_traces gives, with an until, not "
            f"{words.brief(repr(reference))}."
        )
    if read_name(project, "project") != reference.project:
        raise UsageError(f"The reference is of {reference.project!r}, and not of {project!r}.")
    _require_all_traffic(reference, reference.wanted)
    if webhook is not None:
        require_webhook(webhook)
    home = reference.client if client is None else client_for(client)
    found = new_monitor(
        reference.wanted,
        reference.ids.copy,
        home,
        evaluators,
        metrics=metrics,
        margin=margin,
        sample=sample,
        alpha=alpha,
        **options,
    )
    outcome = Pass.run(found)
    if webhook:
        announce(found, webhook)
    return outcome


async_monitor = awaitable(monitor)
"""`monitor`, with the same arguments, on the running event loop."""


def _require_all_traffic(reference: Traces, wanted: TraceFilter) -> None:
    """All later traffic is held against it, and a part of the traffic may always fare better."""
    [first] = load_traffic(reference[:1])
    releases = [key for key in first.chosen_by if release_rank(key) is not None]
    is_a_part = bool(first.items) and len(releases) < len(wanted.attribute_hashes)
    if is_a_part or wanted.text or wanted.status or wanted.scores:
        raise UsageError(
            "All later traffic is held against the reference, so one that is only a part of its "
            "traffic would raise false alarms. Choose it by time, and perhaps by release. To watch "
            "a part alone, send it to a project of its own."
        )


def new_monitor(
    reference: TraceFilter,
    reference_ids: Callable[[], list[str]],
    client: Client,
    evaluators: Evaluators,
    *,
    metrics: Iterable[str] | None,
    margin: Mapping[str, float] | None,
    sample: float | None,
    alpha: float,
    **how: Unpack[EngineOptions],
) -> Monitor:
    require_alpha(alpha)
    steps, options = evaluator_steps(evaluators), Options(**how)
    if reference.until is None or reference.until > now():
        raise UsageError(
            "The reference needs an end that has passed, such as until='2026-03-08'. What comes "
            "after it is watched."
        )
    if sample is not None and not (is_finite(sample) and 0 < sample <= 1):
        raise UsageError(f"sample is the share of sessions to score, such as 0.1, not {sample!r}.")
    if sample is not None and not steps:
        raise UsageError("sample applies to the evaluators that the monitor runs. Pass some.")
    if options.summarisers:
        raise UsageError("A monitor counts session by session, so it takes no summary evaluators.")
    return Monitor(
        client=client,
        reference=reference,
        reference_ids=reference_ids,
        steps=steps,
        options=options,
        metrics=None if metrics is None else read_names(metrics),
        margins=read_margins(margin),
        sample=float(sample or 1),
        alpha=float(alpha),
    )
