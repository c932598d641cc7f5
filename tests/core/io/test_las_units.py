"""Unit and up-axis detection from the WKT and GeoTIFF records of a LAS file."""

import io

import laspy
import numpy as np
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct
from pyproj import CRS

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import load_scan
from support.files import RANDOM_POINTS, make_las_bytes

XYZ = RANDOM_POINTS[:60]
WKT_VERSIONS = ["WKT1_GDAL", "WKT1_ESRI", "WKT2_2019"]
# GeoTIFF key IDs.
MODEL_TYPE_KEY = 1024
GEOGRAPHIC_CRS_KEY = 2048
PROJECTED_CRS_KEY = 3072
LINEAR_UNIT_KEY = 3076
VERTICAL_CRS_KEY = 4096
VERTICAL_UNIT_KEY = 4099
# EPSG codes.
UTM_METRES = 32610
OREGON_FEET = 2992
METRE = 9001
FOOT = 9002
USER_DEFINED = 32767
METRES_PER_FOOT = 0.3048
METRES_PER_SURVEY_FOOT = 1200 / 3937
FEET_WKT = CRS(OREGON_FEET).to_wkt("WKT1_GDAL")


def read_las(wkt=None, geo_keys=None, z_scale=1, **options):
    """Read XYZ with the given CRS records, and assert that only z is scaled, by `z_scale`."""
    las = laspy.read(io.BytesIO(make_las_bytes(XYZ, wkt=wkt)))
    if geo_keys:
        record = GeoKeyDirectoryVlr()
        record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in geo_keys.items()]
        las.vlrs.append(record)
    buffer = io.BytesIO()
    las.write(buffer)
    scan = load_scan(buffer.getvalue(), ScanOptions(**options), "s.las")
    np.testing.assert_allclose(scan.xyz / [1, 1, z_scale], XYZ, rtol=0, atol=1e-6)
    return scan


def read_unit(*args, **kwargs):
    return read_las(*args, **kwargs).unit


@pytest.mark.parametrize("wkt_version", WKT_VERSIONS)
@pytest.mark.parametrize(
    ("epsg_code", "expected"),
    [("32610", "m"), ("2992", "ft"), ("32610+5703", "m"), ("2903+6360", "ft")],
)
def test_las_reader_reads_unit_from_wkt(epsg_code, expected, wkt_version):
    assert read_unit(CRS(f"EPSG:{epsg_code}").to_wkt(wkt_version)) == expected


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ('"millimetre",0.001', "mm"),
        ('"centimetre",0.01', "cm"),
        ('"inch",0.0254', "in"),
        ('"US survey foot",1.0', "ft"),
        ('"unknown",1', None),
    ],
)
def test_las_reader_reads_unit_from_local_crs(unit, expected):
    assert read_unit(f'LOCAL_CS["site",UNIT[{unit}]]') == expected


@pytest.mark.parametrize("wkt_version", WKT_VERSIONS)
@pytest.mark.parametrize(("epsg_code", "cause"), [("4326", "degrees"), ("4269+5703", "degrees")])
def test_las_reader_rejects_degrees_in_wkt(epsg_code, cause, wkt_version):
    wkt = CRS(f"EPSG:{epsg_code}").to_wkt(wkt_version)
    with pytest.raises(BadInputError, match=cause):
        read_unit(wkt)
    assert read_unit(wkt, unit="m") is None


@pytest.mark.parametrize(
    ("geo_keys", "expected"),
    [
        ({PROJECTED_CRS_KEY: OREGON_FEET}, "ft"),
        ({PROJECTED_CRS_KEY: UTM_METRES}, "m"),
        ({PROJECTED_CRS_KEY: UTM_METRES, LINEAR_UNIT_KEY: FOOT}, "ft"),
        ({PROJECTED_CRS_KEY: USER_DEFINED, GEOGRAPHIC_CRS_KEY: 4269, LINEAR_UNIT_KEY: FOOT}, "ft"),
        ({PROJECTED_CRS_KEY: USER_DEFINED, GEOGRAPHIC_CRS_KEY: 4269}, None),
    ],
)
def test_las_reader_reads_unit_from_geo_keys(geo_keys, expected):
    assert read_unit(geo_keys=geo_keys) == expected


@pytest.mark.parametrize(
    ("geo_keys", "cause"),
    [
        ({MODEL_TYPE_KEY: 2}, "degrees"),
        ({GEOGRAPHIC_CRS_KEY: 4326}, "degrees"),
        ({PROJECTED_CRS_KEY: 4326}, "degrees"),
        ({MODEL_TYPE_KEY: 3, GEOGRAPHIC_CRS_KEY: 4326}, "geocentric"),
        ({GEOGRAPHIC_CRS_KEY: 4978}, "geocentric"),
        ({LINEAR_UNIT_KEY: 9096}, "x and y are in yard"),
        ({VERTICAL_UNIT_KEY: METRE}, r"unit of z \(metre\), but not that of x and y.*`unit`"),
        ({VERTICAL_UNIT_KEY: FOOT}, r"unit of z \(foot\), but not that of x and y.*`unit`"),
    ],
)
def test_las_reader_rejects_unusable_crs_in_geo_keys(geo_keys, cause):
    with pytest.raises(BadInputError, match=cause):
        read_unit(geo_keys=geo_keys)


@pytest.mark.parametrize("wkt", ["''", FEET_WKT[:200], "\0x", "+proj=longlat", "PROJCS[" * 30])
def test_las_reader_ignores_invalid_wkt(wkt):
    assert read_unit(wkt) is None
    assert read_unit(wkt, {LINEAR_UNIT_KEY: FOOT}) == "ft"


def test_las_reader_does_not_assume_metres_for_missing_unit_node():
    assert read_unit('LOCAL_CS["site"]') is None
    assert read_unit('LOCAL_CS["site"]', {LINEAR_UNIT_KEY: FOOT, VERTICAL_UNIT_KEY: FOOT}) == "ft"


def test_las_reader_reads_vertical_unit_nested_in_projected_crs():
    vertical_node = 'VERTCS["height",VERT_DATUM["datum",2005],UNIT["metre",1]]'
    wkt = f"{FEET_WKT.removesuffix(']')},{vertical_node}]"
    assert read_unit(wkt, z_scale=1 / METRES_PER_FOOT) == "ft"


def test_las_reader_prefers_wkt_to_geo_keys():
    assert read_unit(FEET_WKT, {PROJECTED_CRS_KEY: 1025, LINEAR_UNIT_KEY: METRE}) == "ft"


@pytest.mark.parametrize(
    ("wkt", "cause"),
    [
        ('GEOGCS["WGS 84",UNIT["degree",0.017]]', "degrees"),
        ('GEODCRS["WGS 84",CS[ellipsoidal,2]]', "degrees"),
        ('GEOCCS["WGS 84",UNIT["metre",1]]', "geocentric"),
        ('GEODCRS["WGS 84",CS[Cartesian,3]]', "geocentric"),
    ],
)
def test_las_reader_rejects_degrees_and_geocentric_crs_in_incomplete_wkt(wkt, cause):
    with pytest.raises(BadInputError, match=cause):
        read_unit(wkt)


@pytest.mark.parametrize(
    ("unit_node", "expected"), [('"Foot_US",0.3048006', "ft"), ('"Meter",1', "m")]
)
def test_las_reader_reads_unit_from_incomplete_wkt(unit_node, expected):
    assert read_unit(f'PROJCS["a",GEOGCS["b",UNIT["degree",0.017]],UNIT[{unit_node}]') == expected


@pytest.mark.parametrize(
    ("wkt", "cause"),
    [
        (CRS(4326).to_wkt("WKT2_2015"), "degrees"),
        (CRS("+proj=longlat +ellps=intl +towgs84=1,2,3").to_wkt(), "degrees"),
        ("EPSG:4326", "degrees"),
        (CRS(4978).to_wkt("WKT1_GDAL"), "geocentric"),
        (CRS(4978).to_wkt(), "geocentric"),
        ('LOCAL_CS["site",UNIT["kilometre",1000]]', "x and y are in kilometre"),
    ],
    ids=["GEODCRS", "BOUNDCRS", "code", "GEOCCS", "Cartesian GEODCRS", "kilometre"],
)
def test_las_reader_rejects_unusable_crs_unless_unit_is_given(wkt, cause):
    with pytest.raises(BadInputError, match=cause):
        read_las(wkt)
    assert read_las(wkt, unit="m").up is None


def test_las_reader_reads_source_unit_of_bound_crs():
    wkt = CRS("+proj=utm +zone=10 +ellps=intl +towgs84=1,2,3 +units=us-ft").to_wkt()
    assert wkt.startswith("BOUNDCRS")
    scan = read_las(wkt)
    assert (scan.unit, scan.up) == ("ft", "z")


@pytest.mark.parametrize(
    ("wkt", "expected"), [("EPSG:2992", "ft"), ("epsg:32610", "m"), ("2903+6360", "ft")]
)
def test_las_reader_reads_epsg_code_in_wkt_record(wkt, expected):
    assert read_unit(wkt) == expected


@pytest.mark.parametrize("wkt_version", WKT_VERSIONS)
@pytest.mark.parametrize(
    ("epsg_code", "expected", "z_scale"),
    [("32610+6360", "m", METRES_PER_SURVEY_FOOT), ("2992+5703", "ft", 1 / METRES_PER_FOOT)],
)
def test_las_reader_converts_z_of_compound_crs(epsg_code, expected, z_scale, wkt_version):
    assert read_unit(CRS(f"EPSG:{epsg_code}").to_wkt(wkt_version), z_scale=z_scale) == expected


def test_las_reader_converts_z_of_incomplete_wkt():
    wkt = 'COMPD_CS[PROJCS["a",UNIT["foot",0.3048]],VERT_CS["b",UNIT["metre",1]]]'
    assert read_unit(wkt, z_scale=1 / METRES_PER_FOOT) == "ft"


@pytest.mark.parametrize(
    ("geo_keys", "expected", "z_scale"),
    [
        ({LINEAR_UNIT_KEY: FOOT, VERTICAL_UNIT_KEY: METRE}, "ft", 1 / METRES_PER_FOOT),
        ({PROJECTED_CRS_KEY: OREGON_FEET, VERTICAL_UNIT_KEY: METRE}, "ft", 1 / METRES_PER_FOOT),
        ({PROJECTED_CRS_KEY: UTM_METRES, VERTICAL_UNIT_KEY: FOOT}, "m", METRES_PER_FOOT),
        ({PROJECTED_CRS_KEY: UTM_METRES, VERTICAL_CRS_KEY: 6360}, "m", METRES_PER_SURVEY_FOOT),
        ({LINEAR_UNIT_KEY: FOOT, VERTICAL_CRS_KEY: 5703, VERTICAL_UNIT_KEY: FOOT}, "ft", 1),
        ({LINEAR_UNIT_KEY: FOOT, VERTICAL_CRS_KEY: 5012}, "ft", 1),  # a GeoTIFF 1.0 ellipsoid
    ],
)
def test_las_reader_converts_z_by_geo_keys(geo_keys, expected, z_scale):
    assert read_unit(geo_keys=geo_keys, z_scale=z_scale) == expected


@pytest.mark.parametrize(
    ("geo_keys", "unit", "z_scale", "expected"),
    [
        ({LINEAR_UNIT_KEY: METRE, VERTICAL_UNIT_KEY: FOOT}, "m", METRES_PER_FOOT, "m"),
        ({LINEAR_UNIT_KEY: METRE, VERTICAL_UNIT_KEY: FOOT}, "ft", 1, None),
        ({VERTICAL_UNIT_KEY: FOOT}, "m", METRES_PER_FOOT, "m"),
        ({VERTICAL_UNIT_KEY: FOOT}, "ft", 1, "ft"),
    ],
)
def test_unit_option_converts_z_unless_it_contradicts_header(geo_keys, unit, z_scale, expected):
    assert read_unit(geo_keys=geo_keys, z_scale=z_scale, unit=unit) == expected


@pytest.mark.parametrize("unit", [None, "mm"])
@pytest.mark.parametrize(
    ("wkt", "geo_keys", "expected"),
    [
        (FEET_WKT, None, "z"),
        ("EPSG:32610+5715", None, "-z"),  # depth below mean sea level
        (None, {PROJECTED_CRS_KEY: UTM_METRES}, "z"),
        (None, {MODEL_TYPE_KEY: 1, GEOGRAPHIC_CRS_KEY: 4269}, "z"),
        ('LOCAL_CS["site",UNIT["metre",1]]', None, None),
        (None, {LINEAR_UNIT_KEY: METRE}, None),
        (None, None, None),
    ],
    ids=["WKT", "depth", "code key", "model key", "local", "unit key", "no CRS"],
)
def test_las_reader_declares_up_axis_only_for_projected_crs(wkt, geo_keys, expected, unit):
    assert read_las(wkt, geo_keys, unit=unit).up == expected


@pytest.mark.parametrize("wkt_version", WKT_VERSIONS)
def test_truncated_wkt_never_gives_wrong_unit(wkt_version):
    wkt = CRS(OREGON_FEET).to_wkt(wkt_version)
    for length in np.random.default_rng(0).integers(20, len(wkt), 20):
        assert read_unit(wkt[:length]) in ("ft", None)
