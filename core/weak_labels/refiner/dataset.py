"""The box refiner's training data: 3D boxes projected to noisy 2D boxes, then lifted coarsely."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from numpy.random import Generator
from torch import Tensor

from coteach3d.core import ops
from coteach3d.core.data.scenes import Scene
from coteach3d.core.detectors.box_refiner import Crops
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.weak_labels.coarse_boxes import MIN_CLUSTER_POINTS, ProjectedCloud
from coteach3d.core.weak_labels.refiner.crops import crop_cluster

VIRTUAL_IMAGE_SIZE = (320, 240)  # pixels
FOV_RANGE_DEGREES = (55, 75)
CAMERA_CANDIDATE_COUNT = 14  # per scan
CAMERA_DISTANCE_RANGE = (2.0, 4.5)  # metres
CAMERA_HEIGHT_RANGE = (1.0, 1.7)  # metres
BOXES_2D_PER_OBJECT = 2
MAX_BOX_JITTER_STD = 0.06  # as a fraction of the 2D box's size
PARTIAL_BOX_PROBABILITY = 0.12  # of a 2D box that covers part of its object, as under occlusion
MIN_FOREGROUND_FRACTION = 0.25  # of a cluster's points inside the box, for a positive example


class RefinerDataset(NamedTuple):
    crops: Crops
    gt_boxes: Tensor  # [E, 7] metres and radians
    is_positive: Tensor  # [E] bool: whether the cluster belongs to the box's object


def sample_virtual_camera(scene: Scene, voxel_size: float, rng: Generator) -> Camera:
    """Return the candidate camera with the most visible points of `scene`.

    Candidates lie on a ring around a random object, and at the scan's origin, which for a single
    frame is near the sensor.
    """
    points = scene.cloud.points[:3000]
    target = (scene.boxes[rng.integers(len(scene.boxes)), :3] + np.median(points, axis=0)) / 2
    angle_step = math.tau / CAMERA_CANDIDATE_COUNT
    angles = (np.arange(CAMERA_CANDIDATE_COUNT) + rng.random()) * angle_step
    distances = rng.uniform(*CAMERA_DISTANCE_RANGE, (CAMERA_CANDIDATE_COUNT, 1))
    offsets = distances * np.c_[np.cos(angles), np.sin(angles)]
    heights = rng.uniform(*CAMERA_HEIGHT_RANGE, CAMERA_CANDIDATE_COUNT)
    positions = list(np.c_[target[:2] + offsets, heights])
    (origin,) = scene.cloud.points_from_canonical(np.zeros((1, 3)))
    if origin[2] > 0.3 and 0.5 < math.dist(origin[:2], target[:2]) < 3 * CAMERA_DISTANCE_RANGE[1]:
        positions.append(origin)
    cameras = [
        Camera.from_look_at(position, target, rng.uniform(*FOV_RANGE_DEGREES), VIRTUAL_IMAGE_SIZE)
        for position in positions
    ]
    return max(cameras, key=lambda camera: len(camera.find_visible_points(points, voxel_size)[0]))


def _sample_object_box_2d(
    pixels: ndarray, image_size: tuple[float, float], rng: Generator
) -> ndarray:
    """Return a jittered, and sometimes partial, [4] xyxy box around `pixels` [P, 2]."""
    lower, upper = pixels.min(0), pixels.max(0)
    side_fractions = rng.normal((0, 0, 1, 1), MAX_BOX_JITTER_STD * rng.random())
    if rng.random() < PARTIAL_BOX_PROBABILITY:
        side_index = rng.integers(4)
        side_fractions[side_index] = rng.uniform(0.3, 0.7)
    return (np.tile(lower, 2) + side_fractions * np.tile(upper - lower, 2)).clip(0, image_size * 2)


def _sample_random_box_2d(image_size: tuple[float, float], rng: Generator) -> ndarray:
    center = rng.random(2)
    half_size = rng.uniform(0.05, 0.3, 2)
    return np.r_[center - half_size, center + half_size].clip(0, 1) * (image_size * 2)


def _generate_examples(
    scene: Scene, camera: Camera | None, voxel_size: float, fully_labelled: bool, rng: Generator
) -> Iterator[tuple]:
    """Yield (crop, [7] ground-truth box, is_positive) for each cluster in sampled 2D boxes."""
    camera = (
        scene.cloud.camera_from_canonical(camera)
        if camera
        else sample_virtual_camera(scene, voxel_size, rng)
    )
    cloud = ProjectedCloud.from_points(scene.cloud.points, camera, voxel_size)
    padding = np.array([0, 0, 0, 1, 1, 1, 0], np.float32) * voxel_size
    padded_boxes = Boxes.unpack(torch.from_numpy(scene.boxes + padding))
    points = torch.from_numpy(cloud.points.copy())
    in_box_masks = ops.points_in_boxes(points[None], padded_boxes[None])[0].numpy()
    above_floor_mask = cloud.points[cloud.visible_indices, 2] > voxel_size
    for gt_box, in_box_mask in zip(scene.boxes, in_box_masks, strict=True):
        pixels = cloud.pixels[in_box_mask[cloud.visible_indices] & above_floor_mask]
        for _ in range(BOXES_2D_PER_OBJECT if len(pixels) >= 2 * MIN_CLUSTER_POINTS else 0):
            xyxy = _sample_object_box_2d(pixels, camera.size, rng)
            for cluster in cloud.find_clusters(xyxy):
                is_positive = in_box_mask[cluster].mean() > MIN_FOREGROUND_FRACTION
                yield crop_cluster(cloud, xyxy, cluster), gt_box, is_positive
    if fully_labelled:
        xyxy = _sample_random_box_2d(camera.size, rng)
        for cluster in cloud.find_clusters(xyxy)[:1]:
            if in_box_masks[:, cluster].any(0).mean() < MIN_FOREGROUND_FRACTION / 2:
                yield crop_cluster(cloud, xyxy, cluster), scene.boxes[0], False


def build_refiner_dataset(
    views: Iterable[tuple[Scene, Camera | None]], voxel_size: float, fully_labelled: bool, seed: int
) -> RefinerDataset | None:
    """Build examples from `views`, or return None if they give none.

    A camera is in its scan's canonical frame; None selects a virtual camera. `fully_labelled` means
    that every object has a box, so that clusters outside all boxes are valid negatives.
    """
    rng = np.random.default_rng([seed, 4])
    examples = [
        example
        for scene, camera in views
        if len(scene.boxes)
        for example in _generate_examples(scene, camera, voxel_size, fully_labelled, rng)
    ]
    if not examples:
        return None
    crops, gt_boxes, is_positive = zip(*examples, strict=True)
    return RefinerDataset(
        Crops.from_arrays(crops), torch.from_numpy(np.stack(gt_boxes)), torch.tensor(is_positive)
    )
