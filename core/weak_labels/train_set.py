"""Build training scans, a region feature table and a 2D check set from weak labels."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy import ndarray

from coteach3d.core.data.scenes import Scene, SceneSet
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.training.config import WeakSupervisionConfig
from coteach3d.core.training.feature_transfer import RegionTable
from coteach3d.core.weak_labels.labels import LiftedBoxes, WeakLabels


def filter_trainable_scans(
    weak_labels: WeakLabels, scans: Iterable[LabelledScan]
) -> Iterator[LabelledScan]:
    """Yield `scans` with their generated labels.

    Skips a scan that has 2D boxes but no kept 3D box: its objects would train as background.
    """
    for labelled_scan in scans:
        keep_mask = weak_labels.scans[labelled_scan.name].kept
        if keep_mask.any() or not len(keep_mask):
            yield weak_labels.apply_to_scan(labelled_scan)


def count_scenes_with_boxes(train_set: SceneSet) -> int:
    """Return the scene count that sets the default steps; most uncurated scans have no box."""
    return sum(bool(len(scene.labels)) for scene in train_set.scenes)


def _select_scene_boxes(weak_labels: WeakLabels, scene: Scene) -> tuple[LiftedBoxes, ndarray]:
    """Return the lifted boxes centred in `scene`, and the [V, 14] cameras in its frame."""
    scan_name, tile_size = scene.tile_source or (scene.name, np.inf)
    lifted_boxes = weak_labels.scans[scan_name]
    cloud = scene.cloud
    cameras = [
        cloud.camera_from_canonical(Camera.unpack(row)).pack() for row in lifted_boxes.cameras
    ]
    centers = cloud.points_from_canonical(lifted_boxes.box[:, :3])
    in_tile_mask = np.abs(centers[:, :2]).max(1) < tile_size / 2
    return lifted_boxes[in_tile_mask], np.array(cameras, np.float32)


def build_region_table(
    weak_labels: WeakLabels, train_set: SceneSet, config: WeakSupervisionConfig
) -> RegionTable | None:
    """Return the image features for `train_set`; None if there are none or `transfer` is 0."""
    regions_by_scene = {}
    for scene in train_set.scenes if config.transfer else ():
        boxes, cameras = _select_scene_boxes(weak_labels, scene)
        boxes = boxes[boxes.features.any(1)]
        if len(boxes.view):
            columns = [cameras[boxes.view], boxes.xyxy, boxes.view[:, None], boxes.features]
            regions_by_scene[scene.name] = np.hstack(columns, dtype=np.float32)
    return RegionTable(regions_by_scene) if regions_by_scene else None


def build_2d_check_set(weak_labels: WeakLabels, check_set: SceneSet) -> SceneSet:
    """Replace the generated 3D boxes of `check_set`, which are not ground truth, with 2D boxes."""

    def attach_2d_boxes(scene: Scene) -> Scene:
        lifted_boxes, cameras = _select_scene_boxes(weak_labels, scene)
        boxes_2d = np.c_[lifted_boxes.xyxy, lifted_boxes.view].astype(np.float32)
        return replace(scene, boxes=boxes_2d, labels=lifted_boxes.label, cameras=cameras)

    return SceneSet(weak_labels.class_names, list(map(attach_2d_boxes, check_set.scenes)))
