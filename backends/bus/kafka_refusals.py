"""Which of Kafka's error codes are refusals, which no waiting ends, and what each asks of the user."""

from typing import Literal

from aiokafka import errors

from tokenbus.backends.bus.interface import Access, RefusedError


class InvalidRecordError(errors.BrokerResponseError):  # type: ignore[misc]
    """aiokafka lacks this code, and reports it as an unknown error."""

    errno, message = 87, "INVALID_RECORD"


_INVALID_TOPIC, _INVALID_TIMESTAMP = 17, 32
_TOPIC_DENIED, _GROUP_DENIED, _CLUSTER_DENIED = 29, 30, 31
TOO_LARGE = {10: "max.message.bytes", 18: "segment.bytes"}
"""The codes for a batch that is too large, with the topic's setting that it exceeds."""
ABOUT_RECORDS = {*TOO_LARGE, _INVALID_TIMESTAMP, InvalidRecordError.errno}
_ABOUT_TOPICS = {_INVALID_TOPIC, _TOPIC_DENIED, _CLUSTER_DENIED, 37, 38, 39, 40, 42, 43, 44}
"""Beside the named ones: invalid partitions, copies, assignment, settings, request or format; a policy."""
_VERBS = {
    "Describe": "describe",
    "Create": "create",
    "Write": "write to",
    "Read": "read",
    "Delete": "trim",
}


def code_of(error: BaseException) -> int | None:
    return error.errno if isinstance(error, errors.BrokerResponseError) else None


def is_refusal(code: int | None) -> bool:
    return code in ABOUT_RECORDS or code in _ABOUT_TOPICS


def denied(access: Access, topic: str) -> RefusedError:
    return about_topic(access, topic, f"the login lacks the ACL {access} on it")


def about_topic(access: Access, topic: str, cause: str) -> RefusedError:
    return RefusedError(f'Kafka refuses to {_VERBS[access]} the topic "{topic}": {cause}')


def of_topic(code: int | None, access: Access, topic: str, message: str | None = None) -> RefusedError | None:
    """The refusal that a request about a topic has met, or None if the code is no refusal."""
    if code in (_TOPIC_DENIED, _CLUSTER_DENIED):
        return denied(access, topic)
    if code in _ABOUT_TOPICS:
        return about_topic(access, topic, message or errors.for_code(code).message)
    return None


def of_group(code: int | None, access: Literal["Describe", "Read"], group: str) -> RefusedError | None:
    """The refusal to show a group's offsets, which takes Describe, or to store them, which takes Read."""
    if code != _GROUP_DENIED:
        return None
    verb = "store" if access == "Read" else "show"
    return RefusedError(
        f'Kafka refuses to {verb} the offsets of the group "{group}": the login lacks the ACL {access} on it'
    )


def of_record(code: int, topic: str, size: int, has_key: bool) -> RefusedError:
    """The refusal of a batch that held a single record."""
    start = f'Kafka refuses a record for the topic "{topic}"'
    if code in TOO_LARGE:
        cause = f"it takes {size:,} bytes, which is more than the topic's {TOO_LARGE[code]}"
    elif code == _INVALID_TIMESTAMP:
        cause = "its time is further from the broker's than the topic allows; check this host's clock"
    elif not has_key:
        return RefusedError(f"{start}: it has no key, which a compacted topic needs", scope="keyless")
    else:
        cause = "it fails the broker's validation"
    return RefusedError(f"{start}: {cause}", scope="record")
