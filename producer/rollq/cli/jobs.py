"""The commands that look at jobs and end, restart or forget them."""

import enum
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import asdict
from typer import Argument, Option

from rollq.bulk.rows import as_row, encode_row
from rollq.cli.connecting import Json, Queue, Redis, on_queue
from rollq.cli.progress import Progress
from rollq.cli.terminal import counted, note, out, print_json, say, table
from rollq.client import Client
from rollq_schemas.codec.jobs import decode_job
from rollq_schemas.errors import CorruptRecord, UnknownJob
from rollq_schemas.queue import reading, submission
from rollq_schemas.results import Result
from rollq_schemas.status import JobStatus
from rollq_schemas.text import listing, printable

_SHOWN_CHARS = 400
_SHOWN_ROLLOUTS = 8


class State(enum.StrEnum):
    queued = "queued"
    running = "running"
    done = "done"
    failed = "failed"
    cancelled = "cancelled"
    expired = "expired"


Ids = Annotated[list[str] | None, Argument(metavar="[ID]...", help="As `rollq jobs` shows them.")]
Tag = Annotated[str | None, Option("--tag", metavar="TAG", help="The jobs with this tag.")]
InState = Annotated[
    State | None, Option("--state", metavar="STATE", help="queued, running, done, failed, cancelled or expired.")
]
All = Annotated[bool, Option("--all", help="Every job of the queue.")]


def jobs(
    state: InState = None,
    tag: Tag = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Stop at this many.")] = 50,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """List jobs."""
    with Progress("listing"):
        found = on_queue(redis, queue, lambda client: client.jobs(state=state, tag=tag, limit=limit + 1))
    shown = found[:limit]
    if as_json:
        print_json([_fields(job) for job in shown])
    elif shown:
        rows = ((j.id, j.state, _time(j.submitted_at, "%H:%M:%S"), f"{j.tokens:,}", j.error_code) for j in shown)
        out.print(table(("ID", "STATE", "SUBMITTED", "TOKENS", "ERROR"), rows, numbers=("TOKENS",)))
    else:
        note(f"the queue {queue!r} has no such jobs")
    if len(found) > limit:
        note(f"these are {limit:,} of more; raise --limit, or choose with --state and --tag")


def show(
    id: Annotated[str, Argument(metavar="ID", help="As `rollq jobs` shows it.")],
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Show one job, its prompt and how it ended."""

    async def look(client: Client) -> tuple[JobStatus, Any, Result | None]:
        connection = client._link.connection
        (job,) = await _known(client, [id])
        try:
            prompt = decode_job(await connection.call("GET", connection.keys("spec", id)) or b"").prompt
        except CorruptRecord:
            prompt = None
        # Not through the client, for which to fetch a result is to have read it.
        (size,) = await reading.inspect(connection, [id])
        results = (await reading.fetch(connection, [reading.Ended(id, size)]))[0] if size >= 0 else []
        result = results[0] if results else None
        # Redis drops a job's prompt once its result holds the token ids.
        return job, result.prompt_ids if prompt is None and result else prompt, result

    job, prompt, result = on_queue(redis, queue, look)
    if as_json:
        print_json(_fields(job) | {"prompt": prompt, "result": as_row(result, id) if result else None})
        return
    rows: list[tuple[str, object]] = [
        (name.removesuffix("_at"), _time(value) if name.endswith("_at") else value)
        for name, value in asdict(job).items()
        if value is not None
    ]
    rows.append(("prompt", None if prompt is None else _excerpt(prompt)))
    rollouts = result.rollouts if result else []
    for index, rollout in enumerate(rollouts[:_SHOWN_ROLLOUTS]):
        output = _excerpt(rollout.token_ids if rollout.text is None else rollout.text)
        rows.append(
            (f"rollout {index}", f"({counted(rollout.token_count, 'token')}, {rollout.finish_reason}) {output}")
        )
    if len(rollouts) > _SHOWN_ROLLOUTS:
        rows.append(("", f"and {len(rollouts) - _SHOWN_ROLLOUTS:,} more; --json has all"))
    out.print(table(("", ""), rows))


def _bulk(verb: str, rule: str, act: Callable[[Client, list[str]], Awaitable[int]]) -> Callable[..., None]:
    def command(
        ids: Ids = None,
        tag: Tag = None,
        state: InState = None,
        everything: All = False,
        redis: Redis = None,
        queue: Queue = "default",
        as_json: Json = False,
    ) -> None:
        if [bool(ids), tag is not None or state is not None, everything].count(True) != 1:
            raise ValueError("say which jobs: by their ids, by --tag and --state, or with --all")

        async def work(client: Client) -> int:
            count = 0
            async for page in _selected(client, ids, tag, state):
                count += await act(client, page)
                progress.advance(len(page))
            return count

        with Progress("jobs") as progress:
            count = on_queue(redis, queue, work)
        if as_json:
            print_json({verb: count})
        else:
            say(f"{counted(count, 'job')} {verb}" + (f"; {rule}" if count < max(len(set(ids or ())), 1) else ""))

    return command


async def _cancel(client: Client, ids: list[str]) -> int:
    return len(await client.cancel(job.id for job in await client.jobs(ids) if job.state in ("queued", "running")))


async def _retry(client: Client, ids: list[str]) -> int:
    return len(await client.retry(ids))


cancel = _bulk("cancelled", "only queued and running ones can be", _cancel)
retry = _bulk("retried", "only failed, cancelled and expired ones can be", _retry)
purge = _bulk("purged", "only ended ones can be", Client.purge)


async def _selected(
    client: Client, ids: list[str] | None, tag: str | None, state: str | None
) -> AsyncIterator[list[str]]:
    if ids:
        yield [job.id for job in await _known(client, ids)]
        return
    async for page in submission.scan_ids(client._link.connection):
        if tag is None and state is None:
            yield page
        else:
            yield [job.id for job in await client.jobs(page, tag=tag, state=state)]


async def _known(client: Client, ids: list[str]) -> list[JobStatus]:
    found = await client.jobs(ids)
    if unknown := sorted(set(ids) - {job.id for job in found}):
        raise UnknownJob(
            f"the queue {client.queue!r} has no job {listing(unknown)}; see `rollq jobs` (a file's jobs are TAG:ID)"
        )
    return found


def _fields(job: JobStatus) -> dict[str, Any]:
    return asdict(job) | {"settings": msgspec.json.decode(job.settings)}


def _time(seconds: float | None, form: str = "%Y-%m-%d %H:%M:%S") -> str | None:
    return None if seconds is None else time.strftime(form, time.localtime(seconds))


def _excerpt(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value[:_SHOWN_CHARS]
    return printable(value if isinstance(value, str) else encode_row(value).decode(), _SHOWN_CHARS)
