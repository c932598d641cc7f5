"""The differences between SQLite and PostgreSQL: engines, locking, clocks and sequences.

On both, write transactions are serialised by one global lock, so the rows that a transaction has
read cannot change before it commits. Readers see a snapshot, and take no lock on PostgreSQL.
"""

import sqlite3
from datetime import datetime

from sqlalchemy import URL, Engine, create_engine, event, func, select, text
from sqlalchemy.orm import Session

from coteach3d.core.registry.db.schema import OrmBase, get_utc_now
from coteach3d.core.settings import Settings

SQLITE_FILENAME = "registry.sqlite"
LOCK_TIMEOUT_SECONDS = 30
IDLE_TRANSACTION_TIMEOUT_SECONDS = 5  # PostgreSQL then aborts an idle writer, releasing the lock
ADVISORY_LOCK_ID = int.from_bytes(b"coteach")


def open_engine(settings: Settings) -> Engine:
    """Create an engine for `settings.database_url`, or for SQLite in `settings.data_dir`."""
    if settings.database_url:
        from coteach3d.core.registry.db import postgres  # embedded mode starts faster without it

        return postgres.open_postgres_engine(settings.database_url.get_secret_value())
    # Use the default rollback journal: WAL mode has a corruption race before SQLite 3.51.3.
    url = URL.create("sqlite", database=str(settings.data_dir.resolve() / SQLITE_FILENAME))
    engine = create_engine(
        url, connect_args={"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None}
    )

    @event.listens_for(engine, "connect")
    def enforce_foreign_keys(connection: sqlite3.Connection, _: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    @event.listens_for(engine, "checkin")
    def release_lock(connection: sqlite3.Connection | None, _: object) -> None:
        if connection:  # a COMMIT that timed out keeps its lock, which would block every reader
            connection.rollback()

    return engine


def _is_sqlite(db: Session) -> bool:
    return db.get_bind().dialect.name == "sqlite"


def begin_write_transaction(db: Session) -> None:
    db.connection().exec_driver_sql(
        "BEGIN IMMEDIATE"
        if _is_sqlite(db)
        else "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"  # sees the previous writer's rows
        f"SET LOCAL idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_TIMEOUT_SECONDS}s';"
        f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s';"
        f"SELECT pg_advisory_xact_lock({ADVISORY_LOCK_ID})"
    )


def begin_read_transaction(db: Session) -> None:
    db.connection().exec_driver_sql(
        "BEGIN" if _is_sqlite(db) else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
    )


def get_database_time(db: Session) -> datetime:
    """Return the database's time, so that deadlines do not depend on any host's clock."""
    return get_utc_now() if _is_sqlite(db) else db.scalars(select(func.clock_timestamp())).one()


def sync_sequences(db: Session) -> None:
    """Advance PostgreSQL sequences past explicitly inserted ids. SQLite does so automatically."""
    for table in () if _is_sqlite(db) else OrmBase.metadata.sorted_tables:
        if (column := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, column.name)
            next_id = func.coalesce(func.max(column), 0) + 1
            db.execute(select(func.setval(sequence, next_id, text("false"))))
