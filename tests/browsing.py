"""A real browser, which fails a test on any error in its console."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright
from support import missing_program

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Playwright keeps an event loop running on this thread, so it must not outlive the module.
@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or missing_program("Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@contextmanager
def visiting(browser, url=None, *, expected_errors=0, **options):
    """A page that may load nothing from outside `url`, or else from outside its own file."""
    context, errors, requests = browser.new_context(base_url=url, **options), [], []
    page = context.new_page()
    page.on("console", lambda line: line.type in ("error", "warning") and errors.append(line.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    try:
        yield page
    finally:
        context.close()
    assert len(errors) == expected_errors, errors
    assert [each for each in requests if not each.startswith((url or "file:", "data:"))] == []
