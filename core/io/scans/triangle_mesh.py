"""TriangleMesh, the output of the mesh loaders, and its construction from polygons and parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray

from coteach3d.core.io.scans.raw_points import RGB_COLUMNS, RawPointData
from coteach3d.core.schemas.choices import Unit, UpAxis

NO_FACES = np.empty((0, 3), np.int64)
DEFAULT_GREY_LEVEL = 128  # of a part without vertex colours, if another part has them


@dataclass(frozen=True, slots=True)
class TriangleMesh:
    """A mesh in the frame and unit of its file. A vertex that no face uses is a point."""

    vertices: ndarray  # [V, 3] float32 or float64, not necessarily finite
    faces: ndarray  # [F >= 0, 3] integer vertex indices
    colour: ndarray | None = None  # [V, 3] uint8
    intensity: ndarray | None = None  # [V] float32 in [0, 1]
    unit: Unit | None = None  # if the format specifies one
    default_up: UpAxis | None = None  # if the format has a convention

    def __post_init__(self) -> None:
        if self.vertices.ndim != 2 or self.vertices.shape[1] != 3:
            raise ValueError(f"the vertices have shape {self.vertices.shape}; expected x, y and z")
        for index in (self.faces.min(), self.faces.max()) if self.faces.size else ():
            if not 0 <= index < len(self.vertices):
                raise ValueError(
                    f"a face has the vertex index {index}, "
                    f"but the mesh has {len(self.vertices):,} vertices"
                )


def triangulate_polygons(indices: ndarray, corner_counts: ndarray) -> ndarray:
    """Split polygons into [F, 3] triangle fans. A polygon with under three corners has none.

    `indices` [C] holds the vertex indices of consecutive polygons of `corner_counts` [P] corners.
    """
    if (corner_counts == 3).all():
        return indices.reshape(-1, 3)
    first_corners = np.repeat(np.cumsum(corner_counts) - corner_counts, corner_counts)
    last_corners = np.flatnonzero(np.arange(len(indices)) - first_corners >= 2)
    return indices[np.stack([first_corners[last_corners], last_corners - 1, last_corners], axis=1)]


def convert_vertex_colours(values: ndarray | None) -> ndarray | None:
    """Convert `values` [V, 3 or 4], in any of the supported ranges, to [V, 3] uint8."""
    if values is None:
        return None
    return RawPointData(dict(zip(RGB_COLUMNS, values.T, strict=False))).extract_colour()


def concatenate_meshes(parts: Sequence[TriangleMesh]) -> TriangleMesh:
    """Return the vertices, faces and colours of one or more `parts` as a single mesh."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(len(part.vertices) for part in parts[:-1])])
    colour = None
    if any(part.colour is not None for part in parts):
        colour = np.concatenate(
            [
                np.full(part.vertices.shape, DEFAULT_GREY_LEVEL, np.uint8)
                if part.colour is None
                else part.colour
                for part in parts
            ]
        )
    return TriangleMesh(
        np.concatenate([part.vertices for part in parts]),
        np.concatenate([part.faces + offset for part, offset in zip(parts, offsets, strict=True)]),
        colour,
    )
