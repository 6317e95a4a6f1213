"""What Redis knows of the files in the workers' store."""

from collections.abc import Sequence

from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.scripts import BATCH_JOBS, batches, run


class Files:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        self._keys = connection.keys

    async def prefix(self, proposed: str) -> str:
        """What the names of this queue's files begin with. A queue of the same name on another Redis has another."""
        prefix: bytes = await run(self._redis, "files", {"prefix": proposed})
        return prefix.decode(errors="replace")

    async def peek_at_trash(self) -> list[str]:
        """Some files that are due for deletion. They stay listed until `forget_trash`."""
        urls = await self._redis.call("SRANDMEMBER", self._keys("trash"), BATCH_JOBS)
        return [url.decode(errors="replace") for url in urls]

    async def forget_trash(self, urls: Sequence[str]) -> None:
        await self._redis.call("SREM", self._keys("trash"), *urls)

    async def return_to_trash(self, urls: Sequence[str]) -> None:
        for batch in batches(urls):
            await run(self._redis, "files", {"trash": batch})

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
