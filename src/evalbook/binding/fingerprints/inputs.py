"""Notices the files and environment variables that a call reads."""

# pathlib would drop the "./" and the last "/" that these names are told by.
# ruff: noqa: PTH100, PTH109, PTH111, PTH112, PTH113, PTH116, PTH117, PTH119, PTH123, PTH208

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, Literal

from evalbook.binding.fingerprints.objects import (
    OWN_FOLDER,
    is_installed_file,
    is_standard_file,
    is_users_file,
)
from evalbook.binding.fingerprints.parts import (
    LOCAL,
    UNSEEN,
    Part,
    Parts,
    hash_of,
    is_credential_variable,
    without_credentials,
)

ABSENT = hash_of("absent")
_KINDS = ("file", "variable")

_CALLING_FILES = tuple(
    OWN_FOLDER + each for each in ("engine/", "binding/signature", "caching/fun")
)
_LOADS_CODE = re.compile(r"importlib\._bootstrap|zipimport|(linecache|tokenize|tempfile)\.py$")
_OF_THE_MACHINE = ("/proc/", "/sys/", "/dev/")
_ATTACHMENT_FOLDER = "/evalbook-attachments-"
_OF_LIBRARIES = ("/etc/", "/usr/", f"{sys.base_prefix}/", os.path.expanduser("~/."))
_OF_THE_SESSION = re.compile(
    r"_|SHLVL|(OLD)?PWD|PATH|HOME|COLUMNS|LINES|TERM\w*|(SSH|TMUX|XDG|PYTEST|OTEL|EVALBOOK)_\w+"
    r"|\w+_(PROXY|proxy)|SSL_CERT_\w+"
)
_KEY_FILE = re.compile(r"(\w*api.?key|token|credentials|netrc)(\.txt)?|.*\.(pem|key)", re.I)
_SETTLED_NANOSECONDS = 100_000_000
"""A file that was changed so lately may be changed again under the same time."""


class Watch:
    """What one call has read: a file as `./prompt.txt`, a variable as `$MODEL`."""

    __slots__ = ("_began", "_outer", "found", "is_open", "written")

    def __init__(self, *, is_nested: bool = False) -> None:
        self.found: Parts = {}
        self.written: set[str] = set()
        self.is_open, self._began = True, time.time()
        self._outer = WATCH.get() if is_nested else None

    def hear_threads(self) -> None:
        """Take what the user's code reads on threads that belong to no call."""
        _listening.add(self)

    def close(self) -> None:
        self.is_open = False
        _listening.discard(self)

    def steady(self) -> Parts:
        """What was read, with what the call itself went on to change set apart as a memo."""
        return {
            name: as_memo(part) if name in self.written and part != present(name) else part
            for name, part in list(self.found.items())
        }

    def add(self, name: str, part: str, changed_at: float = 0) -> None:
        is_own = name in self.written or self._began <= changed_at <= time.time()
        if not is_own:
            self.found.setdefault(name, part)
        if self._outer:
            self._outer.add(name, part, changed_at)

    def add_written(self, name: str) -> None:
        self.written.add(name)
        if self._outer:
            self._outer.add_written(name)


WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)
_listening: set[Watch] = set()

# No context variable: the hook can run in a garbage collection that interrupts the setting of
# another, and on Python 3.11 to set one there corrupts memory.
_this_thread = threading.local()


@functools.cache
def start_watching() -> None:
    """Python reports files to a hook, and has none for variables. Both only listen."""
    sys.addaudithook(_audit)
    os.environ.__class__ = _Environment


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    was_paused, _this_thread.is_paused = getattr(_this_thread, "is_paused", False), True
    try:
        yield
    finally:
        _this_thread.is_paused = was_paused


def gather(known: Parts, found: Parts) -> None:
    """Add a call's inputs to those of earlier calls. Each stays as it was first read."""
    for name, part in found.items():
        if part == UNSEEN or part.startswith("memo") or name not in known:
            known[name] = part


def gather_from_worker(known: Parts, found: Parts) -> None:
    """What is not the same on this machine cannot be checked on it later."""
    new = {name: part for name, part in found.items() if known.get(name) not in (part, UNSEEN)}
    differ = (n for n, part in new.items() if part.startswith(_KINDS) and part != present(n))
    gather(known, new | {name: UNSEEN for name in differ if name not in known})


def as_memo(part: str) -> str:
    return f"memo {LOCAL} {Part.of(part).exact}"


def is_input(name: str) -> bool:
    return name.startswith(("$", "./")) or os.path.isabs(name)


def file_name(path: Any) -> str:
    """A relative path stays so, and then means the same in another copy of the project."""
    text = os.path.normpath(os.fsdecode(path)).encode(errors="backslashreplace").decode()
    return text if os.path.isabs(text) else f"./{text}"


def present(name: str) -> str:
    """The part that a call would now find under that name."""
    with unwatched():
        if name.startswith("$"):
            return _variable(name[1:], os.environ.get(name[1:]))
        try:
            digest = _listing(name) if name.endswith("/") else _contents(name)
        except (FileNotFoundError, NotADirectoryError):
            digest = ABSENT
        except (OSError, ValueError):
            return UNSEEN
        return f"file {LOCAL if name.endswith('/') else digest} {digest}"


def was_made_since(name: str, part: str, moment: float) -> bool:
    """Whether a file was written after that moment, and only then read."""
    return os.path.isfile(name) and os.stat(name).st_ctime > moment and present(name) == part


def _variable(name: str, value: str | None) -> str:
    digest = ABSENT if value is None else hash_of(f"'{without_credentials(name, value)}")
    return f"variable {LOCAL} {digest}"


def _listing(folder: str) -> str:
    return hash_of(ascii(sorted(set(os.listdir(folder)) - {"__pycache__", ".evalbook"})))


def _contents(path: str) -> str:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError("Reading a pipe would take what it holds.")
    version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
    digest = _remembered(path, version) if is_settled else _hash_file(path, version)
    log = f"{path}-wal"  # SQLite's latest changes.
    return (
        hash_of(digest + _contents(log)) if os.path.isfile(log) and os.stat(log).st_size else digest
    )


def _hash_file(path: str, version: object) -> str:
    with open(path, "rb") as file:
        if re.search(r"(^|\.)env(\.\w+)?$", os.path.basename(path)):
            lines = (line.decode(errors="replace").partition("=") for line in file)
            kept = (each for each in lines if not _is_key_line(each[0], each[2]))
            return hash_of(ascii(list(kept)))
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


_remembered = functools.lru_cache(maxsize=20_000)(_hash_file)


def _is_key_line(name: str, value: str) -> bool:
    return is_credential_variable(name.strip(), value.strip().strip("\"'"))


def _reader(frame: FrameType | None) -> Literal["user", "library"] | None:
    """Whose code reads, behind the standard library. `None` if it is Python's or our own doing."""
    is_direct = True
    while frame:
        filename = frame.f_code.co_filename
        if filename.startswith(OWN_FOLDER):
            return "library" if filename.startswith(_CALLING_FILES) else None
        if is_users_file(filename):
            return "user" if is_direct else "library"
        if not is_standard_file(filename):
            is_direct = False
        elif _LOADS_CODE.search(filename):
            return None
        frame = frame.f_back
    return "library" if WATCH.get() else None


def _watches() -> list[Watch]:
    if getattr(_this_thread, "is_paused", False):
        return []
    if watch := WATCH.get():
        return [watch] if watch.is_open else []
    return [] if threading.current_thread() is threading.main_thread() else list(_listening)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HEARD and (watches := _watches()):
        with contextlib.suppress(Exception), unwatched():  # An error here would fail the event.
            if reader := _reader(sys._getframe(1)):
                _HEARD[event](watches, reader == "user", *arguments)


def _opened(watches: list[Watch], by_user: bool, path: Any, mode: object, flags: int) -> None:
    name = file_name(path)  # It raises for a descriptor, whose file was heard of when opened.
    if flags & os.O_ACCMODE != os.O_WRONLY and not flags & (os.O_TRUNC | os.O_EXCL):
        _read(watches, by_user, name)
    if flags & os.O_ACCMODE != os.O_RDONLY:
        for watch in watches:
            watch.add_written(name)


def _read(watches: list[Watch], by_user: bool, name: str) -> None:
    path = os.path.abspath(name)
    is_foreign = path.startswith(_OF_LIBRARIES) and not path.startswith(f"{os.getcwd()}/")
    if path.startswith(_OF_THE_MACHINE) or (os.path.isdir(name) and not name.endswith("/")):
        return
    if _ATTACHMENT_FOLDER in path:  # An attachment counts by its digest, where it is held.
        return
    if not by_user and (is_foreign or is_installed_file(path) or path.startswith(OWN_FOLDER)):
        return
    if _KEY_FILE.fullmatch(os.path.basename(name).lstrip(".")):
        return
    changed_at = os.stat(name).st_ctime if os.path.isfile(name) else 0
    part = present(name)
    for watch in watches:
        watch.add(name, part, changed_at)


def _listed(watches: list[Watch], by_user: bool, path: Any) -> None:
    _read(watches, by_user, f"{file_name(path or '.')}/")


def _connected(watches: list[Watch], by_user: bool, database: Any) -> None:
    path = os.fsdecode(database).removeprefix("file:").partition("?")[0]
    if path not in ("", ":memory:"):
        _opened(watches, by_user, path, None, os.O_RDWR)


def _started(watches: list[Watch], by_user: bool, command: Any, *rest: object) -> None:
    if by_user:  # A library's own programs ask about the machine, such as uname.
        program = os.path.basename(os.fsdecode(command).split()[0].partition("=")[0])
        for watch in watches:
            watch.add(f"what the program {program} reads", UNSEEN)


def _set(watches: list[Watch], by_user: bool, name: bytes, value: bytes) -> None:
    for watch in watches:
        watch.add_written(f"${os.fsdecode(name)}")


_HEARD: dict[str, Any] = {
    "open": _opened,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "sqlite3.connect": _connected,
    "subprocess.Popen": _started,
    "os.system": _started,
    "os.putenv": _set,
}


class _Environment(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> Any:
        value = None
        try:
            value = super().__getitem__(name)
        finally:
            if isinstance(name, str) and (watches := _watches()):
                _looked_up(watches, name, value, sys._getframe(1))
        return value


def _looked_up(watches: list[Watch], name: str, value: str | None, frame: Any) -> None:
    is_one_of_all = False
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        is_one_of_all |= frame.f_code.co_name in ("__iter__", "copy")
        frame = frame.f_back
    if is_standard_file(frame.f_code.co_filename) or not (reader := _reader(frame)):
        return
    # A library that goes through them all is looking for a few, such as proxies.
    if (is_one_of_all and reader != "user") or _OF_THE_SESSION.fullmatch(name):
        return
    if not is_credential_variable(name, value or ""):
        for watch in watches:
            watch.add(f"${name}", _variable(name, value))
