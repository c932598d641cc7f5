"""Class-agnostic network that refines coarse pseudo-label boxes and scores them.

Shape letters: E examples, P points.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor, nn

from coteach3d.core.detectors.common import box_coder
from coteach3d.core.geometry.boxes import Boxes, rotate_about_z

POINT_FEATURE_COUNT = 13
BOX_FEATURE_COUNT = 14
HIDDEN_WIDTH = 64
REFINEMENT_PASS_COUNT = 2
BOX_SIZE_FACTORS = (1.1, 1.1, 1)  # human annotations are larger than simulated boxes
BOX_MIRROR_SIGNS = (1, -1, 1, 1, 1, 1, -1)


class Crops(NamedTuple):
    """A batch of point clusters with their surrounding points."""

    # [E, P, 7] xyz in metres, position in the 2D box (-1 to 1), cluster flag, structure flag
    points: Tensor
    view_metadata: Tensor  # [E, 7] camera xyz, then a truncation flag for each side of the 2D box
    coarse_boxes: Tensor  # [E, 7] centre, size, yaw

    @classmethod
    def from_arrays(cls, crops: Sequence[Sequence[ndarray]]) -> "Crops":
        return cls(*(torch.from_numpy(np.stack(arrays)) for arrays in zip(*crops, strict=True)))

    def flip_y(self) -> "Crops":
        """Mirror the crops in y, which swaps left and right in the image."""
        return Crops(
            self.points * torch.tensor([1, -1, 1, -1, 1, 1, 1]),
            self.view_metadata[:, [0, 1, 2, 5, 4, 3, 6]] * torch.tensor([1, -1, 1, 1, 1, 1, 1]),
            self.coarse_boxes * torch.tensor(BOX_MIRROR_SIGNS),
        )


class BoxLocalFrame(NamedTuple):
    """The network's input frame, centred on a reference box.

    Its x axis is the box axis closest to the line of sight; its unit is half the box diagonal.
    """

    origin: Tensor  # [E, 3]
    yaw: Tensor  # [E]
    unit_length: Tensor  # [E, 1] metres
    size: Tensor  # [E, 3] size of the reference box, in units of `unit_length`

    @classmethod
    def from_boxes(cls, boxes: Boxes, camera_xyz: Tensor) -> "BoxLocalFrame":
        """Build the frames of `boxes` [E], viewed from `camera_xyz` [E, 3] in metres."""
        x, y, _ = (boxes.center - camera_xyz).unbind(-1)
        quarter_turns = ((torch.atan2(y, x) - boxes.yaw) / (math.pi / 2)).round()
        size = boxes.size.where(quarter_turns[:, None] % 2 == 0, boxes.size[:, [1, 0, 2]])
        unit_length = size.norm(dim=-1, keepdim=True) / 2
        return cls(
            boxes.center, boxes.yaw + quarter_turns * (math.pi / 2), unit_length, size / unit_length
        )

    def points_to_local(self, xyz: Tensor) -> Tensor:
        """Transform `xyz` [E, P, 3] from metres into this frame."""
        scaled_xyz = (xyz - self.origin[:, None]) / self.unit_length[:, None]
        return rotate_about_z(scaled_xyz, -self.yaw[:, None])

    def boxes_to_local(self, boxes: Boxes) -> Boxes:
        center = self.points_to_local(boxes.center[:, None])[:, 0]
        return Boxes(center, boxes.size / self.unit_length, boxes.yaw - self.yaw)

    def boxes_from_local(self, boxes: Boxes) -> Boxes:
        center = rotate_about_z(boxes.center, self.yaw)
        return Boxes(
            self.origin + center * self.unit_length,
            boxes.size * self.unit_length,
            boxes.yaw + self.yaw,
        )


class RefinerOutput(NamedTuple):
    local_frame: BoxLocalFrame
    center: Tensor  # [E, 3] in `local_frame`
    shape_code: Tensor  # [E, 8] see `box_coder`
    presence_logit: Tensor  # [E]
    foreground_logit: Tensor  # [E, P] logit that a point belongs to the object

    def decode_boxes(self) -> Boxes:
        facing = torch.zeros_like(self.presence_logit, dtype=torch.bool)
        return self.local_frame.boxes_from_local(
            box_coder.decode_boxes(self.center, self.shape_code, facing)
        )


def _make_mlp(*widths: int) -> nn.Sequential:
    width_pairs = pairwise(widths)
    return nn.Sequential(
        *(layer for pair in width_pairs for layer in (nn.Linear(*pair), nn.ReLU(True)))
    )


class BoxRefiner(nn.Module):
    """A PointNet that regresses a box from a crop. Attribute names are stored weight keys."""

    def __init__(self) -> None:
        super().__init__()
        self.each_point = _make_mlp(POINT_FEATURE_COUNT, HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.overview = _make_mlp(
            2 * HIDDEN_WIDTH + BOX_FEATURE_COUNT, 2 * HIDDEN_WIDTH, HIDDEN_WIDTH
        )
        self.again = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.in_context = _make_mlp(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.belongs = nn.Linear(HIDDEN_WIDTH, 1)
        self.whole = _make_mlp(
            3 * HIDDEN_WIDTH + BOX_FEATURE_COUNT + 6, 3 * HIDDEN_WIDTH, 2 * HIDDEN_WIDTH
        )
        self.out = nn.Linear(2 * HIDDEN_WIDTH, 3 + box_coder.CODE_SIZE + 1)

    @classmethod
    def from_state_dict(cls, weights: Mapping[str, Tensor]) -> "BoxRefiner":
        """Build a refiner from a copy of `weights`, without consuming random numbers."""
        with torch.device("meta"):
            refiner = cls()
        refiner.load_state_dict(
            {weight_key: tensor.clone() for weight_key, tensor in weights.items()}, assign=True
        )
        return refiner

    def forward(self, crops: Crops, initial_boxes: Boxes) -> RefinerOutput:
        """Run one refinement pass on `crops`, starting from `initial_boxes` [E]."""
        local_frame = BoxLocalFrame.from_boxes(initial_boxes, crops.view_metadata[:, :3])
        xyz = local_frame.points_to_local(crops.points[..., :3])
        camera_xyz = local_frame.points_to_local(crops.view_metadata[:, None, :3])
        height = (crops.points[..., 2:3] / local_frame.unit_length[:, None]).clamp(max=4)
        image_xy = crops.points[..., 3:5]
        inside_2d_box = (image_xy.abs() <= 1).all(-1, keepdim=True)
        face_distances = (4 * (xyz.abs() - local_frame.size[:, None] / 2)).tanh()
        point_flags = crops.points[..., 5:]
        point_inputs = torch.cat(
            [xyz.clamp(-4, 4), face_distances, height, image_xy, inside_2d_box, point_flags], -1
        )
        point_inputs = torch.cat([point_inputs, (4 * height).clamp(max=1)], -1)
        box_inputs = torch.cat(
            [
                local_frame.size,
                local_frame.unit_length.log().clamp(-2, 1),
                (local_frame.origin[:, 2:] / local_frame.unit_length).clamp(max=4),
                initial_boxes.center[:, 2:].clamp(max=2),
                nn.functional.normalize(camera_xyz[:, 0], dim=-1),
                1 / camera_xyz.norm(dim=-1).clamp(min=1),
                crops.view_metadata[:, 3:],
            ],
            -1,
        )
        point_features = self.each_point(point_inputs)
        global_features = self.overview(
            torch.cat([point_features.max(1).values, point_features.mean(1), box_inputs], -1)
        )
        context_features = self.in_context(
            (self.again(point_features) + global_features[:, None]).relu_()
        )
        foreground_logit = self.belongs(context_features)[..., 0]
        foreground_weight = foreground_logit.sigmoid()[:, None]
        foreground_weight = foreground_weight / foreground_weight.sum(-1, keepdim=True).clamp(min=1)
        moments = torch.cat([xyz, xyz.square()], -1).clamp(-4, 4)
        pooled_features = [
            context_features.max(1).values,
            (foreground_weight @ context_features)[:, 0],
            (foreground_weight @ moments)[:, 0],
        ]
        center, shape_code, presence_logit = self.out(
            self.whole(torch.cat([*pooled_features, global_features, box_inputs], -1))
        ).split((3, box_coder.CODE_SIZE, 1), -1)
        return RefinerOutput(
            local_frame, center, shape_code, presence_logit[:, 0], foreground_logit
        )

    @torch.no_grad()
    def refine_boxes(self, crops: Crops) -> tuple[Tensor, Tensor]:
        """Return refined boxes [E, 7] and the probabilities [E] that they fit an object.

        Both are averaged over all passes, on `crops` and on their mirror images.
        """
        centers = []
        shape_codes = []
        scores = []
        for view_crops, mirror_signs in (
            (crops, 1),
            (crops.flip_y(), torch.tensor(BOX_MIRROR_SIGNS)),
        ):
            boxes = Boxes.unpack(view_crops.coarse_boxes)
            for _ in range(REFINEMENT_PASS_COUNT):
                output = self(view_crops, boxes)
                boxes = output.decode_boxes()
                unmirrored_boxes = Boxes.unpack(boxes.pack() * mirror_signs)
                centers.append(unmirrored_boxes.center)
                shape_codes.append(box_coder.encode_boxes(unmirrored_boxes))
                scores.append(output.presence_logit.sigmoid())
        center = torch.stack(centers).mean(0)
        shape_code = torch.stack(shape_codes).mean(0)
        score = torch.stack(scores).mean(0)
        boxes = box_coder.decode_boxes(
            center, shape_code, torch.zeros_like(score, dtype=torch.bool)
        )
        return Boxes(center, boxes.size * torch.tensor(BOX_SIZE_FACTORS), boxes.yaw).pack(), score
