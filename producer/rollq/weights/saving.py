"""Checkpoints and deltas in a folder or at a URL. Each is whole before it is published, and goes once unneeded."""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rollq.weights.uploading import upload
from rollq_schemas.blobs import BLOCK_BYTES, filesystem, list_names, read_blocks
from rollq_schemas.control import Link, by_slot
from rollq_schemas.errors import RollqError
from rollq_schemas.queue.control import Change, Snapshot
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import check_no_secret, describe
from rollq_schemas.weights import DELTA_SUFFIX, FILES_AT_ONCE, SILENCE_SECONDS, checksum, checksum_of

log = logging.getLogger("rollq")

Content = Callable[[], Iterable[bytes | memoryview]]
"""It gives a file's blocks, anew for each try."""

# Shards of this size let a large checkpoint move over several connections.
SHARD_BYTES = 1024**3

# A store may fail for a moment, so a write there is tried again after each of these pauses.
_PAUSES = (0.5, 2.0)
# The control record lists the ids of so many clients, which covers the restarts of a long run.
_MOST_PUBLISHERS = 256
_PARTIAL = ".partial"
_NAME = re.compile(
    rf"v\d+-(?P<mark>[0-9a-f]{{12}})(?P<time>[0-9a-f]{{14}})(?P<suffix>({re.escape(DELTA_SUFFIX)})?(\{_PARTIAL})?)"
)


class CheckpointFolder:
    """The checkpoints of one queue's base weights, or of one adapter, in a folder that may hold others.

    Another run may have the same queue name and even the same address, so a file is marked with the random id of the
    client that wrote it, and the control record lists the clients that belong to the queue.
    """

    def __init__(self, folder: str | os.PathLike[str], publisher: str, slot: str) -> None:
        self.url = location(folder)
        try:
            self._system, self._path = filesystem(self.url)
        except (ImportError, ValueError) as error:
            raise RollqError(f"cannot publish to {self.url} ({describe(error)})") from None
        self._is_local = "://" not in self.url or self.url.startswith(("file://", "local://"))
        self._publisher, self._slot = publisher, slot

    def enlist(self, seen: Snapshot) -> Change | None:
        """List this client before its first write, so that a successor also deletes what a crash left half written."""
        if self._publisher in (known := seen.control.publishers):
            return None
        return Change({"publishers": " ".join([self._publisher, *known][:_MOST_PUBLISHERS])})

    def new_name(self, version: int) -> str:
        """A store keeps no time for a folder, so the name has it."""
        return f"v{version}-{self._mark(self._publisher)}{time.time_ns() // 1000:014x}"

    def _mark(self, publisher: str) -> str:
        return hashlib.sha256(f"{publisher} {self._slot}".encode()).hexdigest()[:12]

    async def save(self, model: Any, name: str) -> Link:
        """Write what the model's own `save_pretrained` gives."""

        def save_here() -> str:
            with self._appearing(name) as path:
                os.makedirs(path)
                model.save_pretrained(Path(path))
                return checksum_of(Path(path))

        if self._is_local:
            return Link(name, await asyncio.to_thread(save_here))
        with tempfile.TemporaryDirectory(prefix="rollq-checkpoint-") as scratch:
            await asyncio.to_thread(model.save_pretrained, Path(scratch))
            files = (file for file in Path(scratch).rglob("*") if file.is_file())
            return await self.write_checkpoint(name, {str(f.relative_to(scratch)): partial(_read, f) for f in files})

    async def write_checkpoint(self, name: str, files: Mapping[str, Content]) -> Link:
        hashes = await self._write_all(name, {f"/{file}": content for file, content in files.items()})
        return Link(name, checksum(zip(files, hashes, strict=True)))

    async def write_file(self, name: str, content: Content) -> Link:
        return Link(name, *await self._write_all(name, {"": content}))

    async def prune(self, seen: Snapshot, keep: int, spared: str) -> None:
        """Delete all but the newest `keep` whole checkpoints, the name `spared` and what a worker could still need."""
        control, pulse = seen.control, Pulse()
        versions = (*by_slot(control).values(), *seen.fallbacks)
        locations = [location for weights in versions for location in weights.locations()]
        locations += [source for worker in seen.status.workers for source in worker.sources]
        marks = {*map(self._mark, control.publishers)}

        def delete() -> None:
            own = [match for match in map(_NAME.fullmatch, list_names(self.url)) if match and match["mark"] in marks]
            own.sort(key=lambda match: match["time"], reverse=True)
            newest = [match[0] for match in own if not match["suffix"]][:keep]
            needed = {spared, *newest, *(Path(location).name for location in locations)}
            for match in own:
                if match[0].removesuffix(_PARTIAL) not in needed:
                    self._remove(f"{self._path}/{match[0]}")
                    pulse.beat()

        try:
            await pulse.watch(SILENCE_SECONDS, delete)
        except Exception as error:
            # The weights are published, and the next call prunes again.
            log.warning("could not prune %s: %s", self.url, describe(error))

    async def _write_all(self, name: str, files: Mapping[str, Content]) -> list[str]:
        """Write each content to `name` followed by its key, and return their hashes."""

        def write(pulse: Pulse) -> list[str]:
            with self._appearing(name) as path, ThreadPoolExecutor(FILES_AT_ONCE) as threads:
                return list(threads.map(lambda file: self._write(path + file, files[file], pulse), files))

        pauses = [] if self._is_local else list(_PAUSES)
        while True:
            pulse = Pulse()
            try:
                return await pulse.watch(SILENCE_SECONDS, write, pulse)
            except Exception as error:
                # A write that has gone silent may yet wake up, and must not meet a second one.
                if not pauses or isinstance(error, TimeoutError):
                    raise RollqError(
                        f"cannot write {self.url}/{name} ({describe(error)}), so it was not published; check that "
                        "the place exists and has room, and that this process has its keys"
                    ) from error
            await asyncio.sleep(pauses.pop(0))

    @contextlib.contextmanager
    def _appearing(self, name: str) -> Iterator[str]:
        """Where to write `name`. A store cannot rename, but there nothing is published before it is whole either."""
        final = f"{self._path}/{name}"
        path = final + _PARTIAL if self._is_local else final
        try:
            yield path
            if self._is_local:
                _sync(*Path(path).glob("*"), Path(path))
                os.rename(path, final)
                _sync(Path(self._path))
        except BaseException:
            with contextlib.suppress(Exception):
                self._remove(path)
            raise

    def _write(self, path: str, content: Content, pulse: Pulse) -> str:
        # Object stores have no folders, and there this call would create a bucket with a mistyped name.
        if not self._system.async_impl:
            self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
        return upload(self._system, path, content(), pulse)

    def _remove(self, path: str) -> None:
        # fsspec's own removal would take brackets in the path for a pattern.
        if self._is_local and os.path.isdir(path):
            shutil.rmtree(path)
            return
        for file in self._system.find(path):
            self._system.rm_file(file)
        if not self._system.async_impl:
            with contextlib.suppress(OSError):
                self._system.rmdir(path)


def location(folder: str | os.PathLike[str]) -> str:
    """A URL as it is, and a path as workers must find it."""
    text = os.fspath(folder)
    if "://" not in text:
        if re.match(r"[a-z][a-z0-9]+:/", text):
            raise ValueError(f"{text!r} looks like a URL that has lost a slash; pass a URL as a string, not as a Path")
        return str(Path(text).expanduser().absolute())
    check_no_secret("the URL", text)
    scheme, _, rest = text.rpartition("://")
    # Stores take these parts in different ways, and each worker would resolve a relative path from its own folder.
    if {"", ".", ".."} & {*rest.removeprefix("/").rstrip("/").split("/")} or (
        scheme == "file" and not rest.startswith("/")
    ):
        raise ValueError(f"{text!r} needs a plain, absolute path, such as s3://bucket/run or file:///data/run")
    return text.rstrip("/")


def _read(file: Path) -> Iterator[bytes]:
    return read_blocks(*filesystem(str(file)), range(0, file.stat().st_size, BLOCK_BYTES), Pulse())


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
