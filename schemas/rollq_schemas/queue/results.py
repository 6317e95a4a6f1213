"""Reading results and checkpoints: by id, as jobs end, or through a consumer group. Large ones are files."""

import asyncio
import json
import logging
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence

from redis.exceptions import ResponseError

from rollq_schemas.codec.envelope import Buffer
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.inbox import Inbox, Listener, Notice, parse_notices
from rollq_schemas.queue.readers import Reader, Readers
from rollq_schemas.queue.scripts import BATCH_JOBS, batches, run
from rollq_schemas.results import Result
from rollq_schemas.runtime.tasks import Supervisor, wait_for_event
from rollq_schemas.status import QueueSettings

log = logging.getLogger("rollq")

_UNKNOWN, _PURGED = -2, -3
_BLOB_MARK = b"@"
_PROGRESS_PAGE = 256
_LOOK_SECONDS = 0.25
# What a killed trainer has held is let go after this long.
_HOLD_MS = 3_600_000
_HELD_BATCHES = 8
# Members of a group share one name, so that whoever comes next inherits what is unacknowledged.
_CONSUMER = "rollq"


class Results:
    def __init__(self, connection: Connection) -> None:
        self.waits = 0
        """How many batches are waiting for results."""
        self.endings = Listener(connection, "ended")
        self.growth = Listener(connection, "grown")
        """This announces checkpoints of streamed jobs. Notices expire, so a reader must also look now and then."""
        self.readers = Readers(connection)
        self._redis = connection
        self._keys = connection.keys
        # A download hands its errors to whoever waits for it.
        self._downloads = Supervisor(lambda error: log.debug("a download failed: %s", error))
        self._held: deque[list[str]] = deque(maxlen=_HELD_BATCHES)
        self._is_over_budget, self._looked_at = False, -_LOOK_SECONDS

    async def close(self) -> None:
        await self.readers.close()
        await self._downloads.cancel()
        await self.endings.close()
        await self.growth.close()

    def inbox(self, news: asyncio.Event) -> Inbox:
        return Inbox(self._redis, self._downloads, news)

    async def inspect(self, ids: Iterable[str]) -> tuple[list[Notice], list[str], list[str]]:
        """Those of the jobs that have ended, the ids that Redis does not know, and those cancelled and purged."""
        ended, unknown, purged = [], [], []
        for batch in batches(ids):
            for id, size in zip(batch, await run(self._redis, "inspect", {"ids": batch}), strict=True):
                if size >= 0:
                    ended.append(Notice(id, size))
                elif size == _UNKNOWN:
                    unknown.append(id)
                elif size == _PURGED:
                    purged.append(id)
        return ended, unknown, purged

    async def peek(self, id: str) -> Result | None:
        """The job's result if there is one. It does not count as read."""
        return (await self.peek_at_all([id])).get(id)

    async def peek_at_all(self, ids: Iterable[str]) -> dict[str, Result]:
        inbox, found = self.inbox(news := asyncio.Event()), dict[str, Result]()
        ended = (await self.inspect(ids))[0]
        while ended or inbox:
            del ended[: len(await inbox.order(ended))]
            news.clear()
            found |= {result.id: result for result in inbox.take()[0]}
            if inbox and not ended:
                await wait_for_event(news, _LOOK_SECONDS)
        return found

    async def mark_read(self, ids: Iterable[str], reader: Reader | None = None) -> None:
        """Call this only once the results are with whoever asked for them."""
        owner = {"reader": reader.name} if reader else {}
        for batch in batches(ids):
            await run(self._redis, "read", {"ids": batch, **owner})

    async def hold(self, ids: Iterable[str], *, keeps: bool = True) -> None:
        """Keep results that were read for further readers, whatever the budget, or stop keeping them."""
        for batch in batches(ids):
            await run(self._redis, "hold", {"ids": batch, "ms": _HOLD_MS * keeps})

    async def hold_batch(self, ids: list[str]) -> None:
        """Hold a batch for a trainer's other ranks. It may never acknowledge any, so an older one is let go."""
        if len(self._held) == _HELD_BATCHES:
            await self.hold(self._held[0], keeps=False)
        await self.hold(ids)
        self._held.append(ids)

    async def note_rewards(self, group: str, mark: str, rewards: list[float]) -> None:
        """Keep the rewards of a stream's group for the retention. `mark` is a digest of what was graded."""
        retention = await self._redis.call("HGET", self._keys("settings"), "retention")
        ms = str(math.ceil(float(retention or QueueSettings().retention) * 1000))
        note = ("SET", self._keys("rewards", group), json.dumps({mark: rewards}), "PX", ms)
        await run(self._redis, "transaction", [note])

    async def rewards(self, group: str, mark: str) -> list[float] | None:
        noted: dict[str, list[float]] = json.loads(await self._redis.call("GET", self._keys("rewards", group)) or "{}")
        return noted.get(mark)

    async def forget_rewards(self, groups: Iterable[str]) -> None:
        for batch in batches(groups):
            await self._redis.call("UNLINK", *(self._keys("rewards", group) for group in batch))

    async def is_over_budget(self) -> bool:
        """Whether workers claim only what readers ask for. All waits share a few looks a second."""
        if time.monotonic() - self._looked_at >= _LOOK_SECONDS:
            looks = [("HGET", self._keys("counts"), "unread_bytes"), ("HGET", self._keys("settings"), "result_budget")]
            self._looked_at = time.monotonic()
            unread, budget = await self._redis.call_all(looks)
            self._is_over_budget = float(unread or 0) > float(budget or QueueSettings().result_budget)
        return self._is_over_budget

    async def has_groups(self) -> bool:
        return bool(await self._redis.call("EXISTS", self._keys("groups")))

    async def demand(self, ids: Iterable[str]) -> None:
        """Let the first of these jobs, as many as fill the fleet, be claimed in spite of the budget for a while."""
        room: dict[str, int] = {}
        for batch in batches(ids):
            room = {"room": await run(self._redis, "demand", {"ids": batch, **room})}
            if not room["room"]:
                return

    async def checkpoints(self, id: str, start: int = 0) -> list[Buffer]:
        """A running job's checkpoints, from number `start`."""
        payloads: list[Buffer] = []
        while True:
            first = start + len(payloads)
            page = await self._redis.call("LRANGE", self._keys("progress", id), first, first + _PROGRESS_PAGE - 1)
            for item in page:
                if item.startswith(_BLOB_MARK):
                    item = await self._redis.read_string(self._keys("blob", item[1:].decode(errors="replace")))
                payloads.append(item)
            if len(page) < _PROGRESS_PAGE:
                return payloads

    async def join_group(self, group: str) -> None:
        """Create the consumer group, at the oldest retained result, unless it exists."""
        await run(self._redis, "group", {"group": group, "exists": True})

    async def demand_for_group(self, group: str) -> None:
        """Let any job be claimed in spite of the budget for a while, because this group has read all there is."""
        await run(self._redis, "demand", {"group": group})

    async def deliver(self, group: str, after: bytes, block: float) -> list[Notice]:
        """The group's unacknowledged entries after the entry `after`, or with `>` those not yet delivered."""
        command = ("XREADGROUP", "GROUP", group, _CONSUMER, "COUNT", BATCH_JOBS, "BLOCK", int(block * 1000))
        try:
            reply = await self._redis.call(*command, "STREAMS", self._keys("ended"), after, block=block)
        except ResponseError as error:
            if not str(error).startswith("NOGROUP"):
                raise
            await self.join_group(group)
            return []
        return parse_notices(reply[0][1] if reply else ())

    async def ack(self, group: str, ids: Sequence[str]) -> int:
        return sum([await run(self._redis, "ack", {"group": group, "ids": batch}) for batch in batches(ids)])

    async def drop_group(self, group: str) -> None:
        await run(self._redis, "group", {"group": group, "exists": False})
        # Results that the remaining groups have acknowledged were waiting for this group alone.
        start, has_groups, stream = b"-", await self.has_groups(), self._keys("ended")
        while has_groups and (page := await self._redis.call("XRANGE", stream, start, "+", "COUNT", BATCH_JOBS)):
            await run(self._redis, "read", {"ids": [item.id for item in parse_notices(page)], "after_a_group": True})
            start = b"(" + page[-1][0]
        while await run(self._redis, "read", {}):
            pass


class Files:
    """What Redis knows of the files in the workers' store."""

    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        self._keys = connection.keys

    async def prefix(self, proposed: str) -> str:
        """What the names of this queue's files begin with. A queue of the same name on another Redis has another."""
        field = self._keys("control"), "store_prefix"
        prefix: bytes = await run(self._redis, "transaction", [("HSETNX", *field, proposed), ("HGET", *field)])
        return prefix.decode(errors="replace")

    async def peek_at_trash(self) -> list[str]:
        """Some files that are due for deletion. They stay listed until `forget_trash`."""
        urls = await self._redis.call("SRANDMEMBER", self._keys("trash"), BATCH_JOBS)
        return [url.decode(errors="replace") for url in urls]

    async def forget_trash(self, urls: Sequence[str]) -> None:
        await self._redis.call("SREM", self._keys("trash"), *urls)

    async def return_to_trash(self, urls: Sequence[str]) -> None:
        for batch in batches(urls):
            await run(self._redis, "transaction", [("SADD", self._keys("trash"), *batch)])

    async def uploads(self) -> list[str]:
        """For each worker that may hold a lease, the name of its oldest file that it may yet record."""
        workers = await self._redis.call("ZRANGE", self._keys("workers"), 0, -1)
        looks = [("HGET", self._keys("worker", worker.decode(errors="replace")), "uploads") for worker in workers]
        return [name.decode(errors="replace") for name in await self._redis.call_all(looks) if name]

    async def unrecorded(self, urls: Sequence[str]) -> list[str]:
        """Those that are no job's result or checkpoint."""
        found = []
        for batch in batches(urls):
            is_recorded = await self._redis.call("SMISMEMBER", self._keys("files"), *batch)
            found += [url for url, recorded in zip(batch, is_recorded, strict=True) if not recorded]
        return found
