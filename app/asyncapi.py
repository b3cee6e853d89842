"""`tokenbus asyncapi`: the project's topics and who sends to and receives from them, as AsyncAPI 3."""

import re
from collections.abc import Iterator
from typing import Any

from tokenbus.contracts.config import Config
from tokenbus.contracts.messages import CALL_TYPE, EVENT_TYPE, Call
from tokenbus.contracts.profile import FinalizedRoute, Step


def document(config: Config) -> dict[str, Any]:
    """Describe a project without reaching a server or importing a handler. It holds no login."""
    on_kafka = bool(servers := _servers(config))
    channels: dict[str, Any] = {}
    operations: dict[str, Any] = {}

    def operate(step: Step, action: str, topic: str, why: str) -> None:
        owner = next((each for each in config.steps.values() if each.topic == topic), None)
        # A profile's topic takes events too, and a route with tokens sends calls to a plain topic.
        channels[topic] = {
            "address": topic,
            "description": f'The jobs of the profile "{owner.name}".' if owner else "Events.",
            "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in ("call", "event")},
        }
        operation = operations.setdefault(
            f"{step.name}:{action}:{topic}",
            {"action": action, "channel": {"$ref": f"#/channels/{topic}"}, "tags": [{"name": step.owner}]},
        )
        operation["description"] = f"{operation.get('description', '')} {why}".strip()
        if on_kafka and action == "receive":
            operation["bindings"] = {"kafka": {"groupId": {"type": "string", "enum": [step.topic]}}}

    for step in config.steps.values():
        for topic in step.topics:
            operate(step, "receive", topic, f'Runs "{step.name}".')
        for topic, why in _sends(config, step):
            operate(step, "send", topic, why)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": config.title, "version": "1"},
        "defaultContentType": "application/json",
        **({"servers": servers} if servers else {}),
        "channels": channels,
        "operations": operations,
        "components": {"messages": _messages()},
    }


def _sends(config: Config, step: Step) -> Iterator[tuple[str, str]]:
    for route in step.routes:
        calls = f'one call per token of "{route.parameters}"' if route.parameters else "one call"
        topic = config.steps[route.target].topic if route.target else str(route.topic)
        yield topic, f'The route "{route.name}" makes {calls} ({route.msgtype}).'
        for last in (route.on_complete, route.finalizer if isinstance(route, FinalizedRoute) else None):
            if last:
                yield config.steps[last].topic, f'One call when the route "{route.name}" is complete.'
    if step.alert:
        yield config.steps[step.alert].topic, "One call when a job has spent its retries."


def _servers(config: Config) -> dict[str, Any]:
    scheme, _, rest = config.bus_url.partition("://")
    if scheme != "kafka":
        return {}
    kafka = config.kafka
    secure = bool(kafka.ca_file or kafka.cert_file or kafka.username) if kafka.tls is None else kafka.tls
    hosts = re.split("[/?]", rest.rpartition("@")[2])[0].split(",")
    return {
        f"broker{number}": {"host": host.strip(), "protocol": "kafka-secure" if secure else "kafka"}
        for number, host in enumerate(hosts, 1)
    }


def _messages() -> dict[str, Any]:
    def headers(kind: bytes, required: list[str]) -> dict[str, Any]:
        texts = {
            "ce_source": "/tokenbus/RUN, and in a fan-out /tokenbus/RUN/FAN-OUT/LANE.",
            "ce_id": "The same each time that the message is sent.",
            "ce_sequence": "The counter, in twelve digits.",
            "traceparent": "The W3C trace context, when the sender was traced.",
        }
        properties: dict[str, Any] = {
            name: {"type": "string", "description": text} for name, text in texts.items()
        }
        properties["ce_specversion"] = {"type": "string", "const": "1.0"}
        properties["ce_type"] = {"type": "string", "examples": [kind.decode()]}
        return {"type": "object", "properties": properties, "required": required}

    return {
        "call": {
            "name": CALL_TYPE.decode(),
            "summary": "One call of a fan-out: a CloudEvent in binary mode.",
            "headers": headers(CALL_TYPE, ["ce_specversion", "ce_type", "ce_source", "ce_id", "ce_sequence"]),
            "payload": Call.model_json_schema(),
        },
        "event": {
            "name": EVENT_TYPE.decode(),
            "summary": "Any record, from any Kafka client. Its value is the job's payload.",
            "contentType": "application/octet-stream",
            "headers": headers(EVENT_TYPE, []),
            "payload": {"type": "string", "format": "binary"},
        },
    }
