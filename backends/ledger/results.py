"""What the calls of a route with `results = true` have returned. They are pruned with their fan-out."""

from collections.abc import Sequence

from sqlalchemy import select

from tokenbus.backends.ledger.tables import RESULTS
from tokenbus.backends.ledger.transaction import P, Tx

_PAGE = 200
"""With the limit on a result, it bounds what a reader holds."""


def store(tx: Tx, returned: Sequence[tuple[str, int, bytes]]) -> None:
    """Keep values, each given after its fan-out and counter. A call's value comes once, as the call ends."""
    tx.insert(
        RESULTS, [{"fanout": each, "counter": counter, "value": value} for each, counter, value in returned]
    )


def page(tx: Tx, fanout_id: str, after: int) -> list[tuple[int, bytes]]:
    """Read the next values after a counter, in order. Empty at the end."""
    return tx.all(
        lambda: (
            select(RESULTS.c.counter, RESULTS.c.value)
            .where(RESULTS.c.fanout == P.id, RESULTS.c.counter > P.after)
            .order_by(RESULTS.c.fanout, RESULTS.c.counter)
            .limit(_PAGE)
        ),
        id=fanout_id,
        after=after,
    )
