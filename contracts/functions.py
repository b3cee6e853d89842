"""How a project built in Python names its functions."""

import sys
from collections.abc import Callable
from pathlib import Path
from types import MethodType
from typing import Any

LOCAL_MODULE = "-local"
LOCAL_FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""Those of a test, a notebook or a script, by their references. A sandbox runs these very ones."""


def reference_to(function: Callable[..., Any]) -> str:
    """Name a function as `module:function`. One that no other process can import gets the `LOCAL_MODULE`."""
    module, name = getattr(function, "__module__", "<none>"), getattr(function, "__qualname__", "<object>")
    is_in_script = module == "__main__"
    if is_in_script:
        module = Path(getattr(sys.modules[module], "__file__", "<prompt>")).stem
    is_of_instance = isinstance(function, MethodType) and not isinstance(function.__self__, type)
    is_importable = "<" not in module + name and not is_of_instance
    reference = f"{module}:{name}" if is_importable else f"{LOCAL_MODULE}:f{id(function)}"
    if is_in_script or not is_importable:
        LOCAL_FUNCTIONS[reference] = function
    return reference
