"""OpenTelemetry spans, which follow the `traceparent` and `tracestate` headers.

Until the user's own code has imported OpenTelemetry and set a tracer provider, nothing here
imports it or comes between a job and its handler.
"""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from tokenbus.contracts.config import Config
from tokenbus.contracts.messages import trace_of
from tokenbus.contracts.profile import Step

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

Trace = list[tuple[str, bytes]]
"""The headers `traceparent` and `tracestate`."""
_LINKS = 128


def _tracer() -> "Tracer | None":
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    idle = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if idle else provider.get_tracer("tokenbus")


def _current() -> Trace:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return [(name, value.encode()) for name, value in carrier.items()]


def current() -> Trace:
    """Give the headers that make a message a child of the current span. Empty if nothing is traced."""
    return _current() if _tracer() else []


def _parent(trace: Iterable[tuple[str, bytes]]) -> "Context":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(
        {name: value.decode(errors="replace") for name, value in trace}
    )


def _attributes(operation: str, topic: str) -> dict[str, Any]:
    return {
        "messaging.system": "tokenbus",
        "messaging.operation.name": operation,
        "messaging.destination.name": topic,
    }


@contextmanager
def _span(tracer: "Tracer", config: Config, name: str, **options: Any) -> Iterator["Span"]:
    """The SDK would record an error's text as it is, passwords included."""
    from opentelemetry.trace import StatusCode

    with tracer.start_as_current_span(
        name, record_exception=False, set_status_on_exception=False, **options
    ) as span:
        try:
            yield span
        except BaseException as error:
            kind, message = type(error).__name__, config.redact(str(error))
            shown = config.redact("".join(traceback.format_exception(error)))
            facts = {"exception.type": kind, "exception.message": message, "exception.stacktrace": shown}
            span.add_event("exception", facts)
            span.set_status(StatusCode.ERROR, f"{kind}: {message}")
            raise


@contextmanager
def publish_span(config: Config, topic: str) -> Iterator[Trace]:
    """A span around a publish, below the caller's. Gives the headers to send."""
    if not (tracer := _tracer()):
        yield []
        return
    from opentelemetry.trace import SpanKind

    attributes = _attributes("publish", topic)
    with _span(tracer, config, f"publish {topic}", kind=SpanKind.PRODUCER, attributes=attributes):
        yield _current()


def job_hook(config: Config, step: Step) -> Callable[[Sequence[Any]], AbstractContextManager[None]] | None:
    """Give a hook that makes a span for each job or batch, if an SDK is set up."""
    if not (tracer := _tracer()):
        return None
    from opentelemetry.trace import Link, SpanKind, get_current_span

    @contextmanager
    def traced(jobs: Sequence[Any]) -> Iterator[None]:
        first = jobs[0]
        attributes = _attributes("process", first.topic) | {"messaging.consumer.group.name": step.topic}
        if step.batch:
            attributes["messaging.batch.message_count"] = len(jobs)
        else:
            attributes["messaging.message.id"] = first.message_id
            attributes |= {f"tokenbus.{name}": getattr(first, name) for name in ("run", "counter", "attempt")}
        # A span has one parent, so a batch from several traces links to them instead.
        parents = list(dict.fromkeys(tuple(trace_of(job.raw_headers)) for job in jobs))
        others = (get_current_span(_parent(each)).get_span_context() for each in parents[:_LINKS])
        with _span(
            tracer,
            config,
            f"process {step.name}",
            context=_parent(() if parents[1:] else parents[0]),
            links=[Link(each) for each in others if each.is_valid] if parents[1:] else None,
            kind=SpanKind.CONSUMER,
            attributes=attributes,
        ):
            own = _current()
            for job in jobs if step.routes else ():
                job.step.origin.trace = own
            yield

    return traced
