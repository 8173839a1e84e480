"""The examples in the README, the manual and the docstrings run as written.

A page's blocks run in order, in one empty folder:
- `python` blocks run in one process. Add `norun` after the language to leave one out.
- A block with `title="name"` is saved as that file.
- In `console` blocks, each line after `$ ` runs and must exit 0, or N if it ends `# exit N`.
"""

import doctest
import importlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, completion

import evalbook as eb

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted(ROOT.glob("src/evalbook/**/*.py"))
    if ">>> " in path.read_text()
]

RUNNER = r"""
import linecache, pathlib, re, subprocess, sys

namespace = {"__name__": "__main__"}
blocks = re.findall(r"^```(.*?)\n(.*?)^```", pathlib.Path(sys.argv[1]).read_text(), re.M | re.S)
for number, (info, body) in enumerate(blocks):
    if title := re.search(r'title="(.+?)"', info):
        pathlib.Path(title[1]).write_text(body)
    elif info == "python":
        name = f"<block {number}>"
        linecache.cache[name] = len(body), None, body.splitlines(True), name
        exec(compile(body, name, "exec"), namespace)
    elif info == "console":
        for command in re.findall(r"^\$ (.*)", body.replace("\\\n", ""), re.M):
            wanted = re.search(r"# exit (\d+)$", command)
            code = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL).returncode
            assert code == int(wanted[1] if wanted else 0), f"{command} gave {code}"
"""


def obliging_reply(request):
    """Fills a requested JSON schema with its first choices, and otherwise echoes."""
    content = request["messages"][-1]["content"]
    if schema := request.get("response_format", {}).get("json_schema"):
        fields = schema["schema"]["properties"].items()
        content = json.dumps({name: each.get("enum", ["Because."])[0] for name, each in fields})
    return completion(content, request["model"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, script, model, monkeypatch):
    model.respond = obliging_reply
    monkeypatch.delenv("EVALBOOK_URL")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    script(RUNNER, page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_run(name):
    public = {each: getattr(eb, each) for each in eb.__all__}
    results = doctest.testmod(importlib.import_module(name), extraglobs=public)
    assert (results.failed, results.attempted > 0) == (0, True)
