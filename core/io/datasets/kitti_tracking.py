"""Reader for KITTI tracking: velodyne/SEQUENCE/FRAME.bin, and label_02/ and calib/SEQUENCE.txt."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePosixPath

from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets import kitti
from coteach3d.core.io.datasets.file_roles import get_lookup_path
from coteach3d.core.io.datasets.index import (
    DatasetEntry,
    DatasetIndex,
    ParsedLabels,
    collect_problems,
    read_lines,
    wrap_parse_errors,
)
from coteach3d.core.io.datasets.text_labels import parse_data_lines

LABELS_DIRECTORY = "label_02"
LABEL_LINE_PATTERN = re.compile(r"(\d+) -?\d+ (.+)")  # frame, track id, then an object's line


def _parse_line(text: str) -> tuple[int, kitti.KittiObject]:
    """Return the frame index and the object of the label line `text`."""
    if not (match := LABEL_LINE_PATTERN.fullmatch(text)):
        raise ValueError(f"expected a frame number, a track id and an object, got {text[:100]!r}")
    return int(match[1]), kitti.parse_object(match[2])


def _group_objects_by_frame(label_file: ArchiveMember) -> dict[int, list[kitti.KittiObject]]:
    objects_by_frame = defaultdict(list)
    with wrap_parse_errors(label_file.path):
        for frame_index, kitti_object in parse_data_lines(read_lines(label_file), _parse_line):
            if not kitti_object.is_ignored:
                objects_by_frame[frame_index].append(kitti_object)
    return dict(objects_by_frame)


def _build_frame_labels(
    label_file: ArchiveMember,
    objects: Sequence[kitti.KittiObject],
    calibration: kitti.Calibration,
    is_sequence_camera_labelled: Callable[[], bool],
) -> ParsedLabels:
    with wrap_parse_errors(label_file.path):
        labels = kitti.build_labels(objects, calibration, is_sequence_camera_labelled)
    return replace(labels, format="kitti-tracking", options=kitti.VELODYNE_OPTIONS)


def _add_sequence(
    index: DatasetIndex,
    label_file: ArchiveMember,
    scan_files: Sequence[ArchiveMember],
    members_by_path: Mapping[PurePosixPath, ArchiveMember],
) -> None:
    """Add to `index` an entry for each of `scan_files`, whose stems are frame numbers."""
    label_path = get_lookup_path(label_file)
    calibration_path = label_path.parent.with_name("calib") / label_path.name
    calibration = kitti.Calibration(
        kitti.get_calibration_file(members_by_path, calibration_path, label_file)
    )
    objects_by_frame = _group_objects_by_frame(label_file)
    frames = [(objects, calibration) for objects in objects_by_frame.values()]
    is_camera_labelled = cache(partial(kitti.are_frames_camera_labelled, frames))
    frame_indices = [int(scan_file.path.stem) for scan_file in scan_files]
    for frame_index, scan_file in zip(frame_indices, scan_files, strict=True):
        objects = objects_by_frame.get(frame_index, [])
        load_labels = partial(
            _build_frame_labels, label_file, objects, calibration, is_camera_labelled
        )
        index.entries.append(DatasetEntry(str(scan_file.path), scan_file, load_labels))
    # One file labels the whole sequence, so a subset of its scans is a valid dataset.
    if missing_indices := objects_by_frame.keys() - frame_indices:
        index.warnings.append(
            f"{label_file.path} labels frames that have no scan ({len(missing_indices):,}, "
            f"from frame {min(missing_indices)}); their labels are not read"
        )


def add_sequences(index: DatasetIndex, members: Sequence[ArchiveMember]) -> list[ArchiveMember]:
    """Add to `index` the tracking sequences in `members`. Return the other members."""
    if not any(member.path.parent.name == LABELS_DIRECTORY for member in members):
        return list(members)
    members_by_path = {get_lookup_path(member): member for member in members}
    scans_by_directory = defaultdict(list)
    for path, member in members_by_path.items():
        if path.suffix == ".bin" and path.stem.isdecimal():
            scans_by_directory[path.parent].append(member)
    sequence_members = set()
    for path, label_file in members_by_path.items():
        if path.parent.name != LABELS_DIRECTORY or path.suffix != ".txt":
            continue
        scan_directory = path.parent.with_name("velodyne") / path.stem
        scan_files = scans_by_directory[scan_directory]
        sequence_members |= {label_file, *scan_files}
        if scan_files:
            with collect_problems(index.problems):
                _add_sequence(index, label_file, scan_files, members_by_path)
        else:
            index.add_problem(
                label_file.path,
                f"the sequence has no scan in {scan_directory}",
                "Add the sequence's scans, or remove its label file.",
            )
    return [member for member in members if member not in sequence_members]
