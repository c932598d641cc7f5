"""The check set file format: a scene set as one safetensors file."""

from typing import Literal

import numpy as np
import safetensors.numpy
from pydantic import BaseModel

from coteach3d.core.data.scenes import Scene, SceneSet
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.preprocessing.clouds import PreprocessedCloud


class _Manifest(BaseModel):
    format: Literal[1] = 1
    classes: list[str]
    scans: list[str]


def dump_scenes(scene_set: SceneSet, max_points: int) -> bytes:
    """Serialise `scene_set` with the first `max_points` of each cloud, and without its origin."""
    manifest = _Manifest(
        classes=list(scene_set.class_names), scans=[scene.name for scene in scene_set.scenes]
    )
    arrays = {"index": np.frombuffer(manifest.model_dump_json().encode(), np.uint8)}
    for scene_index, scene in enumerate(scene_set.scenes):
        cloud = scene.cloud
        fields = {"points": cloud.points[:max_points], "rows": scene.boxes, "labels": scene.labels}
        if scene.cameras is not None:
            fields["cameras"] = scene.cameras
        if cloud.tiles:
            fields["tile_origins"] = np.array([tile.origin - cloud.origin for tile in cloud.tiles])
        for tile_index, tile in enumerate(cloud.tiles):
            fields[f"tile.{tile_index}"] = tile.points[:max_points]
        for field_name, array in fields.items():
            arrays[f"{scene_index}.{field_name}"] = np.ascontiguousarray(array)
    return safetensors.numpy.save(arrays)


def _load_cloud(arrays: dict[str, np.ndarray], scene_index: int) -> PreprocessedCloud:
    tiles = tuple(
        PreprocessedCloud(arrays[f"{scene_index}.tile.{tile_index}"], origin, Frame())
        for tile_index, origin in enumerate(arrays.get(f"{scene_index}.tile_origins", ()))
    )
    return PreprocessedCloud(arrays[f"{scene_index}.points"], np.zeros(3), Frame(), tiles)


def load_scene_file(data: bytes) -> SceneSet:
    arrays = safetensors.numpy.load(data)
    manifest = _Manifest.model_validate_json(arrays["index"].tobytes())
    scenes = [
        Scene(
            scan_name,
            _load_cloud(arrays, scene_index),
            arrays[f"{scene_index}.rows"],
            arrays[f"{scene_index}.labels"],
            cameras=arrays.get(f"{scene_index}.cameras"),
        )
        for scene_index, scan_name in enumerate(manifest.scans)
    ]
    return SceneSet(manifest.classes, scenes)
