"""Scans whose unit, up axis and tilt are clear from their structure, and a check of their boxes."""

import numpy as np

from coteach3d.core.geometry.rotations import make_axis_rotation
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES
from support.files import make_png_bytes

BEDROOM = next(simulate_scans(1, 0, STARTER_CLASSES, ["bed"]))
LEVEL_XYZ = BEDROOM.scan.xyz
TILT_DEGREES = 20
WORLD_FROM_SCAN = make_axis_rotation(0, np.radians(TILT_DEGREES))
QUATERNION = [np.sin(np.radians(TILT_DEGREES / 2)), 0, 0, np.cos(np.radians(TILT_DEGREES / 2))]
TILTED_MM_XYZ = LEVEL_XYZ @ WORLD_FROM_SCAN * 1000
BLANK_XYZ = np.zeros((100, 3))
DEPTH_INTRINSICS = "260,260,159.5,119.5"


def make_depth_png(depth_scale):
    """Render a level view of a floor, two walls and a table. `depth_scale` is per metre."""
    row, column = np.mgrid[:240, :320]
    x_slope, y_slope = (column - 159.5) / 260, (row - 119.5) / 260
    floor_depth = np.where(y_slope > 0, 1.2 / y_slope, np.inf)
    side_wall_depth = np.where(x_slope < 0, -1.5 / x_slope, np.inf)
    depth = np.minimum(np.minimum(floor_depth, side_wall_depth), 4)
    top_depth = 0.45 / y_slope
    on_table_mask = (top_depth > 2) & (top_depth < 2.8) & (np.abs(x_slope * top_depth) < 0.6)
    depth[on_table_mask] = top_depth[on_table_mask]
    return make_png_bytes((depth * depth_scale).round().astype(np.uint16))


def assert_box_fits_tilted_bed(center, size, rotation):
    """Check that a box in the frame of TILTED_MM_XYZ is upright in the world, and is a bed's."""
    world_center = WORLD_FROM_SCAN @ center / 1000
    bed_centers = [box.center for box in BEDROOM.boxes if box.label == "bed"]
    assert np.linalg.norm(bed_centers - world_center, axis=1).min() < 0.3
    assert 1500 < max(size) < 2600
    np.testing.assert_allclose((WORLD_FROM_SCAN @ rotation)[:, 2], [0, 0, 1], atol=0.03)
