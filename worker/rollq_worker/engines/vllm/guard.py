"""A small process that kills a worker's engine processes once the worker is gone, however it went.

vLLM's engine core does not watch its parent, and an orphan keeps its GPU memory.
"""

import contextlib
import os
import select
import subprocess
import sys
from functools import cache

import psutil

# A scan reads every process of the machine, so it is frequent only while an engine is making new ones.
_STARTING, _STARTED = b"+", b"-"
_SCAN_SECONDS = {_STARTING: 0.5, _STARTED: 30.0}


@cache
def _process() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", __name__, str(os.getpid())]
    return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)


def engine_is_starting() -> None:
    _tell(_STARTING)


def engine_has_started() -> None:
    _tell(_STARTED)


def _tell(phase: bytes) -> None:
    pipe = _process().stdin
    assert pipe is not None
    with contextlib.suppress(BrokenPipeError):
        pipe.write(phase)


def kill(processes: list[psutil.Process]) -> None:
    # psutil checks each start time, so a reused process id is safe.
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = {process for process in processes if process.is_running()}
    for process in list(found):
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return list(found)


def _watch(worker: psutil.Process) -> None:
    known: set[psutil.Process] = set()
    phase = _STARTING
    while phase:
        known = {process for process in known if process.is_running()}
        known.update(with_descendants([worker]))
        if select.select([sys.stdin], [], [], _SCAN_SECONDS[phase])[0]:
            phase = os.read(sys.stdin.fileno(), 1)  # Empty once the worker is gone.
    known -= {worker, psutil.Process()}
    kill(with_descendants(list(known)))


if __name__ == "__main__":
    with contextlib.suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])))
