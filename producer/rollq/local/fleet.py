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

_START_SECONDS = 30.0
_STOP_SECONDS = 20.0
_LONGEST_SOCKET_FOLDER = 70
_LOG_TAIL_BYTES = 64 * 1024
_COMPLAINT = re.compile(r"^(?:rollq worker: |[\d-]+ [\d:]+ ERROR )(.+)", re.MULTILINE)
_ENGINE_ERROR = re.compile(r"^\(\w+ pid=\d+\) ERROR .*?\] (\w+Error: .+)", re.MULTILINE)
# Runs a server until standard input closes, which needs no help from a parent that was killed.
_KEEPER = 'folder=$1; shift; "$@" </dev/null & read -r _; kill -9 $!; wait; rm -rf "$folder"'


class LocalFleet:
    def __init__(self, url: str, worker: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        self.url = url
        self._worker = worker
        self._log = log

    def check(self) -> None:
        """Raises with the worker's own reason if it has exited."""
        if (status := self._worker.poll()) is None:
            return
        tail = _tail(self._log)
        if status < 0:
            reason = f"it got {signal.Signals(-status).name}" + (", perhaps for lack of memory" if status == -9 else "")
        else:
            reason = (_COMPLAINT.findall(tail) or tail.splitlines() or [f"exit status {status}"])[-1]
            if "root cause above" in reason:
                reason = f"vLLM did not start: {(_ENGINE_ERROR.findall(tail) or [reason])[0]}"
        raise RollqError(f"the worker stopped: {reason} (its log is {self.keep_log()})")

    def keep_log(self) -> str:
        """The name of a copy of the worker's log that outlasts this process."""
        with tempfile.NamedTemporaryFile(prefix="rollq-worker-", suffix=".log", delete=False) as kept:
            self._log.seek(0)
            shutil.copyfileobj(self._log, kept)
        return kept.name


@contextlib.contextmanager
def local_fleet(url: str | None, queue: str, worker_arguments: Sequence[str]) -> Iterator[LocalFleet]:
    """Start a worker on `url`, or without one on a Redis that only this user can reach."""
    if importlib.util.find_spec("arq") is None:
        raise RollqError("starting a worker needs rollq's `gpu`, `cpu` or `worker` extra; or use a fleet with --redis")
    with contextlib.ExitStack() as stack:
        # The worker holds the server's pipe too, so that it can sign off before the server goes.
        inherited: list[int] = []
        if url is None:
            url, lifeline = stack.enter_context(_private_redis())
            inherited.append(lifeline)
        log = stack.enter_context(tempfile.TemporaryFile("a+b"))
        reader, writer = os.pipe()
        stack.callback(os.close, writer)
        own = {"ROLLQ_REDIS": url, "ROLLQ_QUEUE": queue, "ROLLQ_PARENT_PIPE": str(reader), "ROLLQ_GRACE": "0"}
        worker = subprocess.Popen(
            [sys.executable, "-m", "rollq_worker", *worker_arguments],
            env=os.environ | own | {"ROLLQ_LOG_FORMAT": "text"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[reader, *inherited],
            start_new_session=True,
        )
        os.close(reader)
        stack.callback(_stop, worker)
        yield LocalFleet(url, worker, log)


def _stop(worker: subprocess.Popen[bytes]) -> None:
    try:
        worker.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            worker.wait(_STOP_SECONDS)
    finally:
        # The engine's processes are in the worker's group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


@contextlib.contextmanager
def _private_redis() -> Iterator[tuple[str, int]]:
    """Its URL, and the pipe that keeps it alive."""
    too_long = len(tempfile.gettempdir()) > _LONGEST_SOCKET_FOLDER
    folder = Path(tempfile.mkdtemp(prefix="rollq-", dir="/tmp" if too_long else None))
    address = folder / "redis.sock"
    with tempfile.TemporaryFile("a+b") as log:
        keeper = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "rollq-redis", folder, *_server_command(address)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        assert keeper.stdin is not None
        try:
            _await_socket(address, log)
            yield f"unix://{quote(str(address))}", keeper.stdin.fileno()
        finally:
            keeper.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                keeper.wait(_STOP_SECONDS)


def _server_command(address: Path) -> list[str]:
    if program := shutil.which("redis-server"):
        version = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10, check=False)
        if not re.search(r"\bv=[1-6]\.", version.stdout):
            return [program, "--port", "0", "--unixsocket", str(address), "--dir", str(address.parent), "--save", ""]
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
