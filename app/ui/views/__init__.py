"""What each page shows, as JSON. The scripts in static/ only lay it out."""

from collections.abc import Callable, Coroutine
from typing import Any

from tokenbus import operations
from tokenbus.project import Project
from tokenbus.ui.filters import Filters
from tokenbus.ui.views import failures, messages, overview, runs
from tokenbus.ui.views.values import View

PAGES: dict[str, Callable[[Project, Filters], Coroutine[Any, Any, View]]] = {
    "overview": overview.overview,
    "runs": runs.runs,
    "run": runs.run,
    "logs": runs.logs,
    "failures": failures.failures,
    "topics": messages.topics,
    "replay": messages.topics,
    "topic": messages.topic,
    "message": messages.message,
}


async def show(project: Project, page: str, filters: Filters, notice: str | None) -> View:
    """Give a page's own facts, with those that every page has."""
    config, ledger = project.config, project.stores.ledger
    view = await PAGES[page](project, filters)
    abandoned = await ledger.in_snapshot(operations.abandoned_jobs, config)
    notices = [*filter(None, [notice]), *abandoned, *view.get("notices", ())]
    common = {"project": config.title, "profiles": list(config.profiles), "now": await ledger.now.aio()}
    return view | common | {"notices": list(dict.fromkeys(notices))}
