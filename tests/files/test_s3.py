"""Payloads in S3: of any size, and with only the requests that every provider has."""

import hashlib
import random

import pytest

from tests.servers import S3
from tests.site import until
from tokenbus.backends import s3 as s3_store
from tokenbus.backends.payloads import new_name, open_store
from tokenbus.contracts.config import Config

MIB = 1024 * 1024
OBJECT = 16 * MIB


def keys(s3, url):
    listing = s3.client().list_objects_v2(Bucket=url.removeprefix("s3://"))
    return [each["Key"] for each in listing.get("Contents", [])]


@pytest.fixture
def store(s3_url, tmp_path, monkeypatch):
    """A store whose objects are full after two parts, in place of 10,000."""
    monkeypatch.setattr(s3_store, "_OBJECT_SIZE", OBJECT)
    return open_store(Config(payloads=s3_url).at(tmp_path))


@pytest.mark.parametrize(("size", "objects"), [(OBJECT, 1), (2 * OBJECT + 5, 3)])
def test_a_payload_goes_on_in_further_objects(s3, s3_url, store, size, objects):
    name, content = new_name("payload"), random.Random(1).randbytes(size)
    with store.create(name) as sink:
        for start in range(0, size, 3 * MIB):
            sink.write(content[start : start + 3 * MIB])
    assert len(keys(s3, s3_url)) == objects
    first = s3.client().head_object(Bucket=s3_url.removeprefix("s3://"), Key=name)
    assert first["ETag"].endswith('-2"')  # the number of its parts

    with store.open(name) as source:
        assert hashlib.sha256(source.read()).digest() == hashlib.sha256(content).digest()
        source.seek(OBJECT - 3)
        assert source.read(6) == content[OBJECT - 3 : OBJECT + 3]
    store.delete(name)
    assert keys(s3, s3_url) == []


def test_a_long_payload_that_fails_leaves_no_object(s3, s3_url, store):
    with pytest.raises(ZeroDivisionError), store.create(new_name("payload")) as sink:
        sink.write(bytes(OBJECT + 1))
        raise ZeroDivisionError
    assert keys(s3, s3_url) == []


def test_a_payload_is_deleted_without_a_bulk_request(embedded, monkeypatch):
    server = embedded.enter_context(S3())
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    url = embedded.stores["payloads"] = server.create_bucket()
    project = embedded.open('profiles.read = { handler = "steps:nothing", backup_days = 0 }')
    project.publish("read", bytes(MIB))
    [key] = keys(server, url)
    embedded.command("work", "--drain", "--processes", 1)
    assert keys(server, url) == []
    until(lambda: f"DELETE /{url.removeprefix('s3://')}/{key}" in server.host.log(), 5)
    assert "?delete" not in server.host.log()
