"""Commits results in groups, and keeps what the store will not take in a local file."""

import asyncio
import contextlib
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import platformdirs

from evalbook.attachments import Attachment, content_of, digests_in
from evalbook.engine.interrupts import Stop, settle
from evalbook.rows.experiments import ExperimentRecord
from evalbook.rows.results import TASK, Batch, EvaluationRow, RunKey, RunRow, SpanRow, Superseded
from evalbook.store.liveness import HEARTBEAT_SECONDS
from evalbook.store.locations import is_local
from evalbook.store.paging import chunks, run_pages, with_evaluations
from evalbook.store.protocol import RunQuery, Store

_GATHER_SECONDS = 0.03
_LATE_SECONDS = 0.03
_LATE_SECONDS_ELSEWHERE = 0.1
"""Such a commit mostly waits for the other end, and holding tasks back would not hurry it."""
# Past any of these, no task starts until the store has caught up.
_MAX_WAITING_ROWS = 5000
_MAX_WAITING_CHARACTERS = 4_000_000
_MAX_WAITING_SECONDS = 1.0


def unsaved_path(experiment_id: str) -> Path:
    """Not beside the store, whose disk may be what failed."""
    return platformdirs.user_state_path("evalbook", appauthor=False) / f"{experiment_id}.jsonl"


def keep_unsaved(batch: Batch) -> None:
    path = unsaved_path(batch.experiment_id)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with path.open("ab") as file:
        # The line break comes first, in case a kill cut the last line short.
        for digest in digests_in(run.output for run in batch.runs):
            if (content := content_of(digest)).file:  # Otherwise it came from the store.
                file.write(b"\n" + msgspec.json.encode(content.read()))
        file.write(b"\n" + msgspec.json.encode(batch))


def store_unsaved(store: Store, record: ExperimentRecord, token: str) -> int:
    """Store what was kept for this experiment, and return how many runs that adds."""
    path, runs = unsaved_path(record.id), 0
    redone: set[tuple[int, int]] = set()
    with path.open("rb") as file:
        for line in file:
            with contextlib.suppress(msgspec.DecodeError):
                if line.startswith(b'"'):
                    store.put_attachment(msgspec.json.decode(line, type=bytes))
                    continue
                batch = msgspec.json.decode(line, type=Batch)
                batch = _still_wanted(store, record, batch, redone)
                store.write([replace(batch, token=token)])
                runs += len(batch.runs)
    path.unlink()
    return runs


def _still_wanted(
    store: Store, record: ExperimentRecord, batch: Batch, redone: set[tuple[int, int]]
) -> Batch:
    """Without what another machine has made since, and scores of an older revision."""
    traces: dict[RunKey, str] = {run.key: run.trace_id for run in batch.runs}
    scored: dict[tuple[int, int, str], str] = {}
    for ordinals in chunks(
        {row.ordinal for rows in (batch.runs, batch.evaluations) for row in rows}
    ):
        for page in run_pages(store, RunQuery(record.id, ordinals, failed=False)):
            redone.update(r.key[1:] for r in page if traces.get(r.key, r.trace_id) != r.trace_id)
            for run, rows in with_evaluations(store, page):
                scored |= {(*r[1:3], r.evaluator): run.trace_id for r in rows if r.error is None}
    evaluations = [
        row
        for row in batch.evaluations
        if row[1:3] not in redone
        and (*row[1:3], row.evaluator) not in scored
        and row.revision == record.evaluators[row.evaluator].revision
    ]
    runs = [run for run in batch.runs if run.key[1:] not in redone]
    kept = {(*row[1:3], row.evaluator) for row in evaluations} | {(*r[1:3], TASK) for r in runs}
    dropped = {trace_id for key, trace_id in traces.items() if key[1:] in redone}
    done = {(trace_id, key[2]) for key, trace_id in scored.items()}
    return replace(
        batch,
        superseded=[s for s in batch.superseded if (s.ordinal, s.repetition, s.step) in kept],
        runs=runs,
        evaluations=evaluations,
        spans=[
            s for s in batch.spans if s.trace_id not in dropped and (s.trace_id, s.step) not in done
        ],
    )


class Writer:
    def __init__(self, store: Store, experiment_ids: list[str], token: str, stop: Stop) -> None:
        self._store, self._stop = store, stop
        self._experiment_ids, self._token = experiment_ids, token
        self._late = _LATE_SECONDS if is_local(store) else _LATE_SECONDS_ELSEWHERE
        self._batches: dict[str, Batch] = {}
        self._attachments: list[Attachment] = []  # Held until the store has their bytes.
        self._rows = self._characters = 0
        # When the oldest result arrived: in the batch that gathers, and in the one being written.
        self._gathering_since: float | None = None
        self._writing_since: float | None = None
        self._lock = threading.Lock()
        self._wake, self._hurry, self._closing = threading.Event(), threading.Event(), False
        self._waiting: list[asyncio.Future[None]] = []
        self.stored_runs: Counter[str] = Counter()
        self.failure: Exception | None = None
        self._thread = threading.Thread(target=self._serve, name="evalbook-writer", daemon=True)
        self._thread.start()

    def put(
        self,
        experiment_id: str,
        run: RunRow | None = None,
        evaluations: Sequence[EvaluationRow] = (),
        spans: Sequence[SpanRow] = (),
        superseded: Superseded | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> None:
        """Queue rows for one transaction. Never blocks, and is safe from any thread."""
        with self._lock:
            if (batch := self._batches.get(experiment_id)) is None:
                batch = self._batches[experiment_id] = Batch(experiment_id, self._token)
            if run:
                batch.runs.append(run)
                self._attachments += attachments
                self._characters += len(run.output)
            if spans:
                batch.spans += spans
                self._characters += sum(len(span.attributes) for span in spans)
            if superseded:
                batch.superseded.append(superseded)
            batch.evaluations += evaluations
            self._rows += 1 + len(spans)
            if self._gathering_since is None:
                self._gathering_since = time.monotonic()
                self._wake.set()

    def put_span(self, span: SpanRow) -> None:
        assert span.experiment_id
        self.put(span.experiment_id, spans=[span])

    def is_behind(self) -> bool:
        """Whether the next task should wait.

        A commit that is merely late gets a short head start: busy tasks starve this thread of
        the GIL. A store that is slow by nature holds tasks up only at the limits.
        """
        since = self._writing_since or self._gathering_since
        if since is None or self.failure:
            return False
        age = time.monotonic() - since
        return (
            self._late < age < 3 * self._late
            or age > _MAX_WAITING_SECONDS
            or self._rows > _MAX_WAITING_ROWS
            or self._characters > _MAX_WAITING_CHARACTERS
        )

    def committed(self, *, hurry: bool = True) -> "asyncio.Future[None]":
        """Done once all that was put so far is safe. With `hurry`, nothing more is gathered."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        with self._lock:
            self._waiting.append(future)
        if hurry:
            self._hurry.set()
        self._wake.set()
        return future

    async def progress(self) -> None:
        """Wait until the next commit, or a moment if that takes long."""
        await asyncio.wait([self.committed()], timeout=_LATE_SECONDS)

    def close(self) -> None:
        """Store what is left. Blocks."""
        self._closing = True
        self._hurry.set()
        self._wake.set()
        self._thread.join()

    def _serve(self) -> None:
        last, heartbeat_due = False, time.monotonic() + HEARTBEAT_SECONDS
        while not last:
            self._wake.wait(heartbeat_due - time.monotonic())
            if since := self._gathering_since:
                self._hurry.wait(since + _GATHER_SECONDS - time.monotonic())
            self._wake.clear()
            self._hurry.clear()
            last = self._closing
            if is_due := time.monotonic() >= heartbeat_due:
                heartbeat_due = time.monotonic() + HEARTBEAT_SECONDS
            self._commit(self._experiment_ids if is_due else [])

    def _commit(self, due_a_heartbeat: list[str]) -> None:
        with self._lock:
            batches, self._batches = self._batches, {}
            waiting, self._waiting = self._waiting, []
            held, self._attachments = self._attachments, []
            self._writing_since, self._gathering_since = self._gathering_since, None
            self._rows = self._characters = 0
        heartbeats = [Batch(each, self._token) for each in due_a_heartbeat if each not in batches]
        if (batches or heartbeats) and not self.failure:
            try:
                self._store.write([*batches.values(), *heartbeats])
                self.stored_runs.update({id: len(b.runs) for id, b in batches.items() if b.runs})
            except Exception as error:
                self.failure = error
                self._stop.request("error")
        for batch in batches.values() if self.failure else ():
            with contextlib.suppress(OSError):  # The store's failure is the one to report.
                keep_unsaved(batch)
        held.clear()
        self._writing_since = None
        if waiting:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                waiting[0].get_loop().call_soon_threadsafe(settle, *waiting)
