"""Loader for binary and ASCII STL meshes."""

import io
import re

import numpy as np
from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

from coteach3d.core.io.scans.mesh_text import NUMBER_PATTERN, check_statements, decode_mesh_text
from coteach3d.core.io.scans.triangle_mesh import TriangleMesh
from coteach3d.core.runtime.memory import require_memory, require_text_memory

HEADER_BYTES = 84  # ends with the face count
BINARY_EXPANSION = 4
TEXT_EXPANSION = 18
FACE_BYTES = 50


def _load_ascii(text: str) -> dict[str, np.ndarray]:
    _, end_keyword, trailer = text.rpartition("endsolid")
    if not end_keyword or "facet" in trailer.partition("\n")[2]:
        raise ValueError("the last facet is not followed by 'endsolid', so the file is truncated")
    facet_text = re.sub(r"solid.*", "", text)  # merges the solids, and removes their names
    vertex_count, facet_count = facet_text.count("vertex"), facet_text.count("endfacet")
    if vertex_count != 3 * facet_count:
        raise ValueError(
            f"the file has {vertex_count:,} vertices for {facet_count:,} facets; expected 3 each"
        )
    try:
        geometry = load_stl_ascii(io.StringIO(f"solid\n{facet_text}\nendsolid"))
        if len(geometry.get("vertices", ())) != vertex_count:
            raise ValueError("a vertex does not have three coordinates")
    except ValueError:
        check_statements(text, "vertex", f"(?: ++{NUMBER_PATTERN}){{3}}", "numbers for x, y and z")
        raise
    return geometry


def load_stl_mesh(data: bytes) -> TriangleMesh:
    face_count = int.from_bytes(data[HEADER_BYTES - 4 : HEADER_BYTES], "little")
    binary_length = HEADER_BYTES + face_count * FACE_BYTES
    prefix = decode_mesh_text(data[:1024])
    # A binary header may also start with "solid", and some writers pad the last face.
    if 0 <= len(data) - binary_length < FACE_BYTES:
        require_memory(BINARY_EXPANSION * len(data))
        geometry = load_stl_binary(io.BytesIO(data[:binary_length]))
    elif prefix.lstrip().startswith("solid") and "\0" not in prefix:
        require_text_memory(len(data), TEXT_EXPANSION)
        geometry = _load_ascii(decode_mesh_text(data))
    else:
        raise ValueError(
            f"the file is not ASCII STL, and as binary STL it declares {face_count:,} faces, "
            f"which take {binary_length:,} bytes, but has {len(data):,} bytes"
        )
    if "faces" not in geometry:
        raise ValueError("the file has no facets")
    return TriangleMesh(geometry["vertices"], geometry["faces"])
