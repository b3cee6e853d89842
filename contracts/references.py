"""Finding the function that a project file names as `module:function`. `where` begins each error."""

import functools
import importlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.text import suggestion


def import_module(name: str, root: Path, where: str, describe: Callable[[BaseException], str]) -> ModuleType:
    """Import a module of the project in `root`. `describe` gives what follows "fails to import:"."""
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            file = root / f"{name.replace('.', '/')}.py"
            raise UsageError(f'{where}: there is no module "{name}" (looked for {file})') from None
        raise UsageError(f'{where}: the module "{name}" fails to import:{describe(error)}') from None


def member_of(module: ModuleType, name: str, where: str) -> Any:
    """Look up a dotted name in a module, or raise with the nearest function's name."""
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        known = (each for each, value in vars(module).items() if callable(value))
        raise UsageError(f'{where} has no function "{name}"{suggestion(name, known)}') from None


def takes_no_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    except ValueError:
        pass  # a built-in, which does not tell
    return True
