"""`evalbook cache`, `copy` and `keys`."""

import shlex
from collections.abc import Iterator, Sequence

import click
from rapidfuzz.distance import Prefix

from evalbook import words
from evalbook.api.caching import clear_cache
from evalbook.api.client import Client, client_for, location_of, store_of
from evalbook.api.experiments import get_experiment
from evalbook.api.finding import resolve
from evalbook.caching.misses import Mismatch, Miss, latest_misses
from evalbook.cli.common import (
    client_option,
    confirm,
    json_option,
    say,
    show,
    show_json,
    yes_option,
)
from evalbook.errors import UsageError
from evalbook.files.writing import EXPORT_SUFFIXES
from evalbook.report.terminal import table, text
from evalbook.rows.clock import SECOND, now, to_datetime
from evalbook.rows.keys import ALL_ROLES, KeyRow, digest_of, new_secret
from evalbook.rows.results import CacheOutline
from evalbook.store.copying import copy_with_parts
from evalbook.values import printable, storable

_MAX_DIFFERENCES = 5
_CHARACTERS_BEFORE = 30


@click.group()
def cache() -> None:
    """Inspect or empty the cache of model calls."""


@cache.command()
@client_option
@json_option
def info(client: str | None, as_json: bool) -> None:
    """Count the entries, and show why the latest calls found none."""
    store = store_of(client_for(client))
    outline, misses = store.cache_outline(), latest_misses(store)
    if not as_json:
        show(*map(text, _cache_lines(outline, misses)))
        return
    oldest, newest = (each and to_datetime(each) for each in outline[1:])
    show_json({"entries": outline.entries, "oldest": oldest, "newest": newest, "misses": misses})


@cache.command()
@click.option("--older-than", metavar="AGE", help="Only entries older than this, such as 30d.")
@yes_option
@client_option
@json_option
def clear(older_than: str | None, yes: bool, client: str | None, as_json: bool) -> None:
    """Delete the entries. Their calls are then paid for again."""
    which = f"the entries older than {older_than}" if older_than else "every entry"
    confirm(f"Delete {which} from the cache of {location_of(client_for(client))}?", yes=yes)
    deleted = clear_cache(older_than=older_than, client=client)
    if as_json:
        show_json({"deleted": deleted})
    else:
        say(f"Deleted {deleted:,} {'entry' if deleted == 1 else 'entries'}.")


@click.command()
@click.argument("experiment")
@click.argument("location")
@client_option
@json_option
def copy(experiment: str, location: str, client: str | None, as_json: bool) -> None:
    """Copy an experiment, with its dataset version, scores and traces, to the store at LOCATION.

    Copying again brings only what is new, and never replaces newer results.
    """
    if location.lower().endswith(EXPORT_SUFFIXES):
        raise UsageError(
            f"A copy goes to a store, such as team.db. To write {location}, use "
            "`evalbook experiments export`."
        )
    target = Client(location)
    [(source, record, _)] = resolve(experiment, client=client)
    copied = copy_with_parts(store_of(source), store_of(target), record)
    runs, shown = sum(store_of(target).count_runs(record.id)), location_of(target)
    left = [tag for tag in record.tags if tag not in get_experiment(record.id, client=target).tags]
    if as_json:
        described = {"id": record.id, "name": record.name, "status": copied.record.status}
        outcome = {"location": shown, "runs": runs, "changed": copied.changed, "tags_left": left}
        show_json(described | outcome)
        return
    what = f"{record.name!r} ({record.id}) with its {words.count(runs, 'run')}"
    say(f"Copied {what} to {shown}." if copied.changed else f"{shown} already has {what}.")
    for tag in left:
        command = shlex.join(["evalbook", "experiments", "tag", record.id, tag, "--client", shown])
        say(f"Its tag @{tag} stayed behind. To move that tag there too: {command}")


@click.group()
def keys() -> None:
    """Manage the named keys that a store's server asks for. Through a server, as an admin."""


@keys.command()
@click.argument("name")
@click.option(
    "--role",
    type=click.Choice(ALL_ROLES),
    required=True,
    help="A viewer reads. A labeller also labels. An editor also runs, imports, edits and tags. "
    "An admin also deletes and manages keys. A sender only sends traces and feedback.",
)
@client_option
@json_option
def create(name: str, role: str, client: str | None, as_json: bool) -> None:
    """Make a key for a person or a program, and print it, this once."""
    store, secret = store_of(client_for(client)), new_secret()
    is_first = not store.keys()
    key = store.add_key(name, role, digest_of(secret))
    if as_json:
        show_json(_described(key) | {"key": secret})
    else:
        click.echo(secret)
        say(f"Made the {role} key {name!r}. Copy it now: only its hash is stored.")
    if is_first:
        say("From now on, this store's server asks everyone for a key.")


@keys.command("list")
@client_option
@json_option
def list_(client: str | None, as_json: bool) -> None:
    """List the keys' names and roles."""
    found = store_of(client_for(client)).keys()
    if as_json:
        show_json(list(map(_described, found)))
    elif not found:
        say("There are no keys yet. Try `evalbook keys create NAME --role admin`.")
    else:
        rows = ((key.name, key.role, _time(key.created_at), _time(key.revoked_at)) for key in found)
        show(table(("name", "role", "created (UTC)", "revoked"), rows))


@keys.command()
@click.argument("name")
@client_option
def revoke(name: str, client: str | None) -> None:
    """End a key and its browser sessions, at once. What it made keeps its name."""
    store_of(client_for(client)).revoke_key(storable(name))
    say(f"Revoked the key {name!r}.")


def _described(key: KeyRow) -> dict[str, object]:
    return {
        "name": key.name,
        "role": key.role,
        "created_at": to_datetime(key.created_at),
        "revoked_at": key.revoked_at and to_datetime(key.revoked_at),
    }


def _time(time: int | None) -> str:
    return f"{to_datetime(time):%F %R}" if time else ""


def _cache_lines(outline: CacheOutline, misses: Sequence[Miss]) -> Iterator[str]:
    if outline.oldest is None or outline.newest is None:
        yield "The cache is empty. It keeps the calls of what is wrapped with evalbook.cached."
        return
    oldest, newest = (words.age((now() - each) / SECOND) for each in outline[1:] if each)
    entries = "1 entry" if outline.entries == 1 else f"{outline.entries:,} entries"
    yield f"{entries}. The oldest is {oldest} old, and the newest {newest}."
    if misses:
        example, experiment = words.brief(misses[0].example_id), misses[0].experiment_id
        yield f"The latest misses, on the example {example} of the experiment {experiment}:"
    for miss in misses:
        yield ""
        if not miss.differences:
            yield f"{words.name(miss.call)} has no earlier entry to compare with."
            continue
        yield f"{words.name(miss.call)} differs from the nearest entry in"
        for each in miss.differences[:_MAX_DIFFERENCES]:
            yield from _difference(each)
        if (more := len(miss.differences) - _MAX_DIFFERENCES) > 0:
            yield f"  and {words.count(more, 'more field')}"


def _difference(found: Mismatch) -> Iterator[str]:
    field, stored, asked = found.field, found.stored, found.asked
    if field.partition(".")[0] == "code":  # Only hashes of code and its values are stored.
        kind = "function" if (asked or stored or "").startswith('"function') else "value of"
        yield f"  the {kind} {words.name(field[5:])}" if field[5:] else "  its own code"
        return
    yield f"  {words.name(field)}"
    start = max(0, Prefix.similarity(stored or "", asked or "") - _CHARACTERS_BEFORE)
    for side, value in (("stored", stored), ("asked ", asked)):
        shown = words.tail(value[: start + 100], start) if value else "(absent)"
        cut = "…" if len(value or "") > start + 100 else ""
        yield f"    {side}  {printable(shown)}{cut}"
