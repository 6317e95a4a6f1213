"""The record of a run: a batch as samples, its metrics, and the archive with one Parquet file for each batch."""

import asyncio
import importlib.util
import io
import itertools
import json
import logging
import os
import shutil
import tempfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict

from rollq_schemas.blobs import filesystem
from rollq_schemas.codec.jobs import is_missing, plain
from rollq_schemas.episodes import MadeBy
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.limits import FORMAT
from rollq_schemas.results import Failure, Result, Rollout
from rollq_schemas.text import describe, printable, redact

log = logging.getLogger("rollq")

_FILE = "step-{step:06d}-{run}.parquet"
# The trainer waits this long for a write, and then goes on without the store.
_WRITE_SECONDS = 60.0
# Python objects are many times the size of their Arrow form, so rows are converted a few at a time.
_PAGE_ROWS = 256


class Generated(NamedTuple):
    """One rollout, or one turn of an episode."""

    result: Result
    rollout: Rollout
    prompt: Any = None
    """Text or messages, where the stream has them."""
    prompt_start: int = 0
    """The tokens before this one are those of the earlier turns of its branch."""
    branch: int | None = None
    reward: float | None = None
    """The turn's own."""
    is_side_call: bool = False


class Rewardable(NamedTuple):
    """What gets one reward: a rollout, or an episode."""

    group: str
    number: int
    meta: Any
    made_by: set[MadeBy]
    parts: list[Generated]
    episode: str | None = None
    reward: float | None = None
    error: Failure | None = None
    truncated: str | None = None
    info: dict[str, Any] | None = None
    staleness: int = 0
    """The stream sets this and the next field as it yields the batch."""
    environment: str | None = None


def batch_metrics(samples: list[Rewardable]) -> dict[str, float]:
    """A batch in a few numbers, for W&B or TensorBoard."""
    if not samples:
        return {}
    samples = [one._replace(parts=[part for part in one.parts if not part.is_side_call]) for one in samples]
    is_cut = [one.truncated or any(part.rollout.finish_reason == "length" for part in one.parts) for one in samples]
    lengths = [sum(part.rollout.token_count for part in sample.parts) for sample in samples]
    staleness = [sample.staleness for sample in samples]
    figures = {
        "samples": len(samples),
        "tokens": sum(lengths),
        "length/mean": np.mean(lengths),
        "length/median": np.median(lengths),
        "length/p95": np.percentile(lengths, 95),
        "length/max": max(lengths),
        "truncated": np.mean(list(map(bool, is_cut))),
        "staleness/mean": np.mean(staleness),
        "staleness/max": max(staleness),
    }
    if samples[0].episode is not None:
        figures["turns/mean"] = np.mean([len(sample.parts) for sample in samples])
        figures["failed_episodes"] = np.mean([sample.error is not None for sample in samples])
    if rewards := [sample.reward for sample in samples if sample.reward is not None]:
        figures |= {"reward/mean": np.mean(rewards), "reward/std": np.std(rewards)}
    series: dict[str, list[float]] = defaultdict(list)
    for sample in samples:
        series["turn_reward/mean"] += [part.reward for part in sample.parts if part.reward is not None]
        for name, value in (sample.info or {}).items():
            series[f"info/{name}"] += [value] if isinstance(value, int | float) and abs(value) < 1e300 else []
    figures |= {name: np.mean(values, dtype=float) for name, values in series.items() if values}
    return {name: float(value) for name, value in figures.items()}  # type: ignore[arg-type]


def with_rewards(samples: list[Rewardable], rewards: Iterable[Any]) -> list[Rewardable]:
    try:
        flat = [None if one is None or is_missing(one) else float(one) for one in flattened(rewards)]
    except (TypeError, ValueError):
        raise ValueError(f"rewards must be numbers, in lists or an array, not {printable(repr(rewards), 80)}") from None
    if len(flat) != len(samples):
        kind = "episode, failed ones included" if samples[0].episode else "rollout"
        raise ValueError(f"the last batch needs {len(samples):,} rewards, one for each {kind}, and got {len(flat):,}")
    return [sample._replace(reward=reward) for sample, reward in zip(samples, flat, strict=True)]


def flattened(numbers: Any) -> list[Any]:
    """The values of nested lists, arrays or tensors."""
    value = plain(list(numbers) if isinstance(numbers, Iterator) else numbers)
    return [one for item in value for one in flattened(item)] if isinstance(value, list) else [value]


class Archive:
    """Files are written on a thread while the trainer steps. A failed write never stops the training.

    Its file waits on this machine, and goes to the archive once that works again.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        url = os.fspath(location)
        self._name, self._is_local = redact(url), "://" not in url
        if importlib.util.find_spec("pyarrow") is None:
            raise RollqError("an archive needs pyarrow: install rollq with its `parquet` extra")
        if url.endswith(".parquet"):
            raise ValueError(f"an archive has a file for each batch, so name a folder and not {self._name}")
        try:
            self._files, self._folder = filesystem(os.path.abspath(os.path.expanduser(url)) if self._is_local else url)
            self._files.makedirs(self._folder, exist_ok=True)
        except Exception as error:
            raise RollqError(f"cannot keep an archive in {self._name} ({describe(error)}); choose another") from None
        self.errors = 0
        # A restored stream yields some steps again, and the files of its earlier run must stay.
        self._run = new_id()[:8]
        self._step: dict[str, Any] = {}
        """The columns that all rows of the latest batch share."""
        self._thread = ThreadPoolExecutor(1, "rollq-archive")
        self._last: Future[None] | None = None
        self._is_stuck = False
        self._aside: deque[Path] = deque()

    def add(self, stream: str, step: int, samples: list[Rewardable]) -> list[Rewardable]:
        """Write a new batch at once, because the step that crashes is the one that people look for.

        Returns the samples with their meta as JSON text, since the trainer may change a meta once it has the batch.
        """
        self._step = {"stream": stream, "run": self._run, "step": step, "time": datetime.now(UTC), "format": FORMAT}
        texts = {group: _as_json(meta) for group, meta in {one.group: one.meta for one in samples}.items()}
        samples = [sample._replace(meta=texts[sample.group]) for sample in samples]
        self.write(samples)
        return samples

    def write(self, samples: list[Rewardable]) -> None:
        """Write the file of the latest batch, or replace it."""
        if self._is_stuck:
            self._set_aside(self._step, samples, "an earlier write has not ended")
        else:
            self._last = self._thread.submit(self._write, self._step, samples)

    async def flush(self) -> None:
        """Wait for the writes so far. A store that hangs is waited for once, and then passed by until it answers."""
        if self._last is None:
            return
        if self._aside and self._last.done():
            self._last, self._is_stuck = self._thread.submit(self._retry), False
        if not self._last.done():
            await asyncio.wait([asyncio.wrap_future(self._last)], timeout=0 if self._is_stuck else _WRITE_SECONDS)
        self._is_stuck = not self._last.done()

    def _write(self, step: dict[str, Any], samples: list[Rewardable]) -> None:
        try:
            # What was set aside goes first, because it may be an older form of this very step.
            self._catch_up()
            write_parquet(data := io.BytesIO(), _schema(), [_rows(step, samples)])
            self._store(_FILE.format(**step), data.getvalue())
        except Exception as error:
            self._set_aside(step, samples, describe(error))

    def _retry(self) -> None:
        try:
            self._catch_up()
        except Exception as error:
            log.warning("the archive %s still takes no files (%s)", self._name, describe(error))

    def _catch_up(self) -> None:
        while self._aside:
            self._store(self._aside[0].name, self._aside[0].read_bytes())
            shutil.rmtree(self._aside.popleft().parent, ignore_errors=True)

    def _set_aside(self, step: dict[str, Any], samples: list[Rewardable], cause: str) -> None:
        self.errors += 1
        try:
            file = Path(tempfile.mkdtemp(prefix="rollq-archive-"), _FILE.format(**step))
            write_parquet(file, _schema(), [_rows(step, samples)])
        except Exception as error:
            outcome = f"it is lost, since TMPDIR cannot keep it either ({describe(error)})"
        else:
            self._aside.append(file)
            outcome = f"it waits in {file} until the archive takes files again"
        problem = f"step {step['step']} is not in the archive {self._name} ({cause})"
        log.error("%s; %s; check the room and the rights there", problem, outcome)

    def _store(self, name: str, data: bytes) -> None:
        # A store shows an object only once it is whole. In a folder, readers pass over a name that begins with a dot.
        path = f"{self._folder}/{name}"
        first = f"{self._folder}/.{name}.partial" if self._is_local else path
        self._files.pipe_file(first, data)
        if self._is_local:
            os.replace(first, path)


def write_parquet(file: Path | IO[bytes], schema: Any, row_groups: Iterable[Iterable[dict[str, Any]]]) -> None:
    """Each item of `row_groups` holds the rows of one row group."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for rows in map(iter, row_groups):
            tables = []
            while page := list(itertools.islice(rows, _PAGE_ROWS)):
                tables.append(pyarrow.Table.from_pylist(page, schema))
            writer.write_table(pyarrow.concat_tables(tables or [schema.empty_table()]))


def spans_type(arrow: Any) -> Any:
    """The type of a column that holds `Rollout.versions`."""
    whole = arrow.int64()
    span = {"version": whole, "weights_id": arrow.string(), "start": whole, "end": whole, "stale_cache": arrow.bool_()}
    return arrow.list_(arrow.struct(span))


def _rows(step: dict[str, Any], samples: list[Rewardable]) -> Iterator[dict[str, Any]]:
    for sample in samples:
        own = step | {"group_id": sample.group, "sample": sample.number, "episode": sample.episode}
        own |= {"reward": sample.reward, "staleness": sample.staleness, "meta": sample.meta}
        own["environment"] = sample.environment
        own["error"] = sample.error and f"{sample.error.code}: {sample.error.message}"
        own |= {"truncated": sample.truncated, "info": json.dumps(sample.info) if sample.info else None}
        parts = [own | _columns(part, turn if sample.episode else None) for turn, part in enumerate(sample.parts)]
        # An episode that has failed before its first answer still has a row.
        yield from parts or [own]


def _columns(part: Generated, turn: int | None) -> dict[str, Any]:
    result, rollout = part.result, part.rollout
    versions = [span.version for span in rollout.versions]
    return {
        # Whoever trains on an archive must not give a side call the episode's reward.
        **({"reward": None} if part.is_side_call else {}),
        "turn": turn,
        "turn_reward": part.reward,
        "model": result.meta["model"] if turn is not None and result.meta else None,
        "branch": part.branch,
        "prompt": part.prompt if isinstance(part.prompt, str) else _as_json(part.prompt),
        "text": rollout.text,
        "tokens": rollout.token_count,
        "finish_reason": rollout.finish_reason,
        "min_version": min(versions, default=None),
        "max_version": max(versions, default=None),
        "versions": [asdict(span) for span in rollout.versions],
        "adapter": result.adapter,
        "adapter_version": result.adapter_version,
        "prompt_start": part.prompt_start,
        "prompt_ids": result.prompt_ids[part.prompt_start :],
        "token_ids": rollout.token_ids,
        "logprobs": rollout.logprobs,
        "constrained": result.constrained,
        "forced": rollout.forced,
        "worker": result.worker,
        "job": result.id,
    }


def _as_json(value: Any) -> str | None:
    """A task may be any object, so what JSON cannot hold is written as its `repr`."""
    if value is None:
        return None
    try:
        return msgspec.json.encode(plain(value), enc_hook=repr).decode()
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        return msgspec.json.encode(ascii(value)).decode()


def _schema() -> Any:
    """All files have the same types, even where a column is empty, so that a folder reads as one table."""
    import pyarrow as arrow

    text, whole, tokens = arrow.string(), arrow.int64(), arrow.list_(arrow.int32())
    return arrow.schema(
        {
            "step": whole,
            "group_id": text,
            "sample": whole,
            "reward": arrow.float64(),
            "prompt": text,
            "text": text,
            "tokens": whole,
            "finish_reason": text,
            "min_version": whole,
            "max_version": whole,
            "staleness": whole,
            "versions": spans_type(arrow),
            "adapter": text,
            "adapter_version": whole,
            "meta": text,
            "episode": text,
            "turn": whole,
            "branch": whole,
            "error": text,
            "prompt_start": whole,
            "prompt_ids": tokens,
            "token_ids": tokens,
            "logprobs": arrow.list_(arrow.float32()),
            "constrained": arrow.bool_(),
            "worker": text,
            "job": text,
            "stream": text,
            "run": text,
            "time": arrow.timestamp("ms", "UTC"),
            "format": whole,
            "model": text,
            "turn_reward": arrow.float64(),
            "truncated": text,
            "info": text,
            "environment": text,
            "forced": arrow.list_(arrow.bool_()),
        }
    )
