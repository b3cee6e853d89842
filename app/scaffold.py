"""`tokenbus init`: write a small project that runs as it is."""

import os
import shlex
from importlib import resources
from pathlib import Path

from tokenbus.contracts.errors import UsageError

_FILES = ("tokenbus.toml", "steps.py", "test_steps.py")


def init(folder: Path) -> str:
    """Write the starter project into `folder`, overwriting nothing, and give the command that runs it."""
    if taken := [name for name in _FILES if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder} already has {', '.join(taken)}; name another folder: tokenbus init DIR")
    starter = resources.files("tokenbus") / "starter"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            with (folder / name).open("xb") as file:
                file.write((starter / name).read_bytes())
        if not os.path.lexists(ignore := folder / ".gitignore"):
            ignore.write_text(".tokenbus/\n__pycache__/\n")
    except OSError as error:
        raise UsageError(f"cannot write {error.filename}: {error.strerror}") from None
    project = [] if folder.samefile(".") else ["-c", str(folder / "tokenbus.toml")]
    return shlex.join(["tokenbus", *project, "run", "split", "--var", "last=1000"])
