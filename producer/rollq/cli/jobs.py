"""The commands that look at jobs and episodes, and that end, restart or forget jobs."""

import heapq
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec.structs import asdict
from rich.filesize import decimal
from typer import Argument, Option

from rollq.bulk.rows import as_row, encode_row
from rollq.cli.archives import InArchive, Steps, list_archived, show_archived
from rollq.cli.command import Address, Line, Report, duration, note, plain, spoken, table
from rollq.cli.progress import show_progress
from rollq.client.controls import checked_name
from rollq.episodes.episode import Episode
from rollq.episodes.log import EpisodeLog
from rollq.episodes.messages import labelled_parts, reply_in
from rollq.report.transcripts import FACTS
from rollq_schemas.errors import UnknownJob
from rollq_schemas.queue import Queue
from rollq_schemas.results import TERMINAL_STATES, Result
from rollq_schemas.status import EpisodeStatus, JobStatus
from rollq_schemas.text import counted, listing, printable

# With these limits a job, or one message of an episode, fits on a screen. `--json` has everything.
_EXCERPT_CHARS, _SHOWN_ROLLOUTS, _MESSAGE_CHARS = 400, 8, 1500

State = Literal["queued", "running", "done", "failed", "cancelled", "expired"]
Tag = Annotated[str | None, Option("--tag", metavar="TAG", help="The jobs with this tag.")]
InState = Annotated[
    State | None, Option("--state", metavar="STATE", help="queued, running, done, failed, cancelled or expired.")
]
Idle = Annotated[
    float | None, Option(min=0, metavar="SECONDS", help="The episodes that have gained no turn for this long.")
]
OnJobs = Callable[[Queue, list[str]], Awaitable[int]]
"""It returns how many of a page of jobs it has changed."""
OnEpisodes = Callable[[Queue, list[str]], Awaitable[tuple[int, int]]]
"""It returns how many of a page of episodes it has changed, and how many jobs with them."""


def jobs(
    at: Address,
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
    where: InArchive,
    steps: Steps = None,
) -> Report:
    """List jobs, or an archive's jobs and episodes."""
    if archive := where.open(at):
        if tag is not None or state in ("queued", "running"):
            raise ValueError("an archive holds only what has ended, and no tags; choose with --steps or --version")
        return list_archived(archive, steps, state, version, session, limit)
    if steps is not None:
        raise ValueError("only an archive knows the steps; name it with --archive")
    with show_progress("listing"):
        found = at.on_client(
            lambda c: c.jobs(state=state, tag=tag, session=session, version=version, limit=limit + 1), only_looks=True
        )

    def lines() -> Iterator[Line]:
        if found:
            headers = ("ID", "STATE", "SUBMITTED", "TOKENS", "VERSION", "ERROR")
            yield table(headers, map(_listed, found[:limit]), numbers=("TOKENS", "VERSION"))
        else:
            note(f"the queue {at.queue!r} has no such jobs")

    more = f"these are {limit:,} of more; raise --limit, or choose with --state, --tag, --version or --session"
    return Report(list(map(_fields, found[:limit])), lines(), footnote=more if len(found) > limit else None)


def _listed(job: JobStatus) -> tuple[object, ...]:
    return job.id, job.state, _time(job.submitted_at, "%H:%M:%S"), f"{job.tokens:,}", job.version, job.error_code


def episodes(
    at: Address,
    state: Annotated[
        Literal["open", "done", "failed"] | None, Option("--state", metavar="STATE", help="open, done or failed.")
    ] = None,
    idle: Idle = None,
    limit: Annotated[int, Option(min=1, metavar="N", help="Show this many of the largest.")] = 50,
) -> Report:
    """List episodes, with the memory that each holds."""

    async def largest(queue: Queue) -> tuple[list[EpisodeStatus], int]:
        kept, total = dict[str, EpisodeStatus](), 0
        async for page in queue.episodes.find():
            page = [one for one in page if state in (None, one.state) and _is_idle(one, idle) and one.id not in kept]
            ranked = heapq.nlargest(limit, [*kept.values(), *page], key=lambda one: (one.is_kept, one.bytes, one.id))
            kept, total = {one.id: one for one in ranked}, total + len(page)
        return list(kept.values()), total

    with show_progress("listing"):
        found, total = at.on_queue(largest, only_looks=True)

    def lines() -> Iterator[Line]:
        if found:
            headers = ("ID", "STATE", "TURNS", "TOKENS", "HOLDS", "IDLE", "REWARD", "ERROR")
            yield table(headers, map(_episode_row, found), numbers=headers[2:7])
        else:
            note(f"the queue {at.queue!r} has no such episodes")

    more = f"these are {limit:,} of {total:,}; raise --limit, or choose with --state or --idle"
    return Report(found, lines(), footnote=more if total > limit else None)


def _episode_row(one: EpisodeStatus) -> tuple[object, ...]:
    holds, idle = decimal(one.bytes) if one.is_kept else None, one.idle_seconds
    figures = f"{one.turns:,}", f"{one.tokens:,}", holds, None if idle is None else duration(idle)
    return one.id, one.state, *figures, None if one.reward is None else f"{one.reward:g}", one.error_code


def _is_idle(episode: EpisodeStatus, seconds: float | None) -> bool:
    return seconds is None or episode.idle_seconds is None or episode.idle_seconds >= seconds


@dataclass
class Choice(Address):
    """The options that say which jobs to change."""

    ids: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="As `rollq jobs` or `rollq episodes` shows them.")
    ] = None
    tag: Tag = None
    state: InState = None
    every: Annotated[bool, Option("--all", help="Everything in the queue.")] = False

    def change(
        self, verb: str, rule: str, act: OnJobs, on_episodes: OnEpisodes | None = None, idle: float | None = None
    ) -> Report:
        """`rule` says why some may be passed over. With `idle`, only episodes are chosen."""
        is_filtered = self.tag is not None or self.state is not None
        if [bool(self.ids), is_filtered, self.every, idle is not None].count(True) != 1:
            more = ", or episodes with --idle" if on_episodes else ""
            raise ValueError(f"say which jobs: by their ids, by --tag and --state, or with --all{more}")

        async def work(queue: Queue) -> tuple[int, int]:
            ids, episodes, jobs = self.ids and [checked_name("an id", id) for id in dict.fromkeys(self.ids)], 0, 0
            named = {one.id for one in await queue.episodes.statuses(ids)} if ids and on_episodes else set()
            known = {job.id for job in await _known(queue, ids, named)} if ids else None
            if on_episodes and not is_filtered:
                async for found in queue.episodes.find(named - known if known is not None else None):
                    changed = await on_episodes(queue, [one.id for one in found if _is_idle(one, idle)])
                    episodes, jobs = episodes + changed[0], jobs + changed[1]
                    progress.advance(changed[1])
            async for page in queue.jobs.scan([] if idle is not None else None if known is None else [*known]):
                if is_filtered:
                    page = [job.id for job in await anext(queue.jobs.find(page, self.state, self.tag))]
                jobs += await act(queue, page)
                progress.advance(len(page))
            return episodes, jobs

        with show_progress("jobs") as progress:
            episodes, jobs = self.on_queue(work)
        why = f"; {rule}" if episodes + jobs < max(len(set(self.ids or ())), 1) else ""
        both = [counted(episodes, "episode")] * bool(episodes) + [counted(jobs, "job")] * bool(jobs or not episodes)
        return Report(
            {verb: jobs} | ({"episodes": episodes} if episodes else {}), [f"{' and '.join(both)} {verb}{why}"]
        )


def cancel(choice: Choice, idle: Idle = None) -> Report:
    """End jobs that are queued or running, and open episodes."""

    async def act(queue: Queue, ids: list[str]) -> int:
        return len(
            await queue.jobs.cancel(j.id for j in await queue.jobs.statuses(ids) if j.state not in TERMINAL_STATES)
        )

    async def on_episodes(queue: Queue, ids: list[str]) -> tuple[int, int]:
        return len(await queue.episodes.cancel(ids)), 0

    return choice.change("cancelled", "only queued and running ones can be, and open episodes", act, on_episodes, idle)


def retry(choice: Choice) -> Report:
    """Run failed, cancelled or expired jobs again."""

    async def act(queue: Queue, ids: list[str]) -> int:
        return len(await queue.jobs.retry(ids))

    return choice.change(
        "retried",
        "only failed, cancelled and expired ones can be, but no refused Batch line and no job of an ended pin",
        act,
    )


def purge(choice: Choice, idle: Idle = None) -> Report:
    """Forget ended jobs and results, read or not, and episodes that have no call under way."""
    rule = "only ended ones can be, and episodes that have no call under way"
    return choice.change("purged", rule, lambda q, ids: q.jobs.purge(ids), lambda q, ids: q.episodes.purge(ids), idle)


def show(
    id: Annotated[str, Argument(metavar="ID", help="A job, an episode or a session of the gateway's.")],
    at: Address,
    where: InArchive,
) -> Report:
    """Show a job's prompt and how it ended, or an episode's transcript."""
    if archive := where.open(at):
        return show_archived(archive, id)

    async def look(queue: Queue) -> Report:
        log = EpisodeLog(checked_name("an id", id))
        if not await queue.jobs.statuses([id]) and await log.refresh(queue, with_notes=True):
            return await _transcript(queue, log)
        (status,) = await _known(queue, [id])
        job, result, row = await queue.jobs.load(id), await queue.results.peek(id), None
        prompt = job.prompt if job else None
        if result is not None:
            (result,) = await queue.conversations.with_whole_prompts([result])
            row = as_row(result, id) | {"sampling": result.sampling, "constrained": result.constrained}
            # Redis drops a job's prompt once its result holds the token ids.
            prompt = result.prompt_ids if prompt is None else prompt
        text = table(("", ""), _job_rows(status, prompt, result))
        return Report(_fields(status) | {"prompt": prompt, "result": row}, [text])

    return at.on_queue(look, only_looks=True)


def _job_rows(job: JobStatus, prompt: object, result: Result | None) -> Iterator[tuple[str, object]]:
    for name, value in asdict(job).items():
        if value is not None:
            yield name.removesuffix("_at"), _time(value) if name.endswith("_at") else value
    if result and result.error and job.state == "done":
        yield "result", f"{result.error.code}: {result.error.message}"
    if result and result.response and result.sampling:
        yield "sampled with", _excerpt(result.sampling) + (" and a grammar" if result.constrained else "")
    yield "prompt", None if prompt is None else _excerpt(prompt)
    rollouts = result.rollouts if result else []
    for index, rollout in enumerate(rollouts[:_SHOWN_ROLLOUTS]):
        output = _excerpt(rollout.token_ids if rollout.text is None else rollout.text)
        yield f"rollout {index}", f"({counted(rollout.token_count, 'token')}, {rollout.finish_reason}) {output}"
    if len(rollouts) > _SHOWN_ROLLOUTS:
        yield "", f"and {len(rollouts) - _SHOWN_ROLLOUTS:,} more; --json has all"


async def _transcript(queue: Queue, log: EpisodeLog) -> Report:
    await (episode := Episode(queue, log))._load()
    messages = await episode._messages()
    turns = {
        turn.id: _turn(number, turn, messages[turn.id]) | {"reward": log.notes.turn_rewards.get(turn.id)}
        for number, turn in enumerate(episode.turns, 1)
    }
    trained = {entry.job for entry in episode._trained}
    side_calls = [turn for id, turn in turns.items() if id not in trained]
    branches = [{"reason": one.reason, "turns": [turns[turn.id] for turn in one.turns]} for one in episode.branches]

    def lines() -> Iterator[Line]:
        reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
        sizes = f"{counted(len(turns), 'turn')} in {len(branches):,} branch{'' if len(branches) == 1 else 'es'}"
        yield plain(f"episode {episode.id}: {episode.status}, {reward}, {sizes}", "bold")
        if episode.error:
            yield plain(f"cause: {episode.error.code}: {episode.error.message}", "red")
        for call in log.notes.calls:
            why = f"{call.failure.code}: {call.failure.message}" if call.failure else "it has had no answer"
            yield plain(f"a call to {call.model or 'a model'}: {why}", "red")
        yield from [f"truncated: {episode.truncated}"] if episode.truncated else []
        yield from (f"logged {name}: {_excerpt(value)}" for name, value in episode.info.items())
        for number, branch in enumerate(episode.branches, 1):
            yield from ("", plain(f"branch {number}" + (f": {branch.reason}" if branch.reason else ""), "bold"))
            yield from spoken((part for turn in branch.turns for part in _parts(turns[turn.id])), _MESSAGE_CHARS)
        for turn in side_calls:
            yield from ("", plain(f"a side call to {turn['model']}", "bold"))
            yield from spoken(_parts(turn), _MESSAGE_CHARS)

    fields = {name: getattr(episode, name) for name in ("id", "status", "reward", "error", "truncated", "info")}
    return Report(fields | {"run": log.state.run, "branches": branches, "side_calls": side_calls}, lines())


def _turn(number: int, result: Result, messages: list[Any]) -> dict[str, Any]:
    assert result.response is not None
    (rollout,) = result.rollouts
    return {
        "number": number,
        "job": result.id,
        "model": result.meta and result.meta["model"],
        "messages": messages,
        "reply": reply_in(result.response)[0],
        "tokens": rollout.token_count,
        "finish_reason": rollout.finish_reason,
        "versions": list(dict.fromkeys(span.version for span in rollout.versions)),
    } | {name: getattr(result, name) for name in ("adapter", "adapter_version", "sampling", "constrained")}


def _parts(turn: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from (part for message in turn["messages"] for part in labelled_parts([message]))
    versions = f"version {' and '.join(map(str, turn['versions']))}"
    versions += f" with {turn['adapter']} {turn['adapter_version']}" if turn["adapter"] else ""
    facts = [f"turn {turn['number']}", versions, counted(turn["tokens"], "token"), turn["finish_reason"]]
    facts += [] if turn["reward"] is None else [f"reward {turn['reward']:g}"]
    yield FACTS, ", ".join(facts + ["by a grammar"] * turn["constrained"])
    yield from labelled_parts(turn["reply"])


async def _known(queue: Queue, ids: list[str], episodes: Iterable[str] = ()) -> list[JobStatus]:
    found = await queue.jobs.statuses(checked_name("an id", id) for id in dict.fromkeys(ids))
    if unknown := sorted(set(ids) - {job.id for job in found} - set(episodes)):
        remedy = "see `rollq jobs` or `rollq episodes` (a file's jobs are TAG:ID, and an episode's are EPISODE:TURN)"
        remedy += ", or look in a stream's archive with `rollq show ID --archive ARCHIVE`"
        raise UnknownJob(f"the queue {queue.name!r} has no job {listing(unknown)}; {remedy}")
    return found


def _fields(job: JobStatus) -> dict[str, Any]:
    return asdict(job) | {"settings": msgspec.json.decode(job.settings)}


def _time(seconds: float | None, form: str = "%Y-%m-%d %H:%M:%S") -> str | None:
    return None if seconds is None else time.strftime(form, time.localtime(seconds))


def _excerpt(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value[:_EXCERPT_CHARS]
    return printable(value if isinstance(value, str) else encode_row(value).decode(), _EXCERPT_CHARS)
