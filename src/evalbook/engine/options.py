"""The settings of one call of the engine, checked before anything runs."""

import logging
import math
import numbers
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from evalbook.errors import UsageError, require_extra
from evalbook.tracing.capture import check_provider
from evalbook.tracing.prices import Prices
from evalbook.values import printable

CacheMode: TypeAlias = bool | Literal["refresh"]


class Log:
    """The user's logger, which needs only `info`, `error`, and `warning` or `warn`."""

    def __init__(self, logger: Any = None) -> None:
        logger = logging.getLogger("evalbook") if logger is None else logger
        try:
            self.info, self.error = _escaping(logger.info), _escaping(logger.error)
            self.warning = _escaping(getattr(logger, "warning", None) or logger.warn)
        except AttributeError:
            raise UsageError("logger needs the methods info, error, and warning or warn.") from None


def _escaping(write: Callable[[str], object]) -> Callable[[str], object]:
    """A message may quote a model, and most logs end in a terminal."""
    return lambda message: write(printable(message))


@dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    concurrency: int = 1
    timeout: float | None = None
    retries: int = 0
    rate_limit: float | None = None
    max_cost: float | None = None
    prices: Prices | None = None
    tracer_provider: Any = None
    set_global_tracer_provider: bool = True
    use_batch_span_processor: bool = True
    executor: Any = None
    cache: CacheMode = True
    progress: bool | None = None
    log: Log = field(default_factory=Log)

    def __post_init__(self) -> None:
        require_count("concurrency", self.concurrency, least=1)
        require_count("retries", self.retries, least=0)
        for name in ("timeout", "rate_limit", "max_cost"):
            value = getattr(self, name)
            if value is not None and not (_is_amount(value) and value > 0):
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


def require_count(name: str, value: Any, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {value!r}.")


def _is_dask_client(executor: Any) -> bool:
    distributed = sys.modules.get("distributed")
    return bool(
        distributed and isinstance(executor, distributed.Client) and not executor.asynchronous
    )


def _is_amount(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and bool(0 <= value < math.inf)


def _is_price_list(prices: object) -> bool:
    return isinstance(prices, Mapping) and all(
        isinstance(model, str)
        and isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(map(_is_amount, pair))
        for model, pair in prices.items()
    )
