"""Simulated rooms, and comparisons of the starter model's detections in them."""

from functools import cache

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from coteach3d.core import ops
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.labels.schema import boxes_to_array
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import array_to_scan
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES
from support.models import load_starter_model

ROOM_COUNT = 20
MIN_MATCH_IOU = 0.25


@cache
def get_engine():
    return Engine(load_starter_model())


@cache
def get_rooms():
    """Return ROOM_COUNT labelled scans in metres, with z up and the floor at about z = 0."""
    return list(simulate_scans(ROOM_COUNT, 0, STARTER_CLASSES))


def detect_in_points(xyz, min_score=0.5, **options):
    return detect_objects(get_engine(), array_to_scan(xyz), ScanOptions(**options), min_score)


def make_rotation(axes, degrees):
    return Rotation.from_euler(axes, degrees, degrees=True).as_matrix()


def measure_degrees(direction, other_direction):
    """Return the angle between two [3] unit vectors."""
    return np.degrees(np.arccos(np.clip(np.dot(direction, other_direction), -1, 1)))


def get_frame(detections):
    return Frame(detections.unit, detections.up, detections.pose)


def transform_boxes(boxes, transform, frame=None):
    """Map `boxes`, which are in `frame`, by the rotation and scaling `transform` [3, 3].

    Each result has a `rotation`, and the yaw about z of its first axis.
    """
    scale = np.linalg.norm(transform[0])
    transformed_boxes = []
    for box in boxes:
        axes = transform @ box.get_axes(frame or Frame()) / scale
        update = {
            "center": tuple((transform @ box.center).tolist()),
            "size": tuple(np.multiply(box.size, scale).tolist()),
            "yaw": float(np.arctan2(axes[1, 0], axes[0, 0])),
            "rotation": tuple(map(tuple, axes.tolist())),
        }
        transformed_boxes.append(box.model_copy(update=update))
    return transformed_boxes


def translate_boxes(boxes, get_offset):
    """Move each of `boxes` by the [3] result of `get_offset` for its [3] centre."""
    centers = (np.array(box.center) for box in boxes)
    return [
        box.model_copy(update={"center": tuple((center + get_offset(center)).tolist())})
        for box, center in zip(boxes, centers, strict=True)
    ]


def count_matches(boxes, expected_boxes, min_iou=MIN_MATCH_IOU):
    """Count the `expected_boxes` that overlap one of `boxes` of their class. Both have z up."""
    if not (boxes and expected_boxes):
        return 0
    packed_boxes = (torch.tensor(boxes_to_array(side)).float() for side in (expected_boxes, boxes))
    iou = ops.box_iou(*(Boxes.unpack(side[None]) for side in packed_boxes))[0].numpy()
    label_mask = [[box.label == expected.label for box in boxes] for expected in expected_boxes]
    return int(((iou > min_iou) & label_mask).any(1).sum())


def compute_f1(box_lists, rooms):
    """Return the F1 score of `box_lists`, one for each of the labelled scans `rooms`."""
    pairs = list(zip(box_lists, (room.boxes for room in rooms), strict=True))
    match_count = sum(count_matches(*pair) for pair in pairs)
    return 2 * match_count / sum(len(boxes) + len(gt_boxes) for boxes, gt_boxes in pairs)


@cache
def get_clean_boxes():
    """Return the detected boxes of each room of `get_rooms`."""
    return [detect_in_points(room.scan.xyz).boxes for room in get_rooms()]


def compute_relative_f1(box_lists):
    """Return the F1 score of `box_lists` in `get_rooms`, as a fraction of the clean scans'."""
    clean_f1 = compute_f1(get_clean_boxes(), get_rooms())
    assert clean_f1 > 0.7
    return compute_f1(box_lists, get_rooms()) / clean_f1


def assert_same_boxes(boxes, expected_boxes, tolerance=1e-3):
    """Assert equal labels, scores and geometry. Yaws are compared modulo π."""
    assert [box.label for box in boxes] == [box.label for box in expected_boxes]
    actual, expected = (
        np.c_[array[:, :6], np.exp(2j * array[:, 6]), [box.score for box in side]]
        for side in (boxes, expected_boxes)
        for array in [boxes_to_array(side)]
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
