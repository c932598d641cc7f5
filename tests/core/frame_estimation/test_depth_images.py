"""Depth images: levelling, and a `depth_scale` other than the default."""

from functools import cache

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError, ErrorCode
from coteach3d.core.inference.pipeline import detect_objects
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import load_scan
from coteach3d.core.simulation import rgbd_frames
from coteach3d.core.starter.build import STARTER_CLASSES
from support.files import make_png_bytes
from support.rooms import count_matches, get_engine, get_frame, transform_boxes, translate_boxes

for_each_frame = pytest.mark.parametrize("index", range(3))
for_each_scale = pytest.mark.parametrize("depth_scale", [4000, 5000, 8000])


@cache
def simulate_bedroom(index):
    return rgbd_frames.simulate_rgbd_frame("bed", STARTER_CLASSES, 0, index)


def detect_in_depth_image(rgbd_frame, values_per_metre, **options):
    pixels, depths, _ = rgbd_frame.camera.project(rgbd_frame.labelled_scan.scan.xyz)
    image = np.zeros((rgbd_frames.IMAGE_HEIGHT, rgbd_frames.IMAGE_WIDTH), np.uint16)
    columns, rows = pixels.astype(int).T
    image[rows, columns] = (depths * values_per_metre).round().clip(max=65_535)
    scan_options = ScanOptions(format="png", intrinsics=rgbd_frames.INTRINSICS.tolist(), **options)
    return detect_objects(
        get_engine(), load_scan(make_png_bytes(image), scan_options), scan_options
    )


def assert_finds_the_bed(detections, rgbd_frame):
    camera = rgbd_frame.camera
    world_from_camera = np.linalg.solve(rgbd_frames.INTRINSICS, camera.projection)[:, :3].T
    boxes = transform_boxes(detections.boxes, world_from_camera, get_frame(detections))
    beds = [box for box in rgbd_frame.labelled_scan.boxes if box.label == "bed"]
    assert count_matches(translate_boxes(boxes, lambda _: camera.position), beds[:1]) == 1
    assert (detections.unit, detections.warnings) == ("m", [])


@for_each_frame
def test_depth_image_in_millimetres_needs_only_intrinsics(index):
    rgbd_frame = simulate_bedroom(index)
    assert_finds_the_bed(detect_in_depth_image(rgbd_frame, 1000), rgbd_frame)


@for_each_frame
@for_each_scale
def test_depth_image_in_another_scale_is_rejected_until_depth_scale_is_given(depth_scale, index):
    rgbd_frame = simulate_bedroom(index)
    with pytest.raises(BadInputError, match="`depth_scale` is not given") as error_info:
        detect_in_depth_image(rgbd_frame, depth_scale)
    assert error_info.value.code == ErrorCode.AMBIGUOUS_FRAME
    detections = detect_in_depth_image(rgbd_frame, depth_scale, depth_scale=depth_scale)
    assert_finds_the_bed(detections, rgbd_frame)
