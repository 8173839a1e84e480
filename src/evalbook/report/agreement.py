"""The view of a judge's agreement with people."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.agreement import Agreement
from evalbook.report.blocks import Block, Headline, Notes, Table

_MAX_CLASSES_SHOWN = 12
_MAX_RUNS_SHOWN = 3
_FEW_LABELS = 100


def view(found: Agreement, compact: bool) -> Iterator[Block]:
    yield Headline(
        f"{found.judge} against {found.human} on {words.count(found.n + found.tied, 'run')}: "
        f"accuracy {words.number(found.accuracy)}, kappa {words.number(found.kappa)}"
    )
    if len(classes := list(found.confusion)) <= _MAX_CLASSES_SHOWN:
        headings = [f"{found.human} (rows), {found.judge}"]
        headings += (f">{words.brief(each, 20)}" for each in classes)
        rows = [
            [words.brief(label, 20), *(f"{row[each]:,}" for each in classes)]
            for label, row in found.confusion.items()
        ]
        yield Table(headings, rows, tight=True)
    yield Notes([*_footnotes(found), *_between_people(found)], tight=True)


def _footnotes(found: Agreement) -> list[str]:
    counts = [f"{found.n + found.tied + found.unlabelled:,} judged"]
    counts += words.tallies({"failed": found.failed, "without a verdict": found.unjudged})
    lines = [f"The judge's mean: {words.number(found.judge_mean)} ({', '.join(counts)})"]
    corrected = f"Corrected mean: {words.number(found.corrected_mean)}"
    if found.corrected_mean is None:
        lines.append(
            "No corrected mean: it needs a score with every verdict and every label, and labels "
            "on each of the judge's usual verdicts, apart from those of a round of pairs."
        )
    elif found.interval is None:
        lines.append(f"{corrected}. There is no interval until the labels vary between examples.")
    else:
        interval = f"{words.confidence(found.alpha)} interval {words.interval(found.interval)}"
        lines.append(f"{corrected}, {interval}")
        if found.n < _FEW_LABELS:
            lines.append(f"With under {_FEW_LABELS} labels, the interval may be too narrow.")
    return lines


def _between_people(found: Agreement) -> list[str]:
    if len(found.annotators) < 2:
        return []
    if not found.shared:
        return ["No two people labelled the same run, so how well they agree is unknown."]
    lines = [
        f"Between {len(found.annotators):,} people, on {words.count(found.shared, 'run')}: "
        f"Krippendorff's alpha {words.number(found.krippendorff_alpha)} ({found.level})"
    ]
    if disputed := found.disputed:
        listed = words.first_few(disputed, _MAX_RUNS_SHOWN)
        lines.append(f"They differ on {words.count(len(disputed), 'run')}: {listed}")
    if found.tied:
        lines.append(f"The table leaves out {words.count(found.tied, 'tied run')}.")
    return lines
