"""Findings and symptoms as sentences and table cells, and for the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType

from evalbook import words
from evalbook.analysis.comparison import Comparison, subject_between
from evalbook.analysis.explanation import (
    EXAMPLES_SHOWN,
    Case,
    Depth,
    Explanation,
    Finding,
    Symptom,
    cases_of,
    explain,
    is_sample,
    mention_in,
    subject_of,
)
from evalbook.errors import NotFoundError
from evalbook.report.comparison_words import Cells, amount, amounts, change
from evalbook.report.terminal import table, text
from evalbook.values import decode

_VALUE_WIDTH = 40


def show_explanation(explanation: Explanation) -> RenderableType:
    parts: list[RenderableType] = [text(headline(explanation), "bold")]
    for number, finding in enumerate(explanation.findings, 1):
        parts += ["", text(f"{number}. {line(explanation, finding)}")]
        parts.append(table(*case_table(explanation, finding, _VALUE_WIDTH)))
    if explanation.symptoms:
        parts += ["", text(symptoms_title(explanation), "bold"), table(*symptom_table(explanation))]
    return Group(*parts)


def explanation_of(comparison: Comparison, depth: Depth) -> Explanation | None:
    """`None` where there is nothing to search, which is no reason not to show the comparison."""
    subject = subject_between(comparison)
    try:
        found = explain(subject, depth) if subject and subject.values[subject.rows].any() else None
    except NotFoundError:  # It has been deleted since.
        return None
    return found if found and (found.searched or found.symptoms) else None


def first_finding(explanation: Explanation) -> str:
    """For a printed comparison."""
    first = line(explanation, explanation.findings[0])
    more = "For more, use explain() or --explain."
    return f"Finding: {first}\nIt stands out among {_scope(explanation)}. {more}"


def headline(explanation: Explanation) -> str:
    """The strongest finding, or that there is none, in one sentence."""
    metric = words.name(explanation.metric)
    if not explanation.searched:
        examples = words.count(explanation.examples, "scored example")
        return f"Nothing stands out for {metric}: there are no slices to search in {examples}."
    if not explanation.findings:
        return f"Nothing stands out among {_scope(explanation)}, for {metric}."
    verb = "fared worst" if subject_of(explanation).is_comparison else "is weakest"
    found = words.count(len(explanation.findings), "finding")
    where = explanation.findings[0].description
    return f"{metric} {verb} where {where} ({found} among {_scope(explanation)})."


def line(explanation: Explanation, found: Finding | Symptom) -> str:
    return f"{found.description}. {facts(explanation, found)}"


def facts(explanation: Explanation, found: Finding | Symptom) -> str:
    examples = words.count(len(found.example_ids), "example")
    if isinstance(found, Symptom):
        return (
            f"In {_percent(found.share)} of the {_wrong(explanation)} ({examples}), against "
            f"{_percent(found.usual_share)} of the rest."
        )
    metric, is_change = explanation.metric, subject_of(explanation).is_comparison
    show, verb = (change, "changed by") if is_change else (amount, "is")
    is_classifier = subject_of(explanation).is_classifier
    measure = "the share of right answers" if is_classifier else words.name(metric)
    return (
        f"On these {examples}, {measure} {verb} "
        f"{show(metric, found.inside)}, against {show(metric, found.outside)} on the rest "
        f"(adj. p {words.p_value(found.p_value)})."
    )


def symptoms_title(explanation: Explanation) -> str:
    return f"Symptoms among the {_wrong(explanation)} (descriptions, not tests)"


def symptom_table(explanation: Explanation) -> Cells:
    rows: list[Sequence[str]] = [
        (
            each.description,
            f"{len(each.example_ids):,}",
            _percent(each.share),
            _percent(each.usual_share),
            ", ".join(words.brief(name, 20) for name in each.example_ids[:EXAMPLES_SHOWN]),
        )
        for each in explanation.symptoms
    ]
    return Cells(("symptom", ">examples", ">share", ">elsewhere", "such as"), rows)


def case_table(explanation: Explanation, found: Finding | Symptom, width: int) -> Cells:
    """The few examples that fared worst."""
    rows: list[Sequence[str]] = [
        (
            words.brief(case.example.id, 20),
            _input(explanation, found, case, width),
            words.brief(case.example.output, width),
            *(words.brief(run.error or decode(run.output), width) for run in case.runs),
            case_scores(explanation, case),
        )
        for case in cases_of(explanation, found, EXAMPLES_SHOWN)
    ]
    return Cells(("example", "input", "expected", *output_headings(explanation), ">score"), rows)


def output_headings(explanation: Explanation) -> list[str]:
    return ["baseline", "candidate"] if subject_of(explanation).is_comparison else ["output"]


def case_scores(explanation: Explanation, case: Case) -> str:
    return " to ".join(amounts(explanation.metric, *case.scores))


def _input(explanation: Explanation, found: Finding | Symptom, case: Case, width: int) -> str:
    """If it is too long to show whole, the part that the finding is about."""
    beginning = words.brief(case.example.input, width)
    if not beginning.endswith("…") or not (mention := mention_in(explanation, found, case)):
        return beginning
    start = max(0, min(mention.start - width // 3, len(mention.text) - width + 1))
    return words.brief("…" * bool(start) + mention.text[start:], width)


def _scope(explanation: Explanation) -> str:
    sample = f" of a sample of {explanation.examples:,} examples" * is_sample(explanation)
    return words.count(explanation.searched, "slice") + sample


def _wrong(explanation: Explanation) -> str:
    return "regressions" if subject_of(explanation).is_comparison else "weaker examples"


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
