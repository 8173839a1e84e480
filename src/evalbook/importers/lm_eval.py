"""Reads a `samples_*.jsonl` of lm-evaluation-harness, and the `results_*.json` beside it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

from msgspec import Struct

from evalbook.errors import DataError
from evalbook.files.json_files import only_object
from evalbook.files.reading import Unreadable, faults_of, log
from evalbook.importers.logs import filled, shaped
from evalbook.importers.runs import About, ImportedMetric, ImportedRun, ImportedRuns, ImportedScore
from evalbook.values import Json

_TOOL = "lm-evaluation-harness"
_FILE_NAME = re.compile(r"samples_(?P<task>.+)_(?P<date>\d{4}-\d\d-\d\dT[\d.-]+)")


class _Sample(Struct):
    doc_id: int
    doc: Json
    resps: list[Json]
    filtered_resps: Json
    target: Json = None
    filter: str | None = None
    metrics: list[str] | None = None


class _Metric(Struct):
    metric: Json = None
    aggregation: Json = None


class _Task(Struct):
    metric_list: list[_Metric] | None = None
    num_fewshot: Json = None
    generation_kwargs: dict[str, Json] | None = None


class _Results(Struct, rename={"sizes": "n-samples"}):
    results: dict[str, dict[str, Json]] = {}
    configs: dict[str, _Task] = {}
    higher_is_better: dict[str, dict[str, Json]] = {}
    sizes: dict[str, dict[str, Json]] = {}
    config: dict[str, Json] = {}
    model_name: str | None = None
    lm_eval_version: Json = None


def is_harness_row(row: dict[str, Json]) -> bool:
    return all(name in row for name in ("doc_id", "doc", "resps", "filtered_resps"))


def is_harness_summary(document: dict[str, Json]) -> bool:
    return all(name in document for name in ("results", "configs", "n-shot"))


def harness_runs(
    read_rows: Callable[[], Iterable[tuple[str, Json]]], path: Path, about: About
) -> ImportedRuns:
    """A document has a row for each filter, far apart, so the scores are gathered first."""
    task, results = _results_beside(path)
    values: dict[int, dict[tuple[str, str], Json]] = defaultdict(dict)
    for place, row in read_rows():
        sample = shaped(row, _Sample, _TOOL, place)
        unlisted = (name for name in row if name not in (*_Sample.__struct_fields__, "arguments"))
        for name in sample.metrics or [name for name in unlisted if not name.endswith("_hash")]:
            key, value = (name, sample.filter or "none"), row.get(name)
            if key in values[sample.doc_id]:
                raise Unreadable(
                    f"document {sample.doc_id} is scored on {name!r} a second time, as where "
                    "files were joined. Import each file by itself.",
                    place,
                )
            values[sample.doc_id][key] = value if isinstance(value, int | float | None) else ""
    metrics = _metrics(values.values(), task, results, about)
    _describe(task, results, about)
    for key, name in metrics.items():
        if scores := [each[key] for each in values.values() if each.get(key) is not None]:
            about.check_mean(name, fmean(scores), _TOOL)
    for place, row in read_rows():
        sample = shaped(row, _Sample, _TOOL, place)
        if (found := values.pop(sample.doc_id, None)) is not None:
            yield ImportedRun(
                place=place,
                example_id=str(sample.doc_id),
                input=sample.doc,
                expected=sample.target,
                system=results.model_name,
                output=_alone(sample.resps),
                scores=[_score(name, found[key]) for key, name in metrics.items() if key in found],
            )


def _results_beside(path: Path) -> tuple[str, _Results]:
    if not (named := _FILE_NAME.fullmatch(path.stem)):
        return "", _Results()
    beside = path.with_name(f"results_{named['date']}.json")
    try:
        with faults_of(str(beside)):
            found = only_object(beside, None) if beside.is_file() else None
            return named["task"], shaped(found or {}, _Results, _TOOL)
    except (DataError, OSError) as error:
        log.warning(f"{error} The samples are imported without their settings.")
        return named["task"], _Results()


def _metrics(
    documents: Iterable[dict[tuple[str, str], Json]], task: str, results: _Results, about: About
) -> dict[tuple[str, str], str]:
    """The name of each metric and filter that is a mean over the documents."""
    is_number: dict[tuple[str, str], bool] = {}
    for values in documents:
        for key, value in values.items():
            is_number[key] = is_number.get(key, True) and value != ""
    listed = results.configs.get(task, _Task()).metric_list or ()
    # A row's `perplexity` is a log-likelihood.
    others = {
        "perplexity",
        *(str(each.metric) for each in listed if each.aggregation not in (None, "mean", "nanmean")),
    }
    kept = [key for key in is_number if is_number[key] and key[0] not in others]
    if left_out := dict.fromkeys(key[0] for key in is_number if key not in kept):
        log.warning(
            f"{about.origin}: {', '.join(map(repr, left_out))} is no mean of a number for each "
            "document, and was left out."
        )
    has_filters = len({filter for _, filter in is_number}) > 1
    names = {key: ",".join(key) if has_filters else key[0] for key in kept}
    for key, name in names.items():
        is_minimised = results.higher_is_better.get(task, {}).get(key[0]) is False
        about.metrics[name] = ImportedMetric(direction="minimize" if is_minimised else "maximize")
        if isinstance(mean := results.results.get(task, {}).get(",".join(key)), int | float):
            about.stated_means[name] = mean
    return names


def _describe(task: str, results: _Results, about: About) -> None:
    size = results.sizes.get(task, {}).get("effective")
    about.planned_runs = size if isinstance(size, int) else 0
    if not results.model_name:
        return
    settings, arguments = results.configs.get(task, _Task()), results.config.get("model_args")
    if isinstance(arguments, str):
        arguments = dict(re.findall(r"(?:^|,)\s*(\w+)=([^,]*)", arguments))
    own = {"model": results.model_name, "num_fewshot": settings.num_fewshot}
    about.params = filled((settings.generation_kwargs or {}) | own)
    about.name, about.models = f"{task}/{about.params['model']}", [about.params["model"]]
    facts = {"task": task, "version": results.lm_eval_version, "model_args": arguments}
    about.metadata = {"lm_eval": filled(facts)}


def _alone(value: Json) -> Json:
    """One reply to one request is written as a list in a list."""
    while isinstance(value, list) and len(value) == 1:
        (value,) = value
    return value


def _score(name: str, value: Json) -> ImportedScore:
    label = str(value) if isinstance(value, bool) else None
    return ImportedScore(name, None if value is None else float(value), label)
