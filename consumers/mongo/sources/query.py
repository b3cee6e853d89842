"""Turns the text of a filter or pipeline, with its `{name}` variables, into the query to send.

The JSON is parsed first and the variables are put into the parsed values, so a value can never
change the query's structure.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

import bson
from bson import json_util
from bson.errors import BSONError

from tokenbus.consumers.mongo.decode.json_text import WRAPPERS
from tokenbus.consumers.mongo.decode.raw import Document
from tokenbus.contracts.errors import UsageError
from tokenbus.contracts.mongo import MongoImport

Lookup = Callable[[str], Any]
Context = Literal["stage", "match", "expression", "projection", "search", "literal", "regex", "code", "name"]

_NAME = r"[^\W\d]\w*(?:\.\w+)*"
_IN_TEXT = re.compile(rf"\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}}")
_IN_JSON = re.compile(rf'"(?:[^"\\]|\\.)*"|\{{({_NAME})\}}|(NaN|-?Infinity)', re.DOTALL)
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MAX_DEPTH = 150

_EVERYWHERE: dict[str, Context] = {"$where": "code", "$code": "code", "$regularExpression": "regex"}
# Operators some of whose arguments are not values.
_ARGUMENTS: dict[str, dict[str, Context]] = {
    "$function": {"body": "code"},
    "$accumulator": dict.fromkeys(("init", "accumulate", "merge", "finalize"), "code"),
    **{
        name: {"regex": "regex", "options": "name"} for name in ("$regexMatch", "$regexFind", "$regexFindAll")
    },
    **{name: {"field": "name"} for name in ("$getField", "$setField", "$unsetField", "$densify")},
    "$lookup": {"localField": "name", "foreignField": "name", "as": "name", "pipeline": "stage"},
    "$graphLookup": {
        **dict.fromkeys(("connectFromField", "connectToField", "as", "depthField"), "name"),
        "restrictSearchWithMatch": "match",
    },
    "$unionWith": {"pipeline": "stage"},
    "$geoNear": {"key": "name", "distanceField": "name", "includeLocs": "name", "query": "match"},
    "$fill": {"partitionByFields": "name"},
    "$vectorSearch": {"path": "name", "filter": "match"},
}
_STAGES: dict[str, Context] = {
    "$match": "match",
    "$project": "projection",
    "$search": "search",
    "$searchMeta": "search",
    **dict.fromkeys(("$unset", "$count", "$unwind"), "name"),
}
_IN_MATCH: dict[str, Context] = {
    "$expr": "expression",
    "$regex": "regex",
    "$options": "name",
    "$jsonSchema": "name",
}


@dataclass(frozen=True)
class Query:
    filter: Document = field(default_factory=dict)
    pipeline: list[Document] | None = None
    limit: int = 0
    projection: Document | None = None

    def narrowed(self, condition: Document) -> "Query":
        """The query on those of the collection's documents that meet the condition."""
        if self.pipeline is not None:
            return Query({}, [{"$match": condition}, *self.pipeline], self.limit, self.projection)
        both = {"$and": [self.filter, condition]} if self.filter else condition
        return Query(both, None, self.limit, self.projection)

    def where(self, condition: Document) -> "Query":
        """Those of the query's results that meet the condition."""
        if self.pipeline is None:
            return self.narrowed(condition)
        return Query({}, [*self.pipeline, {"$match": condition}], self.limit, self.projection)

    def names(self) -> Iterator[str]:
        """Each key in the query, and each `$$VARIABLE`."""
        return _names([self.filter, self.pipeline])


def _names(node: Any) -> Iterator[str]:
    if isinstance(node, Mapping):
        yield from node
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from _names(item)
    elif isinstance(node, str) and node.startswith("$$"):
        yield node.partition(".")[0]


@dataclass(frozen=True)
class _Bare:
    """A `{name}` outside any string."""

    name: str


def _number(text: str) -> int | float | bson.Decimal128:
    match = _NUMBER.fullmatch(text)
    if match and not any(match.groups()):
        whole = Decimal(text)
        if -(2**63) <= whole < 2**63:
            return int(whole)
        try:
            return bson.Decimal128(whole)
        except ArithmeticError:
            pass
    elif math.isfinite(float(text)):
        return float(text)
    raise UsageError(f"the number {text[:40]} is too large for MongoDB")


def _scalar(name: str, lookup: Lookup) -> str | int | float:
    value = lookup(name)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        hint = (
            f"; name a member, as in {{{name}.{next(iter(value))}}}"
            if value and isinstance(value, dict)
            else ""
        )
        raise UsageError(
            f'the variable "{name}" must be a string or a number, not {json.dumps(value)[:60]}{hint}'
        )
    return value


def fill(text: str, lookup: Lookup, escape: Callable[[str], str] = str) -> str:
    """Put variables into a text."""
    return _IN_TEXT.sub(lambda m: f"{{{m[1]}}}" if m[1] else escape(str(_scalar(m[2], lookup))), text)


def could_become(template: str, text: str) -> bool:
    """Whether some values of its variables turn `template` into `text`, apart from case."""
    pattern = ".*".join(map(re.escape, _IN_TEXT.split(template)[::3]))
    return re.fullmatch(pattern, text, re.DOTALL | re.IGNORECASE) is not None


def variables(text: str) -> list[str]:
    return [match[2] for match in _IN_TEXT.finditer(text) if match[2]]


def regex_text(text: str) -> str:
    return re.sub(r"[\x00-/:-@\[-`{-\x7f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for key, value in pairs:
        if key in seen:
            raise UsageError(f'"{key}" stands twice in one object; join its conditions, or use $and')
        seen[key] = value
    return seen


def _load(text: str) -> Any:
    constants: list[Any] = []

    def mask(match: re.Match[str]) -> str:
        if not (match[1] or match[2]):
            return match[0]
        constants.append(_Bare(match[1]) if match[1] else float(match[2]))
        return "NaN".ljust(len(match[0]))  # of the same length, so that errors keep their position

    masked, queue = _IN_JSON.sub(mask, text), iter(constants)
    try:
        return json.loads(
            masked,
            parse_constant=lambda _: next(queue),
            parse_int=_number,
            parse_float=_number,
            object_pairs_hook=_unique,
        )
    except json.JSONDecodeError as error:
        near = text[error.pos : error.pos + 20]
        where = f"line {error.lineno}, column {error.colno}" + (f", before {near!r}" if near else "")
        raise UsageError(f"it is not JSON at {where}: {error.msg.removesuffix(' at')}") from None


class _Resolver:
    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup

    def value(self, node: Any, context: Context, operator: str = "", depth: int = 0) -> Any:
        if depth > _MAX_DEPTH:
            raise RecursionError
        if isinstance(node, dict):
            resolved = dict(self.members(node, context, operator, depth + 1))
            return _extended(resolved) if WRAPPERS.intersection(node) else resolved
        if isinstance(node, list):
            items = [self.value(item, context, "", depth + 1) for item in node]
            return [_legacy_regex(item) for item in items] if operator in ("$in", "$nin", "$all") else items
        if isinstance(node, _Bare):
            return self.variable(f"{{{node.name}}}", context, bare=True)
        if isinstance(node, str):
            return self.variable(node, context) if variables(node) else fill(node, self.lookup)
        return node

    def members(
        self, node: dict[str, Any], context: Context, parent: str, depth: int
    ) -> Iterator[tuple[str, Any]]:
        for key, item in node.items():
            if names := variables(key):
                raise UsageError(
                    f'the variable "{names[0]}" stands in the key "{key}"; it can only be a value'
                )
            if context == "stage" and key in ("$out", "$merge"):
                raise UsageError(f"{key} writes to MongoDB, and an import only reads; leave that stage out")
            short = key == "$getField" and not isinstance(item, dict)  # the field's name alone
            inside = "name" if short else _inside(context, parent, key)
            yield fill(key, self.lookup), self.value(item, inside, key, depth)

    def variable(self, text: str, context: Context, bare: bool = False) -> Any:
        name = variables(text)[0]
        evaluated = context in ("expression", "projection", "stage")
        if context == "code":
            raise UsageError(f'the variable "{name}" stands in JavaScript; pass it in "args" of $function')
        if context == "name" or (evaluated and text.startswith("$")):
            raise UsageError(f'the variable "{name}" stands for a field or an option; it can only be a value')
        if context == "regex":
            return fill(text, self.lookup, regex_text)
        value: Any = _scalar(name, self.lookup) if text == f"{{{name}}}" else fill(text, self.lookup)
        if isinstance(value, int) or (bare and isinstance(value, str) and _NUMBER.fullmatch(value)):
            value = _number(str(value))
        # An expression reads "$x" as a field, and a projection reads a number as "keep" or "drop".
        acts = value.startswith("$") if isinstance(value, str) else context == "projection"
        return {"$literal": value} if evaluated and acts else value


def _inside(context: Context, parent: str, key: str) -> Context:
    """How MongoDB reads the value of `key`, in an object that is the value of `parent`."""
    if context in ("code", "name", "regex"):
        return "name" if parent == "$regularExpression" and key == "options" else context
    if key in _EVERYWHERE:
        return _EVERYWHERE[key]
    if context == "literal" or key == "$literal" or key in WRAPPERS:
        return "literal"
    if context == "match":
        return _IN_MATCH.get(key, "match")
    if context == "search":
        return "name" if key in ("regex", "wildcard", "queryString", "path") else "search"
    if context == "stage":
        return _STAGES.get(key, "expression")
    if parent == "$facet":
        return "stage"
    return _ARGUMENTS.get(parent, {}).get(key, "expression" if key.startswith("$") else context)


def _legacy_regex(item: Any) -> Any:
    exact = isinstance(item, dict) and "$regex" in item and item.keys() <= {"$regex", "$options"}
    if exact and not all(isinstance(part, str) for part in item.values()):
        raise UsageError("in a list, $regex and $options take strings")
    return json_util.object_hook(item) if exact else item


def _extended(node: dict[str, Any]) -> Any:
    """The value that an Extended JSON wrapper stands for."""
    (key, value), *others = node.items()
    try:
        if others and node.keys() not in ({"$binary", "$type"}, {"$code", "$scope"}):
            raise ValueError("nothing may stand beside it")
        if key == "$date":
            return bson.DatetimeMS(datetime.fromisoformat(value) if isinstance(value, str) else int(value))
        if key.startswith("$number") and not isinstance(value, dict | list):
            node = {key: str(value)}
        return json_util.object_hook(node)
    except (ArithmeticError, AttributeError, BSONError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{json.dumps(node, default=str)[:120]} is not valid Extended JSON: {error}"
        ) from None


def _parse(what: str, text: str, context: Context, lookup: Lookup) -> Any:
    try:
        query = _Resolver(lookup).value(_load(text), context)
        bson.encode({"query": query})
    except RecursionError:
        raise UsageError(f"{what}: it is nested more than {_MAX_DEPTH} levels deep") from None
    except (UsageError, BSONError, UnicodeError, OverflowError) as error:
        raise UsageError(f"{what}: {error}") from None
    return query


def _filter(text: str, lookup: Lookup) -> dict[str, Any]:
    query = _parse("filter", text, "match", lookup)
    if not isinstance(query, dict):
        raise UsageError('filter: it must be a JSON object, such as {"region": "north"}')
    return query


def _pipeline(text: str, lookup: Lookup) -> list[dict[str, Any]]:
    stages = _parse("pipeline", text, "stage", lookup)
    if not isinstance(stages, list) or not all(isinstance(s, dict) and len(s) == 1 for s in stages):
        raise UsageError(
            'pipeline: it must be a JSON array of stages with one key each, such as [{"$match": {}}]'
        )
    return stages


def parse(settings: MongoImport, lookup: Lookup) -> dict[str, Any] | list[dict[str, Any]]:
    """The pipeline if there is one, and else the filter."""
    if settings.pipeline and settings.pipeline.strip():
        return _pipeline(settings.pipeline, lookup)
    return _filter(settings.filter, lookup) if settings.filter and settings.filter.strip() else {}


def check(settings: MongoImport) -> None:
    """Refuse a query that is no JSON, or is wrong before its first variable."""

    def unknown(name: str) -> Any:
        raise LookupError(name)

    with suppress(LookupError):
        parse(settings, unknown)
