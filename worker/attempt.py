"""The entry point of each process of a job attempt.

python -m coteach3d.worker.attempt JOB_ID ATTEMPT RANK WORLD_SIZE RENDEZVOUS_DIRECTORY
"""

import logging
import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import assert_never

from pydantic import ValidationError
from safetensors import SafetensorError
from sqlalchemy.orm import Session

from coteach3d.core.errors import ProblemError, StorageError
from coteach3d.core.jobs.options import (
    EvaluationOptions,
    IncrementOptions,
    RetirementOptions,
    TrainBaseOptions,
    parse_job_options,
)
from coteach3d.core.ops.devices import configure_device, get_cpu_fallback_reason
from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.registry.storage import files
from coteach3d.core.runtime import logs, subprocesses
from coteach3d.core.runtime.start_method import disable_fork_start_method
from coteach3d.core.settings import Settings
from coteach3d.core.training.distributed import SINGLE_PROCESS, DistributedContext
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.base import train_base
from coteach3d.worker.jobs.evaluate import score_version
from coteach3d.worker.jobs.increment import train_increment
from coteach3d.worker.jobs.retire import retire_classes

log = logging.getLogger("coteach3d.worker.attempt")


def _run_job(context: JobContext) -> None:
    match options := parse_job_options(context.job):
        case TrainBaseOptions():
            train_base(context, options)
        case IncrementOptions():
            train_increment(context, options)
        case RetirementOptions():
            retire_classes(context, options)
        case EvaluationOptions():
            score_version(context, options)
        case _:
            assert_never(options)


def _is_permanent_fault(db: Session, error: Exception) -> bool:
    """Return whether another attempt would raise `error` again."""
    match error:
        case files.CorruptFileError():
            # A file that was deleted or replaced meanwhile, or only staged, is not read again.
            return files.is_file_referenced(db, error.file)
        case StorageError():
            return False
    # The last two mean that this release cannot parse a stored file or the job's options.
    return isinstance(error, ProblemError | ValidationError | SafetensorError)


def run_attempt(
    registry: Registry,
    lease: jobs.Lease,
    settings: Settings,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> None:
    """Run the job of `lease`. A permanent fault fails it; any other counts as an interruption."""
    try:
        device = distributed.select_device(settings.device)
        kernels = configure_device(device, settings.kernels)
        with closing(JobContext(registry, lease, settings, device, distributed)) as context:
            if device.type == "cpu" and (
                fallback_reason := get_cpu_fallback_reason(settings.device)
            ):
                context.add_warnings(
                    [f"using the CPU, although a GPU is present: {fallback_reason}"]
                )
            if kernels.fallback_reason:
                context.add_warnings(
                    [f"using the plain path, which is much slower: {kernels.fallback_reason}"]
                )
            _run_job(context)
    except jobs.LeaseLostError:
        raise
    except Exception as error:
        is_expected = isinstance(error, ProblemError)
        cause = str(error) if is_expected else f"the attempt raised {error!r}"
        log.warning("attempt %d failed: %s", lease.attempt, cause, exc_info=not is_expected)
        with registry.write_transaction() as db:
            if _is_permanent_fault(db, error):
                jobs.fail_job(jobs.get_leased_job(db, lease), cause)
            else:
                jobs.interrupt_job(jobs.get_leased_job(db, lease), cause, settings)


def main() -> None:
    subprocesses.register_parent_exit_handler(lambda: os._exit(1))
    disable_fork_start_method()
    job_id, attempt, rank, world_size, rendezvous_directory = sys.argv[1:]
    settings = Settings()
    logs.configure_logging(settings)
    logs.log_context.set({"job": job_id})
    try:
        with suppress(jobs.LeaseLostError):
            distributed = DistributedContext(int(rank), int(world_size), Path(rendezvous_directory))
            registry = Registry(settings, upgrade=False)  # the worker has checked and migrated it
            run_attempt(registry, jobs.Lease(job_id, int(attempt)), settings, distributed)
    except StorageError as error:
        log.warning("%s", error)
        sys.exit(1)


if __name__ == "__main__":
    main()
