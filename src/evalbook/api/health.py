"""A dataset's history and its audit. Both read stored experiments, and call no model."""

from collections.abc import Iterable

from evalbook.analysis.audit import Audit, audit_dataset
from evalbook.analysis.history import History, follow
from evalbook.analysis.results import default_metrics, load_results, require_metrics
from evalbook.api.client import ClientLike, client_for, store_of
from evalbook.api.comparing import read_names
from evalbook.api.datasets import Dataset, get_dataset, selection_of
from evalbook.api.experiments import Experiment, described
from evalbook.api.finding import ExperimentLike, Found, file_reader, resolve
from evalbook.arguments import require_alpha
from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.evaluators.readings import answer_read
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import ExperimentRecord, without_parts
from evalbook.store.locations import held_open


def history(
    dataset: Dataset | str,
    *,
    name: str | None = None,
    branch: str | None = None,
    baseline: ExperimentLike | None = None,
    metrics: Iterable[str] | None = None,
    alpha: float = 0.05,
    client: ClientLike = None,
) -> History:
    """Hold each finished experiment of one name against one baseline, to find a slow slide.

    Args:
        dataset: Its object, id or name.
        name: Of the experiments to follow. By default, the newest one's.
        branch: Follows only those that ran on this git branch.
        baseline: An experiment or its file. By default `@production`, or else the first.
        metrics: The names of those that decide. By default, the baseline's evaluators.
        alpha: How often an unchanged system may ever be called worse, at any of its points.
        client: The store, if not the default.

    >>> letters = create_dataset("letters", [{"input": each} for each in "abcdefghijkl"])
    >>> for task in (str.upper, str.upper, str.lower):
    ...     last = run_experiment(letters, task, [str.isupper], experiment_name="bot",
    ...                           progress=False)
    >>> history(letters).worse_since.id == last.id
    True
    """
    require_alpha(alpha)
    names = None if metrics is None else read_names(metrics)
    client = client_for(client, dataset)
    store, found = store_of(client), get_dataset(dataset, client=client)
    stored = store.experiments(dataset_id=found.id)
    series = series_among(stored, name, branch, found.name)
    if baseline is None:
        reference = Found(client, next((e for e in stored if "production" in e.tags), series[0]))
    else:
        newest, reader = Found(client, series[-1]), file_reader(names or ())
        [reference] = resolve(baseline, client=client, candidate=newest, read_file=reader)
    if reference.record.status != ExperimentStatus.COMPLETED:
        raise UsageError(f"The baseline {reference.record.name!r} is unfinished. Resume it first.")
    results = load_results(*reference.stored)
    require_metrics("metrics", names or (), results)
    with held_open(store):
        return follow(
            results,
            (load_results(store, each) for each in series),
            [described(Experiment, client, each) for each in series],
            described(Experiment, reference.client, reference.record),
            names or default_metrics(results),
            float(alpha),
            branch,
        )


def finished_among(records: list[ExperimentRecord]) -> list[ExperimentRecord]:
    return [each for each in without_parts(records) if each.status == ExperimentStatus.COMPLETED]


def series_among(
    records: list[ExperimentRecord], name: str | None, branch: str | None, dataset: str
) -> list[ExperimentRecord]:
    """Oldest first, of records that are newest first."""
    if not (records := finished_among(records)):
        raise NotFoundError(f"The dataset {dataset!r} has no finished experiment. Run one first.")
    branches = {each.id: each.git.branch for each in records if each.git and each.git.branch}
    if not (records := [each for each in records if branch in (None, branches.get(each.id))]):
        advice = suggest(str(branch), dict.fromkeys(branches.values()))
        raise NotFoundError(f"No finished experiment ran on the branch {branch!r}. {advice}")
    names = dict.fromkeys(each.name for each in records)
    if name is not None and name not in names:
        raise NotFoundError(
            f"No finished experiment on {dataset!r} is named {name!r}. {suggest(str(name), names)}"
        )
    return [each for each in reversed(records) if each.name == (name or records[0].name)]


def audit(
    dataset: Dataset | str,
    experiments: Iterable[ExperimentLike] | None = None,
    *,
    metric: str | None = None,
    client: ClientLike = None,
) -> Audit:
    """Find examples whose expected value may be wrong, duplicates, and what the dataset can show.

    Args:
        dataset: Its object, id or name.
        experiments: Those to read, or their files. By default, all on the dataset.
        metric: The one that says what passed. By default, the evaluator that most of them have.
        client: The store, if not the default.

    >>> from evalbook.evaluators import exact_match
    >>> sums = create_dataset("sums", [{"id": "a", "input": [1, 1], "expected": 3}])
    >>> for task in (sum, len):
    ...     _ = run_experiment(sums, task, [exact_match()], progress=False)
    >>> audit(sums).suspects
    [Suspect(example_id='a', suggested=2, agreeing=2, systems=2, expected=3)]
    """
    client = client_for(client, dataset)
    store = store_of(client)
    found = dataset if isinstance(dataset, Dataset) else get_dataset(dataset, client=client)
    if experiments is None:
        records = without_parts(store.experiments(dataset_id=found.id))
        chosen = [Found(client, each) for each in records]
    else:
        is_lone = isinstance(experiments, str) or not isinstance(experiments, Iterable)
        listed = [experiments] if is_lone else experiments
        chosen = resolve(*listed, client=client, read_file=file_reader([metric]))
    stored = [each.stored for each in chosen]
    with held_open(store):
        return audit_dataset(store, found.name, selection_of(found), stored, metric, answer_read)
