"""What `evalbook cache info` prints."""

from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Prefix

from evalbook import words
from evalbook.caching.misses import Mismatch, Miss
from evalbook.rows.clock import SECOND, now
from evalbook.rows.results import CacheOutline
from evalbook.values import printable

_MAX_DIFFERENCES = 5
_CHARACTERS_BEFORE = 30


def cache_lines(outline: CacheOutline, misses: Sequence[Miss]) -> Iterator[str]:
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
    for side, text in (("stored", stored), ("asked ", asked)):
        shown = "…" * bool(start) + text[start : start + 100] if text else "(absent)"
        yield f"    {side}  {printable(shown)}{'…' * (len(text or '') > start + 100)}"
