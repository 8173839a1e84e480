"""The view of a monitor's pass, and an alarm in sentences."""

from collections.abc import Iterator

from evalbook import words
from evalbook.analysis.monitoring import Alarm, MonitoredMetric, Monitoring
from evalbook.analysis.results import SUCCEEDED
from evalbook.records import Usage
from evalbook.report.blocks import Block, Headline, Notes, Table, Toned, Warnings


def view(found: Monitoring, compact: bool) -> Iterator[Block]:
    project = words.name(found.project)
    for alarm in found.alarms:
        yield Headline(Toned(opening(project, alarm), "worse"))
        yield Notes(details(alarm), tight=True)
    if found.outage:
        yield Headline(Toned(outage_begun(project), "incomplete"))
    elif found.status == "unknown":
        yield Headline(
            Toned(f"Unknown: {project} has no alarm, but is not fully seen.", "incomplete")
        )
    elif found.status == "fine":
        yield Headline(f"Fine: no metric of {project} is clearly worse than in the reference.")
    yield Warnings(found.problems)
    alarmed = {alarm.metric for alarm in found.alarms}
    headings = "metric", "alarm", ">reference", ">limit", ">lately", ">sessions", ">reference n"
    rows = [_row(name, each, name in alarmed) for name, each in found.metrics.items()]
    yield Table(headings, rows, lesser=(">reference n",))
    yield Notes([*(closing(project, alarm) for alarm in found.closed), *_notes(found)])


def opening(project: str, alarm: Alarm) -> str:
    verb = "fell" if alarm.current < alarm.reference else "rose"
    old, new = map(words.number, (alarm.reference, alarm.current))
    return (
        f"Alarm: in {project}, {_subject(alarm)} {verb} from {old} to {new}, over "
        f"{words.count(alarm.n, 'session')} since {alarm.since:%F %R} UTC."
    )


def details(alarm: Alarm) -> list[str]:
    where = "; ".join(alarm.findings)
    lines = [f"It fared worst where {where}." if where else "No release or topic stands out."]
    lines += (f"The mix of traffic changed: {each}." for each in alarm.mix_shifts)
    if alarm.to_read:
        lines.append(f"Sessions to read: {', '.join(map(words.name, alarm.to_read))}.")
    return lines


def closing(project: str, alarm: Alarm) -> str:
    return (
        f"Closed: in {project}, {_subject(alarm)} had recovered by {alarm.closed_at:%F %R} UTC, "
        f"from the fall that began at {alarm.since:%F %R} UTC."
    )


def outage_begun(project: str) -> str:
    return f"Outage: traffic of {project} goes unjudged, so a fall could raise no alarm."


def outage_over(project: str) -> str:
    return f"The outage is over: traffic of {project} is judged again."


def _subject(alarm: Alarm) -> str:
    is_success = alarm.metric == SUCCEEDED
    return "the share of requests that succeed" if is_success else words.name(alarm.metric)


def _row(name: str, level: MonitoredMetric, is_alarmed: bool) -> list[str]:
    figures = map(words.number, (level.reference, level.limit, level.current))
    alarm = Toned("open", "worse") if is_alarmed else "none"
    return [words.name(name), alarm, *figures, f"{level.n:,}", f"{level.reference_n:,}"]


def _notes(found: Monitoring) -> Iterator[str]:
    waiting = f", and {found.waiting:,} wait to be idle or scored" if found.waiting else ""
    yield f"This pass counted {words.count(found.new_sessions, 'new session')}{waiting}."
    if found.evaluator_usage != Usage():
        yield f"Evaluators: {words.usage(found.evaluator_usage)}."
    if found.unwatched:
        yield f"Not watched, for want of bounds: {words.listed(map(words.name, found.unwatched))}."
