"""Logging configuration: JSON lines or text, with context fields and secrets redacted."""

import logging
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from types import MappingProxyType

from pythonjsonlogger.json import JsonFormatter

from coteach3d.core.settings import Settings

log_context: ContextVar[Mapping[str, object]] = ContextVar("context", default=MappingProxyType({}))
"""Fields added to every record logged in the current context, such as the request id."""

REDACTED_TEXT = "[hidden]"
RENAMED_FIELDS = {"levelname": "level", "name": "logger", "exc_info": "traceback"}


def redact_secrets(text: str, secrets: set[str]) -> str:
    """Replace each of `secrets` in `text`, longest first, since one may contain another."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED_TEXT)
    return text


class _RedactingHandler(logging.StreamHandler):
    def __init__(self, secrets: set[str]) -> None:
        super().__init__()
        self._secrets = secrets

    def format(self, record: logging.LogRecord) -> str:
        """Redact before formatting, since a secret would no longer match once JSON-escaped."""
        record.msg = redact_secrets(record.getMessage(), self._secrets)
        record.args = None
        if record.exc_info:
            traceback = logging.Formatter().formatException(record.exc_info)
            record.exc_info = None
            record.exc_text = redact_secrets(traceback, self._secrets)
        vars(record).pop("color_message", None)  # uvicorn's unredacted copy of the message
        vars(record).update(log_context.get())
        return super().format(record)


def configure_logging(settings: Settings) -> None:
    """Log to stderr in `settings.log_format`; `auto` means text on a terminal, else JSON."""
    handler = _RedactingHandler(settings.get_secrets())
    if settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty()):
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%X"))
    else:
        field_names = ["levelname", "name", "message"]
        handler.setFormatter(
            JsonFormatter(field_names, rename_fields=RENAMED_FIELDS, timestamp="time")
        )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # urllib3 warns on each retry
    for logger_name in ("coteach3d", "uvicorn.error"):
        logging.getLogger(logger_name).setLevel(logging.INFO)
