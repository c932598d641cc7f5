"""The evaluation job, which scores a version on a dataset."""

from collections.abc import Iterator

from coteach3d.core.data.scene_builder import SceneBuilder
from coteach3d.core.data.scenes import Scene, memory_map_scenes
from coteach3d.core.evaluation.evaluate import score_scenes
from coteach3d.core.jobs.options import EvaluationOptions, needs_full_check
from coteach3d.core.registry import jobs
from coteach3d.core.schemas.jobs import JobPhase, JobStatus
from coteach3d.worker.context import JobContext
from coteach3d.worker.progress import ProgressReporter


def score_version(context: JobContext, options: EvaluationOptions) -> None:
    """Score the job's parent version on the job's dataset, and store the report in the job."""
    model = context.load_parent_model()
    builder = SceneBuilder(model.class_names, model.preprocessing, training=False)
    samples = context.datasets.read_scans(context.job.dataset, options)
    scenes = memory_map_scenes(builder.build_scenes(samples), context.registry.scratch_directory)
    if needs_full_check(context.job):
        context.add_warnings(builder.check_dataset())
    progress = ProgressReporter(
        context.registry, context.lease, JobPhase.EVALUATING, 0, len(scenes)
    )

    def iterate_scenes() -> Iterator[Scene]:
        for scene in scenes:
            yield scene
            progress.record_step()

    report = score_scenes(model, model.class_names, iterate_scenes())
    with context.registry.write_transaction() as db:
        job = jobs.get_leased_job(db, context.lease)
        job.version = job.parent
        job.metrics = report.model_dump()
        job.mark_finished(JobStatus.SUCCEEDED)
