"""How a source is to be read."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceOptions:
    input_keys: Sequence[str] | None = None
    output_keys: Sequence[str] | None = None
    metadata_keys: Sequence[str] | None = None
    id_key: str | None = None
    split_key: str | None = None
