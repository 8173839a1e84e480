"""Posts a monitor's alarms to a webhook: once when one opens, and once when it closes."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import msgspec

from evalbook import words
from evalbook.analysis.watching import MonitorState
from evalbook.api.client import store_of
from evalbook.api.passes import Monitor
from evalbook.errors import EvalbookError, UsageError
from evalbook.report.monitoring import closing, details, opening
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
    except httpx.InvalidURL:
        is_valid = False
    if not is_valid:
        raise UsageError("--webhook takes an address that starts with https:// or http://.")


def announce(monitor: Monitor, url: str) -> None:
    """Post what has not been posted. While one process does, the others leave it to that one."""
    name = f"webhook:{hash_text(f'{monitor.name} {url}')}"
    row = monitor.stored(name)
    outbox = msgspec.convert(decode(row.document), _Outbox) if row else _Outbox()
    due = [(key, body) for key, body in _events(monitor) if key not in outbox.sent]
    if not due or (outbox.owner and liveness.is_alive(outbox.owner, outbox.heartbeat_at)):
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


def _events(monitor: Monitor) -> Iterator[tuple[str, Json]]:
    project = words.name(monitor.project)
    for number, row in enumerate(MonitorState.read(monitor.stored(monitor.name)).alarms):
        alarm = monitor.alarm(row)
        texts = {"opened": [opening(project, alarm), *details(alarm)]}
        if alarm.closed_at:
            texts["closed"] = [closing(project, alarm)]
        for event, lines in texts.items():
            id = f"{hash_text(monitor.name)}-{number}-{event}"
            facts = {"id": id, "event": event, "project": monitor.project, "alarm": alarm}
            plain = {"text": "\n".join(map(_inert, lines)), "mrkdwn": False, "unfurl_links": False}
            yield id, plain | to_json(facts, "alarm")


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
