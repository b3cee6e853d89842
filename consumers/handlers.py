"""Finding handlers, calling them, and telling what went wrong in one."""

import asyncio
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenbus.backends.ledger.outcomes import Failed
from tokenbus.contracts.errors import TokenbusError, UsageError
from tokenbus.contracts.profile import Step
from tokenbus.contracts.text import suggestion
from tokenbus.producers.recode import explain

Handler = Callable[[Any], Any]
_PLUMBING = ("tokenbus", "asyncio", "uvloop", "importlib", "_frozen_importlib", "_frozen_importlib_external")


def trace(error: BaseException) -> str:
    """The traceback from the first frame that is the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frames = frames.tb_next
    ours = frames is None and not isinstance(error, SyntaxError | TokenbusError | ImportError)
    return "".join(traceback.format_exception(type(error), error, error.__traceback__ if ours else frames))


def describe(error: BaseException, step: Step) -> Failed:
    if isinstance(error, TokenbusError):
        shown = trace(error)
        return Failed(str(error), shown if shown.startswith("Traceback") else None)
    message = "".join(traceback.format_exception_only(error)).strip()
    if isinstance(error, UnicodeError) and (hint := explain(error, step.encoding)):
        message += f"\n{hint}"
    return Failed(message, trace(error))


class Handlers:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._loaded: dict[str, Handler] = {}
        self._sources: dict[Path, int] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self, step: Step) -> Handler:
        if step.name not in self._loaded:
            self._loaded[step.name] = self._plain(self._find(step))
            self.changed()
        return self._loaded[step.name]

    def _find(self, step: Step) -> Handler:
        module_name, _, name = str(step.handler).partition(":")
        where = f'profile "{step.name}"'
        try:
            module = importlib.import_module(module_name)
        except (Exception, SystemExit) as error:
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                file = self._root / f"{module_name.replace('.', '/')}.py"
                raise UsageError(f'{where}: there is no module "{module_name}" (looked for {file})') from None
            raise UsageError(
                f'{where}: the module "{module_name}" fails to import:\n{trace(error).rstrip()}'
            ) from None
        try:
            function: Handler = functools.reduce(getattr, name.split("."), module)  # type: ignore[assignment]
        except AttributeError:
            known = (each for each, value in vars(module).items() if callable(value))
            file_name = getattr(module, "__file__", module_name)
            raise UsageError(
                f'{where}: {file_name} has no function "{name}"{suggestion(name, known)}'
            ) from None
        if not callable(function):
            raise UsageError(f"{where}: {step.handler} is no function")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"{where}: {step.handler} yields, so it would never run; put tokens in job.vars")
        return function

    def _plain(self, function: Handler) -> Handler:
        def call(job: Any) -> None:
            result = function(job)
            if result is not None and inspect.isawaitable(result):  # also from behind a decorator
                self._loop = self._loop or asyncio.new_event_loop()  # uvloop takes longer to enter
                self._loop.run_until_complete(result)

        return call

    def changed(self) -> bool:
        """Whether a module of the project was edited since it was first seen here."""
        for module in list(sys.modules.values()):
            name = getattr(module, "__dict__", {}).get("__file__")
            if name and name.startswith(str(self._root)) and "site-packages" not in name:
                self._sources.setdefault(Path(name), _stamp(Path(name)))
        return any(_stamp(path) != stamp for path, stamp in self._sources.items())


def _stamp(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0
