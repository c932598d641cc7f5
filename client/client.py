"""The HTTP client of a coteach3d service, with one method per API operation."""

import hashlib
import io
import os
import tempfile
import uuid
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from coteach3d.client.datasets import (
    DatasetSource,
    encode_fields,
    sanitize_file_name,
    submit_dataset,
)
from coteach3d.client.errors import parse_error_response
from coteach3d.client.export_path import check_export_suffix
from coteach3d.client.jobs import Job, build_job_path
from coteach3d.client.options import (
    ClassNames,
    DatasetOptions,
    DetectOptions,
    LearnOptions,
    TrainOptions,
)
from coteach3d.client.responses import DatasetReport, Detection, Models, Version
from coteach3d.client.transport import Transport, validate_path_segment
from coteach3d.core.errors import BadInputError, ProblemError, TooLargeError, UnavailableError
from coteach3d.core.io.limits import MAX_SCAN_BYTES
from coteach3d.core.model.checksum import add_checksum
from coteach3d.core.schemas.choices import PromotionPolicy
from coteach3d.core.schemas.class_names import join_class_names
from coteach3d.core.schemas.health import Readiness
from coteach3d.core.schemas.jobs import JobStatus
from coteach3d.core.schemas.media_types import BINARY_MEDIA_TYPE
from coteach3d.core.schemas.registry import REMAINING_CHECK_SETS_HEADER, Activation, StoredDataset

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

DEFAULT_URL = "http://127.0.0.1:8000"
PAGE_SIZE = 200


def _join_class_names(class_names: ClassNames) -> str:
    return class_names if isinstance(class_names, str) else join_class_names(class_names)


def _encode_npy(points: "ArrayLike") -> bytes:
    import numpy as np  # slow to import, and a caller with an array has already imported it

    buffer = io.BytesIO()
    try:
        np.save(buffer, np.asarray(points), allow_pickle=False)
    except ValueError as error:
        raise BadInputError(
            "the scan is not an array of numbers", remedy="Pass [N, 3] points, a path or bytes."
        ) from error
    return buffer.getvalue()


def _read_scan_file(path: Path) -> bytes:
    if (file_size := path.stat().st_size) > MAX_SCAN_BYTES:
        cause = (
            f"the file size of {file_size:,} bytes exceeds the limit of {MAX_SCAN_BYTES:,} bytes"
        )
        raise TooLargeError(cause, file=path.name, remedy="Split or downsample the scan.")
    return path.read_bytes()


class Client:
    """A thread-safe client of one coteach3d service.

    `url` and `key` default to COTEACH3D_URL and COTEACH3D_KEY. `timeout` is the read and write
    timeout in seconds. `retry_seconds` limits the retries of a request, from its first failure.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        timeout: float = 1800,  # the service validates a whole dataset before it responds
        retry_seconds: float = 30,
        progress: bool = True,
    ) -> None:
        url = url or os.environ.get("COTEACH3D_URL") or DEFAULT_URL
        api_key = os.environ.get("COTEACH3D_KEY") if key is None else key
        self._transport = Transport(url, api_key, timeout, retry_seconds)
        self._request_json = self._transport.request_json
        self._show_progress = progress
        self.url = self._transport.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def ready(self) -> Readiness:
        """Return the active version and device. Raise UnavailableError if none is serving."""
        return Readiness.model_validate(self._request_json("GET", "/readyz"))

    def detect(
        self,
        scan: "str | os.PathLike[str] | bytes | ArrayLike",
        **options: Unpack[DetectOptions],
    ) -> Detection:
        """Detect boxes in `scan`: a path, a file's bytes (with `format`), or [N, 3] points."""
        fields = encode_fields(options)
        file_name = None
        if isinstance(scan, str | os.PathLike):
            path = Path(scan)
            file_name = path.name
            content = _read_scan_file(path)
            if extension := sanitize_file_name(path.suffix[1:]):
                fields.setdefault("format", extension)
        elif isinstance(scan, bytes):
            content = scan
        else:
            content = _encode_npy(scan)
            fields["format"] = "npy"
        try:
            # The service parses a raw body faster than a multipart form.
            response = self._request_json("POST", "/detect", content=content, params=fields)
        except ProblemError as error:
            error.file = error.file and (file_name or "the scan")
            raise
        return Detection.model_validate(response)

    def _parse_job(self, response: dict[str, Any]) -> Job:
        return Job.from_response(response, self._transport, self._show_progress)

    def _post_dataset(self, path: str, dataset: DatasetSource, **options: Any) -> dict[str, Any]:
        for option_name in ("classes", "labelled"):
            if options.get(option_name) is not None:
                options[option_name] = _join_class_names(options[option_name]) or None
        return submit_dataset(self._transport, path, dataset, options, self._show_progress)

    def _submit_job(self, path: str, dataset: DatasetSource, **options: Any) -> Job:
        return self._parse_job(self._post_dataset(path, dataset, **options))

    def check(
        self,
        dataset: DatasetSource,
        classes: ClassNames | None = None,
        *,
        base: bool = False,
        **options: Any,
    ) -> DatasetReport:
        """Validate `dataset` as `learn` would, or as `train` would if `base`. Create no job."""
        path = "/models" if base else "/classes"
        response = self._post_dataset(path, dataset, classes=classes, dry_run=True, **options)
        return DatasetReport.model_validate(response)

    def learn(
        self, dataset: DatasetSource, classes: ClassNames, **options: Unpack[LearnOptions]
    ) -> Job:
        """Submit a job that adds `classes` to the active version, or to `parent`."""
        return self._submit_job("/classes", dataset, classes=classes, **options)

    def train(
        self, dataset: DatasetSource, classes: ClassNames, **options: Unpack[TrainOptions]
    ) -> Job:
        """Submit a job that trains a base version, which detects only `classes`."""
        return self._submit_job("/models", dataset, classes=classes, **options)

    def evaluate(
        self, dataset: DatasetSource, version: int | None = None, **options: Unpack[DatasetOptions]
    ) -> Job:
        """Submit a job that computes `scores` for `version`, by default the active version."""
        version = self.active() if version is None else version
        return self._submit_job(f"/models/{version}/evaluate", dataset, **options)

    def retire(
        self,
        classes: ClassNames,
        *,
        parent: int | None = None,
        promote: PromotionPolicy | None = None,
    ) -> Job:
        """Submit a job that creates a version without `classes`."""
        body = encode_fields(
            {"classes": _join_class_names(classes), "parent": parent, "promote": promote}
        )
        headers = {"Idempotency-Key": uuid.uuid4().hex}
        response = self._request_json("POST", "/classes/retire", json=body, headers=headers)
        return self._parse_job(response)

    def job(self, job_id: str) -> Job:
        return self._parse_job(self._request_json("GET", build_job_path(job_id)))

    def cancel(self, job_id: str) -> Job:
        return self._parse_job(self._request_json("POST", f"{build_job_path(job_id)}/cancel"))

    def _fetch_pages(self, path: str, **query: Any) -> Iterator[dict[str, Any]]:
        cursor = None
        while True:
            params = encode_fields(query | {"limit": PAGE_SIZE, "after": cursor})
            page = self._request_json("GET", path, params=params)
            yield page
            if (cursor := page["next"]) is None:
                return

    def jobs(self, status: JobStatus | str | None = None) -> Iterator[Job]:
        """Yield the jobs, newest first, fetching one page at a time."""
        for page in self._fetch_pages("/jobs", status=status):
            yield from map(self._parse_job, page["jobs"])

    def history(self) -> Iterator[Activation]:
        """Yield each change of the active version, newest first."""
        for page in self._fetch_pages("/history"):
            yield from map(Activation.model_validate, page["history"])

    def datasets(self) -> Iterator[StoredDataset]:
        for page in self._fetch_pages("/datasets"):
            yield from map(StoredDataset.model_validate, page["datasets"])

    def models(self) -> Models:
        """Return every version, the active version's number and the rollback target."""
        pages = list(self._fetch_pages("/models"))
        return Models(
            active=pages[-1]["active"],
            rollback_to=pages[-1]["rollback_to"],
            versions=[version for page in pages for version in page["versions"]],
        )

    def active(self) -> int:
        """Return the active version's number."""
        return self._request_json("GET", "/models", params={"limit": 1})["active"]

    def version(self, version: int | None = None) -> Version:
        """Return the details of `version`, by default the active version."""
        version = self.active() if version is None else version
        return Version.model_validate(self._request_json("GET", f"/models/{version}"))

    def _switch_version(self, path: str, expected_active: int | None, reason: str | None) -> int:
        if expected_active is None:
            expected_active = self.active()
        body = {"expected_active": expected_active, "reason": reason or None}
        return self._request_json("POST", path, json=body, idempotent=False)["active"]

    def activate(
        self, version: int, *, expected_active: int | None = None, reason: str | None = None
    ) -> int:
        """Activate `version`, and return its number once it is serving.

        Raise ConflictError unless `expected_active`, by default the current version, is active.
        """
        return self._switch_version(f"/models/{version}/activate", expected_active, reason)

    def rollback(self, *, expected_active: int | None = None, reason: str | None = None) -> int:
        """Reactivate the previously active version, and return its number."""
        return self._switch_version("/rollback", expected_active, reason)

    def export(self, path: str | os.PathLike[str], version: int | None = None) -> Path:
        """Write `version`, by default the active version, to the new file `path` atomically."""
        output_path = Path(path)
        check_export_suffix(output_path)
        version_info = self.version(version)
        route = f"/models/{version_info.version}/export"
        stored_content = self._transport.request_raw("GET", route).content
        if hashlib.sha256(stored_content).hexdigest() != version_info.sha256:
            raise UnavailableError(
                f"the download fails its checksum; expected SHA-256 {version_info.sha256}",
                remedy="Retry the export.",
            )
        content = add_checksum(stored_content)  # a version that commit e42b367 stored has none
        if output_path.exists() and not (
            output_path.is_file() and output_path.read_bytes() in (content, stored_content)
        ):
            raise BadInputError(
                f"the path contains another file, not an export of version {version_info.version}",
                file=str(output_path),
                remedy="Export to a path that does not exist.",
            )
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output_path.parent) as directory:
            temporary_path = Path(directory, output_path.name)
            temporary_path.write_bytes(content)
            return temporary_path.replace(output_path)

    def import_version(self, path: str | os.PathLike[str]) -> Version:
        """Add the exported file `path` as a new, inactive version."""
        with Path(path).open("rb") as file:
            form_files = {"file": (sanitize_file_name(Path(path).name), file, BINARY_MEDIA_TYPE)}
            response = self._request_json(
                "POST", "/models/import", files=form_files, idempotent=False
            )
        return Version.model_validate(response)

    def delete_version(self, version: int) -> None:
        self._request_json("DELETE", f"/models/{version}", idempotent=False)

    def delete_dataset(self, sha256: str) -> list[int]:
        """Delete dataset `sha256`. Return the versions whose check sets still hold its scans.

        `delete_check_set` deletes those.
        """
        path = f"/datasets/{validate_path_segment(sha256)}"
        response = self._transport.request_raw("DELETE", path, idempotent=False)
        if response.status_code != HTTPStatus.NO_CONTENT:
            raise parse_error_response(response)
        version_numbers = response.headers.get_list(REMAINING_CHECK_SETS_HEADER, split_commas=True)
        return list(map(int, version_numbers))

    def delete_check_set(self, version: int) -> dict[int, list[str]]:
        """Delete the check sets of `version`. Return, by version, the classes left without one."""
        response = self._request_json("DELETE", f"/models/{version}/check-set", idempotent=False)
        return {
            int(version_number): class_names
            for version_number, class_names in response["unjudged"].items()
        }
