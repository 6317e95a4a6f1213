"""Durable delivery of results to a consumer group."""

import time
from collections.abc import AsyncGenerator

from rollq.link import Link
from rollq_schemas.errors import WaitTimeout
from rollq_schemas.queue import reading
from rollq_schemas.queue.scripts import batches
from rollq_schemas.results import Result

_BLOCK_SECONDS = 1.0


async def consume(link: Link, group: str, timeout: float | None) -> AsyncGenerator[Result, None]:
    connection = await link.ready()
    await reading.set_group(connection, group, exists=True)
    last, catching_up, quiet_since = b"0-0", True, time.monotonic()
    while True:
        interruptions = connection.interruptions
        block = _BLOCK_SECONDS if timeout is None else max(0.001, min(_BLOCK_SECONDS, timeout))
        ended = await reading.deliver(connection, group, last if catching_up else None, block)
        if not catching_up and interruptions != connection.interruptions:
            # Entries whose reply was lost count as delivered, so they are found among the unacknowledged.
            catching_up = True
            continue
        if not ended:
            if not catching_up:
                if timeout is not None and time.monotonic() - quiet_since >= timeout:
                    raise WaitTimeout(f"no result came within {timeout:g} s{await link.explanation()}")
                await link.still_waiting("results", quiet_since)
            catching_up = False
            continue
        last = ended[-1].entry
        # An entry without an id was purged after its first delivery.
        for batch in batches([item for item in ended if item.id], lambda item: item.size, reading.FETCH_BYTES):
            results, gone = await reading.fetch(connection, batch)
            # These were read and dropped before the group existed, so they were not retained for it.
            await reading.ack(connection, group, gone)
            for result in results:
                yield result
        quiet_since = time.monotonic()
