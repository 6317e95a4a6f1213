"""Where a stream's agents send their HTTP calls: to a gateway of the stream's own, or to one of the user's."""

import asyncio
import contextlib
import http.client
import importlib.util
import logging
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from rollq.client.episodes.ledger import Ledger
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import on_a_thread
from rollq_schemas.text import printable, redact

if TYPE_CHECKING:
    from rollq.gateway.embedded import Embedded

_ANSWER_SECONDS, _LOOK_SECONDS = 30.0, 0.1


class Gateway(Protocol):
    misses: int
    """This rises for as long as the gateway is down."""

    def base_url(self, ledger: Ledger) -> str: ...

    async def until_up(self) -> None:
        """Afterwards `misses` counts every outage that had begun before this call."""

    async def close(self) -> None: ...


class OwnGateway:
    """It starts when an agent first asks for its URL. It is gone only when the stream's process is."""

    def __init__(self, queue: Queue, ledgers: Mapping[str, Ledger]) -> None:
        self.misses = 0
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

    async def until_up(self) -> None:
        """Its socket takes connections from the start."""

    async def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            await server.close()


class RemoteGateway:
    """A thread watches it, because agents elsewhere may meet an outage while the trainer's event loop is blocked."""

    def __init__(self, url: str, queue: Queue) -> None:
        self._parts = parts = urlsplit(url := url.rstrip("/").removesuffix("/v1"))
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"gateway must be a URL such as http://HOST:8000, not {printable(redact(url))!r}")
        self.misses = 0
        self._url, self._queue, self._address = url, queue, (parts.hostname, parts.port)
        self._looks, self._is_up = 0, True
        self._closed: threading.Event | None = None
        self._starting = threading.Lock()

    def base_url(self, ledger: Ledger) -> str:
        with self._starting:
            if self._closed is None:
                self._closed = closed = threading.Event()
                on_a_thread(self._watch, closed)
        # An agent of an earlier run may outlive its trainer, and must not mix its calls with those of this one.
        return f"{self._url}/episodes/{ledger.id}/runs/{ledger.state.token}/v1"

    async def until_up(self) -> None:
        # The look that is under way may have had its answer before now.
        fresh = self._looks + 2
        while self._closed is not None and (self._looks < fresh or not self._is_up):
            if not self._is_up:
                self._queue.notify(logging.WARNING, "the gateway", f"{redact(self._url)} does not answer; start it")
            await asyncio.sleep(_LOOK_SECONDS / 2)

    async def close(self) -> None:
        closed, self._closed = self._closed, None
        if closed is not None:
            closed.set()

    def _watch(self, closed: threading.Event) -> None:
        while not closed.is_set():
            self._is_up = self._answers()
            self.misses += not self._is_up
            self._looks += 1
            closed.wait(_LOOK_SECONDS)

    def _answers(self) -> bool:
        """The gateway has no such route, so this costs it nothing. A proxy with no gateway behind it says 502."""
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        try:
            with contextlib.closing(kind(*self._address, timeout=_ANSWER_SECONDS)) as connection:
                connection.request("HEAD", f"{self._parts.path}/episodes")
                return connection.getresponse().status < 500
        except (OSError, http.client.HTTPException):
            return False
