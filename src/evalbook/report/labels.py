"""What people's labels say of a comparison's metric, in sentences."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from evalbook import words
from evalbook.analysis.differences import Difference, Labels

BY_PEOPLE = "people's labels"
"""The method of a row that shows them."""

_SAYS = {"inconclusive": "cannot tell", "incomplete": "has no fair test"}


def deciding(found: Difference) -> Labels | None:
    return found.labels if found.labels and found.labels.decides else None


def readings(found: Difference) -> list[Difference]:
    """The rows of a table: people's where they decide, and then the evaluator's own."""
    if not (labels := deciding(found)):
        return [found]
    by_people = Difference(
        verdict=labels.verdict,
        direction=found.direction,
        n=labels.n,
        difference=labels.difference,
        interval=labels.interval,
        adjusted_p_value=labels.p_value,
        method=BY_PEOPLE,
    )
    return [by_people, replace(found, verdict=labels.evaluators_verdict)]


def ground(metric: str, found: Difference, change: Callable[[float], str]) -> str:
    """As "exact_match says worse, but people's labels on 120 pairs say better"."""
    labels = found.labels
    assert labels
    own, theirs = labels.evaluators_verdict, labels.verdict
    link, say = "and" if own == theirs else "but", _SAYS.get(theirs, f"say {theirs}")
    low, high = map(change, labels.interval)
    return (
        f"{words.name(metric)} {_SAYS.get(own, f'says {own}')}, {link} people's labels on "
        f"{_amount(labels)} {say} ({change(labels.difference)} [{low}, {high}])"
    )


def notes(found: Difference) -> Iterator[str]:
    """Each follows "On METRIC,"."""
    if not (labels := found.labels):
        return
    more = labels.more_needed
    if not labels.decides:
        yield f"people have labelled {_amount(labels)}, and their labels decide after {more} more"
    elif labels.verdict == "inconclusive":
        if found.verdict == "worse":
            yield "the labels do not rule out the evaluator's loss, so its verdict stands"
        if more:
            yield f"labels on about {words.count(more, 'more pair')} would be needed to tell"
        elif labels.is_paired:
            yield "more labels alone are unlikely to tell: that would take more examples"


def unchecked(metrics: list[str]) -> str:
    return (
        f"A model judged {words.listed(map(words.name, metrics))}, and nobody has checked it here: "
        'use "Check this verdict" on its page in `evalbook serve`, or to_label() in Python.'
    )


def _amount(labels: Labels) -> str:
    return words.count(labels.n, "pair") if labels.is_paired else f"{labels.n:,} runs a side"
