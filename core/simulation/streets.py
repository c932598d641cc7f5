"""Simulated street sweeps from a roof-mounted spinning LiDAR, written in the KITTI layout."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.projection import project_boxes_to_2d
from coteach3d.core.io.datasets import kitti
from coteach3d.core.io.labels.schema import Box, boxes_to_array
from coteach3d.core.simulation import traffic
from coteach3d.core.simulation.layout import SceneItem
from coteach3d.core.simulation.solids import (
    Shape,
    Solid,
    cast_rays,
    make_rotation_matrix,
    make_solid,
)

CLASSES = list(traffic.BUILDERS_BY_CLASS)
# Poisson means per street.
MEAN_OBJECT_COUNTS = {"Car": 5, "Pedestrian": 2, "Cyclist": 1, "Van": 0.6, "Truck": 0.35}
SENSOR_POSITION = np.array([0, 0, 1.73])  # metres
ELEVATIONS = np.radians(np.linspace(-24.8, 2, 64))
AZIMUTHS = np.radians(np.arange(-41, 41, 0.18))
MAX_RANGE = 70.0  # metres
LABELLED_RANGE = (5.0, 50.0)  # metres along x
STREET_LENGTH = 80.0  # metres
RANGE_NOISE_STD = 0.02  # metres
DROPOUT_PROBABILITY = 0.08  # per ray
MIN_OBJECT_POINTS = 5  # an object with fewer points is not labelled
OCCLUSION_THRESHOLDS = (0.15, 0.5)  # occluded fractions above which the KITTI level is 1 and 2


class Street:
    """A random street along x, with objects of `classes`. The sensor is above the origin."""

    def __init__(self, rng: Generator, classes: Sequence[str]) -> None:
        self._rng = rng
        self._kerb_ys = rng.uniform(2.5, 9, 2) * (-1, 1)
        # Occupied ([2] centre, [2] half extents) in metres, starting with the ego vehicle.
        self._footprints = [(np.zeros(2), np.array([3, 1.2]))]
        self.items: list[SceneItem] = []
        self.background_solids = [
            make_solid(Shape.CUBOID, (0, 0, -1), (4 * STREET_LENGTH, 4 * STREET_LENGTH, 1))
        ]
        for class_name in classes:
            for _ in range(rng.poisson(MEAN_OBJECT_COUNTS[class_name])):
                solids = traffic.BUILDERS_BY_CLASS[class_name](rng)
                self._add_traffic_item(SceneItem.from_solids(class_name, solids))
        for kerb_y in self._kerb_ys:
            self._add_roadside(kerb_y)

    def _try_reserve_footprint(self, xy: ndarray, half_extents: ndarray) -> bool:
        """Reserve `xy` ± `half_extents` ([2] metres). Return False if it is occupied."""
        if any(
            (np.abs(xy - other_xy) < half_extents + other_half_extents + 0.2).all()
            for other_xy, other_half_extents in self._footprints
        ):
            return False
        self._footprints.append((xy, half_extents))
        return True

    def _add_traffic_item(self, item: SceneItem) -> None:
        rng = self._rng
        kerb_y = rng.choice(self._kerb_ys)
        y = rng.uniform(*self._kerb_ys * 0.8)
        yaw = float(rng.choice([0, math.pi])) + rng.normal(0, 0.06)
        if item.class_name == "Pedestrian":
            y = kerb_y * rng.uniform(0.4, 1.3)
            yaw = rng.uniform(0, math.tau)
        elif rng.random() < 0.45:  # parked, or moving along the kerb
            y = kerb_y - math.copysign(item.size[1] / 2, kerb_y)
        elif rng.random() < 0.25:
            yaw = rng.uniform(0, math.tau)
        posed_item = item.with_pose(np.array([rng.uniform(*LABELLED_RANGE), y]), yaw)
        if self._try_reserve_footprint(posed_item.center[:2], posed_item.get_half_extents()):
            self.items.append(posed_item)

    def _add_roadside(self, kerb_y: float) -> None:
        """Add the pavement, roadside objects and buildings beyond the kerb at y = `kerb_y`."""
        rng = self._rng
        sign = math.copysign(1, kerb_y)
        facade_distance = abs(kerb_y) + rng.uniform(3, 12)
        pavement_size = (2 * STREET_LENGTH, 60, rng.uniform(0.02, 0.14))
        self.background_solids.append(
            make_solid(Shape.CUBOID, (0, kerb_y + sign * 30, 0), pavement_size)
        )
        for _ in range(rng.integers(4, 16)):
            solids = traffic.build_roadside_object(rng)
            x = rng.uniform(3, STREET_LENGTH)
            y = sign * rng.uniform(abs(kerb_y) + 0.3, facade_distance)
            if self._try_reserve_footprint(np.array([x, y]), solids[0].get_half_extents()[:2]):
                self.background_solids += [solid.apply_transform(0, (x, y, 0)) for solid in solids]
        building_x = 0.0
        while building_x < STREET_LENGTH:
            length, height, setback, gap = rng.uniform((6, 3, 0, 0), (25, 15, 4, 14))
            base = (building_x + length / 2, sign * (facade_distance + setback + 5), 0)
            self.background_solids.append(make_solid(Shape.CUBOID, base, (length, 10, height)))
            building_x += length + gap


@dataclass(frozen=True, slots=True)
class LidarSweep:
    xyz: ndarray  # [N, 3] metres in the sensor frame: x forward, y left
    boxes: list[Box]
    occlusions: list[int]  # the KITTI occlusion level of each box


def _count_hits(solids: list[Solid], rays: ndarray) -> int:
    """Count the `rays` [R, 3] from the sensor that hit `solids` when nothing occludes them."""
    return int(np.isfinite(cast_rays(solids, SENSOR_POSITION, rays)[0]).sum())


def simulate_sweep(classes: Sequence[str], seed: int, index: int) -> LidarSweep:
    """Simulate sweep `index` of the sequence `seed`, with objects of `classes`."""
    rng = np.random.default_rng([seed, index, 1])
    street = Street(rng, classes)
    world_from_sensor = make_rotation_matrix(*rng.normal(0, (0.1, 0.006)))
    elevations, azimuths = (grid.ravel() for grid in np.meshgrid(ELEVATIONS, AZIMUTHS))
    sensor_rays = np.c_[
        np.cos(elevations) * np.cos(azimuths),
        np.cos(elevations) * np.sin(azimuths),
        np.sin(elevations),
    ]
    rays = sensor_rays @ world_from_sensor.T
    solids = [solid for item in street.items for solid in item.solids] + street.background_solids
    solid_counts = [len(item.solids) for item in street.items] + [len(street.background_solids)]
    distances, solid_indices = cast_rays(solids, SENSOR_POSITION, rays)
    item_indices = np.repeat(np.arange(len(solid_counts)), solid_counts)[solid_indices]
    valid_mask = (distances < MAX_RANGE) & (rng.random(len(rays)) > DROPOUT_PROBABILITY)
    boxes, occlusions = [], []
    for item_index, item in enumerate(street.items):
        item_mask = item_indices == item_index
        if (valid_mask & item_mask).sum() >= MIN_OBJECT_POINTS:
            heading = world_from_sensor.T @ make_rotation_matrix(item.yaw)[:, 0]
            center = world_from_sensor.T @ (item.center - SENSOR_POSITION)
            yaw = math.atan2(heading[1], heading[0])
            boxes.append(
                Box(label=item.class_name, center=center.tolist(), size=item.size.tolist(), yaw=yaw)
            )
            occluded_fraction = 1 - item_mask.sum() / _count_hits(item.solids, rays)
            occlusions.append(int(np.searchsorted(OCCLUSION_THRESHOLDS, occluded_fraction)))
    measured_distances = distances[valid_mask] + rng.normal(0, RANGE_NOISE_STD, valid_mask.sum())
    return LidarSweep(sensor_rays[valid_mask] * measured_distances[:, None], boxes, occlusions)


def _compute_difficulty_infos(sweep: LidarSweep) -> list[kitti.KittiDifficultyInfo]:
    """Return the truncation, occlusion level and 2D box of each box in `sweep`.

    Truncation is the fraction of the unclipped 2D box's area that lies outside the image.
    """
    boxes = boxes_to_array(sweep.boxes)
    width, height = kitti.IMAGE_SIZE
    projection = kitti.PROJECTION[:, :3] @ kitti.CAMERA_FROM_SCAN
    padded_projection = np.array([[1, 0, 10 * width], [0, 1, 10 * height], [0, 0, 1]]) @ projection
    clipped_boxes = project_boxes_to_2d(boxes, projection, (width, height))
    unclipped_boxes = project_boxes_to_2d(boxes, padded_projection, (21 * width, 21 * height))
    clipped_areas = (clipped_boxes[:, 2:] - clipped_boxes[:, :2]).prod(1)
    unclipped_areas = (unclipped_boxes[:, 2:] - unclipped_boxes[:, :2]).prod(1)
    truncations = (1 - clipped_areas / unclipped_areas).clip(0).tolist()
    return list(
        map(kitti.KittiDifficultyInfo, truncations, sweep.occlusions, clipped_boxes.tolist())
    )


def generate_street_files(
    sweep_count: int, seed: int, classes: Sequence[str] = CLASSES
) -> Iterator[tuple[str, bytes]]:
    """Yield the (file name, content) pairs of a KITTI dataset of `sweep_count` sweeps."""
    if unknown_classes := sorted({*classes} - {*CLASSES}):
        raise BadInputError(
            f"simulated streets have no class {', '.join(unknown_classes)}",
            remedy=f"Use one of the classes {', '.join(CLASSES)}.",
        )
    for index in range(sweep_count):
        sweep = simulate_sweep(classes, seed, index)
        stem = f"{index:06}"
        points = np.c_[sweep.xyz, np.zeros(len(sweep.xyz))].astype("<f4")
        label_text = kitti.format_label_file(sweep.boxes, _compute_difficulty_infos(sweep))
        yield f"velodyne/{stem}.bin", points.tobytes()
        yield f"label_2/{stem}.txt", label_text.encode()
        yield f"calib/{stem}.txt", kitti.format_calibration_file().encode()
