"""Copies an OpenAI or Anthropic client, with the cache between it and its own HTTP client."""

import functools
import inspect
import re
import sys
import time
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import urlencode

from evalbook.caching.calls import CALLER, Draws, current_draws, finish
from evalbook.caching.misses import SECRET_NAME
from evalbook.values import Json, decode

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

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
LAST_EVENT = re.compile("|".join(map(re.escape, ("[DONE]", *_LAST_EVENTS))).encode())
_ANSWERS = ("choices", "data", "content", "output")
_BAD_ENDINGS = ("content_filter", "refusal", "error", "schema_enforcement_failed")
_SLOW_DOWN = {"429": 429, "rate_limit_error": 429, "529": 529, "overloaded_error": 529}

_FAULTS_OF_THE_REQUEST = (400, 413, 422)
_LONGEST_EVENT_NAME = 32

_SDKS = ("openai", "anthropic")
_HTTP_LIBRARIES = ("httpx", "httpx2")
# The body is passed on decoded.
_OF_THE_ENCODING = ("content-encoding", "content-length", "transfer-encoding")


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


class StoredResponse(NamedTuple):
    """A stored value: a new field needs a default."""

    content_type: str
    text: str


def whole_reply(content_type: str, body: bytes) -> StoredResponse | None:
    try:
        text = body.decode()
        is_whole = _is_whole_stream if "event-stream" in content_type else _is_whole_document
        return StoredResponse(content_type, text) if is_whole(text) else None
    except (ValueError, AttributeError, TypeError):  # It has no shape that is known here.
        return None


def true_status(body: bytes) -> int:
    """Of an HTTP 200. A gateway that has sent that status puts a rate limit in the body."""
    if b'"error"' not in body:
        return 200
    try:
        reply = decode(body.decode())
        errors = [part.get("error") or {} for part in (reply, *(reply.get("choices") or ()))]
        codes = [str(error.get(name)) for error in errors for name in ("code", "type")]
    except (ValueError, AttributeError, TypeError):
        return 200
    return next((_SLOW_DOWN[code] for code in codes if code in _SLOW_DOWN), 200)


def _is_whole_document(text: str) -> bool:
    reply = decode(text)
    is_over = reply.get("status") not in ("queued", "in_progress")
    return is_over and any(map(reply.get, _ANSWERS)) and not _is_faulty(reply)


def _is_whole_stream(text: str) -> bool:
    payloads = []
    for block in _LINE_BREAK.sub("\n", text).split("\n\n"):
        lines = [line.partition(":") for line in block.split("\n")]
        if any(name == "event" and value.strip() == "error" for name, _, value in lines):
            return False
        if data := "\n".join(value for name, _, value in lines if name == "data").strip():
            payloads.append(data)
    events = [decode(each) for each in payloads if each != "[DONE]"]
    if not events or any(map(_is_faulty, events)):
        return False
    return payloads[-1] == "[DONE]" or any(each.get("type") in _LAST_EVENTS for each in events)


def _is_faulty(reply: Json) -> bool:
    """Of a reply or an event: it holds an error, or a content filter ended it."""
    parts = [reply, *(reply.get("choices") or ())]
    parts += (reply[name] for name in ("response", "delta") if isinstance(reply.get(name), dict))
    for part in parts:
        reason = (part.get("incomplete_details") or {}).get("reason")
        ending = str(part.get("finish_reason") or part.get("stop_reason") or reason)
        has_failed = part.get("type") == "error" or part.get("status") in ("failed", "cancelled")
        if part.get("error") or has_failed or ending.startswith(_BAD_ENDINGS):
            return True
    return False


class CachedExchange:
    def __init__(self, draws: Draws, question: dict[str, Json], blocks: bool) -> None:
        self._draws, self._question = draws, question
        self._draw = draws.begin(question, blocks=blocks)
        self._content_type, self._body = "", bytearray()
        self._is_ending = self._is_over = False
        self._before: list[str] = []

    @classmethod
    def of(cls, request: Any, key: Json, *, blocks: bool) -> "CachedExchange | None":
        """`None` outside a run, and for a request that is not cached."""
        draws = current_draws()
        if draws and (question := question_of(request)):
            return cls(draws, question | {"key": key}, blocks)
        return None

    async def stored(self) -> StoredResponse | None:
        found = await self._draw.find(StoredResponse)
        self._draws.mark_span(found[0] if found else None)
        if found:
            self._draw.settle()
            return found[1]
        # If the provider now fails the run, the entry before this one is not to blame.
        self._before, self._draws.use.last = self._draws.use.last, []
        return None

    def accepts(self, response: Any) -> bool:
        if response.status_code == 200:
            self._content_type = response.headers.get("content-type", "")
            return True
        if response.status_code in _FAULTS_OF_THE_REQUEST:
            self._draws.use.last = self._before
        self.close()
        return False

    async def receive(self, chunk: bytes) -> None:
        """A stream is kept at its last event, since an SDK reads no further."""
        start = max(0, len(self._body) - _LONGEST_EVENT_NAME)
        self._body += chunk
        self._is_ending = self._is_ending or bool(LAST_EVENT.search(self._body, start))
        if self._is_ending and self._body.endswith((b"\n\n", b"\r\n\r\n", b"\r\r")):
            self._is_ending = False
            await self.keep_if_whole()

    async def keep_if_whole(self) -> None:
        if not self._is_over and (reply := whole_reply(self._content_type, bytes(self._body))):
            self._is_over = True
            await self._draw.keep(self._question, reply)
            self._draw.settle()

    def close(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._draw.give_up()


def is_client(value: object) -> bool:
    return bool(_library_of(value, _SDKS) and _library_of(_http_of(value), _HTTP_LIBRARIES))


def is_cached_client(client: object) -> bool:
    return isinstance(_http_of(client), _Caching)


def cached_client(client: Any, key: Json) -> Any:
    http = _http_of(client)
    http = http.inner if isinstance(http, _Caching) else http
    library = _library_of(http, _HTTP_LIBRARIES)
    kind = _AsyncCaching if inspect.iscoroutinefunction(http.send) else _SyncCaching
    return client.copy(http_client=_within(library, kind)(http, key))


def _http_of(client: object) -> Any:
    """Neither SDK has a public name for it, and it alone knows the proxy and the certificates."""
    return getattr(client, "_client", None)


def _library_of(value: object, names: tuple[str, ...]) -> ModuleType | None:
    packages = (cls.__module__.partition(".")[0] for cls in type(value).__mro__)
    return next((sys.modules[each] for each in packages if each in names), None)


@functools.cache
def _within(library: ModuleType, kind: Any) -> Any:
    """The SDKs and their HTTP libraries check types, so each class takes on the library's."""
    return type(kind.__name__, (kind, getattr(library, kind.base)), {"library": library})


class _Caching:
    """An HTTP client that leaves all but the cache to another, and never closes that."""

    library: Any

    def __init__(self, inner: Any, key: Json) -> None:
        settings = {"timeout": inner.timeout, "follow_redirects": inner.follow_redirects}
        # It is never used, and a real transport would load the certificates.
        settings |= {"transport": self.library.MockTransport(None), "trust_env": False}
        super().__init__(**settings)
        self.inner, self._key = inner, key

    def build_request(self, *arguments: Any, **options: Any) -> Any:
        return self.inner.build_request(*arguments, **options)

    def _replayed(self, request: Any, reply: StoredResponse) -> Any:
        headers, content = {"content-type": reply.content_type}, reply.text.encode()
        response = self.library.Response(200, headers=headers, content=content, request=request)
        response.elapsed = timedelta()
        return response

    def _relayed(self, response: Any, kind: Any, exchange: CachedExchange, since: float) -> Any:
        headers = response.headers.copy()
        for name in _OF_THE_ENCODING:
            headers.pop(name, None)
        relayed = self.library.Response(
            response.status_code,
            headers=headers,
            stream=_within(self.library, kind)(response, exchange),
            request=response.request,
            extensions=response.extensions,
        )
        relayed.elapsed = timedelta(seconds=time.monotonic() - since)
        return relayed


class _SyncCaching(_Caching):
    base = "Client"

    def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange, since = CachedExchange.of(request, self._key, blocks=True), time.monotonic()
        if exchange is None:
            return self._ask(request, stream=stream, **options)
        if reply := finish(exchange.stored()):
            return self._replayed(request, reply)
        try:
            response = self._ask(request, stream=stream, **options)
        except BaseException:
            exchange.close()
            raise
        if exchange.accepts(response):
            response = self._relayed(response, _SyncRelay, exchange, since)
            if not stream:
                response.read()
        return response

    def _ask(self, request: Any, **options: Any) -> Any:
        response = self.inner.send(request, **options)
        if _may_hide_a_rate_limit(response):
            response.status_code = true_status(response.read())
        return response


class _AsyncCaching(_Caching):
    base = "AsyncClient"

    async def send(self, request: Any, *, stream: bool = False, **options: Any) -> Any:
        exchange, since = CachedExchange.of(request, self._key, blocks=False), time.monotonic()
        if exchange is None:
            return await self._ask(request, stream=stream, **options)
        try:
            if reply := await exchange.stored():
                return self._replayed(request, reply)
            response = await self._ask(request, stream=stream, **options)
        except BaseException:
            exchange.close()
            raise
        if exchange.accepts(response):
            response = self._relayed(response, _AsyncRelay, exchange, since)
            if not stream:
                await response.aread()
        return response

    async def _ask(self, request: Any, **options: Any) -> Any:
        response = await self.inner.send(request, **options)
        if _may_hide_a_rate_limit(response):
            response.status_code = true_status(await response.aread())
        return response


def _may_hide_a_rate_limit(response: Any) -> bool:
    """Within a run, even with the cache off, the SDK must raise for one to be waited out."""
    is_json = response.headers.get("content-type", "").startswith("application/json")
    is_answer = response.request.method == "POST" and response.status_code == 200
    return is_json and is_answer and CALLER.get() is not None


class _Relay:
    """Passes a body on as it comes, and shows it to the exchange."""

    def __init__(self, response: Any, exchange: CachedExchange) -> None:
        self._response, self._exchange = response, exchange


class _SyncRelay(_Relay):
    base = "SyncByteStream"

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._response.iter_bytes():
                finish(self._exchange.receive(chunk))
                yield chunk
            finish(self._exchange.keep_if_whole())
        finally:
            self._exchange.close()

    def close(self) -> None:
        self._exchange.close()
        self._response.close()


class _AsyncRelay(_Relay):
    base = "AsyncByteStream"

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.aiter_bytes():
                await self._exchange.receive(chunk)
                yield chunk
            await self._exchange.keep_if_whole()
        finally:
            self._exchange.close()

    async def aclose(self) -> None:
        self._exchange.close()
        await self._response.aclose()
