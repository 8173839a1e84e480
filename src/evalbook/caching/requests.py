"""Which HTTP requests are cached, and what of them decides the answer."""

import re
from typing import Any
from urllib.parse import urlencode

from evalbook.caching.redaction import SECRET_NAME
from evalbook.jsonable import Json, decode

# OpenAI's routes and Anthropic's, then Anthropic's models at Bedrock and at Vertex.
_GENERATES = re.compile(
    r"/(completions|responses|embeddings|images/generations|messages|invoke)$|:\w*[rR]awPredict$"
)
# These say who asks, with what program and over what connection.
_INCIDENTAL_HEADER = re.compile(
    r"accept(-encoding)?|connection|content-(length|type)|host|user-agent|baggage|b3"
    r"|x-(stainless|amz|b3|datadog)-.*|.*(idempotency|trace|request-id|correlation-id).*"
    r"|openai-(organization|project)|anthropic-workspace-id"
)
# It only picks the provider's machine, and OpenAI's Agents SDK makes one up for every run.
_INCIDENTAL_PARAMETERS = ("prompt_cache_key",)


def question_of(request: Any) -> dict[str, Json] | None:
    """`None` for a request that is not cached. Stored keys are made of it."""
    url, is_json = request.url, "json" in request.headers.get("content-type", "")
    if request.method != "POST" or not is_json or not _GENERATES.search(url.path):
        return None
    try:
        body = decode(request.content.decode())
    except (ValueError, RuntimeError):  # The second is for a body that is itself a stream.
        return None
    if not isinstance(body, dict) or _changes_the_provider(url.path, body):
        return None
    query = sorted(each for each in url.params.multi_items() if not SECRET_NAME.search(each[0]))
    return {
        "method": request.method,
        "url": f"{url.scheme}://{url.netloc.decode()}{url.path}?{urlencode(query)}".rstrip("?"),
        "headers": {
            name: value
            for name, value in sorted(request.headers.items())
            if not _INCIDENTAL_HEADER.fullmatch(name) and not SECRET_NAME.search(name)
        },
        # The order of the parameters is the SDK's. Any deeper order reaches the model.
        "body": {name: body[name] for name in sorted(body) if name not in _INCIDENTAL_PARAMETERS},
    }


def _changes_the_provider(path: str, body: dict[str, Json]) -> bool:
    """It adds to a thread or a conversation that the provider keeps, or starts a job there."""
    is_threads = path.endswith("/messages") and "messages" not in body
    return is_threads or bool(body.get("conversation") or body.get("background"))
