"""Faults of real scans, applied to a clean depth frame: metres, z up, the sensor at the origin."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from numpy.random import Generator
from scipy.spatial.transform import Rotation


class PerturbedScan(NamedTuple):
    xyz: ndarray  # [N, 3]
    clean_from_scan: ndarray = np.eye(3)  # [3, 3] rotation and scaling
    # Maps [M, 3] box centres, after `clean_from_scan`, to their [M] heights above the clean ones.
    get_height_offset: Callable[[ndarray], ndarray] = lambda centers: np.zeros(len(centers))


Perturbation = Callable[[ndarray, Generator], PerturbedScan]


def _get_floor_height(xyz: ndarray) -> float:
    return float(np.quantile(xyz[:, 2], 0.01))


def _choose_points(xyz: ndarray, rng: Generator, fraction: float) -> ndarray:
    return xyz[rng.choice(len(xyz), int(fraction * len(xyz)), replace=False)]


def _add_mirror_images(xyz: ndarray, points: ndarray) -> PerturbedScan:
    return PerturbedScan(np.r_[xyz, points * [1, 1, -1] + [0, 0, 2 * _get_floor_height(xyz)]])


def add_scattered_reflections(xyz: ndarray, rng: Generator) -> PerturbedScan:
    return _add_mirror_images(xyz, _choose_points(xyz, rng, 0.014))


def add_reflected_patch(xyz: ndarray, rng: Generator) -> PerturbedScan:
    raised_points = xyz[xyz[:, 2] > _get_floor_height(xyz) + 0.2]
    distances = np.linalg.norm((raised_points - rng.choice(raised_points))[:, :2], axis=1)
    return _add_mirror_images(xyz, raised_points[distances.argsort()[: int(0.014 * len(xyz))]])


def add_flying_pixels(xyz: ndarray, rng: Generator) -> PerturbedScan:
    range_scales = np.where(rng.random(len(xyz)) < 0.01, rng.uniform(0.5, 1.8, len(xyz)), 1)
    return PerturbedScan(xyz * range_scales[:, None])


def add_distant_outliers(xyz: ndarray, rng: Generator) -> PerturbedScan:
    offsets = rng.standard_cauchy((len(xyz) // 100, 3)) * 2
    return PerturbedScan(np.r_[xyz, xyz.mean(0) + offsets])


def add_multipath(xyz: ndarray, rng: Generator) -> PerturbedScan:
    """Lengthen the rays of a tenth of the floor's points."""
    multipath_mask = (xyz[:, 2] < _get_floor_height(xyz) + 0.15) & (rng.random(len(xyz)) < 0.1)
    return PerturbedScan(xyz * (1 + multipath_mask * rng.exponential(0.4, len(xyz)))[:, None])


def add_floaters(xyz: ndarray, rng: Generator) -> PerturbedScan:
    centers = _choose_points(xyz, rng, 0.0005) + rng.normal(0, 1.2, (int(0.0005 * len(xyz)), 3))
    clusters = centers[:, None] + rng.normal(0, 0.05, (len(centers), 25, 3))
    return PerturbedScan(np.r_[xyz, clusters.reshape(-1, 3)])


def add_misregistered_copy(xyz: ndarray, rng: Generator) -> PerturbedScan:
    return PerturbedScan(np.r_[xyz, _choose_points(xyz, rng, 0.03) + np.array([0.3, 0.2, -0.6])])


def add_sensor_noise(xyz: ndarray, rng: Generator) -> PerturbedScan:
    return PerturbedScan(xyz + rng.normal(0, 0.002, xyz.shape))


def transform_scan(
    xyz: ndarray, rng: Generator, axes: str = "x", degrees: object = 0, metres_per_unit: float = 1
) -> PerturbedScan:
    """Rotate by the extrinsic Euler angles `degrees` about `axes`, and change the unit."""
    rotation = Rotation.from_euler(axes, degrees, degrees=True).as_matrix()
    return PerturbedScan(xyz @ rotation.T / metres_per_unit, rotation.T * metres_per_unit)


def apply_random_yaw(xyz: ndarray, rng: Generator) -> PerturbedScan:
    return transform_scan(xyz, rng, "z", rng.uniform(0, 360))


def tilt_randomly(xyz: ndarray, rng: Generator) -> PerturbedScan:
    """Tilt by 3° to 40° in any direction."""
    return transform_scan(xyz, rng, "zxz", rng.uniform((0, 3, 0), (360, 40, 360)))


def raise_ground(xyz: ndarray, rng: Generator, start_quantile: float) -> PerturbedScan:
    """Raise the points on a slope of 13°, from `start_quantile` of their distance ahead."""
    start = np.quantile(xyz[:, 1], start_quantile)

    def get_height_offset(points: ndarray) -> ndarray:
        return (points[:, 1] - start).clip(0) * np.tan(np.radians(13))

    return PerturbedScan(
        xyz + np.outer(get_height_offset(xyz), (0, 0, 1)), get_height_offset=get_height_offset
    )


def remove_floor(xyz: ndarray, rng: Generator) -> PerturbedScan:
    return PerturbedScan(xyz[xyz[:, 2] > _get_floor_height(xyz) + 0.4])


PERTURBATIONS: dict[str, Perturbation] = {
    "clean": lambda xyz, rng: PerturbedScan(xyz),
    "reflections": add_scattered_reflections,
    "reflected-patch": add_reflected_patch,
    "flying-pixels": add_flying_pixels,
    "multipath": add_multipath,
    "pitch-8": partial(transform_scan, degrees=8),
    "pitch-27": partial(transform_scan, degrees=27),
    "slope": partial(raise_ground, start_quantile=0),
    "ramp": partial(raise_ground, start_quantile=0.3),
    "no-floor": remove_floor,
    "mm": partial(transform_scan, metres_per_unit=0.001),
    "cm": partial(transform_scan, metres_per_unit=0.01),
    "in": partial(transform_scan, metres_per_unit=0.0254),
    "ft": partial(transform_scan, metres_per_unit=0.3048),
    "y-up": partial(transform_scan, degrees=-90),
    "turn": apply_random_yaw,
    "noise": add_sensor_noise,
    # Nothing was tuned on the rest.
    "distant-outliers": add_distant_outliers,
    "floaters": add_floaters,
    "misregistered-copy": add_misregistered_copy,
    "roll-17": partial(transform_scan, axes="y", degrees=17),
    "random-tilt": tilt_randomly,
    "optical-mm": partial(transform_scan, degrees=105, metres_per_unit=0.001),
}
