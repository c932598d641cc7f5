"""Conversions between 3x3 rotation matrices, Euler angles (radians) and quaternions."""

import numpy as np
from numpy import ndarray
from scipy.spatial.transform import Rotation


def make_axis_rotation(axis: int, angle: float) -> ndarray:
    """Return the [3, 3] counter-clockwise rotation by `angle` about `axis` (0, 1, 2: x, y, z)."""
    matrix = np.eye(3)
    first_axis, second_axis = ((axis + 1) % 3, (axis + 2) % 3)
    matrix[first_axis, first_axis] = matrix[second_axis, second_axis] = np.cos(angle)
    matrix[second_axis, first_axis] = np.sin(angle)
    matrix[first_axis, second_axis] = -np.sin(angle)
    return matrix


def xyz_angles_to_matrix(x: float, y: float, z: float) -> ndarray:
    """Return Rx(x) Ry(y) Rz(z) [3, 3], the default Euler order of three.js."""
    return Rotation.from_euler("XYZ", [x, y, z]).as_matrix()


def matrix_to_xyz_angles(matrix: ndarray) -> ndarray:
    """Return the angles (x, y, z) for which `matrix` [3, 3] is Rx(x) Ry(y) Rz(z)."""
    return _compute_euler_angles(matrix, "XYZ")


def zyx_angles_to_matrix(x: float, y: float, z: float) -> ndarray:
    """Return Rz(z) Ry(y) Rx(x) [3, 3], for roll `x`, pitch `y` and yaw `z`."""
    return Rotation.from_euler("xyz", [x, y, z]).as_matrix()


def matrix_to_zyx_angles(matrix: ndarray) -> ndarray:
    """Return the angles (x, y, z) for which `matrix` [3, 3] is Rz(z) Ry(y) Rx(x)."""
    return _compute_euler_angles(matrix, "xyz")


def _compute_euler_angles(matrix: ndarray, axis_sequence: str) -> ndarray:
    """Decompose `matrix`; `axis_sequence` is intrinsic in upper case, extrinsic in lower case."""
    # At gimbal lock the angles are not unique, but they still represent the rotation.
    return Rotation.from_matrix(matrix).as_euler(axis_sequence, suppress_warnings=True)


def quaternion_to_matrix(w: float, x: float, y: float, z: float) -> ndarray:
    """Return the [3, 3] rotation of a quaternion. Raise ValueError if its norm is zero."""
    return Rotation.from_quat([w, x, y, z], scalar_first=True).as_matrix()


def wrap_angle(angle: ndarray) -> ndarray:
    """Wrap `angle` to [-π, π] radians."""
    return np.arctan2(np.sin(angle), np.cos(angle))
