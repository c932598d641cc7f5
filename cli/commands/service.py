"""The commands that run and maintain a service."""

from pathlib import Path
from typing import Annotated

import typer

from coteach3d.cli.errors import ExitCode
from coteach3d.core.errors import ProblemError

commands = typer.Typer()

DataDir = Annotated[
    Path | None, typer.Option(help="The registry and its files.", show_default="coteach3d-data")
]


@commands.command("serve")
def run_server(
    host: Annotated[
        str | None, typer.Option(help="Beyond loopback, it needs keys.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[int | None, typer.Option(show_default="8000")] = None,
    data_dir: DataDir = None,
    worker: Annotated[bool, typer.Option(help="Also run a worker.")] = True,
) -> None:
    """Run the service."""
    from coteach3d.cli import processes

    processes.run_server(processes.load_settings(host=host, port=port, data_dir=data_dir), worker)


@commands.command("worker")
def run_worker(data_dir: DataDir = None) -> None:
    """Run jobs for a service that was started with --no-worker."""
    from coteach3d.cli import processes

    processes.run_worker(processes.load_settings(data_dir=data_dir))


@commands.command("migrate")
def migrate_registry(data_dir: DataDir = None) -> None:
    """Bring the registry to this release's format. Every process also does so as it starts."""
    from coteach3d.cli import processes

    processes.migrate_registry(processes.load_settings(data_dir=data_dir))
    print("The registry is ready.")


@commands.command("doctor")
def check_installation(
    data_dir: DataDir = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Check the device, the kernels, training, the database, the store and the broker."""
    from coteach3d.cli.doctor.command import run_doctor

    if not run_doctor(data_dir, as_json):
        raise typer.Exit(ExitCode.REJECTED)


def _report_copy_result(file_errors: list[str], summary: str) -> None:
    """Print `summary`, or raise ProblemError with it and `file_errors` if there are any."""
    if file_errors:
        details = "\n".join(file_errors).rstrip(".")
        raise ProblemError(f"{summary}, except for these files:\n{details}")
    print(f"{summary}.")


@commands.command("backup")
def create_backup(
    output_directory: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new directory.")],
    data_dir: DataDir = None,
) -> None:
    """Copy the registry and its files, while the service runs."""
    from coteach3d.cli.processes import load_settings
    from coteach3d.core.registry import backup

    file_errors = backup.create_backup(load_settings(data_dir=data_dir), output_directory)
    _report_copy_result(file_errors, f"Backed up to {output_directory}")


@commands.command("restore")
def restore_backup(
    backup_directory: Annotated[Path, typer.Argument(metavar="FOLDER", help="A backup.")],
    data_dir: DataDir = None,
    allow_corrupt: Annotated[
        bool,
        typer.Option("--allow-corrupt", help="Copy what is intact from a backup that is corrupt."),
    ] = False,
) -> None:
    """Fill a registry that has no jobs yet, or whose database is lost, from a backup."""
    from coteach3d.cli.processes import load_settings
    from coteach3d.core.registry import backup

    file_errors = backup.restore_backup(
        load_settings(data_dir=data_dir), backup_directory, allow_corrupt
    )
    _report_copy_result(file_errors, f"Restored from {backup_directory}")
