"""The one way in which processes die with their parent: a small process that outlives it, and ends them.

The reaper reads a pipe that the parent holds, and the pipe closes however the parent dies. The parent cannot be
relied on to clean up after a SIGKILL, and neither Redis nor vLLM's processes watch for its death.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from typing import Any

# A line to the reaper is a process id to watch, or one of these words.
_END, _SCAN_OFTEN, _SCAN_SELDOM = "end", "often", "seldom"
# A scan reads every process of the machine, so it is frequent only while new ones are expected.
_SCAN_SECONDS = {_SCAN_OFTEN: 0.5, _SCAN_SELDOM: 30.0}
_KILL_SECONDS = 60.0

IN_MEMORY = "memory"
"""A link in a scratch folder to its part in memory, which whoever needs it creates."""


def make_scratch(prefix: str) -> str:
    folder = tempfile.mkdtemp(prefix=prefix)
    os.symlink(f"/dev/shm/{prefix}{os.urandom(8).hex()}", os.path.join(folder, IN_MEMORY))
    return folder


def remove_scratch(folder: str | os.PathLike[str]) -> None:
    for part in (os.path.realpath(os.path.join(folder, IN_MEMORY)), folder):
        shutil.rmtree(part, ignore_errors=True)


class Reaper:
    """Watched processes get SIGTERM and `grace` seconds. Then they and their descendants die, and `folder` goes."""

    def __init__(self, grace: float, folder: str = "") -> None:
        # The write end is a plain descriptor, so that no garbage collection closes it.
        reader, self.pipe = os.pipe()
        """A child that inherits this keeps the watched processes alive for as long as it lives itself."""
        command = [sys.executable, "-m", __name__, str(grace), folder]
        self._children = [subprocess.Popen(command, stdin=reader, stdout=subprocess.DEVNULL, start_new_session=True)]
        self._grace = grace
        os.close(reader)

    def spawn(self, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start a watched process. It has a session of its own, so that Ctrl-C reaches the parent alone."""
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        self.watch(child.pid)
        self._children.append(child)
        return child

    def watch(self, pid: int) -> None:
        self._tell(str(pid))

    def expect_new_processes(self, expected: bool) -> None:
        """The children of a process that has died can no longer be found, so the reaper must have seen them before."""
        self._tell(_SCAN_OFTEN if expected else _SCAN_SELDOM)

    def close(self) -> None:
        """End the watched processes now, and wait until they are gone."""
        self._tell(_END)
        os.close(self.pipe)
        for child in self._children:
            child.wait(self._grace + _KILL_SECONDS)

    def _tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self.pipe, f"{line}\n".encode())


def with_descendants(processes: Iterable[Any]) -> set[Any]:
    """Those of psutil's processes that still run, and all that descend from them."""
    found = {process for process in processes if process.is_running()}
    for process in list(found):
        found.update(_call(process, "children", recursive=True) or ())
    return found


def kill(processes: Iterable[Any]) -> None:
    # psutil checks each start time, so a reused process id is safe.
    for process in processes:
        _call(process, "kill")


def _call(process: Any, method: str, **options: Any) -> Any:
    """Any process may end at any moment, and then the answer is None."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return getattr(process, method)(**options)
    return None


def _reap(grace: float, folder: str) -> None:
    import psutil

    watched, known, line, seconds = set(), set[Any](), "", _SCAN_SECONDS[_SCAN_SELDOM]
    with open(sys.stdin.fileno(), "rb", buffering=0) as pipe:
        while line != _END:
            line = (pipe.readline().decode().strip() or _END) if select.select([pipe], [], [], seconds)[0] else ""
            seconds = _SCAN_SECONDS.get(line, seconds)
            with contextlib.suppress(ValueError, psutil.Error):
                watched.add(psutil.Process(int(line)))
            known = {process for process in known if process.is_running()} | with_descendants(watched)
    for process in watched:
        _call(process, "terminate")
    deadline, gone = time.monotonic() + grace, (None, psutil.STATUS_ZOMBIE)
    while time.monotonic() < deadline and any(_call(process, "status") not in gone for process in watched):
        time.sleep(0.02)
    kill(with_descendants(known) - {psutil.Process()})
    if folder:
        remove_scratch(folder)


if __name__ == "__main__":
    _reap(float(sys.argv[1]), sys.argv[2])
