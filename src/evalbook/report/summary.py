"""An experiment's summary, for the terminal."""

from rich.console import Group, RenderableType

from evalbook.analysis.summary import Metric, Summary
from evalbook.records import Usage
from evalbook.report import words
from evalbook.report.terminal import table, text

_MAX_LABELS_SHOWN = 5


def show_summary(summary: Summary) -> RenderableType:
    parts: list[RenderableType] = [text(headline(summary), "bold")]
    if summary.metrics:
        headings = ("metric", ">mean", ">scored", ">failed", ">errored", ">skipped", "labels")
        parts.append(table(headings, (_row(*each) for each in summary.metrics.items())))
    parts += map(text, footnotes(summary))
    return Group(*parts)


def headline(summary: Summary) -> str:
    facts = [words.count(summary.runs, "run")]
    facts += [f"{summary.failed:,} failed"] * bool(summary.failed)
    facts += [f"{summary.missing:,} missing"] * bool(summary.missing)
    return f"{summary.name}: {summary.status.lower()}, {', '.join(facts)}"


def footnotes(summary: Summary) -> list[str]:
    lines = []
    for name, result in summary.totals.items():
        score = None if result.score is None else words.number(result.score)
        lines.append(f"{name}: {', '.join(filter(None, [score, result.label])) or 'skipped'}")
    lines += (f"{name}: {words.brief(error, 200)}" for name, error in summary.total_errors.items())
    if summary.latency_p50 is not None and summary.latency_p95 is not None:
        median, slow = map(words.duration, (summary.latency_p50, summary.latency_p95))
        lines.append(f"Task latency: median {median}, 95th percentile {slow}")
    for role, usage in (("Tasks", summary.task_usage), ("Evaluators", summary.evaluator_usage)):
        if usage != Usage():
            lines.append(f"{role}: {words.usage(usage)}")
    return lines


def _row(name: str, metric: Metric) -> tuple[object, ...]:
    labels = [f"{words.brief(label, 20)} {count:,}" for label, count in metric.labels.items()]
    shown = labels[:_MAX_LABELS_SHOWN] + ["…"] * (len(labels) > _MAX_LABELS_SHOWN)
    counts = (f"{each:,}" for each in (metric.failed, metric.errored, metric.skipped))
    scored = f"{metric.scored:,}/{metric.total:,}"
    return name, words.number(metric.mean), scored, *counts, ", ".join(shown)
