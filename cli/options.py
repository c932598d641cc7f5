"""Flags that several commands share. An omitted flag takes the service's default."""

from typing import Annotated, Any, get_args

import typer

from coteach3d.core.schemas import choices


def make_option(
    panel: str, help: str, default: str | bool = False, metavar: str | None = None
) -> Any:
    """Return an option in the help panel `panel`. `default` is only displayed."""
    return typer.Option(help=help, show_default=default, metavar=metavar, rich_help_panel=panel)


def format_choices(literal_type: Any, *other_choices: str) -> str:
    """Return the values of `literal_type`, then `other_choices`, as in "a, b or c"."""
    *first_choices, last_choice = get_args(literal_type) + other_choices
    return f"{', '.join(first_choices)} or {last_choice}"


# Titles of the panels in --help.
SERVICE_PANEL = "The service"
SCAN_PANEL = "Reading scans"
DETECT_AND_TRAIN_PANEL = "Detect and train"

AUTO_DEFAULT = "auto: the file's, else estimated"

Url = Annotated[
    str | None,
    make_option(SERVICE_PANEL, "The service's URL, or $COTEACH3D_URL.", "http://127.0.0.1:8000"),
]
Key = Annotated[
    str | None, make_option(SERVICE_PANEL, "Your key. $COTEACH3D_KEY keeps it out of `ps`.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Limit = Annotated[int, typer.Option(min=0, help="How many to list; 0 for all.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

ScanFormat = Annotated[
    str | None, make_option(SCAN_PANEL, f"{format_choices(choices.ScanFormat)}.", "the extension")
]
Unit = Annotated[
    str | None, make_option(SCAN_PANEL, f"{format_choices(choices.Unit, 'auto')}.", AUTO_DEFAULT)
]
Up = Annotated[
    str | None,
    make_option(
        SCAN_PANEL,
        f"{format_choices(choices.UpAxis, 'auto')}. Only auto corrects a tilt.",
        AUTO_DEFAULT,
    ),
]
Pose = Annotated[
    str | None,
    make_option(
        SCAN_PANEL,
        "World from scan: 3x3 or 4x4, row by row, or a quaternion x,y,z,w.",
        "estimated",
        metavar="NUMBERS",
    ),
]
Columns = Annotated[
    str | None, make_option(SCAN_PANEL, "The column count (4) or names (id,x,y,z).")
]
Array = Annotated[str | None, make_option(SCAN_PANEL, "The array to read from an .npz file.")]
Intrinsics = Annotated[
    str | None, make_option(SCAN_PANEL, "Of a depth image, in pixels.", metavar="FX,FY,CX,CY")
]
DepthScale = Annotated[
    float | None, make_option(SCAN_PANEL, "A depth image's units per metre.", "1000")
]
Split = Annotated[
    str | None,
    make_option(SCAN_PANEL, f"Of SUN RGB-D or ScanNet: {format_choices(choices.DatasetSplit)}."),
]


def get_api_options(context: typer.Context, *cli_only_names: str) -> dict[str, Any]:
    """Return the parameters of `context` that are set and are API fields of the same name."""
    excluded_names = {"url", "key", "as_json", *cli_only_names}
    return {
        name: value
        for name, value in context.params.items()
        if name not in excluded_names and value is not None
    }
