"""Hooks: what a feature does around each call of a handler."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from tokenbus.backends import tracing
from tokenbus.consumers.job import Job
from tokenbus.contracts.config import Config
from tokenbus.contracts.profile import Step

Hook = Callable[[Sequence[Job]], AbstractContextManager[object]]
"""It is entered with the attempt's jobs, in the handler's own task or thread, and sees its error."""

_FEATURES: list[Callable[[Config, Step], Hook | None]] = [tracing.job_hook]
"""Each gives its hook for a step, or None if the step does not use the feature, which then costs nothing."""


def hooks_for(config: Config, step: Step) -> list[Hook]:
    return [hook for feature in _FEATURES if (hook := feature(config, step))]
