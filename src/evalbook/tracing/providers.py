"""Joins the user's tracer provider, or installs one where there is none."""

import threading
import weakref

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from evalbook.errors import UsageError
from evalbook.tracing.capture import Router
from evalbook.tracing.ids import new_span_id

MAX_ATTRIBUTES_PER_SPAN = 10_000
"""The SDK's default of 128 would cut a long conversation."""

_joined: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
_joining = threading.Lock()


class _SpanIds(RandomIdGenerator):
    def generate_span_id(self) -> int:
        return int(new_span_id(), 16)


class _OwnProvider(TracerProvider):
    """The global provider where the user set none. It exports nothing."""

    used_by_user = False

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        self.used_by_user = True
        super().add_span_processor(span_processor)


def check_provider(provider: object) -> None:
    if provider is not None and not isinstance(provider, TracerProvider):
        raise UsageError(
            "tracer_provider must be an opentelemetry.sdk.trace.TracerProvider, "
            f"not {type(provider).__name__}."
        )


def connect(provider: TracerProvider | None, *, set_global: bool) -> trace.Tracer | None:
    """Start capturing. Returns a tracer if a provider of the user's is to get our spans."""
    with _joining:
        if set_global and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            limits = SpanLimits(MAX_ATTRIBUTES_PER_SPAN, max_events=MAX_ATTRIBUTES_PER_SPAN)
            trace.set_tracer_provider(
                _OwnProvider(
                    resource=Resource({"service.name": "evalbook"}),
                    id_generator=_SpanIds(),
                    span_limits=limits,
                )
            )
        candidates = (provider, trace.get_tracer_provider())
        providers = [each for each in candidates if isinstance(each, TracerProvider)]
        for each in providers:
            if each not in _joined:
                _joined.add(each)
                # Not each.add_span_processor: phoenix.otel's override drops the user's exporter.
                TracerProvider.add_span_processor(each, Router())
    for each in providers:
        if not isinstance(each, _OwnProvider) or each.used_by_user:
            return each.get_tracer("evalbook")
    return None
