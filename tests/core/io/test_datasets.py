"""Dataset reading and validation, as run before a job is queued."""

import io
import json
import struct
import zipfile

import numpy as np
import pytest

from coteach3d.core.data.scene_builder import load_scenes
from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.archives import list_directory_members, open_zip_members
from coteach3d.core.io.datasets.reader import read_dataset, write_dataset
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.simulation.scanner import simulate_scans
from support.files import CRATE_BOX, RANDOM_POINTS, make_crate_files, make_zip_bytes

EMPTY_BOX = {**CRATE_BOX, "center": [9, 9, 9]}
MILLIMETRE_BOX = {**CRATE_BOX, "center": [1000, 1000, 500], "size": [1000, 1000, 1000]}
CENTRAL_DIRECTORY_SIGNATURE = b"PK\x01\x02"


def load_dataset(files, class_names=("crate",), **options):
    """Return the scene set and summary of `files`: zip bytes, or contents by path."""
    archive = io.BytesIO(files if isinstance(files, bytes) else make_zip_bytes(files))
    with open_zip_members(archive, "upload.zip") as members:
        scans = read_dataset(members, DatasetOptions(**options))
        return load_scenes(scans, class_names, PreprocessingConfig(points=512, voxel_mm=30))


def load_summary(files, **options):
    return load_dataset(files, **options)[1]


def make_labels(**box_overrides):
    return {"boxes": [CRATE_BOX | box_overrides]}


def make_millimetre_files(**overrides):
    files = {
        "a_npy": encode_npy(RANDOM_POINTS * 1000),
        "a_json": {"boxes": [MILLIMETRE_BOX]},
        "b_ply": None,
        "b_json": None,
    }
    return make_crate_files(**files | overrides)


INVALID_DATASETS_BY_MESSAGE = {
    "b.ply: the scan cannot be read": make_crate_files(b_ply=b"ply"),
    "a.json: boxes.0.center.1.*finite": make_crate_files(
        a_json=make_labels(center=[0, float("nan"), 0])
    ),
    "a.json: boxes.0.yaw.*finite": make_crate_files(a_json=make_labels(yaw=float("inf"))),
    "a.json: boxes.0.size.2.*greater than 0": make_crate_files(a_json=make_labels(size=[1, 1, 0])),
    "a.json: boxes.0.size.0.*greater than 0": make_crate_files(a_json=make_labels(size=[-1, 1, 1])),
    "a.json: boxes.0.rotation.*mirror": make_crate_files(
        a_json=make_labels(rotation=(-np.eye(3)).tolist())
    ),
    "a.json: pose.*transposed": make_crate_files(
        a_json={"boxes": [], "pose": (np.eye(4) + np.eye(4, k=-3)).tolist()}
    ),
    "a.json: boxes.0.label.*control character": make_crate_files(
        a_json=make_labels(label="crate\0")
    ),
    "a.json: boxes.0.yaw.*degrees": make_crate_files(a_json=make_labels(yaw=-58.1)),
    "a.json: .*`units` should be `unit`": make_crate_files(a_json=make_labels() | {"units": "ft"}),
    "dataset.json: .*`Up` should be `up`": make_crate_files(dataset_json={"Up": "y"}),
    "a.json: the text is not UTF-8": make_crate_files(
        a_json='{"boxes": [], "room": "Küche"}'.encode("cp1252")
    ),
    "a.json: boxes: Field required": make_crate_files(a_json={"views": []}),
    "a.json: the text is not valid JSON": make_crate_files(a_json=b"{"),
    "a.npy: the scan has no label file": make_crate_files(a_json=None),
    "c.json: no scan in a supported format": make_crate_files(c_fbx=b"", c_json=make_labels()),
    "a.ply: the scan would share its label file": make_crate_files(a_ply=b""),
    "dataset.json: unit": make_crate_files(dataset_json={"unit": "cubits"}),
    "contains no scans": {"notes.txt": b""},
    "no boxes of class 'crate'.*crates": make_crate_files(
        a_json=make_labels(label="crates"), b_json={"boxes": []}
    ),
    "a.json: 2 of the 3 boxes of class 'crate' contain no points": make_crate_files(
        a_json={"boxes": [EMPTY_BOX] * 2}
    ),
    "longest side of 1000 m.*`unit`": make_millimetre_files(),
    r"\.\./up.txt: the path is outside": {**make_crate_files(), "../up.txt": b""},
    "/etc/x: the path is outside": {**make_crate_files(), "/etc/x": b""},
    r"C:\\x: the path is outside": {**make_crate_files(), "C:\\x": b""},
    "upload.zip: the file is not a readable zip": b"PK",
    "expansion cannot be bounded": make_zip_bytes(make_crate_files(), zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("message", INVALID_DATASETS_BY_MESSAGE)
def test_dataset_error_names_file_and_cause(message):
    with pytest.raises(BadInputError, match=message):
        load_dataset(INVALID_DATASETS_BY_MESSAGE[message])


def set_declared_sizes(archive, size):
    """Return the zip `archive` with the uncompressed size of every entry set to `size` bytes."""
    prefix, *entries = archive.split(CENTRAL_DIRECTORY_SIGNATURE)
    patched_entries = (entry[:20] + struct.pack("<I", size) + entry[24:] for entry in entries)
    return CENTRAL_DIRECTORY_SIGNATURE.join([prefix, *patched_entries])


def test_zip_reader_rejects_declared_size_over_limit():
    archive = make_zip_bytes({f"{index}.npy": b"" for index in range(20)})
    with pytest.raises(TooLargeError, match="expands to 20 files"):
        load_dataset(set_declared_sizes(archive, 4_000_000_000))


def test_zip_reader_rejects_understated_size():
    with pytest.raises(BadInputError, match="CRC"):
        load_dataset(set_declared_sizes(make_zip_bytes(make_crate_files()), 10))


def test_zip_reader_raises_only_input_errors_on_corrupt_bytes():
    archive = make_zip_bytes(make_crate_files())
    random_offsets = np.random.default_rng(0).integers(len(archive), size=20)
    rejected_count = 0
    for offset in [*random_offsets, *range(len(archive) - 230, len(archive))]:
        corrupt_archive = bytearray(archive)
        corrupt_archive[offset] ^= 0xFF
        try:
            load_dataset(bytes(corrupt_archive))
        except (BadInputError, TooLargeError):
            rejected_count += 1
    assert rejected_count > 50


def test_load_scenes_drops_empty_box_with_warning():
    sofa_box = {**CRATE_BOX, "label": "sofa"}
    files = make_crate_files(b_json={"boxes": [CRATE_BOX, EMPTY_BOX, sofa_box]})
    scene_set, summary = load_dataset(files)
    assert [len(scene.labels) for scene in scene_set.scenes] == [1, 1]
    assert summary.classes[0].count == 2
    assert summary.warnings == [
        "b.json: a box of class 'crate' contains no points, and is excluded",
        "labels of other classes were not read: sofa (1)",
    ]


def test_load_scenes_warns_about_class_below_model_resolution():
    labels = make_labels(center=RANDOM_POINTS[0].tolist(), size=[0.05] * 3)
    summary = load_summary(make_crate_files(a_json=labels, b_json=labels))
    assert "POST /models" in summary.warnings[0]


@pytest.mark.parametrize(
    "files",
    [
        {f"My scans/{file_name}": content for file_name, content in make_crate_files().items()}
        | {"__MACOSX/._a.npy": b"", "My scans/.DS_Store": b"", "package.json": b"{}"},
        {f"scans\\{file_name}": content for file_name, content in make_crate_files().items()},
        make_crate_files(a_json=json.dumps(make_labels(label=" Crate ")).encode("utf-8-sig")),
        make_crate_files(a_json=json.dumps(make_labels()).encode("utf-16")),
    ],
)
def test_read_dataset_accepts_platform_specific_paths_and_encodings(files):
    assert load_summary(files) == load_summary(make_crate_files())


@pytest.mark.parametrize(
    ("files", "options"),
    [
        (make_millimetre_files(), {"unit": "mm"}),
        (make_millimetre_files(dataset_json={"unit": "mm"}), {}),
        (
            make_millimetre_files(
                dataset_json={"unit": "ft"}, a_json={"boxes": [MILLIMETRE_BOX], "unit": "mm"}
            ),
            {},
        ),
    ],
)
def test_read_dataset_prefers_most_specific_unit(files, options):
    assert load_summary(files, **options).classes[0].mean_size == pytest.approx((1, 1, 1))


def test_read_dataset_takes_yaw_is_facing_from_dataset_file():
    assert not load_summary(make_crate_files()).classes[0].yaw_is_facing
    files = make_crate_files(dataset_json={"yaw_is_facing": True})
    assert load_summary(files).classes[0].yaw_is_facing


def test_write_dataset_round_trips_and_never_overwrites(tmp_path):
    samples = list(simulate_scans(2, 0))
    directory = write_dataset(tmp_path / "rooms", samples)
    reloaded_samples = read_dataset(list_directory_members(directory))
    for expected, actual in zip(samples, reloaded_samples, strict=True):
        np.testing.assert_array_equal(expected.scan.xyz, actual.scan.xyz)
        assert [box.model_dump() for box in expected.boxes] == [
            box.model_dump() for box in actual.boxes
        ]
    with pytest.raises(BadInputError, match="already exists"):
        write_dataset(directory, samples)
