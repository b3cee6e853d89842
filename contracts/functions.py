"""How a project built in Python names its functions."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

LOCAL_MODULE = "-local"
LOCAL_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Those that no other process can import, such as a test's or a notebook's. Only a sandbox runs them."""


def reference_to(function: Callable[..., Any]) -> str:
    """Name a function as `module:function`."""
    module, name = getattr(function, "__module__", "<none>"), getattr(function, "__qualname__", "<object>")
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", "<prompt>")).stem
    if "<" not in module + name:
        return f"{module}:{name}"
    reference = f"{LOCAL_MODULE}:f{id(function)}"
    LOCAL_FUNCTIONS[reference] = function
    return reference
