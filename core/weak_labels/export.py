"""Export of a dataset with its generated labels. This module must not import torch."""

from pathlib import Path
from typing import BinaryIO

from coteach3d.core.io.datasets.reader import read_dataset, write_dataset
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.schemas.choices import LabelFormat
from coteach3d.core.validation.uploads import open_declared_members
from coteach3d.core.weak_labels.labels import WeakLabels


def export_labelled_dataset(
    archive: BinaryIO,
    options: DatasetOptions,
    labels: WeakLabels,
    output_path: Path,
    format: LabelFormat,
) -> Path:
    """Write the scans of the stored zip `archive` to `output_path`, with `labels` as boxes."""
    with open_declared_members(archive, "the stored dataset") as members:
        scans = read_dataset(members, options, True, with_views=True, is_stored=True)
        return write_dataset(output_path, map(labels.apply_to_scan, scans), format)
