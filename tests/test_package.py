import os
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

import evalbook as eb


@pytest.mark.slow
def test_the_demo_runs_from_a_built_wheel_alone(home):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", home]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        wheel.extractall(home / "installed")
        packed = set(wheel.namelist())
    sources = (path for path in ROOT.glob("src/evalbook/**/*.*") if "__pycache__" not in path.parts)
    assert {path.relative_to(ROOT / "src").as_posix() for path in sources} <= packed

    environment = {**os.environ, "PYTHONPATH": str(home / "installed")}
    code = "import evalbook.cli; print(evalbook.__file__); evalbook.cli.main(['demo'])"
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.startswith(str(home / "installed"))
    assert [len(each.runs) for each in eb.list_experiments() if not each.sweep] == [120, 120]
    assert eb.get_sweep("demo-race").ranking().entries[-1].dropped_after


@pytest.mark.slow
def test_the_example_tries_a_new_prompt_on_exported_spans(model):
    example = ROOT / "examples" / "new_prompt_on_spans.py"
    subprocess.run([sys.executable, example], check=True, capture_output=True)
    prompts = [request["messages"][0]["content"] for request in model.requests]
    assert any(
        each.endswith("alone.\n\nThe shop opens at nine.\n\nWhen do you open?") for each in prompts
    )
    assert eb.get_experiment("with_new_prompt").summary().metrics["like_production"].scored == 3
