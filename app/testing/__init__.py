"""For your own tests: a Job to hand to a handler, and a whole project inside the test's process."""

from tokenbus.testing.jobs import Published, make_job, outputs, published
from tokenbus.testing.sandbox import Sandbox

__all__ = ["Published", "Sandbox", "make_job", "outputs", "published"]
