"""Prepares a new experiment: puts its examples in the store for its results, and plans it."""

import itertools
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

from evalbook.analysis.groups import Part, values_of
from evalbook.api.client import Client, ClientLike, ScratchClient, client_for, store_of
from evalbook.api.datasets import Dataset, get_dataset, import_source, selection_of
from evalbook.binding.signature import EVALUATOR_OFFER, parameters_of
from evalbook.binding.steps import Step
from evalbook.engine.options import Log
from evalbook.engine.plans import Plan, code_of, evaluator_record
from evalbook.errors import UsageError, suggest
from evalbook.files.formats import SUFFIXES
from evalbook.files.options import Source, SourceOptions
from evalbook.records import ExperimentStatus, GitState
from evalbook.rows.clock import now
from evalbook.rows.datasets import Selection
from evalbook.rows.experiments import Code, ExperimentRecord, new_id
from evalbook.store.copying import copy_version
from evalbook.store.paging import by_position
from evalbook.store.protocol import VersionDraft
from evalbook.values import Json

_STATUS = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno")

_EXPECTED = ("expected", "reference")
_REFERENCE_KEYS = ("dataset_id", "dataset_name", "version_id", "splits")


DatasetLike: TypeAlias = Dataset | Mapping[str, Any] | Source


def git_state() -> GitState | None:
    """`None` outside a checkout, or without git. Untracked files do not make it dirty."""
    try:
        status = subprocess.run(_STATUS, capture_output=True, check=True, timeout=10)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.decode(errors="replace").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    commit, branch = headers["branch.oid"], headers["branch.head"]
    return GitState(
        commit=None if commit == "(initial)" else commit,
        branch=None if branch == "(detached)" else branch,
        dirty=len(lines) > len(headers),
    )


class Sampled(NamedTuple):
    """A random part of a dataset that may have yet to be read from its file."""

    source: object
    size: int
    seed: int


class StoredExamples(NamedTuple):
    """The examples of a new experiment, in the store that its results go to."""

    client: Client
    selection: Selection
    example_count: int
    full_count: int
    """Before a dry run's cut."""
    git: GitState | None
    cluster: str | bool | None = None

    def clustered_by(self, cluster: object) -> Self:
        """Refuse a cluster that the examples lack, before anything is paid for."""
        if cluster is None or cluster is False:
            return self._replace(cluster=cluster)
        if not isinstance(cluster, str):
            raise UsageError(
                "An experiment stores its cluster, so that takes a metadata key or a path, "
                "not a function."
            )
        store = store_of(self.client)
        rows = list(by_position(store.outlines, self.selection))
        values_of("cluster", cluster, Part(store, self.selection, rows))
        return self._replace(cluster=cluster)

    def note_missing_expected(self, evaluators: Iterable[Step], log: Log) -> None:
        """Such an evaluator would quietly find every output wrong."""
        if needing := next(filter(_needs_expected, evaluators), None):
            examples = by_position(store_of(self.client).examples, self.selection)
            if all(each.output == "null" for each in examples):
                log.warning(
                    f"The evaluator {needing.name!r} asks for the expected value, and no example "
                    "has one. Name its column in create_dataset's output_keys, or with "
                    "`evalbook datasets import --output`."
                )

    def plan(
        self,
        name: str,
        task: Step | None,
        evaluators: Sequence[Step],
        repetitions: int = 1,
        description: str | None = None,
        metadata: dict[str, Json] | None = None,
        params: dict[str, Json] | None = None,
    ) -> Plan:
        record = ExperimentRecord(
            id=(experiment_id := new_id()),
            name=name,
            description=description,
            metadata=metadata or {},
            project_name=f"experiment-{experiment_id}",
            created_at=now(),
            git=self.git,
            selection=self.selection,
            example_count=self.example_count,
            repetitions=int(repetitions),
            cluster=self.cluster,
            task=code_of(task) if task else Code(name),
            params=params or {},
            evaluators={step.name: evaluator_record(step) for step in evaluators},
            status=ExperimentStatus.RUNNING,
        )
        store = store_of(self.client)
        return Plan(store=store, record=record, task=task, evaluators=evaluators, is_new=True)


def _needs_expected(step: Step) -> bool:
    """A ready-made evaluator says so itself."""
    if not any(map(step.binding.asks_for, _EXPECTED)):
        return False
    parameters = parameters_of(step.function, step.name, EVALUATOR_OFFER)
    is_required = any(e.name in _EXPECTED and e.default is e.empty for e in parameters)
    return is_required and not str(getattr(step.function, "__module__", "")).startswith("evalbook.")


def store_examples(
    given: Any, client: ClientLike, *, record: bool, limit: int = 0
) -> StoredExamples:
    """Without `record`, the results go to a scratch store and no other is written.

    A `limit` keeps only the first examples.
    """
    home = client_for(client, given)
    target = home if record else ScratchClient(home)
    named = given.source if isinstance(given, Sampled) else given
    dataset = _stored_dataset(named, home) or _import(named, target)
    if isinstance(given, Sampled):
        dataset = dataset.sample(given.size, given.seed)
    if not len(dataset):
        raise UsageError(f"No examples of {dataset.name!r} are selected, so nothing would run.")
    count, selection = min(len(dataset), limit or len(dataset)), selection_of(dataset)
    source, store = store_of(client_for(None, dataset)), store_of(target)
    if source is store:
        if count < len(dataset):
            first = itertools.islice(by_position(source.outlines, selection), count)
            selection = replace(selection, ids=[outline.id for outline in first])
    elif record:
        selection = copy_version(source, store, selection)
    else:
        # A part keeps the version's id only if it is whole, so that no copy can pass for it.
        whole = count == len(dataset) and selection == Selection(dataset.id, dataset.version_id)
        draft = VersionDraft(
            dataset.name, None, True, dataset.id, dataset.version_id if whole else None
        )
        examples = itertools.islice(by_position(source.examples, selection), count)
        selection = Selection(dataset.id, store.put_version(draft, examples).id)
    return StoredExamples(target, selection, count, len(dataset), git_state())


def _stored_dataset(given: Any, client: Client) -> Dataset | None:
    if isinstance(given, Dataset):
        return given
    if isinstance(given, Mapping):
        for key in given:
            if key not in _REFERENCE_KEYS:
                raise UsageError(
                    f"A dict names a stored dataset, and {key!r} is not one of its keys. "
                    f"{suggest(str(key), _REFERENCE_KEYS)} For examples, pass a list of dicts."
                )
        reference = given.get("dataset_id") or given.get("dataset_name")
        if not reference:
            raise UsageError("The dict needs a dataset_id or a dataset_name.")
        version, splits = given.get("version_id"), given.get("splits")
        return get_dataset(reference, version=version, splits=splits, client=client)
    if isinstance(given, str) and not _names_file(given, client):
        return get_dataset(given, client=client)
    return None


def _names_file(text: str, client: Client) -> bool:
    has_suffix = text.lower().endswith(SUFFIXES)
    return has_suffix and (Path(text).is_file() or not store_of(client).datasets(text))


def _import(source: Any, client: Client) -> Dataset:
    draft = VersionDraft(None)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        stored = store_of(client).datasets(path.stem)
        # A dataset of that name that was made on purpose keeps its current version and its roles.
        follows = all(row.followed_file == path.name for row in stored)
        description = None if stored else f"Read from {path.name}"
        draft = VersionDraft(path.stem, description, follows, followed_file=path.name)
    return import_source(client, draft, source, SourceOptions())
