"""From a folder, a Hub id or an fsspec URL to a local folder with a known fingerprint. All of it blocks."""

import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rollq_schemas.runtime.tasks import Pulse
from rollq_schemas.text import describe
from rollq_schemas.weights.files import checksum_of, matches
from rollq_worker.control.downloads import Meter, download_matching
from rollq_worker.engines.base import Refused
from rollq_worker.engines.shards import fingerprint, stamp_of

# Pickles are never fetched. Code is fetched only for a starting model whose operator trusts it.
MODEL_FILES = ("*.safetensors", "*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken")

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(\S+))?", re.ASCII)


class LocalCopy(NamedTuple):
    folder: Path
    pin: str
    """The fingerprint, followed for a Hub id by `@` and the commit."""
    stamp: tuple[tuple[str, int, int], ...]

    @property
    def fingerprint(self) -> str:
        return self.pin.partition("@")[0]

    def check_unchanged(self) -> None:
        if stamp_of(self.folder) != self.stamp:
            raise Refused(f"{self.folder} has changed since it was published; give each version its own folder")


def fetch(
    source: str, pin: str | None, into: Path, files: tuple[str, ...], *, copy: bool = False, meter: Meter | None = None
) -> LocalCopy:
    """`into` takes downloads and, with `copy`, a local folder's files. `pin` fixes a Hub id's commit."""
    commit = ""
    if "://" in source:
        download_matching(source, files, folder := _fresh(into), Pulse(), meter or Meter())
    elif (folder := Path(source).expanduser().absolute()).is_dir():
        folder = _copy(folder, into, files) if copy else folder
    else:
        name, revision = hub_id(source)
        folder = _download_from_hub(name, (pin or "").partition("@")[2] or revision, files)
        commit = f"@{folder.name}"
    return inspect(folder, commit)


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


def _fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _copy(folder: Path, into: Path, files: tuple[str, ...]) -> Path:
    _fresh(into)
    for file in folder.iterdir():
        if matches(file.name, files):
            shutil.copyfile(file, into / file.name)
    return into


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
