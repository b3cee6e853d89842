"""Dump and restore a PostgreSQL schema through the driver, so that no pg_dump has to match the server."""

_TABLES = """SELECT relname, reloptions FROM pg_class
             WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r' ORDER BY relname"""
_COLUMNS = """SELECT attname, format_type(atttypid, atttypmod), attnotnull, pg_get_expr(adbin, adrelid),
                     nullif(attstorage, typstorage)::text
              FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
              LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
              WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_CONSTRAINTS = """SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint
                  WHERE conrelid = %s::regclass AND contype <> 'n' ORDER BY conname"""
_INDEXES = """SELECT pg_get_indexdef(indexrelid) FROM pg_index
              WHERE indrelid = %s::regclass AND indexrelid NOT IN (SELECT conindid FROM pg_constraint)
              ORDER BY 1"""
_SEQUENCES = """SELECT sequencename, data_type::text, last_value FROM pg_sequences
                WHERE schemaname = current_schema() ORDER BY sequencename"""
_OWNED = "SELECT pg_get_serial_sequence(%s, %s)"
_STORAGE = {"p": "PLAIN", "e": "EXTERNAL", "m": "MAIN", "x": "EXTENDED"}


def definitions(database):
    """The statements that make the current schema's tables, with one statement for each column."""
    statements = [f"CREATE SEQUENCE {name} AS {kind}" for name, kind, _ in database.execute(_SEQUENCES)]
    constraints = []
    for table, options in database.execute(_TABLES):
        statements.append(f"CREATE TABLE {table} ()" + (f" WITH ({', '.join(options)})" if options else ""))
        for column in database.execute(_COLUMNS, [table]):
            statements += _column(database, table, *column)
        for name, definition in database.execute(_CONSTRAINTS, [table]):
            constraints.append(f"ALTER TABLE {table} ADD CONSTRAINT {name} {definition}")
        statements += [index for (index,) in database.execute(_INDEXES, [table])]
    return statements + sorted(constraints, key=lambda statement: "FOREIGN KEY" in statement)


def _column(database, table, name, kind, required, default, storage):
    rules = (" NOT NULL" if required else "") + (f" DEFAULT {default}" if default else "")
    yield f'ALTER TABLE {table} ADD COLUMN "{name}" {kind}{rules}'
    if storage:
        yield f'ALTER TABLE {table} ALTER COLUMN "{name}" SET STORAGE {_STORAGE[storage]}'
    if default and (sequence := database.execute(_OWNED, [table, name]).fetchone()[0]):
        yield f'ALTER SEQUENCE {sequence} OWNED BY {table}."{name}"'


def dump(database):
    """The current schema's definitions, rows and sequence values."""
    tables = [table for table, _ in database.execute(_TABLES)]
    return {
        "definitions": definitions(database),
        "rows": {table: database.execute(f"SELECT * FROM {table}").fetchall() for table in tables},
        "sequences": {name: value for name, _, value in database.execute(_SEQUENCES) if value},
    }


def restore(database, dumped):
    """Load a dump into the current schema."""
    with database.transaction():
        database.execute(";".join(dumped["definitions"]))
        for table, rows in dumped["rows"].items():
            with database.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
        for name, value in dumped["sequences"].items():
            database.execute("SELECT setval(%s, %s)", [name, value])
