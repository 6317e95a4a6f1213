"""`gateway`: queues behind the HTTP API of `vllm serve`."""

import contextlib
import importlib.util
from typing import Annotated, Any

from typer import Option

from rollq.cli.command import LONG_OUTAGE_SECONDS, Address, RedisUrl, note
from rollq.client import Client
from rollq_schemas.errors import RollqError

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
    control_key: Annotated[
        str | None,
        Option(envvar="ROLLQ_CONTROL_KEY", metavar="KEY", help="What trainers must send. Keep it from agents."),
    ] = None,
    timeout: Annotated[
        float, Option(min=0.001, max=1e9, metavar="SECONDS", help="How long a request may stall, or delay a stop.")
    ] = 600,
    control: Annotated[
        bool, Option("--control", help="Also serve the routes that pause the queues and change their weights.")
    ] = False,
    control_host: Annotated[
        str | None, Option(metavar="ADDRESS", help="Serve those routes only at this address.")
    ] = None,
    control_port: Annotated[int | None, Option(**_PORT, help="Serve those routes only on this port.")] = None,
) -> None:
    """Stand in for `vllm serve`, with a queue's workers behind it."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn", "uvloop", "prometheus_client"))):
        raise RollqError("the gateway needs rollq's `gateway` extra")
    import uvloop

    from rollq.gateway.control_key import VARIABLE, checked_control_key
    from rollq.gateway.queues import Gateway
    from rollq.gateway.requests import is_loopback
    from rollq.gateway.server import listen, serve, url_of

    if not (api_key or is_loopback(host)):
        raise RollqError(f"listening on {host} needs an API key; set ROLLQ_API_KEY")
    is_apart = control_host is not None or control_port is not None
    if is_apart and not control:
        raise RollqError("--control-host and --control-port say where the routes of --control go; add --control")
    control_key, trainers_host = checked_control_key(control_key, api_key), control_host or "127.0.0.1"
    if control and not control_key and (not is_loopback(trainers_host) or (api_key and not is_apart)):
        where = f"on {trainers_host}" if is_apart else "beside an API key"
        raise RollqError(f"--control {where} needs a control key; set {VARIABLE}, and give trainers http://GATEWAY/KEY")
    first, *others = dict.fromkeys(queue)
    listener = trainers = listen(host, port, "; choose another --port or --host")
    if is_apart:
        remedy = "; choose another --control-port or --control-host"
        trainers = listen(trainers_host, port if control_port is None else control_port, remedy)

    async def announce(clients: list[Client]) -> None:
        for client in clients:
            client._queue.wait_for_a_first_answer()
        for client in clients:
            await client._queue.ready()
        if control:
            how = "/KEY, with the control key" if control_key else f", as can any process here until you set {VARIABLE}"
            note(f"trainers control {first} at {url_of(trainers)}{how}")
        note(f"serving the queue {' and '.join([first, *others])} at {url_of(listener)}/v1")

    async def run(client: Client) -> None:
        async with contextlib.AsyncExitStack() as stack:
            clients = [client, *(Client(redis, name) for name in others)]
            for other in clients[1:]:
                stack.push_async_callback(other.close)
            # It answers its probes while it waits for Redis.
            served = Gateway(clients, api_key, timeout, control_key=control_key)
            await serve(served, listener, trainers if control else None, announce(clients))

    Address(redis, first).on_client(run, LONG_OUTAGE_SECONDS, checks=False, new_loop=uvloop.new_event_loop)
