"""The `detect` command's flags."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from coteach3d.cli import options
from coteach3d.cli.errors import ExitCode, open_client
from coteach3d.cli.options import DETECT_AND_TRAIN_PANEL, make_option
from coteach3d.core.schemas.choices import LabelFormat

commands = typer.Typer()
OUTPUT_PANEL = "Saving"
CLI_ONLY_PARAMETERS = ("scans", "model", "picture", "labels", "label_format")


@commands.command("detect", rich_help_panel=DETECT_AND_TRAIN_PANEL)
def detect_objects(
    context: typer.Context,
    scans: Annotated[
        list[Path], typer.Argument(help="Scan files, or directories, which --format filters.")
    ],
    min_score: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="Omit boxes below this score.", show_default="0.5"),
    ] = None,
    version: Annotated[int | None, typer.Option(show_default="the active one")] = None,
    model: Annotated[
        Path | None, typer.Option(help="Use this exported version, with no service.")
    ] = None,
    as_json: options.Json = False,
    picture: Annotated[
        Path | None,
        make_option(OUTPUT_PANEL, "Draw the boxes: a .png, or a directory for several scans."),
    ] = None,
    labels: Annotated[
        Path | None,
        make_option(OUTPUT_PANEL, "Write scans and boxes as a dataset: a new directory or .zip."),
    ] = None,
    label_format: Annotated[
        LabelFormat,
        make_option(OUTPUT_PANEL, "The layout of --labels.", True),
    ] = "coteach3d",
    format: options.ScanFormat = None,
    unit: options.Unit = None,
    up: options.Up = None,
    pose: options.Pose = None,
    columns: options.Columns = None,
    array: options.Array = None,
    intrinsics: options.Intrinsics = None,
    depth_scale: options.DepthScale = None,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Find objects in scans."""
    from coteach3d.cli.commands.detect_files import DetectCommand, load_local_detector

    if model and version is not None:
        raise typer.BadParameter(
            "--version cannot be combined with --model.", param_hint="--version"
        )
    command = DetectCommand(
        scans, options.get_api_options(context, *CLI_ONLY_PARAMETERS), as_json, picture
    )
    with ExitStack() as stack:
        detect_scan = (
            load_local_detector(model)
            if model
            else stack.enter_context(open_client(url, key)).detect
        )
        command.process_scans(detect_scan, labels, label_format)
    if command.failure_count:
        raise typer.Exit(ExitCode.REJECTED)
