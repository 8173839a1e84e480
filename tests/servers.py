"""Real servers on loopback: PostgreSQL, and evalbook's own."""

import atexit
import functools
import itertools
import os
import select
import shutil
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import missing_program, wait_until

from evalbook.rows.keys import digest_of, new_secret
from evalbook.store.locations import open_store, resolve

PASSWORD = "correct-horse"


@pytest.fixture
def postgres():
    """The URL of an empty database. It holds `PASSWORD`."""
    with postgres_server().database() as url:
        yield url


@contextmanager
def served(location, api_key=None):
    """Serve a store from a thread of this process, and give the server's URL."""
    # Imported here, as is psycopg, since some tests run without the extras.
    from evalbook.server.app import create_app, http_server, listen, url_of

    server = http_server(create_app(open_store(resolve(location)), api_key))
    with listen("127.0.0.1", 0, bool(api_key)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = url_of(listener)
        thread.start()
        wait_until(lambda: server.started or not thread.is_alive())
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def make_key(name, role, location=None):
    secret = new_secret()
    open_store(resolve(location)).add_key(name, role, digest_of(secret))
    return secret


class ServerProcess:
    """`evalbook serve`, which can be killed and started again on its port."""

    def __init__(self, location):
        self._location, self._port = location, "0"

    def start(self):
        command = ["evalbook", "serve", "--port", self._port, "--client", str(self._location)]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command], stdout=pipe, stderr=pipe, text=True
        )
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        self._port = self.url.rpartition(":")[2]

    def stop(self, how=signal.SIGKILL):
        """Returns what it wrote to stderr."""
        self.process.send_signal(how)
        return self.process.communicate(timeout=60)[1]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        if self.process.returncode is None:
            self.stop()


@contextmanager
def behind_tls(url):
    """Gives an https:// URL that leads to `url`, and its certificate. It adds no headers."""
    program = shutil.which("openssl") or missing_program("OpenSSL")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=proxy"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout proxy.key -out proxy.pem"
    subprocess.run([program, *command.split()], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("proxy.pem", "proxy.key")

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                tls.wrap_socket(self.request, server_side=True) as outer,
                socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as inner,
            ):
                while True:
                    source = select.select([outer, inner], [], [])[0][0]
                    if not (data := source.recv(2**16)):
                        return
                    (inner if source is outer else outer).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{proxy.server_address[1]}", Path("proxy.pem").resolve()
        finally:
            proxy.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@functools.cache
def postgres_server():
    server = PostgresServer()
    atexit.register(server.remove)
    server.start()
    return server


class PostgresServer:
    def __init__(self):
        found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
        if not any(found):
            missing_program("PostgreSQL")
        self.programs = Path(next(filter(None, found))).parent
        self._folder = Path(tempfile.mkdtemp(prefix="evalbook-postgres-"))
        self._port, self._numbers, self._maker = free_port(), itertools.count(), os.getpid()
        self.address = f"127.0.0.1:{self._port}"
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (self._folder, self._folder / "password"):
                shutil.chown(path, self._user)
        # A language's own order of letters, as most real databases have.
        locale = ["--locale=C", "--locale-provider=icu", "--icu-locale=en", "--encoding=UTF8"]
        access = ["--username=evalbook", "--pwfile=password", "--auth=password"]
        self._run("initdb", "--no-sync", *locale, *access)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -c unix_socket_directories= -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log=log", f"--options={options}")

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def remove(self):
        if os.getpid() == self._maker:
            if (self._folder / "data" / "postmaster.pid").exists():
                self.stop()
            shutil.rmtree(self._folder)

    @contextmanager
    def database(self, options=""):
        name = f"test_{next(self._numbers)}"
        self._execute(f"CREATE DATABASE {name} {options}")
        try:
            yield self._url(name)
        finally:
            self._execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _url(self, database):
        return f"postgresql://evalbook:{PASSWORD}@{self.address}/{database}"

    def _execute(self, statement):
        import psycopg

        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def _run(self, program, *arguments):
        command = [self.programs / program, "--pgdata=data", *arguments]
        done = subprocess.run(
            command, cwd=self._folder, user=self._user, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
