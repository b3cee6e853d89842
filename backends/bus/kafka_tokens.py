"""OAuth tokens for Kafka's logins, from the function that the project names."""

import asyncio
import importlib
import inspect
import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path

from aiokafka.abc import AbstractTokenProvider

from tokenbus.contracts import references
from tokenbus.contracts.errors import OutageError, UsageError

_PATIENCE_SECONDS = 8
_REST_SECONDS = 1
"""How long a provider that has failed is left alone, since clients reconnect many times a second."""
_TOKEN, _EXTENSION_NAME, _EXTENSION_VALUE = (
    re.compile("[!-~]+"),
    re.compile("[A-Za-z]+"),
    re.compile("[ -~]+"),
)
_LIKE_A_TOKEN = re.compile(r"eyJ[\w.-]+|[\w+=-]{40,}")
_CONNECTION_LOG = logging.getLogger("aiokafka.conn")


class TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """Calls the project's `token_provider` for each login. Its failure is an outage."""

    def __init__(self, reference: str, root: Path) -> None:
        self.reference, self._what = reference, f"the token provider {reference}"
        self._function = _load(reference, root)
        self._token = ""
        self._extensions: dict[str, str] = {}
        self._failure, self._rests_until = "", 0.0

    async def token(self) -> str:
        if time.monotonic() < self._rests_until:
            raise OutageError(self._what, self._failure)
        try:
            self._token, self._extensions = self._read(await self._call())
        except OutageError as outage:
            self._failure, self._rests_until = outage.cause, time.monotonic() + _REST_SECONDS
            raise
        _CONNECTION_LOG.addFilter(self._is_free_of_token)
        return self._token

    def extensions(self) -> dict[str, str]:
        """Give those of the newest token. A login asks for them before any other login can go on."""
        return self._extensions

    def redact(self, text: str) -> str:
        """Hide the newest token, and all that looks like another."""
        return _LIKE_A_TOKEN.sub("***", text.replace(self._token, "***") if self._token else text)

    def close(self) -> None:
        _CONNECTION_LOG.removeFilter(self._is_free_of_token)

    def _is_free_of_token(self, record: logging.LogRecord) -> bool:
        """Keep this provider's logins out of aiokafka's debug log, which shows each request whole."""
        return f"Bearer {self._token}" not in record.getMessage()

    async def _call(self) -> object:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS) as deadline:
                result = await asyncio.wrap_future(_in_thread(self._function))
                return await result if inspect.isawaitable(result) else result
        except (Exception, SystemExit) as error:
            if deadline.expired():
                raise OutageError(
                    self._what, f"it gave no token within {_PATIENCE_SECONDS} seconds"
                ) from None
            raise OutageError(
                self._what, f"it raised {type(error).__name__}: {self.redact(str(error))}"
            ) from None

    def _read(self, result: object) -> tuple[str, dict[str, str]]:
        """Take the token and its extensions from what the function returned. No error shows a value."""
        token, *rest = result if isinstance(result, tuple) and result else (result,)
        if not isinstance(token, str):
            raise OutageError(
                self._what, f"it returned {type(token).__name__}; return a str, or (token, extensions)"
            )
        if not _TOKEN.fullmatch(token := token.strip()):
            raise OutageError(
                self._what, "its token is empty, or holds spaces or other characters that none has"
            )
        extensions = next((dict(each) for each in rest if isinstance(each, Mapping)), {})
        for name, value in extensions.items():
            if not _EXTENSION_NAME.fullmatch(str(name)) or name == "auth":
                raise OutageError(
                    self._what, 'the name of an extension takes only letters, and is not "auth"'
                )
            if not isinstance(value, str) or not _EXTENSION_VALUE.fullmatch(value):
                raise OutageError(self._what, f'its extension "{name}" is empty, or is no ASCII text')
        return token, extensions


def _in_thread(function: Callable[[], object]) -> Future[object]:
    """Call a function in a thread that, unlike an executor's, does not keep the process from ending."""
    future = Future[object]()
    future.set_running_or_notify_cancel()

    def call() -> None:
        try:
            future.set_result(function())
        except (StopIteration, SystemExit) as error:  # an asyncio future cannot carry these
            future.set_exception(RuntimeError(repr(error)))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name="tokenbus-token", daemon=True).start()
    return future


def _load(reference: str, root: Path) -> Callable[[], object]:
    """Import a provider, or raise what is wrong with it."""
    module_name, _, name = reference.partition(":")
    where = "kafka.token_provider"
    with _importing_from(root, module_name.partition(".")[0]):
        module = references.import_module(module_name, root, where, _import_failure)
    function: Callable[[], object] = references.member_of(
        module, name, f'{where}: the module "{module_name}"'
    )
    if not references.takes_no_arguments(function):
        raise UsageError(f"{where}: {reference} must be a function that takes no arguments")
    return function


def _import_failure(error: BaseException) -> str:
    return f" {type(error).__name__}: {_LIKE_A_TOKEN.sub('***', str(error))}"


@contextmanager
def _importing_from(root: Path, package: str) -> Iterator[None]:
    """Let the project's folder come first, also before a module of that name that the process has already."""
    importlib.invalidate_caches()
    own, loaded = PathFinder.find_spec(package, [str(root)]), sys.modules.get(package)
    set_aside = {}
    if own and own.origin and getattr(loaded, "__file__", own.origin) != own.origin:
        names = [name for name in sys.modules if name.partition(".")[0] == package]
        set_aside = {name: sys.modules.pop(name) for name in names}
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))
        sys.modules.update(set_aside)
        if str(root) not in sys.path:  # for what the function imports when it is called
            sys.path.append(str(root))
