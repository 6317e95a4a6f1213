"""An episode as its agent and its trainer see it: a snapshot of its log, and the calls that change it."""

import asyncio
import contextlib
import numbers
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from rollq.episodes.calls import Call, episode_over
from rollq.episodes.log import EpisodeLog
from rollq.episodes.messages import reply_in
from rollq.episodes.rows import Branch, branches_of
from rollq_schemas.codec.jobs import check_name, encode_job
from rollq_schemas.episodes import EpisodeSettings, LogEntry, checksum
from rollq_schemas.errors import CorruptRecord, InvalidJob, RollqError, UnknownJob
from rollq_schemas.jobs import Job, Sampling, new_id
from rollq_schemas.limits import MAX_EPISODE_ID_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure, Result
from rollq_schemas.text import printable

T = TypeVar("T")

# Rewards are collated as float32.
_LARGEST_REWARD: Any = 3e38


class Episode:
    """The model calls of one attempt at one task, with a reward. `collate` takes it."""

    def __init__(self, queue: Queue, log: EpisodeLog, task: Any = None, base_url: Callable[[], str] | None = None):
        self.id, self.task = log.id, task
        self.status = "open"
        """`open`, `done` or `failed`."""
        self.reward: float | None = None
        """It is None unless the episode is done. Set it to train on one that has failed."""
        self.error: Failure | None = None
        self._queue, self._log, self._base_url = queue, log, base_url
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        self._is_stopped = False
        self._entries: list[LogEntry] = []
        self._stored: dict[str, Result] = {}
        self._branches: list[Branch] | None = None

    def __repr__(self) -> str:
        outcome = f"error={self.error!r}" if self.error else f"reward={self.reward}"
        return f"Episode({self.id!r}, {self.status}, {len(self._entries)} turns, {outcome})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process holds the data, and can make no calls."""
        return vars(self) | dict.fromkeys(("_queue", "_log", "_base_url", "_loop", "_branches"))

    @property
    def branches(self) -> list[Branch]:
        """Each is one training row."""
        if self._branches is None:
            self._branches = _explained(branches_of(self._stored[entry.job] for entry in self._entries), self._entries)
        return self._branches

    @property
    def turns(self) -> list[Result]:
        """The answered calls, oldest first."""
        by_job = {turn.id: turn for branch in self.branches for turn in branch.turns}
        return [by_job[entry.job] for entry in self._entries]

    @property
    def base_url(self) -> str:
        """What an OpenAI client, in any process, needs for its calls to be this episode's. Any API key will do."""
        if self._base_url is None:
            raise RollqError(f"only a stream knows its gateway; use http://GATEWAY/episodes/{printable(self.id)}/v1")
        return self._base_url()

    async def chat(self, messages: Iterable[Any], **fields: Any) -> dict[str, Any]:
        """The assistant's next message, to append to `messages`. `fields` are those of a chat completion."""
        if fields.get("stream"):
            raise InvalidJob("chat returns the whole message; to stream, use an SDK at the episode's base_url")
        if isinstance(messages, str | dict):
            raise InvalidJob('chat takes a list of messages, such as [{"role": "user", "content": "..."}]')
        return await self._on_its_loop(self._chat, fields | {"messages": list(messages)})

    async def finish(self, reward: float) -> None:
        """End it. A stream does this itself, with what `solve` returns."""
        await self._on_its_loop(self._finish, as_reward(reward))

    async def _chat(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._is_stopped or not await self._log.refresh(self._queue):
            # If Redis has lost the whole queue, this raises the error that says so.
            await self._queue.control.read_checked()
            raise episode_over(self.id)
        (message,), _ = reply_in(await Call(self._queue, self._log, "/v1/chat/completions").answer(body))
        await self._load()
        return {name: value for name, value in message.items() if value or name == "content"}

    async def _finish(self, reward: float) -> None:
        await finish_episode(self._queue, self._log, reward)
        await self._receive()

    async def _load(self) -> None:
        """Take a snapshot of the log, with the results of its turns."""
        log = self._log
        # A parallel call may add a turn during the fetch.
        while any(entry.job not in log.results for entry in log.turns):
            await log.fetch_results(self._queue, log.turns)
        state, self._entries, self._stored, self._branches = log.state, log.turns, log.results, None
        self.status, self.reward = state.state, state.reward
        self.error = state.failure if state.state == "failed" else None

    async def _receive(self) -> None:
        """Redis may drop an episode that its trainer has had. Only a stream sets `task`, and it unpins its own."""
        await self._load()
        if self.status != "open" and not self._log.settings.task:
            await self._queue.episodes.unpin(self.id)

    async def _on_its_loop(self, work: Callable[[Any], Coroutine[Any, Any, T]], argument: Any) -> T:
        if self._loop is None:
            raise RollqError("this is a copy of an episode; get one that can make calls from client.episode(id)")
        if self._loop is asyncio.get_running_loop():
            return await work(argument)
        # An agent on a thread, or the user of a `SyncClient`, has an event loop of its own.
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(argument), self._loop))


def _explained(branches: list[Branch], entries: list[LogEntry]) -> list[Branch]:
    """Check the branches against the log, and give each but the first its reason."""
    starts = {branch.turns[0].id: branch for branch in branches[1:]}
    ends = {branch.turns[-1].id: branch for branch in branches}
    by_job, by_messages = dict[str | None, int](), dict[str, int]()
    for number, entry in enumerate(entries, 1):
        if entry.job in ends and checksum(ends[entry.job].token_ids) != entry.checksum:
            raise CorruptRecord(f"the stored turns up to job {entry.job!r} are not those that the episode recorded")
        if branch := starts.get(entry.job):
            branch.reason = _reason(branch.turns[0], entry, by_job.get(entry.after), by_messages.get(entry.messages))
        by_job[entry.job] = by_messages[entry.messages] = number
    return branches


def _reason(turn: Result, entry: LogEntry, base: int | None, asked_before: int | None) -> str:
    if asked_before is not None:
        return f"a retry: the agent sent the messages of turn {asked_before} again"
    if base is None:
        return "the agent began a new conversation, or changed the messages that it began with"
    if turn.join is None or turn.join.rewritten is None:
        return f"the agent went back to turn {base}, and changed what follows it"
    return f"the agent {entry.edit} of turn {base}" if entry.edit else f"after turn {base}, {turn.join.rewritten}"


async def get_episode(queue: Queue, id: str | None, sampling: Sampling | None) -> Episode:
    log = EpisodeLog(new_id() if id is None else id)
    check_name("an episode's id", log.id)
    wanted = checked_settings(EpisodeSettings(sampling=sampling or Sampling(), has_trainer=True, is_secret=id is None))
    if id is None or sampling is not None:
        check_episode_id(log.id)
        await queue.episodes.open(log.id, wanted)
    if not await log.refresh(queue):
        raise UnknownJob(
            f"the queue {queue.name!r} has no episode {log.id!r}: it has made no call, was acknowledged, or is "
            "past the retention; to begin one under this id, give `sampling`",
            [log.id],
        )
    if sampling is not None and (log.settings.sampling != wanted.sampling or log.settings.is_session):
        raise InvalidJob(f"episode {log.id!r} has begun with other sampling settings; use a new id")
    episode = Episode(queue, log)
    await episode._receive()
    return episode


async def finish_episode(queue: Queue, log: EpisodeLog, reward: float) -> None:
    """It is safe to repeat."""
    await queue.episodes.end(log.id, reward, in_run=log.state.run)
    await queue.episodes.cancel_calls(log.id)
    if not await log.refresh(queue) or log.state.reward not in (None, reward):
        raise episode_over(log.id)


def as_reward(value: Any) -> float:
    number = value
    # numpy's and torch's scalars give their number in this way.
    with contextlib.suppress(Exception):
        number = value.item()
    if not isinstance(number, numbers.Real) or not abs(number) < _LARGEST_REWARD:
        raise ValueError(f"a reward must be a finite number, not {printable(repr(value), 80)}")
    return float(number)


def check_episode_id(id: str) -> None:
    check_name("an episode's id", id)
    if len(id.encode()) > MAX_EPISODE_ID_BYTES:
        raise ValueError(f"an episode's id is longer than {MAX_EPISODE_ID_BYTES} bytes; shorten or hash it")


def checked_settings(settings: EpisodeSettings) -> EpisodeSettings:
    try:
        checked = encode_job(Job(id="turn", prompt=[0], sampling=settings.sampling, **settings.job_fields)).job.sampling
    except InvalidJob as error:
        # The user has made no job, so its label would only confuse.
        raise InvalidJob("an episode's settings: " + str(error).removeprefix("job 'turn': ")) from None
    if checked.logprobs or checked.prompt_logprobs is not None or checked.detokenize is False:
        raise InvalidJob("an episode takes no logprobs, prompt_logprobs or detokenize=False in its Sampling")
    return replace(settings, sampling=checked)
