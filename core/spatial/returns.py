"""A single pass that tells whether a scan has points without a return."""

from numpy import ndarray

from coteach3d.core.runtime.jit import jit_serial


@jit_serial
def count_missing_returns(coordinates: ndarray, max_coordinate: float) -> tuple[int, int]:
    """Count the points of `coordinates` [3 N] not within `max_coordinate`, and those at 0."""
    out_of_range_count = zero_count = 0
    for index in range(len(coordinates) // 3):
        x, y, z = coordinates[3 * index], coordinates[3 * index + 1], coordinates[3 * index + 2]
        is_in_range = (
            (abs(x) < max_coordinate) & (abs(y) < max_coordinate) & (abs(z) < max_coordinate)
        )
        out_of_range_count += not is_in_range
        zero_count += (x == 0) & (y == 0) & (z == 0)
    return out_of_range_count, zero_count
