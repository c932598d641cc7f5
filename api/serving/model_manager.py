"""Loading and caching of model versions, and swapping the active one without downtime."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from cachetools import Cache, LRUCache
from sqlalchemy import select

from coteach3d.core.errors import UnavailableError
from coteach3d.core.inference.batching import DynamicBatcher
from coteach3d.core.inference.engine import Engine
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.devices import KernelSelection
from coteach3d.core.registry import activations, versions
from coteach3d.core.registry.db.schema import Version
from coteach3d.core.registry.registry import Registry
from coteach3d.core.runtime.periodic import PeriodicTask, run_periodically
from coteach3d.core.verification.detection import create_verified_engine

log = logging.getLogger(__name__)

MODEL_CACHE_SIZE = 4
SYNC_LOCK_TIMEOUT_SECONDS = 10
SYNC_STALL_SECONDS = 10


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A request uses one instance throughout, so that its response comes from one version."""

    version: int
    file_key: str | None
    engine: Engine
    kernels: KernelSelection


class ModelManager:
    """The loaded versions. Detection with them needs neither the database nor the file store."""

    def __init__(
        self,
        registry: Registry,
        device: torch.device,
        kernels: KernelSelection,
        cpu_fallback: str | None,
        batcher: DynamicBatcher | None = None,
    ) -> None:
        """`cpu_fallback` is the reason if `device` is the CPU although a GPU is present."""
        self.device = device
        self.cpu_fallback = cpu_fallback
        self.batcher = batcher or DynamicBatcher()
        self._kernels = kernels
        self._registry = registry
        self._active: LoadedModel | None = None
        self._cache: LRUCache[int, LoadedModel] = LRUCache(MODEL_CACHE_SIZE)
        self._cache_lock = threading.Lock()  # even a read changes the LRU order
        self._pending_loads: dict[int, Future[LoadedModel]] = {}
        self._load_executor = ThreadPoolExecutor(1, "version-loader")
        self._sync_lock = threading.Lock()
        self._sync_start_time = math.inf  # infinite while no sync is running
        self._sync_task = PeriodicTask("loading the active version", self._load_active_version)

    @property
    def active(self) -> LoadedModel:
        if self._active is None:
            raise UnavailableError(
                "the active version cannot be loaded",
                remedy="Fix the cause in the service log, or activate an intact version.",
            )
        return self._active

    @property
    def active_version(self) -> int:
        """The number of the version being served, or 0 if none is loaded."""
        return self._active.version if self._active else 0

    @property
    def is_following(self) -> bool:
        """False if the last sync failed, or the current one has run for SYNC_STALL_SECONDS."""
        is_stalled = time.monotonic() - self._sync_start_time >= SYNC_STALL_SECONDS
        return self._sync_task.last_error is None and not is_stalled

    def load_engine(self, model_file: bytes) -> tuple[Engine, KernelSelection]:
        """Load, verify and warm up `model_file`. Also return the kernels that its engine runs."""
        # Use a temporary thread, so that the OpenMP threads that it starts exit with it.
        with ThreadPoolExecutor(1, "engine-loader") as executor:
            engine, fallback_reason = executor.submit(
                lambda: create_verified_engine(load_model(model_file, self.device))
            ).result()
        kernels = KernelSelection("plain", fallback_reason) if fallback_reason else self._kernels
        return engine, kernels

    def _get_cached_model(self, version_number: int) -> LoadedModel | None:
        with self._cache_lock:
            return self._cache.get(version_number)

    def load_version(self, version: Version) -> LoadedModel:
        """Return `version` from the cache, or load it from the file store and cache it."""
        model = self._get_cached_model(version.version)
        if model is None or model.file_key != version.file:
            model_file = versions.read_model_file(self._registry.store, version)
            engine, kernels = self.load_engine(model_file)
            model = LoadedModel(version.version, version.file, engine, kernels)
            with self._cache_lock:
                self._cache[version.version] = model
        return model

    def load_version_by_number(self, version_number: int) -> LoadedModel:
        with self._registry.read_transaction() as db:
            version = versions.get_version(db, version_number)
        return self.load_version(version)

    async def get_model(self, version_number: int | None) -> LoadedModel:
        """Return version `version_number`, or the active model if it is None.

        Requests share one load and occupy no thread, so a slow store delays no other request.
        """
        if version_number is None:
            return self.active
        active_model = self._active  # read once, because another thread may replace it
        if active_model and active_model.version == version_number:
            return active_model
        if model := self._get_cached_model(version_number):
            return model
        if not (future := self._pending_loads.get(version_number)):
            future = self._load_executor.submit(self.load_version_by_number, version_number)
            self._pending_loads[version_number] = future
            future.add_done_callback(lambda _: self._pending_loads.pop(version_number))
        return await asyncio.shield(asyncio.wrap_future(future))

    def _load_active_version(self) -> None:
        """Evict deleted versions from the cache, and load the active version if it has changed."""
        with self._cache_lock:
            # Cache.__getitem__ reads an entry without marking it as recently used.
            cached_models = [
                Cache.__getitem__(self._cache, version_number) for version_number in self._cache
            ]
        with self._registry.read_transaction() as db:
            version = activations.get_active_version(db)
            is_cached = Version.file.in_(model.file_key for model in cached_models)
            stored_file_keys = set(db.scalars(select(Version.file).where(is_cached)))
        with self._cache_lock:
            for model in cached_models:
                if model.file_key not in stored_file_keys:
                    self._cache.pop(model.version, None)
        if self.active_version == version.version and self.active.file_key == version.file:
            return
        self._active = self.load_version(version)
        log.info("serving version %d", version.version)

    def sync_active_version(self) -> None:
        """Serve the registry's active version. If it cannot be loaded, keep the previous one."""
        if self._sync_lock.acquire(timeout=SYNC_LOCK_TIMEOUT_SECONDS):
            try:
                self._sync_start_time = time.monotonic()
                self._sync_task()
            finally:
                self._sync_start_time = math.inf
                self._sync_lock.release()

    @contextmanager
    def run_background_tasks(self, poll_seconds: float) -> Iterator[None]:
        """Load the active version, run the batcher, and sync again every `poll_seconds`."""
        self.sync_active_version()
        poll_task = PeriodicTask("polling the active version", self.sync_active_version)
        with self.batcher, run_periodically(poll_task, poll_seconds):
            yield
        self._load_executor.shutdown(wait=False, cancel_futures=True)
