"""The output of one CAGroup3D head.

Shape letters: V voxels, R classifier rows, G cells of a group, S cells of a cloud (padded), K
proposals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coteach3d.core.detectors.cagroup3d import focal
from coteach3d.core.detectors.cagroup3d.grids import PaddedBatchIndex
from coteach3d.core.detectors.cagroup3d.grouping import ClassGroup
from coteach3d.core.detectors.common import box_coder
from coteach3d.core.geometry.boxes import Boxes

# Columns of a cell prediction: two logits, the centre in metres, and a `box_coder` shape code.
CLASS_COLUMN = 0
QUALITY_COLUMN = 1
CENTER_COLUMNS = slice(2, 5)
SHAPE_COLUMNS = slice(5, 5 + box_coder.CODE_SIZE)


@dataclass(frozen=True, slots=True)
class Cells:
    """The cells of all class groups, as a padded batch."""

    valid_mask: Tensor  # [B, S] bool
    class_row: Tensor  # [B, S] the classifier row of each cell's group
    xyz: Tensor  # [B, S, 3] metres
    prediction: Tensor  # [B, S, 13]
    boxes: Boxes  # [B, S] decoded, without gradients

    @classmethod
    def from_groups(
        cls, groups: Sequence[ClassGroup], predictions: Sequence[Tensor], facing: Tensor
    ) -> "Cells":
        """Batch `groups` and their `predictions` [G, 13]. `facing` is an [R] mask."""
        batch_indices = [group.downsampling.fine.batch_index for group in groups]
        padded_batch = PaddedBatchIndex.from_batch_index(torch.cat(batch_indices))
        class_row = padded_batch(
            torch.cat(
                [
                    torch.full_like(batch_index, row_index)
                    for row_index, batch_index in enumerate(batch_indices)
                ]
            )
        )
        prediction = padded_batch(torch.cat(list(predictions)))
        xyz = torch.cat([group.xyz for group in groups])
        boxes = box_coder.decode_boxes(
            prediction[..., CENTER_COLUMNS].detach(),
            prediction[..., SHAPE_COLUMNS].detach(),
            facing[class_row],
        )
        return cls(padded_batch.valid_mask, class_row, padded_batch(xyz), prediction, boxes)

    @property
    def score(self) -> Tensor:
        return (
            self.prediction[..., CLASS_COLUMN].sigmoid()
            * self.prediction[..., QUALITY_COLUMN].sigmoid()
        )

    def gather(self, cell_indices: Tensor, valid_mask: Tensor) -> "Cells":
        xyz = self.xyz.take_along_dim(cell_indices[..., None], dim=1)
        prediction = self.prediction.take_along_dim(cell_indices[..., None], dim=1)
        return Cells(
            valid_mask,
            self.class_row.gather(1, cell_indices),
            xyz,
            prediction,
            self.boxes.gather(cell_indices),
        )


@dataclass(frozen=True, slots=True)
class HeadOutput:
    class_logits: Tensor  # [V, R] semantic logits
    votes: Tensor  # [V, 3] metres
    groups: list[ClassGroup]
    group_predictions: list[Tensor]  # for each group, [G, 13]
    cells: Cells
    proposals: Cells  # [B, K]
    box_deltas: Tensor  # [B, K, 7]
    features: Tensor  # [B, K, F]

    @property
    def log_odds(self) -> Tensor:
        """The [B, K] calibrated log odds that a proposal's cell belongs to an object."""
        return focal.compute_log_odds(self.proposals.prediction[..., CLASS_COLUMN])

    def gather_voxel_predictions(self, row_count: int) -> tuple[Tensor, Tensor]:
        """Return each voxel's prediction, taken from the cell of its vote, and its membership.

        The shapes are [V, row_count, 13] and [V, row_count]; non-members get zeros. Voxels
        correspond between two networks, whereas cells do not.
        """
        predictions = self.votes.new_zeros(len(self.votes), row_count, SHAPE_COLUMNS.stop)
        membership = torch.zeros_like(predictions[..., 0])
        for row_index, (group, group_prediction) in enumerate(
            zip(self.groups[:row_count], self.group_predictions, strict=False)
        ):
            predictions[group.voxel_indices, row_index] = group_prediction[group.vote_cell_indices]
            membership[group.voxel_indices, row_index] = 1
        return predictions, membership
