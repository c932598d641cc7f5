"""The units and the up axis of a LAS file, from its coordinate reference system (CRS)."""

import re
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache
from math import isclose
from typing import Literal

import laspy
from laspy.vlrs.known import WktCoordinateSystemVlr as WktRecord

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import METRES_PER_UNIT
from coteach3d.core.schemas.choices import Unit, UpAxis

type CrsKind = Literal["projected", "geographic", "geocentric"]

MAX_WKT_LENGTH = 1 << 16  # the capacity of a VLR; it bounds the size of the CRS cache
UNIT_TOLERANCE = 1e-3  # relative; it includes the US survey foot and other national feet
# GeoTIFF keys and values.
MODEL_TYPE_KEY = 1024
GEODETIC_CRS_KEY = 2048
PROJECTED_CRS_KEY = 3072
UNIT_KEY = 3076
VERTICAL_CRS_KEY = 4096
HEIGHT_UNIT_KEY = 4099
KIND_BY_MODEL_TYPE: dict[int, CrsKind] = {1: "projected", 2: "geographic", 3: "geocentric"}
EPSG_CODE_PATTERN = re.compile(r"\s*(?:EPSG:)?(\d{4,5}(?:\+\d{4,5})?)\s*", re.IGNORECASE)
UNIT_NODE_PATTERN = re.compile(
    r'(?<!ANGLE)(?<!SCALE)UNIT\["([^"]{0,80})",\s{0,8}(\d{1,20}(?:\.\d{0,30})?)', re.IGNORECASE
)
KIND_BY_WKT_PATTERN: dict[str, CrsKind] = {  # in order of precedence
    r"PROJC": "projected",
    r"GEOCCS|GEODCRS.*CS\[CARTESIAN": "geocentric",
    r"GEOGC|GEODCRS": "geographic",
}


@dataclass(frozen=True, slots=True)
class LasFrame:
    unit: Unit | None = None  # of x and y
    up: UpAxis | None = None
    z_scale: float = 1  # converts z to `unit`


@dataclass(frozen=True, slots=True)
class _LengthUnit:
    name: str
    metres: float


@dataclass(frozen=True, slots=True)
class _CrsDescription:
    """What one record states about the CRS. A field is None if the record does not state it."""

    kind: CrsKind | None = None
    horizontal: _LengthUnit | None = None
    vertical: _LengthUnit | None = None
    up: UpAxis | None = None  # "-z" if z is a depth


def _merge_descriptions(*descriptions: _CrsDescription) -> _CrsDescription:
    """Take each field from the first of `descriptions` that states it."""
    values_by_field = (
        (getattr(description, field.name) for description in descriptions)
        for field in fields(_CrsDescription)
    )
    return _CrsDescription(*(next(filter(None, values), None) for values in values_by_field))


def _make_length_unit(name: str, metres: float) -> _LengthUnit | None:
    if name.lower() == "unknown" or not metres > 0:
        return None
    if "foot" in name.lower() and metres == 1:  # some writers give the US survey foot a length of 1
        metres = METRES_PER_UNIT["ft"]
    return _LengthUnit(name, metres)


def _match_unit(length_unit: _LengthUnit) -> Unit | None:
    """Return the supported unit that has the length of `length_unit`."""
    matches = (
        unit
        for unit, metres in METRES_PER_UNIT.items()
        if isclose(metres, length_unit.metres, rel_tol=UNIT_TOLERANCE)
    )
    return next(matches, None)


def _find_last_length_unit(wkt: str) -> _LengthUnit | None:
    units = (
        _make_length_unit(name, float(metres))
        for name, metres in UNIT_NODE_PATTERN.findall(wkt)[::-1]
        if not name.lower().startswith(("deg", "grad", "rad"))  # WKT 1 has one keyword for both
    )
    return next(filter(None, units), None)


def _recover_wkt_description(wkt: str) -> _CrsDescription:
    """Return what an incomplete `wkt`, which PROJ rejects, still states."""
    horizontal, _, vertical = wkt.partition("TARGETCRS")[0].partition("VERT")
    kinds = (
        kind
        for pattern, kind in KIND_BY_WKT_PATTERN.items()
        if re.match(f".*?(?:{pattern})", horizontal[:4096], re.IGNORECASE | re.DOTALL)
    )
    kind = next(kinds, None)
    if "CRS[" in horizontal:  # in WKT 2, the units before the axes are those of parameters
        horizontal = horizontal.partition("AXIS[")[2]
    return _CrsDescription(
        kind, _find_last_length_unit(horizontal), _find_last_length_unit(vertical)
    )


@lru_cache(32)  # parsing a CRS can take 50 ms, and the scans of one site share one CRS
def _parse_crs(definition: str) -> _CrsDescription:
    """Describe `definition`, which is WKT or matches EPSG_CODE_PATTERN."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    code_match = EPSG_CODE_PATTERN.fullmatch(definition)
    try:
        crs = CRS(f"EPSG:{code_match[1]}") if code_match else CRS.from_wkt(definition)
    except CRSError:
        return _recover_wkt_description(definition)
    description = _CrsDescription()
    for axis in crs.axis_info:
        unit = _make_length_unit(axis.unit_name, axis.unit_conversion_factor)
        if axis.direction in ("up", "down"):
            up: UpAxis | None = "-z" if axis.direction == "down" else None
            description = replace(description, vertical=unit, up=up)
        else:
            description = replace(description, horizontal=unit)
    kinds = (kind for kind in KIND_BY_MODEL_TYPE.values() if getattr(crs, f"is_{kind}"))
    return replace(description, kind=next(kinds, None))


def _parse_wkt_record(wkt: str) -> _CrsDescription:
    """Return what `wkt` states explicitly."""
    if not 0 < len(wkt) <= MAX_WKT_LENGTH:
        return _CrsDescription()
    description = _parse_crs(wkt)
    # Some writers nest VERTCS inside PROJCS, where PROJ ignores it.
    if not description.vertical and (vertical_node := wkt.partition(",VERTCS[")[2]):
        description = replace(description, vertical=_parse_crs(f"VERT_CS[{vertical_node}").vertical)
    if 'unit["m' in wkt.lower() or EPSG_CODE_PATTERN.fullmatch(wkt):
        return description
    # `wkt` does not name the metre, which is PROJ's default for a missing UNIT node.
    horizontal, vertical = (
        None if unit and unit.metres == 1 else unit
        for unit in (description.horizontal, description.vertical)
    )
    return replace(description, horizontal=horizontal, vertical=vertical)


@cache
def _load_units_by_epsg_code() -> dict[int, _LengthUnit]:
    from pyproj.database import get_units_map

    units = get_units_map("EPSG", "linear").values()
    return {int(unit.code): _LengthUnit(unit.name, unit.conv_factor) for unit in units}


def _parse_geo_keys(geo_keys: dict[int, int]) -> _CrsDescription:
    """Describe the GeoTIFF `geo_keys`. A unit key takes precedence over its CRS code."""
    horizontal, vertical = (
        _load_units_by_epsg_code().get(geo_keys[key]) if key in geo_keys else None
        for key in (UNIT_KEY, HEIGHT_UNIT_KEY)
    )
    projected_crs, geodetic_crs, vertical_crs = (
        _parse_crs(str(geo_keys[key])) if geo_keys.get(key) else _CrsDescription()
        for key in (PROJECTED_CRS_KEY, GEODETIC_CRS_KEY, VERTICAL_CRS_KEY)
    )
    is_projected = bool(geo_keys.get(PROJECTED_CRS_KEY))
    return _merge_descriptions(
        _CrsDescription(
            KIND_BY_MODEL_TYPE.get(geo_keys.get(MODEL_TYPE_KEY, 0)), horizontal, vertical
        ),
        projected_crs,
        # With a projection or a length unit, the geodetic CRS is only the base of the CRS.
        _CrsDescription("projected" if is_projected else None if horizontal else geodetic_crs.kind),
        # GeoTIFF 1.0 has vertical codes that EPSG assigns to other kinds of CRS.
        _CrsDescription() if vertical_crs.kind else vertical_crs,
    )


def _describe_crs(header: laspy.LasHeader) -> _CrsDescription:
    """Describe the CRS from the WKT record, then from the GeoTIFF keys.

    `header.parse_crs` is not used: it ignores the unit keys, reports a user-defined projection as
    geographic, and raises if any one record is invalid.
    """
    records = [*header.vlrs, *(header.evlrs or ())]
    geo_keys = {
        key.id: key.value_offset for record in records for key in getattr(record, "geo_keys", ())
    }
    wkt = next((record.string for record in records if isinstance(record, WktRecord)), "")
    return _merge_descriptions(_parse_wkt_record(wkt), _parse_geo_keys(geo_keys))


def _check_crs(crs: _CrsDescription) -> None:
    """Reject `crs` unless x and y are horizontal lengths in a supported or unstated unit."""
    if crs.kind in ("geographic", "geocentric"):
        raise BadInputError(
            "the coordinates are degrees of longitude and latitude"
            if crs.kind == "geographic"
            else "the coordinates are geocentric (ECEF), so no axis is vertical",
            remedy="Project the scan, for example to UTM; or set `unit` if the header is wrong.",
        )
    if crs.horizontal and not _match_unit(crs.horizontal):
        raise BadInputError(
            f"x and y are in {crs.horizontal.name}; expected one of {', '.join(METRES_PER_UNIT)}",
            remedy="Export the scan in metres; or set `unit` if the header is wrong.",
        )
    if crs.vertical and not crs.horizontal:
        raise BadInputError(
            f"the header gives the unit of z ({crs.vertical.name}), but not that of x and y",
            remedy="Set `unit` to the unit of x and y; z is converted to it.",
        )


def detect_frame(header: laspy.LasHeader, given_unit: Unit | None) -> LasFrame:
    """Return the frame that `header` declares. `given_unit` is the `unit` option.

    A `given_unit` that contradicts the header overrides it for all three axes. Otherwise z is
    still converted, so that a label file, which repeats the unit, selects the same points.
    """
    crs = _describe_crs(header)
    if not given_unit:
        _check_crs(crs)
    if crs.kind in ("geographic", "geocentric"):
        return LasFrame()
    up = crs.up or ("z" if crs.kind == "projected" else None)
    unit = _match_unit(crs.horizontal) if crs.horizontal else given_unit
    if not unit or given_unit not in (None, unit):
        return LasFrame(up=up)
    horizontal_metres = crs.horizontal.metres if crs.horizontal else METRES_PER_UNIT[unit]
    z_scale = crs.vertical.metres / horizontal_metres if crs.vertical else 1
    return LasFrame(unit, up, 1 if isclose(z_scale, 1, rel_tol=UNIT_TOLERANCE) else z_scale)
