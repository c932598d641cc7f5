"""The commands `inspect`, `convert` and `simulate`, which need no service."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from coteach3d.cli import options
from coteach3d.core.errors import BadInputError
from coteach3d.core.schemas.choices import LabelFormat
from coteach3d.core.schemas.class_names import split_class_names

if TYPE_CHECKING:
    from coteach3d.core.io.options import ReadingOptions
    from coteach3d.core.io.types import LabelledScan

commands = typer.Typer()

OutputPath = Annotated[Path, typer.Argument(help="A new directory, or a name that ends in .zip.")]


def _parse_options[Options: "ReadingOptions"](
    options_type: type[Options], context: typer.Context
) -> Options:
    """Validate the parameters of `context` as `options_type`, naming the flag in an error."""
    from pydantic import ValidationError

    from coteach3d.core.io.labels.schema import describe_parse_error

    try:
        return options_type.model_validate(context.params)
    except ValidationError as error:
        raise BadInputError(f"--{describe_parse_error(error)}") from error


@commands.command("inspect")
def inspect_input(
    context: typer.Context,
    path: Annotated[
        Path, typer.Argument(exists=True, help="A scan, or a dataset's directory or zip.")
    ],
    as_json: options.Json = False,
    picture: Annotated[
        Path | None, typer.Option(help="Draw the boxes on the scan, as PNG.")
    ] = None,
    classes: Annotated[
        str, typer.Option(help="Validate only these (a,b).", show_default="all")
    ] = "",
    format: options.ScanFormat = None,
    unit: options.Unit = None,
    up: options.Up = None,
    pose: options.Pose = None,
    columns: options.Columns = None,
    array: options.Array = None,
    intrinsics: options.Intrinsics = None,
    depth_scale: options.DepthScale = None,
    split: options.Split = None,
) -> None:
    """Report a scan's or a dataset's points, boxes and problems. Exits with 1 on a problem."""
    from coteach3d.cli.output.inspection import print_dataset_report
    from coteach3d.cli.output.tables import print_json
    from coteach3d.client.responses import DatasetReport
    from coteach3d.core.io.options import DatasetOptions, ScanOptions
    from coteach3d.core.validation.report import inspect_path, inspect_scan

    if not format and (path.is_dir() or path.suffix.lower() == ".zip"):
        class_names = split_class_names(classes)
        report = inspect_path(path, _parse_options(DatasetOptions, context), class_names)
    else:
        report = inspect_scan(path, _parse_options(ScanOptions, context))
    if picture and report.previews:
        from coteach3d.core.visualization import plot

        picture.write_bytes(plot.render_previews(report.previews))
    elif picture:
        report.warnings.append(f"{picture} is not written, because there are no points to draw")
    if as_json:
        print_json(report.model_dump(exclude={"previews"}))
    else:
        print_dataset_report(DatasetReport.model_validate(report.model_dump(exclude={"previews"})))
    raise typer.Exit(1 if report.problems else 0)


def _print_scan_warnings(scans: Iterable["LabelledScan"]) -> Iterator["LabelledScan"]:
    """Yield `scans`, printing the warnings of each."""
    from coteach3d.cli.output.tables import print_warnings

    for sample in scans:
        print_warnings(sample.warnings)
        yield sample


@commands.command("convert")
def convert_dataset(
    context: typer.Context,
    dataset: Annotated[Path, typer.Argument(exists=True, help="A directory or a zip.")],
    out: OutputPath,
    to: LabelFormat = "coteach3d",
    unit: options.Unit = None,
    up: options.Up = None,
    pose: options.Pose = None,
    columns: options.Columns = None,
    array: options.Array = None,
    intrinsics: options.Intrinsics = None,
    depth_scale: options.DepthScale = None,
    split: options.Split = None,
) -> None:
    """Convert a dataset to coteach3d's layout or to a labelling tool's."""
    from coteach3d.core.io.datasets.reader import open_dataset, read_dataset, write_dataset
    from coteach3d.core.io.options import DatasetOptions

    dataset_options = _parse_options(DatasetOptions, context)
    with open_dataset(dataset) as members:
        scans = read_dataset(members, dataset_options, with_colour=True)
        write_dataset(out, _print_scan_warnings(scans), to)
    print(f"Wrote {out}")


@commands.command("simulate")
def simulate_dataset(
    out: OutputPath,
    scans: Annotated[int, typer.Option(min=1)] = 40,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    classes: Annotated[
        str, typer.Option(help="Scans hold only these (a,b).", show_default="all")
    ] = "",
    show: Annotated[
        str, typer.Option(help="Each scan shows one of these.", show_default="--classes")
    ] = "",
    sensor: Annotated[str, typer.Option(help="depth (a camera) or lidar.")] = "depth",
    images: Annotated[
        bool, typer.Option("--images", help="Give images and 2D boxes, and no 3D boxes.")
    ] = False,
    streets: Annotated[
        bool, typer.Option("--streets", help="Outdoor LiDAR, in KITTI's layout, and not rooms.")
    ] = False,
) -> None:
    """Write a dataset of simulated, labelled rooms or streets."""
    from coteach3d.core.io.archives import write_files
    from coteach3d.core.io.datasets.reader import write_dataset
    from coteach3d.core.simulation import rgbd_frames, scanner
    from coteach3d.core.simulation.streets import CLASSES, generate_street_files

    class_names = classes.replace(",", " ").split()
    target_classes = show.replace(",", " ").split()
    room_arguments = (scans, seed, class_names or scanner.CLASSES, target_classes, sensor)
    if streets:
        if show or images or sensor != "depth":
            raise BadInputError("--show, --sensor and --images cannot be combined with --streets")
        write_files(out, generate_street_files(scans, seed, class_names or CLASSES))
    elif images:
        simulated_frames = rgbd_frames.simulate_rgbd_frames(*room_arguments)
        write_files(out, rgbd_frames.generate_rgbd_files(simulated_frames))
    else:
        write_dataset(out, scanner.simulate_scans(*room_arguments))
    print(f"Wrote {scans} scans to {out}")
