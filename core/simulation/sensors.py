"""Sensor models: the ray patterns and range noise of a depth camera and a Risley-prism LiDAR."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from numpy.random import Generator


@dataclass(frozen=True, slots=True)
class Sensor:
    height_range: tuple[float, float]  # metres above the floor
    # (rng, image_width) -> [..., 2] (left, up) intersections of the rays with the plane x = 1.
    # The ray count is proportional to image_width squared.
    make_ray_pattern: Callable[[Generator, int], ndarray]
    # (rng, [...] exact distances) -> [...] measured distances in metres; inf means no return.
    measure_distances: Callable[[Generator, ndarray], ndarray]


def _make_pixel_grid(rng: Generator, image_width: int) -> ndarray:
    """Return the [H, W, 2] ray pattern of a 4:3 pinhole camera with a random field of view."""
    half_width = math.tan(math.radians(rng.uniform(52, 80)) / 2)
    image_height = image_width * 3 // 4
    grid = np.meshgrid(np.linspace(-1, 1, image_width), np.linspace(-0.75, 0.75, image_height))
    return np.stack(grid, axis=-1) * half_width


def _sample_smooth_noise(rng: Generator, shape: tuple[int, ...]) -> ndarray:
    """Return spatially correlated noise of `shape` (H, W), with about unit variance."""
    row_basis, column_basis = (
        np.sin(np.linspace(0, 1, length)[:, None] * rng.uniform(2, 60, 8) + rng.uniform(0, 7, 8))
        for length in shape
    )
    return np.einsum("ik,jk->ij", row_basis, column_basis) / 1.5


def _add_depth_camera_noise(rng: Generator, distances: ndarray) -> ndarray:
    """Add edge blur, holes and range-dependent noise to `distances` [H, W] metres."""
    image = distances.copy()
    # A depth camera's hole filling blends object edges with the background.
    for image_view in [image, image.T] * int(rng.integers(3)):
        blend_mask = rng.random(image_view[1:].shape) < 0.45
        blended_depths = (image_view[1:] + image_view[:-1]) / 2
        image_view[1:] = np.where(blend_mask, blended_depths, image_view[1:])
    v, u = np.indices(image.shape) / image.shape[1]
    for hole_u, hole_v, radius in rng.uniform((0, 0, 0.01), (1, 0.75, 0.06), (rng.integers(5), 3)):
        image[np.hypot(u - hole_u, v - hole_v) < radius] = np.inf
    noise_std = 0.002 + 0.001 * np.minimum(distances, 10) ** 2
    white_noise = rng.normal(size=image.shape)
    smooth_noise = _sample_smooth_noise(rng, image.shape)
    noise = rng.uniform(0.2, 1.3) * white_noise + rng.uniform(0, 1.5) * smooth_noise
    return image + noise_std * noise


def _make_rosette_pattern(rng: Generator, image_width: int) -> ndarray:
    """Return the [R, 2] ray pattern of two counter-rotating prisms, densest at the centre."""
    angles = np.arange(2 * image_width * image_width) * 0.093 + rng.uniform(0, 1000)
    deflections = 0.35 * (np.exp(1j * angles) + np.exp(-0.6371j * angles))
    return np.stack([deflections.real, deflections.imag], axis=-1)


def _add_lidar_noise(rng: Generator, distances: ndarray) -> ndarray:
    """Add 6 mm of Gaussian noise to `distances` [R] metres, and drop 5% of the returns."""
    measured_distances = distances + rng.normal(0, 0.006, distances.shape)
    return np.where(rng.random(distances.shape) < 0.05, np.inf, measured_distances)


SENSORS = {
    "depth": Sensor((0.9, 1.7), _make_pixel_grid, _add_depth_camera_noise),
    "lidar": Sensor((1.6, 2.2), _make_rosette_pattern, _add_lidar_noise),
}
