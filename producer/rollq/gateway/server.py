"""The socket and the HTTP server of a gateway."""

import ipaddress
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

_BACKLOG = 4096
# SDKs keep an idle connection for 5 s. A server that closes it at that same moment fails their next call.
_KEEP_ALIVE_SECONDS = 75


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    # Connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def with_a_second(app: ASGIApp, listener: socket.socket, second: ASGIApp) -> ASGIApp:
    """One server for two sockets. `second` gets what comes in through `listener`."""
    host, port = listener.getsockname()[:2]
    is_any_address = ipaddress.ip_address(host).is_unspecified

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        address, number = scope["server"]
        is_second = number == port and (address == host or (is_any_address and (":" in address) == (":" in host)))
        await (second if is_second else app)(scope, receive, send)

    return choose


def server(app: ASGIApp, shutdown_seconds: int, **logging: Any) -> uvicorn.Server:
    timeouts: Any = {"timeout_keep_alive": _KEEP_ALIVE_SECONDS, "timeout_graceful_shutdown": shutdown_seconds}
    return uvicorn.Server(uvicorn.Config(app, lifespan="off", backlog=_BACKLOG, **timeouts, **logging))
