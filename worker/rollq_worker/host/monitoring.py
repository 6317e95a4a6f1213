"""What a worker shows its operator: its log, and an HTTP endpoint with /metrics, /healthz and /readyz."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from datetime import UTC, datetime
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, get_args

import msgspec
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import Metric

from rollq_schemas.errors import RollqError
from rollq_schemas.metrics import as_text, of_queue, single, split_by
from rollq_schemas.queue import RedisError
from rollq_schemas.status import QueueStatus, UpdateCost, WorkerState, WorkerStatus, describe_state
from rollq_schemas.text import printable, redact
from rollq_worker.host.worker import Worker
from rollq_worker.settings import Settings, StartupError

log = logging.getLogger("rollq")

# Both are below the ten seconds for which Prometheus waits by default, so that it learns what is wrong.
_REDIS_SECONDS, _LOOP_SECONDS = 2.0, 8.0
_NOT_READY: tuple[WorkerState, ...] = ("starting", "restarting", "needs_weights", "halted", "stopping")

Answer = tuple[HTTPStatus, str]


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(super().format(record))


class _JsonFormatter(logging.Formatter):
    """A line about a job passes its id as `extra={"job": id}`."""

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
        if job := getattr(record, "job", None):
            fields["job"] = printable(job)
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
        # `rollq run` and `rollq verify` read from this file why their worker has stopped.
        if path := os.environ.get("ROLLQ_ERROR_FILE"):
            errors = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
            errors.setLevel(logging.ERROR)
            errors.setFormatter(_TextFormatter())
            log.addHandler(errors)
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


def _of_worker(queue: str, worker: WorkerStatus, *, is_redis_up: bool) -> Iterator[Metric]:
    labels, cache = {"queue": queue, "worker": worker.id}, worker.cache
    states = {state: float(state == worker.state) for state in get_args(WorkerState)}
    yield split_by("state", "worker_state", "1 for the state that the worker is in.", labels, states)
    for name, meaning, value in (
        ("redis_up", "Whether Redis answers this worker.", is_redis_up),
        ("slots", "Samples that the engine can run at once.", worker.slots),
        ("running_samples", "Samples in the engine.", worker.running),
        ("tokens_per_second", "Output tokens a second, smoothed.", worker.tokens_per_second),
        ("slowness", "How many times slower it is than the others, or 1.", worker.slowness or 1),
        ("kv_usage_ratio", "The share of the KV cache in use.", worker.kv_usage),
        ("weights_version", "The version that the engine holds.", worker.version),
        ("cache_capacity_tokens", "The size of the prefix cache.", cache.capacity if cache else None),
        ("cache_held_tokens", "What jobs need, and paused conversations are kept.", cache.held if cache else None),
        ("cache_waiting_jobs", "Jobs held back until the cache has room.", cache.waiting if cache else None),
    ):
        yield single(f"worker_{name}", meaning, labels, value)
    for name, meaning in (
        ("prefill_tokens", "Prompt tokens that the engine has computed."),
        ("recomputed_tokens", "Those that had been computed before."),
    ):
        yield single(f"worker_{name}", meaning, labels, getattr(cache, name, None), counts=True)
    for name, meaning in (
        ("bytes", "What its last update moved."),
        ("fetch_seconds", "Its last update's time to download, patch and check."),
        ("wait_seconds", "Its last update's wait for running jobs."),
        ("load_seconds", "The time for which its last update stopped the engine."),
    ):
        value = getattr(worker.last_update or UpdateCost(), name)
        yield single(f"worker_update_{name}", meaning, labels, value)


class Endpoint:
    """It serves from threads of its own, so that it can report an event loop that hangs."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._pages: dict[str, Callable[[], Coroutine[Any, Any, Answer]]] = {
            "/metrics": self._metrics,
            "/healthz": self._health,
            "/readyz": self._readiness,
        }
        self._server = _listen(*worker.settings.metrics_address, self._answer)
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        log.info("metrics are on %s port %d", *self._server.server_address[:2])

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path: str) -> Answer:
        if path not in self._pages:
            return HTTPStatus.NOT_FOUND, f"the pages are {', '.join(self._pages)}\n"
        future = asyncio.run_coroutine_threadsafe(self._pages[path](), self._loop)
        try:
            status, text = future.result(_LOOP_SECONDS)
        except TimeoutError:
            future.cancel()
            return HTTPStatus.SERVICE_UNAVAILABLE, f"the worker has not answered for {_LOOP_SECONDS:g} s\n"
        # vLLM registers its metrics in the default registry.
        return status, text + (generate_latest(REGISTRY).decode() if path == "/metrics" else "\n")

    async def _metrics(self) -> Answer:
        queue = await self._queue()
        own = _of_worker(self._worker.settings.queue, self._worker.status(), is_redis_up=queue is not None)
        return HTTPStatus.OK, as_text([*own, *(of_queue(queue) if queue else ())])

    async def _health(self) -> Answer:
        """A restart would not cure a Redis outage, so Redis is no part of it."""
        failed = self._worker.failed
        return (HTTPStatus.SERVICE_UNAVAILABLE, failed.result()) if failed.done() else (HTTPStatus.OK, "alive")

    async def _readiness(self) -> Answer:
        if await self._queue() is None:
            return HTTPStatus.SERVICE_UNAVAILABLE, "Redis does not answer"
        status = self._worker.status()
        return HTTPStatus.SERVICE_UNAVAILABLE if status.state in _NOT_READY else HTTPStatus.OK, describe_state(status)

    async def _queue(self) -> QueueStatus | None:
        with contextlib.suppress(RollqError, RedisError, TimeoutError):
            async with asyncio.timeout(_REDIS_SECONDS):
                return (await self._worker.queue.control.snapshot()).status
        return None


def _listen(host: str, ports: range, answer: Callable[[str], Answer]) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            status, text = answer(self.path.partition("?")[0])
            body = text.encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """A line per probe would drown the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    reason = None
    for port in ports:
        try:
            return Server((host, port), Handler)
        except OSError as error:
            reason = error.strerror
    raise StartupError(f"--metrics cannot listen on {host} port {ports[-1]} ({reason}); give another, or a range")
