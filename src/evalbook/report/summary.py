"""The view of an experiment's summary."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.summary import Metric, Summary
from evalbook.report.blocks import Block, Headline, Notes, Table

_FEW_EXAMPLES = 100
_HEADINGS = (">mean", ">95% interval", ">scored", ">failed", ">errored", ">skipped")


def view(summary: Summary, compact: bool) -> Iterator[Block]:
    facts = words.tallies({"failed": summary.failed, "missing": summary.missing})
    facts = [summary.status.lower(), words.count(summary.runs, summary.unit), *facts]
    yield Headline(f"{summary.name}: {', '.join(facts)}")
    rows = [
        (words.directed(name, each.direction), *_cells(each), _labels(each))
        for name, each in summary.metrics.items()
    ]
    yield Table(("metric", *_HEADINGS, "labels"), rows, tight=True)
    yield Notes(footnotes(summary), tight=True)
    by_slice = [
        (words.name(value), name, *_cells(metric))
        for value, part in summary.slices.items()
        for name, metric in part.metrics.items()
    ]
    yield Table((f"by {summary.by}", "metric", *_HEADINGS), by_slice)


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
    others = "Evaluators and harness" if summary.has_harness else "Evaluators"
    for role, usage in (("Tasks", summary.task_usage), (others, summary.evaluator_usage)):
        if usage and (usage.input_tokens or usage.output_tokens or usage.cost):
            lines.append(f"{role}: {words.usage(usage)}")
    for noun, unpriced in (
        (summary.unit, summary.unpriced_runs),
        ("evaluation", summary.unpriced_evaluations),
    ):
        if unpriced:
            unknown = f"The cost of {words.count(unpriced.count, noun)} is unknown."
            if unpriced.subtotal:
                unknown += f" The others cost {words.dollars(unpriced.subtotal)}."
            lines.append(" ".join([unknown, *unpriced.reasons]))
    return lines + savings(
        summary.reused_runs, summary.cached_calls, summary.cached_age, summary.saved
    )


def savings(reused: int, replayed: int, oldest: float | None, saved: float | None) -> list[str]:
    """The line about what was not paid for again, if there is any."""
    facts = [f"Reused {words.count(reused, 'run')}."] if reused else []
    if replayed:
        calls, age = words.count(replayed, "call"), words.age(oldest or 0)
        facts.append(f"Replayed {calls} from the cache, the oldest {age} old.")
    worth = f"That saved {words.dollars(saved)}." if saved else "What that saved is not known."
    return [" ".join([*facts, worth])] if facts else []


def _labels(metric: Metric) -> str:
    return words.first_few(f"{words.brief(each, 20)} {n:,}" for each, n in metric.labels.items())


def _notes(name: str, metric: Metric, repetitions: int) -> Iterator[str]:
    if metric.unscored:
        yield f"{name} was never run on {words.count(metric.unscored, 'run')}."
    if metric.by_people and metric.mean is not None and metric.scored < metric.total:
        yield (
            f"{name} is the mean of the labelled runs alone. Those from a round of pairs are not "
            "typical of the rest."
        )
    if metric._passes and metric.scored and repetitions > 1:
        some, every = metric.pass_at(repetitions), metric.pass_all(repetitions)
        yield (
            f"{name} over {repetitions} repetitions: passes at least once {words.number(some)}, "
            f"every time {words.number(every)}"
        )
    if metric.flaky:
        ids = words.first_few(words.brief(each, 20) for each in metric.flaky)
        yield f"{name} is flaky on {words.count(len(metric.flaky), 'example')}: {ids}"
    if metric.examples > 1 and metric.interval is None:
        yield f"{name} is the same on every example, so it has no interval."
    elif metric.interval and not metric._passes and metric.examples < _FEW_EXAMPLES:
        yield f"{name} has under {_FEW_EXAMPLES} examples, so its interval may be too narrow."


def _cells(metric: Metric) -> tuple[str, ...]:
    counts = (f"{each:,}" for each in (metric.failed, metric.errored, metric.skipped))
    scored = f"{metric.scored:,}/{metric.total:,}"
    return words.number(metric.mean), words.interval(metric.interval), scored, *counts
