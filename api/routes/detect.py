"""The detection route."""

from functools import partial

from fastapi import APIRouter, Request, Response

from coteach3d.api.disconnects import cancel_on_disconnect
from coteach3d.api.openapi.document import build_request_body_schema
from coteach3d.api.request_body import read_upload
from coteach3d.api.schemas.detect_request import DetectRequest
from coteach3d.api.schemas.responses import DetectResponse
from coteach3d.api.serving.detect import detect_scan
from coteach3d.api.serving.scan_tasks import open_uploaded_scan
from coteach3d.api.state import AppStateDep
from coteach3d.core.io.limits import MAX_SCAN_BYTES
from coteach3d.core.schemas.media_types import JSON_MEDIA_TYPE

router = APIRouter(tags=["detection"])


@router.post(
    "/detect",
    operation_id="detect_detect_post",
    response_model=DetectResponse,
    openapi_extra=build_request_body_schema(DetectRequest, "The scan"),
)
async def detect_objects(request: Request, state: AppStateDep) -> Response:
    """Detect objects in one scan, sent as a form's `file` or as the whole body with `?format=`.

    An undeclared unit, up axis or tilt is estimated, and listed in the response's `estimated`.
    If the scan does not determine one, the status is 422 with the code `ambiguous-frame`.
    """
    state.limiter.check_capacity()
    async with read_upload(request, DetectRequest, MAX_SCAN_BYTES) as (options, upload):
        open_input = partial(open_uploaded_scan, upload.content, upload.name, options)
        with cancel_on_disconnect(request):
            response, _ = await detect_scan(state, options.version, open_input, upload.size_bytes)
    return Response(response.model_dump_json(), media_type=JSON_MEDIA_TYPE)
