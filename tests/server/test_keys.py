"""Making and revoking named keys, and the browser sessions that stand for them."""

import json
import socket

import pytest
from browsing import browser, visiting  # noqa: F401
from fastapi.testclient import TestClient
from servers import behind_tls, make_key, postgres, served  # noqa: F401
from support import correct, double, numbers, outputs, run

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.clock import SECOND, now
from evalbook.server.app import create_app
from evalbook.server.phoenix.shapes import global_id


def site(api_key=None):
    app = create_app(store_of(eb.Client()), api_key)
    return TestClient(app, "http://127.0.0.1", follow_redirects=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_keys_are_made_listed_and_revoked_through_a_server(kind, request, cli, monkeypatch):
    location = request.getfixturevalue("postgres") if kind == "postgres" else "team.db"
    with served(location) as url:
        monkeypatch.setenv("EVALBOOK_URL", url)
        first = cli("keys", "create", "管理者", "--role", "admin")
        assert "asks everyone for a key" in first.stderr
        assert "needs an API key" in cli("keys", "list", code=2).stderr
        monkeypatch.setenv("EVALBOOK_API_KEY", first.stdout.strip())
        old = json.loads(cli("keys", "create", "ci", "--role", "editor", "--json").stdout)
        assert "already" in cli("keys", "create", "CI", "--role", "viewer", code=2).stderr
        assert "Did you mean 'ci'?" in cli("keys", "revoke", "cii", code=2).stderr
        cli("keys", "revoke", "ci")
        new = cli("keys", "create", "ci", "--role", "viewer").stdout.strip()
        listed = json.loads(cli("keys", "list", "--json").stdout)
        assert [(each["name"], each["role"], bool(each["revoked_at"])) for each in listed] == [
            ("ci", "editor", True),
            ("ci", "viewer", False),
            ("管理者", "admin", False),
        ]
        assert listed[0].keys() == {"name", "role", "created_at", "revoked_at"}
        for key, problem in [(old["key"], "refused the API key"), (new, "needs the role admin")]:
            monkeypatch.setenv("EVALBOOK_API_KEY", key)
            assert problem in cli("keys", "list", code=2).stderr
        assert eb.list_datasets() == []


@pytest.mark.parametrize("name", ["", " ci", "a\nb", "a\u202eb", "x" * 65, "\udcff"], ids=ascii)
def test_a_name_must_be_short_and_printable(name, cli, home):
    assert "printable" in cli("keys", "create", name, "--role", "viewer", code=2).stderr
    assert not (home / "store.db").exists()


def test_neither_a_key_nor_a_cookie_is_stored(home):
    key, http = make_key("reader", "viewer"), site()
    cookie = http.post("/sign-in", data={"key": key}).cookies["evalbook"]
    stored = b"".join(path.read_bytes() for path in home.glob("store.db*"))
    assert b"reader" in stored and key.encode() not in stored and cookie.encode() not in stored
    assert site().get("/", headers={"authorization": f"Bearer {cookie}"}).status_code == 401


def test_the_first_key_closes_a_server_for_good_and_the_servers_own_stays_an_admins(cli):
    http = site()
    assert "Sign out" not in http.get("/").text
    make_key("only", "admin")
    assert http.get("/").status_code == 401
    cli("keys", "revoke", "only")
    assert (http.get("/").status_code, site().get("/").status_code) == (401, 401)
    experiment, old = run(numbers(1), double), site("sesame")  # The store itself needs no key.
    old.post("/sign-in", data={"key": "sesame"})
    assert old.delete(f"/v1/experiments/{global_id('Experiment', experiment.id)}").is_success
    old.post("/sign-out")
    assert (old.get("/").status_code, eb.list_experiments()) == (401, [])


@pytest.mark.parametrize("end", ["sign out", "revoke", "replace", "expire"])
def test_a_copy_of_the_cookie_is_useless_once_the_session_has_ended(end, cli, monkeypatch):
    key, http, other = make_key("reader", "viewer"), site(), site()
    other.post("/sign-in", data={"key": key})
    cookie = {"cookie": f"evalbook={http.post('/sign-in', data={'key': key}).cookies['evalbook']}"}
    assert site().get("/", headers=cookie).status_code == 200
    assert http.post("/sign-out", headers={"sec-fetch-site": "cross-site"}).status_code == 403
    if end == "sign out":
        http.post("/sign-out")
    elif end == "expire":
        later = now() + 31 * 24 * 3600 * SECOND
        monkeypatch.setattr("evalbook.store.sql.keys.now", lambda: later)
    else:
        cli("keys", "revoke", "reader")
        assert http.post("/sign-in", data={"key": key}).status_code == 403
    if end == "replace":
        make_key("reader", "viewer")
    assert http.get("/", headers=cookie).status_code == 401
    assert other.get("/").status_code == (200 if end == "sign out" else 401)


def test_a_named_key_lets_a_server_listen_widely_but_cannot_be_its_own_key(cli, monkeypatch):
    def refuse(address, **options):
        raise OSError(f"tried {address[0]}")

    monkeypatch.setattr(socket, "create_server", refuse)
    key = make_key("reader", "viewer")
    assert "tried 0.0.0.0" in cli("serve", "--host", "0.0.0.0", code=2).stderr
    monkeypatch.setenv("EVALBOOK_API_KEY", key)
    assert "named keys" in cli("serve", code=2).stderr


def test_a_run_whose_key_is_revoked_stops_and_another_key_resumes_it(home, monkeypatch):
    def task(input):
        if input == 1:
            store_of(eb.Client()).revoke_key("first")
        return 2 * input

    with served(home / "store.db") as url:
        monkeypatch.setenv("EVALBOOK_API_KEY", make_key("first", "editor"))
        with pytest.raises(eb.StoreError, match="refused the API key"):
            run(numbers(3), task, client=url)
        monkeypatch.setenv("EVALBOOK_API_KEY", make_key("second", "editor"))
        resumed = eb.resume_experiment("task", task, client=url, progress=False)
        assert (outputs(resumed), resumed.created_by) == ([0, 2, 4], "first")


def test_running_labelling_and_signing_out_behind_tls(browser, home, cli, monkeypatch):  # noqa: F811
    key = make_key("<b>Zoë</b>", "labeller")
    with served(home / "store.db") as plain, behind_tls(plain) as (url, certificate):
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setenv("EVALBOOK_API_KEY", make_key("ci", "editor"))
        experiment = run(numbers(3), double, [correct], client=url)
        with visiting(browser, url, ignore_https_errors=True) as page:

            def sign_in():
                page.get_by_label("API key").fill(key)
                page.get_by_role("button", name="Sign in").click()
                page.get_by_text("<b>Zoë</b> · labeller").wait_for()

            page.goto(f"/experiments/{experiment.id}/labels")
            sign_in()
            (cookie,) = page.context.cookies()
            assert cookie["secure"] and cookie["httpOnly"]
            page.locator("[name=choice]").first.click()
            page.get_by_text("Sample 2 of 3").wait_for()
            page.get_by_role("button", name="Sign out").click()
            page.wait_for_url("**/sign-in")
            assert page.context.cookies() == []
            sign_in()
            cli("keys", "revoke", "<b>Zoë</b>")
            page.reload()
            assert page.url.startswith(f"{url}/sign-in")
        assert [each.kind for each in experiment.evaluation_runs].count("HUMAN") == 1
