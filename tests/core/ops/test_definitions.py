"""The operators against analytically computed values."""

import math

import pytest
import torch

from coteach3d.core import ops
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.ops.backends import use_backend
from coteach3d.core.ops.layers import LayerParameters, NormParameters
from support.boxes import make_random_boxes, make_unit_cubes, swap_box_axes


@pytest.fixture(params=["reference", "cpu"], autouse=True)
def select_backend(request):
    with use_backend(request.param):
        yield


def make_points_on_x_axis(*x_coordinates):
    return torch.tensor([[[x, 0.0, 0.0] for x in x_coordinates]])


def test_farthest_point_sample_starts_at_index_zero_and_maximises_distance():
    assert ops.farthest_point_sample(make_points_on_x_axis(0, 1, 10, 4, 6), 4).tolist() == [
        [0, 2, 3, 4]
    ]


def test_farthest_point_sample_of_samples_returns_prefix():
    xyz = torch.rand(2, 500, 3)
    samples = ops.group_points(xyz, ops.farthest_point_sample(xyz, 64))
    assert ops.farthest_point_sample(samples, 32).tolist() == [list(range(32))] * 2


def test_ball_query_excludes_boundary_and_pads_with_first_index():
    neighbour_indices = ops.ball_query(
        make_points_on_x_axis(5, 0.9, 1, 0.1), make_points_on_x_axis(0, 50), 1.0, 3
    )
    assert neighbour_indices.tolist() == [[[1, 3, 1], [0, 0, 0]]]


def test_three_interpolate_weights_by_inverse_distance():
    features = torch.tensor([[[7.0], [0.0], [0.0], [100.0]]])
    assert ops.three_interpolate(
        features, *ops.three_nn(make_points_on_x_axis(1, 2, 4, 9), make_points_on_x_axis(0))
    ).item() == pytest.approx(4)


def test_set_abstraction_max_pools_neighbour_features():
    xyz = make_points_on_x_axis(1, 2, 5)
    neighbour_indices = torch.tensor([[[0, 1]]])
    offsets = ops.compute_ball_offsets(
        xyz + torch.tensor([0, 0, 7]), make_points_on_x_axis(1), neighbour_indices, 2.0
    )
    assert offsets.tolist() == [[[[0, 0, 3.5, 7], [0.5, 0, 3.5, 7]]]]
    doubling_norm = NormParameters(*torch.tensor([[2.0], [0], [0], [1]]))
    layers = [
        LayerParameters(torch.tensor([[4.0, 0, 0]]), doubling_norm),
        LayerParameters(torch.ones(1, 1), doubling_norm),
    ]
    projected_features = torch.tensor([[[1.0], [3], [99]]])
    assert ops.set_abstraction(
        offsets, neighbour_indices, projected_features, layers, False
    ).item() == pytest.approx(20, 1e-4)


def test_points_in_boxes_uses_counter_clockwise_yaw():
    narrow_box = Boxes.unpack(torch.tensor([[[0, 0, 0, 4, 0.2, 1, math.pi / 4]]]))
    points = torch.tensor([[[1, 1, 0], [1, -1, 0], [1, 1, 0.6]]])
    assert ops.points_in_boxes(points, narrow_box).tolist() == [[[True, False, False]]]


@pytest.mark.parametrize(
    ("packed_box", "expected"),
    [
        ([0, 0, 0, 1, 1, 1, 0], 1),
        ([0.5, 0, 0, 1, 1, 1, 0], 1 / 3),
        ([0, 0, 0.5, 1, 1, 1, math.pi], 1 / 3),
        ([0, 0, 0, 1, 1, 1, math.pi / 4], 1 / math.sqrt(2)),
        ([0, 0, 0, 2, 2, 2, 0.3], 1 / 8),
        ([1, 0, 0, 1, 1, 1, 0], 0),
        ([0, 0, 3, 1, 1, 1, 0], 0),
    ],
)
def test_box_iou_matches_analytic_values(packed_box, expected):
    iou = ops.box_iou(make_unit_cubes(0)[None], Boxes.unpack(torch.tensor([[packed_box]]).float()))
    assert iou.item() == pytest.approx(expected, abs=1e-6)


def test_box_iou_is_symmetric_and_invariant_to_axis_swap():
    first_boxes = make_random_boxes(1, 25)
    second_boxes = make_random_boxes(1, 25)
    iou = ops.box_iou(first_boxes, second_boxes)
    assert iou.max() > 0.1
    torch.testing.assert_close(iou, ops.box_iou(second_boxes, swap_box_axes(first_boxes)).mT)


def test_nms_ignores_overlaps_of_suppressed_boxes():
    boxes = make_unit_cubes(0.5, 0, 1)[None]
    candidate_mask = torch.ones(1, 3, dtype=torch.bool)
    score = torch.tensor([[0.8, 0.9, 0.7]])
    overlap_mask = ops.box_iou(boxes, boxes) > 0.25
    assert ops.nms(overlap_mask, score, candidate_mask).tolist() == [[False, True, True]]
