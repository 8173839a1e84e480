"""Makes up a fortnight of a support bot's traffic, in which a release goes wrong."""

import csv
import random
from collections.abc import Iterator
from datetime import timedelta
from importlib import resources

from evalbook.analysis.monitoring import Monitoring
from evalbook.api.client import ClientLike, client_for, store_of
from evalbook.api.monitoring import monitor
from evalbook.api.traces import get_sessions, get_traces, list_projects
from evalbook.rows.clock import SECOND, now
from evalbook.rows.results import SpanRow
from evalbook.store.paging import chunks
from evalbook.values import encode

PROJECT = "demo-shop"

_DAY = 86_400 * SECOND
_SESSIONS_A_DAY = 40
_DAYS, _GOOD_DAYS, _BAD_FROM = 14, 7, 9
_GIVING_UP = "Sorry, I cannot help with that."


def resolved(output: str) -> bool:
    return output != _GIVING_UP


def run_traffic(client: ClientLike) -> Monitoring:
    """Stores the traffic, unless an earlier demo did, and makes one pass of a monitor over it."""
    if PROJECT not in list_projects(client=client):
        for spans in chunks(_spans(now() - _DAYS * _DAY)):
            store_of(client_for(client)).add_spans(spans)
    first = get_traces(PROJECT, client=client)[-1].start_time
    until = first + timedelta(days=_GOOD_DAYS)
    reference = get_sessions(PROJECT, until=until, client=client)
    return monitor(PROJECT, [resolved], reference=reference, progress=False)


def _spans(start: int) -> Iterator[SpanRow]:
    text = (resources.files("evalbook.demo") / "messages.csv").read_text("utf-8")
    messages, rng = list(csv.DictReader(text.splitlines())), random.Random(0)
    for number in range(_DAYS * _SESSIONS_A_DAY):
        message, time = rng.choice(messages), start + number * _DAY // _SESSIONS_A_DAY
        is_new = number >= _BAD_FROM * _SESSIONS_A_DAY
        helps = rng.random() > (0.9 if is_new and message["team"] == "returns" else 0.08)
        reply = f"I have passed that to our {message['team']} team." if helps else _GIVING_UP
        turns = [("Hello.", "Hello. How can I help?")] * (rng.random() < 0.4)
        for turn, (asked, answered) in enumerate([*turns, (message["input"], reply)]):
            began, seconds = time + 40 * turn * SECOND, rng.lognormvariate(0, 0.4)
            has_failed = rng.random() < 0.01
            attributes = {
                "openinference.span.kind": "LLM",
                "session.id": f"chat-{number}",
                "topic": message["team"],
                "llm.model_name": "gpt-4o-mini",
                "llm.token_count.prompt": rng.randrange(300, 600),
                "llm.token_count.completion": rng.randrange(10, 40),
                "input.value": asked,
            } | ({} if has_failed else {"output.value": answered})
            events = []
            if turn == len(turns) and rng.random() < 0.25:
                thumbs = {"name": "thumbs", "score.value": int(helps != (rng.random() < 0.1))}
                fields = {f"gen_ai.evaluation.{key}": value for key, value in thumbs.items()}
                events = [{"name": "gen_ai.evaluation.result", "time": began, "attributes": fields}]
            yield SpanRow(
                trace_id=f"{rng.getrandbits(128):032x}",
                span_id=f"{rng.getrandbits(64):016x}",
                parent_id=None,
                name="answer",
                start_time=began,
                end_time=began + int(seconds * SECOND),
                status="ERROR" if has_failed else "OK",
                status_message="TimeoutError: the model did not answer." if has_failed else None,
                experiment_id=None,
                step=None,
                project=PROJECT,
                attributes=encode(attributes),
                events=encode(events),
                resource=encode({"service.version": "1.5" if is_new else "1.4"}),
            )
