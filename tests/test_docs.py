"""The examples in the README, the manual and the docstrings run as written.

A page's blocks run in order, in one empty folder:
- `python` blocks run in one process. Add `norun` after the language to leave one out.
- A block with `title="name"` is saved as that file.
- In `console` blocks, each line after `$ ` runs and must exit 0, or N if it ends `# exit N`.
- Lines below a command, and a `text output` block below a `python` one, are what it must print.
  Spacing, times and ids may differ, and `...` stands for anything.

Python takes longer to start than most commands to run, so a plain `evalbook` command is a fork of
a process that has imported the command line and run nothing. Other lines go to the shell.
"""

import doctest
import importlib
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, obliging_reply

import evalbook as eb

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_PAGES = {"README.md", "tutorial.md"}
MARKED_PAGES = [
    pytest.param(page, marks=() if page.name in QUICK_PAGES else pytest.mark.slow)
    for page in PAGES
    if re.search(r"^```(python|console)$", page.read_text(), re.M)
]
MODULES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted(ROOT.glob("src/evalbook/**/*.py"))
    if re.search(r"^ *>>> ", path.read_text(), re.M)
]

RUNNER = r"""
import atexit, contextlib, doctest, importlib, io, linecache, multiprocessing, os, pathlib
import pkgutil, re, shlex, subprocess, sys, tempfile
from concurrent.futures import ProcessPoolExecutor

import evalbook._exports, evalbook.cli

for module in pkgutil.iter_modules(evalbook.cli.__path__, "evalbook.cli."):
    importlib.import_module(module.name)

def run_evalbook(arguments, output):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    sys.argv = arguments
    try:
        evalbook.cli.main(prog_name="evalbook")
    finally:
        atexit._run_exitfuncs()  # A forked process would skip them.

def run(command):
    with tempfile.TemporaryFile() as output:
        if command.startswith("evalbook ") and not re.search(r"[<>|&;$*]", command):
            arguments = shlex.split(command, comments=True)
            process = FORK.Process(target=run_evalbook, args=(arguments, output))
            process.start()
            process.join()
            code = process.exitcode
        else:
            code = subprocess.run(
                command, shell=True, input="", stdout=output, stderr=output
            ).returncode
        output.seek(0)
        return code, output.read().decode()

FORK = multiprocessing.get_context("fork")
terminal = ProcessPoolExecutor(1, FORK)
terminal.submit(int).result()  # Forks now, before a block has imported or opened anything.

def require(shown, printed):
    varying = r"\b[\d.]+ (µs|ms|s)\b|\b[0-9a-f]{12}\b|\d{4}-\d\d-\d\d \d\d:\d\d|─+"
    wanted, got = (" ".join(re.sub(varying, "_", each).split()) for each in (shown, printed))
    same = doctest.OutputChecker().check_output(wanted, got, doctest.ELLIPSIS)
    assert same, f"The page shows:\n{shown}\nBut it prints:\n{printed}"

namespace = {"__name__": "__main__"}
blocks = re.findall(r"^```(.*?)\n(.*?)^```", pathlib.Path(sys.argv[1]).read_text(), re.M | re.S)
for number, (info, body) in enumerate(blocks):
    if title := re.search(r'title="(.+?)"', info):
        pathlib.Path(title[1]).write_text(body)
    elif info == "python":
        name = f"<block {number}>"
        linecache.cache[name] = len(body), None, body.splitlines(True), name
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(body, name, "exec"), namespace)
    elif info == "text output":
        require(body, printed.getvalue())
    elif info == "console":
        for part in re.split(r"^\$ ", body.replace("\\\n", ""), flags=re.M)[1:]:
            command, _, shown = part.partition("\n")
            wanted = re.search(r"# exit (\d+)$", command)
            code, said = terminal.submit(run, command).result()
            assert code == int(wanted[1] if wanted else 0), f"{command}\n{said}"
            require(shown.strip() or "...", said)
"""


@pytest.mark.parametrize("page", MARKED_PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, script, model, monkeypatch):
    model.respond = obliging_reply
    monkeypatch.delenv("EVALBOOK_URL")
    monkeypatch.setenv("PYTHONUTF8", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script(RUNNER, page)


def test_a_page_that_shows_other_output_fails(home, start):
    (home / "page.md").write_text("```console\n$ echo 0.75 in 3 ms\n0.57 in 4 ms\n```\n")
    assert "But it prints:\n0.75" in start(RUNNER, "page.md").communicate()[1]


def test_a_page_whose_command_fails_fails(home, start):
    (home / "page.md").write_text("```console\n$ evalbook experiments show absent\n```\n")
    error = start(RUNNER, "page.md").communicate()[1]
    assert re.search(r"AssertionError: evalbook experiments show absent\n.*absent", error, re.S)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_run(name):
    public = {each: getattr(eb, each) for each in eb.__all__}
    results = doctest.testmod(importlib.import_module(name), extraglobs=public)
    assert (results.failed, results.attempted > 0) == (0, True)
