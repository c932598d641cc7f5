"""Reader for tracklet_labels.xml, as written by KITTI's raw drives, by CVAT and by Datumaro."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Literal

import numpy as np
from numpy import ndarray
from pydantic import BaseModel

from coteach3d.core.geometry.rotations import xyz_angles_to_matrix
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.box_fit import count_points_by_convention
from coteach3d.core.io.datasets.index import (
    DatasetEntry,
    DatasetIndex,
    MembersByPath,
    ParsedLabels,
    check_box_count,
    collect_problems,
    has_json_string,
    make_rotated_box,
    read_lines,
    wrap_parse_errors,
)
from coteach3d.core.io.datasets.kitti import get_velodyne_options
from coteach3d.core.io.datasets.kitti_raw import find_sector_planes
from coteach3d.core.io.labels.schema import DATASET_FILE, Box, parse_json
from coteach3d.core.io.limits import MAX_DATASET_LABEL_BYTES, MAX_LABEL_BYTES
from coteach3d.core.io.scans.load import infer_format

Convention = Literal["kitti", "cvat", "datumaro"]

TRACKLETS_FILE = "tracklet_labels.xml"
FRAMES_FILE = "frame_list.txt"
SCANS_DIRECTORY = "velodyne_points"
# The tags of the x, y and z sizes. Datumaro before 1.9 has CVAT's convention. KITTI's position is
# the center of the bottom face, and the others' is the center of the box.
SIZE_TAGS: dict[Convention, str] = {"kitti": "lwh", "cvat": "whl", "datumaro": "hwl"}
# Outside or behind the image. CVAT and Datumaro mark the frames that a track skips with these.
OUTSIDE_TRUNCATION_CODES = ("2", "3", "99")
MAX_OUTSIDE_SECTOR_FRACTION = 0.2  # of the poses of a drive that is labelled only in the sector
SQUARE_TOLERANCE = 0.05  # relative difference of `w` and `h` below which their order is irrelevant
MIN_COUNT_DIFFERENCE = 0.15  # relative difference of point counts that is a vote for a convention
MIN_VOTE_RATIO = 3  # of the winning convention's votes to the other's
MIN_CERTAIN_VOTES = 5  # a convention with fewer votes is used with a warning
CONVENTION_REMEDY = (
    f'Add {DATASET_FILE} with {{"tracklet_convention": "cvat"}} beside {TRACKLETS_FILE}; or '
    '"datumaro" for an export of Datumaro 1.9 or later, or "kitti" for KITTI\'s own labels.'
)


class _Settings(BaseModel):
    tracklet_convention: Convention | None = None


@dataclass(frozen=True, slots=True)
class _TrackPose:
    """The XML elements of a track and of one of its poses."""

    track: Any
    pose: Any

    def is_marked_outside(self) -> bool:
        return self.pose.findtext("truncation", "").strip() in OUTSIDE_TRUNCATION_CODES

    def is_square(self) -> bool:
        smaller_size, larger_size = sorted(map(abs, _read_numbers(self.track, "w", "h")))
        return larger_size - smaller_size <= SQUARE_TOLERANCE * larger_size

    def is_outside(self, planes: ndarray) -> bool:
        """Return whether KITTI's box is over half its length outside one of `planes` [P, 4]."""
        distances = planes @ [*_read_numbers(self.pose, "tx", "ty", "tz"), 1]
        return bool(distances.min() < -max(_read_numbers(self.track, "l", "w")) / 2)

    def parse_box(self, convention: Convention) -> Box:
        size = _read_numbers(self.track, *SIZE_TAGS[convention])
        center = _read_numbers(self.pose, "tx", "ty", "tz")
        center[2] += size[2] / 2 if convention == "kitti" else 0
        rotation = xyz_angles_to_matrix(*_read_numbers(self.pose, "rx", "ry", "rz"))
        return make_rotated_box(self.track.findtext("objectType"), center, size, rotation)


PosesByScan = Mapping[ArchiveMember, Sequence[_TrackPose]]


def _read_numbers(element: Any, *tags: str) -> list[float]:
    if missing_tags := [tag for tag in tags if not element.findtext(tag)]:
        raise KeyError(missing_tags[0])
    return [float(element.findtext(tag)) for tag in tags]


def _load_labels(
    tracklets_file: ArchiveMember,
    scan_file: ArchiveMember,
    track_poses: Sequence[_TrackPose],
    convention: Convention,
    sector_planes: ndarray | None,
) -> ParsedLabels:
    """Parse `track_poses`, the poses in `scan_file`. `sector_planes` [2, 4] bound the labels."""
    with wrap_parse_errors(tracklets_file.path):
        boxes = [track_pose.parse_box(convention) for track_pose in check_box_count(track_poses)]
    options = get_velodyne_options(scan_file)
    labels = ParsedLabels("kitti-raw", boxes, options, labelled_region_planes=sector_planes)
    if convention == "kitti":
        return replace(labels, yaw_is_facing=True, unit="m", up="z")
    return labels


def _make_entries(
    tracklets_file: ArchiveMember,
    poses_by_scan: PosesByScan,
    convention: Convention,
    sector_planes: ndarray | None = None,
) -> list[DatasetEntry]:
    return [
        DatasetEntry(
            str(scan_file.path),
            scan_file,
            partial(_load_labels, tracklets_file, scan_file, poses, convention, sector_planes),
        )
        for scan_file, poses in poses_by_scan.items()
    ]


def _group_poses_by_frame(tracklets_file: ArchiveMember) -> dict[int, list[_TrackPose]]:
    from defusedxml import ElementTree

    # KITTI's XML declaration is malformed: it has standalone="true".
    xml = tracklets_file.read(MAX_DATASET_LABEL_BYTES).replace(b' standalone="true"', b"", 1)
    poses_by_frame = defaultdict(list)
    for track in ElementTree.fromstring(xml.lstrip()).iterfind("tracklets/item"):
        (first_frame,) = _read_numbers(track, "first_frame")
        for frame_index, pose in enumerate(track.iterfind("poses/item"), int(first_frame)):
            poses_by_frame[frame_index].append(_TrackPose(track, pose))
    return poses_by_frame


def _read_frame_indices(frames_file: ArchiveMember) -> dict[str, int]:
    """Return the frame index of each scan name in `frames_file`, keyed in NFC."""
    frame_indices = {}
    with wrap_parse_errors(frames_file.path):
        for line_number, line in enumerate(read_lines(frames_file), 1):
            match line.split(maxsplit=1):
                case [frame_index, scan_name] if frame_index.isdecimal():
                    frame_indices[unicodedata.normalize("NFC", scan_name.strip())] = int(
                        frame_index
                    )
                case [first_token, *_] if not first_token.startswith("#"):
                    raise ValueError(f"line {line_number} is not a frame number and a scan name")
    return frame_indices


def _match_scans(
    index: DatasetIndex,
    tracklets_file: ArchiveMember,
    frames_file: ArchiveMember | None,
    scans_by_name: Sequence[tuple[str, ArchiveMember]],
) -> PosesByScan:
    """Return the poses in each scan. Add unmatched scans and frames to the problems of `index`."""
    poses_by_frame = _group_poses_by_frame(tracklets_file)
    frame_indices = _read_frame_indices(frames_file) if frames_file else {}
    poses_by_scan = {}
    for scan_name, scan_file in scans_by_name:
        default_index = int(scan_name) if scan_name.isdecimal() and not frame_indices else None
        frame_index = frame_indices.get(unicodedata.normalize("NFC", scan_name), default_index)
        if frame_index is None:
            cause = f"the frame number of scan {scan_name!r} is unknown"
            index.add_problem(scan_file.path, cause, f"Add the scan to {FRAMES_FILE}.")
        else:
            poses_by_scan[scan_file] = poses_by_frame.pop(frame_index, [])
    if poses_by_frame:
        scan_directory = tracklets_file.path.parent / SCANS_DIRECTORY / "data"
        index.add_problem(
            tracklets_file.path,
            f"frame {min(poses_by_frame)} has labels, but no scan in {scan_directory}",
            "Export the dataset again with its point clouds (in CVAT, Save images).",
        )
    return poses_by_scan


def _read_stated_convention(
    tracklets_file: ArchiveMember, members_by_path: MembersByPath
) -> Convention | None:
    """Return `tracklet_convention` of the nearest `dataset.json` that sets it."""
    for directory in tracklets_file.path.parents:
        file = members_by_path.get(directory / DATASET_FILE)
        if file and has_json_string(file, "tracklet_convention"):
            data = file.read(MAX_LABEL_BYTES)
            settings = parse_json(_Settings, data, str(file.path), CONVENTION_REMEDY)
            return settings.tracklet_convention
    return None


def _count_votes(point_counts: ndarray) -> tuple[int, int]:
    """Count the boxes with clearly more points under each convention in `point_counts` [2, M]."""
    differences = point_counts[0] - point_counts[1]
    sampling_noise = np.sqrt(point_counts.sum(0))
    thresholds = np.maximum(MIN_COUNT_DIFFERENCE * point_counts.max(0), 2 * sampling_noise)
    return int((differences > thresholds).sum()), int((-differences > thresholds).sum())


def _infer_convention(
    index: DatasetIndex, tracklets_file: ArchiveMember, poses_by_scan: PosesByScan
) -> Convention:
    """Infer the convention from the files, else from the fit of the boxes to the points.

    If neither decides, add a problem to `index`; a stored dataset is read as cvat.
    """
    if any(infer_format(scan_file.path.name) == "bin" for scan_file in poses_by_scan):
        return "kitti"  # CVAT and Datumaro export PCD
    tracks = (track_pose.track for poses in poses_by_scan.values() for track_pose in poses)
    if (track := next(tracks, None)) is None:
        return "cvat"
    if [child.tag for child in track if child.tag in ("w", "h")] == ["w", "h"]:
        return "cvat"  # KITTI and Datumaro always write `h` first
    # KITTI's poses have version 2. The files of CVAT and Datumaro have 0, and are identical.
    has_kitti_version = track.findtext("poses/item_version", "").strip() == "2"
    alternative: Convention = "kitti" if has_kitti_version else "datumaro"
    informative_poses_by_scan = {
        scan_file: informative_poses
        for scan_file, poses in poses_by_scan.items()
        if (
            informative_poses := [
                pose
                for pose in poses
                if not pose.is_marked_outside() and (has_kitti_version or not pose.is_square())
            ]
        )
    }
    point_counts = count_points_by_convention(
        _make_entries(tracklets_file, informative_poses_by_scan, "cvat"),
        _make_entries(tracklets_file, informative_poses_by_scan, alternative),
    )
    if not point_counts.size:
        return "cvat"
    cvat_votes, alternative_votes = _count_votes(point_counts)
    voted_convention: Convention = alternative if alternative_votes > cvat_votes else "cvat"
    minority_votes, majority_votes = sorted([cvat_votes, alternative_votes])
    evidence = (
        f"the x, y and z sizes may be {', '.join(SIZE_TAGS['cvat'])} (cvat) or "
        f"{', '.join(SIZE_TAGS[alternative])} ({alternative}): of {point_counts.shape[1]} boxes, "
        f"{cvat_votes} fit the points better as cvat, and {alternative_votes} as {alternative}"
    )
    is_ambiguous = majority_votes <= MIN_VOTE_RATIO * minority_votes
    voted_convention = "cvat" if is_ambiguous else voted_convention
    if is_ambiguous and not index.is_stored:
        index.add_problem(tracklets_file.path, evidence, CONVENTION_REMEDY)
    elif is_ambiguous or majority_votes < MIN_CERTAIN_VOTES:
        index.warnings.append(
            f"{tracklets_file.path} is read as {voted_convention}, unless {DATASET_FILE} sets "
            f"`tracklet_convention`; {evidence}"
        )
    return voted_convention


def _find_labelled_sector(
    tracklets_file: ArchiveMember, poses_by_scan: PosesByScan, members_by_path: MembersByPath
) -> ndarray | None:
    """Return the [2, 4] planes of the camera's sector, or None if the labels extend beyond it."""
    planes = find_sector_planes(tracklets_file.path.parent, members_by_path)
    outside_flags = [pose.is_outside(planes) for poses in poses_by_scan.values() for pose in poses]
    is_confined = sum(outside_flags) <= MAX_OUTSIDE_SECTOR_FRACTION * len(outside_flags)
    return planes if is_confined else None


def _add_sequence(
    index: DatasetIndex,
    tracklets_file: ArchiveMember,
    scans_by_name: Sequence[tuple[str, ArchiveMember]],
    members_by_path: MembersByPath,
) -> None:
    """Add to `index` an entry for each scan of `tracklets_file`."""
    frames_file = members_by_path.get(tracklets_file.path.with_name(FRAMES_FILE))
    poses_by_scan = _match_scans(index, tracklets_file, frames_file, scans_by_name)
    convention = _read_stated_convention(tracklets_file, members_by_path) or _infer_convention(
        index, tracklets_file, poses_by_scan
    )
    planes = None
    if convention == "kitti":
        planes = _find_labelled_sector(tracklets_file, poses_by_scan, members_by_path)
    if convention != "kitti" or planes is not None:
        poses_by_scan = {
            scan_file: [
                pose
                for pose in poses
                if not (
                    pose.is_marked_outside() or (planes is not None and pose.is_outside(planes))
                )
            ]
            for scan_file, poses in poses_by_scan.items()
        }
    index.entries += _make_entries(tracklets_file, poses_by_scan, convention, planes)


def add_entries(index: DatasetIndex, members_by_path: MembersByPath) -> set[PurePosixPath]:
    """Add to `index` the scans of each tracklets file, and return the directories of the files."""
    tracklet_files = [file for path, file in members_by_path.items() if path.name == TRACKLETS_FILE]
    scans_by_root = defaultdict(list)
    for path, file in members_by_path.items():
        if SCANS_DIRECTORY in path.parts[:-1] and infer_format(path.name) in ("pcd", "bin"):
            directory = next(parent for parent in path.parents if parent.name == SCANS_DIRECTORY)
            scan_name = str(path.relative_to(directory).with_suffix("")).removeprefix("data/")
            scans_by_root[directory.parent].append((scan_name, file))
    for file in tracklet_files:
        with collect_problems(index.problems), wrap_parse_errors(file.path):
            _add_sequence(index, file, scans_by_root[file.path.parent], members_by_path)
    return {file.path.parent for file in tracklet_files}
