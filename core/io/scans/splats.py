"""The centres and colours of the visible Gaussian splats in a plain or compressed PLY file."""

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans.raw_points import RGB_COLUMNS, records_to_columns

MIN_OPACITY = 0.1
SPHERICAL_HARMONIC_0 = 0.5 / np.sqrt(np.pi)  # the basis function of the f_dc coefficients
SPLATS_PER_CHUNK = 256
POSITION_BIT_FIELDS = {"x": (21, 11), "y": (11, 10), "z": (0, 11)}  # (shift, bit count)
COLOUR_SHIFTS = {"red": 24, "green": 16, "blue": 8}  # the low byte is the opacity


def _select_visible(columns: dict[str, ndarray], opacity: ndarray) -> dict[str, ndarray]:
    """Return the rows of the [N] `columns` whose `opacity` [N] is at least MIN_OPACITY."""
    visible_mask = opacity >= MIN_OPACITY
    if len(opacity) and not visible_mask.any():
        raise BadInputError(
            f"all {len(opacity):,} Gaussian splats have an opacity under {MIN_OPACITY}",
            remedy="Export a trained splat, or a point cloud or mesh.",
        )
    return {name: values[visible_mask] for name, values in columns.items()}


def decode_splats(records: ndarray) -> dict[str, ndarray]:
    """Return [N] columns for the splat `records`, whose opacity is a logit."""
    columns = records_to_columns(records)
    for index, name in enumerate(RGB_COLUMNS):
        if f"f_dc_{index}" in (records.dtype.names or ()):
            columns[name] = (0.5 + SPHERICAL_HARMONIC_0 * records[f"f_dc_{index}"]).clip(0, 1)
    return _select_visible(columns, 1 / (1 + np.exp(-records["opacity"])))


def _unpack_fraction(packed_values: ndarray, shift: int, bit_count: int) -> ndarray:
    """Return a bit field of `packed_values` [N], scaled to [0, 1]."""
    max_value = (1 << bit_count) - 1
    return ((packed_values.astype(np.uint32) >> shift) & max_value) / max_value


def _scale_to_chunks(fractions: ndarray, chunks: ndarray, channel: str) -> ndarray:
    """Map `fractions` [N] to the range that each splat's chunk has for `channel`."""
    min_values, max_values = (
        np.repeat(chunks[f"{bound}_{channel}"], SPLATS_PER_CHUNK)[: len(fractions)]
        for bound in ("min", "max")
    )
    return min_values * (1 - fractions) + max_values * fractions


def decode_compressed_splats(records: ndarray, chunks: ndarray | None) -> dict[str, ndarray]:
    """Return [N] columns for PlayCanvas' packed `records`, quantised to the bounds in `chunks`."""
    expected_count = -(-len(records) // SPLATS_PER_CHUNK)
    if chunks is None or len(chunks) != expected_count:
        raise BadInputError(
            f"the {len(records):,} compressed splats need {expected_count:,} chunk rows, "
            f"but the file has {0 if chunks is None else len(chunks):,}",
            remedy="Export the splat as an uncompressed PLY.",
        )
    columns = {
        axis: _scale_to_chunks(_unpack_fraction(records["packed_position"], *field), chunks, axis)
        for axis, field in POSITION_BIT_FIELDS.items()
    }
    for name, shift in COLOUR_SHIFTS.items():
        columns[name] = _unpack_fraction(records["packed_color"], shift, 8)
        if "min_r" in (chunks.dtype.names or ()):
            columns[name] = _scale_to_chunks(columns[name], chunks, name[0]).clip(0, 1)
    return _select_visible(columns, _unpack_fraction(records["packed_color"], 0, 8))
