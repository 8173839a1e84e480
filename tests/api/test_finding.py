"""Every way to name an experiment, against every function that takes one."""

import pytest
from support import correct, double, numbers, run

import evalbook as eb

# Each gives a reference to `old`, which is tagged and is in the store of `new`.
STORED = {
    "object": lambda old: old,
    "id": lambda old: old.id,
    "name": lambda old: "old",
    "tag": lambda old: "@production",
    "store file": lambda old: old.export("old.db") or "old.db",
}
FILES = {"export": lambda old: old.export("old.jsonl") or "old.jsonl"}


def fail_if_asked(messages):
    raise AssertionError("equal outputs need no judge")


# Each says how many of the old experiment's runs it reached.
BESIDE_ANOTHER = {
    "compare": lambda old, new: eb.compare(old, new).baseline.runs,
    "compare, as the candidate": lambda old, new: eb.compare(new, old).candidate.runs,
    "check": lambda old, new: eb.check(new, baseline=old).baseline.runs,
    "rank": lambda old, new: eb.rank([old, new]).paired,
    "rank, as the last": lambda old, new: eb.rank([new, old]).paired,
    "pairwise": lambda old, new: eb.pairwise(old, new, "?", model="m", llm=fail_if_asked).ties,
}
ALONE = {
    "get_experiment": lambda old, **at: len(eb.get_experiment(old, **at).runs),
    "get_experiment_info": lambda old, **at: 3 * eb.get_experiment_info(old, **at).repetitions,
    "get_experiment_runs": lambda old, **at: len(eb.get_experiment_runs(old, **at)),
    "resume": lambda old, **at: len(eb.resume_experiment(old, double, [correct], **at).runs),
    "evaluate": lambda old, **at: len(eb.evaluate_experiment(old, [abs], **at).runs),
    "tag": lambda old, **at: len(eb.tag_experiment(old, "next", **at).runs),
    "reuse": lambda old, **at: run(numbers(3), double, reuse=old, **at).summary().reused_runs,
    "update": lambda old, **at: len(eb.update_experiment(old, name="older", **at).runs),
}


@pytest.fixture
def old():
    """It is not in the default store."""
    found = run(numbers(3), double, [correct], experiment_name="old", client="other.db")
    return eb.tag_experiment(found, "production")


@pytest.mark.parametrize("way", STORED | FILES)
def test_beside_an_object_a_reference_is_sought_in_its_store(old, way):
    new, reference = (
        run(numbers(3), double, [correct], client="other.db"),
        (STORED | FILES)[way](old),
    )
    reached = {name: call(reference, new) for name, call in BESIDE_ANOTHER.items()}
    assert reached == dict.fromkeys(BESIDE_ANOTHER, 3)


@pytest.mark.parametrize("way", STORED)
def test_alone_it_is_sought_at_the_client(old, way):
    reference = STORED[way](old)
    reached = {name: call(reference, client="other.db") for name, call in ALONE.items()}
    assert reached == dict.fromkeys(ALONE, 3)


@pytest.mark.parametrize("name", ["get_experiment", "resume", "evaluate", "tag", "update"])
def test_a_file_of_results_is_not_taken_for_a_stored_experiment(old, name):
    with pytest.raises(eb.NotFoundError, match="Import it first"):
        ALONE[name](FILES["export"](old))


def test_another_experiment_says_whose_tag_is_meant(old):
    elsewhere = eb.create_dataset("elsewhere", numbers(4), client="other.db")
    eb.tag_experiment(run(elsewhere, double, [correct]), "production")
    new = run(numbers(3), double, [correct], client="other.db")
    assert eb.compare(new, "@production").candidate.id == old.id
    with pytest.raises(eb.UsageError, match="2 datasets have the tag"):
        eb.get_experiment("@production", client="other.db")
