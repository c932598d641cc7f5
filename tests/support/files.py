"""Encoders of valid and invalid scan and dataset files for tests."""

import io
import json
import struct
import tempfile
import zipfile

import numpy as np

from coteach3d.core.io.scans.load import encode_npy

CRATE_BOX = {"label": "crate", "center": [1, 1, 0.5], "size": [1, 1, 1], "yaw": 0}
RANDOM_POINTS = np.random.default_rng(0).uniform(0, 2, (3000, 3))


def make_ply_bytes(xyz, encoding="binary_little_endian", declared_count=None, newline="\n"):
    lines = ["ply", f"format {encoding} 1.0", f"element vertex {declared_count or len(xyz)}"]
    lines += [*(f"property double {axis}" for axis in "xyz"), "end_header"]
    if encoding == "ascii":
        lines += [" ".join(map(repr, point)) for point in xyz.tolist()]
    body = xyz.astype(">f8" if "big" in encoding else "<f8").tobytes()
    return (newline.join(lines) + newline).encode() + (b"" if encoding == "ascii" else body)


def make_zip_bytes(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for file_name, content in files.items():
            archive.writestr(
                file_name, json.dumps(content) if isinstance(content, dict) else content
            )
    return buffer.getvalue()


def make_crate_files(**overrides):
    """Return two scans with one crate each, by file name.

    An override such as `a_npy=content` sets "a.npy"; None removes the file.
    """
    files = {"a.npy": encode_npy(RANDOM_POINTS), "b.ply": make_ply_bytes(RANDOM_POINTS)}
    files |= {"a.json": {"boxes": [CRATE_BOX]}, "b.json": {"boxes": [CRATE_BOX]}}
    files |= {file_name.replace("_", "."): content for file_name, content in overrides.items()}
    return {file_name: content for file_name, content in files.items() if content is not None}


def make_pcd_bytes(xyz, encoding="binary", declared_count=None):
    """Encode `xyz` [N, 3] as PCD, with the colour (10, 20, 30) in PCL's packed `rgb` field."""
    import lzf

    point_count = declared_count or len(xyz)
    rgb = np.full(len(xyz), 0x0A141E, "<u4")
    header = (
        "VERSION 0.7\nFIELDS rgb x y z\nSIZE 4 8 8 8\nTYPE U F F F\nCOUNT 1 1 1 1\n"
        f"WIDTH {point_count}\nHEIGHT 1\nPOINTS {point_count}\nDATA {encoding}\n"
    ).encode()
    if encoding == "ascii":
        return header + make_text_bytes(np.c_[rgb, xyz])
    if encoding == "binary":
        return header + np.rec.fromarrays([rgb, *xyz.T]).tobytes()
    uncompressed_bytes = rgb.tobytes() + xyz.T.tobytes()
    compressed_bytes = lzf.compress(uncompressed_bytes, 2 * len(uncompressed_bytes))
    return (
        header
        + struct.pack("<II", len(compressed_bytes), len(uncompressed_bytes))
        + compressed_bytes
    )


def make_text_bytes(rows, delimiter=" "):
    return "".join(delimiter.join(map(repr, row)) + "\n" for row in rows.tolist()).encode()


def make_las_bytes(xyz, is_compressed=False, point_format=7, wkt=None):
    import laspy

    header = laspy.LasHeader(point_format=point_format)
    header.scales = [1e-6] * 3
    header.offsets = xyz.min(0).round()
    if wkt:
        header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    las_data = laspy.LasData(header)
    buffer = io.BytesIO()
    las_data.x, las_data.y, las_data.z = xyz.T
    las_data.red, las_data.green, las_data.blue = np.outer([10, 20, 30], np.full(len(xyz), 257))
    las_data.write(buffer, do_compress=is_compressed)
    return buffer.getvalue()


def make_e57_bytes(*scans):
    """Encode `scans` as E57. Each is a tuple (xyz [N, 3], pose quaternion, pose translation)."""
    import pye57

    with tempfile.NamedTemporaryFile(suffix=".e57") as file:
        with pye57.E57(file.name, "w") as e57_file:
            for xyz, rotation, translation in scans:
                fields = {
                    f"cartesian{axis}": coordinates.copy()
                    for axis, coordinates in zip("XYZ", xyz.T, strict=True)
                }
                for channel_name, value in (("Red", 10), ("Green", 20), ("Blue", 30)):
                    fields[f"color{channel_name}"] = np.full(len(xyz), value, np.uint8)
                e57_file.write_scan_raw(
                    fields, rotation=np.array(rotation), translation=np.array(translation)
                )
        return file.read()


def make_npz_bytes(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def make_png_bytes(pixels):
    from PIL import Image

    Image.fromarray(pixels).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def encode_in_all_formats(xyz):
    """Return `xyz` [N, 3] encoded in each point cloud format, by file name."""
    return {
        "s.npy": encode_npy(xyz),
        "s.npz": make_npz_bytes(points=xyz),
        "s.ply": make_ply_bytes(xyz),
        "text.ply": make_ply_bytes(xyz, "ascii"),
        "s.pcd": make_pcd_bytes(xyz),
        "text.pcd": make_pcd_bytes(xyz, "ascii"),
        "packed.pcd": make_pcd_bytes(xyz, "binary_compressed"),
        "s.las": make_las_bytes(xyz),
        "s.laz": make_las_bytes(xyz, is_compressed=True),
        "old.laz": make_las_bytes(xyz, is_compressed=True, point_format=3),
        "s.e57": make_e57_bytes((xyz, [1.0, 0, 0, 0], [0.0, 0, 0])),
        "s.bin": np.c_[xyz, np.full(len(xyz), 0.5)].astype("<f4").tobytes(),
        "s.json": json.dumps({"points": xyz.tolist()}).encode(),
        "s.xyz": make_text_bytes(xyz),
        "s.csv": b"x,y,z\n" + make_text_bytes(xyz, ","),
        "s.pts": b"%d\n" % len(xyz) + make_text_bytes(xyz),
    }
