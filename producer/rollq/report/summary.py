"""The figures of a run, for each point of the plots and each environment. Their size does not grow with the run."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from rollq.report.reading import Group, Sample, StepFile
from rollq.training.archive_rows import PHASES

MOST_POINTS = 1000
"""In a longer run, each point covers several steps."""

_MOST_ENVIRONMENTS, _MOST_CAUSES, _CAUSE_CHARS = 16, 200, 300
_OTHERS, _UNNAMED = "(others)", "(no environment)"
# Messages that differ only in an id, a port or a duration have one cause.
_VARYING = re.compile(r"\b[a-zA-Z_-]*\d[\w.-]*")


Sums = defaultdict[str, float]
"""By figure. One that only some samples or steps have comes with their count."""


def _sums() -> Sums:
    return defaultdict(int)


@dataclass
class Point:
    first: int
    last: int
    clock: Sums = field(default_factory=_sums)
    """The steps' seconds on the trainer's clock."""
    sums: defaultdict[str, Sums] = field(default_factory=lambda: defaultdict(_sums))
    """By environment."""


@dataclass
class Cause:
    environment: str
    message: str
    first: int
    last: int
    count: int = 0
    other: str | None = None
    """The latest message that is not the first one, since a number may be what matters."""


class Summary:
    def __init__(self) -> None:
        self.points: list[Point] = []
        self._environments: dict[str | None, str] = {}
        self._causes: dict[tuple[str, str], Cause] = {}
        self._previous: tuple[StepFile, Point] | None = None

    def environment(self, sample: Sample) -> str:
        if sample.environment not in self._environments and len(self._environments) < _MOST_ENVIRONMENTS:
            self._environments[sample.environment] = sample.environment or _UNNAMED
        return self._environments.get(sample.environment, _OTHERS)

    def add(self, file: StepFile, groups: list[Group]) -> None:
        """The file belongs to the last point."""
        point = self.points[-1]
        if file.is_batch:
            self._time(file, point)
        for group in groups:
            sums = point.sums[name := self.environment(group[0])]
            sums[f"dropped/{group[0].dropped}" if group[0].dropped else "kept"] += 1
            failures = [sample.failure for sample in group if sample.failure]
            # A job that fails is one row whatever its `n`, so each group has the same weight.
            _note(sums, "failed", len(failures) / len(group) if failures or group[0].number is not None else None)
            for failure in failures:
                self._count(name, failure, file.step)
            for sample in group if group[0].number is not None else ():
                _add(sums, sample)

    def as_data(self) -> dict[str, Any]:
        points = [
            {"first": one.first, "last": one.last, "clock": one.clock, "sums": list(one.sums.items())}
            for one in self.points
        ]
        causes = sorted(self._causes.values(), key=lambda cause: -cause.count)
        names = sorted({name for point in self.points for name in point.sums})
        return {"points": points, "environments": names, "causes": list(map(vars, causes))}

    def _time(self, file: StepFile, point: Point) -> None:
        """Between two batches, the trainer works on the first and then waits for the second."""
        _note(point.clock, "waiting", file.waited)
        if self._previous is not None and (self._previous[0].run, self._previous[0].step + 1) == (file.run, file.step):
            rest = max(0, file.time - self._previous[0].time - (file.waited or 0))
            _note(self._previous[1].clock, "unsplit" if file.waited is None else "training", rest)
        self._previous = file, point

    def _count(self, environment: str, error: str, step: int) -> None:
        key = environment, cause_of(error)
        if key not in self._causes and len(self._causes) >= _MOST_CAUSES:
            # A code is one of few, so a new kind of failure still gets its line.
            key = environment, (error := f"{error.partition(':')[0][:40]}: (with further messages)")
        cause = self._causes.setdefault(key, Cause(environment, error[:_CAUSE_CHARS], step, step))
        cause.count, cause.last = cause.count + 1, step
        cause.other = cause.other if error[:_CAUSE_CHARS] == cause.message else error[:_CAUSE_CHARS]


def cause_of(error: str) -> str:
    return _VARYING.sub("#", error[:_CAUSE_CHARS])


def _add(sums: Sums, sample: Sample) -> None:
    sums["samples"] += 1
    sums["tokens"] += sample.tokens
    sums["truncated"] += bool(sample.truncated)
    _note(sums, "reward", sample.reward)
    _note(sums, "batch_reward", None if sample.dropped else sample.reward)
    _note(sums, "staleness", sample.staleness)
    for phase, seconds in zip(PHASES, sample.seconds, strict=True):
        _note(sums, phase, seconds)


def _note(sums: Sums, name: str, value: float | None) -> None:
    if value is not None:
        sums[name] += value
        sums[name + "/count"] += 1
