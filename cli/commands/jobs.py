"""The commands that start, watch and cancel jobs."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from coteach3d.cli import options
from coteach3d.cli.errors import ExitCode, open_client, print_stderr
from coteach3d.cli.ids import resolve_id_prefix
from coteach3d.cli.options import DETECT_AND_TRAIN_PANEL, format_choices, make_option
from coteach3d.core.schemas import choices
from coteach3d.core.schemas.jobs import JobStatus

if TYPE_CHECKING:
    from coteach3d.client import Client, Job

commands = typer.Typer()
JOBS_PANEL = "Jobs"
TRAINING_PANEL = "Training"

Dataset = Annotated[str, typer.Argument(help="A directory, a zip or s3://bucket/prefix/.")]
Classes = Annotated[list[str], typer.Option(help="The classes' names.", metavar="A,B")]
Wait = Annotated[bool, typer.Option(help="Wait for the job to end.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only check the dataset.")]
Validation = Annotated[
    str | None, make_option(TRAINING_PANEL, "A second dataset, for the gate alone.")
]
Steps = Annotated[
    int | None,
    make_option(TRAINING_PANEL, "The number of training steps.", "from the number of scans"),
]
Promote = Annotated[
    choices.PromotionPolicy,
    make_option(TRAINING_PANEL, "Whether to activate the new version.", True),
]
Method = Annotated[
    str | None, make_option(TRAINING_PANEL, f"{format_choices(choices.TrainingMethod)}.", "branch")
]
Settings = Annotated[str | None, make_option(TRAINING_PANEL, "Further settings.", metavar="JSON")]
Parent = Annotated[
    int | None, make_option(TRAINING_PANEL, "The version to build on.", "the active one")
]


def _resolve_job_id(prefix: str, client: "Client") -> str:
    return resolve_id_prefix(prefix, (job.id for job in client.jobs()))


def _report_job(job: "Job", wait: bool, as_json: bool, expect_promotion: bool = False) -> None:
    """Print `job`. With `wait`, wait for it first, and exit if `expect_promotion` is not met."""
    from coteach3d.cli.output import tables
    from coteach3d.client import JobError

    initial_warnings = job.warnings
    tables.print_warnings(initial_warnings)
    if wait:
        try:
            print_stderr(f"Waiting for job {job.id}")
            job.wait()
        except JobError:
            if as_json:
                tables.print_json(job.as_json())
            raise
        except KeyboardInterrupt:
            print_stderr(f"The job is still running. To stop it: coteach3d cancel {job.id}")
            raise typer.Exit(ExitCode.INTERRUPTED) from None
        tables.print_warnings(
            warning for warning in job.warnings if warning not in initial_warnings
        )
    if as_json:
        tables.print_json(job.as_json())
    else:
        tables.print_job_status(job)
    if wait and expect_promotion and not job.promoted:
        print_stderr(f"To serve it anyway: coteach3d activate {job.version}")
        raise typer.Exit(ExitCode.NOT_PROMOTED)


def _submit_training_job(context: typer.Context, is_base: bool) -> None:
    """Submit a base job if `is_base`, else an incremental job. With --dry-run, only validate."""
    from coteach3d.cli.output import tables
    from coteach3d.cli.output.inspection import print_dataset_report

    params = context.params
    job_options = options.get_api_options(context, "wait", "dry_run")
    # Each value is already comma-separated text, whereas the client takes a list's items as names.
    for option_name in job_options.keys() & {"classes", "labelled"}:
        job_options[option_name] = ",".join(job_options[option_name])
    with open_client(params["url"], params["key"]) as client:
        if params["dry_run"]:
            report = client.check(base=is_base, **job_options)
            if params["as_json"]:
                tables.print_json(report.as_json())
            else:
                print_dataset_report(report)
                tables.print_stdout(
                    "It is fit to train on. No job was made."
                    if report.ok
                    else "It would be refused."
                )
            raise typer.Exit(0 if report.ok else ExitCode.REJECTED)
        job = client.train(**job_options) if is_base else client.learn(**job_options)
        _report_job(job, params["wait"], params["as_json"], params["promote"] != "never")


@commands.command("learn", rich_help_panel=DETECT_AND_TRAIN_PANEL)
def learn_classes(
    context: typer.Context,
    dataset: Dataset,
    classes: Classes,
    dry_run: DryRun = False,
    wait: Wait = True,
    as_json: options.Json = False,
    validation: Validation = None,
    steps: Steps = None,
    promote: Promote = "auto",
    method: Method = None,
    parent: Parent = None,
    existing: Annotated[
        choices.ExistingClassPolicy | None,
        make_option(TRAINING_PANEL, "Whether to train an existing class further.", "refuse"),
    ] = None,
    labelled: Annotated[
        list[str] | None,
        make_option(TRAINING_PANEL, "Old classes that it labels in full.", metavar="A,B"),
    ] = None,
    supervision: Annotated[
        choices.Supervision | None,
        make_option(TRAINING_PANEL, "2d learns from images, with no 3D boxes.", "3d"),
    ] = None,
    replay: Annotated[
        bool, make_option(TRAINING_PANEL, "Also train on the earlier jobs' scans.")
    ] = False,
    settings: Settings = None,
    unit: options.Unit = None,
    up: options.Up = None,
    pose: options.Pose = None,
    columns: options.Columns = None,
    array: options.Array = None,
    intrinsics: options.Intrinsics = None,
    depth_scale: options.DepthScale = None,
    split: options.Split = None,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Add classes to a version, from scans in which only those are labelled."""
    _submit_training_job(context, is_base=False)


@commands.command("train", rich_help_panel=DETECT_AND_TRAIN_PANEL)
def train_base_version(
    context: typer.Context,
    dataset: Dataset,
    classes: Classes,
    dry_run: DryRun = False,
    wait: Wait = True,
    as_json: options.Json = False,
    validation: Validation = None,
    steps: Steps = None,
    promote: Promote = "auto",
    init: Annotated[
        str | None,
        make_option(
            TRAINING_PANEL,
            f"Start from: {format_choices(choices.InitialWeights, 'a version')}.",
            "starter",
        ),
    ] = None,
    detector: Annotated[
        str | None,
        make_option(TRAINING_PANEL, f"{format_choices(choices.DetectorName)}.", "that of --init"),
    ] = None,
    preset: Annotated[
        str | None,
        make_option(TRAINING_PANEL, f"{format_choices(choices.Preset)}.", "that of --init"),
    ] = None,
    settings: Settings = None,
    unit: options.Unit = None,
    up: options.Up = None,
    pose: options.Pose = None,
    columns: options.Columns = None,
    array: options.Array = None,
    intrinsics: options.Intrinsics = None,
    depth_scale: options.DepthScale = None,
    split: options.Split = None,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Train a base version, which detects your classes and no others."""
    _submit_training_job(context, is_base=True)


@commands.command("evaluate", rich_help_panel=DETECT_AND_TRAIN_PANEL)
def evaluate_version(
    context: typer.Context,
    dataset: Dataset,
    version: Annotated[int | None, typer.Option(show_default="the active one")] = None,
    wait: Wait = True,
    as_json: options.Json = False,
    unit: options.Unit = None,
    up: options.Up = None,
    pose: options.Pose = None,
    columns: options.Columns = None,
    array: options.Array = None,
    intrinsics: options.Intrinsics = None,
    depth_scale: options.DepthScale = None,
    split: options.Split = None,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Score a version on a labelled dataset."""
    with open_client(url, key) as client:
        _report_job(client.evaluate(**options.get_api_options(context, "wait")), wait, as_json)


@commands.command("retire", rich_help_panel=DETECT_AND_TRAIN_PANEL)
def retire_classes(
    classes: Annotated[list[str], typer.Argument(help="The classes' names.")],
    parent: Parent = None,
    promote: Promote = "auto",
    wait: Wait = True,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Make a version that no longer reports these classes."""
    with open_client(url, key) as client:
        job = client.retire(",".join(classes), parent=parent, promote=promote)
        _report_job(job, wait, as_json, promote != "never")


@commands.command("jobs", rich_help_panel=JOBS_PANEL)
def show_jobs(
    job: Annotated[str | None, typer.Argument(help="A job's id.", show_default=False)] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for that job to end.")] = False,
    status: Annotated[
        JobStatus | None,
        typer.Option(help="List only these."),
    ] = None,
    limit: options.Limit = 20,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """List the jobs, newest first, or show one."""
    from coteach3d.cli.output import tables

    if wait and job is None:
        raise typer.BadParameter("--wait requires a job id.", param_hint="--wait")
    with open_client(url, key) as client:
        if job is not None:
            return _report_job(client.job(_resolve_job_id(job, client)), wait, as_json)
        jobs = list(islice(client.jobs(status), limit or None))
    if as_json:
        tables.print_json([listed_job.as_json() for listed_job in jobs])
    elif jobs:
        tables.print_jobs(jobs)
    else:
        tables.print_stdout(
            f"No {status} jobs." if status else "No jobs yet. `coteach3d learn` starts one."
        )


@commands.command("cancel", rich_help_panel=JOBS_PANEL)
def cancel_job(
    job: Annotated[str, typer.Argument(help="The job's id.")],
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Stop a queued or running job. It leaves no version."""
    with open_client(url, key) as client:
        _report_job(client.cancel(_resolve_job_id(job, client)), wait=False, as_json=as_json)
