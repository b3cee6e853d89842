"""Validate a file's rows as a pydantic model, whose fields match names whatever their case and spaces."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import get_args

from msgspec import Raw, json
from pydantic import (
    AliasChoices,
    AliasPath,
    AwareDatetime,
    BaseModel,
    PastDate,
    PastDatetime,
    TypeAdapter,
    ValidationError,
)
from pydantic.fields import FieldInfo

from tokenbus.contracts.errors import UsageError

_SEPARATORS = re.compile(r"[\s_-]+")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.000\s*")
# A spreadsheet's count of days, or a date without separators. Unix times since 1973 have 9 digits or more.
_DATE_NUMBER = re.compile(r"\d{4,8}(?:\.\d+)?|(?:19|20)\d{10}(?:\d\d)?", re.ASCII)
_DATE_TYPES = (date, datetime, AwareDatetime, PastDate, PastDatetime)
_SHOWN_ERRORS = 5
_read_datetime = TypeAdapter(datetime).validate_python
_decode_members = json.Decoder(dict[str, Raw]).decode


class RowError(Exception):
    """A row does not fit. Its reader adds the line."""


class ModelReader:
    def __init__(self, model: type[BaseModel]) -> None:
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise UsageError(f"job.rows takes a pydantic model, not {model!r:.100}")
        model.model_rebuild()
        self._model = model
        self._exact: dict[str, str] = {}
        """For each name that a field goes by, the key under which pydantic looks for it."""
        self._nullable = set[str]()
        """The keys of the fields that have no default, and may be None."""
        self._whole: dict[str, str] = {}
        """The name of each field that is an int, by its keys."""
        self._dates: dict[str, str] = {}
        """The same for dates and datetimes."""
        for name, field in model.model_fields.items():
            aliases = _aliases(field) if model.model_config.get("validate_by_alias", True) else []
            self._exact |= {alias: alias for alias in aliases}
            self._exact.setdefault(name, aliases[0] if aliases else name)
            if field.is_required() and type(None) in get_args(field.annotation):
                self._nullable.update(aliases or [name])
            types = _types_in(field.annotation)
            if int in types and float not in types and Decimal not in types:
                self._whole |= dict.fromkeys(aliases or [name], name)
            if any(each in _DATE_TYPES for each in types):
                self._dates |= dict.fromkeys(aliases or [name], name)
        self._loose = {_folded(name): key for name, key in self._exact.items()}
        self._keys = lru_cache(maxsize=256)(self._match)

    def for_columns(self, names: Sequence[str]) -> Callable[[list[str]], BaseModel]:
        """Give the function that validates a CSV record under this header."""
        keys = self._keys(tuple(names))
        nulls = dict.fromkeys(self._nullable.intersection(keys))
        whole = [(place, self._whole[key]) for place, key in enumerate(keys) if key in self._whole]
        dates = [(place, self._dates[key]) for place, key in enumerate(keys) if key in self._dates]
        validate = self._model.__pydantic_validator__.validate_python

        def convert(row: list[str]) -> BaseModel:
            values = {key: cell for key, cell in zip(keys, row, strict=True) if cell.strip()}
            try:
                found: BaseModel = validate(nulls | values if nulls else values, strict=False)
            except ValidationError as error:
                raise self._misfit(error, names, keys) from None
            for place, field in whole:
                if "." in row[place]:
                    _refuse_thousands(names[place], row[place], getattr(found, field))
            for place, field in dates:
                if _DATE_NUMBER.fullmatch(row[place]):
                    _refuse_unix_time(names[place], row[place], getattr(found, field))
            return found

        return convert

    def from_json(self, line: str) -> BaseModel:
        members = _decode_members(line)
        names = tuple(members)
        keys = self._keys(names)
        renamed = line if keys == names else json.encode(dict(zip(keys, members.values(), strict=True)))
        try:
            return self._model.model_validate_json(renamed)
        except ValidationError as error:
            raise self._misfit(error, names, keys) from None

    def _match(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Give the key for each of a file's names. One that no field goes by stays as it is."""
        keys = tuple(self._exact.get(name) or self._loose.get(_folded(name), name) for name in names)
        seen: dict[str, str] = {}
        for name, key in zip(names, keys, strict=True):
            if name and seen.setdefault(key, name) != name:
                raise RowError(
                    f'both {seen[key]!r} and {name!r} match the field "{key}" of {self._model.__name__}'
                )
        return keys

    def _misfit(self, error: ValidationError, names: Sequence[str], keys: Sequence[str]) -> RowError:
        faults = []
        for fault in error.errors(include_url=False)[:_SHOWN_ERRORS]:
            place = ".".join(map(str, fault["loc"]))
            if not place:
                faults.append(fault["msg"])
            elif fault["type"] != "missing":
                faults.append(f"{place} is {fault['input']!r:.100}: {fault['msg']}")
            elif fault["loc"][0] in keys:
                faults.append(f"{place} has no value")
            else:
                faults.append(f'there is no "{place}" among {list(names)!r:.300}')
        return RowError(f"the row does not fit {self._model.__name__}: {'; '.join(faults)}")


def _refuse_thousands(name: str, cell: str, value: object) -> None:
    """Raise if pydantic has read `7.000` as 7. Much of Europe writes seven thousand so."""
    if _THOUSANDS.fullmatch(cell) and value == (low := int(float(cell))):
        raise RowError(
            f"{name} is {cell!r}, which could be {low} or {low * 1000}; save the file with plain numbers, "
            "or give the field a validator that removes the point"
        )


def _refuse_unix_time(name: str, cell: str, value: object) -> None:
    """Raise if pydantic has read `20270131`, or a spreadsheet's `46418.5`, as a time since 1970."""
    moment = _read_datetime(cell)
    if value in (moment, moment.date()):
        raise RowError(
            f"{name} is {cell!r}, which would be read as the Unix time {moment:%Y-%m-%d %H:%M:%S}; "
            "save the file with dates such as 2027-01-31, or give the field a validator that reads it"
        )


def _types_in(annotation: object) -> list[object]:
    """Give a type and all that it is made of, such as the members of a union."""
    return [annotation, *(each for part in get_args(annotation) for each in _types_in(part))]


def _aliases(field: FieldInfo) -> list[str]:
    alias = field.validation_alias
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias] if alias else []
    return [str(each.path[0]) if isinstance(each, AliasPath) else each for each in choices]


def _folded(name: str) -> str:
    return _SEPARATORS.sub("", unicodedata.normalize("NFC", name)).casefold()
