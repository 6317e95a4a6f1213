"""A stream's own gateway, on loopback, with nothing but the routes of that stream's episodes.

It has a thread to itself, so it answers even an agent that blocks the trainer's event loop while it waits.
"""

import asyncio
import os
from collections.abc import Mapping

from rollq.client.episodes.ledger import Ledger
from rollq.gateway.episodes import EpisodeRoutes
from rollq.gateway.handling import application
from rollq.gateway.server import listen, server
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import on_a_thread

_SHUTDOWN_SECONDS = 2


class Embedded:
    def __init__(self, queue: Queue, ledgers: Mapping[str, Ledger]) -> None:
        self._listener, self._queue = listen("127.0.0.1", 0), queue.twin()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        episodes = EpisodeRoutes(self._queue, ledgers.get, os.environ.get("ROLLQ_API_KEY"), None, opens=False)
        # The trainer's own logging stays as it is.
        self._server = server(application(episodes.routes), _SHUTDOWN_SECONDS, log_config=None, access_log=False)
        self._serving = on_a_thread(lambda: asyncio.run(self._serve()))

    async def close(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([asyncio.wrap_future(self._serving)], timeout=2 * _SHUTDOWN_SECONDS)

    async def _serve(self) -> None:
        try:
            await self._server.serve([self._listener])
        finally:
            self._listener.close()
            await self._queue.close()
