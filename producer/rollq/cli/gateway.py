"""`gateway`: queues behind the HTTP API of `vllm serve`."""

import contextlib
import importlib.util
import os
import socket
from typing import Annotated, Any

from typer import Option

from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Address, RedisUrl
from rollq.cli.terminal import note
from rollq.client import Client
from rollq_schemas.errors import RollqError

_SHUTDOWN_SECONDS = 10
_PORT: Any = {"min": 0, "max": 65_535, "metavar": "N"}


def gateway(
    redis: RedisUrl = None,
    queue: Annotated[
        list[str], Option(envvar="ROLLQ_QUEUE", metavar="NAME", help="Repeat it to serve several, by `model`.")
    ] = ["default"],  # noqa: B006 (Typer reads the default from here.)
    host: Annotated[str, Option(metavar="ADDRESS", help="Other than loopback, it needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(**_PORT, help="The port to listen on.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="ROLLQ_API_KEY", metavar="KEY", help="What clients must send.")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, max=1e9, metavar="SECONDS", help="Each request's deadline.")] = 600,
    control: Annotated[
        bool, Option("--control", help="Also serve the routes that pause the first queue and change its weights.")
    ] = False,
    control_host: Annotated[
        str | None, Option(metavar="ADDRESS", help="Serve those routes only at this address, with no key.")
    ] = None,
    control_port: Annotated[
        int | None, Option(**_PORT, help="Serve those routes only on this port, with no key.")
    ] = None,
) -> None:
    """Stand in for `vllm serve`, with a queue's workers behind it."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise RollqError("the gateway needs rollq's `gateway` extra")
    from rollq.gateway.access import is_loopback
    from rollq.gateway.app import Gateway
    from rollq.gateway.server import server, with_a_second

    if not (api_key or is_loopback(host)):
        raise RollqError(f"listening on {host} needs an API key; set ROLLQ_API_KEY")
    is_apart = control_host is not None or control_port is not None
    if is_apart and not control:
        raise RollqError("--control-host and --control-port say where the routes of --control go; add --control")
    control_host = control_host or "127.0.0.1"
    first, *others = dict.fromkeys(queue)

    async def serve(client: Client) -> None:
        async with contextlib.AsyncExitStack() as stack:
            clients = [
                await stack.enter_async_context(Client(redis, name, outage_timeout=LONG_OUTAGE_SECONDS))
                for name in others
            ]
            routes = Gateway(client, api_key, timeout, others=clients, control=control and not is_apart)
            app: Any = routes.app
            if is_apart:
                app = with_a_second(app, listeners[1], routes.control_app(on_loopback=is_loopback(control_host)))
                note(f"trainers control {first} at {_url(listeners[1])}, with no key")
            note(f"serving the queue {' and '.join([first, *others])} at {_url(listeners[0])}/v1")
            await server(app, _SHUTDOWN_SECONDS, log_level="warning").serve(listeners)

    with contextlib.ExitStack() as sockets:
        listeners = [sockets.enter_context(_listen(host, port, "--port or --host"))]
        if is_apart:
            where = control_host, port if control_port is None else control_port
            listeners.append(sockets.enter_context(_listen(*where, "--control-port or --control-host")))
        Address(redis, first).on_client(serve, LONG_OUTAGE_SECONDS)


def _listen(host: str, port: int, flags: str) -> socket.socket:
    from rollq.gateway.server import listen

    try:
        return listen(host, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise RollqError(f"cannot listen on {host}:{port} ({reason}); choose another {flags}") from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
