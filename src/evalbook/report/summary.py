"""An experiment's summary, for the terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from evalbook import words
from evalbook.analysis.summary import Metric, Summary
from evalbook.records import Usage
from evalbook.report.terminal import table, text

_MAX_LABELS_SHOWN = 5
_MAX_FLAKY_SHOWN = 5
_FEW_EXAMPLES = 100
_HEADINGS = (">mean", ">95% interval", ">scored", ">failed", ">errored", ">skipped")


def show_summary(summary: Summary) -> RenderableType:
    parts: list[RenderableType] = [text(headline(summary), "bold")]
    if summary.metrics:
        rows = (
            (words.directed(name, each.direction), *_cells(each), labels(each))
            for name, each in summary.metrics.items()
        )
        parts.append(table(("metric", *_HEADINGS, "labels"), rows))
    parts += map(text, footnotes(summary))
    if summary.slices and summary.metrics:
        by_slice = (
            (words.name(value), name, *_cells(metric))
            for value, part in summary.slices.items()
            for name, metric in part.metrics.items()
        )
        parts += ["", table((f"by {summary.by}", "metric", *_HEADINGS), by_slice)]
    return Group(*parts)


def headline(summary: Summary) -> str:
    facts = [words.count(summary.runs, "run")]
    facts += [f"{summary.failed:,} failed"] * bool(summary.failed)
    facts += [f"{summary.missing:,} missing"] * bool(summary.missing)
    return f"{summary.name}: {summary.status.lower()}, {', '.join(facts)}"


def footnotes(summary: Summary) -> list[str]:
    lines = [
        line for each in summary.metrics.items() for line in _notes(*each, summary.repetitions)
    ]
    for name, result in summary.totals.items():
        score = None if result.score is None else words.number(result.score)
        lines.append(f"{name}: {', '.join(filter(None, [score, result.label])) or 'skipped'}")
    lines += (f"{name}: {words.brief(error, 200)}" for name, error in summary.total_errors.items())
    if summary.latency_p50 is not None and summary.latency_p95 is not None:
        median, slow = map(words.duration, (summary.latency_p50, summary.latency_p95))
        lines.append(f"Task latency: median {median}, 95th percentile {slow}")
    if summary.first_output_p50 is not None and summary.first_output_p95 is not None:
        median, slow = map(words.duration, (summary.first_output_p50, summary.first_output_p95))
        lines.append(f"First output: median {median}, 95th percentile {slow}")
    for role, usage in (("Tasks", summary.task_usage), ("Evaluators", summary.evaluator_usage)):
        if usage and usage not in (Usage(), Usage(cost=None)):
            lines.append(f"{role}: {words.usage(usage)}")
    for noun, unpriced in (
        ("run", summary.unpriced_runs),
        ("evaluation", summary.unpriced_evaluations),
    ):
        if unpriced:
            rest = f" The others cost {words.dollars(unpriced.subtotal)}." * bool(unpriced.subtotal)
            unknown = f"The cost of {words.count(unpriced.count, noun)} is unknown.{rest}"
            lines.append(" ".join([unknown, *unpriced.reasons]))
    return lines + savings(
        summary.reused_runs, summary.cached_calls, summary.cached_age, summary.saved
    )


def savings(reused: int, replayed: int, oldest: float | None, saved: float | None) -> list[str]:
    """The line about what was not paid for again, if there is any."""
    facts = [f"Reused {words.count(reused, 'run')}."] * bool(reused)
    if replayed:
        calls, age = words.count(replayed, "call"), words.age(oldest or 0)
        facts.append(f"Replayed {calls} from the cache, the oldest {age} old.")
    worth = f"That saved {words.dollars(saved)}." if saved else "What that saved is not known."
    return [" ".join([*facts, worth])] if facts else []


def labels(metric: Metric) -> str:
    commonest = list(metric.labels.items())[:_MAX_LABELS_SHOWN]
    shown = [f"{words.brief(label, 20)} {count:,}" for label, count in commonest]
    return ", ".join(shown + ["…"] * (len(metric.labels) > len(shown)))


def _notes(name: str, metric: Metric, repetitions: int) -> Iterator[str]:
    if metric.unscored:
        yield f"{name} was never run on {words.count(metric.unscored, 'run')}."
    if metric._passes and metric.scored and repetitions > 1:
        some, every = metric.pass_at(repetitions), metric.pass_all(repetitions)
        yield (
            f"{name} over {repetitions} repetitions: passes at least once {words.number(some)}, "
            f"every time {words.number(every)}"
        )
    if metric.flaky:
        shown = [words.brief(each, 20) for each in metric.flaky[:_MAX_FLAKY_SHOWN]]
        ids = ", ".join(shown + ["…"] * (len(metric.flaky) > len(shown)))
        yield f"{name} is flaky on {words.count(len(metric.flaky), 'example')}: {ids}"
    if metric.examples > 1 and metric.interval is None:
        yield f"{name} is the same on every example, so it has no interval."
    elif metric.interval and not metric._passes and metric.examples < _FEW_EXAMPLES:
        yield f"{name} has under {_FEW_EXAMPLES} examples, so its interval may be too narrow."


def _cells(metric: Metric) -> tuple[str, ...]:
    counts = (f"{each:,}" for each in (metric.failed, metric.errored, metric.skipped))
    scored = f"{metric.scored:,}/{metric.total:,}"
    return words.number(metric.mean), words.interval(metric.interval), scored, *counts
