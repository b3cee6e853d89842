"""The SQL that depends on a release's ledger tables, which are those of revision 0001.

`move_deadlines` serves the restore, and has to go on working for every archive. The rest serves the
generator, and follows the tables when those change.
"""

import re

STATES = {
    "a fan-out unsent, inline": "fanouts WHERE run = 'unsent-inline' AND unsent = 1 AND outbox IS NOT NULL",
    "a fan-out unsent, stored": "fanouts WHERE run = 'unsent-stored' AND unsent = 1 AND outbox IS NULL",
    "a fan-out part sent": "fanouts WHERE sent = 4 AND total = 6 AND spooled > 0 AND taken = 0",
    "a fan-out part sent and read": "fanouts WHERE sent = 4 AND total = 6 AND taken = 4",
    "a fan-out unread": "fanouts WHERE state = 'open' AND sent = total AND taken = 0",
    "lanes that wait for an earlier fan-out": "fanouts WHERE lanes = 2 AND unsent = 1",
    "a fan-out that waits for those below it": "fanouts WHERE state = 'called' AND children > 0",
    "an unread on_complete": "fanouts WHERE role = 'completion' AND state = 'open'",
    "an alert that a run waits for": "fanouts WHERE role = 'alert' AND state = 'open' AND awaited = 1",
    "an alert of a subscriber": "fanouts WHERE role = 'alert' AND state = 'open' AND awaited = 0",
    "the calls of a skipped caller": "fanouts WHERE halt = 1 AND state = 'open'",
    "a cancelled profile's unread calls": "fanouts WHERE halt = 2 AND taken < sent",
    "a cancelled run's unread calls": "fanouts WHERE halt = 3 AND state = 'done' AND taken < sent",
    "a cancel that waits for a job": "fanouts WHERE halt = 3 AND state = 'open'",
    "a cancelled lone event": "fanouts WHERE halt = 3 AND total = 0",
    "a finished run with a skipped job": "fanouts WHERE state = 'done' AND gaps IS NOT NULL",
    "a shared slice, ready": "slices WHERE sharing = 1 AND state = 'ready'",
    "a shared slice, behind": "slices WHERE sharing = 1 AND state = 'behind'",
    "a slice of several keys and runs": "slices WHERE grp LIKE '%load' AND run IS NULL AND size = 3",
    "a key's slice, ready": "slices WHERE sharing = 0 AND state = 'ready' AND spent = 0 AND attempt = 1",
    "a key's slice, behind": "slices WHERE sharing = 0 AND state = 'behind'",
    "single_instance, held": "slices WHERE sharing = 2 AND state = 'failed'",
    "single_instance, behind": "slices WHERE sharing = 2 AND state = 'behind'",
    "progress that is not counted": "slices WHERE run = 'killed' AND state = 'running' AND pos = low + 2",
    "a receipt unknown to the ledger": "slices WHERE run = 'receipt' AND state = 'running' AND pos = low",
    "an unknown route plan": "slices WHERE run = 'receipt-plan' AND state = 'running' AND plan IS NULL",
    "a cancelled job, running": "slices WHERE state = 'running' AND stop = 2",
    "a caller that waits": "slices WHERE state = 'waiting' AND size = 2",
    "a caller with its answer": "slices WHERE state = 'ready' AND plan IS NOT NULL",
    "a caller failed with its call": "slices WHERE state = 'failed' AND waits_for IS NOT NULL",
    "a failed synchronous call": "slices WHERE state = 'failed' AND fails IS NOT NULL",
    "a retry that is due later": "slices WHERE state = 'ready' AND spent = 1 AND due > since + 86000",
    "a held job with no key": "slices WHERE state = 'failed' AND job_run = 'chunks' AND job_key IS NULL",
    "a held batch": "slices WHERE state = 'failed' AND span = 3",
    "a dead batch of two runs": "slices WHERE state = 'dead' AND job_run = 'dead-batch-2'",
    "a replay, held": "slices WHERE replay <> '' AND state = 'failed'",
    "a replay's gate": "gates WHERE staging_until IS NULL",
    "a replay half queued": "gates JOIN slices ON replay = fanout WHERE staging_until IS NOT NULL",
    "a profile's cancel mark": "drops WHERE key IS NULL",
    "a key's cancel mark": "drops WHERE key IS NOT NULL",
    "lost records": "cursors WHERE lost IS NOT NULL",
    "a subscriber that holds a payload": "holds WHERE holder LIKE '%@%audit'",
    "a dead publisher's file": "holds WHERE holder LIKE 'publisher|%'",
    "a backup": "files WHERE keep_until > 0 AND name NOT IN (SELECT name FROM holds)",
    "a dead worker": "workers JOIN slices ON worker = workers.id",
    "a job whose worker is forgotten": "slices WHERE worker NOT IN (SELECT id FROM workers)",
}
_DEADLINES = {"slices": "due", "fanouts": "sender_until", "workers": "renewed", "gates": "staging_until"}


def holds(stores, state):
    with stores.ledger() as ledger:
        return bool(ledger.execute(f"SELECT 1 FROM {STATES[state]}").fetchall())


def read_of(stores, run):
    """How many of a run's calls the intake has read."""
    with stores.ledger() as ledger:
        return ledger.execute(f"SELECT sum(taken) FROM fanouts WHERE run = '{run}'").fetchone()[0]


def runs(stores):
    with stores.ledger() as ledger:
        return [run for (run,) in ledger.execute("SELECT DISTINCT run FROM fanouts ORDER BY run")]


def anonymise(stores):
    """Take this host and this folder out of the ledger, which then seems to come from another host."""
    with stores.ledger() as ledger:
        [(host,)] = ledger.execute("SELECT host FROM workers").fetchall()
        ledger.execute("UPDATE workers SET host = 'archive'")
        ledger.execute(f"UPDATE slices SET runner = replace(runner, '{host}', 'archive')")
        ledger.execute(f"UPDATE failures SET traceback = replace(traceback, '{stores.site.folder}/', '')")
        # Another host's publisher counts as dead after a week. With a time of 0, that is so from the start.
        [(holder,)] = ledger.execute("SELECT holder FROM holds WHERE holder LIKE 'publisher|%'").fetchall()
        anonymous = re.sub(r"\|[\d.]+\|", "|0|", holder.replace(host, "archive"), count=1)
        ledger.execute(f"UPDATE holds SET holder = '{anonymous}' WHERE holder = '{holder}'")


def move_deadlines(stores, seconds):
    """Move the times at which a lease ends or a job is due. All other times stay as they were stored."""
    with stores.ledger() as ledger:
        for table, column in _DEADLINES.items():
            ledger.execute(f"UPDATE {table} SET {column} = {column} + {seconds} WHERE {column} > 0")
