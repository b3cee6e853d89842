"""The promises as checks. Each yields a line for every violation that it finds."""

from collections import Counter, defaultdict
from itertools import pairwise

from tests.faults.workload import MAX_RUNNING, WRITERS

FOLLOWERS = {"report": ["write"], "summary": ["branch", "leaf"], "after": ["awaited"]}
GRACE = 2  # seconds for a killed worker's handlers to be scheduled and die, on a busy machine


def lane(attempt):
    return attempt.job[:3]


def key(attempt):
    """All runs of `shared` have one key."""
    return "shared" if attempt.profile == "shared" else lane(attempt)


def nothing_lost(history, workload, runs):
    found = Counter(job[:2] for job in history.done)
    for run in range(runs):
        for profile, wanted in workload.jobs().items():
            if found[profile, run] != wanted:
                yield f"lost: {profile} of run {run} finished {found[profile, run]} jobs of {wanted}"


def in_order(history):
    """A lane goes on with the next job, or repeats the one in flight. A ledger's crash may take more back."""
    thawed = history.thawed()
    for attempts in history.by(lane).values():
        last, finished, began = -1, {-1}, {}
        for attempt in attempts:
            position = attempt.position
            forgotten = position in began and any(
                began[position] - GRACE < crash < began[position] + 1 + GRACE
                for crash in history.ledger_crashes
            )
            if not (position == last or (position == last + 1 and last in finished) or forgotten):
                if attempt in thawed:
                    continue
                yield f"order: {attempt} followed position {last}"
            last, began[position] = position, attempt.start
            if attempt.succeeded:
                finished.add(position)


def one_at_a_time(history):
    thawed = history.thawed()
    for attempts in history.by(key).values():
        busy = None
        for attempt in (attempt for attempt in attempts if attempt not in thawed):
            if busy and attempt.start < busy.end:
                yield f"overlap: {attempt} began during {busy}"
            if attempt.end and not (busy and busy.end > attempt.end):
                busy = attempt


def within_max_running(history):
    thawed = history.thawed()
    own = [each for each in history.attempts if each.profile == "threads" and each.end and each not in thawed]
    running = 0
    for moment, step in sorted([(each.start, 1) for each in own] + [(each.end, -1) for each in own]):
        running += step
        if running > MAX_RUNNING:
            yield f"limit: {running} jobs of threads were running at {moment:.3f}"


def fan_outs_take_turns(history):
    firsts = {}
    for attempt in history.by(key)["shared"]:
        firsts.setdefault(attempt.job, attempt)
    ended = set()
    for earlier, later in pairwise(firsts.values()):
        if earlier.run != later.run:
            ended.add(earlier.run)
            if later.run in ended:
                yield f"turns: {later} went on after run {earlier.run} had taken its key"


def one_token_list(history):
    for (profile, run), attempts in history.by(lambda attempt: attempt.job[:2]).items():
        if len(facts := {attempt.fact for attempt in attempts}) > 1:
            yield f"tokens: {profile} of run {run} mixed the lists and lanes {sorted(facts)}"


def followers_wait(history):
    thawed, groups = history.thawed(), history.by(lambda attempt: attempt.job[:2])
    for (profile, run), (first, *_) in list(groups.items()):
        for earlier in FOLLOWERS.get(profile, []):
            late = [a for a in groups[earlier, run] if a not in thawed and (a.end or a.start) > first.start]
            if late:
                yield f"early: {first} began before the end of {late[0]}"


def no_orphans(history):
    processes = history.by(lambda attempt: attempt.pid)
    for pid, killed in history.orphans:
        # Process ids come round again in a long run, so only the first seconds count.
        for attempt in processes[pid]:
            if killed + GRACE < (attempt.end or attempt.start) < killed + 30:
                yield f"orphan: {attempt} outlived its worker, killed at {killed:.3f}"
                break


def exactly_once(history, effects):
    """`effects` has the rows that were written through job.db, in the order of their writing."""
    counts = Counter(effects)
    for job in counts.keys() | {job for job in history.done if job[0] in WRITERS}:
        if counts[job] != 1:
            yield f"effects: {job} took effect {counts[job]} times"
    lanes = defaultdict(list)
    for *name, position in counts:
        lanes[tuple(name)].append(position)
    for name, positions in lanes.items():
        if positions != sorted(positions):
            yield f"order: the rows of {name} were written out of order"


def violations(history, workload, runs, effects):
    yield from (f"handler: {complaint}" for complaint in history.complaints)
    yield from nothing_lost(history, workload, runs)
    yield from exactly_once(history, effects)
    yield from within_max_running(history)
    for check in (in_order, one_at_a_time, fan_outs_take_turns, one_token_list, followers_wait, no_orphans):
        yield from check(history)
