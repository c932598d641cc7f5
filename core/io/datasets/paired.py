"""Indexing of layouts with one label file per scan, in the same or in a sibling directory."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import PurePosixPath

from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets import kitti_tracking
from coteach3d.core.io.datasets.file_roles import (
    AMBIGUOUS_FORMATS,
    LABEL_DIRECTORIES,
    MESH_FORMATS,
    describe_kitti_by_product,
    get_format,
    get_format_rank,
    get_lookup_path,
    has_json_key,
    has_scan_content,
    is_scan_candidate,
    resembles_labels,
)
from coteach3d.core.io.datasets.index import DatasetEntry, DatasetIndex
from coteach3d.core.io.datasets.label_loader import LABEL_REMEDY, LabelLoader
from coteach3d.core.io.labels.views import VIEWS_REMEDY, ImageIndex, is_coco_file

AUXILIARY_SENSOR_DIRECTORIES = {"calib", "radar", "aux_lidar"}
LAYOUT_REMEDY = (
    "A dataset contains NAME.<scan format> and NAME.json in the same directory, "
    "or is a labelling tool's complete export."
)


def _iter_label_paths(scan_path: PurePosixPath) -> Iterator[PurePosixPath]:
    """Yield the possible label file paths for `scan_path`, in order of precedence."""
    stems = dict.fromkeys([scan_path.stem, scan_path.name, scan_path.stem.removesuffix(".pcd")])
    yield from (scan_path.parent / f"{stem}.json" for stem in stems)
    for directory_name in LABEL_DIRECTORIES:
        directory = scan_path.parent.parent / directory_name
        for suffix in ("json", "txt"):
            yield from (directory / f"{stem}.{suffix}" for stem in stems)


def _is_non_scan(file: ArchiveMember) -> bool:
    """Return whether the scan candidate `file` has an ambiguous format and contains no points."""
    return get_format(file) in AMBIGUOUS_FORMATS and not has_scan_content(file)


class _LabelMatcher:
    """Match scans with label files. With an `image_index`, read views instead of 3D boxes."""

    def __init__(self, members: Sequence[ArchiveMember], image_index: ImageIndex | None) -> None:
        self._members = members
        self._image_index = image_index
        self._label_key = "views" if image_index else "boxes"  # identifies a label file
        self._members_by_path = {get_lookup_path(member): member for member in members}

    def _find_label_file(self, scan_file: ArchiveMember) -> ArchiveMember | None:
        label_paths = _iter_label_paths(get_lookup_path(scan_file))
        candidates = map(self._members_by_path.get, label_paths)
        return next((file for file in candidates if file and file is not scan_file), None)

    def _match_files(
        self, index: DatasetIndex
    ) -> tuple[dict[ArchiveMember, ArchiveMember], list[ArchiveMember]]:
        """Return the scan of each label file, and the scan candidates without a label file."""
        scan_by_label: dict[ArchiveMember, ArchiveMember] = {}
        unlabelled_files = []
        for scan_file in sorted(filter(is_scan_candidate, self._members), key=get_format_rank):
            if scan_file in scan_by_label:  # it is the label file of another scan
                continue
            label_file = self._find_label_file(scan_file)
            if (
                not label_file
                and has_json_key(scan_file, "points")
                and has_json_key(scan_file, self._label_key)
            ):
                label_file = scan_file
            if not label_file:
                unlabelled_files.append(scan_file)
                continue
            matched_scan = scan_by_label.setdefault(label_file, scan_file)
            if matched_scan is scan_file:
                continue
            if not get_format_rank(scan_file):
                cause = f"the scan would share its label file with {matched_scan.path}"
                index.add_problem(scan_file.path, cause, "Remove or rename one of the two scans.")
            elif get_format(scan_file) in MESH_FORMATS:
                if _is_non_scan(matched_scan):
                    scan_by_label[label_file] = scan_file
                else:
                    index.warnings.append(
                        f"{scan_file.path} is not read as a scan, because {label_file.path} "
                        f"labels {matched_scan.path}"
                    )
        return scan_by_label, unlabelled_files

    def _report_unmatched_labels(
        self, index: DatasetIndex, scan_by_label: dict[ArchiveMember, ArchiveMember]
    ) -> None:
        label_locations = {
            (label_file.path.parent, get_format(label_file))
            for label_file in scan_by_label
            if label_file.path.parent.name in LABEL_DIRECTORIES
        }
        for member in self._members:
            in_label_location = (member.path.parent, get_format(member)) in label_locations
            if member not in scan_by_label and (
                has_json_key(member, self._label_key)
                or (in_label_location and member.path.stem.strip("_") not in ("classes", "dataset"))
            ):
                cause = "no scan in a supported format matches this label file"
                index.add_problem(member.path, cause, LAYOUT_REMEDY)

    def _report_unlabelled_scans(
        self,
        index: DatasetIndex,
        scan_files: Sequence[ArchiveMember],
        scan_by_label: dict[ArchiveMember, ArchiveMember],
    ) -> None:
        """Add a problem for each of `scan_files`, naming a file that may hold its labels."""
        known_files = {*scan_files, *scan_by_label, *scan_by_label.values()}
        candidates = [
            member
            for member in self._members
            if member not in known_files and resembles_labels(member)
        ]
        candidates_by_stem = {candidate.path.stem: candidate for candidate in candidates}
        for file in scan_files:
            cause = f"the scan has no label file {file.path.stem}.json"
            if candidates:
                candidate = candidates_by_stem.get(file.path.stem, candidates[0])
                cause += (
                    f"; {candidate.path} looks like labels, "
                    "but its format or location is not recognised"
                )
            index.add_problem(file.path, cause, VIEWS_REMEDY if self._image_index else LABEL_REMEDY)

    def add_entries(self, index: DatasetIndex) -> None:
        """Add the matched pairs to `index`, and report unmatched scans and label files."""
        scan_by_label, unlabelled_files = self._match_files(index)
        loader = LabelLoader(self._members_by_path, self._image_index)
        for label_file, scan_file in sorted(scan_by_label.items(), key=lambda pair: pair[1].path):
            load_labels = partial(loader.load_labels, label_file, scan_file)
            index.entries.append(DatasetEntry(str(label_file.path), scan_file, load_labels))
        self._report_unmatched_labels(index, scan_by_label)
        scan_formats = {get_format(entry.scan_file) for entry in index.entries}
        required_scans = []
        for file in unlabelled_files:
            if file in scan_by_label or _is_non_scan(file):
                continue
            has_other_format = get_format_rank(file) > 0 and get_format(file) not in scan_formats
            is_auxiliary = bool(AUXILIARY_SENSOR_DIRECTORIES & set(file.path.parts[-3:-1]))
            if index.entries and (has_other_format or is_auxiliary):
                index.warnings.append(f"{file.path} has no label file, and is not read as a scan")
            else:
                required_scans.append(file)
        if required_scans:
            self._report_unlabelled_scans(index, required_scans, scan_by_label)


def _drop_kitti_by_products(
    index: DatasetIndex, members: Sequence[ArchiveMember]
) -> list[ArchiveMember]:
    """Return `members` without KITTI's test split and derived scans. Warn once per directory."""
    member_directories = [get_lookup_path(member).parent for member in members]
    directories = set(member_directories)
    reasons = {
        directory: describe_kitti_by_product(directory, directories) for directory in directories
    }
    kept_members = []
    dropped_counts: Counter[tuple[PurePosixPath, str]] = Counter()
    for member, directory in zip(members, member_directories, strict=True):
        if get_format(member) == "bin" and (reason := reasons[directory]):
            dropped_counts[member.path.parent, reason] += 1
        else:
            kept_members.append(member)
    index.warnings += [
        f"the scans in {directory} ({scan_count:,}) are not read: {reason}"
        for (directory, reason), scan_count in dropped_counts.items()
    ]
    return kept_members


def add_pairs(index: DatasetIndex, members: Sequence[ArchiveMember]) -> None:
    """Add to `index` the scans in `members`, each with the 3D boxes of its label file."""
    members = kitti_tracking.add_sequences(index, _drop_kitti_by_products(index, members))
    _LabelMatcher(members, None).add_entries(index)


def add_views(index: DatasetIndex, members: Sequence[ArchiveMember]) -> None:
    """Add to `index` the scans in `members`, each with its camera views (coteach3d layout only)."""
    coco_files = set(filter(is_coco_file, members))
    image_index = ImageIndex(members, [member for member in members if member in coco_files])
    other_members = [member for member in members if member not in coco_files]
    _LabelMatcher(other_members, image_index).add_entries(index)
