"""Helpers that submit and observe training jobs."""

from support.service import SMALL_BATCH_SETTINGS, wait_until


def submit_training_job(client, train_dataset, steps, **options):
    return client.learn(
        train_dataset, ["plant"], steps=steps, settings=SMALL_BATCH_SETTINGS, parent=1, **options
    )


def wait_until_running(client, job, attempt=1):
    """Wait until `attempt` or a later one reports progress, and return the job.

    The first report takes longer than the checkpoint interval, so a checkpoint exists by then.
    """

    def get_job_if_training():
        current_job = client.get_job(job["id"])
        assert not current_job["finished_at"], current_job["reason"]
        has_progress = current_job["eta_seconds"] is not None or current_job["progress"] == 1
        return current_job["attempts"] >= attempt and has_progress and current_job

    return wait_until(get_job_if_training)


def list_job_versions(client, job):
    return [version for version in client.list_models()["versions"] if version["job"] == job["id"]]
