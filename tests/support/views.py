"""Simulated RGB-D datasets with 2D labels for tests."""

import json
from functools import cache

from coteach3d.core.io.archives import write_files
from coteach3d.core.simulation.rgbd_frames import generate_rgbd_files, simulate_rgbd_frame
from coteach3d.core.starter.build import STARTER_CLASSES


@cache
def simulate_piano_views(frame_count):
    return [simulate_rgbd_frame("piano", STARTER_CLASSES, 0, index) for index in range(frame_count)]


def make_piano_files(frame_count, **overrides):
    """Return the files of `frame_count` frames, by name.

    `overrides` update every view; None removes a key.
    """
    files = dict(generate_rgbd_files(simulate_piano_views(frame_count)))
    for file_name in [file_name for file_name in files if file_name.endswith(".json")]:
        (view,) = json.loads(files[file_name])["views"]
        view = {key: value for key, value in (view | overrides).items() if value is not None}
        files[file_name] = json.dumps({"views": [view]}).encode()
    return files


def write_views_zip(directory, files):
    return write_files(
        directory / f"views-{len(list(directory.glob('views-*')))}.zip", files.items()
    )
