"""A Dask worker is never sent the store's password."""

import os
import pickle

import openai
import pytest
from clusters import local_cluster
from servers import PASSWORD, postgres  # noqa: F401
from support import numbers, run

import evalbook as eb
from evalbook.engine.workers.dask import DaskPool
from evalbook.engine.workers.remote import Link


@pytest.mark.slow
def test_a_worker_takes_the_password_from_its_environment(postgres, model, log, monkeypatch):  # noqa: F811
    sent, load, give = [], DaskPool.load, Link.give
    monkeypatch.setattr(DaskPool, "load", lambda pool, data: sent.append(data) or load(pool, data))
    monkeypatch.setattr(Link, "give", lambda link, order: sent.append(order) or give(link, order))
    dataset = eb.create_dataset("d", numbers(1), client=postgres)

    def task(input):
        messages = [{"role": "user", "content": dataset.name}]
        return eb.cached(openai.OpenAI()).chat.completions.create(model="m", messages=messages).id

    with local_cluster(1) as cluster:
        assert run(dataset, task, executor=cluster, logger=log).summary().failed == 0
        assert log.warnings[-1].endswith("set EVALBOOK_URL or PGPASSWORD on each.")
        cluster.run(lambda: os.environ.update(EVALBOOK_URL=postgres))
        runs = [run(dataset, task, executor=cluster) for _ in "12"]
    assert [each.summary().cached_calls for each in runs] == [0, 1]
    assert b"postgresql://" in pickle.dumps(sent)
    assert PASSWORD.encode() not in pickle.dumps(sent)
