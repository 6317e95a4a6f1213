"""Checkpoint folders that appear whole or not at all, and go once no worker needs them."""

import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

from rollq_schemas.queue.control import Snapshot


class CheckpointFolder:
    """The checkpoints of one queue's base weights, or of one adapter, in a folder that may hold others."""

    def __init__(self, folder: str | os.PathLike[str], queue: str, slot: str) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self._mark = hashlib.sha256(f"{queue} {slot}".encode()).hexdigest()[:6]
        self._name = re.compile(rf"v\d+-{self._mark}[0-9a-f]{{6}}(\.partial)?")

    def save(self, model: Any, version: int) -> Path:
        """This blocks, so call it on a thread."""
        final = self._folder / f"v{version}-{self._mark}{os.urandom(3).hex()}"
        partial = final.with_name(f"{final.name}.partial")
        partial.mkdir(parents=True)
        try:
            model.save_pretrained(partial)
            for path in [*partial.iterdir(), partial]:
                _sync(path)
            partial.rename(final)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
        _sync(self._folder)
        return final

    def prune(self, seen: Snapshot, keep: int) -> None:
        """Delete all but the newest `keep` and those in use. This blocks."""
        control = seen.control
        sources = [item.source for item in (control.weights, *control.adapters.values(), *seen.fallbacks) if item]
        sources += [source for worker in seen.status.workers for source in worker.sources]
        needed = {Path(source).name for source in sources if source}
        mine = [path for path in self._folder.iterdir() if self._name.fullmatch(path.name)]
        whole = sorted((path for path in mine if not path.suffix), key=lambda path: path.stat().st_mtime_ns)
        needed |= {path.name for path in whole[::-1][:keep]}
        for path in mine:
            if path.name not in needed:
                shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
