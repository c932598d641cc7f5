"""Reading and validation of camera views and COCO annotations."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.validation.views import check_views
from support.views import make_piano_files, simulate_piano_views, write_views_zip

POSE_WITH_SCAN_BEHIND_CAMERA = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, -50], [0, 0, 0, 1]]


def read_and_check_views(directory, files, class_names=("piano",)):
    """Zip `files` in `directory`. Return the dataset's samples and the validation warnings."""
    with open_dataset(write_views_zip(directory, files)) as members:
        samples = list(read_dataset(members, with_views=True))
        return samples, check_views(samples, class_names, use_provided_boxes=True)


def make_coco_file(**overrides):
    """Return the first view's piano boxes, and the COCO file that lists them, by its path."""
    boxes = [box for box in simulate_piano_views(2)[0].boxes_2d if box.label == "piano"]
    document = {
        "images": [
            {"id": 7, "file_name": "C:\\labelling\\00000.jpg", "width": 200, "height": 150},
            {"id": 8, "file_name": "00001.jpg"},
        ],
        "categories": [{"id": 1, "name": "piano"}],
        "annotations": [
            {"image_id": 7, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
            for left, top, right, bottom in (box.xyxy for box in boxes)
        ],
    }
    return boxes, {"annotations/instances.json": json.dumps(document | overrides).encode()}


def test_read_views_recovers_camera_and_boxes(tmp_path):
    (sample,), warnings = read_and_check_views(tmp_path, make_piano_files(1))
    (view,) = sample.views
    (expected,) = simulate_piano_views(1)
    assert np.allclose(view.camera.pack(), expected.camera.pack())
    assert (view.boxes, sample.boxes, warnings) == (expected.boxes_2d, [], [])


def test_coco_reader_returns_boxes_and_empty_list_for_unannotated_image(tmp_path):
    expected_boxes, coco_file = make_coco_file()
    samples, _ = read_and_check_views(tmp_path, make_piano_files(2, boxes_2d=None) | coco_file)
    assert [[box.xyxy for box in sample.views[0].boxes] for sample in samples] == [
        [box.xyxy for box in expected_boxes],
        [],
    ]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"images": [{"id": 7, "file_name": "other.jpg"}]}, "no `file_name` in `images` matches"),
        (
            {"images": [{"id": 7, "file_name": "00000.jpg", "width": 640}]},
            "640 x 150, but the image is 200 x 150 pixels",
        ),
        ({"categories": []}, "no category 1"),
    ],
)
def test_coco_reader_error_names_file_and_cause(tmp_path, overrides, cause):
    _, coco_file = make_coco_file(**overrides)
    with pytest.raises(BadInputError, match=f"instances.json: .*{cause}"):
        read_and_check_views(tmp_path, make_piano_files(2, boxes_2d=None) | coco_file)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"intrinsics": None}, "views.0.intrinsics: Field required"),
        ({"camera_from_scan": None}, "views.0.camera_from_scan: Field required"),
        (
            {"camera_from_scan": POSE_WITH_SCAN_BEHIND_CAMERA},
            "projected points cover 0% of 00000.jpg",
        ),
        ({"intrinsics": [332, 332, 320, 240]}, "that image is 200 x 150 pixels"),
        ({"image": "../00000.jpg"}, "not in the dataset"),
        ({"image": "/00000.jpg"}, "not in the dataset"),
        ({"image": "00000.npy"}, "not a readable image"),
        ({"boxes_2d": [{"label": "piano", "xyxy": [90, 90, 20, 20]}]}, "not a width and a height"),
        ({"boxes_2d": None, "boxes2d": []}, "should be `boxes_2d`"),
        ({"boxes_2d": [{"label": "pianos", "xyxy": [0, 0, 9, 9]}]}, "no 2D boxes of class 'piano'"),
    ],
)
def test_view_validation_rejects_invalid_view(tmp_path, overrides, cause):
    with pytest.raises(BadInputError, match=cause):
        read_and_check_views(tmp_path, make_piano_files(1, **overrides))


def test_read_views_requires_views_key(tmp_path):
    with pytest.raises(BadInputError, match=r"00000\.json: views: Field required"):
        read_and_check_views(tmp_path, make_piano_files(1) | {"00000.json": b'{"boxes": []}'})


def test_view_validation_rejects_truncated_or_oversized_image(tmp_path):
    files = make_piano_files(1)
    with pytest.raises(BadInputError, match=r"00000\.jpg: the file is not a readable image"):
        read_and_check_views(tmp_path, files | {"00000.jpg": files["00000.jpg"][:1500]})
    oversized_png = io.BytesIO()
    Image.new("1", (9000, 8000)).save(oversized_png, "PNG")
    with pytest.raises(TooLargeError, match="pixels"):
        read_and_check_views(tmp_path, files | {"00000.jpg": oversized_png.getvalue()})
