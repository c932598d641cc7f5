"""Tests of the dynamic batcher: grouping, fairness between tiles and requests, and cancellation."""

import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest
import torch

from coteach3d.core.errors import OverloadedError
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.batching import DynamicBatcher
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import predict_clouds
from coteach3d.core.preprocessing.clouds import PreprocessedCloud
from coteach3d.core.simulation.scanner import simulate_scans
from support.models import load_starter_model

MODEL = load_starter_model()
ROOM_CLOUDS = [
    MODEL.preprocess_scan(sample.scan, Frame())
    for sample in simulate_scans(7, 3, MODEL.class_names, ["bed"])
]


class RecordingEngine(Engine):
    """Records each batch as indices into ROOM_CLOUDS, and calls `on_batch` while it runs."""

    def __init__(self, max_batch_size, model=MODEL):
        super().__init__(model, max_batch_size)
        self.batches = []
        self.on_batch = lambda batch_index: None

    def predict_batch(self, clouds):
        room_ids = list(map(id, ROOM_CLOUDS))
        self.batches.append([room_ids.index(id(cloud)) for cloud in clouds])
        self.on_batch(len(self.batches) - 1)
        return super().predict_batch(clouds)


def make_tiled_cloud(*room_indices):
    tiles = tuple(ROOM_CLOUDS[index] for index in room_indices)
    return PreprocessedCloud(tiles[0].points, np.zeros(3), Frame(), tiles)


def submit_cloud(batcher, engine, cloud):
    future = Future()
    batcher.submit_request(engine, cloud, future)
    return future


def drain_queue(batcher):
    with batcher:
        pass


def assert_matches_unbatched(future, model, cloud):
    (expected_prediction,) = predict_clouds(Engine(model, max_batch_size=1), [cloud])
    for actual, expected in zip(
        future.result(timeout=0).input_detections, expected_prediction.input_detections, strict=True
    ):
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)


def test_batcher_groups_requests_by_engine():
    engines = [RecordingEngine(4), RecordingEngine(2, MODEL.copy_without_classes(["bed"]))]
    batcher = DynamicBatcher()
    requests = [(engines[index % 3 == 0], cloud) for index, cloud in enumerate(ROOM_CLOUDS)]
    futures = [submit_cloud(batcher, *request) for request in requests]
    futures[1].cancel()
    drain_queue(batcher)
    assert [engine.batches for engine in engines] == [[[2, 4, 5]], [[0, 3], [6]]]
    for index, (engine, cloud) in enumerate(requests):
        if index != 1:
            assert_matches_unbatched(futures[index], engine.model, cloud)


def test_batcher_splits_single_tiled_cloud_like_predict_clouds():
    cloud = make_tiled_cloud(0, 1, 2, 3, 4)
    direct_engine = RecordingEngine(2)
    predict_clouds(direct_engine, [cloud])
    engine = RecordingEngine(2)
    with DynamicBatcher() as batcher:
        for _ in range(3):
            submit_cloud(batcher, engine, cloud).result(timeout=120)
    assert direct_engine.batches == [[0, 1], [2, 3], [4]]
    assert engine.batches == 3 * direct_engine.batches


@pytest.mark.parametrize(
    ("arrival_batch_index", "expected_batches"),
    [
        (0, [[0, 1], [6], [2], [3], [4]]),  # more small requests are likely to follow
        (1, [[0, 1], [2, 3], [6], [4]]),  # although tile 4 would fit in the batch of room 6
    ],
)
def test_batcher_runs_small_request_after_current_tile_batch(arrival_batch_index, expected_batches):
    engine = RecordingEngine(2)
    batcher = DynamicBatcher()
    small_future = Future()

    def submit_small_request(batch_index):
        if batch_index == arrival_batch_index:
            batcher.submit_request(engine, ROOM_CLOUDS[6], small_future)

    engine.on_batch = submit_small_request
    tiled_cloud = make_tiled_cloud(0, 1, 2, 3, 4)
    tiled_future = submit_cloud(batcher, engine, tiled_cloud)
    drain_queue(batcher)
    assert engine.batches == expected_batches
    assert_matches_unbatched(small_future, MODEL, ROOM_CLOUDS[6])
    assert_matches_unbatched(tiled_future, MODEL, tiled_cloud)


def test_batcher_alternates_between_tiled_and_untiled_batches():
    engine = RecordingEngine(2)
    batcher = DynamicBatcher()
    for cloud in (make_tiled_cloud(0, 1), make_tiled_cloud(2, 3), *ROOM_CLOUDS[4:]):
        submit_cloud(batcher, engine, cloud)
    drain_queue(batcher)
    assert engine.batches == [[4, 5], [0], [6], [2], [1], [3]]


def test_batcher_rejects_only_tiled_clouds_beyond_the_limit():
    engine = RecordingEngine(2)
    batcher = DynamicBatcher(max_tiled_requests=1)
    first_future = submit_cloud(batcher, engine, make_tiled_cloud(0, 1))
    with pytest.raises(OverloadedError, match="1 tiled scans"):
        submit_cloud(batcher, engine, make_tiled_cloud(2, 3)).result(timeout=0)
    submit_cloud(batcher, engine, ROOM_CLOUDS[6])
    first_future.cancel()
    submit_cloud(batcher, engine, make_tiled_cloud(4))
    drain_queue(batcher)
    assert engine.batches == [[6], [4]]


def test_batcher_alternates_tiled_clouds_and_combines_those_that_fit():
    engine = RecordingEngine(3)
    batcher = DynamicBatcher()
    clouds = [make_tiled_cloud(0, 1, 2, 3), make_tiled_cloud(4, 5)]
    futures = [submit_cloud(batcher, engine, cloud) for cloud in clouds]
    drain_queue(batcher)
    assert engine.batches == [[0, 1, 2], [4, 5, 3]]
    for future, cloud in zip(futures, clouds, strict=True):
        assert_matches_unbatched(future, MODEL, cloud)


@pytest.mark.parametrize(
    ("cancel_batch_index", "expected_batches"),
    [(0, [[0, 1], [6]]), (1, [[0, 1], [2, 3], [6]])],
    ids=["first batch", "last batch"],
)
def test_batcher_skips_remaining_tiles_of_cancelled_request(cancel_batch_index, expected_batches):
    engine = RecordingEngine(2)
    batcher = DynamicBatcher()
    tiled_future = submit_cloud(batcher, engine, make_tiled_cloud(0, 1, 2, 3))
    small_future = Future()

    def cancel_and_submit(batch_index):
        if batch_index == cancel_batch_index:
            tiled_future.cancel()
            batcher.submit_request(engine, ROOM_CLOUDS[6], small_future)

    engine.on_batch = cancel_and_submit
    drain_queue(batcher)
    assert engine.batches == expected_batches
    assert tiled_future.cancelled()
    assert_matches_unbatched(small_future, MODEL, ROOM_CLOUDS[6])


def test_batcher_fails_only_requests_of_failed_batch():
    def fail_second_batch(batch_index):
        if batch_index == 1:
            raise MemoryError("injected")

    engine = RecordingEngine(2)
    engine.on_batch = fail_second_batch
    batcher = DynamicBatcher()
    tiled_future = submit_cloud(batcher, engine, make_tiled_cloud(0, 1, 2, 3))
    *_, small_future = [submit_cloud(batcher, engine, cloud) for cloud in ROOM_CLOUDS[4:]]
    drain_queue(batcher)
    assert engine.batches == [[4, 5], [0], [6]]
    with pytest.raises(MemoryError, match="injected"):
        tiled_future.result(timeout=0)
    assert_matches_unbatched(small_future, MODEL, ROOM_CLOUDS[6])


@pytest.fixture
def two_torch_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("two_torch_threads")
def test_batcher_uses_streams_only_while_there_is_concurrent_work():
    engine = RecordingEngine(4)
    barrier = threading.Barrier(2, timeout=120)  # it breaks unless two batches run at once
    thread_counts = []
    is_busy = True

    def record_thread_count(_):
        thread_counts.append(torch.get_num_threads())
        if is_busy:
            barrier.wait()

    engine.on_batch = record_thread_count
    with DynamicBatcher(stream_count=2, has_concurrent_work=lambda: is_busy) as batcher:
        futures = [submit_cloud(batcher, engine, cloud) for cloud in ROOM_CLOUDS[:2]]
        wait(futures)
        is_busy = False
        futures.append(submit_cloud(batcher, engine, ROOM_CLOUDS[2]))
    assert thread_counts == [1, 1, 2]
    for future, cloud in zip(futures, ROOM_CLOUDS[:3], strict=True):
        assert_matches_unbatched(future, MODEL, cloud)


@pytest.mark.usefixtures("two_torch_threads")
def test_tiles_leave_a_stream_free_for_untiled_clouds():
    engine = RecordingEngine(1)
    tile_engine = RecordingEngine(1)
    resume_event = threading.Event()
    tile_engine.on_batch = lambda _: resume_event.wait(120)
    with DynamicBatcher(stream_count=2, has_concurrent_work=lambda: True) as batcher:
        submit_cloud(batcher, engine, ROOM_CLOUDS[6]).result(120)
        tiled_futures = [submit_cloud(batcher, tile_engine, make_tiled_cloud(0)) for _ in range(2)]
        submit_cloud(batcher, engine, ROOM_CLOUDS[5]).result(60)
        assert len(tile_engine.batches) <= 1
        resume_event.set()
    assert all(future.result(0) for future in tiled_futures)
