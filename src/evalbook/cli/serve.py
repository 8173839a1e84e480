"""`evalbook serve`."""

import gc
import signal
import sys

import click

from evalbook.api.client import Client, location_of, store_of
from evalbook.cli.common import client_option, say
from evalbook.errors import UsageError, require_extra
from evalbook.rows.keys import digest_of
from evalbook.store.sql import SqlStore
from evalbook.store.wire import KEY_VARIABLE, api_key


@click.command()
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="The address to listen on. One that other machines reach needs a key.",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=6160,
    show_default=True,
    help="0 takes any free port.",
)
@client_option
def serve(host: str, port: int, client: str | None) -> None:
    """Serve a store: its pages, and its data to a team. Prints the server's URL.

    Every request needs a key once the store has one (see `evalbook keys`), or if
    $EVALBOOK_API_KEY is set, which is then an admin's key.
    """
    require_extra("server", "evalbook serve", "fastapi", "uvicorn")
    from evalbook.server.app import create_app, http_server, listen, url_of

    served, key = Client(client), api_key()
    store = store_of(served)
    if not isinstance(store, SqlStore):
        raise UsageError(
            f"{location_of(served)} is a server already. "
            "Pass --client with a SQLite file's path or a postgresql:// URL."
        )
    store.datasets("")  # A store that cannot be used is refused now, not at each request.
    if key and store.valid_key(digest_of(key)):
        raise UsageError(
            f"{KEY_VARIABLE} holds one of this store's named keys, which it would turn into an "
            "admin's key that cannot be revoked. Unset it for the server."
        )
    app = create_app(store, key)
    server, needs_key = http_server(app), app.state.access.needs_key()
    gc.freeze()  # The loaded modules never go, and walking them would hold up a page for 0.2 s.
    # The HTTP server shuts down first, and then passes the signal on to this handler.
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        with listen(host, port, needs_key) as listener:
            needs = " Requests need an API key." if needs_key else ""
            say(f"Serving {location_of(served)}.{needs} Ctrl-C stops it.")
            click.echo(url_of(listener))
            server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, previous)
        store.database.close()
