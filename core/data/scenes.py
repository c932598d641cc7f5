"""Scenes (preprocessed clouds with boxes), scene sets, and memory mapping for large datasets."""

import tempfile
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, repeat
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.class_labels import NO_CLASS
from coteach3d.core.io.labels.schema import get_class_key
from coteach3d.core.preprocessing.clouds import PreprocessedCloud

if TYPE_CHECKING:
    from coteach3d.core.detectors.protocol import ClassInfo


@dataclass(frozen=True, slots=True)
class Scene:
    name: str
    cloud: PreprocessedCloud
    boxes: ndarray  # [M, 7] float32, metres and radians in the cloud's frame
    labels: ndarray  # [M] int64
    tile_source: tuple[str, float] | None = None  # for a tile: (scan name, tile size in metres)
    # [V, 14], in a 2D check set. `boxes` is then [M, 5]: xyxy in pixels, and the view index.
    cameras: ndarray | None = None

    def filter_boxes(self, selection: ndarray) -> "Scene":
        """Return a copy with the boxes in `selection`, a mask or an index array."""
        return replace(self, boxes=self.boxes[selection], labels=self.labels[selection])


def map_class_indices(source_names: Sequence[str], target_names: Sequence[str]) -> ndarray:
    """Return the index of each of `source_names` in `target_names`, or NO_CLASS if absent."""
    index_by_key = {get_class_key(name): index for index, name in enumerate(target_names)}
    indices = [index_by_key.get(get_class_key(name), NO_CLASS) for name in source_names]
    return np.array(indices, np.int64)


def build_class_infos(
    class_names: Sequence[str], labels: ndarray, sizes: ndarray, facing_labels: Container[int] = ()
) -> list["ClassInfo"]:
    """Summarise, per class, the boxes with `sizes` [M, 3] in metres and `labels` [M].

    Labels index `class_names`. The yaw of the classes in `facing_labels` is a facing direction.
    """
    from coteach3d.core.detectors.protocol import ClassInfo  # it imports torch

    return [
        ClassInfo.from_sizes(class_name, sizes[labels == label].tolist(), label in facing_labels)
        for label, class_name in enumerate(class_names)
    ]


@dataclass(frozen=True, slots=True)
class SceneSet:
    """Scenes that are fully labelled for `class_names`, which the box labels index.

    Objects of other classes may be present without boxes.
    """

    class_names: Sequence[str]
    scenes: Sequence[Scene]

    def relabel_scenes(self, class_names: Sequence[str]) -> list[Scene]:
        """Return the scenes with labels that index `class_names`, without other classes' boxes."""
        class_indices = map_class_indices(self.class_names, class_names)
        scenes = (replace(scene, labels=class_indices[scene.labels]) for scene in self.scenes)
        return [scene.filter_boxes(scene.labels != NO_CLASS) for scene in scenes]

    def count_boxes_per_class(self) -> dict[str, int]:
        box_counts = Counter(label for scene in self.scenes for label in scene.labels.tolist())
        return {class_name: box_counts[label] for label, class_name in enumerate(self.class_names)}

    def compute_class_infos(self) -> list["ClassInfo"]:
        labels = np.concatenate([scene.labels for scene in self.scenes])
        sizes = np.concatenate([scene.boxes[:, 3:6] for scene in self.scenes])
        return build_class_infos(self.class_names, labels, sizes)

    def sample_per_class(self, scenes_per_class: int = 20) -> "SceneSet":
        """Return the union of the first `scenes_per_class` scenes that contain each class."""
        scene_counts = np.zeros(len(self.class_names), int)
        selected_scenes = []
        for scene in self.scenes:
            if (scene_counts[scene.labels] < scenes_per_class).any():
                scene_counts[scene.labels] += 1
                selected_scenes.append(scene)
        return SceneSet(self.class_names, selected_scenes)

    def select_classes(self, class_names: Sequence[str]) -> "SceneSet":
        """Return the same scenes, labelled for `class_names` only."""
        return SceneSet(class_names, self.relabel_scenes(class_names))


def _replace_points(scene: Scene, point_arrays: Iterator[ndarray]) -> Scene:
    """Consume one of `point_arrays` for the scene's cloud, then one for each tile."""
    cloud = replace(scene.cloud, points=next(point_arrays))
    tiles = tuple(replace(tile, points=next(point_arrays)) for tile in cloud.tiles)
    return replace(scene, cloud=replace(cloud, tiles=tiles))


def memory_map_scenes(scenes: Iterable[Scene], directory: Path | None = None) -> list[Scene]:
    """Move the points of `scenes` to a memory-mapped temporary file in `directory`.

    The file is released when the returned scenes are garbage-collected.
    """
    empty_points = np.empty((0, 3), np.float32)
    stripped_scenes = []
    offsets = [0]
    with tempfile.TemporaryFile(dir=directory) as file:
        for scene in scenes:
            for cloud in (scene.cloud, *scene.cloud.tiles):
                file.write(cloud.points.data)
                offsets.append(offsets[-1] + len(cloud.points))
            stripped_scenes.append(_replace_points(scene, repeat(empty_points)))
        if not stripped_scenes:
            return []
        file.flush()
        points = np.asarray(np.memmap(file, np.float32, "r+", shape=(offsets[-1], 3)))
    point_arrays = (points[start:end] for start, end in pairwise(offsets))
    return [_replace_points(scene, point_arrays) for scene in stripped_scenes]
