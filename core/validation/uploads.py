"""The checks of an uploaded dataset: a bounded one for a submission, a full one for a dry run.

Both have no side effects, take picklable arguments and declare their memory, so a server can run
them in a child process. This module must not import torch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from coteach3d.core.data.scene_builder import SceneBuilder
from coteach3d.core.errors import BadInputError, TooLargeError
from coteach3d.core.io.archives import MEMBER_BYTES, ArchiveMember, open_zip_members
from coteach3d.core.io.datasets.reader import DatasetReader
from coteach3d.core.io.limits import JSON_EXPANSION, MAX_LABEL_BYTES
from coteach3d.core.io.options import DatasetOptions
from coteach3d.core.io.types import LabelledScan
from coteach3d.core.preprocessing.clouds import PreprocessingConfig
from coteach3d.core.runtime.memory import (
    MAX_IN_PROCESS_BYTES,
    hold_memory,
    require_memory,
    require_text_memory,
)
from coteach3d.core.validation import work_limits
from coteach3d.core.validation.report import InspectionReport, inspect_dataset
from coteach3d.core.validation.views import ViewChecker

VALIDATION_DATASET_PREFIX = "in the validation dataset, "
# A larger archive is checked outside the serving process, whatever memory it needs.
MAX_IN_PROCESS_FILES = 200
MAX_IN_PROCESS_EXPANDED_BYTES = 16 << 20
DOCUMENT_SUFFIXES = (".json", ".xml", ".pkl")  # parsed into Python objects


@dataclass(frozen=True, slots=True)
class DatasetRequirements:
    """How a job reads a dataset, and what it needs the dataset to contain."""

    options: DatasetOptions
    class_names: Sequence[str]
    for_training: bool
    preprocessing: PreprocessingConfig | None = None  # None if the model is unknown
    warn_about_small_classes: bool = False
    with_views: bool = False  # 2D supervision
    use_provided_boxes: bool = False  # whether the views' 2D boxes are trained on


class CheckResult(NamedTuple):
    scene_count: int  # 0 with 2D supervision, whose scenes depend on the generated labels
    warnings: list[str]


class Inspection(NamedTuple):
    report: InspectionReport
    result: CheckResult
    preview_png: bytes | None


@contextmanager
def prefix_validation_errors() -> Iterator[None]:
    """Attribute the block's input errors to the validation dataset."""
    try:
        yield
    except (BadInputError, TooLargeError) as error:
        error.cause = VALIDATION_DATASET_PREFIX + error.cause
        raise


def prefix_validation_warnings(warnings: Sequence[str]) -> list[str]:
    return [f"validation: {warning}" for warning in warnings]


class _ScanChecker:
    """Applies a job's checks to each scan, and then to the whole dataset."""

    def __init__(self, requirements: DatasetRequirements) -> None:
        self._scene_count = 0
        self._checker: ViewChecker | SceneBuilder | None = None
        if requirements.with_views:
            self._checker = ViewChecker(requirements.class_names, requirements.use_provided_boxes)
        elif requirements.preprocessing:
            self._checker = SceneBuilder(
                requirements.class_names,
                requirements.preprocessing,
                requirements.for_training,
                requirements.warn_about_small_classes,
            )

    def add_scan(self, sample: LabelledScan) -> None:
        if isinstance(self._checker, SceneBuilder):
            self._scene_count += sum(1 for _ in self._checker.build_scenes([sample]))
        elif self._checker:
            self._checker.add_scan(sample)

    def check_dataset(self) -> CheckResult | None:
        """Raise the first error that only the whole dataset shows. None if nothing was checked."""
        if self._checker is None:
            return None
        return CheckResult(self._scene_count, self._checker.check_dataset())


def _declare_read(member: ArchiveMember, byte_count: int) -> None:
    suffix = member.path.suffix.lower()
    require_memory(2 * byte_count)  # decompression copies the content once
    if suffix in DOCUMENT_SUFFIXES:
        require_text_memory(byte_count, JSON_EXPANSION)
    elif suffix == ".txt":  # a larger file is a scan, whose reader declares its own memory
        require_text_memory(min(byte_count, MAX_LABEL_BYTES), JSON_EXPANSION)


@contextmanager
def open_declared_members(content: BinaryIO, name: str) -> Iterator[list[ArchiveMember]]:
    """Yield the files of the zip `content`, and declare the memory of the index and each read."""
    with open_zip_members(content, name) as members, hold_memory(MEMBER_BYTES * len(members)):
        expanded_bytes = sum(member.size for member in members)
        if len(members) > MAX_IN_PROCESS_FILES or expanded_bytes > MAX_IN_PROCESS_EXPANDED_BYTES:
            require_memory(MAX_IN_PROCESS_BYTES + 1)
        yield [member.add_read_hook(_declare_read) for member in members]


def check_upload(
    content: BinaryIO, name: str, requirements: DatasetRequirements
) -> CheckResult | None:
    """Raise the first error in the zip `content`, whose errors report `name`.

    Return None if the check stopped at a work limit, so that the job must complete it.
    """
    checker = _ScanChecker(requirements)
    try:
        with open_declared_members(content, name) as members:
            meter = work_limits.WorkMeter(work_limits.select_limits(members))

            def count_read(_: ArchiveMember, byte_count: int) -> None:
                meter.count_read(byte_count)

            reader = DatasetReader(
                [member.add_read_hook(count_read) for member in members],
                requirements.options,
                with_views=requirements.with_views,
            )
            for sample in reader.iter_strict(meter.count_entry):
                meter.count_scan(sample)
                checker.add_scan(sample)
    except work_limits.WorkLimitReached:
        return None
    return checker.check_dataset()


def inspect_upload(
    content: BinaryIO, name: str, requirements: DatasetRequirements, with_image: bool
) -> Inspection:
    """Report every problem in the zip `content`, with no work limit."""
    checker = _ScanChecker(requirements)
    report = InspectionReport()
    result = None
    try:
        with open_declared_members(content, name) as members:
            report = inspect_dataset(
                members,
                requirements.options,
                [] if requirements.with_views else requirements.class_names,
                requirements.for_training,
                requirements.with_views,
                checker.add_scan,
            )
        result = None if report.problems else checker.check_dataset()
    except (BadInputError, TooLargeError) as error:
        report.add_problems([error])
    png_bytes = None
    if with_image and report.previews:
        from coteach3d.core.visualization.plot import render_previews  # slow to import

        png_bytes = render_previews(report.previews)
    return Inspection(report, result or CheckResult(0, report.warnings), png_bytes)
