"""Readers for SUN RGB-D and ScanNet, as preprocessed by VoteNet, SDCoT and mmdetection3d."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from coteach3d.core.errors import BadInputError
from coteach3d.core.io.archives import ArchiveMember
from coteach3d.core.io.datasets import pickles
from coteach3d.core.io.datasets.box_fit import count_points_by_convention
from coteach3d.core.io.datasets.index import (
    DatasetEntry,
    DatasetIndex,
    MembersByPath,
    ParsedLabels,
    check_box_count,
    read_lines,
    wrap_parse_errors,
)
from coteach3d.core.io.labels.schema import DATASET_FILE, Box
from coteach3d.core.io.limits import (
    MAX_BOXES_PER_SCAN,
    MAX_DATASET_FILES,
    MAX_DATASET_LABEL_BYTES,
    MAX_LABEL_BYTES,
)
from coteach3d.core.io.options import ReadingOptions
from coteach3d.core.io.scans.arrays import decode_npy

# In the order of VoteNet's class ids.
# fmt: off
CLASSES_BY_DATASET = {
    "sunrgbd": ("bed", "table", "sofa", "chair", "toilet", "desk", "dresser", "night_stand",
                "bookshelf", "bathtub"),
    "scannet": ("cabinet", "bed", "chair", "sofa", "table", "door", "window", "bookshelf",
                "picture", "counter", "desk", "curtain", "refrigerator", "showercurtain", "toilet",
                "sink", "bathtub", "otherfurniture"),
}
# fmt: on
NYU40_IDS = (3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 14, 16, 24, 28, 33, 34, 36, 39)  # per ScanNet class
VOTENET_SUNRGBD_NAMES = dict(enumerate(CLASSES_BY_DATASET["sunrgbd"]))
SDCOT_SUNRGBD_NAMES = dict(enumerate(sorted(CLASSES_BY_DATASET["sunrgbd"])))
VOTENET_SCANNET_NAMES = dict(zip(NYU40_IDS, CLASSES_BY_DATASET["scannet"], strict=True))
INFO_FILE_PATTERN = re.compile(r"(sunrgbd|scannet)_infos_(train|val)\.pkl")
SIX_COLUMN_OPTIONS = ReadingOptions(columns="6")
# mmdetection3d's id and name of the ScanNet classes that it spells differently.
SCANNET_ALIASES = {(13, "showercurtrain"): "showercurtain", (17, "garbagebin"): "otherfurniture"}


def _build_boxes(
    box_array: ndarray, class_ids: ndarray, class_names: Mapping[int, str]
) -> list[Box]:
    """Convert `box_array` [M, 6 or 7] (center, size in metres, optional yaw) and `class_ids` [M].

    Sizes are clipped to at least 1 mm, because a flat object's box may have zero thickness.
    """
    if unknown_ids := set(class_ids.tolist()) - class_names.keys():
        raise ValueError(
            f"a class id is {min(unknown_ids):g}; expected one of {sorted(class_names)}"
        )
    return [
        Box(
            label=class_names[int(class_id)],
            center=tuple(box[:3]),
            size=tuple(np.abs(box[3:6]).clip(1e-3)),
            yaw=box[6] if len(box) > 6 else 0,
        )
        for box, class_id in zip(
            box_array.astype(np.float64), check_box_count(class_ids.tolist()), strict=True
        )
    ]


def _assume_class_names(
    index: DatasetIndex, dataset_name: str, class_names: Mapping[int, str]
) -> Mapping[int, str]:
    """Return `class_names`, and warn once in `index` that no label file confirms them."""
    names_text = ", ".join(f"{class_id}={name}" for class_id, name in class_names.items())
    warning = (
        f"the labels store class ids without names, so those of {dataset_name} are assumed: "
        f"{names_text}. For other classes, set `rename` in {DATASET_FILE}"
    )
    if warning not in index.warnings:
        index.warnings.append(warning)
    return class_names


def _load_sunrgbd_labels(
    file: ArchiveMember, class_names: Mapping[int, str] | None
) -> ParsedLabels:
    """Read a `_bbox.npy` file. `class_names` is None if the order of the class ids is unknown."""
    if class_names is None:
        raise BadInputError(
            f"the directory name {file.path.parent.name!r} does not show whether the class ids "
            "are VoteNet's or SDCoT's",
            file=str(file.path),
            remedy="Keep the directory name that the preprocessing script created.",
        )
    with wrap_parse_errors(file.path):
        table = decode_npy(file.read(MAX_LABEL_BYTES)).reshape(-1, 8)
        box_array = table[:, :7] * [1, 1, 1, 2, 2, 2, -1]  # stored as half sizes and clockwise yaw
        boxes = _build_boxes(box_array, table[:, 7], class_names)
        return ParsedLabels("sunrgbd", boxes, unit="m", up="z")


def _load_scannet_labels(file: ArchiveMember, class_names: Mapping[int, str]) -> ParsedLabels:
    with wrap_parse_errors(file.path):
        table = decode_npy(file.read(MAX_LABEL_BYTES)).reshape(-1, 7)
        boxes = _build_boxes(table[:, :6], table[:, 6], class_names)
        return ParsedLabels("scannet", boxes, unit="m", up="z")


def add_votenet_entries(index: DatasetIndex, members_by_path: MembersByPath) -> None:
    """Add to `index` an entry for each `_bbox.npy` in `members_by_path` that has a scan.

    VoteNet stores both ScanNet splits in a directory named train, so scannetv2_train.txt and
    scannetv2_val.txt take precedence over the directory name.
    """
    split_by_scene: dict[str, str] = {}
    for path, file in members_by_path.items():
        if list_match := re.fullmatch(r"scannetv2_(train|val)\.txt", path.name):
            with wrap_parse_errors(path):
                split_by_scene |= dict.fromkeys(map(str.strip, read_lines(file)), list_match[1])
    for path, file in members_by_path.items():
        if (stem := path.name.removesuffix("_bbox.npy")) == path.name:
            continue
        directory_name = path.parent.name
        split_match = re.search(r"(?:^|_)(train|val)(?:_|$)", directory_name)
        split = split_match[1] if split_match else None
        if scan_file := members_by_path.get(path.with_name(f"{stem}_pc.npz")):
            class_names = None
            if path.with_name(f"{stem}_votes.npz") in members_by_path or (
                "_votes_" in directory_name
            ):
                class_names = _assume_class_names(index, "sunrgbd", VOTENET_SUNRGBD_NAMES)
            elif "sunrgbd_v1_pc_bbox" in directory_name:
                class_names = _assume_class_names(index, "sunrgbd", SDCOT_SUNRGBD_NAMES)
            load_labels = partial(_load_sunrgbd_labels, file, class_names)
            index.entries.append(DatasetEntry(str(path), scan_file, load_labels, split))
        elif scan_file := members_by_path.get(path.with_name(f"{stem}_vert.npy")):
            class_names = _assume_class_names(index, "scannet", VOTENET_SCANNET_NAMES)
            load_labels = partial(_load_scannet_labels, file, class_names)
            split = split_by_scene.get(stem, split)
            index.entries.append(DatasetEntry(str(path), scan_file, load_labels, split))


def _read_class_names(document: Any) -> dict[int, str]:
    """Return the name of each class id in the mmdetection3d info `document`, if it stores any."""
    if isinstance(document, list):
        annotations = (info.get("annos", {}) for info in document[:MAX_DATASET_FILES])
        columns = [
            (record["class"], record["name"])
            for record in annotations
            if "name" in record and record.get("gt_num") != 0
        ]
    else:
        categories = document.get("metainfo", {}).get("categories", {})
        columns = [(list(categories.values()), list(categories))]
    class_names: dict[int, str] = {}
    for stored_ids, stored_names in columns:
        class_ids = map(int, pickles.to_flat_array(stored_ids, MAX_BOXES_PER_SCAN))
        for class_id, name in zip(class_ids, pickles.to_strings(stored_names), strict=True):
            # A negative id marks an ignored class.
            if class_id >= 0 and class_names.setdefault(class_id, name) != name:
                raise ValueError(
                    f"class id {class_id} is named both {class_names[class_id][:100]!r} "
                    f"and {name[:100]!r}"
                )
    return {
        class_id: SCANNET_ALIASES.get((class_id, name), name)
        for class_id, name in class_names.items()
    }


def _load_info_labels(
    info_file: ArchiveMember,
    dataset_name: str,
    class_names: Mapping[int, str],
    info: dict[str, Any],
    yaw_sign: int,
) -> ParsedLabels:
    """Parse `info`, one scan's record in the mmdetection3d `info_file`. Scale yaw by `yaw_sign`."""
    column_count = 7 if dataset_name == "sunrgbd" else 6
    annotations = info.get("annos", info)
    with wrap_parse_errors(info_file.path):
        if "annos" in info:
            fields = [annotations.get(key, []) for key in ("gt_boxes_upright_depth", "class")]
        else:
            instances = check_box_count(info["instances"])
            fields = [
                [instance[key] for instance in instances] for key in ("bbox_3d", "bbox_label_3d")
            ]
        box_array, class_ids = (
            pickles.to_flat_array(field, 7 * MAX_BOXES_PER_SCAN) for field in fields
        )
        box_array = box_array.reshape(-1, column_count) * [*[1] * 6, yaw_sign][:column_count]
        alignment = None
        if dataset_name == "scannet":
            alignment = pickles.to_flat_array(annotations["axis_align_matrix"], 16).reshape(4, 4)
            if not np.abs(alignment).max() < 1e6:
                raise ValueError(
                    f"axis_align_matrix has a value of magnitude {np.abs(alignment).max():g}; "
                    "expected less than 1e6"
                )
        boxes = _build_boxes(box_array[class_ids >= 0], class_ids[class_ids >= 0], class_names)
        return ParsedLabels(
            dataset_name, boxes, SIX_COLUMN_OPTIONS, boxes_from_scan=alignment, unit="m", up="z"
        )


def _select_yaw_sign(
    entries: Sequence[DatasetEntry], clockwise_entries: Sequence[DatasetEntry]
) -> Sequence[DatasetEntry]:
    """Return whichever of `entries` and `clockwise_entries` has more points in most boxes.

    mmdetection3d 1.0 reversed the yaw direction without changing the file format.
    """
    point_counts, clockwise_point_counts = count_points_by_convention(entries, clockwise_entries)
    vote_margin = np.sign(point_counts - clockwise_point_counts).sum()
    return entries if vote_margin >= 0 else clockwise_entries


def add_info_file_entries(
    index: DatasetIndex, info_file: ArchiveMember, members_by_path: MembersByPath
) -> None:
    """Add to `index` the scans in `members_by_path` that the mmdetection3d `info_file` lists."""
    dataset_name, _, split = info_file.path.stem.split("_")
    entries_by_yaw_sign: dict[int, list[DatasetEntry]] = {1: [], -1: []}
    with wrap_parse_errors(info_file.path):
        document = pickles.parse_pickle(info_file.read(MAX_DATASET_LABEL_BYTES))
        is_legacy = isinstance(document, list)  # before mmdetection3d 1.1
        class_names = _read_class_names(document) or _assume_class_names(
            index, dataset_name, dict(enumerate(CLASSES_BY_DATASET[dataset_name]))
        )
        load_info = partial(_load_info_labels, info_file, dataset_name, class_names)
        for info in (document if is_legacy else document["data_list"])[:MAX_DATASET_FILES]:
            stored_path = info["pts_path"] if is_legacy else info["lidar_points"]["lidar_path"]
            path = (
                info_file.path.parent
                / "points"
                / stored_path[-255:].replace("\\", "/").rpartition("/")[2]
            )
            if path in members_by_path:
                for yaw_sign, entries in entries_by_yaw_sign.items():
                    load_labels = partial(load_info, info, yaw_sign)
                    entries.append(
                        DatasetEntry(str(path), members_by_path[path], load_labels, split)
                    )
            else:
                cause = f"the scan {path} is missing"
                index.add_problem(info_file.path, cause, "Add the points directory.")
    if is_legacy and dataset_name == "sunrgbd":
        index.entries += _select_yaw_sign(entries_by_yaw_sign[1], entries_by_yaw_sign[-1])
    else:
        index.entries += entries_by_yaw_sign[1]
