"""Stored datasets: zip archives identified by their SHA-256."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO

from sqlalchemy import select
from sqlalchemy.orm import Session

from coteach3d.core.errors import ErrorCode, NotFoundError
from coteach3d.core.registry.db.schema import Dataset
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files

KEY_TEMPLATE = "datasets/{}.zip"
STORED_DATASETS_QUERY = select(Dataset).where(Dataset.file.is_not(None))


@dataclass(frozen=True, slots=True)
class StagedDataset:
    key: str
    size_bytes: int


@contextmanager
def stage_dataset(registry: Registry, content: BinaryIO) -> Iterator[StagedDataset]:
    """Write the archive `content` to the store, for `commit_dataset` to record."""
    with files.stage_file(registry, KEY_TEMPLATE, content) as key:
        yield StagedDataset(key, content.seek(0, io.SEEK_END))


def commit_dataset(db: Session, staged_dataset: StagedDataset) -> str:
    """Record `staged_dataset` and return its SHA-256.

    It replaces any stored copy, so uploading a dataset again repairs a corrupt file.
    """
    sha256 = files.parse_sha256_from_key(staged_dataset.key)
    dataset = db.get(Dataset, sha256) or Dataset(sha256=sha256, size=staged_dataset.size_bytes)
    files.schedule_deletion(db, dataset.file)
    dataset.file = files.commit_file(db, staged_dataset.key)
    db.add(dataset)
    db.flush()
    return sha256


def get_dataset(db: Session, sha256: str) -> Dataset:
    if dataset := db.scalar(STORED_DATASETS_QUERY.where(Dataset.sha256 == sha256)):
        return dataset
    raise NotFoundError(
        f"dataset {sha256} is not stored",
        remedy="GET /datasets lists the stored datasets.",
        code=ErrorCode.DATASET_NOT_FOUND,
    )


def open_dataset_archive(registry: Registry, sha256: str) -> BinaryIO:
    """Open the zip archive of dataset `sha256`, after verifying its checksum."""
    archive = files.open_referenced_file(
        registry, lambda db: get_dataset(db, sha256).file, remedy="Submit the dataset again."
    )
    assert archive  # `get_dataset` raises for a dataset with no file
    return archive
