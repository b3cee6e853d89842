"""Finding handlers, calling them, and telling what went wrong in one."""

import asyncio
import functools
import importlib
import inspect
import os
import re
import sys
import traceback
import warnings
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from pathlib import Path
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NoReturn

from tokenbus.backends.ledger.outcomes import Failed
from tokenbus.contracts.errors import TokenbusError, UsageError
from tokenbus.contracts.profile import Step
from tokenbus.contracts.text import suggestion
from tokenbus.producers.recode import explain

Handler = Callable[[Any], Any]
_YIELDS = "yields, so it would never run; put tokens in job.vars"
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


def _exit_forked_child(error: BaseException | None) -> NoReturn:
    """End a process that a handler has forked, as a script would. It must not go on as a second runner."""
    status = error.code if isinstance(error, SystemExit) else error
    if not isinstance(status, int | None):
        print(trace(status) if isinstance(status, BaseException) else status, file=sys.stderr)
        status = 1
    sys.stdout.flush()
    os._exit(status or 0)


def _minding_dropped_coroutines(function: Handler) -> Handler:
    """Make the job fail if a decorator calls an async handler and throws its coroutine away.

    Only Python's own warning tells that from a decorator that has run it, or has chosen not to call it.
    """
    inner = inspect.unwrap(function)
    if inner is function or not inspect.iscoroutinefunction(inner):
        return function
    dropped: ContextVar[list[str]] = ContextVar("dropped")
    usual_hook = sys.unraisablehook

    def notice(unraisable: "sys.UnraisableHookArgs") -> None:
        if getattr(unraisable.object, "cr_code", None) is inner.__code__:
            dropped.get([]).append(str(unraisable.exc_value))
        else:
            usual_hook(unraisable)

    async def awaited(result: Awaitable[Any]) -> Any:
        dropped.set(found := list[str]())
        return checked(await result, found)

    def checked(result: Any, found: list[str]) -> Any:
        if found:
            raise UsageError(f"the handler's decorator neither returns nor awaits it: {found[0]}")
        return result

    def call(job: Any) -> Any:
        dropped.set(found := list[str]())
        result = checked(function(job), found)
        return awaited(result) if inspect.isawaitable(result) else result

    sys.unraisablehook = notice
    warnings.filterwarnings("error", f"coroutine '{re.escape(inner.__qualname__)}'", RuntimeWarning)
    return call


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
        for layer in (function, inspect.unwrap(function)):
            if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
                raise UsageError(f"{where}: {step.handler} {_YIELDS}")
        return function

    def _plain(self, function: Handler) -> Handler:
        process, function = os.getpid(), _minding_dropped_coroutines(function)

        def call(job: Any) -> None:
            try:
                result = function(job)
                while result is not None and inspect.isawaitable(result):  # also from behind a decorator
                    self._loop = self._loop or asyncio.new_event_loop()  # uvloop takes longer to enter
                    result = self._loop.run_until_complete(result)
            except BaseException as error:
                if os.getpid() != process:
                    _exit_forked_child(error)
                raise
            if os.getpid() != process:
                _exit_forked_child(None)
            if isinstance(result, GeneratorType | AsyncGeneratorType):
                raise UsageError(f"the handler {_YIELDS}")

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
