"""The view of findings and symptoms."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.comparison import Comparison
from evalbook.analysis.explanation import EXAMPLES_SHOWN, Depth, Explanation, Finding
from evalbook.analysis.gists import Column, contrasted
from evalbook.analysis.slices import LENGTH
from evalbook.analysis.subjects import Case
from evalbook.analysis.symptoms import Symptom
from evalbook.errors import NotFoundError
from evalbook.report.blocks import Block, Examples, Headline, Notes, Table, Toned
from evalbook.report.comparison_words import amount, amounts, change, reason_beside
from evalbook.values import decode

_SYMPTOMS_IN_BRIEF = 3
_BRIEF_WIDTH = 100


def view(explanation: Explanation, compact: bool) -> Iterator[Block]:
    def examples(mark: str, found: Finding | Symptom) -> Examples:
        cases = _case_table(explanation, found, width=40 if compact else 60)
        return Examples(f"{mark} {_line(explanation, found)}", cases)

    yield Headline(headline(explanation))
    for number, finding in enumerate(explanation.findings, 1):
        yield examples(f"{number}." if compact else "Finding:", finding)
    if compact:
        yield _symptom_table(explanation)
    elif explanation.symptoms:
        yield Headline(symptoms_title(explanation))
        yield from (examples("Symptom:", each) for each in explanation.symptoms)


def search(comparison: Comparison, depth: Depth) -> Explanation | None:
    """`None` where there is nothing to search, which is no reason not to show the comparison."""
    try:
        found = comparison._search(depth)
    except NotFoundError:  # It has been deleted since.
        return None
    return found if found and (found.searched or found.symptoms) else None


def first_finding(comparison: Comparison) -> Iterator[Block]:
    if (found := search(comparison, "first")) and found.findings:
        lines = (
            f"Finding: {_line(found, found.findings[0])}",
            f"It stands out among {_scope(found)}. For more, use explain() or --explain.",
        )
        yield Notes([Toned(each, "notable") for each in lines])


def in_brief(comparison: Comparison) -> list[str]:
    """The first finding and symptoms, a line each. A finding on length seldom names a cause."""
    if not (found := search(comparison, "quick")):
        return []
    findings = [f"Finding: {_line(found, each)}" for each in found.findings[:1]]
    symptoms = [
        f"In {_percent(each.share)} of the regressions, {_within(each.description)}."
        for each in found.symptoms[:_SYMPTOMS_IN_BRIEF]
    ]
    is_length = findings and found.findings[0].description.startswith(LENGTH)
    return symptoms + findings if is_length else findings + symptoms


def _within(description: str) -> str:
    """A comment's size is counted in bytes."""
    kept = description.encode(errors="replace")[:_BRIEF_WIDTH].decode(errors="ignore")
    return description if kept == description else f"{kept}…"


def headline(explanation: Explanation) -> str:
    """The strongest finding, or that there is none, in one sentence."""
    metric = words.name(explanation.metric)
    if explanation.symptoms and not explanation.findings:
        first = explanation.symptoms[0]
        share = f"{_percent(first.share)} of the {_wrong(explanation)}"
        return f"No slice stands out for {metric}, but in {share}, {first.description}."
    if not explanation.searched:
        examples = words.count(explanation.examples, f"scored {explanation._subject.noun}")
        return f"Nothing stands out for {metric}: there are no slices to search in {examples}."
    if not explanation.findings:
        return f"Nothing stands out among {_scope(explanation)}, for {metric}."
    verb = "fared worst" if explanation._subject.is_comparison else "is weakest"
    found = words.count(len(explanation.findings), "finding")
    where = explanation.findings[0].description
    return f"{metric} {verb} where {where} ({found} among {_scope(explanation)})."


def _line(explanation: Explanation, found: Finding | Symptom) -> str:
    return f"{found.description}. {facts(explanation, found)}"


def facts(explanation: Explanation, found: Finding | Symptom) -> str:
    examples = words.count(len(found.example_ids), explanation._subject.noun)
    if isinstance(found, Symptom):
        return (
            f"In {_percent(found.share)} of the {_wrong(explanation)} ({examples}), against "
            f"{_percent(found.usual_share)} of the rest."
        )
    metric, is_change = explanation.metric, explanation._subject.is_comparison
    show, verb = (change, "changed by") if is_change else (amount, "is")
    is_classifier = explanation._subject.is_classifier
    measure = "the share of right answers" if is_classifier else words.name(metric)
    rest = "" if found.outside is None else f", against {show(metric, found.outside)} on the rest"
    return (
        f"On these {examples}, {measure} {verb} {show(metric, found.inside)}{rest} "
        f"(adj. p {words.p_value(found.p_value)})."
    )


def symptoms_title(explanation: Explanation) -> str:
    return f"Symptoms among the {_wrong(explanation)} (descriptions, not tests)"


def _symptom_table(explanation: Explanation) -> Table:
    rows = [
        (
            each.description,
            f"{len(each.example_ids):,}",
            _percent(each.share),
            _percent(each.usual_share),
            ", ".join(words.brief(name, 20) for name in each.example_ids[:EXAMPLES_SHOWN]),
        )
        for each in explanation.symptoms
    ]
    headings = "symptom", ">examples", ">share", ">elsewhere", "such as"
    return Table(headings, rows, title=symptoms_title(explanation))


def _case_table(explanation: Explanation, found: Finding | Symptom, width: int) -> Table:
    """The few examples that fared worst."""
    cases, rows, reasons = explanation._cases(found, EXAMPLES_SHOWN), [], []
    noun, is_paired = explanation._subject.noun, explanation._subject.is_paired
    asked = Column((case.example.input for case in cases), width)
    for case in cases:
        *outputs, expected = case_outputs(case, width)
        input = _mention(explanation, found, case, width) or asked(case.example.input)
        # Live traffic has no expected value, and its ids are of use only when they are whole.
        name = words.brief(case.example.id, 20 if is_paired else 40)
        rows.append(
            (name, input, *[expected] * is_paired, *outputs, case_scores(explanation, case))
        )
        reasons.append(reason_beside(outputs[-1], case.reason, 4 * width))
    headings = noun, "input", *["expected"] * is_paired, *output_headings(explanation), ">score"
    return Table(headings, rows, verbatim=True, reasons=reasons)


def case_outputs(case: Case, width: int) -> list[str]:
    """Each side's, and then the expected value."""
    outputs = [run.error or decode(run.output) for run in case.runs]
    *shown, expected = contrasted(outputs, case.example.output, width)
    return [*shown, "" if case.example.output is None else expected]


def output_headings(explanation: Explanation) -> list[str]:
    subject = explanation._subject
    return ["baseline", "candidate"] if subject.is_comparison and subject.is_paired else ["output"]


def case_scores(explanation: Explanation, case: Case) -> str:
    return " to ".join(amounts(explanation.metric, *case.scores))


def _mention(explanation: Explanation, found: Finding | Symptom, case: Case, width: int) -> str:
    """If the input is too long to show whole, the part that the finding is about."""
    beginning = words.brief(case.example.input, width)
    if not beginning.endswith("…") or not (mention := explanation._mention(found, case)):
        return ""
    start = max(0, min(mention.start - width // 3, len(mention.text) - width + 1))
    return words.brief(words.tail(mention.text, start), width)


def _scope(explanation: Explanation) -> str:
    slices = words.count(explanation.searched, "slice")
    if explanation._is_sample:
        return f"{slices} of a sample of {explanation.examples:,} {explanation._subject.noun}s"
    return slices


def _wrong(explanation: Explanation) -> str:
    return "regressions" if explanation._subject.is_comparison else "weaker examples"


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"
