"""Store unfinished work of every kind with this release, for all later ones to finish."""

import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.formats import basics
from tests.formats.states import archive


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def add_archive(place, store):
    """Write this release's archive, unless it exists: it stands for what the released code left."""
    release = version("tokenbus")
    file = place / f"{release}.tar.xz"
    if file.exists():
        print(f"kept {file}")
        return
    with tempfile.TemporaryDirectory() as name:
        store(Path(name), release)
        with tarfile.open(file, "x:xz") as packed:
            for entry in sorted(Path(name).iterdir()):
                packed.add(entry, entry.name, filter=anonymous)
    print(f"wrote {file}")


add_archive(Path(__file__).parent, basics.store)
add_archive(archive.FOLDER, archive.store)
