"""Reading options that cannot apply to a scan, and the file signatures of zip and GLB."""

import io
import json
import zipfile

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import (
    array_to_scan,
    encode_npy,
    infer_format,
    load_scan,
    read_scan,
)
from support.files import RANDOM_POINTS, encode_in_all_formats

XYZ = RANDOM_POINTS[:200]
CONTENT_BY_FILE_NAME = encode_in_all_formats(XYZ)
XYZ_RECORDS = np.rec.fromarrays(XYZ.T, names="x,y,z")
OPTION_VALUES = {"columns": "5", "array": "a", "intrinsics": "9,9,8,8", "depth_scale": 5000}


def make_zip_bytes(content_by_name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in content_by_name.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("option_name", OPTION_VALUES)
def test_option_that_cannot_apply_to_three_column_array_is_rejected(option_name):
    options = ScanOptions(**{option_name: OPTION_VALUES[option_name]})
    with pytest.raises(BadInputError, match=f"s.npy: `{option_name}`"):
        load_scan(encode_npy(XYZ), options, "s.npy")
    with pytest.raises(BadInputError, match=f"^`{option_name}`"):
        array_to_scan(XYZ, options)


@pytest.mark.parametrize("option_name", OPTION_VALUES)
@pytest.mark.parametrize("file_name", ["s.ply", "s.las"])
def test_option_for_another_format_is_ignored_only_in_dataset(file_name, option_name):
    options = ScanOptions(**{option_name: OPTION_VALUES[option_name]})
    data, format = CONTENT_BY_FILE_NAME[file_name], infer_format(file_name)
    with pytest.raises(BadInputError, match=f"`{option_name}` cannot apply to a .{format} scan"):
        load_scan(data, options, file_name)
    np.testing.assert_allclose(read_scan(data, format, file_name, options).xyz, XYZ, atol=1e-6)


@pytest.mark.parametrize(
    ("format", "data"),
    [
        ("npy", encode_npy(XYZ_RECORDS)),
        ("npz", make_zip_bytes({f"{axis}.npy": encode_npy(XYZ_RECORDS[axis]) for axis in "xyz"})),
        ("json", json.dumps(dict(zip("xyz", XYZ.T.tolist(), strict=True))).encode()),
    ],
    ids=["npy", "npz", "json"],
)
def test_columns_option_on_named_fields_is_ignored_only_in_dataset(format, data):
    options = ScanOptions(columns="z,y,x")
    with pytest.raises(BadInputError, match=r"`columns` cannot apply.*named fields"):
        load_scan(data, options, f"s.{format}")
    np.testing.assert_array_equal(read_scan(data, format, "s", options).xyz, XYZ)


@pytest.mark.parametrize("given_count", [3, 5])
@pytest.mark.parametrize("format", ["npy", "npz", "json", "xyz"])
def test_dataset_rejects_column_count_that_contradicts_file(format, given_count):
    rows = np.c_[XYZ, np.ones(len(XYZ))]
    data = {
        "npy": encode_npy(rows),
        "npz": make_zip_bytes({"points.npy": encode_npy(rows)}),
        "json": json.dumps(rows.tolist()).encode(),
        "xyz": "\n".join(" ".join(map(str, row)) for row in rows).encode(),
    }[format]
    with pytest.raises(BadInputError, match=f"`columns` specifies {given_count} .* has 4"):
        read_scan(data, format, "s", ScanOptions(columns=given_count))
    np.testing.assert_array_equal(read_scan(data, format, "s", ScanOptions(columns=4)).xyz, XYZ)


@pytest.mark.parametrize(
    ("entry_name", "file_name"),
    [("a.npy", "s.zip"), *(("a.ply", name) for name in ("s.zip", "s.ply", "s.npz", "s"))],
)
def test_zip_of_scans_is_reported_as_archive(entry_name, file_name):
    data = make_zip_bytes({entry_name: CONTENT_BY_FILE_NAME[f"s.{infer_format(entry_name)}"]})
    with pytest.raises(BadInputError, match=r"zip archive.*Extract it"):
        load_scan(data, name=file_name)


@pytest.mark.parametrize("file_name", ["s.usdz", "s.zip", "s.npz", "s"])
def test_usdz_is_reported_under_any_extension(file_name):
    with pytest.raises(BadInputError, match="USDZ") as error:
        load_scan(make_zip_bytes({"room.usda": "#usda 1.0"}), name=file_name)
    assert "Send one of" not in str(error.value)


def test_unsupported_zip_based_format_lists_readable_formats():
    with pytest.raises(BadInputError, match=r"'xlsx' is not supported.*glb.*csv") as error:
        load_scan(make_zip_bytes({"[Content_Types].xml": ""}), name="s.xlsx")
    assert "usdz" not in str(error.value)


def test_glb_with_wrong_extension_is_recognised():
    with pytest.raises(BadInputError, match="format=glb"):
        load_scan(b"glTF\x02\0\0\0" + bytes(40), name="s.bin")
