"""Outcomes that a runner has recorded and not applied, and asking a runner to come and apply them.

PostgreSQL keeps them in a table, and SQLite in `OutcomeFiles`.
"""

from collections.abc import Collection
from functools import partial

from msgspec import msgpack
from sqlalchemy import delete, select, update

from tokenbus.backends.ledger.tables import CLAIMS, OUTCOMES
from tokenbus.backends.ledger.transaction import P, Tx, among
from tokenbus.contracts.outcomes import Outcome

_decode = msgpack.Decoder(list[Outcome]).decode


def read(tx: Tx, epoch: int) -> list[Outcome]:
    """Read the outcomes that a claim has recorded and not applied, in order."""
    bodies = tx.column(  # on SQLite, only a migration writes these
        lambda: select(OUTCOMES.c.body).where(OUTCOMES.c.epoch == P.epoch).order_by(OUTCOMES.c.seq),
        epoch=epoch,
    )
    if tx.outcome_files:
        applied = tx.value(lambda: select(CLAIMS.c.applied).where(CLAIMS.c.epoch == P.epoch), epoch=epoch)
        bodies += tx.outcome_files.read(epoch, applied or 0)
    return [outcome for body in bodies for outcome in _decode(body)]


def seal(tx: Tx, epoch: int) -> list[Outcome]:
    """Read the outcomes of a claim whose row is locked. Its runner goes on after no later one."""
    if tx.outcome_files:
        tx.outcome_files.set_flags([epoch])
    return read(tx, epoch)


def forget(tx: Tx, epoch: int) -> None:
    """Forget applied outcomes. Those in a file lapse with the claim's next settlement."""
    tx.run(lambda: delete(OUTCOMES).where(OUTCOMES.c.epoch == P.epoch), epoch=epoch)


def summon(tx: Tx, epochs: Collection[int]) -> None:
    """Have these claims' runners apply before they start another job."""
    tx.over(lambda: update(CLAIMS).where(among(CLAIMS.c.epoch, P.some)).values(must_apply=True), epochs)
    if tx.outcome_files:
        tx.outcome_files.set_flags(epochs)


def answer_summons(tx: Tx, epoch: int) -> None:
    if tx.outcome_files:
        tx.outcome_files.clear_flag(epoch)


def end(tx: Tx, epoch: int) -> None:
    if tx.outcome_files:
        tx.after_commit.append(partial(tx.outcome_files.delete, epoch))


def prune(tx: Tx) -> None:
    if tx.outcome_files:
        tx.outcome_files.delete_all_but(set(tx.column(lambda: select(CLAIMS.c.epoch))))
