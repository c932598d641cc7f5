"""Normalisation of a dataset's file names, so that each path identifies one file."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from coteach3d.core.errors import BadInputError, ProblemError
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import collect_problems
from coteach3d.core.io.limits import MAX_SCAN_BYTES


def normalise_paths(members: Sequence[ArchiveMember]) -> Sequence[ArchiveMember]:
    """Return `members` with their paths in one Unicode normalisation form.

    Paths that are all in NFD, as macOS writes them, are kept, because label files may refer to
    them in that form. Otherwise every path is converted to NFC.
    """
    if all(unicodedata.is_normalized("NFD", str(member.path)) for member in members):
        return members
    return [
        replace(member, path=PurePosixPath(unicodedata.normalize("NFC", str(member.path))))
        for member in members
    ]


def _require_same_content(first: ArchiveMember, second: ArchiveMember) -> None:
    if first.size != second.size or first.read(MAX_SCAN_BYTES) != second.read(MAX_SCAN_BYTES):
        raise BadInputError(
            "the dataset has two files with this path and different content",
            file=str(first.path),
            remedy="Remove or rename one of them. Appending to a zip keeps its old entries.",
        )


def remove_duplicate_paths(
    members: Sequence[ArchiveMember],
) -> tuple[list[ArchiveMember], list[ProblemError]]:
    """Return the last of `members` with each path, and a problem for each that differs from it."""
    members_by_path = {member.path: member for member in members}
    problems: list[ProblemError] = []
    for member in members:
        if member is not members_by_path[member.path]:
            with collect_problems(problems):
                _require_same_content(member, members_by_path[member.path])
    return list(members_by_path.values()), problems
