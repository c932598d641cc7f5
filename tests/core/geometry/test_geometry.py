import math
from typing import get_args

import numpy as np
import pytest
import torch

from coteach3d.core import ops
from coteach3d.core.detectors.common import box_coder
from coteach3d.core.geometry.augmentation import AugmentationTransform
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.schemas.choices import Unit, UpAxis
from support.boxes import make_random_boxes, make_unit_cubes, swap_box_axes


def test_augmentation_preserves_points_in_boxes():
    xyz = torch.rand(6, 400, 3) * 3
    boxes = make_random_boxes(6, 5)
    augmentation = AugmentationTransform(
        torch.arange(6) % 2 == 0, torch.randn(6) * 2, torch.rand(6, 2)[:, [0, 0, 1]] + 0.5
    )
    inside_mask = ops.points_in_boxes(xyz, boxes)
    assert inside_mask.any()
    assert torch.equal(
        ops.points_in_boxes(
            augmentation.transform_points(xyz), augmentation.transform_boxes(boxes)
        ),
        inside_mask,
    )


def test_augmentation_mirrors_then_rotates_then_scales():
    augmentation = AugmentationTransform(
        torch.tensor([True, False]), torch.full((2,), math.pi / 2), torch.tensor([[2.0, 2, 3]] * 2)
    )
    actual = augmentation.transform_points(torch.tensor([[[1.0, 2, 3]]] * 2))
    torch.testing.assert_close(actual, torch.tensor([[[-4.0, -2, 9]], [[-4, 2, 9]]]))


def test_augmentation_mirror_reflects_yaw():
    zero_yaw_boxes = make_unit_cubes(1)[None]
    mirrored_boxes = AugmentationTransform(
        torch.tensor([True]), torch.zeros(1), torch.ones(1, 3)
    ).transform_boxes(zero_yaw_boxes)
    assert mirrored_boxes.yaw.item() == pytest.approx(math.pi)


@pytest.mark.parametrize("up", get_args(UpAxis))
@pytest.mark.parametrize("unit", get_args(Unit))
def test_frame_is_right_handed_and_invertible(up, unit):
    frame = Frame(unit, up)
    boxes = make_random_boxes(9).pack().double().numpy()
    assert np.linalg.det(frame.points_to_canonical(np.eye(3))) > 0
    np.testing.assert_allclose(frame.boxes_from_canonical(frame.boxes_to_canonical(boxes)), boxes)


@pytest.mark.parametrize(
    ("up", "expected"),
    [("z", [1, 2, 3]), ("y", [1, -3, 2]), ("-y", [1, 3, -2]), ("x", [2, 3, 1])],
)
def test_frame_converts_points_to_canonical(up, expected):
    np.testing.assert_allclose(
        Frame("mm", up).points_to_canonical(np.array([[1e3, 2e3, 3e3]])), [expected]
    )


@pytest.mark.parametrize("facing", [False, True])
def test_box_coder_round_trips(facing):
    boxes = make_random_boxes(1, 200)
    boxes.size[:, :20, 1] = boxes.size[:, :20, 0]
    decoded_boxes = box_coder.decode_boxes(
        boxes.center, box_coder.encode_boxes(boxes), torch.full((1, 200), facing)
    )
    assert ops.box_iou(boxes, decoded_boxes)[0].diagonal().min() > 0.999
    if facing:
        torch.testing.assert_close(decoded_boxes.yaw, boxes.yaw, atol=1e-4, rtol=0)
    else:
        assert (decoded_boxes.size[..., 0] >= decoded_boxes.size[..., 1] - 1e-5).all()


def test_box_coder_is_invariant_to_equivalent_parameterisations():
    boxes = make_random_boxes(50)
    for equivalent_boxes in (
        swap_box_axes(boxes),
        Boxes(boxes.center, boxes.size, boxes.yaw + math.pi),
    ):
        codes = (
            box_coder.encode_boxes(variant)[:, : box_coder.FACING_COLUMNS.start]
            for variant in (boxes, equivalent_boxes)
        )
        torch.testing.assert_close(*codes, atol=1e-5, rtol=0)
