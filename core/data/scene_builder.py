"""Convert labelled scans to scenes, and validate the dataset's statistics."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from coteach3d.core.data.scenes import (
    Scene,
    SceneSet,
    build_class_infos,
    map_class_indices,
    memory_map_scenes,
)
from coteach3d.core.data.statistics import DatasetStatistics
from coteach3d.core.geometry.class_labels import NO_CLASS
from coteach3d.core.geometry.points_in_boxes import count_points_in_boxes
from coteach3d.core.io.labels.schema import to_upright_boxes
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_scan
from coteach3d.core.preprocessing.tiling import get_tile_size

if TYPE_CHECKING:
    from coteach3d.core.detectors.protocol import ClassInfo

MIN_SAMPLED_POINTS = 5  # median sampled points per box, below which a class gets a warning
# A training scan keeps max(EMPTY_TILES_PER_LABELLED_TILE * labelled, MIN_EMPTY_TILES) empty tiles.
EMPTY_TILES_PER_LABELLED_TILE = 2
MIN_EMPTY_TILES = 8


@dataclass(frozen=True, slots=True)
class DatasetSummary:
    """A dataset's statistics and warnings for the requested classes."""

    classes: tuple["ClassInfo", ...]
    warnings: list[str]


def _select_tile_boxes(
    tile: PreprocessedCloud, cloud: PreprocessedCloud, boxes: ndarray, tile_size: float
) -> tuple[ndarray, ndarray]:
    """Return the indices of `boxes` [M, 7] centred in `tile`, and those boxes in its frame."""
    offset = np.r_[tile.origin - cloud.origin, np.zeros(4)].astype(np.float32)
    indices = np.flatnonzero(np.abs(boxes[:, :2] - offset[:2]).max(1) < tile_size / 2)
    return indices, boxes[indices] - offset


class SceneBuilder:
    """Convert labelled scans to scenes, and accumulate the statistics for `build_summary`.

    With `training`, every class must have boxes, and boxes without points are dropped.
    Otherwise one class with boxes is sufficient, and every box is kept.
    """

    def __init__(
        self,
        class_names: Sequence[str],
        preprocessing: PreprocessingConfig,
        training: bool,
        warn_about_small_classes: bool = True,
    ) -> None:
        self._warn_about_small_classes = warn_about_small_classes
        self.class_names = class_names
        self.training = training
        self._preprocessing = preprocessing
        self._tile_size = get_tile_size(preprocessing)
        self._statistics = DatasetStatistics(class_names, training)
        self._facing_labels = set(range(len(class_names)))
        # One entry per non-empty box of a requested class:
        self._box_labels: list[int] = []
        self._box_sizes: list[list[float]] = []  # metres
        self._sampled_point_counts: list[int] = []

    def _count_sampled_points(self, cloud: PreprocessedCloud, boxes: ndarray) -> ndarray:
        """Return [M]: the maximum number of points in each of `boxes` in one network input."""
        max_points = self._preprocessing.points
        if not cloud.tiles:
            return count_points_in_boxes(cloud.points[:max_points], boxes)
        point_counts = np.zeros(len(boxes), np.int64)
        for tile in cloud.tiles:
            indices, tile_boxes = _select_tile_boxes(tile, cloud, boxes, self._tile_size)
            point_counts[indices] = np.maximum(
                point_counts[indices], count_points_in_boxes(tile.points[:max_points], tile_boxes)
            )
        return point_counts

    def build_scene(self, labelled_scan: LabelledScan) -> Scene:
        """Return one scene for all of `labelled_scan`, with the requested classes' boxes."""
        cloud = preprocess_scan(labelled_scan.scan.xyz, labelled_scan.frame, self._preprocessing)
        point_counts = self._statistics.add_scan(labelled_scan)
        upright_boxes, _ = to_upright_boxes(labelled_scan.boxes, labelled_scan.frame)
        labels = map_class_indices([box.label for box in labelled_scan.boxes], self.class_names)
        scene = Scene(labelled_scan.name, cloud, cloud.boxes_to_cloud_frame(upright_boxes), labels)
        if not labelled_scan.yaw_is_facing:
            self._facing_labels -= set(labels.tolist())
        requested_mask = labels != NO_CLASS
        training_scene = scene.filter_boxes(requested_mask & (point_counts > 0))
        self._box_labels += training_scene.labels.tolist()
        self._box_sizes += training_scene.boxes[:, 3:6].tolist()
        sampled_point_counts = self._count_sampled_points(cloud, training_scene.boxes)
        self._sampled_point_counts += sampled_point_counts.tolist()
        return training_scene if self.training else scene.filter_boxes(requested_mask)

    def _split_into_tiles(self, scene: Scene) -> list[Scene]:
        """Return the tiles of `scene` that have boxes, and a sample of the empty ones.

        A box belongs to each tile that contains its centre and at least one of its points.
        """
        labelled_tiles: list[Scene] = []
        empty_tiles: list[Scene] = []
        for tile_index, cloud in enumerate(scene.cloud.tiles):
            indices, boxes = _select_tile_boxes(cloud, scene.cloud, scene.boxes, self._tile_size)
            tile = Scene(f"{scene.name}#{tile_index}", cloud, boxes, scene.labels[indices])
            tile = replace(tile, tile_source=(scene.name, self._tile_size))
            tile = tile.filter_boxes(count_points_in_boxes(cloud.points, boxes) > 0)
            (labelled_tiles if len(tile.labels) else empty_tiles).append(tile)
        max_empty_count = max(EMPTY_TILES_PER_LABELLED_TILE * len(labelled_tiles), MIN_EMPTY_TILES)
        empty_indices = np.random.default_rng(0).permutation(len(empty_tiles))[:max_empty_count]
        return labelled_tiles + [empty_tiles[index] for index in empty_indices]

    def build_scenes(self, scans: Iterable[LabelledScan]) -> Iterator[Scene]:
        """Yield one scene per scan or, for a tiled training scan, one per tile."""
        for scene in map(self.build_scene, scans):
            if self.training and scene.cloud.tiles:
                yield from self._split_into_tiles(scene)
            else:
                yield scene

    def _get_small_class_warnings(self, labels: ndarray) -> list[str]:
        """Warn of each class that the model samples too sparsely. `labels` [M] is `_box_labels`."""
        point_counts = np.array(self._sampled_point_counts)
        return [
            f"class '{class_name}' is small for this model: the median box contains fewer than "
            f"{MIN_SAMPLED_POINTS} of the {self._preprocessing.points:,} sampled points. "
            "Crop the scans, or train a base model (POST /models, or `coteach3d train`), whose "
            "resolution is scaled to the class sizes"
            for label, class_name in enumerate(self.class_names)
            if label in labels and np.median(point_counts[labels == label]) < MIN_SAMPLED_POINTS
        ]

    def check_dataset(self) -> list[str]:
        """Raise the first error in the statistics of the added scans, or return their warnings."""
        for error in self._statistics.find_problems():
            raise error
        warnings = self._statistics.get_warnings()
        if self.training and self._warn_about_small_classes:
            warnings += self._get_small_class_warnings(np.array(self._box_labels))
        return warnings

    def build_summary(self) -> DatasetSummary:
        """Summarise the added scans. Raises the first error in the dataset's statistics."""
        warnings = self.check_dataset()
        labels = np.array(self._box_labels)
        sizes = np.array(self._box_sizes)
        classes = build_class_infos(self.class_names, labels, sizes, self._facing_labels)
        return DatasetSummary(tuple(classes), warnings)


def compute_class_infos(
    scans: Iterable[LabelledScan], class_names: Sequence[str], preprocessing: PreprocessingConfig
) -> tuple["ClassInfo", ...]:
    """Return the box statistics of `class_names` in `scans`, without keeping any scene."""
    builder = SceneBuilder(class_names, preprocessing, training=True)
    for labelled_scan in scans:
        builder.build_scene(labelled_scan)
    return builder.build_summary().classes


def load_scenes(
    scans: Iterable[LabelledScan],
    class_names: Sequence[str],
    preprocessing: PreprocessingConfig,
    training: bool = True,
    scratch_directory: Path | None = None,
) -> tuple[SceneSet, DatasetSummary]:
    """Build scenes with points memory-mapped in `scratch_directory` (default: the system's)."""
    builder = SceneBuilder(class_names, preprocessing, training)
    scenes = memory_map_scenes(builder.build_scenes(scans), scratch_directory)
    return SceneSet(class_names, scenes), builder.build_summary()
