"""The readers of private jobs. Only its submitter knows such a job's id, so without that reader the job is waste.

A reader holds a lease, as does a pin. A thread renews it, because a training step may block the event loop for minutes.
"""

import asyncio
import contextlib
import logging
import threading
import weakref
from collections.abc import Iterable

from redis.exceptions import RedisError

from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import new_id
from rollq_schemas.queue.connection import Connection
from rollq_schemas.queue.scripts import batches, run

log = logging.getLogger("rollq")

# The jobs of a killed trainer end after this long, and several renewals in a row may fail before that.
LEASE_MS, _RENEWALS_PER_LEASE = 30_000, 6
# A caller that is interrupted or closing waits no longer than this for Redis.
_CLOSE_SECONDS = 3.0


class Reader:
    """Its lease is renewed for as long as something refers to it."""

    def __init__(self) -> None:
        self.name, self.lease_ms = new_id()[:16], LEASE_MS
        self.is_owner = True


class Readers:
    def __init__(self, connection: Connection) -> None:
        self._redis = connection
        self._alive = weakref.WeakSet[Reader]()
        self._disowned: set[str] = set()
        self._lock, self._nudged = threading.Lock(), threading.Event()
        self._is_renewing = False

    def new(self) -> Reader:
        with self._lock:
            self._alive.add(reader := Reader())
            if not self._is_renewing:
                self._is_renewing = True
                threading.Thread(target=self._keep_renewing, name="rollq-readers", daemon=True).start()
        return reader

    def disown(self, reader: Reader) -> None:
        """Its ids have become known, so its jobs go on without it. Redis hears of that soon, or at `flush`."""
        with self._lock:
            if reader.is_owner:
                reader.is_owner = False
                self._disowned.add(reader.name)
                self._nudged.set()

    async def abandon(self, reader: Reader) -> None:
        """Cancel its jobs and give up their results. Workers do what is left if this is cut short."""
        if reader.is_owner:
            reader.is_owner = False
            with contextlib.suppress(RollqError, RedisError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await _tell(self._redis, abandoned=[reader.name])
                    while await self._redis.call("ZSCORE", self._redis.keys("readers"), reader.name) is not None:
                        await run(self._redis, "sweep", {})

    async def flush(self) -> None:
        with contextlib.suppress(RollqError, RedisError, TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._report(self._redis, alive=[])

    async def close(self) -> None:
        await self.flush()
        with self._lock:
            self._alive.clear()
            self._disowned.clear()
        self._nudged.set()

    def _keep_renewing(self) -> None:
        async def renew(names: list[str]) -> None:
            connection = self._redis.twin()
            try:
                await self._report(connection, names)
            finally:
                await connection.close()

        while True:
            self._nudged.wait(LEASE_MS / 1000 / _RENEWALS_PER_LEASE)
            self._nudged.clear()
            with self._lock:
                names = [reader.name for reader in self._alive if reader.is_owner]
                if not (names or self._disowned):
                    self._is_renewing = False
                    return
            try:
                asyncio.run(renew(names))
            except Exception as error:
                # The reader's own calls report an outage, and it runs its jobs again if its lease was lost.
                log.debug("could not renew the leases of readers: %s", error)

    async def _report(self, connection: Connection, alive: list[str]) -> None:
        with self._lock:
            disowned = list(self._disowned)
        for batch in batches(disowned):
            await _tell(connection, disowned=batch)
        with self._lock:
            self._disowned.difference_update(disowned)
        for batch in batches(alive):
            await _tell(connection, alive=batch)


async def _tell(
    connection: Connection, alive: Iterable[str] = (), disowned: Iterable[str] = (), abandoned: Iterable[str] = ()
) -> None:
    await run(
        connection, "readers", {"lease_ms": LEASE_MS, "alive": alive, "disowned": disowned, "abandoned": abandoned}
    )
