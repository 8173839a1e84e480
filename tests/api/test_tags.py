"""Tags, and renaming."""

import json

import pytest
from support import correct, double, numbers, run

import evalbook as eb


def on(dataset, name, task=double, **options):
    examples = eb.create_dataset(dataset, numbers(3))
    return run(examples, task, [correct], experiment_name=name, **options)


def history(cli, *arguments):
    changes = json.loads(cli("experiments", "tags", *arguments, "--json").stdout)
    return [(each["tag"], each["change"], each["experiment_name"]) for each in changes]


def test_a_tag_moves_and_its_history_outlives_the_experiment(anywhere, cli):
    old, new = on("sums", "old"), on("sums", "new")
    for _ in range(2):
        assert eb.tag_experiment(old, "production").tags == ["production"]
    eb.tag_experiment("@production", "@本番")
    cli("experiments", "tag", "new", "production")
    assert [each.tags for each in eb.list_experiments()] == [["production"], ["本番"]]
    assert [each.id for each in eb.list_experiments(tag="本番")] == [old.id]
    assert eb.get_experiment_info("@production").id == new.id
    assert "new @production" in cli("experiments", "list", "--tag", "production").stdout

    with pytest.raises(eb.UsageError, match="is tagged @production"):
        eb.delete_experiment(new)
    with pytest.raises(eb.UsageError, match="'new' @production"):
        eb.delete_dataset("sums")
    assert "--force" in cli("experiments", "delete", "new", "--yes", code=2).stderr
    assert "--force" in cli("datasets", "delete", "sums", "--yes", code=2).stderr
    assert len(new.runs) == 3
    cli("experiments", "delete", "@production", "--yes", "--force")
    with pytest.raises(eb.NotFoundError, match="Choose from '@本番'"):
        eb.get_experiment("@production")
    assert history(cli, "production") == [
        ("production", "removed", "new"),
        ("production", "set", "new"),
        ("production", "set", "old"),
    ]
    assert eb.tag_experiment(old, "本番", remove=True).tags == []
    eb.tag_experiment(old, "last")
    cli("datasets", "delete", "sums", "--yes", "--force")
    assert history(cli) == []


def test_beside_a_candidate_a_tag_means_its_datasets():
    first, second = (eb.tag_experiment(on(name, name), "production") for name in "ab")
    with pytest.raises(eb.UsageError, match=f"{second.id} on 'b', {first.id} on 'a'"):
        eb.get_experiment("@production")
    candidate = on("a", "candidate", baseline="@production", reuse="@production")
    assert {each.reused_from for each in candidate.runs.values()} == set(first.runs)
    assert eb.compare("@production", candidate).baseline.id == first.id
    assert eb.check("candidate", baseline="@production", strict=False).baseline.id == first.id
    ranked = eb.rank(["@production", "candidate"]).entries
    assert {each.experiment.id for each in ranked} == {first.id, candidate.id}
    with pytest.raises(eb.NotFoundError, match="on the dataset of 'other'"):
        eb.compare("@production", on("c", "other"))


def test_a_name_that_begins_as_a_tag_does_is_still_found():
    tagged, named = eb.tag_experiment(on("sums", "plain"), "old"), on("sums", "@old")
    assert eb.get_experiment("@old").id == named.id
    with pytest.raises(eb.UsageError, match="would hide this tag"):
        eb.tag_experiment(named, "old")
    with pytest.raises(eb.UsageError, match="would hide a tag"):
        eb.update_experiment(tagged, name="@new")
    eb.update_experiment("@old", name="renamed")
    assert eb.get_experiment("@old").id == tagged.id


def test_wrong_calls_change_nothing(cli):
    def interrupted(input):
        raise KeyboardInterrupt

    experiment = on("sums", "it")
    for tag in ("", "@", "two words", "a,b", "a\nb", "a\0", "\ud800", "x" * 101, None):
        with pytest.raises(eb.UsageError, match="one word"):
            eb.tag_experiment(experiment, tag)
    with pytest.raises(eb.UsageError, match="has no tag"):
        eb.tag_experiment(experiment, "production", remove=True)
    for changes in ({}, {"name": " "}, {"name": "fine", "description": 1}):
        with pytest.raises(eb.UsageError):
            eb.update_experiment(experiment, **changes)
    with pytest.raises(KeyboardInterrupt):
        on("sums", "cut", interrupted)
    with pytest.raises(eb.UsageError, match="is interrupted"):
        eb.tag_experiment("cut", "production")
    assert (history(cli), eb.get_experiment(experiment).name) == ([], "it")


def test_a_name_given_while_it_runs_stays(anywhere, cli):
    def task(input):
        if input == 1:
            eb.update_experiment("first", name="zweite", description="Zeile\n二")
        return input

    found = eb.get_experiment(on("sums", "first", task, experiment_description="old").id)
    assert (found.name, found.description, found.status) == ("zweite", "Zeile\n二", "COMPLETED")
    cli("experiments", "rename", "zweite", "third")
    assert eb.get_experiment("third").description == "Zeile\n二"
    cli("experiments", "describe", "third", "")
    assert eb.get_experiment("third").description is None


def test_a_copy_leaves_the_other_stores_tags_and_names(cli):
    eb.tag_experiment(on("sums", "mine"), "production")
    cli("copy", "@production", "team.db")
    assert eb.update_experiment("mine", name="ours", client="team.db").tags == []
    eb.tag_experiment("ours", "staging", client="team.db")
    assert "already has" in cli("copy", "mine", "team.db").stderr
    assert eb.get_experiment("@staging", client="team.db").name == "ours"
