"""The view of an optimisation: the held-out verdict, what changed, and then the search's own."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.optimization import Optimization
from evalbook.report import comparison_words as wording
from evalbook.report.blocks import Block, Edit, Headline, Notes, Table, Toned, Warnings
from evalbook.rows.experiments import Candidate


def view(found: Optimization, compact: bool) -> Iterator[Block]:
    yield from outcome(found)
    yield Notes(about_the_search(found))
    if not compact and found.candidates[1:]:
        yield _lineage(found)


def outcome(found: Optimization) -> Iterator[Block]:
    """All that does not rest on the search's own scores."""
    if found.projection:
        yield Headline(f"Dry run: nothing was stored. {found.projection}")
        return
    yield Headline(Toned(f"{found.verdict.capitalize()}: {_reason(found)}", found.verdict))
    if comparison := found.comparison:
        yield Warnings(wording.doubts(comparison))
        if comparison.paired:
            yield wording.metric_table(comparison)
            yield wording.side_table(comparison)
        yield Notes([*_level(found), *wording.notes(comparison)])
    if found.best:
        yield from edits(found.candidates[0], found.candidates[found.best])


def edits(old: Candidate, new: Candidate) -> list[Edit]:
    changed = (name for name in old.params if old.params[name] != new.params[name])
    return [Edit(words.name(name), old.params[name], new.params[name]) for name in changed]


def about_the_search(found: Optimization) -> list[str]:
    return [_own_score(found), _spending(found)] if found.candidates else []


def _own_score(found: Optimization) -> str:
    first, best = (words.number(found.candidates[at].score) for at in (0, found.best))
    metric = words.directed(found.metric or "", found.direction)
    examples = words.count(found.scored_on, "example")
    if not found.best:
        return f"In the search, the original's {metric} was {first} on {examples}."
    return (
        f"In the search, {metric} went from {first} to {best}. That is flattered: it is the best "
        f"of {len(found.candidates):,} on the {examples} that chose it."
    )


def _spending(found: Optimization) -> str:
    cost = f" and {words.dollars(found.cost)}" if found.cost else ""
    cost += ", at an unknown cost" if found.cost is None else ""
    rejected = f", of which {found.unsound:,} had no fenced text or other placeholders"
    return (
        f"{words.name(found.name)} took {words.count(found.runs, 'run')}{cost}. "
        f"{words.name(found.model)} wrote {words.count(found.replies, 'rewrite')}"
        f"{rejected if found.unsound else ''}. {found.ending or ''}"
    ).strip()


def _lineage(found: Optimization) -> Table:
    rows = [
        (
            f"{at}{' (best)' if at == found.best else ''}",
            "–" if each.parent is None else str(each.parent),
            f"{each.runs:,}",
            words.number(each.score),
        )
        for at, each in enumerate(found.candidates)
    ]
    return Table(("candidate", ">parent", ">after runs", ">score in the search"), rows)


def _reason(found: Optimization) -> str:
    if found.comparison:
        return wording.reason(found.comparison, ("the original", "the rewrite"), "held-out example")
    if found.verdict == "inconclusive":
        return (
            "the search found nothing that beat the original, so the held-out examples are unused."
        )
    return f"{words.name(found.name)} lacks its test on the held-out examples."


def _level(found: Optimization) -> Iterator[str]:
    if found.comparison and found.use and found.use > 1:
        yield (
            f"This is optimisation number {found.use:,} on these held-out examples, so it is "
            f"tested at alpha={found.comparison.alpha:.3g}. Fresh examples restore the full level."
        )
