"""Reader for 16-bit PNG depth images. Points are in the camera frame: x right, y down, z ahead."""

import io

import numpy as np
from PIL.PngImagePlugin import PngImageFile

from coteach3d.core.errors import BadInputError
from coteach3d.core.geometry.frames import METRES_PER_UNIT
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.raw_points import RawPointData, check_point_limit

DEFAULT_DEPTH_SCALE = 1000  # pixel values per metre
SATURATED_DEPTH = 65535  # like 0, a sentinel for "no return"


def read_png(data: bytes, options: ReadingOptions, with_colour: bool) -> RawPointData:
    """Back-project the valid pixels with `options.intrinsics` and `options.depth_scale`."""
    with PngImageFile(io.BytesIO(data)) as image:
        if image.mode != "I;16":
            raise BadInputError(
                f"the PNG has mode {image.mode}, so it is not a depth image; "
                "expected one 16-bit channel",
                remedy="Save the sensor's raw depth, not a visualisation of it.",
            )
        check_point_limit(image.width * image.height)
        if not options.intrinsics:
            raise BadInputError(
                "a depth image requires camera intrinsics",
                remedy="Give `intrinsics` as fx,fy,cx,cy in pixels.",
            )
        fx, fy, cx, cy = options.intrinsics
        if not (1 < cx < image.width and 1 < cy < image.height):
            raise BadInputError(
                f"the principal point ({cx:g}, {cy:g}) is not inside the image of "
                f"{image.width} x {image.height} pixels",
                remedy="Give `intrinsics` as fx,fy,cx,cy in this image's pixels.",
            )
        depth = np.asarray(image)
    row, column = np.nonzero((depth > 0) & (depth < SATURATED_DEPTH))
    unit = options.unit or "m"
    z = depth[row, column] / ((options.depth_scale or DEFAULT_DEPTH_SCALE) * METRES_PER_UNIT[unit])
    columns = {"x": (column - cx) * z / fx, "y": (row - cy) * z / fy, "z": z}
    return RawPointData(columns, unit, default_up="-y", is_depth_image=True)
