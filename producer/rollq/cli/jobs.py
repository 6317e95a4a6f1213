"""The commands that look at jobs and end, restart or forget them."""

import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec.structs import asdict
from typer import Argument, Option

from rollq.bulk.rows import as_row, encode_row
from rollq.cli.connecting import Address, Json
from rollq.cli.progress import Progress
from rollq.cli.terminal import note, out, print_json, say, table
from rollq.cli.transcript import Transcript, print_transcript, read_transcript
from rollq.client.controls import checked_name
from rollq_schemas.errors import UnknownJob
from rollq_schemas.queue import Queue
from rollq_schemas.results import ENDINGS, Result
from rollq_schemas.status import JobStatus
from rollq_schemas.text import counted, listing, printable

_SHOWN_CHARS = 400
_SHOWN_ROLLOUTS = 8
_UNFOLDED_WIDTH = 1000


State = Literal["queued", "running", "done", "failed", "cancelled", "expired"]
Ids = Annotated[list[str] | None, Argument(metavar="[ID]...", help="As `rollq jobs` shows them.")]
Tag = Annotated[str | None, Option("--tag", metavar="TAG", help="The jobs with this tag.")]
InState = Annotated[
    State | None, Option("--state", metavar="STATE", help="queued, running, done, failed, cancelled or expired.")
]
All = Annotated[bool, Option("--all", help="Every job of the queue.")]


def jobs(
    state: InState = None,
    tag: Tag = None,
    version: Annotated[
        int | None, Option(min=0, metavar="N", help="The ended jobs that have a token from these weights.")
    ] = None,
    session: Annotated[
        str | None, Option("--session", "--episode", metavar="ID", help="The jobs of this session or episode.")
    ] = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Stop at this many.")] = 50,
    *,
    at: Address,
    as_json: Json = False,
) -> None:
    """List jobs."""
    with Progress("listing"):
        found = at.on_client(
            lambda c: c.jobs(state=state, tag=tag, session=session, version=version, limit=limit + 1), only_looks=True
        )
    shown = found[:limit]
    if as_json:
        print_json([_fields(job) for job in shown])
    elif shown:
        if not out.is_terminal:
            # Scripts take ids from these lines, so none may be folded.
            out.width = _UNFOLDED_WIDTH
        rows = (
            (j.id, j.state, _time(j.submitted_at, "%H:%M:%S"), f"{j.tokens:,}", j.version, j.error_code) for j in shown
        )
        out.print(table(("ID", "STATE", "SUBMITTED", "TOKENS", "VERSION", "ERROR"), rows, ("TOKENS", "VERSION")))
    else:
        note(f"the queue {at.queue!r} has no such jobs")
    if len(found) > limit:
        note(f"these are {limit:,} of more; raise --limit, or choose with --state, --tag, --version or --session")


def show(
    id: Annotated[str, Argument(metavar="ID", help="A job, an episode or a session of the gateway's.")],
    *,
    at: Address,
    as_json: Json = False,
) -> None:
    """Show a job's prompt and how it ended, or an episode's transcript."""

    async def look(queue: Queue) -> Transcript | tuple[JobStatus, Any, Result | None]:
        checked_name("an id", id)
        if not await queue.jobs.statuses([id]) and (transcript := await read_transcript(queue, id)):
            return transcript
        (status,) = await _known(queue, [id])
        job, result = await queue.jobs.load(id), await queue.results.peek(id)
        if result is not None:
            (result,) = await queue.conversations.with_whole_prompts([result])
        # Redis drops a job's prompt once its result holds the token ids.
        prompt = job.prompt if job else None
        return status, result.prompt_ids if prompt is None and result else prompt, result

    if isinstance(found := at.on_queue(look, only_looks=True), Transcript):
        print_transcript(found, as_json=as_json)
        return
    job, prompt, result = found
    if as_json:
        row = as_row(result, id) | {"sampling": result.sampling, "constrained": result.constrained} if result else None
        print_json(_fields(job) | {"prompt": prompt, "result": row})
        return
    rows: list[tuple[str, object]] = [
        (name.removesuffix("_at"), _time(value) if name.endswith("_at") else value)
        for name, value in asdict(job).items()
        if value is not None
    ]
    if result and result.error and job.state == "done":
        rows.append(("result", f"{result.error.code}: {result.error.message}"))
    if result and result.response and result.sampling:
        rows.append(("sampled with", _excerpt(result.sampling) + (" and a grammar" if result.constrained else "")))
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


def _bulk(help: str, verb: str, rule: str, act: Callable[[Queue, list[str]], Awaitable[int]]) -> Callable[..., None]:
    def command(
        at: Address, ids: Ids = None, tag: Tag = None, state: InState = None, every: All = False, as_json: Json = False
    ) -> None:
        if [bool(ids), tag is not None or state is not None, every].count(True) != 1:
            raise ValueError("say which jobs: by their ids, by --tag and --state, or with --all")

        async def work(queue: Queue) -> int:
            count = 0
            async for page in queue.jobs.scan([job.id for job in await _known(queue, ids)] if ids else None):
                if tag is not None or state is not None:
                    page = [job.id for job in await anext(queue.jobs.find(page, state, tag))]
                count += await act(queue, page)
                progress.advance(len(page))
            return count

        with Progress("jobs") as progress:
            count = at.on_queue(work)
        if as_json:
            print_json({verb: count})
        else:
            say(f"{counted(count, 'job')} {verb}" + (f"; {rule}" if count < max(len(set(ids or ())), 1) else ""))

    command.__doc__ = help
    return command


async def _cancel(queue: Queue, ids: list[str]) -> int:
    return len(await queue.jobs.cancel(job.id for job in await queue.jobs.statuses(ids) if job.state not in ENDINGS))


async def _retry(queue: Queue, ids: list[str]) -> int:
    return len(await queue.jobs.retry(ids))


cancel = _bulk("End jobs that are queued or running.", "cancelled", "only queued and running ones can be", _cancel)
retry = _bulk(
    "Run failed, cancelled or expired jobs again.",
    "retried",
    "only failed, cancelled and expired ones can be, and no refused Batch line",
    _retry,
)
purge = _bulk(
    "Forget ended jobs and results, read or not.", "purged", "only ended ones can be", lambda q, ids: q.jobs.purge(ids)
)


async def _known(queue: Queue, ids: list[str]) -> list[JobStatus]:
    found = await queue.jobs.statuses(checked_name("an id", id) for id in dict.fromkeys(ids))
    if unknown := sorted(set(ids) - {job.id for job in found}):
        raise UnknownJob(
            f"the queue {queue.name!r} has no job {listing(unknown)}; see `rollq jobs` (a file's jobs are TAG:ID, "
            "and an episode's are EPISODE:TURN)"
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
