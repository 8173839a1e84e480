"""Phoenix's ids, which are base64 of `Type:integer`. The integer spells or hashes one of ours."""

import base64
import contextlib
from typing import Literal, TypeAlias

from evalbook.errors import NotFoundError
from evalbook.rows.datasets import hash_text

Spelt: TypeAlias = Literal["Dataset", "DatasetVersion", "Experiment", "ExperimentRun"]
Hashed: TypeAlias = Literal["DatasetExample", "ExperimentEvaluation", "Span"]


def global_id(kind: Spelt, own_id: str) -> str:
    return _encoded(kind, int.from_bytes(own_id.encode()))


def own_id(kind: Spelt, global_id: str) -> str:
    with contextlib.suppress(ValueError):
        prefix, _, digits = base64.b64decode(global_id, validate=True).decode().partition(":")
        if prefix == kind and digits.isdecimal():
            number = int(digits)
            return number.to_bytes((number.bit_length() + 7) // 8).decode()
    raise unknown(kind, global_id)


def unknown(kind: Spelt, global_id: str) -> NotFoundError:
    return NotFoundError(
        f"There is no {kind} with the id {global_id!r}. Use an id that this server gave out."
    )


def hashed_id(kind: Hashed, scope: str, name: str) -> str:
    """For what is named by a user's text, which can be of any length."""
    return _encoded(kind, int(hash_text(f"{scope}/{name}"), 16))


def node_id(dataset_id: str, example_id: str) -> str:
    return hashed_id("DatasetExample", dataset_id, example_id)


def _encoded(kind: str, number: int) -> str:
    return base64.b64encode(f"{kind}:{number}".encode()).decode()
