"""Progress reporting: a job's phase, step, ETA and loss curve."""

import time
from contextlib import suppress
from statistics import fmean

from coteach3d.core.errors import OutageError
from coteach3d.core.registry import jobs
from coteach3d.core.registry.registry import Registry
from coteach3d.core.schemas.jobs import JobPhase
from coteach3d.core.training.trainer import StepReport

REPORT_INTERVAL_SECONDS = 1.0
MAX_CURVE_POINTS = 200


class ProgressReporter:
    """Writes progress to the leased job. A step is a training step, or one evaluated scan."""

    def __init__(
        self, registry: Registry, lease: jobs.Lease, phase: JobPhase, step: int, total_steps: int
    ) -> None:
        self._registry = registry
        self._lease = lease
        self._step = step
        self._total_steps = total_steps
        self._pending_reports: list[StepReport] = []
        self._last_write_time = time.monotonic()
        self._timing_origin: tuple[int, float] | None = None  # (step, time)
        with registry.write_transaction() as db:
            job = jobs.get_leased_job(db, lease)
            job.phase = phase
            job.step = step
            job.steps = total_steps
            job.curve = [point for point in job.curve if point["step"] <= step]

    def record_step(self, report: StepReport | None = None) -> None:
        """Count one step. Write to the registry every REPORT_INTERVAL_SECONDS, and at the end."""
        self._step += 1
        if report:
            self._pending_reports.append(report)
        now = time.monotonic()
        # The ETA excludes the first step, which may have compiled kernels.
        self._timing_origin = self._timing_origin or (self._step, now)
        origin_step, origin_time = self._timing_origin
        if now - self._last_write_time < REPORT_INTERVAL_SECONDS and self._step < self._total_steps:
            return
        with suppress(OutageError), self._registry.write_transaction() as db:
            job = jobs.get_leased_job(db, self._lease)
            job.step = self._step
            if self._step > origin_step:
                seconds_per_step = (now - origin_time) / (self._step - origin_step)
                job.eta_seconds = seconds_per_step * (self._total_steps - self._step)
            if self._pending_reports:
                job.curve = self._extend_curve(job.curve)
        self._last_write_time = time.monotonic()
        self._pending_reports = []

    def _extend_curve(self, curve: list[dict]) -> list[dict]:
        """Return `curve` plus the mean of the pending reports.

        The new point replaces the last one if that is fewer than `total_steps / MAX_CURVE_POINTS`
        steps after its predecessor.
        """
        reports = self._pending_reports
        point = {
            "step": self._step,
            "losses": {
                loss_name: fmean(report.losses[loss_name] for report in reports)
                for loss_name in reports[0].losses
            },
            "pseudo_labels": fmean(report.pseudo_labels_per_scan for report in reports),
        }
        min_step_gap = self._total_steps / MAX_CURVE_POINTS
        replaces_last = len(curve) > 1 and curve[-1]["step"] - curve[-2]["step"] < min_step_gap
        return [*(curve[:-1] if replaces_last else curve), point]
