import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring import fields, replayed

import evalbook as eb
from evalbook import words
from evalbook.report.html.diff import side_by_side
from evalbook.report.html.values import shown
from evalbook.values import canonical

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([1.0, "1", "", " ", "a b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=6,
)


def marks(old, new, limit=None):
    return [
        [
            (block.label, piece.text)
            for block in side.blocks
            for piece in block.pieces
            if piece.changed
        ]
        for side in side_by_side(old, new, limit)
    ]


@pytest.mark.parametrize(
    ("old", "new", "removed", "added"),
    [
        ("Paris", "Paris\n", [], ["↵\n"]),
        ("a b c", "a  b  c", ["·b·"], ["··b··"]),
        ("a\r\nb", "a\nb", ["\\r↵\n"], ["↵\n"]),
        ("10 km", "10\xa0km", ["·"], ["\\xa0"]),
        ("caf\xe9", "cafe\u0301", ["caf\\xe9"], ["cafe\\u0301"]),
        ("", " ", [], ["·"]),
        (1, True, ["1"], ["true"]),
        (None, "null", [], ['"', '"']),
        ("यह किताब है", "यह कुताब है", ["किताब"], ["कुताब"]),
    ],
    ids=range(9),
)
def test_a_difference_that_cannot_be_seen_is_spelled_out(old, new, removed, added):
    assert [[text for _, text in side] for side in marks(old, new)] == [removed, added]


def test_json_is_compared_by_its_structure():
    old = {"id": 7, "order": {"items": [{"sku": "a", "n": 1}, {"sku": "b", "n": 2}], "note": "x"}}
    items = [{"sku": "new"}, {"n": 1, "sku": "a"}, {"n": 3, "sku": "b"}]
    assert marks(old, {"order": {"items": items}, "id": 7}) == [
        [("order.items[1].n", "2"), ("order.note", "x")],
        [("order.items[0]", '{"sku": "new"}'), ("order.items[2].n", "3")],
    ]
    assert marks(old, dict(reversed(old.items()))) == [[], []]


def test_conversations_that_read_the_same_still_show_their_difference():
    parts = [{"type": "text", "text": "Hi"}]
    _, added = marks([{"role": "user", "content": "Hi"}], [{"role": "user", "content": parts}])
    assert '"type"' in "".join(text for _, text in added)


@pytest.mark.slow
@given(VALUES, VALUES)
def test_values_are_marked_exactly_when_they_differ(old, new):
    assert any(marks(old, new)) == (canonical(old) != canonical(new))


def test_a_limit_takes_what_is_shared_before_what_differs():
    steps = "".join(f"Step {n} holds. " for n in range(12_000))
    old, new = (f"{a} {steps}{b} {steps}{c}" for a, b, c in (("Hi", "up", 42), ("Yo", "down", 17)))
    assert [[text for _, text in side] for side in marks(old, new, 3000)] == [
        ["Hi", "up", "42"],
        ["Yo", "down", "17"],
    ]
    cut = shown(old, 3000)
    pieces = cut.blocks[0].pieces
    assert pieces[-1].text.endswith("42")
    assert cut.left_out == sum(each.left_out for each in pieces) == len(old) - 3000


def test_numbers_keep_the_digits_that_matter():
    assert [words.number(each) for each in (0.9997, 4.99996, 1 - 1e-16)] == [
        "0.9997",
        "4.99996",
        "1.000",
    ]
    assert words.scores(0.5001, 0.5004, 1, 1200) == ["0.5001", "0.5004", "1", "1,200"]
    comparison = eb.compare(replayed([0.1, 0.2, 0.3, 1]), replayed([0.2, 0.3, 0.1, 1]))
    assert comparison.metrics["score"].difference == 0 and "e-1" not in str(comparison)
    assert "1 to 0.9997" in str(eb.compare(replayed([1, 1]), replayed([1, 0.9997])))


@pytest.mark.slow
def test_the_terminal_shows_where_outputs_differ_and_which_score_is_a_mean():
    def printed(old, new):
        right = {"right": lambda output: output == old[0]}
        return str(eb.compare(replayed([old], right), replayed([new], right)))

    text = printed(
        ("So. " * 99 + "It is 42",) * 3, ("So. " * 99 + "It is 42", "So. " * 99 + "It is 17", 0)
    )
    assert all(
        each in text for each in ("is 42", "is 17", "mean of repetitions", "1 to 0 ", "1 to 0.333")
    )
    assert '"42"' in printed((42,), ("42",))


def test_a_printed_summary_says_that_lower_is_better():
    summary = replayed([{"typos": 2}], fields("typos", direction="minimize")).summary()
    assert "typos (lower is better)" in str(summary)
