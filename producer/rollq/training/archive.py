"""Keeping what a stream yields, as one Parquet file for each batch."""

import asyncio
import importlib.util
import itertools
import logging
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec.structs import asdict

from rollq.training.samples import Generated, Sample
from rollq_schemas.blobs import filesystem
from rollq_schemas.codec.containers import plain
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.limits import FORMAT
from rollq_schemas.text import describe, redact

log = logging.getLogger("rollq")

_PATIENCE_SECONDS = 60.0
# Python objects are many times the size of their Arrow form, so rows are converted a few at a time.
_PAGE_ROWS = 256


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
        self._last: Future[None] | None = None
        self._is_stuck = False
        self._aside: deque[Path] = deque()

    def write(self, stream: str, step: int, at: float, samples: list[Sample]) -> None:
        """The samples have their meta as JSON text. Writing a step again replaces its file."""
        name = f"step-{step:06d}-{self._run}.parquet"
        shared = {"stream": stream, "run": self._run, "step": step, "time": datetime.fromtimestamp(at, UTC)}
        if self._is_stuck:
            self._set_aside(name, shared, samples, "an earlier write has not ended")
        else:
            self._in_turn(lambda: self._write(name, shared, samples))

    async def flush(self) -> None:
        """Wait for the writes so far. A store that hangs is waited for once, and then passed by until it answers."""
        if self._last is not None:
            if self._aside and self._last.done():
                self._in_turn(self._catch_up)
            patience = 0 if self._is_stuck else _PATIENCE_SECONDS
            if not self._last.done():
                await asyncio.wait([asyncio.wrap_future(self._last)], timeout=patience)
            self._is_stuck = not self._last.done()

    def _in_turn(self, work: Callable[[], None]) -> None:
        before, own = self._last, Future[None]()
        self._last, self._is_stuck = own, False

        def run() -> None:
            if before is not None:
                before.result()
            try:
                work()
            except Exception as error:
                log.warning("the archive %s still takes no files (%s)", self._name, describe(error))
            finally:
                own.set_result(None)

        threading.Thread(target=run, name="rollq-archive").start()

    def _write(self, name: str, shared: dict[str, Any], samples: list[Sample]) -> None:
        try:
            # What was set aside goes first, because it may be an older form of this very step.
            self._catch_up()
            self._store(name, _table(shared, samples))
        except Exception as error:
            self._set_aside(name, shared, samples, describe(error))

    def _catch_up(self) -> None:
        import pyarrow.parquet

        while self._aside:
            file = self._aside[0]
            self._store(file.name, pyarrow.parquet.read_table(file))
            shutil.rmtree(self._aside.popleft().parent, ignore_errors=True)

    def _set_aside(self, name: str, shared: dict[str, Any], samples: list[Sample], cause: str) -> None:
        import pyarrow.parquet

        self.errors += 1
        try:
            table, file = _table(shared, samples), Path(tempfile.mkdtemp(prefix="rollq-archive-"), name)
            pyarrow.parquet.write_table(table, file, compression="zstd")
        except Exception as error:
            fate = f"it is lost, since TMPDIR cannot keep it either ({describe(error)})"
        else:
            self._aside.append(file)
            fate = f"it waits in {file} until the archive takes files again"
        problem = f"step {shared['step']} is not in the archive {self._name} ({cause})"
        log.error("%s; %s; check the room and the rights there", problem, fate)

    def _store(self, name: str, table: Any) -> None:
        import pyarrow.parquet

        # A store shows an object only once it is whole. In a folder, readers pass over a name that begins with a dot.
        path = f"{self._folder}/{name}"
        first = f"{self._folder}/.{name}.partial" if self._is_local else path
        with self._files.open(first, "wb") as file:
            pyarrow.parquet.write_table(table, file, compression="zstd")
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


def _table(shared: dict[str, Any], samples: list[Sample]) -> Any:
    import pyarrow

    rows = []
    for sample in samples:
        own = shared | {"group_id": sample.group, "sample": sample.number, "episode": sample.episode, "format": FORMAT}
        own |= {"reward": sample.reward, "staleness": sample.staleness, "meta": sample.meta}
        own["error"] = sample.error and f"{sample.error.code}: {sample.error.message}"
        parts = [own | _columns(part, turn if sample.episode else None) for turn, part in enumerate(sample.parts)]
        # An episode that has failed before its first answer still has a row.
        rows += parts or [own]
    return pyarrow.Table.from_pylist(rows, _schema(pyarrow))


def _columns(part: Generated, turn: int | None) -> dict[str, Any]:
    result, rollout = part.result, part.rollout
    versions = [span.version for span in rollout.versions]
    return {
        "turn": turn,
        "branch": part.branch,
        "prompt": part.prompt if isinstance(part.prompt, str) else as_json(part.prompt),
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
        "worker": result.worker,
        "job": result.id,
    }


def as_json(value: Any) -> str | None:
    """A task may be any object, so what JSON cannot hold is written as its `repr`."""
    if value is None:
        return None
    try:
        return msgspec.json.encode(plain(value), enc_hook=repr).decode()
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        return msgspec.json.encode(ascii(value)).decode()


def _schema(arrow: Any) -> Any:
    """All files have the same types, even where a column is empty, so that a folder reads as one table."""
    text, whole, tokens = arrow.string(), arrow.int64(), arrow.list_(arrow.int32())
    span = {"version": whole, "weights_id": text, "start": whole, "end": whole, "stale_cache": arrow.bool_()}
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
            "versions": arrow.list_(arrow.struct(span)),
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
        }
    )
