"""Picks the reader for a source of results, by its shape."""

import itertools
import os
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from evalbook.jsonable import has_more_values
from evalbook.records import Trace
from evalbook.sources.formats.files import SUFFIXES, open_rows, read_path
from evalbook.sources.formats.json_files import only_object
from evalbook.sources.logs import harness, inspect_logs, promptfoo
from evalbook.sources.reading import Unreadable, read_text
from evalbook.sources.runs.exports import exported_runs, is_export
from evalbook.sources.runs.imported import About, ImportedRuns, no_such_system
from evalbook.sources.runs.options import RunOptions
from evalbook.sources.runs.tables import plain_rows, table_runs
from evalbook.sources.runs.traces import trace_runs

_MAX_SYSTEMS_KEPT = 1000
# A log in JSON is held whole, at up to 4 bytes a character and 200 a value.
MAX_LOG_BYTES, MAX_LOG_VALUES = 150_000_000, 6_000_000
_HEAD_BYTES = 10_000
_WAYS_ROUND = {
    rb'"eval"\s*:\s*\{': "Make it an .eval file, with `inspect log convert --to eval`.",
    rb'"evalId"\s*:': "Have promptfoo write its results as .jsonl, which is read by line.",
}


def read_runs(source: Any, options: RunOptions) -> tuple[About, ImportedRuns]:
    """The first is complete once the second has been read to its end."""
    if isinstance(source, str | os.PathLike):
        about = About(os.fspath(source), Path(source).stem)
    else:
        about = About("The source", "imported")
    runs = _runs(source, options, about)
    return about, runs if options.system is None else _of_system(runs, options.system)


def _runs(source: Any, options: RunOptions, about: About) -> ImportedRuns:
    path = read_path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_file() and (runs := _whole_log(path, options, about)):
        yield from runs
        return
    if path and path.suffix.lower() == ".eval":
        raise Unreadable(f"there is no such file. The current folder is {Path.cwd()}.")
    if path and path.suffix.lower() not in SUFFIXES and not options.file.delimiter:
        raise Unreadable(
            f"the format is not known. Results are read from .eval, {', '.join(SUFFIXES)}, or "
            "from a text table whose separator is given with delimiter=."
        )
    raw, _, tabular = open_rows(source, options.for_rows)
    with closing(raw):
        head = list(itertools.islice(raw, 1))
        if head and isinstance(head[0][1], Trace):
            yield from trace_runs(itertools.chain(head, raw), options, about)
            return
        rest = plain_rows(itertools.chain(head, raw))
        if (first := next(rest, None)) is None:
            raise Unreadable("there are no rows. An experiment needs at least one run.")
        rows = itertools.chain([first], rest)
        if is_export(first[1]):
            yield from exported_runs(rows, options, about)
        elif promptfoo.is_promptfoo_row(first[1]):
            options.refuse_columns("promptfoo's results")
            yield from promptfoo.promptfoo_runs(rows, options.system, about)
        elif path and harness.is_harness_row(first[1]):
            options.refuse_columns("samples of lm-evaluation-harness")
            yield from harness.harness_runs(
                lambda: plain_rows(open_rows(path, options.file)[0]), path, about
            )
        else:
            yield from table_runs(rows, options, about, tabular=tabular)


def _whole_log(path: Path, options: RunOptions, about: About) -> ImportedRuns | None:
    """The runs of a log that is one archive or one JSON object."""

    def refuse_options(source: str, *allowed: str) -> None:
        options.refuse_columns(source)
        options.file.allow_only(allowed, source)

    if path.suffix.lower() == ".eval":
        refuse_options("a log of Inspect")
        return inspect_logs.eval_log_runs(path, about)
    if path.suffix.lower() != ".json" or options.file.records_key:
        return None
    try:
        _require_small(path, options.file.encoding)
        document = only_object(path, options.file.encoding) or {}
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror or error}.") from None
    if inspect_logs.is_inspect_log(document):
        refuse_options("a log of Inspect", "encoding")
        return inspect_logs.json_log_runs(document, about)
    if promptfoo.is_promptfoo_log(document):
        refuse_options("promptfoo's results", "encoding")
        return promptfoo.document_runs(document, options.system, about)
    if harness.is_harness_summary(document):
        raise Unreadable(
            "this holds only the totals of lm-evaluation-harness. Import the samples_*.jsonl that "
            "it writes beside this file when it is run with --log_samples."
        )
    return None


def _require_small(path: Path, encoding: str | None) -> None:
    """Knows a log by its first bytes, so that one that is too large is never decoded."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    for opening, advice in _WAYS_ROUND.items():
        if re.match(rb"[^{\[]*\{[^{\[]*" + opening, head) and (
            path.stat().st_size > MAX_LOG_BYTES
            or has_more_values(read_text(path, encoding), MAX_LOG_VALUES)
        ):
            raise Unreadable(
                f"the log is over the limit of {MAX_LOG_BYTES:,} bytes or {MAX_LOG_VALUES:,} "
                f"values. {advice}"
            )


def _of_system(runs: ImportedRuns, wanted: str) -> ImportedRuns:
    systems: dict[str, None] = {}
    with closing(runs):
        for run in runs:
            if run.system == wanted or (run.system and len(systems) < _MAX_SYSTEMS_KEPT):
                systems[run.system] = None
            if run.system == wanted:
                yield run
    if wanted not in systems:
        raise no_such_system(wanted, systems)
