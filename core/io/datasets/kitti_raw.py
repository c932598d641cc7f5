"""The sector of a KITTI raw drive that is labelled: the field of view of its left colour camera."""

import math
from pathlib import PurePosixPath

import numpy as np
from numpy import ndarray

from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import MembersByPath, read_lines, wrap_parse_errors

CAMERAS_FILE = "calib_cam_to_cam.txt"
EXTRINSICS_FILE = "calib_velo_to_cam.txt"
# KITTI's camera, in the scanner's frame. It looks along +x.
CAMERA_X = 0.27  # metres
HALF_FIELD_OF_VIEW = math.radians(41)


def _read_matrices(file: ArchiveMember, shapes: dict[str, tuple[int, ...]]) -> list[ndarray]:
    """Return the arrays of the calibration `file` that `shapes` names, each with its shape."""
    with wrap_parse_errors(file.path):
        rows = (line.partition(":") for line in read_lines(file))
        values_by_name = {name.strip(): values.split() for name, _, values in rows}
        return [
            np.asarray_chkfinite(values_by_name[name], np.float64).reshape(shape)
            for name, shape in shapes.items()
        ]


def _read_calibrated_planes(cameras_file: ArchiveMember, extrinsics_file: ArchiveMember) -> ndarray:
    """Return the [2, 4] planes through the left and right edges of the image of camera 2."""
    projection, rectification, (image_width, _) = _read_matrices(
        cameras_file, {"P_rect_02": (3, 4), "R_rect_00": (3, 3), "S_rect_02": (2,)}
    )
    extrinsics = np.hstack(_read_matrices(extrinsics_file, {"R": (3, 3), "T": (3, 1)}))
    u_row, _, depth_row = projection @ np.vstack([rectification @ extrinsics, [0, 0, 0, 1]])
    planes = np.stack([u_row, image_width * depth_row - u_row])
    with wrap_parse_errors(cameras_file.path):
        return np.asarray_chkfinite(planes / np.linalg.norm(planes[:, :3], axis=1, keepdims=True))


def find_sector_planes(drive_directory: PurePosixPath, members_by_path: MembersByPath) -> ndarray:
    """Return the [2, 4] planes of the sector, in metres, with unit normals that point inwards.

    Use the calibration files in `drive_directory` or its nearest ancestor, else KITTI's camera.
    """
    for directory in (drive_directory, *drive_directory.parents):
        cameras_file = members_by_path.get(directory / CAMERAS_FILE)
        extrinsics_file = members_by_path.get(directory / EXTRINSICS_FILE)
        if cameras_file and extrinsics_file:
            return _read_calibrated_planes(cameras_file, extrinsics_file)
    sin, cos = math.sin(HALF_FIELD_OF_VIEW), math.cos(HALF_FIELD_OF_VIEW)
    return np.array([[sin, sign * cos, 0, -sin * CAMERA_X] for sign in (-1, 1)])
