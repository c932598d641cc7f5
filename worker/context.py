"""`JobContext`: an attempt's lease and job, and its access to models and datasets."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from coteach3d.core.errors import OutageError
from coteach3d.core.inference.engine import Engine
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.backends import set_default_backend
from coteach3d.core.registry import jobs, versions
from coteach3d.core.registry.db.schema import Version
from coteach3d.core.registry.registry import Registry
from coteach3d.core.schemas.jobs import JobPhase
from coteach3d.core.settings import Settings
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.distributed import DistributedContext
from coteach3d.core.verification import report
from coteach3d.core.verification.detection import verify_detection
from coteach3d.worker.datasets import StoredDatasets

log = logging.getLogger(__name__)


class JobContext:
    def __init__(
        self,
        registry: Registry,
        lease: jobs.Lease,
        settings: Settings,
        device: torch.device,
        distributed: DistributedContext,
    ) -> None:
        self.registry = registry
        self.lease = lease
        self.settings = settings
        self.device = device
        self.distributed = distributed
        world_size = distributed.world_size
        with registry.write_transaction() as db:
            self.job = jobs.get_leased_job(db, lease)
            self.job.device = str(device) if world_size == 1 else f"{device.type} x {world_size}"
            self.parent = versions.get_version(db, self.job.parent) if self.job.parent else None
        self.datasets = StoredDatasets(registry, self.job, self._report_reading_progress)

    def close(self) -> None:
        self.datasets.close()

    def load_version_model(self, version: Version) -> Model:
        return load_model(versions.read_model_file(self.registry.store, version), self.device)

    def load_parent_model(self) -> Model:
        assert self.parent
        model = self.load_version_model(self.parent)
        self.verify_detection(model)
        return model

    def verify_fast_path(self, run_verification: Callable[[], report.VerificationReport]) -> None:
        """On a GPU, call `run_verification`. On failure, the attempt uses the plain path."""
        if report.requires_verification(self.device) and (
            failure_description := run_verification().describe_failures()
        ):
            set_default_backend(self.device.type, "reference")
            warning = f"using the plain path, which is much slower: {failure_description}"
            log.warning("%s", warning)
            self.add_warnings([warning])

    def verify_detection(self, model: Model) -> None:
        self.verify_fast_path(lambda: verify_detection(Engine(model)))

    def _report_reading_progress(self, message: str | None) -> None:
        """Show `message` as the job's `reason`. None restores the cause of an interruption."""
        if self.distributed.is_main_process:
            interruption_cause = self.job.reason if self.job.interruptions else None
            with suppress(OutageError), self.registry.write_transaction() as db:
                jobs.get_leased_job(db, self.lease).reason = message or interruption_cause

    def set_phase(self, phase: JobPhase) -> None:
        """Report `phase`. An outage drops the update, since a phase is only informational."""
        with suppress(OutageError), self.registry.write_transaction() as db:
            jobs.get_leased_job(db, self.lease).phase = phase

    def add_warnings(self, warnings: Sequence[str]) -> None:
        with self.registry.write_transaction() as db:
            job = jobs.get_leased_job(db, self.lease)
            job.warnings = list(dict.fromkeys([*job.warnings, *warnings]))

    def save_training_config(self, config: TrainingConfig) -> None:
        """Store `config` as the job's `recipe`, for later attempts."""
        with self.registry.write_transaction() as db:
            job = jobs.get_leased_job(db, self.lease)
            job.options = job.options | {"recipe": config.model_dump(mode="json")}
