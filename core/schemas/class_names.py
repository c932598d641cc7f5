"""Lists of class names as text: one CSV row, so a name with a comma is in double quotes."""

import csv
import io
from collections.abc import Iterable


def split_class_names(text: str) -> list[str]:
    """Return the names in `text`, such as `bed,"chair, office"`, without surrounding spaces."""
    try:
        rows = list(csv.reader(io.StringIO(text, newline=""), skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"expected comma-separated class names: {error}") from error
    return [name.strip() for row in rows for name in row if name.strip()]


def join_class_names(class_names: Iterable[str]) -> str:
    """Return the text that `split_class_names` parses as `class_names`."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="").writerow(class_names)
    return buffer.getvalue()


def describe_comma_quoting(class_names: Iterable[str]) -> str:
    """Return a sentence, after a space, on how to name one of `class_names` that has a comma."""
    if comma_names := [class_name for class_name in class_names if "," in class_name]:
        return f" A name with a comma needs double quotes: {join_class_names(comma_names[:1])}."
    return ""
