"""An episode in Redis: its hash, its log, and its share of the queue's memory. conversations.py has its turns."""

import json
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Literal

import msgspec

from rollq_schemas.episodes import CallNote, Ending, EpisodeSettings, EpisodeState, LogEntry, Notes
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection, RedisFull, as_dict
from rollq_schemas.queue.control import as_json
from rollq_schemas.queue.jobs import Jobs
from rollq_schemas.queue.readers import Reader
from rollq_schemas.queue.scripts import Payloads, batches, run
from rollq_schemas.results import Failure
from rollq_schemas.status import EpisodeStatus

Addition = Literal["added", "taken", "over", "full", "max_turns", "max_tokens", "lost"]
Run = tuple[str, str, int]
"""An episode's id, its `born` and the number of a run. A write for a run that is over changes nothing."""

_CALL, _REFUSAL, _INFO, _TURN_REWARD = "call:", "call:refused:", "info:", "turn_reward:"

_LISTED = (b"state", b"turns", b"tokens", b"reward", b"error_code", b"active_at", b"pinned", b"settings")
CANCELLED = Failure("cancelled", "a client cancelled it")

_decode_entry = msgspec.json.Decoder(LogEntry).decode


class Episodes:
    def __init__(self, connection: Connection, jobs: Jobs) -> None:
        self._redis, self._keys, self._jobs = connection, connection.keys, jobs

    async def admit(self, id: str, guess: int | None, *, has_stream: bool, is_urgent: bool = False) -> bool:
        """Whether there is room for it to begin. admit_episode.lua explains the arguments.

        Before any worker has come, nothing says how large an episode may get, and there is no `guess`.
        """
        args = {"id": id, "guess": guess or sys.maxsize, "has_stream": has_stream, "is_urgent": is_urgent}
        if maxmemory := int((await self._redis.info()).get("maxmemory", 0)):
            args["ceiling"] = maxmemory // 2
        while True:
            try:
                return bool(await run(self._redis, "admit_episode", args, Payloads(past_the_limit=is_urgent)))
            except RedisFull:
                if not await self._jobs.sweep(starved=True):
                    return False

    async def open(
        self,
        id: str,
        settings: EpisodeSettings,
        *,
        again: bool = False,
        voids: bool = False,
        after: int = 0,
        reader: Reader | None = None,
    ) -> None:
        """One that exists keeps its settings. With `again` it is kept anew and, if it is open, begins a new run.

        With `voids`, the last run does not count, so its rewards and what it has logged go too. The new run's number is
        above `after`. An episode with a `reader` is forgotten when that one's lease lapses.
        """
        args = {"id": id, "settings": as_json(settings), "is_kept": not settings.is_session, "after": after}
        if reader is not None and reader.is_owner:
            args["reader"] = {"name": reader.name, "lease_ms": reader.lease_ms}
        await run(self._redis, "open_episode", args | {"again": again, "voids": voids, "token": new_id()[:12]})

    async def read(
        self, id: str, known: int, *, with_settings: bool
    ) -> tuple[EpisodeState, EpisodeSettings | None, list[LogEntry]] | None:
        """Its state, and the entries after the first `known`."""
        names = [*EpisodeState.__struct_fields__, *(["settings"] if with_settings else [])]
        # The state is read first, so an episode that has ended comes with all of its entries.
        commands = [("HMGET", self._keys("episode", id), *names), ("LRANGE", self._keys("turns", id), known, -1)]
        # A master that has just been replaced lacks the latest turns, and only its missing replica gives it away.
        values, entries = await self._redis.call_all(commands, is_durable=True)
        fields = {name: value.decode(errors="replace") for name, value in zip(names, values, strict=True) if value}
        if not fields:
            return None
        try:
            settings = msgspec.json.decode(fields["settings"], type=EpisodeSettings) if with_settings else None
            return msgspec.convert(fields, EpisodeState, strict=False), settings, list(map(_decode_entry, entries))
        except (msgspec.MsgspecError, KeyError) as error:
            raise CorruptRecord(f"the record of episode {id!r} is not valid: {error}") from error

    async def notes(self, id: str) -> Notes:
        fields = as_dict(*await self._redis.call_all([("HGETALL", self._keys("episode", id))], is_durable=True))

        def under(prefix: str) -> dict[str, str]:
            return {name.removeprefix(prefix): text for name, text in sorted(fields.items()) if name.startswith(prefix)}

        try:
            calls = [msgspec.json.decode(text, type=CallNote) for text in under(_CALL).values()]
            # What a run has logged goes with its turns, if a later run departs from them.
            logged = {name: json.loads(text) for name, text in under(_INFO).items()}
            info = {name: value for name, (run, value) in logged.items() if run >= int(fields.get("since", 1))}
            return Notes(calls, info, {job: float(text) for job, text in under(_TURN_REWARD).items()})
        except ValueError as error:
            raise CorruptRecord(f"the record of episode {id!r} is not valid: {error}") from error

    async def begin_call(self, at: Run, key: str, note: CallNote, known: int, mends: Iterable[str | None]) -> Addition:
        """It takes the place of any earlier try, and of the last refusals of the models that it `mends`."""
        fields = {_CALL + key: as_json(note)} | {_REFUSAL + (model or ""): None for model in mends}
        return await self._note(at, fields, job=note.job or False, known=known)

    async def end_call(self, at: Run, key: str, note: CallNote | None = None) -> Addition:
        """Without a note, its answer has been sent. One with no job is a refusal, which a later call may mend."""
        fields: dict[str, str | None] = {_CALL + key: None}
        if note is not None:
            fields[_CALL + key if note.job else _REFUSAL + (note.model or "")] = as_json(note)
        return await self._note(at, fields)

    async def log(self, at: Run, texts: dict[str, str]) -> Addition:
        """The values are JSON."""
        fields = {_INFO + name: f"[{at[2]},{text}]" for name, text in texts.items()}
        return await self._note(at, fields, is_trainers=True)

    async def reward_turn(self, at: Run, job: str, reward: float) -> Addition:
        return await self._note(at, {_TURN_REWARD + job: repr(reward)}, is_trainers=True)

    async def _note(self, at: Run, fields: Mapping[str, str | None], **conditions: object) -> Addition:
        args = _of_run(at) | {"fields": {name: text or False for name, text in fields.items()}}
        outcome: Addition = (await run(self._redis, "note", args | conditions)).decode()
        return outcome

    async def add(
        self, at: Run, known: int, entry: LogEntry, room: tuple[int, int | None], *, departs: bool, is_here: bool
    ) -> tuple[Addition, list[LogEntry]]:
        """The outcome, and the entries after the first `known`. Those have left `room` for turns and for tokens."""
        args = _of_run(at) | {"known": known, "entry": as_json(entry), "departs": departs, "token": new_id()[:12]}
        args |= {"turns": room[0], "tokens": False if room[1] is None else room[1], "is_here": is_here}
        outcome, *entries = await run(self._redis, "add_turn", args)
        return outcome.decode(), [_decode_entry(text) if text else entry for text in entries]

    async def end(self, id: str, ending: Ending, *, in_run: int = 0, overrides: bool = False) -> bool:
        """Returns whether this has ended it. With `in_run`, nothing happens once a later run has begun."""
        outcome, policy = ending.outcome, None if ending.policy is None else json.dumps(ending.policy)
        reward = None if outcome is None else repr(outcome)
        fields = {"state": "done", "reward": reward, "truncated": ending.truncated, "policy": policy}
        if isinstance(outcome, Failure):
            fields |= {"state": "failed", "reward": None, "error_code": outcome.code, "error": outcome.message}
        args = {"id": id, "run": str(in_run) if in_run else False, "overrides": overrides}
        given = {name: text for name, text in fields.items() if text}
        return bool(await run(self._redis, "end_episode", args | {"fields": given}))

    async def cancel(self, ids: Iterable[str]) -> list[str]:
        """End those that are open, for good, and their calls. Returns their ids."""
        found = [one.id for one in await self.statuses(ids) if one.state == "open"]
        for id in (cancelled := [id for id in found if await self.end(id, Ending(CANCELLED))]):
            await self.cancel_calls(id)
        await self._tell_the_streams(len(cancelled))
        return cancelled

    async def purge(self, ids: Iterable[str] | None) -> tuple[int, int]:
        """Forget those of `ids`, or all, unless a call is under way. Returns how many went, and how many jobs."""
        episodes = jobs = 0
        async for page in self.find(ids):
            for one in page:
                if all(job.finished_at for job in await self._jobs.statuses(await self._jobs.of_session(one.id))):
                    episodes, jobs = episodes + 1, jobs + await self.forget(one.id)
        await self._tell_the_streams(episodes)
        return episodes, jobs

    async def _tell_the_streams(self, episodes: int) -> None:
        """An agent that hangs makes no call, so its stream must look after it. It does when this count has changed."""
        if episodes:
            await run(self._redis, "transaction", [("HINCRBY", self._keys("counts"), "episodes_taken", episodes)])

    async def find(self, ids: Iterable[str] | None = None) -> AsyncIterator[list[EpisodeStatus]]:
        """Pages of these episodes or else of all, of which one may come twice. A pin finds only its own."""
        if ids is not None:
            yield await self.statuses(ids)
            return
        async for page in self._redis.scan("episode"):
            yield [one for one in await self.statuses(page) if self._jobs.pin in ("", one.pin)]

    async def statuses(self, ids: Iterable[str]) -> list[EpisodeStatus]:
        """Ids that Redis does not know are left out."""
        found = []
        for batch in batches(ids):
            looks = [("HMGET", self._keys("episode", id), *_LISTED) for id in batch]
            *hashes, sizes, (now, _) = await self._redis.call_all(
                [*looks, ("HMGET", self._keys("sizes"), *batch), ("TIME",)]
            )
            for id, values, size in zip(batch, hashes, sizes, strict=True):
                if fields := as_dict([part for pair in zip(_LISTED, values, strict=True) if pair[1] for part in pair]):
                    found.append(_status(id, fields, int(size or 0), int(now)))
        return found

    async def busy_spans(self, id: str) -> list[tuple[float, float]]:
        """When each of its jobs has been waiting or running, in seconds from now. An unfinished one ends at 1."""
        jobs = await self._jobs.statuses(await self._jobs.of_session(id))
        seconds, microseconds = await self._redis.call("TIME")
        now = int(seconds) + int(microseconds) / 1e6
        return [((job.submitted_at or now) - now, job.finished_at - now if job.finished_at else 1) for job in jobs]

    async def cancel_calls(self, id: str) -> None:
        await self._jobs.cancel(await self._jobs.of_session(id))

    async def release(self, id: str) -> None:
        for batch in list(batches(await self._jobs.of_session(id))) or [[]]:
            await run(self._redis, "release_episode", {"id": id, "jobs": batch})

    async def forget(self, id: str, *, unless_held: bool = False) -> int:
        """Returns the number of jobs that were purged. `unless_held` spares those that a consumer group holds."""
        args, purged = {"id": id, "unless_held": unless_held}, 0
        for batch in list(batches(await self._jobs.of_session(id))) or [[]]:
            purged += await run(self._redis, "forget_episode", args | {"jobs": batch})
        return purged


def _status(id: str, fields: dict[str, str], size: int, now: int) -> EpisodeStatus:
    try:
        settings = msgspec.json.decode(fields.get("settings", "{}"), type=EpisodeSettings)
        idle = max(0, now - float(fields["active_at"])) if "active_at" in fields else None
        own = {"id": id, "bytes": size, "idle_seconds": idle, "is_kept": "pinned" in fields, "pin": settings.pin}
        return msgspec.convert(fields | own, EpisodeStatus, strict=False)
    except (msgspec.MsgspecError, ValueError) as error:
        raise CorruptRecord(f"the record of episode {id!r} is not valid: {error}") from error


def _of_run(at: Run) -> dict[str, object]:
    return {"id": at[0], "born": at[1], "run": str(at[2])}
