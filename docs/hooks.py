"""Builds the site from pages that are written to be read in the repository."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    """The README is the first page, and the files that pages link to come along."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    linked = ("LICENSE", "examples/*.py", "examples/*.yml", "examples/*/*.ts")
    for path in (each for pattern in linked for each in ROOT.glob(pattern)):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    """Each line of the reference becomes a full entry, and the tests' words leave the fences."""
    if page.file.src_uri == "reference.md":
        markdown = re.sub(r"^- `([\w.]+)`: .*", r"::: evalbook.\1", markdown, flags=re.M)
    markdown = re.sub(r"^(```\w+) (norun|output)$", r"\1", markdown, flags=re.M)
    return markdown.replace("](../README.md", "](index.md").replace("](../", "](")


class FenceExamples(griffe.Extension):
    """A docstring ends with its example, which Markdown would take for a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring and ">>> " in obj.docstring.value:
            obj.docstring.value = obj.docstring.value.replace(">>> ", "```pycon\n>>> ", 1) + "\n```"
