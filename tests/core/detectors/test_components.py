"""Tests of the components specific to 3DETR and CAGroup3D."""

import math

import pytest
import torch

from coteach3d.core import ops
from coteach3d.core.detectors.cagroup3d import focal, roi_head
from coteach3d.core.detectors.cagroup3d.loss import compute_centreness
from coteach3d.core.detectors.detr3d import attention, config
from coteach3d.core.detectors.detr3d.loss import compute_generalised_iou
from coteach3d.core.detectors.protocol import ClassInfo
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.model.factory import create_untrained_model
from support.boxes import make_random_boxes, swap_box_axes
from support.models import make_class_infos


def make_cubes(*x_positions):
    center = torch.tensor([[[x, 0.0, 0.0] for x in x_positions]])
    return Boxes(center, torch.ones_like(center), torch.zeros(1, len(x_positions)))


def test_generalised_iou_decreases_for_disjoint_boxes():
    reference_box = make_cubes(0)
    shifted_boxes = make_cubes(0, 0.5, 1, 3)
    giou = compute_generalised_iou(
        ops.box_iou(reference_box, shifted_boxes), reference_box, shifted_boxes
    )
    torch.testing.assert_close(giou, torch.tensor([[[1, 1 / 3, 0, -0.5]]]))


def run_attention(detr_config, xyz, tokens, mask_radius=None):
    torch.manual_seed(0)
    layer = attention.Attention(detr_config).train(False)
    return layer(
        tokens,
        tokens,
        tokens,
        attention.AttentionBias.from_positions(xyz, xyz, detr_config, mask_radius),
    )


@pytest.mark.parametrize(
    "detr_config", [config.SMALL_CONFIG, config.PAPER_CONFIG], ids=["ranges", "no_ranges"]
)
@pytest.mark.parametrize("mask_radius", [None, 0.7])
def test_fused_attention_matches_unfused_after_translation(detr_config, mask_radius, monkeypatch):
    xyz = torch.rand(2, 40, 3) * 2
    tokens = torch.randn(2, 40, detr_config.width)
    unfused_output = run_attention(detr_config, xyz, tokens, mask_radius)
    monkeypatch.setattr(attention, "MAX_UNFUSED_TOKENS", 0)
    torch.testing.assert_close(
        run_attention(detr_config, xyz + 3, tokens, mask_radius), unfused_output, atol=1e-4, rtol=0
    )


def test_attention_ignores_tokens_beyond_mask_radius():
    xyz = make_cubes(0, 0.3, 2).center
    tokens = torch.randn(1, 3, config.PAPER_CONFIG.width)
    changed_tokens = tokens * torch.tensor([1, 1, -1])[:, None]
    for mask_radius, expect_equal in ((0.5, True), (2.5, False)):
        output, changed_output = (
            run_attention(config.PAPER_CONFIG, xyz, inputs, mask_radius)[0, 0]
            for inputs in (tokens, changed_tokens)
        )
        assert torch.equal(output, changed_output) == expect_equal


@torch.no_grad()
def test_add_classes_preserves_3detr_background_logit():
    detector = create_untrained_model("3detr", "small").detector.train(False)
    points = torch.rand(1, 999, 3)
    detector.add_classes(make_class_infos("a", "b"))
    original_logits = detector(points).heads[0].logits
    detector.add_classes(make_class_infos("c"))
    assert torch.equal(detector(points).heads[0].logits[..., :3], original_logits)


@pytest.mark.parametrize("logit", [-3.0, -0.5, 0.0, 1.5])
def test_focal_log_odds_minimise_expected_loss(logit):
    logit = torch.tensor(logit, requires_grad=True)
    probability = focal.compute_log_odds(logit.detach()).sigmoid()
    losses = focal.compute_focal_loss(logit, torch.tensor([True, False]))
    (probability * losses[0] + (1 - probability) * losses[1]).backward()
    assert logit.grad.abs() < 1e-6


def test_box_deltas_round_trip_for_any_parameterisation():
    proposals = make_random_boxes(2, 30)
    target_boxes = make_random_boxes(2, 30)
    proposals, target_boxes = (
        Boxes(boxes.center, 0.5 + torch.rand(2, 30, 3), boxes.yaw)
        for boxes in (proposals, target_boxes)
    )
    deltas = roi_head.encode_box_deltas(proposals, target_boxes)
    assert deltas[..., 6].abs().max() <= math.pi / 4 + 1e-5
    torch.testing.assert_close(
        roi_head.encode_box_deltas(proposals, swap_box_axes(target_boxes)), deltas
    )
    iou = ops.box_iou(roi_head.apply_box_deltas(proposals, deltas), target_boxes).diagonal(
        dim1=1, dim2=2
    )
    assert iou.min() > 0.999


def test_centreness_decreases_from_center_to_faces():
    centreness = compute_centreness(make_cubes(0, 0.265, 0.53, 2).center, make_cubes(0))
    torch.testing.assert_close(
        centreness, torch.tensor([[[1, (1 / 3) ** 0.5, 0, 0]]]), atol=1e-3, rtol=0
    )


def test_add_classes_creates_grouper_with_class_size():
    detector = create_untrained_model("cagroup3d", "small").detector
    detector.add_classes(make_class_infos("a"))
    bed_class = ClassInfo("bed", 1, (2.0, 0.5, 0.7))
    added_parameters = detector.add_classes([bed_class])
    existing_grouper, new_grouper = detector.typed_heads[0].groupers
    assert set(new_grouper.parameters()) < set(added_parameters)
    assert (existing_grouper.size.tolist(), new_grouper.size.tolist()) == (
        [1, 1, 1],
        pytest.approx([1, 1, 0.7]),
    )
