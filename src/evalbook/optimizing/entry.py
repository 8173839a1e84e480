"""The experiment that stands for a search, and keeps what the search would otherwise lose."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from evalbook.engine.plans import Plan
from evalbook.errors import StoreError
from evalbook.records import ExperimentStatus
from evalbook.rows.experiments import ExperimentRecord, Search
from evalbook.rows.results import Batch
from evalbook.store import liveness
from evalbook.store.paging import judgement_pages
from evalbook.store.protocol import Store
from evalbook.values import Json, decode, encode


class Entry:
    def __init__(self, store: Store, record: ExperimentRecord) -> None:
        self.store, self.record = store, record
        pages = judgement_pages(store, record.id)
        self.notes = {key: decode(text) for page in pages for key, text in page.items()}

    @classmethod
    def new(cls, plan: Plan) -> Self:
        plan.precheck()  # An evaluator may refuse a held-out example, which would show only last.
        record = replace(plan.record, status=ExperimentStatus.INTERRUPTED)
        return cls(plan.store, replace(record, created_by=plan.store.add_experiment(record)))

    @property
    def search(self) -> Search:
        assert self.record.search
        return self.record.search

    def note(self, key: str, value: Json) -> None:
        self.store.put_judgements(self.record.id, {key: encode(value)})
        self.notes[key] = value

    def update(self, **changes: Any) -> None:
        """Store new values for fields of the search."""
        self.replace(search=replace(self.search, **changes))

    def replace(self, **changes: Any) -> None:
        """Store new values for fields of the record."""
        owner, changed = self.record.owner, replace(self.record, **changes)
        if not self.store.replace_experiment(changed, owner.token if owner else None):
            raise StoreError(f"{changed.name!r} was deleted, or another process has taken it over.")
        self.record = changed

    def settle(self, use: int) -> None:
        """Fix the choice before the held-out examples are run, unless nothing was found."""
        if best := self.search.best:
            params = self.search.candidates[best].params
            self.replace(params=params, search=replace(self.search, use=use))
        else:
            self.replace(status=ExperimentStatus.STOPPED, stop_reason="search")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Own the experiment, so that it shows as running and no other process resumes it."""
        owner, ended = liveness.new_owner(), threading.Event()

        def beat() -> None:
            while not ended.wait(liveness.HEARTBEAT_SECONDS):
                with contextlib.suppress(StoreError):  # The search's next write will tell.
                    self.store.write([Batch(self.record.id, owner.token)])

        with contextlib.ExitStack() as stack:
            stack.callback(liveness.release, owner)
            search = replace(self.search, ending=None)
            self.replace(
                status=ExperimentStatus.RUNNING, stop_reason=None, owner=owner, search=search
            )
            stack.callback(self.replace, status=ExperimentStatus.INTERRUPTED, owner=None)
            stack.callback(ended.set)
            threading.Thread(target=beat, name="evalbook-search", daemon=True).start()
            yield
