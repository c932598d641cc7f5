"""Merging of per-tile detections into one box per object.

The box and scores of an object are a weighted mean over the tiles that contain it. A tile's weight
decreases with the object's distance from its centre. A tile with no detection there contributes a
score of 0.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from numpy import ndarray

from coteach3d.core import ops
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.inference.postprocessing import NMS_IOU, average_boxes
from coteach3d.core.preprocessing import tiling
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig

SAME_OBJECT_IOU = 0.5  # boxes above this IoU are merged even if their classes differ
MAX_OVERLAPPING_TILES = 4  # maximum number of tiles that contain one point
MAX_FLOOR_DIFFERENCE = 0.35  # between the tiles of one storey, relative to the tile size


@dataclass(frozen=True, slots=True)
class RawDetections:
    """The detections of one cloud, in that cloud's frame, in metres."""

    boxes: ndarray  # [M, 7] centre, size, yaw
    scores: ndarray  # [M, C] for each class


def _compute_tile_weight(offsets: ndarray, tile_size: float) -> ndarray:
    """Map `offsets` [..., 2] from a tile's centre, in metres, to 1 there and 0 at its edge."""
    return (1 - 2 * np.abs(offsets) / tile_size).clip(0).prod(-1)


def _array_to_boxes(boxes: ndarray) -> Boxes:
    return Boxes.unpack(torch.from_numpy(boxes)[None])


def _iterate_grid_cells(centers: ndarray, cell_size: float) -> Iterator[tuple[ndarray, ndarray]]:
    """Yield the indices of the `centers` in each grid cell, and those in its 3x3 neighbourhood."""
    x, y = (np.floor(centers[:, axis] / cell_size).astype(np.int64) for axis in range(2))
    order = np.argsort((x << 32) + y, kind="stable")
    starts = np.r_[0, 1 + np.flatnonzero(np.diff(x[order]) | np.diff(y[order]))]
    keys = zip(x[order[starts]].tolist(), y[order[starts]].tolist(), strict=True)
    cells = dict(zip(keys, np.split(order, starts[1:]), strict=True))
    for (x, y), cell_indices in cells.items():
        adjacent_keys = product(range(x - 1, x + 2), range(y - 1, y + 2))
        yield cell_indices, np.concatenate([cells[key] for key in adjacent_keys if key in cells])


def _group_duplicates(
    boxes: ndarray, labels: ndarray, tile_indices: ndarray, cell_size: float
) -> ndarray:
    """Greedily group the `boxes` [M, 7], sorted by descending score, that cover the same object.

    Return [G, MAX_OVERLAPPING_TILES] box indices, at most one per tile, padded with -1.
    """
    matches: dict[int, list[int]] = defaultdict(list)
    for cell_indices, neighbour_indices in _iterate_grid_cells(boxes, cell_size):
        iou = ops.box_iou(
            _array_to_boxes(boxes[cell_indices]), _array_to_boxes(boxes[neighbour_indices])
        )[0].numpy()
        iou_threshold = np.where(
            labels[cell_indices, None] == labels[neighbour_indices], NMS_IOU, SAME_OBJECT_IOU
        )
        pair_rows, pair_columns = np.nonzero(
            (iou > iou_threshold)
            & (tile_indices[cell_indices, None] != tile_indices[neighbour_indices])
        )
        for box_index, match_index in zip(
            cell_indices[pair_rows].tolist(), neighbour_indices[pair_columns].tolist(), strict=True
        ):
            matches[box_index].append(match_index)
    is_unassigned = [True] * len(boxes)
    groups = []
    for box_index in range(len(boxes)):
        if is_unassigned[box_index]:
            best_by_tile: dict[int, int] = {}
            duplicates = sorted(index for index in matches[box_index] if is_unassigned[index])
            for member_index in (box_index, *duplicates):
                is_unassigned[member_index] = False
                best_by_tile.setdefault(tile_indices[member_index], member_index)
            groups.append(
                [*best_by_tile.values(), *[-1] * MAX_OVERLAPPING_TILES][:MAX_OVERLAPPING_TILES]
            )
    return np.array(groups)


def _compute_total_tile_weight(
    positions: ndarray, tile_centers: ndarray, tile_size: float
) -> ndarray:
    """Sum the weights of one storey's tiles at each of `positions` [M, 3]: x, y, floor height."""
    total_weight = np.zeros(len(tile_centers) + len(positions))
    all_positions = np.concatenate([tile_centers, positions])
    for cell_indices, neighbour_indices in _iterate_grid_cells(all_positions, tile_size / 2):
        nearby_tiles = neighbour_indices[neighbour_indices < len(tile_centers)]
        offsets = all_positions[cell_indices, None] - all_positions[nearby_tiles]
        is_same_storey = np.abs(offsets[..., 2]) < MAX_FLOOR_DIFFERENCE * tile_size
        weights = _compute_tile_weight(offsets[..., :2], tile_size) * is_same_storey
        total_weight[cell_indices] = weights.sum(1)
    return total_weight[len(tile_centers) :]


def merge_tile_detections(
    cloud: PreprocessedCloud,
    tile_detections: Sequence[RawDetections],
    preprocessing: PreprocessingConfig,
) -> RawDetections:
    """Merge `tile_detections`, one entry for each of `cloud.network_inputs`."""
    if not cloud.tiles or not any(len(detections.boxes) for detections in tile_detections):
        return tile_detections[0]
    tile_size = tiling.get_tile_size(preprocessing)
    tile_centers = np.array([tile.origin - cloud.origin for tile in cloud.tiles], np.float32)
    tile_indices = np.repeat(
        np.arange(len(tile_detections)), [len(detections.boxes) for detections in tile_detections]
    )
    boxes = np.concatenate([detections.boxes for detections in tile_detections])
    scores = np.concatenate([detections.scores for detections in tile_detections])
    order = np.argsort(
        -_compute_tile_weight(boxes[:, :2], tile_size) * scores.max(1), kind="stable"
    )
    boxes[:, :3] += tile_centers[tile_indices]
    sorted_groups = _group_duplicates(
        boxes[order], scores[order].argmax(1), tile_indices[order], tile_size / 2
    )
    groups = order[sorted_groups]
    xy = boxes[groups[:, 0], :2]
    tile_weight = _compute_tile_weight(
        xy[:, None] - tile_centers[tile_indices[groups], :2], tile_size
    ) * (sorted_groups >= 0)
    positions = np.c_[xy, tile_centers[tile_indices[groups[:, 0]], 2]]
    total_weight = _compute_total_tile_weight(positions, tile_centers, tile_size)
    tile_weight /= np.maximum(total_weight, tile_weight.sum(1)).clip(1e-6)[:, None]
    box_weight = torch.from_numpy((tile_weight * scores.max(1)[groups] ** 2).clip(1e-20)).float()
    box_weight = box_weight[:, None].expand(-1, MAX_OVERLAPPING_TILES, -1)
    merged_boxes = (
        average_boxes(Boxes.unpack(torch.from_numpy(boxes[groups])), box_weight)
        .pack()[:, 0]
        .numpy()
    )
    is_covered = tile_weight[:, 0] > 0
    return RawDetections(
        merged_boxes[is_covered],
        np.einsum("gt,gtc->gc", tile_weight, scores[groups]).clip(0, 1)[is_covered],
    )
