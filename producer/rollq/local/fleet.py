"""A worker, and if need be a private Redis, that end with this process however it ends."""

import contextlib
import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

from rollq_schemas.errors import RollqError
from rollq_schemas.runtime.reaper import Reaper
from rollq_schemas.status import WorkerStatus
from rollq_schemas.text import redact

# These are for a loaded machine: how long the private Redis may take to start, and the worker to end its engine.
_START_SECONDS, _STOP_SECONDS = 30.0, 20.0
# The whole path of a Unix socket may have only about 100 bytes.
_LONGEST_SOCKET_FOLDER = 70
# The cause of an exit is near the end of a log, which may be very long.
_LOG_TAIL_BYTES = 64 * 1024
_COMPLAINT = re.compile(r"^(?:rollq worker: |[\d-]+ [\d:]+ ERROR )(.+)", re.MULTILINE)
_ENGINE_ERROR = re.compile(r"^\(\w+ pid=\d+\) ERROR .*?\] (\w+Error: .+)", re.MULTILINE)


class LocalFleet:
    def __init__(self, url: str, worker: subprocess.Popen[bytes], log: IO[bytes], name: str) -> None:
        self.url = url
        self._name = name
        self._worker = worker
        self._log = log

    def owns(self, worker: WorkerStatus) -> bool:
        return worker.id.startswith(f"{self._name}-")

    def check(self) -> None:
        """Raises with the worker's own reason if it has exited."""
        if (status := self._worker.poll()) is None:
            return
        tail = _tail(self._log)
        if status < 0:
            reason = f"it got {signal.Signals(-status).name}" + (", perhaps for lack of memory" if status == -9 else "")
        else:
            reason = (_COMPLAINT.findall(tail) or tail.splitlines() or [f"exit status {status}"])[-1]
            # These are vLLM's words for an error that only another of its processes has logged.
            if "root cause above" in reason:
                reason = f"vLLM did not start: {(_ENGINE_ERROR.findall(tail) or [reason])[0]}"
        raise RollqError(f"the worker stopped: {redact(reason)} (its log is {self.keep_log()})")

    def keep_log(self) -> str:
        """The name of a copy of the worker's log that outlasts this process."""
        with tempfile.NamedTemporaryFile(prefix="rollq-worker-", suffix=".log", delete=False) as kept:
            self._log.seek(0)
            shutil.copyfileobj(self._log, kept)
        return kept.name


@contextlib.contextmanager
def local_fleet(url: str | None, queue: str, worker_arguments: Sequence[str]) -> Iterator[LocalFleet]:
    """Start a worker on `url`, or without one on a Redis that only this user can reach."""
    if not all(map(importlib.util.find_spec, ("arq", "psutil"))):
        raise RollqError("starting a worker needs rollq's `gpu`, `cpu` or `worker` extra; or use a fleet with --redis")
    with contextlib.ExitStack() as stack:
        inherited = []
        if url is None:
            url, redis_reaper = stack.enter_context(_private_redis())
            # If this process is killed, Redis lives on until the worker has signed off.
            inherited.append(redis_reaper.pipe)
        log = stack.enter_context(tempfile.TemporaryFile("a+b"))
        reaper = stack.enter_context(contextlib.closing(Reaper(_STOP_SECONDS)))
        own = {"ROLLQ_REDIS": url, "ROLLQ_QUEUE": queue, "ROLLQ_GRACE": "0", "ROLLQ_LOG_FORMAT": "text"}
        own["ROLLQ_NAME"] = f"{os.environ.get('ROLLQ_NAME') or socket.gethostname()}-{os.urandom(3).hex()}"
        command = [sys.executable, "-m", "rollq_worker", *worker_arguments]
        worker = reaper.spawn(command, env=os.environ | own, stdout=log, stderr=log, pass_fds=inherited)
        yield LocalFleet(url, worker, log, own["ROLLQ_NAME"])


@contextlib.contextmanager
def _private_redis() -> Iterator[tuple[str, Reaper]]:
    too_long = len(tempfile.gettempdir()) > _LONGEST_SOCKET_FOLDER
    folder = tempfile.mkdtemp(prefix="rollq-", dir="/tmp" if too_long else None)
    address = Path(folder, "redis.sock")
    with tempfile.TemporaryFile("a+b") as log, contextlib.closing(Reaper(0, folder)) as reaper:
        reaper.spawn(_server_command(address), stdout=log, stderr=log)
        _await_socket(address, log)
        yield f"unix://{quote(str(address))}", reaper


def _server_command(address: Path) -> list[str]:
    if program := shutil.which("redis-server"):
        version = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10, check=False)
        if not re.search(r"\bv=[1-6]\.", version.stdout):
            place = ["--port", "0", "--unixsocket", str(address), "--dir", str(address.parent)]
            # Clients refuse a server without an append-only file. This one ends with its folder, so it never syncs.
            return [program, *place, "--save", "", "--appendonly", "yes", "--appendfsync", "no"]
    return [sys.executable, "-m", "rollq.local.fake_redis", str(address)]


def _await_socket(address: Path, log: IO[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(address)) == 0:
                return
        time.sleep(0.01)
    last_words = (_tail(log).splitlines() or ["it printed nothing"])[-1]
    raise RollqError(f"the private Redis did not start ({last_words}); start one yourself and pass --redis")


def _tail(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
    return log.read().decode(errors="replace").strip()
