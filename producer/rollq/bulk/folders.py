"""Where output goes: a local folder or an fsspec URL."""

import hashlib
import os
from pathlib import Path
from typing import IO, Protocol

from rollq.bulk import FileError, reaching
from rollq_schemas.blobs import filesystem
from rollq_schemas.text import redact


class Folder(Protocol):
    scratch: Path
    """A local folder for unfinished files, which is the same for the next run."""

    def names(self, subfolder: str) -> list[str]: ...
    def exists(self, name: str) -> bool: ...
    def open(self, name: str) -> IO[bytes]: ...
    def put(self, finished: Path, name: str) -> None:
        """Move a file from `scratch` here. A reader sees all of it or none."""

    def remove(self, name: str) -> None: ...


class LocalFolder:
    def __init__(self, path: Path) -> None:
        self.scratch = path

    def names(self, subfolder: str) -> list[str]:
        return os.listdir(self.scratch / subfolder) if self.exists(subfolder) else []

    def exists(self, name: str) -> bool:
        return (self.scratch / name).exists()

    def open(self, name: str) -> IO[bytes]:
        return (self.scratch / name).open("rb")

    def put(self, finished: Path, name: str) -> None:
        with finished.open("rb") as file:
            os.fsync(file.fileno())
        (self.scratch / name).parent.mkdir(exist_ok=True)
        finished.replace(self.scratch / name)

    def remove(self, name: str) -> None:
        (self.scratch / name).unlink(missing_ok=True)


class RemoteFolder:
    def __init__(self, url: str) -> None:
        self._url = url
        with reaching(url):
            self._files, self._root = filesystem(url)
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.scratch = cache / "rollq" / hashlib.sha256(url.encode()).hexdigest()[:16]

    def names(self, subfolder: str) -> list[str]:
        with reaching(self._url):
            paths = self._files.ls(f"{self._root}/{subfolder}", detail=False) if self.exists(subfolder) else []
        return [path.rpartition("/")[2] for path in paths]

    def exists(self, name: str) -> bool:
        with reaching(self._url):
            return bool(self._files.exists(f"{self._root}/{name}"))

    def open(self, name: str) -> IO[bytes]:
        with reaching(self._url):
            file: IO[bytes] = self._files.open(f"{self._root}/{name}", "rb")
        return file

    def put(self, finished: Path, name: str) -> None:
        path = f"{self._root}/{name}"
        with reaching(self._url):
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(finished), path)
        finished.unlink()

    def remove(self, name: str) -> None:
        with reaching(self._url):
            self._files.rm_file(f"{self._root}/{name}")


def locate(target: str) -> tuple[Folder, str]:
    """The folder that holds `target`, and its name there."""
    if "://" in target:
        parent, _, name = target.rstrip("/").rpartition("/")
        if parent.endswith(":/") or not name:
            raise FileError(f"name a file or a folder inside {redact(target)}")
        return RemoteFolder(parent), name
    path = Path(target).expanduser().resolve()
    return LocalFolder(path.parent), path.name
