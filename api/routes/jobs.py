"""Routes that submit, list and cancel training, retirement and evaluation jobs."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel
from sqlalchemy import select

from coteach3d.api.jobs import validation
from coteach3d.api.jobs.dry_run import DryRunResponse, build_dry_run_report
from coteach3d.api.jobs.submit import make_idempotency_record
from coteach3d.api.openapi.document import build_request_body_schema
from coteach3d.api.request_body import S3Source, Upload, read_dataset_request, read_options
from coteach3d.api.schemas.pagination import IntegerCursor, PageLimit
from coteach3d.api.schemas.requests import (
    DatasetRequest,
    IncrementRequest,
    RetireRequest,
    TrainBaseRequest,
    TrainingRequest,
)
from coteach3d.api.schemas.responses import JobList, JobResponse
from coteach3d.api.state import READ_YOUR_WRITES, AppState, AppStateDep
from coteach3d.core.registry import jobs
from coteach3d.core.registry.db.pagination import DEFAULT_PAGE_LIMIT, fetch_page
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.registry import Registry
from coteach3d.core.schemas.jobs import JobStatus
from coteach3d.core.schemas.media_types import JSON_MEDIA_TYPE

router = APIRouter(tags=["jobs"])

type JobValidator[Options] = Callable[[Registry, Options, Upload, validation.DatasetValidator], Job]
IdempotencyKey = Annotated[
    str | None,
    Header(min_length=1, max_length=200, description="A retry with this key returns the same job"),
]

DATASET_DESCRIPTION = "The dataset, as a zip"
VALIDATION_DESCRIPTION = "A second dataset, for the promotion gate only"
DRY_RUN_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": DryRunResponse, "description": "A dry run"}
}


async def _submit_job[Options: DatasetRequest](
    request: Request,
    idempotency_key: str | None,
    request_type: type[Options],
    validator: JobValidator[Options],
) -> Response:
    """Parse `request` as `request_type`. Return 202 with a queued job, or 200 for a dry run."""
    state: AppState = request.state.app_state

    def process_request(
        options: Options, dataset_source: Upload | S3Source
    ) -> tuple[BaseModel, int]:
        validate_job = partial(validator, state.registry, options)
        if options.dry_run:
            with state.job_queue.open_as_upload(dataset_source) as upload:
                return build_dry_run_report(state.task_pool, validate_job, options, upload), 200
        request_path = request.scope["path"]
        record = (
            make_idempotency_record(idempotency_key, request_path, options, dataset_source)
            if idempotency_key
            else None
        )
        job = state.job_queue.validate_and_enqueue_job(validate_job, dataset_source, record)
        return JobResponse.model_validate(job), 202

    with_validation = issubclass(request_type, TrainingRequest)
    async with read_dataset_request(request, request_type, with_validation) as (
        options,
        dataset_source,
    ):
        response, status_code = await run_in_threadpool(process_request, options, dataset_source)
    return Response(response.model_dump_json(), status_code, media_type=JSON_MEDIA_TYPE)


def _make_job_route(
    path: str, request_type: type[DatasetRequest], operation_id: str
) -> Callable[..., Any]:
    """Return the decorator of a POST route that submits a job with a dataset."""
    validation_description = (
        VALIDATION_DESCRIPTION if issubclass(request_type, TrainingRequest) else None
    )
    body_schema = build_request_body_schema(
        request_type, DATASET_DESCRIPTION, validation_description, allow_source=True
    )
    return router.post(
        path,
        operation_id=operation_id,
        status_code=202,
        response_model=JobResponse,
        responses=DRY_RUN_RESPONSES,
        openapi_extra=body_schema,
    )


@_make_job_route("/classes", IncrementRequest, operation_id="learn_classes_classes_post")
async def learn_classes(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Start training a version that also detects these classes."""
    return await _submit_job(
        request, idempotency_key, IncrementRequest, validation.validate_increment_job
    )


@router.post(
    "/classes/retire", status_code=202, openapi_extra=build_request_body_schema(RetireRequest)
)
async def retire_classes(
    request: Request, state: AppStateDep, idempotency_key: IdempotencyKey = None
) -> JobResponse:
    """Start creating a version that no longer reports these classes."""
    options = await read_options(request, RetireRequest)
    request_path = request.scope["path"]
    record = (
        make_idempotency_record(idempotency_key, request_path, options, None)
        if idempotency_key
        else None
    )

    def enqueue_job() -> Job:
        return state.job_queue.find_existing_job(record) or state.job_queue.enqueue_job(
            validation.validate_retirement_job(state.registry, options), record
        )

    return JobResponse.model_validate(await run_in_threadpool(enqueue_job))


@_make_job_route("/models", TrainBaseRequest, operation_id="train_base_models_post")
async def train_base_model(request: Request, idempotency_key: IdempotencyKey = None) -> Response:
    """Start training a version that detects these classes and no others."""
    return await _submit_job(
        request, idempotency_key, TrainBaseRequest, validation.validate_base_job
    )


@_make_job_route(
    "/models/{version}/evaluate",
    DatasetRequest,
    operation_id="evaluate_models__version__evaluate_post",
)
async def evaluate_version(
    version: int, request: Request, idempotency_key: IdempotencyKey = None
) -> Response:
    """Start scoring a version. The job's `metrics` will hold each class's AP."""

    def validate_job(
        registry: Registry,
        options: DatasetRequest,
        upload: Upload,
        validate_dataset: validation.DatasetValidator,
    ) -> Job:
        return validation.validate_evaluation_job(
            registry, version, options, upload, validate_dataset
        )

    return await _submit_job(request, idempotency_key, DatasetRequest, validate_job)


@router.get("/jobs", dependencies=[READ_YOUR_WRITES])
def list_jobs(
    state: AppStateDep,
    status: JobStatus | None = None,
    limit: PageLimit = DEFAULT_PAGE_LIMIT,
    after: IntegerCursor = None,
) -> JobList:
    """List jobs, newest first, without their loss curves."""
    query = select(Job).where(Job.status == status) if status else select(Job)
    with state.registry.read_transaction() as db:
        page = fetch_page(db, query, Job.position, limit, after, descending=True)
    return JobList.model_validate({"jobs": page.rows, "next": page.next_cursor})


@router.get("/jobs/{id}", dependencies=[READ_YOUR_WRITES])
def get_job(id: str, state: AppStateDep) -> JobResponse:
    """Return a job. Once it shows as promoted, this replica's /detect serves its version."""
    with state.registry.read_transaction() as db:
        job = jobs.get_job(db, id)
    return JobResponse.model_validate(job)


@router.post("/jobs/{id}/cancel")
def cancel_job(id: str, state: AppStateDep) -> JobResponse:
    """Cancel a queued or running job. It creates no version."""
    with state.registry.write_transaction() as db:
        job = jobs.cancel_job(db, id)
    state.job_queue.notifier.notify_workers()  # a job queued behind it may now be claimable
    return JobResponse.model_validate(job)
