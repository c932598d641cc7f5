"""The exports of Xtreme1, Datumaro and ARKitScenes."""

import json
import unicodedata

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.labels.schema import boxes_to_array
from support.exports import BENCH_BOX, BENCH_POINTS, load_first_labels, read_files
from support.files import make_crate_files, make_pcd_bytes, make_ply_bytes, make_png_bytes

PCD_BYTES = make_pcd_bytes(BENCH_POINTS)
PLY_BYTES = make_ply_bytes(BENCH_POINTS)
CENTER, SIZE, ANGLES = BENCH_BOX[:3], BENCH_BOX[3:6], [0, 0, BENCH_BOX[6]]


def make_xtreme1_result(center=CENTER, size=SIZE, angles=ANGLES, source="Ground Truth", **fields):
    vectors = {"center3D": center, "size3D": size, "rotation3D": angles}
    contour = {key: dict(zip("xyz", vector, strict=True)) for key, vector in vectors.items()}
    box = {"type": "3D_BOX", "className": "bench", "contour": contour} | fields
    rectangle = {"type": "2D_RECT", "className": "bench", "contour": {"points": []}}
    return {"dataId": 1, "sourceName": source, "objects": [box, rectangle]}


def make_xtreme1_files(*box):
    return {
        "lidar_point_cloud_0/a.pcd": PCD_BYTES,
        "data/a.json": {"dataId": 1, "lidarPointClouds": []},
        "result/a.json": [make_xtreme1_result(*box)],
    }


def make_datumaro_files(center=CENTER, size=SIZE, angles=ANGLES, subset="default", **fields):
    cuboid = {"type": "cuboid_3d", "label_id": 1, "position": center, "rotation": angles}
    cuboid |= {"scale": size}
    annotations = [cuboid, cuboid | {"attributes": {"outside": True}}, {"type": "label"}]
    item = {"id": "a", "annotations": annotations, "point_cloud": {"path": "a.pcd"}} | fields
    categories = {"label": {"labels": [{"name": "chair"}, {"name": "bench"}]}}
    return {
        f"point_clouds/{subset}/a.pcd": PCD_BYTES,
        f"annotations/{subset}.json": {"categories": categories, "items": [item]},
    }


def make_arkitscenes_files(center=CENTER, size=SIZE, angles=ANGLES, axis_signs=(1, 1, 1)):
    axes = (Rotation.from_euler("XYZ", angles).as_matrix() * axis_signs).T
    box = {"centroid": center, "axesLengths": size, "normalizedAxes": axes.ravel().tolist()}
    segments = {"obbAligned": box, "obb": box | {"centroid": [100, 40, -50]}}
    return {
        "1/1_3dod_mesh.ply": PLY_BYTES,
        "1/1_frames/lowres_depth/1_0.png": make_png_bytes(np.full((4, 4), 1500, np.uint16)),
        "1/1_3dod_annotation.json": {"data": [{"label": "bench", "segments": segments}]},
    }


FILE_BUILDERS = {
    "xtreme1": make_xtreme1_files,
    "datumaro": make_datumaro_files,
    "arkitscenes": make_arkitscenes_files,
}


def move_files(files, directory):
    return {f"{directory}/{path}": content for path, content in files.items()}


@pytest.mark.parametrize("layout", FILE_BUILDERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_export_has_bench(layout, encoding):
    files = {
        path: json.dumps(content).encode(encoding) if path.endswith(".json") else content
        for path, content in FILE_BUILDERS[layout]().items()
    }
    (sample,) = read_files(files)
    assert (sample.format, sample.boxes[0].label, sample.warnings) == (layout, "bench", [])
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BENCH_BOX])


@pytest.mark.parametrize("layout", FILE_BUILDERS)
@pytest.mark.parametrize("seed", range(5))
def test_random_tilted_box_round_trips(layout, seed):
    center, size, angles = np.random.default_rng(seed).uniform(0.1, 3, (3, 3)).tolist()
    (box,) = read_files(FILE_BUILDERS[layout](center, size, angles))[0].boxes
    assert (list(box.center), list(box.size)) == (center, size)
    np.testing.assert_allclose(box.rotation, Rotation.from_euler("XYZ", angles).as_matrix())


@pytest.mark.parametrize("layout", FILE_BUILDERS)
def test_quoted_numbers_are_read(layout):
    (sample,) = read_files(FILE_BUILDERS[layout](list(map(str, CENTER)), list(map(str, SIZE))))
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BENCH_BOX])


@pytest.mark.parametrize("layout", FILE_BUILDERS)
def test_missing_scan_names_label_file(layout):
    _, *other_files, (label_path, labels) = FILE_BUILDERS[layout]().items()
    with pytest.raises(BadInputError, match=f"{label_path}: .* has no (scan|mesh)"):
        read_files(dict(other_files) | {label_path: labels})


@pytest.mark.parametrize("layout", FILE_BUILDERS)
def test_truncated_label_file_is_named(layout):
    files = FILE_BUILDERS[layout]()
    label_path = list(files)[-1]
    with pytest.raises(BadInputError, match=f"{label_path}: the file cannot be read as labels"):
        read_files(files | {label_path: json.dumps(files[label_path])[:-5]})


def test_exports_and_paired_files_form_one_dataset():
    files = make_crate_files()
    for layout, make_files in FILE_BUILDERS.items():
        files |= move_files(make_files(), layout)
    samples = read_files(files | {"xtreme1/lidar_point_cloud_1/a.pcd": PCD_BYTES})
    assert [sample.format for sample in samples] == [*FILE_BUILDERS, "coteach3d", "coteach3d"]
    (warning,) = samples[0].warnings
    assert "are not read: xtreme1/lidar_point_cloud_1/a.pcd (1 in total)" in warning


@pytest.mark.parametrize(
    ("scan_path", "label_path"),
    [("result/a.pcd", "result/a.json"), ("point_clouds/a.pcd", "annotations/a.json")],
)
def test_native_labels_in_similar_directories_stay_native(scan_path, label_path):
    (sample,) = read_files({scan_path: PCD_BYTES, label_path: {"boxes": []}})
    assert sample.format == "coteach3d"


def test_xtreme1_prefers_ground_truth_to_model_runs():
    model_run = make_xtreme1_result(source="run 1", className=None, modelClass="Car")

    def read_labels(results):
        (sample,) = read_files(make_xtreme1_files() | {"result/a.json": results})
        return [box.label for box in sample.boxes]

    assert read_labels([model_run, make_xtreme1_result(type="3D_Box")]) == ["bench"]
    assert read_labels(model_run) == ["Car"]
    with pytest.raises(BadInputError, match="none is from 'Ground Truth'"):
        read_labels([model_run, model_run])
    with pytest.raises(BadInputError, match="has no `className`"):
        read_labels([make_xtreme1_result(className=None)])


def test_xtreme1_scan_without_result_needs_empty_list():
    files = make_xtreme1_files() | {"lidar_point_cloud_0/b.pcd": PCD_BYTES}
    with pytest.raises(BadInputError, match=r"no label file result/b\.json"):
        read_files(files)
    assert read_files(files | {"result/b.json": []})[1].boxes == []


@pytest.mark.parametrize("stored_path", [None, "/data/upload/a.pcd", "C:\\upload\\a.pcd"])
def test_datumaro_finds_scan_exported_without_media(stored_path):
    (sample,) = read_files(make_datumaro_files(point_cloud={"path": stored_path}))
    assert sample.name == "point_clouds/default/a.pcd"


def test_datumaro_matches_names_in_either_unicode_form():
    files = make_datumaro_files(id="Küche", point_cloud={"path": "Küche.pcd"})
    scan_path = unicodedata.normalize("NFD", "point_clouds/default/Küche.pcd")
    files[scan_path] = files.pop("point_clouds/default/a.pcd")
    assert len(read_files(files)[0].boxes) == 1


def test_datumaro_rejects_cuboid_without_label():
    cuboid = {"type": "cuboid_3d", "label_id": None}
    with pytest.raises(BadInputError, match=r"item a: .*`label_id` is None"):
        read_files(make_datumaro_files(annotations=[cuboid]))


@pytest.mark.parametrize(
    "files",
    [
        make_datumaro_files(subset="Training") | make_datumaro_files(subset="Validation"),
        move_files(make_arkitscenes_files(), "Training")
        | move_files(make_arkitscenes_files(), "Validation"),
    ],
)
def test_subsets_are_splits(files):
    (sample,) = read_files(files, split="val")
    assert "Validation" in sample.name
    with pytest.raises(BadInputError, match="`split`"):
        read_files(files)


def test_arkitscenes_accepts_left_handed_axes():
    (sample,) = read_files(make_arkitscenes_files(axis_signs=(1, -1, 1)))
    np.testing.assert_allclose(boxes_to_array(sample.boxes), [BENCH_BOX])


def test_arkitscenes_omits_skipped_scene():
    skipped_files = {"2/2_3dod_mesh.ply": PLY_BYTES, "2/2_3dod_annotation.json": {"skipped": True}}
    (sample,) = read_files(make_arkitscenes_files() | skipped_files)
    assert "2/2_3dod_annotation.json is marked `skipped`" in sample.warnings[0]


def test_arkitscenes_states_frame():
    labels = load_first_labels(make_arkitscenes_files())
    assert (labels.unit, labels.up) == ("m", "z")
