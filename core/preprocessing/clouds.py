"""PreprocessedCloud, the input of a network, and the config that a model stores for it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray
from pydantic import BaseModel

from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.geometry.rotations import make_axis_rotation
from coteach3d.core.preprocessing.ground import Ground

POINT_POOL_FACTOR = 3  # training samples its input from a pool of this many times the input size


class PreprocessingConfig(BaseModel, frozen=True):
    points: int  # the network's input point count
    voxel_mm: int  # points in one voxel are averaged, which equalises the sensor's point density
    reach: float = 1  # the largest class's size relative to furniture; scales the tile size
    range: float | None = None  # LiDAR sweeps: the maximum untiled extent in metres
    # Whether each scan is rotated about z to the heading of `compute_anchor`. If not, the
    # network sees the sensor's heading, and a rotated scan gives different boxes.
    normalise_heading: bool = True


@dataclass(frozen=True, slots=True)
class PreprocessedCloud:
    """A voxelised scan in metres, centred in x and y, with z the height above its floor.

    From the scan's canonical frame (metres, z up), a point is rotated by -`heading` about z. Then
    the height of `ground` and `origin` are subtracted.
    """

    points: ndarray  # [P, 3] float32 in hash order, so that every slice is a uniform sample
    origin: ndarray  # [3] float64 metres
    frame: Frame
    tiles: tuple["PreprocessedCloud", ...] = ()  # for a large scan, these replace it as input
    heading: float = 0  # radians
    ground: Ground | None = None

    @property
    def network_inputs(self) -> tuple["PreprocessedCloud", ...]:
        return self.tiles or (self,)

    def sample_points_into(self, out: ndarray, start: int = 0) -> None:
        """Fill `out` [N, 3] with the points from index `start`, wrapping around at the end."""
        filled_count = 0
        while filled_count < len(out):
            chunk = self.points[start : start + len(out) - filled_count]
            if start == 0 and len(chunk) < len(out) // 8:
                chunk = np.resize(chunk, (len(out) - filled_count, 3))
            out[filled_count : filled_count + len(chunk)] = chunk
            filled_count += len(chunk)
            start = 0

    def points_from_canonical(self, xyz: ndarray) -> ndarray:
        """Convert `xyz` [N, 3] from the scan's canonical frame to float64 in this cloud's frame."""
        points = xyz @ make_axis_rotation(2, self.heading)
        if self.ground:
            points[:, 2] -= self.ground.get_heights(points)
        return points - self.origin

    def points_to_canonical(self, points: ndarray) -> ndarray:
        """Convert `points` [N, 3] from this cloud's frame to the scan's canonical frame."""
        xyz = points + self.origin
        if self.ground:
            xyz[:, 2] += self.ground.get_heights(xyz)
        return xyz @ make_axis_rotation(2, -self.heading)

    def boxes_to_cloud_frame(self, boxes: ndarray) -> ndarray:
        """Convert `boxes` [M, 7] from the scan's frame to float32 in this cloud's frame."""
        cloud_boxes = self.frame.boxes_to_canonical(boxes)
        cloud_boxes[:, :3] = self.points_from_canonical(cloud_boxes[:, :3])
        cloud_boxes[:, 6] -= self.heading
        return cloud_boxes.astype(np.float32)

    def boxes_to_scan_frame(self, boxes: ndarray, is_facing: ndarray) -> ndarray:
        """Convert `boxes` [M, 7] from this cloud's frame to float64 in the scan's frame.

        A yaw is within ±π where `is_facing` [M] is set, and otherwise within ±π/2.
        """
        canonical_boxes = boxes.astype(np.float64)
        canonical_boxes[:, :3] = self.points_to_canonical(canonical_boxes[:, :3])
        yaw_periods = np.where(is_facing, 2 * np.pi, np.pi)
        yaws = canonical_boxes[:, 6] + self.heading
        canonical_boxes[:, 6] = yaws - yaw_periods * np.round(yaws / yaw_periods)
        return self.frame.boxes_from_canonical(canonical_boxes)

    def camera_from_canonical(self, camera: Camera) -> Camera:
        """Convert `camera` to this cloud's frame. An uneven ground is approximated by a plane."""
        camera = camera.apply_linear_transform(make_axis_rotation(2, -self.heading))
        camera = camera.shift_origin(self.origin)
        if not self.ground:
            return camera
        basis = np.c_[self.points[:1024, :2], np.ones(len(self.points[:1024]))]
        ground_heights = self.ground.get_heights(self.points[:1024] + self.origin)
        x_slope, y_slope, height = np.linalg.lstsq(basis, ground_heights)[0]
        shear = np.outer(camera.projection[:, 2], (x_slope, y_slope, 0, height))
        return replace(camera, projection=camera.projection + shear)
