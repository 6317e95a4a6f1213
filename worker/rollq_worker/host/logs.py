"""The worker's log."""

import asyncio
import logging
import os
import sys
import time
from datetime import UTC, datetime

import msgspec
import numpy as np

from rollq_schemas.text import printable, redact
from rollq_worker.engines.base import Engine, Generation, Request
from rollq_worker.host.model import StartingModel, start_engine
from rollq_worker.host.worker import Service
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.settings import Settings

log = logging.getLogger("rollq")

_ABOUT_A_JOB = "job %s "
_LOOK_SECONDS = 5.0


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
    """By descriptor, because vLLM's processes and native libraries inherit those and not Python's streams."""
    try:
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        sys.exit(f"rollq worker: --engine-log cannot be written: {printable(path)}: {error.strerror}")
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(file, 1)
    os.dup2(file, 2)
    os.close(file)


class JobLog:
    """The lines about jobs that have not gone wrong: slow ones, and on request their prompts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._service: Service | None = None
        self._task: asyncio.Task[None] | None = None

    def follow(self, service: Service) -> None:
        self._service = service
        self._task = asyncio.create_task(self._report_slow_jobs())

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def start_engine(self, settings: Settings, model: StartingModel) -> Engine:
        engine = await start_engine(settings, model)
        start = engine.start

        async def log_and_start(request: Request) -> Generation:
            for held in self._running():
                if held.prompt is request.prompt and not held.generations():
                    self._log_prompt(held)
            return await start(request)

        if settings.log_prompts:
            engine.start = log_and_start  # type: ignore[method-assign]
        return engine

    def _running(self) -> list[HeldJob]:
        return self._service.shift.runner.in_engine() if self._service and self._service.shift else []

    def _log_prompt(self, held: HeldJob) -> None:
        prompt, limit = held.job.prompt, self._settings.log_prompts
        text = str(prompt[:limit].tolist() if isinstance(prompt, np.ndarray) else prompt)
        log.info("job %s starts with the prompt: %s", printable(held.claim.id), printable(text, limit))

    async def _report_slow_jobs(self) -> None:
        limit, reported = self._settings.slow_job, set[HeldJob]()
        while True:
            await asyncio.sleep(min(_LOOK_SECONDS, limit / 2))
            now = time.monotonic()
            slow = {held for held in self._running() if now - held.started_at > limit}
            for held in slow - reported:
                tokens = sum(sample.count() for sample in held.samples)
                id, seconds = printable(held.claim.id), now - held.started_at
                log.warning("job %s has run for %.0f s and has %d tokens so far", id, seconds, tokens)
            reported = slow
