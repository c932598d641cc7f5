"""Connections to PostgreSQL: the defaults of libpq's options, and response timeouts."""

import os
from typing import Any

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import Engine, create_engine, event

from coteach3d.core.settings import parse_database_url

PING_TIMEOUT_SECONDS = 5
RESPONSE_TIMEOUT_SECONDS = 60  # longer than a writer's wait for the global lock
POOL_TIMEOUT_SECONDS = 10
DEFAULT_OPTIONS = {
    "connect_timeout": "3",  # seconds, for each host
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",  # ms
}


class _TimeoutConnection(psycopg.Connection):
    """A connection that closes itself if the server does not respond in time.

    No libpq option does this: the kernel of a frozen server still acknowledges every TCP segment.
    """

    def wait[Result](self, gen: PQGen[Result], *args: Any, **kwargs: Any) -> Result:
        # Only the pool's ping, which precedes each transaction, runs in autocommit mode.
        timeout_seconds = PING_TIMEOUT_SECONDS if self.autocommit else RESPONSE_TIMEOUT_SECONDS
        try:
            return super().wait(gen, *args, **{"timeout": timeout_seconds} | kwargs)
        except psycopg.errors._WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"no response within {timeout_seconds} s") from None


def _read_environment_options() -> dict[str, str]:
    """Return the libpq options that the PG* variables set, directly or through PGSERVICE."""
    return {
        option.keyword.decode(): option.val.decode()
        for option in psycopg.pq.Conninfo.get_defaults()
        if option.val and (option.val != option.compiled or option.envvar in os.environb)
    }


def _build_connection_options(database_url: str) -> dict[str, str]:
    """Return the options in `database_url`, and our defaults where no PG* variable has a value."""
    url_options = parse_database_url(database_url)
    user_options = _read_environment_options() | url_options
    defaults = DEFAULT_OPTIONS.copy()
    if any("," in user_options.get(name, "") for name in ("host", "hostaddr")):
        defaults["target_session_attrs"] = "read-write"  # libpq would also accept a standby
    is_server_verified = (
        user_options.get("sslmode") in ("verify-ca", "verify-full")
        or user_options.get("sslrootcert") == "system"
    )
    if not is_server_verified:
        defaults["require_auth"] = "!password"  # libpq would send it in cleartext on request
    return url_options | {name: user_options.get(name, value) for name, value in defaults.items()}


def open_postgres_engine(database_url: str) -> Engine:
    engine = create_engine(
        "postgresql+psycopg://",  # SQLAlchemy cannot parse libpq's lists of hosts
        connect_args={
            **_build_connection_options(database_url),
            "prepare_threshold": None,  # prepared statements do not survive transaction pooling
        },
        pool_pre_ping=True,
        pool_timeout=POOL_TIMEOUT_SECONDS,
        hide_parameters=True,
    )

    @event.listens_for(engine, "do_connect", named=True)
    def open_connection(cparams: dict[str, Any], **_: object) -> psycopg.Connection:
        return _TimeoutConnection.connect(**cparams)

    return engine
