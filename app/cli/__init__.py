"""The `tokenbus` command. Its modules import the engine only when a command runs, so that help is quick."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tokenbus.cli import control, importing, listing, messages, output, setup, working
from tokenbus.cli.options import given
from tokenbus.contracts.errors import TokenbusError

app = typer.Typer(
    name="tokenbus",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tokenbus {version('tokenbus')}")
        raise typer.Exit


@app.callback()
def root(
    config: Annotated[
        Path | None, typer.Option("--config", "-c", metavar="FILE", help="The project file. [tokenbus.toml]")
    ] = None,
    log_format: Annotated[LogFormat, typer.Option(help="How standard error is written.")] = LogFormat.text,
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A message bus for bulk data: cut a job into tokens, and run the follow-ups in order, durably.

    Example: tokenbus init shop
    """
    given.file = config
    output.set_up_log(json=log_format == LogFormat.json)


_COMMANDS: tuple[Callable[..., None], ...] = (
    setup.init,
    working.run,
    messages.publish,
    working.work,
    control.status,
    listing.runs,
    listing.failures,
    listing.logs,
    control.retry,
    control.skip,
    control.cancel,
    control.pause,
    control.resume,
    messages.replay,
    messages.tail,
    importing.import_command,
    setup.check,
    setup.ui,
    setup.asyncapi,
    setup.schema,
)
for _command in _COMMANDS:
    app.command(_command.__name__.removesuffix("_command"))(_command)


def main() -> NoReturn:
    status = 0
    try:
        app(prog_name="tokenbus")
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
    except TokenbusError as error:
        output.error(str(error))
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    except Exception:
        output.error(f"this is a fault of Tokenbus's own:\n{traceback.format_exc()}")
        status = 1
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # all is on disk, and a thread may still wait for a server or for input
