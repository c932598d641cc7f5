"""The Celery consumer of cluster mode. Each message triggers a poll of the job queue."""

import threading

from coteach3d.core.jobs import notifier
from coteach3d.worker.runner import JobRunner


def start_consumer(broker_url: str, runner: JobRunner) -> None:
    """Consume on a daemon thread, which reconnects indefinitely if `broker_url` is unreachable."""
    app = notifier.create_celery_app(broker_url)

    @app.task(name=notifier.TASK_NAME)
    def run_pending_jobs() -> None:
        runner.run_pending_jobs()

    # `app.Worker` would replace this process's signal handlers and logging configuration.
    worker = app.WorkController(
        pool_cls="threads",
        concurrency=1,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    threading.Thread(target=worker.start, name="celery", daemon=True).start()
