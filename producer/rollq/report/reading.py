"""The files of an archive, and the samples in each. A file that cannot be read is named and skipped."""

import itertools
import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rollq.training.archive import DROPPED_FOLDER, locate
from rollq.training.archive_rows import ARCHIVE_FORMAT, PHASES, archive_schema
from rollq_schemas.errors import RollqError
from rollq_schemas.text import describe, listing, printable, redact

log = logging.getLogger("rollq")

T = TypeVar("T")

_OF_A_SAMPLE = ("group_id", "sample", "episode", "environment", "dropped", "error", "truncated", "staleness")
_OF_A_ROW = ("reward", "tokens", "finish_reason", "turn", "branch", "min_version", "max_version")
FIGURES = (*_OF_A_SAMPLE, *_OF_A_ROW, *PHASES)
"""The columns that `samples_in` needs."""
_OF_A_FILE = ("time", "step", "stream", "run", "format", "wait_seconds")
# So many files are read ahead. A store answers slowly, so more of its files are asked for their step, which is small.
_AHEAD, _AHEAD_IN_A_STORE = 2, 8


class StepFile(NamedTuple):
    time: float
    step: int
    stream: str
    run: str
    waited: float | None
    name: str

    @property
    def is_batch(self) -> bool:
        return not self.name.startswith(f"{DROPPED_FOLDER}/")


@dataclass(slots=True)
class Sample:
    """A rollout or an episode. Without a `number`, it stands for a group that was dropped before it had any."""

    group: str
    number: int | None
    episode: str | None
    environment: str | None
    dropped: str | None
    error: str | None
    truncated: str | None
    staleness: int | None
    reward: float | None = None
    tokens: int = 0
    versions: set[int] = field(default_factory=set)
    seconds: Sequence[float | None] = (None,) * len(PHASES)
    rows: list[int] = field(default_factory=list)

    @property
    def failure(self) -> str | None:
        """A job that was stopped as stale, or cancelled, has an error too, but nothing has gone wrong with it."""
        return None if self.number is None and self.dropped in ("stale", "cancelled") else self.error


Group = list[Sample]


class ArchiveReader:
    def __init__(self, location: str) -> None:
        self.name, self._is_url = redact(location), "://" in location
        self.skipped: dict[str, str] = {}
        """Why each of these files could not be read."""
        try:
            self._files, self._folder = locate(location)
            paths = self._files.find(self._folder, maxdepth=2)
        except Exception as error:
            raise RollqError(f"cannot read the archive {self.name} ({describe(error)})") from None
        self._schema, self._folder = archive_schema(), self._folder.rstrip("/")
        if self._folder.endswith(f"/{DROPPED_FOLDER}"):
            raise RollqError(f"{self.name} has only a run's dropped groups; name the folder above it")
        places = (path.removeprefix(f"{self._folder}/").rpartition("/") for path in paths)
        # A name that begins with a dot is a write under way, or what macOS leaves beside a copy.
        names = [
            "".join(place)
            for place in places
            if place[0] in ("", DROPPED_FOLDER) and place[2].endswith(".parquet") and not place[2].startswith(".")
        ]
        ahead = _AHEAD_IN_A_STORE if self._is_url else _AHEAD
        self.files = list(filter(None, _read_ahead(self._step_file, names, ahead)))
        """All that can be read, oldest first."""
        self.files.sort(key=lambda file: (file.time, file.step, file.is_batch, file.name))
        if not self.files:
            found = "no file there can be read" if names else "it has no Parquet files"
            raise RollqError(f"{self.name} is no archive: {found}; name the folder that a stream had as `archive`")

    @property
    def streams(self) -> list[str]:
        """The one that wrote last comes first."""
        return list(dict.fromkeys(file.stream for file in reversed(self.files)))

    def choose(self, stream: str) -> None:
        """Leave out the files of all other streams."""
        if stream not in self.streams:
            raise RollqError(f"the archive has no stream {stream!r}; it has {listing(self.streams)}")
        self.files = [file for file in self.files if file.stream == stream]

    def standing(self) -> list[StepFile]:
        """Without the steps that a restore has undone: those from which a later run of the same stream went on."""
        runs: dict[tuple[str, str], list[StepFile]] = {}
        for file in self.files:
            runs.setdefault((file.stream, file.run), []).append(file)
        kept, redone_from = list[StepFile](), dict[str, float]()
        for (stream, _), files in reversed(runs.items()):
            limit, batches = redone_from.get(stream, math.inf), {file.step for file in files if file.is_batch}
            # The groups that a run dropped on its way to a batch that never came may be why it ended.
            kept += (file for file in files if file.step < limit or (file.step == limit and limit not in batches))
            redone_from[stream] = min([limit, *batches])
        streams = {stream: place for place, stream in enumerate(dict.fromkeys(file.stream for file in self.files))}
        return sorted(
            kept, key=lambda file: (streams[file.stream], file.step, -file.time, not file.is_batch, file.name)
        )

    def groups(self, files: Iterable[StepFile], columns: Iterable[str]) -> Iterator[tuple[StepFile, Any, list[Group]]]:
        """Each `standing` file with its table, if it can be read. A group counts once in a step, as it last was."""
        files = list(files)
        tables = _read_ahead(lambda name: self.read(name, columns), (file.name for file in files), _AHEAD)
        for _, of_a_step in itertools.groupby(files, lambda file: (file.stream, file.step)):
            seen: set[str] = set()
            for file in of_a_step:
                table, found = next(tables), dict[str, Group]()
                for sample in () if table is None else samples_in(table):
                    found.setdefault(sample.group, []).append(sample)
                yield file, table, [group for id, group in found.items() if id not in seen]
                seen.update(found)

    def read(self, name: str, columns: Iterable[str] | None = None) -> Any:
        """A pyarrow table, or None. The columns that an earlier format lacks are null."""
        import pyarrow.parquet

        schema = self._schema if columns is None else pyarrow.schema(map(self._schema.field, columns))
        try:
            path = f"{self._folder}/{name}"
            # pyarrow's own files need no interpreter lock, and only as bytes can they have a name that is not UTF-8.
            with self._files.open(path) if self._is_url else pyarrow.OSFile(os.fsencode(path)) as source:
                file = pyarrow.parquet.ParquetFile(source, page_checksum_verification=True)
                table = file.read(schema.names, use_threads=False)
            found = dict(zip(table.column_names, table.columns, strict=True))
            arrays = [found[one.name] if one.name in found else pyarrow.nulls(len(table), one.type) for one in schema]
            table = pyarrow.Table.from_arrays(arrays, schema=schema)
            # Files of format 1 have no checksums, so damage may show only as text that is not UTF-8.
            table.validate(full=True)
        except Exception as error:
            self._skip(name, describe(error))
            return None
        return table

    def _step_file(self, name: str) -> StepFile | None:
        if (table := self.read(name, _OF_A_FILE)) is None:
            return None
        time, step, stream, run, form, waited = (column.unique() for column in table.columns)
        if not len(table) or any(column.null_count for column in (time, step, stream, run, form)):
            self._skip(name, "it is not a file of an archive")
        elif len(step) > 1 or len(run) > 1:
            self._skip(name, "it holds several steps, and an archive has files for each")
        elif form[0].as_py() > ARCHIVE_FORMAT:
            self._skip(name, f"it has format {form[0]}, and this rollq reads up to {ARCHIVE_FORMAT}; upgrade it")
        else:
            at, number = time[0].value / 1000, step[0].as_py()
            return StepFile(at, number, stream[0].as_py(), run[0].as_py(), waited[0].as_py(), name)
        return None

    def _skip(self, name: str, why: str) -> None:
        if name not in self.skipped:
            self.skipped[name] = why
            log.warning("skipping %s: %s", printable(name), why)


def _read_ahead(read: Callable[[str], T], names: Iterable[str], count: int) -> Iterator[T]:
    """`map`, with `count` files under way on threads."""
    with ThreadPoolExecutor(count) as threads:
        reads = (threads.submit(read, name) for name in names)
        under_way = deque(itertools.islice(reads, count))
        while under_way:
            yield under_way.popleft().result()
            under_way.extend(itertools.islice(reads, 1))


def samples_in(table: Any) -> list[Sample]:
    samples: dict[tuple[str, int | None], Sample] = {}
    columns = (zip(*(table[name].to_pylist() for name in names), strict=True) for names in (_OF_A_SAMPLE, _OF_A_ROW))
    phases = zip(*(table[name].to_pylist() for name in PHASES), strict=True)
    for row, (whole, own, seconds) in enumerate(zip(*columns, phases, strict=True)):
        if (sample := samples.get(whole[:2])) is None:
            sample = samples[whole[:2]] = Sample(*whole)
        reward, tokens, finish_reason, turn, branch, oldest, newest = own
        sample.rows.append(row)
        if reward is not None and math.isfinite(reward):
            sample.reward = reward
        if seconds[0] is not None:
            sample.seconds = seconds
        # A turn without a branch is a side call.
        if tokens is not None and (turn is None or branch is not None):
            sample.tokens += tokens
            sample.truncated = sample.truncated or ("length" if finish_reason == "length" else None)
            sample.versions.update(() if oldest is None else (oldest, newest))
    return list(samples.values())


def mean_reward(samples: Iterable[Sample]) -> float | None:
    rewards = [sample.reward for sample in samples if sample.reward is not None]
    return sum(reward / len(rewards) for reward in rewards) if rewards else None
