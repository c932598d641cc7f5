"""The detection path that POST /detect and the inference protocol share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from coteach3d.api.schemas.responses import DetectResponse
from coteach3d.api.serving.scan_tasks import PreparedInput, ScanInput, prepare_input
from coteach3d.api.state import AppState
from coteach3d.core.inference.pipeline import (
    Prediction,
    make_empty_detections,
    postprocess_prediction,
)


async def detect_scan[Metadata](
    state: AppState,
    version_number: int | None,
    open_input: Callable[[], ScanInput[Metadata]],
    input_bytes: int,
) -> tuple[DetectResponse, Metadata]:
    """Detect objects in the scan of `open_input`, which is a task for `TaskPool`.

    Call this after the body has arrived, so that slow uploads occupy no concurrency slot. No work
    that grows with the scan runs on the event loop, and cancellation stops that work.
    """
    with state.limiter.acquire_slot():
        model = await state.model_manager.get_model(version_number)
        task = partial(prepare_input, open_input, model.engine.model.preprocessing)
        input_future = state.task_pool.submit_task(task, input_bytes)
        prediction_future: Future[Prediction] = Future()

        def submit_cloud(future: Future[PreparedInput[Metadata]]) -> None:
            """Start inference from the pool's thread, without waiting for the event loop."""
            is_prepared = not (future.cancelled() or future.exception())
            if is_prepared and (scan := future.result().prepared_scan):
                batcher = state.model_manager.batcher
                batcher.submit_request(model.engine, scan.cloud, prediction_future)

        input_future.add_done_callback(submit_cloud)
        try:
            options, prepared_scan, metadata, seconds_by_stage = await asyncio.wrap_future(
                input_future
            )
            state.metrics.observe_stages(seconds_by_stage)
            if prepared_scan is None:
                detections = make_empty_detections(options)
            else:
                with state.metrics.time_stage("network"):
                    prediction = await asyncio.wrap_future(prediction_future)
                postprocess = partial(
                    postprocess_prediction, prepared_scan, prediction, options.min_score
                )
                with state.metrics.time_stage("reply"):
                    is_large = prepared_scan.is_large
                    detections = await asyncio.to_thread(postprocess) if is_large else postprocess()
        finally:
            input_future.cancel()
            prediction_future.cancel()
        return DetectResponse.model_construct(version=model.version, **dict(detections)), metadata
