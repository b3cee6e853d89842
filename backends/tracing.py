"""OpenTelemetry spans, which follow the `traceparent` header."""

from collections.abc import Callable
from typing import Any


def current() -> str | None:
    """The traceparent to publish with, when the caller is inside a span."""
    return None


def job_span(profile: str, handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The handler, wrapped in a span for each job when an SDK is set up."""
    return handler
