"""Explains a miss: what may be stored of a request, and how the nearest one differed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rapidfuzz.distance import Indel

from evalbook.rows.datasets import hash_text
from evalbook.rows.results import EntryRow
from evalbook.store.protocol import Store
from evalbook.values import Json, decode, encode

SECRET_NAME = re.compile(
    r"(^|[-_]|api)key$|(^|[-_])auth($|[-_]|oriz|entic)|token$|secret|passw|credential|cookie"
    r"|signature|^sig$|connection_?string",
    re.IGNORECASE,
)
_MAX_CHARACTERS = 20_000
_URL_SECRETS = re.compile(r"^(\w+://)(?:[^/@\s]*@)?([^?\s]*)(\?\S*)?$")

_MAX_MISSES = 5
_CHARACTERS_COMPARED = 2000
_ABSENT = object()


def redacted(value: Json) -> Json:
    """Without what may be a credential, and with long text cut short."""
    if isinstance(value, dict):
        return {name: _redacted_field(name, each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(redacted, value))
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_CHARACTERS:
        return f"{value[:_MAX_CHARACTERS]}… {hidden(value)}"
    if (url := _URL_SECRETS.match(value)) and value != url[1] + url[2]:
        return f"{url[1]}{url[2]} {hidden(value)}"
    return value


def _redacted_field(name: str, value: Json) -> Json:
    if name == "headers" and isinstance(value, dict):  # Any header may hold a credential.
        return {header: hidden(each) for header, each in value.items()}
    return hidden(value) if value and SECRET_NAME.search(name) else redacted(value)


def hidden(value: Json) -> str:
    """Enough to show that two values differ, and too little to confirm a guess."""
    return f"(hidden {hash_text(encode(value))[:4]})"


@dataclass(frozen=True, slots=True)
class Mismatch:
    field: str
    stored: str | None
    """As JSON text. `None` where that side lacks the field."""
    asked: str | None


@dataclass(frozen=True, slots=True)
class Miss:
    call: str
    """A URL, or a function's name."""
    example_id: str
    experiment_id: str
    differences: list[Mismatch] | None
    """`None` if nothing like it was stored before."""


def latest_misses(store: Store) -> list[Miss]:
    """Read from the entries that they left. In order, since the first may cause the rest."""
    newest = next(iter(store.recent_cache_entries(None, None)), None)
    if newest is None:
        return []
    same_example = store.recent_cache_entries(newest.example, None)
    missed = _requests([each for each in same_example if each.made_by == newest.made_by])[::-1]
    earlier = _requests(store.recent_cache_entries(newest.example, newest.made_by))
    earlier = earlier or _requests(store.recent_cache_entries(None, newest.made_by))
    return [_miss(each, newest.made_by, earlier) for each in missed[:_MAX_MISSES]]


def _requests(entries: list[EntryRow]) -> list[Json]:
    return [request for each in entries if (request := decode(each.request))]


def _miss(asked: Json, experiment_id: str, earlier: list[Json]) -> Miss:
    alike = (each for each in earlier if each.get("function") == asked.get("function"))
    nearest = min((list(_differences(each, asked, "")) for each in alike), key=_size, default=None)
    return Miss(asked.get("function") or asked["url"], asked["example"], experiment_id, nearest)


def _size(differences: list[Mismatch]) -> float:
    """Each field counts, and one that was edited counts less than one that was replaced."""
    pairs = ((each.stored or "", each.asked or "") for each in differences)
    cut = slice(_CHARACTERS_COMPARED)
    return sum(0.25 + Indel.normalized_distance(old[cut], new[cut]) for old, new in pairs)


def _differences(stored: Json, asked: Json, path: str) -> Iterator[Mismatch]:
    if isinstance(stored, list) and isinstance(asked, list):
        stored, asked = dict(enumerate(stored)), dict(enumerate(asked))
    if not (isinstance(stored, dict) and isinstance(asked, dict)):
        old, new = (None if each is _ABSENT else encode(each) for each in (stored, asked))
        if old != new:
            yield Mismatch(path, old, new)
        return
    for name in stored | asked:
        inner = f"{path}[{name}]" if isinstance(name, int) else f"{path}.{name}".strip(".")
        yield from _differences(stored.get(name, _ABSENT), asked.get(name, _ABSENT), inner)
    if stored.keys() == asked.keys() and list(stored) != list(asked):
        yield Mismatch(f"the order of {path}", encode(list(stored)), encode(list(asked)))
