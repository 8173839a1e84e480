"""A file keeps its examples' ids and its version, or stored experiments would no longer pair.

`pinned_ids.json` holds what a release gave. Add to it, and change nothing in it.
"""

import hashlib
import json
from pathlib import Path

import pytest
from support import ROOT, public_data
from test_dataset_files import KEYS, SAVED, save

import evalbook as eb

PINNED = json.loads(Path(__file__).with_name("pinned_ids.json").read_text())

ODD = {
    "scalars.yaml": (
        "- &a {input: yes, b: 1:30, c: 2024-01-02, d: 1.5, e: True, f: ~, g: '1', 1: 010, no: <<}\n"
        "- {<<: [*a, {z: 1e3, d: 0}], d: 2, h: !!str 3, i: !!int '4', j: =, null: .5}\n"
        "- input: |\n    Zwei\n    Zeilen\n  expected: >\n    二\n    行\n  k:\n"
    ),
    "documents.yaml": "input: a\n---\n---\n- input: b\n- input: a\n",
    "values.json": '{\n"input": 1.0\n}\n{"input": [NaN, 1e2, "\\ud800"]}\r[{"input": 1}]',
    "answers.csv": "input,ground_truth,expected_output,output,target\na,b,c,d,e\n",
    "unnamed.csv": "input,ground_truth\na,b\n",
}


def identity(name):
    """The version, and a hash of the examples' ids in their order."""
    how, home, reference = name.split(" ", 2)
    path, _, system = reference.partition("#")
    if home == "saved":
        source = save(path, (SAVED | ODD)[path])
    else:
        source = public_data(path) if home == "public" else ROOT / path
    if how == "results":
        experiment = eb.import_experiment(source, system=system or None, progress=False)
        version = experiment.dataset_version_id
        ids = [run.dataset_example_id for run in experiment.runs.values()]
    else:
        options = {"named": KEYS, "headless": {"columns": ["question", *"ABCD", "answer"]}}
        dataset = eb.create_dataset("d", source, **options.get(how, {}))
        version, ids = dataset.version_id, [example.id for example in dataset]
    return f"{version} {hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]}"


@pytest.mark.parametrize("name", PINNED)
def test_a_file_has_the_ids_and_the_version_that_it_had(name):
    assert identity(name) == PINNED[name]
