"""The sockets and HTTP servers of a gateway: that of `rollq gateway`, and a stream's own."""

import asyncio
import contextlib
import errno
import ipaddress
import math
import os
import socket
from collections.abc import Mapping
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from rollq.client import Client
from rollq.episodes.log import EpisodeLog
from rollq.gateway.app import control_app, episodes_app, main_app
from rollq.gateway.control_key import VARIABLE, checked_control_key
from rollq.gateway.queues import Gateway
from rollq_schemas.errors import RollqError
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import on_a_thread, raise_descriptor_limit

# A trainer opens a connection for each rollout of a step, all at once.
_BACKLOG = 4096
# SDKs keep an idle connection for 5 s. A server that closes it at that same moment fails their next call.
_KEEP_ALIVE_SECONDS = 75
# Running requests get this long to end. A stream has stopped its agents before it closes its own gateway.
_SHUTDOWN_SECONDS, _EMBEDDED_SHUTDOWN_SECONDS = 10, 2
# A request that is cut off after that has this long to cancel its job.
_LEAVING_SECONDS = 4
# Accepting a connection, reading its request and starting a handler take the event loop about five turns.
_TURNS_TO_A_HANDLER = 10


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


async def serve(gateway: Gateway, listener: socket.socket, control: socket.socket | None) -> None:
    """The routes that change the fleet are served on `control`, which may be `listener` itself."""
    raise_descriptor_limit()
    app: ASGIApp = main_app(gateway, with_control=control is listener)
    listeners = [listener]
    if control is not None and control is not listener:
        app = _by_socket(app, control, control_app(gateway))
        listeners.append(control)
    server: Any = _server(app, _SHUTDOWN_SECONDS + _LEAVING_SECONDS, log_level="warning")
    # A signal cancels this call. uvicorn would raise it a second time, in the middle of the caller's cleaning up.
    server.capture_signals = contextlib.nullcontext
    serving = asyncio.create_task(server.serve(listeners))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([serving], timeout=_SHUTDOWN_SECONDS)
        # The remaining requests end as if their clients had left, so that their retries go on from their tokens.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving


def _by_socket(app: ASGIApp, listener: socket.socket, second: ASGIApp) -> ASGIApp:
    """One server for two sockets. `second` gets what comes in through `listener`."""
    host, port = listener.getsockname()[:2]
    is_any_address = ipaddress.ip_address(host).is_unspecified

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        address, number = scope["server"]
        is_second = number == port and (address == host or (is_any_address and (":" in address) == (":" in host)))
        await (second if is_second else app)(scope, receive, send)

    return choose


def _server(app: ASGIApp, shutdown_seconds: int, **logging: Any) -> uvicorn.Server:
    timeouts: Any = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": shutdown_seconds}
    return uvicorn.Server(uvicorn.Config(app, lifespan="off", backlog=_BACKLOG, **timeouts, **logging))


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

        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(take_turns(), self._loop))

    async def close(self) -> None:
        self._server.should_exit = True
        await asyncio.wait([asyncio.wrap_future(self._serving)], timeout=2 * _EMBEDDED_SHUTDOWN_SECONDS)
