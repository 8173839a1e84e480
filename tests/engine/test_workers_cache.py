"""Workers use the cache through the driver."""

import asyncio
import os
import pickle
import signal
import sqlite3
import time
from contextlib import closing

import openai
import pytest
from servers import PASSWORD, postgres  # noqa: F401
from support import numbers, outputs, run, wait_until

import evalbook as eb
from evalbook.engine.workers.dask import DaskPool
from evalbook.engine.workers.remote import Link


@pytest.fixture(params=["processes", "dask"])
def far(request):
    """Two workers of one thread each."""
    executor = request.getfixturevalue("cluster") if request.param == "dask" else "processes=2"
    return {"executor": executor, "concurrency": 2, "progress": False}


@pytest.fixture
def asking(model):
    url = f"{model.url}/v1"

    def ask(text, client=openai.OpenAI, **options):
        llm, messages = eb.cached(client(base_url=url, api_key="k")), [{"content": text}]
        return llm.chat.completions.create(model="m", messages=messages, **options)

    return ask


def test_workers_need_no_store_and_get_no_password(postgres, cluster, asking, log, monkeypatch):  # noqa: F811
    sent, load, give = [], DaskPool.load, Link.give
    monkeypatch.setattr(DaskPool, "load", lambda pool, data: sent.append(data) or load(pool, data))
    monkeypatch.setattr(Link, "give", lambda *given: sent.append(given[1]) or give(*given))
    dataset = eb.create_dataset("d", numbers(1), client=postgres)

    def task(input):
        return asking(dataset.name).id

    runs = [run(dataset, task, executor=cluster, logger=log) for _ in "12"]
    assert [each.summary().cached_calls for each in runs] == [0, 1]
    assert not [each for each in log.warnings if "cache" in each]
    assert b"postgresql://" in pickle.dumps(sent)
    assert PASSWORD.encode() not in pickle.dumps(sent)


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_workers_that_ask_at_once_share_one_call(far, model, asking, home, kind):
    respond = model.respond
    model.respond = lambda body: time.sleep(0.5) or respond(body)

    def meet():
        (home / f"worker {os.getpid()}").touch()
        while len(list(home.glob("worker *"))) < 2:
            time.sleep(0.01)

    async def task(input, style):
        meet()
        if kind == "sync":
            return (await asyncio.to_thread(asking, "same")).choices[0].message.content
        return (await asking("same", openai.AsyncOpenAI)).choices[0].message.content

    found = eb.sweep(numbers(1), task, grid={"style": ["a", "b"]}, **far)
    first, second = map(outputs, found.experiments)
    assert (len(model.requests), first, first[0] is None) == (1, second, False)


def test_a_sync_call_may_block_the_workers_loop(far, asking):
    async def task(input):
        return asking(str(input)).id

    assert [run(numbers(2), task, **far).summary().cached_calls for _ in "12"] == [0, 2]


@pytest.mark.parametrize("fault", ["failure", "death"])
def test_what_a_worker_held_is_free_once_its_call_is_lost(far, home, fault, monkeypatch):
    monkeypatch.setattr("evalbook.caching.calls._LONGEST_WAIT_SECONDS", 10_000)

    def first_time():
        try:
            os.mkdir(home / "tried")  # noqa: PTH102
        except FileExistsError:
            return "made"
        time.sleep(0.5)
        if fault == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError

    shared = eb.cached(first_time, key=1)
    found = eb.sweep(numbers(1), lambda input, n: shared(), grid={"n": [0, 1]}, retries=1, **far)
    assert list(map(outputs, found.experiments)) == [["made"]] * 2
    if far["executor"] != "processes=2":
        wait_until(lambda: len(far["executor"].nthreads()) == 2)


def test_a_broken_cache_costs_a_worker_a_call_and_a_warning(far, asking, home, log):
    run(numbers(1), abs)
    with closing(sqlite3.connect(home / "store.db")) as store, store:
        store.execute("DROP TABLE cache")
    assert run(numbers(1), lambda input: asking("a").id, logger=log, **far).summary().failed == 0
    assert log.warnings[-1].startswith("The cache cannot be read, so calls are paid for.")
