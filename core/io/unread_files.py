"""Warnings about the files of a directory or zip that may contain scans, but are not read."""

from collections.abc import Sequence

from coteach3d.core.io.archives import ArchiveMember

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
MAX_LISTED_NAMES = 5


def format_file_names(file_names: Sequence[str]) -> str:
    """Join the first MAX_LISTED_NAMES of `file_names`, and count the rest."""
    unlisted_count = len(file_names) - MAX_LISTED_NAMES
    count_text = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
    return ", ".join(file_names[:MAX_LISTED_NAMES]) + count_text


def describe_unread_files(members: Sequence[ArchiveMember]) -> list[str]:
    """Return one warning for the nested archives in `members`, and one for the unfollowed links."""
    archive_names = [
        str(member.path)
        for member in members
        if not member.is_link and member.path.suffix.lower() in ARCHIVE_SUFFIXES
    ]
    link_names = [str(member.path) for member in members if member.is_link]
    warnings = []
    if archive_names:
        warnings.append(
            f"nested archives are not read until extracted: {format_file_names(archive_names)}"
        )
    if link_names:
        warnings.append(
            "symbolic links are not read if they are broken, cyclic, stored in a zip, or lead to "
            f"a directory that is already read: {format_file_names(link_names)}"
        )
    return warnings
