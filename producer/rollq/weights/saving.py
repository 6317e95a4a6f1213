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
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rollq_schemas.blobs import filesystem, list_names
from rollq_schemas.control import Link
from rollq_schemas.errors import RollqError
from rollq_schemas.queue.control import Snapshot
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import check_no_secret, describe
from rollq_schemas.weights.files import (
    BLOCK_BYTES,
    DELTA_SUFFIX,
    FILES_AT_ONCE,
    SILENCE_SECONDS,
    checksum,
    checksum_of,
    new_hash,
)

log = logging.getLogger("rollq")

T = TypeVar("T")
Content = Callable[[], Iterable[bytes | memoryview]]
"""It gives a file's blocks, anew for each try."""

_PAUSES = (0.5, 2.0)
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
        self.publisher, self._slot = publisher, slot

    def new_name(self, version: int) -> str:
        """A store keeps no time for a folder, so the name has it."""
        return f"v{version}-{self._mark(self.publisher)}{time.time_ns() // 1000:014x}"

    def _mark(self, publisher: str) -> str:
        return hashlib.sha256(f"{publisher} {self._slot}".encode()).hexdigest()[:12]

    async def save(self, model: Any, name: str) -> Link:
        """Write what the model's own `save_pretrained` gives."""
        if self._is_local:
            return Link(name, await asyncio.to_thread(self._save_here, model, name))
        with tempfile.TemporaryDirectory(prefix="rollq-checkpoint-") as scratch:
            await asyncio.to_thread(model.save_pretrained, Path(scratch))
            files = (file for file in Path(scratch).rglob("*") if file.is_file())
            return await self.write_checkpoint(name, {str(f.relative_to(scratch)): partial(_read, f) for f in files})

    async def write_checkpoint(self, name: str, files: Mapping[str, Content]) -> Link:
        def write(pulse: Pulse) -> str:
            with self._appearing(name) as path, ThreadPoolExecutor(FILES_AT_ONCE) as threads:
                hashes = threads.map(lambda file: self._write(f"{path}/{file}", files[file], pulse), files)
                return checksum(zip(files, hashes, strict=True))

        return Link(name, await self._tried(name, write))

    async def write_file(self, name: str, content: Content) -> Link:
        def write(pulse: Pulse) -> str:
            with self._appearing(name) as path:
                return self._write(path, content, pulse)

        return Link(name, await self._tried(name, write))

    async def prune(self, seen: Snapshot, keep: int, spared: Collection[str] = ()) -> None:
        """Delete all but the newest `keep` whole checkpoints and what a worker could still need."""
        control = seen.control
        publications = filter(None, (control.weights, *control.adapters.values(), *seen.fallbacks))
        places = [place for publication in publications for place in publication.locations()]
        places += [source for worker in seen.status.workers for source in worker.sources]
        needed, pulse = {*spared, *(Path(place).name for place in places)}, Pulse()
        try:
            await pulse.watch(SILENCE_SECONDS, self._prune, {*map(self._mark, control.publishers)}, needed, keep, pulse)
        except Exception as error:
            # The weights are published, and the next publication prunes again.
            log.warning("could not prune %s: %s", self.url, describe(error))

    def _prune(self, marks: set[str], needed: set[str], keep: int, pulse: Pulse) -> None:
        mine = [match for name in list_names(self.url) if (match := _NAME.fullmatch(name)) and match["mark"] in marks]
        mine.sort(key=lambda match: match["time"], reverse=True)
        needed |= {*[match[0] for match in mine if not match["suffix"]][:keep]}
        for match in mine:
            if match[0].removesuffix(_PARTIAL) not in needed:
                self._remove(f"{self._path}/{match[0]}")
                pulse.beat()

    def _save_here(self, model: Any, name: str) -> str:
        with self._appearing(name) as path:
            os.makedirs(path)
            model.save_pretrained(Path(path))
            return checksum_of(Path(path))

    async def _tried(self, name: str, write: Callable[[Pulse], T]) -> T:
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
        digest = new_hash()
        with self._system.open(path, "wb", block_size=BLOCK_BYTES) as file:
            for block in content():
                pulse.beat()
                digest.update(block)
                file.write(block)
        return digest.hexdigest()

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
    with file.open("rb") as stream:
        while block := stream.read(BLOCK_BYTES):
            yield block


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
