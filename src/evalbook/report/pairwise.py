"""The view of a judge's verdict on pairs of outputs."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.pairwise import Pairwise
from evalbook.records import Usage
from evalbook.report.blocks import (
    Block,
    Headline,
    Notes,
    Toned,
)


def view(found: Pairwise, compact: bool) -> Iterator[Block]:
    counts = [f"won {found.wins:,}", f"lost {found.losses:,}", f"tied {found.ties:,}"]
    if found.errored:
        counts.append(f"errored {found.errored:,}")
    if found.unpaired:
        counts.append(f"unpaired {found.unpaired:,}")
    yield Headline(Toned(f"{found.verdict}: the candidate {', '.join(counts)}", found.verdict))
    yield Notes(list(_notes(found)), tight=True)


def _notes(found: Pairwise) -> Iterator[str]:
    if found.interval:
        yield (
            f"Win rate without ties: {words.number(found.win_rate)}, "
            f"{words.confidence(found.alpha)} interval {words.interval(found.interval)}, "
            f"p = {words.number(found.p_value)}"
        )
    judged = words.count(found.judged, "judged pair")
    yield f"Order mattered in {found.order_mattered:,} of {judged}"
    errors = (each.explanation for each in found.judgements if each.outcome == "error")
    if error := next(errors, None):
        yield f"First error: {words.brief(error, 200)}"
    if found.usage != Usage():
        yield f"Judge: {words.usage(found.usage)}"
