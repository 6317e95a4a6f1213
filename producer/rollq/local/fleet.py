"""A worker, and if need be a private Redis, that end with this process however it ends.

Their logs and Redis's socket lie in one private folder, which goes with them. On a machine without redis-server,
this module is also the server: `python -m rollq.local.fleet SOCKET` runs fakeredis.
"""

import contextlib
import importlib.util
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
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
# This is how vLLM logs the exception of one of its own processes.
_ENGINE_ERROR = re.compile(r"^\(\w+ pid=\d+\) ERROR .*?\] (\w+Error: .+)", re.MULTILINE)


class LocalFleet(NamedTuple):
    url: str
    name: str
    process: subprocess.Popen[bytes]
    log: Path
    errors: Path
    """The worker writes its own errors here too, apart from all that its engine prints."""

    def owns(self, worker: WorkerStatus) -> bool:
        return worker.id.startswith(f"{self.name}-")

    def check(self, remedy: str | None = None) -> None:
        """Raises with the worker's own reason if it has exited."""
        if (status := self.process.poll()) is None:
            return
        if status < 0:
            reason = f"it got {signal.Signals(-status).name}" + (", perhaps for lack of memory" if status == -9 else "")
        else:
            # A worker that refuses its options ends before it logs, and prints only why.
            reason = (_tail(self.errors) or _tail(self.log) or f"exit status {status}").splitlines()[-1]
            reason = reason.removeprefix("rollq worker: ")
            # These are vLLM's words for an error that only another of its processes has logged.
            if "root cause above" in reason:
                reason = f"vLLM did not start: {(_ENGINE_ERROR.findall(_tail(self.log)) or [reason])[0]}"
        problem = f"the worker stopped: {redact(reason)} (its log is {self.keep_log()})"
        raise RollqError(f"{problem}; {remedy}" if remedy else problem)

    def keep_log(self) -> str:
        """The name of a copy of the worker's log that outlasts this process."""
        with tempfile.NamedTemporaryFile(prefix="rollq-worker-", suffix=".log", delete=False) as kept:
            return shutil.copyfile(self.log, kept.name)


@contextlib.contextmanager
def local_fleet(url: str | None, queue: str, worker_arguments: Sequence[str]) -> Iterator[LocalFleet]:
    """Start a worker on `url`, or without one on a Redis that only this user can reach."""
    if not all(map(importlib.util.find_spec, ("arq", "psutil"))):
        raise RollqError("starting a worker needs rollq's `gpu`, `cpu` or `worker` extra; or use a fleet with --redis")
    too_long = len(tempfile.gettempdir()) > _LONGEST_SOCKET_FOLDER
    folder = Path(tempfile.mkdtemp(prefix="rollq-", dir="/tmp" if too_long else None))
    name = f"{os.environ.get('ROLLQ_NAME') or socket.gethostname()}-{os.urandom(3).hex()}"
    with contextlib.closing(Reaper(0, str(folder))) as outer, contextlib.closing(Reaper(_STOP_SECONDS)) as inner:
        url = _start_redis(outer, folder) if url is None else url
        log, errors = folder / "worker.log", folder / "errors.log"
        errors.touch()
        own = {"ROLLQ_REDIS": url, "ROLLQ_QUEUE": queue, "ROLLQ_NAME": name, "ROLLQ_GRACE": "0"}
        own |= {"ROLLQ_LOG_FORMAT": "text", "ROLLQ_ERROR_FILE": str(errors)}
        # Under torchrun, vLLM's own process group would otherwise wait for a store that nobody starts.
        own |= {"TORCHELASTIC_USE_AGENT_STORE": "False"}
        command = [sys.executable, "-m", "rollq_worker", *worker_arguments]
        with log.open("ab") as file:
            # If this process is killed, the pipe keeps Redis and the folder until the worker has signed off.
            worker = inner.spawn(command, env=os.environ | own, stdout=file, stderr=file, pass_fds=[outer.pipe])
        yield LocalFleet(url, name, worker, log, errors)


def _start_redis(reaper: Reaper, folder: Path) -> str:
    """Its URL, once it takes connections."""
    address, log = str(folder / "redis.sock"), folder / "redis.log"
    with log.open("ab") as file:
        reaper.spawn(_server_command(address, folder), stdout=file, stderr=file)
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address) == 0:
                return f"unix://{quote(address)}"
        time.sleep(0.01)
    last_words = (_tail(log) or "it printed nothing").splitlines()[-1]
    raise RollqError(f"the private Redis did not start ({last_words}); start one yourself and pass --redis")


def _server_command(address: str, folder: Path) -> list[str]:
    if program := shutil.which("redis-server"):
        version = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10, check=False)
        if not re.search(r"\bv=[1-6]\.", version.stdout):
            place = ["--port", "0", "--unixsocket", address, "--dir", str(folder)]
            # Clients refuse a server without an append-only file. This one ends with its folder, so it never syncs.
            return [program, *place, "--save", "", "--appendonly", "yes", "--appendfsync", "no"]
    return [sys.executable, "-m", __name__, address]


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip()


class _BlockingSocket(socket.socket):
    """fakeredis makes its sockets non-blocking, and would drop a client whose reply outgrows the buffer."""

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            select.select([], [self], [])
            rest = rest[self.send(rest, flags) :]


if __name__ == "__main__":
    from fakeredis import TcpFakeServer

    class _UnixServer(TcpFakeServer):
        address_family = socket.AF_UNIX
        request_queue_size = 128

        def get_request(self) -> tuple[socket.socket, tuple[str, int]]:
            # fakeredis tells clients apart by their addresses, and those of a Unix socket have none.
            connection = _BlockingSocket(fileno=self.socket.accept()[0].detach())
            return connection, ("local", next(self.client_ids))

    _UnixServer(sys.argv[1]).serve_forever()  # type: ignore[arg-type]
