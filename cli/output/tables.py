"""Terminal output of API responses, as text and tables."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from coteach3d.cli.errors import escape_nonprintable, print_stderr
from coteach3d.cli.ids import DISPLAYED_ID_LENGTH
from coteach3d.cli.output.frames import describe_frame
from coteach3d.client.jobs import Job
from coteach3d.client.progress import has_step_progress
from coteach3d.client.responses import Detection, Models, Version
from coteach3d.core.schemas.evaluation import EvaluationReport, GateReport
from coteach3d.core.schemas.jobs import JobKind, JobStatus
from coteach3d.core.schemas.registry import Activation, StoredDataset

PIPED_OUTPUT_WIDTH = 10_000  # characters, so that no row wraps in a pipe
MAX_LISTED_CLASSES = 3


def print_json(document: Any) -> None:
    print(json.dumps(document), flush=True)


def print_stdout(text: object) -> None:
    print(escape_nonprintable(text))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_stderr(f"warning: {warning}")


def _format_cell(value: object) -> str:
    match value:
        case None:
            return ""
        case float():
            return f"{value:.1f}"
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M}"
    return escape_nonprintable(value)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows`. A header's prefix `>` right-aligns its column, and `=` disables wrapping."""
    columns = (
        Column(
            header.lstrip(">="),
            justify="right" if header.startswith(">") else "left",
            no_wrap=header.startswith("="),
            overflow="fold",
        )
        for header in headers
    )
    table = Table(*columns, box=SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*(Text(_format_cell(value)) for value in row))
    console = Console()
    if console.is_terminal:
        return console.print(table)
    render_options = console.options.update_width(PIPED_OUTPUT_WIDTH)
    for line in console.render_lines(table, render_options, pad=False):
        print("".join(segment.text for segment in line).rstrip())


def format_numbers(values: Iterable[float], separator: str = " ", digits: int = 2) -> str:
    return separator.join(f"{value:.{digits}f}" for value in values)


def _abbreviate_class_names(class_names: Sequence[str]) -> str:
    """Join `class_names`. For a long list, return the count and the most recently added names."""
    if len(class_names) <= MAX_LISTED_CLASSES:
        return ", ".join(class_names)
    return f"{len(class_names)}: …, {', '.join(class_names[1 - MAX_LISTED_CLASSES :])}"


def print_boxes(detection: Detection) -> None:
    source = "The model" if detection.version is None else f"Version {detection.version}"
    count_text = f"{len(detection.boxes)} box{'es' * (len(detection.boxes) != 1)}"
    print_stdout(f"{source} finds {count_text} ({describe_frame(detection.as_json())}).")
    if detection.boxes:
        print_table(
            ["Label", ">Score", ">Centre", ">Size", ">Yaw"],
            (
                [box.label, *map(format_numbers, ([box.score], box.center, box.size, [box.yaw]))]
                for box in detection.boxes
            ),
        )
        if detection.pose:
            print_stderr("The boxes are tilted in the scan's axes; --json has their rotations.")


def print_scores(scores: EvaluationReport) -> None:
    rows: list[list[object]] = [
        [class_name, score.boxes, score.ap25, score.ap50, score.precision, score.recall]
        for class_name, score in scores.classes.items()
    ]
    rows.append([f"Mean, on {scores.scans} scans", None, scores.map25, scores.map50])
    print_table(["Class", ">Boxes", ">AP@0.25", ">AP@0.5", ">Precision", ">Recall"], rows)
    if scores.not_scored:
        print_stdout(f"Not scored (no labelled boxes): {', '.join(scores.not_scored)}.")


def print_gate_report(gate: GateReport) -> None:
    rows = []
    for class_name, result in gate.classes.items():
        parent_ap = result.before[max(result.before)].ap25 if result.before else None
        box_count = result.candidate.boxes if result.candidate else None
        candidate_ap = result.candidate.ap25 if result.candidate else None
        verdict = ": ".join(filter(None, (result.outcome, result.reason)))
        rows.append([class_name, box_count, parent_ap, candidate_ap, verdict])
    print_table(["Class", ">Boxes", ">Parent's AP@0.25", ">AP@0.25", "Verdict"], rows)


def _format_job_status(job: Job) -> str:
    return f"{job.status} ({job.phase})" if job.phase else job.status


def print_job_status(job: Job) -> None:
    if job.status != JobStatus.SUCCEEDED:
        step_text = f" at step {job.step} of {job.steps}" if has_step_progress(job) else ""
        cause_text = f" ({job.error or job.reason})" if job.ended else ""
        print_stdout(f"Job {job.id} ({job.kind}): {_format_job_status(job)}{step_text}{cause_text}")
    elif job.kind == JobKind.EVALUATION:
        print_stdout(f"Version {job.version}, in percent:")
        print_scores(job.scores)
    else:
        if gate := job.gate:
            print_gate_report(gate)
        print_stdout(f"Version {job.version} is {job.reason}.")


def _format_job_progress(job: Job) -> str:
    return _format_job_status(job) + (f" {job.progress:.0%}" if has_step_progress(job) else "")


def _format_job_task(job: Job) -> str:
    if job.kind == JobKind.EVALUATION:
        return "evaluate"
    command = "train" if job.kind == JobKind.BASE else "learn" if job.classes else "retire"
    return f"{command} {_abbreviate_class_names(job.classes)}"


def print_jobs(jobs: Sequence[Job]) -> None:
    print_table(
        ["=Job", "Task", "=Status", ">Version", "=Submitted"],
        (
            [
                job.id[:DISPLAYED_ID_LENGTH],
                _format_job_task(job),
                _format_job_progress(job),
                job.version,
                job.created_at,
            ]
            for job in jobs
        ),
    )


def _format_gate_outcome(version: Version) -> str | None:
    return None if (gate := version.gate) is None else "passed" if gate.passed else "failed"


def print_versions(models: Models) -> None:
    states_by_version = {models.rollback_to: "previous", models.active: "active"}
    print_table(
        [">Version", "=State", ">Parent", "Classes", "=Gate", "=Created"],
        (
            [
                version.version,
                states_by_version.get(version.version),
                version.parent,
                _abbreviate_class_names(version.classes),
                _format_gate_outcome(version),
                version.created_at,
            ]
            for version in models.versions
        ),
    )


def print_version(version: Version) -> None:
    parent_text = f", from version {version.parent}" if version.parent else ""
    created_at = _format_cell(version.created_at)
    print_stdout(f"Version {version.version}: {version.kind}{parent_text}, made {created_at}")
    identifiers = {"Job": version.job, "Dataset": version.dataset, "SHA-256": version.sha256}
    for label, value in identifiers.items():
        if value:
            print_stdout(f"{label}: {value}")
    if gate := version.gate:
        print_gate_report(gate)
        print_stdout(f"The gate: {'; '.join(gate.reasons) or 'passed'}.")
    else:
        print_table(["Class", ">Boxes trained on"], version.class_counts.items())


def print_history(activations: Sequence[Activation]) -> None:
    print_table(
        ["=When", ">Version", "Reason"],
        ([activation.at, activation.version, activation.reason] for activation in activations),
    )


def print_datasets(datasets: Sequence[StoredDataset]) -> None:
    print_table(
        ["=SHA-256", ">Size", "Stored"],
        (
            [dataset.sha256[:DISPLAYED_ID_LENGTH], decimal(dataset.size), dataset.created_at]
            for dataset in datasets
        ),
    )
