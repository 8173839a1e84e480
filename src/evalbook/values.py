"""The one conversion from Python values to strict JSON, and the one encoding of it.

An `Attachment` is one more kind of leaf. Its encoding is a reference to its bytes.

One is written `{"$attachment": data URL, "name": name}`. Data of that very shape gains a `$`,
which it loses again when it is read.
"""

import base64
import contextlib
import dataclasses
import datetime
import enum
import json
import math
import re
import sys
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePath
from typing import Any, TypeAlias
from uuid import UUID

import msgspec

from evalbook.attachments import (
    MARK,
    PATTERN,
    Attachment,
    attachments_in,
    decode_with_references,
    encode_with_references,
    facts_of,
    named,
    reference_to,
    replaced,
)
from evalbook.errors import DataError

Json: TypeAlias = Any

# Control characters, and those that reorder text, would act on a terminal rather than show.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STRING = r'"(?:[^"\\]++|\\.)*+"'

MAX_DEPTH = 200
# Python refuses to print an integer of more than 4,300 digits.
_MAX_INTEGER_BITS = 14_000
_MAX_PLACE_SHOWN = 8

_quick_encode = msgspec.json.Encoder(enc_hook=lambda each: msgspec.Raw(reference_to(each))).encode
_quick_decode = msgspec.json.Decoder().decode

canonical = json.JSONEncoder(
    sort_keys=True,
    separators=(",", ":"),
    allow_nan=False,
    check_circular=False,
    default=lambda each: {"\0attachment": facts_of(each)},
).encode
"""Encode so that equal values give equal text. Stored ids hash this form: never change it."""

_KEY = "$attachment"
_DATA_URL = re.compile(rf"data:({PATTERN});base64,")


def encode(value: Json) -> str:
    """Encode a value that is already strict JSON."""
    try:
        return _quick_encode(value).decode()
    except UnicodeEncodeError:  # A lone surrogate, which only the standard library escapes.
        return storable(encode_with_references(value))


def decode(text: str) -> Json:
    """Decode what `encode` wrote. Every call makes a fresh copy."""
    if MARK in text:
        return decode_with_references(text)
    try:
        return _quick_decode(text)
    except msgspec.DecodeError:  # A lone surrogate again.
        return json.loads(text)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def has_more_values(text: str, limit: int, marks: str = ",[{") -> bool:
    """Counts JSON's values by the marks before them, outside strings, without building any."""
    if len(text) <= limit or sum(map(text.count, marks)) <= limit:
        return False
    marks = re.escape(marks)
    return bool(re.match(rf'(?:(?:{_STRING}|[^"{marks}]++)*+[{marks}]){{{limit + 1}}}+', text))


def storable(text: str) -> str:
    """Spell lone surrogates, which UTF-8 cannot hold, as the escapes that JSON uses for them."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def to_json(value: object, name: str) -> Json:
    """Convert a value to strict JSON. An error calls the value `name`."""
    return Converter().convert(value, name)


def to_plain_json(value: object, name: str) -> Json:
    """`to_json`, for a place where the bytes of an attachment would not be kept."""
    converter = Converter()
    converted = converter.convert(value, name)
    if converter.saw_attachment:
        raise DataError(f"{name} cannot hold an Attachment. Put it in an example or an output.")
    return converted


def described(value: Json) -> Json:
    """With each attachment as a few words, for text that people read."""
    return replaced(value, str) if not isinstance(value, str) and MARK in encode(value) else value


class _Unconvertible(Exception):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.place: list[object] = []  # Innermost first, filled as the recursion unwinds.


class Converter:
    """Converts values to strict JSON, and notes whether NaN or infinity became null."""

    def __init__(self) -> None:
        self.saw_nonfinite = self.saw_attachment = False

    def convert(self, value: object, name: str) -> Json:
        try:
            return self._any(value, 0)
        except _Unconvertible as error:
            steps = [f"[{step!r}]" for step in reversed(error.place)]
            place = "".join(steps[:_MAX_PLACE_SHOWN]) + "…" * (len(steps) > _MAX_PLACE_SHOWN)
            raise DataError(f"{name}{place} {error.problem}") from None

    def _any(self, value: Any, depth: int) -> Json:
        kind = type(value)
        if kind is str or kind is bool or value is None:
            return value
        if kind is int:
            if value.bit_length() > _MAX_INTEGER_BITS:
                raise _Unconvertible("is an integer too long for JSON. Convert it to text.")
            return value
        if kind is float:
            if math.isfinite(value):
                return value
            self.saw_nonfinite = True
            return None
        if depth >= MAX_DEPTH:
            raise _Unconvertible(
                f"is a {kind.__name__} that contains itself or nests more than {MAX_DEPTH} "
                "levels deep. Flatten it."
            )
        if kind is dict:
            return self._object(value, depth + 1)
        if kind is list or kind is tuple:
            return self._array(value, depth + 1)
        if isinstance(value, Attachment):
            self.saw_attachment = True
            return value
        return self._any(_simplify(value), depth + 1)

    def _object(self, mapping: dict[Any, Any], depth: int) -> dict[str, Json]:
        converted = {}
        for key, value in mapping.items():
            try:
                name = key if type(key) is str else self._key(key, depth)
                converted[name] = value if type(value) is str else self._any(value, depth)
            except _Unconvertible as error:
                error.place.append(key)
                raise
        if len(converted) < len(mapping):
            raise _Unconvertible("has two keys that are equal as text. Rename one.")
        return converted

    def _array(self, items: list[Any] | tuple[Any, ...], depth: int) -> list[Json]:
        converted: list[Json] = []
        try:
            for item in items:
                converted.append(self._any(item, depth))
        except _Unconvertible as error:
            error.place.append(len(converted))
            raise
        return converted

    def _key(self, key: object, depth: int) -> str:
        converted = self._any(key, depth)
        if isinstance(converted, list | dict | Attachment):
            raise _Unconvertible(f"has a key of type {type(key).__name__}. Use text keys.")
        return converted if isinstance(converted, str) else encode(converted)


def _simplify(value: Any) -> object:
    """Take one step from a richer type toward JSON's own."""
    # A value can only be of a library's type if that library is loaded.
    numpy, pandas, pydantic = map(sys.modules.get, ("numpy", "pandas", "pydantic"))
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if numpy and isinstance(value, numpy.generic | numpy.ndarray):
        if value.dtype.kind in "Mm":  # At nanosecond precision, these would become integers.
            value = value.astype(f"{value.dtype.kind}8[us]")
        return value.tolist()
    if pydantic and isinstance(value, pydantic.BaseModel):
        try:
            return value.model_dump(mode="json")
        except ValueError as error:
            with contextlib.suppress(ValueError, RecursionError):
                if any(attachments_in(fields := value.model_dump())):
                    return fields
            raise _Unconvertible(
                f"is a {type(value).__name__} with no JSON form: {error}"
            ) from None
    return _simplify_standard(value)


def _simplify_standard(value: Any) -> object:
    match value:
        case enum.Enum():
            return value.value
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return float(value)
        case Decimal():
            return str(value) if value.is_finite() else math.nan
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case UUID() | PurePath():
            return str(value)
        case Mapping():
            return dict(value)
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return _in_stable_order(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise _Unconvertible(
        f"is of type {type(value).__name__}, which has no JSON form. "
        "Convert it to text, a number, a list or a dict."
    )


def _in_stable_order(items: set[Any] | frozenset[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def inlined(value: Json) -> Json:
    return _inlined(value) if _may_hold_one(value) else value


def from_inlined(value: Json) -> Json:
    return _from_inlined(value) if _may_hold_one(value) else value


def _may_hold_one(value: Json) -> bool:
    """Encoding is many times quicker than a walk."""
    return isinstance(value, dict | list | Attachment) and 'attachment":' in encode(value)


def _inlined(value: Json) -> Json:
    if isinstance(value, Attachment):
        return {_KEY: value.data_url(), "name": value.name}
    if isinstance(value, list):
        return list(map(_inlined, value))
    if not isinstance(value, dict):
        return value
    marked = _marked_key(value)
    return {"$" * (key == marked) + key: _inlined(each) for key, each in value.items()}


def _from_inlined(value: Json) -> Json:
    if isinstance(value, list):
        return list(map(_from_inlined, value))
    if not isinstance(value, dict):
        return value
    if (marked := _marked_key(value)) == _KEY:
        return _attachment(value[_KEY], value["name"])
    return {key[key == marked :]: _from_inlined(each) for key, each in value.items()}


def _marked_key(value: dict[str, Json]) -> str | None:
    if len(value) == 2 and isinstance(value.get("name", 0), str | None):
        for key, each in value.items():
            if re.fullmatch(r"\$+attachment", key) and _DATA_URL.match(str(each)[:300]):
                return key
    return None


def _attachment(url: str, name: str | None) -> Attachment:
    head, _, text = url.partition(";base64,")
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise DataError("an attachment's bytes are damaged. Export it again.") from None
    return named(data, head.removeprefix("data:"), name)
