"""Dataset upload: as a multipart form, or to object storage by a presigned URL."""

import json
import os
import stat
import tempfile
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePath
from typing import Any

from coteach3d.client.progress import show_upload_progress
from coteach3d.client.transport import Transport
from coteach3d.core.errors import BadInputError, ProblemError
from coteach3d.core.io.archives import UNIX_MODE_SHIFT, list_directory_members
from coteach3d.core.schemas.media_types import BINARY_MEDIA_TYPE

DatasetSource = str | os.PathLike[str]  # a zip, a directory, or s3://bucket/prefix/

MIN_PRESIGNED_UPLOAD_BYTES = 64 << 20
MAX_PRESIGNED_UPLOAD_BYTES = 5 << 30  # S3's limit for one PUT


def sanitize_file_name(file_name: str | PurePath) -> str:
    """Replace the bytes of `file_name` that are not UTF-8, which forms and zips require."""
    return os.fsencode(file_name).decode(errors="replace")


@contextmanager
def _zip_if_directory(dataset_path: Path) -> Iterator[Path]:
    """Yield `dataset_path` if it is a file, else a temporary zip of that directory."""
    if dataset_path.is_file():
        yield dataset_path
        return
    if not dataset_path.is_dir():
        raise BadInputError(
            "there is no such file or directory",
            file=str(dataset_path),
            remedy="A dataset is a zip, a directory or an s3:// URL.",
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        zip_path = Path(temporary_directory, f"{dataset_path.resolve().name}.zip")
        # Uncompressed, since coordinates compress poorly.
        with zipfile.ZipFile(zip_path, "w", strict_timestamps=False) as archive:
            for member in list_directory_members(dataset_path):
                entry_name = sanitize_file_name(member.path)
                if member.is_link:  # stored as a link, which the service names in a warning
                    entry = zipfile.ZipInfo(entry_name)
                    entry.external_attr = stat.S_IFLNK << UNIX_MODE_SHIFT
                    archive.writestr(entry, member.read_prefix(member.size))
                else:
                    archive.write(dataset_path / member.path, entry_name)
        yield zip_path


def _to_json_compatible(value: Any) -> Any:
    """Convert a NumPy scalar or array, or a mapping that is not a dict, to built-in types."""
    return dict(value) if isinstance(value, Mapping) else value.tolist()


def encode_fields(options: Mapping[str, Any]) -> dict[str, str]:
    """Encode the `options` that are not None as strings, for a form, a query or a JSON body."""
    return {
        name: value if isinstance(value, str) else json.dumps(value, default=_to_json_compatible)
        for name, value in options.items()
        if value is not None
    }


def _upload_to_object_storage(transport: Transport, zip_path: Path, show_progress: bool) -> str:
    """Upload `zip_path` by a presigned URL, and return its s3:// URL."""
    upload = transport.request_json("POST", "/uploads", json={"files": ["dataset.zip"]})
    with show_upload_progress(show_progress) as open_file, open_file(zip_path) as content:
        transport.upload_object(upload["urls"]["dataset.zip"], content, zip_path.stat().st_size)
    return upload["source"]


def _resolve_s3_urls(
    transport: Transport, sources: Mapping[str, str | Path], show_progress: bool
) -> dict[str, str] | None:
    """Return the s3:// URL of each of `sources`, uploading those that are local zips.

    Return None if the zips should be sent in a multipart request instead.
    """
    zip_sizes = [source.stat().st_size for source in sources.values() if isinstance(source, Path)]
    are_all_local = len(zip_sizes) == len(sources)
    if (
        are_all_local
        and not MIN_PRESIGNED_UPLOAD_BYTES <= max(zip_sizes) <= MAX_PRESIGNED_UPLOAD_BYTES
    ):
        return None
    try:
        return {
            field_name: (
                _upload_to_object_storage(transport, source, show_progress)
                if isinstance(source, Path)
                else source
            )
            for field_name, source in sources.items()
        }
    except ProblemError:  # the service has no object storage, or the client cannot reach it
        if are_all_local:
            return None
        raise


def submit_dataset(
    transport: Transport,
    path: str,
    dataset: DatasetSource,
    options: Mapping[str, Any],
    show_progress: bool,
) -> dict[str, Any]:
    """POST `dataset` and `options` to `path`, with an idempotency key so retries create one job."""
    options = {name: value for name, value in options.items() if value is not None}
    provided_sources = {"file": dataset, "validation": options.pop("validation", None)}
    headers = {"Idempotency-Key": uuid.uuid4().hex}
    with ExitStack() as stack:
        sources: dict[str, str | Path] = {
            field_name: (
                str(source)
                if str(source).startswith("s3://")
                else stack.enter_context(_zip_if_directory(Path(source)))
            )
            for field_name, source in provided_sources.items()
            if source is not None
        }
        if s3_urls := _resolve_s3_urls(transport, sources, show_progress):
            body = encode_fields(options) | {"source": s3_urls.pop("file")} | s3_urls
            return transport.request_json("POST", path, json=body, headers=headers)
        open_file = stack.enter_context(show_upload_progress(show_progress))
        form_files = {
            field_name: (
                sanitize_file_name(Path(source).name),
                stack.enter_context(open_file(Path(source))),
                BINARY_MEDIA_TYPE,
            )
            for field_name, source in sources.items()
        }
        return transport.request_json(
            "POST", path, files=form_files, data=encode_fields(options), headers=headers
        )
