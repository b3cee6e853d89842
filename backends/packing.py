"""Lists of messages at rest: MessagePack, compressed with Snappy, since their bytes cost the most."""

from cramjam import snappy
from msgspec import msgpack


def pack(messages: object) -> bytes:
    return compress(msgpack.encode(messages))


def compress(plain: bytes) -> bytes:
    return bytes(snappy.compress_raw(plain))


def unpack(body: bytes) -> memoryview:
    """Gives the MessagePack."""
    return memoryview(snappy.decompress_raw(body))
