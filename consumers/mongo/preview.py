"""A dry run: the query, the columns and the plan of an import. It writes nothing."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bson import json_util

from tokenbus.backends.sql import connect
from tokenbus.consumers.mongo import planning
from tokenbus.consumers.mongo.schema.columns import Schema
from tokenbus.consumers.mongo.sources import server
from tokenbus.consumers.mongo.sources.query import Lookup
from tokenbus.consumers.mongo.steps import connected
from tokenbus.consumers.mongo.summary import quoted
from tokenbus.consumers.mongo.targets.catalog import History
from tokenbus.consumers.mongo.targets.row_security import NEEDS, require_all_rows
from tokenbus.consumers.mongo.targets.row_warnings import no_values
from tokenbus.contracts.config import Config
from tokenbus.contracts.profile import Profile


async def preview(config: Config, profile: Profile, variable: Lookup) -> dict[str, Any]:
    settings = profile.mongo_import
    assert settings is not None
    what = f'the connection "{settings.target}"'
    database = connect(config.connection(settings.target), what)
    with tempfile.TemporaryDirectory() as folder:
        if database.engine.name == "sqlite" and not Path(str(database.engine.url.database)).exists():
            database = connect(f"sqlite:///{folder}/empty.db", what)  # opening the file would create it
        try:
            query, collection = (
                planning.read_query(settings, variable),
                planning.source(config, settings, variable),
            )
            with connected(database) as catalog:
                target = catalog.target
                table = planning.locate(target, *planning.table_name(settings, variable))
                history = planning.history(catalog, table) if catalog.exists() else History()
                schema = Schema(target, table, history.columns)
                require_all_rows(target, table, NEEDS[settings.mode])
                target.db.rollback()  # no lock is held while MongoDB reads
                found = await planning.survey(settings, collection, query, type(target), history)
                layout = planning.lay_out(settings, found, schema, target)
        finally:
            server.disconnect()
            database.engine.dispose()
    warnings = planning.warnings(settings, collection, found)
    if found.labels and not found.partial:
        warnings += [
            no_values(".".join(layout.path(column)), column.name, "the sampled documents")
            for column in layout.columns
            if layout.declared and not found.tally.counts.get(column.label)
        ]
    query = found.query
    facts: dict[str, Any] = {
        "source": collection.name,
        "query": json_util.dumps(query.filter if query.pipeline is None else query.pipeline),
        "limit": query.limit,
        "table": table.name,
        "exists": schema.exists,
        "mode": settings.mode,
        "columns": [
            {
                "name": column.name,
                "type": column.type,
                "sql": column.limits.sql if column.limits else target.types[column.type],
                "field": ".".join(layout.path(column)),
            }
            for column in layout.columns
        ],
        "ranges": len(found.tokens),
        "documents": found.estimate,
        "warnings": warnings,
    }
    return facts | {"text": _text(facts, found.whole)}


def _text(facts: Mapping[str, Any], whole: str | None) -> str:
    kind = "pipeline" if facts["query"].startswith("[") else "filter"
    limit = f", at most {facts['limit']:,} documents" * bool(facts["limit"])
    state = "exists" if facts["exists"] else "would be created"
    width = max(len(quoted(column["name"])) for column in facts["columns"])
    plan = f"{facts['ranges']:,} range{'s' * (facts['ranges'] != 1)} of _id"
    if facts["documents"] is not None:
        plan += f", over about {facts['documents']:,} documents"
    return "\n".join(
        [
            f"query: {facts['source']} with the {kind} {facts['query']}{limit}",
            f"table: {quoted(facts['table'])}, which {state} ({facts['mode']})",
            "columns, as far as the sample shows:",
            *(
                f"  {quoted(column['name']):{width}}  {column['sql']}"
                + f" ({column['type']})" * (column["type"] != column["sql"].lower())
                + f", from {quoted(column['field'])}" * (column["field"] != column["name"])
                for column in facts["columns"]
            ),
            f"plan: one job, since {whole}" if whole else f"plan: {plan}",
            *(f"warning: {warning}" for warning in facts["warnings"]),
        ]
    )
