"""`tokenbus ui`: a web page that shows a project's work, and frees what is stuck."""

from pathlib import Path
from typing import TYPE_CHECKING

from tokenbus.contracts.errors import require

if TYPE_CHECKING:
    from tokenbus.project import Project


def serve(project: "Project", file: Path | None, host: str, port: int) -> None:
    """Print the page's link, and serve it until Ctrl-C. It follows changes to the project's `file`."""
    require("starlette", "ui")
    require("uvicorn", "ui")
    from tokenbus.ui import server

    server.serve(project, file, host, port)
