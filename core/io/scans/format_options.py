"""The reading options that apply to only some scan formats, and their validation."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from coteach3d.core.errors import BadInputError

if TYPE_CHECKING:  # `coteach3d detect` imports this module, and must not wait for NumPy and SciPy
    from coteach3d.core.io.options import ReadingOptions

TEXT_FORMATS = ("xyz", "csv", "tsv", "txt", "asc")
FORMATS_BY_OPTION = {
    "columns": ("npy", "npz", "bin", "json", "pts", *TEXT_FORMATS),
    "array": ("npz",),
    "intrinsics": ("png",),
    "depth_scale": ("png",),
}


def find_inapplicable_options(option_names: Collection[str], format: str) -> list[str]:
    """Return those of `option_names` that the reader of `format` does not use."""
    return [
        name
        for name, formats in FORMATS_BY_OPTION.items()
        if name in option_names and format not in formats
    ]


def check_format_options(options: "ReadingOptions", format: str, scan_description: str) -> None:
    """Reject the `options` that the reader of `format` does not use."""
    given_names = [name for name in FORMATS_BY_OPTION if getattr(options, name)]
    if names := find_inapplicable_options(given_names, format):
        scopes = (f"`{name}` is for .{', .'.join(FORMATS_BY_OPTION[name])}" for name in names)
        quoted_names = " and ".join(f"`{name}`" for name in names)
        raise BadInputError(
            f"{quoted_names} cannot apply to {scan_description}",
            remedy=f"Remove {quoted_names}: {'; '.join(scopes)}.",
        )
