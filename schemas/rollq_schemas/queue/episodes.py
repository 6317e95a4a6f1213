"""An episode's hash, and its list of answered calls."""

from typing import Literal

import msgspec

from rollq_schemas.episodes import Entry, EpisodeSettings, EpisodeState
from rollq_schemas.errors import CorruptRecord
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.control import as_json
from rollq_schemas.queue.jobs import Jobs
from rollq_schemas.queue.scripts import batches, run
from rollq_schemas.results import Failure

Addition = Literal["added", "taken", "over", "max_turns", "max_tokens"]

_decode_entry = msgspec.json.Decoder(Entry).decode


class Episodes:
    def __init__(self, connection: Connection, jobs: Jobs) -> None:
        self._redis, self._keys, self._jobs = connection, connection.keys, jobs

    async def open(self, id: str, settings: EpisodeSettings, *, again: bool = False) -> None:
        """One that exists keeps its settings. With `again` it is pinned anew and, if it is open, begins a new run."""
        args = {"id": id, "settings": as_json(settings), "pinned": not settings.is_session}
        await run(self._redis, "open_episode", args | {"again": again, "token": new_id()[:12]})

    async def read(
        self, id: str, known: int, *, with_settings: bool
    ) -> tuple[EpisodeState, EpisodeSettings | None, list[Entry]] | None:
        """Its state, and the entries after the first `known`."""
        names = [*EpisodeState.__struct_fields__, *(["settings"] if with_settings else [])]
        # The state is read first, so an episode that has ended comes with all of its entries.
        looks = [("HMGET", self._keys("episode", id), *names), ("LRANGE", self._keys("turns", id), known, -1)]
        values, entries = await self._redis.call_all(looks)
        fields = {name: value.decode(errors="replace") for name, value in zip(names, values, strict=True) if value}
        if not fields:
            return None
        try:
            settings = msgspec.json.decode(fields["settings"], type=EpisodeSettings) if with_settings else None
            return msgspec.convert(fields, EpisodeState, strict=False), settings, list(map(_decode_entry, entries))
        except (msgspec.MsgspecError, KeyError) as error:
            raise CorruptRecord(f"the record of episode {id!r} is not valid: {error}") from error

    async def add(
        self, id: str, born: str, settings: EpisodeSettings, known: int, entry: Entry, *, departs: bool
    ) -> tuple[Addition, list[Entry]]:
        """The outcome, and the entries after the first `known`."""
        args = {"id": id, "born": born, "run": str(entry.run), "known": known, "job": entry.job, "departs": departs}
        args |= {"entry": as_json(entry), "tokens": entry.tokens, "max_turns": settings.max_turns}
        args |= {"token": new_id()[:12]} | ({"max_tokens": settings.max_tokens} if settings.max_tokens else {})
        outcome, *news = await run(self._redis, "add_turn", args)
        return outcome.decode(), [_decode_entry(text) if text else entry for text in news]

    async def refuse(self, id: str, in_run: int, why: Failure) -> None:
        """Unless a later call is answered, the episode will fail for this."""
        args = {"id": id, "run": str(in_run), "ends": False, "code": why.code, "message": why.message}
        await run(self._redis, "end_episode", args)

    async def end(
        self, id: str, outcome: float | Failure, *, in_run: int | None = None, overrides: bool = False
    ) -> None:
        """End it with a reward or a cause."""
        args: dict[str, object] = {"id": id, "ends": True, "overrides": overrides} | (
            {"run": str(in_run)} if in_run else {}
        )
        if isinstance(outcome, Failure):
            args |= {"code": outcome.code, "message": outcome.message}
        else:
            args["reward"] = repr(outcome)
        await run(self._redis, "end_episode", args)

    async def cancel_calls(self, id: str) -> None:
        await self._jobs.cancel(await self._jobs.of_session(id))

    async def unpin(self, id: str) -> None:
        for batch in list(batches(await self._jobs.of_session(id))) or [[]]:
            await run(self._redis, "unpin", {"id": id, "jobs": batch})

    async def forget(self, id: str, *, unless_held: bool = False) -> int:
        """Returns the number of jobs that were purged. `unless_held` spares those that a consumer group holds."""
        await self._redis.call("UNLINK", self._keys("episode", id), self._keys("turns", id))
        await self.cancel_calls(id)
        await self.unpin(id)
        return await self._jobs.purge(await self._jobs.of_session(id), unless_held=unless_held)
