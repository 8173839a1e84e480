"""Evaluators of JSON, given as a value or as text."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalbook.binding.evaluator import Evaluator, Identity
from evalbook.errors import DataError, UsageError
from evalbook.evaluators.fields import (
    Fields,
    composed,
    parse_json,
    parsed_if_json,
    quoted,
    unit_evaluator,
    unpacked,
    verdict,
)
from evalbook.records import EvaluationResult
from evalbook.values import Json, canonical, decode, to_json

_MAX_PROBLEMS_SHOWN = 10
_MAX_MESSAGE = 200


def json_match(
    *, name: str = "json_match", output_key: str | None = None, expected_key: str | None = None
) -> Evaluator:
    """1 when the output is the same JSON as the expected value. The order of keys is ignored.

    Null differs from missing. Parquet and polars fill missing keys with nulls, so there keep the
    expected value as JSON text.

    Args:
        name: The metric's name.
        output_key: The field of the output to read.
        expected_key: The field of the expected value to read.

    >>> json_match()(output='{"sizes": [1, 2]}', expected={"sizes": [1, 3]}).explanation
    '$.sizes[1]: expected 3, got 2'
    """
    fields = Fields(output_key, expected_key, unwrap=False)

    def evaluate(output: Json, expected: Json) -> EvaluationResult:
        wanted = parsed_if_json(unpacked(fields.expected(expected)))
        problems = listed(differences(parsed_if_json(fields.output(output)), wanted))
        return verdict(not problems, problems or "The output equals the expected value.")

    return unit_evaluator(evaluate, name, Identity("json_match", {"fields": fields}, version=3))


def json_schema(
    schema: Mapping[str, Any], *, name: str = "json_schema", output_key: str | None = None
) -> Evaluator:
    """1 when the output fits a JSON Schema. A reference to another document is never fetched.

    Args:
        schema: The JSON Schema, as a dict.
        name: The metric's name.
        output_key: The field of the output to read.

    >>> json_schema({"type": "object", "required": ["city"]})(output="{}").explanation
    "$: 'city' is a required property"
    """
    fields, schema_text = Fields(output_key, unwrap=False), _checked_schema(schema)

    def evaluate(output: Json) -> EvaluationResult:
        value, validator = fields.output(output), _validator(schema_text)
        if isinstance(value, str) and not (
            _asks_for_text(validator.schema) and validator.is_valid(value)
        ):
            try:
                value = parse_json(value)
            except ValueError as error:
                if not _asks_for_text(validator.schema):
                    return verdict(False, f"The output is not JSON. {error}.")
        problems = listed(
            f"{error.json_path}: {error.message[:_MAX_MESSAGE]}"
            for error in validator.iter_errors(value)
        )
        return verdict(not problems, problems or "The output fits the schema.")

    return unit_evaluator(
        evaluate,
        name,
        Identity("json_schema", {"fields": fields, "schema_text": schema_text}, version=2),
    )


def differences(given: Json, wanted: Json, path: str = "$") -> Iterator[str]:
    """Each place where two values differ. 1 equals 1.0, and not `true`."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        yield from _member_differences(given, wanted, path)
    elif isinstance(given, list) and isinstance(wanted, list):
        yield from _member_differences(dict(enumerate(given)), dict(enumerate(wanted)), path)
    elif isinstance(given, str) and isinstance(wanted, str) and composed(given) == composed(wanted):
        return
    elif given != wanted or isinstance(given, bool) != isinstance(wanted, bool):
        yield f"{path}: expected {quoted(wanted)}, got {quoted(given)}"


def listed(problems: Iterable[str]) -> str:
    remaining = iter(problems)
    lines = list(itertools.islice(remaining, _MAX_PROBLEMS_SHOWN))
    if more := sum(1 for _ in remaining):
        lines.append(f"and {more:,} more")
    return "\n".join(lines)


def _member_differences(
    given: dict[Any, Json], wanted: dict[Any, Json], path: str
) -> Iterator[str]:
    for key in wanted | given:
        place = f"{path}.{key}" if str(key).isidentifier() else f"{path}[{quoted(key)}]"
        if key not in given:
            yield f"{place}: missing, expected {quoted(wanted[key])}"
        elif key not in wanted:
            yield f"{place}: unexpected, got {quoted(given[key])}"
        else:
            yield from differences(given[key], wanted[key], place)


def _asks_for_text(schema: dict[str, Json]) -> bool:
    """Most keywords pass any string, so prose would fit a schema that only lists properties."""
    types = schema.get("type", [])
    return "string" in types or "enum" in schema or "const" in schema


def _checked_schema(schema: object) -> str:
    import jsonschema
    from referencing import Registry, Resource
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, Mapping):
        raise UsageError(
            f"schema must be a dict, not {type(schema).__name__}. "
            "For a pydantic model, pass Model.model_json_schema()."
        )
    try:
        text = canonical(to_json(schema, "schema"))
        _validator_class(decode(text)).check_schema(decode(text))
    except DataError as error:
        raise UsageError(str(error)) from None
    except jsonschema.SchemaError as error:
        raise UsageError(f"The schema is invalid at {error.json_path}: {error.message}.") from None
    root = Resource.from_contents(decode(text), default_specification=DRAFT202012)
    _require_local_references(root, Registry().resolver_with_root(root))
    return text


def _require_local_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    reference = resource.contents.get("$ref") if isinstance(resource.contents, dict) else None
    # The drafts' own schemas come with the library.
    if isinstance(reference, str) and "://json-schema.org/draft" not in reference:
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise UsageError(
                f"The schema refers to {reference!r}, which is not in it. Nothing is fetched: "
                "put that schema under $defs, and refer to it there."
            ) from None
    for inner in resource.subresources():
        _require_local_references(inner, resolver.in_subresource(inner))


def _validator_class(schema: Json) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)


@functools.lru_cache(maxsize=64)
def _validator(schema_text: str) -> Any:
    from referencing import Registry

    # Without a registry of its own, jsonschema would fetch a remote reference.
    schema = decode(schema_text)
    return _validator_class(schema)(schema, registry=Registry())
