"""Detection over files and directories, with printed results, pictures and label export."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, get_args

from rich.progress import MofNCompleteColumn

from coteach3d.cli.errors import escape_nonprintable, format_error, print_stderr
from coteach3d.cli.output import tables
from coteach3d.cli.output.frames import describe_frame
from coteach3d.client import Detection
from coteach3d.client.progress import create_progress_bar
from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.archives import list_directory_members
from coteach3d.core.io.datasets.label_arrays import is_label_array
from coteach3d.core.io.scans.format_options import find_inapplicable_options
from coteach3d.core.io.unread_files import describe_unread_files, format_file_names
from coteach3d.core.schemas.choices import LabelFormat, ScanFormat

if TYPE_CHECKING:
    from coteach3d.core.io.types import LabelledScan

DetectFunction = Callable[..., Detection]  # takes a path, and the options of /detect

# In a directory, these are usually label files, images and text rather than scans.
AMBIGUOUS_EXTENSIONS = {"json", "png", "txt"}


@dataclass(frozen=True, slots=True)
class ScanFile:
    path: Path
    output_name: PurePosixPath  # relative to --picture and --labels


def load_local_detector(model_path: Path) -> DetectFunction:
    """Load `model_path` in this process, behind the interface of `Client.detect`."""
    from coteach3d.core.local import Detector
    from coteach3d.core.ops.devices import retain_freed_memory

    retain_freed_memory()
    detector = Detector(model_path)
    return lambda path, **options: Detection(
        version=None, **detector.detect(path, **options).model_dump(mode="json")
    )


def _list_directory_scans(directory: Path, options: dict[str, Any]) -> list[ScanFile]:
    # The service rejects USDZ, naming the formats to export instead.
    accepted_formats = {*get_args(ScanFormat), "usdz"} - AMBIGUOUS_EXTENSIONS
    if requested_format := options.get("format") or ("intrinsics" in options and "png"):
        accepted_formats = {requested_format.lower().removeprefix(".")}
    members = list_directory_members(directory)
    candidate_paths = [
        member.path
        for member in members
        if not member.is_link and member.path.suffix[1:].lower() in accepted_formats
    ]
    warnings = describe_unread_files(members)
    if label_names := [str(path) for path in candidate_paths if is_label_array(path)]:
        warnings.append(f"label arrays are not read as scans: {format_file_names(label_names)}")
    tables.print_warnings(f"{directory}: {warning}" for warning in warnings)
    relative_paths = [path for path in candidate_paths if not is_label_array(path)]
    if not relative_paths:
        raise BadInputError(
            f"the directory has no file in these formats: {', '.join(sorted(accepted_formats))}",
            file=str(directory),
            remedy="Set --format for scans in another format.",
        )
    return [ScanFile(directory / path, path) for path in relative_paths]


def _find_scan_files(input_paths: Sequence[Path], options: dict[str, Any]) -> Iterator[ScanFile]:
    for path in input_paths:
        if path.is_dir():
            yield from _list_directory_scans(path, options)
        elif path.exists():
            yield ScanFile(path, PurePosixPath(path.name))
        else:
            raise BadInputError("there is no such file or directory", file=str(path))


def _require_distinct_names(scan_files: Sequence[ScanFile]) -> None:
    files_by_stem: dict[str, ScanFile] = {}
    for scan_file in scan_files:
        stem = str(scan_file.output_name.with_suffix("")).casefold()
        first_file = files_by_stem.setdefault(stem, scan_file)
        if first_file is not scan_file:
            raise BadInputError(
                f"the output file would have the same name as that of {first_file.path}",
                file=str(scan_file.path),
                remedy="Rename one scan, or pass their common directory, with --format if needed.",
            )


class DetectCommand:
    """One run of `coteach3d detect` over `input_paths`. `options` are those of /detect."""

    def __init__(
        self,
        input_paths: Sequence[Path],
        options: dict[str, Any],
        as_json: bool,
        image_path: Path | None,
    ) -> None:
        self._scan_files = list(_find_scan_files(input_paths, options))
        self._options = options
        self._as_json = as_json
        self._image_path = image_path
        self._is_single_file = len(input_paths) == 1 and not input_paths[0].is_dir()
        self._summary_rows: list[tuple[Path, int | str, str, str]] = []
        self.failure_count = 0
        if image_path and self._is_single_file != (image_path.suffix.lower() == ".png"):
            expected = "a .png for one scan" if self._is_single_file else "a directory for several"
            raise BadInputError(f"--picture is {image_path}; expected {expected}")
        if image_path and any(
            self._get_image_path(scan_file).resolve() == scan_file.path.resolve()
            for scan_file in self._scan_files
        ):
            raise BadInputError(
                f"--picture {image_path} would replace a scan",
                remedy="Set --picture to another path.",
            )

    def _get_image_path(self, scan_file: ScanFile) -> Path:
        assert self._image_path
        if self._is_single_file:
            return self._image_path
        return self._image_path / f"{scan_file.output_name.with_suffix('')}-boxes.png"

    def _get_file_options(self, scan_file: ScanFile) -> dict[str, Any]:
        """Return the options without those for other formats, if there are several scans."""
        if self._is_single_file:
            return self._options
        format_name = (self._options.get("format") or scan_file.path.suffix).lower().lstrip(".")
        excluded_names = find_inapplicable_options(self._options, format_name)
        return {name: value for name, value in self._options.items() if name not in excluded_names}

    def _print_warnings(self, scan_file: ScanFile, warnings: Sequence[str]) -> None:
        tables.print_warnings(
            warning if self._is_single_file else f"{scan_file.path}: {warning}"
            for warning in warnings
        )

    def _report_detection(self, scan_file: ScanFile, detection: Detection) -> None:
        self._print_warnings(scan_file, detection.warnings)
        if self._as_json:
            file_field = {} if self._is_single_file else {"file": str(scan_file.path)}
            tables.print_json(file_field | detection.as_json())
        elif self._is_single_file:
            tables.print_boxes(detection)
            is_explained_by_warning = detection.warnings and not detection.boxes
            if self._options.get("min_score") is None and not is_explained_by_warning:
                print_stderr("For boxes with lower scores, add --min-score 0.3.")
        else:
            box_counts = Counter(box.label for box in detection.boxes).most_common()
            summary = (
                ", ".join(f"{box_count} {label}" for label, box_count in box_counts) or "nothing"
            )
            frame_text = describe_frame(detection.as_json())
            self._summary_rows.append(
                (scan_file.path, detection.version or "file", frame_text, summary)
            )

    def _generate_detections(
        self, detect_scan: DetectFunction
    ) -> Iterator[tuple[ScanFile, Detection]]:
        """Detect and report each scan. With several scans, report an invalid one and continue."""
        show_progress = not (self._is_single_file or self._as_json)
        with create_progress_bar(show_progress, MofNCompleteColumn()) as progress:
            for scan_file in progress.track(self._scan_files, description="Detecting"):
                try:
                    detection = detect_scan(scan_file.path, **self._get_file_options(scan_file))
                except (BadInputError, TooLargeError, OSError) as error:
                    # An error without a file is about an option, so every scan would fail.
                    if self._is_single_file or getattr(error, "file", "") is None:
                        raise
                    if not isinstance(error, OSError):
                        error.file = str(scan_file.path)
                    print_stderr(format_error(error))
                    self.failure_count += 1
                else:
                    self._report_detection(scan_file, detection)
                    yield scan_file, detection

    def _generate_labelled_scans(self, detect_scan: DetectFunction) -> Iterator["LabelledScan"]:
        """Yield each scan with its detected boxes as labels, saving its picture if requested."""
        from coteach3d.core.geometry.frames import Frame
        from coteach3d.core.io.labels.schema import ScoredBox
        from coteach3d.core.io.options import ScanOptions
        from coteach3d.core.io.scans.load import BlankScanError, load_scan
        from coteach3d.core.io.types import LabelledScan

        for scan_file, detection in self._generate_detections(detect_scan):
            options = ScanOptions.model_validate(self._get_file_options(scan_file))
            try:
                scan = load_scan(scan_file.path, options, with_colour=True)
            except BlankScanError:
                self._print_warnings(scan_file, ["a blank scan gets no picture and no label file"])
                continue
            frame_options = ScanOptions.model_validate(detection.as_json())
            frame = Frame(frame_options.unit or "m", frame_options.up or "z", frame_options.pose)
            boxes = [ScoredBox(**box.as_json()) for box in detection.boxes]
            label_file_name = str(scan_file.output_name.with_suffix(".json"))
            sample = LabelledScan(label_file_name, scan, boxes, frame)
            if self._image_path:
                title = escape_nonprintable(scan_file.output_name)
                _save_preview_image(replace(sample, name=title), self._get_image_path(scan_file))
            yield sample

    def _write_outputs(
        self, detect_scan: DetectFunction, labels_path: Path | None, label_format: LabelFormat
    ) -> bool:
        """Write the pictures and labels. Return False if every scan is invalid or blank."""
        samples = self._generate_labelled_scans(detect_scan)
        if (first_sample := next(samples, None)) is None:
            return False
        if labels_path:
            from coteach3d.core.io.datasets.reader import write_dataset

            write_dataset(labels_path, chain([first_sample], samples), label_format)
        else:
            for _ in samples:
                pass
        return True

    def process_scans(
        self, detect_scan: DetectFunction, labels_path: Path | None, label_format: LabelFormat
    ) -> None:
        """Call `detect_scan` on every scan, and write a dataset to `labels_path` if it is set."""
        if labels_path or self._image_path:
            _require_distinct_names(self._scan_files)
            has_output = self._write_outputs(detect_scan, labels_path, label_format)
        else:
            has_output = False
            for _ in self._generate_detections(detect_scan):
                pass
        if self._summary_rows:
            tables.print_table(["Scan", ">Version", "Frame", "Found"], self._summary_rows)
        if has_output:
            for output_path in filter(None, (self._image_path, labels_path)):
                print_stderr(f"Wrote {output_path}")


def _save_preview_image(sample: "LabelledScan", output_path: Path) -> None:
    from coteach3d.core.visualization.plot import render_previews
    from coteach3d.core.visualization.preview import build_preview

    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_bytes(render_previews([build_preview(sample)]))
