"""The retirement job, which removes classes from a parent version without training."""

from coteach3d.core.jobs.options import RetirementOptions
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.lineage import Lineage
from coteach3d.worker.jobs.publish import VersionDraft, evaluate_and_publish


def retire_classes(context: JobContext, options: RetirementOptions) -> None:
    """Publish a copy of the job's parent version without the classes in `options.retire`."""
    assert context.parent
    # Validate again: the parent may have changed since the job was submitted.
    options.validate_parent(context.parent)
    model = context.load_parent_model().copy_without_classes(options.retire)
    lineage = Lineage(context, context.parent.version)
    manifest_settings = options.model_dump(include={"retire"})
    evaluate_and_publish(context, VersionDraft(model), manifest_settings, options.promote, lineage)
