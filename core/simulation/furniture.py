"""Procedural furniture models, with one builder function per class.

A builder returns solids in metres that stand on z = 0, are centred on the origin and face +x.
Depth is along x, width along y and height along z.
"""

import math
from collections.abc import Callable

from numpy.random import Generator

from coteach3d.core.simulation.solids import Shape, Solid, make_solid

CUBOID, CYLINDER, ELLIPSOID, ROUNDED_CUBOID = Shape


def _build_legs(depth: float, width: float, height: float, thickness: float) -> list[Solid]:
    x, y = (depth - thickness) / 2, (width - thickness) / 2
    size = (thickness, thickness, height)
    return [
        make_solid(CUBOID, (x_sign * x, y_sign * y, 0), size)
        for x_sign in (-1, 1)
        for y_sign in (-1, 1)
    ]


def _build_side_panels(
    shape: Shape, depth: float, width: float, height: float, thickness: float
) -> list[Solid]:
    y = (width - thickness) / 2
    return [make_solid(shape, (0, sign * y, 0), (depth, thickness, height)) for sign in (-1, 1)]


def _build_back_panel(
    depth: float, width: float, height: float, thickness: float, z: float = 0
) -> Solid:
    return make_solid(CUBOID, ((thickness - depth) / 2, 0, z), (thickness, width, height))


def _sample_cushion_shape(rng: Generator) -> Shape:
    return ROUNDED_CUBOID if rng.random() < 0.65 else CUBOID


def _build_drawer_chest(
    rng: Generator, depth: float, width: float, height: float, leg_height: float
) -> list[Solid]:
    """Build a body with drawer fronts and an overhanging top, `leg_height` above the floor."""
    solids = [
        make_solid(CUBOID, (0, 0, leg_height), (depth, width, height - leg_height)),
        make_solid(CUBOID, (0, 0, height - 0.02), (depth + 0.03, width + 0.03, 0.025)),
        *_build_legs(depth, width, leg_height + 0.01, 0.05),
    ]
    drawer_count = max(1, int((height - leg_height) / rng.uniform(0.18, 0.3)))
    drawer_spacing = (height - leg_height) / drawer_count
    front_size = (rng.uniform(0.01, 0.04), width * 0.9, drawer_spacing * 0.8)
    return solids + [
        make_solid(CUBOID, (depth / 2, 0, leg_height + drawer_index * drawer_spacing), front_size)
        for drawer_index in range(drawer_count)
    ]


def build_bathtub(rng: Generator) -> list[Solid]:
    depth, width, height, rim_width = rng.uniform((0.68, 1.3, 0.38, 0.06), (0.9, 1.8, 0.6, 0.13))
    return [
        make_solid(CUBOID, (0, 0, 0), (depth, width, rng.uniform(0.05, 0.15))),
        _build_back_panel(depth, width, height, rim_width),
        make_solid(CUBOID, ((depth - rim_width) / 2, 0, 0), (rim_width, width, height)),
        *_build_side_panels(CUBOID, depth, width, height, rim_width * 1.4),
    ]


def build_bed(rng: Generator) -> list[Solid]:
    depth, width, height = rng.uniform((1.9, 0.95, 0.4), (2.25, 2.0, 0.75))
    leg_height = float(rng.choice([0, 0.15]))
    frame_size = (depth - 0.04, width - 0.04, height - leg_height - 0.1)
    solids = [
        make_solid(CUBOID, (0, 0, leg_height), frame_size),
        make_solid(_sample_cushion_shape(rng), (0, 0, height - 0.25), (depth, width, 0.25)),
        *_build_legs(depth, width, 0.2, 0.06),
    ]
    if rng.random() < 0.75:  # headboard
        solids.append(_build_back_panel(depth + 0.1, width, height + rng.uniform(0.2, 0.7), 0.06))
    if rng.random() < 0.25:
        footboard_size = (0.06, width, height + rng.uniform(0, 0.2))
        solids.append(make_solid(CUBOID, (depth / 2, 0, 0), footboard_size))
    for sign in (-1, 1) if width > 1.3 else (0,):
        pillow_base = (rng.uniform(0.25, 0.4) - depth / 2, sign * width / 4, height - 0.03)
        solids.append(
            make_solid(ROUNDED_CUBOID, pillow_base, (0.42, 0.6, 0.17), pitch=rng.uniform(0, 0.8))
        )
    for _ in range(rng.integers(5)):  # folds in the bedding
        x, y_fraction, fold_depth, width_fraction, fold_height = rng.uniform(
            (-0.5, -0.2, 0.4, 0.3, 0.08), (0.5, 0.2, 0.9, 0.6, 0.25)
        )
        fold_base = (x, y_fraction * width, height - fold_height / 2)
        fold_size = (fold_depth, width_fraction * width, fold_height)
        solids.append(make_solid(ELLIPSOID, fold_base, fold_size))
    return solids


def build_bookshelf(rng: Generator) -> list[Solid]:
    depth, width, height = rng.uniform((0.26, 0.6, 0.95), (0.45, 1.7, 2.2))
    solids = [
        *_build_side_panels(CUBOID, depth, width, height, 0.03),
        _build_back_panel(depth, width, height, 0.02),
    ]
    shelf_count = round(height / rng.uniform(0.3, 0.42))
    shelf_spacing = (height - 0.03) / shelf_count
    fill_probability = rng.uniform(0.4, 0.95)
    solids += [
        make_solid(CUBOID, (0, 0, shelf_index * shelf_spacing), (depth, width, 0.03))
        for shelf_index in range(shelf_count + 1)
    ]
    slot_count = max(2, round(width / 0.25))
    for shelf_index in range(shelf_count):
        for slot_index in range(slot_count):
            if rng.random() < fill_probability:
                depth_fraction, width_fraction, height_fraction = rng.uniform(
                    (0.5, 0.6, 0.4), (0.95, 0.98, 0.85)
                )
                books_base = (
                    (depth_fraction - 1) * depth / 2,
                    width * ((slot_index + 0.5) / slot_count - 0.5),
                    shelf_index * shelf_spacing,
                )
                books_size = (
                    depth_fraction * depth,
                    width_fraction * width / slot_count,
                    height_fraction * shelf_spacing,
                )
                solids.append(make_solid(CUBOID, books_base, books_size))
    return solids


def _build_upholstered_seating(rng: Generator, width: float) -> list[Solid]:
    """Build an armchair or a sofa, with one seat per 0.75 m of `width`."""
    depth, seat_height, height, arm_width = rng.uniform(
        (0.75, 0.38, 0.7, 0.1), (1.05, 0.5, 1.0, 0.26)
    )
    shape = _sample_cushion_shape(rng)
    seat_count = max(1, round(width / 0.75))
    solids = [
        make_solid(CUBOID, (0, 0, 0.05), (depth - 0.06, width - 0.06, seat_height - 0.15)),
        _build_back_panel(depth, width - 0.06, height - 0.1, 0.14),
        *_build_side_panels(shape, depth, width, seat_height + rng.uniform(0.08, 0.25), arm_width),
    ]
    seat_width = (width - 2 * arm_width) / seat_count
    backrest_pitch = -rng.uniform(0.05, 0.3)
    seat_size = (depth - 0.1, seat_width, 0.18)
    backrest_size = (0.24, seat_width, height - seat_height + 0.05)
    for seat_index in range(seat_count):
        y = (seat_index - (seat_count - 1) / 2) * seat_width
        solids.append(make_solid(shape, (0.05, y, seat_height - 0.18), seat_size))
        backrest_base = (0.27 - depth / 2, y, seat_height - 0.05)
        solids.append(make_solid(shape, backrest_base, backrest_size, pitch=backrest_pitch))
        if rng.random() < 0.3:
            pillow_yaw = rng.uniform(-0.6, 0.6)
            solids.append(
                make_solid(ROUNDED_CUBOID, (0, y, seat_height), (0.14, 0.4, 0.36), pillow_yaw, -0.4)
            )
    return solids


def build_sofa(rng: Generator) -> list[Solid]:
    return _build_upholstered_seating(rng, rng.uniform(1.4, 2.5))


def build_chair(rng: Generator) -> list[Solid]:
    """Build an armchair (15%), a swivel chair (25%) or a four-legged chair (60%)."""
    style_sample = rng.random()
    if style_sample < 0.15:
        return _build_upholstered_seating(rng, rng.uniform(0.68, 0.95))
    depth, width, seat_height, height = rng.uniform((0.4, 0.4, 0.4, 0.72), (0.55, 0.58, 0.5, 1.08))
    shape = _sample_cushion_shape(rng)
    backrest_pitch = -rng.uniform(0, 0.22)
    seat_thickness = rng.uniform(0.03, 0.1)
    backrest_gap = rng.uniform(0, 0.55) * (height - seat_height)
    backrest_x = 0.02 - depth / 2
    backrest_base = (backrest_x + backrest_pitch * backrest_gap, 0, seat_height + backrest_gap)
    backrest_size = (seat_thickness * 0.8, width, height - seat_height - backrest_gap)
    solids = [
        make_solid(shape, (0, 0, seat_height - seat_thickness), (depth, width, seat_thickness)),
        make_solid(shape, backrest_base, backrest_size, pitch=backrest_pitch),
    ]
    is_swivel = style_sample < 0.4
    post_size = (0.03, 0.04, backrest_gap + 0.05)
    solids += [
        make_solid(CUBOID, (backrest_x, y, seat_height), post_size, pitch=backrest_pitch)
        for y in ((0,) if is_swivel else (0.02 - width / 2, width / 2 - 0.02))
    ]
    if is_swivel:
        solids.append(make_solid(CYLINDER, (0, 0, 0.05), (0.06, 0.06, seat_height - 0.06)))
        solids += [
            make_solid(CUBOID, (0, 0, 0.02), (0.58, 0.04, 0.05), yaw) for yaw in (0, 1.05, 2.1)
        ]
    else:
        solids += _build_legs(depth, width, seat_height - 0.02, rng.uniform(0.02, 0.05))
    if rng.random() < (0.7 if is_swivel else 0.25):  # armrests
        for y in (-width / 2, width / 2):
            solids += [
                make_solid(CUBOID, (-0.04, y, seat_height + 0.19), (depth * 0.75, 0.05, 0.03)),
                make_solid(CUBOID, (depth * 0.2, y, seat_height), (0.03, 0.03, 0.2)),
            ]
    return solids


def build_desk(rng: Generator) -> list[Solid]:
    depth, width, height = rng.uniform((0.55, 1.0, 0.7), (0.85, 1.9, 0.8))
    solids = [make_solid(CUBOID, (0, 0, height - 0.04), (depth, width, 0.04))]
    if rng.random() < 0.65:
        solids += _build_side_panels(CUBOID, depth, width, height - 0.04, 0.03)
    else:
        solids += _build_legs(depth, width, height - 0.04, 0.05)
    if rng.random() < 0.5:
        solids.append(_build_back_panel(depth, width, 0.4, 0.02, height - 0.44))
    for sign in (-1, 1):
        if rng.random() < 0.55:
            pedestal_base = (0, sign * (width / 2 - 0.2), 0.04)
            solids.append(make_solid(CUBOID, pedestal_base, (depth, 0.38, height - 0.08)))
    return solids


def build_table(rng: Generator) -> list[Solid]:
    if rng.random() < 0.3:  # coffee table
        depth, width, height = rng.uniform((0.45, 0.55, 0.36), (0.75, 1.3, 0.58))
    else:
        depth, width, height = rng.uniform((0.7, 0.9, 0.68), (1.2, 2.3, 0.8))
    top_thickness = rng.uniform(0.025, 0.09)
    leg_height = height - top_thickness
    if rng.random() < 0.25:  # round top on one column
        diameter = (depth + width) / 2.2
        return [
            make_solid(CYLINDER, (0, 0, leg_height), (diameter, diameter, top_thickness)),
            make_solid(CYLINDER, (0, 0, 0), (0.1, 0.1, leg_height)),
            make_solid(CYLINDER, (0, 0, 0), (diameter * 0.45, diameter * 0.45, 0.04)),
        ]
    leg_inset = rng.uniform(0, 0.2)
    legs = _build_legs(depth - leg_inset, width - leg_inset, leg_height, rng.uniform(0.035, 0.08))
    return [make_solid(CUBOID, (0, 0, leg_height), (depth, width, top_thickness)), *legs]


def build_dresser(rng: Generator) -> list[Solid]:
    depth, width, height, leg_height = rng.uniform((0.42, 0.75, 0.75, 0), (0.58, 1.6, 1.4, 0.12))
    return _build_drawer_chest(rng, depth, width, height, leg_height)


def build_night_stand(rng: Generator) -> list[Solid]:
    depth, width, height = rng.uniform((0.35, 0.4, 0.5), (0.52, 0.68, 0.76))
    return _build_drawer_chest(rng, depth, width, height, float(rng.choice([0.02, 0.1, 0.35])))


def build_toilet(rng: Generator) -> list[Solid]:
    bowl_depth, width, seat_height, height = rng.uniform(
        (0.44, 0.36, 0.38, 0.68), (0.54, 0.42, 0.45, 0.85)
    )
    tank_size = (0.2, width + 0.08, height - seat_height + 0.05)
    solids = [
        make_solid(CYLINDER, (0, 0, 0), (bowl_depth, width * 0.6, seat_height * 0.7)),
        make_solid(ELLIPSOID, (0.1, 0, seat_height * 0.3), (bowl_depth, width, seat_height * 0.7)),
        make_solid(CYLINDER, (0.1, 0, seat_height - 0.12), (bowl_depth, width, 0.12)),
        make_solid(_sample_cushion_shape(rng), (-bowl_depth / 2, 0, seat_height - 0.05), tank_size),
    ]
    if rng.random() < 0.3:  # open lid
        lid_base = (0.13 - bowl_depth / 2, 0, seat_height)
        solids.append(make_solid(ELLIPSOID, lid_base, (0.04, width, 0.42)))
    return solids


def build_cabinet(rng: Generator) -> list[Solid]:
    """Build a row of kitchen units under a worktop."""
    depth, width, height = rng.uniform((0.58, 1.2, 0.86), (0.66, 2.6, 0.95))
    return [
        make_solid(CUBOID, (-0.04, 0, 0), (depth - 0.08, width, 0.1)),
        make_solid(CUBOID, (0, 0, 0.1), (depth, width, height - 0.1)),
        make_solid(CUBOID, (0.02, 0, height - 0.03), (depth + 0.04, width + 0.02, 0.04)),
    ]


def build_refrigerator(rng: Generator) -> list[Solid]:
    depth, width, height = rng.uniform((0.62, 0.6, 1.5), (0.8, 0.92, 1.9))
    handle = make_solid(CUBOID, (depth / 2 + 0.02, width * 0.4, height * 0.45), (0.04, 0.03, 0.5))
    return [make_solid(CUBOID, (0, 0, 0), (depth, width, height)), handle]


def build_floor_lamp(rng: Generator) -> list[Solid]:
    diameter, shade_height, height = rng.uniform((0.3, 0.2, 1.35), (0.5, 0.38, 1.85))
    return [
        make_solid(CYLINDER, (0, 0, 0), (0.28, 0.28, 0.04)),
        make_solid(CYLINDER, (0, 0, 0), (0.04, 0.04, height - 0.1)),
        make_solid(CYLINDER, (0, 0, height - shade_height), (diameter, diameter, shade_height)),
    ]


def build_waste_bin(rng: Generator) -> list[Solid]:
    width, height = rng.uniform((0.27, 0.35), (0.45, 0.75))
    shape = CYLINDER if rng.random() < 0.6 else CUBOID
    return [make_solid(shape, (0, 0, 0), (width, width, height))]


def build_piano(rng: Generator) -> list[Solid]:
    width, height = rng.uniform((1.4, 1.05), (1.55, 1.35))
    keyboard = make_solid(CUBOID, (0.15, 0, 0.6), (0.3, width, 0.13))
    body = _build_back_panel(0.62, width, height, 0.34)
    return [body, keyboard, *_build_legs(0.58, width, 0.6, 0.07)]


def build_plant(rng: Generator) -> list[Solid]:
    pot_diameter, pot_height, height, foliage_radius = rng.uniform(
        (0.28, 0.25, 0.95, 0.2), (0.42, 0.42, 1.5, 0.32)
    )
    solids = [
        make_solid(CYLINDER, (0, 0, 0), (pot_diameter, pot_diameter, pot_height)),
        make_solid(CYLINDER, (0, 0, 0), (0.05, 0.05, height - 0.2)),
    ]
    leaf_size = (0.04, 0.16, foliage_radius * 1.5)
    for _ in range(rng.integers(22, 36)):
        yaw, z, pitch = rng.uniform((0, pot_height + 0.1, 0.4), (2 * math.pi, height - 0.15, 1.4))
        solids.append(make_solid(ELLIPSOID, (0, 0, z), leaf_size, yaw, pitch))
    return solids


def build_kettle(rng: Generator) -> list[Solid]:
    """Build a kettle, which is under 0.2 m along every axis."""
    diameter, height = rng.uniform((0.125, 0.1), (0.145, 0.12))
    return [
        make_solid(ELLIPSOID, (0, 0, 0), (diameter, diameter, height)),
        make_solid(CYLINDER, (diameter * 0.3, 0, 0.04), (0.03, 0.03, 0.065), pitch=0.7),
        *_build_side_panels(CUBOID, 0.025, diameter * 0.7, height + 0.05, 0.015),
        make_solid(CUBOID, (0, 0, height + 0.04), (0.025, diameter * 0.7, 0.015)),
    ]


BUILDERS_BY_CLASS: dict[str, Callable[[Generator], list[Solid]]] = {
    builder.__name__.removeprefix("build_"): builder
    for builder in (
        build_bathtub,
        build_bed,
        build_bookshelf,
        build_chair,
        build_desk,
        build_dresser,
        build_night_stand,
        build_sofa,
        build_table,
        build_toilet,
        build_cabinet,
        build_floor_lamp,
        build_refrigerator,
        build_waste_bin,
        build_piano,
        build_plant,
        build_kettle,
    )
}
CLASSES = tuple(BUILDERS_BY_CLASS)
