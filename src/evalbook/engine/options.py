"""A run's options: the keywords that functions take, their defaults, and their checks.

`run_experiment` documents them. Any other function takes a group as `**options: Unpack[...]`.
"""

import logging
import re
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict

from opentelemetry.trace import TracerProvider

from evalbook.arguments import is_finite, require_count
from evalbook.binding.signature import read_params
from evalbook.binding.steps import Evaluators, Step, summary_steps
from evalbook.errors import DataError, UsageError, require_extra
from evalbook.tracing.capture import check_provider
from evalbook.tracing.prices import Prices
from evalbook.values import Json, printable, to_plain_json

CacheMode: TypeAlias = bool | Literal["refresh"]


class EngineOptions(TypedDict, total=False):
    """For every function that runs users' code."""

    concurrency: int
    logger: Any
    progress: bool | None
    tracer_provider: TracerProvider | None
    set_global_tracer_provider: bool
    use_batch_span_processor: bool
    timeout: float | None
    retries: int
    rate_limit: float | None
    max_cost: float | None
    prices: Prices | None
    summary_evaluators: Evaluators
    executor: Any
    cache: CacheMode


class RecordOptions(EngineOptions, total=False):
    """For those that also make a new experiment."""

    params: Mapping[str, Any] | None
    experiment_description: str | None
    experiment_metadata: Mapping[str, Any] | None
    record: bool


class NewRunOptions(RecordOptions, total=False):
    """For those that make it by calling a task."""

    repetitions: int
    dry_run: bool | int


class Log:
    """The user's logger, which needs only `info`, `error`, and `warning` or `warn`."""

    def __init__(self, logger: Any = None) -> None:
        logger = logging.getLogger("evalbook") if logger is None else logger
        self.said: set[Hashable] = set()
        """The topics that are spoken of only once, however often the engine is called."""
        try:
            self.info, self.error = _escaping(logger.info), _escaping(logger.error)
            self.warning = _escaping(getattr(logger, "warning", None) or logger.warn)
        except AttributeError:
            raise UsageError("logger needs the methods info, error, and warning or warn.") from None


def _escaping(write: Callable[[str], object]) -> Callable[[str], object]:
    """A message may quote a model, and most logs end in a terminal."""
    return lambda message: write(printable(message))


@dataclass(slots=True, kw_only=True)
class Options:
    """The options of one call, checked before anything runs."""

    concurrency: int = 1
    logger: Any = None
    progress: bool | None = None
    tracer_provider: Any = None
    set_global_tracer_provider: bool = True
    use_batch_span_processor: bool = True
    timeout: float | None = None
    retries: int = 0
    rate_limit: float | None = None
    max_cost: float | None = None
    prices: Prices | None = None
    summary_evaluators: Evaluators = None
    executor: Any = None
    cache: CacheMode = True
    params: Mapping[str, Any] | None = None
    experiment_description: str | None = None
    experiment_metadata: Mapping[str, Any] | None = None
    record: bool = True
    repetitions: int = 1
    dry_run: bool | int = False

    log: Log = field(init=False)
    summarisers: Sequence[Step] = field(init=False)
    json_params: dict[str, Json] = field(init=False)
    description: str | None = field(init=False)
    metadata: dict[str, Json] = field(init=False)

    def __post_init__(self) -> None:
        self.log = Log(self.logger)
        self.summarisers = summary_steps(self.summary_evaluators)
        self.json_params = read_params(self.params)
        description = self.experiment_description
        self.description = None if description is None else str(description)
        self.metadata = _read_metadata(self.experiment_metadata)
        require_count("repetitions", self.repetitions, least=1)
        if not isinstance(self.dry_run, bool):
            require_count("dry_run", self.dry_run, least=1)
        require_count("concurrency", self.concurrency, least=1)
        require_count("retries", self.retries, least=0)
        for name in ("timeout", "rate_limit", "max_cost"):
            value = getattr(self, name)
            if value is not None and not (is_finite(value) and value > 0):
                raise UsageError(f"{name} must be a number above 0, or None, not {value!r}.")
        if self.prices is not None and not _is_price_list(self.prices):
            raise UsageError(
                "prices must be {model: (input, output)}, in dollars for a million tokens, "
                f"not {self.prices!r}."
            )
        if not isinstance(self.cache, bool) and self.cache != "refresh":
            raise UsageError(f'cache must be True, False or "refresh", not {self.cache!r}.')
        check_provider(self.tracer_provider)
        if self.executor is not None:
            self._check_executor()

    @property
    def is_stored(self) -> bool:
        return self.record and not self.dry_run

    @property
    def processes(self) -> int | None:
        """The count in `executor="processes=4"`."""
        is_text = isinstance(self.executor, str)
        found = re.fullmatch(r"processes=([1-9][0-9]{0,3})", self.executor) if is_text else None
        return int(found[1]) if found else None

    @property
    def uses_dask(self) -> bool:
        return not (self.executor is None or self.executor == "processes" or self.processes)

    def _check_executor(self) -> None:
        executor = self.executor
        if isinstance(executor, str) and ":" in executor:
            require_extra("dask", "A Dask scheduler as executor", "distributed")
        elif self.uses_dask and not _is_dask_client(executor):
            raise UsageError(
                'executor must be "processes", a count such as "processes=4", a blocking Dask '
                f"Client, or a scheduler's address such as tcp://127.0.0.1:8786, not {executor!r}."
            )
        if not self.use_batch_span_processor:
            raise UsageError(
                "With an executor, spans come back with their call's result. "
                "Leave out use_batch_span_processor=False."
            )


def _read_metadata(metadata: object) -> dict[str, Json]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise UsageError(f"experiment_metadata must be a dict, not {type(metadata).__name__}.")
    try:
        return dict(to_plain_json(metadata or {}, "experiment_metadata"))
    except DataError as error:
        raise UsageError(str(error)) from None


def _is_dask_client(executor: Any) -> bool:
    distributed = sys.modules.get("distributed")
    return bool(
        distributed and isinstance(executor, distributed.Client) and not executor.asynchronous
    )


def _is_price_list(prices: object) -> bool:
    return isinstance(prices, Mapping) and all(
        isinstance(model, str)
        and isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(is_finite(price) and price >= 0 for price in pair)
        for model, pair in prices.items()
    )
