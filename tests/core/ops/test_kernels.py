"""Each fast backend against the reference. Without a GPU, Triton runs in its interpreter."""

import pytest
import torch

from coteach3d.core import ops
from coteach3d.core.geometry.boxes import Boxes
from coteach3d.core.ops.backends import load_backend, use_backend
from coteach3d.core.ops.layers import LayerParameters, NormParameters
from support.boxes import make_random_boxes, swap_box_axes


def move_to_device(argument, device):
    if isinstance(argument, Boxes):
        return Boxes.unpack(argument.pack().to(device))
    return argument.to(device) if isinstance(argument, torch.Tensor) else argument


@pytest.fixture(params=["cpu", "gpu"])
def assert_matches_reference(request):
    backend = request.param
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2 if backend == "cpu" else thread_count)
    if backend == "gpu":
        pytest.importorskip("triton")
    device = "cuda" if backend == "gpu" and torch.cuda.is_available() else "cpu"

    def compare_outputs(operator, *arguments, tolerance=5e-5):
        with use_backend("reference"):
            expected = operator(*arguments)
        with use_backend(backend):
            actual = operator(*(move_to_device(argument, device) for argument in arguments))
        is_exact = isinstance(expected, torch.Tensor) and not expected.is_floating_point()
        tolerance = 0 if is_exact else tolerance
        torch.testing.assert_close(
            actual, expected, atol=tolerance, rtol=tolerance, check_device=False
        )

    yield compare_outputs
    torch.set_num_threads(thread_count)


def make_uniform_points(*shape):
    return torch.rand(*shape, 3) * 4


def make_grid_points(*shape):
    """Return integer coordinates, so that there are many ties and duplicate points."""
    return torch.randint(5, (*shape, 3)).float()


parametrize_point_distribution = pytest.mark.parametrize(
    "make_points", [make_uniform_points, make_grid_points]
)


@parametrize_point_distribution
@pytest.mark.parametrize("point_count", [1, 7, 513, 4000])
def test_farthest_point_sample_matches_reference(
    assert_matches_reference, make_points, point_count
):
    assert_matches_reference(ops.farthest_point_sample, make_points(2, point_count), 24)


@parametrize_point_distribution
@pytest.mark.parametrize(
    ("point_count", "sample_count", "round_count"),
    [(1, 3, 1), (300, 40, 0), (700, 60, 6), (700, 30, 25)],
)
def test_sample_in_rounds_is_exact_for_any_round_count(
    make_points, point_count, sample_count, round_count
):
    pytest.importorskip("triton")
    from coteach3d.core.ops.gpu.sampling_rounds import sample_in_rounds

    xyz = make_points(2, point_count)
    sample_indices = sample_in_rounds(
        xyz.cuda() if torch.cuda.is_available() else xyz, sample_count, round_count
    )
    assert torch.equal(
        sample_indices.cpu(), load_backend("reference").farthest_point_sample(xyz, sample_count)
    )


@parametrize_point_distribution
@pytest.mark.parametrize(
    ("point_count", "radius", "neighbour_count"),
    [(1, 2, 3), (64, 1, 5), (1100, 0.4, 16), (5000, 0.3, 12)],
)
def test_ball_query_matches_reference(
    assert_matches_reference, make_points, point_count, radius, neighbour_count
):
    centers = torch.cat([make_points(2, 9), torch.full((2, 1, 3), 99.0)], dim=1)
    assert_matches_reference(
        ops.ball_query, make_points(2, point_count), centers, radius, neighbour_count
    )


@parametrize_point_distribution
@pytest.mark.parametrize(("point_count", "query_count"), [(3, 1), (40, 131)])
def test_three_nn_matches_reference(
    assert_matches_reference, make_points, point_count, query_count
):
    assert_matches_reference(ops.three_nn, make_points(2, point_count), make_points(2, query_count))


def wrap_with_gradients(operator, *input_indices):
    """Wrap `operator` to return its output, then the gradients of arguments `input_indices`."""

    def compute_output_and_gradients(*arguments):
        arguments = [
            argument.clone().requires_grad_(index in input_indices)
            for index, argument in enumerate(arguments)
        ]
        output = operator(*arguments)
        output_grad = torch.arange(output.numel(), device=output.device).view_as(output).sin()
        return [
            output,
            *torch.autograd.grad(
                output, [arguments[index] for index in input_indices], output_grad
            ),
        ]

    return compute_output_and_gradients


@pytest.mark.parametrize("width", [1, 3, 70])
def test_group_points_matches_reference(assert_matches_reference, width):
    assert_matches_reference(
        wrap_with_gradients(ops.group_points, 0),
        torch.randn(2, 30, width),
        torch.randint(30, (2, 21, 5)),
    )


def test_three_interpolate_matches_reference(assert_matches_reference):
    def interpolate_features(xyz, features, queries):
        return ops.three_interpolate(features, *ops.three_nn(xyz, queries))

    xyz = make_uniform_points(2, 12)
    queries = torch.cat([xyz[:, :2], make_uniform_points(2, 20)], dim=1)
    assert_matches_reference(
        wrap_with_gradients(interpolate_features, 1), xyz, torch.randn(2, 12, 9), queries
    )


def test_compute_ball_offsets_matches_reference(assert_matches_reference):
    assert_matches_reference(
        ops.compute_ball_offsets,
        make_uniform_points(2, 30),
        make_uniform_points(2, 70),
        torch.randint(30, (2, 70, 5)),
        0.4,
    )


def make_norm_tensors(width):
    return [torch.randn(width), torch.randn(width), torch.randn(width), torch.rand(width) + 0.5]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(5, 1), (3, 170, 19)])
def test_batch_norm_relu_and_running_statistics_match_reference(
    assert_matches_reference, shape, training
):
    def apply_norm_relu(features, *norm_tensors):
        output = ops.batch_norm_relu(features, NormParameters(*norm_tensors), training)
        return torch.cat([output.flatten(), *norm_tensors[2:]])

    features = torch.randn(shape) + 30 * training
    assert_matches_reference(
        wrap_with_gradients(apply_norm_relu, 0, 1, 2),
        features,
        *make_norm_tensors(shape[-1]),
        tolerance=3e-4,
    )


@pytest.mark.parametrize("mode", ["training", "frozen statistics", "inference"])
@pytest.mark.parametrize(
    ("ball_count", "neighbour_count", "column_count", "widths"),
    [(3, 1, 3, (4, 5)), (21, 6, 4, (19, 24, 70))],
)
def test_set_abstraction_matches_reference(
    assert_matches_reference, mode, ball_count, neighbour_count, column_count, widths
):
    def apply_set_abstraction(offsets, neighbour_indices, projected_features, *layer_tensors):
        layers = [
            LayerParameters(
                layer_tensors[index], NormParameters(*layer_tensors[index + 1 : index + 5])
            )
            for index in range(0, len(layer_tensors), 5)
        ]
        features = projected_features if column_count == 3 else None
        return ops.set_abstraction(offsets, neighbour_indices, features, layers, mode == "training")

    arguments = [
        torch.randn(2, ball_count, neighbour_count, 4),
        torch.randint(30, (2, ball_count, neighbour_count)),
    ]
    arguments.append(torch.randn(2, 30, widths[0]))
    for in_features, out_features in zip((column_count, *widths), widths, strict=False):
        arguments += [
            torch.randn(out_features, in_features) / in_features**0.5,
            *make_norm_tensors(out_features),
        ]
    if mode == "inference":  # a GPU multiplies in half precision
        assert_matches_reference(apply_set_abstraction, *arguments, tolerance=1e-2)
    else:
        trainable_indices = [index for index in range(3, len(arguments)) if (index - 3) % 5 < 3] + [
            2
        ] * (column_count == 3)
        assert_matches_reference(
            wrap_with_gradients(apply_set_abstraction, *trainable_indices),
            *arguments,
            tolerance=1e-3,
        )


def test_set_abstraction_in_cpu_bfloat16_is_close_to_float32(monkeypatch):
    offsets = torch.randn(1, 512, 16, 4)
    neighbour_indices = torch.randint(30, (1, 512, 16))
    layers = [
        LayerParameters(torch.randn(64, width) / width**0.5, NormParameters(*make_norm_tensors(64)))
        for width in (3, 64, 64)
    ]
    arguments = (offsets, neighbour_indices, torch.randn(1, 30, 64), layers, False)
    float32_output = ops.set_abstraction(*arguments)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    monkeypatch.setattr("coteach3d.core.ops.cpu.abstraction._supports_bfloat16", lambda: True)
    assert (
        0 < (ops.set_abstraction(*arguments) - float32_output).norm() < 0.01 * float32_output.norm()
    )


@pytest.mark.pointnet2_ops
def test_pointnet2_ops_matches_triton_kernels():
    xyz = make_uniform_points(4, 20_000).cuda() + 1

    def search_neighbours():
        centers = ops.group_points(xyz, sample_indices := ops.farthest_point_sample(xyz, 512))
        neighbour_indices = ops.ball_query(xyz, xyz[:, :2048], 0.3, 16)
        return sample_indices, neighbour_indices, ops.three_nn(centers, xyz[:, :999])[0]

    triton_outputs = search_neighbours()
    with use_backend("pointnet2_ops"):
        for expected, actual in zip(triton_outputs, search_neighbours(), strict=True):
            # The extension's fused multiply-adds may round a distance differently.
            assert (expected == actual).float().mean() > 0.999


@pytest.mark.parametrize(("point_count", "box_count"), [(1, 1), (1500, 7), (10, 0)])
def test_points_in_boxes_matches_reference(assert_matches_reference, point_count, box_count):
    assert_matches_reference(
        ops.points_in_boxes, make_uniform_points(2, point_count), make_random_boxes(2, box_count)
    )
    assert_matches_reference(
        ops.has_min_points,
        make_uniform_points(2, 3 * point_count),
        make_random_boxes(2, box_count),
        60,
    )


@pytest.mark.parametrize(("first_count", "second_count"), [(1, 1), (12, 140), (0, 3), (3, 0)])
def test_box_iou_matches_reference(assert_matches_reference, first_count, second_count):
    assert_matches_reference(
        ops.box_iou, make_random_boxes(2, first_count), make_random_boxes(2, second_count)
    )


def test_box_iou_matches_reference_for_coincident_edges(assert_matches_reference):
    right_angle_yaws = torch.randint(-2, 3, (1, 30)) * torch.pi / 2
    aligned_boxes = Boxes(
        make_grid_points(1, 30) / 2, make_grid_points(1, 30) + 1, right_angle_yaws
    )
    assert_matches_reference(ops.box_iou, aligned_boxes, aligned_boxes)
    rotated_boxes = make_random_boxes(1, 20)
    assert_matches_reference(ops.box_iou, rotated_boxes, swap_box_axes(rotated_boxes))


@pytest.mark.parametrize("box_count", [0, 1, 37])
def test_nms_matches_reference(assert_matches_reference, box_count):
    score = torch.randint(9, (2, box_count)).float()
    candidate_mask = torch.rand(2, box_count) < 0.8
    assert_matches_reference(
        ops.nms, torch.rand(2, box_count, box_count) < 0.1, score, candidate_mask
    )
