import pytest
import torch
from scipy.optimize import linear_sum_assignment

from coteach3d.core import ops


@pytest.mark.parametrize(("row_count", "column_count"), [(1, 3), (5, 7), (9, 4), (12, 40)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_solve_assignment_minimises_cost(device, row_count, column_count, has_ties):
    cost = torch.randn(4, row_count, column_count)
    cost = cost.round() if has_ties else cost
    valid_mask = torch.rand(4, row_count) < 0.8
    assignment = ops.solve_assignment(cost.to(device), valid_mask.to(device)).cpu()
    for assigned_rows, sample_cost, row_mask in zip(assignment, cost, valid_mask, strict=True):
        expected_rows = row_mask.nonzero()[:column_count, 0]
        assigned_columns = (assigned_rows >= 0).nonzero()[:, 0]
        assert assigned_rows[assigned_columns].sort().values.tolist() == expected_rows.tolist()
        min_cost = sample_cost[expected_rows][
            linear_sum_assignment(sample_cost[expected_rows])
        ].sum()
        torch.testing.assert_close(
            sample_cost[assigned_rows[assigned_columns], assigned_columns].sum(), min_cost
        )
