"""CAGroup3D's head: voting, class-aware grouping, proposal selection and box refinement.

Shape letters: V voxels, R classifier rows, G cells of a group, S cells of a cloud (padded), K
proposals.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.cagroup3d.backbone import Voxels
from coteach3d.core.detectors.cagroup3d.config import CAGroupConfig
from coteach3d.core.detectors.cagroup3d.grouping import ClassGroup, Grouper
from coteach3d.core.detectors.cagroup3d.layers import Linear, SparseConvNorm
from coteach3d.core.detectors.cagroup3d.output import (
    CENTER_COLUMNS,
    CLASS_COLUMN,
    QUALITY_COLUMN,
    SHAPE_COLUMNS,
    Cells,
    HeadOutput,
)
from coteach3d.core.detectors.cagroup3d.roi_head import RoiPooling
from coteach3d.core.detectors.common import box_coder
from coteach3d.core.detectors.common.heads import Head
from coteach3d.core.detectors.protocol import ClassInfo

PRIOR_LOGIT = -math.log(99)
PROPOSAL_NMS_IOU = 0.5  # applied within each class
VOTE_SCALE_VOXELS = 10  # the unit of predicted vote offsets


class GroupingHead(Head):
    def __init__(self, config: CAGroupConfig) -> None:
        super().__init__()
        self._config = config
        width = config.width
        self.voting = nn.Sequential(
            SparseConvNorm(width, width, 1),
            SparseConvNorm(width, width, 1),
            Linear(width, 3, near_zero_init=True),
        )
        self.vote_features = SparseConvNorm(width, width, 3)
        self.groupers = nn.ModuleList()
        self.regressor = Linear(width, SHAPE_COLUMNS.stop, near_zero_init=True)
        self.refiner = RoiPooling(config)

    @property
    def typed_groupers(self) -> list[Grouper]:
        return list(self.groupers)  # type: ignore[arg-type]

    def add_rows(self, class_indices: Sequence[int]) -> None:
        """Add a semantic row (weights, then bias) and a Grouper for each of `class_indices`."""
        self._add_block(class_indices, self._config.width + 1)
        self.groupers.extend(
            Grouper(self._config).to(self.device).train(self.training) for _ in class_indices
        )

    @torch.no_grad()
    def init_new_classes(self, new_classes: Sequence[ClassInfo], heads: Sequence[Self]) -> None:
        """Copy each grouper from the same class in `heads`, or from the class nearest in size."""
        block = self.blocks[-1]
        new_groupers = self.typed_groupers[-len(block) :]
        existing_groupers = {
            class_index: grouper
            for head in heads
            for class_index, grouper in zip(head.row_classes, head.typed_groupers, strict=True)
            if grouper not in new_groupers
        }
        for class_index, grouper in zip(
            block[: len(block) - len(new_classes)], new_groupers, strict=False
        ):
            grouper.load_state_dict(existing_groupers[class_index].state_dict())
        for class_info, grouper in zip(
            new_classes, new_groupers[len(block) - len(new_classes) :], strict=True
        ):
            length, width, height = class_info.mean_size
            anchor_size = grouper.size.new_tensor([(length * width) ** 0.5] * 2 + [height])
            if existing_groupers:
                nearest_grouper = min(
                    existing_groupers.values(),
                    key=lambda candidate: float((candidate.size / anchor_size).log().abs().sum()),
                )
                grouper.load_state_dict(nearest_grouper.state_dict())
            grouper.size.copy_(anchor_size)

    def drop_rows(self) -> None:
        super().drop_rows()
        self.groupers = nn.ModuleList()

    def _build_groups(
        self, semantic_logits: Tensor, votes: Tensor, voxels: Voxels
    ) -> list[ClassGroup]:
        """Group voxels by class, always including each cloud's top voxel so no group is empty."""
        padded_batch = voxels.padded_batch
        threshold = self._config.threshold
        membership_mask = semantic_logits > math.log(threshold / (1 - threshold))
        top_voxel_indices = (
            padded_batch(semantic_logits)
            .masked_fill(~padded_batch.valid_mask[..., None], -math.inf)
            .argmax(1)
        )
        membership_mask.scatter_(0, padded_batch.row_indices.gather(1, top_voxel_indices), True)
        return [
            ClassGroup.from_votes(
                class_mask.nonzero()[:, 0], votes, voxels, grouper.get_cell_size(voxels.voxel_size)
            )
            for class_mask, grouper in zip(membership_mask.T, self.typed_groupers, strict=True)
        ]

    def _predict_cells(self, group: ClassGroup, grouper: Grouper, features: Tensor) -> Tensor:
        """Map `features` [G, F] to predictions [G, 13], regressed relative to the anchor size."""
        prediction = self.regressor(features)
        anchor_size = grouper.anchor_size
        anchor_code = functional.pad(anchor_size[1:].log(), (0, box_coder.CODE_SIZE - 2))
        return torch.cat(
            [
                prediction[:, CLASS_COLUMN, None] + PRIOR_LOGIT,
                prediction[:, QUALITY_COLUMN, None],
                group.xyz + prediction[:, CENTER_COLUMNS] * anchor_size / 2,
                prediction[:, SHAPE_COLUMNS] + anchor_code,
            ],
            dim=1,
        )

    @torch.no_grad()
    def _select_proposals(self, cells: Cells) -> tuple[Tensor, Tensor]:
        """Return the [B, K] cell indices kept by NMS, in descending score, and their valid mask."""
        config = self._config
        score = cells.score * cells.valid_mask
        padding_count = max(0, config.proposals - score.shape[1])
        score, cell_indices = functional.pad(score, (0, padding_count)).sort(
            descending=True, stable=True
        )
        score = score[:, : config.candidates]
        cell_indices = cell_indices[:, : config.candidates]
        cell_indices = cell_indices.clamp(max=cells.valid_mask.shape[1] - 1)
        boxes = cells.boxes.gather(cell_indices)
        class_row = cells.class_row.gather(1, cell_indices)
        overlap_mask = (ops.box_iou(boxes, boxes) > PROPOSAL_NMS_IOU) & (
            class_row[:, :, None] == class_row[:, None]
        )
        keep_mask, order = ops.nms(overlap_mask, score, score > 0).sort(
            descending=True, stable=True
        )
        proposal_indices = cell_indices.gather(1, order[:, : config.proposals])
        return proposal_indices, keep_mask[:, : config.proposals]

    def forward(
        self, voxels: Voxels, features: Tensor, facing: Tensor, aligned_with: HeadOutput | None
    ) -> HeadOutput:
        """Run the head on `features` [V, F]. `facing` holds the network's [C] facing flags.

        The groups and proposals of `aligned_with` are reused if it is provided.
        """
        block_logits = [
            ops.matmul_rows(features, block[:, :-1].T) + block[:, -1] for block in self.classifier
        ]
        semantic_logits = torch.cat(block_logits, dim=1) + PRIOR_LOGIT
        votes = voxels.xyz + self.voting(features) * (VOTE_SCALE_VOXELS * voxels.voxel_size)
        vote_features = self.vote_features(features, voxels.grid.get_submanifold_map(3))
        if aligned_with:
            groups = aligned_with.groups[: len(self.groupers)]
        else:
            groups = self._build_groups(semantic_logits.detach(), votes.detach(), voxels)
        group_predictions = [
            self._predict_cells(group, grouper, grouper(group, vote_features, features))
            for group, grouper in zip(groups, self.typed_groupers, strict=True)
        ]
        cells = Cells.from_groups(
            groups, group_predictions, functional.pad(facing, (0, 1))[self.class_of_row]
        )
        proposals = (
            aligned_with.proposals if aligned_with else cells.gather(*self._select_proposals(cells))
        )
        box_deltas, roi_features = self.refiner(proposals.boxes, voxels, features)
        return HeadOutput(
            semantic_logits,
            votes,
            groups,
            group_predictions,
            cells,
            proposals,
            box_deltas,
            roi_features,
        )
