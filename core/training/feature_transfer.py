"""Cross-modal feature transfer: a cosine loss between proposal and 2D region features.

Shape letters: B clouds, K proposals, S 2D boxes, D proposal features, F image features.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn
from torch.nn import functional

from coteach3d.core.geometry.augmentation import AugmentationTransform
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.projection import compute_iou_2d, get_box_corners, project_to_2d_box
from coteach3d.core.ops.cuda_graphs import allocate_pinned

MAX_REGIONS_PER_SCENE = 8
MIN_MATCH_IOU = 0.25

# The column layout of a region row.
CAMERA_COLUMNS = slice(14)
XYXY_COLUMNS = slice(14, 18)  # pixels
VIEW_COLUMN = 18
FEATURE_COLUMNS = slice(19, None)


class RegionTable:
    """The 2D regions of each training scene, with mean-centred image features."""

    def __init__(self, regions_by_scene: Mapping[str, ndarray]) -> None:
        """`regions_by_scene` maps scene names to [S, 19 + F] rows, and must not be empty."""
        rows = np.concatenate(list(regions_by_scene.values()))
        self.feature_width = rows[:, FEATURE_COLUMNS].shape[1]
        # Image features have a large common component, which carries no training signal.
        mean_row = np.r_[np.zeros(FEATURE_COLUMNS.start), rows[:, FEATURE_COLUMNS].mean(0)]
        self._rows_by_scene = {
            scene_name: regions[:MAX_REGIONS_PER_SCENE] - mean_row
            for scene_name, regions in regions_by_scene.items()
        }
        self._padded_shape = (max(map(len, self._rows_by_scene.values())), rows.shape[1])

    def get_batch(
        self, scene_names: Sequence[str], batch_size: int, device: torch.device
    ) -> Tensor:
        """Return [B, S, 19 + F] regions on the host. Padding rows are zero and match nothing."""
        batch = allocate_pinned(device, batch_size, *self._padded_shape).zero_()
        for padded_rows, scene_name in zip(batch.numpy(), scene_names, strict=False):
            if (rows := self._rows_by_scene.get(scene_name)) is not None:
                padded_rows[: len(rows)] = rows
        return batch


def match_proposals(iou: Tensor, view_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Match 2D boxes to proposals greedily, one to one per view, in a fixed operation count.

    Takes `iou` [B, S, K] and `view_indices` [B, S]. Returns [B, S] proposal indices and a
    [B, S] mask of the matched boxes.
    """
    _, box_count, proposal_count = iou.shape
    box_indices = torch.arange(box_count, device=iou.device)
    proposal_indices = torch.arange(proposal_count, device=iou.device)
    assignment = torch.zeros_like(view_indices, dtype=torch.int64)
    matched_mask = torch.zeros_like(view_indices, dtype=torch.bool)
    for _ in range(box_count):
        best_iou, flat_index = iou.flatten(1).max(1, keepdim=True)
        box_index = flat_index // proposal_count
        proposal_index = flat_index % proposal_count
        new_match_mask = (box_indices == box_index) & (best_iou > MIN_MATCH_IOU)
        assignment = assignment.where(~new_match_mask, proposal_index)
        matched_mask = matched_mask | new_match_mask
        same_view_mask = view_indices == view_indices.gather(1, box_index)
        assigned_mask = same_view_mask[..., None] & (proposal_indices == proposal_index)[:, None]
        iou = iou.masked_fill(assigned_mask | new_match_mask[..., None], 0)
    return assignment, matched_mask


def _invert_augmentation(corners: Tensor, augmentation: AugmentationTransform) -> Tensor:
    """Map `corners` [B, K, 8, 3] from the augmented frame back to the scene's frame."""
    identity = torch.eye(3, device=corners.device).expand(len(corners), 3, 3)
    axes = augmentation.transform_points(identity)
    inverse_axes = axes / axes.square().sum(-1, keepdim=True)  # the axes remain orthogonal
    return (corners.flatten(1, -2) @ inverse_axes.mT).view_as(corners)


class FeatureTransferLoss(nn.Module):
    def __init__(self, feature_width: int, image_feature_width: int, weight: float) -> None:
        super().__init__()
        self.projection = nn.Linear(feature_width, image_feature_width)
        self._weight = weight

    def forward(
        self, boxes: Boxes, features: Tensor, augmentation: AugmentationTransform, regions: Tensor
    ) -> Tensor:
        """Return the weighted mean cosine distance over matched proposal-region pairs.

        `boxes` [B, K] are augmented; `features` is [B, K, D], `regions` [B, S, 19 + F].
        """
        corners = _invert_augmentation(get_box_corners(boxes), augmentation)
        boxes_2d = project_to_2d_box(corners[:, None], regions[:, :, None, CAMERA_COLUMNS])
        assignment, matched_mask = match_proposals(
            compute_iou_2d(boxes_2d, regions[:, :, None, XYXY_COLUMNS]), regions[..., VIEW_COLUMN]
        )
        projected_features = self.projection(features.take_along_dim(assignment[..., None], dim=1))
        distance = 1 - functional.cosine_similarity(
            projected_features, regions[..., FEATURE_COLUMNS], dim=-1
        )
        return self._weight * (distance * matched_mask).sum() / matched_mask.sum().clamp(min=1)
