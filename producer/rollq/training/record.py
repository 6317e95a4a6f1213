"""What a stream remembers of its last batch and of its waits, for its metrics and its archive."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rollq.training.archive import Archive, as_json
from rollq.training.metrics import batch_metrics
from rollq.training.samples import Sample, with_rewards
from rollq_schemas.errors import RollqError

_DROP_REASONS = ("filtered", "stale", "surplus", "failed", "expired", "cancelled")


class RunRecord:
    def __init__(self, archive: str | os.PathLike[str] | None) -> None:
        self.archive = None if archive is None else Archive(archive)
        self.step = 0
        self._stream, self._yielded_at = "", 0.0
        self._samples: list[Sample] = []
        self._began: float | None = None
        self._waited = self._waited_by_last_batch = self._last_wait = 0.0

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """A wait that ends in a timeout counts toward the batch that comes after it."""
        began, step = time.monotonic(), self.step
        self._began = self._began or began
        try:
            yield
        finally:
            self._waited += time.monotonic() - began
            if self.step != step:
                self._last_wait, self._waited_by_last_batch = self._waited - self._waited_by_last_batch, self._waited

    def add(self, stream: str, samples: list[Sample]) -> None:
        if self.archive is not None:
            # The trainer may change a meta or a task once it has the batch. The samples of a group share theirs.
            texts = {group: as_json(meta) for group, meta in {one.group: one.meta for one in samples}.items()}
            samples = [sample._replace(meta=texts[sample.group]) for sample in samples]
        self._stream, self._yielded_at, self._samples = stream, time.time(), samples
        self.step += 1
        # It is written before its rewards are known, because the step that crashes is the one that people look for.
        self._write()

    def set_rewards(self, rewards: Iterable[Any]) -> None:
        if not self._samples:
            raise RollqError("rewards are for the last batch, and this stream has yielded none yet")
        self._samples = with_rewards(self._samples, rewards)
        self._write()

    async def flush(self) -> None:
        if self.archive is not None:
            await self.archive.flush()

    def metrics(self, dropped: Counter[str]) -> dict[str, float]:
        figures = {"step": self.step, **batch_metrics(self._samples), "wait/seconds": self._last_wait}
        figures["wait/share"] = self._waited / (time.monotonic() - self._began) if self._began else 0.0
        figures |= {f"dropped/{reason}": dropped[reason] for reason in _DROP_REASONS}
        if self.archive is not None:
            figures["archive_errors"] = self.archive.errors
        return {f"rollq/{name}": value for name, value in figures.items()}

    def _write(self) -> None:
        if self.archive is not None:
            self.archive.write(self._stream, self.step, self._yielded_at, self._samples)
