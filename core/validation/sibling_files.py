"""The label file and `dataset.json` beside a scan that is inspected on its own."""

import json
import unicodedata
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from coteach3d.core.io.archives import ArchiveMember, make_file_member
from coteach3d.core.io.labels.schema import DATASET_FILE
from coteach3d.core.io.limits import MAX_JSON_SCAN_BYTES
from coteach3d.core.io.scans.load import infer_format


def _has_box_labels(label_file: ArchiveMember, is_scan: bool) -> bool:
    """Return False for a JSON scan without `boxes`, and for a label file that has only `views`."""
    with suppress(ValueError, RecursionError):  # the dataset reader reports these
        match json.loads(label_file.read_prefix(MAX_JSON_SCAN_BYTES)):
            case {"boxes": _}:
                return True
            case {"views": _} | {"points": _} | {"x": _} | [[*_] | {"x": _}, *_]:
                return False
    return not is_scan


def list_labelled_scan_members(scan_path: Path, format: str | None) -> list[ArchiveMember]:
    """Return the files of a dataset of only `scan_path`, or [] if it has no file of 3D labels.

    `format`, if set, replaces the scan's extension.
    """
    directory = scan_path.parent
    stems = {unicodedata.normalize("NFC", stem) for stem in (scan_path.stem, scan_path.name)}
    label_paths = [
        path
        for path in sorted(directory.glob("*.json", case_sensitive=False))
        if unicodedata.normalize("NFC", path.stem) in stems and path.is_file()
    ]
    if not any(
        _has_box_labels(make_file_member(path, directory), is_scan=path == scan_path)
        for path in label_paths
    ):
        return []
    scan_file = make_file_member(scan_path, directory)
    extension = format.lower().removeprefix(".") if format else infer_format(scan_path.name)
    if extension != infer_format(scan_path.name):
        scan_file = replace(scan_file, path=PurePosixPath(f"{scan_path.stem}.{extension}"))
    other_paths = {*label_paths, directory / DATASET_FILE} - {scan_path}
    return [
        scan_file,
        *(make_file_member(path, directory) for path in sorted(other_paths) if path.is_file()),
    ]
