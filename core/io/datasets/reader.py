"""Entry points that read a dataset in any supported layout as LabelledScans, and write one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from numpy import ndarray

from coteach3d.core.errors import BadInputError, ProblemError
from coteach3d.core.frame_estimation.estimate import DeclaredFrame, FrameEstimate, estimate_frame
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.io.archives import (
    ArchiveMember,
    list_directory_members,
    open_zip_members,
    write_files,
)
from coteach3d.core.io.datasets import paired
from coteach3d.core.io.datasets.export import generate_dataset_files
from coteach3d.core.io.datasets.file_names import normalise_paths, remove_duplicate_paths
from coteach3d.core.io.datasets.index import DatasetEntry, collect_problems
from coteach3d.core.io.datasets.layouts import build_index
from coteach3d.core.io.frames import get_declared_frame, vote_on_frame
from coteach3d.core.io.labels.schema import (
    DATASET_FILE,
    Box,
    DatasetFile,
    get_class_key,
    parse_json,
    reject_duplicate_keys,
)
from coteach3d.core.io.labels.views import Box2D, View
from coteach3d.core.io.limits import MAX_JSON_SCAN_BYTES, MAX_LABEL_BYTES, MAX_SCAN_BYTES
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.scans.load import BlankScanError, infer_format, read_scan
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.io.unread_files import describe_unread_files
from coteach3d.core.runtime.memory import hold_memory, require_memory
from coteach3d.core.schemas.choices import LabelFormat

DATASET_REMEDY = f"{DATASET_FILE} accepts `unit`, `up`, `pose`, `yaw_is_facing` and `rename`."
CROPPED_SCAN_WARNING = "the labels cover only the camera frustum, so points outside it are dropped"
BLANK_SCAN_WARNING = "the scan has no finite points and no boxes, and is skipped"
MAX_VOTING_SCANS = 7
MAX_VOTING_POINTS = 2_000_000  # no further scan votes after this many points
# The peak memory of a parsed point, while its scan is cropped, transformed or measured.
PROCESSED_POINT_BYTES = 144
DEFAULT_DATASET_OPTIONS = DatasetOptions()

type LoadedEntry = tuple[LabelledScan, DeclaredFrame]


@contextmanager
def open_dataset(path: Path) -> Iterator[list[ArchiveMember]]:
    """Yield the files of the directory or zip archive at `path`."""
    if path.is_dir():
        yield list_directory_members(path)
    else:
        with path.open("rb") as stream, open_zip_members(stream, str(path)) as members:
            yield members


def _rename_classes[BoxType: (Box, Box2D)](
    boxes: Sequence[BoxType], renames: Mapping[str, str]
) -> list[BoxType]:
    """Relabel `boxes` by `renames`, which maps a class key to its new name."""
    return [
        box.model_copy(update={"label": new_name})
        if (new_name := renames.get(get_class_key(box.label)))
        else box
        for box in boxes
    ]


class DatasetReader:
    """An iterable over the readable scans of a dataset. Errors are collected in `problems`."""

    def __init__(
        self,
        members: Sequence[ArchiveMember],
        options: DatasetOptions = DEFAULT_DATASET_OPTIONS,
        with_colour: bool = False,
        with_views: bool = False,
        colour_is_optional: bool = False,
        is_stored: bool = False,
    ) -> None:
        """Index `members`. If `with_views` is set, read camera views instead of 3D boxes.

        If `colour_is_optional` is set, a scan with unreadable colours is read without them.
        If `is_stored` is set, the dataset was accepted once, so what is ambiguous is no problem:
        the last of two files with one path is read, as is the last value of a repeated JSON key,
        and an ambiguous frame takes the defaults.
        """
        members, duplicate_problems = remove_duplicate_paths(normalise_paths(members))
        unread_warnings = describe_unread_files(members)
        members = [member for member in members if not member.is_link]
        index = build_index(members, options.split, with_views, is_stored)
        self.problems = index.problems if is_stored else duplicate_problems + index.problems
        self._json_files_to_check = {
            str(member.path): member
            for member in members
            if infer_format(member.path.name) == "json" and not is_stored
        }
        self._options = options
        self._is_stored = is_stored
        self._with_colour = with_colour
        self._colour_is_optional = colour_is_optional
        self._entries = index.entries
        self._pending_warnings = unread_warnings + index.warnings
        self._has_crop_warning = False
        self._has_voted = False
        # The unit and up axis of most scans, if the dataset has several that are not ambiguous.
        self._common_frame: Frame | None = None
        self._preloaded_entries: dict[int, LoadedEntry] = {}  # by entry index
        self._metadata_by_directory: dict[PurePosixPath, DatasetFile] = {}
        for member in members:
            if member.path.name.lower() == DATASET_FILE:
                with collect_problems(self.problems):
                    data = member.read(MAX_LABEL_BYTES)
                    self._check_json_keys(str(member.path))
                    metadata = parse_json(DatasetFile, data, str(member.path), DATASET_REMEDY)
                    self._metadata_by_directory[member.path.parent] = metadata
        if not self._entries and (unread_warnings or not self.problems):
            cause = "; ".join(["the dataset contains no scans", *unread_warnings])
            self.problems.insert(0, BadInputError(cause, remedy=paired.LAYOUT_REMEDY))

    def _check_json_keys(self, file_name: str) -> None:
        if file := self._json_files_to_check.get(file_name):
            reject_duplicate_keys(file.read(MAX_JSON_SCAN_BYTES), file_name)

    def pop_warnings(self) -> list[str]:
        """Return the dataset's warnings that no scan has carried yet."""
        warnings = self._pending_warnings
        self._pending_warnings = []
        return warnings

    def _crop_to_labelled_region(self, scan: Scan, planes: ndarray) -> Scan:
        """Keep the points of `scan` on the non-negative side of all `planes` [P, 4].

        Unlabelled objects would be trained as background, or evaluated as false positives.
        """
        inside_mask = (scan.xyz @ planes[:, :3].T + planes[:, 3] >= 0).all(1)
        if inside_mask.all() or not inside_mask.any():
            return scan
        if not self._has_crop_warning:
            self._has_crop_warning = True
            self._pending_warnings.append(CROPPED_SCAN_WARNING)
        return scan.select_points(inside_mask)

    def _merge_metadata(self, scan_path: PurePosixPath) -> DatasetFile:
        """Merge each `dataset.json` above `scan_path`. The nearest takes precedence."""
        metadata = DatasetFile()
        for directory in reversed(scan_path.parents):
            if child := self._metadata_by_directory.get(directory):
                metadata = metadata.merge_child(child)
        return metadata

    def _read_scan(self, file: ArchiveMember, options: DatasetOptions) -> Scan:
        data = file.read(MAX_SCAN_BYTES)
        format_name = infer_format(file.path.name)
        try:
            return read_scan(data, format_name, str(file.path), options, self._with_colour)
        except ProblemError:
            if not self._colour_is_optional:
                raise
        return read_scan(data, format_name, str(file.path), options, False)

    def _load_entry(self, entry: DatasetEntry) -> LoadedEntry | None:
        """Read `entry`, except for its frame. Return None for a blank scan with no boxes.

        Option precedence: its label file, `dataset.json`, the caller, its scan, its layout.
        """
        path = entry.scan_file.path
        metadata = self._merge_metadata(path)
        labels = entry.load_labels()
        self._check_json_keys(entry.name)
        options = self._options.apply_overrides(metadata).apply_overrides(labels.options)
        try:
            scan = self._read_scan(entry.scan_file, options)
        except BlankScanError:
            if labels.boxes or any(view.boxes for view in labels.views):
                raise
            return None
        require_memory(PROCESSED_POINT_BYTES * len(scan.xyz))
        scan = replace(scan, unit=scan.unit or labels.unit, up=scan.up or labels.up)
        if (transform := labels.boxes_from_scan) is not None:
            scan = replace(scan, xyz=scan.xyz @ transform[:3, :3].T + transform[:3, 3])
        if labels.labelled_region_planes is not None:
            scan = self._crop_to_labelled_region(scan, labels.labelled_region_planes)
        renames = {
            get_class_key(old_name): new_name for old_name, new_name in metadata.rename.items()
        }
        boxes = _rename_classes(labels.boxes, renames)
        views = [
            replace(view, boxes=view.boxes and _rename_classes(view.boxes, renames))
            for view in labels.views
        ]
        yaw_is_facing = (
            labels.yaw_is_facing if metadata.yaw_is_facing is None else metadata.yaw_is_facing
        )
        sample = LabelledScan(
            entry.name, scan, boxes, Frame(), yaw_is_facing, labels.format, views=views
        )
        return sample, get_declared_frame(scan, options)

    def _generate_votes(
        self, current_index: int, current_entry: LoadedEntry
    ) -> Iterator[FrameEstimate]:
        """Estimate the frames of up to MAX_VOTING_SCANS scans, spread over the dataset.

        A scan after `current_index` is kept for its turn, unless it is large.
        """
        point_count = 0
        entry_count = len(self._entries)
        for index in range(0, entry_count, -(-entry_count // MAX_VOTING_SCANS)):
            if point_count >= MAX_VOTING_POINTS:
                return
            with suppress(ProblemError):  # reading the entry in its turn reports it
                entry = self._entries[index]
                loaded_entry = current_entry if index == current_index else self._load_entry(entry)
                if not loaded_entry:
                    continue
                sample, declared_frame = loaded_entry
                point_count += len(sample.scan.xyz)
                if index > current_index and len(sample.scan.xyz) <= MAX_VOTING_POINTS:
                    self._preloaded_entries[index] = loaded_entry
                yield estimate_frame(sample.scan.sampled_xyz, declared_frame)

    def _get_common_frame(self, current_index: int, current_entry: LoadedEntry) -> Frame | None:
        if not self._has_voted and len(self._entries) > 1:
            with hold_memory(current_entry[0].scan.xyz.nbytes):
                votes = [*self._generate_votes(current_index, current_entry)]
            self._common_frame = vote_on_frame(votes)
            self._has_voted = True
        return self._common_frame

    def _read_entry(self, index: int) -> Iterator[LabelledScan]:
        """Yield the scan at `index`, unless it is blank. An ambiguous one has the common frame."""
        entry = self._entries[index]
        if not (
            loaded_entry := self._preloaded_entries.pop(index, None) or self._load_entry(entry)
        ):
            self._pending_warnings.append(f"{entry.scan_file.path}: {BLANK_SCAN_WARNING}")
            return
        sample, declared_frame = loaded_entry
        common_frame = (
            None if declared_frame.is_complete else self._get_common_frame(index, loaded_entry)
        )
        estimate = estimate_frame(sample.scan.sampled_xyz, declared_frame, common_frame or Frame())
        if estimate.error and not (common_frame or self._is_stored):
            estimate.error.file = str(entry.scan_file.path)
            raise estimate.error
        yield replace(
            sample,
            frame=estimate.frame,
            frame_warnings=estimate.warnings,
            warnings=self.pop_warnings(),
        )

    def __iter__(self) -> Iterator[LabelledScan]:
        for index in range(len(self._entries)):
            with collect_problems(self.problems):
                yield from self._read_entry(index)

    def iter_strict(
        self, on_entry: Callable[[int, int], None] | None = None
    ) -> Iterator[LabelledScan]:
        """Iterate over the scans, raising the first problem instead of collecting it.

        `on_entry` is called before each scan is read, with its index and the scan count.
        """
        if self.problems:
            raise self.problems[0]
        for index in range(len(self._entries)):
            if on_entry:
                on_entry(index, len(self._entries))
            yield from self._read_entry(index)

    def load_views(self) -> dict[str, Sequence[View]]:
        """Return the views of each readable label file, by scan name, without parsing a scan."""
        views_by_name = {}
        for entry in self._entries:
            with suppress(ProblemError):
                views_by_name[entry.name] = entry.load_labels().views
        return views_by_name


def read_dataset(
    members: Sequence[ArchiveMember],
    options: DatasetOptions = DEFAULT_DATASET_OPTIONS,
    with_colour: bool = False,
    with_views: bool = False,
    is_stored: bool = False,
) -> Iterator[LabelledScan]:
    """Yield the scans of `members` lazily. Raise ProblemError at the first problem."""
    yield from DatasetReader(
        members, options, with_colour, with_views, is_stored=is_stored
    ).iter_strict()


def write_dataset(
    output_path: Path, scans: Iterable[LabelledScan], format: LabelFormat = "coteach3d"
) -> Path:
    """Write `scans` in the layout `format` to `output_path`: a .zip path, or else a directory."""
    return write_files(output_path, generate_dataset_files(scans, format))
