"""Parsing of text label files that have one object per line."""

from collections.abc import Callable, Iterable, Iterator

from coteach3d.core.io.labels.schema import describe_parse_error

NUMBER_PATTERN = r"[-+.\d][-+.\deE]*"
MAX_LINE_LENGTH = 1000  # characters


def iter_data_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the text, with single spaces, of each non-comment line."""
    for line_number, line in enumerate(lines, 1):
        if (text := " ".join(line.split())) and not text.startswith("#"):
            yield line_number, text[:MAX_LINE_LENGTH]


def parse_data_lines[Row](lines: Iterable[str], parse_line: Callable[[str], Row]) -> Iterator[Row]:
    """Apply `parse_line` to each non-comment line. Add the line number to its ValueError."""
    for line_number, text in iter_data_lines(lines):
        try:
            yield parse_line(text)
        except ValueError as error:
            raise ValueError(f"line {line_number}: {describe_parse_error(error)}") from error
