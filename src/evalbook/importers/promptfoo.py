"""Reads the results that `promptfoo eval --output` writes, as JSON or JSON Lines."""

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from msgspec import Struct, field

from evalbook.files.reading import Unreadable
from evalbook.importers.logs import Amount, Count, filled, shaped, without_secrets
from evalbook.importers.runs import (
    About,
    ImportedCall,
    ImportedRun,
    ImportedRuns,
    ImportedScore,
    SeveralSystems,
    no_such_system,
    text_of,
)
from evalbook.rows.datasets import hash_value
from evalbook.values import Json

_TOOL = "promptfoo"
_FAILED_WITH_ERROR = 2
_MAX_LABEL = 40
_OUTAGE = re.compile(r"API (call )?error\b")
_VARIABLE = re.compile(r"\{\{\s*(\w+)\s*\}\}")


class _Tokens(Struct):
    prompt: Count | None = None
    completion: Count | None = None


class _Response(Struct, rename="camel"):
    output: Json = None
    error: Json = None
    cached: bool | None = None
    token_usage: _Tokens | None = None


class _Provider(Struct):
    id: str = ""
    label: str | None = None


class _Prompt(Struct):
    label: str = ""


class _Test(Struct, rename={"assertions": "assert"}):
    description: str | None = None
    metadata: dict[str, Json] | None = None
    assertions: Json = None


class _Assertion(Struct):
    type: Json = None
    metric: Json = None
    weight: Json = None


class _Grading(Struct, rename="camel"):
    reason: Json = None
    score: float | None = None
    metadata: dict[str, Json] | None = None
    assertion: _Assertion | None = None
    named_scores: dict[str, float | None] | None = None
    named_score_weights: Json = None
    component_results: "list[_Grading | None] | None" = None

    @property
    def parts(self) -> "list[_Grading]":
        return list(filter(None, self.component_results or ()))

    @property
    def is_outage(self) -> bool:
        """Older versions mark a grader's failure only by its reason."""
        is_marked = (self.metadata or {}).get("graderError") is True
        return is_marked or bool(self.assertion and _OUTAGE.match(str(self.reason)))


class _Result(Struct, rename="camel", kw_only=True):
    prompt_idx: Count
    test_idx: Count
    success: bool
    provider: _Provider
    prompt: _Prompt = field(default_factory=_Prompt)
    test_case: _Test = field(default_factory=_Test)
    vars: dict[str, Json] = {}
    response: _Response | None = None
    grading_result: _Grading | None = None
    score: float | None = None
    named_scores: dict[str, float | None] = {}
    error: Json = None
    failure_reason: int | None = None
    latency_ms: Amount | None = None
    cost: Amount | None = None


class _Counts(Struct, rename="camel"):
    score: float | None = None
    test_pass_count: Count = 0
    test_fail_count: Count = 0
    test_error_count: Count = 0
    named_scores: dict[str, float | None] = {}
    named_scores_count: dict[str, float] = {}
    named_score_weights: dict[str, float] = {}


class _Column(Struct):
    raw: str | None = None
    metrics: _Counts | None = None


class _Summary(Struct):
    prompts: list[_Column] = []


class _Config(Struct):
    description: str | None = None
    providers: Json = None


class _Document(Struct):
    results: _Summary = field(default_factory=_Summary)
    config: _Config = field(default_factory=_Config)


def is_promptfoo_log(document: dict[str, Json]) -> bool:
    summary = document.get("results")
    return (
        isinstance(summary, dict)
        and "stats" in summary
        and isinstance(summary.get("results"), list)
    )


def is_promptfoo_row(row: dict[str, Json]) -> bool:
    return all(name in row for name in ("promptIdx", "testIdx", "success", "provider"))


def document_runs(document: dict[str, Json], system: str | None, about: About) -> ImportedRuns:
    numbered = enumerate(document["results"].pop("results"), 1)
    rows = ((f"result {number}", row) for number, row in numbered)
    if document["results"].get("version") in (1, 2):
        raise Unreadable(
            "these are results in promptfoo's formats 1 or 2, and format 3 is read. Run the "
            "evaluation with a current promptfoo."
        )
    # Of the configuration, which may hold anything, only these are looked at.
    config = document.get("config")
    named = (
        {name: config.get(name) for name in _Config.__struct_fields__}
        if isinstance(config, dict)
        else {}
    )
    whole = shaped({"results": document["results"], "config": named}, _Document, _TOOL)
    return promptfoo_runs(rows, system, about, whole)


def promptfoo_runs(
    rows: Iterable[tuple[str, Json]],
    system: str | None,
    about: About,
    whole: _Document | None = None,
) -> ImportedRuns:
    """Each pair of a provider and a prompt is a system."""
    columns: dict[int, list[tuple[str, _Result]]] = defaultdict(list)
    for place, row in rows:
        result = shaped(row, _Result, _TOOL, place)
        columns[result.prompt_idx].append((place, result))
    if not columns:
        return
    systems = _systems({at: columns[at][0][1] for at in sorted(columns)})
    if system is None and len(systems) > 1:
        raise SeveralSystems(systems)
    system = system or next(iter(systems))
    if system not in systems:
        raise no_such_system(system, systems)
    results = sorted(columns[systems[system]], key=lambda each: each[1].test_idx)
    _describe(results[0][1], system, whole or _Document(), about)
    about.check_mean("pass", sum(each.success for _, each in results) / len(results), _TOOL)
    names = list(dict.fromkeys(name for _, each in results for name in each.named_scores))
    # A repeated test gets a new index each time, and is known only by being the same test.
    tests: dict[str, list[str]] = defaultdict(list)
    for place, result in results:
        input = {
            name: each
            for name, each in result.vars.items()
            if not name.startswith(("__", "_conversation"))
        }
        case, id = result.test_case, hash_value(input)
        if (test := hash_value([case.description, case.assertions])) not in tests[id]:
            tests[id].append(test)
        copy, step = tests[id].index(test) + 1, _step(result)
        yield ImportedRun(
            place=place,
            example_id=id if copy == 1 else f"{id}-{copy}",
            input=input,
            metadata=({"description": case.description} if case.description else {})
            | (case.metadata or {}),
            system=system,
            output=result.response.output if result.response else None,
            step=step,
            scores=_scores(result, names) if step.error is None else [],
        )


def _systems(firsts: dict[int, _Result]) -> dict[str, int]:
    """Named by the provider, and by the prompt too where that differs."""
    prompts = list(dict.fromkeys(each.prompt.label for each in firsts.values()))
    systems: dict[str, int] = {}
    seen: Counter[str] = Counter()
    for at, result in firsts.items():
        name, label = (
            without_secrets(result.provider.label or result.provider.id),
            result.prompt.label,
        )
        if len(prompts) > 1:
            is_short = label.isprintable() and len(label) <= _MAX_LABEL
            name += f"/{label}" if is_short else f"/prompt {prompts.index(label) + 1}"
        seen[name] += 1
        systems[name if seen[name] == 1 else f"{name} ({seen[name]})"] = at
    return systems


def _describe(first: _Result, system: str, whole: _Document, about: About) -> None:
    provider, listed = first.provider, whole.config.providers
    configs = [
        each.get("config")
        for each in (listed if isinstance(listed, list) else [])
        if isinstance(each, dict)
        and each.get("id") == provider.id
        and (each.get("label") or "") == (provider.label or "")
    ]
    config = configs[0] if len(configs) == 1 and isinstance(configs[0], dict) else {}
    about.name = system
    about.params = filled(config | {"provider": provider.id, "prompt": first.prompt.label})
    about.metadata = {"promptfoo": filled({"description": whole.config.description})}
    for column in whole.results.prompts[first.prompt_idx :][:1]:
        counts = column.metrics or _Counts()
        about.planned_runs = total = (
            counts.test_pass_count + counts.test_fail_count + counts.test_error_count
        )
        if total:
            about.stated_means = {
                "pass": counts.test_pass_count / total,
                "score": (counts.score or 0) / total,
            }
        for name, weight in (counts.named_scores_count | counts.named_score_weights).items():
            if weight and (score := counts.named_scores.get(name)) is not None:
                about.stated_means[_metric(name)] = score / weight


def _step(result: _Result) -> ImportedCall:
    response = result.response or _Response()
    tokens = response.token_usage or _Tokens()
    step = ImportedCall(input_tokens=tokens.prompt or 0, output_tokens=tokens.completion or 0)
    # `error` also holds why an assertion failed.
    is_ungraded = result.error and result.grading_result is None
    if result.failure_reason == _FAILED_WITH_ERROR or response.error or is_ungraded:
        step.error = text_of(result.error or response.error) or "Error"
    if not response.cached:  # Otherwise the time and cost are those of a look-up.
        step.latency = None if result.latency_ms is None else result.latency_ms / 1000
        # A cost of 0 is also written where the price is not known.
        step.cost = result.cost or (0.0 if step.error and not step.input_tokens else None)
    return step


def _scores(result: _Result, names: list[str]) -> list[ImportedScore]:
    grading = result.grading_result or _Grading()
    reason = text_of(grading.reason)
    if reason == "No assertions":  # It passes, and nothing was tested.
        return [ImportedScore(name) for name in ("pass", "score", *map(_metric, names))]
    named = [_named_score(name, result, grading) for name in names]
    for each in (grading, *grading.parts):
        if each.is_outage:
            return [_ungraded("pass", each), _ungraded("score", each), *named]
    passed = ImportedScore("pass", float(result.success), str(result.success), reason)
    return [passed, ImportedScore("score", result.score), *named]


def _named_score(name: str, result: _Result, grading: _Grading) -> ImportedScore:
    """Versions that write no weights add up the scores of a row's assertions."""
    metric, total = _metric(name), result.named_scores.get(name)
    if total is None:
        return ImportedScore(metric)
    scores, weights = [], []
    for part in _assertions(grading):
        assertion = part.assertion or _Assertion()
        own = _VARIABLE.sub(lambda key: str(result.vars.get(key[1])), str(assertion.metric))
        if part.is_outage and (own == name or "{" in own or _is_in_set(part, grading)):
            return _ungraded(metric, part)
        if (
            score := part.score if own == name else (part.named_scores or {}).get(name)
        ) is not None:
            scores.append(score)
            weights.append(assertion.weight if isinstance(assertion.weight, int | float) else 1)
    if grading.named_score_weights or len(scores) < 2 or not math.isclose(sum(scores), total):
        return ImportedScore(metric, total)
    return ImportedScore(metric, fmean(scores, weights if sum(weights) > 0 else None))


def _assertions(grading: _Grading) -> Iterator[_Grading]:
    """The list is flat: a set is followed by its members, and an assertion by its own parts."""
    parts = iter(grading.parts)
    for part in parts:
        if part.assertion and part.assertion.type != "assert-set":
            yield part
            list(itertools.islice(parts, len(part.parts)))
        elif not part.parts:
            yield part


def _is_in_set(part: _Grading, grading: _Grading) -> bool:
    """A set of assertions may have a metric of its own."""
    return any(part in each.parts for each in grading.parts)


def _ungraded(name: str, failed: _Grading) -> ImportedScore:
    return ImportedScore(
        name, step=ImportedCall(f"promptfoo's grader failed: {text_of(failed.reason)}")
    )


def _metric(name: str) -> str:
    return f"named {name}" if name in ("pass", "score") else name
