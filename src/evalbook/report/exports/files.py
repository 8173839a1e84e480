"""Picks an export's writer, and puts the file in place whole or not at all."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from evalbook.errors import UsageError, require_extra
from evalbook.files.formats import read_path
from evalbook.report.exports.sheets import Sheet
from evalbook.report.exports.text import write_csv, write_json, write_json_lines
from evalbook.rows.experiments import ExperimentRecord
from evalbook.store.copying import copy_to_file, is_untouched_copy
from evalbook.store.protocol import Store

_TEXT_WRITERS = {".jsonl": write_json_lines, ".json": write_json, ".csv": write_csv}

SUFFIXES = (*_TEXT_WRITERS, ".parquet")


def read_target(path: object, suffixes: tuple[str, ...]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"An export takes the path of a file, not {path!r}.")
    target = read_path(path)
    if target.suffix.lower() not in suffixes:
        raise UsageError(f"{target} must end in one of {', '.join(suffixes)}.")
    return target


def writer_for(target: Path) -> Callable[[Sheet, Path], None]:
    if writer := _TEXT_WRITERS.get(target.suffix.lower()):
        return writer
    require_extra("parquet", "Writing Parquet", "pyarrow")
    from evalbook.report.exports.parquet import write_parquet

    return write_parquet


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which takes the target's place if the block ends well."""
    real = Path(os.path.realpath(target))
    try:
        if real.exists() and not real.is_file():
            raise UsageError(f"{target} cannot be written: it is not a file. Choose another name.")
        with tempfile.TemporaryDirectory(prefix=".export-", dir=real.parent) as folder:
            yield (draft := Path(folder, real.name))
            if real.exists():
                draft.chmod(real.stat().st_mode)  # A private file stays private.
            draft.replace(real)
    except FileNotFoundError:
        raise UsageError(
            f"{target} cannot be written: there is no folder {real.parent}. Create it first."
        ) from None
    except OSError as error:
        raise UsageError(
            f"{target} cannot be written: {error.strerror or error}. Check the folder's "
            "permissions and free space, and close any program that has the file open."
        ) from None


def write_baseline(store: Store, record: ExperimentRecord, target: Path) -> None:
    """Write an experiment as a store of its own."""
    with replacing(target) as draft:
        if target.exists() and target.stat().st_size and not is_untouched_copy(target):
            raise UsageError(
                f"{target} exists and is not an export, or was written to since: it may be a "
                "store in use. It was left as it is. Choose another name, or delete it first."
            )
        copy_to_file(store, record, draft)
