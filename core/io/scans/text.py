"""Reader for delimited text: .xyz, .pts, .csv, .tsv, .txt and .asc."""

import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.dialect import (
    COLUMNS_REMEDY,
    COMMENT_PATTERN,
    GROUPED_DIGITS_TEMPLATE,
    NUMBER_TRANSLATION_TABLE,
    Dialect,
    detect_dialect,
    split_cells,
)
from coteach3d.core.io.scans.raw_points import (
    MAX_COLUMNS,
    RGB_COLUMNS,
    RawPointData,
    check_declared_count,
    check_point_limit,
    find_column_indices,
    resolve_column_names,
)
from coteach3d.core.runtime.memory import require_text_memory

CHUNK_LENGTH = 1 << 20  # characters
MAX_LINE_LENGTH = 1 << 14  # characters
MAX_QUOTED_HEADER_LENGTH = 300  # characters
DIALECT_SAMPLE_LINE_COUNT = 300
# The final row of a spreadsheet export.
SUMMARY_ROW_PATTERN = re.compile(r"\W*((grand )?total|summe?|average|mean)\b", re.IGNORECASE)
SIMPLE_NUMBER_PATTERNS = {separator: re.compile(rf"-?\d+(\{separator}\d*)?") for separator in ".,"}
MISSING_VALUE_TOKENS = {"", "na", "n/a", "#n/a", "null", "none"}


def _iter_line_chunks(data: bytes) -> Iterator[list[str]]:
    """Decode `data`, and yield its lines in lists of about CHUNK_LENGTH characters."""
    stream = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace")
    while text := stream.read(CHUNK_LENGTH):
        lines = (text + stream.readline(MAX_LINE_LENGTH)).removesuffix("\n").split("\n")
        if "\0" in text:
            raise ValueError("the file contains NUL characters; expected text")
        if max(map(len, lines)) >= MAX_LINE_LENGTH:
            raise ValueError(
                f"a line has {MAX_LINE_LENGTH:,} characters or more; expected one point per line"
            )
        yield lines


def _count_cells(cells: Sequence[str]) -> int:
    """Return the number of `cells`, excluding trailing empty cells."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _check_first_column(rows: Sequence[Sequence[str]]) -> None:
    """Reject `rows` if their first cells are consecutive integers."""
    cells = [row[0] for row in rows]
    is_integer_column = len(cells) > 2 and all(cell.isdecimal() for cell in cells)
    if is_integer_column and set(np.diff(list(map(int, cells)))) == {1}:
        raise BadInputError(
            "the file has no header, and its first column may be a point index",
            remedy=COLUMNS_REMEDY,
        )


def _infer_column_names(dialect: Dialect, columns: str | None, is_pts: bool) -> Sequence[str]:
    """Return the names from the `columns` option, else from the header, else the defaults.

    A count in `columns` must match the rows, with or without their empty outer columns.
    """
    rows = dialect.sample_rows
    header = dialect.header
    column_count = max(map(_count_cells, rows))
    if columns and not columns.isdecimal():
        return resolve_column_names(column_count, columns)
    empty_column_count = min(next(index for index, cell in enumerate(row) if cell) for row in rows)
    value_count = column_count - empty_column_count
    if columns and not value_count <= int(columns) <= max(map(len, rows)):
        resolve_column_names(value_count, columns)  # raises the error for a wrong count
    missing_axes = [axis for axis in "xyz" if axis not in find_column_indices(header or ())]
    if not header or (columns and missing_axes):
        if column_count > MAX_COLUMNS:
            raise ValueError(
                f"the lines have {column_count} values each; expected at most {MAX_COLUMNS}"
            )
        if not columns and column_count > 3:
            _check_first_column(rows)
        if is_pts and column_count == 7:
            return [*"xyz", "intensity", *RGB_COLUMNS]
        return [*[""] * empty_column_count, *resolve_column_names(value_count, None)]
    if missing_axes:
        ellipsis = "..." if len(dialect.header_line) > MAX_QUOTED_HEADER_LENGTH else ""
        quoted_header = dialect.header_line[:MAX_QUOTED_HEADER_LENGTH] + ellipsis
        raise BadInputError(
            f"the header ({quoted_header}) names no {' or '.join(missing_axes)}",
            remedy=COLUMNS_REMEDY,
        )
    if not _count_cells(header) <= len(rows[0]) or column_count > len(header):
        raise BadInputError(
            f"the header has {len(header)} names, but the first point has {len(rows[0])} values",
            remedy=f"With decimal commas, put semicolons between values. {COLUMNS_REMEDY}",
        )
    return header


class _TableParser:
    """Parse lines to [N, C] float64, with one column per entry of `column_indices`."""

    def __init__(
        self, dialect: Dialect, column_indices: dict[str, int], preamble: Sequence[str]
    ) -> None:
        self._delimiter = dialect.delimiter
        self._column_indices = column_indices
        self._column_count = len(dialect.sample_rows[0])
        self._preamble = set(preamble)
        self._min_cell_count = min(map(_count_cells, dialect.sample_rows[:2]))
        xyz_indices = [column_indices[axis] for axis in "xyz"]
        self._decimal_separator = dialect.detect_decimal_separator(xyz_indices)
        self._thousands_separator = "." if self._decimal_separator == "," else ","
        self._grouped_pattern = re.compile(
            GROUPED_DIGITS_TEMPLATE % re.escape(self._thousands_separator)
        )
        self.declared_count = sum(int(line) for line in preamble if line.strip().isdecimal())

    def parse_uniform_lines(self, lines: list[str]) -> ndarray:
        """Parse `lines` with np.loadtxt (fast path). Raise ValueError unless all are points."""
        text = "\n".join(lines)
        if self._decimal_separator == ",":
            if "." in text or self._delimiter == ",":
                raise ValueError("decimal commas cannot be replaced by points")
            lines = text.replace(",", ".").split("\n")
        last_line = text.rstrip().rpartition("\n")[2]
        if (
            not last_line
            or SUMMARY_ROW_PATTERN.match(last_line)
            or any(prefix in text for prefix in ("#", "//", "%"))
        ):
            raise ValueError("the lines are blank, or include a comment or a summary row")
        indices = self._column_indices.values()
        record_dtype = [
            (f"{index}", "f8" if index in indices else "U1") for index in range(self._column_count)
        ]
        delimiter = None if self._delimiter == " " else self._delimiter
        rows = np.loadtxt(lines, record_dtype, None, delimiter, ndmin=1, quotechar='"')
        return np.stack([rows[f"{index}"] for index in indices], axis=1)

    def _parse_number(self, cell: str) -> float:
        if SIMPLE_NUMBER_PATTERNS[self._decimal_separator].fullmatch(cell):
            return float(cell.replace(",", "."))
        if cell.lower() in MISSING_VALUE_TOKENS:
            return math.nan
        text = cell.translate(NUMBER_TRANSLATION_TABLE)
        integer_part, separator, fraction_part = text.partition(self._decimal_separator)
        if self._grouped_pattern.fullmatch(integer_part):
            integer_part = integer_part.replace(self._thousands_separator, "")
        with suppress(ValueError):
            if self._thousands_separator not in integer_part:
                return float(f"{integer_part}{separator and '.'}{fraction_part}")
        raise ValueError(
            f"{cell[:40]!r} is not a number with decimal separator {self._decimal_separator!r}"
        )

    def _parse_point(self, cells: list[str]) -> list[float]:
        if len(cells) < self._min_cell_count or _count_cells(cells) > self._column_count:
            raise ValueError(
                f"the row has {len(cells)} values, but the first point has {self._column_count}"
            )
        cells += [""] * (self._column_count - len(cells))
        return [self._parse_number(cells[index]) for index in self._column_indices.values()]

    def parse_mixed_lines(self, lines: list[str], first_line_number: int) -> ndarray:
        """Parse `lines` one by one, skipping comments, summary rows and repeated headers.

        An error names its line, counted from `first_line_number`.
        """
        points = []
        for line_number, line in enumerate(lines, first_line_number):
            if line.strip().isdecimal() and self.declared_count:  # point count of the next scan
                self.declared_count += int(line)
            elif not (
                COMMENT_PATTERN.match(line)
                or SUMMARY_ROW_PATTERN.match(line)
                or line in self._preamble
            ):
                try:
                    if any(cells := split_cells(line.partition(" #")[0], self._delimiter)):
                        points.append(self._parse_point(cells))
                except ValueError as error:
                    raise ValueError(f"line {line_number:,}: {error}") from error
        return np.array(points).reshape(-1, len(self._column_indices))


def read_text(
    data: bytes, options: ReadingOptions, with_colour: bool, is_pts: bool = False
) -> RawPointData:
    """Read a table with one point per line. `is_pts` enables the conventions of `read_pts`."""
    check_point_limit(data.count(b"\n") - DIALECT_SAMPLE_LINE_COUNT)
    require_text_memory(len(data), 1)
    line_chunks = _iter_line_chunks(data)
    lines = next(line_chunks, [])
    dialect = detect_dialect(lines[:DIALECT_SAMPLE_LINE_COUNT])
    column_names = _infer_column_names(dialect, options.columns, is_pts)
    column_indices = {
        column: index
        for column, index in find_column_indices(column_names).items()
        if with_colour or column in "xyz"
    }
    parser = _TableParser(dialect, column_indices, lines[: dialect.first_data_index])
    line_number = dialect.first_data_index + 1
    lines = lines[dialect.first_data_index :]
    row_chunks = []
    while lines:
        try:
            row_chunks.append(parser.parse_uniform_lines(lines))
        except ValueError:
            row_chunks.append(parser.parse_mixed_lines(lines, line_number))
        line_number += len(lines)
        lines = next(line_chunks, [])
    rows = np.concatenate(row_chunks)
    if is_pts and parser.declared_count:
        check_declared_count(parser.declared_count, len(rows))
    columns = dict(zip(column_indices, rows.T, strict=True))
    empty_axes = [axis for axis in "xyz" if np.isnan(columns[axis]).all()]
    if 0 < len(empty_axes) < 3:
        raise ValueError(f"no row has a number for {' or '.join(empty_axes)}")
    return RawPointData(columns, dialect.unit)


def read_pts(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    """Read Leica PTS: a point count precedes each scan, and intensity precedes colour."""
    return read_text(data, options, with_colour, is_pts=True)
