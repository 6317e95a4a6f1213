"""Adapters that nobody has published: the children of the folder `--adapters`, loaded when a job first names one.

Redis knows nothing of them. An adapter's weights id is the checksum of its files, so all workers agree on it, and a
folder that is written again is another adapter to results, checkpoints and the prefix cache.

A job gets the outcome of a look at its folder that began after the job was submitted. Jobs share such looks. If one
takes long, its jobs go back to the queue, and the worker claims no more of them until it has ended.
"""

import asyncio
import contextlib
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from rollq_schemas import blobs
from rollq_schemas.control import WeightVersion
from rollq_schemas.errors import RollqError
from rollq_schemas.runtime.tasks import Pulse, Supervisor, in_background
from rollq_schemas.text import describe, printable, redact
from rollq_schemas.weights import CONFIG_FILES, checksum_of, matches
from rollq_worker.control.adapters import Adapters
from rollq_worker.control.sources import download, signs_of
from rollq_worker.control.view import ControlView
from rollq_worker.engines.base import Engine, Refused, RejectedHere
from rollq_worker.engines.shards import read_header, read_json
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.settings import Settings, StartupError

# These characters would lead elsewhere in a path or a URL. A name with a dot in front is left to unfinished folders.
_NO_CHILD = re.compile(r"^\.|[/\\?#%]|::")
_LONGEST_NAME = 255
_CONFIG, _WEIGHTS = _NEEDED = "adapter_config.json", "adapter_model.safetensors"
_FILES = (*_NEEDED, *CONFIG_FILES)

# A job keeps its place in the worker for this long while its adapter loads.
_HOLD_SECONDS = 0.5
# Files count as written once they have stood still for this long. An unfinished folder is looked at again less often.
_QUIET_SECONDS, _PAUSE_SECONDS = 0.1, 0.25
# A folder that was there a moment ago may be gone for this long, while another is moved into its place.
_ABSENT_SECONDS = 1.0
# A failure holds for this long, so that a later job finds a folder that has come, or a store that is back.
_FAILURE_SECONDS = 1.0
# Redis shows a worker 64 lanes, and those of loading adapters must not hide all the others.
_LOOKS_AT_ONCE = 32
# This bounds the disk space of the copies that are on their way.
_COPIES_AT_ONCE = 4
_REMEMBERED = 1024

Stamp = dict[str, tuple[object, ...]]
"""By file, what changes whenever the file does."""


class _Missing(Refused):
    """The folder has no such child."""


class _Look(NamedTuple):
    began: float
    stamp: Stamp | None
    outcome: WeightVersion | Exception
    ended: float = 0.0


async def check_folder(folder: str) -> None:
    try:
        if not await blobs.has_place_for(f"{folder}/adapter"):
            raise FileNotFoundError("there is no such folder or bucket")
    except Exception as error:
        problem = f"cannot read --adapters {redact(folder)} ({describe(error)})"
        raise StartupError(f"{problem}; create it, or give the place where the trainer saves its adapters") from None


class NamedAdapters:
    def __init__(
        self,
        settings: Settings,
        engine: Engine,
        view: ControlView,
        adapters: Adapters,
        tasks: Supervisor,
        on_change: Callable[[], None],
    ) -> None:
        self.loading: set[str] = set()
        """The names whose jobs wait in the queue. `on_change` hears of each change."""
        self._root, self._patience = settings.adapter_folder, settings.fetch_patience
        self._engine, self._view, self._adapters = engine, view, adapters
        self._spawn, self._on_change = tasks.spawn, on_change
        self._looking: dict[str, asyncio.Task[None]] = {}
        self._last: dict[str, _Look] = {}
        self._copying = asyncio.Semaphore(_COPIES_AT_ONCE)

    async def attach(self, held: HeldJob) -> bool:
        """Give the job its adapter, if it names one of these. Returns False if the job must go back to the queue."""
        name = held.job.adapter or held.model
        is_base = held.job.adapter is None and name in self._engine.info.model_names
        if not (self._root and name) or is_base or name in self._view.control.adapters:
            return True
        if _NO_CHILD.search(name) or not name.isprintable() or len(name.encode()) > _LONGEST_NAME:
            why = "and the name cannot be that of a folder within --adapters"
            raise RejectedHere("unknown_adapter", f"the queue has no model or adapter {printable(name)!r}, {why}")
        held.job, deadline = replace(held.job, adapter=name), time.monotonic() + _HOLD_SECONDS
        while (outcome := self._outcome(name, since=held.claimed_at - held.claim.waited)) is None:
            if name not in self._looking:
                if len(self._looking) >= _LOOKS_AT_ONCE:
                    return False
                self._looking[name] = self._spawn(self._look(name))
            if name in self.loading or time.monotonic() >= deadline:
                self.loading.add(name)
                self._on_change()
                return False
            await asyncio.wait([self._looking[name]], timeout=deadline - time.monotonic())
        if isinstance(outcome, Exception):
            raise self._failure(name, outcome)
        held.adapter = outcome
        self._adapters.note_use(outcome)
        return True

    def _outcome(self, name: str, since: float) -> WeightVersion | Exception | None:
        if (look := self._last.get(name)) is None or look.began < since:
            return None
        if isinstance(look.outcome, WeightVersion):
            return look.outcome if self._adapters.holds(look.outcome) else None
        return look.outcome if time.monotonic() - look.ended < _FAILURE_SECONDS else None

    def _failure(self, name: str, cause: Exception) -> RollqError:
        """Another worker may see the folder or have the flags for it, so it gets the job before the job fails."""
        if isinstance(cause, _Missing):
            return RejectedHere("unknown_adapter", f"the queue has no model or adapter {name!r}, and {cause}")
        message = f"cannot load the adapter {name!r} from {redact(self._root)}: {describe(cause)}"
        return RejectedHere("bad_adapter", message) if isinstance(cause, Refused) else RollqError(message)

    async def _look(self, name: str) -> None:
        look = last = self._last.get(name)
        began, was_there = time.monotonic(), last is not None and last.stamp is not None
        while not isinstance((look := await self._try(name, look)).outcome, WeightVersion):
            patience = min(self._patience, _ABSENT_SECONDS) if was_there else 0
            if not isinstance(look.outcome, _Missing):
                patience, was_there = self._patience, True
            # Files that were waited for in vain are refused at once, until they change.
            if (last and look.outcome is last.outcome) or time.monotonic() - began >= patience:
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        self._last.pop(name, None)
        self._last[name] = look._replace(ended=time.monotonic())
        if len(self._last) > _REMEMBERED:
            del self._last[next(iter(self._last))]
        del self._looking[name]
        if name in self.loading:
            if isinstance(look.outcome, WeightVersion):
                self._adapters.note_use(look.outcome, is_awaited=True)
            self.loading.remove(name)
            self._on_change()

    async def _try(self, name: str, last: _Look | None) -> _Look:
        began, stamp = time.monotonic(), None
        try:
            stamp = await self._stamp(name)
            if last and last.stamp == stamp and self._still_stands(last.outcome):
                return last._replace(began=began)
            async with self._copying:
                return _Look(began, stamp, await self._load(name, stamp))
        except Exception as error:
            # Only its kind and its words are kept, since a traceback would keep the adapter's tensors.
            kind = _Missing if isinstance(error, _Missing) else Refused if isinstance(error, Refused) else RollqError
            return _Look(began, stamp, kind(describe(error)))

    def _still_stands(self, outcome: WeightVersion | Exception) -> bool:
        return self._adapters.holds(outcome) if isinstance(outcome, WeightVersion) else type(outcome) is Refused

    async def _load(self, name: str, stamp: Stamp) -> WeightVersion:
        if missing := [file for file in _NEEDED if file not in stamp]:
            raise Refused(f"it has no {missing[0]}; save it with peft's save_pretrained before a job names it")
        with tempfile.TemporaryDirectory(prefix="rollq-adapter-", ignore_cleanup_errors=True) as temporary:
            copy, source, began = Path(temporary), f"{self._root}/{name}", time.monotonic()
            try:
                await download(source, list(stamp), copy, [])
            except Refused as error:
                raise RollqError(str(error)) from None
            await asyncio.sleep(began + _QUIET_SECONDS - time.monotonic())
            if await self._stamp(name) != stamp:
                raise Refused("its files are still being written; let a job name it only once it is whole")
            try:
                id = await in_background(self._checked_id, copy)
            except Refused as error:
                raise Refused(str(error).replace(temporary, name)) from None
            await self._adapters.load_named(copy, adapter := WeightVersion(version=0, weights_id=id, lineage=id))
        return adapter

    def _checked_id(self, copy: Path) -> str:
        read_json(copy / _CONFIG)
        read_header(copy / _WEIGHTS)
        self._engine.check_adapter(copy)
        return checksum_of(copy)

    async def _stamp(self, name: str) -> Stamp:
        read = _stamp_in_store if "://" in self._root else _stamp_on_disk
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return await Pulse().watch(blobs.SILENCE_SECONDS, read, self._root, name)
        raise _Missing(f"{redact(self._root)} has no folder of that name")


def _stamp_on_disk(root: str, name: str) -> Stamp:
    """A copy may keep a file's time of modification, but not the time of its last change."""
    real_root, folder, stamp = Path(root).resolve(), Path(root, name), Stamp()

    def check_within(path: Path) -> None:
        if real_root not in Path(os.path.realpath(path)).parents:
            raise _Missing(f"{path} is a link that leads out of --adapters; copy the files there instead")

    check_within(folder)
    for file in folder.iterdir():
        if matches(file.name, _FILES):
            check_within(file)
            if file.is_file():
                stat = file.stat()
                stamp[file.name] = (stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
    return stamp


def _stamp_in_store(root: str, name: str) -> Stamp:
    if not (entries := blobs.list_entries(f"{root}/{name}")):
        raise FileNotFoundError
    files = {file: entry for file, entry in entries.items() if entry["type"] == "file" and matches(file, _FILES)}
    return {file: signs_of(entry) for file, entry in files.items()}
