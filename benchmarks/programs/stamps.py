"""The one thing that every tool's handler does: note the time in its job's slot of a shared file."""

import mmap
import os
from time import monotonic

with open(os.environ["STAMPS"], "r+b") as file:
    slots = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def stamp(number):
    slots[int(number)] = monotonic()
