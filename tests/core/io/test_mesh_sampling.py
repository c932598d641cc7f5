"""A mesh's sample is uniform, has the documented density, and depends only on the geometry."""

import numpy as np
import pytest

from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans import mesh_sampling
from coteach3d.core.io.scans.load import load_scan
from coteach3d.core.io.scans.triangle_mesh import TriangleMesh, concatenate_meshes
from support.meshes import BOX_SIZE, BOX_TRIANGLES, BOX_VERTICES, encode_obj, make_grid_mesh

BOX = TriangleMesh(BOX_VERTICES, BOX_TRIANGLES)


def sample_points(mesh, **options):
    return mesh_sampling.sample_mesh(mesh, ReadingOptions(**options), False).columns["xyz"]


def make_square(cell_count, side_length, offset=0, **metadata):
    vertices, faces = make_grid_mesh(cell_count, side_length)
    return TriangleMesh(vertices + offset, faces, **metadata)


def test_sample_covers_sides_of_box_in_proportion_to_area():
    xyz = sample_points(BOX)
    on_side_mask = np.isclose(xyz, 0) | np.isclose(xyz, BOX_SIZE)
    assert len(xyz) == 200_000
    assert on_side_mask.any(axis=1).all()
    np.testing.assert_allclose(on_side_mask.mean(axis=0), np.array([1, 2, 4]) / 7, atol=0.005)


def test_sample_is_uniform_across_fine_and_coarse_faces():
    mesh = concatenate_meshes([make_square(400, 1), make_square(1, 1, [1, 0, 0])])
    counts, *_ = np.histogram2d(*sample_points(mesh)[:, :2].T, [10, 5], [[0, 2], [0, 1]])
    np.testing.assert_allclose(counts, 4000, rtol=0.08)


@pytest.mark.parametrize("mesh", [BOX, make_square(400, 3)], ids=["coarse", "dense"])
def test_sample_is_independent_of_face_vertex_and_corner_order(mesh):
    rng = np.random.default_rng(0)
    vertices = np.vstack([mesh.vertices, rng.random((5, 3))])
    order = rng.permutation(len(vertices))
    faces = rng.permuted(rng.permutation(np.argsort(order)[mesh.faces]), axis=1)
    np.testing.assert_array_equal(
        sample_points(TriangleMesh(vertices[order], faces)),
        sample_points(TriangleMesh(vertices, mesh.faces)),
    )


@pytest.mark.parametrize(
    ("side_length", "file_unit", "option_unit", "expected_count"),
    [
        (10, None, None, 250_000),
        (1_000, None, None, 250_000),
        (16_000, None, None, 640_000),
        (10_000, None, "mm", 250_000),
        (10_000, "mm", None, 250_000),
        (1_000, "m", "cm", 250_000),
        (100, None, "in", 200_000),
    ],
)
def test_sample_density_follows_unit(side_length, file_unit, option_unit, expected_count):
    mesh = make_square(2, side_length, unit=file_unit)
    points = mesh_sampling.sample_mesh(mesh, ReadingOptions(unit=option_unit), False)
    assert len(points.columns["x"]) == expected_count
    assert points.unit == file_unit
    assert points.columns["x"].max() == pytest.approx(side_length, rel=1e-3)


def test_dense_mesh_yields_its_vertices_unless_one_face_is_large():
    dense_mesh = make_square(450, 9)
    np.testing.assert_array_equal(sample_points(dense_mesh), dense_mesh.vertices)
    xyz = sample_points(concatenate_meshes([dense_mesh, make_square(1, 3, 1)]))
    assert len(xyz) == 225_000
    assert (xyz[:, 2] == 1).mean() == pytest.approx(0.1, abs=0.003)


def test_sample_interpolates_intensity():
    mesh = TriangleMesh(BOX_VERTICES, BOX_TRIANGLES, intensity=np.float32(BOX_VERTICES[:, 1]))
    points = mesh_sampling.sample_mesh(mesh, ReadingOptions(), True)
    np.testing.assert_allclose(points.extract_intensity(), points.columns["y"], atol=1e-6)


def test_sample_count_is_capped(monkeypatch):
    monkeypatch.setattr(mesh_sampling, "MAX_SAMPLE_COUNT", 300_000)
    assert len(sample_points(make_square(1, 140))) == 300_000


@pytest.mark.parametrize("unit", [None, "m"])
def test_sample_omits_outlier_face(unit):
    outlier = TriangleMesh(np.eye(3) * 1e5, np.array([[0, 1, 2]]))
    xyz = sample_points(concatenate_meshes([BOX, outlier]), unit=unit)
    np.testing.assert_array_equal(xyz[:-3], sample_points(BOX))
    assert sorted(xyz[-3:].tolist()) == sorted(outlier.vertices.tolist())


def test_sample_keeps_large_floor_under_fine_object():
    parts = [make_square(30, 5, 1), make_square(1, 100, 70), make_square(1, 800)]  # in cm
    xyz = sample_points(concatenate_meshes(parts))
    assert (xyz[:, 2] == 0).mean() == pytest.approx(64 / 65, abs=0.002)


def test_distant_fragment_does_not_change_assumed_unit():
    mesh = concatenate_meshes([make_square(1, 12), make_square(1, 0.01, 1e5)])
    assert len(sample_points(mesh)) == 360_000


def test_load_scan_skips_degenerate_and_non_finite_faces():
    vertices = np.vstack([BOX_VERTICES, [np.nan, 0, 0], [0, np.inf, 0], [0, 0, 1e30]])
    faces = [*BOX_TRIANGLES, [0, 0, 1], [2, 2, 2], [0, 1, 8], [0, 1, 9], [0, 2, 10]]
    scan = load_scan(encode_obj(vertices, faces), name="s.obj")
    np.testing.assert_array_equal(scan.xyz, sample_points(BOX))
    assert scan.dropped_count == 3


def test_mesh_without_area_yields_its_vertices():
    mesh = TriangleMesh(BOX_VERTICES, np.array([[0, 0, 1]]))
    np.testing.assert_array_equal(sample_points(mesh), BOX_VERTICES)
