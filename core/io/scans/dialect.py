"""Detection of a text table's delimiter, header, unit and decimal separator."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.scans.raw_points import find_column_indices
from coteach3d.core.schemas.choices import Unit

MAX_COLUMN_NAME_LENGTH = 60  # longer names are truncated before matching
MAX_INSPECTED_CELLS = 64  # per line
DELIMITERS = (";", "\t", "|", ",", " ")  # in tie-break order: a comma may be a decimal separator
# Does not match spreadsheet error values such as #DIV/0!.
COMMENT_PATTERN = re.compile(r"\s*(#(?![A-Z/0]+[!?]|N/A)|//|%)+")
NUMBER_PATTERN = re.compile(
    r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf(inity)?)", re.IGNORECASE
)
GROUPED_DIGITS_TEMPLATE = r"[-+]?([1-9]\d{0,2}(%s\d{3})*|0)"  # %s is the thousands separator
# Group 1 is the column name, and group 2 its optional unit.
COLUMN_NAME_PATTERN = re.compile(
    r"(?:(?:position|pos|point(?!s)|coordinate|coord|location)[ _.]?)?(.*?)"
    r"(?:[ _](?:coord|coordinate))?(?:[ _(\[/]+(?:in )?(m|cm|mm|ft|in)[)\]]?)?"
)
# Normalises typographic minus signs and removes typographic thousands separators.
NUMBER_TRANSLATION_TABLE = str.maketrans(
    {"\u2212": "-", "\xa0": None, "\u202f": None, "\u2019": None, "'": None}
)
VELOVIEW_METRES_PREFIX = "points_m_"
COORDINATE_NAMES = {"x", "y", "z", "lat", "latitude", "range", "azimuth"}
COLUMNS_REMEDY = "Give `columns`, such as id,x,y,z, or add a header that names x, y and z."


def split_cells(line: str, delimiter: str) -> list[str]:
    """Split `line` into unquoted cells. A space `delimiter` matches any run of whitespace."""
    if delimiter == " ":
        return line.replace('"', "").split()
    cells = next(csv.reader([line], delimiter=delimiter)) if '"' in line else line.split(delimiter)
    return [cell.strip() for cell in cells]


def _is_number(cell: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(cell.translate(NUMBER_TRANSLATION_TABLE)))


def _is_point_line(line: str, delimiter: str) -> bool:
    cells = split_cells(line, delimiter)[:MAX_INSPECTED_CELLS]
    return not COMMENT_PATTERN.match(line) and sum(map(_is_number, cells)) >= 3


def _is_malformed_point_line(line: str, delimiter: str, column_count: int) -> bool:
    cells = split_cells(line, delimiter)
    return (
        not COMMENT_PATTERN.match(line)
        and len(cells) == column_count
        and sum(map(_is_number, cells)) >= 2
    )


@dataclass(frozen=True, slots=True)
class Dialect:
    delimiter: str  # a space stands for any run of whitespace
    first_data_index: int  # index of the first line of points
    sample_rows: list[list[str]]  # cells of the first lines of points
    header: list[str] | None  # one normalised name per column
    header_line: str  # as in the file; empty without a header
    unit: Unit | None  # if the header specifies one

    def detect_decimal_separator(self, column_indices: Sequence[int]) -> str:
        """Return "." or ",", inferred from the `sample_rows` cells in `column_indices`."""
        cells = [
            row[index].translate(NUMBER_TRANSLATION_TABLE)
            for row in self.sample_rows
            for index in column_indices
            if index < len(row)
        ]
        for decimal, thousands in (".,", ",."):
            matching_cells = [cell for cell in cells if decimal in cell]
            grouped_pattern = GROUPED_DIGITS_TEMPLATE % re.escape(decimal)
            if any(not re.fullmatch(grouped_pattern, cell) for cell in matching_cells) and all(
                cell.count(decimal) == 1 and cell.rfind(thousands) < cell.find(decimal)
                for cell in matching_cells
            ):
                return decimal
        comma_cells = [cell for cell in cells if "," in cell]
        if any(cell.count(",") > 1 for cell in comma_cells) or not comma_cells:
            return "," if any(cell.count(".") > 1 for cell in cells) else "."
        if len(comma_cells) < len(cells):
            raise BadInputError(
                f"the comma in {comma_cells[0]} is ambiguous: it may mark decimals or thousands",
                remedy="Save the file without thousands separators, or with decimal points.",
            )
        return ","


def _parse_header_line(line: str, delimiter: str) -> tuple[list[str], set[str]]:
    """Return the column names in `line`, and the units that it specifies for x, y and z."""
    line = COMMENT_PATTERN.sub("", line, count=1) if COMMENT_PATTERN.match(line) else line
    if delimiter == " ":
        line = re.sub(r" (?=[(\[])", "", line).replace(",", " ")
    matches = [
        COLUMN_NAME_PATTERN.fullmatch(cell[:MAX_COLUMN_NAME_LENGTH].lower())
        for cell in split_cells(line, delimiter)
    ]
    column_names = [match[1] if match else "" for match in matches]
    units = [
        "m" if name.startswith(VELOVIEW_METRES_PREFIX) else match and match[2]
        for name, match in zip(column_names, matches, strict=True)
    ]
    xyz_units = {
        units[index]
        for column, index in find_column_indices(column_names).items()
        if column in "xyz"
    }
    return column_names, set(filter(None, xyz_units))


def _find_header(
    preamble: Sequence[str], delimiter: str, column_count: int
) -> tuple[str, list[str] | None, set[str]]:
    """Return the last header-like line in `preamble`, its column names and its xyz units."""
    for line in preamble[::-1]:
        column_names, units = _parse_header_line(line, delimiter)
        if find_column_indices(column_names).keys() >= set("xyz"):
            if len(column_names) == column_count or not COMMENT_PATTERN.match(line):
                return line, column_names, units
        elif not COMMENT_PATTERN.match(line) and len(column_names) == column_count:
            # With a space delimiter, `column_count` words are more often a title than a header.
            has_coordinate_name = bool(COORDINATE_NAMES & set(column_names))
            has_distinct_names = len(set(column_names)) > 1
            if has_distinct_names and (
                has_coordinate_name or (delimiter != " " and all(column_names))
            ):
                return line, column_names, set()
    return "", None, set()


def detect_dialect(lines: Sequence[str]) -> Dialect:
    """Infer the dialect from `lines`, the first lines of a file."""
    delimiter = max(
        DELIMITERS, key=lambda candidate: sum(_is_point_line(line, candidate) for line in lines)
    )
    point_indices = [index for index, line in enumerate(lines) if _is_point_line(line, delimiter)]
    if not point_indices:
        raise ValueError(f"none of the first {len(lines)} lines has three numbers, for x, y and z")
    # Lines above a header are not points, even if they contain numbers.
    header_indices = (
        index
        for index, line in enumerate(lines[: point_indices[:3][-1]])
        if find_column_indices(_parse_header_line(line, delimiter)[0]).keys() >= set("xyz")
    )
    header_index = next(header_indices, -1)
    point_indices = [index for index in point_indices if index > header_index]
    rows = [split_cells(lines[index], delimiter) for index in point_indices]
    first_data_index = next(
        (
            index
            for index in range(header_index + 1, point_indices[0])
            if _is_malformed_point_line(lines[index], delimiter, len(rows[0]))
        ),
        point_indices[0],
    )
    header_line, header, units = _find_header(lines[:first_data_index], delimiter, len(rows[0]))
    if len(units) > 1:
        raise ValueError(f"the header mixes the units {' and '.join(sorted(units))}")
    unit = cast(Unit, units.pop()) if units else None
    return Dialect(delimiter, first_data_index, rows, header, header_line.strip(), unit)
