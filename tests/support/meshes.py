"""Meshes, and their encodings as PLY, OBJ, STL and GLB."""

import json
import struct

import numpy as np

BOX_QUADS = np.array(
    [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
)
BOX_TRIANGLES = BOX_QUADS[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
BOX_SIZE = np.array([2, 1, 0.5])
BOX_VERTICES = np.array(list(np.ndindex(2, 2, 2))) * BOX_SIZE


def make_grid_mesh(cell_count, side_length):
    """Return the vertices and triangles of a square at z = 0, of `cell_count` cells a side."""
    xy = np.indices((cell_count + 1, cell_count + 1)).reshape(2, -1).T * side_length / cell_count
    indices = np.arange(len(xy)).reshape(cell_count + 1, -1)[:-1, :-1].reshape(-1, 1)
    offsets = np.array([0, 1, cell_count + 2, 0, cell_count + 2, cell_count + 1])
    return np.pad(xy, [(0, 0), (0, 1)]), (indices + offsets).reshape(-1, 3)


def encode_ply_mesh(vertices, polygons, encoding="binary_little_endian", colours=None):
    """Encode a mesh whose faces have a scalar on each side of their index list."""
    lines = ["ply", f"format {encoding} 1.0", f"element vertex {len(vertices)}"]
    lines += [f"property float {axis}" for axis in "xyz"]
    if colours is not None:
        lines += [f"property uchar {name}" for name in ("red", "green", "blue")]
    lines += [f"element face {len(polygons)}", "property uchar flags"]
    lines += ["property list uchar int vertex_indices", "property float quality", "end_header\n"]
    if colours is None:
        rows = [("3f", vertex) for vertex in vertices]
    else:
        rows = [("3f3B", [*xyz, *rgb]) for xyz, rgb in zip(vertices, colours, strict=True)]
    rows += [(f"2B{len(polygon)}if", [9, len(polygon), *polygon, 0.5]) for polygon in polygons]
    if encoding == "ascii":
        body = [" ".join(map(str, values)).encode() + b"\n" for _, values in rows]
    else:
        byte_order = ">" if "big" in encoding else "<"
        body = [struct.pack(byte_order + layout, *values) for layout, values in rows]
    return "\n".join(lines).encode() + b"".join(body)


def encode_obj(vertices, polygons, index_format="{}"):
    lines = ["v " + " ".join(map(str, vertex)) for vertex in vertices]
    lines += [
        "f " + " ".join(index_format.format(index + 1) for index in polygon) for polygon in polygons
    ]
    return "\n".join([*lines, ""]).encode()


def encode_binary_stl(vertices, triangles, header=b""):
    faces = np.zeros(len(triangles), [("normal", "<3f4"), ("xyz", "<f4", (3, 3)), ("flags", "<u2")])
    faces["xyz"] = vertices[triangles]
    return header.ljust(80) + struct.pack("<I", len(faces)) + faces.tobytes()


def encode_ascii_stl(vertices, triangles, name="box"):
    lines = [f"solid {name}"]
    for corners in vertices[triangles]:
        lines += ["facet normal 0 0 0", " outer loop"]
        lines += ["  vertex " + " ".join(map(str, corner)) for corner in corners]
        lines += [" endloop", "endfacet"]
    return "\n".join([*lines, f"endsolid {name}\n"]).encode()


def encode_glb(arrays=(BOX_VERTICES, BOX_TRIANGLES), **overrides):
    """Encode `arrays` as accessors: integers as indices, and floats as vectors.

    By default, one node has one mesh with accessor 0 as positions and accessor 1 as indices.
    """
    body, views, accessors = b"", [], []
    for array in arrays:
        is_index = array.dtype.kind == "i"
        content = array.astype("<u4" if is_index else "<f4").tobytes()
        accessors.append(
            {
                "bufferView": len(views),
                "componentType": 5125 if is_index else 5126,
                "count": array.size if is_index else len(array),
                "type": "SCALAR" if is_index else f"VEC{array.shape[1]}",
            }
        )
        views.append({"buffer": 0, "byteOffset": len(body), "byteLength": len(content)})
        body += content
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "indices": 1}]}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": len(body)}],
    }
    json_bytes = json.dumps(document | overrides).encode()
    json_bytes += b" " * (-len(json_bytes) % 4)
    chunks = struct.pack("<I4s", len(json_bytes), b"JSON") + json_bytes
    chunks += struct.pack("<I4s", len(body), b"BIN") + body
    return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks
