"""A Gaussian splat PLY is read as the centres of its visible splats."""

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans.load import load_scan

XYZ = np.random.default_rng(0).uniform(0, 2, (300, 3)).astype(np.float32)
VISIBLE_MASK = np.arange(300) % 10 > 0


def encode_ply(**columns_by_element):
    lines, body = ["ply", "format binary_little_endian 1.0"], b""
    for element, columns in columns_by_element.items():
        records = np.rec.fromarrays(list(columns.values()), names=list(columns))
        lines.append(f"element {element} {len(records)}")
        lines += [f"property {records[name].dtype.name} {name}" for name in columns]
        body += records.tobytes()
    return "\n".join([*lines, "end_header\n"]).encode() + body


def encode_splats(opacity, extra_names=("scale_0", "f_dc_0", "f_dc_1", "f_dc_2")):
    columns = dict(zip("xyz", XYZ.T, strict=True)) | {"opacity": opacity}
    return encode_ply(vertex=columns | dict.fromkeys(extra_names, np.ones(300)))


def test_load_scan_drops_transparent_splats():
    data = encode_splats(np.where(VISIBLE_MASK, -2.0, -2.4))  # opacities 0.12 and 0.08
    scan = load_scan(data, name="s.ply", with_colour=True)
    np.testing.assert_array_equal(scan.xyz, XYZ[VISIBLE_MASK])
    assert (scan.colour == 199).all()
    assert scan.dropped_count == 0


def test_load_scan_ignores_opacity_of_point_cloud():
    scan = load_scan(encode_splats(np.full(300, -9.0), extra_names=()), name="s.ply")
    np.testing.assert_array_equal(scan.xyz, XYZ)


def test_load_scan_rejects_fully_transparent_splat():
    with pytest.raises(BadInputError, match="all 300 Gaussian splats have an opacity under"):
        load_scan(encode_splats(np.full(300, -9.0)), name="s.ply")


@pytest.mark.parametrize("has_colour_bounds", [False, True])
def test_load_scan_decodes_compressed_splats(has_colour_bounds):
    chunk_minima = np.array([[0.0, 0, 0], [10, 20, 30]])
    x, y, z = (XYZ / 2 * [2047, 1023, 2047]).round().astype(np.uint32).T
    vertex = {
        "packed_position": x << 21 | y << 11 | z,
        "packed_color": np.where(VISIBLE_MASK, 0xFF3300FF, 0xFF330005).astype(np.uint32),
    }
    chunk = {
        f"{bound}_{axis}": chunk_minima[:, index] + offset
        for bound, offset in (("min", 0), ("max", 2))
        for index, axis in enumerate("xyz")
    }
    if has_colour_bounds:
        chunk |= {f"min_{channel}": np.full(2, 0.2) for channel in "rgb"}
        chunk |= {f"max_{channel}": np.ones(2) for channel in "rgb"}
    scan = load_scan(encode_ply(chunk=chunk, vertex=vertex), name="s.ply", with_colour=True)
    expected = XYZ + chunk_minima[np.arange(300) // 256]
    np.testing.assert_allclose(scan.xyz, expected[VISIBLE_MASK], atol=1e-3)
    assert (scan.colour == ([255, 92, 51] if has_colour_bounds else [255, 51, 0])).all()
    with pytest.raises(BadInputError, match=r"need 2 chunk rows.*uncompressed PLY"):
        load_scan(encode_ply(vertex=vertex), name="s.ply")
