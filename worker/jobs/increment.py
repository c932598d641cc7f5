"""The increment job, which adds classes to a parent version or extends its classes."""

from coteach3d.core.data.scenes import SceneSet
from coteach3d.core.jobs.options import IncrementOptions
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.lineage import Lineage
from coteach3d.worker.jobs.publish import evaluate_and_publish
from coteach3d.worker.jobs.train import train_classes


def _load_replay_sets(context: JobContext, lineage: Lineage) -> list[SceneSet]:
    """Load the training scenes of `lineage`, and warn about those that are unavailable."""
    warnings: list[str] = []
    replay_sets = list(lineage.load_replay_sets(warnings))
    if not replay_sets:
        warnings.append("no earlier scans are stored, so none are replayed")
    context.add_warnings(warnings)
    return replay_sets


def train_increment(context: JobContext, options: IncrementOptions) -> None:
    """Train the job's classes into a copy of its parent version, and publish the result."""
    assert context.parent
    parent_model = context.load_parent_model()
    target_classes, labelled_classes = options.resolve_class_names(
        context.parent, context.job.classes
    )
    lineage = Lineage(context, context.parent.version)
    replay_sets = _load_replay_sets(context, lineage) if options.replay else []
    draft, config = train_classes(
        context, options, parent_model, target_classes, labelled_classes, replay_sets
    )
    manifest_settings = config.model_dump(mode="json") | options.model_dump(
        include={"existing", "labelled", "replay", "supervision"}
    )
    evaluate_and_publish(context, draft, manifest_settings, options.promote, lineage)
