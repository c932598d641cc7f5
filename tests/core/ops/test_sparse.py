"""Sparse convolution against torch's dense one, on every backend: values and gradients."""

import pytest
import torch
from torch.nn import functional

from coteach3d.core import ops
from coteach3d.core.detectors.cagroup3d.grids import (
    PaddedBatchIndex,
    SparseGrid,
    TrilinearInterpolation,
)
from coteach3d.core.ops.backends import use_backend

GRID_SIZE = 6  # cells per axis
MIN_CELL = -6  # the lowest cell coordinate


def make_sparse_grid(device, occupancy=0.3):
    occupied_cells = (
        (torch.rand(2, GRID_SIZE, GRID_SIZE, GRID_SIZE) < occupancy).nonzero().to(device)
    )
    return SparseGrid.from_cells(occupied_cells[:, 0], occupied_cells[:, 1:] + MIN_CELL)[0]


def get_dense_indices(grid, stride):
    return grid.batch_index, *(grid.cells - MIN_CELL // stride).T


def scatter_to_dense(grid, features, stride=1):
    volume = features.new_zeros(2, *[GRID_SIZE // stride] * 3, features.shape[1])
    return volume.index_put(get_dense_indices(grid, stride), features).movedim(-1, 1)


def gather_from_dense(grid, volume, stride=1):
    return volume.movedim(1, -1)[get_dense_indices(grid, stride)]


def assert_values_and_gradients_close(actual, expected, *inputs):
    output_grad = torch.randn_like(expected)
    for results in zip(
        *(
            (output, *torch.autograd.grad(output, inputs, output_grad))
            for output in (actual, expected)
        ),
        strict=True,
    ):
        torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


def make_convolution_inputs(grid, kernel_size, in_channels, out_channels):
    features = torch.randn(len(grid), in_channels, device=grid.keys.device, requires_grad=True)
    weight = torch.randn(
        kernel_size**3, in_channels, out_channels, device=features.device, requires_grad=True
    )
    return features, weight, weight.unflatten(0, (kernel_size,) * 3)


@pytest.mark.parametrize(
    ("kernel_size", "in_channels", "out_channels"), [(3, 5, 16), (3, 70, 21), (5, 8, 32)]
)
def test_sparse_conv_submanifold_matches_dense(device, kernel_size, in_channels, out_channels):
    grid = make_sparse_grid(device)
    features, weight, dense_weight = make_convolution_inputs(
        grid, kernel_size, in_channels, out_channels
    )
    expected = functional.conv3d(
        scatter_to_dense(grid, features),
        dense_weight.permute(4, 3, 0, 1, 2),
        padding=kernel_size // 2,
    )
    actual = ops.sparse_conv(features, weight, grid.get_submanifold_map(kernel_size))
    assert_values_and_gradients_close(actual, gather_from_dense(grid, expected), features, weight)


def test_sparse_conv_strided_matches_dense(device):
    downsampling = make_sparse_grid(device, 0.1).downsample(2)
    features, weight, dense_weight = make_convolution_inputs(downsampling.fine, 3, 9, 17)
    expected = functional.conv3d(
        scatter_to_dense(downsampling.fine, features),
        dense_weight.permute(4, 3, 0, 1, 2),
        None,
        2,
        1,
    )
    actual = ops.sparse_conv(features, weight, downsampling.down_kernel_map)
    assert_values_and_gradients_close(
        actual, gather_from_dense(downsampling.coarse, expected, 2), features, weight
    )


@pytest.mark.parametrize("stride", [2, 3])
def test_sparse_conv_transposed_matches_dense(device, stride):
    downsampling = make_sparse_grid(device, 0.1).downsample(stride)
    features, weight, dense_weight = make_convolution_inputs(downsampling.coarse, stride, 16, 7)
    volume = scatter_to_dense(downsampling.coarse, features, stride)
    expected = functional.conv_transpose3d(
        volume, dense_weight.permute(3, 4, 0, 1, 2), stride=stride
    )
    assert_values_and_gradients_close(
        ops.sparse_conv(features, weight, downsampling.up_kernel_map),
        gather_from_dense(downsampling.fine, expected),
        features,
        weight,
    )


def test_pooling_and_interpolation_match_dense_on_full_grid(device):
    downsampling = make_sparse_grid(device, 1).downsample(2)
    features = make_convolution_inputs(downsampling.fine, 1, 4, 1)[0]
    pooled_features = functional.avg_pool3d(scatter_to_dense(downsampling.fine, features), 2)
    expected = functional.interpolate(pooled_features, scale_factor=2, mode="trilinear")
    actual = TrilinearInterpolation.from_grids(downsampling.coarse, downsampling.fine, 2)(
        downsampling.pooling.average_by_cell(features)
    )
    assert_values_and_gradients_close(
        actual, gather_from_dense(downsampling.fine, expected), features
    )


@pytest.mark.parametrize("thread_count", [1, 2])
def test_sparse_conv_on_cpu_matches_reference_across_chunks(thread_count):
    cells = torch.randint(12, (3000, 3))
    grid = SparseGrid.from_cells(torch.randint(2, (3000,)), cells)[0]
    original_thread_count = torch.get_num_threads()
    features, weight, _ = make_convolution_inputs(grid, 3, 12, 20)
    with use_backend("reference"):
        expected = ops.sparse_conv(features, weight, SparseGrid(grid.keys).get_submanifold_map(3))
    torch.set_num_threads(thread_count)
    try:
        assert_values_and_gradients_close(
            ops.sparse_conv(features, weight, grid.get_submanifold_map(3)),
            expected,
            features,
            weight,
        )
    finally:
        torch.set_num_threads(original_thread_count)


@pytest.mark.parametrize("key_count", [1, 3, 500])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_find_keys_matches_dict_lookup(device, key_count, is_sorted):
    keys = torch.randint(900, (key_count,)).unique()
    queries = torch.randint(-5, 905, (700,))
    queries = queries.sort().values if is_sorted else queries
    shifts = torch.tensor([-40, 0, 1])
    index_by_key = {key: index for index, key in enumerate(keys.tolist())}
    expected = [
        [index_by_key.get(query + shift, -1) for query in queries.tolist()]
        for shift in shifts.tolist()
    ]
    assert (
        ops.find_keys(*(tensor.to(device) for tensor in (keys, queries, shifts))).tolist()
        == expected
    )


def test_sparse_grid_keeps_batch_index_of_out_of_range_cells():
    cells = torch.tensor([[1e9, -1e9, 1e9], [-1e9, 1e9, -1e9]])
    grid = SparseGrid.from_cells(torch.tensor([0, 1]), cells)[0]
    assert grid.batch_index.tolist() == [0, 1]
    assert (grid.get_submanifold_map(9).table >= 0).sum() == 2


def test_padded_batch_index_pads_each_cloud():
    padded_index = PaddedBatchIndex.from_batch_index(torch.tensor([1, 0, 1, 2, 1]))
    padded_values = padded_index(torch.arange(10, 15)).where(padded_index.valid_mask, 0)
    assert padded_values.tolist() == [[11, 0, 0], [10, 12, 14], [13, 0, 0]]
