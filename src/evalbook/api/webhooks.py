"""Posts a monitor's alarms and outages to a webhook, once at the start and once at the end."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec

from evalbook import words
from evalbook.analysis.monitoring import Alarm
from evalbook.analysis.watching import MonitorState
from evalbook.api.client import store_of
from evalbook.api.passes import Monitor
from evalbook.errors import EvalbookError, UsageError
from evalbook.report.monitoring import closing, details, opening, outage_begun, outage_over
from evalbook.rows.clock import now
from evalbook.rows.datasets import hash_text
from evalbook.rows.experiments import Owner, new_id
from evalbook.rows.traces import StateRow
from evalbook.store import liveness
from evalbook.values import Json, decode, encode, printable, to_json

_TIMEOUT_SECONDS = 10
# Where a chat service would find a mention or a link, even in plain text.
_ACTIVE = re.compile(r"(?<=[@#])(?=\w)|(?<=:)(?=//)|(?<=www)(?=\.)|(?<=\])(?=\()", re.IGNORECASE)
_WORD_JOINER = "\u2060"


class Undelivered(EvalbookError):
    """Its message never has the address, which is a secret."""


@dataclass(frozen=True, slots=True)
class _Outbox:
    """The stored state of one monitor's webhook. A new field needs a default."""

    sent: list[str] = field(default_factory=list)
    owner: Owner | None = None
    heartbeat_at: int = 0


def require_webhook(url: str) -> None:
    import httpx  # It is slow to load, and most passes post nothing.

    try:
        is_valid = httpx.URL(url).scheme in ("http", "https") and bool(httpx.URL(url).host)
    except (httpx.InvalidURL, TypeError):
        is_valid = False
    if not is_valid:
        raise UsageError("A webhook takes an address that starts with https:// or http://.")


def announce(monitor: Monitor, url: str) -> None:
    """Post what has not been posted. While one process does, the others leave it to that one."""
    name = f"webhook:{hash_text(f'{monitor.name} {url}')}"
    row = monitor.stored(name)
    state = MonitorState.read(monitor.stored(monitor.name))
    if row:
        outbox = msgspec.convert(decode(row.document), _Outbox)
    else:  # What is over by now is no news to a new address, or from a new monitor.
        outbox = _Outbox(
            [key for key, body in _alarms(monitor, state) if body["alarm"]["closed_at"]]
        )
    events = [*_alarms(monitor, state), *_outages(monitor, state, outbox.sent)]
    due = [(key, body) for key, body in events if key not in outbox.sent]
    is_taken = outbox.owner and liveness.is_alive(outbox.owner, outbox.heartbeat_at)
    if is_taken or (row and not due):
        return
    token, owner = row.token if row else None, liveness.new_owner()

    def save(holder: Owner | None) -> bool:
        nonlocal token
        document = encode(msgspec.to_builtins(replace(outbox, owner=holder, heartbeat_at=now())))
        new = StateRow(monitor.project, name, new_id(), document)
        if is_saved := store_of(monitor.client).swap_states([new], [token]):
            token = new.token
        return is_saved

    try:
        for key, body in due:
            if not save(owner):
                return
            _post(url, body)
            outbox.sent.append(key)
    finally:
        save(None)
        liveness.release(owner)


def _alarms(monitor: Monitor, state: MonitorState) -> Iterator[tuple[str, Json]]:
    project = words.name(monitor.project)
    for number, alarm in enumerate(map(monitor.alarm, state.alarms)):
        yield _event(monitor, number, "opened", [opening(project, alarm), *details(alarm)], alarm)
        if alarm.closed_at:
            yield _event(monitor, number, "closed", [closing(project, alarm)], alarm)


def _outages(monitor: Monitor, state: MonitorState, sent: list[str]) -> Iterator[tuple[str, Json]]:
    """Only of the last, and its end only to those who heard of its start."""
    project = words.name(monitor.project)
    begun = _event(monitor, state.outages, "outage", [outage_begun(project), *state.outage])
    if state.outage:
        yield begun
    elif begun[0] in sent:
        yield _event(monitor, state.outages, "outage_over", [outage_over(project)])


def _event(
    monitor: Monitor, number: int, event: str, lines: list[str], alarm: Alarm | None = None
) -> tuple[str, Json]:
    id = f"{hash_text(monitor.name)}-{number}-{event}"
    facts = {"id": id, "event": event, "project": monitor.project, "alarm": alarm}
    plain = {"text": "\n".join(map(_inert, lines)), "mrkdwn": False, "unfurl_links": False}
    return id, plain | to_json(facts, "alarm")


def _inert(line: str) -> str:
    return html.escape(_ACTIVE.sub(_WORD_JOINER, " ".join(printable(line).split())), quote=False)


def _post(url: str, body: Json) -> None:
    import httpx

    try:
        headers = {"content-type": "application/json"}
        reply = httpx.post(url, content=encode(body), headers=headers, timeout=_TIMEOUT_SECONDS)
        why = None if reply.is_success else f"answered with status {reply.status_code}"
    except httpx.HTTPError as error:
        why = f"could not be reached ({type(error).__name__})"
    if why:
        raise Undelivered(f"The webhook {why}. The next pass tries again.")
