"""The first stage of the detection pipeline. It needs no torch, so a light process can run it."""

from dataclasses import dataclass

from coteach3d.core.io.frames import get_read_warnings, resolve_frame
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.types import Scan
from coteach3d.core.preprocessing.clouds import PreprocessedCloud, PreprocessingConfig
from coteach3d.core.preprocessing.scans import preprocess_for_detection


@dataclass(frozen=True, slots=True)
class PreparedScan:
    """A preprocessed scan, and the results of the checks that need its original points."""

    cloud: PreprocessedCloud
    warnings: list[str]

    @property
    def is_large(self) -> bool:
        """Whether postprocessing grows with the scan's extent, and so can block an event loop."""
        return bool(self.cloud.tiles)


def prepare_scan(
    scan: Scan, options: ReadingOptions, preprocessing: PreprocessingConfig
) -> PreparedScan:
    """Convert `scan` to a network's input. Raise BadInputError if its frame is ambiguous."""
    frame, frame_warnings = resolve_frame(scan, options)
    warnings = get_read_warnings(scan, frame) + [warning.message for warning in frame_warnings]
    return PreparedScan(preprocess_for_detection(scan, frame, preprocessing), warnings)
