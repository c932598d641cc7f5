"""The initial schema. Released registries store the revision id `0004`, so it must not change."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = None


def upgrade() -> None:
    # Constraints and indexes are named by the naming convention of `OrmBase.metadata`.
    op.create_table(
        "datasets",
        sa.Column("sha256", sa.String, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("file", sa.String),
    )
    op.create_table(
        "versions",
        sa.Column("version", sa.Integer, primary_key=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("parent", sa.Integer, sa.ForeignKey("versions.version")),
        sa.Column("sha256", sa.String, nullable=False),
        sa.Column("manifest", sa.JSON, nullable=False),
        sa.Column("dataset", sa.String, sa.ForeignKey("datasets.sha256")),
        sa.Column("job", sa.String, unique=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("file", sa.String),
        sa.Column("imported", sa.Boolean, nullable=False, server_default=sa.false()),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "activations",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("version", sa.Integer, sa.ForeignKey("versions.version"), nullable=False),
        sa.Column("returns_to", sa.Integer, sa.ForeignKey("activations.id")),
        sa.Column("reason", sa.String, nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "jobs",
        sa.Column("position", sa.Integer, primary_key=True),
        sa.Column("id", sa.String, nullable=False, unique=True),
        sa.Column("kind", sa.String, nullable=False),
        sa.Column("status", sa.String, nullable=False, index=True),
        sa.Column("dataset", sa.String, sa.ForeignKey("datasets.sha256")),
        sa.Column("classes", sa.JSON, nullable=False),
        sa.Column("options", sa.JSON, nullable=False),
        sa.Column("parent", sa.Integer, sa.ForeignKey("versions.version")),
        sa.Column("started_under", sa.Integer, sa.ForeignKey("activations.id")),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("interruptions", sa.Integer, nullable=False),
        sa.Column("lease_until", sa.DateTime(timezone=True)),
        sa.Column("device", sa.String),
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("steps", sa.Integer),
        sa.Column("eta_seconds", sa.Double),
        sa.Column("curve", sa.JSON, nullable=False),
        sa.Column("version", sa.Integer, sa.ForeignKey("versions.version")),
        sa.Column("promoted", sa.Boolean, nullable=False),
        sa.Column("reason", sa.String),
        sa.Column("warnings", sa.JSON, nullable=False),
        sa.Column("error", sa.String),
        sa.Column("metrics", sa.JSON),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True)),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("validation", sa.String, sa.ForeignKey("datasets.sha256")),
        sa.Column("source", sa.String),
        sa.Column("checkpoint", sa.String),
        sa.Column("labels_file", sa.String),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "check_sets",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column(
            "version", sa.Integer, sa.ForeignKey("versions.version"), nullable=False, index=True
        ),
        sa.Column("source", sa.String, nullable=False),
        sa.Column("scans", sa.Integer, nullable=False),
        sa.Column("boxes", sa.JSON, nullable=False),
        sa.Column("set_aside", sa.JSON, nullable=False),
        sa.Column("deleted_at", sa.DateTime(timezone=True)),
        sa.Column("file", sa.String),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "loose_files",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("delete_at", sa.DateTime(timezone=True), nullable=False, index=True),
    )
    op.create_table(
        "submissions",
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("fingerprint", sa.String, nullable=False, index=True),
        sa.Column("job", sa.String, sa.ForeignKey("jobs.id"), nullable=False),
    )
