"""Abbreviated job ids and dataset hashes, which tables show and commands accept."""

from collections.abc import Iterable

from coteach3d.core.errors import BadInputError

DISPLAYED_ID_LENGTH = 12
MIN_ID_PREFIX_LENGTH = 8  # the length that the console shows


def resolve_id_prefix(prefix: str, full_ids: Iterable[str]) -> str:
    """Return the id in `full_ids` that starts with `prefix`, else `prefix` unchanged.

    `full_ids` may be lazy: it is consumed only if `prefix` has the length of an abbreviation.
    """
    if not MIN_ID_PREFIX_LENGTH <= len(prefix) <= DISPLAYED_ID_LENGTH:
        return prefix
    matches = [full_id for full_id in full_ids if full_id.startswith(prefix)]
    if len(matches) > 1:
        raise BadInputError(
            f"the id prefix {prefix} matches {' and '.join(matches)}", remedy="Pass the full id."
        )
    return matches[0] if matches else prefix
