"""The training phase that base and increment jobs share."""

from contextlib import closing

import torch

from coteach3d.api.app import prepare_registry
from coteach3d.core.jobs.options import IncrementOptions, parse_job_options
from coteach3d.core.registry import jobs
from coteach3d.core.registry.db.schema import Job
from coteach3d.core.registry.submissions import enqueue_job
from coteach3d.core.schemas.jobs import JobKind
from coteach3d.core.settings import Settings
from coteach3d.core.training.config import TrainingConfig
from coteach3d.core.training.distributed import SINGLE_PROCESS
from coteach3d.worker.context import JobContext
from coteach3d.worker.jobs.train import train_classes


def test_train_classes_returns_the_effective_config_and_keeps_the_options(tmp_path, train_dataset):
    settings = Settings(data_dir=tmp_path, lease_seconds=3600)  # no runner renews the lease
    registry = prepare_registry(settings)
    options = IncrementOptions(recipe=TrainingConfig(steps=1, batch_size=2))
    job = Job(kind=JobKind.INCREMENTAL, classes=["plant"], options=options.model_dump(mode="json"))
    with train_dataset.open("rb") as content:
        enqueue_job(registry, job, dataset=content)
    with registry.write_transaction() as db:
        lease = jobs.claim_job(db, settings)
    context = JobContext(registry, lease, settings, torch.device("cpu"), SINGLE_PROCESS)
    with closing(context):
        draft, config = train_classes(
            context, options, context.load_parent_model(), ["plant"], ["plant"]
        )
    assert draft.model.class_names[-1] == "plant"
    assert config.learning_rate > 0
    assert options.recipe.learning_rate is None
    assert options == parse_job_options(context.job)
