"""Symbolic links, nested archives, duplicates, file names and nested `dataset.json` files."""

import io
import json
import stat
import unicodedata
import zipfile
from pathlib import Path

import pytest

from coteach3d.client.datasets import _zip_if_directory
from coteach3d.core.errors import BadInputError
from coteach3d.core.io.archives import open_zip_members, write_files
from coteach3d.core.io.datasets.reader import open_dataset, read_dataset
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.validation.report import ONLY_VIEWS_WARNING, inspect_dataset, inspect_path
from support.files import CRATE_BOX, RANDOM_POINTS, make_npz_bytes, make_zip_bytes
from support.views import make_piano_files

SCAN_BYTES = encode_npy(RANDOM_POINTS)
LABEL_BYTES = json.dumps({"boxes": [CRATE_BOX]}).encode()
NFC_NAME = unicodedata.normalize("NFC", "café")
NFD_NAME = unicodedata.normalize("NFD", "café")


def make_pair_files(*stems):
    return [
        file
        for stem in stems
        for file in ((f"{stem}.npy", SCAN_BYTES), (f"{stem}.json", LABEL_BYTES))
    ]


def read_samples(path, **options):
    with open_dataset(path) as members:
        return list(read_dataset(members, **options))


def inspect(path):
    return inspect_path(path, DatasetOptions(), [])


def inspect_directory_and_upload(directory):
    """Return the report on `directory`, after comparing it with that on the client's zip."""
    report = inspect(directory)
    with _zip_if_directory(directory) as zip_path:
        assert inspect(zip_path) == report
    return report


def get_scan_names(report):
    return [file.name for file in report.files]


def test_linked_subdirectory_is_read(tmp_path):
    dataset = write_files(tmp_path / "dataset", make_pair_files("a/s"))
    (dataset / "b").symlink_to(write_files(tmp_path / "other", make_pair_files("s", "c/s")))
    report = inspect_directory_and_upload(dataset)
    assert get_scan_names(report) == ["a/s.json", "b/c/s.json", "b/s.json"]
    assert (report.problems, report.warnings) == ([], [])


@pytest.mark.parametrize("target", [".", "..", "../..", "../b", "link", "../missing"])
def test_cyclic_repeated_or_broken_link_is_named_in_warning(tmp_path, target):
    write_files(tmp_path / "sibling", make_pair_files("s"))
    dataset = write_files(tmp_path / "dataset", make_pair_files("a/s", "b/s"))
    (dataset / "a/link").symlink_to(target)
    report = inspect_directory_and_upload(dataset)
    assert (get_scan_names(report), report.problems) == (["a/s.json", "b/s.json"], [])
    (warning,) = report.warnings
    assert warning.startswith("symbolic links are not read")
    assert warning.endswith(": a/link")


def test_directories_that_link_to_each_other_are_read_once(tmp_path):
    dataset = write_files(tmp_path / "dataset", make_pair_files("s"))
    other_directory = write_files(tmp_path / "other", make_pair_files("s"))
    (dataset / "other").symlink_to(other_directory)
    (other_directory / "dataset").symlink_to(dataset)
    assert get_scan_names(inspect_directory_and_upload(dataset)) == ["other/s.json", "s.json"]


def test_link_in_zip_is_not_followed(tmp_path):
    other_directory = write_files(tmp_path / "other", make_pair_files("s"))
    zip_path = write_files(tmp_path / "dataset.zip", make_pair_files("a"))
    with zipfile.ZipFile(zip_path, "a") as archive:
        for name, target in (("b", ""), ("c.npy", "s.npy"), ("c.json", "s.json")):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFLNK | 0o755) << 16
            archive.writestr(entry, str(other_directory / target))
    (sample,) = read_samples(zip_path)
    assert sample.name == "a.json"
    assert sample.warnings[0].endswith(": b, c.json, c.npy")


def test_unreadable_subdirectory_is_a_problem(tmp_path, monkeypatch):
    dataset = write_files(tmp_path / "dataset", make_pair_files("s", "b/s", "lost+found/s"))
    iterdir = Path.iterdir

    def deny_subdirectories(path):  # permission bits do not apply to root
        if path != dataset:
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", deny_subdirectories)
    (problem,) = inspect(dataset).problems
    assert problem.file == str(dataset / "b")
    assert problem.cause == "the directory cannot be read: Permission denied"


@pytest.mark.parametrize("archive_name", ["more.zip", "b/MORE.ZIP", "more.tar.gz", "more.7z"])
def test_nested_archive_is_named(tmp_path, archive_name):
    archive_file = (archive_name, make_zip_bytes(dict(make_pair_files("b"))))
    message = f"nested archives are not read until extracted: {archive_name}"
    dataset = write_files(tmp_path / "dataset", [*make_pair_files("a"), archive_file])
    report = inspect_directory_and_upload(dataset)
    assert (report.scans, report.problems, report.warnings) == (1, [], [message])
    with pytest.raises(BadInputError, match=f"contains no scans; {message}"):
        read_samples(write_files(tmp_path / "outer.zip", [archive_file]))


def test_dataset_files_are_merged_key_by_key(tmp_path):
    documents = {
        "dataset.json": {"unit": "cm", "up": "y", "rename": {"crate": "box"}},
        "b/dataset.json": {"up": "z", "yaw_is_facing": True, "rename": {"couch": "sofa"}},
        "b/c/dataset.json": {"unit": "ft", "rename": {"CRATE": "bin"}},
        "d/dataset.json": {"unit": None},
    }
    files = [(name, json.dumps(document).encode()) for name, document in documents.items()]
    files += make_pair_files("s", "b/s", "b/c/s", "d/s")
    samples = read_samples(
        write_files(tmp_path / "dataset", files), options=DatasetOptions(unit="m")
    )
    assert {
        sample.name: (
            sample.frame.unit,
            sample.frame.up,
            sample.yaw_is_facing,
            sample.boxes[0].label,
        )
        for sample in samples
    } == {
        "s.json": ("cm", "y", False, "box"),
        "b/s.json": ("cm", "z", True, "box"),
        "b/c/s.json": ("ft", "z", True, "bin"),
        "d/s.json": ("m", "y", False, "box"),
    }


@pytest.mark.parametrize(
    ("scan_stem", "label_stem"),
    [(NFD_NAME, NFC_NAME), (NFC_NAME, NFD_NAME), (f"{NFD_NAME}/s", f"{NFC_NAME}/s")],
)
def test_file_names_match_across_normalisation_forms(tmp_path, scan_stem, label_stem):
    files = [(f"{scan_stem}.npy", SCAN_BYTES), (f"{label_stem}.json", LABEL_BYTES)]
    report = inspect_directory_and_upload(write_files(tmp_path / "dataset", files))
    assert (report.problems, [file.boxes for file in report.files]) == ([], [1])


@pytest.mark.parametrize("stem", [NFC_NAME, NFD_NAME])
def test_view_refers_to_image_name_in_nfd(tmp_path, stem):
    files = make_piano_files(1, image=f"{stem}.png")
    (view,) = json.loads(make_piano_files(1)["00000.json"])["views"]
    files[f"{NFD_NAME}.png"] = files.pop(view["image"])
    (sample,) = read_samples(write_files(tmp_path / "d.zip", files.items()), with_views=True)
    assert sample.views[0].file.path.stem == NFD_NAME


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_equal_duplicate_entries_are_read_once(tmp_path):
    report = inspect(write_files(tmp_path / "dataset.zip", make_pair_files("s", "s")))
    assert (get_scan_names(report), report.problems) == (["s.json"], [])


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("name", [f"{NFC_NAME}.json", f"./{NFC_NAME}.json", f"{NFD_NAME}.json"])
def test_different_duplicate_entries_are_a_problem(tmp_path, name):
    files = [*make_pair_files(NFC_NAME), (name, LABEL_BYTES.replace(b"crate", b"crane"))]
    zip_path = write_files(tmp_path / "dataset.zip", files)
    (problem,) = inspect(zip_path).problems
    assert problem.file == f"{NFC_NAME}.json"
    assert problem.cause == "the dataset has two files with this path and different content"
    assert len(read_samples(zip_path, is_stored=True)) == 1


def test_truncated_zip_is_named_at_every_length():
    files = {"a.npz": make_npz_bytes(points=RANDOM_POINTS[:9]), "a.json": LABEL_BYTES}
    content = make_zip_bytes(files, zipfile.ZIP_STORED)  # contains the file list of a.npz
    for size_bytes in (0, *range(4, len(content))):
        with (
            pytest.raises(BadInputError, match=f"truncated or corrupt: its {size_bytes} bytes"),
            open_zip_members(io.BytesIO(content[:size_bytes]), "d.zip"),
        ):
            pass


def test_zip_after_a_preamble_is_read(tmp_path):
    zip_path = tmp_path / "dataset.zip"
    zip_path.write_bytes(b"#!/bin/sh\n" + make_zip_bytes(dict(make_pair_files("s"))))
    assert get_scan_names(inspect(zip_path)) == ["s.json"]


@pytest.mark.parametrize(
    ("file_name", "content", "key"),
    [
        ("s.json", LABEL_BYTES[:-1] + b', "boxes": []}', "boxes"),
        ("s.json", LABEL_BYTES.replace(b'"yaw"', b'"yaw": 1, "yaw"'), "yaw"),
        ("s.json", b'{"figures": [1], "objects": [], "figures": []}', "figures"),
        ("dataset.json", b'{"unit": "mm", "unit": "m"}', "unit"),
        ("dataset.json", '{"rename": {"a": "b", "a": "c"}}'.encode("utf-16"), "a"),
    ],
)
def test_duplicate_json_key_is_a_problem(tmp_path, file_name, content, key):
    files = dict(make_pair_files("s")) | {file_name: content}
    dataset = write_files(tmp_path / "dataset", files.items())
    with pytest.raises(BadInputError, match=f"{file_name}: the key `{key}` appears twice"):
        read_samples(dataset)
    assert len(read_samples(dataset, is_stored=True)) == 1


def test_stored_dataset_with_duplicate_key_is_read():
    label_bytes = b'{"boxes": [], ' + LABEL_BYTES[1:]
    archive = io.BytesIO(make_zip_bytes({"s.npy": SCAN_BYTES, "s.json": label_bytes}))
    with open_zip_members(archive, "d.zip") as members:
        (sample,) = read_dataset(members, is_stored=True)
    assert [box.label for box in sample.boxes] == ["crate"]


def test_duplicate_json_key_with_equal_values_is_read(tmp_path):
    files = [*make_pair_files("s"), ("dataset.json", b'{"unit": "cm", "unit": "cm"}')]
    assert read_samples(write_files(tmp_path / "dataset", files))[0].frame.unit == "cm"


@pytest.mark.parametrize("class_name", ["sofa\xa0bed", "Sofa  bed", "sofa\u3000bed"])
def test_class_names_match_with_any_space(tmp_path, class_name):
    labels = {"boxes": [CRATE_BOX | {"label": class_name}]}
    files = {"s.npy": SCAN_BYTES, "s.json": json.dumps(labels).encode()}
    dataset = write_files(tmp_path / "dataset", files.items())
    (summary,) = inspect_path(dataset, DatasetOptions(), ["sofa bed"]).classes
    assert (summary.name, summary.boxes) == ("sofa bed", 1)


def test_dataset_without_boxes_is_a_problem(tmp_path):
    files = {"s.npy": SCAN_BYTES, "s.json": b'{"boxes": []}'}
    dataset = write_files(tmp_path / "dataset", files.items())
    assert [problem.cause for problem in inspect(dataset).problems] == [
        "no label file contains a box"
    ]
    assert len(read_samples(dataset)) == 1


def test_dataset_with_only_views_is_valid(tmp_path):
    files = make_piano_files(1)
    files["00000.json"] = json.dumps(json.loads(files["00000.json"]) | {"boxes": []}).encode()
    dataset = write_files(tmp_path / "dataset", files.items())
    report = inspect(dataset)
    assert (report.problems, report.warnings[-1]) == ([], ONLY_VIEWS_WARNING)
    with open_dataset(dataset) as members:
        report = inspect_dataset(members, DatasetOptions(), [], with_views=True)
    assert (report.scans, report.problems) == (1, [])
