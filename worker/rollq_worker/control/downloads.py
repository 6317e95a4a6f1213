"""Copying files from an fsspec URL, several at once and with signs of life. All of it blocks."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rollq_schemas.blobs import filesystem, list_names
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import describe, redact
from rollq_schemas.weights.files import BLOCK_BYTES, FILES_AT_ONCE, matches
from rollq_worker.engines.base import Refused


class Meter:
    """The sizes of the blocks that have come, over all tries. Appending needs no lock."""

    def __init__(self) -> None:
        self.blocks: list[int] = []


def download_matching(url: str, patterns: tuple[str, ...], into: Path, pulse: Pulse, meter: Meter) -> None:
    try:
        if not (names := [name for name in list_names(url) if matches(name, patterns)]):
            raise FileNotFoundError("it holds no checkpoint files")
    except Exception as error:
        raise Refused(f"cannot download {redact(url)} ({describe(error)})") from error
    download(url, names, into, pulse, meter)


def download(url: str, names: Collection[str], into: Path, pulse: Pulse, meter: Meter) -> None:
    """A file that is partly there goes on where it ends, so empty `into` first unless a checksum will judge it."""

    def copy(name: str) -> None:
        try:
            system, path = filesystem(url)
            system.invalidate_cache(path)
            with system.open(f"{path.rstrip('/')}/{name}".removeprefix("" if path else "/"), "rb") as remote:
                pulse.beat()
                # The file is not opened for appending, because an abandoned try may be in the middle of a write.
                with open(os.open(into / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as local:
                    if done := local.seek(0, os.SEEK_END):
                        remote.seek(done)
                    while block := remote.read(BLOCK_BYTES):
                        pulse.beat()
                        meter.blocks.append(len(block))
                        local.write(block)
        except Exception as error:
            raise Refused(f"cannot download {redact(url)}/{name} to {into} ({describe(error)})") from error

    into.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        list(threads.map(copy, names))
