"""Datasets, their versions and their examples, as stored."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from evalbook.attachments import digests_in, reference_to
from evalbook.records import Example
from evalbook.rows.clock import to_datetime
from evalbook.values import Json, canonical, decode, encode

EDIT, IMPORT = "edit", "import"

_ROLES = ("input", "output", "metadata")
_message_pack = msgspec.msgpack.Encoder(
    order="sorted", enc_hook=lambda each: msgspec.msgpack.Ext(1, reference_to(each).encode())
).encode


class DatasetRow(NamedTuple):
    id: str
    name: str
    description: str | None
    version_id: str
    """The current version."""
    created_at: int
    updated_at: int
    followed_file: str | None = None
    """The name of the file whose content becomes the current version whenever it is run on."""
    import_options: str | None = None
    """The options of the last import, as JSON. `None` if they are not known."""


class HistoryRow(NamedTuple):
    """One change of a dataset's current version. Format 0001 did not record them."""

    dataset_id: str
    number: int
    created_at: int
    created_by: str | None
    kind: str
    """`EDIT` or `IMPORT`."""
    old_version_id: str
    new_version_id: str


class VersionRow(NamedTuple):
    dataset_id: str
    id: str
    """A hash of the content, so equal in every store."""
    number: int
    created_at: int
    split_counts: dict[str, int]
    """How many examples have each value of `ExampleRow.splits`."""
    created_by: str | None = None
    """The name of the key that first stored it."""

    @property
    def size(self) -> int:
        return sum(self.split_counts.values())

    def size_of(self, splits: list[str] | None) -> int:
        """How many examples are in any of these splits. `None` stands for the whole version."""
        values = self.split_counts if splits is None else self.split_values(splits)
        return sum(self.split_counts[each] for each in values)

    def split_values(self, splits: list[str]) -> list[str]:
        """The values of `ExampleRow.splits` that include any of these splits."""
        return [text for text in self.split_counts if set(decode(text)) & set(splits)]


@dataclass(frozen=True, slots=True)
class Selection:
    """The examples of one version, or a part of them."""

    dataset_id: str
    version_id: str
    splits: list[str] | None = None
    ids: list[str] | None = None
    """In dataset order."""
    seed: int | None = None
    """Set if those were drawn at random."""


class ExampleOutline(NamedTuple):
    """An example without its input and expected value, which may be large."""

    position: int
    id: str
    digest: str
    pairing: str
    metadata: str


class ExampleRow(NamedTuple):
    position: int
    """Orders a version. The store assigns it, with gaps."""
    id: str
    digest: str
    """A hash of the id and the whole content."""
    pairing: str
    """A hash of the input and the expected value."""
    splits: str
    updated_at: int
    metadata: str
    input: str
    output: str
    columns: str
    """The original row. A cell that a role holds is a reference: see `_pack_cell`."""

    @classmethod
    def of(cls, example: Example) -> "ExampleRow":
        """Pack an example that has an id, and whose values are strict JSON."""
        roles = example.input, example.output, example.metadata
        return cls.pack(example.id, *roles, example.dataset_row, example.splits)

    @classmethod
    def pack(
        cls,
        id: str,
        input: Json,
        output: Json,
        metadata: dict[str, Json],
        dataset_row: dict[str, Json],
        splits: list[str],
    ) -> "ExampleRow":
        """`of`, without the cost of an `Example` for each row of an import."""
        roles = ("input", input), ("output", output), ("metadata", metadata)
        columns = {name: _pack_cell(name, cell, roles) for name, cell in dataset_row.items()}
        splits = sorted(set(splits)) if splits else splits
        pairing = hash_value((input, output))
        digest = hash_value((id, pairing, metadata, columns, splits))
        values = map(encode, (metadata, input, output, columns))
        return cls(0, id, digest, pairing, encode(splits), 0, *values)

    def characters(self) -> int:
        return len(self.input) + len(self.output) + len(self.metadata) + len(self.columns)

    @property
    def values(self) -> tuple[str, ...]:
        return self.input, self.output, self.metadata, self.columns

    def attachments(self) -> set[str]:
        """Their digests."""
        return digests_in(self.values)

    def dataset_row(self) -> dict[str, Json]:
        roles = {role: decode(getattr(self, role)) for role in _ROLES}
        packed = decode(self.columns)
        return {name: _unpack_cell(name, cell, roles) for name, cell in packed.items()}

    def other_columns(self) -> list[str]:
        """The names of the original row's cells that no role holds."""
        return [name for name, cell in decode(self.columns).items() if isinstance(cell, list)]

    def to_example(self) -> Example:
        return Example(
            id=self.id,
            input=decode(self.input),
            output=decode(self.output),
            metadata=decode(self.metadata),
            dataset_row=self.dataset_row(),
            splits=decode(self.splits),
            updated_at=to_datetime(self.updated_at),
        )


def hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def sample_rank(seed: int, example_id: str) -> str:
    """A sample takes the lowest. So it survives edits elsewhere, and any Python's release."""
    return hash_text(f"{seed} {example_id}")


def hash_value(value: Json) -> str:
    """Equal for equal values, whatever their keys' order. Ids are made of it: never change it."""
    try:
        data = _message_pack(value)
    except (OverflowError, UnicodeEncodeError):  # It has no big integers or lone surrogates.
        data = b"\xc1" + canonical(value).encode()  # No MessagePack starts with this byte.
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _pack_cell(name: str, cell: Json, roles: tuple[tuple[str, Json], ...]) -> Json:
    """`"input"` for the whole role, `"input."` for its key of this name, else `[cell]`."""
    for role, value in roles:
        if cell == value and _same(cell, value):
            return role
        if type(value) is dict and name in value and _same(cell, value[name]):
            return role + "."
    return [cell]


def _unpack_cell(name: str, packed: Json, roles: dict[str, Json]) -> Json:
    if isinstance(packed, list):
        return packed[0]
    return roles[packed[:-1]][name] if packed.endswith(".") else roles[packed]


def _same(one: Json, other: Json) -> bool:
    # `==` alone would take 1, 1.0 and True for one value.
    return one is other or (one == other and canonical(one) == canonical(other))
