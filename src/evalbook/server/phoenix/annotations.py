"""The routes that take feedback, as annotations of spans, traces and sessions."""

import re
from typing import Literal, TypeAlias, get_args

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from evalbook import words
from evalbook.binding.evaluator import read_kind
from evalbook.errors import DataError, UsageError
from evalbook.rows.clock import now
from evalbook.rows.datasets import hash_text
from evalbook.rows.traces import Feedback
from evalbook.server.limits import parse_json
from evalbook.server.otlp import ProjectName
from evalbook.server.phoenix.backend import MAX_LIMIT, Backend, Shared, data, new_router
from evalbook.tracing.feedback import read_feedback
from evalbook.values import Json, encode, storable

About: TypeAlias = Literal["span", "trace", "session"]

_HEX_DIGITS = {"span": 16, "trace": 32}
_MAX_CAUSES = 20

router = new_router()


def _route(about: About) -> None:
    @router.post(f"/v1/{about}_annotations", name=f"annotate_{about}s")
    async def annotate(request: Request, backend: Shared, project: ProjectName = None) -> Response:
        if "json" not in request.headers.get("content-type", "json").lower():
            raise HTTPException(415, "Send annotations as application/json.")
        return await run_in_threadpool(_annotate, backend, about, await request.body(), project)


for _about in get_args(About):
    _route(_about)


def _annotate(backend: Backend, about: About, body: bytes, project: str | None) -> Response:
    """The valid ones are stored in any case. Sending one again replaces it, so a retry is safe."""
    read: list[Feedback | DataError] = []
    for item in _items(body):
        try:
            read.append(_feedback(about, item, project))
        except (DataError, UsageError) as error:
            read.append(DataError(str(error)))
    with backend.writing() as store:
        problems = store.receive_feedback(read)
    if problems:
        causes = [f"data[{at}]: {problem}" for at, problem in problems.items()][:_MAX_CAUSES]
        stored = f"Stored {len(read) - len(problems):,} of {words.count(len(read), 'annotation')}."
        raise HTTPException(400, "\n".join([stored, *causes]))
    keys = (
        [each.id, each.evaluation.name, each.source] for each in read if isinstance(each, Feedback)
    )
    return data([{"id": hash_text(encode(key))} for key in keys])


def _items(body: bytes) -> list[Json]:
    try:
        parsed = parse_json(body)
    except DataError as error:
        raise HTTPException(400, str(error)) from None
    match parsed:
        case {"data": list(items)} if len(items) <= MAX_LIMIT:
            return items
    raise HTTPException(400, f'Send {{"data": [...]}}, with up to {MAX_LIMIT:,} annotations.')


def _feedback(about: About, item: Json, project: str | None) -> Feedback:
    if not isinstance(item, dict):
        raise DataError("An annotation is an object.")
    id, digits = item.get(f"{about}_id"), _HEX_DIGITS.get(about)
    if (
        not isinstance(id, str)
        or not id
        or (digits and not re.fullmatch(f"(?i)[0-9a-f]{{{digits}}}", id))
    ):
        wanted = f"{digits} hex digits" if digits else "the session's id, as text"
        raise DataError(f"{about}_id takes {wanted}, not {words.brief(repr(id))}.")
    id, result = id.lower() if digits else storable(id), item.get("result")
    if not isinstance(result, dict):
        raise DataError("result takes an object with a score, a label or an explanation.")
    kind = read_kind(item.get("annotator_kind") or "HUMAN")
    result = result | {"metadata": item.get("metadata") or result.get("metadata") or {}}
    row = read_feedback(item.get("name"), kind, result, now())
    # An event that is logged has its span's id as its source too, so one replaces the other.
    identifier = hash_text(encode(item["identifier"])) if item.get("identifier") else ""
    return Feedback(about, id, row, (id if about == "span" else "") + identifier, project)
