"""What some documents show of a table's fields, and the columns that follow from that."""

from collections.abc import Iterable
from dataclasses import replace

from tokenbus.consumers.mongo.decode.rows import Encoder, Tally, labels
from tokenbus.consumers.mongo.decode.scan import Batch
from tokenbus.consumers.mongo.decode.values import family, type_for
from tokenbus.consumers.mongo.schema.columns import Column, Declared, Layout, Schema
from tokenbus.consumers.mongo.schema.shaping import index_label
from tokenbus.consumers.mongo.targets.base import Target
from tokenbus.contracts.mongo import ColumnType

_MAX_LABELS = 2000  # more than any table has room for


class Sample:
    """The fields of one table's shaped documents, and the kinds of their values."""

    def __init__(self, target: type[Target], declared: dict[str, Declared]) -> None:
        self._target, self._declared = target, declared
        self.labels: dict[str, None] = {}
        self.tally = Tally()
        self._most_fields = 0  # in one document

    def add(self, batch: Batch) -> None:
        names = list(self._declared) or labels(batch)[:_MAX_LABELS]
        names = [name for name in names if name in self.labels or len(self.labels) < _MAX_LABELS]
        self.labels.update(dict.fromkeys(names))
        encoder = Encoder(self._target, Layout(tuple(Column(name, name) for name in names), self._declared))
        encoder.survey(batch)
        self.tally.merge(encoder.tally)
        self._most_fields = max(self._most_fields, batch.most_fields())

    def lay_out(
        self, schema: Schema, needs_key: bool, parent: Layout | None = None, earlier: Iterable[Column] = ()
    ) -> Layout:
        """Give the schema columns for the fields. `earlier` are those of other imports of the same run."""
        if self._most_fields > self._target.max_filled_columns:
            schema.expect_filled_rows()
        declared, kinds = self._declared, self.tally.kinds

        def expected(labels: Iterable[str]) -> dict[str, ColumnType]:
            return {label: type_for(kinds.get(label, frozenset())) for label in labels}

        if parent and parent.key:
            kinds |= {"_id": parent.key.kinds, index_label(0): frozenset({"int"})}
            schema.add(expected(["_id", index_label(0)]), needed=True)
        if declared:
            schema.add(expected(declared), declared=True)
        else:
            if "_id" in self.labels or needs_key:
                schema.add(expected(["_id"]), needed=True)
            schema.add(expected(self.labels))
            if not schema.columns:
                schema.add(expected(["_id"]), needed=True)
        schema.hold({column.label: column.kinds for column in earlier}, declared)
        schema.hold(kinds, declared, usual=self.tally.usual_types)
        layout = schema.layout(declared)
        if layout.key is None:
            return layout
        return replace(layout, key_family=self.tally.most_common(layout.key.label, family))
