"""Dynamic batching of inference requests, on threads that own the device."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Self

import torch

from coteach3d.core.errors import OverloadedError
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import Prediction, predict_clouds
from coteach3d.core.inference.tile_merging import RawDetections
from coteach3d.core.preprocessing.clouds import PreprocessedCloud

TILE_THROTTLE_SECONDS = 10  # tiles are throttled for this long after an untiled cloud arrives
THROTTLED_BATCH_DIVISOR = 4
MAX_STREAM_COUNT = 4  # more would mostly wait for the GIL


@dataclass(frozen=True, slots=True, eq=False)
class _Request:
    engine: Engine
    cloud: PreprocessedCloud
    future: Future[Prediction]  # pending until its last batch has run, so that it is cancellable
    input_detections: list[RawDetections] = field(default_factory=list)

    @property
    def is_tiled(self) -> bool:
        return bool(self.cloud.tiles)

    def get_next_inputs(self, max_count: int) -> Sequence[PreprocessedCloud]:
        """Return up to `max_count` of the network inputs that have not run."""
        start_index = len(self.input_detections)
        return self.cloud.network_inputs[start_index : start_index + max_count]

    def can_share_batch(self, other: "_Request") -> bool:
        return self.engine is other.engine and self.is_tiled == other.is_tiled


type _Batch = dict[_Request, Sequence[PreprocessedCloud]]


def get_stream_count(device: torch.device) -> int:
    """Return one stream for each core of a small CPU, and otherwise none."""
    thread_count = torch.get_num_threads()
    return thread_count if device.type == "cpu" and 1 < thread_count <= MAX_STREAM_COUNT else 0


class DynamicBatcher:
    """Run queued inference requests in batches.

    A batch holds up to `engine.max_batch_size` network inputs for the same engine. There is no
    batching delay: a request on an idle queue runs immediately.

    A tiled cloud runs one batch of tiles and then returns to the end of the queue. Tiles never
    share a batch with untiled clouds, and the two kinds of batch alternate, so neither starves.
    While untiled clouds keep arriving, tiles are throttled: their batches are smaller, and they
    leave one stream free.

    Batches run one at a time, with all of torch's threads. While `has_concurrent_work()`, they
    run on `stream_count` single-threaded streams instead, which never wait at a barrier for a core
    that other work has taken.
    """

    def __init__(
        self,
        max_tiled_requests: float = math.inf,
        stream_count: int = 0,
        has_concurrent_work: Callable[[], bool] = lambda: False,
    ) -> None:
        self._max_tiled_requests = max_tiled_requests
        self._stream_count = stream_count
        self._has_concurrent_work = has_concurrent_work
        self._queue: list[_Request] = []
        self._running_batches: list[_Batch] = []
        self._tiled_futures: set[Future[Prediction]] = set()
        self._condition = threading.Condition()
        self._is_open = True
        self._uses_streams = False
        self._was_last_batch_tiled = True
        self._last_untiled_time = -math.inf
        self._thread_count = torch.get_num_threads()
        self._threads = [
            threading.Thread(
                target=self._process_requests, args=[is_stream], name="inference", daemon=True
            )
            for is_stream in [False] + [True] * stream_count
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._is_open = False
            self._condition.notify_all()
        for thread in self._threads:
            thread.join()

    def submit_request(
        self, engine: Engine, cloud: PreprocessedCloud, future: Future[Prediction]
    ) -> None:
        """Enqueue `cloud`, and set `future` to its prediction or error.

        Cancelling `future`, before or after this call, skips the inputs that have not started.
        A tiled cloud beyond `max_tiled_requests` gets an OverloadedError.
        """
        if not cloud.tiles:
            self._last_untiled_time = time.monotonic()
        elif len(self._tiled_futures) < self._max_tiled_requests:
            self._tiled_futures.add(future)
            future.add_done_callback(self._tiled_futures.discard)
        else:
            error = OverloadedError(
                f"{self._max_tiled_requests} tiled scans are in flight, which is the limit",
                remedy="Retry after 1 s, or raise COTEACH3D_MAX_DETECTIONS.",
            )
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
            return
        self._enqueue_request(_Request(engine, cloud, future))

    def _enqueue_request(self, request: _Request) -> None:
        with self._condition:
            self._queue.append(request)
            self._uses_streams = bool(self._stream_count) and self._has_concurrent_work()
            self._condition.notify_all()

    def _drop_cancelled_requests(self) -> None:
        queue, self._queue = self._queue, []
        for request in queue:
            if request.future.cancelled():
                request.future.set_running_or_notify_cancel()
            else:
                self._queue.append(request)

    def _dequeue_batch(self, is_stream: bool) -> _Batch:
        """Remove the oldest requests of one kind whose next inputs fit in a batch."""
        self._drop_cancelled_requests()
        requests = self._queue
        is_throttled = time.monotonic() - self._last_untiled_time < TILE_THROTTLE_SECONDS
        if is_stream and is_throttled:
            tiled_batch_count = sum(next(iter(batch)).is_tiled for batch in self._running_batches)
            if tiled_batch_count >= self._stream_count - 1:
                requests = [request for request in requests if not request.is_tiled]
        if not requests or is_stream != self._uses_streams:
            return {}
        first_request = min(
            requests, key=lambda request: request.is_tiled == self._was_last_batch_tiled
        )
        self._was_last_batch_tiled = first_request.is_tiled
        requests = list(filter(first_request.can_share_batch, requests))
        batch_size = first_request.engine.max_batch_size
        if first_request.is_tiled and is_throttled:
            batch_size = max(1, batch_size // THROTTLED_BATCH_DIVISOR)
        elif is_stream and not first_request.is_tiled:  # leave a share for each other stream
            batch_size = min(batch_size, math.ceil(len(requests) / self._stream_count))
        batch: _Batch = {}
        free_count = batch_size
        for request in requests:
            if len(inputs := request.get_next_inputs(batch_size)) <= free_count:
                batch[request] = inputs
                free_count -= len(inputs)
        self._queue = [request for request in self._queue if request not in batch]
        self._running_batches.append(batch)
        return batch

    def _wait_for_batch(self, is_stream: bool) -> _Batch:
        """Return the next batch, which is empty once the batcher is closed and drained."""
        with self._condition:
            while not (batch := self._dequeue_batch(is_stream)) and (
                self._is_open or self._queue or self._running_batches
            ):
                self._condition.wait()
            return batch

    def _run_batch(self, batch: _Batch) -> None:
        """Run the next inputs of each request, and then complete it or enqueue it again."""
        engine = next(iter(batch)).engine
        inputs = [(request, cloud) for request, clouds in batch.items() for cloud in clouds]
        try:
            predictions = predict_clouds(engine, [cloud for _, cloud in inputs])
        except Exception as error:
            for request in batch:
                if request.future.set_running_or_notify_cancel():
                    request.future.set_exception(error)
            return
        for (request, _), prediction in zip(inputs, predictions, strict=True):
            request.input_detections.extend(prediction.input_detections)
        for request in batch:
            if request.get_next_inputs(1):
                self._enqueue_request(request)
            elif request.future.set_running_or_notify_cancel():
                request.future.set_result(
                    Prediction(engine.model, request.cloud, request.input_detections)
                )

    def _process_requests(self, is_stream: bool) -> None:
        if self._stream_count:
            # The count is per thread, but a thread's first query resets it to the last one set.
            torch.get_num_threads()
            torch.set_num_threads(1 if is_stream else self._thread_count)
        while batch := self._wait_for_batch(is_stream):
            self._run_batch(batch)
            with self._condition:
                self._running_batches = [
                    other_batch for other_batch in self._running_batches if other_batch is not batch
                ]
                if not self._is_open:
                    self._condition.notify_all()
