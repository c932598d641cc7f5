"""Routes of the Open Inference Protocol (KServe v2), for its existing clients."""

import importlib.metadata
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel

from coteach3d.api.disconnects import cancel_on_disconnect
from coteach3d.api.errors import build_problem_response, get_status_code
from coteach3d.api.kserve.inputs import MODEL_NAME, open_infer_request
from coteach3d.api.kserve.outputs import (
    OUTPUT_SPECS,
    build_infer_response,
)
from coteach3d.api.kserve.tensors import InferRequest, InferResponse
from coteach3d.api.openapi.document import build_request_body_schema
from coteach3d.api.request_body import limit_body_size, read_raw_body
from coteach3d.api.serving.detect import detect_scan
from coteach3d.api.state import AppState, AppStateDep
from coteach3d.core.errors import BadInputError, NotFoundError, ProblemError
from coteach3d.core.io.labels.schema import format_validation_errors
from coteach3d.core.io.limits import MAX_SCAN_BYTES
from coteach3d.core.registry import versions

MODEL_PATH = "/models/{model}"
VERSION_PATH = "/models/{model}/versions/{version}"


class ProtocolErrorResponse(BaseModel):
    error: str


def _build_error_response(error: ProblemError) -> Response:
    status_code = 400 if isinstance(error, BadInputError) else get_status_code(error)
    problem_headers = build_problem_response(status_code, error, "").headers
    retry_headers = {
        header_name: value
        for header_name, value in problem_headers.items()
        if header_name == "retry-after"
    }
    return JSONResponse({"error": str(error)}, status_code, retry_headers)


class ProtocolRoute(APIRoute):
    """A route that returns errors in the protocol's format, `{"error": message}`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                return await handler(request)
            except RequestValidationError as error:
                return _build_error_response(
                    BadInputError(format_validation_errors(error.errors()))
                )
            except ProblemError as error:
                return _build_error_response(error)

        return handle_request


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(BaseModel):
    name: str = MODEL_NAME
    versions: list[str]
    platform: str = "coteach3d"
    inputs: list[TensorMetadata] = [TensorMetadata(name="points", datatype="FP32", shape=[-1, -1])]
    outputs: list[TensorMetadata] = [
        TensorMetadata(name=name, datatype=spec.datatype, shape=spec.shape)
        for name, spec in OUTPUT_SPECS.items()
    ]


class ServerMetadata(BaseModel):
    name: str = "coteach3d"
    version: str = importlib.metadata.version("coteach3d")
    extensions: list[str] = ["binary_tensor_data", "model_configuration", "parameters"]


class ModelReadiness(BaseModel):
    name: str = MODEL_NAME
    ready: bool = True


async def _validate_model_name(model: str) -> None:
    if model != MODEL_NAME:
        raise NotFoundError(f"there is no model {model}", remedy=f"The model name is {MODEL_NAME}.")


router = APIRouter(
    prefix="/v2",
    tags=["inference protocol"],
    route_class=ProtocolRoute,
    responses={"4XX": {"model": ProtocolErrorResponse}},
)
MODEL_DEPENDENCIES = [Depends(_validate_model_name)]


@router.get("", operation_id="server_metadata_v2_get")
async def get_server_metadata() -> ServerMetadata:
    return ServerMetadata()


@router.get("/health/live", operation_id="server_live_v2_health_live_get")
async def get_server_liveness() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready", operation_id="server_ready_v2_health_ready_get")
async def get_server_readiness(state: AppStateDep) -> dict[str, bool]:
    """Return 200 while a version is loaded and able to detect."""
    return {"ready": bool(state.model_manager.active)}


@router.get(
    MODEL_PATH, operation_id="model_metadata_v2_models__model__get", dependencies=MODEL_DEPENDENCIES
)
def get_model_metadata(state: AppStateDep) -> ModelMetadata:
    with state.registry.read_transaction() as db:
        version_numbers = [row.version for row in db.scalars(versions.STORED_VERSIONS_QUERY)]
    return ModelMetadata(versions=list(map(str, sorted(version_numbers))))


@router.get(
    VERSION_PATH,
    operation_id="version_metadata_v2_models__model__versions__version__get",
    dependencies=MODEL_DEPENDENCIES,
)
def get_version_metadata(version: int, state: AppStateDep) -> ModelMetadata:
    with state.registry.read_transaction() as db:
        return ModelMetadata(versions=[str(versions.get_version(db, version).version)])


@router.get(
    f"{MODEL_PATH}/config",
    operation_id="model_config_v2_models__model__config_get",
    dependencies=MODEL_DEPENDENCIES,
)
async def get_model_config() -> dict[str, Any]:
    """Describe the tensors in Triton's model configuration format."""

    def describe_tensor(tensor: TensorMetadata) -> dict[str, Any]:
        datatype = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        return {"name": tensor.name, "data_type": f"TYPE_{datatype}", "dims": tensor.shape}

    metadata = ModelMetadata(versions=[])
    return {
        "name": metadata.name,
        "platform": metadata.platform,
        "max_batch_size": 0,
        "input": list(map(describe_tensor, metadata.inputs)),
        "output": list(map(describe_tensor, metadata.outputs)),
    }


@router.get(
    f"{VERSION_PATH}/config",
    operation_id="version_config_v2_models__model__versions__version__config_get",
    dependencies=[*MODEL_DEPENDENCIES, Depends(get_version_metadata)],
)
async def get_version_config() -> dict[str, Any]:
    return await get_model_config()


@router.get(
    f"{MODEL_PATH}/ready",
    operation_id="model_ready_v2_models__model__ready_get",
    dependencies=MODEL_DEPENDENCIES,
)
async def get_model_readiness(state: AppStateDep) -> ModelReadiness:
    return ModelReadiness(ready=bool(state.model_manager.active))


@router.get(
    f"{VERSION_PATH}/ready",
    operation_id="version_ready_v2_models__model__versions__version__ready_get",
    dependencies=MODEL_DEPENDENCIES,
)
def get_version_readiness(version: int, state: AppStateDep) -> ModelReadiness:
    """Load the version unless it is cached, and report that it is ready."""
    return ModelReadiness(ready=bool(state.model_manager.load_version_by_number(version)))


async def _run_inference(request: Request, state: AppState, version_number: int | None) -> Response:
    for name in request.query_params:
        raise BadInputError(
            f"the query has the parameter {name!r:.100}, but this endpoint takes none",
            remedy="Set the options in the request's `parameters`.",
        )
    state.limiter.check_capacity()
    async with read_raw_body(limit_body_size(request, MAX_SCAN_BYTES)) as upload:
        open_input = partial(
            open_infer_request,
            upload.content,
            dict(request.headers),
            version_number,
            list(OUTPUT_SPECS),
        )
        with cancel_on_disconnect(request):
            response, infer_request = await detect_scan(
                state, version_number, open_input, upload.size_bytes
            )
    return build_infer_response(infer_request, response)


INFER_ROUTE_OPTIONS: dict[str, Any] = {
    "dependencies": MODEL_DEPENDENCIES,
    "response_model": InferResponse,
    "openapi_extra": build_request_body_schema(InferRequest),
}


@router.post(
    f"{MODEL_PATH}/infer", operation_id="infer_v2_models__model__infer_post", **INFER_ROUTE_OPTIONS
)
async def infer_with_active_version(request: Request, state: AppStateDep) -> Response:
    """Detect objects in one scan, with the active version."""
    return await _run_inference(request, state, None)


@router.post(f"{VERSION_PATH}/infer", **INFER_ROUTE_OPTIONS)
async def infer_with_version(version: int, request: Request, state: AppStateDep) -> Response:
    return await _run_inference(request, state, version)
