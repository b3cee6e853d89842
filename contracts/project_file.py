"""From the text of `tokenbus.toml` to a Config, with errors that a person can act on."""

import tomllib

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from tokenbus.contracts import limits
from tokenbus.contracts.config import Config
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.kafka import Kafka
from tokenbus.contracts.mongo import DeclaredColumn, MongoImport
from tokenbus.contracts.profile import NAME, START, TOPIC, Profile, Route
from tokenbus.contracts.text import suggestion

_TABLES: dict[type[BaseModel], str] = {
    Config: "at the top of the file, above every [table]",
    Kafka: "under [kafka]",
    Profile: "under [profiles.NAME], above the profile's routes",
    Route: "under [[profiles.NAME.routes]]",
    MongoImport: "under [profiles.NAME.mongo_import]",
}
_PATTERNS = {
    START: 'write "earliest", "latest" or "group:NAME"',
    NAME: 'a name takes up to 100 letters, digits, "_" and "-", and starts with a letter or digit',
    TOPIC: 'a topic takes up to 249 letters, digits, ".", "_" and "-"',
}


def parse(data: bytes, name: str) -> Config:
    if len(data) > limits.PROJECT_FILE_BYTES:
        raise UsageError(f"{name} is larger than the limit of {limits.PROJECT_FILE_BYTES:,} bytes")
    try:
        return Config.model_validate(tomllib.loads(data.decode("utf-8-sig")))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{name}, line {line}: the file is not UTF-8; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{name} is not valid TOML: {error}") from None
    except RecursionError:
        raise UsageError(f"{name} is nested too deeply") from None
    except ValidationError as error:
        raise UsageError("\n".join(f"{name}: {_explain(each)}" for each in error.errors()[:10])) from None


def _explain(error: ErrorDetails) -> str:
    path = [part for part in error["loc"] if part != "[key]"]
    where = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        setting = str(path[-1])
        home = next((place for model, place in _TABLES.items() if setting in model.model_fields), None)
        message = "unknown setting" + (
            f" here; it belongs {home}" if home else suggestion(setting, _model_at(path[:-1]).model_fields)
        )
    elif error["type"] == "string_pattern_mismatch":
        message = _PATTERNS.get(error["ctx"]["pattern"], 'write it as "module:function"')
    elif error["type"] == "list_type" and path[-1] == "routes":
        message = f"write each route under [[{where}]], with double brackets"
    return f"{where}: {message}" if where else message


def _model_at(path: list[int | str]) -> type[BaseModel]:
    match path:
        case ["kafka"]:
            return Kafka
        case ["profiles", _]:
            return Profile
        case ["profiles", _, "routes", _]:
            return Route
        case ["profiles", _, "mongo_import"]:
            return MongoImport
        case ["profiles", _, "mongo_import", *_]:
            return DeclaredColumn
    return Config
