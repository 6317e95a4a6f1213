"""Where the worker's log goes, and in which format."""

import logging
import os
import sys
from datetime import UTC, datetime

import msgspec

from rollq_schemas.text import printable, redact
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")

_ABOUT_A_JOB = "job %s "


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _JsonFormatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._source = {"queue": settings.queue, "worker": settings.worker_name}

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": redact(record.getMessage()),
            **self._source,
        }
        if str(record.msg).startswith(_ABOUT_A_JOB) and isinstance(record.args, tuple):
            fields["job"] = str(record.args[0])
        if record.exc_info:
            fields["traceback"] = redact(self.formatException(record.exc_info))
        return msgspec.json.encode(fields).decode()


def configure_logging(settings: Settings) -> None:
    if settings.engine_log:
        _divert_engine_output(settings.engine_log)
    if not log.handlers:
        handler = logging.StreamHandler()
        text = _TextFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
        handler.setFormatter(_JsonFormatter(settings) if settings.log_format == "json" else text)
        log.setLevel(logging.INFO)
        for logger in (log, logging.getLogger("arq")):
            logger.handlers, logger.propagate = [handler], False
    # At INFO arq prints every job's arguments, prompts included.
    logging.getLogger("arq").setLevel(logging.WARNING)


def _divert_engine_output(path: str) -> None:
    """It redirects descriptors, because vLLM's processes and native libraries do not use Python's streams."""
    try:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        sys.exit(f"rollq worker: --engine-log cannot be written: {printable(path)}: {error.strerror}")
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.close(file)
