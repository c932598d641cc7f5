"""Routes for the liveness and readiness probes, and for Prometheus.

None uses the routes' thread pool, which requests to a frozen database can exhaust.
"""

import asyncio

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from coteach3d.api.schemas.responses import ReadinessResponse
from coteach3d.api.state import AppStateDep

router = APIRouter(tags=["health"])


@router.get("/healthz", operation_id="alive_healthz_get")
async def get_liveness() -> dict[str, str]:
    return {"status": "alive"}


@router.get("/readyz", operation_id="ready_readyz_get")
async def get_readiness(state: AppStateDep) -> ReadinessResponse:
    """Return 200 while a version is loaded and able to detect."""
    model_manager = state.model_manager
    active_model = model_manager.active
    return ReadinessResponse(
        active=active_model.version,
        device=str(model_manager.device),
        kernels=str(active_model.kernels),
        fallback=model_manager.cpu_fallback or active_model.kernels.fallback_reason,
        following=model_manager.is_following,
    )


@router.get("/metrics", operation_id="metrics_metrics_get", response_class=Response)
async def get_metrics(state: AppStateDep) -> Response:
    """Return the metrics in the Prometheus text format."""
    metrics_text = await asyncio.to_thread(generate_latest, state.metrics.collector_registry)
    return Response(metrics_text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
