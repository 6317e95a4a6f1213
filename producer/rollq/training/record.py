"""What a stream keeps of its run: the counts of its drops, its waits, its metrics and its archive."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rollq.episodes.episode import as_reward
from rollq.training.archive import Archive
from rollq.training.metrics import Measured, measure, step_metrics
from rollq.training.samples import Rewardable, flattened, whole_group
from rollq.training.source import EndedGroup
from rollq_schemas.codec.jobs import is_missing
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import new_id

_DROP_REASONS = ("filtered", "stale", "surplus", "failed", "expired", "cancelled")


class RunRecord:
    def __init__(self, archive: str | os.PathLike[str] | None) -> None:
        self.name, self.step, self.reruns = new_id()[:16], 0, 0
        self.dropped: Counter[str] = Counter()
        self.dropped_in: dict[str, Counter[str]] = {}
        """By environment. It has every one that the stream has seen."""
        self._archive = None if archive is None else Archive(archive)
        self._samples: list[Rewardable] = []
        self._dropped_for_last: list[Measured] = []
        self._dropped_for_next: list[Measured] = []
        self._first_asked_at = self._waited = self._waited_by_last_batch = self._last_wait = 0.0

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """The trainer waits for a batch inside this block."""
        began = time.monotonic()
        self._first_asked_at = self._first_asked_at or began
        try:
            yield
        finally:
            self._waited += time.monotonic() - began
            # Groups that fail may be why the stream raises, and then the trainer may never ask again.
            if self._archive is not None:
                self._archive.write_dropped()

    def note_batch(self, samples: list[Rewardable]) -> None:
        self._samples, self.step = samples, self.step + 1
        self._dropped_for_last, self._dropped_for_next = self._dropped_for_next, []
        # A wait that ended in a timeout counts toward the batch that comes after it.
        self._last_wait, self._waited_by_last_batch = self._waited - self._waited_by_last_batch, self._waited
        if self._archive is not None:
            self._archive.add(self.name, self.step, samples, self._last_wait)

    def note_drop(self, id: str, item: Any, environment: str | None, reason: str, ended: EndedGroup) -> None:
        self.dropped[reason] += 1
        if environment is not None:
            self.dropped_in[environment][reason] += 1
        marks: dict[str, Any] = {"environment": environment, "dropped": reason}
        samples = [sample._replace(**marks) for sample in ended.samples]
        self._dropped_for_next += map(measure, samples)
        if self._archive is not None:
            samples = samples or [whole_group(id, item, ended.error)._replace(**marks)]
            self._archive.drop(self.name, self.step + 1, samples)

    def set_rewards(self, rewards: Iterable[Any]) -> None:
        if not (samples := self._samples):
            raise RollqError("rewards are for the last batch, and this stream has yielded none yet")
        flat = [None if one is None or is_missing(one) else as_reward(one) for one in flattened(rewards)]
        if len(flat) != len(samples):
            kind = "episode, failed ones included" if samples[0].episode else "rollout"
            need = f"the last batch needs {len(samples):,} rewards, one for each {kind}"
            raise ValueError(f"{need}, and got {len(flat):,}")
        self._samples = [sample._replace(reward=reward) for sample, reward in zip(samples, flat, strict=True)]
        if self._archive is not None:
            self._archive.set_rewards(flat)

    def metrics(self) -> dict[str, float]:
        ended = [*map(measure, self._samples), *self._dropped_for_last]
        figures = {"step": self.step, **step_metrics(ended), "wait/seconds": self._last_wait}
        figures["wait/share"] = self._waited / (time.monotonic() - self._first_asked_at) if self._waited else 0.0
        figures |= _drop_metrics(self.dropped) | {"reruns": self.reruns}
        for name, dropped in self.dropped_in.items():
            own = {"samples": 0, **step_metrics([one for one in ended if one.environment == name])}
            own |= _drop_metrics(dropped) | {"share": own["samples"] / max(1, len(self._samples))}
            figures |= {f"env/{name}/{figure}": value for figure, value in own.items()}
        if self._archive is not None:
            figures["archive_errors"] = self._archive.errors
        return {f"rollq/{name}": value for name, value in figures.items()}

    async def flush(self) -> None:
        if self._archive is not None:
            await self._archive.flush()


def _drop_metrics(dropped: Counter[str]) -> dict[str, float]:
    return {f"dropped/{reason}": dropped[reason] for reason in _DROP_REASONS}
