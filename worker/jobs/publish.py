"""The last phases of a job that creates a version: gating and publishing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.data.serialization import dump_scenes
from coteach3d.core.evaluation.gate import run_gate
from coteach3d.core.model.model import Model
from coteach3d.core.model.serialization import dump_model, read_manifest
from coteach3d.core.registry.db.schema import CheckSetSource
from coteach3d.core.registry.publishing import (
    CheckSetCandidate,
    VersionCandidate,
    publish_version,
)
from coteach3d.core.runtime.periodic import retry_on_outage
from coteach3d.core.schemas.choices import PromotionPolicy
from coteach3d.core.schemas.jobs import JobPhase
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.lineage import Lineage


@dataclass(frozen=True, slots=True)
class CheckSetDraft:
    source: CheckSetSource
    scene_set: SceneSet
    excluded_scan_names: Sequence[str] = ()  # scans of the job's dataset that were not trained on

    def to_candidate(self, max_points: int) -> CheckSetCandidate:
        """Serialise the scenes, with the first `max_points` of each cloud."""
        return CheckSetCandidate(
            self.source,
            dump_scenes(self.scene_set, max_points),
            len(self.scene_set.scenes),
            self.scene_set.count_boxes_per_class(),
            self.excluded_scan_names,
        )


@dataclass(frozen=True, slots=True)
class VersionDraft:
    """A model that has not been through the gate, and the data to evaluate it on."""

    model: Model
    train_set: SceneSet = field(default_factory=lambda: SceneSet([], []))
    check_sets: Sequence[CheckSetDraft] = ()
    metrics: dict[str, Any] = field(default_factory=dict)  # stored beside the gate's report


def evaluate_and_publish(
    context: JobContext,
    draft: VersionDraft,
    manifest_settings: dict[str, Any],
    promote: PromotionPolicy,
    lineage: Lineage | None = None,
) -> None:
    """Run the gate on `draft` against `lineage`, publish it, and finish the job.

    Only the main process does so. `manifest_settings` becomes the manifest's `settings`.
    """
    if not context.distributed.is_main_process:
        return
    context.set_phase(JobPhase.GATING)
    model = draft.model
    context.verify_detection(model)
    ancestors = retry_on_outage(lineage.load_ancestors) if lineage else []
    scene_sets = [check_set.scene_set for check_set in draft.check_sets]
    report = retry_on_outage(lambda: run_gate(model, draft.train_set, scene_sets, ancestors))
    context.set_phase(JobPhase.PUBLISHING)
    metrics = {"gate": report.model_dump(mode="json")} | draft.metrics
    model_file = dump_model(model, manifest_settings, metrics)
    check_sets = [
        check_set.to_candidate(model.preprocessing.points) for check_set in draft.check_sets
    ]
    manifest = read_manifest(model_file).model_dump(mode="json")
    candidate = VersionCandidate(model_file, manifest, check_sets, report.reasons)
    retry_on_outage(lambda: publish_version(context.registry, context.lease, candidate, promote))
