"""Reads the spans in a file of OTLP: JSON, JSON Lines or protobuf."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from evalbook.errors import DataError, require_extra
from evalbook.files.json_files import json_values
from evalbook.files.options import FileOptions
from evalbook.files.reading import Unreadable, faults_of, log, read_path
from evalbook.rows.results import SpanRow
from evalbook.tracing.otlp import MAX_SPANS, MAX_VALUES, Sent, from_json, read_spans

_PROTOBUF = (".pb", ".binpb", ".proto", ".protobuf", ".bin")
_PACKED = (".gz", ".zst", ".zip")
# The Collector writes these among the spans, when its pipelines share a file.
_OTHER_SIGNALS = (["resourceMetrics"], ["resourceLogs"])
_FIRST_TAG = b"\n"
_LENGTH_BYTES = 4
# A file may be one large request, so its limits grow with it. Real spans and values are longer.
_SPAN_BYTES, _VALUE_BYTES = 500, 12


def spans_in_file(
    file: str | os.PathLike[str], project: str | None, encoding: str | None
) -> Iterator[list[SpanRow]]:
    """Those of each request in turn. One invalid span is an error."""
    path, options = read_path(file), FileOptions(encoding=encoding)
    is_protobuf, has_spans, has_warned = path.suffix.lower() in _PROTOBUF, False, False
    if is_protobuf:
        options.allow_only((), "a protobuf file")
    with faults_of(os.fspath(file)):
        if path.suffix.lower() in _PACKED:
            raise Unreadable("it is compressed. Unpack it, and import what it holds.")
        try:
            limit = max(MAX_SPANS, path.stat().st_size // _SPAN_BYTES)
            for place, sent in _protobuf(path) if is_protobuf else _json(path, options):
                try:
                    received = read_spans(sent, project, limit)
                except DataError as error:
                    raise Unreadable(str(error), place) from None
                if received.rejected:
                    raise Unreadable(received.problem, place)
                if received.problem and not has_warned:
                    log.warning(f"{file}, {place}: {received.problem}")
                    has_warned = True
                has_spans |= bool(received.spans)
                yield received.spans
        except OSError as error:
            raise Unreadable(f"it cannot be read: {error.strerror or error}.") from None
        if not has_spans:
            raise Unreadable("there are no spans.")


def _json(path: Path, options: FileOptions) -> Iterator[tuple[str, Sent]]:
    with closing(json_values(path, options)) as requests:
        for place, request in requests:
            if not (isinstance(request, dict) and list(request) in _OTHER_SIGNALS):
                yield place, from_json(request)


def _protobuf(path: Path) -> Iterator[tuple[str, Sent]]:
    """One request, or as the Collector writes them: each after its length."""
    require_extra("server", "Reading protobuf", "opentelemetry.proto")
    from evalbook.tracing.otlp_protobuf import from_protobuf

    def request(body: bytes) -> Sent:
        return from_protobuf(body, max(MAX_VALUES, len(body) // _VALUE_BYTES))

    with path.open("rb") as file:
        if file.peek(1).startswith(_FIRST_TAG):
            yield "byte 0", request(file.read())
        size = path.stat().st_size
        while (start := file.tell()) < size:
            length = int.from_bytes(file.read(_LENGTH_BYTES))
            if start + _LENGTH_BYTES + length > size:
                raise Unreadable("it is cut off, or is not OTLP's protobuf.", f"byte {start:,}")
            yield f"byte {start:,}", request(file.read(length))
