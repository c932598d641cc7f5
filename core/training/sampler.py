"""Batch sampling as a pure function of the seed and the step, so that resuming is exact.

Shape letters: B scans, N points, M boxes, C classes, S point samples per scan.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from coteach3d.core.data.scenes import Scene, SceneSet, map_class_indices
from coteach3d.core.geometry.augmentation import AugmentationTransform
from coteach3d.core.geometry.boxes import Boxes, LabelledBoxes
from coteach3d.core.geometry.class_labels import NO_CLASS
from coteach3d.core.ops.cuda_graphs import allocate_pinned
from coteach3d.core.training.config import TrainingConfig

MAX_SCENE_REPEATS = 4  # per epoch, for a scene that contains a rare class

# The column layout of `sample_metadata`, [B, 6 + C].
MIRROR_COLUMN = 0
ANGLE_COLUMN = 1  # radians
SCALE_COLUMNS = slice(2, 5)  # x, y, z
BACKGROUND_WEIGHT_COLUMN = 5
UNLABELLED_CLASS_COLUMNS = slice(6, None)


@dataclass(frozen=True, slots=True)
class Batch:
    student_points: Tensor  # [B, N, 3] metres, augmented
    teacher_points: Tensor  # [B, N, 3] metres, not augmented; a different sample if S is 2
    gt_boxes: LabelledBoxes  # [B, M] not augmented
    background_weight: Tensor  # [B], from `DataSource`
    unlabelled_class_mask: Tensor  # [B, C] bool: the classes whose objects have no boxes
    augmentation: AugmentationTransform

    @classmethod
    def from_tensors(cls, points: Tensor, boxes: Tensor, sample_metadata: Tensor) -> "Batch":
        """Build a batch from the output of `Sampler.sample_batch`, on the tensors' device."""
        augmentation = AugmentationTransform(
            sample_metadata[:, MIRROR_COLUMN] > 0,
            sample_metadata[:, ANGLE_COLUMN],
            sample_metadata[:, SCALE_COLUMNS],
        )
        return cls(
            student_points=augmentation.transform_points(points[0]),
            teacher_points=points[-1],
            gt_boxes=LabelledBoxes(Boxes.unpack(boxes), boxes[..., 7].long()),
            background_weight=sample_metadata[:, BACKGROUND_WEIGHT_COLUMN],
            unlabelled_class_mask=sample_metadata[:, UNLABELLED_CLASS_COLUMNS] > 0,
            augmentation=augmentation,
        )

    def augment_boxes(self, labelled_boxes: LabelledBoxes) -> LabelledBoxes:
        boxes = self.augmentation.transform_boxes(labelled_boxes.boxes)
        return LabelledBoxes(boxes, labelled_boxes.label)


def _compute_repeat_factors(scenes: Sequence[Scene], balance: float) -> ndarray:
    """Return each scene's repeats per epoch: its rarest class's inverse frequency ** `balance`."""
    scene_counts = np.bincount(np.concatenate([np.unique(scene.labels) for scene in scenes]))
    class_factors = (scene_counts.max(initial=1) / scene_counts.clip(1)) ** balance
    scene_factors = [class_factors[scene.labels].max(initial=1) for scene in scenes]
    return np.rint(scene_factors).clip(1, MAX_SCENE_REPEATS).astype(np.int64)


class _ShuffledIndexStream:
    """An infinite sequence of scene indices, reshuffled every epoch."""

    def __init__(self, scene_indices: ndarray, seed: Sequence[int]) -> None:
        self._epoch_length = len(scene_indices)
        self._get_permutation = lru_cache(2)(
            lambda epoch: np.random.default_rng([*seed, epoch]).permutation(scene_indices)
        )

    def get_indices(self, step: int, index_count: int) -> list[int]:
        """Return the indices for `step`, given that every step consumes `index_count` indices."""
        positions = (
            divmod(position, self._epoch_length)
            for position in range(step * index_count, (step + 1) * index_count)
        )
        return [self._get_permutation(epoch)[offset] for epoch, offset in positions]


@dataclass(frozen=True, slots=True)
class DataSource:
    """Scene sets that fill a fraction of each batch."""

    scene_sets: Sequence[SceneSet]
    batch_fraction: float
    background_weight: float  # loss weight outside the boxes; 0 if a target class may be there


class Sampler:
    def __init__(
        self,
        sources: Sequence[DataSource],
        class_names: Sequence[str],
        config: TrainingConfig,
        sample_shape: tuple[int, int],
        device: torch.device,
    ) -> None:
        """`sources[0]` is the training set, and fills the rest of a batch: at least one scan.

        `class_names` are the network's classes, and `sample_shape` is (S, N).
        """
        self._config = config
        self._sample_shape = sample_shape
        self._device = device
        self._entries: list[tuple[Scene, ndarray]] = []  # (scene, its set's metadata columns)
        self._streams: list[tuple[_ShuffledIndexStream, int]] = []  # (stream, scans per batch)
        remaining_count = config.batch_size
        for source_index, source in reversed(list(enumerate(sources))):
            start_index = len(self._entries)
            for scene_set in source.scene_sets:
                set_metadata = np.r_[
                    source.background_weight,
                    map_class_indices(class_names, scene_set.class_names) == NO_CLASS,
                ]
                scenes = scene_set.relabel_scenes(class_names)
                self._entries += [(scene, set_metadata) for scene in scenes]
            scene_indices = np.arange(start_index, len(self._entries))
            if source_index == 0:
                scan_count = remaining_count
                scenes = [scene for scene, _ in self._entries[start_index:]]
                repeat_factors = _compute_repeat_factors(scenes, config.balance)
                scene_indices = scene_indices.repeat(repeat_factors)
            else:
                requested_count = round(source.batch_fraction * config.batch_size)
                scan_count = min(requested_count, remaining_count - 1)
            if scan_count and len(scene_indices):
                stream = _ShuffledIndexStream(scene_indices, [config.seed, 0, source_index])
                self._streams.insert(0, (stream, scan_count))
                remaining_count -= scan_count
        self._max_box_count = max(1, *(len(scene.labels) for scene, _ in self._entries))

    def _sample_augmentations(self, rng: np.random.Generator, sample_metadata: ndarray) -> None:
        """Write random mirror, angle and scale columns into `sample_metadata`."""
        limits = self._config.augmentation
        mirror, angle, scale, stretch = rng.uniform(-1, 1, (4, len(sample_metadata)))
        sample_metadata[:, MIRROR_COLUMN] = (mirror > 0) & limits.mirror
        sample_metadata[:, ANGLE_COLUMN] = angle * math.radians(limits.rotation_degrees)
        axis_scales = sample_metadata[:, SCALE_COLUMNS]
        axis_scales[:] = 1 + scale[:, None] * limits.scale
        axis_scales[:, 2] *= 1 + stretch * limits.stretch

    def _select_entries(self, step: int) -> list[tuple[Scene, ndarray]]:
        return [
            self._entries[index]
            for stream, scan_count in self._streams
            for index in stream.get_indices(step, scan_count)
        ]

    def get_train_scene_names(self, step: int) -> list[str]:
        """Return the names of the training set's scenes at `step`, which start the batch."""
        _, scan_count = self._streams[0]
        return [scene.name for scene, _ in self._select_entries(step)[:scan_count]]

    def sample_batch(self, step: int, shard: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Return `shard` of the batch at `step`, as fixed-shape host tensors.

        They are points [S, B, N, 3], boxes with labels [B, M, 8] and sample metadata [B, 6 + C].
        """
        rng = np.random.default_rng([self._config.seed, 1, step])
        batch_size = self._config.batch_size
        sample_count, point_count = self._sample_shape
        entries = self._select_entries(step)
        metadata_width = BACKGROUND_WEIGHT_COLUMN + len(entries[0][1])
        tensors = (
            allocate_pinned(self._device, sample_count, batch_size, point_count, 3),
            allocate_pinned(self._device, batch_size, self._max_box_count, 8),
            allocate_pinned(self._device, batch_size, metadata_width),
        )
        points, boxes, sample_metadata = (tensor.numpy() for tensor in tensors)
        boxes[:] = (*[1] * 7, NO_CLASS)
        start_fractions = rng.random((batch_size, sample_count)).tolist()
        for index, (scene, set_metadata) in enumerate(entries):
            sample_metadata[index, BACKGROUND_WEIGHT_COLUMN:] = set_metadata
            for sample, fraction in zip(points[:, index], start_fractions[index], strict=True):
                scene.cloud.sample_points_into(sample, int(fraction * len(scene.cloud.points)))
            boxes[index, : len(scene.labels), :7] = scene.boxes
            boxes[index, : len(scene.labels), 7] = scene.labels
        self._sample_augmentations(rng, sample_metadata)
        return tensors[0][:, shard], tensors[1][shard], tensors[2][shard]
