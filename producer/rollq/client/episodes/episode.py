"""An episode as its agent and its trainer see it."""

import asyncio
import contextlib
import numbers
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from rollq.client.episodes.branches import Branch, branches_of
from rollq.client.episodes.calls import answer, over
from rollq.client.episodes.ledger import Ledger
from rollq.client.episodes.replies import reply_in
from rollq_schemas.codec.jobs import check_name, encode_job
from rollq_schemas.episodes import Entry, EpisodeSettings
from rollq_schemas.errors import InvalidJob, RollqError, UnknownJob
from rollq_schemas.jobs import Job, Sampling, new_id
from rollq_schemas.limits import MAX_EPISODE_ID_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.results import Failure, Result
from rollq_schemas.text import printable

T = TypeVar("T")

# Rewards are collated as float32.
_LARGEST_REWARD: Any = 3e38


class _Link(NamedTuple):
    queue: Queue
    ledger: Ledger
    loop: asyncio.AbstractEventLoop
    base_url: Callable[[], str] | None


class Episode:
    """The model calls of one attempt at one task, with a reward. `collate` takes it."""

    def __init__(self, queue: Queue, ledger: Ledger, task: Any = None, base_url: Callable[[], str] | None = None):
        self.id, self.task = ledger.id, task
        self.status = "open"
        """`open`, `done` or `failed`."""
        self.reward: float | None = None
        """It is None unless the episode is done. Set it to train on one that has failed."""
        self.error: Failure | None = None
        self._link: _Link | None = _Link(queue, ledger, asyncio.get_running_loop(), base_url)
        self._is_stopped = False
        self._entries: list[Entry] = []
        self._stored: dict[str, Result] = {}
        self._branches: list[Branch] | None = []

    def __repr__(self) -> str:
        ending = f"error={self.error!r}" if self.error else f"reward={self.reward}"
        return f"Episode({self.id!r}, {self.status}, {len(self._entries)} turns, {ending})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process holds the data, and can make no calls."""
        return vars(self) | {"_link": None, "_branches": None}

    @property
    def branches(self) -> list[Branch]:
        """Each is one training row."""
        if self._branches is None:
            self._branches = branches_of(self._entries, self._stored)
        return self._branches

    @property
    def turns(self) -> list[Result]:
        """The answered calls, oldest first."""
        by_job = {turn.id: turn for branch in self.branches for turn in branch.turns}
        return [by_job[entry.job] for entry in self._entries]

    @property
    def base_url(self) -> str:
        """What an OpenAI client, in any process, needs for its calls to be this episode's. Any API key will do."""
        if self._link is None or self._link.base_url is None:
            raise RollqError(f"only a stream knows its gateway; use http://GATEWAY/episodes/{printable(self.id)}/v1")
        return self._link.base_url()

    async def chat(self, messages: Iterable[Any], **fields: Any) -> dict[str, Any]:
        """The assistant's next message, to append to `messages`. `fields` are those of a chat completion."""
        if fields.get("stream"):
            raise InvalidJob("chat returns the whole message; to stream, use an SDK at the episode's base_url")
        if isinstance(messages, str | dict):
            raise InvalidJob('chat takes a list of messages, such as [{"role": "user", "content": "..."}]')
        return await self._on_its_loop(self._chat(fields | {"messages": list(messages)}))

    async def finish(self, reward: float) -> None:
        """End it. A stream does this itself, with what `solve` returns."""
        await self._on_its_loop(self._finish(as_reward(reward)))

    async def _chat(self, body: dict[str, Any]) -> dict[str, Any]:
        queue, ledger, *_ = self._linked()
        if self._is_stopped or not await ledger.refresh(queue):
            await queue.control.read_checked()
            raise over(ledger.id)
        (message,), _ = reply_in(await answer(queue, ledger, "/v1/chat/completions", body))
        await self._load()
        return {name: value for name, value in message.items() if value or name == "content"}

    async def _finish(self, reward: float) -> None:
        queue, ledger, *_ = self._linked()
        await finish(queue, ledger, reward)
        await self._load()
        if not ledger.settings.task:
            await queue.episodes.unpin(self.id)

    async def _load(self) -> None:
        """Take on what the ledger says."""
        queue, ledger, *_ = self._linked()
        # A call that runs beside this one may add a turn meanwhile, which an older view must not overwrite.
        while any(entry.job not in ledger.results for entry in ledger.turns):
            await ledger.fetch_results(queue, ledger.turns)
        state, entries = ledger.state, ledger.turns
        self._entries, self._stored, self._branches = entries, ledger.results, None
        self.status, self.reward = state.state, state.reward
        self.error = state.failure if state.state == "failed" else None

    def _linked(self) -> _Link:
        if self._link is None:
            raise RollqError("this is a copy of an episode; get one that can make calls from client.episode(id)")
        return self._link

    async def _on_its_loop(self, work: Coroutine[Any, Any, T]) -> T:
        # An agent on a thread, or the user of a `SyncClient`, has an event loop of its own.
        if self._link is None or self._link.loop is asyncio.get_running_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._link.loop))


def as_reward(value: Any) -> float:
    number = value
    # numpy's and torch's scalars give their number in this way.
    with contextlib.suppress(Exception):
        number = value.item()
    if not isinstance(number, numbers.Real) or not abs(number) < _LARGEST_REWARD:
        raise ValueError(f"a reward must be a finite number, not {printable(repr(value), 80)}")
    return float(number)


async def finish(queue: Queue, ledger: Ledger, reward: float) -> None:
    """It is safe to repeat."""
    await queue.episodes.end(ledger.id, reward, in_run=ledger.state.run)
    await queue.episodes.cancel_calls(ledger.id)
    if not await ledger.refresh(queue) or ledger.state.reward not in (None, reward):
        raise over(ledger.id)


def check_episode_id(id: str) -> None:
    check_name("an episode's id", id)
    if len(id.encode()) > MAX_EPISODE_ID_BYTES:
        raise ValueError(f"an episode's id is longer than {MAX_EPISODE_ID_BYTES} bytes; shorten or hash it")


def checked_settings(settings: EpisodeSettings) -> EpisodeSettings:
    job = Job(id="-", prompt=[0], sampling=settings.sampling, **settings.job_fields)
    try:
        checked = encode_job(job).job.sampling
    except InvalidJob as error:
        raise InvalidJob(f"an episode's settings: {str(error).partition(': ')[2]}") from None
    if checked.logprobs or checked.prompt_logprobs is not None or checked.detokenize is False:
        raise InvalidJob("an episode takes no logprobs, prompt_logprobs or detokenize=False in its Sampling")
    return replace(settings, sampling=checked)


async def get_episode(queue: Queue, id: str | None, sampling: Sampling | None) -> Episode:
    ledger = Ledger(new_id() if id is None else id, keeps_results=True)
    check_name("an episode's id", ledger.id)
    wanted = checked_settings(EpisodeSettings(sampling=sampling or Sampling(), has_trainer=True, is_secret=id is None))
    if id is None or sampling is not None:
        check_episode_id(ledger.id)
        await queue.episodes.open(ledger.id, wanted)
    if not await ledger.refresh(queue):
        raise UnknownJob(
            f"the queue {queue.name!r} has no episode {ledger.id!r}: it has made no call, was acknowledged, or is "
            "past the retention; to begin one under this id, give `sampling`",
            [ledger.id],
        )
    if sampling is not None and (ledger.settings.sampling != wanted.sampling or ledger.settings.is_session):
        raise InvalidJob(f"episode {ledger.id!r} has begun with other sampling settings; use a new id")
    episode = Episode(queue, ledger)
    await episode._load()
    # A stream lets go of its own episodes.
    if episode.status != "open" and not ledger.settings.task:
        await queue.episodes.unpin(ledger.id)
    return episode
