"""Routes for the console's static files, which need no key, scan previews and sample data."""

import asyncio
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.staticfiles import StaticFiles

from coteach3d.api.disconnects import cancel_on_disconnect
from coteach3d.api.openapi.document import build_request_body_schema
from coteach3d.api.request_body import read_upload
from coteach3d.api.serving.scan_tasks import build_preview_json
from coteach3d.api.state import AppStateDep
from coteach3d.core.io.datasets.reader import write_dataset
from coteach3d.core.io.limits import MAX_SCAN_BYTES
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.schemas.media_types import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE, ZIP_MEDIA_TYPE
from coteach3d.core.simulation.scanner import simulate_scans
from coteach3d.core.starter.build import STARTER_CLASSES
from coteach3d.core.visualization.preview import Preview

router = APIRouter(tags=["console"])

STATIC_FILES = StaticFiles(directory=Path(__file__).parents[1] / "console")
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
STATIC_FILE_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}
SAMPLE_SCAN_COUNT = 40
SAMPLE_SEED = 1

NovelClassName = Literal["plant", "piano"]  # classes that the starter does not detect


@router.get("/console/{name:path}", include_in_schema=False)
async def get_console_file(name: str, request: Request) -> Response:
    response = await STATIC_FILES.get_response(name, request.scope)
    response.headers.update(STATIC_FILE_HEADERS)
    return response


@router.get("/", include_in_schema=False)
async def get_console_index(request: Request) -> Response:
    return await get_console_file("index.html", request)


@router.post(
    "/preview",
    response_model=Preview,
    openapi_extra=build_request_body_schema(ScanOptions, "The scan"),
)
async def preview_scan(request: Request, state: AppStateDep) -> Response:
    """Return a scan as /detect reads it, downsampled for display: in metres, with z up."""
    state.limiter.check_capacity()
    async with read_upload(request, ScanOptions, MAX_SCAN_BYTES) as (options, upload):
        task = partial(build_preview_json, upload.content, upload.name, options)
        with state.limiter.acquire_slot(), cancel_on_disconnect(request):
            future = state.task_pool.submit_task(task, upload.size_bytes)
            preview_json = await asyncio.wrap_future(future)
            return Response(preview_json, media_type=JSON_MEDIA_TYPE)


def _make_download_options(media_type: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


@router.get(
    "/samples/scan",
    operation_id="sample_scan_samples_scan_get",
    **_make_download_options(BINARY_MEDIA_TYPE),
)
def get_sample_scan(
    seed: Annotated[int, Query(ge=0)] = 0, show: NovelClassName = "plant"
) -> Response:
    """Return a simulated room as .npy. It contains class `show`, which the starter lacks."""
    return Response(
        encode_npy(next(simulate_scans(1, seed, STARTER_CLASSES, [show])).scan.xyz),
        media_type=BINARY_MEDIA_TYPE,
    )


@router.get(
    "/samples/dataset",
    operation_id="sample_dataset_samples_dataset_get",
    **_make_download_options(ZIP_MEDIA_TYPE),
)
def get_sample_dataset(state: AppStateDep, show: NovelClassName = "plant") -> Response:
    """Return a zip of simulated rooms, labelled for class `show` only."""
    scans = (
        replace(sample, boxes=[box for box in sample.boxes if box.label == show])
        for sample in simulate_scans(SAMPLE_SCAN_COUNT, SAMPLE_SEED, STARTER_CLASSES, [show])
    )
    with TemporaryDirectory(dir=state.registry.scratch_directory) as directory:
        archive_path = write_dataset(Path(directory, "sample.zip"), scans)
        return Response(archive_path.read_bytes(), media_type=ZIP_MEDIA_TYPE)
