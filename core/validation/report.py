"""Inspection reports: the statistics, problems and previews of a scan or a dataset."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel, Field, computed_field

from coteach3d.core.data.statistics import MAX_LISTED_ENTRIES, ClassStatistics, DatasetStatistics
from coteach3d.core.errors import BadInputError, ProblemError
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets.index import collect_problems
from coteach3d.core.io.datasets.reader import DatasetReader, open_dataset
from coteach3d.core.io.frames import get_read_warnings, resolve_frame
from coteach3d.core.io.options import DatasetOptions, ScanOptions
from coteach3d.core.io.scans.load import NO_POINTS_MESSAGE, infer_format, load_scan
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.schemas import inspection
from coteach3d.core.schemas.base import SERVER_CONFIG
from coteach3d.core.schemas.choices import Unit, UpAxis
from coteach3d.core.schemas.frames import ESTIMATED_FIELD, FrameField, ResponsePose
from coteach3d.core.schemas.inspection import ClassSummary, CountStatistics, InputProblem
from coteach3d.core.validation.sibling_files import list_labelled_scan_members
from coteach3d.core.validation.views import check_calibration
from coteach3d.core.visualization.preview import Preview, build_preview

MAX_LISTED_PROBLEMS = 200
MAX_LISTED_FILES = 1000
MAX_PREVIEWS = 4
ONLY_VIEWS_WARNING = "no label file has a 3D box; to train on the `views`, set supervision=2d"


class FileSummary(BaseModel):
    name: str
    points: int
    min: list[float]
    max: list[float]
    unit: Unit
    up: UpAxis
    pose: ResponsePose = None
    estimated: list[FrameField] = ESTIMATED_FIELD
    boxes: int


class InspectionReport(inspection.InspectionReport):
    model_config = SERVER_CONFIG

    files: list[FileSummary] = Field([])
    previews: list[Preview] = Field([])

    @computed_field
    def ok(self) -> bool:
        return not self.problems

    def add_problems(self, errors: Iterable[ProblemError]) -> None:
        """List the distinct `errors` up to MAX_LISTED_PROBLEMS, and count the rest in a warning."""
        unlisted_count = 0
        listed_keys = {repr(problem) for problem in self.problems}
        for error in errors:
            problem = InputProblem.from_error(error)
            if (key := repr(problem)) in listed_keys:
                continue
            if len(self.problems) < MAX_LISTED_PROBLEMS:
                listed_keys.add(key)
                self.problems.append(problem)
            else:
                unlisted_count += 1
        if unlisted_count:
            self.warnings.append(f"{unlisted_count:,} more problems are not listed")

    def add_scan(self, sample: LabelledScan) -> None:
        xyz = sample.scan.xyz
        min_corner = [float(np.min(coordinates)) for coordinates in xyz.T]
        max_corner = [float(np.max(coordinates)) for coordinates in xyz.T]
        self.scans += 1
        self.points += len(xyz)
        self.min = np.minimum(min_corner, self.min or min_corner).tolist()
        self.max = np.maximum(max_corner, self.max or max_corner).tolist()
        if len(self.files) < MAX_LISTED_FILES:
            summary = FileSummary(
                name=sample.name,
                points=len(xyz),
                min=min_corner,
                max=max_corner,
                unit=sample.frame.unit,
                up=sample.frame.up,
                pose=sample.frame.pose,
                estimated=sample.frame.estimated,
                boxes=len(sample.boxes),
            )
            self.files.append(summary)


def _summarize_class(statistics: ClassStatistics, is_requested: bool) -> ClassSummary:
    point_counts = statistics.point_counts + [0] * len(statistics.empty_box_files)
    points_per_box = None
    if point_counts:
        points_per_box = CountStatistics(
            min=min(point_counts), median=float(np.median(point_counts)), max=max(point_counts)
        )
    box_sizes = statistics.box_sizes
    return ClassSummary(
        name=statistics.name,
        requested=is_requested,
        boxes=statistics.box_count,
        scans=statistics.scan_count,
        empty_boxes=len(statistics.empty_box_files),
        mean_size=np.mean(box_sizes, axis=0).round(4).tolist() if box_sizes else None,
        points_per_box=points_per_box,
    )


def _inspect_points(path: Path, options: ScanOptions) -> InspectionReport:
    """Report on the scan at `path`, without its labels."""
    report = InspectionReport(format=options.format or infer_format(path.name))
    try:
        scan = load_scan(path, options, with_colour=True)
        frame, frame_warnings = resolve_frame(scan, options)
    except ProblemError as error:
        if error.cause == NO_POINTS_MESSAGE:
            report.warnings.append(NO_POINTS_MESSAGE)
        else:
            report.add_problems([error])
        return report
    sample = LabelledScan(path.name, scan, [], frame)
    report.add_scan(sample)
    report.warnings = get_read_warnings(scan, sample.frame)
    report.warnings += [warning.message for warning in frame_warnings]
    report.previews = [build_preview(sample)]
    return report


def inspect_scan(path: Path, options: ScanOptions) -> InspectionReport:
    """Report on the scan at `path`, with the boxes or the problems of a label file beside it."""
    members = list_labelled_scan_members(path, options.format)
    if not members:
        return _inspect_points(path, options)
    dataset_options = DatasetOptions().apply_overrides(options)
    dataset_report = inspect_dataset(members, dataset_options, [], require_boxes=False)
    if dataset_report.scans:
        return dataset_report
    report = _inspect_points(path, options)
    report.add_problems(
        problem.to_error()
        for problem in dataset_report.problems
        if problem.cause != NO_POINTS_MESSAGE
    )
    return report


def _report_missing_boxes(
    report: InspectionReport, members: Sequence[ArchiveMember], options: DatasetOptions
) -> None:
    """Add to `report` that `members` have no 3D box: a problem, unless a scan has 2D views."""
    if DatasetReader(members, options, with_views=True).load_views():
        report.warnings.append(ONLY_VIEWS_WARNING)
    else:
        remedy = "Label the objects in the scans, and save or export the labels again."
        report.add_problems([BadInputError("no label file contains a box", remedy=remedy)])


def inspect_dataset(
    members: Sequence[ArchiveMember],
    options: DatasetOptions,
    class_names: Sequence[str],
    for_training: bool = True,
    with_views: bool = False,
    on_scan: Callable[[LabelledScan], None] | None = None,
    require_boxes: bool = True,
) -> InspectionReport:
    """Report on the dataset in `members`, collecting every problem instead of raising it.

    Validate the classes in `class_names`, or every class if it is empty. `on_scan` is called
    with each readable scan, in place of the calibration check, and its errors are collected too.
    With `require_boxes`, a dataset that has neither 3D boxes nor views is a problem.
    """
    # Only the previews use colour: a job does not read it, so it must not cause a problem.
    reader = DatasetReader(
        members, options, with_colour=True, with_views=with_views, colour_is_optional=True
    )
    statistics = DatasetStatistics(class_names, for_training)
    report = InspectionReport()
    format_counts: Counter[str] = Counter()
    ranked_previews: list[tuple[int, Preview]] = []
    for sample in reader:
        point_counts = statistics.add_scan(sample)
        with collect_problems(reader.problems):
            if on_scan:
                on_scan(sample)
            elif with_views:
                check_calibration(sample)
        report.add_scan(sample)
        format_counts[sample.format] += 1
        # Preview scans with an empty box first, then scans with any box.
        rank = 0 if (point_counts == 0).any() else 1 if len(point_counts) else 2
        if len(ranked_previews) < MAX_PREVIEWS or rank < ranked_previews[-1][0]:
            ranked_previews.append((rank, build_preview(sample)))
            ranked_previews.sort(key=lambda ranked_preview: ranked_preview[0])
            del ranked_previews[MAX_PREVIEWS:]
    report.format = format_counts.most_common(1)[0][0] if format_counts else None
    report.classes = [
        _summarize_class(class_statistics, class_key in statistics.requested_class_keys)
        for class_key, class_statistics in statistics.classes.items()
    ]
    report.previews = [preview for _, preview in ranked_previews]
    report.warnings = statistics.get_warnings() + reader.pop_warnings()[:MAX_LISTED_ENTRIES]
    report.add_problems([*statistics.find_problems(), *reader.problems])
    if require_boxes and not (with_views or report.classes or report.problems):
        _report_missing_boxes(report, members, options)
    return report


def inspect_path(
    path: Path, options: DatasetOptions, class_names: Sequence[str]
) -> InspectionReport:
    """Report on the dataset directory or zip at `path`."""
    try:
        with open_dataset(path) as members:
            return inspect_dataset(members, options, class_names)
    except ProblemError as error:
        return InspectionReport(problems=[InputProblem.from_error(error)])
