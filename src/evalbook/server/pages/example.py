"""One example: reading it, correcting it, and how to score stored outputs against that."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import msgspec
from fastapi import Response

from evalbook.api.datasets import dataset_row, find_version
from evalbook.datasets import curation
from evalbook.datasets.edits import corrected, same
from evalbook.errors import DataError, NotFoundError, UsageError
from evalbook.files.json_files import decode_typed
from evalbook.records import Example
from evalbook.report.html.diff import side_by_side
from evalbook.report.html.values import Shown
from evalbook.rows.datasets import DatasetRow, ExampleRow, Selection, VersionRow
from evalbook.rows.experiments import ExperimentRecord
from evalbook.server.pages.forms import Submission, Submitted, about, plain_lines
from evalbook.server.pages.visits import Visit, Visiting, new_router
from evalbook.store.paging import examples_by_id, experiment_by_id
from evalbook.store.protocol import Conflict
from evalbook.values import Converter, Json, canonical, decode, encode, printable

TITLES = {"input": "Input", "output": "Expected", "metadata": "Metadata", "splits": "Splits"}

_MAX_KEYS = 30

_DIFF_CHARACTERS = 20_000

router = new_router()


class Box(NamedTuple):
    name: str
    field: str
    key: str | None
    """Of a dict whose values have a box each."""
    kind: Literal["text", "json", "lines"]
    value: Json

    @property
    def text(self) -> str:
        if self.kind == "json":
            return _json_text(self.value)
        return "\n".join(self.value) if self.kind == "lines" else plain_lines(self.value or "")

    def read(self, typed: str) -> Json:
        if typed == self.text:
            return self.value
        if self.kind == "json":
            return json_value(typed)
        if self.kind == "lines":
            return [line.strip() for line in typed.split("\n") if line.strip()]
        return typed.replace("\n", "\r\n") if "\r\n" in (self.value or "") else typed


def boxes_of(example: Example, *, as_json: bool) -> list[Box]:
    if as_json:
        return [Box(field, field, None, "json", example[field]) for field in TITLES]
    are_lines = all(each.isprintable() and each == each.strip() for each in example.splits)
    return [
        *_boxes("input", example.input),
        *_boxes("output", example.output),
        Box("metadata", "metadata", None, "json", example.metadata),
        Box("splits", "splits", None, "lines" if are_lines else "json", example.splits),
    ]


def read_boxes(example: Example, boxes: list[Box], typed: Mapping[str, str]) -> dict[str, Json]:
    """The fields that changed."""
    fields = {field: example[field] for field in TITLES}
    for box in boxes:
        with about(box.name):
            value = box.read(typed.get(box.name, box.text))
        fields[box.field] = value if box.key is None else fields[box.field] | {box.key: value}
    return {name: new for name, new in fields.items() if not same(new, example[name])}


def merged(base: Example, mine: Example, theirs: Example) -> Example:
    """Both edits of `base`. Where they changed the same value, mine."""
    dropped, added = {*base.splits} - {*mine.splits}, {*mine.splits} - {*base.splits}
    roles = ("input", "output", "metadata")
    values = {role: _merged(base[role], mine[role], theirs[role]) for role in roles}
    return replace(theirs, **values, splits=sorted({*theirs.splits} - dropped | added))


def _merged(base: Json, mine: Json, theirs: Json) -> Json:
    if same(base, mine):
        return theirs
    if not all(isinstance(each, dict) for each in (base, mine, theirs)):
        return mine
    kept = {key: value for key, value in theirs.items() if key in mine or key not in base}
    return kept | {
        key: _merged(base[key], value, theirs.get(key)) if key in base else value
        for key, value in mine.items()
        if key not in base or not same(base[key], value)
    }


def _boxes(field: str, value: Json) -> Iterator[Box]:
    if isinstance(value, dict) and 0 < len(value) <= _MAX_KEYS:
        for at, (key, each) in enumerate(value.items()):
            yield Box(f"{field}.{at}", field, key, "text" if _is_plain(each) else "json", each)
    else:
        yield Box(
            field, field, None, "text" if value is None or _is_plain(value) else "json", value
        )


def _is_plain(value: Json) -> bool:
    """Whether it is text that a box can show: one kind of line ending, and no control character."""
    if not isinstance(value, str):
        return False
    lines = plain_lines(value)
    return printable(lines) == lines and value in (lines, lines.replace("\n", "\r\n"))


def _json_text(value: Json) -> str:
    """The stored text is only laid out, never encoded anew, so it reads back as it was stored."""
    text = _laid_out(encode(value), 2)
    return re.sub("[^ -~\n]", lambda found: _visible(found[0]), text)


def _visible(character: str) -> str:
    return character if printable(character) == character else f"\\u{ord(character):04x}"


def json_value(text: str) -> Json:
    converter = Converter()
    converter.convert(decode_typed(text), "The value")
    if converter.saw_nonfinite:
        raise DataError("JSON has no NaN or infinity. Write null, or put it in quotes.")
    return decode(_laid_out(text, -1))


def _laid_out(text: str, indent: int) -> str:
    with suppress(msgspec.DecodeError):  # It refuses a lone surrogate.
        return msgspec.json.format(text, indent=indent)
    return text


class Rescoring(NamedTuple):
    record: ExperimentRecord
    command: str
    call: str | None
    """For evaluators that were given in Python, whose files the command cannot name."""
    input_changed: bool


@router.post("/datasets/{reference}/examples")
def save(visit: Visiting, reference: str, form: Submitted) -> Response:
    client = visit.request.app.state.client
    dataset = dataset_row(client, reference)
    version = find_version(client, dataset, visit.text("version"))
    row = _require(visit, dataset, version)
    if form["remove"]:
        return _remove(visit, form, dataset, row)
    base = row.to_example()
    fields = read_boxes(base, boxes_of(base, as_json=_wants_json(visit)), form.typed)
    if not fields:
        return form.saved(visit.here(saved="nothing"))
    for name in fields.keys() & {"metadata", "splits"}:
        with about(name):
            corrected(base, {name: fields[name]})
    mine = corrected(base, fields)
    try:
        saved = visit.store.edit_dataset(dataset.id, [mine], [], version.id)
    except Conflict:
        return _show_conflict(visit, dataset_row(client, dataset.id), version, mine)
    return form.saved(visit.here(version=saved.id, saved="version", form=None))


def _remove(visit: Visit, form: Submission, dataset: DatasetRow, row: ExampleRow) -> Response:
    if current := _find(visit, dataset, dataset.version_id):
        if current.digest != row.digest:
            raise UsageError(
                "Somebody changed this example since the page was opened. "
                "Look at it in the current version first."
            )
        curation.remove(visit.store, dataset, [row.id])
    return form.saved(visit.here(), "Removed the example. Earlier versions still have it.")


def show_example(
    visit: Visit, dataset: DatasetRow, version: VersionRow, status: int = 200, **form: Any
) -> Response:
    """After a conflict, `form` has the joined edits as `typed`, and the other one as `theirs`."""
    row = _require(visit, dataset, version)
    current, example = _find(visit, dataset, dataset.version_id), row.to_example()
    is_current = current is not None and current.digest == row.digest
    blank: dict[str, Any] = {"typed": {}, "theirs": {}}
    form = blank | {"as_json": _wants_json(visit)} | form
    return visit.show(
        "example",
        status,
        dataset=dataset,
        version=version,
        example=example,
        is_current=is_current,
        is_removed=current is None,
        titles=TITLES,
        boxes=boxes_of(example, as_json=form["as_json"]),
        rescorings=_rescorings(visit, dataset, row) if is_current and status == 200 else [],
        **form,
    )


def changes_between(old: ExampleRow, new: ExampleRow) -> dict[str, tuple[Shown, Shown]]:
    """Before and after, of the fields that changed."""
    changed = _changed_fields(old, new)
    return {title: side_by_side(*pair, _DIFF_CHARACTERS) for title, pair in changed.items()}


def _show_conflict(
    visit: Visit, dataset: DatasetRow, version: VersionRow, mine: ExampleRow
) -> Response:
    """The other edit, and a form on top of it that holds both."""
    base, theirs = _require(visit, dataset, version), _find(visit, dataset, dataset.version_id)
    if theirs is None:
        raise UsageError("Somebody removed this example from the dataset while you edited it.")
    both = merged(base.to_example(), mine.to_example(), theirs.to_example())
    shapes = [
        [(box.name, box.key, box.kind) for box in boxes_of(each, as_json=False)]
        for each in (both, theirs.to_example())
    ]
    as_json = _wants_json(visit) or shapes[0] != shapes[1]
    return show_example(
        visit,
        dataset,
        find_version(visit.request.app.state.client, dataset, None),
        409,
        typed={box.name: box.text for box in boxes_of(both, as_json=as_json)},
        as_json=as_json,
        theirs=changes_between(base, theirs),
    )


def _wants_json(visit: Visit) -> bool:
    return visit.choice("form", ["json"]) is not None


def _find(visit: Visit, dataset: DatasetRow, version_id: str) -> ExampleRow | None:
    wanted = visit.text("id") or ""
    return examples_by_id(visit.store, Selection(dataset.id, version_id), [wanted]).get(wanted)


def _require(visit: Visit, dataset: DatasetRow, version: VersionRow) -> ExampleRow:
    if row := _find(visit, dataset, version.id):
        return row
    raise NotFoundError(f"This version of {dataset.name!r} has no example {visit.text('id')!r}.")


def _rescorings(visit: Visit, dataset: DatasetRow, row: ExampleRow) -> list[Rescoring]:
    """For the experiments that the visitor came from, or after saving for the newest."""
    if given := visit.text("experiments"):
        records = [experiment_by_id(visit.store, each) for each in given.split(",")]
    else:
        records = (
            [*visit.store.experiments(dataset_id=dataset.id)[:1]] if visit.text("saved") else []
        )
    server, found = str(visit.request.base_url).rstrip("/"), []
    for record in records:
        if record and record.selection.dataset_id == dataset.id:
            old = _find(visit, dataset, record.selection.version_id)
            if old and old.digest != row.digest:
                input_changed = not same(old.to_example().input, row.to_example().input)
                found.append(Rescoring(record, *rescoring_commands(record, server), input_changed))
    return found


def rescoring_commands(record: ExperimentRecord, server: str) -> tuple[str, str | None]:
    dataset = record.selection.dataset_id
    locations = [each.code.location for each in record.evaluators.values()] or [None]
    command = ["evalbook", "evaluate", record.id, "--dataset", dataset, "--client", server]
    for location in dict.fromkeys(locations):
        command += ["-e", location or "FILE.py:NAME"]
    for location in dict.fromkeys(record.summary_locations.values()):
        command += ["--summary-evaluator", location]
    arguments = f"{record.id!r}, evaluators, dataset={dataset!r}, client={server!r}"
    call = None if all(locations) else f"evalbook.evaluate_experiment({arguments})"
    return shlex.join(command), call


def _changed_fields(old: ExampleRow, new: ExampleRow) -> dict[str, tuple[Json, Json]]:
    if old.digest == new.digest:
        return {}
    first, last = old.to_example(), new.to_example()
    fields = {title: (first[name], last[name]) for name, title in TITLES.items()}
    others = {*old.other_columns(), *new.other_columns()}
    fields["Other columns"] = _cells(first, others), _cells(last, others)
    changed = {name: pair for name, pair in fields.items() if len(set(map(canonical, pair))) > 1}
    return changed or {"Original row": (first.dataset_row, last.dataset_row)}


def _cells(example: Example, columns: set[str]) -> dict[str, Json]:
    return {name: cell for name, cell in example.dataset_row.items() if name in columns}
