"""The steps that the engine runs for a profile that imports MongoDB."""

from collections.abc import Callable, Iterator

from tokenbus.contracts.mongo import MongoImport, TargetKind
from tokenbus.contracts.profile import FinalizedRoute, Step

_PACKAGE = "tokenbus.consumers.mongo"
_FOLLOWER = f"{_PACKAGE}.follow_source:FollowSource"
_MODULES = {"bson": "copies.steps", "mongodb": "copies.steps", "topic": "topics.steps"}


def handlers_module(kind: TargetKind) -> str:
    """Name the module with the `plan`, `load` and `finish` for a kind of target."""
    return f"{_PACKAGE}.{_MODULES.get(kind, 'steps')}"


def import_steps(
    settings: MongoImport, kind: TargetKind, name: str, topic: str, step: Callable[..., Step]
) -> Iterator[Step]:
    """Give the plan, the load and the finish. `step` makes the profile's own step, with any changes."""
    handlers = handlers_module(kind)
    ranges = FinalizedRoute.model_construct(
        name="ranges",
        target=f"{name}.load",
        finalizer=f"{name}.finish",
        parameters="ranges",
        lanes=settings.lanes or 1,
        msgtype="persistent" if settings.lanes else "asynchronous",
    )
    refusal = f'a replay of the import "{name}" could double or drop rows'
    common = {
        "transaction": settings.target if kind == "sql" else None,
        "connections": list(filter(None, [settings.target, settings.connection])),
        "is_built_in": True,
        "replay_refusal": None if settings.mode == "upsert" else refusal,
    }
    inner = common | {"is_internal": True, "replay_refusal": refusal}
    inner |= {"subscribe": [], "single_instance": False, "backup_days": 0, "unpack": False}
    inner |= {"types": [], "schedule": None, "rate_limit": None, "max_running": None}
    source = _FOLLOWER if settings.follow else None
    yield step(handler=f"{handlers}:plan", routes=[ranges], source=source, **common)
    # A failed load fails its plan, which has the retries and the alert.
    load = inner | {"routes": [], "retries": 0, "alert": None}
    yield step(name=ranges.target, topic=f"{topic}._load", handler=f"{handlers}:load", **load)
    finish = inner | {"is_finalizer": True}
    yield step(name=ranges.finalizer, topic=f"{topic}._finish", handler=f"{handlers}:finish", **finish)
