"""Reader and writer for KITTI objects: velodyne/NAME.bin, label_2/NAME.txt and calib/NAME.txt."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import (
    ParsedLabels,
    check_box_count,
    read_lines,
    wrap_parse_errors,
)
from coteach3d.core.io.datasets.text_labels import NUMBER_PATTERN, parse_data_lines
from coteach3d.core.io.labels.schema import Box, ScoredBox, to_upright_boxes
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.load import infer_format

# A class name, then truncation, occlusion, alpha, 2D box (4), height, width, length,
# location (3), rotation_y and an optional score.
LABEL_LINE_PATTERN = re.compile(rf"(\S.*?)((?: {NUMBER_PATTERN}){{14,15}})")
IGNORED_CLASS_KEY = "dontcare"
VELODYNE_OPTIONS = ReadingOptions(columns="4")
TRACKING_MATRIX_NAMES = {"R_rect": "R0_rect", "Tr_velo_cam": "Tr_velo_to_cam"}
# The 2D box that OpenPCDet gives to objects without a camera. It is tall enough for every level.
PLACEHOLDER_XYXY = (0, 0, 50, 50)
# The range of a 2D box's height, as a multiple of the 3D height projected at the center's depth.
HEIGHT_RATIO_RANGE = (0.5, 3)
SIBLING_FRAME_COUNT = 25  # frames with objects that decide the labelled region of an empty frame
# The calibration of exported labels: a camera at the scanner's origin, looking along +x.
CAMERA_FROM_SCAN = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0]])
PROJECTION = np.array([[700, 0, 620, 0], [0, 700, 190, 0], [0, 0, 1, 0]])
IMAGE_SIZE = (1242, 375)  # pixels; KITTI's image sizes vary by a few pixels
HALF_WIDTH_RATIO = 1.07  # half the image width, as a multiple of the principal point's cx


class KittiDifficultyInfo(NamedTuple):
    """The image attributes of an object that determine its KITTI difficulty level."""

    truncation: float = 0
    occlusion: float = 0
    xyxy: Sequence[float] = (0, 0, 0, 0)  # pixels


class KittiObject(NamedTuple):
    """The content of one label line."""

    class_name: str
    difficulty_info: KittiDifficultyInfo
    size: Sequence[float]  # [3] length, width and height in metres
    location: Sequence[float]  # [3] center of the bottom face, in the camera frame
    rotation_y: float  # radians

    @property
    def is_ignored(self) -> bool:
        return self.class_name.lower() == IGNORED_CLASS_KEY


class Calibration:
    """A calib file of the object or the tracking benchmark."""

    def __init__(self, file: ArchiveMember) -> None:
        self._path = file.path
        with wrap_parse_errors(self._path):
            rows = (line.replace(":", " ").split() for line in read_lines(file))
            self._values_by_name = {
                TRACKING_MATRIX_NAMES.get(tokens[0], tokens[0]): tokens[1:]
                for tokens in rows
                if tokens
            }
        rectified_from_scan = self._parse_matrix("R0_rect", 3) @ self._parse_matrix(
            "Tr_velo_to_cam", 4
        )
        self.camera_from_scan = np.vstack([rectified_from_scan, [0, 0, 0, 1]])  # [4, 4], metres
        with wrap_parse_errors(self._path):
            self.scan_from_camera = np.linalg.inv(self.camera_from_scan)[:3]  # [3, 4]

    def _parse_matrix(self, matrix_name: str, column_count: int) -> ndarray:
        with wrap_parse_errors(self._path):
            return np.array(self._values_by_name[matrix_name], np.float64).reshape(3, column_count)

    def compute_projection(self) -> ndarray:
        """Return the [3, 4] projection from scan coordinates to pixels of camera 2."""
        return self._parse_matrix("P2", 4) @ self.camera_from_scan

    def compute_frustum_planes(self) -> ndarray:
        """Return the [2, 4] right and left frustum planes, with normals pointing inwards."""
        u_row, _, depth_row = self.compute_projection()
        cx = self._parse_matrix("P2", 4)[0, 2]
        return np.stack(
            [
                HALF_WIDTH_RATIO * cx * depth_row + sign * (u_row - cx * depth_row)
                for sign in (-1, 1)
            ]
        )


def get_velodyne_options(scan_file: ArchiveMember) -> ReadingOptions:
    """Return the reading options of `scan_file`. Only a .bin has KITTI's fixed column count."""
    return VELODYNE_OPTIONS if infer_format(scan_file.path.name) == "bin" else ReadingOptions()


def get_calibration_file(
    members_by_path: Mapping[PurePosixPath, ArchiveMember],
    calibration_path: PurePosixPath,
    label_file: ArchiveMember,
) -> ArchiveMember:
    """Return the member at `calibration_path`, or raise a BadInputError about `label_file`."""
    if calibration_path not in members_by_path:
        raise BadInputError(
            f"KITTI labels are in a camera frame, but {calibration_path} is missing",
            file=str(label_file.path),
            remedy="Add the calib directory.",
        )
    return members_by_path[calibration_path]


def read_projection_matrix(calibration_file: ArchiveMember) -> ndarray:
    """Return the [3, 4] projection from scan coordinates to pixels in `calibration_file`."""
    return Calibration(calibration_file).compute_projection()


def parse_object(text: str) -> KittiObject:
    """Parse the label line `text`, whose fields are separated by single spaces."""
    if not (match := LABEL_LINE_PATTERN.fullmatch(text)):
        raise ValueError(f"expected a class name and 14 or 15 numbers, got {text[:100]!r}")
    values = tuple(map(float, match[2].split()))
    difficulty_info = KittiDifficultyInfo(values[0], values[1], values[3:7])
    return KittiObject(match[1], difficulty_info, values[9:6:-1], values[10:13], values[13])


def read_objects(label_file: ArchiveMember) -> list[KittiObject]:
    """Return the objects of `label_file`, except DontCare regions."""
    objects = parse_data_lines(check_box_count(read_lines(label_file)), parse_object)
    return [kitti_object for kitti_object in objects if not kitti_object.is_ignored]


def read_difficulty_info(label_file: ArchiveMember) -> list[KittiDifficultyInfo]:
    """Return one item per object of `label_file`, in the order of the boxes of `read_labels`."""
    return [kitti_object.difficulty_info for kitti_object in read_objects(label_file)]


def _build_box(kitti_object: KittiObject, calibration: Calibration | None) -> Box:
    """Build the box in the scan's frame. Without `calibration`, it is already in that frame."""
    class_name, _, size, (x, y, z), yaw = kitti_object
    if calibration:
        x, y, z = calibration.scan_from_camera @ [x, y, z, 1] + [0, 0, size[2] / 2]
        heading = calibration.scan_from_camera[:, :3] @ [math.cos(yaw), 0, -math.sin(yaw)]
        yaw = math.atan2(heading[1], heading[0])
    return Box(label=class_name, center=(x, y, z), size=tuple(size), yaw=yaw)


def _matches_projection(box: Box, info: KittiDifficultyInfo, projection: ndarray) -> bool:
    """Return whether the 2D box of `info` can be the image of `box` under `projection` [3, 4]."""
    if info.truncation > 0:  # the center may be outside the image
        return True
    left, top, right, bottom = info.xyxy
    center = projection @ [*box.center, 1]
    upper_center = center + projection[:, 2] * box.size[2] / 2
    u, v = center[:2] / center[2]
    projected_height = 2 * abs(upper_center[1] / upper_center[2] - v)
    min_height, max_height = np.multiply(HEIGHT_RATIO_RANGE, projected_height)
    return bool(
        left <= u <= right and top <= v <= bottom and min_height <= bottom - top <= max_height
    )


def is_camera_labelled(objects: Sequence[KittiObject], calibration: Calibration) -> bool:
    """Return whether the non-empty `objects` were labelled in the image of camera 2.

    Each must reach into the frustum and have its own 2D box, and at least half of the 2D boxes
    must match their 3D boxes. Converters write zeros or a constant if there is no camera.
    """
    infos = [kitti_object.difficulty_info for kitti_object in objects]
    boxes_2d = {tuple(info.xyxy) for info in infos}
    if PLACEHOLDER_XYXY in boxes_2d or len(boxes_2d) == 1 < len(objects):
        return False
    if not all(right > left >= 0 for left, _, right, _ in boxes_2d):
        return False
    boxes = [_build_box(kitti_object, calibration) for kitti_object in objects]
    planes = calibration.compute_frustum_planes()
    planes /= np.linalg.norm(planes[:, :3], axis=1, keepdims=True)
    if any((planes @ [*box.center, 1]).min() < -math.hypot(*box.size) for box in boxes):
        return False
    projection = calibration.compute_projection()
    match_count = sum(
        _matches_projection(box, info, projection) for box, info in zip(boxes, infos, strict=True)
    )
    return 2 * match_count >= len(objects)


def are_frames_camera_labelled(
    frames: Iterable[tuple[Sequence[KittiObject], Calibration]],
) -> bool:
    """Return whether most of the first non-empty `frames` satisfy `is_camera_labelled`."""
    votes = (is_camera_labelled(objects, calibration) for objects, calibration in frames if objects)
    sampled_votes = list(islice(votes, SIBLING_FRAME_COUNT))
    return 2 * sum(sampled_votes) > len(sampled_votes)


def build_labels(
    objects: Sequence[KittiObject],
    calibration: Calibration,
    are_siblings_camera_labelled: Callable[[], bool],
) -> ParsedLabels:
    """Convert one frame's `objects`. If a camera labelled them, only its frustum is labelled.

    `are_siblings_camera_labelled` is called only if `objects` is empty.
    """
    boxes = [_build_box(kitti_object, calibration) for kitti_object in objects]
    has_camera = (
        is_camera_labelled(objects, calibration) if objects else are_siblings_camera_labelled()
    )
    planes = calibration.compute_frustum_planes() if has_camera else None
    return ParsedLabels(
        "kitti", boxes, yaw_is_facing=True, labelled_region_planes=planes, unit="m", up="z"
    )


def read_labels(
    label_file: ArchiveMember,
    calibration_file: ArchiveMember | None,
    are_siblings_camera_labelled: Callable[[], bool] = lambda: False,
) -> ParsedLabels:
    """Read `label_file`. Without `calibration_file`, read labelCloud's kitti_untransformed."""
    objects = read_objects(label_file)
    if not calibration_file:
        return ParsedLabels("kitti", [_build_box(kitti_object, None) for kitti_object in objects])
    return build_labels(objects, Calibration(calibration_file), are_siblings_camera_labelled)


def replace_whitespace(class_name: str) -> str:
    return "_".join(class_name.split())


def format_label_file(
    boxes: Sequence[Box], difficulties: Sequence[KittiDifficultyInfo] = ()
) -> str:
    """Format `boxes` (metres, z up) as label_2 text, with their `difficulties`."""
    lines = []
    upright_boxes = to_upright_boxes(boxes, Frame())[0]
    difficulties = difficulties or [KittiDifficultyInfo()] * len(boxes)
    for box, upright_box, difficulty in zip(boxes, upright_boxes, difficulties, strict=True):
        length, width, height, yaw = upright_box[3:]
        x, y, z = CAMERA_FROM_SCAN[:, :3] @ (upright_box[:3] - [0, 0, height / 2])
        rotation_y = math.remainder(-yaw - math.pi / 2, math.tau)
        alpha = math.remainder(rotation_y - math.atan2(x, z), math.tau)
        values = [alpha, *difficulty.xyxy, height, width, length, x, y, z, rotation_y]
        values += [box.score] if isinstance(box, ScoredBox) else []
        difficulty_text = f"{round(difficulty.truncation, 2):g} {difficulty.occlusion:g}"
        values_text = " ".join(f"{value:.6f}" for value in values)
        lines.append(f"{replace_whitespace(box.label)} {difficulty_text} {values_text}\n")
    return "".join(lines)


def format_calibration_file(projection: ndarray = PROJECTION) -> str:
    """Return the calib text that matches `format_label_file`, with `projection` [3, 4]."""
    matrices = {f"P{camera_index}": projection for camera_index in range(4)} | {
        "R0_rect": np.eye(3),
        "Tr_velo_to_cam": CAMERA_FROM_SCAN,
        "Tr_imu_to_velo": np.eye(3, 4),
    }
    return "".join(
        f"{matrix_name}: {' '.join(f'{value:g}' for value in matrix.flat)}\n"
        for matrix_name, matrix in matrices.items()
    )
