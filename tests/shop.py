"""A made-up shop's traffic, in bulk."""

import itertools
import random
from datetime import timedelta

from sending import NOON, rating, request, turn

from evalbook.api.client import client_for, store_of
from evalbook.store.paging import chunks
from evalbook.tracing.otlp import from_json, read_spans

TOPICS = ("billing", "delivery", "returns")
NUMBERS = itertools.count(1)


def good(output):
    return output == "Done."


def minute(number):
    return NOON + timedelta(minutes=number)


def send(start, count, rate=0.8, *, version="1.4", turns=1, client=None, **how):
    """A session a minute, from `start` minutes after `NOON`. The same `start` draws the same.

    `rate` is the share that go well, or that by topic. `how` may give `topics` to draw from, the
    shares that are `rated` and that `fail`, and more `attributes` as a function of the number.
    """
    rng, spans = random.Random(start), []
    for number in range(start, start + count):
        topic = rng.choice(how.get("topics", TOPICS))
        is_good = rng.random() < (rate.get(topic, 0.8) if isinstance(rate, dict) else rate)
        is_rated, fails = (rng.random() < how.get(each, 0) for each in ("rated", "fail"))
        attributes = {"topic": topic} | how.get("attributes", lambda number: {})(number)
        for place in range(turns):
            reply = None if fails else "Done." if is_good else "No idea."
            options = {"at": 60 * number + place, "error": "Timeout" if fails else None}
            options["events"] = [rating("thumbs", int(is_good))] * (is_rated and not place)
            spans.append(turn(next(NUMBERS), f"s{number}", "Help!", reply, attributes, **options))
    for page in chunks(spans):
        sent = from_json(request(*page, resource={"service.version": version}))
        store_of(client_for(client)).add_spans(read_spans(sent).spans)
