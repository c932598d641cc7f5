"""Uniform, deterministic sampling of a mesh's surface, independent of face and vertex order."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from trimesh import Trimesh
from trimesh.sample import sample_surface

from coteach3d.core.geometry.frames import METRES_PER_UNIT
from coteach3d.core.io.limits import MAX_COORDINATE
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.raw_points import RGB_COLUMNS, RawPointData, check_point_limit
from coteach3d.core.io.scans.triangle_mesh import TriangleMesh
from coteach3d.core.runtime.memory import hold_memory, require_memory
from coteach3d.core.schemas.choices import Unit

POINTS_PER_SQUARE_METRE = 2_500
MIN_SAMPLE_COUNT = 200_000
MAX_SAMPLE_COUNT = 20_000_000
# For a mesh assumed to be in cm. It is as likely a room in mm, which has 1% of the assumed area.
MAX_ASSUMED_CM_SAMPLE_COUNT = 2_000_000
MAX_EXTENT_METRES = 150  # of a mesh in its assumed unit; also the minimum size of an outlier face
OUTLIER_SIZE_RATIO = 20  # of an outlier face's size to the extent of the other faces
MAX_DENSE_EDGE_METRES = 0.05  # along an axis, in a mesh whose vertices serve as its sample
EXTENT_SAMPLE_COUNT = 2_000
CHUNK_LENGTH = 1 << 15  # faces or points per step, which bounds the temporary arrays
BYTES_PER_FACE = 120
BYTES_PER_VERTEX = 80
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio


@dataclass(frozen=True, slots=True)
class _Surface:
    """The faces of a mesh that are sampled."""

    vertices: ndarray  # [V, 3]
    vertex_hashes: ndarray  # [V] uint64
    faces: ndarray  # [F, 3]
    face_hashes: ndarray  # [F] uint64
    areas: ndarray  # [F] float64, positive, in the square of the mesh's unit


def _iter_chunks(length: int) -> Iterator[slice]:
    return (slice(start, start + CHUNK_LENGTH) for start in range(0, length, CHUNK_LENGTH))


def _hash_vertices(vertices: ndarray) -> ndarray:
    """Return a [V] uint64 hash of the coordinates of `vertices` [V, 3]."""
    hashes = np.zeros(len(vertices), np.uint64)
    for chunk in _iter_chunks(len(vertices)):
        chunk_hashes = hashes[chunk]
        coordinates = np.add(vertices[chunk].T, 0.0, dtype=np.float64, order="C")  # -0.0 to 0.0
        for bits in coordinates.view(np.uint64):  # one axis at a time
            chunk_hashes ^= bits ^ (bits >> 32)
            chunk_hashes *= HASH_MULTIPLIER
            chunk_hashes ^= chunk_hashes >> 29
    return hashes


def _measure_faces(vertices: ndarray, faces: ndarray) -> tuple[ndarray, ndarray]:
    """Return the [F] areas and [F] sizes of `faces`. A size is the largest extent along an axis.

    Both are NaN for a face with a coordinate that is not finite or exceeds MAX_COORDINATE.
    """
    axes: ndarray = np.array(vertices.T, np.float64, order="C")
    axes[~(np.abs(axes) < MAX_COORDINATE)] = np.nan
    areas, sizes = np.empty(len(faces)), np.empty(len(faces))
    for chunk in _iter_chunks(len(faces)):
        first, second, third = axes.take(faces[chunk].T, axis=1).swapaxes(0, 1)
        u, v = second - first, third - first  # [3, chunk length] edge vectors
        squared_norms = sum((u[i - 1] * v[i] - u[i] * v[i - 1]) ** 2 for i in range(3))
        areas[chunk] = np.sqrt(squared_norms) / 2
        sizes[chunk] = np.maximum(np.maximum(abs(u), abs(v)), abs(u - v)).max(axis=0)
    return areas, sizes


def _get_usage_mask(vertex_count: int, faces: ndarray) -> ndarray:
    """Return a [vertex_count] bool mask of the vertices that `faces` [F, 3] use."""
    usage_mask = np.zeros(vertex_count, bool)
    usage_mask[faces] = True
    return usage_mask


def _find_outlier_faces(
    vertices: ndarray, faces: ndarray, sizes: ndarray, min_size: float
) -> ndarray:
    """Return an [F] bool mask of the faces over `min_size` that are far larger than the others.

    Such a face would take nearly all of the sample. `sizes` [F] and `min_size` are in the unit of
    `vertices`.
    """
    outlier_mask = sizes > min_size
    if outlier_mask.any():
        corners = vertices[faces.ravel()]
        core_extent = np.ptp(np.percentile(corners, [10, 90], axis=0), axis=0).max()
        outlier_mask &= sizes > OUTLIER_SIZE_RATIO * core_extent
    if outlier_mask.any():
        # The core may be one finely tessellated object, so compare with all the smaller faces.
        inliers = vertices[_get_usage_mask(len(vertices), faces[~outlier_mask])]
        inlier_extent = np.ptp(inliers, axis=0).max() if len(inliers) else np.inf
        outlier_mask &= sizes > OUTLIER_SIZE_RATIO * inlier_extent
    return outlier_mask


def _build_surface(mesh: TriangleMesh, metres_per_unit: float) -> _Surface:
    """Select the faces of `mesh` that are finite, have an area and are not outliers."""
    faces = mesh.faces
    areas, sizes = _measure_faces(mesh.vertices, faces)
    if not (valid_mask := areas > 0).all():
        faces, areas, sizes = faces[valid_mask], areas[valid_mask], sizes[valid_mask]
    min_outlier_size = MAX_EXTENT_METRES / metres_per_unit
    if (outlier_mask := _find_outlier_faces(mesh.vertices, faces, sizes, min_outlier_size)).any():
        faces, areas = faces[~outlier_mask], areas[~outlier_mask]
    vertex_hashes = _hash_vertices(mesh.vertices)
    face_hashes = vertex_hashes[faces[:, 0]]
    face_hashes += vertex_hashes[faces[:, 1]]
    face_hashes += vertex_hashes[faces[:, 2]]
    return _Surface(mesh.vertices, vertex_hashes, faces, face_hashes, areas)


def _select_faces(surface: _Surface, point_count: int) -> tuple[ndarray, ndarray]:
    """Return [K, 3] faces in an order that depends only on their geometry, and their [K] weights.

    A face that expects under one of `point_count` points is selected with that probability, and
    has weight 1. K is therefore at most about `point_count`, however dense the mesh is.
    """
    expected_counts = surface.areas * (point_count / surface.areas.sum())
    indices = np.flatnonzero(surface.face_hashes * 2.0**-64 < expected_counts)
    indices = indices[np.argsort(surface.face_hashes[indices])]
    faces = surface.faces[indices]
    corner_order = np.argsort(surface.vertex_hashes[faces], axis=1)
    return np.take_along_axis(faces, corner_order, axis=1), np.maximum(expected_counts[indices], 1)


def _iter_samples(
    surface: _Surface, point_count: int
) -> Iterator[tuple[ndarray, ndarray, ndarray]]:
    """Yield `point_count` points in chunks: xyz, vertex indices and barycentric weights [n, 3]."""
    faces, weights = _select_faces(surface, point_count)
    weight_scale = point_count / weights.sum()
    cumulative_counts = np.rint(np.cumsum(weights) * weight_scale).astype(np.int64)
    start = 0
    for chunk in _iter_chunks(len(faces)):
        corners = surface.vertices.take(faces[chunk].ravel(), axis=0)
        triangles = Trimesh(corners, np.arange(len(corners)).reshape(-1, 3), process=False)
        end = int(cumulative_counts[chunk][-1])
        while start < end:
            count = min(end - start, 8 * CHUNK_LENGTH)
            xyz, face_indices, barycentric = sample_surface(
                triangles, count, weights[chunk], return_barycentric=True, seed=start
            )
            yield xyz, faces[chunk].take(face_indices, axis=0), barycentric
            start += count


def _assume_unit(surface: _Surface) -> Unit:
    """Return the largest of m, cm and mm that puts `surface` within MAX_EXTENT_METRES, else mm.

    The extent is that of 98% of the area, so a distant fragment does not change it.
    """
    xyz = np.concatenate([xyz for xyz, _, _ in _iter_samples(surface, EXTENT_SAMPLE_COUNT)])
    extent = np.ptp(np.percentile(xyz, [1, 99], axis=0), axis=0).max()
    units: tuple[Unit, ...] = ("m", "cm")
    return next(
        (unit for unit in units if extent * METRES_PER_UNIT[unit] <= MAX_EXTENT_METRES), "mm"
    )


def _compute_sample_count(surface: _Surface, metres_per_unit: float | None) -> int:
    """Return the number of points for `surface`. `metres_per_unit` is None if it is unknown."""
    max_count = MAX_SAMPLE_COUNT
    if metres_per_unit is None:
        unit = _assume_unit(surface)
        metres_per_unit = METRES_PER_UNIT[unit]
        if unit == "cm":
            max_count = MAX_ASSUMED_CM_SAMPLE_COUNT
    square_metres = surface.areas.sum() * metres_per_unit**2
    return round(np.clip(square_metres * POINTS_PER_SQUARE_METRE, MIN_SAMPLE_COUNT, max_count))


def _is_dense(mesh: TriangleMesh, metres_per_unit: float) -> bool:
    """Return whether the vertices of `mesh` already cover its surface, as in a scanner's mesh."""
    # With fewer faces than vertices, the faces repeat their vertices, as in STL.
    if not MIN_SAMPLE_COUNT <= len(mesh.vertices) <= len(mesh.faces):
        return False
    for chunk in _iter_chunks(len(mesh.faces)):
        corners = mesh.vertices.take(mesh.faces[chunk].T, axis=0)
        if not np.ptp(corners, axis=0).max() * metres_per_unit <= MAX_DENSE_EDGE_METRES:
            return False
    return True


def _sample_columns(
    mesh: TriangleMesh, vertex_columns: dict[str, ndarray], metres_per_unit: float | None
) -> dict[str, ndarray]:
    """Interpolate `vertex_columns` on the faces, and append the vertices that those do not use."""
    mesh_bytes = BYTES_PER_FACE * len(mesh.faces) + BYTES_PER_VERTEX * len(mesh.vertices)
    require_memory(mesh_bytes)
    surface = _build_surface(mesh, metres_per_unit or 1)
    if not len(surface.faces):
        return vertex_columns
    sample_count = _compute_sample_count(surface, metres_per_unit)
    unused_indices = np.flatnonzero(~_get_usage_mask(len(mesh.vertices), surface.faces))
    unused_indices = unused_indices[np.argsort(surface.vertex_hashes[unused_indices])]
    row_count = sample_count + len(unused_indices)
    with hold_memory(mesh_bytes):
        check_point_limit(row_count)
    columns = {}
    for name, values in vertex_columns.items():
        columns[name] = np.empty((row_count, *values.shape[1:]), values.dtype)
        columns[name][sample_count:] = values[unused_indices]
    start = 0
    for xyz, corner_indices, barycentric in _iter_samples(surface, sample_count):
        rows = slice(start, start + len(xyz))
        columns["xyz"][rows] = xyz
        for name in vertex_columns.keys() - {"xyz"}:
            values = np.einsum("nc,nc->n", vertex_columns[name][corner_indices], barycentric)
            columns[name][rows] = values.round() if name in RGB_COLUMNS else values.clip(0, 1)
        start = rows.stop
    return columns


def sample_mesh(mesh: TriangleMesh, options: ReadingOptions, with_colour: bool) -> RawPointData:
    """Return points on the surface of `mesh`, in its frame and unit.

    The unit in `options`, or else the mesh's, sets the density.
    """
    units = [unit for unit in (options.unit, mesh.unit) if unit in METRES_PER_UNIT]
    metres_per_unit = METRES_PER_UNIT[units[0]] if units else None
    columns = {"xyz": mesh.vertices}
    if with_colour and mesh.colour is not None:
        columns |= zip(RGB_COLUMNS, mesh.colour.T, strict=True)
    if with_colour and mesh.intensity is not None:
        columns["intensity"] = mesh.intensity
    if not _is_dense(mesh, metres_per_unit or 1):
        columns = _sample_columns(mesh, columns, metres_per_unit)
    columns |= zip("xyz", columns["xyz"].T, strict=True)
    return RawPointData(columns, mesh.unit, has_named_fields=True, default_up=mesh.default_up)
