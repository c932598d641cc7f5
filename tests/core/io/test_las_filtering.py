"""Withheld and noise points of a LAS file are dropped."""

import io

import laspy
import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans import las as las_reader
from coteach3d.core.io.scans.load import load_scan
from support.files import RANDOM_POINTS, make_las_bytes

XYZ = RANDOM_POINTS[:200]


def make_classified_las(classes, withheld, point_format=7, is_compressed=False):
    las = laspy.read(io.BytesIO(make_las_bytes(XYZ, point_format=point_format)))
    las.classification, las.withheld = classes, withheld
    las.synthetic = las.key_point = np.arange(len(XYZ)) % 2
    las.intensity = np.arange(len(XYZ))
    buffer = io.BytesIO()
    las.write(buffer, do_compress=is_compressed)
    return buffer.getvalue()


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("point_format", [3, 7])
def test_las_reader_drops_withheld_and_noise_points(point_format, is_compressed, monkeypatch):
    monkeypatch.setattr(las_reader, "CHUNK_BYTES", 2000)
    rng = np.random.default_rng(0)
    classes, withheld = rng.integers(20, size=len(XYZ)), rng.random(len(XYZ)) < 0.2
    data = make_classified_las(classes, withheld, point_format, is_compressed)
    scan = load_scan(data, name="s.las", with_colour=True)
    expected_indices = np.flatnonzero((classes != 7) & (classes != 18) & ~withheld)
    np.testing.assert_allclose(scan.xyz, XYZ[expected_indices], atol=1e-6)
    np.testing.assert_allclose(scan.intensity * 255, expected_indices, atol=1e-3)


def test_las_reader_reports_that_all_points_are_withheld():
    data = make_classified_las(np.zeros(len(XYZ), int), np.ones(len(XYZ), bool))
    with pytest.raises(BadInputError, match="all 200 points are withheld"):
        load_scan(data, name="s.las")
