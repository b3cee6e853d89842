"""How Tokenbus's own processes manage their memory."""

import gc

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def loaded() -> None:
    """Turn the collector on once the modules are in. They make no garbage, and looking would add a fifth."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    gc.enable()


def keep_heap() -> None:
    """Let glibc keep its heap between batches, which saves a quarter, and give huge blocks back at once."""
    import ctypes

    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, 8 << 20)
        mallopt(_TRIM_THRESHOLD, 32 << 20)
