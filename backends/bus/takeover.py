"""Taking a consumer group over: a new subscription begins where another client has stopped."""

from tokenbus.backends.bus.interface import Bus, RefusedError
from tokenbus.contracts.profile import Step


def named_group(step: Step) -> str | None:
    """Give the group that the step's `start` names."""
    return step.start.removeprefix("group:") if step.start.startswith("group:") else None


async def inherited_offsets(bus: Bus, step: Step, topic: str) -> dict[int, int]:
    """Find the offsets at which a new subscription takes a group over. Empty if it takes none over.

    Raises RefusedError if there is a group to take over, and that cannot be done now.
    """
    if topic == step.topic:  # it holds the profile's calls, which no other client can have run
        return {}
    if group := named_group(step):
        return await _take_over(bus, step, topic, group)
    try:
        left = await _offsets(bus, step, topic, step.topic)
    except RefusedError:  # jobs need no ACL on their own group
        return {}
    return await _take_over(bus, step, topic, step.topic) if left else {}


async def _take_over(bus: Bus, step: Step, topic: str, group: str) -> dict[int, int]:
    try:
        # Members come first, since one commits once more as it leaves.
        if await bus.has_members(group):
            raise RefusedError("it has live members; stop them first")
        offsets = await _offsets(bus, step, topic, group)
        if not offsets:
            whose = "no other client has left offsets in it" if group == step.topic else "it has no offsets"
            raise RefusedError(f'{whose} there; check both names, or set start = "earliest" or "latest"')
        for partition, (_, end) in (await bus.bounds(topic)).items():
            if offsets.get(partition, 0) > end:
                raise RefusedError(
                    f"it is at offset {offsets[partition]} of partition {partition}, which ends at {end}"
                )
    except RefusedError as cause:
        raise RefusedError(
            f'the group "{group}" cannot be taken over on the topic "{topic}": {cause}'
        ) from None
    return offsets


async def _offsets(bus: Bus, step: Step, topic: str, group: str) -> dict[int, int]:
    """Give a group's offsets, without those that the step itself has committed.

    Those tell of work that the ledger has forgotten, through `cancel` or a restore, and so cannot vouch for.
    """
    return {
        partition: commit.offset
        for partition, commit in (await bus.commits(group, topic)).items()
        if not (commit.is_from_tokenbus and group == step.topic)
    }
