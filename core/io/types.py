"""Scan and LabelledScan: what the readers return, for every file format and dataset layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from numpy import ndarray

from coteach3d.core.geometry.frames import Frame, FrameWarning
from coteach3d.core.io.labels.schema import Box
from coteach3d.core.schemas.choices import Unit, UpAxis

if TYPE_CHECKING:
    from coteach3d.core.io.labels.views import View


@dataclass(frozen=True)
class Scan:
    """A validated point cloud, in the frame and unit of its file."""

    xyz: ndarray  # [N >= 1, 3] float64, finite
    dropped_count: int = 0  # points without a return that were removed
    unit: Unit | None = None  # if the file specifies one
    up: UpAxis | None = None  # if the file specifies one
    colour: ndarray | None = None  # [N, 3] uint8
    intensity: ndarray | None = None  # [N] float32 in [0, 1]
    default_up: UpAxis | None = None  # the format's convention, which a tilted scan departs from
    is_depth_image: bool = False
    file_name: str = ""  # for error messages

    @cached_property
    def sampled_xyz(self) -> ndarray:
        """A [K, 3] sample that depends only on the set of points."""
        from coteach3d.core.spatial.sampling import sample_scan  # Numba is slow to import

        return sample_scan(self.xyz)

    def select_points(self, selection: ndarray) -> "Scan":
        """Return the points in `selection`: an [N] bool mask or [K] indices."""
        colour = None if self.colour is None else self.colour[selection]
        intensity = None if self.intensity is None else self.intensity[selection]
        return replace(self, xyz=self.xyz[selection], colour=colour, intensity=intensity)


@dataclass(frozen=True, slots=True)
class LabelledScan:
    """A scan with its boxes and coordinate frame."""

    name: str  # path of the label file
    scan: Scan
    boxes: Sequence[Box]
    frame: Frame = field(default_factory=Frame)
    yaw_is_facing: bool = False
    format: str = "coteach3d"  # label format
    warnings: Sequence[str] = ()  # dataset-level warnings, attached to the first scan
    views: Sequence["View"] = ()  # read instead of `boxes` when `with_views` is set
    frame_warnings: Sequence[FrameWarning] = ()
