"""Inference of the dtype and the column count of a headerless .bin file from its values."""

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans.raw_points import check_point_limit

SAMPLE_SIZE = 4096  # values
MIN_VALUE_COUNT = 256  # fewer values are not evidence of a dtype or a column count
QUANTILE_COUNT = 16
CANDIDATE_COLUMN_COUNTS = range(3, 17)
MIN_INFORMATION = 0.1  # nats; below it, the columns are indistinguishable
MIN_INFORMATION_GAIN = 0.02  # nats; below it, a multiple of a column count explains nothing more
MAX_MULTIPLE_COLUMN_COUNT = 9  # a longer period of whole rows comes from interleaved LiDAR beams
MAX_INTENSITY = 65535
COLUMNS_REMEDY = "Give `columns`: 3 for x, y, z, 4 for KITTI, 5 for nuScenes, 6 with colour."


def _sample_indices(value_count: int) -> ndarray:
    """Return at most SAMPLE_SIZE indices. They are random, because a stride would alias columns."""
    if value_count <= SAMPLE_SIZE:
        return np.arange(value_count)
    return np.random.default_rng(0).integers(value_count, size=SAMPLE_SIZE)


def _decode_values(data: bytes) -> ndarray:
    """Return `data` as [V] little-endian float32, or as float64 if its bit patterns are float64.

    The low word of a float64 is mantissa bits, which rarely form a float32 of ordinary magnitude.
    """
    words = np.frombuffer(data, "<f4", len(data) // 4)
    float64_values = np.frombuffer(data, "<f8", len(data) // 8)
    indices = _sample_indices(len(float64_values))
    indices = indices[np.abs(words[2 * indices + 1]) > 0]  # zero and NaN fit both dtypes
    if len(indices) < MIN_VALUE_COUNT // 4:
        return words
    low_words, magnitudes = np.abs(words[2 * indices]), np.abs(float64_values[indices])
    float32_fraction = ((low_words > 1e-6) & (low_words < 1e8)).mean()
    float64_fraction = ((magnitudes > 1e-20) & (magnitudes < 1e20)).mean()
    return float64_values if float32_fraction < 0.4 and float64_fraction > 0.99 else words


def _compute_entropy(codes: ndarray) -> float:
    """Return the entropy of the non-negative integer `codes` [S] in nats, corrected for bias."""
    counts = np.bincount(codes)
    frequencies = counts[counts > 0] / len(codes)
    return float(-frequencies @ np.log(frequencies) + (len(frequencies) - 1) / (2 * len(codes)))


def _measure_column_information(values: ndarray, column_counts: list[int]) -> dict[int, float]:
    """Return the mutual information of a value and its column in nats, by column count.

    It is highest for the true count and its multiples, as any other count mixes the fields.
    """
    indices = _sample_indices(len(values))
    sample = values[indices]
    edges = np.sort(sample)[np.arange(1, QUANTILE_COUNT) * len(sample) // QUANTILE_COUNT]
    quantiles = np.searchsorted(edges, sample, side="right")
    quantile_entropy = _compute_entropy(quantiles)
    information = {}
    for column_count in column_counts:
        columns = indices % column_count
        joint_entropy = _compute_entropy(columns * QUANTILE_COUNT + quantiles)
        information[column_count] = quantile_entropy + _compute_entropy(columns) - joint_entropy
    return information


def _estimate_column_count(values: ndarray, assumed_count: int | None) -> int | None:
    """Return the column count of the flat `values` [V], or None if they are inconclusive.

    `assumed_count` is returned unless the values clearly contradict it.
    """
    candidates = {*CANDIDATE_COLUMN_COUNTS, assumed_count or CANDIDATE_COLUMN_COUNTS[0]}
    column_counts = sorted(count for count in candidates if len(values) % count == 0)
    if len(values) < MIN_VALUE_COUNT or not column_counts:
        return None
    information = _measure_column_information(values, column_counts)
    max_information = max(information.values())
    if max_information < MIN_INFORMATION + 50 / len(values):  # the second term is sampling noise
        return None
    best_count = next(count for count in information if information[count] > 0.9 * max_information)
    if assumed_count not in information:
        return best_count
    if assumed_count % best_count == 0:  # a row of `assumed_count` would hold several points
        information_gain = information[assumed_count] - information[best_count]
        return best_count if information_gain < MIN_INFORMATION_GAIN else assumed_count
    is_interleaved = best_count % assumed_count == 0 and best_count > MAX_MULTIPLE_COLUMN_COUNT
    is_comparable = information[assumed_count] > 0.7 * max_information
    return assumed_count if is_interleaved or is_comparable else best_count


def _matches_lidar_layout(values: ndarray, column_count: int) -> bool:
    """Return whether the flat `values` fit KITTI's layout (`column_count` 4) or nuScenes' (5)."""
    if len(values) % column_count or len(values) < 16 * column_count:
        return False
    rows = values.reshape(-1, column_count)
    attributes = rows[:, 3:]
    if not attributes.min() >= 0 or (column_count == 5 and (rows[:, 4] % 1).any()):
        return False
    row_pairs = rows[: len(rows) // 2 * 2].reshape(-1, 2, column_count)
    extents = np.abs(row_pairs[:: 1 + len(rows) // SAMPLE_SIZE, :, :3]).max(0)  # [2, 3]
    if not (extents.min() > 1 and extents.max() < 1000):
        return False
    estimated_count = _estimate_column_count(values, column_count)
    if estimated_count is None:  # only the standard ranges exclude misplaced coordinates
        return bool(attributes.max() <= (1 if column_count == 4 else 255))
    return estimated_count == column_count and bool(attributes.max() <= MAX_INTENSITY)


def _infer_column_count(values: ndarray) -> int:
    """Return the column count of the LiDAR layout that the flat `values` [V] fit."""
    column_counts = [count for count in (4, 5) if _matches_lidar_layout(values, count)]
    if len(column_counts) == 1:
        return column_counts[0]
    estimated_count = _estimate_column_count(values, None)
    raise BadInputError(
        "the file has no header, and its values match neither KITTI's layout nor nuScenes'",
        remedy=f"Give `columns`: {estimated_count} fits the values, read as {values.dtype.name}."
        if estimated_count
        else COLUMNS_REMEDY,
    )


def decode_rows(data: bytes, columns: str | None) -> ndarray:
    """Return `data` as [N, C] float32 or float64. Reject `columns` if the values contradict it."""
    values = _decode_values(data)
    check_point_limit(len(values) // 6)
    if not columns:
        column_count = _infer_column_count(values)
    else:
        column_count = int(columns) if columns.isdecimal() else columns.count(",") + 1
        estimated_count = _estimate_column_count(values, column_count)
        if estimated_count not in (None, column_count):
            raise BadInputError(
                f"`columns` specifies {column_count} columns, but the values repeat in rows of "
                f"{estimated_count} {values.dtype.name}",
                remedy=f"Give `columns`: {estimated_count} fits. "
                f"If {column_count} is correct, save the points as .npy.",
            )
    if len(data) % (row_bytes := values.itemsize * column_count):
        raise BadInputError(
            f"the file is {len(data):,} bytes; expected a multiple of {row_bytes} "
            f"({column_count} {values.dtype.name} per point)",
            remedy="Check that the file is complete, and that `columns` is correct.",
        )
    return values.reshape(-1, column_count)
