"""Errors for unknown and misspelt option names."""

from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from coteach3d.core.errors import BadInputError, ErrorCode

MAX_NAME_LENGTH = 100  # of a name that is compared or quoted
MAX_COMPARED_KEYS = 1000  # bounds the time that `match_option_keys` spends in difflib
MIN_MISSPELLING_SIMILARITY = 0.85


def describe_valid_names(valid_names: Collection[str]) -> str:
    if not valid_names:
        return "This request takes none"
    return f"The valid names are {', '.join(sorted(valid_names))}"


def describe_unknown_name(name: str, valid_names: Collection[str], kind: str = "option") -> str:
    """Return an error cause that has `name`, the nearest of `valid_names`, and all of them."""
    name = name[:MAX_NAME_LENGTH]
    matches = get_close_matches(name.lower(), valid_names, n=1, cutoff=0)
    suggestion = f"; the nearest name is `{matches[0]}`" if matches else ""
    return f"unknown {kind} {name!r}{suggestion}. {describe_valid_names(valid_names)}"


def check_option_names(
    names: Iterable[str],
    valid_names: Collection[str],
    kind: str = "option",
    file_name: str | None = None,
) -> None:
    """Raise BadInputError for the first of `names` that is not in `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise BadInputError(
                describe_unknown_name(name, valid_names, kind),
                file=file_name,
                remedy=f"Correct or remove that {kind}.",
                code=ErrorCode.INVALID_OPTION,
            )


def match_option_keys(
    keys: Iterable[str], option_names: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield (key, option name) for each of `keys` that is an option name or a misspelling of one.

    This is for documents that may also hold arbitrary keys. A plural, such as `poses`, is one.
    """
    for key in islice(keys, MAX_COMPARED_KEYS):
        normalised_key = key[:MAX_NAME_LENGTH].lower()
        for name in get_close_matches(normalised_key, option_names, 1, MIN_MISSPELLING_SIMILARITY):
            if normalised_key != f"{name}s":
                yield key, name


class StrictOptions(BaseModel):
    """A schema whose error for an unknown key has the nearest field name and all field names."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, fields: Any) -> Any:
        for key in fields if isinstance(fields, dict) else ():
            if key not in cls.model_fields:
                cause = describe_unknown_name(str(key), cls.model_fields)
                raise PydanticCustomError("unknown_option", "{cause}", {"cause": cause})
        return fields
