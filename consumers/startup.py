"""The garbage collector's settings in Tokenbus's own processes."""

import gc


def loaded() -> None:
    """Turn it on once the modules are in. They make no garbage, and looking for some would add a fifth."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)
    gc.enable()
