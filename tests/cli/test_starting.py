"""What a command costs before it does its work."""

import pytest

import evalbook as eb

pytestmark = pytest.mark.slow

HEAVY = {
    *("alembic", "fastapi", "genai_prices", "httpx", "jinja2", "jsonschema", "narwhals", "numpy"),
    *("openai", "opentelemetry", "pandas", "rapidfuzz", "regex", "rich", "yaml"),
    *("scipy", "scipy.stats", "sqlalchemy", "sqlalchemy.dialects.postgresql"),
    *("evalbook.engine.runner", "evalbook.evaluators", "evalbook.importers.storing"),
}
LISTING = {"rich", "sqlalchemy"}
VERDICT = {*LISTING, "evalbook.evaluators", "numpy", "opentelemetry", "rapidfuzz", "regex", "scipy"}

PROGRAM = """
import atexit, runpy, sys
atexit.register(lambda: print(*sys.modules))
runpy.run_module("evalbook", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("command", "loaded"),
    [
        ("--help", set()),
        ("datasets list", LISTING),
        ("experiments list", {*LISTING, "numpy", "rapidfuzz", "regex"}),
        ("compare old new", VERDICT),
    ],
)
def test_a_command_loads_only_these_heavy_modules(script, command, loaded):
    def correct(output, expected):
        return output == expected

    dataset = eb.create_dataset("letters", [{"input": each, "expected": each} for each in "abc"])
    for name, task in (("old", str.upper), ("new", str.lower)):
        eb.run_experiment(dataset, task, [correct], experiment_name=name, progress=False)
    assert HEAVY & set(script(PROGRAM, *command.split()).splitlines()[-1].split()) == loaded


def test_the_users_code_is_collected_as_usual(script, home):
    (home / "words.csv").write_text("input\na\n")
    (home / "bot.py").write_text(
        "import gc\n"
        "log = open('log.txt', 'w')\n"
        "def answer(input):\n"
        "    is_walked = any(each is answer for each in gc.get_objects())\n"
        "    return log.write(f'{gc.isenabled()} {is_walked}')\n"
    )
    script(PROGRAM, "run", "bot.py:answer", "--dataset", "words.csv")
    assert (home / "log.txt").read_text() == "True True"  # Written only as the process ends.
