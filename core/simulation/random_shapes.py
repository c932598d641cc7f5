"""Synthetic classes: random stacks of solid blocks, posts, panels and clusters.

Pretraining on these classes yields general shape features, which transfer to classes added later.
`class_rng` draws what all instances of a class share; `instance_rng` draws their variation.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray
from numpy.random import Generator

from coteach3d.core.simulation.solids import Shape, Solid, make_solid

SHAPE_CLASS_COUNT = 36
UNIQUE_SHAPE_CLASS = "shape_any"  # every instance has a different structure


def _build_component(
    class_rng: Generator, instance_rng: Generator, base: ndarray, size: ndarray
) -> list[Solid]:
    """Fill the box of `size` [3] metres on `base` [3] with posts, panels, a cluster or a block."""
    style_sample = class_rng.random()
    shape = Shape(class_rng.choice(4, p=(0.5, 0.17, 0.08, 0.25)))
    thickness = np.minimum(
        size[:2] / 3, class_rng.uniform(0.02, 0.2) * instance_rng.uniform(0.7, 1.4)
    )
    panel_sides = [(axis, sign) for axis in (0, 1) for sign in (-1, 1) if class_rng.random() < 0.55]
    component_pitch = class_rng.normal(0, 0.25) * (class_rng.random() < 0.25)
    cluster_size = class_rng.integers(3, 12)

    def make_offset_solid(offset: ndarray, solid_size: ndarray, pitch: float = 0) -> Solid:
        return make_solid(shape, tuple(base + offset), tuple(solid_size), pitch=pitch)

    if style_sample < 0.15:
        corners = [
            np.append((size[:2] - thickness) / 2 * (x_sign, y_sign), 0)
            for x_sign in (-1, 1)
            for y_sign in (-1, 1)
        ]
        return [make_offset_solid(corner, np.append(thickness, size[2])) for corner in corners]
    if style_sample < 0.42 and panel_sides:
        unit_vectors = np.eye(3)
        return [
            make_offset_solid(
                unit_vectors[axis] * sign * (size[axis] - thickness[axis]) / 2,
                size + unit_vectors[axis] * (thickness[axis] - size[axis]),
                component_pitch,
            )
            for axis, sign in panel_sides
        ]
    if style_sample < 0.52:
        relative_offsets = instance_rng.uniform((-0.3, -0.3, 0), (0.3, 0.3, 0.5), (cluster_size, 3))
        return [
            make_offset_solid(relative_offset * size, size * instance_rng.uniform(0.25, 0.55, 3))
            for relative_offset in relative_offsets
        ]
    return [make_offset_solid(np.zeros(3), size, component_pitch / 2)]


def _build_stack(class_rng: Generator, instance_rng: Generator, is_small: bool) -> list[Solid]:
    """Stack one to four tiers, each of one or two components."""
    lower_bounds, upper_bounds = (
        ((0.08, 0.7, 0.1), (0.35, 2, 0.5)) if is_small else ((0.3, 0.6, 0.4), (1.2, 3, 1.9))
    )
    depth, aspect_ratio, height = np.exp(
        class_rng.uniform(np.log(lower_bounds), np.log(upper_bounds))
    )
    class_size = np.array([depth, min(depth * aspect_ratio, 2.3), height])
    size = class_size * instance_rng.uniform(0.8, 1.22, 3)
    tier_weights = class_rng.dirichlet(np.full(class_rng.integers(1, 5), 1.5)) + 0.04
    tier_weights *= instance_rng.uniform(0.8, 1.25, len(tier_weights))
    solids = []
    z = 0.0
    for tier_height in tier_weights / tier_weights.sum() * size[2]:
        for _ in range(1 + (class_rng.random() < 0.35)):
            footprint_fraction = np.minimum(
                class_rng.uniform(0.2, 1.6, 2) * instance_rng.uniform(0.9, 1.1, 2), 1
            )
            offset = class_rng.choice([-1, 0, 0, 1], 2) * (1 - footprint_fraction) / 2 * size[:2]
            component_size = np.append(footprint_fraction * size[:2], tier_height)
            solids += _build_component(
                class_rng, instance_rng, np.append(offset, z), component_size
            )
        z += tier_height
    return solids


def _build_class_instance(class_index: int, rng: Generator) -> list[Solid]:
    return _build_stack(np.random.default_rng([7, class_index]), rng, is_small=class_index % 4 == 0)


def _build_unique_shape(rng: Generator) -> list[Solid]:
    return _build_stack(rng, rng, is_small=False)


BUILDERS_BY_CLASS: dict[str, Callable[[Generator], list[Solid]]] = {
    **{
        f"shape_{class_index:02}": partial(_build_class_instance, class_index)
        for class_index in range(SHAPE_CLASS_COUNT)
    },
    UNIQUE_SHAPE_CLASS: _build_unique_shape,
}
CLASSES = tuple(BUILDERS_BY_CLASS)
SMALL_CLASSES = CLASSES[:SHAPE_CLASS_COUNT:4]
