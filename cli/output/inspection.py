"""Terminal output of a dataset report, for `inspect` and for --dry-run."""

from collections.abc import Sequence

from coteach3d.cli.errors import format_error, print_stderr
from coteach3d.cli.output.frames import describe_frames
from coteach3d.cli.output.tables import format_numbers, print_stdout, print_table, print_warnings
from coteach3d.client.responses import DatasetReport
from coteach3d.core.schemas.inspection import ClassSummary


def _print_totals(report: DatasetReport) -> None:
    frame_descriptions = describe_frames(report.files)
    scan_text = f" in {report.scans:,} scans" if report.scans > 1 else ""
    if len(frame_descriptions) == 1:
        ((description, _),) = frame_descriptions
        print_stdout(f"{report.points:,} points{scan_text} ({report.format}; {description})")
    elif report.scans:
        print_stdout(f"{report.points:,} points{scan_text} ({report.format})")
        for description, scan_count in frame_descriptions:
            print_stdout(f"  {scan_count:,} scan{'s' * (scan_count != 1)} ({description})")
    if report.min and report.max:
        min_text = format_numbers(report.min, ", ", digits=3)
        max_text = format_numbers(report.max, ", ", digits=3)
        extent = [upper - lower for lower, upper in zip(report.min, report.max, strict=True)]
        print_stdout(f"from ({min_text}) to ({max_text})")
        print_stdout(f"extent {format_numbers(extent, ' x ', digits=3)}")


def _format_points_per_box(summary: ClassSummary) -> str | None:
    if (point_counts := summary.points_per_box) is None:
        return None
    return f"{point_counts['median']:,.0f} ({point_counts['min']:,} to {point_counts['max']:,})"


def _print_class_table(summaries: Sequence[ClassSummary]) -> None:
    print_table(
        ["Class", "Requested", ">Boxes", ">Scans", ">Empty", "Points per box", "Mean size, m"],
        (
            [
                summary.name,
                "yes" if summary.requested else None,
                *(f"{count:,}" for count in (summary.boxes, summary.scans, summary.empty_boxes)),
                _format_points_per_box(summary),
                format_numbers(summary.mean_size or (), " x "),
            ]
            for summary in summaries
        ),
    )


def print_dataset_report(report: DatasetReport) -> None:
    """Print the statistics to standard output, and the warnings and problems to standard error."""
    _print_totals(report)
    if report.classes:
        _print_class_table(report.classes)
    print_warnings(report.warnings)
    for problem in report.problems:
        print_stderr(format_error(problem.to_error()))
