"""A store from each released format opens whole. A released format's file never changes."""

import json
import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest
from opentelemetry import trace
from sending import request, said, saved, span, trace_id
from servers import postgres_server
from sqlalchemy import MetaData, create_engine
from support import ROOT, only_run

import evalbook as eb
from evalbook.cli import main
from evalbook.store.sql import schema, tables

FORMATS = sorted((ROOT / "tests" / "formats").glob("*.db"))
FIRST = [
    {"question": "é\x00", "answer": 2**70, "topic": "a", "part": "dev"},
    {"question": {"n": [1.5, None]}, "answer": 1e-9, "topic": "b", "part": "test"},
]
SECOND = [*FIRST, {"question": "third", "answer": 3, "topic": "b", "part": "test"}]
ROLES = {
    "input_keys": ["question"],
    "output_keys": ["answer"],
    "metadata_keys": ["topic"],
    "split_key": "part",
}


def task(input, expected):
    if input["question"] == "third":
        raise ValueError("no third")
    attributes = {"llm.model_name": "m", "llm.token_count.prompt": 10}
    trace.get_tracer("fixture").start_span("call", attributes=attributes).end()
    return expected["answer"]


def right(output, expected):
    return output == expected["answer"], "same", "They are equal."


def write_fixture(path):
    """How each file was made, by the release of its format."""
    eb.create_dataset("quiz", FIRST, **ROLES, client=path)
    experiment = eb.run_experiment(
        eb.create_dataset("quiz", SECOND, **ROLES, client=path),
        task,
        [eb.as_evaluator(right, bounds=(0, 1))],
        experiment_name="kept",
        experiment_metadata={"seed": 1},
        repetitions=2,
        prices={"m": (1000, 0)},
        summary_evaluators={"count": lambda outputs: len(outputs)},
    )
    eb.add_evaluation(next(iter(experiment.runs.values())), "human", True)
    add_what_the_second_format_holds(path)
    eb.evaluate_traces(eb.get_sessions("shop", client=path), {"length": lambda output: len(output)})
    eb.add_evaluation(trace_id(1), "thumbs", False, client=path)


@eb.cached
def echo(input, times):
    return eb.Attachment(input.data * times, "text/plain")


def add_what_the_second_format_holds(path):
    files = eb.create_dataset("files", [{"input": eb.Attachment(b"ab", "text/plain")}], client=path)
    size = {"size": lambda output: len(output.data)}
    eb.sweep(files, echo, size, grid={"times": [1, 2]}, name="echoes")
    again = eb.run_experiment(files, echo, size, params={"times": 2}, experiment_name="again")
    eb.tag_experiment(again, "production")
    for person, label in (("first", "good"), ("second", "bad")):
        eb.add_evaluation(only_run(again), "tone", label, annotator=person)
    for command in (
        ["traces", "import", saved(request(span(1, 1, None, said("Où ?", "Ici."))))],
        ["keys", "create", "ci", "--role", "editor"],
    ):
        main([*map(str, command), "--client", path], standalone_mode=False)


def load_into_postgres(path, url):
    """The file's rows, in tables of the file's format."""
    source, old = create_engine(f"sqlite:///{path}"), MetaData()
    target = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with source.connect() as reading, target.begin() as writing:
        schema.migrate(writing, schema.revision_of(reading, path))
        old.reflect(writing, only=lambda name, _: name != "alembic_version")
        for table in old.sorted_tables:
            for row in reading.execute(table.select()):
                writing.execute(table.insert().values(row._asdict()))
    source.dispose()
    target.dispose()


@pytest.fixture(params=["sqlite", "postgres"])
def open_copy(request, home, monkeypatch):
    """Makes a copy of a fixture the default store, after some SQL of the test's."""
    with ExitStack() as stack:

        def open_copy(fixture, sql=""):
            path = shutil.copy(fixture, home / "store.db")
            with closing(sqlite3.connect(path)) as connection:
                connection.executescript(sql)
            if request.param == "postgres":
                url = stack.enter_context(postgres_server().database())
                load_into_postgres(path, url)
                monkeypatch.setenv("EVALBOOK_URL", url)

        yield open_copy


@pytest.fixture(params=FORMATS, ids=lambda path: path.stem)
def old_store(request, open_copy):
    open_copy(request.param)


def test_the_current_format_has_a_fixture_with_its_columns():
    assert FORMATS[-1].stem == tables.REVISION
    with closing(sqlite3.connect(f"file:{FORMATS[-1]}?immutable=1", uri=True)) as connection:
        for name, table in tables.metadata.tables.items():
            found = [row[1] for row in connection.execute(f"PRAGMA table_info({name})")]
            assert found == table.columns.keys(), "Run tests/formats/make.py."


@pytest.mark.slow
@pytest.mark.parametrize(
    ("description", "size"), [("Read from quiz.csv", 1), ("Read from a book", 3), ("", 3)]
)
def test_a_dataset_of_the_first_format_still_follows_its_file(open_copy, home, description, size):
    open_copy(FORMATS[0], f"UPDATE datasets SET description = '{description}'")
    (home / "quiz.csv").write_text("input\nnew\n")
    eb.run_experiment("quiz.csv", lambda input: input)
    dataset = eb.get_dataset("quiz")
    assert (len(dataset), dataset.description) == (size, description or None)


def test_its_datasets_read_whole_and_keep_their_ids(old_store):
    current = eb.get_dataset("quiz")
    assert [example.dataset_row for example in current] == SECOND
    assert len(eb.get_dataset("quiz", splits=["test"])) == 2
    assert eb.create_dataset("quiz", SECOND, **ROLES).version_id == current.version_id
    assert len(eb.create_dataset("quiz", FIRST, **ROLES).versions()) == 2


def test_additions_to_its_dataset_keep_their_roles(old_store):
    row = {"question": "q", "answer": 4, "topic": "c", "part": "new"}
    *_, new = eb.get_dataset("quiz").add_examples([row])
    assert (new.input, new.output, new.splits) == ({"question": "q"}, {"answer": 4}, ["new"])


def test_its_experiment_reads_whole_and_goes_on(old_store):
    experiment = eb.get_experiment("kept")
    first, *_, last = runs = list(experiment.runs.values())
    assert [run.output for run in runs] == [2**70, 2**70, 1e-9, 1e-9, None, None]
    assert (experiment.metadata, last.error) == ({"seed": 1}, "ValueError: no third")
    assert first.evaluations["right"].result.explanation == "They are equal."
    assert (first.evaluations["human"].kind, first.usage) == ("HUMAN", eb.Usage(10, 0, 0.01))
    names = [span.name for span in eb.get_trace(first.trace_id)]
    assert names == ["Run", "Task: task", "call", "Evaluation: right"]
    summary = experiment.summary()
    assert (summary.metrics["right"].mean, summary.totals["count"].score) == (2 / 3, 6)

    with pytest.raises(eb.UsageError, match="allow_changed"):
        eb.resume_experiment(experiment, abs)
    assert eb.resume_experiment(experiment, task, [right], allow_changed=True).status == "COMPLETED"


def test_spans_that_the_first_format_received_become_traces(open_copy):
    columns = "trace_id, span_id, name, start_time, end_time, status, project, attributes, events"
    values = """'t', 's', 'chat', 1, 2, 'OK', 'shop', '{"input.value":"é"}', '[]'"""
    open_copy(FORMATS[0], f"INSERT INTO spans ({columns}) VALUES ({values})")
    assert eb.list_projects() == ["shop"]
    assert [trace.input for trace in eb.get_traces("shop")] == ["é"]


@pytest.mark.parametrize("fixture", FORMATS[1:], ids=lambda path: path.stem)
def test_what_the_second_format_added_reads_whole(fixture, open_copy, cli):
    open_copy(fixture)
    again = eb.get_experiment("@production")
    run = only_run(again)
    assert (again.params, run.output.data, run.cached_calls) == ({"times": 2}, b"abab", 1)
    labels = {each.annotator: each.result.label for each in again.evaluation_runs}
    assert labels == {None: None, "first": "good", "second": "bad"}
    assert len(eb.get_sweep("echoes").experiments) == 2
    if fixture.stem == "0002":  # Its cache entries do not say what the function read.
        assert only_run(eb.run_experiment("files", echo, params={"times": 1})).cached_calls == 0
    assert [trace.output for trace in eb.get_traces("shop")] == ["Ici."]
    assert "editor" in cli("keys", "list").stdout


def test_the_traces_of_the_second_format_become_sessions_that_can_be_scored(open_copy):
    columns = "trace_id, span_id, name, start_time, end_time, status, project, attributes, events"
    turns = [
        f"""('t{n}', 's', 'chat', {n}, {n + 1}, 'OK', 'shop', '{json.dumps(attributes)}', '[]')"""
        for n in (1, 2)
        for attributes in [said(f"q{n}", f"a{n}") | {"session.id": "s", "release": "A"}]
    ]
    open_copy(FORMATS[1], f"INSERT INTO spans ({columns}) VALUES {', '.join(turns)}")
    lone, chat = eb.get_sessions("shop")
    assert [message["content"] for message in chat.input] == ["q1", "a1", "q2"]
    assert (lone.output, chat.output, chat.attributes["release"]) == ("Ici.", "a2", "A")
    summary = eb.evaluate_traces([lone, chat], {"length": lambda output: len(output)})
    assert summary.metrics["length"].mean == 3


@pytest.mark.parametrize("fixture", FORMATS[2:], ids=lambda path: path.stem)
def test_the_scores_of_the_third_formats_traces_read_whole(fixture, open_copy):
    open_copy(fixture)
    [session] = eb.get_sessions("shop", scores={"thumbs": False})
    assert session.evaluations["length"].result.score == 4
