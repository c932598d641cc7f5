"""Calibrated camera views of a scan, with 2D boxes from its label file or from COCO files."""

import io
import json
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field, model_validator

from coteach3d.core.errors import BadInputError, ProblemError, TooLargeError
from coteach3d.core.geometry.cameras import Camera
from coteach3d.core.io import limits
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.labels.schema import (
    ClassName,
    Coordinate,
    StrictFile,
    describe_parse_error,
    parse_json,
)
from coteach3d.core.io.options import Intrinsics, ReadingOptions, Rotation

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP")
MAX_PRINCIPAL_POINT_OFFSET = 0.4  # from the image center, as a fraction of the image size
MAX_MATCHED_PATH_PARTS = 16  # trailing path components compared with a COCO `file_name`
VIEWS_REMEDY = (
    'For supervision=2d, a label file is {"views": [{"image", "intrinsics", "camera_from_scan"}]}; '
    'a view may add "boxes_2d": [{"label", "xyxy"}], in pixels.'
)
COCO_REMEDY = "A COCO file has `images`, `categories`, and `annotations` with a `bbox` each."

PathParts = tuple[str, ...]


class Box2D(BaseModel):
    label: ClassName
    xyxy: tuple[Coordinate, Coordinate, Coordinate, Coordinate]  # pixels

    @model_validator(mode="after")
    def _validate_corner_order(self) -> Self:
        left, top, right, bottom = self.xyxy
        if right < left or bottom < top:
            raise ValueError(
                f"`xyxy` is {list(self.xyxy)}; expected left, top, right, bottom, "
                "not a width and a height"
            )
        return self


class _FileView(StrictFile):
    image: str = Field(max_length=4096)
    intrinsics: Intrinsics
    camera_from_scan: Rotation
    boxes_2d: list[Box2D] | None = Field(None, max_length=limits.MAX_BOXES_PER_SCAN)


class _ViewsFile(StrictFile, ReadingOptions):
    views: list[_FileView] = Field(min_length=1, max_length=limits.MAX_VIEWS_PER_SCAN)


@contextmanager
def _open_image(file: ArchiveMember) -> Iterator[Image.Image]:
    """Open `file` within the size limits. Convert decoding errors in the block to BadInputError."""
    file_name = str(file.path)
    remedy = f"Save the image as {', '.join(IMAGE_FORMATS)}."
    size_error = TooLargeError(
        f"the image exceeds the limit of {limits.MAX_IMAGE_PIXELS:,} pixels or "
        f"{limits.MAX_IMAGE_BYTES:,} bytes",
        file=file_name,
        remedy="Downscale the image, with its `intrinsics` and 2D boxes.",
    )
    if file.size > limits.MAX_IMAGE_BYTES:
        raise size_error
    try:
        with Image.open(io.BytesIO(file.read_prefix(file.size)), formats=IMAGE_FORMATS) as image:
            if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                raise size_error
            yield image
    except ProblemError:
        raise
    except Image.DecompressionBombError as error:
        raise size_error from error
    except Image.UnidentifiedImageError as error:
        raise BadInputError(
            "the file is not a readable image", file=file_name, remedy=remedy
        ) from error
    except Exception as error:  # each decoder raises its own exception types
        cause = f"the file is not a readable image: {describe_parse_error(error)}"
        raise BadInputError(cause, file=file_name, remedy=remedy) from error


@dataclass(frozen=True, slots=True)
class View:
    file: ArchiveMember
    camera: Camera  # projects the scan's stored coordinates
    boxes: Sequence[Box2D] | None  # None if the image is unlabelled

    def load_image(self) -> Image.Image:
        """Decode to RGB. Ignore EXIF orientation: the calibration describes the stored pixels."""
        with _open_image(self.file) as image:
            return image.convert("RGB")


class _CocoImage(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _CocoCategory(BaseModel):
    id: int | str
    name: ClassName


class _CocoAnnotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[Coordinate, Coordinate, Coordinate, Coordinate]  # x, y, width, height in pixels
    iscrowd: bool = False


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoAnnotation]

    def group_boxes_by_image(self, file_name: str) -> dict[int | str, list[Box2D]]:
        """Return the non-crowd boxes by image id. `file_name` is used in error messages."""
        class_name_by_id = {category.id: category.name for category in self.categories}
        boxes_by_image = defaultdict(list)
        for annotation in self.annotations:
            if annotation.category_id not in class_name_by_id:
                cause = f"`categories` has no category {annotation.category_id!r}"
                raise BadInputError(cause, file=file_name, remedy=COCO_REMEDY)
            bbox = annotation.bbox
            corners = np.sort([bbox[:2], np.add(bbox[:2], bbox[2:])], axis=0)
            if not annotation.iscrowd:
                label = class_name_by_id[annotation.category_id]
                box = Box2D.model_construct(label=label, xyxy=tuple(corners.flat))
                boxes_by_image[annotation.image_id].append(box)
        return boxes_by_image


def is_coco_file(file: ArchiveMember) -> bool:
    """Return whether `file` is a .json that contains COCO's keys, without parsing it."""
    is_json = file.path.suffix.lower() == ".json"
    data = file.read_prefix(limits.MAX_DATASET_LABEL_BYTES) if is_json else b""
    text = data.decode(json.detect_encoding(data), "replace")
    return all(f'"{key}"' in text for key in ("images", "annotations", "category_id"))


def _normalise_path(path: object) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", str(path)))


def _list_path_suffixes(parts: PathParts) -> list[PathParts]:
    """Return every suffix of the path components `parts`, longest first."""
    return [parts[start:] for start in range(len(parts))]


class ImageIndex:
    """Look up a dataset's images and their COCO annotations by path."""

    def __init__(
        self, members: Sequence[ArchiveMember], coco_files: Sequence[ArchiveMember]
    ) -> None:
        self._members_by_path = {_normalise_path(member.path): member for member in members}
        # Image path -> (COCO file name, image record, boxes).
        self._coco_entries: dict[PurePosixPath, tuple[str, _CocoImage, list[Box2D]]] = {}
        paths_by_suffix = defaultdict(list)
        for path in self._members_by_path if coco_files else ():
            for suffix in _list_path_suffixes(path.parts[-MAX_MATCHED_PATH_PARTS:]):
                paths_by_suffix[suffix].append(path)
        for file in coco_files:
            self._add_coco_file(file, paths_by_suffix)

    def _add_coco_file(
        self, file: ArchiveMember, paths_by_suffix: Mapping[PathParts, list[PurePosixPath]]
    ) -> None:
        file_name = str(file.path)
        initial_count = len(self._coco_entries)
        coco = parse_json(
            _CocoFile, file.read(limits.MAX_DATASET_LABEL_BYTES), file_name, COCO_REMEDY
        )
        boxes_by_image = coco.group_boxes_by_image(file_name)
        for image in coco.images:
            # COCO does not specify the base directory of `file_name`. Try the COCO file's
            # directory, then the longest matching path suffix.
            parts = PureWindowsPath(_normalise_path(image.file_name)).parts[
                -MAX_MATCHED_PATH_PARTS:
            ]
            local_path = _normalise_path(file.path.parent.joinpath(*parts))
            if local_path in self._members_by_path:
                matches = [local_path]
            else:
                suffix_matches = map(paths_by_suffix.get, _list_path_suffixes(parts))
                matches = next(filter(None, suffix_matches), [])
            if matches[1:] or (matches and matches[0] in self._coco_entries):
                cause = f"`file_name` {image.file_name} matches several images, or is listed twice"
                remedy = "List each image once, with its directory."
                raise BadInputError(cause, file=file_name, remedy=remedy)
            self._coco_entries |= {
                path: (file_name, image, boxes_by_image[image.id]) for path in matches
            }
        if len(self._coco_entries) == initial_count:
            remedy = "Each `file_name` must share a suffix with an image path in the dataset."
            raise BadInputError(
                "no `file_name` in `images` matches a dataset file",
                file=file_name,
                remedy=remedy,
            )

    def _resolve_image_file(self, label_file: ArchiveMember, relative_path: str) -> ArchiveMember:
        path = posixpath.normpath(label_file.path.parent / relative_path.replace("\\", "/"))
        if file := self._members_by_path.get(_normalise_path(path)):
            return file
        raise BadInputError(
            f"`image` {relative_path!r} is not in the dataset",
            file=str(label_file.path),
            remedy="Give a path relative to the label file's directory, within the dataset.",
        )

    def _get_coco_boxes(
        self, file: ArchiveMember, image_size: tuple[int, int]
    ) -> list[Box2D] | None:
        """Return the COCO boxes of `file`, if any. `image_size` is (width, height) in pixels."""
        if (path := _normalise_path(file.path)) not in self._coco_entries:
            return None
        coco_file_name, record, boxes = self._coco_entries[path]
        declared_size = (record.width or image_size[0], record.height or image_size[1])
        if declared_size != image_size:
            cause = (
                f"`width` and `height` of {file.path} are {declared_size[0]:g} x "
                f"{declared_size[1]:g}, but the image is {image_size[0]} x {image_size[1]} pixels"
            )
            raise BadInputError(
                cause, file=coco_file_name, remedy="Use the images that were labelled."
            )
        return boxes

    def _build_view(self, label_file: ArchiveMember, file_view: _FileView) -> View:
        image_file = self._resolve_image_file(label_file, file_view.image)
        with _open_image(image_file) as image:
            image_size = image.size
        fx, fy, cx, cy = file_view.intrinsics
        if (np.abs(np.divide((cx, cy), image_size) - 0.5) > MAX_PRINCIPAL_POINT_OFFSET).any():
            raise BadInputError(
                f"`intrinsics` put the principal point of {image_file.path} at ({cx:g}, {cy:g}), "
                f"but that image is {image_size[0]} x {image_size[1]} pixels",
                file=str(label_file.path),
                remedy="Give `intrinsics` in pixels of the stored image.",
            )
        transform = np.array(file_view.camera_from_scan)[:3]  # [3, 3] or [3, 4]
        extrinsics = np.zeros((3, 4))
        extrinsics[:, : transform.shape[1]] = transform
        camera = Camera(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]) @ extrinsics, image_size)
        boxes = file_view.boxes_2d
        if boxes is None:
            boxes = self._get_coco_boxes(image_file, image_size)
        return View(image_file, camera, boxes)

    def read_views(
        self, label_file: ArchiveMember, data: bytes
    ) -> tuple[list[View], ReadingOptions]:
        """Parse `data`, the content of `label_file`, into its views and its reading options."""
        document = parse_json(_ViewsFile, data, str(label_file.path), VIEWS_REMEDY)
        return [self._build_view(label_file, view) for view in document.views], document
