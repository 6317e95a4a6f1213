"""An episode as its agent and its trainer see it: a snapshot of its log, and the calls that change it."""

import asyncio
import contextlib
import json
import math
import numbers
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from decimal import Decimal
from typing import Any, TypeVar

from msgspec.structs import replace

from rollq.episodes.calls import Call, episode_over, model_of
from rollq.episodes.log import EpisodeLog
from rollq.episodes.messages import added_messages, as_sent, reply_in
from rollq.episodes.outcome import delivered_turns, end, is_policys, judge, policy_of
from rollq.episodes.rows import Branch, branches_of
from rollq_schemas.codec.jobs import check_name, encode_job, plain
from rollq_schemas.episodes import EpisodeSettings, LogEntry, checksum
from rollq_schemas.errors import CorruptRecord, InvalidJob, RollqError, UnknownJob
from rollq_schemas.jobs import Job, Sampling, new_id
from rollq_schemas.limits import MAX_EPISODE_ID_BYTES
from rollq_schemas.queue import Queue
from rollq_schemas.queue.episodes import Run
from rollq_schemas.results import Failure, Result
from rollq_schemas.runtime.tasks import in_background, on_loop
from rollq_schemas.text import describe, printable

T = TypeVar("T")

# Rewards are collated as float32, and so are their differences from a group's mean.
_LARGEST_REWARD = 1e38
# Redis serves nobody else while a script stores it.
_MOST_LOGGED_BYTES = 1024 * 1024


class Episode:
    """The model calls of one attempt at one task, with a reward. `collate` takes it."""

    def __init__(self, queue: Queue, log: EpisodeLog, task: Any = None, base_url: Callable[[], str] | None = None):
        self.id, self.task = log.id, task
        self.status = "open"
        """`open`, `done` or `failed`."""
        self.reward: float | None = None
        """It is None unless the episode is done. Set it to train on one that has failed."""
        self.error: Failure | None = None
        self.truncated: str | None = None
        """The limit that the policy ran into: `context_length`, `max_turns` or `max_tokens`."""
        self.info: dict[str, Any] = dict(log.notes.info)
        """What `log` has recorded."""
        self._queue, self._log, self._base_url = queue, log, base_url
        self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        self._is_stopped = False
        self._entries: list[LogEntry] = []
        """The turns whose answers the agent got. Those in `_trained` are the policy's."""
        self._trained: list[LogEntry] = []
        self._stored: dict[str, Result] = {}
        self._turn_rewards: dict[str, float] = {}
        self._branches: list[Branch] | None = None
        self._whole: dict[str, Result] = {}

    def __repr__(self) -> str:
        outcome = f"error={self.error!r}" if self.error else f"reward={self.reward}"
        return f"Episode({self.id!r}, {self.status}, {len(self._entries)} turns, {outcome})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process holds the data, and can make no calls."""
        return vars(self) | dict.fromkeys(("_queue", "_log", "_base_url", "_loop", "_branches")) | {"_whole": {}}

    @property
    def branches(self) -> list[Branch]:
        """Each is one training row."""
        if self._branches is None:
            trained = {entry.job for entry in self._trained}
            found = branches_of(self._stored.values(), trained)
            self._whole = {turn.id: turn for branch in found for turn in branch.turns}
            self._branches = _explained([one for one in found if one.turns[0].id in trained], self._entries)
            scores = {one.job: (index, self._turn_rewards.get(one.job, 0)) for index, one in enumerate(self._entries)}
            for branch in self._branches:
                branch._scores = scores
        return self._branches

    @property
    def turns(self) -> list[Result]:
        """The answered calls, oldest first, with the side calls. Each has the `model` that it asked for in `meta`."""
        self.branches  # noqa: B018 (This puts the prompts together.)
        return [self._whole[entry.job] for entry in self._entries]

    @property
    def base_url(self) -> str:
        """What an SDK, in any process, needs for its calls to be this episode's. Any API key will do."""
        if self._base_url is None:
            raise RollqError(f"only a stream knows its gateway; use http://GATEWAY/episodes/{printable(self.id)}/v1")
        if self._is_stopped:
            raise episode_over(self.id)
        return self._base_url()

    async def chat(self, messages: Iterable[Any], **fields: Any) -> dict[str, Any]:
        """The assistant's next message, to append to `messages`. `fields` are those of a chat completion."""
        if fields.get("stream"):
            raise InvalidJob("chat returns the whole message; to stream, use an SDK at the episode's base_url")
        if isinstance(messages, str | dict):
            raise InvalidJob('chat takes a list of messages, such as [{"role": "user", "content": "..."}]')
        body = fields | {"messages": list(messages)}
        has_parts = any(isinstance(one, dict) and isinstance(one.get("content"), list) for one in body["messages"])
        return await self._on_its_loop(self._chat, await in_background(as_sent, body) if has_parts else as_sent(body))

    async def log(self, /, **values: Any) -> None:
        """Record values in `info`, the archive and the metrics. A name that is logged again gets the later value."""
        try:
            texts = {name: json.dumps(plain(value)) for name, value in values.items()}
            for name in texts:
                check_name("a name", name)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"log takes what JSON can hold, such as numbers and text: {describe(error)}") from None
        if sum(map(len, texts.values())) > _MOST_LOGGED_BYTES:
            raise ValueError("log takes at most 1 MiB at a time; keep only the end of a long output")
        await self._on_its_loop(self._log_texts, texts)

    async def reward_turn(self, reward: float) -> None:
        """Set the reward of the policy's latest turn. `collate` gives it as `turn_reward`, apart from the episode's."""
        await self._on_its_loop(self._reward_turn, as_reward(reward))

    async def finish(self, reward: float) -> None:
        """End it. A stream does this itself, with what `solve` returns."""
        await self._on_its_loop(self._finish, as_reward(reward))

    async def _chat(self, body: dict[str, Any]) -> dict[str, Any]:
        call = Call(self._queue, self._log, "/v1/chat/completions", model_of(body))
        if not await self._log.refresh(self._queue) or self._is_stopped:
            call.withdraw()
            # If Redis has lost the whole queue, this raises the error that says so.
            await self._queue.control.read_checked()
            raise episode_over(self.id)
        call.accept()
        (message,), _ = reply_in(await call.answer(body))
        await self._load()
        await call.delivered()
        return {name: value for name, value in message.items() if value or name == "content"}

    async def _log_texts(self, texts: dict[str, str]) -> None:
        async with self._writing() as at:
            outcome = await self._queue.episodes.log(at, texts)
        if outcome == "full":
            raise ValueError("an episode can log about 2,000 names; put a series of values in one list")

    async def _reward_turn(self, reward: float) -> None:
        async with self._writing() as at:
            await self._load()
            if turns := self._trained:
                await self._queue.episodes.reward_turn(at, turns[-1].job, reward)
        if not turns:
            raise RollqError("reward_turn is for the policy's latest turn, and it has had none yet")

    @contextlib.asynccontextmanager
    async def _writing(self) -> AsyncIterator[Run]:
        """An agent may hide the error of a write that fails, as it may that of a call."""
        at, mark = self._log.run, object()
        self._log.unnoted[mark] = None
        await self._log.refresh(self._queue)
        yield at
        exists = await self._log.refresh(self._queue, with_notes=True)
        self._log.unnoted.pop(mark, None)
        if not exists or self._log.run != at:
            raise episode_over(self.id)
        await self._load()

    async def _finish(self, reward: float) -> None:
        await finish_episode(self._queue, self._log, reward)
        await self._receive()

    async def _load(self) -> None:
        """Take a snapshot of the log, with the results of its turns."""
        log, turns = self._log, None
        # A parallel call may add a turn meanwhile.
        while turns != log.turns:
            turns = log.turns
            policy = await policy_of(self._queue, log)
            await log.fetch_results(self._queue, turns)
        self._entries = [entry for entry in delivered_turns(log) if entry.job in log.results]
        self._trained = [entry for entry in self._entries if is_policys(entry.model, policy)]
        self._stored = {entry.job: log.results[entry.job] for entry in log.with_earlier(self._entries)}
        state, self._branches = log.state, None
        self.status, self.reward, self.truncated = state.state, state.reward, state.truncated
        self.error = state.failure if state.state == "failed" else None
        self.info, self._turn_rewards = dict(log.notes.info), log.notes.turn_rewards

    async def _messages(self) -> dict[str, list[Any]]:
        """The messages that each turn added to its conversation, by job."""
        log, recorded = self._log, self._log.recorded
        added = [
            added_messages(log.queue_for(self._queue, e.model), e, recorded.get(e.after or "")) for e in self._entries
        ]
        return dict(zip((entry.job for entry in self._entries), await asyncio.gather(*added), strict=True))

    async def _receive(self) -> None:
        """Redis may drop an episode that its trainer has had. Only a stream sets `task`, and it frees its own."""
        await self._load()
        if self.status != "open" and not self._log.settings.task:
            await self._queue.episodes.release(self.id)

    async def _on_its_loop(self, work: Callable[[Any], Coroutine[Any, Any, T]], argument: Any) -> T:
        async def unless_stopped() -> T:
            if self._is_stopped:
                raise episode_over(self.id)
            return await work(argument)

        if self._loop is None:
            raise RollqError("this is a copy of an episode; get one that can make calls from client.episode(id)")
        # An agent on a thread, or the user of a `SyncClient`, has an event loop of its own.
        return await on_loop(self._loop, unless_stopped())


def _explained(branches: list[Branch], entries: list[LogEntry]) -> list[Branch]:
    """Check the branches against the log, and give each but the first its reason."""
    starts = {branch.turns[0].id: branch for branch in branches[1:]}
    ends = {branch.turns[-1].id: branch for branch in branches}
    by_job, by_messages = dict[str | None, int](), dict[tuple[str, str], int]()
    for number, entry in enumerate(entries, 1):
        if entry.job in ends and checksum(ends[entry.job].token_ids) != entry.checksum:
            raise CorruptRecord(f"the stored turns up to job {entry.job!r} are not those that the episode recorded")
        if branch := starts.get(entry.job):
            follows_a_row = branch._parent is not None and branch._parent.turns[-1].id in ends
            asked_before = by_messages.get((entry.messages, entry.preamble))
            branch.reason = _reason(branch.turns[0], entry, by_job.get(entry.after), asked_before, follows_a_row)
        by_job[entry.job] = by_messages[entry.messages, entry.preamble] = number
    return branches


def _reason(turn: Result, entry: LogEntry, base: int | None, asked_before: int | None, follows_a_row: bool) -> str:
    if asked_before is not None:
        return f"a retry: the agent sent the messages of turn {asked_before} again"
    if base is None or entry.begins:
        return "the agent began a new conversation, or changed the messages that it began with"
    if turn.join is not None and turn.join.rewritten is not None:
        if entry.reply_length and not entry.edit:
            return f"the agent left out a special token of turn {base}, such as its last"
        return f"the agent {entry.edit} of turn {base}" if entry.edit else f"after turn {base}, {turn.join.rewritten}"
    if not follows_a_row:
        return f"the agent went on from turn {base}, which is not the policy's"
    return f"the agent went back to turn {base}, and changed what follows it"


async def get_episode(queue: Queue, id: str | None, sampling: Sampling | None) -> Episode:
    log = EpisodeLog(new_id() if id is None else id)
    check_name("an episode's id", log.id)
    wanted = checked_settings(EpisodeSettings(sampling=sampling or Sampling(), has_trainer=True, is_secret=id is None))
    if id is None or sampling is not None:
        check_episode_id(log.id)
        await queue.episodes.open(log.id, replace(wanted, pin=queue.control.pin))
    if not await log.refresh(queue, with_notes=True):
        raise UnknownJob(
            f"the queue {queue.name!r} has no episode {log.id!r}: it has made no call, was acknowledged, or is "
            "past the retention; to begin one under this id, give `sampling`",
            [log.id],
        )
    if sampling is not None and (log.settings.sampling != wanted.sampling or log.settings.is_session):
        raise InvalidJob(f"episode {log.id!r} has begun with other sampling settings; use a new id")
    if queue.control.pin not in ("", log.settings.pin):
        raise InvalidJob(f"episode {log.id!r} has begun outside this pin; use a new id")
    episode = Episode(queue, log)
    await episode._receive()
    return episode


async def finish_episode(queue: Queue, log: EpisodeLog, reward: float) -> None:
    """It is safe to repeat."""
    if log.state.state == "open":
        at = log.run
        await end(queue, log, at, (await judge(queue, log, reward))[0])
    if not await log.refresh(queue, with_notes=True) or log.state.reward not in (None, reward):
        raise episode_over(log.id)


def as_reward(value: Any) -> float:
    """Every way to give a reward passes this check."""
    number = float(value) if isinstance(value, Decimal) else value
    # numpy's and torch's scalars give their number in this way.
    with contextlib.suppress(Exception):
        number = value.item()
    size: Any = abs(number) if isinstance(number, numbers.Real) else math.nan
    if not size < math.inf:
        raise ValueError(f"a reward must be a finite number, not {printable(repr(value), 80)}")
    if size > _LARGEST_REWARD:
        raise ValueError(f"the reward {printable(repr(value), 80)} is too large for float32; keep its size below 1e38")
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
    if checked.prompt_logprobs is not None or checked.detokenize is False:
        raise InvalidJob("an episode takes no prompt_logprobs or detokenize=False in its Sampling")
    return replace(settings, sampling=checked)
