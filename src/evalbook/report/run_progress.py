"""What the progress bar says of a running experiment, sweep or search."""

import time
from collections.abc import Callable, Sequence

from evalbook import words
from evalbook.analysis.steadiness import Attempts
from evalbook.engine.plans import Plan, RunStats
from evalbook.report.progress import Progress

_MAX_STANDINGS = 12


def experiment_progress(name: str, total: int, stats: RunStats) -> Callable[[], Progress]:
    started = time.monotonic()
    return lambda: Progress(words.brief(name, 30), stats.done, total, _details(stats, started))


def sweep_progress(
    name: str, plans: Sequence[Plan], is_out: Callable[[str], bool] | None
) -> Callable[[], Progress]:
    """With the standings, on the metric of the race or else the first."""
    started, first = time.monotonic(), plans[0].record

    def read() -> Progress:
        names = (name for plan in plans for name in list(plan.stats.scores))
        metric = (first.sweep and first.sweep.metric) or next(names, "")
        attempts = Attempts.named(metric)
        if attempts and not any(metric in plan.stats.scores for plan in plans):
            metric = attempts.metric  # Only single runs are counted as they come.
        settings = first.evaluators.get(metric)
        sign = -1 if settings and settings.direction == "minimize" else 1
        lines, total = [], 0
        for plan in plans:
            out, stats = bool(is_out and is_out(plan.record.id)), plan.stats
            score, count = stats.scores.get(metric, (0.0, 0))
            facts = [f"{words.number(score / count if count else None):>7} (n={count:,})"]
            facts += [words.brief(plan.record.name.removeprefix(f"{name}/"), 60)]
            facts += words.tallies({"failed": stats.failed})
            if out:
                facts.append("dropped")
            lines.append((out, not count, -sign * score / (count or 1), "  ".join(facts)))
            total += stats.done if out else plan.record.planned_runs
        standings = [line for *_, line in sorted(lines)[:_MAX_STANDINGS]]
        if more := len(lines) - len(standings):
            standings.append(f"and {more:,} more")
        whole = RunStats.sum(plan.stats for plan in plans)
        details = " · ".join(filter(None, [_details(whole, started), words.brief(metric, 20)]))
        return Progress(words.brief(name, 30), whole.done, total, details, standings)

    return read


def search_progress(
    name: str, spent: Callable[[], tuple[int, float]], max_runs: int | None, max_cost: float | None
) -> Callable[[], Progress]:
    """`spent` gives runs and dollars. The bar is of the limit that is nearer, in hundredths."""
    started = time.monotonic()

    def read() -> Progress:
        runs, cost = spent()
        share = max(runs / max_runs if max_runs else 0, cost / max_cost if max_cost else 0)
        details = ["of the budget", words.duration(max(1, time.monotonic() - started))]
        details.append(f"{runs:,} of {max_runs:,} runs" if max_runs else words.count(runs, "run"))
        if cost or max_cost:
            details.append(
                " of ".join(map(words.dollars, [cost, max_cost] if max_cost else [cost]))
            )
        return Progress(words.brief(name, 30), min(100, int(100 * share)), 100, " · ".join(details))

    return read


def _details(stats: RunStats, started: float) -> str:
    details = [words.duration(max(1, time.monotonic() - started))]
    details += (
        f"{words.brief(metric, 20)} {words.number(score / count)} (n={count:,})"
        for metric, (score, count) in list(stats.scores.items())
    )
    details += words.tallies({"failed": stats.failed})
    if stats.errored:
        details.append(words.count(stats.errored, "evaluator error"))
    for role, spent in (("tasks", stats.task_spending), ("evaluators", stats.evaluator_spending)):
        if spent.model_calls:
            tokens = words.count(spent.input_tokens + spent.output_tokens, "token")
            details.append(f"{role} {tokens}, {words.dollars(spent.spent)}")
    if replayed := stats.spending.cached_calls:
        details.append(f"{replayed:,} replayed")
    return " · ".join(details)
