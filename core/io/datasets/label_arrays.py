"""The file names of ScanNet's and SUN RGB-D's label arrays. This module imports no NumPy."""

from pathlib import PurePosixPath

LABEL_ARRAY_SUFFIXES = (
    "_bbox.npy",
    "_ins_label.npy",
    "_sem_label.npy",
    "_axis_align_matrix.npy",
    "_votes.npz",
)
LABEL_ARRAY_DIRECTORIES = ("instance_mask", "semantic_mask", "seg_info")  # mmdetection3d's


def is_label_array(path: PurePosixPath) -> bool:
    """Return whether `path` names an array of ScanNet or SUN RGB-D labels, and not a scan."""
    return path.name.endswith(LABEL_ARRAY_SUFFIXES) or path.parent.name in LABEL_ARRAY_DIRECTORIES
