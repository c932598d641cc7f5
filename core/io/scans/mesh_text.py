"""Text decoding and number errors for the OBJ and ASCII STL loaders."""

import io
import json
import re

NUMBER_PATTERN = r"[-+]?(?:(?:\d++\.?\d*+|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"


def decode_mesh_text(data: bytes) -> str:
    """Return `data` in lower case, with LF line ends, spaces for tabs and decimal points."""
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "replace").read()
    return text.lower().replace("\t", " ").replace("\xa0", " ").replace(",", ".")


def check_statements(text: str, keyword: str, arguments_pattern: str, expected: str) -> None:
    """Raise for the first `keyword` line of `text` whose arguments do not match the pattern."""
    pattern = rf"^ *+{keyword}(?!\S)(?!{arguments_pattern} *(?:#.*)?$).*"
    if statement := re.search(pattern, text, re.MULTILINE):
        line_number = text.count("\n", 0, statement.start()) + 1
        raise ValueError(
            f"line {line_number} is {statement[0].strip()[:80]!r}; expected {expected}"
        )
