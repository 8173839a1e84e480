"""A run's options are declared once, and every function that takes them shows and checks them."""

import asyncio
import inspect
import pickle
import pydoc
import typing

import pytest

import evalbook as eb
from evalbook.engine.options import EngineOptions, NewRunOptions, Options, RecordOptions

GROUPS = {
    "run_experiment": NewRunOptions,
    "resume_experiment": EngineOptions,
    "evaluate_experiment": EngineOptions,
    "monitor": EngineOptions,
    "sweep": NewRunOptions,
    "import_experiment": RecordOptions,
}
GROUPS |= {f"async_{name}": group for name, group in GROUPS.items()}
DEFAULTS = {name: each.default for name, each in inspect.signature(Options).parameters.items()}


def test_every_option_has_a_type_and_a_default():
    assert typing.get_type_hints(NewRunOptions).keys() == DEFAULTS.keys()


@pytest.mark.parametrize("name", GROUPS)
def test_help_shows_every_option_with_its_type_and_default(name):
    function = getattr(eb, name)
    parameters = inspect.signature(function).parameters
    shown = pydoc.render_doc(function, renderer=pydoc.plaintext)
    for option, hint in typing.get_type_hints(GROUPS[name]).items():
        found = parameters[option]
        assert (found.annotation, found.default) == (hint, DEFAULTS[option])
        assert found.kind == found.KEYWORD_ONLY and str(found) in shown
    assert f"{name}(" in shown and "options" not in parameters
    assert pickle.loads(pickle.dumps(function)) is function


def test_a_wrong_keyword_is_refused_with_the_closest_name():
    with pytest.raises(TypeError, match=r"sweep\(\) got .* 'concurency'. Did you mean 'concurr"):
        eb.sweep([{"input": "a"}], {"upper": str.upper}, concurency=2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'retrys'"):
        asyncio.run(eb.async_evaluate_experiment("a", [len], retrys=2))
    assert eb.list_experiments() == []


def test_an_option_of_another_group_is_refused_and_not_ignored():
    with pytest.raises(TypeError, match="'repetitions'"):
        eb.resume_experiment("a", str.upper, repetitions=2)
    with pytest.raises(TypeError, match="'dry_run'"):
        eb.import_experiment([{"input": "a", "output": "A"}], dry_run=True)


def test_each_twin_scores_on_the_loop_that_awaits_it():
    rows, loops = [{"input": "a"}], []

    async def noted(output):
        loops.append(asyncio.get_running_loop())
        return True

    async def main():
        first = await eb.async_run_experiment(rows, str.upper, progress=False)
        await eb.async_resume_experiment(first, str.upper, [noted], progress=False)
        await eb.async_evaluate_experiment(first, {"again": noted}, progress=False)
        await eb.async_run_experiment(rows, str.upper, [noted], progress=False)
        await eb.async_sweep(rows, {"upper": str.upper}, [noted], progress=False)
        await eb.async_import_experiment([{"input": "a", "output": "A"}], [noted], progress=False)
        assert loops == [asyncio.get_running_loop()] * 5

    asyncio.run(main())
