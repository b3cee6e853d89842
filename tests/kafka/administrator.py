"""The administrator of a broker with ACLs and quotas, who sets them for the test login."""

import asyncio

from aiokafka import AIOKafkaClient
from aiokafka.protocol import admin
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Array, Boolean, Float64, Int16, Int32, Schema, String

from tests.kafka.stranger import Stranger
from tests.servers.base import USER
from tests.site import until

_ANY, _ALLOW, _DENY, _PREFIXED = 1, 3, 2, 4
_RESOURCES = {"topic": 2, "group": 3}
_OPERATIONS = {"Read": 3, "Write": 4, "Create": 5, "Delete": 6, "Describe": 8, "DescribeConfigs": 10}
_TEXT = String("utf-8")
_ENTITY = ("entity", Array(("type", _TEXT), ("name", _TEXT)))


class _QuotaResponse(Response):
    API_KEY, API_VERSION = 49, 0
    SCHEMA = Schema(("throttle", Int32), ("entries", Array(("error", Int16), ("message", _TEXT), _ENTITY)))


class _QuotaStruct(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 49, 0, _QuotaResponse
    SCHEMA = Schema(
        (
            "entries",
            Array(_ENTITY, ("changes", Array(("key", _TEXT), ("value", Float64), ("remove", Boolean)))),
        ),
        ("validate_only", Boolean),
    )


class _AlterQuotas(Request[_QuotaStruct]):
    """AlterClientQuotas, which aiokafka lacks."""

    API_KEY = 49

    def __init__(self, rates):
        self._changes = [(name, rate or 0, rate is None) for name, rate in rates.items()]

    def build(self, request_struct_class):
        return request_struct_class([([("user", USER)], self._changes)], False)


class Administrator(Stranger):
    """It uses the listener without a login, whose anonymous user may do anything."""

    def _request(self, request):
        async def send():
            client = AIOKafkaClient(**self.options)
            try:
                await client.bootstrap()
                return await client.send(client.get_random_node(), request)
            finally:
                await client.close()

        return asyncio.run(send())

    def _add(self, permission, resource, prefix, operations):
        for operation in operations:
            acl = _RESOURCES[resource], prefix, _PREFIXED, f"User:{USER}", "*", _OPERATIONS[operation]
            self._request(admin.CreateAclsRequest(*acl, permission))
            until(lambda: self._request(admin.DescribeAclsRequest(*acl, permission)).resources)  # noqa: B023

    def allow(self, resource, prefix, *operations):
        self._add(_ALLOW, resource, prefix, operations)

    def deny(self, resource, prefix, *operations):
        self._add(_DENY, resource, prefix, operations)

    def _remove(self, permission):
        acls = _ANY, None, _ANY, None, None, _ANY, permission
        self._request(admin.DeleteAclsRequest(*acls))
        until(lambda: not self._request(admin.DescribeAclsRequest(*acls)).resources)

    def lift_denials(self):
        self._remove(_DENY)

    def set_quota(self, write=None, read=None):
        """In bytes a second; None is no limit."""
        rates = {"producer_byte_rate": write, "consumer_byte_rate": read}
        [(error, message, _)] = self._request(_AlterQuotas(rates)).entries
        assert not error, message

    def reset(self):
        self._remove(_ANY)
        self.set_quota()
