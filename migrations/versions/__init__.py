"""Alembic revisions, one per module."""
