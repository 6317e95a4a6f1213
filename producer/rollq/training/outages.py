"""Where a stream's agents send their calls, and the outages there of which no episode's record can know.

A call that never reaches a gateway, or finds it without Redis, leaves no note. So a thread watches the gateway and this
process's file descriptors. It is a thread because agents elsewhere go on while the trainer's event loop is blocked.
"""

import asyncio
import contextlib
import http.client
import importlib.util
import logging
import os
import threading
import time
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from rollq.episodes.log import EpisodeLog
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import on_a_thread
from rollq_schemas.text import printable, redact

if TYPE_CHECKING:
    from rollq.gateway.server import Embedded

# An SDK tries a failed call again after a third of a second or more, so an outage that outlasts its tries is seen.
_PROBE_SECONDS = 0.1
# A gateway that is slower than the first figure may have outlasted a client's patience to connect.
_SLOW_SECONDS, _ANSWER_SECONDS = 2.0, 30.0
# An agent that has found no descriptor closes a few as it gives up, so fewer than this count as none.
_SPARE_DESCRIPTORS = 16


class _Probe(msgspec.Struct):
    process: str
    faults: int


class AgentGateway:
    """Without a `url`, it is a server in this process, which starts when an agent first asks for its URL."""

    def __init__(self, queue: Queue, url: str | None) -> None:
        self.logs: dict[str, EpisodeLog] = {}
        """Those of the agents that are running. The server answers no others."""
        self.misses = self.cuts = 0
        """Both rise when calls cannot connect. `misses` also counts the times when they had to wait long."""
        self.last_outage, self.witness = "", queue.witness()
        self._queue, self._url = queue, (url or "").rstrip("/").removesuffix("/v1")
        self._parts = parts = urlsplit(self._url)
        if url is not None and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise ValueError(f"gateway must be a URL such as http://HOST:8000, not {printable(redact(url))!r}")
        if (key := os.environ.get("ROLLQ_CONTROL_KEY")) and key in self._url:
            raise ValueError("agents get the gateway's URL, so it must not hold the control key; leave that out")
        self._address = (parts.hostname or "", parts.port)
        self._server: Embedded | None = None
        self._stop_probing: threading.Event | None = None
        self._faults: dict[str, int] = {}
        self._redis_outages = queue.outages
        self._probes, self._is_up, self._starting = 0, True, threading.Lock()

    def base_url(self, id: str, token: str) -> str:
        """An agent of an earlier run may live on, and the token keeps its calls apart from those of this one."""
        with self._starting:
            if not self._url:
                self._server = self._server or self._serve()
            return f"{self._server.url if self._server else self._url}/episodes/{id}/runs/{token}/v1"

    def check_this_process(self) -> bool:
        """Returns whether it has descriptors. An outage of Redis counts too, since a crash may have lost a note."""
        server = self._server
        if (outages := self._queue.outages + (server.queue.outages if server else 0)) != self._redis_outages:
            self._redis_outages = outages
            self._miss("Redis has been out of reach")
        opened: list[int] = []
        with contextlib.suppress(OSError):
            while len(opened) < _SPARE_DESCRIPTORS:
                opened.append(os.dup(opened[0]) if opened else os.open(os.devnull, os.O_RDONLY))
        for descriptor in opened:
            os.close(descriptor)
        if len(opened) < _SPARE_DESCRIPTORS:
            self._is_up = False
            self._miss(
                "this process is out of file descriptors; raise `ulimit -n`, or lower `concurrency`", is_cut=True
            )
        return len(opened) == _SPARE_DESCRIPTORS

    async def until_up(self, *, afresh: bool = False) -> tuple[int, int]:
        """Returns `misses` and `cuts`. With `afresh`, they count every outage that had begun before this call."""
        if self._stop_probing is None:
            self._stop_probing, afresh = threading.Event(), True
            on_a_thread(self._keep_probing, self._stop_probing)
        self.check_this_process()
        # The probe that is under way may have had its answer before now.
        fresh = self._probes + 2 if afresh and self._url else 0
        while True:
            # An outage is marked before it is counted, so in this order none can begin unseen.
            counts = self.misses, self.cuts
            if self._stop_probing is None or (self._probes >= fresh and self._is_up):
                break
            if not self._is_up:
                self._queue.notify(logging.WARNING, "the agents", self.last_outage)
            await asyncio.sleep(_PROBE_SECONDS / 2)
        if afresh and self._server is not None:
            await self._server.caught_up()
        return counts

    async def close(self) -> None:
        server, stop_probing = self._server, self._stop_probing
        self._server = self._stop_probing = None
        if stop_probing is not None:
            stop_probing.set()
        if server is not None:
            await server.close()
        await self.witness.close()

    def _serve(self) -> "Embedded":
        if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "prometheus_client"))):
            raise RollqError("an episode's base_url needs rollq's `gateway` extra")
        from rollq.gateway.server import Embedded

        return Embedded(self._queue, self.logs)

    def _keep_probing(self, stop: threading.Event) -> None:
        had_descriptors = answered = True
        while not stop.is_set():
            has_descriptors = self.check_this_process()
            # A shortage of descriptors may have lasted until just now, and have let other calls through meanwhile.
            self.misses += has_descriptors and not had_descriptors
            if has_descriptors and self._url:
                answered = self._probe(was_down=not answered)
            had_descriptors, self._is_up, self._probes = has_descriptors, has_descriptors and answered, self._probes + 1
            stop.wait(_PROBE_SECONDS)

    def _probe(self, *, was_down: bool) -> bool:
        """A gateway that is down answers no call, so only the start counts: any later answer follows the end."""
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        began, url = time.monotonic(), redact(self._url)
        try:
            with contextlib.closing(kind(*self._address, timeout=_ANSWER_SECONDS)) as connection:
                connection.request("GET", f"{self._parts.path}/episodes")
                seen = msgspec.json.decode(connection.getresponse().read(), type=_Probe)
        except (OSError, http.client.HTTPException, msgspec.MsgspecError):
            if not was_down:
                self._is_up = False
                self._miss(f"the gateway {url} does not answer; start it", is_cut=True)
            return False
        # One URL may lead to several gateways. A new one may have taken the place of one that was killed.
        if self._faults and seen.process not in self._faults and not was_down:
            self._miss(f"the gateway {url} has been restarted", is_cut=True)
        elif self._faults.get(seen.process, seen.faults) != seen.faults or time.monotonic() - began > _SLOW_SECONDS:
            self._miss(f"the gateway {url} has stalled, or has been without Redis")
        self._faults[seen.process] = seen.faults
        return True

    def _miss(self, why: str, *, is_cut: bool = False) -> None:
        self.last_outage, self.misses, self.cuts = why, self.misses + 1, self.cuts + is_cut
