"""Correcting one example, and what an import says when it undoes that."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import make_key, postgres, served  # noqa: F401

import evalbook as eb
from evalbook.api.client import store_of
from evalbook.rows.datasets import ExampleRow
from evalbook.store.protocol import Conflict


def rows(**expected):
    return [{"id": id, "input": f"{id}?", "expected": expected.get(id, "誤")} for id in "abc"]


@pytest.fixture(params=["sqlite", "postgres", "server"])
def location(request, home):
    if request.param == "server":
        with served(home / "store.db") as url:
            yield url
    else:
        yield request.getfixturevalue("postgres") if request.param == "postgres" else None


@pytest.fixture
def warned(caplog):
    def imported(source, **options):
        caplog.clear()
        eb.create_dataset("d", source, **options)
        said = " ".join(each.message for each in caplog.records if each.levelname == "WARNING")
        return re.sub(r"[\d-]+ [\d:]+ UTC", "DATE", said).partition(". If that")[0]

    return imported


def test_only_the_given_fields_of_the_current_version_change():
    first = eb.create_dataset("d", rows())
    first.update_example("b", metadata={"n": 1.0}, splits=["z", "難"])
    last = first.update_example("b", output=None)
    a, b, _ = last
    assert (b.id, b.input, b.output, b.splits) == ("b", "b?", None, ["z", "難"])
    assert (repr(b.metadata), a.output, [*first][1].output) == ("{'n': 1.0}", "誤", "誤")
    assert last.update_example(b, output=None).version_id == last.version_id
    assert len(last.versions()) == 3


@pytest.mark.parametrize(
    ("row", "change", "fields", "options"),
    [
        ({"input": "1", "expected": "1"}, {"expected": "2"}, {"output": "2"}, {}),
        ({"input": "1", "ideal": "1"}, {"input": "2"}, {"input": "2"}, {}),
        ({"input": 1, "target": 2, "output": 2}, {"target": 3}, {"output": 3}, {}),
        (
            {"input": 1, "expected": 1, "metadata": {"a": 1}, "b": 1},
            {"metadata": {"a": 2}, "b": 3},
            {"metadata": {"a": 2, "b": 3}},
            {},
        ),
        ({"q": "1", "a": "1"}, {"a": "2"}, {"output": {"a": "2"}}, {"output_keys": ["a"]}),
    ],
)
def test_a_correction_equals_the_import_of_the_corrected_row(row, change, fields, options):
    edited = eb.create_dataset("d", [{"id": "1"} | row], **options).update_example("1", **fields)
    imported = eb.create_dataset("e", [{"id": "1"} | row | change], **options)
    assert next(iter(edited)).dataset_row == {"id": "1"} | row | change
    assert edited.version_id == imported.version_id


@pytest.mark.parametrize(
    ("id", "fields", "message"),
    [
        ("z", {"output": 1}, "no example 'z'"),
        (["a", "b"], {"output": 1}, "one example"),
        ("a", {}, "nothing to change"),
        ("a", {"metadata": []}, "must be a dict"),
        ("a", {"splits": [""]}, "list of names"),
        ("a", {"output": {"x": object()}}, r"output\['x'\] is of type object"),
    ],
)
def test_a_wrong_correction_stores_nothing(id, fields, message):
    dataset = eb.create_dataset("d", rows())
    with pytest.raises(eb.EvalbookError, match=message):
        dataset.update_example(id, **fields)
    assert len(dataset.versions()) == 1


def test_edits_of_one_example_at_once_are_all_kept(location):
    dataset = eb.create_dataset("d", rows(), client=location)
    with ThreadPoolExecutor(5) as pool:
        edits = [pool.submit(dataset.add_split, name, ["a"]) for name in "wxyz"]
        dataset.update_example("a", output="正")
    assert all(each.result() for each in edits)
    a, b, _ = eb.get_dataset(dataset)
    assert (a.output, a.splits) == ("正", [*"wxyz"])
    store = store_of(eb.Client(location))
    stale = ExampleRow.of(next(iter(dataset)))
    with pytest.raises(Conflict):
        store.edit_dataset(dataset.id, [stale], [b.id], dataset.version_id)
    assert [step.number for step in store.history(dataset.id)] == [5, 4, 3, 2, 1]
    eb.delete_dataset(dataset)
    assert store.history(dataset.id) == []


@pytest.mark.slow
def test_an_import_names_the_edits_that_it_undoes(warned, home, monkeypatch):
    monkeypatch.setenv("EVALBOOK_API_KEY", make_key("直子", "editor"))
    assert warned(rows()) == ""
    with served(home / "store.db") as url:
        eb.get_dataset("d", client=url).update_example("b", output="正")
    eb.get_dataset("d").add_split("hard", ["a", "b"]).remove_examples("c")
    assert warned(rows()) == (
        "This import of 'd' goes back from v4 to v1, and undoes "
        "the edit to the split 'hard' of 'a', 'b' (the first on DATE); "
        "the edit to the expected value of 'b' (by 直子, on DATE); the removal of 'c' (on DATE)"
    )
    assert warned(rows()) == ""


def test_a_source_that_has_the_edit_is_not_warned_of(warned):
    eb.create_dataset("d", rows()).update_example("a", output="正").update_example("b", output=1)
    assert warned(rows(a="正", c="new")) == (
        "This import of 'd' undoes the edit to the expected value of 'b' (on DATE)"
    )
    eb.get_dataset("d").update_example("b", output=2)
    assert warned(rows(a="正", b=2, c="newer")) == ""
    assert warned(rows(a="正")) == (
        "This import of 'd' goes back from v6 to v2, and changes 'b', 'c'"
    )
