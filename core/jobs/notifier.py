"""Worker notification through Celery.

A message only triggers a poll of the job queue, so a lost or duplicated message is harmless.
"""

import os
import threading
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, urlencode, urlsplit

from coteach3d.core.runtime.periodic import PeriodicTask
from coteach3d.core.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

TASK_NAME = "coteach3d.take_jobs"
QUEUE_NAME = "coteach3d"
BROKER_TIMEOUT_SECONDS = 5
MESSAGE_EXPIRY_SECONDS = 60  # workers have polled the queue by then
# By default, kombu accepts any certificate.
TLS_DEFAULTS = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}


def _add_tls_defaults(broker_url: str) -> str:
    """Add TLS_DEFAULTS to a rediss:// URL, whose options would replace all of `broker_use_ssl`."""
    url_parts = urlsplit(broker_url)
    if url_parts.scheme != "rediss":
        return broker_url
    query = urlencode(TLS_DEFAULTS | dict(parse_qsl(url_parts.query)))
    return f"rediss://{url_parts.netloc}{url_parts.path}?{query}"


def create_celery_app(broker_url: str) -> "Celery":
    """Create an app for `broker_url`, and remove every CELERY_* variable from this process.

    Celery prefers those variables to its arguments, and reads them again at each use.
    """
    for variable_name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[variable_name]
    from celery import Celery  # embedded mode starts faster without this import
    from kombu import Queue

    app = Celery(
        "coteach3d",
        broker=_add_tls_defaults(broker_url),
        set_as_current=False,
        fixups=[],  # the default fixup loads the project that DJANGO_SETTINGS_MODULE names
    )
    app.conf.update(
        task_default_queue=QUEUE_NAME,
        task_ignore_result=True,
        task_publish_retry=False,
        # Messages are never redelivered, so the visibility timeout does not limit a job.
        task_queues=[Queue(QUEUE_NAME, no_ack=True)],
        worker_disable_prefetch=True,  # so that only an idle worker consumes a message
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={
            "socket_timeout": BROKER_TIMEOUT_SECONDS,
            "socket_connect_timeout": BROKER_TIMEOUT_SECONDS,
        },
    )
    return app


class WorkerNotifier:
    """Notifies workers of new jobs. It does nothing without a broker, since workers then poll."""

    def __init__(self, settings: Settings) -> None:
        self._app = settings.broker_url and create_celery_app(
            settings.broker_url.get_secret_value()
        )
        self._notification_task = PeriodicTask("worker notification", self._send_message)

    def _send_message(self) -> None:
        assert self._app
        with self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            self._app.send_task(TASK_NAME, connection=connection, expires=MESSAGE_EXPIRY_SECONDS)

    def notify_workers(self) -> None:
        """Send a message on a background thread, so that a broker outage does not block."""
        if self._app:
            threading.Thread(target=self._notification_task, daemon=True).start()
