"""A baseline file that an older version of an evaluator scored can be scored again in place."""

from pathlib import Path

import pytest
from support import run

import evalbook as eb
from evalbook import evaluators as ev
from evalbook.binding.evaluator import Identity
from evalbook.evaluators.fields import Fields, unit_evaluator


@pytest.mark.slow
def test_evaluate_takes_a_baseline_file(cli, script):
    identity = Identity("contains", {"fields": Fields(None)}, version=2)
    older = unit_evaluator(lambda output, expected: expected in output, "contains", identity)
    examples = [{"input": f"ANSWER: {letter}", "expected": "A"} for letter in "ABCD"]
    baseline = run(examples, lambda input: input, [older], client="elsewhere.db")
    baseline.export("main.db")
    candidate = run(examples, lambda input: input, [ev.contains()])
    cli("check", candidate.id, "--baseline", "main.db", "--strict", code=1)
    command = "evaluate", "main.db", "-e", "evalbook.evaluators:contains"
    script("from evalbook.cli import main; main()", *command)
    cli("check", candidate.id, "--baseline", "main.db", "--strict")
    # The one file is all that is committed.
    Path("copy.db").write_bytes(Path("main.db").read_bytes())
    assert eb.get_experiment("copy.db").summary().metrics["contains"].mean == 0.25
    cli("experiments", "export", eb.list_experiments()[0].id, "main.db")
