"""Editing, comparing, sampling and deleting datasets."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import double, numbers, outputs, run

import evalbook as eb


def ids(dataset):
    return [example.id for example in dataset]


def test_an_added_example_with_a_known_id_replaces_it_in_place():
    old = eb.create_dataset("d", numbers(3))
    new = old.add_examples([{"id": "new", "input": 9}, {"id": "1", "input": 1, "expected": 0}])
    assert [(e.id, e.output) for e in new] == [("0", 0), ("1", 0), ("2", 4), ("new", None)]
    assert [example.output for example in old] == [0, 2, 4]
    changes = old.diff(new.remove_examples(["0"]).version_id)
    assert (changes.added, changes.changed, changes.removed) == (["new"], ["1"], ["0"])


def test_without_an_id_nothing_is_overwritten_or_added_twice():
    rows = [{"input": "a", "expected": 1}, {"id": "b", "input": "b", "expected": 1}]
    old = eb.create_dataset("d", rows)
    same = [rows[0], eb.Example(input="b", output=1)]
    assert old.add_examples(same).version_id == old.version_id
    others = [{"input": "a", "expected": 2}, *[{"input": "c"}] * 2]
    new = old.add_examples(others)
    assert [e.output for e in new] == [1, 1, 2, None, None]
    assert len(set(ids(new))) == 5
    assert new.add_examples(others).version_id == new.version_id


def test_rows_that_differ_only_outside_the_roles_are_both_kept():
    dataset = eb.create_dataset("d", [{"q": 1, "context": "a"}], input_keys=["q"])
    assert len(dataset.add_examples([{"q": 1, "context": "b"}], input_keys=["q"])) == 2


def test_an_edit_applies_to_the_current_version():
    first = eb.create_dataset("d", numbers(3))
    first.remove_examples("0")
    assert ids(first.remove_examples([1])) == ["2"]


def test_a_failed_edit_changes_nothing():
    dataset = eb.create_dataset("d", numbers(2))
    with pytest.raises(eb.NotFoundError, match="no example '7'"):
        dataset.remove_examples(["0", "7"])
    with pytest.raises(eb.UsageError, match="every example"):
        dataset.remove_examples(dataset)
    with pytest.raises(eb.DataError, match="row 2"):
        dataset.add_examples([{"input": 5}, "text"])
    assert len(dataset.versions()) == 1


def test_a_small_edit_to_a_large_dataset_stores_little():
    dataset = eb.create_dataset("d", numbers(2000))
    dataset.add_examples([{"id": "5", "input": 0}, {"input": 1}]).remove_examples(["9"])
    with closing(sqlite3.connect("store.db")) as store:
        assert store.execute("SELECT count(*) FROM examples").fetchone() == (2002,)


def test_a_sample_is_seeded_ordered_and_runs():
    dataset = eb.create_dataset("d", numbers(100))
    chosen = ids(dataset.sample(5))
    assert chosen == sorted(chosen, key=int) == ids(dataset.sample(5, seed=0))
    assert chosen != ids(dataset.sample(5, seed=1))
    assert set(chosen) < set(ids(dataset.sample(6)))
    assert len(dataset.sample(500)) == 100
    assert outputs(run(dataset.sample(5), double)) == [2 * int(each) for each in chosen]


def test_splits_select_examples():
    rows = [{"id": n, "input": n, "s": s} for n, s in enumerate(["a", ["a", "b"], "b", ""])]
    eb.create_dataset("d", rows, split_key="s")
    part = eb.get_dataset("d", splits=["b"])
    assert (len(part), ids(part), ids(part.sample(9))) == (2, ["1", "2"], ["1", "2"])
    with pytest.raises(eb.NotFoundError, match="no split 'c'"):
        eb.get_dataset("d", splits=["c"])


def test_deleting_a_dataset_says_what_else_would_go_and_asks(cli):
    run(eb.create_dataset("d", numbers(1)), double, experiment_name="trial")
    with pytest.raises(eb.UsageError, match="'trial'"):
        eb.delete_dataset("d")
    assert "'trial'" in cli("datasets", "delete", "d", input="n\n", code=1).stderr
    assert len(eb.list_experiments()) == 1
    cli("datasets", "delete", "d", input="y\n")
    assert eb.list_datasets() == eb.list_experiments() == []


def test_the_command_line_imports_edits_and_exports(cli):
    def ask(command):
        return json.loads(cli("datasets", *command.split(), "--json").stdout)

    Path("a.csv").write_text("\ufeffid,q,c,a,s\n1,x,y,z,dev\n2,u,v,w,test\n")
    Path("b.csv").write_text("3,k,l,m\n")
    said = cli("datasets", "import", "a.csv", "--name", "plain")
    assert "input: 'q', 'c', 'a', 's'" in said.stdout
    assert "--output" in said.stderr
    first = ask("import a.csv --name d --input q c --output a --split-key s")
    assert (first["roles"]["input"], first["roles"]["expected"]) == (["q", "c"], ["a"])
    assert ask("import --input q --input c --output a --split-key s a.csv --name d") == first
    assert ask("add d b.csv --columns id q c a --output a")["example_count"] == 3
    assert ask("remove d 1")["example_count"] == 2
    assert [each["current"] for each in ask("versions d")] == [True, False, False]
    assert (ask("diff d")["added"], ask("diff d")["removed"]) == ([], ["1"])
    assert "added   3" in cli("datasets", "diff", "d", first["version_id"]).stdout
    assert ask("show d")["splits"] == {"test": 1}
    cli("datasets", "export", "d", "out.json", "--split", "test", "--sample", 1)
    assert [row["id"] for row in json.loads(Path("out.json").read_text())] == ["2"]


def test_the_command_line_names_its_own_flags(cli):
    Path("a.csv").write_bytes(b"q\ncaf\xe9\n")
    assert "--encoding" in cli("datasets", "import", "a.csv", "--name", "d", code=2).stderr


def test_a_bar_is_shown_only_to_a_person_and_only_for_long_work(capsys, monkeypatch):
    def work():
        eb.create_dataset("d", numbers(3)).export("a.csv")
        return capsys.readouterr().err

    monkeypatch.setattr("evalbook.report.progress._QUIET_SECONDS", -1)
    assert work() == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    shown = work()
    assert "Importing" in shown
    assert "3/3" in shown
    monkeypatch.setattr("evalbook.report.progress._QUIET_SECONDS", 1000)
    assert work() == ""


@pytest.mark.parametrize(
    "curate",
    [
        lambda: eb.create_dataset("w", "w.csv", output_keys=["expected"]),
        lambda: eb.get_dataset("w").add_examples([{"input": "c"}]),
        lambda: eb.get_dataset("w").remove_examples("1"),
    ],
)
def test_a_run_on_a_file_leaves_its_dataset_alone_once_that_is_curated(curate):
    Path("w.csv").write_text("id,input,expected\n1,a,A\n2,b,B\n")
    run("w.csv", str.upper)
    curated = curate()
    run("w.csv", str.upper)
    current = eb.get_dataset("w")
    assert (current.version_id, current.description) == (curated.version_id, "Read from w.csv")
    assert len(list(current)) == len(curated)


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("key,q,a,part", {"input_keys": "q", "output_keys": "a", "metadata_keys": "part"}),
        ("key,q,a,part", {"output_keys": "a", "id_key": "key", "split_key": "part"}),
        ("id,input,a,part", {"output_keys": "a"}),
        ("id,input,expected,part", {"split_key": "part"}),
    ],
)
def test_additions_take_the_roles_that_their_columns_have(header, options, caplog):
    Path("old.csv").write_text(f"{header}\n1,x,x,\n2,y,Y,dev\n")
    Path("new.csv").write_text(f"{header}\n3,z,Z,test\n")
    Path("all.csv").write_text(f"{header}\n1,x,x,\n2,y,Y,dev\n3,z,Z,test\n")
    added = eb.create_dataset("d", "old.csv", **options).add_examples("new.csv")
    assert added.version_id == eb.create_dataset("all", "all.csv", **options).version_id
    assert "every input column" not in caplog.text


def test_additions_with_other_columns_need_roles():
    dataset = eb.create_dataset("d", [{"q": 1, "a": 2}], output_keys=["a"])
    with pytest.raises(eb.DataError, match=r"'q', 'a', 'note'.*output_keys="):
        dataset.add_examples([{"q": 3, "a": 4, "note": ""}])
    assert len(dataset.add_examples([{"input": {"q": 3}, "expected": {"a": 4}}])) == 2


@pytest.mark.parametrize("named", [{}, {"id": "new"}])
def test_a_contradicting_addition_is_pointed_out(named, caplog):
    dataset = eb.create_dataset("d", [{"id": "old", "input": {"a": 1, "b": 2}, "expected": 4}])
    added = dataset.add_examples([{**named, "input": {"b": 2, "a": 1}, "expected": 3}])
    assert f"{ids(added)[1]!r} has the input of 'old' and another expected value" in caplog.text


def test_a_replacement_says_what_it_dropped(cli):
    rows = [{"id": n, "input": n, "expected": 1, "topic": "t", "s": "dev"} for n in "ab"]
    eb.create_dataset("d", rows, split_key="s")
    Path("fix.csv").write_text("id,input,expected\na,a,2\nb,b,2\n")
    said = " ".join(cli("datasets", "add", "d", "fix.csv").stderr.split())
    assert "'a' was replaced whole, and lost its metadata 'topic', splits." in said
    assert "2 examples were replaced with less" in said


def test_a_whole_correction_or_a_repeat_gets_no_warning(caplog):
    row = {"id": "a", "input": 1, "expected": 1, "topic": "t"}
    dataset = eb.create_dataset("d", [row, {"input": 2, "expected": 2, "topic": "t"}])
    dataset.add_examples([row | {"expected": 5}, {"input": 2, "expected": 2, "topic": "u"}])
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_description_is_only_a_description():
    Path("w.csv").write_text("input\na\n")
    made = eb.create_dataset("w", numbers(2), description="Read from w.csv")
    run("w.csv", str.upper)
    assert eb.get_dataset("w").version_id == made.version_id
    made.add_examples([{"input": 9}])
    assert eb.get_dataset("w").description == "Read from w.csv"


def test_additions_are_read_with_the_stored_options_also_in_a_copy(cli):
    # The stored example shows neither the column of splits, nor which one is the id or was JSON.
    Path("old.csv").write_text("q,key,a,part\n1,1,[1],\n")
    Path("new.csv").write_text("q,key,a,part,note\nx,2,[2],dev,n\n")
    options = {"id_key": "key", "split_key": "part", "json_keys": "a"}
    dataset = eb.create_dataset("d", "old.csv", input_keys="q", output_keys="a", **options)
    cli("copy", run(dataset, repr).id, "copy.db")
    for each in (dataset, eb.get_dataset("d", client="copy.db")):
        _, new = each.add_examples("new.csv")
        assert (new.id, new.input, new.output, new.splits) == ("2", {"q": "x"}, {"a": [2]}, ["dev"])
    *_, last = dataset.add_examples([{"q": "y", "a": "text"}])
    assert last.output == {"a": "text"}


@pytest.mark.parametrize("splits", [5, [["dev"]]])
def test_splits_are_named_by_text(splits):
    with pytest.raises(eb.UsageError, match="splits= takes"):
        eb.get_dataset(eb.create_dataset("d", numbers(1)), splits=splits)
