"""The hold-out split of a dataset into a training set and a check set."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy import ndarray

from coteach3d.core.data.near_duplicates import NearDuplicateIndex
from coteach3d.core.data.scenes import Scene, SceneSet, map_class_indices

TARGET_BOXES_PER_CLASS = 4  # in the check set, capped at a quarter of the class's boxes
MIN_TRAIN_FRACTION = 0.6  # of each class's boxes; waived to give a class its first check box


@dataclass(frozen=True, slots=True)
class HoldOutSplit:
    train_set: SceneSet
    check_set: SceneSet
    excluded_scan_names: list[str]  # the check scans and their near-duplicates


class _HoldOutSelector:
    def __init__(self, scene_set: SceneSet, evaluated_classes: Sequence[str]) -> None:
        scenes = scene_set.scenes
        class_count = len(scene_set.class_names)
        # [scenes, classes]
        self._box_counts = np.stack(
            [np.bincount(scene.labels, minlength=class_count) for scene in scenes]
        )
        self._class_totals = self._box_counts.sum(0)
        class_indices = map_class_indices(evaluated_classes, scene_set.class_names)
        self.evaluated_box_counts = self._box_counts[:, class_indices]
        self._duplicate_index = NearDuplicateIndex(scenes)
        self.check_mask = np.zeros(len(scenes), bool)
        self.excluded_mask = np.zeros(len(scenes), bool)

    def hold_out_scenes(self, scene_indices: ndarray, min_train_fraction: float) -> Iterator[None]:
        """Hold out `scene_indices` in order, yielding before each so that the caller can stop.

        Skips a scene if training would keep under `min_train_fraction` of a class's boxes.
        """
        visited_mask = self.excluded_mask.copy()
        min_train_counts = np.maximum(1, min_train_fraction * self._class_totals)
        for scene_index in scene_indices:
            if not visited_mask[scene_index]:
                yield
                duplicate_mask = self._duplicate_index.find_duplicates(scene_index)
                visited_mask |= duplicate_mask
                excluded_counts = self._box_counts[self.excluded_mask | duplicate_mask].sum(0)
                affected_mask = excluded_counts > self._box_counts[self.excluded_mask].sum(0)
                if (self._class_totals - excluded_counts >= min_train_counts)[affected_mask].all():
                    self.check_mask[scene_index] = True
                    self.excluded_mask |= duplicate_mask


def split_scenes(scene_set: SceneSet, evaluated_classes: Sequence[str], seed: int) -> HoldOutSplit:
    """Hold out about min(n / 4, 1.6 √n) of n scenes, covering each of `evaluated_classes`.

    A class that occurs in only one scan, or in near-duplicates of one, stays in the training set.
    """
    scenes = scene_set.scenes
    selector = _HoldOutSelector(scene_set, evaluated_classes)
    box_counts = selector.evaluated_box_counts
    class_totals = box_counts.sum(0)
    shuffled_indices = np.random.default_rng([seed, 3]).permutation(len(scenes))
    for target_counts, min_train_fraction in (
        (np.minimum(class_totals // 4, TARGET_BOXES_PER_CLASS), MIN_TRAIN_FRACTION),
        (class_totals.clip(0, 1), 0),
    ):
        for label in np.argsort(class_totals, kind="stable"):
            candidate_indices = shuffled_indices[box_counts[shuffled_indices, label] > 0]
            for _ in selector.hold_out_scenes(candidate_indices, min_train_fraction):
                if box_counts[selector.check_mask, label].sum() >= target_counts[label]:
                    break
    for _ in (
        selector.hold_out_scenes(shuffled_indices, MIN_TRAIN_FRACTION) if evaluated_classes else ()
    ):
        is_check_set_full = selector.check_mask.sum() + 1 > 1.6 * math.sqrt(len(scenes))
        if is_check_set_full or selector.excluded_mask.sum() + 1 > len(scenes) / 4:
            break

    def select_scenes(mask: ndarray) -> list[Scene]:
        return list(compress(scenes, mask))

    return HoldOutSplit(
        SceneSet(scene_set.class_names, select_scenes(~selector.excluded_mask)),
        SceneSet(scene_set.class_names, select_scenes(selector.check_mask)),
        [scene.name for scene in select_scenes(selector.excluded_mask)],
    )
