"""The view of a dataset's audit."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.audit import Audit
from evalbook.analysis.duplicates import Duplicates
from evalbook.report.blocks import Block, Headline, Notes, Table
from evalbook.report.comparison_words import amount

LEADS = "These are leads: a hard question on which systems share a mistake looks the same."

_ROWS_SHOWN = 10


def view(found: Audit, compact: bool) -> Iterator[Block]:
    yield Headline(headline(found))
    suspects = [
        [
            words.name(each.example_id),
            words.brief(each.expected, 40),
            words.brief(each.suggested, 40),
            f"{each.agreeing:,} of {each.systems:,}",
        ]
        for each in found.suspects[:_ROWS_SHOWN]
    ]
    headings = ["example", "expected", "suggested", ">systems"]
    yield Table(headings, suspects, title=_title("Suspects", len(found.suspects)))
    yield Notes([LEADS] if suspects else [], tight=True)
    duplicates = [
        [words.first_few(map(words.name, each.example_ids)), trouble(each)]
        for each in found.duplicates[:_ROWS_SHOWN]
    ]
    title = _title("Duplicates", len(found.duplicates))
    yield Table(["examples", "trouble"], duplicates, title=title)
    yield Notes(list(notes(found)))


def headline(found: Audit) -> str:
    counts = [f"{words.count(len(found.duplicates), 'group')} of duplicates"]
    if found.systems > 1:
        suspects = words.count(len(found.suspects), "suspect answer")
        counts.insert(0, f"{suspects} by {found.systems:,} systems on {words.name(found.metric)}")
    examples = words.count(found.examples, "example")
    return f"{words.name(found.dataset)}, {examples}: {', and '.join(counts)}."


def trouble(group: Duplicates) -> str:
    kinds = {"contradictory": group.contradictory, "across splits": group.across_splits}
    return ", ".join(kind for kind, holds in kinds.items() if holds) or "counted more than once"


def notes(found: Audit) -> Iterator[str]:
    if found.systems < 2:
        yield "To find wrong answers, score two or more different systems on these examples."
    elif found.always_passed or found.never_passed:
        yield (
            f"Examples that tell no systems apart: {len(found.always_passed):,} always passed, "
            f"and {len(found.never_passed):,} never."
        )
    if flaky := found.flaky:
        listed = words.first_few(map(words.name, flaky))
        yield f"A system disagrees with itself on {words.count(len(flaky), 'example')} ({listed})."
    if not (found.sensitivity and (metric := found.metric)):
        yield "How large a change it can find is known once two experiments differ on it."
        return
    if found.sensitivity.too_small:
        yield f"It has too few examples to find any change in {words.name(metric)}. Add more."
        return
    now, larger = found.sensitivity.detectable, found.sensitivity.with_twice_the_examples
    yield (
        f"It can find a change of {amount(metric, now)} in {words.name(metric)}, 80% of the time. "
        f"Twice the examples would find {amount(metric, larger)}."
    )
    if (repeated := found.sensitivity.with_twice_the_repetitions) is None:
        yield "Whether repetitions would help is known once a system has run twice."
    else:
        is_worthwhile = now - repeated > (now - larger) / 2
        advice = "so they help too" if is_worthwhile else "so more examples help far more"
        yield f"Twice the repetitions would find {amount(metric, repeated)}, {advice}."


def _title(noun: str, count: int) -> str:
    return f"{noun}, the first {_ROWS_SHOWN} of {count:,}" if count > _ROWS_SHOWN else noun
