"""An edit that changes an answer is seen by the cache, by reuse and by a resume. No other is."""

import itertools
import logging
import os
import sqlite3
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import openai
import pytest
from programs import PROGRAMS, load, needs_its_imports, room_for_programs  # noqa: F401
from support import numbers, outputs, run

import evalbook as eb
from evalbook.api.client import store_of


def hits(experiment):
    return experiment.summary().cached_calls


def resume(*arguments, **options):
    return eb.resume_experiment(*arguments, progress=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_edit_is_seen_and_no_edit_is_none(name):
    source, examples = PROGRAMS[name], numbers(2)
    needs_its_imports(source)
    first = run(examples, eb.cached(load(source)))
    assert "old" in str(outputs(first)) or "int" in str(outputs(first))
    assert hits(run(examples, eb.cached(load(source)))) == 2
    assert run(examples, eb.cached(load(source)), reuse=first).summary().reused_runs == 2
    resume(first, eb.cached(load(source)))

    with pytest.raises(eb.UsageError, match="allow_changed"):
        run(examples, eb.cached(load(source, "new", "old")), reuse=first)
    if name != "a file that was read beforehand":
        with pytest.raises(eb.UsageError, match="has changed"):
            resume(first, eb.cached(load(source, "new", "old")))
    # The second example alone, which on the first run found files already read.
    edited = run(examples[1:], eb.cached(load(source, "new", "old")))
    assert (hits(edited), outputs(edited) == outputs(first)[1:]) == (0, False)


@pytest.mark.slow
def test_a_new_process_hits_after_an_edit_to_an_unrelated_function(script):
    code = """
        import logging, openai, threading
        llm, calls, WORDS = openai.OpenAI(api_key=KEY), [], {"a", "b", "c"}
        lock, log = threading.Lock(), logging.getLogger(__name__)
        def unrelated(): return UNRELATED

        @eb.cached
        def task(input):
            with lock:
                calls.append(input)
            log.debug(llm.platform_headers())
            return sorted(WORDS)

        done = eb.run_experiment([{"input": n} for n in range(3)], task, concurrency=3)
        print(done.summary().cached_calls)
        """
    versions = [code.replace("KEY", repr(n)).replace("UNRELATED", n) for n in "12"]
    assert list(map(script, versions)) == ["0", "3"]


@pytest.mark.parametrize(
    "source",
    [
        "API_KEY = '$V'\ndef task(input): return bool(API_KEY)",
        "CONFIG = {'headers': {'Authorization': 'Bearer $V'}}\ntask = lambda input: len(CONFIG)",
        "DSN = 'postgresql://bot:$V@db/shop'\ntask = lambda input: bool(DSN)",
        "DSN = 'host=db password=$V'\ntask = lambda input: bool(DSN)",
        "def task(input): return len(dict(api_key='$V'))",
        "os.environ['SHOP_TOKEN'] = '$V'\ntask = lambda input: bool(os.environ['SHOP_TOKEN'])",
        "import openai\nllm = openai.OpenAI(api_key='$V')\ntask = lambda input: bool(llm)",
        "pathlib.Path('.env').write_text('A_KEY=$V')\n"
        "task = lambda input: bool(pathlib.Path('.env').read_text())",
    ],
)
def test_a_new_credential_changes_nothing(source):
    first = run(numbers(1), eb.cached(load(source)))
    assert hits(run(numbers(1), eb.cached(load(source, "new")))) == 1
    run(numbers(2), eb.cached(load(source, "new")), reuse=first)


def test_a_file_that_is_only_written_does_not_count():
    @eb.cached
    def task(input):
        with Path("calls.log").open("a") as log:
            log.write("called\n")
        Path("scratch.txt").write_text(str(input))
        return Path("scratch.txt").read_text()

    first = run(numbers(2), task)
    Path("calls.log").unlink()
    assert hits(run(numbers(2), task)) == 2
    run(numbers(3), task, reuse=first)


def test_a_file_that_an_argument_names_matters_to_that_call_alone():
    task = eb.cached(lambda input: Path(f"{input}.txt").read_text())
    for n in range(3):
        Path(f"{n}.txt").write_text("old")
    run(numbers(3), task)
    Path("0.txt").write_text("new")
    again = run(numbers(3), task)
    assert (outputs(again), hits(again)) == (["new", "old", "old"], 2)


@pytest.mark.slow
def test_a_file_that_appears_or_is_read_natively_is_a_miss():
    polars = pytest.importorskip("polars")

    @eb.cached
    def task(input):
        return polars.read_parquet("pages.parquet")["text"][0] + str(Path("extra.txt").exists())

    found = []
    for text in ("a", "a", "b"):
        polars.DataFrame({"text": [text]}).write_parquet("pages.parquet")
        found += outputs(run(numbers(1), task))
    Path("extra.txt").touch()
    assert found + outputs(run(numbers(1), task)) == ["aFalse", "aFalse", "bFalse", "bTrue"]
    earlier = run(numbers(1), task, cache=False)
    run(numbers(2), task, reuse=earlier)
    polars.DataFrame({"text": ["c"]}).write_parquet("pages.parquet")
    with pytest.raises(eb.UsageError, match=r"pages\.parquet"):
        run(numbers(2), task, reuse=earlier)


def test_what_a_replayed_function_had_read_counts_for_its_callers():
    Path("prompt.txt").write_text("old")
    inner = eb.cached(lambda: Path("prompt.txt").read_text())
    run(numbers(1), lambda input: inner())
    outer = eb.cached(lambda input: inner())
    first = run(numbers(1), outer)
    assert hits(first) == 1
    Path("prompt.txt").write_text("new")
    assert outputs(run(numbers(1), outer)) == ["new"]
    with pytest.raises(eb.UsageError, match=r"the file \./prompt\.txt"):
        resume(first, outer)


def test_what_only_a_failed_call_read_does_not_hold_up_a_resume():
    def task(input):
        return Path("late.txt").read_text() if input else "early"

    first = run(numbers(2), task)
    Path("late.txt").write_text("late")
    assert outputs(resume(first, task)) == ["early", "late"]


@pytest.mark.slow
def test_what_a_worker_process_reads_counts():
    task = load(PROGRAMS["a prompt file"])
    first = run(numbers(1), task, executor="processes=1")
    resume(first, task)
    Path("prompt.txt").write_text("new")
    with pytest.raises(eb.UsageError, match=r"prompt\.txt"):
        resume(first, task)


def test_a_setting_that_the_caller_changes_is_no_state_of_the_function():
    settings = {"model": "", "calls": 0}

    @eb.cached
    def ask():
        settings["calls"] += 1
        return settings["model"]

    def task(input, model):
        settings["model"] = model
        return ask()

    found = [run(numbers(2), task, params={"model": model}) for model in "aba"]
    assert [(outputs(each)[1], hits(each)) for each in found] == [("a", 0), ("b", 0), ("a", 2)]


@pytest.mark.parametrize("named", ["index", "what the program"])
def test_what_cannot_be_read_is_named_once_and_needs_vouching_for(named, log):
    index = sqlite3.connect(":memory:", check_same_thread=False)

    def search(input):
        return index.execute("select 1").fetchone()

    def start(input):
        return subprocess.run([sys.executable, "-SI", "-c", ""], check=True).returncode

    task = search if named == "index" else start
    first = run(numbers(2), eb.cached(task), logger=log)
    [warning] = log.warnings
    assert named in warning and "key=" in warning
    assert hits(run(numbers(2), eb.cached(task))) == 0
    assert [hits(run(numbers(2), eb.cached(task, key="May"))) for _ in "12"] == [0, 2]

    with pytest.raises(eb.UsageError, match=f"cannot tell whether {named}.*allow_changed"):
        run(numbers(3), eb.cached(task), reuse=first)
    reusing = run(numbers(3), eb.cached(task), reuse=first, allow_changed=True)
    assert reusing.summary().reused_runs == 2
    assert resume(first, eb.cached(task), logger=log).status == "COMPLETED"
    assert named in log.warnings[-1]
    index.close()


def test_an_open_file_cannot_be_read_without_using_it_up(log):
    Path("prompt.txt").write_text("old")
    with Path("prompt.txt").open() as file:
        run(numbers(1), eb.cached(lambda input: file.read()), logger=log)
    assert "whether file has changed" in log.warnings[0]


def test_the_flag_allows_a_changed_task_to_reuse(cli, home):
    (home / "words.csv").write_text("input\na\n")
    command = ["run", "--dataset", "words.csv", "--name", "it"]
    cli(*command, "support:double")
    cli(*command, "builtins:len", "--reuse", "it", code=2)
    assert "1 reused" in cli(*command, "builtins:len", "--reuse", "it", "--allow-changed").stderr
    assert "Pass reuse" in cli(*command, "builtins:len", "--allow-changed", code=2).stderr


def test_only_hashes_of_arguments_are_stored(home):
    search = eb.cached(lambda connection, pwd: 1)
    secret = "".join(["hunter", "2"])
    run(numbers(1), lambda input: search(f"host=db password={secret}", {"any": secret}))
    assert not any(b"hunter2" in path.read_bytes() for path in home.glob("store.db*"))


def test_scoring_on_other_examples_keeps_only_outputs_of_what_the_task_saw():
    def examples(context, note="a"):
        return [{"id": "a", "input": "q", "expected": note, "metadata": {"context": context}}]

    def kept(task, changed):
        first = run(examples("old"), task)
        return outputs(eb.evaluate_experiment(first, [len], dataset=changed, progress=False))

    assert kept(lambda metadata: metadata["context"], examples("new")) == []
    assert kept(lambda metadata: metadata["context"], examples("old", "b")) == ["old"]
    assert kept(lambda expected: expected, examples("old", "b")) == []
    assert kept(lambda input: input, examples("new", "b")) == ["q"]


def test_hashes_of_an_earlier_scheme_are_not_known():
    def right(output):
        return True

    first, store = run(numbers(30), abs, [right]), store_of(eb.Client())
    [record] = store.experiments(first.id)
    old = replace(record.task, fingerprint={"": "function 0123456789abcdef"})
    scorers = {"right": replace(record.evaluators["right"], code=replace(old, name="right"))}
    store.replace_experiment(replace(record, task=old, evaluators=scorers), None)
    assert eb.check(run(numbers(30), abs, [right]), baseline=first.id, strict=True)
    for again in (lambda: resume(first.id, abs), lambda: run(numbers(1), abs, reuse=first.id)):
        with pytest.raises(eb.UsageError, match=r"earlier release.*allow_changed"):
            again()
    resume(first.id, abs, [right], allow_changed=True)
    assert resume(first.id, abs, [right]).status == "COMPLETED"


def judged_in(folder, port, rubric="strict", model="a"):
    """An experiment, as another machine would make it."""
    folder.mkdir()
    path = folder / "rubric.txt"
    path.write_text(rubric)
    text_path, calls, counter, lock = str(path), [], itertools.count(port), threading.Lock()
    llm = openai.OpenAI(base_url=f"http://127.0.0.1:{port}", api_key=f"key-{port}")
    logger = logging.getLogger(folder.name)

    def judge(output):
        with lock:
            calls.append(next(counter))
        logger.debug("%s", (llm.platform_headers(), text_path, model, os.environ.get("HOST")))
        return bool(path.read_text())

    os.environ["HOST"] = folder.name
    return run(numbers(30), abs, [judge])


@pytest.mark.slow
def test_a_strict_check_compares_contents_and_never_locations(home):
    baseline = judged_in(home / "laptop", 1)
    assert eb.check(judged_in(home / "ci", 2), baseline=baseline, strict=True)
    with pytest.raises(eb.CheckFailed, match=r"the file rubric\.txt"):
        eb.check(judged_in(home / "edited", 1, rubric="lax"), baseline=baseline, strict=True)
    with pytest.raises(eb.CheckFailed, match="the constant model"):
        eb.check(judged_in(home / "other", 1, model="b"), baseline=baseline, strict=True)


def test_a_file_that_the_task_made_is_no_part_of_an_evaluator():
    def task(input, word):
        Path(f"{input}.out").write_text(word)

    def written(input):
        return bool(Path(f"{input}.out").read_text())

    old, new = (run(numbers(30), task, [written], params={"word": word}) for word in "ab")
    assert eb.check(new, baseline=old, strict=True)


def test_a_file_that_is_opened_during_a_garbage_collection_crashes_nothing(script, monkeypatch):
    """Dask opens one in each full collection."""
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    code = """
        import contextvars, gc

        def task(input):
            variables, kept = [contextvars.ContextVar(str(n)) for n in range(8)], []
            gc.callbacks.append(lambda *_: open(__file__).close())
            gc.set_threshold(1)
            for _ in range(100):
                contextvars.copy_context().run(lambda: kept.extend(v.set([]) for v in variables))
            gc.set_threshold(700)
            gc.callbacks.pop()

        print(eb.run_experiment([{"input": 1}], task, progress=False).summary().failed)
    """
    assert script(code) == "0"
