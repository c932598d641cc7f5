"""A temporary file of parsed scans, for a dataset that is read several times."""

import os
import pickle
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy import ndarray

from coteach3d.core.io.labels.views import View
from coteach3d.core.io.types import LabelledScan

MIN_FREE_DISK_BYTES = 1 << 30  # left for scenes, checkpoints and the database


def _replace_points(sample: LabelledScan, xyz: ndarray) -> LabelledScan:
    return replace(sample, scan=replace(sample.scan, xyz=xyz))


def _compact_points(xyz: ndarray) -> ndarray:
    """Return `xyz` [N, 3] as float32 if that is lossless, and otherwise unchanged."""
    float32_xyz = xyz.astype(np.float32)
    return float32_xyz if np.array_equal(float32_xyz, xyz) else xyz


class ScanCache:
    """Iterable once `is_complete`, with one scan in memory at a time."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        # (file offset, views). A view refers to an open archive, so it cannot be pickled.
        self._records: list[tuple[int, Sequence[View]]] = []
        self.is_complete = False

    def close(self) -> None:
        self._file.close()
        self._records.clear()

    def _append_scan(self, sample: LabelledScan) -> None:
        if shutil.disk_usage(self._directory).free < MIN_FREE_DISK_BYTES + sample.scan.xyz.nbytes:
            self.close()
            return
        self._records.append((self._file.seek(0, os.SEEK_END), sample.views))
        stored_sample = _replace_points(replace(sample, views=()), _compact_points(sample.scan.xyz))
        pickle.dump(stored_sample, self._file, pickle.HIGHEST_PROTOCOL)

    def record_scans(self, samples: Iterable[LabelledScan]) -> Iterator[LabelledScan]:
        """Store and yield `samples`. If disk space runs low, the cache is left incomplete."""
        for sample in samples:
            if not self._file.closed:
                self._append_scan(sample)
            yield sample
        self.is_complete = not self._file.closed

    def _load_scan(self, offset: int, views: Sequence[View]) -> LabelledScan:
        self._file.seek(offset)
        sample = replace(pickle.load(self._file), views=views)
        return _replace_points(sample, sample.scan.xyz.astype(np.float64, copy=False))

    def __iter__(self) -> Iterator[LabelledScan]:
        return (self._load_scan(offset, views) for offset, views in self._records)
