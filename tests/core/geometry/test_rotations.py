import subprocess
import sys

import numpy as np
import pytest

from coteach3d.core.geometry import rotations
from coteach3d.core.geometry.rotations import make_axis_rotation


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("angles", [(0.3, -1.1, 2.5), (0, 0, -3), (0.4, np.pi / 2, 1)])
def test_euler_conversions_match_products_of_axis_rotations(angles):
    rx, ry, rz = (make_axis_rotation(axis, angle) for axis, angle in enumerate(angles))
    for to_matrix, to_angles, expected in (
        (rotations.xyz_angles_to_matrix, rotations.matrix_to_xyz_angles, rx @ ry @ rz),
        (rotations.zyx_angles_to_matrix, rotations.matrix_to_zyx_angles, rz @ ry @ rx),
    ):
        np.testing.assert_allclose(to_matrix(*angles), expected, atol=1e-12)
        np.testing.assert_allclose(to_matrix(*to_angles(expected)), expected, atol=1e-12)


@pytest.mark.parametrize("yaw", [-3, -1, 0, 2])
def test_euler_angles_of_upright_rotation_have_only_yaw(yaw):
    for to_angles in (rotations.matrix_to_xyz_angles, rotations.matrix_to_zyx_angles):
        np.testing.assert_allclose(to_angles(make_axis_rotation(2, yaw)), (0, 0, yaw), atol=1e-12)


@pytest.mark.parametrize("axis", range(3))
def test_quaternion_to_matrix_is_scalar_first_and_normalises(axis):
    quaternion = 3 * np.r_[np.cos(0.35), np.sin(0.35) * np.eye(3)[axis]]
    np.testing.assert_allclose(
        rotations.quaternion_to_matrix(*quaternion), make_axis_rotation(axis, 0.7), atol=1e-12
    )


def test_help_and_client_do_not_import_scipy():
    script = (
        "import sys; sys.modules['scipy'] = None; import coteach3d.client; "
        "from importlib.metadata import entry_points; sys.argv = ['coteach3d', '--help']; "
        "entry_points(group='console_scripts')['coteach3d'].load()()"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "Usage" in process.stdout
