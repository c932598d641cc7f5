"""Options among the top-level keys of a JSON scan. Each takes effect, or is rejected by name."""

from collections.abc import Mapping
from typing import Any

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.options import ReadingOptions, ScanOptions
from coteach3d.core.schemas.option_names import describe_unknown_name, match_option_keys

FILE_OPTION_NAMES = ("unit", "up", "columns")  # the options that are read from the file
OPTION_NAMES_BY_ALIAS = {"units": "unit"}
UNSET_VALUES = (None, "auto")


def _is_metadata(key: str, value: Any) -> bool:
    """Return whether `key` describes the file, although an option has the same name."""
    return key == "format" or (key == "version" and not str(value).isdecimal())


def _make_option_error(name: str, value: Any, other_value: Any) -> BadInputError:
    if other_value in UNSET_VALUES:
        return BadInputError(
            f"the option `{name}` is not read from a JSON scan, which sets it to {value!r:.100}",
            remedy=f"Remove or rename the key. To apply `{name}`, pass it as an option or a flag.",
        )
    return BadInputError(
        f"the option `{name}` is set twice, to {value!r:.100} in the JSON scan "
        f"and to {other_value!r:.100}",
        remedy=f"Set `{name}` once, or to the same value.",
    )


def parse_json_scan_options(fields: Mapping[str, Any], options: ReadingOptions) -> dict[str, Any]:
    """Return the FILE_OPTION_NAMES in `fields`, a JSON scan's members by lower-case key.

    Raise BadInputError for a misspelt option, for a value that conflicts with `options`, and for
    any other option unless `options` has the same value. Other keys are metadata.
    """
    # The options of a detection include `min_score` and `version`; those of a job do not apply.
    options_type = type(options) if isinstance(options, ScanOptions) else ReadingOptions
    names_by_key = {name: name for name in options_type.model_fields} | OPTION_NAMES_BY_ALIAS
    for key, name in match_option_keys(fields, options_type.model_fields):
        if key not in names_by_key and not _is_metadata(name, fields[key]):
            raise BadInputError(
                describe_unknown_name(key, options_type.model_fields),
                remedy="Correct, rename or remove that key of the JSON scan.",
            )
    file_options: dict[str, Any] = {}
    for key, name in names_by_key.items():
        if fields.get(key) in UNSET_VALUES or _is_metadata(key, fields[key]):
            continue
        value = getattr(options_type.model_validate({name: fields[key]}), name)
        explicit_value = getattr(options, name) if name in options.model_fields_set else None
        other_value = file_options.get(name, explicit_value)
        if name in FILE_OPTION_NAMES and other_value in (*UNSET_VALUES, value):
            file_options[name] = value
        elif name in file_options or value != getattr(options, name):
            raise _make_option_error(name, value, other_value)
    return file_options
