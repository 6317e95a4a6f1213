"""Where a stream's agents send their HTTP calls: to a gateway of the stream's own, or to one of the user's."""

import asyncio
import importlib.util
import logging
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from rollq.client.episodes.ledger import Ledger
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.text import printable, redact

if TYPE_CHECKING:
    from rollq.gateway.embedded import Embedded

_CONNECT_SECONDS, _LOOK_SECONDS = 5.0, 0.25


class Gateway(Protocol):
    def base_url(self, ledger: Ledger) -> str: ...

    async def outlast_outage(self) -> bool:
        """If it is down, wait until it is back. Returns whether it was down."""

    async def close(self) -> None: ...


class OwnGateway:
    """It starts when an agent first asks for its URL. It is gone only when the stream's process is."""

    def __init__(self, queue: Queue, ledgers: Mapping[str, Ledger]) -> None:
        self._queue, self._ledgers = queue, ledgers
        self._server: Embedded | None = None
        self._starting = threading.Lock()

    def base_url(self, ledger: Ledger) -> str:
        with self._starting:
            if self._server is None:
                if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
                    raise RollqError("an episode's base_url needs rollq's `gateway` extra")
                from rollq.gateway.embedded import Embedded

                self._server = Embedded(self._queue, self._ledgers)
            return f"{self._server.url}/episodes/{ledger.id}/v1"

    async def outlast_outage(self) -> bool:
        return False

    async def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            await server.close()


class RemoteGateway:
    def __init__(self, url: str, queue: Queue) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"gateway must be a URL such as http://HOST:8000, not {printable(redact(url))!r}")
        self._url, self._queue = url.rstrip("/").removesuffix("/v1"), queue
        self._address = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)

    def base_url(self, ledger: Ledger) -> str:
        # An agent of an earlier run may outlive its trainer, and must not mix its calls with those of this one.
        return f"{self._url}/episodes/{ledger.id}/runs/{ledger.state.run}/v1"

    async def outlast_outage(self) -> bool:
        began, was_down = time.monotonic(), False
        while not await self._accepts():
            was_down = True
            self._queue.notify(logging.WARNING, "the gateway", f"{redact(self._url)} takes no connection; start it")
            await asyncio.sleep(min(_LOOK_SECONDS + (time.monotonic() - began) / 4, _CONNECT_SECONDS))
        return was_down

    async def close(self) -> None:
        """The gateway is the user's to stop."""

    async def _accepts(self) -> bool:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                (await asyncio.open_connection(*self._address))[1].close()
        except OSError:
            return False
        return True
