"""Procedural models of vehicles, pedestrians, cyclists and roadside objects.

A builder returns solids in metres that stand on z = 0, are centred on the origin and face +x.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from coteach3d.core.simulation.solids import Shape, Solid, make_solid

CUBOID, CYLINDER, ELLIPSOID, ROUNDED_CUBOID = Shape

# Object type -> (shape, minimum size, maximum size), with sizes in metres.
ROADSIDE_SPECS_BY_TYPE = {
    "pole": (CYLINDER, (0.08, 0.08, 2.2), (0.3, 0.3, 6)),
    "tree": (CYLINDER, (0.2, 0.2, 2), (0.6, 0.6, 3.5)),
    "bush": (ELLIPSOID, (0.6, 0.6, 0.6), (5, 2, 2.2)),
    "bin": (ROUNDED_CUBOID, (0.4, 0.4, 0.8), (1.2, 0.8, 1.7)),
    "wall": (CUBOID, (3, 0.15, 0.6), (12, 0.4, 2)),
    "kiosk": (CUBOID, (2, 1.5, 2), (6, 2.5, 3)),
}
ROADSIDE_CUMULATIVE_PROBABILITIES = (0.25, 0.5, 0.7, 0.82, 0.95, 1.0)


def _build_wheel(x: float, y: float, diameter: float, width: float) -> Solid:
    base = (x, y - width / 2, diameter / 2)
    return make_solid(CYLINDER, base, (diameter, diameter, width), math.pi / 2, math.pi / 2)


def _build_wheels(length: float, width: float, diameter: float) -> list[Solid]:
    return [
        _build_wheel(x_fraction * length, y, diameter, 0.24)
        for x_fraction in (-0.3, 0.31)
        for y in (0.13 - width / 2, width / 2 - 0.13)
    ]


def build_car(rng: Generator) -> list[Solid]:
    length, width, height = rng.uniform((3.3, 1.5, 1.35), (4.7, 1.85, 1.7))
    cabin_length = rng.uniform(0.48, 0.72) * length
    body_height = rng.uniform(0.55, 0.65) * height
    cabin_offset = rng.uniform(0.05 * length, (length - cabin_length) / 2)
    cabin_size = (cabin_length, 0.88 * width, height - body_height + 0.25)
    return [
        make_solid(ROUNDED_CUBOID, (0, 0, 0.18), (length, width, body_height - 0.12)),
        make_solid(ROUNDED_CUBOID, (-cabin_offset, 0, body_height - 0.25), cabin_size),
        *_build_wheels(length, width, 0.62),
    ]


def build_van(rng: Generator) -> list[Solid]:
    length, width, height = rng.uniform((4.4, 1.75, 1.8), (6.0, 2.05, 2.6))
    bonnet_length = rng.uniform(0.5, 1.0)
    body_shape = CUBOID if rng.random() < 0.5 else ROUNDED_CUBOID
    body_size = (length - bonnet_length, width, height - 0.25)
    return [
        make_solid(body_shape, (-bonnet_length / 2, 0, 0.25), body_size),
        make_solid(ROUNDED_CUBOID, (0, 0, 0.2), (length, width, rng.uniform(0.85, 1.05))),
        *_build_wheels(length, width, 0.7),
    ]


def build_truck(rng: Generator) -> list[Solid]:
    length, width, height = rng.uniform((6.5, 2.25, 2.8), (12, 2.6, 3.8))
    cab_length = rng.uniform(1.7, 2.3)
    cargo_shape = CUBOID if rng.random() < 0.8 else ROUNDED_CUBOID
    cab_size = (cab_length, 0.95 * width, rng.uniform(0.7, 0.95) * height - 0.45)
    cargo_size = (length - cab_length - 0.2, width, height - 1.05)
    return [
        make_solid(CUBOID, ((length - cab_length) / 2, 0, 0.45), cab_size),
        make_solid(cargo_shape, (-cab_length / 2 - 0.1, 0, 1.05), cargo_size),
        make_solid(CUBOID, (0, 0, 0.55), (0.95 * length, 1.0, 0.5)),
        *_build_wheels(length, width, 1.0),
    ]


def _build_upper_body(
    x: float, hip_height: float, height: float, width: float, pitch: float
) -> list[Solid]:
    """Build a torso and a head, together `height` metres long, tilted forward by `pitch`."""
    torso_length = height - 0.24
    head_base = (x + torso_length * math.sin(pitch), 0, hip_height + torso_length * math.cos(pitch))
    return [
        make_solid(ROUNDED_CUBOID, (x, 0, hip_height), (0.28, width, torso_length), pitch=pitch),
        make_solid(ELLIPSOID, head_base, (0.21, 0.18, 0.25)),
    ]


def build_pedestrian(rng: Generator) -> list[Solid]:
    height, width, stride = rng.uniform((1.5, 0.38, 0.1), (1.95, 0.5, 0.42))
    hip_height = 0.5 * height
    leg_size = (0.17, 0.16, hip_height + 0.05)
    solids = []
    for sign in (-1, 1):
        foot_position = (sign * stride, sign * 0.1, 0)
        hand_position = (-sign * stride * 0.6, sign * (width + 0.1) / 2, hip_height)
        solids += [
            make_solid(CYLINDER, foot_position, leg_size, pitch=-sign * stride / hip_height),
            make_solid(CYLINDER, hand_position, (0.1, 0.1, 0.6), pitch=sign * stride),
        ]
    return solids + _build_upper_body(0, hip_height, height - hip_height, width, 0)


def build_cyclist(rng: Generator) -> list[Solid]:
    half_wheelbase, saddle_height, torso_pitch = rng.uniform((0.5, 0.85, 0.1), (0.6, 1.0, 0.7))
    return [
        *(_build_wheel(x, 0, 0.68, 0.05) for x in (-half_wheelbase, half_wheelbase)),
        make_solid(CUBOID, (0, 0, 0.45), (2 * half_wheelbase, 0.06, 0.3)),
        make_solid(CUBOID, (half_wheelbase - 0.15, 0, 1.0), (0.08, 0.58, 0.06)),
        *(
            make_solid(CYLINDER, (0, y, 0.2), (0.17, 0.15, saddle_height - 0.15), pitch=-0.2)
            for y in (-0.15, 0.15)
        ),
        *_build_upper_body(-0.2, saddle_height, rng.uniform(0.8, 0.9), 0.46, torso_pitch),
    ]


BUILDERS_BY_CLASS: dict[str, Callable[[Generator], list[Solid]]] = {
    "Car": build_car,
    "Pedestrian": build_pedestrian,
    "Cyclist": build_cyclist,
    "Van": build_van,
    "Truck": build_truck,
}


def build_roadside_object(rng: Generator) -> list[Solid]:
    """Build an unlabelled object of a random type in ROADSIDE_SPECS_BY_TYPE."""
    type_index = int(np.searchsorted(ROADSIDE_CUMULATIVE_PROBABILITIES, rng.random()))
    object_type = list(ROADSIDE_SPECS_BY_TYPE)[type_index]
    shape, min_size, max_size = ROADSIDE_SPECS_BY_TYPE[object_type]
    length, width, height = rng.uniform(min_size, max_size)
    solids = [make_solid(shape, (0, 0, 0), (length, width, height))]
    if object_type == "tree":
        crown_diameter = rng.uniform(2, 5)
        crown_size = (crown_diameter, crown_diameter, crown_diameter)
        solids.append(make_solid(ELLIPSOID, (0, 0, height - 0.2), crown_size))
    return solids
