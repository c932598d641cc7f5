"""Loader for Wavefront OBJ meshes.

trimesh receives only the vertex and face statements, so it sees no reference to another file.
"""

import io
import re

import numpy as np
from trimesh.exchange.obj import load_obj

from coteach3d.core.io.scans.mesh_text import NUMBER_PATTERN, check_statements, decode_mesh_text
from coteach3d.core.io.scans.triangle_mesh import (
    NO_FACES,
    TriangleMesh,
    convert_vertex_colours,
    triangulate_polygons,
)
from coteach3d.core.runtime.memory import require_text_memory

TEXT_EXPANSION = 25
STATEMENT_PATTERN = re.compile(r"\n *+([vf] [^#\n]*)")


def _resolve_relative_indices(statements: list[str]) -> list[str]:
    """Replace each negative index, which counts back from the last vertex before its face."""
    resolved_statements = []
    vertex_count = 0
    for statement in statements:
        if statement[0] == "v":
            vertex_count += 1
        else:
            indices = [int(token.partition("/")[0]) for token in statement.split()[1:]]
            if (min_index := min(indices)) < -vertex_count:
                raise IndexError(min_index)
            statement = "f " + " ".join(
                str(index + vertex_count + 1 if index < 0 else index) for index in indices
            )
        resolved_statements.append(statement)
    return resolved_statements


def _extract_geometry(text: str) -> str:
    """Return the vertex statements of `text`, then its faces with absolute vertex indices only."""
    statements = STATEMENT_PATTERN.findall("\n" + text)
    if any(statement[0] == "f" and " -" in statement for statement in statements):
        statements = _resolve_relative_indices(statements)
    vertex_text = "\n".join([statement for statement in statements if statement[0] == "v"])
    if not vertex_text:
        raise ValueError("the file has no vertex statement, such as 'v 1 2 3'")
    face_text = "\n".join([statement for statement in statements if statement[0] == "f"])
    return vertex_text + "\n" + re.sub(r"/\S*", "", face_text)


def load_obj_mesh(data: bytes) -> TriangleMesh:
    require_text_memory(len(data), TEXT_EXPANSION)
    text = decode_mesh_text(data).replace("\\\n", " ")
    check_statements(
        text, "f", r"(?: ++-?[1-9]\d*+(?:/\S*+)?+){2,}+", "vertex indices, which start at 1"
    )
    try:
        loaded_scene = load_obj(
            io.StringIO(_extract_geometry(text)), skip_materials=True, maintain_order=True
        )
        (geometry,) = (
            loaded_scene["geometry"].values() if "geometry" in loaded_scene else [loaded_scene]
        )
        polygons = geometry.get("faces", NO_FACES)
        return TriangleMesh(
            geometry["vertices"],
            triangulate_polygons(polygons.ravel(), np.full(len(polygons), polygons.shape[1])),
            convert_vertex_colours(geometry.get("vertex_colors")),
        )
    except IndexError as error:
        raise ValueError(
            "a face has the index of a vertex that the file does not define"
        ) from error
    except ValueError:
        check_statements(text, "v", f"(?: ++{NUMBER_PATTERN}){{3,}}", "numbers for x, y and z")
        raise
