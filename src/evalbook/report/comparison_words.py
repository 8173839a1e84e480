"""A comparison as plain sentences and table cells. Each medium escapes them in its own way."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from evalbook import words
from evalbook.analysis.changes import Change
from evalbook.analysis.comparison import Comparison, Side
from evalbook.analysis.differences import Difference, gain, hidden_loss
from evalbook.analysis.gate import GAPS, nothing_in_common, too_few_clusters
from evalbook.analysis.gists import Column, contrasted
from evalbook.analysis.groups import SliceName
from evalbook.analysis.results import COST, LATENCY, SUCCEEDED
from evalbook.records import Usage
from evalbook.report import labels
from evalbook.report.blocks import Table, Toned
from evalbook.rows.results import RunKey
from evalbook.stats.means import MCNEMAR, SIGNED_RANKS
from evalbook.stats.resampling import SWAP_TEST
from evalbook.stats.tests import least_p
from evalbook.values import canonical, decode, encode

MAX_SLICE_ROWS = 30
_MAX_NAMED = 3
_MAX_REGRESSIONS = 5
_COMMENT_WIDTHS, _COMMENT_BYTES = (100, 80, 60, 40, 24, 16), 2000
_FEW_EXAMPLES = 100
_LESSER_COLUMNS = (">won/lost", ">baseline n", ">adj. p", ">change")


def reason(
    comparison: Comparison, sides: tuple[str, str] | None = None, noun: str | None = None
) -> str:
    """The ground for the verdict, in one sentence. `sides` are other words for the two."""
    old, new = sides or side_names(comparison)
    if comparison.verdict == "incomplete":
        return f"{new} cannot be judged against {old}, because {_gap(comparison)}."
    grounds = [
        labels.ground(name, found, partial(change, name))
        for name, found in comparison.metrics.items()
        if labels.deciding(found) and found.verdict == comparison.verdict and not hidden_loss(found)
    ]
    if grounds:
        return f"for {new} against {old}, {'; '.join(grounds[:_MAX_NAMED])}."
    examples = words.count(comparison.paired, noun or comparison.unit)
    if comparison.verdict == "inconclusive":
        moved = (e.improved or e.regressed or e.difference for e in comparison.metrics.values())
        if is_paired(comparison) and not any(moved):
            return f"{new} scored the same as {old} on all of {examples}."
        for name, found in comparison.metrics.items():
            if found.too_few_clusters:
                clusters = words.count(found.units, "cluster")
                return f"{_move(name, found)}, but {clusters} cannot show that it is no chance."
        return f"on {examples}, the difference between {new} and {old} could be chance."
    moves = _moves(comparison, comparison.verdict)
    if comparison.verdict == "better":
        return f"{new} beats {old} on {examples}, as {_listed(moves)}."
    only_in_slices = not moves
    for value, part in comparison.slices.items() if only_in_slices else ():
        where = f"where {words.name(comparison.by)} is {words.name(value)}"
        moves += (f"{move} {where}" for move in _moves(part, "worse"))
    gains = _moves(comparison, "better")
    if gains and only_in_slices:
        return f"{new} is ahead of {old} overall, but {_listed(moves)}."
    although = f", although overall {_listed(gains)}" if gains else ""
    return f"{new} falls behind {old} on {examples}, as {_listed(moves)}{although}."


def is_paired(comparison: Comparison) -> bool:
    return comparison.unit == "example"


def settings(comparison: Comparison) -> str:
    """The parameters that differ, and the models if the spans show different ones."""
    old, new = comparison.baseline, comparison.candidate
    changes = []
    for name in old.params | new.params:
        texts = [
            canonical(side.params[name]) if name in side.params else None for side in (old, new)
        ]
        if texts[0] != texts[1]:
            # Encoded anew, since the canonical form escapes all but ASCII.
            before, after = (words.name(encode(decode(e))) if e else "unset" for e in texts)
            changes.append(f"{words.name(name)} from {before} to {after}")
    if old.models and new.models and old.models != new.models:
        before, after = (words.name(", ".join(side.models)) for side in (old, new))
        changes.append(f"the model that was called from {before} to {after}")
    return f"Changed: {'; '.join(changes)}." if changes else ""


def side_names(comparison: Comparison) -> tuple[str, str]:
    old, new = comparison.baseline, comparison.candidate
    if old.name == new.name:
        return f"{words.name(old.name)} ({old.id})", f"{words.name(new.name)} ({new.id})"
    return words.name(old.name), words.name(new.name)


def doubts(comparison: Comparison) -> list[str]:
    """The warnings that stand above the verdict."""
    return [doubt.message for doubt in comparison.doubts]


def notes(comparison: Comparison) -> list[str]:
    """What the tables do not say: what is left out, and what could have been found."""
    lines = [
        f"Warning: {warning}"
        for warning in comparison.warnings
        if warning not in doubts(comparison)
    ]
    if comparison.unpaired:
        lines.append(
            f"Left out: {words.count(comparison.unpaired, 'example')} that a side lacks, or whose "
            "input or expected value differs."
        )
    if comparison.stopped_early:
        lines.append(
            f"Stopped early, after {words.count(comparison.paired, 'example')}. The gap seen at a "
            "stop tends to be too large, so go by the interval, a confidence sequence."
        )
    for name, found in comparison.metrics.items() if comparison.paired else ():
        facts = [*_shares(comparison, found), *metric_notes(name, found)]
        lines += (f"On {words.name(name)}, {note}." for note in facts)
    if comparison.paired and is_paired(comparison):
        lines += _steadiness(comparison)
        if judged := comparison._evidence.labelled.unchecked(comparison.metrics):
            lines.append(labels.unchecked(judged))
    elif comparison.paired and comparison.by:
        lines.append(
            f"The overall figures are at the baseline's mix of {words.name(comparison.by)}."
        )
    if (hidden := len(_slice_differences(comparison)) - MAX_SLICE_ROWS) > 0:
        lines.append(f"Not shown: {words.count(hidden, 'more row')} of slices. The worst are.")
    return lines


def _shares(comparison: Comparison, found: Difference) -> Iterator[str]:
    """Of live traffic, where few sessions give feedback."""
    counts = (
        (found.baseline_n, comparison.baseline.examples),
        (found.n, comparison.candidate.examples),
    )
    if found.baseline_n is not None and any(part != whole for part, whole in counts):
        old, new = (f"{part:,} of {whole:,} ({(part or 0) / whole:.0%})" for part, whole in counts)
        yield f"the sessions with a score are {old} in the baseline, and {new} in the candidate"


def _steadiness(comparison: Comparison) -> Iterator[str]:
    figures = comparison._steadiness()
    for metric, group in itertools.groupby(figures, lambda each: each.metric):
        moves = [
            f"{'every time' if each.every else 'at least once'} ({words.name(each.name)}) "
            + " to ".join(map(words.number, figures[each]))
            for each in group
        ]
        verb = "scores 1" if comparison.metrics[metric].direction == "minimize" else "passes"
        yield f"Steadiness: {words.name(metric)} {verb} {', and '.join(moves)}."


def metric_notes(name: str, found: Difference) -> Iterator[str]:
    if found.gap:
        yield f"there is no fair test: {GAPS[found.gap]}"
    if not found.n:
        return
    if found.unscored and found.baseline_n is None:
        yield f"a side has no score for {words.count(found.unscored, 'example')}, left out"
    if hidden := hidden_loss(found):
        yield (
            "the baseline's failures hide a loss: where both sides succeeded, the change is "
            f"{change(name, hidden.difference)} {_interval(name, hidden)}"
        )
    yield from labels.notes(found)
    if found.verdict == "inconclusive" and not labels.deciding(found):
        yield from _reach(name, found)
    if found.method == SWAP_TEST and found.interval and found.units < _FEW_EXAMPLES:
        unit = "examples" if found.units == found.n else "clusters"
        yield f"the interval rests on {found.units} {unit}, and may be too narrow"
    if found.method == SIGNED_RANKS and found.verdict in ("better", "worse"):
        yield "the verdict rests on ranks, since a few outliers sway the mean and its interval"
    if found.method in ("paired t", "clustered t"):
        unit = "examples" if found.method == "paired t" else "clusters"
        if found.interval is None:
            yield f"the {unit} show no spread in their differences, so there is no interval"
        elif found.units < _FEW_EXAMPLES:
            yield f"the interval rests on {found.units} {unit}, and may be too narrow"


def metric_table(comparison: Comparison) -> Table:
    found = comparison.metrics.items()
    rows = [row(name, each) for name, whole in found for each in labels.readings(whole)]
    return Table(_headings(comparison), rows, lesser=_LESSER_COLUMNS)


def slice_table(comparison: Comparison) -> Table:
    shown = worst_slices(comparison)
    rows = [
        (words.name(value), *row(name, each))
        for value, name, found in shown
        for each in labels.readings(found)
    ]
    headings = f"by {words.name(comparison.by)}", *_headings(comparison)
    return Table(headings, rows, lesser=_LESSER_COLUMNS)


def worst_slices(comparison: Comparison) -> list[tuple[SliceName | None, str, Difference]]:
    """The rows that are shown: those that are worse, and then each metric's, largest drop first."""
    shown, metrics = _slice_differences(comparison)[:MAX_SLICE_ROWS], list(comparison.metrics)
    return sorted(shown, key=lambda each: (each[2].verdict != "worse", metrics.index(each[1])))


def side_table(comparison: Comparison) -> Table:
    """Failures, latency and cost, side by side."""
    sides = {"baseline": comparison.baseline, "candidate": comparison.candidate}
    headings = ["tasks", ">failed", ">median latency", ">95th percentile"]
    spent = any(side.task_usage != Usage() for side in sides.values())
    if spent:
        headings += [">tokens in", ">tokens out", ">cost a run"]
    return Table(headings, [(role, *_side_cells(side, spent)) for role, side in sides.items()])


def worst_differences(comparison: Comparison) -> list[tuple[SliceName | None, str, Difference]]:
    """What is worse, or else the first metric with any regression, by slice and name."""
    whole = [(None, name, found) for name, found in comparison.metrics.items()]
    places = [each for each in whole + _slice_differences(comparison) if each[2].regressed]
    worse = [each for each in places if each[2].verdict == "worse"]
    return ([each for each in worse if each[0] is None] or worse or places[:1])[:_MAX_NAMED]


def sides_in_brief(comparison: Comparison) -> str:
    """The side table as one sentence."""
    table = side_table(comparison)
    facts = [
        f"{heading.removeprefix('>')} {old} to {new}"
        for heading, old, new in zip(table.headings, *table.rows, strict=True)
        if heading in (">failed", ">median latency", ">cost a run")
    ]
    return f"Tasks: {', '.join(facts)}."


def regression_tables(comparison: Comparison, compact: bool) -> Iterator[Table]:
    """A comment has room for one list."""
    for value, name, difference in worst_differences(comparison)[: None if compact else 1]:
        part, title = comparison, f"Worst regressions in {words.name(name)}"
        if value is not None:
            part = comparison.slices[value]
            title += f" where {words.name(comparison.by)} is {words.name(value)}"
        changes = part.regressions(name)[:_MAX_REGRESSIONS]
        title += f" ({len(changes)} of {difference.regressed:,})"
        for width in (40,) if compact else _COMMENT_WIDTHS:
            table = _change_table(title, changes, width, 300 if compact else 2 * width)
            cells = itertools.chain(table.reasons, *table.rows)
            if sum(len(each.encode()) for each in cells) <= _COMMENT_BYTES:
                break
        yield table


def _change_table(title: str, changes: Sequence[Change], width: int, reason_width: int) -> Table:
    """With repetitions, the scores of the two runs shown stand beside the means."""
    repeated = any(len(each.baseline_scores + each.candidate_scores) > 2 for each in changes)
    asked, rows, reasons = Column((each.example.input for each in changes), width), [], []
    for each in changes:
        outputs = [
            each.baseline_error or each.baseline_output,
            each.candidate_error or each.candidate_output,
        ]
        old, new, expected = contrasted(outputs, each.example.output, width)
        scores = [_run_scores(each)] if repeated else []
        moves = (" to ".join(words.scores(*s)) for s in [*scores, (each.baseline, each.candidate)])
        expected = "" if each.example.output is None else expected
        name = words.brief(each.example.id, 20)
        rows.append((name, asked(each.example.input), expected, old, new, *moves))
        reasons.append(reason_beside(new, each.candidate_reason, reason_width))
    numbers = (">these runs", ">mean of repetitions") if repeated else (">score",)
    headings: Sequence[str] = "example", "input", "expected", "baseline", "candidate", *numbers
    if all(each.example.output is None for each in changes):
        headings, *rows = ((*row[:2], *row[3:]) for row in (headings, *rows))
    return Table(headings, rows, title=title, verbatim=True, reasons=reasons, listed=True)


def reason_beside(output: str, reason: str | None, width: int) -> str:
    """An error that stands whole in the output's place is not said twice."""
    line = words.brief(reason or "", width)
    return "" if line == output else line


def amount(metric: str, value: float | None) -> str:
    """A value in the metric's own units."""
    if value is not None and metric in (LATENCY, COST):
        show = words.duration if metric == LATENCY else words.dollars
        return f"-{show(-value)}" if value < 0 else show(abs(value))
    return words.number(value)


def amounts(metric: str, *values: float) -> list[str]:
    """Single scores in the metric's own units, with enough digits to tell them apart."""
    texts = [amount(metric, each) for each in values]
    is_clear = metric in (LATENCY, COST) and len(set(texts)) == len(set(values))
    return texts if is_clear else words.scores(*values)


def _run_scores(change: Change) -> Iterator[float]:
    sides = change.baseline_scores, change.candidate_scores
    for scores, run_id in zip(
        sides, (change.baseline_run_id, change.candidate_run_id), strict=True
    ):
        key = RunKey.parse(run_id)
        assert key
        yield scores[key.repetition - 1] or 0.0


def _listed(phrases: list[str]) -> str:
    shown = phrases[:_MAX_NAMED]
    if more := len(phrases) - len(shown):
        shown.append(f"{more} more did likewise")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _moves(comparison: Comparison, verdict: str) -> list[str]:
    return [_move(*each) for each in comparison.metrics.items() if each[1].verdict == verdict]


def _move(name: str, found: Difference) -> str:
    where = ""
    if hidden := hidden_loss(found):
        found, where = hidden, " on the tasks that both completed"
    subject = "the share of tasks that succeed" if name == SUCCEEDED else words.name(name)
    if (people := labels.deciding(found)) and people.verdict == found.verdict:
        return f"{subject} changed by {change(name, people.difference)} in people's eyes{where}"
    if found.verdict == "worse" and gain(found, found.difference or 0) >= 0:
        return f"{subject} rose on {found.regressed:,} of them{where}"
    verb = "rose" if (found.difference or 0) > 0 else "fell"
    old, new = amount(name, found.baseline), amount(name, found.candidate)
    if old == new:
        old, new = amounts(name, found.baseline or 0, found.candidate or 0)
    return f"{subject} {verb} from {old} to {new}{where}"


def _gap(comparison: Comparison) -> str:
    for role, side in (("candidate", comparison.candidate), ("baseline", comparison.baseline)):
        if not side.finished:
            return f"the {role} is unfinished ({side.status.lower()})"
    if not comparison.paired:
        return nothing_in_common(comparison)
    for name, found in comparison.metrics.items():
        if found.gap:
            return f"{words.name(name)} has no fair test: {GAPS[found.gap]}"
    if comparison.metrics:
        return "the candidate stopped early, before this was settled"
    return "the baseline has no scores"


def _reach(name: str, found: Difference) -> Iterator[str]:
    changed, level = found.improved + found.regressed, found.level or 0
    if found.baseline_n is not None:
        if found.detectable:
            yield f"this many sessions can find a change of about {amount(name, found.detectable)}"
        return
    if found.method == SWAP_TEST and (found.interval or found.difference):
        if found.too_small:
            yield "too few outputs changed to tell"
    elif not changed:
        yield "no example changed"
    elif found.units < found.n and (found.too_few_clusters or least_p(found.units) > level):
        yield too_few_clusters(found)
    elif found.too_small and found.units < found.n:
        yield "the examples that changed are copies or in too few clusters to tell"
    elif found.too_small:
        yield f"only {words.count(changed, 'example')} changed, which is too few to tell"
    if found.detectable:
        reach = words.count(found.n, "example")
        if found.method == MCNEMAR and found.detectable >= 1:
            reach += " cannot be relied on to find a change of any size"
        else:
            reach += f" can find a change of about {amount(name, found.detectable)}"
        if found.examples_needed:
            about = words.examples_needed(found.examples_needed, found.n)
            reach += f"; the observed {change(name, found.difference)} would need about {about}"
        yield reach


def change(metric: str, value: float | None) -> str:
    return f"+{amount(metric, value)}" if value and value > 0 else amount(metric, value)


def _interval(metric: str, found: Difference) -> str:
    ends = found.interval
    return f"[{change(metric, ends[0])}, {change(metric, ends[1])}]" if ends else "–"


def _headings(comparison: Comparison) -> tuple[str, ...]:
    kind = "sequence" if comparison.stopped_early else "interval"
    interval = f">{words.confidence(comparison.alpha)} {kind}"
    last = ">won/lost" if is_paired(comparison) else ">baseline n"
    numbers = (">baseline", ">candidate", ">change", interval, ">adj. p", ">n", last)
    return "metric", "verdict", *numbers


def row(name: str, found: Difference) -> tuple[str, ...]:
    """The cells of a metric, as `metric_table` heads them."""
    too_few = found.verdict == "inconclusive" and found.too_small
    has_moved = found.improved + found.regressed or (found.baseline_n and found.difference)
    verdict: str = "too few to tell" if too_few and has_moved else found.verdict
    verdict = "does not decide" if found.gap == "shares_differ" else verdict
    moved = f"{found.improved:,}/{found.regressed:,}" if is_by_example(found) else "–"
    return (
        words.directed(name, found.direction) + (", by people" if is_by_people(found) else ""),
        Toned(verdict, found.verdict),
        amount(name, found.baseline),
        amount(name, found.candidate),
        change(name, found.difference),
        _interval(name, found),
        words.p_value(found.adjusted_p_value),
        f"{found.n:,}",
        moved if found.baseline_n is None else f"{found.baseline_n:,}",
    )


def is_by_example(found: Difference) -> bool:
    """Whether examples can be said to have won or lost."""
    return found.method not in (SWAP_TEST, labels.BY_PEOPLE) or found.confusion is not None


def is_by_people(found: Difference) -> bool:
    return found.method == labels.BY_PEOPLE


def _slice_differences(comparison: Comparison) -> list[tuple[SliceName | None, str, Difference]]:
    """The worst first. Metrics have units of their own, so they take turns."""

    def badness(found: Difference) -> tuple[bool, float]:
        return found.verdict != "worse", gain(found, found.difference or 0)

    ranked = []
    for name in comparison.metrics:
        parts = comparison.slices.items()
        column = {value: part.metrics[name] for value, part in parts if name in part.metrics}
        for rank, value in enumerate(sorted(column, key=lambda each: badness(column[each]))):
            ranked.append(((column[value].verdict != "worse", rank), (value, name, column[value])))
    return [each for _, each in sorted(ranked, key=lambda each: each[0])]


def _side_cells(side: Side, spent: bool) -> list[str]:
    cells = [f"{side.failed:,}/{side.runs:,}"]
    cells += (amount(LATENCY, each) for each in (side.latency_p50, side.latency_p95))
    if spent:
        usage = side.task_usage
        cost = "unknown" if side.cost_per_run is None else words.dollars(side.cost_per_run)
        if (unpriced := side.unpriced_runs) and unpriced.count < side.runs:
            mean = words.dollars(unpriced.subtotal / (side.runs - unpriced.count))
            cost = f"{mean} without {unpriced.count:,} unpriced"
        tokens = usage.input_tokens, usage.output_tokens
        is_known = any(tokens) or usage.cost == 0
        cells += [*(f"{each:,}" if is_known else "–" for each in tokens), cost]
    return cells
