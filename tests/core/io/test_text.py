"""Dialects and errors of the delimited-text reader."""

import numpy as np
import pytest

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import load_scan
from support.files import RANDOM_POINTS, make_text_bytes

EXPECTED_POINTS = [[1.5, -2.25, 3], [1004.5, 5, 0.125]]
TEXT_BY_DIALECT = {
    "spaces": "1.5  -2.25 3\n  1004.5 5 .125",
    "header": "X,Y,Z\n1.5,-2.25,3\n1004.5,5,0.125\n",
    "spaced commas": "x, y, z\n1.5, -2.25, 3\n1.0045E+3, 5, 0.125\n",
    "decimal commas": "x;y;z\n1,5;-2,25;3\n1004,5;5;0,125\n",
    "decimal commas, spaces": "1,5 -2,25 3\n1004,5 5 0,125\n",
    "decimal commas, quoted": '"x","y","z"\n"1,5","-2,25",3\n"1004,5",5,"0,125"\n',
    "thousands": 'x,y,z\n1.5,-2.25,3\n"1,004.5",5,0.125\n',
    "thousands, continental": "1,5\t\u22122,25\t3\n1.004,5\t5\t0,125\n",
    "windows": "\ufeffx\ty\tz\r\n1.5\t-2.25\t3\r\n1004.5\t5\t0.125\r\n",
    "old mac": "x,y,z\r1.5,-2.25,3\r1004.5,5,0.125\r",
    "title": "Küche, scanned 12 3 2024\n\nx,y,z\n1.5,-2.25,3\n1004.5,5,0.125\n",
    "title of numbers": "Scan 1 of 2 at 3\nx y z\n1.5 -2.25 3\n1004.5 5 0.125\n",
    "title of three words": "Living room scan\n1.5 -2.25 3\n1004.5 5 0.125\n",
    "comments": "# 1 2 3\n1.5 -2.25 3 # a\n// 4 5 6\n1004.5 5 0.125\n",
    "cloudcompare": "//Z,Y,X,R,G,B\n2\n3,-2.25,1.5,0,0,0\n0.125,5,1004.5,0,0,0\n",
    "blank rows": "x;y;z;\n;;;\n1.5;-2.25;3;\n\n;;;\n1004.5;5;0.125;\n",
    "other columns": "Name,z,Y,X\nwall,3,-2.25,1.5\n,0.125,5,1004.5\n",
    "pandas": ",x,y,z\n0,1.5,-2.25,3\n1,,,\n2,1004.5,5,0.125\n",
    "survey": "Point,Northing,Easting,Elevation\nA,-2.25,1.5,3\nB,5,1004.5,0.125\n",
    "totals": "id,x,y,z\n1,1.5,-2.25,3\n2,1004.5,5,0.125\nTotal,1006,2.75,3.125\n",
    "concatenated": "x,y,z\n1.5,-2.25,3\nx,y,z\n1004.5,5,0.125\nnan,nan,nan\n",
}


def parse_text(text, file_name="s.csv", **options):
    return load_scan(
        text.encode() if isinstance(text, str) else text, ScanOptions(**options), file_name
    )


@pytest.mark.parametrize("dialect", TEXT_BY_DIALECT)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_reader_returns_same_points_for_every_dialect(dialect, encoding):
    text = TEXT_BY_DIALECT[dialect]
    if encoding != "utf-8":  # the UTF-16 encoder adds a byte order mark
        text = text.removeprefix("\ufeff")
    assert parse_text(text.encode(encoding)).xyz.tolist() == EXPECTED_POINTS


@pytest.mark.parametrize("header", ["X (mm) Y (mm) Z (mm)", "x[mm] y[mm] z[mm]", "x_mm y_mm z_mm"])
def test_text_reader_takes_unit_from_header(header):
    assert parse_text(f"{header}\n1 2 3\n").unit == "mm"


INVALID_TEXT_BY_CAUSE = {
    "line 2: '#DIV/0!' is not a number": "x,y,z\n#DIV/0!,2,3\n1,2,3\n",
    "line 3: 'oops' is not a number": "x,y,z\n1,2,3\n1,oops,3\n",
    "line 3: the row has 2 values": "1 2 3\n4 5 6\n7 8",
    "line 3: '1,5' is not a number": "0.5;2;3\n0.5;2;3\n1,5;2;3\n",
    "names no x or y or z.*`columns`": "lat,lon,alt\n1,2,3\n",
    "3 names, but the first point has 6 values": "x,y,z\n1,5,2,5,3,5\n",
    "may be a point index.*`columns`": "1 5.5 6 7\n2 5.5 6 7\n3 5.5 6 7\n",
    "decimals or thousands": "1,234;567;12,345\n",
    "mixes the units": "x (m),y (m),z (mm)\n1,2,3\n",
    "40 values each": ("1.5 " * 40 + "\n") * 3,
    "three numbers": "1 2\n3 4\n",
}


@pytest.mark.parametrize("cause", INVALID_TEXT_BY_CAUSE)
def test_text_reader_rejects_invalid_or_ambiguous_table(cause):
    with pytest.raises(BadInputError, match=cause):
        parse_text(INVALID_TEXT_BY_CAUSE[cause])


def test_text_reader_uses_columns_option():
    scan = parse_text("1 5 6 7\n2 5 6 7\n3 5 6 7\n", columns="id,y,x,z")
    assert scan.xyz.tolist() == [[6, 5, 7]] * 3


def test_pts_reader_merges_scans_and_checks_declared_count():
    assert len(parse_text("1\n1 2 3\n2\n1 2 3\n4 5 6\n", "s.pts").xyz) == 3
    with pytest.raises(BadInputError, match="declares 3 points, but the body has 2"):
        parse_text("3\n1 2 3\n4 5 6\n", "s.pts")


def test_text_reader_keeps_lines_and_line_numbers_across_chunks():
    text = make_text_bytes(RANDOM_POINTS) * 8
    np.testing.assert_array_equal(parse_text(text).xyz, np.tile(RANDOM_POINTS, (8, 1)))
    with pytest.raises(BadInputError, match="line 24,001"):
        parse_text(text + b"1 2 three\n")
