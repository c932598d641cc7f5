"""Schema revision checks and Alembic upgrades."""

from importlib.resources import files
from typing import TYPE_CHECKING

from sqlalchemy import Connection, inspect, text

from coteach3d.core.errors import UnavailableError
from coteach3d.core.registry.db.schema import SCHEMA_REVISION

if TYPE_CHECKING:
    from alembic.config import Config


def read_revision(connection: Connection) -> str | None:
    """Return the stored schema revision, if any, without the slow import of Alembic."""
    if not inspect(connection).has_table("alembic_version"):
        return None
    return connection.scalar(text("SELECT version_num FROM alembic_version"))


def is_schema_current(connection: Connection) -> bool:
    return read_revision(connection) == SCHEMA_REVISION


def build_alembic_config(connection: Connection) -> "Config":
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("coteach3d.migrations")).replace("%", "%%"))
    return config


def upgrade_schema(connection: Connection) -> None:
    """Migrate to SCHEMA_REVISION. Raise UnavailableError if the stored revision is unknown."""
    from alembic import command
    from alembic.util import CommandError

    try:
        command.upgrade(build_alembic_config(connection), SCHEMA_REVISION)
    except CommandError as error:
        raise UnavailableError(
            f"the registry's schema revision {read_revision(connection)} is not supported; "
            f"expected {SCHEMA_REVISION}",
            remedy="Open the registry with the release that last wrote to it.",
        ) from error
