"""Routes that list and delete stored datasets, and create presigned uploads."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from coteach3d.api.openapi.document import build_request_body_schema
from coteach3d.api.request_body import read_options
from coteach3d.api.schemas.pagination import HashCursor, PageLimit
from coteach3d.api.schemas.responses import DatasetList
from coteach3d.api.state import AppStateDep
from coteach3d.core.registry import datasets, deletion
from coteach3d.core.registry.db.pagination import DEFAULT_PAGE_LIMIT, fetch_page
from coteach3d.core.registry.db.schema import Dataset
from coteach3d.core.registry.storage.sources import PresignedUpload
from coteach3d.core.schemas.registry import REMAINING_CHECK_SETS_HEADER

router = APIRouter(tags=["datasets"])

MAX_PRESIGNED_URLS = 20_000
REMEDY_HEADER = "X-Remedy"
CHECK_SET_REMEDY = (
    f"Scans of the dataset remain in the check sets of the versions in "
    f"{REMAINING_CHECK_SETS_HEADER}. DELETE /models/{{version}}/check-set deletes them."
)
DELETION_HEADER_SCHEMAS = {
    header_name: {"description": description, "schema": {"type": "string"}}
    for header_name, description in (
        (REMAINING_CHECK_SETS_HEADER, "The versions whose check sets still hold its scans: `2, 3`"),
        (REMEDY_HEADER, "How to delete those check sets"),
    )
}


class UploadRequest(BaseModel, extra="forbid"):
    files: Annotated[list[str], Field(min_length=1, max_length=MAX_PRESIGNED_URLS)] = Field(
        ["dataset.zip"], description="One zip, or the path of each file in the dataset"
    )


@router.post(
    "/uploads",
    operation_id="invite_upload_uploads_post",
    openapi_extra=build_request_body_schema(UploadRequest),
)
async def create_presigned_upload(request: Request, state: AppStateDep) -> PresignedUpload:
    """Create presigned URLs. PUT each file to its URL without a key, then submit `source`."""
    options = await read_options(request, UploadRequest)
    return await run_in_threadpool(state.job_queue.sources.create_presigned_upload, options.files)


@router.get("/datasets")
def list_datasets(
    state: AppStateDep, limit: PageLimit = DEFAULT_PAGE_LIMIT, after: HashCursor = None
) -> DatasetList:
    """List the stored datasets, ordered by the SHA-256 that identifies them."""
    with state.registry.read_transaction() as db:
        page = fetch_page(db, datasets.STORED_DATASETS_QUERY, Dataset.sha256, limit, after)
    return DatasetList.model_validate({"datasets": page.rows, "next": page.next_cursor})


@router.delete(
    "/datasets/{sha256}", status_code=204, responses={204: {"headers": DELETION_HEADER_SCHEMAS}}
)
def delete_dataset(sha256: str, state: AppStateDep, response: Response) -> None:
    """Delete a dataset, which prevents its replay. Headers list the check sets that remain."""
    if version_numbers := deletion.delete_dataset(state.registry, sha256):
        response.headers[REMAINING_CHECK_SETS_HEADER] = ", ".join(map(str, version_numbers))
        response.headers[REMEDY_HEADER] = CHECK_SET_REMEDY
