"""Make archives of every kind that Tokenbus reads."""

import bz2
import gzip
import io
import lzma
import struct
import sys
import tarfile
import zipfile
import zlib
from functools import partial

import inflate64
import lz4.frame

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def zip_of(files, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return file.getvalue()


def zipped(data, method=zipfile.ZIP_DEFLATED, others=()):
    return zip_of(dict.fromkeys(others, b"") | {"export/orders.csv": data}, method)


def relabelled(packed, data, method, flags=0):
    """Give a zip of `data` in a way that zipfile cannot write; `packed` is what its member holds."""
    archive = bytearray(zipped(packed, zipfile.ZIP_STORED))
    for at in (6, archive.rindex(b"PK\x01\x02") + 8):
        struct.pack_into("<HH", archive, at, flags, method)
        struct.pack_into("<III", archive, at + 8, zlib.crc32(data), len(packed), len(data))
    return bytes(archive)


def deflate64_zip(data):
    deflater = inflate64.Deflater()
    return relabelled((deflater.deflate(data) if data else b"") + deflater.flush(), data, 9)


def tar_of(files, form=tarfile.PAX_FORMAT):
    """A value is a file's bytes, or the type of an entry that is no file."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=form) as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(data, str):
                entry.type, entry.linkname = data.encode(), "elsewhere.csv"
                archive.addfile(entry)
            else:
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def tarred(data):
    return tar_of({"export": "5", "export/._orders.csv": b"\0\5", "export/orders.csv": data})


gzipped = partial(gzip.compress, mtime=0)
STREAMS = {
    "gzip": gzipped,
    "bz2": bz2.compress,
    "xz": partial(lzma.compress, preset=0),
    "zstd": partial(zstd.compress, options={zstd.CompressionParameter.checksum_flag: 1}),
    "lz4": partial(lz4.frame.compress, content_checksum=True),
}
PACKERS = STREAMS | {
    "zip": zipped,
    "zip-stored": partial(zipped, method=zipfile.ZIP_STORED),
    "zip-bz2": partial(zipped, method=zipfile.ZIP_BZIP2),
    "zip-lzma": partial(zipped, method=zipfile.ZIP_LZMA),
    "zip-deflate64": deflate64_zip,
    "zip-zstd": lambda data: relabelled(zstd.compress(data), data, 93),
}
NESTED = {
    "tar.gz": lambda data: gzipped(tarred(data)),
    "tar.zst": lambda data: STREAMS["zstd"](tarred(data)),
    "gz in zip": lambda data: zipped(gzipped(data)),
    "zip in gz": lambda data: gzipped(zipped(data)),
    "zip in zip": lambda data: zipped(zipped(data)),
    "gzip and CRLF": lambda data: gzipped(data) + b"\r\n",
}
