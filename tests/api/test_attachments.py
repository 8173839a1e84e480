"""Files in inputs, expected values and outputs."""

import copy
import gc
import hashlib
import json
import os
import pickle
from pathlib import Path

import pydantic
import pytest
from servers import postgres_server, served
from support import completion, only_run, outputs, run

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.attachments import MAX_BYTES, digest_of
from evalbook.engine.writer import unsaved_path
from evalbook.evaluators import exact_match, llm_judge
from evalbook.store.protocol import RunQuery
from evalbook.store.sql import SqlStore

PNG, WAV, PDF = b"\x89PNG\r\n\x1a\n\0\1", b"RIFF\0\0\0\0WAVEfmt ", b"%PDF-1.7\n"
LOOKALIKES = [
    {"$attachment": [digest_of(PNG), "image/png", 10, None]},
    {"$attachment": "data:image/png;base64,AAAA", "name": None},
    {"$$attachment": "data:image/png;base64,AAAA", "name": "a"},
    r'{"\u0024attachment":["' + digest_of(PNG) + '","image/png",10,null]}',
    "\ud800",
]


def flip(input):
    return {"flipped": [eb.Attachment(input["image"].data[::-1], "image/png")]}


def stored(*contents, client=None):
    gc.collect()
    store = store_of(eb.Client(client))
    return [store.attachment(digest_of(each)) == each for each in contents]


def pictures(name="pictures", **options):
    rows = [{"id": "1", "input": {"image": eb.Attachment(PNG), "data": LOOKALIKES}}]
    return eb.create_dataset(name, rows, **options)


@pytest.fixture
def folder(home):
    (home / "data").mkdir()
    (home / "data" / "猫 1.png").write_bytes(PNG)
    (home / "secret.pdf").write_bytes(PDF)
    return home / "data"


def table(folder, *cells):
    (folder / "t.csv").write_text("image,expected\n" + "".join(f"{each},a\n" for each in cells))
    return folder / "t.csv"


def test_an_attachment_is_a_copy_of_its_file(folder):
    made = eb.Attachment(folder / "猫 1.png")
    (folder / "猫 1.png").unlink()
    assert (made.data, made.media_type, made.name) == (PNG, "image/png", "猫 1.png")
    assert made.data_url() == "data:image/png;base64,iVBORw0KGgoAAQ=="
    assert made == eb.Attachment(PNG) == copy.deepcopy(made) == pickle.loads(pickle.dumps(made))
    assert made != eb.Attachment(PNG, "text/plain")
    path = eb.Attachment(WAV).path()
    assert (path.suffix, path.read_bytes()) == (".wav", WAV)


def test_what_cannot_be_attached_is_refused(folder):
    with (folder / "huge").open("wb") as file:
        file.truncate(2**36)
    os.mkfifo(folder / "pipe")
    for given, message in [
        (folder / "huge", "limit of 20 MiB"),
        (bytes(MAX_BYTES + 1), "limit of 20 MiB"),
        (folder / "pipe", "not a file"),
        ("none.png", "No such file"),
    ]:
        with pytest.raises(eb.DataError, match=message):
            eb.Attachment(given)
    with pytest.raises(eb.UsageError, match="media_type="):
        eb.Attachment(PNG, 'image/png"\n')
    with pytest.raises(eb.UsageError, match="cannot hold an Attachment"):
        run(pictures(), flip, experiment_metadata={"logo": eb.Attachment(PNG)})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres", "remote"])
def test_every_store_keeps_them_until_their_last_use_is_deleted(kind, home):
    def check(client):
        first, second = pictures(client=client), pictures("second", client=client)
        gc.collect()
        experiment = run(first, flip, {"read": lambda output: output["flipped"][0].data != PNG})
        assert experiment.summary().metrics["read"].mean == 1
        assert outputs(experiment)[0]["flipped"][0].data == PNG[::-1]
        assert next(iter(first)).input["data"] == LOOKALIKES
        again = run(first, flip, reuse=experiment)
        eb.delete_experiment(experiment)
        assert stored(PNG, PNG[::-1], client=client) == [True, True]
        eb.delete_experiment(again)
        assert stored(PNG, PNG[::-1], client=client) == [True, False]
        run(first, flip)
        eb.delete_dataset(first, force=True)
        assert stored(PNG, PNG[::-1], client=client) == [True, False]
        eb.delete_dataset(second)
        with pytest.raises(eb.DataError, match="row 2"):
            eb.create_dataset("bad", [{"input": eb.Attachment(PDF)}, 7], client=client)
        assert stored(PNG, PDF, client=client) == [False, False]
        largest = os.urandom(MAX_BYTES)
        eb.create_dataset("large", ({"input": eb.Attachment(largest)} for _ in "1"), client=client)
        assert stored(largest, client=client) == [True]

    if kind == "sqlite":
        check(str(home / "other.db"))
    else:
        with served("other.db") if kind == "remote" else postgres_server().database() as url:
            check(url)


def test_another_process_loads_them_from_a_server(home, script):
    with served("other.db") as url:
        run(pictures(client=url), flip, experiment_name="e")
        code = """
            import sys
            (found,) = eb.get_experiment("e", client=sys.argv[1]).runs.values()
            print(found.output["flipped"][0].data.hex())
            eb.create_dataset("sound", [{"input": eb.Attachment(b"la")}], client=sys.argv[1])
        """
        assert script(code, url) == PNG[::-1].hex()
    assert stored(b"la", client="other.db") == [True]


def test_paths_become_attachments_and_their_content_is_the_version(folder, cli):
    source = table(folder, "猫 1.png", "")
    options = {"input_keys": ["image"], "output_keys": ["expected"], "attachment_keys": ["image"]}
    first = eb.create_dataset("d", source, id_key=None, **options)
    assert [each.input for each in first] == [{"image": eb.Attachment(PNG)}, {"image": None}]
    flags = "--input", "image", "--output", "expected", "--attachment-keys", "image"
    assert first.version_id in cli("datasets", "import", source, "--name", "d", *flags).output
    assert "猫 1.png" in cli("datasets", "show", "d").output
    assert (
        "猫 1.png"
        in json.loads(cli("datasets", "show", "d", "--json").output)["examples"][0]["input"][
            "image"
        ]
    )
    (folder / "猫 1.png").write_bytes(PNG + b"2")
    assert eb.create_dataset("d", source, **options).version_id != first.version_id
    assert next(iter(first)).input["image"].data == PNG
    (folder / "b.wav").write_bytes(WAV)
    assert list(first.add_examples(table(folder, "b.wav")))[-1].input["image"].data == WAV


@pytest.mark.parametrize(
    "cell", ["../secret.pdf", "{home}/secret.pdf", "link.pdf", "up/secret.pdf"]
)
def test_a_path_stays_in_the_folder_unless_that_is_allowed(home, folder, cell):
    (folder / "link.pdf").symlink_to(home / "secret.pdf")
    (folder / "up").symlink_to(home)
    source = table(folder, "猫 1.png", cell.format(home=home))
    with pytest.raises(eb.DataError, match=r"line 3: in column 'image'.*attachment_root="):
        eb.create_dataset("d", source, attachment_keys=["image"])
    assert (eb.list_datasets(), stored(PNG, PDF)) == ([], [False, False])
    allowed = eb.create_dataset("d", source, attachment_keys=["image"], attachment_root=home)
    assert [each.dataset_row["image"].data for each in allowed] == [PNG, PDF]


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_an_export_carries_the_bytes(suffix, script):
    dataset = pictures()
    dataset.export(f"d.{suffix}")
    run(dataset, lambda input: [flip(input), input["data"]]).export(f"e.{suffix}")
    eb.delete_dataset(dataset, force=True)
    assert stored(PNG, PNG[::-1]) == [False, False]
    assert eb.create_dataset("again", f"d.{suffix}").version_id == dataset.version_id
    imported = eb.import_experiment(f"e.{suffix}", client="other.db")
    assert stored(PNG, PNG[::-1], client="other.db") == [True, True]
    assert outputs(imported) == [[flip({"image": eb.Attachment(PNG)}), LOOKALIKES]]


@pytest.mark.slow
def test_a_copy_a_baseline_and_a_dry_run_carry_them(cli):
    experiment = run(pictures(), flip)
    gc.collect()
    cli("copy", experiment.id, "other.db")
    experiment.export("baseline.db")
    for client in ("other.db", "baseline.db"):
        assert stored(PNG, PNG[::-1], client=client) == [True, True]
    tried = run("pictures", lambda input: eb.Attachment(input["image"].data * 2), dry_run=True)
    assert stored(PNG * 2) == [False]
    assert only_run(tried).output.data == PNG * 2


def test_outputs_that_the_store_would_not_take_keep_their_bytes(monkeypatch):
    def refuse(self, batches):
        raise eb.StoreError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(SqlStore, "write", refuse)
        with pytest.raises(eb.StoreError):
            run(pictures(), flip, experiment_name="e")
    found = eb.get_experiment("e")
    assert unsaved_path(found.id).exists() and stored(PNG[::-1]) == [False]
    assert (
        outputs(eb.resume_experiment(found, flip, progress=False))[0]["flipped"][0].data
        == PNG[::-1]
    )


def test_the_cache_sees_their_content_and_replays_them():
    double = eb.cached(lambda image: eb.Attachment(image.data * 2))

    def once(data):
        experiment = run([{"id": "1", "input": eb.Attachment(data)}], lambda input: double(input))
        found = only_run(experiment).cached_calls, only_run(experiment).output.data
        eb.delete_experiment(experiment)
        gc.collect()
        return found

    assert list(map(once, [PNG, PNG, PDF])) == [(0, PNG * 2), (1, PNG * 2), (0, PDF * 2)]


def test_they_compare_by_content_also_in_a_model_or_a_stream(folder):
    class Reply(pydantic.BaseModel, arbitrary_types_allowed=True):
        image: eb.Attachment

    def stream(input):
        yield eb.Attachment(WAV)

    rows = [{"input": n, "expected": eb.Attachment(Path(folder, "猫 1.png"))} for n in range(2)]
    old = run(rows, lambda input: Reply(image=eb.Attachment(PNG)), [exact_match()])
    new = run(rows, lambda input: eb.Attachment(PNG * (1 + input)), [exact_match()])
    assert [each.summary().metrics["exact_match"].mean for each in (old, new)] == [1, 0.5]
    found = eb.compare(old, new)
    assert "image/png, 20 B" in str(found) and "image/png" in found.to_markdown()
    assert json.loads(json.dumps(found.to_dict()))["paired"] == 2
    assert found.explain().findings == []
    assert list(new.summary(by="expected").slices) == [str(rows[0]["expected"])]
    assert outputs(run(rows, stream)) == [[eb.Attachment(WAV)]] * 2


def test_a_judge_gets_them_as_media(model):
    model.respond = lambda body: completion('{"explanation": "So.", "verdict": "yes"}')
    image, sound, scan = map(eb.Attachment, (PNG, WAV, PDF))
    notes = eb.Attachment("注".encode(), "text/plain")
    judge = llm_judge("{input} then {output}", choices={"yes": 1, "no": 0}, model="m", name="j")
    rows = [{"input": [image, sound, notes]}, {"input": eb.Attachment(b"PK", "application/zip")}]
    good, bad = run(rows, lambda input: scan, [judge]).runs.values()
    (request,) = model.requests
    parts = request["messages"][-1]["content"]
    assert [part[part["type"]] for part in parts if part["type"] != "text"] == [
        {"url": image.data_url()},
        {"data": sound.data_url().partition(",")[2], "format": "wav"},
        {"filename": "document.pdf", "file_data": scan.data_url()},
    ]
    assert "注" in "".join(part.get("text", "") for part in parts)
    assert good.evaluations["j"].result.score == 1
    assert "application/zip" in bad.evaluations["j"].error


def test_reuse_sees_their_content_in_the_examples_and_in_the_code():
    def task_with(logo):
        return lambda input: len(input.data + logo.data)

    def rows(second):
        return [
            {"id": str(n), "input": eb.Attachment(each)} for n, each in enumerate([PNG, second])
        ]

    old = run(rows(WAV), task_with(eb.Attachment(PNG)))
    new = run(rows(PDF), task_with(eb.Attachment(PNG)), reuse=old)
    assert [bool(each.reused_from) for each in new.runs.values()] == [True, False]
    with pytest.raises(eb.UsageError, match="logo"):
        run(rows(WAV), task_with(eb.Attachment(PDF)), reuse=old)


def test_a_reference_keeps_its_stored_form():
    run([{"input": 1}], lambda input: eb.Attachment(PNG))
    store = store_of(eb.Client())
    (row,) = store.runs(RunQuery(store.experiments()[0].id))
    digest = hashlib.sha256(PNG).hexdigest()
    assert row.output == rf'{{"\u0024attachment":["{digest}","image/png",10,null]}}'
