"""The store protocol, carried out by an evalbook server."""

import functools
import itertools
import json
import os
import secrets
import tempfile
import urllib.request
from typing import IO, Any, cast

import httpx
import msgspec

from evalbook.attachments import MARK, offer
from evalbook.errors import EvalbookError, StoreError, UsageError, no_room
from evalbook.store import wire
from evalbook.store.paging import in_pages, sending
from evalbook.store.protocol import MAX_BUSY_SECONDS, Outage, Store
from evalbook.store.retrying import Retries
from evalbook.store.wire import KEY_VARIABLE, api_key, is_loopback

_TIMEOUT = httpx.Timeout(MAX_BUSY_SECONDS + 60, connect=5).as_dict()
_TRANSIENT = (wire.UPLOAD_LOST, 429, 502, wire.TRY_AGAIN, 504)
_MARK_IN_REPLY = json.dumps(MARK)[1:-1].encode()
_ERRORS = {status: kind for kind, status in wire.ERRORS.items()}


class RemoteStore:
    """Has each method of `Store`, as a call by `wire`."""

    def __init__(self, url: str) -> None:
        self._address = _read_url(url)
        self._url = url.rstrip("/")
        self._retries = Retries("Check the URL, and that `evalbook serve` is running there.")
        self._transports: dict[int, httpx.HTTPTransport] = {}
        for name, method in wire.METHODS.items():
            setattr(self, name, functools.partial(self._call, method))

    def close(self) -> None:
        if transport := self._transports.pop(os.getpid(), None):
            transport.close()

    def _call(self, method: wire.Method, /, *given: Any, **named: Any) -> Any:
        arguments = method.signature.bind(self, *given, **named)
        arguments.apply_defaults()
        values = arguments.arguments
        # A source can be read only once, and the call may have to be sent again.
        with tempfile.SpooledTemporaryFile(wire.PART_BYTES) as body, sending(self) as sender:
            sender.batches(values.get("batches", ()))
            pages = in_pages(sender.examples(values[method.streamed]) if method.streamed else ())
            for line in itertools.chain(
                [{name: values[name] for name in method.parameters}], pages
            ):
                try:
                    body.write(wire.dumps(line))
                except OSError as error:
                    raise no_room(error) from None
            send = functools.partial(self._send, method, body, body.tell())
            reply = self._retries.call(send)
        if _MARK_IN_REPLY in reply:
            offer(cast(Store, self))
        try:
            return msgspec.convert(json.loads(reply), method.result)
        except ValueError as error:
            raise StoreError(f"The reply of {self._url} cannot be read: {error}.") from None

    def _send(self, method: wire.Method, body: IO[bytes], size: int) -> bytes:
        path = f"{wire.CALLS_PATH}/{method.name}"
        body.seek(0)
        if size <= wire.PART_BYTES:
            return self._post(path, body.read())
        upload = secrets.token_hex(16)
        for offset in range(0, size, wire.PART_BYTES):
            part = body.read(wire.PART_BYTES)
            self._post(f"{wire.UPLOADS_PATH}/{upload}?offset={offset}", part)
        return self._post(f"{path}?upload={upload}", b"")

    def _post(self, path: str, body: bytes) -> bytes:
        headers = {wire.VERSION_HEADER: wire.VERSION, "content-type": "application/json"}
        if key := api_key():
            headers["authorization"] = f"Bearer {key}"
        request = httpx.Request(
            "POST",
            self._url + path,
            headers=headers,
            content=body,
            extensions={"timeout": _TIMEOUT},
        )
        try:
            response = self._transport().handle_request(request)
            try:
                response.read()
            finally:
                response.close()
        except httpx.RequestError as error:
            raise self._unanswered(str(error) or type(error).__name__) from None
        is_ours = wire.VERSION_HEADER in response.headers
        if response.status_code in _TRANSIENT:
            raise self._unanswered(response.text if is_ours else f"HTTP {response.status_code}")
        if not is_ours:
            raise self._rejection(response)
        self._retries.was_reached = True
        if response.status_code == wire.VERSION_DIFFERS:
            raise StoreError(f"The server {self._url} cannot be used. {response.text}")
        if response.is_error:
            raise _ERRORS.get(response.status_code, StoreError)(response.text)
        return response.content

    def _transport(self) -> httpx.HTTPTransport:
        """One for each process, since a forked child must not speak on its parent's sockets.

        An `httpx.Client` would write every request to the application's log.
        """
        if (pid := os.getpid()) not in self._transports:
            host, scheme = self._address.host, self._address.scheme
            is_direct = is_loopback(host) or urllib.request.proxy_bypass(host)
            proxy = None if is_direct else urllib.request.getproxies().get(scheme)
            self._transports[pid] = httpx.HTTPTransport(proxy=proxy)
        return self._transports[pid]

    def _unanswered(self, reason: str) -> Outage:
        """The request may or may not have been carried out."""
        return Outage(f"The server {self._url} does not answer: {reason.rstrip('.')}.")

    def _rejection(self, response: httpx.Response) -> EvalbookError:
        status = response.status_code
        if status == 401:
            problem = "refused the API key" if api_key() else "needs an API key"
            return StoreError(
                f"The server {self._url} {problem}. Set {KEY_VARIABLE} to a valid key."
            )
        fix = {
            403: f"A server without {KEY_VARIABLE} answers only as localhost or 127.0.0.1.",
            413: f"Let the proxy in front of it take bodies of {wire.PART_BYTES >> 20} MiB.",
            500: "The server's own output says more.",
        }.get(status, "Is that the URL of `evalbook serve`, with the right scheme and path?")
        return StoreError(f"{self._url} answered HTTP {status} {response.reason_phrase}. {fix}")


def _read_url(url: str) -> httpx.URL:
    """The messages leave the URL out, since a secret in it is what they are about."""
    if any(mark in url for mark in "@?#"):
        raise UsageError(
            f"A server's URL takes no user, password or query. Put its key in {KEY_VARIABLE}."
        )
    try:
        address = httpx.URL(url)
        if address.host and 0 < (address.port or 80) < 2**16:
            return address
    except (httpx.InvalidURL, UnicodeError):
        pass
    raise UsageError("The server's URL cannot be read. Its form is http://host:port.")
