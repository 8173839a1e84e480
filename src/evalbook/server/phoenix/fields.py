"""The kinds of value in requests, checked and brought to a form that any store can hold."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from evalbook.errors import DataError
from evalbook.jsonable import Json, storable, to_json

MAX_NAME_CHARACTERS = 400
"""Names and ids are indexed, and PostgreSQL limits the size of an index's entry."""
_YEARS = range(1970, 9999)


def _storable(value: object) -> object:
    return storable(value) if isinstance(value, str) else value


def _strict_json(value: object) -> Json:
    try:
        return to_json(value, "it")
    except DataError as error:
        raise ValueError(storable(str(error))) from None


def _aware(moment: datetime) -> datetime:
    if moment.year not in _YEARS:
        raise ValueError(f"the year must be from {_YEARS[0]} to {_YEARS[-1]}")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


Text = Annotated[str, BeforeValidator(_storable)]
Name = Annotated[str, Field(max_length=MAX_NAME_CHARACTERS), BeforeValidator(_storable)]
Value = Annotated[Any, AfterValidator(_strict_json)]
Object = Annotated[dict[Any, Any], AfterValidator(_strict_json)]
Moment = Annotated[datetime, AfterValidator(_aware)]


class Call(BaseModel):
    """What is told of every call of a task or evaluator."""

    start_time: Moment
    end_time: Moment
    trace_id: Name | None = None
    error: Text | None = None

    @model_validator(mode="after")
    def _ends_after_it_starts(self) -> "Call":
        if self.end_time < self.start_time:
            raise ValueError("end_time must not be before start_time")
        return self
