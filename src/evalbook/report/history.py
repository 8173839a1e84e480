"""The view of a dataset's history."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.history import History, Point
from evalbook.records import ExperimentInfo
from evalbook.report.blocks import Block, Headline, Notes, Table, Toned, Warnings
from evalbook.report.comparison_words import amount, change

_POINTS_SHOWN = 20


def view(found: History, compact: bool) -> Iterator[Block]:
    yield Warnings(warnings(found))
    yield Headline(headline(found))
    shown = found.points[-_POINTS_SHOWN:]
    metrics = list(dict.fromkeys(name for each in shown for name in each.metrics))
    headings = ["commit", "started", "verdict", ">n"]
    for name in metrics:
        headings += [f">{words.name(name)}", ">change"]
    rows = [_row(each, metrics) for each in shown]
    yield Table(headings, rows, lesser=["started"], reasons=[marks(each) for each in shown])
    earlier = len(found.points) - len(shown)
    yield Notes([*notes(found), *words.tallies({"earlier ones are in the JSON.": earlier})])


def label(experiment: ExperimentInfo) -> str:
    """Its commit, with a star for uncommitted changes, or else its id."""
    git = experiment.git
    return f"{git.commit[:7]}{'*' if git.dirty else ''}" if git and git.commit else experiment.id


def headline(found: History) -> Toned:
    newest, name = found.points[-1], words.name(found.name)
    baseline = f"its baseline ({_baseline(found)})"
    if found.worse_since and found.metric:
        moved, metric = _last_worse(found).metrics[found.metric], found.metric
        return Toned(
            f"Worse since {label(found.worse_since)}: {words.name(metric)} of {name} went from "
            f"{amount(metric, moved.baseline)} in {baseline} to {amount(metric, moved.candidate)}, "
            f"on {words.count(moved.n, 'example')}.",
            "worse",
        )
    text = {
        None: f"Nothing to tell yet: the newest {name} is {baseline}.",
        "better": f"Better: the newest {name} is better than {baseline}.",
        "incomplete": f"Incomplete: the newest {name} cannot be held against {baseline}.",
    }.get(
        newest.verdict, f"Inconclusive: the newest {name} is not shown to differ from {baseline}."
    )
    return Toned(text, newest.verdict or "inconclusive")


def warnings(found: History) -> list[str]:
    newest = found.points[-1]
    if changed := newest.changed_evaluators:
        return [
            f"The code of {words.listed(map(repr, changed))} has changed since the baseline. "
            f"Score that again: evalbook evaluate {found.baseline.id} -e FILE.py:EVALUATOR"
        ]
    if newest.verdict == "incomplete":
        return [f"To see what is missing: evalbook compare {_pair(found, newest)}"]
    return []


def notes(found: History) -> Iterator[str]:
    if found.worse_since and found.may_have_begun:
        first, last = label(found.may_have_begun), label(found.worse_since)
        where = f"with {last}" if first == last else f"anywhere from {first} to {last}"
        yield f"The fall may have begun {where}."
        if failing := found.failing_since:
            listed = words.first_few(map(words.name, failing))
            yield f"Failing ever since: {words.count(len(failing), 'example')} ({listed})."
        if (worse := _last_worse(found)) is not found.points[-1]:
            yield f"What ran after {label(worse.experiment)} is too small to show a recovery."
        yield f"To see why: evalbook compare {_pair(found, worse)} --explain"


def marks(point: Point) -> str:
    changed = (f"{words.name(each)} changed" for each in point.changed_evaluators)
    return ", ".join([*(f"@{tag}" for tag in point.experiment.tags), *changed])


def _baseline(found: History) -> str:
    baseline = found.baseline
    return f"@{baseline.tags[0]}" if baseline.tags else label(baseline)


def _last_worse(found: History) -> Point:
    measured = (each for each in reversed(found.points) if found.metric in each.metrics)
    return next(each for each in measured if each.metrics[found.metric or ""].verdict == "worse")


def _pair(found: History, point: Point) -> str:
    return f"{found.baseline.id} {point.experiment.id}"


def _row(point: Point, metrics: list[str]) -> list[str]:
    cells = [
        label(point.experiment),
        f"{point.experiment.created_at:%Y-%m-%d %H:%M}",
        Toned(point.verdict, point.verdict) if point.verdict else "baseline",
        f"{max((each.n for each in point.metrics.values()), default=0):,}",
    ]
    for name in metrics:
        each = point.metrics.get(name)
        mean, moved = (each.candidate, each.difference) if each else (None, None)
        cells += [amount(name, mean), change(name, moved if point.verdict else None)]
    return cells
