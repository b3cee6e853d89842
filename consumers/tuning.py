"""How Tokenbus's own processes manage their memory."""

import gc
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_is_own_process = False
"""A command's or a runner's. A user's process, such as a test with a `Sandbox`, is left as it is."""


def loaded() -> None:
    """Turn the collector on once the modules are in. They make no garbage, and looking would add a fifth."""
    global _is_own_process
    _is_own_process = True
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    gc.enable()


def share_the_interpreter() -> None:
    """Switch threads sooner, so that one which holds a lock in the ledger does not queue for the GIL."""
    sys.setswitchinterval(0.0005)


def keep_heap() -> None:
    """Let glibc keep its heap between batches, which saves a quarter, and give huge blocks back at once."""
    import ctypes

    if _is_own_process and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_MMAP_THRESHOLD, 8 << 20)
        mallopt(_TRIM_THRESHOLD, 32 << 20)
