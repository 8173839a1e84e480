"""Changes what an experiment is called: its tags, its name and its description."""

from evalbook.api.arguments import read_name
from evalbook.api.client import Client, ClientLike, store_of
from evalbook.api.experiments import Experiment, described
from evalbook.api.finding import ExperimentLike, resolve
from evalbook.errors import NotFoundError, UsageError, suggest
from evalbook.jsonable import storable
from evalbook.rows.tags import read_tag
from evalbook.store.paging import experiment_by_id


def tag_experiment(
    experiment: ExperimentLike, tag: str, *, remove: bool = False, client: ClientLike = None
) -> Experiment:
    """Move a tag to a finished experiment, from any other on its dataset.

    Args:
        experiment: Its object, id or name.
        tag: One word. After `"production"`, the experiment is also found as `"@production"`.
        remove: Take the tag off it instead.
        client: The store, if not the default.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> tag_experiment(experiment, "production").tags
    ['production']
    >>> get_experiment("@production").id == experiment.id
    True
    """
    tag = read_tag(tag)
    [(client, record, _)] = resolve(experiment, client=client)
    if remove and tag not in record.tags:
        raise UsageError(f"{record.name!r} has no tag {tag!r}. {suggest(tag, record.tags)}")
    store_of(client).tag_experiment(record.id, tag, bool(remove))
    return _read_again(client, record.id)


def update_experiment(
    experiment: ExperimentLike,
    *,
    name: str | None = None,
    description: str | None = None,
    client: ClientLike = None,
) -> Experiment:
    """Rename or describe an experiment, even while it runs. Its id stays.

    Args:
        experiment: Its object, id or name.
        name: The new name. It cannot begin with `@`, as a tag does.
        description: The new description. `""` removes it.
        client: The store, if not the default.

    >>> experiment = run_experiment([{"input": "a"}], str.upper, progress=False)
    >>> update_experiment(experiment, name="shouting").name
    'shouting'
    """
    if name is None and description is None:
        raise UsageError("There is nothing to change. Give a name or a description.")
    if not isinstance(description, str | None):
        raise UsageError(f"A description is text, not {type(description).__name__}.")
    name = None if name is None else read_name(name, "experiment")
    [(client, record, _)] = resolve(experiment, client=client)
    if name and name.startswith("@") and name != record.name:
        raise UsageError(f"The name {name!r} would hide a tag. Leave out the @, or set that tag.")
    store_of(client).describe_experiment(record.id, name, description and storable(description))
    return _read_again(client, record.id)


def _read_again(client: Client, experiment_id: str) -> Experiment:
    if record := experiment_by_id(store_of(client), experiment_id):
        return described(Experiment, client, record)
    raise NotFoundError(f"The experiment {experiment_id} has been deleted.")
