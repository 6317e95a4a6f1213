"""The commands that steer the fleet. Each is one call of the client."""

import enum
import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option

from rollq.bulk.rows import encode_row
from rollq.cli.connecting import Json, Queue, Redis, on_queue
from rollq.cli.terminal import counted, out, print_json, say, table
from rollq.client import Client
from rollq.client.convergence import Reached
from rollq_schemas.errors import ControlError
from rollq_schemas.status import QueueSettings
from rollq_schemas.text import listing

Worker = Annotated[str | None, Option(metavar="ID", help="Only this worker.")]
OneAdapter = Annotated[str | None, Option(metavar="NAME", help="Only this adapter's jobs.")]
Timeout = Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for the workers.")]
NoWait = Annotated[bool, Option("--no-wait", help="Return once the wish is recorded.")]
Rollback = Annotated[bool, Option("--rollback", help="Allow a version that is not above the present one.")]
Version = Annotated[int, Argument(metavar="VERSION", help="A number above the present one.")]
Source = Annotated[str, Argument(metavar="SOURCE", help="A folder as the workers see it, a Hub id or an fsspec URL.")]
Name = Annotated[str, Argument(metavar="NAME", help="What jobs call the adapter.")]

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?)B?|B)?", re.IGNORECASE)


class PauseMode(enum.Enum):
    wait = "wait"
    freeze = "freeze"
    handback = "handback"


class SleepMode(enum.Enum):
    wait = "wait"
    handback = "handback"


class UpdateMode(enum.Enum):
    drain = "drain"
    interrupt = "interrupt"


class Memory(enum.Enum):
    weights = "weights"
    kv_cache = "kv_cache"


def _reach(
    redis: str | None, queue: str, as_json: bool, what: str, call: Callable[[Client], Awaitable[Reached]]
) -> None:
    reached = on_queue(redis, queue, call)
    if as_json:
        print_json(reached)
    elif reached.workers:
        say(f"{what} on {counted(len(reached.workers), 'worker')}: {listing(reached.workers, 5)}")
    else:
        say(f"recorded for the queue {queue!r}: {what}; no worker has confirmed it")


def pause(
    mode: Annotated[
        PauseMode, Option(help="Running jobs finish, stand still, or return to the queue.")
    ] = PauseMode.wait,
    clear_cache: Annotated[bool, Option("--clear-cache", help="Empty the prefix cache too.")] = False,
    worker: Worker = None,
    adapter: OneAdapter = None,
    timeout: Timeout = 600,
    no_wait: NoWait = False,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Start no more jobs."""

    def call(client: Client) -> Awaitable[Reached]:
        return client.pause(
            mode.value, clear_cache=clear_cache, worker=worker, adapter=adapter, timeout=timeout, wait=not no_wait
        )

    _reach(redis, queue, as_json, "paused", call)


def resume(
    worker: Worker = None,
    adapter: OneAdapter = None,
    timeout: Timeout = 600,
    no_wait: NoWait = False,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Undo a pause."""

    def call(client: Client) -> Awaitable[Reached]:
        return client.resume(worker=worker, adapter=adapter, timeout=timeout, wait=not no_wait)

    _reach(redis, queue, as_json, "resumed", call)


def update_weights(
    version: Version,
    source: Source,
    mode: Annotated[
        UpdateMode, Option(help="Running rollouts finish on the old weights, or go on under the new.")
    ] = UpdateMode.drain,
    rollback: Rollback = False,
    wake: Annotated[bool, Option("--wake", help="End a sleep in the same step.")] = False,
    timeout: Timeout = 600,
    no_wait: NoWait = False,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Move the fleet to a checkpoint."""

    def call(client: Client) -> Awaitable[Reached]:
        return client.update_weights(
            version, source, mode=mode.value, rollback=rollback, wake=wake, timeout=timeout, wait=not no_wait
        )

    _reach(redis, queue, as_json, f"version {version}", call)


def load_adapter(
    name: Name,
    version: Version,
    source: Source,
    rollback: Rollback = False,
    timeout: Timeout = 600,
    no_wait: NoWait = False,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Load or replace a LoRA adapter."""

    def call(client: Client) -> Awaitable[Reached]:
        return client.load_adapter(name, version, source, rollback=rollback, timeout=timeout, wait=not no_wait)

    _reach(redis, queue, as_json, f"{name} version {version}", call)


def unload_adapter(
    name: Name,
    timeout: Timeout = 600,
    no_wait: NoWait = False,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Unload an adapter. Its running jobs finish, and its waiting jobs fail."""
    _reach(
        redis, queue, as_json, f"{name} unloaded", lambda c: c.unload_adapter(name, timeout=timeout, wait=not no_wait)
    )


def sleep(
    level: Annotated[
        int, Option(min=1, max=2, metavar="1|2", help="1 moves the weights to the CPU; 2 drops them.")
    ] = 1,
    mode: Annotated[SleepMode, Option(help="Running jobs finish, or return to the queue.")] = SleepMode.wait,
    worker: Worker = None,
    timeout: Timeout = 600,
    no_wait: NoWait = False,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Free the GPUs' memory."""

    def call(client: Client) -> Awaitable[Reached]:
        return client.sleep(1 if level == 1 else 2, mode=mode.value, worker=worker, timeout=timeout, wait=not no_wait)

    _reach(redis, queue, as_json, "asleep", call)


def wake(
    only: Annotated[Memory | None, Option(help="Take back just this memory. Jobs need both.")] = None,
    worker: Worker = None,
    timeout: Timeout = 600,
    no_wait: NoWait = False,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """End a sleep."""

    def call(client: Client) -> Awaitable[Reached]:
        return client.wake([only.value] if only else None, worker=worker, timeout=timeout, wait=not no_wait)

    _reach(redis, queue, as_json, f"{only.value} awake" if only else "awake", call)


def reset_prefix_cache(
    worker: Worker = None, timeout: Timeout = 60, redis: Redis = None, queue: Queue = "default"
) -> None:
    """Empty the engines' prefix caches."""
    on_queue(redis, queue, lambda client: client.reset_prefix_cache(worker=worker, timeout=timeout))
    say("the prefix cache is empty")


def start_profile(worker: Worker = None, timeout: Timeout = 60, redis: Redis = None, queue: Queue = "default") -> None:
    """Start vLLM's profiler."""
    on_queue(redis, queue, lambda client: client.start_profile(worker=worker, timeout=timeout))
    say("profiling; `rollq profile stop` writes the traces")


def stop_profile(worker: Worker = None, timeout: Timeout = 600, redis: Redis = None, queue: Queue = "default") -> None:
    """Stop it and write the traces."""
    on_queue(redis, queue, lambda client: client.stop_profile(worker=worker, timeout=timeout))
    say("the traces are where each worker's --profiler-config says")


def health(
    worker: Worker = None, timeout: Timeout = 10, redis: Redis = None, queue: Queue = "default", as_json: Json = False
) -> None:
    """Ask every engine whether it is well."""
    problems = on_queue(redis, queue, lambda client: client.health(worker=worker, timeout=timeout))
    if not problems:
        raise ControlError(f"no worker of the queue {queue!r} has an engine; see `rollq status`")
    if as_json:
        print_json(problems)
    else:
        out.print(table(("", ""), ((id, problem or "healthy") for id, problem in sorted(problems.items()))))
    raise typer.Exit(1 if any(problems.values()) else 0)


def rpc(
    method: Annotated[str, Argument(metavar="METHOD", help="One that the workers' --allow-rpc lists.")],
    args: Annotated[str, Option(metavar="JSON", help="A list.")] = "[]",
    kwargs: Annotated[str, Option(metavar="JSON", help="An object.")] = "{}",
    worker: Worker = None,
    timeout: Timeout = 60,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Call a method on every engine rank."""
    given = _parse("--args", args, list), _parse("--kwargs", kwargs, dict)
    replies = on_queue(
        redis, queue, lambda client: client.collective_rpc(method, *given, worker=worker, timeout=timeout)
    )
    if as_json:
        print_json(replies)
    else:
        out.print(table(("", ""), ((id, encode_row(ranks).decode()) for id, ranks in sorted(replies.items()))))


def configure(
    retention: Annotated[float | None, Option(metavar="SECONDS", help="How long ended jobs are kept.")] = None,
    max_queued: Annotated[int | None, Option(metavar="N", help="Jobs that may wait.")] = None,
    result_budget: Annotated[str | None, Option(metavar="SIZE", help="Of results in Redis, such as 8GiB.")] = None,
    redis: Redis = None,
    queue: Queue = "default",
    as_json: Json = False,
) -> None:
    """Show or change the queue's limits."""
    budget = None if result_budget is None else _bytes(result_budget)

    async def call(client: Client) -> QueueSettings:
        if (retention, max_queued, budget) != (None, None, None):
            await client.configure(retention=retention, max_queued=max_queued, result_budget=budget)
        return (await client.status()).settings

    limits = on_queue(redis, queue, call)
    if as_json:
        print_json(limits)
    else:
        say(f"retention      {limits.retention:,.10g} s")
        say(f"max-queued     {limits.max_queued:,} jobs")
        say(f"result-budget  {limits.result_budget:,} bytes")


def _parse(option: str, text: str, kind: type) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{option} must be a JSON {'list' if kind is list else 'object'}: {error}") from None


def _bytes(size: str) -> int:
    if not (match := _SIZE.fullmatch(size)):
        raise ValueError(f"--result-budget cannot be {size!r}; write bytes, or a size such as 500MB or 8GiB")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("KMGT".index(unit.upper()) + 1 if unit else 0))
