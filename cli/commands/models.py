"""The commands that list, activate, export, import and delete versions, and manage datasets."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from coteach3d.cli import options
from coteach3d.cli.errors import escape_nonprintable, open_client
from coteach3d.cli.ids import resolve_id_prefix
from coteach3d.core.errors import BadInputError

VERSIONS_PANEL = "Versions"
commands = typer.Typer()
delete_commands = typer.Typer(
    help="Delete a version, a dataset or a check set.", no_args_is_help=True
)
commands.add_typer(delete_commands, name="delete", rich_help_panel=VERSIONS_PANEL)

VersionNumber = Annotated[int, typer.Argument(help="The version's number.")]
ExpectedActive = Annotated[
    int | None,
    typer.Option(help="Fail if another version is active.", show_default="the one active now"),
]
Reason = Annotated[str | None, typer.Option(help="For the history.")]


def _print_result(as_json: bool, result: dict[str, Any], text: str) -> None:
    from coteach3d.cli.output import tables

    if as_json:
        tables.print_json(result)
    else:
        tables.print_stdout(text)


@commands.command("models", rich_help_panel=VERSIONS_PANEL)
def show_versions(
    version: Annotated[int | None, typer.Argument(help="A version's number.")] = None,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """List the versions, or show one with the gate's verdict."""
    from coteach3d.cli.output import tables
    from coteach3d.client import Version

    with open_client(url, key) as client:
        response = client.models() if version is None else client.version(version)
    if as_json:
        tables.print_json(response.as_json())
    elif isinstance(response, Version):
        tables.print_version(response)
    else:
        tables.print_versions(response)


@commands.command("history", rich_help_panel=VERSIONS_PANEL)
def list_activations(
    limit: options.Limit = 20,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """List which version was active when, newest first."""
    from coteach3d.cli.output import tables

    with open_client(url, key) as client:
        activations = list(islice(client.history(), limit or None))
    if as_json:
        tables.print_json([activation.as_json() for activation in activations])
    else:
        tables.print_history(activations)


@commands.command("activate", rich_help_panel=VERSIONS_PANEL)
def activate_version(
    version: VersionNumber,
    expected_active: ExpectedActive = None,
    reason: Reason = None,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Serve this version."""
    with open_client(url, key) as client:
        active_version = client.activate(version, expected_active=expected_active, reason=reason)
    _print_result(as_json, {"active": active_version}, f"Version {active_version} is active.")


@commands.command("rollback", rich_help_panel=VERSIONS_PANEL)
def roll_back_version(
    expected_active: ExpectedActive = None,
    reason: Reason = None,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Return to the version that was active before."""
    with open_client(url, key) as client:
        active_version = client.rollback(expected_active=expected_active, reason=reason)
    _print_result(as_json, {"active": active_version}, f"Version {active_version} is active again.")


@commands.command("export", rich_help_panel=VERSIONS_PANEL)
def export_version(
    out: Annotated[Path, typer.Argument(help="A new file, such as plants.safetensors.")],
    version: Annotated[int | None, typer.Option(show_default="the active one")] = None,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Save a version as one safetensors file, for `detect --model` or for another service."""
    from coteach3d.client.export_path import check_export_suffix

    check_export_suffix(out)
    with open_client(url, key) as client:
        version = client.active() if version is None else version
        client.export(out, version)
    _print_result(
        as_json, {"version": version, "file": str(out)}, f"Wrote version {version} to {out}"
    )


@commands.command("import", rich_help_panel=VERSIONS_PANEL)
def import_version(
    file: Annotated[Path, typer.Argument(help="A file that `export` wrote.")],
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Add an exported file as a new, inactive version."""
    with open_client(url, key) as client:
        imported_version = client.import_version(file)
    version = imported_version.version
    text = f"Imported as version {version}. To serve it: coteach3d activate {version}"
    _print_result(as_json, imported_version.as_json(), text)


@commands.command("datasets", rich_help_panel=VERSIONS_PANEL)
def list_datasets(
    as_json: options.Json = False, url: options.Url = None, key: options.Key = None
) -> None:
    """List the datasets that the service keeps."""
    from coteach3d.cli.output import tables

    with open_client(url, key) as client:
        datasets = list(client.datasets())
    if as_json:
        tables.print_json([dataset.as_json() for dataset in datasets])
    elif datasets:
        tables.print_datasets(datasets)
    else:
        tables.print_stdout("No datasets are stored.")


def _confirm_deletion(description: str, is_confirmed: bool) -> None:
    """Prompt unless `is_confirmed`. Raise BadInputError if standard input is not a terminal."""
    if is_confirmed:
        return
    if not sys.stdin.isatty():
        raise BadInputError(
            f"deleting {description} cannot be undone", remedy="Add --yes to confirm."
        )
    typer.confirm(escape_nonprintable(f"Delete {description} permanently?"), abort=True, err=True)


@delete_commands.command("version")
def delete_version(
    version: VersionNumber,
    yes: options.Yes = False,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Delete a version that is not in use."""
    _confirm_deletion(f"version {version}", yes)
    with open_client(url, key) as client:
        client.delete_version(version)
    _print_result(as_json, {"deleted": version}, f"Deleted version {version}.")


@delete_commands.command("dataset")
def delete_dataset(
    sha256: Annotated[str, typer.Argument(help="As `coteach3d datasets` lists it.")],
    yes: options.Yes = False,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Delete the scans and labels that a job was sent."""
    _confirm_deletion(f"dataset {sha256}", yes)
    with open_client(url, key) as client:
        sha256 = resolve_id_prefix(sha256, (dataset.sha256 for dataset in client.datasets()))
        remaining_versions = client.delete_dataset(sha256)
    result: dict[str, Any] = {"deleted": sha256}
    if remaining_versions:
        result["remaining_check_sets"] = remaining_versions
    remaining_text = "".join(
        f" Some of its scans remain in the check sets of version {version}: "
        f"`coteach3d delete check-set {version}` deletes them."
        for version in remaining_versions
    )
    _print_result(as_json, result, f"Deleted dataset {sha256}.{remaining_text}")


@delete_commands.command("check-set")
def delete_check_set(
    version: VersionNumber,
    yes: options.Yes = False,
    as_json: options.Json = False,
    url: options.Url = None,
    key: options.Key = None,
) -> None:
    """Delete the scans that the gate keeps for a version."""
    _confirm_deletion(f"the check sets of version {version}", yes)
    with open_client(url, key) as client:
        unchecked_classes = client.delete_check_set(version)
    warning_text = "".join(
        f" The gate has no evidence for {', '.join(class_names)} in version {version_number}."
        for version_number, class_names in unchecked_classes.items()
    )
    text = f"Deleted the check sets of version {version}.{warning_text}"
    _print_result(as_json, {"unjudged": unchecked_classes}, text)
