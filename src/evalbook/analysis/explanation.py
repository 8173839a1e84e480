"""Says where an experiment is weak, or where it fell behind its baseline."""

import itertools
from collections.abc import Iterator
from dataclasses import InitVar, dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from evalbook.analysis.candidates import MOST_BYTES, Catalogue, texts_of
from evalbook.analysis.changes import Stored
from evalbook.analysis.display import Reported
from evalbook.analysis.groups import Cluster, Outlines, own_clusters
from evalbook.analysis.metrics import SUCCEEDED, default_metrics, grid_of, require_metrics
from evalbook.analysis.pairing import side_scores
from evalbook.analysis.phrases import Mention, find_mention
from evalbook.analysis.results import Indices, Results
from evalbook.analysis.subject import Case, ScoredSide, Subject
from evalbook.analysis.summary_metrics import SummaryMetric
from evalbook.analysis.symptoms import Symptom, find_symptoms
from evalbook.errors import UsageError
from evalbook.records import Example
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import Direction
from evalbook.stats.means import is_binary, mean_difference
from evalbook.stats.search import low_slices
from evalbook.store.paging import by_position, examples_by_id, read_in_pages

Depth: TypeAlias = Literal["first", "quick", "full"]
"""`quick` takes a sample of a large experiment. So does `first`, which wants only one finding."""

EXAMPLES_SHOWN = 3

_ALPHA = 0.05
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
    outside: float
    """The same for the examples that are in neither this finding nor an earlier one."""
    p_value: float
    """Adjusted for the whole search."""
    examples: list[Example] = field(repr=False)
    """The three that fared worst."""


class _Evidence(NamedTuple):
    subject: Subject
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
    """The strongest first, and at most five."""
    symptoms: list[Symptom]
    searched: int
    """How many slices."""
    examples: int
    """How many were searched."""
    evidence: InitVar[_Evidence]

    def __post_init__(self, evidence: _Evidence) -> None:
        self._evidence: _Evidence
        object.__setattr__(self, "_evidence", evidence)


def subject_of(explanation: Explanation) -> Subject:
    return explanation._evidence.subject


def is_sample(explanation: Explanation) -> bool:
    return explanation.examples < subject_of(explanation).rows.size


def cases_of(
    explanation: Explanation, found: Finding | Symptom, count: int, start: int = 0
) -> list[Case]:
    """Its examples, from the one that fared worst."""
    subject, rows, _ = explanation._evidence
    return subject.cases(rows[found.description], start, count)


def mention_in(explanation: Explanation, found: Finding | Symptom, case: Case) -> Mention | None:
    phrase = explanation._evidence.phrases.get(found.description)
    return None if phrase is None else find_mention(phrase, texts_of(case.example.input))


def explain(subject: Subject, depth: Depth = "full") -> Explanation:
    if depth == "full":
        rows, catalogue = subject.rows, Catalogue(_every_example(subject), subject.rows.size)
    else:
        rows, examples = _sample(subject)
        catalogue = Catalogue(examples, rows.size)
    most = 1 if depth == "first" else _MOST_FINDINGS
    findings = list(itertools.islice(_findings(subject, rows, catalogue), most))
    most_read = None if depth == "full" or rows.size == subject.rows.size else _QUICK_RUNS
    symptoms = [] if depth == "first" else find_symptoms(subject, most_read)
    members = {each.description: rows for found in (findings, symptoms) for each, rows in found}
    return Explanation(
        subject.metric,
        subject.direction,
        [each for each, _ in findings],
        [each for each, _ in symptoms],
        len(catalogue.slices),
        rows.size,
        _Evidence(subject, members, catalogue.phrases),
    )


def subject_in(
    results: Results,
    metric: str | None = None,
    cluster: Cluster = None,
    summary: SummaryMetric | None = None,
) -> Subject:
    """One experiment, by default on the first metric whose scores vary."""
    if metric is None:
        scored = [each for each in default_metrics(results) if results.metrics[each].has_scores]
        varied = [each for each in scored if _varies(results, each)]
        metric = next(iter(varied + scored), SUCCEEDED)
    record, ordinals = results.record, np.arange(results.record.example_count)
    if summary:
        (scores,) = summary.right_answers(summary.runs([results], [ordinals]))
        direction: Direction = "maximize"
    elif metric in record.totals and metric not in results.metrics:
        raise no_scores_to_explain(metric)
    else:
        require_metrics("metric", [metric], results)
        grid = grid_of(results, metric)
        scores = side_scores(results, grid, ordinals, grid.worst_score() if grid else 0)
        direction = grid.evaluator.direction if grid else "minimize"
    clusters = own_clusters(Outlines(results.store, record), cluster)
    side = ScoredSide(Stored(results.store, record), ordinals, scores)
    return Subject(metric, direction, [side], ordinals, clusters, _ALPHA, bool(summary))


def no_scores_to_explain(metric: str) -> UsageError:
    return UsageError(
        f"{metric!r} is a summary metric, which gives no example a score of its own. "
        "Name a metric that does."
    )


def _varies(results: Results, metric: str) -> bool:
    grid = results.metrics[metric]
    scores = grid.counting_failures(grid.worst_score())
    return bool(np.nanmax(scores) > np.nanmin(scores))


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
