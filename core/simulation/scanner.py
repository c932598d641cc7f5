"""Simulated labelled scans of furnished rooms: single frames and multi-view sweeps."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.simulation.furniture import CLASSES
from coteach3d.core.simulation.layout import BUILDERS_BY_CLASS, Room, SceneItem
from coteach3d.core.simulation.sensors import SENSORS, Sensor
from coteach3d.core.simulation.solids import cast_rays, make_rotation_matrix

FRAME_IMAGE_WIDTH = 176  # pixels, for a single-frame scan
SWEEP_IMAGE_WIDTH = 88  # pixels, for each view of a sweep
SWEEP_VIEW_COUNT = 10
SWEEP_PROBABILITY = 0.2
MIN_VISIBLE_FRACTION = 0.12  # of an object's frontal area; below this it is not labelled
GRAVITY_ERROR_STD = math.radians(0.8)


def sample_sensor_position(
    room: Room, rng: Generator, look_at_point: ndarray, sensor: Sensor
) -> ndarray:
    """Return a [3] position (m), if possible unoccupied and at least 1.6 m from `look_at_point`."""
    candidates = rng.uniform(0.2, room.extent - 0.2, (20, 2))
    min_distance = rng.uniform(1.6, 3.4)
    distances = np.linalg.norm(candidates - look_at_point[:2], axis=1)
    candidates = candidates[np.argsort(-np.minimum(distances, min_distance), kind="stable")]
    free_candidates = (xy for xy in candidates if room.is_footprint_free(xy, np.full(2, 0.1)))
    return np.append(next(free_candidates, candidates[0]), rng.uniform(*sensor.height_range))


def _capture_view(
    room: Room, rng: Generator, look_at_point: ndarray, sensor: Sensor, image_width: int
) -> tuple[ndarray, ndarray]:
    """Capture one view aimed near `look_at_point` [3].

    Return its [N, 3] points in metres, and the [M] visible area of each item in square metres.
    """
    origin = sample_sensor_position(room, rng, look_at_point, sensor)
    direction = look_at_point - origin
    yaw = math.atan2(direction[1], direction[0]) + rng.normal(0, 0.25)
    pitch = -math.atan2(direction[2], math.hypot(*direction[:2])) + rng.normal(-0.1, 0.09)
    ray_pattern = sensor.make_ray_pattern(rng, image_width)
    image_points = ray_pattern.reshape(-1, 2)
    rays = np.c_[np.ones(len(image_points)), image_points]
    rays = rays @ make_rotation_matrix(yaw, pitch).T / np.linalg.norm(rays, axis=1, keepdims=True)

    solids = [solid for item in room.items for solid in item.solids] + room.background_solids
    solid_counts = [len(item.solids) for item in room.items] + [len(room.background_solids)]
    distances, solid_indices = cast_rays(solids, origin, rays)
    distance_image = distances.reshape(ray_pattern.shape[:-1])
    measured_distances = sensor.measure_distances(rng, distance_image).ravel()
    valid_mask = np.isfinite(measured_distances)
    item_indices = np.repeat(np.arange(len(solid_counts)), solid_counts)[solid_indices[valid_mask]]
    ray_areas = np.ptp(image_points, axis=0).prod() / len(rays) * distances[valid_mask] ** 2
    points = origin + rays[valid_mask] * measured_distances[valid_mask, None]
    return points, np.bincount(item_indices, ray_areas, len(solid_counts))[:-1]


def _get_min_visible_area(item: SceneItem) -> float:
    """Return the visible area, in square metres, that `item` needs in order to be labelled."""
    frontal_area = float(item.size[1] * item.size[2])
    return max(MIN_VISIBLE_FRACTION * frontal_area, min(0.06, frontal_area / 2))


def _scan_room(room: Room, rng: Generator, sensor: Sensor) -> tuple[Scan, list[Box]]:
    """Capture one frame of the first item, or a sweep of `room`, and rotate it by a random yaw."""
    if rng.random() < SWEEP_PROBABILITY:
        look_at_points = rng.uniform((0, 0, 0.2), (*room.extent, 1.0), (SWEEP_VIEW_COUNT, 3))
        image_width = SWEEP_IMAGE_WIDTH
    else:
        look_at_points = room.items[0].center[None]
        image_width = FRAME_IMAGE_WIDTH
    views = [
        _capture_view(room, rng, look_at_point, sensor, image_width)
        for look_at_point in look_at_points
    ]
    yaw = rng.uniform(-math.pi, math.pi)
    tilt = rng.normal(0, GRAVITY_ERROR_STD)
    tilt_azimuth = rng.uniform(0, math.pi)
    rotation = make_rotation_matrix(yaw + tilt_azimuth, tilt) @ make_rotation_matrix(-tilt_azimuth)
    visible_areas = np.sum([view_areas for _, view_areas in views], axis=0)
    boxes = [
        Box(
            label=item.class_name,
            center=(rotation @ item.center).tolist(),
            size=item.size.tolist(),
            yaw=math.remainder(item.yaw + yaw, math.tau),
        )
        for item, visible_area in zip(room.items, visible_areas, strict=True)
        if visible_area >= _get_min_visible_area(item)
    ]
    return Scan(np.concatenate([points for points, _ in views]) @ rotation.T), boxes


def simulate_scan(
    target_class: str, classes: Sequence[str], seed: int, index: int, sensor: str = "depth"
) -> LabelledScan:
    """Simulate scan `index` of the sequence `seed`: `target_class` in a room with `classes`."""
    rng = np.random.default_rng([seed, index])
    while True:
        room = Room(rng, {*classes, target_class}, target_class)
        if room.items and room.items[0].class_name == target_class:
            scan, boxes = _scan_room(room, rng, SENSORS[sensor])
            if any(box.label == target_class for box in boxes):
                return LabelledScan(f"{index:05}.json", scan, boxes)


def validate_classes_and_sensor(classes: Sequence[str], sensor: str) -> None:
    """Raise BadInputError if the simulator lacks `sensor` or one of `classes`."""
    if unknown_classes := sorted({*classes} - BUILDERS_BY_CLASS.keys()):
        raise BadInputError(
            f"the simulator has no class {', '.join(unknown_classes)}",
            remedy=f"Use one of the classes {', '.join(CLASSES)}.",
        )
    if sensor not in SENSORS:
        raise BadInputError(
            f"the simulator has no sensor {sensor}",
            remedy=f"Use one of the sensors {', '.join(SENSORS)}.",
        )


def simulate_scans(
    scan_count: int,
    seed: int,
    classes: Sequence[str] = CLASSES,
    target_classes: Sequence[str] = (),
    sensor: str = "depth",
) -> Iterator[LabelledScan]:
    """Simulate `scan_count` scans of rooms furnished from `classes`.

    Each scan contains one of `target_classes` (default: `classes`), in round-robin order.
    """
    target_classes = target_classes or classes
    validate_classes_and_sensor([*classes, *target_classes], sensor)
    return (
        simulate_scan(target_classes[index % len(target_classes)], classes, seed, index, sensor)
        for index in range(scan_count)
    )
