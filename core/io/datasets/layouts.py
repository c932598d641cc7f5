"""Detection of a dataset's layout from its file names."""

from collections.abc import Sequence
from pathlib import PurePosixPath

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets import arkitscenes, datumaro, paired, research, tracklets, xtreme1
from coteach3d.core.io.datasets.file_roles import AMBIGUOUS_FORMATS
from coteach3d.core.io.datasets.index import DatasetIndex, MembersByPath, collect_problems
from coteach3d.core.io.scans.load import READERS_BY_FORMAT, infer_format

# Each function indexes every export of its layout, and returns their root directories.
EXPORT_INDEXERS = (
    tracklets.add_entries,
    xtreme1.add_entries,
    datumaro.add_entries,
    arkitscenes.add_entries,
)


def _add_exports_and_pairs(index: DatasetIndex, members_by_path: MembersByPath) -> None:
    """Add the exports in `members_by_path` to `index`, then the paired files outside them."""
    root_directories: set[PurePosixPath] = set()
    for add_entries in EXPORT_INDEXERS:
        with collect_problems(index.problems):
            root_directories |= add_entries(index, members_by_path)
    indexed_paths = {entry.scan_file.path for entry in index.entries}
    scan_formats = READERS_BY_FORMAT.keys() - AMBIGUOUS_FORMATS
    other_members = []
    skipped_paths = []
    for path, member in members_by_path.items():
        if root_directories.isdisjoint(path.parents):
            other_members.append(member)
        elif path not in indexed_paths and infer_format(path.name) in scan_formats:
            skipped_paths.append(path)
    if skipped_paths and not index.problems:
        index.warnings.append(
            "scans that are inside an export, but not labelled by it, are not read: "
            f"{', '.join(map(str, skipped_paths[:3]))} ({len(skipped_paths):,} in total)"
        )
    with collect_problems(index.problems):
        paired.add_pairs(index, other_members)


def _index_members(
    members: Sequence[ArchiveMember], split: str | None, with_views: bool, is_stored: bool
) -> DatasetIndex:
    """Index `members` as mmdetection3d, else as VoteNet, else as exports and paired files."""
    members_by_path = {member.path: member for member in members}
    index = DatasetIndex(is_stored=is_stored)
    if with_views:
        with collect_problems(index.problems):
            paired.add_views(index, members)
        return index
    info_files = [
        member for member in members if research.INFO_FILE_PATTERN.fullmatch(member.path.name)
    ]
    split_info_files = [file for file in info_files if file.path.stem.endswith(split or "")]
    for info_file in split_info_files or info_files:
        with collect_problems(index.problems):
            research.add_info_file_entries(index, info_file, members_by_path)
    if not info_files:
        with collect_problems(index.problems):
            research.add_votenet_entries(index, members_by_path)
    if not (info_files or index.entries):
        _add_exports_and_pairs(index, members_by_path)
    return index


def _select_split(index: DatasetIndex, split: str | None) -> None:
    """Keep only the entries of `split` in `index`, or add a problem if `split` is invalid."""
    available_splits = {entry.split for entry in index.entries}
    if split is None and available_splits >= {"train", "val"}:
        cause = "the dataset has both a train and a val split"
        index.problems.append(BadInputError(cause, remedy="Set `split` to train or val."))
    elif split and available_splits and split not in available_splits:
        remedy = "Omit `split`; or, for ScanNet, add scannetv2_train.txt and scannetv2_val.txt."
        index.problems.append(BadInputError(f"the dataset has no {split} split", remedy=remedy))
    elif split:
        index.entries = [entry for entry in index.entries if entry.split == split]


def build_index(
    members: Sequence[ArchiveMember], split: str | None, with_views: bool, is_stored: bool = False
) -> DatasetIndex:
    """Index the scans of `split` in `members`. With `with_views`, labels are camera views."""
    index = _index_members(members, split, with_views, is_stored)
    _select_split(index, split)
    return index
