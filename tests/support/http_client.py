"""A minimal HTTP client for tests: one method per endpoint, no retries, raw JSON responses."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

JsonObject = dict[str, Any]

POLL_INTERVAL_SECONDS = 0.5


class ServiceError(Exception):
    def __init__(self, problem: JsonObject) -> None:
        super().__init__(problem["detail"])
        self.status_code: int = problem["status"]
        self.problem = problem


class Client:
    def __init__(self, url: str, key: str | None = None) -> None:
        # trust_env=False ignores proxy variables, so that requests stay on loopback.
        self.http = httpx.Client(
            base_url=url,
            timeout=httpx.Timeout(600, connect=5),
            trust_env=False,
            headers={"Authorization": f"Bearer {key}"} if key else {},
        )

    def _send_request(self, method: str, endpoint_path: str, **request_options: Any) -> JsonObject:
        response = self.http.request(method, endpoint_path, **request_options)
        if response.is_error:
            raise ServiceError(response.json())
        return response.json()

    def _upload_file(
        self, endpoint_path: str, main_file_path: Path, options: dict[str, Any]
    ) -> JsonObject:
        """POST `main_file_path` as multipart form data. Paths in `options` are also uploaded."""
        paths_by_field = {"file": main_file_path} | {
            field_name: value for field_name, value in options.items() if isinstance(value, Path)
        }
        form_fields = {
            field_name: json.dumps(value) if isinstance(value, dict) else value
            for field_name, value in options.items()
            if field_name not in paths_by_field
        }
        with ExitStack() as stack:
            uploads = {
                field_name: (file_path.name, stack.enter_context(file_path.open("rb")))
                for field_name, file_path in paths_by_field.items()
            }
            return self._send_request("POST", endpoint_path, files=uploads, data=form_fields)

    def detect(self, scan_path: Path, **options: Any) -> JsonObject:
        return self._upload_file("/detect", scan_path, options)

    def learn(self, dataset_path: Path, classes: Sequence[str], **options: Any) -> JsonObject:
        return self._upload_file(
            "/classes", dataset_path, {"classes": ",".join(classes), **options}
        )

    def retire(self, classes: Sequence[str], **options: Any) -> JsonObject:
        return self._send_request(
            "POST", "/classes/retire", json={"classes": list(classes), **options}
        )

    def train(self, dataset_path: Path, classes: Sequence[str], **options: Any) -> JsonObject:
        return self._upload_file("/models", dataset_path, {"classes": ",".join(classes), **options})

    def evaluate(self, version: int, dataset_path: Path, **options: Any) -> JsonObject:
        return self._upload_file(f"/models/{version}/evaluate", dataset_path, options)

    def list_jobs(self) -> list[JsonObject]:
        return self._send_request("GET", "/jobs")["jobs"]

    def get_job(self, job_id: str) -> JsonObject:
        return self._send_request("GET", f"/jobs/{job_id}")

    def cancel_job(self, job_id: str) -> JsonObject:
        return self._send_request("POST", f"/jobs/{job_id}/cancel")

    def watch_job(self, job_id: str) -> Iterator[JsonObject]:
        """Poll the job and yield each state, up to and including its terminal state."""
        while (job := self.get_job(job_id))["status"] in ("queued", "running"):
            yield job
            time.sleep(POLL_INTERVAL_SECONDS)
        yield job

    def list_models(self) -> JsonObject:
        return self._send_request("GET", "/models")

    def delete_check_set(self, version: int) -> JsonObject:
        return self._send_request("DELETE", f"/models/{version}/check-set")

    def activate(self, version: int, expected_active: int) -> int:
        body = {"expected_active": expected_active}
        return self._send_request("POST", f"/models/{version}/activate", json=body)["active"]

    def rollback(self, expected_active: int) -> int:
        body = {"expected_active": expected_active}
        return self._send_request("POST", "/rollback", json=body)["active"]
