"""`tokenbus ui`: a web page that shows a project's work, and frees what is stuck."""

from typing import TYPE_CHECKING

from tokenbus.contracts.errors import require

if TYPE_CHECKING:
    from tokenbus.project import Project


def serve(project: "Project", host: str, port: int) -> None:
    """Print the page's link, and serve it until Ctrl-C. Port 0 is any free one."""
    require("starlette", "ui")
    require("uvicorn", "ui")
    from tokenbus.ui import server

    server.serve(project, host, port)
