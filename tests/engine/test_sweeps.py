"""Several variants on the one engine."""

import asyncio
import itertools
import json
import signal
from collections import Counter
from types import SimpleNamespace

import openai
import pytest
from openinference.instrumentation.openai import OpenAIInstrumentor
from servers import postgres, served  # noqa: F401
from support import correct, numbers, outputs, wait_until

import evalbook as eb
from evalbook.store.sql import SqlStore


def sweep(*arguments, **options):
    return eb.sweep(*arguments, **{"progress": False, **options})


def times(input, factor, offset=0):
    return input * factor + offset


def accurate(input, share):
    """Right on this share of the examples."""
    return 2 * input if input * 37 % 100 < 100 * share else -1


def statuses(found):
    return [each.status for each in found.experiments]


def test_variants_share_a_read_of_each_example(monkeypatch):
    reads, read = Counter(), SqlStore.examples

    def counted(*arguments):
        page = read(*arguments)
        reads.update(each.id for each in page)
        return page

    monkeypatch.setattr(SqlStore, "examples", counted)
    found = sweep(numbers(60), times, grid={"factor": range(8)})
    assert statuses(found) == ["COMPLETED"] * 8
    assert sorted(reads.values())[30] == 1


def test_each_combination_is_an_ordinary_experiment():
    grid = {"factor": [1, 2], "offset": {"none": 0, "ten": 10}}
    found = sweep(numbers(3), times, [correct], grid=grid, name="模型")
    assert [each.name for each in found.experiments] == [
        f"模型/factor={factor},offset={offset}" for factor in (1, 2) for offset in ("none", "ten")
    ]
    assert outputs(found.experiments[3]) == [10, 12, 14]
    assert found.experiments[3].params == {"factor": 2, "offset": "ten"}
    assert {each.sweep for each in eb.list_experiments()} == {found.id}
    assert eb.get_sweep("模型") == eb.get_sweep(found.id) == found
    with pytest.raises(eb.UsageError, match="Call sweep again"):
        eb.resume_experiment(found.experiments[0], times)


def test_tasks_and_listed_variants():
    tasks = {"times": times, "plus": lambda input, factor, offset: input + factor + offset}
    running = eb.async_sweep(numbers(2), tasks, grid=[{"factor": 5}], params={"offset": 1})
    found = asyncio.run(running)
    assert list(map(outputs, found.experiments)) == [[1, 6], [6, 7]]
    assert found.experiments[1].params == {"offset": 1, "task": "plus", "factor": 5}
    assert eb.resume_experiment(found.experiments[0], times, progress=False).status == "COMPLETED"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "must name what to vary"),
        ({"grid": {}}, "must name what to vary"),
        ({"grid": []}, "must name what to vary"),
        ({"grid": {"factor": []}}, "grid is empty"),
        ({"grid": {"factor": "12"}}, "must be a list"),
        ({"grid": {"factor": [1, 2, 1]}}, "factor=1 twice"),
        ({"grid": [{"factor": 1, "offset": 2}, {"offset": 2, "factor": 1}]}, "twice"),
        ({"grid": {"facter": [1]}}, "Did you mean 'factor'"),
        ({"grid": {"factor": range(40), "offset": range(26)}}, "1,040 variants"),
        ({"grid": {"factor": itertools.count()}}, "limit is 1,000"),
        ({"grid": {"factor": [1]}, "params": {"factor": 2}}, "also given apart"),
        ({"grid": {"factor": [1]}, "race": "corect"}, "Did you mean 'correct'"),
        ({"grid": {"factor": [1]}, "margin": -1}, "from 0 up"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_call(options, message):
    with pytest.raises(eb.UsageError, match=message):
        sweep(numbers(2), times, [correct], **options)
    assert eb.list_datasets() == []


def test_variants_share_one_concurrency_and_advance_through_one_order():
    calls, flying, most = [], set(), []

    async def task(input, variant):
        calls.append((variant, input))
        flying.add((variant, input))
        most.append(len(flying))
        await asyncio.sleep(0.002 * variant)
        flying.remove((variant, input))

    sweep(numbers(30), task, grid={"variant": [0, 1, 2]}, concurrency=4)
    orders = [[n for each, n in calls if each == variant] for variant in range(3)]
    assert orders[0] == orders[1] == orders[2] != list(range(30))
    assert [variant for variant, _ in calls] == [0, 1, 2] * 30
    assert max(most) == 4


def test_one_budget_stops_them_all_and_they_can_still_be_ranked(model, request):
    def ask(input, share):
        messages = [{"role": "user", "content": "hi"}]
        client.chat.completions.create(model="m", messages=messages)
        return accurate(input, share)

    client = openai.OpenAI()
    OpenAIInstrumentor().instrument()
    request.addfinalizer(OpenAIInstrumentor().uninstrument)
    limits = {"max_cost": 25, "prices": {"m": (100_000, 0)}}
    found = sweep(numbers(50), ask, [correct], grid={"share": [0, 1]}, **limits)
    assert (len(model.requests), statuses(found)) == (25, ["STOPPED"] * 2)
    ranking = found.ranking()
    assert (ranking.paired, ranking.best, ranking.cheapest(1)) == (12, None, None)
    assert [(each.rank, each.cost) for each in ranking.entries] == [((1, 1), 1), ((2, 2), 1)]
    assert "Unfinished, so no best is named" in repr(ranking)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_429_holds_up_only_the_variant_that_got_it(concurrency):
    done = Counter()

    class Refused(Exception):
        response = SimpleNamespace(status_code=429, headers={"retry-after": "0.05"})

    def task(input, model):
        if model == "busy" and done["free"] < 40:
            raise Refused
        done[model] += 1

    found = sweep(numbers(40), task, grid={"model": ["busy", "free"]}, concurrency=concurrency)
    assert [each.summary().failed for each in found.experiments] == [0, 0]
    assert done == {"busy": 40, "free": 40}


@pytest.mark.slow
def test_a_race_drops_the_beaten_and_says_what_that_saved(capsys):
    grid = {"share": [0.1, 0.9, 0.3]}
    found = sweep(numbers(200), accurate, [correct], grid=grid, race=True, progress=True)
    assert statuses(found) == ["STOPPED", "COMPLETED", "STOPPED"]
    best, second, third = (ranking := found.ranking()).entries
    assert (ranking.best, best.rank, second.rank) == (best, (1, 1), (2, 3))
    assert (second.beaten_by, second.interval) == ("accurate/share=0.9", None)
    assert third.n == third.dropped_after == len(third.experiment.runs) < second.dropped_after < 60
    assert third.mean == third.experiment.summary().metrics["correct"].mean < third.winners_mean
    saved = 400 - second.dropped_after - third.dropped_after
    shown = capsys.readouterr().err
    assert f"saved {saved} of 600 calls" in shown and "share=0.1  dropped" in shown

    finished = sweep(numbers(200), accurate, [correct], grid=grid, resume=True, race=False)
    assert [each.mean for each in finished.ranking().entries] == [0.9, 0.3, 0.1]


@pytest.mark.slow
def test_a_race_counts_in_its_order_whenever_results_arrive():
    async def slow(input, share):
        await asyncio.sleep(0.01 * (input % 3) * (share > 0.5))
        return accurate(input, share)

    def outcome(task, concurrency):
        options = {"grid": {"share": [0.9, 0.5]}, "race": True, "concurrency": concurrency}
        loser = sweep(numbers(300), task, [correct], **options).ranking().entries[1]
        return loser.dropped_after, loser.mean, loser.winners_mean

    assert outcome(slow, 16) == outcome(accurate, 1)


@pytest.mark.slow
def test_failures_never_drop_a_variant_but_one_that_only_fails_is_stopped(home):
    calls = Counter()

    def task(input, kind):
        calls[kind] += 1
        if (kind == "late" and calls[kind] <= 16) or (
            kind == "down" and not (home / "up").exists()
        ):
            raise ConnectionError
        return accurate(input, 0.9 if kind == "late" else 0.8)

    options = {"grid": {"kind": ["down", "late", "steady"]}, "race": True}
    found = sweep(numbers(100), task, [correct], **options)
    assert (statuses(found), calls["down"]) == (["STOPPED", "COMPLETED", "COMPLETED"], 50)
    assert found.ranking().best is None and "every run failed" in repr(found.ranking())
    (home / "up").touch()
    again = sweep(numbers(100), task, [correct], resume=True, **options)
    assert [each.summary().failed for each in again.experiments] == [0, 0, 0]


def test_a_race_without_bounds_is_refused_after_one_call():
    calls = []

    def task(input, share):
        calls.append(input)
        return share * 10

    def error(output):
        return output

    options = {"grid": {"share": [0.1, 0.9]}, "race": True, "concurrency": 8}
    with pytest.raises(eb.UsageError, match=r"bounds=\(low, high\)"):
        sweep(numbers(100), task, [error], **options)
    assert len(calls) == 1
    bounded = eb.as_evaluator(error, direction="minimize", bounds=(0, 10))
    best, loser = sweep(numbers(100), task, [bounded], resume=True, **options).ranking().entries
    assert (best.mean, loser.mean, loser.winners_mean) == pytest.approx((1, 9, 1))


@pytest.mark.slow
def test_whole_clusters_are_ordered_and_counted():
    examples = [each | {"metadata": {"page": each["input"] // 10}} for each in numbers(400)]
    options = {"grid": {"share": [1, 0]}, "race": True, "cluster": "page"}
    loser = sweep(examples, accurate, [correct], **options).ranking().entries[1]
    pages = Counter(int(each.dataset_example_id) // 10 for each in loser.experiment.runs.values())
    assert (loser.dropped_after, list(pages.values())) == (110, [10] * 11)


@pytest.mark.slow
def test_a_resume_keeps_the_clusters_and_a_drop_falls_with_them():
    examples = [each | {"metadata": {"page": each["input"] // 10}} for each in numbers(200)]

    def dropped_after(name, shares, **options):
        found = sweep(examples, accurate, [correct], grid={"share": shares}, name=name, **options)
        return found.ranking().entries[-1].dropped_after

    dropped_after("kept", [1], race=True, cluster="page")
    assert dropped_after("kept", [1, 0], race=True, resume=True) == 110
    assert dropped_after("declared late", [1, 0], race=True) < 20
    assert dropped_after("declared late", [1, 0], race=True, resume=True, cluster="page") == 110


def test_a_sweep_is_ranked_beside_other_experiments(cli):
    examples = [each | {"metadata": {"page": each["input"] // 10}} for each in numbers(40)]
    found = sweep(examples, accurate, [correct], grid={"share": [1, 0]}, name="s", cluster="page")
    live = eb.run_experiment(examples, accurate, [correct], params={"share": 0.5}, progress=False)
    ranking = eb.rank([live, found])
    assert [each.params["share"] for each in ranking.entries] == [1, 0.5, 0]
    assert len(ranking.contenders) == 3  # Four pages settle nothing.
    assert "s/share=1" in cli("rank", "accurate", "s").output
    assert "is one experiment" in cli("rank", "accurate", code=2).output
    with pytest.raises(eb.UsageError, match=r"or a value in params= \(--param\)"):
        eb.run_experiment(examples, accurate)


@pytest.mark.parametrize("race", [False, True])
def test_a_new_value_runs_only_the_new_variants(race):
    calls = Counter()

    def task(input, share):
        calls[share] += 1
        return accurate(input, share)

    first = sweep(numbers(100), task, [correct], grid={"share": [0.2, 0.8]}, race=race)
    calls.clear()
    options = {"grid": {"share": [0.1, 0.2, 0.8]}, "race": race, "resume": True}
    second = sweep(numbers(100), task, [correct], **options)
    assert (second.id, second.experiments[1:], list(calls)) == (first.id, first.experiments, [0.1])
    assert (calls[0.1] < 50) == race


def test_a_changed_value_under_an_old_label_is_refused():
    sweep(numbers(1), times, grid={"factor": {"big": 5}})
    with pytest.raises(eb.UsageError, match="setting factor"):
        sweep(numbers(1), times, grid={"factor": {"big": 6}}, resume=True)


def test_a_dry_run_projects_the_whole_sweep(capsys):
    eb.sweep(numbers(50), times, [correct], grid={"factor": [1, 2, 3]}, dry_run=2)
    assert "All 150 runs would take" in capsys.readouterr().err
    assert eb.list_experiments() == []


@pytest.mark.parametrize("where", ["processes", "dask", "postgres", "server"])
def test_a_race_ends_alike_wherever_it_runs(where, request, home):
    def outcome(**options):
        def task(input, share):
            return 2 * input if input * 37 % 100 < 100 * share else -1

        scorer = {"correct": lambda output, expected: output == expected}
        grid = {"share": {"low": 0.2, "high": 0.9}}
        found = sweep(numbers(80), task, scorer, grid=grid, race=True, concurrency=2, **options)
        return [(each.params, each.mean, each.dropped_after) for each in found.ranking().entries]

    if where == "server":
        with served(str(home / "served.db")) as url:
            assert outcome(client=url) == outcome()
    elif where == "dask":
        from distributed import Client

        with Client(
            processes=False, n_workers=1, dashboard_address=None, protocol="inproc"
        ) as dask:
            assert outcome(executor=dask) == outcome()
    elif where == "postgres":
        assert outcome(client=request.getfixturevalue("postgres")) == outcome()
    else:
        assert outcome(executor="processes") == outcome()


RACE = """
    import sys, time

    def task(input, share):
        with open("calls", "a") as file:
            print(input, share, file=file)
        time.sleep(0.015)
        return input * 37 % 100 < 100 * share

    examples = [{"input": n} for n in range(100)]
    found = eb.sweep(examples, task, {"right": lambda output: output}, name=sys.argv[1],
                     grid={"share": [0.2, 0.85, 0.9]}, race=True, resume=True, concurrency=4)
    for each in found.ranking().entries:
        print(each.params, each.mean, each.rank, each.dropped_after)
"""


def test_a_sweep_that_is_killed_and_resumed_equals_an_undisturbed_one(start, script, home):
    def calls():
        return (home / "calls").read_text().splitlines()

    (home / "calls").touch()
    for number, count in ((signal.SIGKILL, 30), (signal.SIGINT, 70), (signal.SIGKILL, 130)):
        process = start(RACE, "killed")
        wait_until(lambda: len(calls()) >= count)  # noqa: B023
        process.send_signal(number)
        assert ("with resume=True" in process.communicate()[1]) == (number == signal.SIGINT)
    resumed = script(RACE, "killed")
    assert len(calls()) - len(set(calls())) <= 2 * 4
    assert resumed == script(RACE, "undisturbed")


def test_the_commands(cli, home):
    (home / "system.py").write_text(
        "def times(input, factor, unit): return f'{int(input) * factor}{unit}'\n"
        "def correct(output, expected): return output == expected\n"
    )
    (home / "sums.csv").write_text(
        "input,expected\n" + "".join(f"{n},{2 * n}m\n" for n in range(40))
    )
    common = "system.py:times", "--dataset", "sums.csv", "-e", "system.py:correct"
    printed = cli("sweep", *common, "--grid", "factor=1,2", "--param", "unit=m", "--race").stdout
    assert printed.startswith("Pick factor=2: on 40 examples") and "The race dropped 1" in printed
    ranked = json.loads(cli("rank", "times", "--json", "--margin", 0).stdout)
    assert (ranked["best"]["params"], ranked["cheapest"]) == ({"unit": "m", "factor": 2}, None)
    cli("resume", "times/factor=1")
    cli("run", *common, "--param", "factor=2", "--param", 'unit="m"', "--name", "alone")
    assert cli("rank", "alone", "times/factor=1", "--markdown").stdout.startswith("**Pick alone")
    assert "is empty" in cli("sweep", *common, "--grid", "factor=1,,2", code=2).stderr
