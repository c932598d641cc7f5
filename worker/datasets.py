"""An attempt's access to stored datasets, each of which it downloads, lists and parses once."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from coteach3d.core.data.scan_cache import ScanCache
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.io.archives import ArchiveMember, open_zip_members
from coteach3d.core.io.datasets.reader import DatasetReader
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.jobs.options import (
    DatasetJobOptions,
    TrainingOptions,
    needs_full_check,
    parse_job_options,
)
from coteach3d.core.registry import datasets
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.validation.views import get_usable_cameras
from coteach3d.worker.progress import REPORT_INTERVAL_SECONDS

STORED_DATASET_NAME = "the stored dataset"


class _ReadKey(NamedTuple):
    """Everything that determines the scans that a dataset yields."""

    sha256: str | None
    supervision: str
    options_json: str


def _make_read_key(sha256: str | None, options: DatasetJobOptions) -> _ReadKey:
    return _ReadKey(sha256, options.supervision, options.to_dataset_options().model_dump_json())


class StoredDatasets:
    def __init__(
        self, registry: Registry, job: Job, report_progress: Callable[[str | None], None]
    ) -> None:
        """`report_progress` receives messages while a dataset is parsed, and then None."""
        self._registry = registry
        self._job = job
        self._report_progress = report_progress
        self._open_archives = ExitStack()
        self._members_by_sha256: dict[str, list[ArchiveMember]] = {}
        self._cached_sha256s = {job.dataset} & {job.validation}
        self._caches: dict[_ReadKey, ScanCache] = {}

    def enable_cache(self, sha256: str | None) -> None:
        """Keep the parsed scans of dataset `sha256` on disk, since they will be read again."""
        self._cached_sha256s.add(sha256)

    def clear_caches(self) -> None:
        while self._caches:
            self._caches.popitem()[1].close()

    def close(self) -> None:
        self.clear_caches()
        self._open_archives.close()

    def _get_members(self, sha256: str | None) -> list[ArchiveMember]:
        assert sha256
        if sha256 not in self._members_by_sha256:
            enter_context = self._open_archives.enter_context
            archive = enter_context(datasets.open_dataset_archive(self._registry, sha256))
            members = enter_context(open_zip_members(archive, STORED_DATASET_NAME))
            self._members_by_sha256[sha256] = members
        return self._members_by_sha256[sha256]

    def _is_unchecked(self, key: _ReadKey) -> bool:
        """Return whether `key` reads a dataset whose check the request left to this job."""
        options = parse_job_options(self._job)
        if not (needs_full_check(self._job) and isinstance(options, DatasetJobOptions)):
            return False
        return key == _make_read_key(self._job.dataset, options) or (
            isinstance(options, TrainingOptions)
            and key == _make_read_key(self._job.validation, options.to_validation_options())
        )

    def _parse_scans(self, key: _ReadKey, options: DatasetJobOptions) -> Iterator[LabelledScan]:
        next_report_time = time.monotonic()

        def report_entry(entry_index: int, entry_count: int) -> None:
            nonlocal next_report_time
            if time.monotonic() >= next_report_time:
                self._report_progress(
                    f"reading a dataset: {entry_index:,} of {entry_count:,} scans finished"
                )
                next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS

        reader = DatasetReader(
            self._get_members(key.sha256),
            options,
            with_views=options.supervision == "2d",
            is_stored=not self._is_unchecked(key),
        )
        yield from reader.iter_strict(report_entry)
        self._report_progress(None)

    def read_scans(self, sha256: str | None, options: DatasetJobOptions) -> Iterator[LabelledScan]:
        """Yield the scans of dataset `sha256`, read with `options`."""
        key = _make_read_key(sha256, options)
        if sha256 not in self._cached_sha256s:
            return self._parse_scans(key, options)
        if key not in self._caches:
            self._caches[key] = ScanCache(self._registry.scratch_directory)
            return self._caches[key].record_scans(self._parse_scans(key, options))
        cache = self._caches[key]
        return iter(cache) if cache.is_complete else self._parse_scans(key, options)

    def read_cameras(self, options: DatasetJobOptions) -> dict[str, list[Camera]]:
        """Return the usable cameras of the scans in the job's dataset, by scan name."""
        members = self._get_members(self._job.dataset)
        reader = DatasetReader(members, options, with_views=True, is_stored=True)
        if not (views_by_name := reader.load_views()):
            return {}
        return get_usable_cameras(
            replace(sample, views=views_by_name[sample.name])
            for sample in self.read_scans(self._job.dataset, options)
            if sample.name in views_by_name
        )
