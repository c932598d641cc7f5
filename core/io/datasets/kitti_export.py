"""The files of a KITTI export, laid out as OpenPCDet's KittiDataset expects."""

import io
import math
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, count

import numpy as np

from coteach3d.core.io.datasets import kitti
from coteach3d.core.io.labels.schema import Box, get_class_key
from coteach3d.core.io.limits import MAX_CLASS_NAME_LENGTH

# KITTI's evaluator ignores a detection whose projection, clipped to the image, is under 40 pixels
# tall. With this camera, that is one farther away than 100 times its height. The camera covers
# ±83° horizontally and ±63° vertically; its pixels are not square, to keep the image small.
PROJECTION = np.array([[4, 0, 32, 0], [0, 4096, 8192, 0], [0, 0, 1, 0]])
IMAGE_SIZE = (64, 16384)  # pixels
# OpenPCDet cannot parse a label file that has no lines.
EMPTY_FRAME_LINE = "DontCare -1 -1 -10 0 0 0 0 -1 -1 -1 -1000 -1000 -1000 -10\n"
VALIDATION_FRACTION = 0.2
# Field separators, path separators (OpenPCDet names files by class), comment markers and BOMs.
RESERVED_CHARACTER_PATTERN = re.compile(r"[\s/#\ufeff]+")


class ClassNameAllocator:
    """Give each class a distinct name that is valid in a KITTI label line."""

    def __init__(self) -> None:
        self._kitti_names: dict[str, str] = {}  # keyed by class name
        self._used_keys = {kitti.IGNORED_CLASS_KEY}

    def allocate_name(self, class_name: str) -> str:
        """Return the KITTI name of `class_name`, with a numeric suffix if it is already in use."""
        if class_name not in self._kitti_names:
            base_name = RESERVED_CHARACTER_PATTERN.sub("_", class_name)
            suffixes = chain([""], (f"_{number}" for number in count(2)))
            names = (
                base_name[: MAX_CLASS_NAME_LENGTH - len(suffix)] + suffix for suffix in suffixes
            )
            kitti_name = next(name for name in names if get_class_key(name) not in self._used_keys)
            self._used_keys.add(get_class_key(kitti_name))
            self._kitti_names[class_name] = kitti_name
        return self._kitti_names[class_name]

    def get_renames(self) -> dict[str, str]:
        """Return the `rename` of dataset.json that restores the class names."""
        return {
            kitti_name: class_name
            for class_name, kitti_name in self._kitti_names.items()
            if kitti_name != class_name
        }


@cache
def _encode_blank_image() -> bytes:
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("RGB", IMAGE_SIZE).save(buffer, "PNG")
    return buffer.getvalue()


def generate_frame_files(
    stem: str, boxes: Sequence[Box], point_records: bytes
) -> Iterator[tuple[str, bytes]]:
    """Yield the files of one frame. `boxes` and `point_records` are in metres, with z up."""
    difficulties = [kitti.KittiDifficultyInfo(xyxy=kitti.PLACEHOLDER_XYXY)] * len(boxes)
    label_text = kitti.format_label_file(boxes, difficulties) or EMPTY_FRAME_LINE
    yield f"training/label_2/{stem}.txt", label_text.encode()
    yield f"training/calib/{stem}.txt", kitti.format_calibration_file(PROJECTION).encode()
    yield f"training/image_2/{stem}.png", _encode_blank_image()
    yield f"training/velodyne/{stem}.bin", point_records


def generate_split_files(stems: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    """Yield ImageSets. `val` is the last VALIDATION_FRACTION of `stems`, but never the first."""
    train_count = max(1, len(stems) - math.ceil(VALIDATION_FRACTION * len(stems)))
    splits = {"train": stems[:train_count], "val": stems[train_count:], "test": []}
    for split, split_stems in splits.items():
        yield f"ImageSets/{split}.txt", "".join(f"{stem}\n" for stem in split_stems).encode()
