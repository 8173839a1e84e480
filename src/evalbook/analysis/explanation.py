"""Says where an experiment is weak or fell behind, and what those runs have in common."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import InitVar, dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from evalbook.analysis.display import Reported
from evalbook.analysis.groups import Outlines
from evalbook.analysis.results import (
    Indices,
)
from evalbook.analysis.slices import (
    LENGTH,
    MOST_BYTES,
    Catalogue,
    Mention,
    find_mention,
    texts_of,
)
from evalbook.analysis.subjects import Case, Explainable, Subject
from evalbook.analysis.symptoms import Symptom, find_symptoms
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import Direction
from evalbook.stats.means import is_binary, mean_difference
from evalbook.stats.search import low_slices
from evalbook.store.paging import by_position, examples_by_id, read_in_pages

Depth: TypeAlias = Literal["first", "quick", "full"]
"""`quick` takes a sample of a large experiment. So does `first`, which wants only one finding."""

EXAMPLES_SHOWN = 3

_MOST_FINDINGS = 5
_QUICK_EXAMPLES, _QUICK_CHARACTERS, _QUICK_RUNS = 5000, 5_000_000, 300


@dataclass(frozen=True)
class Finding:
    """A slice of the examples that fared worse than the rest, by more than chance explains."""

    description: str
    example_ids: list[str] = field(repr=False)
    """In the dataset's order."""
    inside: float
    """The mean difference from the baseline or, for one experiment, the mean."""
    outside: float | None
    """The same for those in neither this finding nor a stronger one, if there are any."""
    p_value: float
    """Adjusted for the whole search."""
    examples: list[Example] = field(repr=False)
    """The three that fared worst."""


class _Evidence(NamedTuple):
    subject: Explainable
    rows: dict[str, Indices]
    """Of each finding and symptom, by its description."""
    phrases: dict[str, str]
    """What the inputs mention, for the findings that are about that."""


@dataclass(frozen=True, repr=False)
class Explanation(Reported):
    """Where things went wrong. Printed, it opens with the strongest finding.

    >>> texts = [{"input": f"{n}%" if n % 4 == 0 else f"{n}"} for n in range(100, 180)]
    >>> found = run_experiment(texts, str.strip, [str.isdigit], progress=False).explain()
    >>> found.findings[0].description, found.to_dict()["findings"][0]["inside"]
    ('input mentions "%"', 0.0)
    >>> found.to_markdown()[:20]
    '**isdigit is weakest'
    """

    metric: str
    direction: Direction
    findings: list[Finding]
    """At most five, the strongest first. One on length comes last: it seldom names a cause."""
    symptoms: list[Symptom]
    searched: int
    """How many slices."""
    examples: int
    """How many were searched."""
    evidence: InitVar[_Evidence]

    def __post_init__(self, evidence: _Evidence) -> None:
        self._evidence: _Evidence
        object.__setattr__(self, "_evidence", evidence)

    @property
    def _subject(self) -> Explainable:
        return self._evidence.subject

    @property
    def _is_sample(self) -> bool:
        return self.examples < self._subject.rows.size

    def _cases(self, found: Finding | Symptom, count: int, start: int = 0) -> list[Case]:
        """Its examples, from the one that fared worst."""
        return self._subject.cases(self._evidence.rows[found.description], start, count)

    def _mention(self, found: Finding | Symptom, case: Case) -> Mention | None:
        phrase = self._evidence.phrases.get(found.description)
        return None if phrase is None else find_mention(phrase, texts_of(case.example.input))


def explain(subject: Subject, depth: Depth = "full") -> Explanation:
    if depth == "full":
        rows, catalogue = subject.rows, Catalogue(_every_example(subject), subject.rows.size)
    else:
        rows, examples = _sample(subject)
        catalogue = Catalogue(examples, rows.size)
    findings = strongest(_findings(subject, rows, catalogue), depth)
    most_read = None if depth == "full" or rows.size == subject.rows.size else _QUICK_RUNS
    symptoms = [] if depth == "first" else find_symptoms(subject, most_read)
    return explanation_of(subject, subject.direction, findings, symptoms, catalogue, rows.size)


def strongest(
    found: Iterable[tuple[Finding, Indices]], depth: Depth
) -> list[tuple[Finding, Indices]]:
    """Reads no further than it must, since each finding is a search of its own."""
    most = 1 if depth == "first" else _MOST_FINDINGS
    findings: list[tuple[Finding, Indices]] = []
    on_length: list[tuple[Finding, Indices]] = []
    for each in found:
        (on_length if each[0].description.startswith(LENGTH) else findings).append(each)
        if len(findings) == most:
            break
    return [*findings, *on_length][:most]


def explanation_of(
    subject: Explainable,
    direction: Direction,
    findings: list[tuple[Finding, Indices]],
    symptoms: list[tuple[Symptom, Indices]],
    catalogue: Catalogue,
    searched: int,
) -> Explanation:
    members = {each.description: rows for found in (findings, symptoms) for each, rows in found}
    return Explanation(
        subject.metric,
        direction,
        [each for each, _ in findings],
        [each for each, _ in symptoms],
        len(catalogue.slices),
        searched,
        _Evidence(subject, members, catalogue.phrases),
    )


def _findings(
    subject: Subject, rows: Indices, catalogue: Catalogue
) -> Iterator[tuple[Finding, Indices]]:
    values, gains = subject.values[rows], subject.gains[rows]
    clusters = None if subject.clusters is None else subject.clusters[rows]
    # Scores of 0 and 1 are as noisy as their mean makes them, so for them shuffles are exact.
    signs = subject.is_comparison or clusters is not None or not is_binary(values)
    outside = np.ones(rows.size, bool)
    for at, p_value in low_slices(
        gains, catalogue.candidates(), clusters, subject.alpha, signs=signs
    ):
        members = catalogue.slices[at].members
        outside[members] = False
        finding = Finding(
            catalogue.describe(catalogue.slices[at]),
            [catalogue.ids[each] for each in members.tolist()],
            mean_difference(values[members]),
            mean_difference(values[outside]),
            p_value,
            [case.example for case in subject.cases(rows[members], 0, EXAMPLES_SHOWN)],
        )
        yield finding, rows[members]


def _every_example(subject: Subject) -> Iterator[ExampleRow]:
    (store, record), ordinals, _ = subject.sides[-1]
    wanted = np.zeros(record.example_count, bool)
    wanted[ordinals[subject.rows]] = True
    return itertools.compress(by_position(store.examples, record.selection), wanted.tolist())


def _sample(subject: Subject) -> tuple[Indices, list[ExampleRow]]:
    """As many of the examples as are quick to search, drawn at random and put back in order."""
    (store, record), ordinals, _ = subject.sides[-1]
    outlines = Outlines(store, record).rows

    def read(rows: list[int]) -> list[tuple[int, ExampleRow]]:
        ids = [outlines[ordinal].id for ordinal in ordinals[rows].tolist()]
        examples = examples_by_id(store, record.selection, ids)
        return [(row, examples[each]) for row, each in zip(rows, ids, strict=True)]

    drawn = np.random.default_rng(0).permutation(subject.rows)[:_QUICK_EXAMPLES].tolist()
    pages = read_in_pages(drawn, read, lambda each: each[1].characters())
    taken, room = {}, _QUICK_CHARACTERS
    for row, example in itertools.chain.from_iterable(pages):
        taken[row] = example._replace(columns="{}")
        # What is too long to be searched must still be read, which is far quicker.
        if (room := room - min(len(example.input), MOST_BYTES) - example.characters() // 20) < 0:
            break
    return np.array(sorted(taken), np.intp), [taken[row] for row in sorted(taken)]
