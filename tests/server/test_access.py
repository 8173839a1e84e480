"""Who gets in, and how much they may send."""

import gzip
import socket
import zlib

import httpx
import pytest
from fastapi import Request, Response
from fastapi.testclient import TestClient
from servers import served
from support import double, numbers, outputs, run

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.server import limits
from evalbook.server.app import create_app

KEY = "a-long-secret"


def visitor(key=None):
    """Calls the app in this process, so no request leaves it whatever its headers say."""
    app = create_app(store_of(eb.Client()), key)

    @app.api_route("/echo", methods=["GET", "POST"])
    async def echo(request: Request):
        return Response(await request.body())

    @app.post("/key")
    def sign_in(key: str, request: Request, response: Response):
        return app.state.access.sign_in(request, response, key)

    app.state.access.sign_in_path = "/key"
    return TestClient(app, "http://127.0.0.1:6160", follow_redirects=False)


@pytest.mark.slow
def test_the_client_sends_the_key_and_never_shows_it(monkeypatch):
    with served("team.db", KEY) as url:
        for key, problem in [("", "needs an API key"), ("wrong-1", "refused"), ("x\ny-1", "ASCII")]:
            monkeypatch.setenv("EVALBOOK_API_KEY", key)
            with pytest.raises(eb.EvalbookError, match=problem) as refusal:
                eb.list_datasets(client=url)
            assert "wrong-1" not in str(refusal.value) and "y-1" not in str(refusal.value)
        monkeypatch.setenv("EVALBOOK_API_KEY", KEY)
        assert outputs(run(numbers(2), double, client=url)) == [0, 2]


def test_every_route_but_health_needs_the_key():
    http = visitor(KEY)
    assert http.get("/healthz").status_code == 200
    for path in ("/", "/v1/datasets", "/v1/traces", "/rpc/calls/datasets", "/healthz/x"):
        assert (http.get(path).status_code, http.post(path).status_code) == (401, 401)
    for offered, status in [(f"bearer {KEY}", 200), (f"Basic {KEY}", 401), (b"Bearer \xe9", 401)]:
        headers = {"authorization": offered, "host": "team.example"}
        assert http.post("/echo", headers=headers).status_code == status


def test_a_browser_gives_the_key_once_and_other_sites_cannot_use_its_cookie():
    http = visitor(KEY)
    asked = http.get("/echo?a=1", headers={"accept": "text/html"})
    assert asked.headers["location"] == "/key?next=%2Fecho%3Fa%3D1"
    assert "set-cookie" not in http.post("/key?key=wrong").headers
    cookie = http.post(f"/key?key={KEY}").headers["set-cookie"]
    assert "HttpOnly" in cookie and KEY not in cookie
    assert http.post("/echo", headers={"sec-fetch-site": "same-origin"}).status_code == 200
    assert http.post("/echo", headers={"sec-fetch-site": "same-site"}).status_code == 403


def test_without_a_key_foreign_hosts_and_cross_site_writes_are_refused():
    http = visitor()
    for method, headers, status in [
        ("GET", {"host": "localhost:6160"}, 200),
        ("GET", {"host": "[::1]:6160"}, 200),
        ("GET", {"host": "other.example:6160"}, 403),
        ("GET", {"host": "127.0.0.1.other.example"}, 403),
        ("GET", {"sec-fetch-site": "cross-site"}, 200),
        ("POST", {"origin": "http://127.0.0.1:6160"}, 200),
        ("POST", {"origin": "http://127.0.0.1:8000"}, 403),
        ("POST", {"origin": "null"}, 403),
        ("POST", {"sec-fetch-site": "cross-site"}, 403),
    ]:
        assert http.request(method, "/echo", headers=headers).status_code == status, headers
    assert {http.get(path).status_code for path in ("/docs", "/redoc", "/openapi.json")} == {404}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "team.example"])
def test_other_addresses_are_refused_without_a_key(host, cli, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("tried to listen"))
    assert "EVALBOOK_API_KEY" in cli("serve", "--host", host, code=2).output


def test_routes_get_a_decompressed_body_within_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    http, body = visitor(), b"x" * 1000
    for encoding, pack in [
        ("identity", bytes),
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
    ]:
        headers = {"content-encoding": encoding}
        assert http.post("/echo", content=pack(body), headers=headers).content == body
        assert http.post("/echo", content=pack(body + b"x"), headers=headers).status_code == 413
    for encoding, content, status in [
        ("gzip", b"plain", 400),
        ("gzip", gzip.compress(body)[:-4], 400),
        ("br", b"x", 415),
    ]:
        headers = {"content-encoding": encoding}
        assert http.post("/echo", content=content, headers=headers).status_code == status


def test_a_chunked_body_is_held_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 1000)
    with served("team.db") as url:
        sent = [httpx.post(f"{url}/nowhere", content=iter([b"x" * 500] * n)) for n in (2, 3)]
    assert [response.status_code for response in sent] == [404, 413]


def test_json_is_parsed_within_the_nesting_limit():
    assert limits.parse_json("[" * 256 + "]" * 256)
    for text in ("[" * 257 + "]" * 257, '{"a":' * 50_000, "NaN", b"\xff", "9" * 5000):
        with pytest.raises(eb.DataError):
            limits.parse_json(text)
