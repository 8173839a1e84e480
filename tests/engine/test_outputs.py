import collections
import dataclasses
import datetime
import enum
import json
from decimal import Decimal
from pathlib import PurePosixPath
from uuid import UUID

import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import numbers, outputs, run

from evalbook.values import decode, encode, to_json


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Answer:
    colour: Colour
    days: tuple


class Reply(pydantic.BaseModel):
    when: datetime.date
    odds: float


CONVERSIONS = [
    *((value, value) for value in (None, 0, False, "", 1.0, 2**100, "\x00\ud800é")),
    (Answer(Colour.RED, (datetime.date(2026, 1, 2),)), {"colour": "red", "days": ["2026-01-02"]}),
    (Reply(when="2026-01-02", odds=0.5), {"when": "2026-01-02", "odds": 0.5}),
    (datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.UTC), "2026-01-02T03:00:00+00:00"),
    (datetime.timedelta(minutes=1), 60.0),
    (Decimal("0.10"), "0.10"),
    (UUID(int=0), "00000000-0000-0000-0000-000000000000"),
    (PurePosixPath("a/b"), "a/b"),
    ({3, 1, 2}, [1, 2, 3]),
    ({1: "a", None: "b", Colour.RED: "c"}, {"1": "a", "null": "b", "red": "c"}),
    (collections.Counter("aab"), {"a": 2, "b": 1}),
    (np.int64(3), 3),
    (np.bool_(True), True),
    (np.float64(0.5), 0.5),
    (np.array([[1, 2]]), [[1, 2]]),
    (np.datetime64("2026-01-02T00:00:00.000000000"), "2026-01-02T00:00:00"),
    ([pd.NA, pd.NaT], [None, None]),
]


def test_outputs_are_stored_as_strict_json_and_evaluators_see_that_form(log):
    seen = []
    experiment = run(
        numbers(len(CONVERSIONS)),
        lambda n: CONVERSIONS[n][0],
        {"look": lambda output: seen.append(output)},
        logger=log,
    )
    wanted = json.dumps([stored for _, stored in CONVERSIONS])
    assert (json.dumps(outputs(experiment)), json.dumps(seen)) == (wanted, wanted)
    assert (experiment.summary().failed, log.warnings) == (0, [])


def test_nan_and_infinity_become_null_with_one_warning(log):
    experiment = run(numbers(3), lambda n: [float("nan"), np.float32("inf")], logger=log)
    assert outputs(experiment) == [[None, None]] * 3
    assert len(log.warnings) == 1 and "null" in log.warnings[0]


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"files": [1, b"x"]}, "output['files'][1] is of type bytes"),
        (object(), "output is of type object"),
        (looped(), "is a list that contains itself"),
        ({1: "a", "1": "b"}, "two keys that are equal as text"),
        ({(1, 2): "a"}, "key of type tuple"),
        ([10**5000], "output[0] is an integer too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unconvertible_output_fails_its_own_run(value, message):
    first, second, third = run(numbers(3), lambda n: value if n == 1 else n).runs.values()
    assert message in second.error
    assert (first.output, third.output) == (0, 2)


def test_an_error_that_cannot_be_printed_or_encoded_is_still_stored():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    def task(input):
        raise Unprintable if input else ValueError("\udc80\x00")

    errors = [each.error for each in run(numbers(2), task).runs.values()]
    assert errors[0] == "ValueError: \\udc80\x00" and errors[1].startswith("Unprintable")


@pytest.mark.slow
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    )
)
def test_json_values_survive_unchanged(value):
    assert repr(decode(encode(to_json(value, "value")))) == repr(value)
