"""Lift a scan's 2D boxes to 3D: cluster each frustum, fit a coarse box, and refine it."""

import numpy as np
from numpy import ndarray

from coteach3d.core.detectors.box_refiner import BoxRefiner, Crops
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.preprocessing.floor import FLOOR_TOLERANCE, estimate_floor
from coteach3d.core.preprocessing.storeys import find_storey_floors
from coteach3d.core.preprocessing.tiling import MAX_UNTILED_EXTENT
from coteach3d.core.preprocessing.voxelize import VoxelizedScan, voxelize_scan
from coteach3d.core.weak_labels.coarse_boxes import ProjectedCloud
from coteach3d.core.weak_labels.detector_2d import Teacher2D
from coteach3d.core.weak_labels.labels import LiftedBoxes
from coteach3d.core.weak_labels.refiner.crops import crop_cluster


def _project_cloud(
    cloud: VoxelizedScan, camera: Camera, preprocessing: PreprocessingConfig
) -> tuple[ProjectedCloud, ndarray]:
    """Project the points near `camera` or in its image, with z = 0 at the local floor.

    Also returns the [3] origin of that frame, in metres.
    """
    local_camera = camera.shift_origin(cloud.origin)
    x, y = (cloud.points[:, :2] - local_camera.position[:2].astype(np.float32)).T
    near_mask = x * x + y * y < (MAX_UNTILED_EXTENT * preprocessing.reach) ** 2
    indices = np.flatnonzero(near_mask)[: preprocessing.points]
    indices = indices if len(indices) else np.arange(min(len(x), preprocessing.points))
    heights = cloud.points[indices, 2]
    for upper_floor in find_storey_floors(heights, cloud.weights[indices], preprocessing.reach):
        if upper_floor < local_camera.position[2]:
            indices = indices[cloud.points[indices, 2] > upper_floor - FLOOR_TOLERANCE]
    floor_height = estimate_floor(cloud.points[indices], cloud.weights[indices])
    floor_offset = np.array([0, 0, floor_height], np.float32)
    points = cloud.points[near_mask | local_camera.project(cloud.points)[2]] - floor_offset
    origin = cloud.origin + floor_offset
    voxel_size = preprocessing.voxel_mm / 1000
    return ProjectedCloud.from_points(points, camera.shift_origin(origin), voxel_size), origin


def lift_boxes_to_3d(
    labelled_scan: LabelledScan,
    teacher: Teacher2D,
    refiner: BoxRefiner,
    preprocessing: PreprocessingConfig,
) -> LiftedBoxes:
    """Lift `teacher`'s 2D boxes in every view of `labelled_scan`.

    The coarse box fits the largest cluster. `refiner` runs on every cluster, and the result with
    the highest presence is the refined box.
    """
    xyz = labelled_scan.scan.xyz
    frame = labelled_scan.frame
    views = labelled_scan.views
    canonical_from_scan = frame.get_canonical_transform()
    cameras = [view.camera.apply_linear_transform(canonical_from_scan) for view in views]
    cloud = None
    records = []
    for view_index, (view, camera) in enumerate(zip(views, cameras, strict=True)):
        boxes_2d = teacher.get_boxes_2d(view)
        if not len(boxes_2d.label):
            continue
        cloud = cloud or voxelize_scan(xyz, frame, preprocessing.voxel_mm)
        projected_cloud, origin = _project_cloud(cloud, camera, preprocessing)
        offset = np.r_[origin, np.zeros(4)]
        for xyxy, *attributes in zip(*boxes_2d, strict=True):
            if clusters := projected_cloud.find_clusters(xyxy):
                crops = Crops.from_arrays(
                    [crop_cluster(projected_cloud, xyxy, cluster) for cluster in clusters]
                )
                boxes, presence = (tensor.numpy() for tensor in refiner.refine_boxes(crops))
                best_index = presence.argmax()
                coarse_box = crops.coarse_boxes[0].numpy() + offset
                refined_box = boxes[best_index] + offset
                records.append(
                    (view_index, xyxy, *attributes, coarse_box, refined_box, presence[best_index])
                )
    columns = list(zip(*records, strict=True)) or [()] * 8
    view_indices, xyxy, labels, scores, features, coarse_boxes, refined_boxes, presences = columns
    padded_features = np.zeros((len(records), max(map(len, features), default=0)), np.float16)
    for padded_row, feature_row in zip(padded_features, features, strict=True):
        padded_row[: len(feature_row)] = feature_row
    return LiftedBoxes(
        cameras=np.stack([camera.pack() for camera in cameras]),
        view=np.array(view_indices, np.int64),
        xyxy=np.array(xyxy, np.float32).reshape(-1, 4),
        label=np.array(labels, np.int64),
        score=np.array(scores, np.float32),
        features=padded_features,
        coarse=np.array(coarse_boxes, np.float64).reshape(-1, 7),
        box=np.array(refined_boxes, np.float64).reshape(-1, 7),
        presence=np.array(presences, np.float32),
        kept=np.zeros(len(records), bool),
    )
