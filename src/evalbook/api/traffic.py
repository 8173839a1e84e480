"""Loads selections of traces or sessions for an analysis, each under a name that tells it apart."""

from collections.abc import Iterable
from dataclasses import replace

from evalbook import words
from evalbook.analysis.traffic import Traffic
from evalbook.api.client import store_of
from evalbook.api.selections import Traces
from evalbook.records import Trace
from evalbook.rows.clock import to_datetime
from evalbook.rows.traces import TraceOutline, attribute_hash, evaluators_in
from evalbook.values import Json


def load_traffic(*selections: Traces) -> list[Traffic]:
    sides = list(map(_load, selections))
    names = []
    for traces, side in zip(selections, sides, strict=True):
        own = [
            f"{key} {words.name(value)}"
            for key, value in side.chosen_by.items()
            if any(other.chosen_by.get(key) != value for other in sides)
        ]
        is_alone = all(each.project == traces.project for each in selections)
        described = " and ".join(own) or _period(side)
        names.append(described if is_alone and own else f"{traces.project} ({described})")
    return [replace(side, name=name) for side, name in zip(sides, names, strict=True)]


def _load(traces: Traces) -> Traffic:
    def read(ids: list[str]) -> Iterable[Trace]:
        return replace(traces, ids=ids).read(spans=False)

    items = list(traces.outlines())
    evaluators = evaluators_in(store_of(traces.client).states(traces.project))
    return Traffic(items, evaluators, read, chosen_by=_chosen_by(traces, items[:1]))


def _chosen_by(traces: Traces, items: list[TraceOutline]) -> dict[str, Json]:
    """A filter keeps only hashes of its attributes, which any of its matches spells out."""
    hashes = traces.wanted.attribute_hashes if traces.wanted else ()
    pairs = (each for item in items for each in item.attributes.items())
    return {key: value for key, value in pairs if attribute_hash(key, value) in hashes}


def _period(side: Traffic) -> str:
    if not (times := [each.start_time for each in side.items]):
        return "no traces"
    first, last = (to_datetime(each(times)) for each in (min, max))
    shape = "%F" if (last - first).days > 1 else "%F %R"
    return f"{first:{shape}} to {last:{shape}}"
