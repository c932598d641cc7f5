"""Derive a base model's resolution, grouping radii and range from its dataset."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median

import numpy as np
from numpy import ndarray

from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.detectors.resolution import Resolution
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.model.factory import reset_classes
from coteach3d.core.model.model import Model
from coteach3d.core.preprocessing.tiling import MAX_UNTILED_EXTENT
from coteach3d.core.preprocessing.voxelize import compute_robust_bounds, voxelize_scan

# Metres: the range of object diagonals that the presets are designed for.
MIN_PRESET_DIAGONAL = 0.6
MAX_PRESET_DIAGONAL = 3.0
MAX_RESOLUTION_FACTOR = 2  # a factor of 2 costs four times the computation

# A sweep is a scan that is wider than a room and mostly empty, as from an outdoor LiDAR.
# A patch is one occupied voxel of a coarse grid.
MAX_MEASURED_SCANS = 16
SWEEP_REFERENCE_DIAGONAL = 1.0  # metres: the smallest object's diagonal at voxel_scale 1
MAX_VOXEL_SCALE = 3.0
PATCH_SIZE = 0.25  # metres, at voxel_scale 1
PRESET_PATCH_COUNT = 1024  # patches that a preset covers in one pass
MAX_SWEEP_OCCUPANCY = 0.3  # total patch area / scan width squared
RANGE_MARGIN_FACTOR = 1.25


def _round_to_quarter(value: float) -> float:
    """Round to a multiple of 0.25, so that ordinary furniture keeps the preset's scales."""
    return round(4 * value) / 4


def _compute_indoor_resolution(diagonals: Sequence[float]) -> Resolution:
    """Scale voxels to the smallest of the class `diagonals` (metres), and radii to the largest."""
    resolution_factor = _round_to_quarter(
        min(max(MIN_PRESET_DIAGONAL / min(diagonals), 1), MAX_RESOLUTION_FACTOR)
    )
    radius_scale = _round_to_quarter(max(max(diagonals) / MAX_PRESET_DIAGONAL, 1))
    return Resolution(1 / resolution_factor, resolution_factor**2, radius_scale)


def _sample_patch_points(labelled_scan: LabelledScan, voxel_scale: float) -> ndarray:
    """Return one point per patch, [P, 3] in metres."""
    voxel_mm = round(1000 * PATCH_SIZE * voxel_scale)
    return voxelize_scan(labelled_scan.scan.xyz, labelled_scan.frame, voxel_mm).points


def _measure_scan(labelled_scan: LabelledScan, voxel_scale: float) -> tuple[float, float, int]:
    """Return the scan's width in metres, its occupancy, and its patch count at `voxel_scale`."""
    patches = _sample_patch_points(labelled_scan, 1)
    width = max(float(np.ptp(compute_robust_bounds(patches), axis=0)[:2].max()), PATCH_SIZE)
    scaled_patches = (
        patches if voxel_scale == 1 else _sample_patch_points(labelled_scan, voxel_scale)
    )
    return width, len(patches) * (PATCH_SIZE / width) ** 2, len(scaled_patches)


def _compute_sweep_resolution(
    diagonals: Sequence[float], indoor_resolution: Resolution, scans: Iterable[LabelledScan]
) -> tuple[Resolution, float] | None:
    """Return the resolution and the extent of one pass in metres, or None for non-sweep `scans`."""
    voxel_scale = _round_to_quarter(
        min(max(min(diagonals) / SWEEP_REFERENCE_DIAGONAL, 1), MAX_VOXEL_SCALE)
    )
    measurements = [_measure_scan(scan, voxel_scale) for scan in islice(scans, MAX_MEASURED_SCANS)]
    if not measurements:
        return None
    widths, occupancies, patch_counts = zip(*measurements, strict=True)
    width = median(widths)
    radius_scale = indoor_resolution.radius_scale
    if width <= MAX_UNTILED_EXTENT * radius_scale or median(occupancies) > MAX_SWEEP_OCCUPANCY:
        return None
    required_factor = _round_to_quarter(max(median(patch_counts) / PRESET_PATCH_COUNT, 1) ** 0.5)
    resolution_factor = min(required_factor, MAX_RESOLUTION_FACTOR)
    if required_factor == resolution_factor:
        extent = RANGE_MARGIN_FACTOR * max(widths)
    else:
        extent = width * resolution_factor / required_factor
    return Resolution(voxel_scale, resolution_factor**2, max(radius_scale, voxel_scale)), extent


def configure_base_model(
    classes: Sequence[ClassInfo], initial_model: Model, scans: Iterable[LabelledScan] = ()
) -> Model:
    """Return `initial_model` without classes, scaled to `classes` and to the first `scans`."""
    diagonals = [class_info.diagonal for class_info in classes]
    indoor_resolution = _compute_indoor_resolution(diagonals)
    sweep_settings = _compute_sweep_resolution(diagonals, indoor_resolution, scans)
    resolution, extent = sweep_settings or (indoor_resolution, None)
    model = reset_classes(initial_model, resolution)
    extent = extent and float(round(max(extent, MAX_UNTILED_EXTENT * resolution.radius_scale)))
    # In a vehicle's sweep, the sensor's heading is that of the road, which the network can use.
    update = {"range": extent, "normalise_heading": not extent}
    return replace(model, preprocessing=model.preprocessing.model_copy(update=update))
