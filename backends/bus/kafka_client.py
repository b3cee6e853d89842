"""Reaching Kafka: TLS and SASL, deadlines, causes of failure, and the topic ids that aiokafka leaves out."""

import asyncio
import logging
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from io import BytesIO
from typing import Any

from aiokafka.errors import KafkaError
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

from tokenbus.contracts.config import Config, expand
from tokenbus.contracts.errors import OutageError, UsageError

DEADLINE = 10.0
_SERVER = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\])(?::([0-9]{1,5}))?")


def client_options(config: Config) -> dict[str, Any]:
    kafka = config.kafka
    servers = config.bus_url.removeprefix("kafka://").rstrip("/").split(",")
    if not all((match := _SERVER.fullmatch(server)) and int(match[1] or 0) < 65536 for server in servers):
        raise UsageError("bus takes kafka://host:port,host:port; a login belongs under [kafka]")
    options: dict[str, Any] = {
        "bootstrap_servers": servers,
        "client_id": "tokenbus",
        "request_timeout_ms": 8000,
    }
    tls = bool(kafka.ca_file or kafka.cert_file or kafka.username) if kafka.tls is None else kafka.tls
    if tls:
        ca, cert, key = (
            str(config.root / expand(name, "[kafka]")) if name else None
            for name in (kafka.ca_file, kafka.cert_file, kafka.key_file)
        )
        try:
            options["ssl_context"] = context = ssl.create_default_context(cafile=ca)
            if cert:
                context.load_cert_chain(cert, key)
        except OSError as error:
            files = ", ".join(filter(None, (ca, cert, key)))
            raise UsageError(f"[kafka] names a certificate that cannot be read ({files}): {error}") from None
    if kafka.username is not None and kafka.password is not None:
        options["sasl_mechanism"] = kafka.sasl_mechanism
        options["sasl_plain_username"] = expand(kafka.username, "kafka.username")
        options["sasl_plain_password"] = expand(kafka.password, "kafka.password")
    protocol = "SSL" if tls else "PLAINTEXT"
    options["security_protocol"] = f"SASL_{protocol}" if kafka.username else protocol
    return options


_logged: ContextVar[list[BaseException]] = ContextVar("logged")


class _Causes(logging.Handler):
    """A wrong password, a wrong certificate and a closed port raise one error, and differ only in the log."""

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Unable") and isinstance(record.args, tuple):
            for cause in record.args:
                if isinstance(cause, BaseException):
                    _logged.get([])[:] = [cause]


logging.getLogger("aiokafka").addHandler(_Causes(logging.WARNING))


def _explain(error: BaseException, logged: BaseException | None) -> str:
    cause = logged if logged and "bootstrap" in str(error) else error
    name = type(cause).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}); check ca_file under [kafka]"
    if isinstance(cause, ssl.SSLError):
        return f"TLS failed ({cause.reason}); check tls and cert_file under [kafka]"
    if "Sasl" in name or "Authentication" in name:
        return f"it refused the login; check username, password and sasl_mechanism under [kafka] ({cause})"
    if isinstance(cause, TimeoutError):
        return "it does not answer"
    if isinstance(cause, ConnectionRefusedError):
        return "the connection was refused"
    if cause is logged and ("closed" in str(cause) or isinstance(cause, ConnectionResetError)):
        return "it closed the connection; check tls, cert_file and the login under [kafka]"
    return str(cause) or name


@asynccontextmanager
async def reaching(what: str, seconds: float = DEADLINE) -> AsyncIterator[asyncio.Timeout]:
    """In an outage most of aiokafka's calls hang, whatever its timeouts say."""
    logged: list[BaseException] = []
    _logged.set(logged)
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield deadline
    except (KafkaError, OSError) as error:
        raise OutageError(what, _explain(error, logged[0] if logged else None)) from None


class _Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(16)


def _flexible(*fields: tuple[str, Any]) -> Any:
    return Schema(*fields, tagged_fields=())


_TEXT, _NODES = CompactString("utf-8"), CompactArray(Int32)
_BROKER = _flexible(("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT))
_PARTITION = _flexible(
    ("error", Int16),
    ("index", Int32),
    ("leader", Int32),
    ("epoch", Int32),
    ("replicas", _NODES),
    ("in_sync", _NODES),
    ("offline", _NODES),
)
_TOPIC = _flexible(
    ("error", Int16),
    ("name", _TEXT),
    ("id", _Uuid),
    ("internal", Boolean),
    ("partitions", CompactArray(_PARTITION)),
    ("operations", Int32),
)


class _TopicsResponse(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 11
    SCHEMA = _flexible(
        ("throttle_time_ms", Int32),
        ("brokers", CompactArray(_BROKER)),
        ("cluster", _TEXT),
        ("controller", Int32),
        ("topics", CompactArray(_TOPIC)),
    )


class _TopicsStruct(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 11, _TopicsResponse
    SCHEMA = _flexible(
        ("topics", CompactArray(_flexible(("id", _Uuid), ("name", _TEXT)))),
        ("create", Boolean),
        ("operations", Boolean),
    )


class TopicRequest(Request[_TopicsStruct]):  # type: ignore[misc]
    """Metadata version 11 (Kafka 2.8), whose topic id tells a topic from an earlier one of its name."""

    API_KEY = 3

    def __init__(self, topic: str, *, with_operations: bool = False) -> None:
        self._topic, self._with_operations = topic, with_operations

    def build(self, request_struct_class: type[_TopicsStruct]) -> _TopicsStruct:
        return request_struct_class([(bytes(16), self._topic)], False, self._with_operations)
