"""Creating a topic on Kafka, and finding out which of its settings a broker's policy refuses."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from aiokafka import errors

from tokenbus.backends.bus import kafka_refusals
from tokenbus.backends.bus.interface import RefusedError
from tokenbus.backends.bus.kafka_protocol import BROKER_DEFAULT, CreationRequest

log = logging.getLogger("tokenbus")
Settings = Mapping[str, str]
"""Kafka's topic settings, and two of `[kafka]`: partitions and replication. The broker fills in the rest."""

_PARTITIONS, _REPLICATION, _MIN_IN_SYNC = "partitions", "replication", "min.insync.replicas"
_TOPIC_EXISTS, _INVALID_CONFIG, _POLICY_VIOLATION = 36, 40, 44


def topic_settings(partitions: int, copies: int) -> Settings:
    """Give the settings that Tokenbus wants for a topic of its own."""
    return {
        _PARTITIONS: str(partitions),
        _REPLICATION: str(copies),
        "retention.ms": "-1",  # unfinished work never expires; workers trim what is finished
        "retention.bytes": "-1",
        "cleanup.policy": "delete",
        _MIN_IN_SYNC: "2" if copies >= 3 else "1",
        "unclean.leader.election.enable": "false",
    }


class _Answer(NamedTuple):
    code: int
    message: str | None
    settings: Settings
    """All that the topic gets, with the broker's defaults. Empty without the ACL DescribeConfigs."""

    @property
    def refuses_settings(self) -> bool:
        return self.code in (_INVALID_CONFIG, _POLICY_VIOLATION)


class TopicCreation:
    """The making of one topic. `send` takes a request to the cluster's controller."""

    def __init__(self, send: Callable[[Any], Awaitable[Any]], topic: str, wanted: Settings) -> None:
        self._send, self._topic, self._wanted = send, topic, wanted

    async def run(self, *, validate_only: bool) -> bool:
        """Create the topic, without the refused settings whose defaults are as safe. False if it exists."""
        answer = await self._ask(self._wanted, validate_only=validate_only)
        if answer.refuses_settings:
            allowed = await self._negotiate(answer)
            answer = await self._ask(allowed, validate_only=validate_only)
            if not answer.code and not validate_only:
                left_out = ", ".join(name for name in self._wanted if name not in allowed)
                log.info('the topic "%s" has the broker\'s own %s, which is as safe', self._topic, left_out)
        if answer.refuses_settings:
            raise self._refusal(str(answer.message))
        return answer.code != _TOPIC_EXISTS

    async def _negotiate(self, refusal: _Answer) -> Settings:
        """Find the most settings that the broker allows, or raise those that the topic cannot do without.

        A policy's message is free text, which may name no setting, so each is tried by itself.
        """
        allowed, granted = await self._any_allowed(refusal)
        refused: dict[str, str | None] = {}
        for name, value in self._wanted.items():
            if name not in allowed:
                answer = await self._ask({**allowed, name: value})
                if answer.refuses_settings:
                    refused[name] = answer.message
                else:
                    allowed, granted = {**allowed, name: value}, answer
        needed = [name for name in refused if not self._is_as_safe(name, granted.settings)]
        if needed and granted.code != _TOPIC_EXISTS:
            causes = [self._explain(name, refused[name], granted.settings.get(name)) for name in needed]
            raise self._refusal("; ".join([*causes, _remedy(needed)]))
        return allowed

    async def _any_allowed(self, refusal: _Answer) -> tuple[Settings, _Answer]:
        """Find some of the settings that the broker takes. A policy may also demand one."""
        names = list(self._wanted)
        all_but_one = [[name for name in names if name != other] for other in names]
        for chosen in ([_PARTITIONS, _REPLICATION], [], *all_but_one):
            settings = {name: self._wanted[name] for name in chosen}
            answer = await self._ask(settings)
            if not answer.refuses_settings:
                return settings, answer
        asked = ", ".join(f"{name} = {value}" for name, value in self._wanted.items())
        raise self._refusal(
            f"its policy allows neither its own defaults nor {asked} ({refusal.message}); "
            "change partitions or replication under [kafka], or create the topic yourself"
        )

    def _is_as_safe(self, name: str, granted: Settings) -> bool:
        """Tell whether the broker's default for a setting loses nothing against the wanted value."""
        wanted, default = self._wanted[name], granted.get(name)
        if default is not None and name in (_REPLICATION, _MIN_IN_SYNC):
            return int(wanted) <= int(default) <= int(granted[_REPLICATION])
        return default == wanted

    def _explain(self, name: str, message: str | None, default: str | None) -> str:
        instead = (
            f"its default is {default}"
            if default
            else "its default is hidden without the ACL DescribeConfigs"
        )
        return f"its policy does not allow {name} = {self._wanted[name]} ({message}), and {instead}"

    def _refusal(self, cause: str) -> RefusedError:
        return kafka_refusals.about_topic("Create", self._topic, cause)

    async def _ask(self, settings: Settings, *, validate_only: bool = True) -> _Answer:
        """Send one request. Raises every error that is not about the settings."""
        configs = dict(settings)
        partitions, copies = (int(configs.pop(name, BROKER_DEFAULT)) for name in (_PARTITIONS, _REPLICATION))
        request = CreationRequest(self._topic, partitions, copies, configs, validate_only=validate_only)
        [(_, code, message, partitions, copies, described)] = (await self._send(request)).topics
        granted = {name: value for name, value, *_ in described or ()}
        if granted:
            granted |= {_PARTITIONS: str(partitions), _REPLICATION: str(copies)}
        answer = _Answer(code, message, granted)
        if code not in (0, _TOPIC_EXISTS) and not answer.refuses_settings:
            refusal = kafka_refusals.of_topic(code, "Create", self._topic, message)
            raise refusal or errors.for_code(code)(message)
        return answer


def _remedy(names: list[str]) -> str:
    if {_PARTITIONS, _REPLICATION}.issuperset(names):
        return f"change {' and '.join(names)} under [kafka]"
    if any(name.startswith("retention.") for name in names):
        return "create the topic yourself, with a retention that outlasts your longest backlog"
    return "create the topic yourself"
