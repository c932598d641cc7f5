"""Routes that list, import, export, activate, roll back and delete model versions."""

import logging
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.orm import Session

from coteach3d.api.openapi.document import build_request_body_schema
from coteach3d.api.request_body import Upload, read_options, read_upload
from coteach3d.api.schemas.pagination import IntegerCursor, PageLimit
from coteach3d.api.schemas.requests import ActivationRequest
from coteach3d.api.schemas.responses import (
    ActivationList,
    ActiveVersionResponse,
    CheckSetDeletionResponse,
    VersionList,
    VersionResponse,
)
from coteach3d.api.state import READ_YOUR_WRITES, AppState, AppStateDep
from coteach3d.core.model.checksum import add_checksum
from coteach3d.core.model.validation import MAX_MODEL_BYTES, validate_model_file
from coteach3d.core.registry import activations, deletion, versions
from coteach3d.core.registry.db.pagination import DEFAULT_PAGE_LIMIT, fetch_page
from coteach3d.core.registry.db.schema import Activation, Version
from coteach3d.core.schemas.media_types import BINARY_MEDIA_TYPE

log = logging.getLogger(__name__)
router = APIRouter(tags=["models"])


class NoOptions(BaseModel, extra="forbid"):
    pass


async def _read_activation_request(request: Request) -> ActivationRequest:
    return await read_options(request, ActivationRequest)


ActivationRequestDep = Annotated[ActivationRequest, Depends(_read_activation_request)]


def _switch_active_version(
    state: AppState, options: ActivationRequest, apply_activation: Callable[[Session], object]
) -> ActiveVersionResponse:
    """Run `apply_activation`, and commit only if the version that it activates can be loaded."""
    loaded_model = None
    while True:
        with state.registry.write_transaction() as db:
            activations.require_active_version(db, options.expected_active)
            apply_activation(db)
            target_version = activations.get_active_version(db)
            if loaded_model and loaded_model.version == target_version.version:
                break
            db.expunge(target_version)
            db.rollback()  # loading takes too long to hold the database's lock
        # Verify the stored file even if the model is cached, because other replicas will read it.
        versions.read_model_file(state.registry.store, target_version)
        loaded_model = state.model_manager.load_version(target_version)
    log.info("activated version %d", target_version.version)
    return ActiveVersionResponse(active=target_version.version)


@router.get("/models", dependencies=[READ_YOUR_WRITES])
def list_versions(
    state: AppStateDep, limit: PageLimit = DEFAULT_PAGE_LIMIT, after: IntegerCursor = None
) -> VersionList:
    """List the versions, oldest first, with the first page of GET /history."""
    with state.registry.read_transaction() as db:
        page = fetch_page(db, versions.STORED_VERSIONS_QUERY, Version.version, limit, after)
        history = fetch_page(db, select(Activation), Activation.id, descending=True).rows
        rollback_target = activations.get_rollback_target(db)
    return VersionList.model_validate(
        {
            "active": history[0].version,
            "rollback_to": rollback_target and rollback_target.version,
            "versions": map(VersionResponse.from_version, page.rows),
            "history": history,
            "next": page.next_cursor,
        }
    )


@router.get("/history", operation_id="list_changes_history_get")
def list_activations(
    state: AppStateDep, limit: PageLimit = DEFAULT_PAGE_LIMIT, after: IntegerCursor = None
) -> ActivationList:
    """List every change of the active version, newest first."""
    with state.registry.read_transaction() as db:
        page = fetch_page(db, select(Activation), Activation.id, limit, after, descending=True)
    return ActivationList.model_validate({"history": page.rows, "next": page.next_cursor})


def _import_model_file(state: AppState, upload: Upload) -> VersionResponse:
    model_file = upload.content.read()
    manifest = validate_model_file(model_file, upload.name)
    state.model_manager.load_engine(model_file)
    return VersionResponse.from_version(
        versions.add_imported_version(state.registry, add_checksum(model_file), manifest)
    )


@router.post(
    "/models/import",
    status_code=201,
    openapi_extra=build_request_body_schema(NoOptions, "The model"),
)
async def import_version(request: Request, state: AppStateDep) -> VersionResponse:
    """Add an exported model as a new, inactive version."""
    async with read_upload(request, NoOptions, MAX_MODEL_BYTES) as (_, upload):
        return await run_in_threadpool(_import_model_file, state, upload)


@router.get("/models/{version}")
def get_version(version: int, state: AppStateDep) -> VersionResponse:
    with state.registry.read_transaction() as db:
        return VersionResponse.from_version(versions.get_version(db, version))


@router.get(
    "/models/{version}/export",
    response_class=Response,
    responses={200: {"content": {BINARY_MEDIA_TYPE: {}}}},
)
def export_version(version: int, state: AppStateDep) -> Response:
    """Download a version as one safetensors file that has everything needed for detection."""
    with state.registry.read_transaction() as db:
        stored_version = versions.get_version(db, version)
    headers = {"Content-Disposition": f'attachment; filename="coteach3d-{version}.safetensors"'}
    return Response(
        versions.read_model_file(state.registry.store, stored_version),
        200,
        headers,
        BINARY_MEDIA_TYPE,
    )


@router.post(
    "/models/{version}/activate",
    operation_id="activate_models__version__activate_post",
    dependencies=[READ_YOUR_WRITES],
    openapi_extra=build_request_body_schema(ActivationRequest),
)
def activate_version(
    version: int, options: ActivationRequestDep, state: AppStateDep
) -> ActiveVersionResponse:
    reason = options.reason or "activated on request"
    return _switch_active_version(
        state,
        options,
        lambda db: activations.activate_version(db, versions.get_version(db, version), reason),
    )


@router.post(
    "/rollback",
    operation_id="roll_back_rollback_post",
    dependencies=[READ_YOUR_WRITES],
    openapi_extra=build_request_body_schema(ActivationRequest),
)
def roll_back_version(options: ActivationRequestDep, state: AppStateDep) -> ActiveVersionResponse:
    """Activate the previously active version. Each further request rolls back one more."""
    return _switch_active_version(
        state, options, lambda db: activations.roll_back_version(db, options.reason)
    )


@router.delete("/models/{version}", status_code=204, dependencies=[READ_YOUR_WRITES])
def delete_version(version: int, state: AppStateDep) -> None:
    """Delete a version, unless it is active, is the rollback target, or is needed by a job."""
    deletion.delete_version(state.registry, version)


@router.delete("/models/{version}/check-set")
def delete_check_set(version: int, state: AppStateDep) -> CheckSetDeletionResponse:
    """Delete the scans on which the gate evaluates this version's descendants."""
    return CheckSetDeletionResponse(unjudged=deletion.delete_check_set(state.registry, version))
