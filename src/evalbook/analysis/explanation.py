"""Says where an experiment is weak or fell behind, and what those runs have in common."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from evalbook import words
from evalbook.analysis.changes import (
    Stored,
    chosen_runs,
    evaluations_of,
    reasons_for,
    telling_label,
)
from evalbook.analysis.display import Reported
from evalbook.analysis.gists import shortened
from evalbook.analysis.groups import Cluster, Outlines, own_clusters
from evalbook.analysis.pairing import SideScores, side_scores
from evalbook.analysis.results import (
    SUCCEEDED,
    Floats,
    Indices,
    Results,
    default_metrics,
    grid_of,
    require_metrics,
)
from evalbook.analysis.slices import (
    LENGTH,
    MOST_BYTES,
    Catalogue,
    Mention,
    find_mention,
    quoted,
    texts_of,
)
from evalbook.analysis.summary_metrics import SummaryMetric
from evalbook.errors import UsageError
from evalbook.records import Example, Span
from evalbook.rows.datasets import ExampleRow
from evalbook.rows.experiments import Direction
from evalbook.rows.results import TASK, EvaluationRow, RunRow, SpanRow
from evalbook.rows.traces import TraceOutline
from evalbook.stats.means import differences, is_binary, mean_difference
from evalbook.stats.search import low_slices
from evalbook.store.paging import by_position, chunks, examples_by_id, read_in_pages
from evalbook.store.protocol import Store, error_kind
from evalbook.tracing.messages import parsed
from evalbook.tracing.steps import tool_calls_in
from evalbook.tracing.task_trace import steps_of
from evalbook.values import Json, decode

_MOST_SYMPTOMS = 6
_MOST_OTHERS_READ = 1000
_TRACES_AT_ONCE = 50
_LEAST_SHARE, _LEAST_RATIO = 0.1, 2
_LEAST_ALIKE = 3
_LONGEST_REPEATED = 300
_LEAST_RESIZED = 40
_FINISH_REASONS = ("finish_reason", "finish_reasons", "stop_reason")
_CUT_OFF = {"length", "max_tokens", "max_output_tokens"}
_TYPES = {dict: "an object", list: "a list", str: "text", bool: "a bool"}
_REPEATED = "output is "
_REASON_WIDTH = 160
_PARTICULARS = re.compile(r"""(?<!\w)(?:"[^"]*"|'[^']*'|`[^`]*`|“[^”]*”)|\d+(?:[.,:/-]\d+)*""")

Depth: TypeAlias = Literal["first", "quick", "full"]
"""`quick` takes a sample of a large experiment. So does `first`, which wants only one finding."""

EXAMPLES_SHOWN = 3

_ALPHA = 0.05
_MOST_FINDINGS = 5
_QUICK_EXAMPLES, _QUICK_CHARACTERS, _QUICK_RUNS = 5000, 5_000_000, 300


class ScoredSide(NamedTuple):
    stored: Stored
    ordinals: Indices
    scores: SideScores


class Reply(NamedTuple):
    """What a live trace or session gave, which a case has in place of a run."""

    output: str
    error: str | None
    source: TraceOutline


class Case(NamedTuple):
    """One example, with each side's mean score and the run that best shows how it fared."""

    example: Example
    scores: list[float]
    runs: Sequence[RunRow | Reply]
    reason: str | None
    """For the last of the runs."""


class Explainable(Protocol):
    """What the views of an explanation need: a `Subject`, or its like for live traffic."""

    is_paired: ClassVar[bool]

    @property
    def metric(self) -> str: ...
    @property
    def noun(self) -> str: ...
    @property
    def is_comparison(self) -> bool: ...
    @property
    def is_classifier(self) -> bool: ...
    @property
    def rows(self) -> Indices: ...
    def cases(self, rows: Indices, start: int, count: int) -> list[Case]: ...


@dataclass(frozen=True, eq=False)
class Subject:
    """A row is an index into the sides' arrays."""

    metric: str
    direction: Direction
    sides: list[ScoredSide]
    """The experiment, after its baseline if it has one."""
    among: Indices
    """The rows that count."""
    clusters: Indices | None
    alpha: float
    is_classifier: bool = False
    """Then the scores say which answers are right, and their mean is not the metric."""

    is_paired: ClassVar[bool] = True
    noun: ClassVar[str] = "example"

    @property
    def is_comparison(self) -> bool:
        return len(self.sides) > 1

    @cached_property
    def values(self) -> Floats:
        """Each row's mean score, or its difference from the baseline's."""
        means = [side.scores.mean for side in self.sides]
        return differences(*means) if self.is_comparison else means[0]

    @cached_property
    def gains(self) -> Floats:
        """The values, signed so that more is better."""
        return -self.values if self.direction == "minimize" else self.values

    @cached_property
    def rows(self) -> Indices:
        """Those that count and have a value, in the dataset's order."""
        return np.sort(self.among[~np.isnan(self.values[self.among])])

    def runs(self, rows: list[int]) -> Iterator[tuple[RunRow, ...]]:
        return itertools.chain.from_iterable(self.run_pages(rows))

    def run_pages(self, rows: list[int]) -> Iterator[list[tuple[RunRow, ...]]]:
        """For each row, the baseline's best run if there is a baseline, and then the worst run."""
        is_high = self.direction == "minimize"

        def read(page: list[int]) -> list[tuple[RunRow, ...]]:
            highest = [not is_high, is_high][-len(self.sides) :]
            sides = zip(self.sides, highest, strict=True)
            runs = (chosen_runs(*side, page, [high] * len(page)) for side, high in sides)
            return list(zip(*runs, strict=True))

        return read_in_pages(rows, read, lambda runs: sum(len(each.output) for each in runs))

    def cases(self, rows: Indices, start: int, count: int) -> list[Case]:
        """Some of these rows, counted from the one that fared worst."""
        chosen = rows[np.argsort(self.gains[rows], kind="stable")][start : start + count].tolist()
        runs, (store, record) = list(self.runs(chosen)), self.sides[-1].stored
        examples = examples_by_id(store, record.selection, (each[-1].example_id for each in runs))
        last = self.sides[-1]
        reasons = reasons_for(last.stored, last.scores.source, [each[-1] for each in runs])
        return [
            Case(
                examples[each[-1].example_id].to_example(),
                [float(side.scores.mean[row]) for side in self.sides],
                list(each),
                reason,
            )
            for row, each, reason in zip(chosen, runs, reasons, strict=True)
        ]


@dataclass(frozen=True)
class Symptom:
    """Something that is common in the runs that went wrong. It is a description, not a test."""

    description: str
    example_ids: list[str] = field(repr=False)
    """Those that show it, among the regressions or, for one experiment, those below its mean."""
    share: float
    """Of those examples."""
    usual_share: float
    """Of the other examples, of which up to 1,000 are read."""


class _Sign(NamedTuple):
    description: str
    least: int = 1
    """The examples that it takes to mean anything."""
    is_explanation: bool = False
    is_pattern: bool = False
    """Of explanations that differ in their numbers and quotations."""


class _Steps(NamedTuple):
    """What a run's trace shows."""

    total: int
    tools: set[str]
    failed_tools: set[str]
    was_cut_off: bool


def find_symptoms(subject: Subject, most_read: int | None) -> list[tuple[Symptom, Indices]]:
    """The most telling first, each with its rows."""
    rows, gains = subject.rows, subject.gains[subject.rows]
    if not rows.size or not (subject.is_comparison or np.ptp(gains) or _all_failed(subject)):
        return []
    is_wrong = gains < 0 if subject.is_comparison else gains <= gains.mean()
    wrong = _sample_of_runs(rows[is_wrong], most_read)
    if not (found := _signs_by_description(subject, wrong)):
        return []
    others = _sample_of_runs(
        rows[~is_wrong], min(_MOST_OTHERS_READ, most_read or _MOST_OTHERS_READ)
    )
    usual = _signs_by_description(subject, others)
    symptoms = []
    worded: set[int] = set()
    for sign in sorted(found, key=lambda each: each.is_pattern):
        ids = found[sign]
        share, usual_share = len(ids) / len(wrong), len(usual[sign]) / max(1, len(others))
        if len(ids) < sign.least or (sign.is_pattern and worded.issuperset(ids)):
            continue
        # A reason for failing is one, however many other examples have long failed for it.
        ratio = 0 if sign.is_explanation and not sign.is_pattern else _LEAST_RATIO
        if share >= max(_LEAST_SHARE, ratio * usual_share):
            symptom = Symptom(sign.description, [*ids.values()], share, usual_share)
            symptoms.append((symptom, np.array([*ids])))
            worded.update(ids if sign.is_explanation else ())
    symptoms.sort(key=lambda each: each[0].usual_share - each[0].share)
    return symptoms[:_MOST_SYMPTOMS]


def _all_failed(subject: Subject) -> bool:
    scores = subject.sides[-1].scores
    missed = scores.mean[subject.rows] == (1 if subject.direction == "minimize" else 0)
    return bool(np.isnan(scores.unscored[subject.rows]).all() or missed.all())


def _sample_of_runs(rows: Indices, most: int | None) -> list[int]:
    return sorted(np.random.default_rng(0).permutation(rows)[:most].tolist())


def _signs_by_description(subject: Subject, rows: list[int]) -> dict[_Sign, dict[int, str]]:
    """The rows that show each sign, with their examples' ids."""
    found: dict[_Sign, dict[int, str]] = defaultdict(dict)
    stored, _, scores = subject.sides[-1]
    remaining = iter(rows)
    # A page of long outputs is short, and must not be filled up from the next.
    parts = (part for runs in subject.run_pages(rows) for part in chunks(runs, _TRACES_AT_ONCE))
    for part in parts:
        page = [(next(remaining), runs) for runs in part]
        traces = [
            _steps(side.stored.store, [runs[at] for _, runs in page])
            for at, side in enumerate(subject.sides)
        ]
        evaluations = evaluations_of(stored, [runs[-1] for runs in part])
        for at, (row, runs) in enumerate(page):
            signs = list(_reason_signs(scores.source, evaluations[at]))
            steps = [side[at] for side in traces]
            for text in (*_trace_signs(*steps[::-1]), *_output_signs(*runs[::-1])):
                signs.append(_Sign(text, _LEAST_ALIKE if text.startswith(f'{_REPEATED}"') else 1))
            for sign in signs:
                found[sign][row] = runs[-1].example_id
    return found


def _reason_signs(metric: str | None, rows: list[EvaluationRow]) -> Iterator[_Sign]:
    """The metric's explanation, and any evaluator's label."""
    for row in rows:
        name = words.name(row.name)
        if row.name == metric and (said := " ".join((row.explanation or "").split())):
            pattern = _PARTICULARS.sub("…", said)
            for text in (said, pattern) if pattern != said and pattern.strip("… ") else (said,):
                description = f'{name} says "{shortened(text, _REASON_WIDTH)}"'
                yield _Sign(description, 2, is_explanation=True, is_pattern=text != said)
        if label := telling_label(row):
            yield _Sign(f"{name} gives the label {quoted(label)}", 2)


def _output_signs(run: RunRow, baseline: RunRow | None = None) -> Iterator[str]:
    if run.error is not None:
        yield f"task failed with {error_kind(run.error)}"
        return
    output = decode(run.output)
    before = decode(baseline.output) if baseline else None
    if baseline and baseline.error is None and baseline.output == run.output:
        yield "output is the same as the baseline's"
    if isinstance(output, dict) and output.get("ended") == "max_turns":
        yield "conversation ended at max_turns"
    if _is_empty(output):
        yield "output is empty"
    elif isinstance(output, str) and _is_broken_json(output, before):
        yield "output is not valid JSON"
    elif before is not None and _type(before) != _type(output):
        yield f"output is {_type(output)}, where it was {_type(before)}"
    if isinstance(output, str) and 0 < len(output.strip()) <= _LONGEST_REPEATED:
        yield _REPEATED + quoted(output)
    if isinstance(output, dict) and isinstance(before, dict) and output:
        yield from (f"output no longer has {quoted(key)}" for key in before if key not in output)
    if baseline and not (_is_empty(output) or _is_empty(before)):
        old, new = len(baseline.output), len(run.output)
        if abs(new - old) >= max(_LEAST_RESIZED, min(old, new)):
            yield f"output is {'under half' if new < old else 'over twice'} as long as before"


def _trace_signs(steps: _Steps, baseline: _Steps | None = None) -> Iterator[str]:
    if steps.was_cut_off:
        yield "reply was cut off at the token limit"
    yield from (f"tool {quoted(name)} failed" for name in sorted(steps.failed_tools))
    # A side with no spans at all was more likely not traced.
    if baseline and baseline.total:
        for name in sorted(baseline.tools ^ steps.tools):
            yield f"tool {quoted(name)} is {'newly' if name in steps.tools else 'no longer'} called"
        if steps.total >= max(2 * baseline.total, baseline.total + 3):
            yield "run took many more steps"


def _steps(store: Store, runs: list[RunRow]) -> list[_Steps]:
    spans: dict[str, list[SpanRow]] = defaultdict(list)
    for span in store.spans([run.trace_id for run in runs]):
        if span.step in (TASK, None):
            spans[span.trace_id].append(span)
    return [_read_steps(spans[run.trace_id]) for run in runs]


def _read_steps(rows: list[SpanRow]) -> _Steps:
    trace = [row.to_record() for row in rows]
    reasons = {str(each).lower() for span in trace for each in _finish_reasons(span)}
    calls = tool_calls_in(steps_of(trace))
    failed = {call.name for call in calls if call.error}
    return _Steps(len(trace), {call.name for call in calls}, failed, bool(reasons & _CUT_OFF))


def _finish_reasons(span: Span) -> Iterator[Json]:
    """From attributes of their own, or from the raw reply of OpenAI or Anthropic."""
    for key, value in span.attributes.items():
        if key.endswith(_FINISH_REASONS):
            yield from value if isinstance(value, list) else [value]
    if span.kind == "LLM":
        match parsed(span.attributes.get("output.value")):
            case (
                {"choices": [{"finish_reason": reason}, *_]}
                | {"stop_reason": reason}
                | {"incomplete_details": {"reason": reason}}
            ):
                yield reason


def _is_empty(value: Json) -> bool:
    return (value.strip() if isinstance(value, str) else value) in (None, "", [], {})


def _is_broken_json(text: str, before: Json) -> bool:
    was_json = isinstance(before, str) and isinstance(parsed(before), dict | list)
    return (was_json or text.lstrip().startswith(("{", '["', "[{"))) and parsed(text) is text


def _type(value: Json) -> str:
    return _TYPES.get(type(value), "a number")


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
        scores = side_scores(results, grid, ordinals, grid.worst_score() if grid else 0, metric)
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
