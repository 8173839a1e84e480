"""The pages that people read in a browser."""

from fastapi import FastAPI

from evalbook.server.pages import (
    assets,
    attachments,
    audit,
    compare,
    datasets,
    example,
    experiments,
    findings,
    labelling,
    optimization,
    project,
    ranking,
    rounds,
    sign_in,
    traces,
)
from evalbook.server.pages.cache import AnalysisCache
from evalbook.server.pages.visits import no_such_page
from evalbook.store.sql import SqlStore


def install(app: FastAPI, store: SqlStore) -> None:
    """Add the pages to `app`, after any routes that claim a part of their paths."""
    app.state.store, app.state.cache = store, AnalysisCache(store)
    app.state.access.sign_in_path = sign_in.PATH
    app.add_exception_handler(404, no_such_page)
    for module in (
        assets,
        attachments,
        audit,
        datasets,
        example,
        experiments,
        compare,
        findings,
        ranking,
        optimization,
        rounds,
        labelling,
        sign_in,
        traces,
        project,
    ):
        app.include_router(module.router)
