"""Unlabelled scans of many kinds of site, in metres with z up, that train the frame classifier.

A single view has its sensor at the origin.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy import ndarray
from numpy.random import Generator
from scipy.ndimage import gaussian_filter

from coteach3d.core.simulation import furniture, random_shapes, streets
from coteach3d.core.simulation.layout import Room
from coteach3d.core.simulation.sensors import SENSORS
from coteach3d.core.simulation.solids import (
    Shape,
    Solid,
    cast_rays,
    make_rotation_matrix,
    make_solid,
)

IMAGE_WIDTH = 104  # pixels
ENCLOSURE_SOLID_COUNT = 6  # the floor, the ceiling and four walls start a room's background


def _make_room(rng: Generator) -> Room:
    classes = [*furniture.CLASSES, *random_shapes.CLASSES * (rng.random() < 0.3)]
    return Room(rng, classes, str(rng.choice(furniture.CLASSES)))


def _get_contents(room: Room) -> list[Solid]:
    solids = [solid for item in room.items for solid in item.solids]
    return solids + room.background_solids[ENCLOSURE_SOLID_COUNT:]


def _make_cuboid(min_corner: tuple[float, ...], size: tuple[float, float, float]) -> Solid:
    x, y, z = min_corner
    return make_solid(Shape.CUBOID, (x + size[0] / 2, y + size[1] / 2, z), size)


def _make_enclosure(length: float, width: float, height: float) -> list[Solid]:
    return [
        *(_make_cuboid((0, 0, z), (length, width, 0.1)) for z in (-0.1, height)),
        *(_make_cuboid((x, 0, 0), (0.1, width, height)) for x in (-0.1, length)),
        *(_make_cuboid((0, y, 0), (length, 0.1, height)) for y in (-0.1, width)),
    ]


def _make_fitted_units(rng: Generator, length: float) -> list[Solid]:
    """Return a counter with appliances and wall cupboards, along the wall y = 0."""
    height = rng.uniform(0.75, 0.95)
    solids = [_make_cuboid((0, 0, 0), (length, rng.uniform(0.5, 0.7), height))]
    if rng.random() < 0.7:
        solids.append(_make_cuboid((0, 0, height + 0.45), (length, 0.33, rng.uniform(0.6, 1))))
    for _ in range(rng.integers(int(3 * length))):
        x, y, *size = rng.uniform((0, 0, 0.1, 0.1, 0.1), (length, 0.3, 0.4, 0.3, 0.4))
        solids.append(make_solid(Shape(int(rng.integers(4))), (x, y, height), tuple(size)))
    return solids


def _make_racks(rng: Generator, length: float, width: float, max_height: float) -> list[Solid]:
    """Return rows of loaded shelves along x, as in a shop or a warehouse."""
    height = rng.uniform(0.4, 0.9) * max_height
    depth = min(0.3 + height / 7, 1.2)
    level_height = min(max(height / 5, 0.35), 1.6)
    solids = []
    for y in np.arange(0, width - depth, rng.uniform(3, 7) * depth + 0.6)[:6]:
        start, end = np.sort(rng.uniform(0, length, 2)) * 0.8 + (0, 0.2 * length)
        for z in np.arange(0, height, level_height):
            solids.append(_make_cuboid((start, y, z), (end - start, depth, 0.05)))
            load_length = max(depth, (end - start) / 6)
            solids += [
                _make_cuboid((x, y, z), tuple(rng.uniform(0.5, 0.95, 3) * load_size))
                for load_size in [(load_length, depth, level_height)]
                for x in np.arange(start, end, load_length)
                if rng.random() < 0.75
            ]
    return solids


def _make_room_solids(rng: Generator) -> tuple[list[Solid], ndarray]:
    """Return the solids of a small room, and its [2] extent."""
    room = _make_room(rng)
    solids = room.background_solids[:ENCLOSURE_SOLID_COUNT] + _get_contents(room)
    if rng.random() < 0.35:
        solids += _make_fitted_units(rng, room.extent[0])
    if rng.random() < 0.3:  # a recess, a doorway or a second room's wall
        x, y = rng.uniform(0, room.extent)
        solids.append(_make_cuboid((x, y, 0), (rng.uniform(0.1, 1), rng.uniform(0.1, 2), 2.4)))
    return solids, room.extent


def _make_hall_solids(rng: Generator, is_tall: bool) -> tuple[list[Solid], ndarray]:
    """Return the solids of an open office, a shop or a warehouse, and its [2] extent."""
    extent = rng.uniform(10, 45, 2) if is_tall else rng.uniform(5, 14, 2)
    height = rng.uniform(4, 12) if is_tall else rng.uniform(2.5, 4.8)
    solids = _make_enclosure(extent[0], extent[1], height)
    has_racks = rng.random() < (0.6 if is_tall else 0.3)
    if has_racks:
        solids += _make_racks(rng, extent[0], extent[1], height if is_tall else 2.6)
    for _ in range(1 if has_racks else 2):
        room = _make_room(rng)
        contents = [solid for item in room.items for solid in item.solids]
        for _ in range(1 if has_racks else rng.integers(1, 4)):
            x, y = rng.uniform(0, np.maximum(extent - room.extent, 0.1))
            solids += [solid.apply_transform(0, (x, y, 0)) for solid in contents]
    for _ in range(rng.integers(8 + 12 * is_tall)):  # pillars, partitions and machines
        size = rng.uniform((0.3, 0.1, 0.6), (3, 1.2, 2.2))
        size = np.array([0.45, 0.45, height]) if rng.random() < 0.3 else size
        solids.append(_make_cuboid((*rng.uniform(0, extent), 0), tuple(size)))
    return solids, extent


def _capture_frame(
    rng: Generator, solids: list[Solid], position: ndarray, yaw: float, pitch: float
) -> ndarray:
    """Return the [N, 3] points of a depth frame, relative to `position`. `pitch` is downwards."""
    sensor = SENSORS["depth"]
    pattern = sensor.make_ray_pattern(rng, IMAGE_WIDTH) * rng.choice([0.8, 1, 1, 1.3])
    pattern = pattern[..., ::-1] if rng.random() < 0.12 else pattern  # portrait
    rays = np.c_[np.ones(pattern[..., 0].size), pattern.reshape(-1, 2)]
    rays = rays @ make_rotation_matrix(yaw, pitch).T / np.linalg.norm(rays, axis=1, keepdims=True)
    distances = cast_rays(solids, position, rays)[0].reshape(pattern.shape[:2]).clip(max=100)
    if rng.random() < 0.5:  # hole filling and stereo matching smooth the image
        distances = gaussian_filter(distances, rng.uniform(0.3, 1.5))
    if rng.random() < 0.6:  # the relief of clutter, fabric and foliage
        relief, coverage = gaussian_filter(rng.normal(size=(2, *distances.shape)), (0, 2, 2))
        is_covered = gaussian_filter(coverage, 5) > rng.uniform(0, 0.06)
        distances = distances + is_covered * relief * rng.uniform(0.05, 0.5)
    distances = sensor.measure_distances(rng, distances).ravel()
    is_valid = distances < rng.choice([5, 8, 10, 10, 25])
    return rays[is_valid] * distances[is_valid, None]


def _capture_sweep(
    rng: Generator, solids: list[Solid], position: ndarray, max_azimuth: float = math.pi
) -> ndarray:
    """Return the [N, 3] points of a spinning LiDAR or a survey scanner, relative to `position`."""
    min_degrees, max_degrees, beam_count = [
        (-15, 15, 16),
        (-25, 2, 64),
        (-30, 10, 32),
        (-55, 80, 64),
    ][rng.integers(4)]
    elevations = np.radians(rng.choice(np.linspace(min_degrees, max_degrees, beam_count), 7000))
    rays = _make_rays(rng.uniform(-max_azimuth, max_azimuth, len(elevations)), elevations)
    distances = cast_rays(solids, position, rays)[0] + rng.normal(0, 0.015, len(rays))
    is_valid = distances < rng.uniform(40, 130)
    return rays[is_valid] * distances[is_valid, None]


def _make_rays(azimuths: ndarray, elevations: ndarray) -> ndarray:
    horizontal = np.cos(elevations)
    return np.c_[horizontal * np.cos(azimuths), horizontal * np.sin(azimuths), np.sin(elevations)]


def _capture_walkthrough(rng: Generator, solids: list[Solid], extent: ndarray) -> ndarray:
    """Return the [N, 3] points of a reconstruction from several positions, with z = 0 the floor."""
    views = []
    for _ in range(5):
        position = rng.uniform((0.3, 0.3, 1.1), (*extent - 0.3, 1.8))
        rays = _make_rays(rng.uniform(0, math.tau, 3000), rng.uniform(-1, 0.7, 3000))
        distances = cast_rays(solids, position, rays)[0]
        # Thinning the near points evens out the density, as fusing the views does.
        is_kept = (rng.uniform(0, 0.5 * extent.mean(), 3000) < distances) & (distances < 100)
        views.append(position + rays[is_kept] * distances[is_kept, None])
    xyz = np.concatenate(views)
    xyz = xyz[xyz[:, 2] < (rng.uniform(1.3, 2.4) if rng.random() < 0.5 else np.inf)]
    return xyz + rng.normal(0, rng.uniform(0, 0.012), xyz.shape)


def _sample_surfaces(rng: Generator, solids: list[Solid]) -> ndarray:
    """Return [N, 3] points on the bounding cuboids of `solids`, as from a CAD model of a room.

    The floor is kept; the ceiling and each wall may be left out.
    """
    wall_probability = rng.random()
    solids = [
        solids[0],
        *(solid for solid in solids[1:ENCLOSURE_SOLID_COUNT] if rng.random() < wall_probability),
        *solids[ENCLOSURE_SOLID_COUNT : rng.integers(ENCLOSURE_SOLID_COUNT, len(solids)) + 5],
    ]
    axes = np.stack([solid.axes for solid in solids])
    half_sizes = np.linalg.norm(axes, axis=1)
    areas = (half_sizes.prod(1, keepdims=True) / half_sizes).ravel()
    solid_indices, face_axes = np.divmod(rng.choice(len(areas), 7000, p=areas / areas.sum()), 3)
    local_points = rng.uniform(-1, 1, (7000, 3))
    signs = np.where(half_sizes[solid_indices, face_axes] < 0.06, 1, rng.choice([-1, 1], 7000))
    local_points[np.arange(7000), face_axes] = signs
    centers = np.stack([solid.center for solid in solids])[solid_indices]
    return centers + np.einsum("nij,nj->ni", axes[solid_indices], local_points)


def _simulate_interior(rng: Generator, solids: list[Solid], extent: ndarray) -> list[ndarray]:
    """Return frames from several poses, a sweep, a reconstruction and at times a CAD model."""
    scans = [_capture_walkthrough(rng, solids, extent)]
    if rng.random() < 0.4:
        scans.append(_sample_surfaces(rng, solids))
    for view_index in range(9):
        xy = rng.uniform(0.3, extent - 0.3)
        target = rng.uniform(0.2 * extent, 0.8 * extent) - xy
        yaw = math.atan2(target[1], target[0])
        height, pitch = rng.uniform(1.1, 1.65), rng.normal(0.24, 0.14)  # handheld
        if view_index == 0:
            scans.append(_capture_sweep(rng, solids, np.r_[xy, rng.uniform(0.4, 1.9)]))
            continue
        if view_index == 1:  # on a robot, a wall or the ceiling
            height, pitch = rng.uniform(
                *[((0.25, -0.1), (1, 0.25)), ((1.5, 0.3), (2.35, 1)), ((1.5, 1.3), (2.35, 1.57))][
                    rng.integers(3)
                ]
            )
        if view_index in (2, 3):  # close to a piece of furniture
            x, y, _ = solids[rng.integers(ENCLOSURE_SOLID_COUNT, len(solids))].center
            yaw = math.atan2(y - extent[1] / 2, x - extent[0] / 2) + rng.normal(0, 0.6)
            xy = np.subtract((x, y), rng.uniform(0.8, 1.8) * np.array([np.cos(yaw), np.sin(yaw)]))
            xy, pitch = xy.clip(0.2, extent - 0.2), rng.normal(0.35, 0.15)
        xyz = _capture_frame(rng, solids, np.r_[xy, height], yaw, pitch)
        # Keep a frame that reaches below 1 m, and is mostly over 0.7 m from the sensor.
        if len(xyz) and xyz[:, 2].min() < 1 - height and np.median(np.abs(xyz).max(1)) > 0.7:
            scans.append(xyz)
    return scans


def simulate_room(rng: Generator) -> list[ndarray]:
    return _simulate_interior(rng, *_make_room_solids(rng))


def simulate_hall(rng: Generator) -> list[ndarray]:
    return _simulate_interior(rng, *_make_hall_solids(rng, is_tall=False))


def simulate_warehouse(rng: Generator) -> list[ndarray]:
    solids, extent = _make_hall_solids(rng, is_tall=True)
    positions = rng.uniform((1, 1, 0.5), (*extent - 1, 2), (2, 3))
    return [
        *(_capture_walkthrough(rng, solids, extent) for _ in range(2)),
        _capture_sweep(rng, solids, positions[0]),
        _capture_frame(rng, solids, positions[1], rng.uniform(0, math.tau), rng.normal(0.1, 0.1)),
    ]


def simulate_tabletop(rng: Generator) -> list[ndarray]:
    """Return close views of small objects on a table."""
    solids = [_make_cuboid((-4, -4, -0.85), (8, 8, 0.1))] * (rng.random() < 0.7)
    half_size = rng.uniform(0.3, 0.8)
    solids.append(
        _make_cuboid((-half_size, -half_size, -0.04), (2 * half_size, 2 * half_size, 0.04))
    )
    for _ in range(rng.integers(2, 12)):
        x, y = rng.uniform(-half_size, half_size, 2) * 0.8
        size = tuple(rng.uniform(0.04, 0.28, 3))
        solids.append(make_solid(Shape(int(rng.integers(4))), (x, y, 0), size, rng.uniform(0, 3)))
    poses = rng.uniform((0.6, 0.3), (1.6, 1.57), (3, 2))
    return [
        _capture_frame(rng, solids, distance * np.r_[-np.cos(pitch), 0, np.sin(pitch)], 0, pitch)
        for distance, pitch in poses
    ]


def simulate_objects(rng: Generator) -> list[ndarray]:
    """Return clusters of shapes with no floor, which give no evidence of a unit or an up axis."""
    scans = []
    for _ in range(6):
        shape_count = rng.integers(1, 7)
        points = rng.normal(size=(shape_count, 7000 // shape_count, 3))
        normals = rng.normal(size=(shape_count, 3, rng.integers(4, 20)))
        normals[rng.random(shape_count) < 0.5, :, :3] = 3 * np.eye(3)
        points /= np.abs(points @ normals).max(-1, keepdims=True)  # onto a convex polyhedron
        offsets = rng.normal(size=(shape_count, 1, 3)) * rng.random(3) ** 3 * 4
        xyz = (points + offsets).reshape(-1, 3) * np.exp(rng.normal(0, 0.4, 3))
        scans.append(xyz * math.exp(rng.uniform(-3, 2)))
    return scans


def simulate_workcell(rng: Generator) -> list[ndarray]:
    """Return views from above of parcels on the floor, a pallet or a conveyor."""
    scans = []
    for _ in range(4):
        solids = [_make_cuboid((-9, -9, -0.1), (18, 18, 0.1))]
        height = 0.0
        for layer_index in range(rng.integers(1, 4)):
            size = rng.uniform((0.4, 0.4, 0.1), (2.4, 1.6, 1.2)) / (1 + 0.6 * layer_index)
            for _ in range(rng.integers(1, 2 + layer_index)):
                x, y = rng.normal(0, 0.25, 2)
                solids.append(make_solid(Shape.CUBOID, (x, y, height), tuple(size)))
            height += size[2]
        position = np.array([0, 0, height + rng.uniform(0.8, 2.5)])
        yaw = float(rng.choice([0, math.pi / 2, rng.uniform(0, math.pi)]))
        scans.append(_capture_frame(rng, solids, position, yaw, rng.normal(math.pi / 2, 0.06)))
    return scans


def simulate_building(rng: Generator) -> list[ndarray]:
    """Return floors of many rooms, of one or more storeys, from reconstructions or frames."""
    rooms, frames = [], []
    for _ in range(3):
        solids, extent = _make_room_solids(rng)
        rooms.append(_capture_walkthrough(rng, solids, extent))
        frames.append(_capture_frame(rng, solids, np.array([0.4, 0.4, 1.4]), 0.8, 0.2))
        frames[-1][:, 2] += 1.4
    scans = []
    for parts in (rooms, rooms, rooms, rooms, frames):
        x_count, y_count = rng.integers(1, 1 + rng.choice([2, 4, 9]), 2)
        storey_count = rng.choice([1, 1, 1, 2, 2, 3, 5, 10]) if parts is rooms else 1
        spacing = (*np.max([np.ptp(part, axis=0)[:2] for part in parts if len(part)], 0), 3.3)
        cells = list(np.ndindex(x_count, y_count, storey_count))
        point_count = 40_000 // len(cells) + 30
        scans.append(
            np.concatenate(
                [
                    rng.permutation(parts[rng.integers(3)])[:point_count]
                    + np.multiply(cell, spacing)
                    for cell in cells
                ]
            )
        )
    return scans


def simulate_street(rng: Generator) -> list[ndarray]:
    """Return vehicle sweeps, a pole-mounted sweep and a merged map of a street."""
    street = streets.Street(rng, streets.CLASSES)
    solids = [solid for item in street.items for solid in item.solids] + street.background_solids
    for _ in range(rng.integers(25)):  # hedges, trees, fences and sheds
        base = (rng.uniform(-20, 70), rng.choice([-1, 1]) * rng.uniform(3, 25), 0)
        size = tuple(np.exp(rng.uniform(np.log((0.5, 0.2, 0.5)), np.log((20, 5, 10)))))
        solids.append(make_solid(Shape(int(rng.integers(4))), base, size, rng.normal(0, 0.3)))
    positions = rng.uniform((0, -2, 1.4), (40, 2, 2.6), (4, 3))
    positions[0, 2] = rng.uniform(0.5, 7)
    sweeps = [_capture_sweep(rng, solids, position) for position in positions]
    sweeps += [_capture_sweep(rng, solids, position, 0.72) for position in positions[1:]]
    for xyz in sweeps:  # foliage, and an uneven ground
        waves = np.sin(xyz[:, :2] @ rng.normal(0, 0.15, (2, 4)) + rng.uniform(0, 7, 4))
        xyz += (waves[:, :1] > rng.uniform(0, 1.5)) * rng.normal(0, 0.15, xyz.shape)
        xyz[:, 2] += waves[:, 1:].sum(1) * rng.uniform(0, 0.15)
    merged_map = np.concatenate([sweeps[index] + positions[index] for index in range(4)])
    return [xyz * rng.uniform(0.9, 1.4) for xyz in (*sweeps[1:], sweeps[0], merged_map)]


def simulate_terrain(rng: Generator) -> list[ndarray]:
    """Return aerial surveys of hills with buildings and trees, 30 m to 5 km wide."""
    scans = []
    for width in np.exp(rng.uniform(math.log(30), math.log(5000), 5)):
        xy = rng.uniform(0, width * np.array([1, rng.uniform(0.3, 1)]), (7000, 2))
        waves = np.sin(xy @ rng.normal(0, 5 / width, (2, 6)) + rng.uniform(0, 7, 6))
        ground = waves.sum(1) * width * 0.05 * rng.random() ** 3
        ground += xy @ rng.normal(0, 0.3 * rng.random() ** 2, 2)
        heights = rng.normal(0, 0.05, len(xy))
        for _ in range(rng.integers(3, 60)):
            half_size = rng.uniform(2, 8 + width / 25, 2)
            mask = (np.abs(xy - rng.uniform(0, width, 2)) < half_size).all(1)
            is_tree = rng.random() < 0.5
            heights[mask] = rng.uniform(3, 22) * (rng.random(mask.sum()) ** 0.5 if is_tree else 1)
        scans.append(np.c_[xy, ground + heights])
    return scans


SITE_PROBABILITIES: dict[Callable[[Generator], list[ndarray]], float] = {
    simulate_room: 0.44,
    simulate_objects: 0.03,
    simulate_hall: 0.13,
    simulate_warehouse: 0.1,
    simulate_tabletop: 0.04,
    simulate_workcell: 0.04,
    simulate_building: 0.08,
    simulate_street: 0.09,
    simulate_terrain: 0.05,
}


def simulate_site_scans(rng: Generator) -> list[ndarray]:
    """Return several [N, 3] scans of one site of a random kind."""
    kind_index = rng.choice(len(SITE_PROBABILITIES), p=list(SITE_PROBABILITIES.values()))
    return list(SITE_PROBABILITIES)[kind_index](rng)
