"""Export of labelled scans as a coteach3d, labelCloud, SUSTechPOINTS or KITTI dataset."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from numpy import ndarray

from coteach3d.core.geometry.frames import METRES_PER_UNIT, Frame
from coteach3d.core.io.datasets import kitti_export, labelcloud, sustechpoints
from coteach3d.core.io.labels.schema import DATASET_FILE, get_class_key
from coteach3d.core.io.scans.load import READERS_BY_FORMAT, encode_npy, infer_format
from coteach3d.core.io.types import LabelledScan, Scan
from coteach3d.core.schemas.choices import LabelFormat

FileIterator = Iterator[tuple[str, bytes]]  # (relative path, content)

MAX_FLOAT32_COORDINATE = 2000  # metres; up to here, float32 resolves 0.2 mm


def _encode_json(document: Any) -> bytes:
    return json.dumps(document).encode()


def _encode_records(scan: Scan, attributes: dict[str, ndarray]) -> bytes:
    """Return one binary record per point: float32 xyz, then the [N] `attributes`."""
    return np.rec.fromarrays([*scan.xyz.T.astype("<f4"), *attributes.values()]).tobytes()


def _encode_ply(scan: Scan) -> bytes:
    channels = ("red", "green", "blue")
    colours = {} if scan.colour is None else dict(zip(channels, scan.colour.T, strict=True))
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(scan.xyz)}"]
    lines += [f"property float {axis}" for axis in "xyz"]
    lines += [f"property uchar {channel}" for channel in colours]
    return "\n".join([*lines, "end_header\n"]).encode() + _encode_records(scan, colours)


def _encode_xyzi_records(scan: Scan) -> bytes:
    """Return float32 x, y, z and intensity per point. A missing intensity is written as 0."""
    intensity = np.zeros(len(scan.xyz)) if scan.intensity is None else scan.intensity
    return _encode_records(scan, {"intensity": intensity.astype("<f4")})


def _encode_pcd(scan: Scan) -> bytes:
    header = (
        "# .PCD v0.7 - Point Cloud Data file format\nVERSION 0.7\nFIELDS x y z intensity\n"
        f"SIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 1\nWIDTH {len(scan.xyz)}\nHEIGHT 1\n"
        f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(scan.xyz)}\nDATA binary\n"
    )
    return header.encode() + _encode_xyzi_records(scan)


def _convert_to_tool_frame(sample: LabelledScan) -> tuple[LabelledScan, ndarray]:
    """Convert `sample` to metres, z up and near the origin, as labelling tools expect.

    Also return the [3] offset in metres that was subtracted.
    """
    frame = sample.frame
    xyz = frame.points_to_canonical(sample.scan.xyz)
    median = np.median(xyz[:: 1 + len(xyz) // 1000], axis=0)
    origin = np.where(np.abs(median) > MAX_FLOAT32_COORDINATE, median.round(-1), 0)
    boxes = [
        box.model_copy(
            update={
                "center": tuple((frame.get_canonical_transform() @ box.center - origin).tolist()),
                "size": tuple(length * METRES_PER_UNIT[frame.unit] for length in box.size),
                "rotation": tuple(map(tuple, frame.get_gravity_alignment() @ box.get_axes(frame))),
            }
        )
        for box in sample.boxes
    ]
    scan = replace(sample.scan, xyz=xyz - origin)
    return replace(sample, scan=scan, boxes=boxes, frame=Frame()), origin


def _generate_sample_files(format: LabelFormat, stem: str, sample: LabelledScan) -> FileIterator:
    scan = sample.scan
    boxes = sample.boxes
    match format:
        case "coteach3d":
            document: dict[str, Any] = {
                "boxes": [box.model_dump() for box in boxes],
                "unit": sample.frame.unit,
                "up": sample.frame.up,
            }
            if sample.frame.pose:
                document["pose"] = sample.frame.pose
            yield f"{stem}.json", _encode_json(document)
            points = scan.xyz if scan.colour is None else np.c_[scan.xyz, scan.colour / 255]
            yield f"{stem}.npy", encode_npy(points)
        case "labelcloud":
            yield f"labels/{stem}.json", _encode_json(labelcloud.build_label_document(stem, boxes))
            yield f"pointclouds/{stem}.ply", _encode_ply(scan)
        case "sustechpoints":
            yield f"label/{stem}.json", _encode_json(sustechpoints.build_label_document(boxes))
            yield f"lidar/{stem}.pcd", _encode_pcd(scan)
        case "kitti":
            yield from kitti_export.generate_frame_files(stem, boxes, _encode_xyzi_records(scan))


def _allocate_stem(scan_name: str, stem_counts: dict[str, int]) -> str:
    """Return a file stem for `scan_name` that is not in `stem_counts`, and record it there.

    Tools keep all scans in one directory, possibly on a case-insensitive file system.
    """
    stem = PurePosixPath(scan_name).name
    while infer_format(stem) in READERS_BY_FORMAT:
        stem = PurePosixPath(stem).stem
    stem = stem.lstrip(".") or "scan"
    unique_stem = stem
    while unique_stem.casefold() in stem_counts:
        stem_counts[stem.casefold()] += 1
        unique_stem = f"{stem}-{stem_counts[stem.casefold()]}"
    stem_counts[unique_stem.casefold()] = 1
    return unique_stem


def generate_dataset_files(scans: Iterable[LabelledScan], format: LabelFormat) -> FileIterator:
    """Yield the files of `scans` in the layout `format`, then any dataset-level files."""
    stem_counts = {"dataset": 1, "_classes": 1}  # reserved for the dataset-level files
    yaw_is_facing = True
    class_name_by_key: dict[str, str] = {}  # class key -> first spelling
    kitti_names = kitti_export.ClassNameAllocator()
    origins: dict[str, list[float]] = {}
    stems = []
    frame = Frame()  # of the last scan; a coteach3d label file overrides it for its own scan
    for sample in scans:
        stem = _allocate_stem(sample.name, stem_counts)
        yaw_is_facing = yaw_is_facing and sample.yaw_is_facing
        stems.append(stem)
        boxes = []
        for box in sample.boxes:
            class_name = class_name_by_key.setdefault(get_class_key(box.label), box.label)
            label = kitti_names.allocate_name(class_name) if format == "kitti" else class_name
            boxes.append(box.model_copy(update={"label": label}))
        sample = replace(sample, boxes=boxes)
        if format != "coteach3d":
            sample, origin = _convert_to_tool_frame(sample)
            origins |= {stem: origin.tolist()} if origin.any() else {}
        frame = sample.frame
        yield from _generate_sample_files(format, stem, sample)
    metadata: dict[str, Any] = {"unit": frame.unit, "up": frame.up}
    metadata |= {"origins": origins} if origins else {}
    if yaw_is_facing != (format == "kitti"):
        metadata["yaw_is_facing"] = yaw_is_facing
    if format == "labelcloud":
        settings = labelcloud.build_settings_document(list(class_name_by_key.values()))
        yield f"labels/{labelcloud.SETTINGS_FILE}", _encode_json(settings)
    if format == "kitti":
        yield from kitti_export.generate_split_files(stems)
        metadata |= {"rename": renames} if (renames := kitti_names.get_renames()) else {}
    yield DATASET_FILE, _encode_json(metadata)
