"""The client's job object: a snapshot that can be refreshed, polled and cancelled."""

import math
import time
from collections.abc import Iterator
from typing import Any

from pydantic import PrivateAttr

from coteach3d.client.progress import show_job_progress
from coteach3d.client.responses import JobResponse
from coteach3d.client.transport import Transport, validate_path_segment
from coteach3d.core.errors import ProblemError
from coteach3d.core.schemas.evaluation import EvaluationReport
from coteach3d.core.schemas.jobs import JobKind, JobStatus

POLL_INTERVAL_SECONDS = 0.5
POLL_TIMEOUT_SECONDS = 60  # a slower response means that the replica is down
MAX_OUTAGE_SECONDS = 600  # jobs resume after a service restart, so polling tolerates one
FINAL_STATUSES = (JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.CANCELLED)


class JobError(ProblemError):
    """A job that was waited for has failed, or was cancelled."""

    def __init__(self, cause: str, job: "Job | None" = None) -> None:
        super().__init__(cause)
        self.job = job


def build_job_path(job_id: str) -> str:
    return f"/jobs/{validate_path_segment(job_id)}"


class Job(JobResponse):
    """A job as last fetched, with the transport to refresh, poll or cancel it."""

    _transport: Transport = PrivateAttr()
    _show_progress: bool = PrivateAttr()

    @classmethod
    def from_response(
        cls, response: dict[str, Any], transport: Transport, show_progress: bool
    ) -> "Job":
        job = cls.model_validate(response)
        job._transport = transport
        job._show_progress = show_progress
        return job

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        for field_name in ("id", "kind", "status", "progress", "version", "promoted", "reason"):
            yield field_name, getattr(self, field_name)

    @property
    def ended(self) -> bool:
        # `finished_at` covers a final status that only a newer service version defines.
        return self.status in FINAL_STATUSES or self.finished_at is not None

    @property
    def scores(self) -> EvaluationReport:
        """The scores of a succeeded evaluation. Raises JobError for any other job."""
        if (self.kind, self.status) != (JobKind.EVALUATION, JobStatus.SUCCEEDED):
            raise JobError(
                f"only an evaluation that has succeeded has scores; job {self.id} has "
                f"kind {self.kind} and status {self.status}",
                self,
            )
        return EvaluationReport.model_validate(self.metrics)

    def _request_update(
        self, method: str, path_suffix: str = "", retry_seconds: float | None = None
    ) -> "Job":
        timeout = min(self._transport.timeout, POLL_TIMEOUT_SECONDS)
        response = self._transport.request_json(
            method,
            build_job_path(self.id) + path_suffix,
            retry_seconds=retry_seconds,
            timeout=timeout,
        )
        snapshot = Job.model_validate(response)
        vars(self).update(vars(snapshot))
        self.__pydantic_extra__ = snapshot.model_extra
        self.__pydantic_fields_set__ = snapshot.model_fields_set
        return self

    def refresh(self) -> "Job":
        return self._request_update("GET")

    def cancel(self) -> "Job":
        return self._request_update("POST", "/cancel")

    def watch(self, timeout: float | None = None) -> Iterator["Job"]:
        """Yield a copy at each poll until the job ends. Raise TimeoutError after `timeout` s."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            self._request_update(
                "GET", retry_seconds=min(MAX_OUTAGE_SECONDS, deadline - time.monotonic())
            )
            yield self.model_copy()
            if self.ended:
                return
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"job {self.id} is still {self.status} after {timeout:g} s")
            time.sleep(min(POLL_INTERVAL_SECONDS, remaining_seconds))

    def wait(self, timeout: float | None = None) -> "Job":
        """Return this job once it has succeeded. A timeout or Ctrl-C leaves it running."""
        with show_job_progress(self, self._show_progress) as update_progress:
            for job in self.watch(timeout):
                update_progress(job)
        if self.status != JobStatus.SUCCEEDED:
            cause = (self.error or self.reason or "").rstrip(".")
            outcome = "was cancelled" if self.status == JobStatus.CANCELLED else "failed"
            raise JobError(f"job {self.id} {outcome}: {cause}", self)
        return self
