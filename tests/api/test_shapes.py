"""An added example takes its dataset's shape, or is refused."""

import pytest
from sending import request, said, saved, span
from support import run

import evalbook as eb

CHAT = [{"role": "user", "content": "Hi"}]


def dataset_of(*pairs):
    return eb.create_dataset("d", [eb.Example(input=one, output=other) for one, other in pairs])


def test_bare_values_go_under_the_only_key_and_the_next_experiment_runs(cli):
    rows = [{"question": "a", "answer": "A"}]
    dataset = eb.create_dataset("d", rows, input_keys=["question"], output_keys=["answer"])
    cli("traces", "import", saved(request(span(1, attributes=said("c")))))
    dataset.add_examples([eb.Example(input="b", output="B")])
    dataset = dataset.add_examples(eb.get_traces("shop"))
    assert [(each.input, each.output) for each in dataset][1:] == [
        ({"question": "b"}, {"answer": "B"}),
        ({"question": "c"}, None),
    ]

    def right(output, expected):
        return output == expected["answer"] if expected else None

    experiment = run(dataset, lambda input: input["question"].upper(), [right])
    assert [each.output for each in experiment.runs.values()] == ["A", "B", "C"]
    assert [each.result.score for each in experiment.evaluation_runs] == [1, 1, None]


def test_what_is_there_in_the_datasets_shape_is_not_added_twice():
    dataset = dataset_of(({"質問": "a"}, {"答え": "A"}))
    assert len(dataset.add_examples([eb.Example(input="a", output="A")])) == 1


@pytest.mark.parametrize(
    ("stored", "added", "reason"),
    [
        (({"q": "a", "context": "c"}, 1), ("b", 1), "input is text, but .* 'q', 'context'"),
        (({"q": "a", "context": "c"}, 1), ({"q": "b"}, 1), "a dict with 'q', but"),
        (({"q": "a"}, 1), (CHAT, 1), "a list, but .* 'q', which holds text"),
        (({"q": "a"}, 1), ({"messages": CHAT}, 1), "a dict with 'messages', but"),
        (("a", 1), ({"q": "b"}, 1), "in this dataset it is text"),
        (("a", 1), (CHAT, 1), "a list, but in this dataset it is text"),
        ((CHAT, 1), ("b", 1), "text, but in this dataset it is a list"),
        (("a", {"x": 1, "y": 2}), ("b", "text"), "expected value is text"),
        (("a", {"x": 1}), ("b", {"y": 1}), "expected value is a dict with 'y'"),
    ],
)
def test_another_shape_is_refused_and_nothing_is_added(stored, added, reason):
    dataset = dataset_of(stored)
    examples = [eb.Example(id="fits", input=stored[0]), eb.Example(input=added[0], output=added[1])]
    with pytest.raises(eb.DataError, match=reason):
        dataset.add_examples(examples)
    assert len(eb.get_dataset("d")) == 1


@pytest.mark.parametrize(
    ("stored", "added"),
    [
        ([({"q": "a", "hint": "h"}, 1), ({"q": "b"}, 1)], ({"q": "c", "more": 1}, None)),
        ([*(({"q": n}, 1) for n in range(150)), ("text", 1)], ("more text", 1)),
        ([("a", "A")], ("b", ["B", "b"])),
        ([("a", {"x": 1, "y": 2})], ("b", {"x": 3})),
        ([("a", None)], ("b", {"x": 3})),
    ],
)
def test_what_varies_in_a_dataset_may_vary_in_an_addition(stored, added):
    *_, last = dataset_of(*stored).add_examples([eb.Example(input=added[0], output=added[1])])
    assert (last.input, last.output) == added
