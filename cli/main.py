"""The `coteach3d` entry point. Commands import heavy modules lazily, so `--help` is fast."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from coteach3d.cli.commands import datasets, detect, jobs, models, service
from coteach3d.cli.errors import ExitCode, format_error, print_stderr
from coteach3d.core.errors import ProblemError

app = typer.Typer(
    help="Find 3D objects in point clouds, and keep learning new classes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command_module in (service, detect, jobs, models, datasets):
    app.add_typer(command_module.commands)


@app.command("demo")
def start_demo(
    picture: Annotated[Path, typer.Option(help="Where to draw the result.")] = Path("demo.png"),
) -> None:
    """Detect, learn a new class, compare and roll back, on a temporary service."""
    from coteach3d.cli.commands.demo import run_demo

    run_demo(picture)


@app.command()
def train_starter(
    out: Annotated[Path, typer.Argument(help="The model file to write.")],
    steps: Annotated[int | None, typer.Option(min=1, show_default="the shipped model's")] = None,
    without: Annotated[str, typer.Option(help="Classes to exclude from the rooms (a,b).")] = "",
) -> None:
    """Train the starter model again, on simulated rooms. An interrupted run resumes."""
    from coteach3d.cli import processes
    from coteach3d.client.export_path import check_export_suffix

    check_export_suffix(out)
    excluded_classes = without.replace(",", " ").split()
    processes.train_starter(processes.load_settings(), out, steps, excluded_classes)


def main() -> None:
    # Escape the characters that the locale cannot encode, as standard error always does.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="coteach3d")
    except (ProblemError, OSError) as error:
        for line in format_error(error).split("\n"):
            print_stderr(line)
        sys.exit(ExitCode.REJECTED)
