"""The sample of a mesh without a unit is capped only where the unit may be 10 times smaller."""

import pytest

from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.mesh_sampling import sample_mesh
from coteach3d.core.io.scans.triangle_mesh import TriangleMesh
from support.meshes import make_grid_mesh


@pytest.mark.parametrize(
    ("side_length", "unit", "expected_count"),
    [
        (5_000, None, 2_000_000),
        (3_000, "cm", 2_250_000),
        (30, None, 2_250_000),
        (30_000, None, 2_250_000),
    ],
    ids=["room in mm", "site in declared cm", "site in m", "site in mm"],
)
def test_sample_count_is_capped_only_for_assumed_centimetres(side_length, unit, expected_count):
    mesh = TriangleMesh(*make_grid_mesh(1, side_length))
    assert len(sample_mesh(mesh, ReadingOptions(unit=unit), False).columns["x"]) == expected_count
