"""Describes the public interface as JSON. `python tests/released/interface.py` pins a release's."""

import dataclasses
import inspect
import json
from pathlib import Path

import click

import evalbook as eb
from evalbook.api.client import ScratchClient
from evalbook.cli import main
from evalbook.server.app import create_app
from evalbook.store.locations import ScratchStore

PINNED = Path(__file__).with_suffix(".json")


def describe():
    """Each public thing by name, with its parameters if it has any."""
    found = {}
    for module in (eb, eb.evaluators):
        for name in module.__all__:
            found |= _described(f"{module.__name__}.{name}", getattr(module, name))
    for value in _results():
        found |= _members(type(value).__name__, type(value), value)
    found |= dict(_commands("evalbook", main))
    for path, methods in create_app(ScratchStore(), None).openapi()["paths"].items():
        found |= {f"{method.upper()} {path}": [] for method in methods}
    return dict(sorted(found.items()))


def breaks(old, new):
    """What a program written against `old` could stumble on in `new`."""
    for name, before in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        after = new[name]
        yield from (f"{name} has lost or changed {each}" for each in before if each not in after)
        added = [each for each in after if each not in before]
        yield from (f"{name} now needs {each}" for each in added if each.endswith("(required)"))


def _results():
    """One of each type that users get back without importing it."""
    client, evaluator = ScratchClient(), eb.as_evaluator(len)
    dataset = eb.create_dataset("words", [{"input": "a"}], client=client)
    old, new = (
        eb.run_experiment(dataset, task, [evaluator], progress=False)
        for task in (str.upper, lambda input: input * 2)
    )
    eb.add_evaluation(next(iter(new.runs.values())), "person", 2)
    comparison, judged = eb.compare(old, new), eb.pairwise(old, old, "{input}", model="none")
    yield from (dataset, dataset.diff(dataset), evaluator, eb.agreement(new, "len", "person"))
    yield from (comparison.baseline, *comparison.improvements("len"), judged, *judged.judgements)


def _described(name, value):
    if not isinstance(value, type):
        return {name: _parameters(value) if callable(value) else []}
    built_by_users = (eb.Client, eb.EvaluationResult, eb.Example, eb.Usage, eb.CheckFailed)
    return {name: _parameters(value) if value in built_by_users else []} | _members(name, value)


def _members(name, cls, instance=None):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("evalbook")]
    names = {key for each in ours for key in vars(each)} | set(getattr(instance, "__dict__", ()))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    members = {key: getattr(cls, key, None) for key in names if not key.startswith("_")}
    return {
        f"{name}.{key}": _parameters(member) if inspect.isfunction(member) else []
        for key, member in members.items()
    }


def _parameters(function):
    described = ["awaitable"] * inspect.iscoroutinefunction(function)
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = " (required)" if each.default is each.empty else f"={each.default!r}"
        position = "" if each.kind == each.KEYWORD_ONLY else f"{place}: "
        described.append(f"{position}{each.name}{default}")
    return described


def _commands(name, command):
    words = []
    for place, each in enumerate(command.params):
        names = [*each.opts, *each.secondary_opts] if each.param_type_name == "option" else [place]
        shape = " flag" * getattr(each, "is_flag", False) + " repeats" * each.multiple
        words += (f"{word}{shape}{' (required)' * each.required}" for word in names)
    yield name, words
    if isinstance(command, click.Group):
        context = click.Context(command)
        for each in command.list_commands(context):
            yield from _commands(f"{name} {each}", command.get_command(context, each))


if __name__ == "__main__":
    now = describe()
    if PINNED.exists() and (broken := list(breaks(json.loads(PINNED.read_text()), now))):
        raise SystemExit("\n".join(broken))
    lines = (f"{json.dumps(name)}: {json.dumps(parts)}" for name, parts in now.items())
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
