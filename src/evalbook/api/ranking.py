"""Ranking experiments, and the handle on a sweep of them."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from evalbook.analysis.changes import Stored
from evalbook.analysis.groups import Cluster
from evalbook.analysis.keys import Key, title_of
from evalbook.analysis.lineup import line_up
from evalbook.analysis.metrics import default_metrics, require_metrics
from evalbook.analysis.ranking import Ranking, rank_lineup
from evalbook.analysis.results import Results, load_results
from evalbook.api.client import Client, ClientLike, client_for, location_of, remembering, store_of
from evalbook.api.experiments import Experiment, ExperimentLike, described
from evalbook.api.labels import require_alpha
from evalbook.api.result_files import find_or_read, systems_in
from evalbook.api.summary_metrics import stored_classifications, summary_metrics
from evalbook.api.tags import is_tag
from evalbook.binding.steps import Evaluators
from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.records import ExperimentInfo
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.protocol import Store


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
    found: list[tuple[Client, ExperimentRecord]]
    if isinstance(experiments, str | os.PathLike):
        experiments = os.fspath(experiments)
        if not members_of(store_of(client_for(client)), experiments):
            _refuse_one_experiment(store_of(client_for(client)), experiments)
            experiments = systems_in(experiments, metric) or experiments
    if isinstance(experiments, Sweep | str):
        whole = get_sweep(experiments, client=client)
        home = client_for(None, whole)
        found = [(home, record) for record in members_of(store_of(home), whole.id)]
    elif isinstance(experiments, Iterable) and len(given := list(experiments)) > 1:
        found = _find_all(_with_variants(given, client), client, metric)
    else:
        raise UsageError(f"rank takes a sweep, or two or more experiments, not {experiments!r}.")
    ids = [record.id for _, record in found]
    if twice := next((each for at, (_, each) in enumerate(found) if each.id in ids[:at]), None):
        raise UsageError(f"{twice.name!r} ({twice.id}) is given twice. Keep one.")
    results = [load_results(store_of(home), record) for home, record in found]
    infos = [described(Experiment, home, record) for home, record in found]
    return rank_results(results, infos, metric, by, cluster, float(alpha), summary_evaluators)


def _refuse_one_experiment(store: Store, reference: str) -> None:
    if _names_an_experiment(store, reference):
        raise UsageError(
            f"{reference!r} is one experiment. rank takes a sweep, or two or more experiments."
        )


def _names_an_experiment(store: Store, reference: str) -> bool:
    return any(reference in (each.id, each.name) for each in store.experiments())


def _with_variants(given: list[Any], client: ClientLike) -> list[ExperimentLike]:
    """A sweep stands for its variants, so that they can be ranked beside what is in use."""

    def variants(each: Any) -> list[Any]:
        if isinstance(each, str):
            store = store_of(client_for(client))
            if members_of(store, each) and not _names_an_experiment(store, each):
                each = get_sweep(each, client=client)
        return each.experiments if isinstance(each, Sweep) else [each]

    return [found for each in given for found in variants(each)]


def _find_all(
    given: list[ExperimentLike], client: ClientLike, metric: str | None
) -> list[tuple[Client, ExperimentRecord]]:
    """An object is read from its own store. A tag is that of the first other one's dataset."""
    found = {
        at: find_or_read(each, None if hasattr(each, "_client") else client, [metric])
        for at, each in enumerate(given)
        if not is_tag(each)
    }
    beside = next((Stored(store_of(home), record) for home, record in found.values()), None)
    return [
        found.get(at) or find_or_read(each, client, [metric], beside)
        for at, each in enumerate(given)
    ]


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


def members_of(store: Store, reference: str) -> list[ExperimentRecord]:
    """Of the sweep with this id, or the newest with this name, in the grid's order."""
    newest_first = [(each.sweep, each) for each in store.experiments() if each.sweep]
    named = [place.id for place, _ in newest_first if reference in (place.id, place.name)]
    chosen = reference if reference in named else next(iter(named), None)
    members = [(place.index, each) for place, each in newest_first if place.id == chosen]
    return [record for _, record in sorted(members, key=lambda each: each[0])]


def sweep_of(client: Client, members: list[ExperimentRecord]) -> Sweep:
    assert members[0].sweep
    experiments = [described(Experiment, client, record) for record in members]
    return remembering(client, Sweep(members[0].sweep.id, members[0].sweep.name, experiments))
