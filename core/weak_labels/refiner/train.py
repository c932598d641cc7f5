"""The box refiner's augmentation, loss and training loop. It is small, and trains on the CPU."""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.box_refiner import BOX_MIRROR_SIGNS, BoxRefiner, Crops
from coteach3d.core.detectors.common import box_coder
from coteach3d.core.geometry.boxes import Boxes, rotate_2d
from coteach3d.core.training import schedules
from coteach3d.core.training.optimizer import MuonAdamW
from coteach3d.core.weak_labels.refiner.dataset import RefinerDataset

BATCH_SIZE = 64
POINTS_PER_CROP = 112
# This fraction of initial boxes is jittered ground truth, like the input of a second pass.
JITTERED_GT_FRACTION = 0.25
NEGATIVE_IOU = 0.1  # the presence target is 0 at or below this IoU
POSITIVE_IOU = 0.4  # and 1 at or above this one
AXIS_LOG_SCALE_STD = (0.25, 0.25, 0.1)  # length, width, height
LOG_SCALE_STD = 0.1  # common to all axes
WEIGHT_DECAY = 0.05


def _apply_random_scaling(crops: Crops, gt_boxes: Boxes, rng: Generator) -> tuple[Crops, Boxes]:
    """Scale each crop along the axes of its box in `gt_boxes`, to remove aspect ratio priors."""
    noise = torch.randn(len(gt_boxes.yaw), 4, generator=rng)
    scale = (noise[:, :3] * torch.tensor(AXIS_LOG_SCALE_STD) + LOG_SCALE_STD * noise[:, 3:]).exp()

    def scale_points(xyz: Tensor) -> Tensor:
        local_xy = rotate_2d(xyz[..., :2], -gt_boxes.yaw[:, None]) * scale[:, None, :2]
        return torch.cat(
            [rotate_2d(local_xy, gt_boxes.yaw[:, None]), xyz[..., 2:] * scale[:, None, 2:]], -1
        )

    def scale_boxes(boxes: Boxes) -> Boxes:
        """Exact for `gt_boxes`; for other boxes, only the length axis and the area are exact."""
        heading = functional.pad(rotate_2d(torch.tensor([1.0, 0]), boxes.yaw), (0, 1))
        center, heading = scale_points(torch.stack([boxes.center, heading], 1)).unbind(1)
        length_scale = heading.norm(dim=-1)
        factors = torch.stack([length_scale, scale[:, :2].prod(-1) / length_scale, scale[:, 2]], -1)
        return Boxes(center, boxes.size * factors, torch.atan2(heading[:, 1], heading[:, 0]))

    points = torch.cat([scale_points(crops.points[..., :3]), crops.points[..., 3:]], -1)
    camera_positions = scale_points(crops.view_metadata[:, None, :3])[:, 0]
    view_metadata = torch.cat([camera_positions, crops.view_metadata[:, 3:]], -1)
    coarse_boxes = scale_boxes(Boxes.unpack(crops.coarse_boxes)).pack()
    return Crops(points, view_metadata, coarse_boxes), scale_boxes(gt_boxes)


def _augment_crops(crops: Crops, gt_boxes: Tensor, rng: Generator) -> tuple[Crops, Boxes]:
    """Subsample the points, then randomly mirror and scale `crops` and `gt_boxes` [E, 7]."""
    point_indices = torch.randperm(crops.points.shape[1], generator=rng)[:POINTS_PER_CROP]
    crops = crops._replace(points=crops.points[:, point_indices])
    if torch.rand((), generator=rng) < 0.5:
        crops = crops.flip_y()
        gt_boxes = gt_boxes * torch.tensor(BOX_MIRROR_SIGNS)
    return _apply_random_scaling(crops, Boxes.unpack(gt_boxes), rng)


def _jitter_boxes(boxes: Boxes, rng: Generator) -> Tensor:
    """Return `boxes` as [E, 7], with Gaussian noise on centre, log size and yaw."""
    noise = torch.randn(len(boxes.yaw), 7, generator=rng)
    noise = noise * (0.5 + torch.rand(len(noise), 1, generator=rng))
    center = boxes.center + 0.1 * noise[:, :3] * boxes.size.norm(dim=-1, keepdim=True)
    size = boxes.size * (0.3 * noise[:, 3:6]).exp()
    return Boxes(center, size, boxes.yaw + math.radians(14) * noise[:, 6]).pack()


def _compute_loss(
    refiner: BoxRefiner, crops: Crops, initial_boxes: Boxes, gt_boxes: Boxes, is_positive: Tensor
) -> Tensor:
    """Return the box and segmentation losses over `is_positive` [E], plus the presence loss."""
    prediction = refiner(crops, initial_boxes)
    target_boxes = prediction.local_frame.boxes_to_local(gt_boxes)
    with torch.no_grad():
        predicted_boxes = prediction.decode_boxes()
        iou = ops.box_iou(predicted_boxes[:, None], gt_boxes[:, None])[:, 0, 0] * is_positive
        padded_boxes = Boxes(gt_boxes.center, gt_boxes.size * 1.08, gt_boxes.yaw)[:, None]
        foreground_target = ops.points_in_boxes(crops.points[..., :3], padded_boxes)[:, 0].float()
    center_loss = functional.smooth_l1_loss(
        prediction.center, target_boxes.center, reduction="none", beta=0.05
    )
    shape_loss = functional.smooth_l1_loss(
        prediction.shape_code, box_coder.encode_boxes(target_boxes), reduction="none", beta=0.1
    )
    segmentation_loss = functional.binary_cross_entropy_with_logits(
        prediction.foreground_logit, foreground_target, reduction="none"
    )
    positive_loss = (
        center_loss.sum(-1).clamp(max=3)
        + shape_loss[:, box_coder.SCALE_COLUMNS].sum(-1)
        + 0.4 * shape_loss[:, box_coder.ASPECT_COLUMNS].sum(-1)
        + 0.3 * shape_loss[:, box_coder.AXES_COLUMNS].sum(-1)
        + segmentation_loss.mean(-1)
    )
    presence_target = ((iou - NEGATIVE_IOU) / (POSITIVE_IOU - NEGATIVE_IOU)).clamp(0, 1)
    presence_loss = functional.binary_cross_entropy_with_logits(
        prediction.presence_logit, presence_target
    )
    return (positive_loss * is_positive).mean() + 0.5 * presence_loss


def train_refiner(
    refiner: BoxRefiner, dataset: RefinerDataset, steps: int, learning_rate: float, seed: int
) -> None:
    """Train `refiner` in place for `steps` on `dataset`, with peak rate `learning_rate`."""
    rng = Generator().manual_seed(seed)
    optimizer = MuonAdamW([(list(refiner.parameters()), 1.0)], WEIGHT_DECAY)
    for step in range(steps):
        indices = torch.randint(len(dataset.gt_boxes), (BATCH_SIZE,), generator=rng)
        crops = Crops(*(tensor[indices] for tensor in dataset.crops))
        is_positive = dataset.is_positive[indices]
        crops, gt_boxes = _augment_crops(crops, dataset.gt_boxes[indices], rng)
        jitter_mask = is_positive & (torch.rand(BATCH_SIZE, generator=rng) < JITTERED_GT_FRACTION)
        initial_boxes = _jitter_boxes(gt_boxes, rng).where(jitter_mask[:, None], crops.coarse_boxes)
        loss = _compute_loss(refiner, crops, Boxes.unpack(initial_boxes), gt_boxes, is_positive)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(refiner.parameters(), 5.0)
        lr_factor = schedules.compute_learning_rate_factor(step, steps)
        optimizer.step(torch.tensor(learning_rate * lr_factor))
