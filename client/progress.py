"""Progress bars for jobs and uploads, on standard error, in a terminal or a notebook only."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    ProgressColumn,
    TaskProgressColumn,
    TextColumn,
    TransferSpeedColumn,
)

from coteach3d.client.responses import JobResponse
from coteach3d.core.schemas.jobs import JobKind, JobPhase, JobStatus

TITLES_BY_JOB_KIND: dict[str, str] = {
    JobKind.BASE: "Training",
    JobKind.INCREMENTAL: "Learning",
    JobKind.EVALUATION: "Scoring",
}
# None is the phase of every job on a service that does not report phases.
PHASES_WITH_STEPS = (JobPhase.TRAINING, JobPhase.EVALUATING, None)


def create_progress_bar(enabled: bool, *columns: ProgressColumn) -> Progress:
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (enabled and (console.is_terminal or console.is_jupyter)),
    )


def has_step_progress(job: JobResponse) -> bool:
    """Return whether `job` is running and `job.step` counts the work of its current phase."""
    return job.status == JobStatus.RUNNING and bool(job.steps) and job.phase in PHASES_WITH_STEPS


def _format_job_state(job: JobResponse) -> str:
    parts = [job.phase or job.status]
    if not has_step_progress(job):
        return parts[0]
    parts.append(f"{job.step}/{job.steps}")
    if "total" in job.losses:
        parts.append(f"loss {job.losses['total']:.2f}")
    if job.eta_seconds is not None:
        parts.append(f"{timedelta(seconds=round(job.eta_seconds))} left")
    return ", ".join(parts)


@contextmanager
def show_job_progress(job: JobResponse, enabled: bool) -> Iterator[Callable[[JobResponse], None]]:
    """Show a bar for `job`, and yield a function that updates it from a later snapshot."""
    columns = (TaskProgressColumn(), TextColumn("{task.fields[state]}"))
    with create_progress_bar(enabled, *columns) as progress:
        title = TITLES_BY_JOB_KIND.get(job.kind, job.kind)
        task_id = progress.add_task(title, total=1, state=_format_job_state(job))
        yield lambda snapshot: progress.update(
            task_id, completed=snapshot.progress, state=_format_job_state(snapshot)
        )


@contextmanager
def show_upload_progress(enabled: bool) -> Iterator[Callable[[Path], BinaryIO]]:
    """Yield a function that opens a file, and shows a bar of the bytes read from it."""
    with create_progress_bar(enabled, DownloadColumn(), TransferSpeedColumn()) as progress:
        yield lambda path: progress.open(path, "rb", description="Uploading")
