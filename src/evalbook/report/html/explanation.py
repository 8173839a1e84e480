"""Findings and symptoms as their template shows them."""

from typing import NamedTuple

from evalbook.analysis.explanation import Explanation, Finding
from evalbook.analysis.subjects import Case
from evalbook.analysis.symptoms import Symptom
from evalbook.report import explanation as wording
from evalbook.rows.datasets import hash_value


class Item(NamedTuple):
    """A finding or a symptom, with some of its examples."""

    found: Finding | Symptom
    key: str
    facts: str
    outputs: list[str]
    """The headings of the columns of outputs."""
    cases: list[tuple[Case, str, list[str]]]
    """Each with its scores, and with its outputs and expected value in short."""
    noun: str


class Explained(NamedTuple):
    headline: str
    findings: list[Item]
    symptoms_title: str
    symptoms: list[Item]
    sampled_from: int | None


def explained(explanation: Explanation, count: int) -> Explained:
    """With `count` examples of each finding and symptom."""
    return Explained(
        wording.headline(explanation),
        [item_of(explanation, each, count) for each in explanation.findings],
        wording.symptoms_title(explanation),
        [item_of(explanation, each, count) for each in explanation.symptoms],
        explanation._subject.rows.size if explanation._is_sample else None,
    )


def item_of(explanation: Explanation, found: Finding | Symptom, count: int, start: int = 0) -> Item:
    cases = explanation._cases(found, count, start)
    return Item(
        found,
        key_of(found),
        wording.facts(explanation, found),
        wording.output_headings(explanation),
        [
            (case, wording.case_scores(explanation, case), wording.case_outputs(case, 140))
            for case in cases
        ],
        explanation._subject.noun,
    )


def key_of(found: Finding | Symptom) -> str:
    """Names it in an address, for as long as it means the same examples."""
    return hash_value([found.description, found.example_ids])
