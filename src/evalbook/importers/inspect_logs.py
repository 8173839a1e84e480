"""Reads a log of Inspect, as `.eval` or as JSON."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from statistics import fmean

from msgspec import Struct, field

from evalbook.datasets.ids import read_id
from evalbook.files.reading import Unreadable, quoted
from evalbook.importers.logs import Amount, Count, filled, open_archive, shaped
from evalbook.importers.runs import (
    About,
    ImportedCall,
    ImportedRun,
    ImportedRuns,
    ImportedScore,
    microseconds,
    text_of,
)
from evalbook.values import Json

_TOOL = "Inspect"
_HEADERS = ("header.json", "_journal/start.json")  # The second while the run has not ended.
_ATTACHMENT = "attachment://"
# As Inspect's own metrics read them.
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_NUMBER = re.compile(r"[-+]?\d{0,20}\.?\d{1,20}([eE][-+]?\d{1,2})?")
_MEANS = ("accuracy", "mean")


class _Usage(Struct):
    input_tokens: Count = 0
    input_tokens_cache_read: Count | None = None
    input_tokens_cache_write: Count | None = None
    output_tokens: Count = 0
    total_cost: Amount | None = None

    @property
    def all_input(self) -> int:
        cached = self.input_tokens_cache_read, self.input_tokens_cache_write
        return self.input_tokens + sum(filter(None, cached))


class _Output(Struct):
    completion: str | None = None
    choices: list[dict[str, Json]] = []
    usage: _Usage | None = None


class _Event(Struct):
    event: str
    type: Json = None
    cache: Json = None
    output: Json = None


class _Score(Struct):
    value: Json = None
    explanation: str | None = None
    metadata: dict[str, Json] | None = None


class _Error(Struct):
    message: str
    traceback: str | None = None


class _Sample(Struct):
    id: int | str
    input: str | list[dict[str, Json]]
    epoch: Count = 1
    choices: list[str] | None = None
    target: Json = None
    output: _Output = field(default_factory=_Output)
    scores: dict[str, _Score] | None = None
    metadata: dict[str, Json] | None = None
    events: list[_Event] = []
    model_usage: dict[str, _Usage] = {}
    started_at: datetime | None = None
    total_time: Amount | None = None
    error: _Error | None = None
    attachments: dict[str, str] = {}
    invalidation: Json = None


class _Dataset(Struct):
    sample_ids: list[Json] | None = None


class _Config(Struct):
    epochs: Count | None = None


class _Named(Struct):
    name: str


class _Spec(Struct):
    task: str
    model: str
    dataset: _Dataset = field(default_factory=_Dataset)
    config: _Config = field(default_factory=_Config)
    task_args: dict[str, Json] = {}
    model_args: dict[str, Json] = {}
    model_generate_config: dict[str, Json] = {}
    packages: dict[str, Json] = {}
    scorers: list[_Named] | None = None


class _Plan(Struct):
    steps: list[dict[str, Json]] = []
    config: dict[str, Json] = {}


class _Stated(Struct):
    name: str
    scorer: str | None = None
    reducer: str | None = None
    metrics: dict[str, dict[str, Json]] = {}

    @property
    def mean(self) -> float | None:
        """The plain one, or else what `grouped` gives for all groups."""
        overall = filter(_is_overall_mean, self.metrics.values())
        found = next(filter(None, [*map(self.metrics.get, _MEANS), *overall]), {})
        return value if isinstance(value := found.get("value"), int | float) else None


class _Results(Struct):
    scores: list[_Stated] = []
    total_samples: Count = 0


class _Header(Struct):
    eval: _Spec
    status: str = "started"
    plan: _Plan = field(default_factory=_Plan)
    results: _Results | None = None


def is_inspect_log(document: dict[str, Json]) -> bool:
    return isinstance(spec := document.get("eval"), dict) and "task" in spec and "model" in spec


def json_log_runs(document: dict[str, Json], about: About) -> ImportedRuns:
    samples = document.pop("samples", None)
    document.pop("reductions", None)
    numbered = enumerate(samples if isinstance(samples, list) else [], 1)
    return _runs(document, ((f"sample {number}", each) for number, each in numbered), about)


def eval_log_runs(path: Path, about: About) -> ImportedRuns:
    with open_archive(path) as archive:
        header = next((name for name in _HEADERS if name in archive.names), None)
        if header is None:
            raise Unreadable("this archive is no log of Inspect: it has no header.json.")
        if any(re.fullmatch(r"samples/.*_epoch_\d+/sample\.json", name) for name in archive.names):
            raise Unreadable("its samples were converted to chunks. Import the original log.")
        names = [
            name for name in archive.names if re.fullmatch(r"samples/.*_epoch_\d+\.json", name)
        ]
        names.sort(key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
        yield from _runs(
            archive.read(header), ((name, archive.read(name)) for name in names), about
        )


def _runs(document: Json, samples: Iterable[tuple[str, Json]], about: About) -> ImportedRuns:
    header = shaped(document, _Header, _TOOL)
    stated = header.results.scores if header.results else []
    _describe(header, about)
    names = _Names(stated, [each.name for each in header.eval.scorers or ()])
    # The mean over epochs comes first. A figure from another reducer is only mentioned.
    reducers: dict[str, str] = {}
    for each in sorted(stated, key=lambda each: each.reducer not in (None, "mean")):
        name = names.of(each.scorer or each.name, each.name)
        if each.mean is not None and name not in reducers:
            about.stated_means[name], reducers[name] = each.mean, each.reducer or "mean"
    tally, count = _Tally(), 0
    for place, content in samples:
        sample = shaped(_without_transcript(content), _Sample, _TOOL, place)
        count += 1
        scores = [
            each
            for scorer, score in (sample.scores or {}).items()
            for each in _scores(scorer, score, names, about.stated_means)
        ]
        tally.add(str(sample.id), scores)
        if sample.invalidation is None:  # Otherwise it is missing, until Inspect runs it again.
            yield replace(_run(place, sample, scores, names), system=header.eval.model)
    if not count:
        raise Unreadable(
            f"the log has no samples that can be read, and its status is {header.status!r}. "
            "Run the task with samples logged."
        )
    tally.check(about, reducers)
    planned = header.results.total_samples if header.results and about.disputes else 0
    about.planned_runs = max(about.planned_runs, planned, count)


def _is_overall_mean(metric: dict[str, Json]) -> bool:
    match metric.get("params"):
        case {"group_key": _, "metric": {"name": str(inner)}, **others}:
            label = others.get("all_label", "all")
            return metric.get("name") == label and inner.rpartition("/")[2] in _MEANS
    return metric.get("name") == "all"


class _Tally:
    """The scores as Inspect averages them, also those of failed and invalidated samples."""

    def __init__(self) -> None:
        self._scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._words: dict[str, str] = {}

    def add(self, sample_id: str, scores: list[ImportedScore]) -> None:
        for each in scores:
            if each.score is not None:
                self._scores[each.name][sample_id].append(each.score)
            elif each.label is not None:
                self._words[each.name] = each.label

    def check(self, about: About, reducers: dict[str, str]) -> None:
        for name, samples in self._scores.items():
            if name in self._words:
                about.disputes[name] = (
                    f"Some scores of {name!r} are numbers and others, such as "
                    f"{quoted(self._words[name])}, are not, and the log does not say what those "
                    "count for. Have the scorer give a number or C, P, I or N."
                )
            elif reducers.get(name) == "mean" or max(map(len, samples.values())) == 1:
                about.check_mean(name, fmean(map(fmean, samples.values())), _TOOL)


def _describe(header: _Header, about: About) -> None:
    spec = header.eval
    settings = spec.task_args | spec.model_generate_config | header.plan.config
    about.name = f"{spec.task}/{spec.model}"
    about.params, about.models = filled(settings | {"model": spec.model}), [spec.model]
    solvers = [step.get("solver") for step in header.plan.steps]
    facts = {"task": spec.task, "version": spec.packages.get("inspect_ai"), "status": header.status}
    about.metadata = {
        "inspect": filled(facts | {"solvers": solvers, "model_args": spec.model_args})
    }
    if header.status != "success":
        about.planned_runs = len(spec.dataset.sample_ids or ()) * (spec.config.epochs or 1)


class _Names:
    """Each key of a scorer's dict is a metric. A key that scorers share gets their names."""

    def __init__(self, stated: list[_Stated], scorers: list[str]) -> None:
        pairs = dict.fromkeys((each.scorer or each.name, each.name) for each in stated)
        self._pairs = list(pairs)
        self._shared = {
            name for name, count in Counter(name for _, name in pairs).items() if count > 1
        }
        self._owners = {scorer: scorer for scorer in scorers}
        self._scorers = scorers

    def of(self, scorer: str, key: str) -> str:
        is_free = key not in self._shared and self._owners.setdefault(key, scorer) == scorer
        return key if is_free or key == scorer else f"{scorer}/{key}"

    def given_by(self, scorer: str) -> list[str]:
        keys = [key for owner, key in self._pairs if owner == scorer]
        return [self.of(scorer, key) for key in keys or [scorer]]

    def lacking(self, scored: Collection[str]) -> list[str]:
        """The metrics of the other scorers."""
        scorers = dict.fromkeys([owner for owner, _ in self._pairs] or self._scorers)
        return [name for each in scorers if each not in scored for name in self.given_by(each)]


def _without_transcript(sample: Json) -> Json:
    """Most of a log is conversations that are not read, and need no checking."""
    if not isinstance(sample, dict):
        return sample
    kept = {name: sample[name] for name in _Sample.__struct_fields__ if name in sample}
    if isinstance(events := kept.get("events"), list):
        kept["events"] = [
            {name: event.get(name) for name in _Event.__struct_fields__}
            for event in events
            if isinstance(event, dict)
            and event.get("event") in ("span_begin", "step", "model", "error")
        ]
    return kept


def _run(place: str, sample: _Sample, scores: list[ImportedScore], names: _Names) -> ImportedRun:
    def resolved(value: Json) -> Json:
        if isinstance(value, str) and value.startswith(_ATTACHMENT):
            return sample.attachments.get(value.removeprefix(_ATTACHMENT), value)
        if isinstance(value, dict):
            return {name: resolved(each) for name, each in value.items()}
        return list(map(resolved, value)) if isinstance(value, list) else value

    solving = list(
        itertools.takewhile(lambda each: each.type not in ("scorers", "scorer"), sample.events)
    )
    scoring = sample.events[len(solving) :]
    step, given = _step(sample, solving, scoring, place), sample.scores or {}
    failure = ImportedCall()
    if error := sample.error:
        # Inspect marks the whole sample, also where only a scorer failed.
        in_scorer = scoring and not any(each.event == "error" for each in solving)
        failure = failure if in_scorer and names.lacking(given) else step
        failure.error, failure.traceback = (
            text_of(error.message) or "Error",
            text_of(error.traceback),
        )
    if step.error is None:
        scores += (ImportedScore(name, step=failure) for name in names.lacking(given))
    input: Json = sample.input
    if not isinstance(input, str):  # A message's id is new in every run.
        input = [{"role": each.get("role"), "content": each.get("content")} for each in input]
    return ImportedRun(
        place=place,
        example_id=read_id(sample.id),
        input=resolved({"input": input, "choices": sample.choices} if sample.choices else input),
        expected=sample.target or None,
        metadata=sample.metadata or {},
        repetition=sample.epoch,
        output=resolved(_completion(sample.output)),
        step=step,
        scores=scores if step.error is None else [],
    )


def _step(
    sample: _Sample, solving: list[_Event], scoring: list[_Event], place: str
) -> ImportedCall:
    """A sample's usage includes that of the models that graded it, which is taken off."""
    calls = [each.output for each in scoring if each.event == "model" and each.cache != "read"]
    grading = [
        each for call in calls if call and (each := shaped(call, _Output, _TOOL, place).usage)
    ]
    spent = list(sample.model_usage.values())
    signed = [(1, each) for each in spent] + [(-1, each) for each in grading]
    is_replayed = any(each.cache == "read" for each in solving)
    cost = None
    if spent and not is_replayed and all(each.total_cost is not None for _, each in signed):
        cost = max(0.0, sum(sign * (each.total_cost or 0) for sign, each in signed))
    return ImportedCall(
        start_time=microseconds(sample.started_at),
        latency=None if is_replayed else sample.total_time,
        input_tokens=max(0, sum(sign * each.all_input for sign, each in signed)),
        output_tokens=max(0, sum(sign * each.output_tokens for sign, each in signed)),
        cost=0.0 if sample.error and not spent else cost,
    )


def _completion(output: _Output) -> Json:
    if output.completion or not output.choices:
        return output.completion or None
    message = output.choices[0].get("message")
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, list):
        return content
    return "\n".join(
        str(part["text"]) for part in content if isinstance(part, dict) and "text" in part
    )


def _scores(
    scorer: str, score: _Score, names: _Names, averaged: Collection[str]
) -> Iterator[ImportedScore]:
    """In a mean, Inspect counts a value that is no number as 0."""
    values = score.value if isinstance(score.value, dict) else {scorer: score.value}
    if score.value is None:  # Unscored, under each of the scorer's names.
        yield from map(ImportedScore, names.given_by(scorer))
        return
    for key, value in values.items():
        number = _number(value)
        is_plain = value is None or (number is not None and not isinstance(value, str | bool))
        label = None if is_plain else str(value) if isinstance(value, bool) else text_of(value)
        name = names.of(scorer, key)
        if number is None and value is not None and name in averaged:
            number = 0.0
        yield ImportedScore(name, number, label, text_of(score.explanation), score.metadata)


def _number(value: Json) -> float | None:
    if isinstance(value, str):
        return (
            float(value)
            if _NUMBER.fullmatch(value)
            else _GRADES.get(value, _WORDS.get(value.lower()))
        )
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else None
