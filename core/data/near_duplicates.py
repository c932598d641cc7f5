"""Near-duplicate detection: scenes with a similar point layout and an unmoved object."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from coteach3d.core.data.scenes import Scene

RADIAL_BIN_COUNT = 6
HEIGHT_BIN_COUNT = 5
HARMONIC_COUNT = 6
# Signatures of two rooms differ by about 0.25, and those of two samples of one room by 0.07.
MAX_SIGNATURE_DISTANCE = 0.14
MAX_CENTER_DISTANCE = 0.25  # metres between box centres, in the scans' original coordinates
# Metres, in a box's distance from the centroid. This matches rotated or translated copies.
MAX_RADIUS_DIFFERENCE = 0.05


def _compute_soft_bins(values: ndarray, bin_count: int) -> ndarray:
    """Interpolate `values` [N] in 0..1 between the two nearest bins; return [N, bin_count]."""
    return (1 - np.abs(values.clip(0, 1)[:, None] * (bin_count - 1) - np.arange(bin_count))).clip(0)


def _compute_signature(points: ndarray) -> ndarray:
    """Return a unit-length, yaw-invariant descriptor of centred `points` [N, 3]."""
    x, y, z = points.T
    radius = np.hypot(x, y)
    mean_radius = max(radius.mean(), 1e-3)
    radial_weights = _compute_soft_bins(radius / (2.2 * mean_radius), RADIAL_BIN_COUNT)
    height_weights = _compute_soft_bins(z / (2 * mean_radius) + 0.5, HEIGHT_BIN_COUNT)
    # A rotation about z changes only the phase of each cell's circular harmonics.
    harmonics = np.exp(1j * np.arctan2(y, x)[:, None] * np.arange(HARMONIC_COUNT))
    cell_weights = (radial_weights[:, :, None] * height_weights[:, None]).reshape(len(x), -1)
    spectrum = np.sqrt(np.abs(cell_weights.T @ harmonics)).ravel()
    return (spectrum / np.linalg.norm(spectrum)).astype(np.float32)


class NearDuplicateIndex:
    """Compares boxes as well as signatures, since all scans of a fixed sensor have one layout."""

    def __init__(self, scenes: Sequence[Scene]) -> None:
        signatures = []
        box_descriptors = []  # rows of scene index, label, radius, height, x, y, z
        for scene_index, scene in enumerate(scenes):
            points = scene.cloud.points[:4096].astype(np.float64)
            centers = scene.boxes[:, :3]
            signatures.append(_compute_signature(points - points.mean(0)))
            radii = np.linalg.norm(centers - points.mean(0), axis=1)
            box_descriptors.append(
                np.c_[
                    np.full(len(radii), scene_index),
                    scene.labels,
                    radii,
                    scene.boxes[:, 5],
                    scene.cloud.points_to_canonical(centers),
                ]
            )
        self._signatures = np.stack(signatures)
        self._box_descriptors = np.concatenate(box_descriptors)
        self._box_scene_indices = self._box_descriptors[:, 0].astype(int)
        self._empty_mask = np.array([not len(scene.labels) for scene in scenes])
        self._tile_sources = [scene.tile_source for scene in scenes]
        self._tile_centers = np.array([scene.cloud.origin[:2] for scene in scenes])

    def _find_overlapping_tiles(self, scene_index: int) -> ndarray:
        """Return a [scenes] mask of the same scan's tiles that overlap scene `scene_index`."""
        if not (tile_source := self._tile_sources[scene_index]):
            return np.zeros(len(self._tile_sources), bool)
        _, tile_size = tile_source
        distances = np.abs(self._tile_centers - self._tile_centers[scene_index]).max(1)
        same_scan_mask = [source == tile_source for source in self._tile_sources]
        return (distances < 0.99 * tile_size) & same_scan_mask

    def find_duplicates(self, scene_index: int) -> ndarray:
        """Return a [scenes] mask of scene `scene_index` and its near-duplicates."""
        same_object_mask = self._empty_mask & self._empty_mask[scene_index]
        for descriptor in self._box_descriptors[self._box_scene_indices == scene_index]:
            deltas = np.abs(self._box_descriptors - descriptor).T
            _, label_delta, radius_delta, height_delta, *center_delta = deltas
            unmoved_mask = (np.linalg.norm(center_delta, axis=0) < MAX_CENTER_DISTANCE) | (
                (radius_delta < MAX_RADIUS_DIFFERENCE) & (height_delta < 1e-3)
            )
            same_object_mask[self._box_scene_indices[(label_delta == 0) & unmoved_mask]] = True
        distances = np.linalg.norm(self._signatures - self._signatures[scene_index], axis=1)
        same_layout_mask = distances < MAX_SIGNATURE_DISTANCE
        return self._find_overlapping_tiles(scene_index) | (same_object_mask & same_layout_mask)
