"""`gateway`: the queue behind OpenAI's HTTP API."""

import importlib.util
import os
from typing import Annotated

from typer import Option

from rollq.cli.connecting import LONG_OUTAGE_SECONDS, Address
from rollq.cli.terminal import note
from rollq.client import Client
from rollq_schemas.errors import RollqError

_SHUTDOWN_SECONDS = 10


def gateway(
    at: Address,
    host: Annotated[str, Option(metavar="ADDRESS", help="Other than loopback, it needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, metavar="N", help="The port to listen on.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="ROLLQ_API_KEY", metavar="KEY", help="What clients must send.")
    ] = None,
    timeout: Annotated[float, Option(min=0.001, max=1e9, metavar="SECONDS", help="Each request's deadline.")] = 600,
) -> None:
    """Serve OpenAI's HTTP API from a queue."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise RollqError("the gateway needs rollq's `gateway` extra")
    from rollq.gateway.access import is_loopback
    from rollq.gateway.app import Gateway
    from rollq.gateway.server import listen, server

    if not (api_key or is_loopback(host)):
        raise RollqError(f"listening on {host} needs an API key; set ROLLQ_API_KEY")
    try:
        listener = listen(host, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise RollqError(f"cannot listen on {host}:{port} ({reason}); choose another --port or --host") from None

    async def serve(client: Client) -> None:
        app = Gateway(client, api_key, timeout).app
        name = f"[{host}]" if ":" in host else host
        note(f"serving the queue {at.queue} at http://{name}:{listener.getsockname()[1]}/v1")
        await server(app, _SHUTDOWN_SECONDS, log_level="warning").serve([listener])

    with listener:
        at.on_client(serve, LONG_OUTAGE_SECONDS)
