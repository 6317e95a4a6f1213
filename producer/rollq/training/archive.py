"""A stream's archive: a Parquet file for each batch, and in a folder beside them the groups that were dropped."""

import asyncio
import importlib.util
import io
import logging
import os
import shutil
import tempfile
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from rollq.training.archive_rows import ARCHIVE_FORMAT, archive_schema, as_json, rows_of, write_parquet
from rollq.training.samples import Rewardable
from rollq_schemas.blobs import filesystem
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.text import describe, redact

log = logging.getLogger("rollq")

DROPPED_FOLDER = "_dropped"
"""pandas and pyarrow pass over a name with this beginning, so the archive's own folder holds what was trained on."""

# A write has this long, and then the trainer goes on without the store.
_WRITE_SECONDS = 60.0
# Dropped groups are written with each batch, and as soon as this many wait in memory.
_GROUPS_A_FILE = 64


class _File(NamedTuple):
    name: str
    step: dict[str, Any]
    """The columns that all of its rows share."""
    samples: list[Rewardable]


def locate(url: str) -> tuple[Any, str]:
    """The file system of an archive, and its folder there."""
    if importlib.util.find_spec("pyarrow") is None:
        raise RollqError("an archive needs pyarrow: install rollq with its `parquet` extra")
    return filesystem(url if "://" in url else os.path.abspath(os.path.expanduser(url)))


class Archive:
    """Files are written on a thread while the trainer steps. A failed write never stops the training.

    Its file waits on this machine, and goes to the archive once that works again.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        url = os.fspath(location)
        self._name, self._is_local = redact(url), "://" not in url.removeprefix("file://")
        if url.endswith(".parquet"):
            raise ValueError(f"an archive has a file for each batch, so name a folder and not {self._name}")
        try:
            self._files, self._folder = locate(url)
            self._files.makedirs(self._folder, exist_ok=True)
        except Exception as error:
            raise RollqError(f"cannot keep an archive in {self._name} ({describe(error)}); choose another") from None
        self.errors = 0
        # A restored stream yields some steps again, and the files of its earlier run must stay.
        self._run, self._parts = new_id()[:8], 0
        self._batch: _File | None = None
        self._dropped: _File | None = None
        self._thread = ThreadPoolExecutor(1, "rollq-archive")
        self._last = Future[None]()
        self._last.set_result(None)
        self._due = 0.0
        """When the store counts as hung, if the thread has been busy until then."""
        self._aside: deque[tuple[str, Path]] = deque()

    def add(self, stream: str, step: int, samples: list[Rewardable], waited: float) -> None:
        """Write a new batch at once, because the step that crashes is the one that people look for."""
        columns = self._columns(stream, step) | {"wait_seconds": waited}
        self._batch = _File(f"step-{step:06d}-{self._run}.parquet", columns, _with_meta_as_text(samples))
        self._send(self._batch)

    def set_rewards(self, rewards: list[float | None]) -> None:
        """Replace the file of the latest batch."""
        assert self._batch is not None
        samples = [one._replace(reward=reward) for one, reward in zip(self._batch.samples, rewards, strict=True)]
        self._send(self._batch._replace(samples=samples))

    def drop(self, stream: str, step: int, samples: list[Rewardable]) -> None:
        """Note a group that was dropped while the stream made the batch of this step."""
        if self._dropped is None:
            self._parts += 1
            name = f"{DROPPED_FOLDER}/step-{step:06d}-{self._run}-{self._parts}.parquet"
            self._dropped = _File(name, self._columns(stream, step), [])
        self._dropped.samples.extend(_with_meta_as_text(samples))
        if len({sample.group for sample in self._dropped.samples}) >= _GROUPS_A_FILE:
            self.write_dropped()

    def write_dropped(self) -> None:
        file, self._dropped = self._dropped, None
        if file is not None:
            self._send(file)

    async def flush(self) -> None:
        """Wait for the writes so far. A store that hangs is passed by until it answers."""
        self.write_dropped()
        if self._aside and self._last.done():
            self._last, self._due = self._thread.submit(self._retry), time.monotonic() + _WRITE_SECONDS
        if not self._last.done():
            await asyncio.wait([asyncio.wrap_future(self._last)], timeout=self._due - time.monotonic())

    def _columns(self, stream: str, step: int) -> dict[str, Any]:
        return {"stream": stream, "run": self._run, "step": step, "time": datetime.now(UTC), "format": ARCHIVE_FORMAT}

    def _send(self, file: _File) -> None:
        if self._last.done():
            self._due = time.monotonic() + _WRITE_SECONDS
        # Nobody waits for the writes of dropped groups, so behind a store that hangs they would fill the memory.
        if time.monotonic() >= self._due:
            self._set_aside(file, "an earlier write has not ended")
        else:
            self._last = self._thread.submit(self._write, file)

    def _write(self, file: _File) -> None:
        try:
            # What was set aside goes first, because it may be an older form of this very step.
            self._catch_up()
            write_parquet(data := io.BytesIO(), archive_schema(), [rows_of(file.step, file.samples)])
            self._store(file.name, data.getvalue())
        except Exception as error:
            self._set_aside(file, describe(error))

    def _retry(self) -> None:
        try:
            self._catch_up()
        except Exception as error:
            log.warning("the archive %s still takes no files (%s)", self._name, describe(error))

    def _catch_up(self) -> None:
        while self._aside:
            name, folder = self._aside[0]
            self._store(name, (folder / name).read_bytes())
            shutil.rmtree(self._aside.popleft()[1], ignore_errors=True)

    def _set_aside(self, file: _File, cause: str) -> None:
        self.errors += 1
        try:
            path = (folder := Path(tempfile.mkdtemp(prefix="rollq-archive-"))) / file.name
            path.parent.mkdir(exist_ok=True)
            write_parquet(path, archive_schema(), [rows_of(file.step, file.samples)])
        except Exception as error:
            outcome = f"it is lost, since TMPDIR cannot keep it either ({describe(error)})"
        else:
            self._aside.append((file.name, folder))
            outcome = f"it waits in {path} until the archive takes files again"
        problem = f"step {file.step['step']} is not in the archive {self._name} ({cause})"
        log.error("%s; %s; check the room and the rights there", problem, outcome)

    def _store(self, name: str, data: bytes) -> None:
        folder, _, name = f"{self._folder}/{name}".rpartition("/")
        # A folder on a disk that is not mounted any more must not be made again, so this makes no parents.
        if folder != self._folder and not self._files.exists(folder):
            self._files.mkdir(folder, create_parents=False)
        # A store shows an object only once it is whole. In a folder, readers pass over a name that begins with a dot.
        first = f"{folder}/.{name}.partial" if self._is_local else f"{folder}/{name}"
        self._files.pipe_file(first, data)
        if self._is_local:
            os.replace(first, f"{folder}/{name}")


def _with_meta_as_text(samples: list[Rewardable]) -> list[Rewardable]:
    """The trainer may change a meta once it has the group."""
    texts = {group: as_json(meta) for group, meta in {one.group: one.meta for one in samples}.items()}
    return [sample._replace(meta=texts[sample.group]) for sample in samples]
