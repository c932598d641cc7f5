"""Cluster the points in a 2D box's frustum with DBSCAN, and fit coarse 3D boxes to the clusters."""

from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from coteach3d.core.geometry.cameras import Camera

MAX_CLUSTERED_POINTS = 1000  # per 2D box
MIN_CLUSTER_POINTS = 12
MIN_CORE_NEIGHBOURS = 4  # the minimum for a DBSCAN core point
DBSCAN_RADIUS_FACTOR = 2.0  # times the median distance to neighbour MIN_CORE_NEIGHBOURS
MAX_CLUSTERS = 3
MIN_CLUSTER_FRACTION = 0.1  # of the points in the 2D box
FLOOR_THICKNESS_VOXELS = 2
WALL_THICKNESS_VOXELS = 2.5
MIN_WALL_EXTENT = (1.0, 1.0)  # metres: length, height
MIN_WALL_FRACTION = 0.04  # of the points
NOISE_LABEL = -1


def run_dbscan(xyz: ndarray, radius: float, min_neighbours: int) -> ndarray:
    """Return [N] cluster labels, or NOISE_LABEL, for `xyz` [N, 3].

    A core point has at least `min_neighbours` other points within `radius`.
    """
    pairs = KDTree(xyz).query_pairs(radius, output_type="ndarray")
    core_mask = np.bincount(pairs.ravel(), minlength=len(xyz)) >= min_neighbours
    core_edges = pairs[core_mask[pairs].all(1)].T
    graph = coo_array((np.ones(core_edges.shape[1], bool), tuple(core_edges)), (len(xyz), len(xyz)))
    labels = np.where(core_mask, connected_components(graph, directed=False)[1], NOISE_LABEL)
    for sources, targets in (pairs.T, pairs.T[::-1]):
        border_mask = core_mask[sources] & ~core_mask[targets]
        labels[targets[border_mask]] = labels[sources[border_mask]]
    return labels


def fit_box(xyz: ndarray, min_size: float) -> ndarray:
    """Fit an upright [7] box to `xyz` [N, 3], along its principal xy axes, sides >= `min_size`."""
    x, y = (xyz[:, :2] - xyz[:, :2].mean(0)).T
    yaw = np.arctan2(2 * x @ y, x @ x - y @ y) / 2
    axes = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
    local_xyz = axes @ xyz.T
    lower, upper = local_xyz.min(1), local_xyz.max(1)
    return np.r_[(lower + upper) / 2 @ axes, np.maximum(upper - lower, min_size), yaw]


def compute_wall_mask(xyz: ndarray, thickness: float) -> ndarray:
    """Return an [N] mask of `xyz` [N, 3] within `thickness` metres of a wall.

    A wall is a large vertical plane with at most 1.5% of the points behind it.
    """
    angles = np.radians(np.arange(0, 360, 3))
    normals = np.stack([np.cos(angles), np.sin(angles)], 1)
    sampled_xyz = xyz[:1500]
    offsets = normals @ sampled_xyz[:, :2].T
    quantile_index = int(0.985 * len(sampled_xyz))
    plane_offsets = np.partition(offsets, quantile_index)[:, quantile_index] - thickness
    inlier_masks = offsets > plane_offsets[:, None]
    wall_mask = np.zeros(len(xyz), bool)
    while (inlier_counts := inlier_masks.sum(1)).max() > MIN_WALL_FRACTION * len(sampled_xyz):
        plane_index = inlier_counts.argmax()
        inliers = sampled_xyz[inlier_masks[plane_index]]
        x, y = normals[plane_index]
        plane_coordinates = np.c_[inliers[:, :2] @ (-y, x), inliers[:, 2]]
        lower, upper = np.quantile(plane_coordinates, (0.03, 0.97), axis=0)
        if (upper - lower > MIN_WALL_EXTENT).all():
            wall_mask |= xyz[:, :2] @ normals[plane_index] > plane_offsets[plane_index]
        inlier_masks &= ~inlier_masks[plane_index]
    return wall_mask


@dataclass(frozen=True, slots=True)
class ProjectedCloud:
    """A cloud projected into one camera. Points are in hash order, with the floor at z = 0."""

    camera: Camera
    points: ndarray  # [N, 3] metres
    voxel_size: float  # metres
    visible_indices: ndarray  # [V] indices of the unoccluded points
    pixels: ndarray  # [V, 2]
    structure_mask: ndarray  # [V] bool: floor and walls

    @classmethod
    def from_points(cls, points: ndarray, camera: Camera, voxel_size: float) -> "ProjectedCloud":
        visible_indices, pixels = camera.find_visible_points(points, 1.5 * voxel_size)
        visible_points = points[visible_indices]
        structure_mask = visible_points[:, 2] < FLOOR_THICKNESS_VOXELS * voxel_size
        if len(visible_points):
            structure_mask |= compute_wall_mask(visible_points, WALL_THICKNESS_VOXELS * voxel_size)
        return cls(camera, points, voxel_size, visible_indices, pixels, structure_mask)

    def find_clusters(self, xyxy: ndarray) -> list[ndarray]:
        """Return the point indices of each cluster in the 2D box `xyxy` (pixels), largest first."""
        u, v = self.pixels.T
        in_box_mask = (u >= xyxy[0]) & (v >= xyxy[1]) & (u <= xyxy[2]) & (v <= xyxy[3])
        object_mask = in_box_mask & ~self.structure_mask
        if object_mask.sum() < max(MIN_CLUSTER_POINTS, MIN_CLUSTER_FRACTION * in_box_mask.sum()):
            object_mask = in_box_mask  # the object is flat against a wall or the floor
        point_indices = self.visible_indices[object_mask][:MAX_CLUSTERED_POINTS]
        if len(point_indices) < MIN_CLUSTER_POINTS:
            return []
        xyz = self.points[point_indices]
        spacing = np.median(KDTree(xyz).query(xyz[:100], [MIN_CORE_NEIGHBOURS + 1])[0])
        labels = run_dbscan(xyz, DBSCAN_RADIUS_FACTOR * spacing, MIN_CORE_NEIGHBOURS)
        cluster_sizes = np.bincount(labels[labels != NOISE_LABEL])
        min_cluster_size = max(MIN_CLUSTER_POINTS, MIN_CLUSTER_FRACTION * len(point_indices))
        return [
            point_indices[labels == label]
            for label in np.argsort(-cluster_sizes, kind="stable")[:MAX_CLUSTERS]
            if cluster_sizes[label] >= min_cluster_size
        ]
