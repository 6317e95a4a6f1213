"""The weights on a node's own disk or in its memory, shared by the workers that have the same `--weights-dir`.

An entry is a folder of files under a key. It appears by a rename once it is whole, and no longer changes. So workers
may read different versions at once, and one that is frozen or killed spoils nothing for the others. A reader holds a
shared file lock, which keeps the entry from being removed. One worker at a time builds an entry, in a *turn*. The
others wait while it shows signs of life, and otherwise take the next turn.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import psutil

from rollq_schemas.runtime.reaper import IN_MEMORY
from rollq_schemas.runtime.tasks import to_its_end
from rollq_schemas.weights import sizes_and_times
from rollq_worker.settings import StartupError

# A file lock cannot be awaited, so it is tried this often.
_POLL_SECONDS = 0.01
# A builder touches its lock this often, and counts as frozen after the second time.
_BEAT_SECONDS, _FROZEN_SECONDS = 0.2, 2.0
# Files go into memory only if this many times their size is free, which leaves room for the engine and a trainer.
_ROOM_FACTOR = 3
_TURN = ".turn"


class Entry(NamedTuple):
    folder: Path
    lock: IO[bytes]
    """Closing it lets go of the entry."""


class _State(msgspec.Struct):
    sequence: int
    """Of the weight version that it was built for. A worker at an earlier version leaves it alone."""
    stamp: tuple[tuple[str, int, int], ...]


Finish = Callable[[], object] | None
"""The last step of a build. It blocks, and a caller that is cancelled waits for it, so that its work is kept."""


class WeightCache:
    def __init__(self, folder: Path, name: str) -> None:
        """Its entries are in the subfolder `name`. Only a scratch folder has a place in memory, and is not kept."""
        self._root, self._memory = folder / name, folder / IN_MEMORY

    def check_writable(self) -> None:
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._root).close()
        except OSError as error:
            raise StartupError(f"cannot keep weights in {self._root} ({error}); give another --weights-dir") from None

    def find(self, key: str) -> Entry | None:
        """An entry that something else has written to is removed."""
        if (lock := _lock(place := self._root / key, fcntl.LOCK_SH)) is None:
            return None
        with contextlib.suppress(OSError):
            if (state := _state(place)) and state.stamp == sizes_and_times(place / "files"):
                return Entry(place / "files", lock)
        with lock:
            self._remove(place)
        return None

    async def obtain(self, key: str, sequence: int, build: Callable[[Path], Awaitable[Finish]], turn: str) -> Entry:
        """`build` fills a folder, which may hold what an earlier try in the same `turn` has left."""
        # On a thread, a cancelled caller would leave the entry locked until the garbage is collected.
        while (entry := self.find(key)) is None:
            async with self._turn(turn) as place:
                if place is not None and not (self._root / key).exists():
                    await to_its_end(self._finish, await build(place / "files"), place, key, sequence)
                    continue
            await asyncio.sleep(_POLL_SECONDS)
        return entry

    def make_folder(self, folder: Path, size: int) -> None:
        """Make the folder of a build, for `size` bytes. It is a link into memory if there is room."""
        if not folder.exists() and self._memory.is_symlink() and _free_memory(self._memory) >= _ROOM_FACTOR * size > 0:
            (memory := self._memory.resolve()).mkdir(0o700, exist_ok=True)
            folder.unlink(missing_ok=True)
            folder.symlink_to(tempfile.mkdtemp(dir=memory))
        folder.mkdir(exist_ok=True)

    def take(self, key: str, into: Path) -> bool:
        """Make an entry that nobody reads the folder of a build, so that it can be changed without a copy."""
        if (lock := _lock(place := self._root / key, fcntl.LOCK_EX)) is None:
            return False
        with lock:
            empty(into)
            (place / "files").rename(into)
            self._remove(place)
        return True

    def discard(self, key: str) -> None:
        """Remove an entry, unless a worker reads it."""
        if lock := _lock(self._root / key, fcntl.LOCK_EX):
            with lock:
                self._remove(self._root / key)

    def keep_first(self, keys: Sequence[str]) -> None:
        """Discard all but the first of these entries that is there. Beside that one, no unfinished build is of use."""
        there = [key for key in keys if (self._root / key).exists()]
        turns = [place.name for key in keys if there for place in self._root.glob(f"{key}*{_TURN}*")]
        for key in [*there[1:], *turns]:
            self.discard(key)

    def tidy(self, keep: Collection[str], sequence: int, *, only_turns: bool = False) -> None:
        """Remove what nobody holds, except the keys `keep` and the entries of versions after `sequence`."""
        for place in self._root.glob("*"):
            if place.name.partition(".")[0] in keep or (only_turns and _TURN not in place.name):
                continue
            if not (state := _state(place)) or state.sequence <= sequence:
                self.discard(place.name)

    @contextlib.asynccontextmanager
    async def _turn(self, name: str) -> AsyncIterator[Path | None]:
        """It gives the place to build in, or None while another worker builds."""
        for number in itertools.count():
            (place := self._root / f"{name}{_TURN}{number}").mkdir(parents=True, exist_ok=True)
            if (lock := _lock(place, fcntl.LOCK_EX, create=True)) or not _is_frozen(place):
                break
        if lock is None:
            yield None
            return
        with lock:
            os.utime(lock.fileno())
            beating = asyncio.create_task(_beat(lock))
            try:
                yield place
            finally:
                beating.cancel()

    def _finish(self, finish: Finish, place: Path, key: str, sequence: int) -> None:
        try:
            if finish is not None:
                finish()
            # A kept entry outlives a crash of the machine, and nobody reads all its bytes again.
            for file in () if self._memory.is_symlink() else (place / "files").iterdir():
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
            (place / "state").write_bytes(msgspec.json.encode(_State(sequence, sizes_and_times(place / "files"))))
            # A worker that took this one for frozen may have been faster.
            if not (self._root / key).exists():
                place.rename(self._root / key)
                return
        except BaseException:
            self._remove(place)
            raise
        self._remove(place)

    def _remove(self, place: Path) -> None:
        """The key is free at once, though deleting takes a while. What a crash leaves goes with the next `tidy`."""
        with contextlib.suppress(FileNotFoundError):
            gone = place.rename(self._root / f"{os.urandom(8).hex()}{_TURN}")
            empty(gone / "files")
            shutil.rmtree(gone, ignore_errors=True)


def empty(folder: Path) -> None:
    """Remove the folder of a build, wherever its files lie."""
    shutil.rmtree(folder.resolve(), ignore_errors=True)
    folder.unlink(missing_ok=True)


def _lock(place: Path, kind: int, *, create: bool = False) -> IO[bytes] | None:
    """None if the place is not there, or another holds it."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, BlockingIOError), contextlib.ExitStack() as opened:
        file = opened.enter_context((place / "lock").open("a+b" if create else "r+b"))
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        # Its last holder may have moved it away since it was opened.
        if os.path.samestat(os.fstat(file.fileno()), (place / "lock").stat()):
            opened.pop_all()
            return file
    return None


async def _beat(lock: IO[bytes]) -> None:
    while True:
        os.utime(lock.fileno())
        await asyncio.sleep(_BEAT_SECONDS)


def _is_frozen(place: Path) -> bool:
    try:
        return time.time() - (place / "lock").stat().st_mtime > _FROZEN_SECONDS
    except FileNotFoundError:
        return False


def _state(place: Path) -> _State | None:
    try:
        return msgspec.json.decode((place / "state").read_bytes(), type=_State)
    except (OSError, msgspec.MsgspecError):
        return None


def _free_memory(link: Path) -> int:
    if not os.access(mount := link.resolve().parent, os.W_OK):
        return 0
    return int(min(shutil.disk_usage(mount).free, psutil.virtual_memory().available, *_room_in_cgroups()))


def _room_in_cgroups() -> Iterator[int]:
    """Files in memory count against the limit of a container or a Slurm job, which psutil does not see."""
    for controller, path in re.findall(r"(?m)^\d+:(memory|):/(.*)", Path("/proc/self/cgroup").read_text()):
        names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if controller else ("memory.max", "memory.current")
        for group in (Path("/sys/fs/cgroup", controller, one) for one in (path, *Path(path).parents)):
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((group / name).read_text()) for name in names)
                cached = re.findall(r"inactive_file (\d+)", (group / "memory.stat").read_text())
                yield limit - used + int(cached[-1])
