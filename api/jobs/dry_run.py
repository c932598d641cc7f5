"""Dry runs: validate a job request and report on its dataset, without queueing a job."""

import base64
from collections.abc import Callable
from functools import partial

from pydantic import Field

from coteach3d.api.jobs.validation import DatasetValidator
from coteach3d.api.request_body import Upload
from coteach3d.api.schemas.requests import DatasetRequest, TrainingRequest
from coteach3d.api.serving.task_pool import TaskPool
from coteach3d.core.errors import BadInputError, ConflictError, ProblemError, TooLargeError
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.validation.report import InspectionReport
from coteach3d.core.validation.uploads import (
    VALIDATION_DATASET_PREFIX,
    CheckResult,
    DatasetRequirements,
    Inspection,
    inspect_upload,
)

VALIDATION_ERRORS = (BadInputError, ConflictError, TooLargeError)


class DryRunResponse(InspectionReport):
    picture: str | None = Field(None, description="The previews, as the data: URL of a PNG")


class _UploadInspector:
    """Collects the inspection of a request's dataset, and the errors of its validation dataset."""

    def __init__(self, task_pool: TaskPool, upload: Upload) -> None:
        self._task_pool = task_pool
        self._upload = upload
        self.inspection: Inspection | None = None
        self.errors: list[ProblemError] = []

    def inspect_upload(self, upload: Upload, requirements: DatasetRequirements) -> Inspection:
        with_image = upload is self._upload
        task = partial(inspect_upload, upload.content, upload.name, requirements, with_image)
        return self._task_pool.run_task(task, upload.size_bytes)

    def validate_dataset(self, upload: Upload, requirements: DatasetRequirements) -> CheckResult:
        """A DatasetValidator that checks all of `upload`, and collects its errors."""
        inspection = self.inspect_upload(upload, requirements)
        if upload is self._upload:
            self.inspection = inspection
        else:
            self.errors += [
                BadInputError(
                    VALIDATION_DATASET_PREFIX + problem.cause,
                    file=problem.file,
                    remedy=problem.remedy,
                )
                for problem in inspection.report.problems
            ]
        return inspection.result


def build_dry_run_report(
    task_pool: TaskPool,
    validate_job: Callable[[Upload, DatasetValidator], Job],
    request: DatasetRequest,
    upload: Upload,
) -> DryRunResponse:
    """Inspect `upload`. `validate_job` is the route's validator, bound to `request`."""
    class_names = request.classes if isinstance(request, TrainingRequest) else []
    for_training = isinstance(request, TrainingRequest)
    inspector = _UploadInspector(task_pool, upload)
    job = None
    if class_names or not for_training:
        try:
            job = validate_job(upload, inspector.validate_dataset)
        except VALIDATION_ERRORS as error:
            inspector.errors.append(error.with_traceback(None))
    if not (inspection := inspector.inspection):  # `request` has no classes, or is rejected
        options = request.to_job_options()
        requirements = DatasetRequirements(
            options.to_dataset_options(),
            class_names,
            for_training,
            with_views=options.supervision == "2d",
        )
        inspection = inspector.inspect_upload(upload, requirements)
    response = DryRunResponse.model_construct(**dict(inspection.report))
    if job:  # job.warnings also has the warnings that depend on the model or the registry
        response.warnings = job.warnings
    response.add_problems(inspector.errors)
    if inspection.preview_png:
        response.picture = (
            f"data:image/png;base64,{base64.b64encode(inspection.preview_png).decode()}"
        )
    return response
