"""Distillation and consistency losses between the outputs of a student and a teacher."""

import torch
from torch import Tensor
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.protocol import DistanceForm, Proposals


def compute_objectness_weights(objectness: Tensor) -> Tensor:
    """Convert `objectness` [B, K] into weights [B, K] with a mean of 1 in each cloud."""
    return objectness.shape[-1] * objectness.softmax(-1)


def compute_vector_distance(
    student: Tensor, teacher: Tensor, form: DistanceForm, weight: Tensor | None = None
) -> Tensor:
    """Return the distance between aligned vectors `student` and `teacher` [..., F].

    `weight` [...] weights each vector. The `form` "kl" falls back to "mse".
    """
    difference = student - teacher
    if weight is not None:
        weight = weight if form == "l2" else weight.sqrt()
        difference = difference.view(*weight.shape, -1) * weight[..., None]
    # A student starts at distance 0, where vector_norm has gradient 0 and sqrt has none.
    if form == "l2":
        return torch.linalg.vector_norm(difference, dim=-1).mean()
    if form == "rms":
        return torch.linalg.vector_norm(difference) / difference.numel() ** 0.5
    return difference.square().mean()


def compute_logit_distance(
    student: Tensor, teacher: Tensor, form: DistanceForm, weight: Tensor | None = None
) -> Tensor:
    """Return the distance between aligned softmax logits `student` and `teacher` [..., C].

    Only the teacher's classes are compared. The `form` "l2" gives Eq. 4.
    """
    student = student[..., : teacher.shape[-1]]
    if form == "kl":
        student_log_probability = student.log_softmax(-1)
        teacher_log_probability = teacher.log_softmax(-1)
        divergence = functional.kl_div(
            student_log_probability, teacher_log_probability, reduction="none", log_target=True
        ).sum(-1)
        return (divergence if weight is None else divergence * weight).mean()
    centred_logits = [logits - logits.mean(-1, keepdim=True) for logits in (student, teacher)]
    return compute_vector_distance(centred_logits[0], centred_logits[1], form, weight)


def compute_squared_distances(first_xyz: Tensor, second_xyz: Tensor) -> Tensor:
    """Return squared distances [B, K, M], `first_xyz` [B, K, 3] to `second_xyz` [B, M, 3]."""
    return (first_xyz[:, :, None] - second_xyz[:, None]).square().sum(-1)


def _sort_footprint_sides(size: Tensor) -> Tensor:
    return torch.cat([size[..., :2].sort(descending=True).values, size[..., 2:]], dim=-1)


def compute_softmax_consistency(student: Proposals, teacher: Proposals) -> dict[str, Tensor]:
    """Return the losses of Eq. 5, matching each `teacher` proposal to the nearest of `student`."""
    squared_distances = compute_squared_distances(teacher.boxes.center, student.boxes.center)
    min_squared_distance, match_indices = squared_distances.min(dim=2)
    matched_probability = student.class_probability.take_along_dim(match_indices[..., None], dim=1)
    divergence = functional.kl_div(
        matched_probability.clamp(min=1e-12).log(), teacher.class_probability, reduction="none"
    )
    return {
        "center": min_squared_distance.mean() + squared_distances.min(dim=1).values.mean(),
        "class": divergence.mean(),
        "size": functional.mse_loss(
            _sort_footprint_sides(student.boxes.gather(match_indices).size),
            _sort_footprint_sides(teacher.boxes.size),
        ),
    }


def compute_sigmoid_distance(
    student: Tensor, teacher: Tensor, form: DistanceForm, weight: Tensor | None = None
) -> Tensor:
    """Return the distance between aligned sigmoid logits, which are independent and not centred."""
    if form != "kl":
        return compute_vector_distance(student, teacher, form, weight)
    student_pairs = functional.pad(student[..., None], (1, 0))
    teacher_pairs = functional.pad(teacher[..., None], (1, 0))
    return compute_logit_distance(
        student_pairs, teacher_pairs, form, None if weight is None else weight[..., None]
    )


def _to_binary_distribution(probability: Tensor) -> Tensor:
    return torch.stack([probability, 1 - probability], dim=-1).clamp(min=1e-6)


def compute_sigmoid_consistency(student: Proposals, teacher: Proposals) -> dict[str, Tensor]:
    """Return consistency losses between overlapping proposals of the same class.

    Each `teacher` proposal is matched to the nearest such `student` proposal. Pairs are weighted by
    the teacher's objectness, because low-confidence proposals differ at random.
    """
    same_class_mask = teacher.class_probability @ student.class_probability.mT > 0
    is_candidate = same_class_mask & (ops.box_iou(teacher.boxes, student.boxes) > 0)
    squared_distances = compute_squared_distances(teacher.boxes.center, student.boxes.center)
    match_indices = squared_distances.masked_fill(~is_candidate, torch.inf).argmin(dim=2)
    weight = teacher.objectness * is_candidate.any(dim=2)
    matched_boxes = student.boxes.gather(match_indices)
    student_distribution = _to_binary_distribution(student.objectness.gather(1, match_indices))
    teacher_distribution = _to_binary_distribution(teacher.objectness)
    size_error = _sort_footprint_sides(matched_boxes.size) - _sort_footprint_sides(
        teacher.boxes.size
    )
    losses = {
        "center": (matched_boxes.center - teacher.boxes.center).square().sum(-1),
        "class": functional.kl_div(
            student_distribution.log(), teacher_distribution, reduction="none"
        ).mean(-1),
        "size": size_error.square().mean(-1),
    }
    return {
        loss_name: (loss * weight).sum() / weight.sum().clamp(min=1)
        for loss_name, loss in losses.items()
    }
