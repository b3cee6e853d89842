import io

from hypothesis import HealthCheck, settings

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


class Pipe(io.RawIOBase):
    """Cannot seek, and gives at most `step` bytes a read."""

    def __init__(self, data, step=1 << 30):
        self._data = io.BytesIO(data)
        self._step = step
        self.given = 0

    def readable(self):
        return True

    def readinto(self, buffer):
        count = self._data.readinto(memoryview(buffer)[: self._step])
        self.given += count
        return count
