"""Reader for PLY files: point clouds, meshes and Gaussian splats."""

import numpy as np

from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.ply_elements import ElementData, read_elements
from coteach3d.core.io.scans.raw_points import RawPointData, records_to_columns
from coteach3d.core.io.scans.splats import decode_compressed_splats, decode_splats
from coteach3d.core.io.scans.triangle_mesh import NO_FACES, TriangleMesh, triangulate_polygons

ELEMENT_NAMES = ("vertex", "face", "chunk")
INDEX_PROPERTY_NAMES = ("vertex_indices", "vertex_index")


def _extract_points(elements: dict[str, ElementData]) -> RawPointData:
    """Return the vertices in `elements`, or the centres of the visible splats."""
    if "vertex" not in elements:
        return RawPointData(dict.fromkeys("xyz", np.empty(0)))
    records = elements["vertex"].records
    property_names = set(records.dtype.names or ())
    if {"packed_position", "packed_color"} <= property_names:
        chunks = elements["chunk"].records if "chunk" in elements else None
        columns = decode_compressed_splats(records, chunks)
    elif {"opacity", "scale_0"} <= property_names and "face" not in elements:
        columns = decode_splats(records)
    else:
        columns = records_to_columns(records)
    return RawPointData(columns, has_named_fields=True)


def _extract_faces(elements: dict[str, ElementData]) -> np.ndarray:
    """Return the [F >= 0, 3] triangles of the polygons in `elements`."""
    lists = elements["face"].lists if "face" in elements else {}
    for indices, corner_counts in (lists[name] for name in INDEX_PROPERTY_NAMES if name in lists):
        if indices.dtype.kind == "f":
            values, indices = indices, indices.astype(np.int64)
            if (invalid_mask := indices != values).any():
                raise ValueError(f"a face has the vertex index {values[invalid_mask][0]:g}")
        return triangulate_polygons(indices, corner_counts)
    return NO_FACES


def _build_mesh(points: RawPointData, faces: np.ndarray, with_colour: bool) -> TriangleMesh:
    if missing_axes := [axis for axis in "xyz" if axis not in points.columns]:
        raise ValueError(f"the vertices have no {' or '.join(missing_axes)}")
    axes = [points.columns[axis] for axis in "xyz"]
    return TriangleMesh(
        np.stack(axes, axis=1, dtype=np.result_type(np.float32, *axes)),
        faces,
        points.extract_colour() if with_colour else None,
        points.extract_intensity() if with_colour else None,
    )


def load_ply_mesh(data: bytes) -> TriangleMesh:
    elements = read_elements(data, ELEMENT_NAMES)
    return _build_mesh(_extract_points(elements), _extract_faces(elements), with_colour=True)


def read_ply(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    elements = read_elements(data, ELEMENT_NAMES)
    points, faces = _extract_points(elements), _extract_faces(elements)
    if not len(faces):
        return points
    # A point cloud does not pay for the import of trimesh.
    from coteach3d.core.io.scans.mesh_sampling import sample_mesh

    return sample_mesh(_build_mesh(points, faces, with_colour), options, with_colour)
