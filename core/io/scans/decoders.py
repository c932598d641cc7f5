"""Compiled decoders that are installed only on the platforms for which they have wheels."""

import platform
from importlib.util import find_spec
from typing import NamedTuple

from coteach3d.core.errors import BadInputError


class Decoder(NamedTuple):
    format_name: str
    package: str
    supported_platforms: str
    alternative_formats: str


DECODERS_BY_MODULE = {
    "pye57": Decoder("E57", "pye57", "Python 3.12 to 3.14, except on Arm Linux", "LAS or PLY"),
    "lzf": Decoder("compressed PCD", "python-neo-lzf", "Python 3.12 to 3.14", "binary PCD or PLY"),
}


def require_decoder(module_name: str) -> None:
    """Raise BadInputError unless `module_name`, a key of DECODERS_BY_MODULE, can be imported."""
    if find_spec(module_name) is None:
        decoder = DECODERS_BY_MODULE[module_name]
        raise BadInputError(
            f"reading {decoder.format_name} needs the package {decoder.package}, which is not "
            f"installed; it has wheels for {decoder.supported_platforms}, and this is Python "
            f"{platform.python_version()} on {platform.machine()}",
            remedy=f"Send the scan as {decoder.alternative_formats}, or install coteach3d with "
            f"{decoder.package} on a supported platform.",
        )
