"""Detection of a database that is corrupt, or that holds no record of any stored object."""

import sqlite3
from pathlib import Path

from sqlalchemy import Connection, MetaData, exc, inspect, literal, select, table

from coteach3d.core.errors import ErrorCode, StorageError
from coteach3d.core.registry.db.migrate import read_revision
from coteach3d.core.registry.db.schema import SCHEMA_REVISION, OrmBase, PendingDeletion, Version

# Prefixes of error names. The last means that the file was deleted or renamed while it was open.
SQLITE_CORRUPTION_NAMES = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_READONLY_DBMOVED")
# These errors have no code of their own.
SQLITE_CORRUPTION_MESSAGES = (
    "no such table",
    "no such column",
    "unsupported file format",
    "Could not decode",
)
# data_corrupted, index_corrupted, undefined_table and undefined_column
POSTGRES_CORRUPTION_SQLSTATES = ("XX001", "XX002", "42P01", "42703")


class CorruptDatabaseError(StorageError):
    """The database is corrupt, or has lost the records of the objects in the store."""

    code: str = ErrorCode.CORRUPT_DATA


def is_corruption_error(error: exc.DBAPIError) -> bool:
    if not isinstance(error.orig, sqlite3.Error):
        return getattr(error.orig, "sqlstate", None) in POSTGRES_CORRUPTION_SQLSTATES
    error_name = getattr(error.orig, "sqlite_errorname", "")
    return error_name.startswith(SQLITE_CORRUPTION_NAMES) or str(error.orig).startswith(
        SQLITE_CORRUPTION_MESSAGES
    )


def has_object_records(connection: Connection) -> bool:
    """Return whether the database has a version or a staged file. One precedes the first object."""
    table_names = {Version.__tablename__, PendingDeletion.__tablename__}
    return any(
        connection.scalar(select(literal(1)).select_from(table(table_name)).limit(1))
        for table_name in table_names.intersection(inspect(connection).get_table_names())
    )


def _find_schema_corruption(connection: Connection) -> str | None:
    revision = read_revision(connection)
    if revision is None and inspect(connection).has_table(Version.__tablename__):
        return "it has no schema revision"
    for orm_table in OrmBase.metadata.sorted_tables if revision == SCHEMA_REVISION else ():
        connection.execute(select(orm_table).limit(0))  # raises for a missing table or column
    return None


def _find_sqlite_corruption(connection: Connection, path: Path) -> str | None:
    report, page_count, page_size = (
        connection.exec_driver_sql(f"PRAGMA {pragma}").scalar_one()
        for pragma in ("integrity_check(1)", "page_count", "page_size")
    )
    if report != "ok":
        return report.splitlines()[-1]
    # SQLite reads the missing end of a page as zeros.
    if (size_bytes := path.stat().st_size) < page_count * page_size:
        return f"it has {size_bytes} bytes; expected {page_count * page_size}"
    # The integrity check does not decode JSON or times. Reflection handles every revision.
    metadata = MetaData()
    metadata.reflect(connection, resolve_fks=False)
    for stored_table in metadata.tables.values():
        with connection.execute(select(stored_table)) as rows:
            for _ in rows:
                pass
    return None


def find_corruption(connection: Connection, sqlite_path: Path | None) -> str | None:
    """Check the schema, and all content of the file `sqlite_path`. Describe the first fault.

    A fault that the driver detects raises an error for which `is_corruption_error` is true.
    """
    try:
        content_fault = _find_sqlite_corruption(connection, sqlite_path) if sqlite_path else None
        return content_fault or _find_schema_corruption(connection)
    except (ValueError, TypeError):
        return "it has a value that cannot be decoded"
