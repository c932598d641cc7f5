"""The paper's equations, on inputs whose expected values can be computed by hand."""

import math

import pytest
import torch

from coteach3d.core import ops
from coteach3d.core.detectors.common.distillation import (
    compute_logit_distance,
    compute_softmax_consistency,
)
from coteach3d.core.detectors.protocol import Proposals
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.inference import postprocessing
from coteach3d.core.training import schedules
from coteach3d.core.training.config import PseudoLabelConfig
from coteach3d.core.training.optimizer import MuonAdamW
from coteach3d.core.training.pseudo_labels import (
    compute_calibration_shift,
    select_pseudo_labels,
    suppress_by_ground_truth,
)
from support.boxes import make_labelled_boxes, make_unit_cubes, swap_box_axes
from support.models import make_class_infos

POINTS = torch.nn.functional.pad(torch.arange(0, 30, 0.1)[None, :, None], (0, 2))  # along x
OLD_CLASS_MASK = torch.tensor([[True, True, False]])


def make_proposals(*rows):
    """Build unit cube proposals from `rows` of (x, objectness, class probabilities)."""
    xs, objectness, probabilities = zip(*rows, strict=True)
    return Proposals(
        make_unit_cubes(*xs)[None],
        torch.tensor([objectness]),
        torch.tensor([objectness]),
        torch.tensor([probabilities]),
    )


def list_valid_boxes(labelled_boxes):
    """Return (x, label) for each valid box."""
    valid_boxes = labelled_boxes[labelled_boxes.valid_mask]
    xs = valid_boxes.boxes.center[:, 0].tolist()
    return [(round(x, 2), label) for x, label in zip(xs, valid_boxes.label.tolist(), strict=True)]


def test_select_pseudo_labels_keeps_confident_nonempty_old_class_boxes():
    proposals = make_proposals(
        (2, 0.96, [0.05, 0.95, 0]),
        (4, 0.94, [1, 0, 0]),
        (6, 0.99, [0.85, 0.15, 0]),
        (8, 0.99, [0, 0, 1]),
        (99, 0.99, [1, 0, 0]),
    )
    pseudo_boxes = select_pseudo_labels([proposals], POINTS, OLD_CLASS_MASK, PseudoLabelConfig())
    assert list_valid_boxes(pseudo_boxes) == [(2, 1)]


def test_select_pseudo_labels_merges_teachers_by_score():
    static_proposals = make_proposals((2, 0.96, [1.0, 0]), (5, 0.99, [1, 0]))
    dynamic_proposals = make_proposals(
        (2.1, 0.99, [0, 1.0, 0]), (5.1, 0.96, [1, 0, 0]), (9, 0.96, [1, 0, 0])
    )
    pseudo_boxes = select_pseudo_labels(
        [static_proposals, dynamic_proposals], POINTS, OLD_CLASS_MASK, PseudoLabelConfig()
    )
    assert list_valid_boxes(pseudo_boxes) == [(5, 0), (2.1, 1), (9, 0)]


def test_suppress_by_ground_truth_ignores_padding():
    pseudo_boxes = make_labelled_boxes(make_unit_cubes(0, 5, 9), 0, 1, 0)[None]
    gt_boxes = make_labelled_boxes(make_unit_cubes(0.2, 5), 2, -1)[None]
    remaining_boxes = suppress_by_ground_truth(pseudo_boxes, gt_boxes, 0.25)
    assert list_valid_boxes(remaining_boxes) == [(5, 1), (9, 0)]


@pytest.mark.parametrize(("mode", "expected"), [("paper", 0.189), ("off", 0.9), ("inverse", 0.997)])
def test_calibration_shift_changes_rare_class_probability(mode, expected):
    classes = make_class_infos("bathtub", count=113) + make_class_infos("chair", count=4357)
    logits = torch.tensor([0.9, 0.1]).log() + compute_calibration_shift(classes, mode)
    assert logits.softmax(0)[0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("form", "expected"), [("l2", 2**0.5 / 2), ("rms", 0.5**0.5), ("mse", 0.5)]
)
def test_distillation_compares_centred_old_logits(form, expected):
    student_logits = torch.tensor([[7, 5, 99], [4, 4, -99.0]])
    teacher_logits = torch.zeros(2, 2)
    assert compute_logit_distance(student_logits, teacher_logits, form) == pytest.approx(expected)


def test_consistency_matches_nearest_proposals():
    student_proposals = make_proposals((10, 1, [0.5, 0.5]), (0.5, 1, [0.5, 0.5]))
    teacher_proposals = make_proposals((0, 1, [1.0, 0]), (2, 1, [0.5, 0.5]))
    losses = compute_softmax_consistency(student_proposals, teacher_proposals)
    assert losses["center"] == pytest.approx((0.25 + 2.25) / 2 + (64 + 0.25) / 2)
    assert losses["class"] == pytest.approx(math.log(2) / 4)


def test_size_consistency_is_invariant_to_axis_swap():
    box = Boxes.unpack(torch.tensor([[[0, 0, 0, 3, 1, 1, 0.0]]]))
    proposals, swapped_proposals = (
        Proposals(boxes, torch.ones(1, 1), torch.ones(1, 1), torch.ones(1, 1, 1))
        for boxes in (box, swap_box_axes(box))
    )
    assert compute_softmax_consistency(proposals, swapped_proposals)["size"] == 0


def test_schedules_match_ramp_and_ema_formulas():
    assert [schedules.compute_ramp_weight(step, 30) for step in (0, 15, 30)] == pytest.approx(
        [math.exp(-5), math.exp(-1.25), 1]
    )
    assert schedules.compute_ramp_weight(0, 0) == 1
    decays = [
        schedules.compute_ema_decay(step, 12_000, (0.99, 0.999)) for step in (0, 90, 5000, 12_000)
    ]
    assert decays == pytest.approx([0, 0.9, 0.99, 0.999])


def test_postprocessing_averages_overlapping_boxes_with_swapped_axes():
    boxes = [
        [2, 0, 0, 2, 1, 1, 0.1],
        [2.2, 0, 0, 1.2, 2.2, 1, math.pi / 2 - 0.1],
        [9, 0, 0, 1, 1, 1, 0],
    ]
    scores = torch.ones(1, 3)
    proposals = Proposals(Boxes.unpack(torch.tensor([boxes])), scores, scores, scores[..., None])
    iou = ops.box_iou(proposals.boxes, proposals.boxes)[0, 0, 1].item()
    weight = iou / (1 + iou)
    detections = postprocessing.postprocess_proposals(proposals, POINTS)
    assert detections.quality.tolist() == [[1, 0, 1]]
    mean_box = [2 + 0.2 * weight, 0, 0, 2 + 0.2 * weight, 1 + 0.2 * weight, 1, 0.1 - 0.2 * weight]
    expected = torch.tensor([mean_box, boxes[2]])
    torch.testing.assert_close(detections.boxes.pack()[0, [0, 2]], expected)


def test_optimizer_matches_torch_muon_on_hidden_layers():
    initial_matrices = [torch.randn(shape) for shape in ((40, 64), (40, 64), (70, 33))]
    parameters, reference_parameters = (
        [torch.nn.Parameter(matrix.clone()) for matrix in initial_matrices] for _ in range(2)
    )
    bias = torch.nn.Parameter(torch.ones(1))
    optimizer = MuonAdamW([([*parameters, bias], 2.0)], weight_decay=0.1)
    reference_optimizer = torch.optim.Muon(
        reference_parameters, 0.02, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        for parameter, reference in zip(parameters, reference_parameters, strict=True):
            reference.grad = torch.randn_like(parameter)
            parameter.grad = reference.grad.clone()
        optimizer.step(torch.tensor(0.01))
        reference_optimizer.step()
    for initial, actual, expected in zip(
        initial_matrices, parameters, reference_parameters, strict=True
    ):
        # The tolerance allows for torch.optim.Muon's use of bfloat16.
        assert (actual - expected).norm() < 0.03 * (expected - initial).norm()
