"""Variables: their JSON form, their names across a route, and `{name}` in a key."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from pydantic import BaseModel

from tokenbus.contracts import limits
from tokenbus.contracts.errors import DataError
from tokenbus.contracts.text import suggestion

PREFIX = "MSG_CALL_"
PLACEHOLDER = re.compile(r"\{([^\W\d]\w*(?:\.\w+)*)\}")


def _plain_number(value: Any) -> Any:
    """NumPy's numbers and arrays of them. A longer float than Python's would be rounded."""
    if getattr(getattr(value, "dtype", None), "kind", "?") in "biuf" and value.dtype.itemsize <= 8:
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


_encoder = msgspec.json.Encoder(enc_hook=_plain_number)
_encode = _encoder.encode


def _for_check(value: Any) -> Any:
    return value.tolist() if hasattr(value, "dtype") else str(value)


def to_json(value: Any, what: str, encode: Callable[[Any], bytes] = _encode) -> bytes:
    try:
        data = encode(value)
        if b"null" in data:  # msgspec writes NaN as null, which would change the value
            json.dumps(value, allow_nan=False, default=_for_check, skipkeys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"{what} is not a JSON value: {error}") from None
    return data


def to_json_lines(values: Iterable[Any], what: str) -> list[bytes]:
    return to_json(list(values), what, _encoder.encode_lines).splitlines()


def pack(variables: Mapping[str, Any]) -> bytes:
    """The variables as one JSON object, within the limit."""
    parts = {name: to_json(value, f'the variable "{name}"') for name, value in variables.items()}
    data = _encode({name: msgspec.Raw(part) for name, part in parts.items()})
    if len(data) > limits.VARIABLES_BYTES:
        largest = max(parts, key=lambda name: len(parts[name]))
        raise DataError(
            f"the variables take {len(data):,} bytes, and the limit is {limits.VARIABLES_BYTES:,}; "
            f'the largest is "{largest}": hand it on as a token list or through job.output()'
        )
    return data


def pack_result(value: Any) -> bytes:
    """What a handler has returned, as JSON within the limit."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json", by_alias=True)
    data = to_json(value, "the handler's result")
    if len(data) > limits.RESULT_BYTES:
        raise DataError(
            f"the handler's result takes {len(data):,} bytes, and the limit is {limits.RESULT_BYTES:,}; "
            "store the data elsewhere, and return where it is"
        )
    return data


def called(name: str) -> str:
    """The name under which a variable reaches the follow-up."""
    return PREFIX + name.removeprefix(PREFIX)


def handed_on(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The variables under their follow-up names. A job's own win over those that it inherited."""
    for name in variables:
        if not isinstance(name, str):
            raise DataError(f"the name of a variable must be text, not {name!r}")
    inherited_first = sorted(variables, key=lambda name: not name.startswith(PREFIX))
    return {called(name): variables[name] for name in inherited_first}


def lookup(variables: Mapping[str, Any], path: str) -> Any:
    """The value of `name` or `MSG_CALL_name`, or of a member of it, as in `range.start`."""
    name, *members = path.split(".")
    if name not in variables and called(name) not in variables:
        known = (each.removeprefix(PREFIX) for each in variables)
        raise DataError(f'the variable "{name}" is not set{suggestion(name, known)}')
    value = variables[name if name in variables else called(name)]
    for member in members:
        if isinstance(value, Mapping) and member in value:
            value = value[member]
        elif isinstance(value, list | tuple) and member.isdecimal() and int(member) < len(value):
            value = value[int(member)]
        else:
            raise DataError(f'"{path}" is not set: the variable "{name}" has no member "{member}"')
    return value


def fill(template: str, variables: Mapping[str, Any]) -> str:
    """Put variables into a route's key."""

    def text(match: re.Match[str]) -> str:
        value = lookup(variables, match[1])
        if not isinstance(value, str | int | float):
            raise DataError(f'a key needs text or a number, and "{match[1]}" is a {type(value).__name__}')
        return str(value)

    return PLACEHOLDER.sub(text, template)
