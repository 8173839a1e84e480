"""Copies an OpenAI or Anthropic client, with the cache between it and its own HTTP client."""

import functools
import inspect
import sys
import time
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from types import ModuleType
from typing import Any

from evalbook.caching.draws import CALLER, finish
from evalbook.caching.exchanges import Exchange
from evalbook.caching.replies import Reply, true_status
from evalbook.jsonable import Json

_SDKS = ("openai", "anthropic")
_HTTP_LIBRARIES = ("httpx", "httpx2")
# The body is passed on decoded.
_OF_THE_ENCODING = ("content-encoding", "content-length", "transfer-encoding")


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

    def _replayed(self, request: Any, reply: Reply) -> Any:
        headers, content = {"content-type": reply.content_type}, reply.text.encode()
        response = self.library.Response(200, headers=headers, content=content, request=request)
        response.elapsed = timedelta()
        return response

    def _relayed(self, response: Any, kind: Any, exchange: Exchange, since: float) -> Any:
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
        exchange, since = Exchange.of(request, self._key, blocks=True), time.monotonic()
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
        exchange, since = Exchange.of(request, self._key, blocks=False), time.monotonic()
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

    def __init__(self, response: Any, exchange: Exchange) -> None:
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
