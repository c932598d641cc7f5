"""A scene with one bench, and helpers that read datasets built from it."""

import io
import json

import numpy as np

from coteach3d.core.geometry.rotations import xyz_angles_to_matrix
from coteach3d.core.io.archives import open_zip_members
from coteach3d.core.io.datasets.layouts import build_index
from coteach3d.core.io.datasets.reader import read_dataset
from coteach3d.core.io.options import DatasetOptions
from support.files import make_zip_bytes

BENCH_BOX = [1, 0.5, 0.4, 1.8, 0.7, 0.8, 0.4]


def make_box_points(box, seed=0):
    """Return [1200, 3] points: 600 inside `box`, and 600 on the floor around it."""
    rng = np.random.default_rng(seed)
    box_xyz = rng.uniform(-0.5, 0.5, (600, 3)) * box[3:6] @ xyz_angles_to_matrix(0, 0, box[6]).T
    floor_xyz = np.c_[rng.uniform(-3, 3, (600, 2)), np.full(600, -box[5] / 2)]
    return np.r_[box_xyz, floor_xyz] + box[:3]


BENCH_POINTS = make_box_points(BENCH_BOX)


def open_files(files):
    """Open `files`, which maps a path to bytes, text or a JSON document, as a dataset."""
    contents = {
        path: json.dumps(content) if isinstance(content, list) else content
        for path, content in files.items()
    }
    return open_zip_members(io.BytesIO(make_zip_bytes(contents)), "d.zip")


def read_files(files, **options):
    with open_files(files) as members:
        return list(read_dataset(members, DatasetOptions(**options)))


def load_first_labels(files):
    with open_files(files) as members:
        return build_index(members, None, False).entries[0].load_labels()
