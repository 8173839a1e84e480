import asyncio
import contextvars
import inspect
import json
import subprocess
import sys
import threading

import openai
import pytest
from support import correct, double, numbers, only_run, outputs, public_data, run, wait_until

import evalbook as eb


async def async_double(input):
    await asyncio.sleep(0)
    return 2 * input


@pytest.mark.parametrize("concurrency", [1, 4])
@pytest.mark.parametrize("task", [double, async_double, lambda x: async_double(x)])
def test_every_example_is_run_scored_and_stored_in_order(task, concurrency):
    async def slow_correct(output, expected):
        return output == expected

    evaluators = {"a": correct, "b": slow_correct, "c": lambda output: slow_correct(1, 2), "d": abs}
    ran = run(numbers(7), task, evaluators, concurrency=concurrency)
    stored = eb.get_experiment(ran.id)
    assert stored.status == "COMPLETED"
    assert outputs(stored) == [0, 2, 4, 6, 8, 10, 12]
    means = {name: metric.mean for name, metric in stored.summary().metrics.items()}
    assert means == {"a": 1, "b": 1, "c": 0, "d": 6}
    assert len(stored.evaluation_runs) == len(list(stored.evaluation_runs)) == 28


def test_recorded_gsm8k_systems_score_as_published_in_a_new_process(script):
    solutions = public_data("gsm8k/example_model_solutions.jsonl")
    systems = ["6b_finetuning", "175b_finetuning", "6b_verification", "175b_verification"]
    dataset = eb.create_dataset(
        "gsm8k", solutions, input_keys=["question"], output_keys=["ground_truth"]
    )

    def answer(text):
        return text.rpartition("A: ")[2].replace(",", "").strip()

    def right(output, expected):
        return answer(output) == answer(expected["ground_truth"])

    for system in systems:

        def replay(dataset_row, system=system):
            return dataset_row[system]["solution"]

        run(dataset, replay, [right], experiment_name=system, concurrency=8)
    printed = script(
        f"""
        metrics = [eb.get_experiment(name).summary().metrics["right"] for name in {systems}]
        print([(metric.labels["True"], metric.total) for metric in metrics])
        """
    )
    assert printed == str([(286, 1319), (458, 1319), (515, 1319), (742, 1319)])


@pytest.mark.parametrize("sync", [True, False])
def test_exactly_concurrency_runs_are_in_flight(sync):
    together, flying, peaks = threading.Barrier(10, timeout=20), set(), []

    def meet(input):
        flying.add(input)
        peaks.append(len(flying))
        together.wait()
        flying.discard(input)

    async def async_meet(input):
        flying.add(input)
        peaks.append(len(flying))
        async with asyncio.timeout(20):
            while len(peaks) < (input // 10 + 1) * 10:
                await asyncio.sleep(0.001)
        flying.discard(input)

    experiment = run(numbers(20), meet if sync else async_meet, concurrency=10)
    assert (experiment.summary().failed, max(peaks)) == (0, 10)


def test_sync_code_runs_on_the_callers_thread_and_may_start_its_own_loop():
    def task(input):
        return [threading.get_ident(), asyncio.run(async_double(input))]

    experiment = run(numbers(2), task, {"same": lambda output: output[0] == threading.get_ident()})
    assert outputs(experiment) == [[threading.get_ident(), 0], [threading.get_ident(), 2]]
    assert experiment.summary().metrics["same"].mean == 1


def test_the_plain_function_works_twice_inside_a_running_loop():
    async def notebook():
        return [outputs(run(numbers(2), async_double)) for _ in range(2)]

    assert asyncio.run(notebook()) == [[0, 2], [0, 2]]


def test_the_twin_uses_the_callers_loop():
    async def main():
        loop = asyncio.get_running_loop()

        async def task(input):
            return asyncio.get_running_loop() is loop

        both = (eb.async_run_experiment(numbers(2), task, progress=False) for _ in range(2))
        return list(map(outputs, await asyncio.gather(*both)))

    assert asyncio.run(main()) == [[True, True], [True, True]]


def test_a_uvloop_host_is_left_untouched(script):
    printed = script(
        """
        import asyncio, uvloop

        async def task(input):
            return input

        def state():
            loop = asyncio.get_running_loop()
            return loop, asyncio.get_event_loop_policy(), asyncio.run, type(loop).run_until_complete

        async def main():
            before = state()
            plain = eb.run_experiment([{"input": 1}], task, progress=False)
            twin = await eb.async_run_experiment([{"input": 1}], task, progress=False)
            print(plain.status, twin.status, state() == before)

        uvloop.run(main())
        """
    )
    assert printed == "COMPLETED COMPLETED True"


def test_an_async_task_can_run_an_experiment_of_its_own():
    async def outer(input):
        return outputs(run(numbers(2), async_double, record=False))

    assert outputs(run(numbers(1), outer)) == [[0, 2]]


def test_one_openai_client_of_each_sort_serves_two_experiments(model):
    sync_client, async_client = openai.OpenAI(), openai.AsyncOpenAI(max_retries=0)

    def request(input):
        return {"model": "m", "messages": [{"role": "user", "content": str(input)}]}

    def ask(input):
        return sync_client.chat.completions.create(**request(input)).choices[0].message.content

    async def async_ask(input):
        reply = await async_client.chat.completions.create(**request(input))
        return reply.choices[0].message.content

    for task in (ask, async_ask, ask, async_ask):
        assert outputs(run(numbers(3), task, concurrency=2)) == ["0", "1", "2"]


@pytest.mark.parametrize("concurrency", [1, 2])
def test_each_run_sees_the_callers_context_and_leaks_none(concurrency):
    variable = contextvars.ContextVar("variable")
    variable.set("caller")

    def task(input):
        seen = variable.get()
        variable.set("task")
        return seen

    async def async_task(input):
        return task(input)

    for each in (task, async_task):
        assert outputs(run(numbers(3), each, concurrency=concurrency)) == ["caller"] * 3


@pytest.mark.parametrize("stored", [True, False])
def test_repetitions_are_keyed_by_example_and_number(stored):
    dataset = eb.create_dataset("two", numbers(2)) if stored else numbers(2)
    experiment = run(
        dataset, lambda repetition: repetition, [float_of], repetitions=3, concurrency=4
    )
    keys = [
        (each.dataset_example_id, each.repetition, each.output) for each in experiment.runs.values()
    ]
    assert keys == [(id, n, n) for id in "01" for n in (1, 2, 3)]
    metric = experiment.summary().metrics["float_of"]
    assert (metric.mean, metric.scored, len(experiment.to_pandas())) == (2, 6, 6)


def float_of(output):
    return float(output)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError])
def test_a_failing_task_costs_one_run(error, sync):
    def task(input):
        if input == 1:
            raise error("bad")
        return 2 * input

    async def async_task(input):
        return task(input)

    experiment = run(numbers(3), task if sync else async_task, [correct])
    (failed,) = eb.get_experiment_runs(experiment, status="FAILED")
    assert (failed.dataset_example_id, failed.output, failed.evaluations) == ("1", None, {})
    assert failed.error == f"{error.__name__}: bad"
    assert "raise error" in failed.traceback and "evalbook/engine" not in failed.traceback
    assert experiment.status == "COMPLETED"


def test_the_first_error_of_each_kind_is_shown_before_the_next_task(log):
    shown = []

    def task(input):
        shown.append(len(log.errors))
        raise (KeyError if input == 3 else PermissionError)("wrong key")

    run(numbers(5), task, logger=log)
    assert shown == [0, 1, 1, 1, 2]
    assert "PermissionError: wrong key" in log.errors[0] and "Traceback" in log.errors[0]


def test_an_output_is_stored_before_it_is_scored():
    def finds_its_run(output):
        return bool(wait_until(lambda: eb.get_experiment_runs("early")))

    experiment = run(numbers(1), double, [finds_its_run], experiment_name="early")
    assert only_run(experiment).evaluations["finds_its_run"].result.score == 1


def test_a_dry_run_takes_the_same_path_and_writes_nothing(home):
    experiment = run(
        numbers(10), double, {"correct": correct, "none": lambda output: None}, dry_run=3
    )
    metrics = experiment.summary().metrics
    assert outputs(experiment) == [0, 2, 4]
    assert (metrics["correct"].scored, metrics["none"].skipped) == (3, 3)
    assert len(eb.get_trace(next(iter(experiment.runs.values())).trace_id)) == 4
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "count"), [({"dry_run": True}, 1), ({"dry_run": 99}, 5), ({"record": False}, 5)]
)
def test_an_unrecorded_run_on_a_stored_dataset_can_be_read(options, count):
    dataset = eb.create_dataset("five", numbers(5))
    experiment = run(dataset, double, [correct], **options)
    assert len(eb.get_experiment_runs(experiment)) == count
    assert (experiment.dataset_id, eb.list_experiments()) == (dataset.id, [])


def test_a_dataset_is_named_in_every_way(home):
    rows = [{"input": n, "part": "odd" if n % 2 else "even"} for n in range(4)]
    old = eb.create_dataset("parts", rows, split_key="part")
    new = eb.create_dataset("parts", rows[:1], split_key="part")
    (home / "saved.jsonl").write_text(json.dumps({"input": 9}))
    for given, wanted in [
        (old, [0, 2, 4, 6]),
        ("parts", [0]),
        (new.id, [0]),
        ({"dataset_id": old.id, "version_id": old.version_id, "splits": ["odd"]}, [2, 6]),
        ({"dataset_name": "parts"}, [0]),
        ("saved.jsonl", [18]),
        (home / "saved.jsonl", [18]),
    ]:
        assert outputs(run(given, double)) == wanted
    assert {each.name for each in eb.list_datasets()} == {"parts", "saved"}


def test_running_on_a_file_leaves_a_dataset_of_its_name_as_it_is(home):
    (home / "quiz.csv").write_text("question,answer\na,b\n")
    made = eb.create_dataset("quiz", "quiz.csv", input_keys=["question"], output_keys=["answer"])
    run("quiz.csv", lambda input: input)
    assert eb.get_dataset("quiz").version_id == made.version_id


def test_a_dataset_from_another_store_is_brought_along():
    dataset = eb.create_dataset("far", numbers(2), client="far.db")
    experiment = run(dataset, double, client="near.db")
    assert eb.get_dataset("far", client="near.db").version_id == dataset.version_id
    assert eb.list_experiments(client="near.db") == [experiment]
    assert eb.list_experiments(dataset) == []


def test_name_description_metadata_and_git_state_are_kept(home):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], text=True).strip()

    assert run(numbers(1), double).git is None
    git("init", "-q", "-b", "trial")
    (home / "prompt").write_text("a")
    git("add", "prompt")
    git("commit", "-qm", "first")
    assert run(numbers(1), double).git.dirty is False
    (home / "prompt").write_text("b")
    run(
        numbers(1),
        double,
        experiment_name="n",
        experiment_description="d",
        experiment_metadata={"t": 0},
    )
    info = eb.get_experiment_info("n")
    assert (info.description, info.metadata, info.created_at.tzname()) == ("d", {"t": 0}, "UTC")
    assert dict(info.git) == {"commit": git("rev-parse", "HEAD"), "branch": "trial", "dirty": True}


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"repetitions": 0},
        {"dry_run": -1},
        {"retries": -1},
        {"timeout": 0},
        {"rate_limit": float("nan")},
        {"max_cost": "1"},
        {"prices": {"m": 1}},
        {"logger": "stderr"},
        {"tracer_provider": "global"},
        {"experiment_metadata": [1]},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_by_name_before_anything_is_stored(options, home):
    with pytest.raises(eb.UsageError, match=next(iter(options))):
        run(numbers(1), double, **options)
    assert list(home.iterdir()) == []


def test_the_closing_summary_goes_to_stderr_unless_progress_is_off(capsys):
    eb.run_experiment(numbers(3), double, [correct], experiment_name="[red]x\x1b[2J")
    shown = capsys.readouterr()
    assert (shown.out, "3/3" in shown.err) == ("", True)
    assert "[red]x\\x1b[2J" in shown.err
    run(numbers(3), double, [correct])
    assert tuple(capsys.readouterr()) == ("", "")


def test_the_bar_shows_running_means_and_errors(capsys):
    eb.run_experiment(numbers(4), lambda input: 8 // input, [correct], progress=True)
    assert "correct 0.333 (n=3) · 1 failed" in capsys.readouterr().err


def test_importing_loads_nothing_heavy_and_creates_nothing(home):
    code = "import evalbook, sys; print({'sqlalchemy', 'numpy', 'opentelemetry'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert list(home.iterdir()) == []


@pytest.mark.parametrize(
    "name",
    ["run_experiment", "resume_experiment", "evaluate_experiment", "sweep", "import_experiment"],
)
def test_a_twin_has_the_same_parameters_and_says_the_same_of_them(name):
    plain, twin = getattr(eb, name), getattr(eb, f"async_{name}")
    assert inspect.signature(twin) == inspect.signature(plain)
    docs = map(inspect.getdoc, (plain, twin))
    assert len({doc.split("Args:")[1].split("\n\n")[0] for doc in docs}) == 1
