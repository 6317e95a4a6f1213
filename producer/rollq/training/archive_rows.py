"""The rows of an archive: one for each rollout, or for each turn of an episode."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec.structs import asdict

from rollq.episodes.messages import reply_in
from rollq.training.samples import Generated, Rewardable
from rollq_schemas.codec.jobs import plain

ARCHIVE_FORMAT = 2
"""In format 1, each of an episode's turns had its `reward`."""
PHASES = ("queue_seconds", "generation_seconds", "tool_seconds", "grading_seconds")

# Python objects are many times the size of their Arrow form, so rows are converted a few at a time.
_PAGE_ROWS = 256


def write_parquet(file: Path | IO[bytes], schema: Any, row_groups: Iterable[Iterable[dict[str, Any]]]) -> None:
    """Each item of `row_groups` holds the rows of one row group."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer:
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


def rows_of(step: dict[str, Any], samples: list[Rewardable]) -> Iterator[dict[str, Any]]:
    for sample in samples:
        own = step | {"group_id": sample.group, "sample": sample.number, "episode": sample.episode}
        own |= {"staleness": sample.staleness, "meta": sample.meta, "prompt": _as_text(sample.prompt)}
        own |= {"environment": sample.environment, "dropped": sample.dropped}
        own["error"] = sample.error and f"{sample.error.code}: {sample.error.message}"
        own |= {"truncated": sample.truncated, "info": json.dumps(sample.info) if sample.info else None}
        # An episode that has failed before its first answer still has a row.
        rows = [own | _columns(part, turn, sample) for turn, part in enumerate(sample.parts)] or [own]
        # These stand on one row of a sample, so that a plain average counts a long episode once.
        first = next((turn for turn, part in enumerate(sample.parts) if not part.is_side_call), 0)
        rows[first] |= {"reward": sample.reward, **_times(sample)}
        yield from rows


def _times(sample: Rewardable) -> dict[str, float | None]:
    queue, generation = sample.seconds.held_back, 0.0
    for part in sample.parts:
        timing = part.result.response.timing if part.result.response else part.rollout.timing
        in_engine = part.rollout.timing.engine_queue or 0
        queue += (timing.redis_queue or 0) + in_engine
        generation += max(0, (timing.total or 0) - in_engine)
    # A sample that failed before its grading must not lower the mean, where a slow grader shows.
    grading = (sample.seconds.grading or None) if sample.error else sample.seconds.grading
    times = queue, generation, sample.seconds.tools, grading
    return {} if sample.number is None else dict(zip(PHASES, times, strict=True))


def _columns(part: Generated, turn: int, sample: Rewardable) -> dict[str, Any]:
    result, rollout = part.result, part.rollout
    versions = [span.version for span in rollout.versions]
    columns = {
        "prompt": _as_text(part.prompt),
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
    if sample.episode is None:
        return columns
    return columns | {
        "turn": turn,
        "turn_reward": part.reward,
        # Whoever trains on an archive must not give a side call the episode's reward.
        "episode_reward": None if part.is_side_call else sample.reward,
        "model": result.meta["model"] if result.meta else None,
        "branch": part.branch,
        "reply": as_json(result.response and reply_in(result.response)[0]),
    }


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str) else as_json(value)


def as_json(value: Any) -> str | None:
    """A task may be any object, so what JSON cannot hold is written as its `repr`."""
    if value is None:
        return None
    try:
        return msgspec.json.encode(plain(value), enc_hook=repr).decode()
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        return msgspec.json.encode(ascii(value)).decode()


def archive_schema() -> Any:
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
            "episode_reward": arrow.float64(),
            "reply": text,
            "dropped": text,
            **dict.fromkeys((*PHASES, "wait_seconds"), arrow.float64()),
        }
    )
