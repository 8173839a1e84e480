"""Ranking experiments, and the handle on a sweep of them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from evalbook.analysis.groups import Cluster, Key, title_of
from evalbook.analysis.lineup import line_up
from evalbook.analysis.ranking import Ranking, rank_lineup
from evalbook.analysis.results import Results, default_metrics, load_results, require_metrics
from evalbook.api.client import Client, ClientLike, client_for, location_of, remembering, store_of
from evalbook.api.experiments import Experiment, described
from evalbook.api.finding import (
    ExperimentLike,
    FileReader,
    Found,
    file_reader,
    members_of,
    resolve,
    systems_in,
)
from evalbook.arguments import require_alpha
from evalbook.binding.steps import Evaluators
from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.evaluators.summaries import stored_classifications, summary_metrics
from evalbook.records import ExperimentInfo
from evalbook.rows.experiments import ExperimentRecord


@dataclass(frozen=True, repr=False)
class Sweep:
    """Variants of one system that ran on the same examples."""

    id: str
    name: str
    experiments: list[Experiment]
    """In the grid's order."""

    def ranking(
        self, metric: str | None = None, by: Key | None = None, cluster: Cluster = None
    ) -> Ranking:
        """`rank` its variants on `metric`, with slices `by` a key and examples in a `cluster`.

        >>> tasks = {"same": str.upper, "shorter": str.strip}
        >>> sweep([{"input": "a "}], tasks, [len], progress=False).ranking().entries[0].mean
        2.0
        """
        return rank(self, metric=metric, by=by, cluster=cluster)

    def __repr__(self) -> str:
        return f"<Sweep {self.name!r} ({self.id}), {len(self.experiments):,} variants>"


def get_sweep(sweep: Sweep | str, *, client: ClientLike = None) -> Sweep:
    """Find a `sweep` in the store `client`, by its id or name. A name means the newest.

    >>> _ = sweep([{"input": "a"}], {"upper": str.upper}, name="cases", progress=False)
    >>> [each.name for each in get_sweep("cases").experiments]
    ['cases/task=upper']
    """
    if not isinstance(sweep, Sweep | str):
        raise UsageError(f"A sweep is given as its object, id or name, not {sweep!r}.")
    client, reference = client_for(client, sweep), sweep.id if isinstance(sweep, Sweep) else sweep
    if members := members_of(store_of(client), reference):
        return sweep_of(client, members)
    names = dict.fromkeys(each.sweep.name for each in store_of(client).experiments() if each.sweep)
    raise NotFoundError(
        f"There is no sweep {reference!r} in {location_of(client)}. {suggest(reference, names)}"
    )


def rank(
    experiments: Sweep | str | os.PathLike[str] | Iterable[ExperimentLike | Sweep],
    *,
    metric: str | None = None,
    by: Key | None = None,
    cluster: Cluster = None,
    alpha: float = 0.05,
    summary_evaluators: Evaluators = None,
    client: ClientLike = None,
) -> Ranking:
    """Say which of several experiments could be the best, and what each one costs.

    Args:
        experiments: A sweep or its name, a file of several systems, or any experiments or files.
            Among those, a sweep stands for its variants.
        metric: The one to rank on. It may be left out if there is one, or a race was run on one.
        by: A metadata key, a path such as `"input.language"` or `"expected"`, or a function of
            the `Example`. Each of its values is also ranked, as a slice.
        cluster: As in `compare`, it groups examples which are not independent.
        alpha: How often the best experiment may be left out of the contenders.
        summary_evaluators: Their results can be ranked on. So can a stored `classification`.
        client: The store, if not the default.

    >>> letters = [{"input": letter} for letter in "abcdefgh"]
    >>> both = [run_experiment(letters, task, [str.isupper], progress=False)
    ...         for task in (str.lower, str.upper)]
    >>> rank(both).best.experiment.name
    'upper'
    """
    require_alpha(alpha)
    found = find_entries(experiments, client, file_reader([metric]))
    results = [load_results(*each.stored) for each in found]
    infos = [described(Experiment, each.client, each.record) for each in found]
    return rank_results(results, infos, metric, by, cluster, float(alpha), summary_evaluators)


def find_entries(given: object, client: ClientLike, read_file: FileReader) -> list[Found]:
    """A sweep stands for its variants, and a lone file for its systems."""
    listed: list[object] = [*given] if isinstance(given, Iterable) else [given]
    if isinstance(given, str | os.PathLike):
        name, store = os.fspath(given), store_of(client_for(client))
        if store.experiments(name) and not members_of(store, name):
            raise UsageError(
                f"{name!r} is one experiment. rank takes a sweep, or two or more experiments."
            )
        systems = [] if members_of(store, name) else systems_in(name, read_file)
        listed = [*systems] or [get_sweep(name, client=client)]
    elif len(listed) < 2 and not any(isinstance(each, Sweep) for each in listed):
        raise UsageError(f"rank takes a sweep, or two or more experiments, not {given!r}.")
    references = [variant for each in listed for variant in _variants(each, client)]
    found = resolve(*references, client=client, read_file=read_file)
    ids = [each.record.id for each in found]
    if twice := next((each.record for at, each in enumerate(found) if ids[at] in ids[:at]), None):
        raise UsageError(f"{twice.name!r} ({twice.id}) is given twice. Keep one.")
    return found


def _variants(given: object, client: ClientLike) -> Sequence[object]:
    if isinstance(given, str):
        store = store_of(client_for(client))
        if not members_of(store, given) or store.experiments(given):
            return [given]
        return get_sweep(given, client=client).experiments
    return get_sweep(given).experiments if isinstance(given, Sweep) else [given]


def rank_results(
    results: Sequence[Results],
    infos: Sequence[ExperimentInfo],
    metric: str | None = None,
    by: Key | None = None,
    cluster: Cluster = None,
    alpha: float = 0.05,
    summary_evaluators: Evaluators = None,
) -> Ranking:
    """What a sweep raced on stands in for a metric that is not given."""
    summaries = summary_metrics(results, summary_evaluators, [])
    if summaries and metric is not None and metric not in summaries:
        raise UsageError(f"No summary evaluator gives {metric!r}. {suggest(metric, summaries)}")
    if member := next((each.record.sweep for each in results if each.record.sweep), None):
        metric = metric or (None if summaries else member.metric)
    if metric is None:
        names = (
            [*summaries]
            or scored_metrics(results)
            or stored_classifications(each.record for each in results)
        )
        if len(names) != 1:
            raise UsageError(
                f"Name the metric to rank on. {suggest('', names)}"
                if names
                else "These experiments have no scores. Score them, or rank on 'task_latency'."
            )
        (metric,) = names
    summary = (summaries or summary_metrics(results, None, [metric])).get(metric)
    if not summary:
        require_metrics("metric", [metric], *results)
    lineup = line_up(results, metric, by, cluster, summary)
    return rank_lineup(lineup, infos, metric, title_of(by), alpha)


def scored_metrics(results: Sequence[Results]) -> list[str]:
    names = (
        name for each in results for name in default_metrics(each) if each.metrics[name].has_scores
    )
    return list(dict.fromkeys(names))


def sweep_of(client: Client, members: list[ExperimentRecord]) -> Sweep:
    assert members[0].sweep
    experiments = [described(Experiment, client, record) for record in members]
    return remembering(client, Sweep(members[0].sweep.id, members[0].sweep.name, experiments))
