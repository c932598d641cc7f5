"""Simulated RGB-D frames with calibration and 2D boxes, as datasets for supervision=2d."""

import io
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from PIL import Image

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.io.labels.views import Box2D
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.simulation.layout import Room
from coteach3d.core.simulation.scanner import sample_sensor_position, validate_classes_and_sensor
from coteach3d.core.simulation.sensors import SENSORS
from coteach3d.core.simulation.solids import cast_rays

IMAGE_WIDTH, IMAGE_HEIGHT = 200, 150  # pixels
FIELD_OF_VIEW_DEGREES = 62
FOCAL_LENGTH = IMAGE_WIDTH / 2 / math.tan(math.radians(FIELD_OF_VIEW_DEGREES) / 2)  # pixels
INTRINSICS = np.array(
    [[FOCAL_LENGTH, 0, IMAGE_WIDTH / 2], [0, FOCAL_LENGTH, IMAGE_HEIGHT / 2], [0, 0, 1]]
)
MIN_VISIBLE_PIXELS = 150  # an object with fewer visible pixels is not labelled
LOOK_AT_NOISE_STD = (0.5, 0.5, 0.3)  # metres, added to the camera's look-at point
LIGHT_DIRECTION = np.array([0.3, 0.5, 0.81])


@dataclass(frozen=True, slots=True)
class RgbdFrame:
    labelled_scan: LabelledScan
    camera: Camera
    image: Image.Image
    boxes_2d: Sequence[Box2D]  # in the order of `labelled_scan.boxes`


def _shade_image(xyz: ndarray, colours: ndarray) -> Image.Image:
    """Apply diffuse shading to `colours` [H, W, 3], with normals from `xyz` [H, W, 3] metres."""
    normals = np.cross(*np.gradient(xyz, axis=(0, 1)))
    diffuse = np.abs(normals @ LIGHT_DIRECTION) / np.linalg.norm(normals, axis=-1).clip(1e-12)
    return Image.fromarray((colours * (0.5 + 0.5 * diffuse[..., None])).astype(np.uint8))


def _render_frame(room: Room, rng: np.random.Generator, scan_name: str) -> RgbdFrame:
    """Render `room` with a depth camera aimed near its first item."""
    sensor = SENSORS["depth"]
    look_at_point = room.items[0].center
    position = sample_sensor_position(room, rng, look_at_point, sensor)
    camera = Camera.from_look_at(
        position,
        look_at_point + rng.normal(0, LOOK_AT_NOISE_STD),
        FIELD_OF_VIEW_DEGREES,
        (IMAGE_WIDTH, IMAGE_HEIGHT),
    )
    v, u = np.indices((IMAGE_HEIGHT, IMAGE_WIDTH)) + 0.5
    rays = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(camera.projection[:, :3]).T
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    solid_groups = [*(item.solids for item in room.items), room.background_solids]
    solids = [solid for group in solid_groups for solid in group]
    distances, solid_indices = (
        array.reshape(u.shape) for array in cast_rays(solids, position, rays.reshape(-1, 3))
    )
    group_sizes = [len(group) for group in solid_groups]
    item_indices = np.repeat(np.arange(len(solid_groups)), group_sizes)[solid_indices]
    item_indices[np.isinf(distances)] = len(room.items)  # the background
    colours = np.r_[rng.uniform(90, 240, (len(room.items), 3)), [(235, 230, 220)]]
    image = _shade_image(rays * distances.clip(max=100)[..., None], colours[item_indices])
    boxes, boxes_2d = [], []
    for item_index, item in enumerate(room.items):
        item_mask = item_indices == item_index
        if item_mask.sum() >= MIN_VISIBLE_PIXELS:
            xyxy = (u[item_mask].min(), v[item_mask].min(), u[item_mask].max(), v[item_mask].max())
            boxes_2d.append(Box2D(label=item.class_name, xyxy=xyxy))
            yaw = math.remainder(item.yaw, math.tau)
            boxes.append(
                Box(
                    label=item.class_name,
                    center=item.center.tolist(),
                    size=item.size.tolist(),
                    yaw=yaw,
                )
            )
    measured_distances = sensor.measure_distances(rng, distances)
    valid_mask = np.isfinite(measured_distances)
    scan = Scan(position + rays[valid_mask] * measured_distances[valid_mask, None])
    return RgbdFrame(LabelledScan(scan_name, scan, boxes), camera, image, boxes_2d)


def simulate_rgbd_frame(
    target_class: str, classes: Sequence[str], seed: int, index: int
) -> RgbdFrame:
    """Simulate frame `index` of the sequence `seed`: `target_class` in a room with `classes`."""
    rng = np.random.default_rng([seed, index])
    while True:
        room = Room(rng, {*classes, target_class}, target_class)
        if room.items and room.items[0].class_name == target_class:
            frame = _render_frame(room, rng, f"{index:05}.json")
            if any(box.label == target_class for box in frame.boxes_2d):
                return frame


def simulate_rgbd_frames(
    frame_count: int, seed: int, classes: Sequence[str], target_classes: Sequence[str], sensor: str
) -> Iterator[RgbdFrame]:
    """Simulate `frame_count` frames. Other parameters are those of `scanner.simulate_scans`."""
    target_classes = target_classes or classes
    validate_classes_and_sensor([*classes, *target_classes], sensor)
    if sensor != "depth":
        raise BadInputError(
            f"sensor is {sensor}, which produces no images; expected depth",
            remedy="Set sensor to depth.",
        )
    return (
        simulate_rgbd_frame(target_classes[index % len(target_classes)], classes, seed, index)
        for index in range(frame_count)
    )


def generate_rgbd_files(frames: Iterable[RgbdFrame]) -> Iterator[tuple[str, bytes]]:
    """Yield the (file name, content) pairs of a dataset that has `views` and no 3D boxes."""
    for frame in frames:
        stem = frame.labelled_scan.name.removesuffix(".json")
        jpeg_buffer = io.BytesIO()
        frame.image.save(jpeg_buffer, "JPEG", quality=90)
        extrinsics = np.linalg.solve(INTRINSICS, frame.camera.projection)
        view = {
            "image": f"{stem}.jpg",
            "intrinsics": INTRINSICS.tolist(),
            "camera_from_scan": [*extrinsics.tolist(), [0, 0, 0, 1]],
            "boxes_2d": [box.model_dump() for box in frame.boxes_2d],
        }
        yield f"{stem}.npy", encode_npy(frame.labelled_scan.scan.xyz)
        yield f"{stem}.jpg", jpeg_buffer.getvalue()
        yield f"{stem}.json", json.dumps({"views": [view]}).encode()
