"""What the runs that went wrong have in common, in their outputs, scores and traces."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from evalbook import words
from evalbook.analysis.changes import (
    evaluations_of,
    telling_label,
)
from evalbook.analysis.gists import shortened
from evalbook.analysis.results import (
    Indices,
)
from evalbook.analysis.slices import (
    quoted,
)
from evalbook.analysis.subjects import Subject
from evalbook.records import Span
from evalbook.rows.results import TASK, EvaluationRow, RunRow, SpanRow
from evalbook.store.paging import chunks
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
