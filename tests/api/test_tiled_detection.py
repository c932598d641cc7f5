"""Detection in the service on a scan that has more tiles than one batch holds."""

import asyncio
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from fastapi.testclient import TestClient

from coteach3d.api.app import create_app
from coteach3d.api.schemas.detect_request import DetectRequest
from coteach3d.api.serving.detect import detect_scan
from coteach3d.api.serving.scan_tasks import ScanInput
from coteach3d.core.inference import pipeline
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.preparation import prepare_scan
from coteach3d.core.io.labels.schema import ScoredBox, boxes_to_array
from coteach3d.core.io.options import ScanOptions
from coteach3d.core.io.scans.load import encode_npy
from coteach3d.core.io.types import Scan
from coteach3d.core.settings import Settings
from support.models import load_starter_model

TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def large_scan(bedroom_scan):
    room_points = np.load(bedroom_scan).astype(np.float64)
    offsets = [(x, y, 0) for x in (0, 7, 14) for y in (0, 7)]
    return Scan(np.concatenate([room_points + offset for offset in offsets]))


@pytest.fixture
def http(tmp_path):
    app = create_app(Settings(data_dir=tmp_path, device="cpu"))
    with TestClient(app, base_url="http://127.0.0.1") as client:
        yield client


@pytest.fixture
def state(http):
    return http.app_state["app_state"]


def post_scan(http, scan):
    return http.post("/detect?format=npy", content=encode_npy(scan.xyz)).raise_for_status()


def install_pre_call_hook(monkeypatch, target, attribute_name, callback):
    """Patch `attribute_name` of `target` to call `callback` first, with the same arguments."""
    original_function = getattr(target, attribute_name)

    def call_with_hook(*arguments):
        callback(*arguments)
        return original_function(*arguments)

    monkeypatch.setattr(target, attribute_name, call_with_hook)


def test_detect_matches_in_process_detection_across_tile_batches(http, large_scan):
    engine = Engine(load_starter_model())
    prepared_scan = prepare_scan(large_scan, ScanOptions(), engine.model.preprocessing)
    assert len(prepared_scan.cloud.tiles) > engine.max_batch_size
    expected_boxes = pipeline.detect_objects(engine, large_scan).boxes
    assert "bed" in [box.label for box in expected_boxes]

    boxes = [ScoredBox(**box) for box in post_scan(http, large_scan).json()["boxes"]]
    assert [box.label for box in boxes] == [box.label for box in expected_boxes]
    np.testing.assert_allclose(boxes_to_array(boxes), boxes_to_array(expected_boxes), atol=1e-3)


def test_detect_merges_tiles_outside_event_loop_and_inference_thread(
    http, state, large_scan, monkeypatch
):
    merge_threads = []
    inference_threads = set()
    install_pre_call_hook(
        monkeypatch,
        pipeline,
        "merge_tile_detections",
        lambda *_: merge_threads.append(threading.current_thread()),
    )
    install_pre_call_hook(
        monkeypatch,
        state.model_manager.active.engine,
        "predict_batch",
        lambda _: inference_threads.add(threading.current_thread()),
    )
    post_scan(http, large_scan)
    (merge_thread,) = merge_threads
    (inference_thread,) = inference_threads
    assert merge_thread is not inference_thread
    assert merge_thread is not http.portal.call(threading.current_thread)


def test_detect_observes_each_stage_once_for_tiled_scan(http, state, large_scan):
    post_scan(http, large_scan)
    stage_counts = {
        sample.labels["stage"]: sample.value
        for metric in state.metrics.collector_registry.collect()
        for sample in metric.samples
        if sample.name == "coteach3d_detection_stage_seconds_count"
    }
    assert stage_counts == {"parse": 1, "prepare": 1, "network": 1, "reply": 1}


@pytest.mark.parametrize(("paused_stage", "expected_batch_count"), [("parse", 0), ("network", 1)])
def test_detect_scan_skips_remaining_tiles_when_cancelled(
    http, state, large_scan, monkeypatch, paused_stage, expected_batch_count
):
    paused_event = threading.Event()
    resumed_event = threading.Event()
    batches = []

    def pause_in_stage(stage):
        if stage == paused_stage:
            paused_event.set()
            assert resumed_event.wait(TIMEOUT_SECONDS)

    def read_scan():
        pause_in_stage("parse")
        return large_scan

    def record_batch(clouds):
        batches.append(clouds)
        pause_in_stage("network")

    async def cancel_detection():
        task = asyncio.create_task(
            detect_scan(state, None, lambda: ScanInput(DetectRequest(), read_scan, None), 0)
        )
        assert await asyncio.to_thread(paused_event.wait, TIMEOUT_SECONDS)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        resumed_event.set()

    engine = state.model_manager.active.engine
    install_pre_call_hook(monkeypatch, engine, "predict_batch", record_batch)
    asyncio.run(cancel_detection())
    state.task_pool.close()  # joins the preprocessing thread
    # A later request for the same tiles cannot finish before the first, unless that was dropped.
    later_future = Future()
    cloud = prepare_scan(large_scan, ScanOptions(), engine.model.preprocessing).cloud
    state.model_manager.batcher.submit_request(Engine(engine.model), cloud, later_future)
    later_future.result(TIMEOUT_SECONDS)
    assert len(batches) == expected_batch_count
    assert state.limiter.in_flight == 0
