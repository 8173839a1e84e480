"""Reads the rows of a data frame."""

from collections.abc import Iterator
from typing import Any

import narwhals as nw


def is_frame(source: object) -> bool:
    return nw.dependencies.is_into_dataframe(source)


def frame_rows(source: Any) -> Iterator[dict[str, Any]]:
    if nw.dependencies.is_pandas_dataframe(source):
        # A named index is data, as the span id is in Phoenix's exports.
        named = [name for name in source.index.names if name and name not in source.columns]
        source = source.reset_index(named) if named else source
    yield from nw.from_native(source, eager_only=True).iter_rows(named=True)
