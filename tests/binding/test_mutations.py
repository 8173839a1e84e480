"""Changes each literal and line of a program in turn. Whenever its output changes, its key must."""

import ast
import asyncio
import contextlib
import copy
import inspect
import json

import pytest
from programs import PROGRAMS, load, needs_its_imports, room_for_programs  # noqa: F401
from support import ROOT, completion, outputs, run

import evalbook as eb

# Each example gets a `task`. A model's reply is the request, so all that is sent is output.
AT_THE_RUN = """
class Found(Exception): pass
class Stopping:
    def __getattr__(self, name): return getattr(__import__("evalbook"), name)
    def create_dataset(self, *arguments, **options): pass
    def run_experiment(self, dataset, task, *arguments, **options): raise Found(task)
eb = Stopping()
try: main()
except Found as found: inner = found.args[0]
"""
EXAMPLES = {
    "retrieval_system": AT_THE_RUN + "task = lambda input: inner('When does the shop open?', 2)",
    "support_agent": AT_THE_RUN
    + "async def task(input): return await inner(['Hello'], prompt=CAREFUL)",
    "production_loop": "task = lambda input: [f(q) for f in (bot, fixed_bot) for q in QUESTIONS]",
    "judge_calibration": "task = lambda input: recorded_answer(dict(zip(COLUMNS, ROWS[0])))",
    "faithfulness_on_begin": "task = lambda input: recorded_response({'response': 'Yes.'})",
    "new_prompt_on_spans": """
import types
ROW = {"attributes.llm.prompt_template.variables": {"context": "a", "question": "b"}}
task = lambda input: with_new_prompt(types.SimpleNamespace(dataset_row=ROW))
""",
}


def mutants(source):
    tree = ast.parse(source)
    for at, node in enumerate(ast.walk(tree)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | int | float):
            mutant = copy.deepcopy(tree)
            list(ast.walk(mutant))[at].value += "x" if isinstance(node.value, str) else 1
            yield ast.unparse(mutant)
        body = getattr(node, "body", None)
        for line in range(len(body) if isinstance(body, list) else 0):
            mutant = copy.deepcopy(tree)
            list(ast.walk(mutant))[at].body[line] = ast.Pass()
            yield ast.unparse(mutant)


def answer_of(task):
    value = task(0)
    return json.loads(json.dumps(asyncio.run(value) if inspect.iscoroutine(value) else value))


def check_mutants(source, ending, record_property):
    needs_its_imports(source)
    original = answer_of(load(f"{source}\n{ending}"))
    assert outputs(run([{"input": 0}], eb.cached(load(f"{source}\n{ending}")))) == [original]
    made, telling = list(mutants(source)), 0
    for mutant in made:
        answer = original
        with contextlib.suppress(Exception):  # One that fails has no answer to get wrong.
            answer = answer_of(load(f"{mutant}\n{ending}"))
        if answer != original:
            telling += 1
            found = run([{"input": 0}], eb.cached(load(f"{mutant}\n{ending}")), record=False)
            assert outputs(found) != [original], mutant
    assert telling or len(made) < 100
    record_property("mutants", len(made))
    record_property("with another output", telling)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_mutant_of_a_program_gets_a_stale_answer(name, record_property):
    source = PROGRAMS[name].replace("$V", "old").replace("$W", "new")
    check_mutants(source, "", record_property)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_no_mutant_of_an_example_gets_a_stale_answer(name, model, record_property):
    model.respond = lambda body: completion(json.dumps(body))
    source = (ROOT / "examples" / f"{name}.py").read_text()
    check_mutants(source.partition('if __name__ == "__main__"')[0], EXAMPLES[name], record_property)
