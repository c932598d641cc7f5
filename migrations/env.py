"""The Alembic environment. It runs inside the write transaction that `Registry` opens."""

from alembic import context

from coteach3d.core.registry.db.schema import OrmBase

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=OrmBase.metadata,
    render_as_batch=True,
)
context.run_migrations()
