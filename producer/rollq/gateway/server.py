"""The sockets and HTTP servers of a gateway: that of `rollq gateway`, and a stream's own."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import math
import os
import socket
from collections.abc import Awaitable, Mapping
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from rollq.client import Client
from rollq.episodes.log import EpisodeLog
from rollq.gateway.app import control_app, episodes_app, main_app
from rollq.gateway.control_key import VARIABLE, checked_control_key
from rollq.gateway.metrics import dropped_clients, measured
from rollq.gateway.queues import Gateway
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import on_a_thread, on_loop, raise_descriptor_limit
from rollq_schemas.text import counted

log = logging.getLogger("rollq")

# A trainer opens a connection for each rollout of a step, all at once.
_BACKLOG = 4096
# SDKs keep an idle connection for 5 s. A server that closes it at that same moment fails their next call.
_KEEP_ALIVE_SECONDS = 75
# A stream has stopped its agents before it closes its own gateway, so few requests are left to wait for.
_EMBEDDED_SHUTDOWN_SECONDS = 2
# A request that is cut off at the end of a shutdown has this long to cancel its job.
_LEAVING_SECONDS = 4
# Accepting a connection, reading its request and starting a handler take the event loop about five turns.
_TURNS_TO_A_HANDLER = 10
# While answers that nobody reads hold more than this, their clients have only so many looks to go on reading.
_MOST_UNSENT_BYTES, _FEW_LOOKS, _LOOK_SECONDS = 128 * 1024 * 1024, 5, 1.0


def listen(host: str, port: int, remedy: str = "") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise RollqError(f"cannot listen on {host}:{port} ({reason}){remedy}") from None
    # Connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve(
    gateway: Gateway, listener: socket.socket, control: socket.socket | None, start: Awaitable[None]
) -> None:
    """The routes that change the fleet are served on `control`, which may be `listener` itself.

    It serves while it awaits `start`, and ends if that raises.
    When it is cancelled it stops listening, and lets the requests in flight end for as long as the gateway's timeout.
    """
    raise_descriptor_limit()
    app: ASGIApp = main_app(gateway, with_control=control is listener)
    listeners = [listener]
    if control is not None and control is not listener:
        app = _by_socket(app, control, control_app(gateway))
        listeners.append(control)
    server: Any = _server(measured(app), math.ceil(gateway.timeout) + _LEAVING_SECONDS, log_level="warning")
    # A signal cancels this call. uvicorn would raise it a second time, in the middle of the caller's cleaning up.
    server.capture_signals = contextlib.nullcontext
    serving = asyncio.create_task(server.serve(listeners))
    dropping = asyncio.create_task(_drop_those_who_do_not_read(server.server_state.connections, gateway.timeout))
    try:
        await start
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        if requests := len(server.server_state.tasks):
            log.info("waiting for %s to end; a second signal cuts them off", counted(requests, "request"))
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([serving], timeout=gateway.timeout)
        dropping.cancel()
        # The remaining requests end as if their clients had left, so that their retries go on from their tokens.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await asyncio.wait([serving], timeout=_LEAVING_SECONDS)


async def _drop_those_who_do_not_read(connections: set[Any], seconds: float) -> None:
    """uvicorn keeps an answer for as long as its client keeps the connection, read or not."""
    stalled: dict[Any, tuple[int, int]] = {}
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        unsent = {one: size for one in connections if (size := one.transport.get_write_buffer_size())}
        # For each connection, this has its unsent bytes and the looks for which they have stayed the same.
        stalled = {
            one: (size, stalled[one][1] + 1 if one in stalled and stalled[one][0] == size else 0)
            for one, size in unsent.items()
        }
        held = sum(size for size, looks in stalled.values() if looks)
        for one, (size, looks) in sorted(stalled.items(), key=lambda item: -item[1][1]):
            if looks * _LOOK_SECONDS >= seconds or (looks >= _FEW_LOOKS and held > _MOST_UNSENT_BYTES):
                log.warning("dropping a client that has left %s bytes unread for %d s", f"{size:,}", looks)
                one.transport.abort()
                dropped_clients.inc()
                held -= size


def _by_socket(app: ASGIApp, listener: socket.socket, second: ASGIApp) -> ASGIApp:
    """One server for two sockets. `second` gets what comes in through `listener`."""
    host, port = listener.getsockname()[:2]
    is_any_address = ipaddress.ip_address(host).is_unspecified

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        address, number = scope["server"]
        is_second = number == port and (address == host or (is_any_address and (":" in address) == (":" in host)))
        await (second if is_second else app)(scope, receive, send)

    return choose


def _server(app: ASGIApp, shutdown_seconds: int, **options: Any) -> uvicorn.Server:
    timeouts: Any = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": shutdown_seconds}
    return uvicorn.Server(uvicorn.Config(app, lifespan="off", backlog=_BACKLOG, **timeouts, **options))


def _unless_out_of_descriptors(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio would log thousands of tracebacks a second, and the stream reports the shortage itself."""
    if getattr(context.get("exception"), "errno", None) != errno.EMFILE:
        loop.default_exception_handler(context)


class Embedded:
    """A stream's own gateway, on loopback, with nothing but the routes of that stream's episodes.

    It has a thread to itself, so it answers even an agent that blocks the trainer's event loop while it waits.
    """

    def __init__(self, queue: Queue, logs: Mapping[str, EpisodeLog]) -> None:
        api_key = os.environ.get("ROLLQ_API_KEY")
        control_key = checked_control_key(os.environ.get(VARIABLE), api_key)
        listener, client = listen("127.0.0.1", 0), Client(queue._url, queue.name)
        client._queue, self.url = queue.twin(), url_of(listener)
        app = episodes_app(Gateway([client], api_key, math.inf, logs, control_key=control_key))
        # The trainer's own logging stays as it is.
        self._server = _server(app, _EMBEDDED_SHUTDOWN_SECONDS, log_config=None, access_log=False)

        self.queue, self._loop = client._queue, asyncio.new_event_loop()

        self._loop.set_exception_handler(_unless_out_of_descriptors)

        async def run() -> None:
            try:
                await self._server.serve([listener])
            finally:
                listener.close()
                await client.close()

        def run_on_its_loop() -> None:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(run())

        self._serving = on_a_thread(run_on_its_loop)

    async def caught_up(self) -> None:
        """Afterwards every request that had been sent before has reached its handler, however long the loop stalled."""

        async def take_turns() -> None:
            for _ in range(_TURNS_TO_A_HANDLER):
                await asyncio.sleep(0)

        await on_loop(self._loop, take_turns())

    async def close(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([asyncio.wrap_future(self._serving)], timeout=2 * _EMBEDDED_SHUTDOWN_SECONDS)
