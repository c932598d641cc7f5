"""Random room layouts: walls, furniture placement and unlabelled clutter.

A room spans 0..extent[0] along x and 0..extent[1] along y, in metres, with its floor at z = 0.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from coteach3d.core.simulation import furniture, random_shapes
from coteach3d.core.simulation.solids import Shape, Solid, make_rotation_matrix, make_solid

BUILDERS_BY_CLASS = furniture.BUILDERS_BY_CLASS | random_shapes.BUILDERS_BY_CLASS
SMALL_CLASSES = ("kettle", *random_shapes.SMALL_CLASSES)  # placed on top of furniture

# Candidate classes per room type. A repeated class gets one candidate per occurrence.
ROOM_TEMPLATES = (
    ("bed", "dresser", "dresser", "night_stand", "desk", "bookshelf", "chair", "floor_lamp"),
    ("sofa", "sofa", "table", "chair", "bookshelf", "floor_lamp", "piano", "plant"),
    ("desk", "desk", "bookshelf", "bookshelf", "table", "chair", "waste_bin", "plant"),
    ("table", "cabinet", "cabinet", "refrigerator", "waste_bin", "plant"),
    ("bathtub", "toilet", "cabinet", "waste_bin"),
)
FREE_STANDING_PROBABILITY_BY_CLASS = {
    "table": 0.8,
    "chair": 0.7,
    "plant": 0.4,
    "sofa": 0.25,
    "desk": 0.2,
}
MAX_CLUTTER_COUNT_BY_CLASS = {"desk": 6, "table": 4, "dresser": 4, "cabinet": 5, "night_stand": 2}
SOFT_SURFACE_HEIGHT_BY_CLASS = {"bed": 0.5, "sofa": 0.42}  # z of the clutter, in metres
MAX_PLACEMENT_ATTEMPTS = 12


@dataclass(frozen=True, slots=True)
class SceneItem:
    """A labelled object: its class name, its solids and its upright bounding box."""

    class_name: str
    solids: list[Solid]
    center: ndarray  # [3] metres
    size: ndarray  # [3] depth, width and height in metres
    yaw: float  # radians; the direction that the item faces

    @classmethod
    def from_solids(cls, class_name: str, solids: list[Solid]) -> "SceneItem":
        min_corner = np.min([solid.center - solid.get_half_extents() for solid in solids], axis=0)
        max_corner = np.max([solid.center + solid.get_half_extents() for solid in solids], axis=0)
        return cls(class_name, solids, (min_corner + max_corner) / 2, max_corner - min_corner, 0)

    def get_half_extents(self) -> ndarray:
        """Return the [2] half extents of the footprint along x and y, in metres."""
        return (np.abs(make_rotation_matrix(self.yaw)) @ self.size / 2)[:2]

    def to_room_xy(self, forward_offset: float, left_offset: float) -> ndarray:
        """Convert item-local `forward_offset` and `left_offset` to [2] room coordinates (m)."""
        return (self.center + make_rotation_matrix(self.yaw) @ (forward_offset, left_offset, 0))[:2]

    def with_pose(self, xy: ndarray, yaw: float, z: float = 0) -> "SceneItem":
        """Return a copy rotated by `yaw`, centred on `xy` [2] and raised by `z`.

        The item must be in its initial pose, as `from_solids` returns it.
        """
        x, y = xy - (make_rotation_matrix(yaw) @ self.center)[:2]
        solids = [solid.apply_transform(yaw, (x, y, z)) for solid in self.solids]
        return SceneItem(self.class_name, solids, np.append(xy, self.center[2] + z), self.size, yaw)


def build_item(class_name: str, rng: Generator) -> SceneItem:
    return SceneItem.from_solids(class_name, BUILDERS_BY_CLASS[class_name](rng))


class Room:
    """A random room furnished from `classes`. `items[0]` is of `target_class`, if one fits."""

    def __init__(self, rng: Generator, classes: Collection[str], target_class: str) -> None:
        self._rng = rng
        self._classes = classes
        templates = [template for template in ROOM_TEMPLATES if target_class in template]
        candidate_templates = templates or ROOM_TEMPLATES
        template = candidate_templates[rng.integers(len(candidate_templates))]
        # [2] metres
        self.extent = rng.uniform(2.3, 3.8, 2) if "toilet" in template else rng.uniform(3.2, 6.8, 2)
        self.items: list[SceneItem] = []
        self.background_solids = self._build_enclosure()

        furniture_classes = sorted(name for name in classes if name not in random_shapes.CLASSES)
        shape_classes = sorted(name for name in classes if name in random_shapes.CLASSES)
        class_names = [target_class, *(name for name in template if rng.random() < 0.7)]
        # Add classes regardless of the template, so that context alone cannot identify a class.
        class_names.append(rng.choice(furniture_classes or [target_class]))
        if shape_classes:
            class_names += [*rng.choice(shape_classes, 3), random_shapes.UNIQUE_SHAPE_CLASS]
        for class_name in sorted(map(str, class_names), key=lambda name: name in SMALL_CLASSES):
            if class_name not in classes:
                continue
            if class_name in SMALL_CLASSES:
                self._add_small_item(class_name)
            else:
                self._add_furniture(class_name)
        self.items.sort(key=lambda item: item.class_name != target_class)
        self._scatter_clutter()

    def is_footprint_free(
        self, xy: ndarray, half_extents: ndarray, ignored_item: SceneItem | None = None
    ) -> bool:
        """Return whether the footprint `xy` ± `half_extents` ([2] metres) is inside the room and
        overlaps no item other than `ignored_item`."""
        is_inside = (xy >= half_extents - 0.01) & (xy <= self.extent - half_extents + 0.01)
        return bool(is_inside.all()) and not any(
            (np.abs(xy - item.center[:2]) < half_extents + item.get_half_extents()).all()
            for item in self.items
            if item is not ignored_item
        )

    def _build_enclosure(self) -> list[Solid]:
        """Build the floor, the ceiling and the four walls."""
        width, depth = self.extent
        height = self._rng.uniform(2.4, 3.1)
        slab_size = (width + 1, depth + 1, 0.1)
        return [
            *(
                make_solid(Shape.CUBOID, (width / 2, depth / 2, z), slab_size)
                for z in (-0.1, height)
            ),
            *(
                make_solid(Shape.CUBOID, (x, depth / 2, 0), (0.1, depth, height))
                for x in (-0.05, width + 0.05)
            ),
            *(
                make_solid(Shape.CUBOID, (width / 2, y, 0), (width, 0.1, height))
                for y in (-0.05, depth + 0.05)
            ),
        ]

    def _sample_wall_pose(self, wall_distance: float) -> tuple[ndarray, float]:
        """Return a [2] position `wall_distance` metres from a wall, and the yaw facing away."""
        wall_index = int(self._rng.integers(4))
        axis = wall_index % 2
        xy = self._rng.uniform(0, self.extent)
        xy[axis] = wall_distance if wall_index < 2 else self.extent[axis] - wall_distance
        return xy, wall_index * math.pi / 2

    def _try_add_item(
        self, item: SceneItem, xy: ndarray, yaw: float, anchor_item: SceneItem | None = None
    ) -> SceneItem | None:
        """Add `item` at `xy` [2] and `yaw`, and return the posed item, or None on a collision.

        The item may overlap `anchor_item`, as a chair overlaps its table.
        """
        half_extents = replace(item, yaw=yaw).get_half_extents()
        if not self.is_footprint_free(xy, half_extents * (0.85 if anchor_item else 1), anchor_item):
            return None
        self.items.append(item.with_pose(xy, yaw))
        return self.items[-1]

    def _add_furniture(self, class_name: str) -> None:
        rng = self._rng
        item = build_item(class_name, rng)
        free_standing_probability = FREE_STANDING_PROBABILITY_BY_CLASS.get(
            class_name, 0.4 * (class_name in random_shapes.CLASSES)
        )
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            if rng.random() < free_standing_probability:
                axis_aligned_yaw = int(rng.integers(4)) * math.pi / 2
                xy = rng.uniform(0, self.extent)
                yaw = axis_aligned_yaw + rng.normal(0, 1 if class_name == "chair" else 0.12)
            else:
                xy, yaw = self._sample_wall_pose(item.size[0] / 2 + rng.uniform(0.01, 0.12))
            if posed_item := self._try_add_item(item, xy, yaw):
                if class_name == "bed":
                    self._add_night_stands(posed_item)
                elif class_name in ("table", "desk"):
                    self._add_chairs(posed_item)
                return

    def _add_small_item(self, class_name: str) -> None:
        """Add an item on top of a flat-topped piece of furniture, or else on the floor."""
        rng = self._rng
        small_item = build_item(class_name, rng)
        supports = [
            item
            for item in self.items
            if item.class_name in MAX_CLUTTER_COUNT_BY_CLASS and item.size[2] < 1.2
        ]
        if supports and rng.random() < 0.85:
            support = supports[rng.integers(len(supports))]
            xy = support.to_room_xy(*(rng.uniform(-0.35, 0.35, 2) * support.size[:2]))
            self.items.append(small_item.with_pose(xy, rng.uniform(0, math.tau), support.size[2]))
        else:
            self._try_add_item(small_item, rng.uniform(0, self.extent), rng.uniform(0, math.tau))

    def _add_night_stands(self, bed: SceneItem) -> None:
        if "night_stand" not in self._classes:
            return
        rng = self._rng
        depth, width, _ = bed.size
        for sign in (-1, 1):
            night_stand = build_item("night_stand", rng)
            left_offset = sign * ((width + night_stand.size[1]) / 2 + rng.uniform(0.02, 0.15))
            if rng.random() < 0.6:
                xy = bed.to_room_xy((night_stand.size[0] - depth) / 2, left_offset)
                self._try_add_item(night_stand, xy, bed.yaw, anchor_item=bed)

    def _add_chairs(self, table: SceneItem) -> None:
        """Add identical chairs along both sides of `table`, or along the front of a desk."""
        depth, width, height = table.size
        if height <= 0.65 or "chair" not in self._classes:
            return
        rng = self._rng
        is_desk = table.class_name == "desk"
        chair = build_item("chair", rng)
        seat_count = max(1, int(width / 0.65))
        for sign in (1,) if is_desk else (-1, 1):
            for seat_index in range(seat_count):
                if chair.size[1] < 0.68 and rng.random() < (0.45 if is_desk else 0.7):
                    forward_offset = sign * (depth / 2 + rng.uniform(-0.05, 0.4))
                    yaw = table.yaw + math.pi * (sign > 0) + rng.normal(0, 0.3)
                    xy = table.to_room_xy(
                        forward_offset, width * ((seat_index + 0.5) / seat_count - 0.5)
                    )
                    self._try_add_item(chair, xy, yaw, anchor_item=table)

    def _add_clutter_solid(self, xy: ndarray, z: float, size: ndarray, yaw: float) -> None:
        """Add a solid of `size` [3] metres at `xy` [2], unless it would overlap a small item."""
        for item in self.items:
            if item.class_name in SMALL_CLASSES:
                min_distance = max(size[:2]) / 2 + max(item.get_half_extents())
                if np.linalg.norm(xy - item.center[:2]) < min_distance:
                    return
        shape = Shape(self._rng.choice(4, p=(0.5, 0.2, 0.1, 0.2)))
        self.background_solids.append(
            make_solid(shape, (xy[0], xy[1], z), (size[0], size[1], size[2]), yaw)
        )

    def _scatter_clutter(self) -> None:
        """Add unlabelled solids on the furniture, on the floor and on the walls."""
        rng = self._rng
        for item in self.items:
            for _ in range(rng.integers(MAX_CLUTTER_COUNT_BY_CLASS.get(item.class_name, 0) + 1)):
                xy = item.to_room_xy(*(rng.uniform(-0.35, 0.35, 2) * item.size[:2]))
                size = rng.uniform((0.05, 0.08, 0.03), (0.3, 0.45, 0.45))
                self._add_clutter_solid(xy, item.size[2], size, item.yaw + rng.normal(0, 0.4))
            for _ in range(rng.integers(4) * (item.class_name in SOFT_SURFACE_HEIGHT_BY_CLASS)):
                xy = item.to_room_xy(*(rng.uniform(-0.3, 0.3, 2) * item.size[:2]))
                size = rng.uniform((0.15, 0.15, 0.08), (0.6, 0.5, 0.3))
                surface_height = SOFT_SURFACE_HEIGHT_BY_CLASS[item.class_name]
                self._add_clutter_solid(xy, surface_height, size, rng.uniform(0, math.pi))
        for _ in range(rng.integers(9)):
            xy = rng.uniform(0, self.extent)
            size = rng.uniform(0.12, (0.6, 0.6, 0.35))
            if self.is_footprint_free(xy, size[:2] / 2):
                self._add_clutter_solid(xy, 0, size, rng.uniform(0, math.pi))
        for _ in range(rng.integers(9)):
            (x, y), yaw = self._sample_wall_pose(0)
            depth, width, height, z = rng.uniform((0.04, 0.3, 0.3, 1.0), (0.2, 1.4, 0.9, 1.6))
            if rng.random() < 0.3:  # a door, a curtain or a pillar
                height = rng.uniform(1.9, 2.4)
                z = 0
            elif z > 1.35 and rng.random() < 0.5:  # a wall cupboard
                depth = 0.65
            self.background_solids.append(
                make_solid(Shape.CUBOID, (x, y, z), (depth, width, height), yaw)
            )
