"""The files that `inspect`, `convert` and `detect` read, and their output in an ASCII locale."""

import json
import os
import subprocess
import unicodedata

import pytest
from typer.testing import CliRunner

from coteach3d.cli.commands.detect_files import DetectCommand
from coteach3d.cli.local_service import CLI_COMMAND
from coteach3d.cli.main import app
from coteach3d.client import Detection
from coteach3d.core.io.archives import write_files
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.schemas.class_names import join_class_names, split_class_names
from support.files import CRATE_BOX, RANDOM_POINTS

SCAN_BYTES = encode_npy(RANDOM_POINTS)
ASCII_ENVIRONMENT = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def encode_labels(*class_names, **options):
    boxes = [CRATE_BOX | {"label": class_name} for class_name in class_names]
    return json.dumps({"boxes": boxes, **options}).encode()


def run_inspect(path, *flags):
    result = CliRunner().invoke(app, ["inspect", str(path), "--json", *flags])
    return result.exit_code, json.loads(result.stdout)


@pytest.mark.parametrize(
    ("label_bytes", "cause"),
    [
        (b'{"boxes": [', "not valid JSON"),
        (b"", "not valid JSON"),
        (b'{"box": []}', "boxes"),
        (b'{"boxes": [{"label": "crate"}]}', "boxes.0.center"),
        (encode_labels("crate")[:-1] + b', "boxes": []}', "`boxes` appears twice"),
    ],
)
@pytest.mark.parametrize("label_name", ["s.json", "s.JSON", "s.npy.json"])
def test_inspect_reports_broken_label_file(tmp_path, label_name, label_bytes, cause):
    write_files(tmp_path, [("s.npy", SCAN_BYTES), (label_name, label_bytes)])
    exit_code, report = run_inspect(tmp_path / "s.npy")
    (problem,) = report["problems"]
    assert (exit_code, report["points"], problem["file"]) == (1, len(RANDOM_POINTS), label_name)
    assert cause in problem["cause"]


@pytest.mark.parametrize(
    "document", [{"boxes": []}, {"views": []}, {"points": [[0, 0, 0]]}, [[0, 0, 0]]]
)
def test_inspect_accepts_scan_without_boxes(tmp_path, document):
    write_files(tmp_path, [("s.npy", SCAN_BYTES), ("s.json", json.dumps(document).encode())])
    exit_code, report = run_inspect(tmp_path / "s.npy")
    assert (exit_code, report["points"], report["classes"]) == (0, len(RANDOM_POINTS), [])


@pytest.mark.parametrize(("fields", "expected_exit_code"), [({}, 0), ({"boxes": [{}]}, 1)])
def test_inspect_validates_boxes_of_json_scan(tmp_path, fields, expected_exit_code):
    (tmp_path / "s.json").write_text(json.dumps({"points": RANDOM_POINTS.tolist()} | fields))
    exit_code, report = run_inspect(tmp_path / "s.json")
    assert (exit_code, report["points"]) == (expected_exit_code, len(RANDOM_POINTS))


@pytest.mark.parametrize(
    ("scan_name", "scan_bytes", "label_options", "flags"),
    [
        (unicodedata.normalize("NFD", "é.npy"), SCAN_BYTES, {}, []),
        ("é.dat", SCAN_BYTES, {}, ["--format", "npy"]),
        ("é.bin", RANDOM_POINTS.astype("<f4").tobytes(), {"columns": 3}, []),
    ],
    ids=["name in NFD", "format flag", "option in label file"],
)
def test_inspect_reads_label_file_beside_scan(
    tmp_path, scan_name, scan_bytes, label_options, flags
):
    label_file = ("é.json", encode_labels("crate", **label_options))
    write_files(tmp_path, [(scan_name, scan_bytes), label_file])
    exit_code, report = run_inspect(tmp_path / scan_name, *flags)
    assert (exit_code, report["files"][0]["boxes"]) == (0, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" bed, night stand,,\nsofa ", ["bed", "night stand", "sofa"]),
        ('bed, "chair, office"', ["bed", "chair, office"]),
        ('27" monitor,bed', ['27" monitor', "bed"]),
        ("", []),
    ],
)
def test_class_names_are_one_csv_row(text, expected):
    assert split_class_names(text) == expected
    assert split_class_names(join_class_names(expected)) == expected


def test_inspect_accepts_quoted_class_with_comma(tmp_path):
    write_files(tmp_path, [("s.npy", SCAN_BYTES), ("s.json", encode_labels("crate, big", "bed"))])
    exit_code, report = run_inspect(tmp_path, "--classes", '"crate, big",bed')
    assert exit_code == 0
    assert [(summary["name"], summary["boxes"]) for summary in report["classes"]] == [
        ("crate, big", 1),
        ("bed", 1),
    ]


def test_inspect_prints_accented_names_in_ascii_locale(tmp_path):
    write_files(tmp_path, [("é.npy", SCAN_BYTES), ("é.json", encode_labels("canapé"))])
    text, json_text = (
        subprocess.check_output(
            [*CLI_COMMAND, "inspect", str(tmp_path), *flags], env=os.environ | ASCII_ENVIRONMENT
        ).decode("ascii")
        for flags in ([], ["--json"])
    )
    assert text.splitlines()[-1].startswith(r"canap\xe9 ")
    assert json.loads(json_text)["classes"][0]["name"] == "canapé"


def test_convert_warns_of_nested_archive(tmp_path):
    files = [("s.npy", SCAN_BYTES), ("s.json", encode_labels("crate")), ("more.zip", b"")]
    dataset = write_files(tmp_path / "dataset", files)
    result = CliRunner().invoke(app, ["convert", str(dataset), str(tmp_path / "out")])
    assert result.exit_code == 0
    assert result.stderr == "warning: nested archives are not read until extracted: more.zip\n"


def list_detected_files(directory, **options):
    file_names = []

    def record_scan(path, **_):
        file_names.append(path.relative_to(directory).as_posix())
        return Detection(version=1, boxes=[], warnings=[], unit="m", up="z")

    DetectCommand([directory], options, True, None).process_scans(record_scan, None, "coteach3d")
    return file_names


@pytest.mark.parametrize("options", [{}, {"format": "npy"}])
def test_detect_skips_scannet_label_arrays(tmp_path, capsys, options):
    kinds = ("vert", "bbox", "ins_label", "sem_label")
    write_files(tmp_path, [(f"scene0000_00_{kind}.npy", b"") for kind in kinds])
    assert list_detected_files(tmp_path, **options) == ["scene0000_00_vert.npy"]
    assert "label arrays are not read as scans: scene0000_00_bbox.npy" in capsys.readouterr().err


def test_detect_reads_meshes_and_linked_directories(tmp_path, capsys):
    file_names = ("a.obj", "a.mtl", "b.GLB", "c.stl", "more.zip")
    directory = write_files(tmp_path / "scans", [(name, b"") for name in file_names])
    (directory / "d").symlink_to(write_files(tmp_path / "other", [("s.npy", b"")]))
    (directory / "missing.npy").symlink_to("nowhere")
    assert list_detected_files(directory) == ["a.obj", "b.GLB", "c.stl", "d/s.npy"]
    archive_warning, link_warning = capsys.readouterr().err.splitlines()
    assert archive_warning.endswith(": more.zip")
    assert link_warning.endswith(": missing.npy")
