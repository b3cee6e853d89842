"""The settings of a MongoDB import, as `[profiles.NAME.mongo_import]` holds them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tokenbus.contracts.described import describe_fields

ColumnType = Literal["text", "integer", "float", "decimal", "boolean", "timestamp", "uuid", "binary", "json"]
Mode = Literal["replace", "append", "upsert"]

STALE_SECONDS = 3600
"""How long an import may stand still before the ranges that it has read count as old."""

_STRICT = ConfigDict(extra="forbid", frozen=True, json_schema_extra=describe_fields, defer_build=True)


class DeclaredColumn(BaseModel):
    """A column of a fixed type. A type's name alone stands for `{ type = NAME }`."""

    model_config = _STRICT

    type: ColumnType
    """A value that this type would round, cut or retype is an error."""
    field: str | None = Field(default=None, min_length=1)
    """The field to read, with dots between its levels. Default: the top-level field of the column's name."""


class MongoImport(BaseModel):
    """Imports a MongoDB collection into a SQL table, one row per document."""

    model_config = _STRICT

    connection: str
    """The MongoDB server: a name in [connections]."""
    database: str | None = Field(default=None, min_length=1)
    """Default: the database that the connection names."""
    collection: str = Field(min_length=1)
    """The collection or view to read. It may hold `{name}` variables."""
    target: str
    """The SQL database: a name in [connections]."""
    table: str | None = Field(default=None, min_length=1)
    """`table` or `schema.table`. It may hold `{name}` variables. Default: the collection's name."""
    filter: str | None = None
    """A JSON object, in which Extended JSON and `{name}` variables work."""
    pipeline: str | None = None
    """A JSON array of aggregation stages. It takes the place of the filter."""
    limit: int = Field(default=0, ge=0, lt=2**63)
    """The most documents to import; 0 means all."""
    time_limit: float | None = Field(default=None, ge=0, le=2_000_000)
    """The seconds that MongoDB may spend reading, over the whole import. Default, or 0: no limit."""
    sample: int = Field(default=1000, ge=1, lt=2**31)
    """The number of documents whose top-level fields become columns."""
    chunk_rows: int = Field(default=100_000, ge=1, lt=2**63)
    """About how many documents one job loads."""
    lanes: int | None = Field(default=None, ge=1)
    """The most ranges to load at once. Default: as many as there are processes."""
    mode: Mode = "replace"
    """What becomes of the table's rows. `upsert` matches on `_id`; an incremental import upserts."""
    incremental: str | None = Field(default=None, min_length=1)
    """A field that grows with each change, such as `updated_at`. Only what changed is read."""
    overlap: float = Field(default=60, ge=0, le=1e9)
    """The seconds before its mark at which an incremental import begins to read, if the mark holds a time."""
    columns: dict[str, ColumnType | DeclaredColumn] = Field(default_factory=dict)
    """Declared columns by name. With any, only their fields are read."""

    @model_validator(mode="before")
    @classmethod
    def _incremental_upserts(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("incremental"):
            return {"mode": "upsert", **data}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.incremental and self.mode != "upsert":
            raise ValueError(f'an incremental import upserts, so mode cannot be "{self.mode}"; leave it out')
        if self.incremental and self.limit:
            raise ValueError(
                "with a limit, an incremental import would pass over changes; leave one of them out"
            )
        return self

    @property
    def secrets(self) -> list[str]:
        """The settings that no output may show, as they are written."""
        return []

    @property
    def declared(self) -> dict[str, DeclaredColumn]:
        """`columns`, each in its long form."""
        return {
            name: DeclaredColumn(type=column) if isinstance(column, str) else column
            for name, column in self.columns.items()
        }
