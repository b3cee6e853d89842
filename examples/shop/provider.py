"""A payment provider to try the shop against. It is flaky, and allows ten calls a second."""

import time
from collections import Counter, deque

from fastapi import FastAPI, Response
from pydantic import BaseModel


class Charge(BaseModel):
    reference: str
    """A repeated one is charged once."""
    card: str
    cents: int


class Provider:
    def __init__(self) -> None:
        self.charged: dict[str, int] = {}
        self.answers: Counter[int] = Counter()
        self._calls: deque[float] = deque(maxlen=10)
        self.app = FastAPI()
        self.app.post("/charges")(self.charge)

    async def charge(self, charge: Charge) -> Response:
        status = self._decide(charge)
        self.answers[status] += 1
        return Response(status_code=status, headers={"retry-after": "1"} if status == 429 else {})

    def _decide(self, charge: Charge) -> int:
        now = time.monotonic()
        if len(self._calls) == 10 and now - self._calls[0] < 1:
            return 429
        self._calls.append(now)
        if self.answers.total() % 5 == 2:
            return 503
        if charge.card == "expired":
            return 402
        self.charged[charge.reference] = charge.cents
        return 200
