"""The routes that upload and read datasets."""

import contextlib
import csv
import io
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError, model_validator
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException

from evalbook.datasets.ids import IdCounter
from evalbook.errors import DataError
from evalbook.files.reading import first_repeated, require_column
from evalbook.rows.datasets import DatasetRow, ExampleRow, Selection, hash_text
from evalbook.server.limits import MAX_BODY_BYTES, decompressed, parse_json
from evalbook.server.phoenix import shapes
from evalbook.server.phoenix.backend import (
    Backend,
    Limit,
    Shared,
    data,
    data_with_list,
    descending_page,
    new_router,
    read_cursor,
)
from evalbook.server.phoenix.shapes import (
    MAX_NAME_CHARACTERS,
    Name,
    Object,
    Text,
    find_dataset,
    find_version,
    global_id,
    node_id,
    select_splits,
)
from evalbook.store.paging import by_position
from evalbook.store.protocol import Store, VersionDraft
from evalbook.values import MAX_DEPTH, Json, canonical, decode, storable, to_json

_PARALLEL_FIELDS = ("outputs", "metadata", "splits", "example_ids", "span_ids")

_PREFIXES = ("input.", "output.", "metadata.")

_MAX_FORM_FIELDS = 10_000

router = new_router()


class Incoming(NamedTuple):
    """One uploaded example."""

    input: Json
    output: Json
    metadata: Json
    splits: list[str] | None
    """`None` leaves a stored example's splits as they are."""
    id: str | None
    span_id: str | None
    dataset_row: dict[str, Json]

    @property
    def content(self) -> str:
        return hash_text(canonical(self[:3]))


class Upload(BaseModel):
    """What both forms of upload say."""

    action: Literal["create", "append", "update"] = "create"
    name: Annotated[Name, Field(pattern=r"\S")]
    description: Text | None = None


class JsonUpload(Upload):
    inputs: list[Object]
    outputs: list[Object | None] | None = None
    metadata: list[Object | None] | None = None
    splits: list[Name | list[Name | None] | None] | None = None
    example_ids: list[Name | None] | None = None
    span_ids: list[Name | None] | None = None

    @model_validator(mode="after")
    def _lists_are_parallel(self) -> "JsonUpload":
        for field in _PARALLEL_FIELDS:
            if (values := getattr(self, field)) and len(values) != len(self.inputs):
                raise ValueError(
                    f"{field} has {len(values)} items and inputs has {len(self.inputs)}. "
                    "Give one for each input"
                )
        return self

    def examples(self) -> list[Incoming]:
        examples = []
        columns = (getattr(self, field) or () for field in _PARALLEL_FIELDS)
        for input, output, metadata, names, id, span_id in zip_longest(self.inputs, *columns):
            splits = split_names(names) if self.splits else None
            row = {"input": input, "output": output or None, "metadata": metadata or {}}
            examples.append(Incoming(input, output or {}, metadata or {}, splits, id, span_id, row))
        return examples


def split_names(given: Json) -> list[str]:
    """From one name, a list of names, or nothing."""
    names = given if isinstance(given, list) else [given]
    return sorted({str(name).strip() for name in names if name is not None} - {""})


def apply_upload(store: Store, upload: Upload, examples: list[Incoming]) -> Json:
    """`store` must be inside a transaction."""
    dataset = next((row for row in store.datasets(upload.name) if row.name == upload.name), None)
    if dataset and upload.action == "create":
        raise HTTPException(
            409,
            f"A dataset named {upload.name!r} already exists. "
            "Choose another name, or the action 'append' or 'update'.",
        )
    matched, left_over = _match(store, dataset, examples)
    kept = left_over if upload.action == "append" else []
    put = _changed_rows(examples, matched, kept)
    stored_ids = {row.id for row in matched.values()}.union(left_over)
    # A corrected expected value derives the id it had, and so counts as a change.
    removed = set(left_over).difference(kept, (row.id for row in put))

    draft = VersionDraft(upload.name, upload.description or None)
    if dataset is None:
        version = store.put_version(draft, put)
    else:
        version = store.edit_dataset(dataset.id, put, list(removed))
        if draft.description not in (None, dataset.description):
            draft = replace(draft, import_options=dataset.import_options)
            store.put_version(draft, by_position(store.examples, Selection(dataset.id, version.id)))
    updated = sum(row.id in stored_ids for row in put)
    return {
        "dataset_id": global_id("Dataset", version.dataset_id),
        "version_id": global_id("DatasetVersion", version.id),
        "num_created_examples": len(put) - updated,
        "num_updated_examples": updated,
        "num_deleted_examples": len(removed),
    }


def _match(
    store: Store, dataset: DatasetRow | None, examples: list[Incoming]
) -> tuple[dict[int, ExampleRow], list[str]]:
    """Stored examples by the index of the incoming one that matches, and the ids of the rest.

    They match by id where the incoming example has one, and otherwise by content.
    """
    by_id: dict[str, int] = {}
    by_content: dict[str, deque[int]] = defaultdict(deque)
    for index, example in enumerate(examples):
        if not example.id:
            by_content[example.content].append(index)
        elif by_id.setdefault(example.id, index) != index:
            raise _repeated(example.id)

    if dataset is None:
        return {}, []
    matched, left_over = {}, []
    for row in by_position(store.examples, Selection(dataset.id, dataset.version_id)):
        named = [by_id[each] for each in (row.id, node_id(dataset.id, row.id)) if each in by_id]
        if named[1:]:
            raise _repeated(row.id)
        if named:
            matched[named[0]] = row
        elif waiting := by_content.get(_content(row)):
            matched[waiting.popleft()] = row
        else:
            left_over.append(row.id)
    return matched, left_over


def _changed_rows(
    examples: list[Incoming], stored: dict[int, ExampleRow], kept: list[str]
) -> list[ExampleRow]:
    given = {index: example.id for index, example in enumerate(examples) if example.id}
    given |= {index: row.id for index, row in stored.items()}
    rows = []
    with closing(IdCounter()) as ids:
        for taken in (*kept, *given.values()):
            ids.given(taken)
        for index, example in enumerate(examples):
            example_id = given.get(index) or ids.derived(example.input)
            if row := _changed_row(example_id, example, stored.get(index)):
                rows.append(row)
    return rows


def _changed_row(example_id: str, new: Incoming, old: ExampleRow | None) -> ExampleRow | None:
    old_splits, old_span = (decode(old.splits), shapes.source_of(old)) if old else ([], None)
    splits, span_id = old_splits if new.splits is None else new.splits, new.span_id or old_span
    if old and (_content(old), old_splits, old_span) == (new.content, splits, span_id):
        return None
    row = new.dataset_row | ({shapes.SOURCE_COLUMN: span_id} if span_id else {})
    return ExampleRow.pack(example_id, new.input, new.output or None, new.metadata, row, splits)


def _content(row: ExampleRow) -> str:
    return hash_text(canonical([decode(row.input), shapes.expected_of(row), decode(row.metadata)]))


def _repeated(example_id: str) -> DataError:
    return DataError(f"The example id {example_id!r} is repeated. Make the ids unique.")


class CsvUpload(Upload):
    input_keys: list[Text] = Field([], alias="input_keys[]")
    output_keys: list[Text] = Field([], alias="output_keys[]")
    metadata_keys: list[Text] = Field([], alias="metadata_keys[]")
    split_keys: list[Text] = Field([], alias="split_keys[]")
    split_key: Text | None = None
    example_id_key: Text | None = None
    span_id_key: Text | None = None

    def examples(self, content: bytes, encoding: str | None) -> list[Incoming]:
        text = _decoded(decompressed(content, encoding, broken=422))
        csv.field_size_limit(max(csv.field_size_limit(), MAX_BODY_BYTES))
        reader = csv.reader(io.StringIO(text, newline=""), strict=True)
        try:
            header = self._checked(next(reader, []))
            return [self._example(header, cells) for cells in reader if cells]
        except (csv.Error, DataError) as error:
            raise DataError(f"The file, line {max(reader.line_num, 1)}: {error}") from None

    def _checked(self, header: list[str]) -> list[str]:
        if (repeated := first_repeated(header)) is not None:
            raise DataError(f"the column {repeated!r} is repeated. Rename one.")
        single = (self.split_key, self.example_id_key, self.span_id_key)
        roles = (*self.input_keys, *self.output_keys, *self.metadata_keys)
        for key in filter(None, (*roles, *self.split_keys, *single)):
            require_column(key, header)
        if not any(roles):
            raise DataError("no column was chosen. Name some in input_keys[].")
        return header

    def _example(self, header: list[str], cells: list[str]) -> Incoming:
        if len(cells) > len(header):
            raise DataError(
                f"there are {len(cells)} cells for {len(header)} columns. "
                "Quote any cell that holds a comma."
            )
        row = dict(zip(header, cells, strict=False))
        example_id = row.get(self.example_id_key, "").strip() if self.example_id_key else ""
        if len(example_id) > MAX_NAME_CHARACTERS:
            raise DataError(f"the id is longer than {MAX_NAME_CHARACTERS} characters. Shorten it.")
        span_id = row.get(self.span_id_key, "").strip() if self.span_id_key else None
        input, output, metadata = self._roles(row)
        return Incoming(input, output, metadata, self._splits(row), example_id, span_id, row)

    def _roles(self, row: dict[str, str]) -> Iterator[dict[str, Json]]:
        roles = (self.input_keys, self.output_keys, self.metadata_keys)
        is_nested = any(key.startswith(_PREFIXES) for keys in roles for key in keys)
        for prefix, keys in zip(_PREFIXES, roles, strict=True):
            cells = {key: row[key] for key in keys if row.get(key, "").strip()}
            yield _nested(prefix, cells) if is_nested else cells

    def _splits(self, row: dict[str, str]) -> list[str] | None:
        if self.split_key:
            cell = row.get(self.split_key, "")
            names = parsed if isinstance(parsed := _parsed(cell), list) else [cell]
            return list(map(storable, split_names(names)))
        keys = list(filter(None, self.split_keys))
        return split_names(list(map(row.get, keys))) if keys else None


def _decoded(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"The file is not UTF-8, at byte {error.start}. Convert it.") from None


def _nested(prefix: str, cells: dict[str, str]) -> dict[str, Json]:
    """`input.a.b` becomes `{"a": {"b": ...}}`. Columns without the prefix keep their names."""
    role: dict[str, Json] = {}
    for column, cell in cells.items():
        path = column.split(".", MAX_DEPTH)[1:] if column.startswith(prefix) else [column]
        place = role
        for step in path[:-1]:
            place = place.setdefault(step, {}) if isinstance(place, dict) else place
        if not isinstance(place, dict) or path[-1] in place:
            raise DataError(f"the column {column!r} overlaps another. Rename or leave out one.")
        place[path[-1]] = _parsed(cell)
    checked: dict[str, Json] = to_json(role, prefix[:-1])
    return checked


def _parsed(cell: str) -> Json:
    """An object or an array, if the cell holds one in JSON."""
    if cell.lstrip().startswith(("{", "[")):
        with contextlib.suppress(DataError):
            return parse_json(cell)
    return cell


_UPLOAD_BODIES = {
    "application/json": {"schema": JsonUpload.model_json_schema()},
    "multipart/form-data": {"schema": CsvUpload.model_json_schema()},
}
_UPLOAD_BODIES["multipart/form-data"]["schema"]["properties"]["file"] = {
    "type": "string",
    "format": "binary",
}

Form = TypeVar("Form", bound=Upload)


@router.post("/v1/datasets/upload", openapi_extra={"requestBody": {"content": _UPLOAD_BODIES}})
async def upload_dataset(request: Request, backend: Shared) -> Response:
    """Always answers once the upload is stored, as `sync=true` asks."""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type not in _UPLOAD_BODIES:
        raise HTTPException(415, f"Send the upload as {' or '.join(_UPLOAD_BODIES)}.")
    if media_type == "application/json":
        return await run_in_threadpool(_upload_json, backend, await request.body())
    try:
        form = await request.form(max_files=1, max_fields=_MAX_FORM_FIELDS)
    except ValueError as error:
        raise DataError(f"The body is not multipart/form-data: {error}.") from None
    try:
        return await run_in_threadpool(_upload_csv, backend, form)
    finally:
        await form.close()


@router.get("/v1/datasets")
def list_datasets(
    backend: Shared, name: str | None = None, limit: Limit = 10, cursor: str | None = None
) -> Response:
    store, before = backend.store, read_cursor(cursor, tuple[int, str])
    found = (row for row in store.datasets(name or None) if not name or row.name == name)
    rows = {(row.created_at, row.id): row for row in found}
    return descending_page(
        rows, lambda row: shapes.dataset(row, find_version(store, row)), before, limit
    )


@router.get("/v1/datasets/{dataset_id}")
def get_dataset(backend: Shared, dataset_id: str) -> Response:
    dataset = find_dataset(backend.store, dataset_id)
    return data(shapes.dataset(dataset, find_version(backend.store, dataset)))


@router.get("/v1/datasets/{dataset_id}/examples")
def list_examples(
    backend: Shared,
    dataset_id: str,
    version_id: str | None = None,
    split: Annotated[list[str] | None, Query()] = None,
) -> Response:
    dataset = find_dataset(backend.store, dataset_id)
    selection = select_splits(find_version(backend.store, dataset, version_id), split)
    fields = {
        "dataset_id": global_id("Dataset", dataset.id),
        "version_id": global_id("DatasetVersion", selection.version_id),
        "filtered_splits": selection.splits or [],
    }
    rows = by_position(backend.store.examples, selection)
    return data_with_list(fields, "examples", (shapes.example(dataset.id, row) for row in rows))


@router.get("/v1/datasets/{dataset_id}/versions")
def list_versions(
    backend: Shared, dataset_id: str, limit: Limit = 10, cursor: str | None = None
) -> Response:
    dataset, before = find_dataset(backend.store, dataset_id), read_cursor(cursor, tuple[bool, int])
    # Clients take the first for the current one, and old content brings its old version back.
    rows = {
        (row.id == dataset.version_id, row.number): row
        for row in backend.store.versions(dataset.id)
    }
    return descending_page(rows, shapes.version, before, limit)


def _upload_json(backend: Backend, body: bytes) -> Response:
    upload = _validated(JsonUpload, parse_json(body))
    return _stored(backend, upload, upload.examples())


def _upload_csv(backend: Backend, form: FormData) -> Response:
    fields = {key: form.getlist(key) if key.endswith("[]") else form[key] for key in form}
    upload, file = _validated(CsvUpload, fields), form.get("file")
    if not isinstance(file, UploadFile):
        raise DataError("The upload has no file. Send a CSV file as the part named 'file'.")
    if not (file.content_type or "").startswith("text/csv"):
        raise HTTPException(415, f"The file is {file.content_type!r}. Send it as 'text/csv'.")
    examples = upload.examples(file.file.read(), file.headers.get("content-encoding"))
    return _stored(backend, upload, examples)


def _validated(model: type[Form], fields: Any) -> Form:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _stored(backend: Backend, upload: Upload, examples: list[Incoming]) -> Response:
    with backend.writing() as store:
        return data(apply_upload(store, upload, examples))
