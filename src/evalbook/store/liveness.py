"""Tells an experiment that is running from one whose process has died."""

import contextlib
import os
import secrets
import socket
from dataclasses import replace
from pathlib import Path

import psutil

from evalbook.records import ExperimentStatus
from evalbook.rows.clock import SECOND, now
from evalbook.rows.experiments import ExperimentRecord, Owner

HEARTBEAT_SECONDS = 5
MAX_SILENCE_SECONDS = 30

_held_tokens: set[str] = set()


def new_owner() -> Owner:
    """This process as an owner, until `release`."""
    owner = Owner(secrets.token_hex(8), _machine(), os.getpid(), psutil.Process().create_time())
    _held_tokens.add(owner.token)
    return owner


def release(owner: Owner) -> None:
    _held_tokens.discard(owner.token)


def status_of(record: ExperimentRecord) -> ExperimentStatus:
    if record.status == ExperimentStatus.RUNNING and not is_alive(
        record.owner, record.heartbeat_at
    ):
        return ExperimentStatus.INTERRUPTED
    return record.status


def is_silent(record: ExperimentRecord) -> bool:
    """Whether its owner is taken for dead only for want of a heartbeat."""
    return bool(record.owner) and status_of(record) != status_of(
        replace(record, heartbeat_at=now())
    )


def is_alive(owner: Owner | None, heartbeat_at: int) -> bool:
    if owner and owner.machine == _machine():
        if owner.pid == os.getpid():
            return owner.token in _held_tokens
        if not _process_exists(owner):
            return False
    return now() - heartbeat_at < MAX_SILENCE_SECONDS * SECOND


def _process_exists(owner: Owner) -> bool:
    try:
        process = psutil.Process(owner.pid)
        # The start time is derived from the boot time, which moves as the clock is adjusted.
        same = abs(process.create_time() - owner.started) < 2
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _machine() -> str:
    """Names the space in which a pid means something. Containers may share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)
