"""Format detection and parsing of a label file that belongs to one scan."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any

from coteach3d.core.errors import ProblemError
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets import cvat, kitti, labelcloud, openpcdet, sustechpoints
from coteach3d.core.io.datasets.file_roles import get_format, get_lookup_path
from coteach3d.core.io.datasets.index import ParsedLabels, read_lines, wrap_parse_errors
from coteach3d.core.io.datasets.text_labels import iter_data_lines
from coteach3d.core.io.labels.schema import LabelFile, parse_json
from coteach3d.core.io.labels.views import ImageIndex
from coteach3d.core.io.limits import MAX_JSON_SCAN_BYTES, MAX_LABEL_BYTES

LABEL_REMEDY = (
    'A label file is {"boxes": [{"label", "center", "size", "yaw"}]}, with finite numbers and '
    'positive sizes; {"boxes": []} marks a scan that contains none of the classes. '
    "To train on the file's `views` instead, set supervision=2d."
)


def _get_calibration_path(label_file: ArchiveMember) -> PurePosixPath:
    return get_lookup_path(label_file).parent.parent / "calib" / f"{label_file.path.stem}.txt"


class LabelLoader:
    """Parse label files. With an `image_index`, read views instead of 3D boxes."""

    def __init__(
        self, members_by_path: Mapping[PurePosixPath, ArchiveMember], image_index: ImageIndex | None
    ) -> None:
        """`members_by_path` is keyed by `get_lookup_path`."""
        self._members_by_path = members_by_path
        self._image_index = image_index
        self._members_by_location = defaultdict(list)  # keyed by directory and format
        for path, member in members_by_path.items():
            self._members_by_location[path.parent, get_format(member)].append(member)
        self._get_angle_unit = cache(self._infer_angle_unit)
        self._is_camera_labelled = cache(self._infer_camera_labelling)

    def _infer_angle_unit(self, directory: PurePosixPath) -> float | None:
        settings_file = self._members_by_path.get(directory / labelcloud.SETTINGS_FILE)
        label_files = self._members_by_location[directory, "json"]
        return labelcloud.infer_angle_unit(settings_file, label_files)

    def _infer_camera_labelling(self, directory: PurePosixPath) -> bool:
        """Return whether the KITTI label files in `directory` cover only a camera's frustum."""

        def iter_frames() -> Iterator[tuple[list[kitti.KittiObject], kitti.Calibration]]:
            for label_file in self._members_by_location[directory, "txt"]:
                # An unreadable file is reported when its own labels are loaded.
                with suppress(ProblemError), wrap_parse_errors(label_file.path):
                    calibration = kitti.Calibration(self._get_calibration_file(label_file))
                    yield kitti.read_objects(label_file), calibration

        return kitti.are_frames_camera_labelled(iter_frames())

    def _get_calibration_file(self, label_file: ArchiveMember) -> ArchiveMember:
        return kitti.get_calibration_file(
            self._members_by_path, _get_calibration_path(label_file), label_file
        )

    def _is_openpcdet_file(self, label_file: ArchiveMember) -> bool:
        """Decide by the first line; if it fits neither format, by KITTI's other files."""
        _, first_line = next(iter_data_lines(read_lines(label_file)), (0, ""))
        if kitti.LABEL_LINE_PATTERN.fullmatch(first_line):
            return False
        has_kitti_layout = (
            label_file.path.parent.name == "label_2"
            or _get_calibration_path(label_file) in self._members_by_path
        )
        return bool(openpcdet.LABEL_LINE_PATTERN.fullmatch(first_line)) or not has_kitti_layout

    def _load_text_labels(
        self, label_file: ArchiveMember, scan_file: ArchiveMember
    ) -> ParsedLabels:
        directory = get_lookup_path(label_file).parent
        settings_file = self._members_by_path.get(directory / labelcloud.SETTINGS_FILE)
        labelcloud_format = labelcloud.read_label_format(settings_file)
        if labelcloud_format == "kitti_untransformed":
            return kitti.read_labels(label_file, None)
        if self._is_openpcdet_file(label_file):
            return openpcdet.read_labels(read_lines(label_file))
        labels = kitti.read_labels(
            label_file,
            self._get_calibration_file(label_file),
            partial(self._is_camera_labelled, directory),
        )
        scan_directory_name = scan_file.path.parent.name
        is_labelcloud = settings_file or scan_directory_name == labelcloud.SCANS_DIRECTORY
        # labelCloud writes no 2D boxes, so labels that have them keep KITTI's convention.
        if is_labelcloud and labels.labelled_region_planes is None:
            rotations_y = [
                kitti_object.rotation_y for kitti_object in kitti.read_objects(label_file)
            ]
            labels = labelcloud.correct_kitti_yaws(labels, rotations_y)
        if scan_directory_name in ("velodyne", "velodyne_reduced"):
            return replace(labels, options=kitti.get_velodyne_options(scan_file))
        return labels

    def load_labels(self, label_file: ArchiveMember, scan_file: ArchiveMember) -> ParsedLabels:
        """Detect the format of `label_file` from its extension and structure, and parse it."""
        file_name = str(label_file.path)
        max_bytes = MAX_JSON_SCAN_BYTES if label_file is scan_file else MAX_LABEL_BYTES
        if self._image_index:
            views, options = self._image_index.read_views(label_file, label_file.read(max_bytes))
            return ParsedLabels("coteach3d", [], options, views=views)
        with wrap_parse_errors(file_name):
            if get_format(label_file) == "txt":
                return self._load_text_labels(label_file, scan_file)
            data = label_file.read(max_bytes)
            document: Any = None
            with suppress(ValueError, RecursionError):  # `parse_json` below reports these
                document = json.loads(data)
            match document:
                case {"boxes": _}:
                    pass
                case [] | [{"psr": _}, *_]:
                    return sustechpoints.read_labels(document)
                case {"objs": list(annotations)}:
                    return sustechpoints.read_labels(annotations)
                case {"figures": _}:
                    return cvat.read_supervisely(document)
                case {"objects": _}:
                    directory = get_lookup_path(label_file).parent
                    get_angle_unit = partial(self._get_angle_unit, directory)
                    return labelcloud.read_labels(document, file_name, get_angle_unit)
        native_labels = parse_json(LabelFile, data, file_name, LABEL_REMEDY)
        return ParsedLabels("coteach3d", native_labels.boxes, native_labels)
