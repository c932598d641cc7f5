import numpy as np
import pytest
import torch

from coteach3d.core.geometry.augmentation import AugmentationTransform
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.projection import (
    compute_area_2d,
    compute_iou_2d,
    get_box_corners,
    project_to_2d_box,
)
from coteach3d.core.geometry.rotations import make_axis_rotation
from coteach3d.core.training.feature_transfer import FeatureTransferLoss, match_proposals

CAMERA = Camera.from_look_at(np.array([0, -4, 1.5]), np.array([0, 0, 0.5]), 70, (320, 240))
PACKED_CAMERA = torch.tensor(CAMERA.pack()).float()


def test_camera_transform_preserves_pixels():
    xyz = np.random.default_rng(0).uniform(-1, 1, (50, 3))
    frame = Frame("mm", "-y")
    origin = np.array([5e5, 4e6, 30])
    transformed_camera = CAMERA.apply_linear_transform(
        frame.get_canonical_transform()
    ).shift_origin(origin)
    pixels, depth, _ = transformed_camera.project(frame.points_to_canonical(xyz) - origin)
    expected, depth_in_mm, _ = Camera(CAMERA.projection * 1000, CAMERA.size).project(xyz)
    assert np.allclose(depth, depth_in_mm / 1e6, atol=1e-8)
    assert np.allclose(
        pixels * np.maximum(depth, 0.05)[:, None] / depth[:, None], expected, atol=0.1
    )
    assert np.allclose(CAMERA.position, (0, -4, 1.5))


@pytest.mark.parametrize("seed", range(12))
def test_project_to_2d_box_contains_visible_interior_points(seed):
    rng = np.random.default_rng(seed)
    center = rng.uniform((-1, -5, 0), (1, 1, 1))
    size = rng.uniform(0.5, 4, 3)
    yaw = rng.uniform(-3, 3)
    center_and_size = np.r_[center, size]
    xyxy = project_to_2d_box(
        get_box_corners(Boxes.unpack(torch.tensor([*center_and_size, yaw]).float())), PACKED_CAMERA
    ).numpy()
    interior_points = (
        center + (rng.uniform(-0.5, 0.5, (5000, 3)) * size) @ make_axis_rotation(2, yaw).T
    )
    pixels, _, in_image_mask = CAMERA.project(interior_points)
    assert (
        (pixels[in_image_mask] >= xyxy[:2] - 0.01) & (pixels[in_image_mask] <= xyxy[2:] + 0.01)
    ).all()
    if in_image_mask.all():
        assert (
            compute_iou_2d(torch.tensor([*pixels.min(0), *pixels.max(0)]), torch.tensor(xyxy)) > 0.8
        )


def test_project_to_2d_box_has_zero_area_behind_camera():
    box = Boxes.unpack(torch.tensor([0.0, -8, 1, 1, 1, 1, 0]))
    assert compute_area_2d(project_to_2d_box(get_box_corners(box), PACKED_CAMERA)) == 0


def test_find_visible_points_excludes_occluded_points():
    x, z = np.meshgrid(np.arange(-1, 1, 0.03), np.arange(0, 1.5, 0.03))
    occluder = np.c_[x.ravel(), np.full(x.size, -2), z.ravel()]
    visible_indices, _ = CAMERA.find_visible_points(
        np.r_[[[0, 0, 0.5], [2.6, 0, 0.5]], occluder], 0.04
    )
    assert (0 in visible_indices, 1 in visible_indices) == (False, True)
    assert len(visible_indices) - 1 == CAMERA.project(occluder)[2].sum()


def test_match_proposals_matches_one_box_per_view():
    iou = torch.tensor([[[0.8, 0.5, 0], [0.9, 0.3, 0], [0.6, 0, 0], [0, 0, 0.1]]])
    box_indices, matched_mask = match_proposals(iou, torch.tensor([[0.0, 0, 1, 0]]))
    assert matched_mask.tolist() == [[True, True, True, False]]
    assert box_indices[0, :3].tolist() == [1, 0, 0]


def test_feature_transfer_loss_updates_only_matched_proposal_under_augmentation():
    boxes = Boxes.unpack(torch.tensor([[[-1.0, 0, 0.5, 1, 1, 1, 0.3], [1, 0, 0.5, 1, 1, 1, 0]]]))
    region = torch.cat(
        [
            PACKED_CAMERA,
            project_to_2d_box(get_box_corners(boxes[0, 1]), PACKED_CAMERA),
            torch.tensor([0.0, 1, 0]),
        ]
    )
    regions = torch.stack([region, torch.zeros_like(region)])[None]
    augmentation = AugmentationTransform(
        torch.tensor([True]), torch.tensor([0.4]), torch.tensor([[1.1, 1.1, 0.9]])
    )
    features = torch.randn(1, 2, 4, requires_grad=True)
    FeatureTransferLoss(4, 2, 1)(
        augmentation.transform_boxes(boxes), features, augmentation, regions
    ).backward()
    assert features.grad[0].any(1).tolist() == [False, True]
