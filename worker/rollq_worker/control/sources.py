"""From a folder, a Hub id or an fsspec URL to a local folder with a known fingerprint.

The starting model, updates and adapters all come through `fetch` or, from a URL, through `download`.
"""

import os
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from rollq_schemas.blobs import BLOCK_BYTES, filesystem, list_entries, read_blocks
from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import describe, redact
from rollq_schemas.weights import FILES_AT_ONCE, SILENCE_SECONDS, checksum_of, matches
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import fingerprint, stamp_of

# Pickles are never fetched. Code is fetched only for a starting model whose operator trusts it.
MODEL_FILES = ("*.safetensors", "*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken")

# In an object store each block is a request, so a larger one hides the latency. From a disk, it would be slower.
_REQUEST_BYTES = 16 * 1024 * 1024
# One connection is slower than the link, so a download has this many requests under way, in one file or in several.
_REQUESTS_AT_ONCE = 16
# Each of fsspec's stores has words of its own for what changes with a file.
_SIGNS = ("size", "mtime", "created", "ETag", "etag", "LastModified", "last_modified", "generation", "blob_id")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(\S+))?", re.ASCII)


class LocalCopy(NamedTuple):
    folder: Path
    identity: str
    """The fingerprint, followed for a Hub id by `@` and the commit."""
    stamp: tuple[tuple[str, int, int], ...]

    @property
    def fingerprint(self) -> str:
        return self.identity.partition("@")[0]

    def check_unchanged(self) -> None:
        if stamp_of(self.folder) != self.stamp:
            raise Refused(f"{self.folder} has changed since it was published; give each version its own folder")


def fetch(source: str, identity: str | None, files: tuple[str, ...]) -> LocalCopy:
    """A folder as it is, or a Hub id in the Hub's own cache. `identity` fixes the commit. It blocks."""
    if (folder := Path(source).expanduser().absolute()).is_dir():
        return inspect(folder)
    name, revision = hub_id(source)
    folder = _download_from_hub(name, (identity or "").partition("@")[2] or revision, files)
    return inspect(folder, f"@{folder.name}")


async def list_files(url: str, patterns: tuple[str, ...], *, may_be_empty: bool = False) -> dict[str, dict[str, Any]]:
    """By name, what the store says of each."""
    try:
        entries = await Pulse().watch(SILENCE_SECONDS, list_entries, url)
        files = {name: entry for name, entry in entries.items() if matches(name, patterns)}
        if not (files or may_be_empty):
            raise FileNotFoundError("it holds no checkpoint files")
    except Exception as error:
        raise Refused(f"cannot download {redact(url)} ({describe(error)})") from error
    return files


def signs_of(entry: Mapping[str, Any]) -> tuple[object, ...]:
    """They change whenever the file does."""
    return tuple(map(entry.get, _SIGNS))


async def download(url: str, names: Collection[str], into: Path, arrived: list[int]) -> None:
    """A file that is partly there goes on where it ends, so empty `into` first unless a checksum will judge it.

    The size of each block is appended to `arrived`, which threads can do without a lock.
    """

    def copy(name: str) -> None:
        try:
            system, folder = filesystem(url)
            system.invalidate_cache(folder)
            size = system.size(path := f"{folder.rstrip('/')}/{name}" if folder else name)
            step = _REQUEST_BYTES if system.async_impl else BLOCK_BYTES
            pulse.beat()
            # The file is not opened for appending, because an abandoned try may be in the middle of a write.
            with open(os.open(into / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as local:
                starts = range(local.seek(0, os.SEEK_END), size, step)
                arrived.extend(map(local.write, read_blocks(system, path, starts, pulse, at_once=ranges)))
        except Exception as error:
            raise Refused(f"cannot download {redact(url)}/{name} to {into} ({describe(error)})") from error

    def copy_all() -> None:
        into.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
            list(threads.map(copy, names))

    shards = sum(name.endswith(".safetensors") for name in names)
    pulse, ranges = Pulse(), _REQUESTS_AT_ONCE // min(max(1, shards), FILES_AT_ONCE)
    try:
        await pulse.watch(SILENCE_SECONDS, copy_all)
    except TimeoutError as error:
        raise Refused(f"cannot download {redact(url)} ({error})") from None


def hub_id(source: str) -> tuple[str, str | None]:
    """The name and the revision of a source that is neither a URL nor a folder."""
    if (hub := _HUB_ID.fullmatch(source)) and not Path(source.partition("/")[0]).exists():
        return hub[1], hub[2]
    folder = Path(source).expanduser().absolute()
    raise Refused(f"there is no folder {folder} on this worker; paths are resolved on the worker")


def needs_download(source: str) -> bool:
    return "://" in source or not os.path.isdir(os.path.expanduser(source))


def inspect(folder: Path, commit: str = "") -> LocalCopy:
    stamp = stamp_of(folder)
    local = LocalCopy(folder, fingerprint(folder) + commit, stamp)
    local.check_unchanged()
    return local


def check_checksum(folder: Path, expected: str, name: str, beat: Callable[[], object] = bool) -> None:
    if checksum_of(folder, beat) != expected:
        raise Refused(f"{name} is incomplete or damaged: its files are not those that were published; publish again")


def _download_from_hub(repository: str, revision: str | None, files: tuple[str, ...]) -> Path:
    try:
        from huggingface_hub import snapshot_download

        # Subfolders hold other formats of the same model, and `consolidated` a second copy.
        skipped = ["*/*.safetensors", "*/*/*", "onnx/*", "original/*", "consolidated*"]
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=list(files), ignore_patterns=skipped)
        )
    except Exception as error:
        raise Refused(
            f"{repository} is no folder on this worker, and the Hub does not serve it ({describe(error)})"
        ) from error
