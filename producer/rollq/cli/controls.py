"""The commands that steer the fleet. Each is one call of the client."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from typer import Argument, Option

from rollq.bulk.rows import encode_row
from rollq.cli.command import Address, Report, say, table
from rollq.client import Client
from rollq.convergence import Reached
from rollq_schemas.control import PauseMode, UpdateMode, WakeTag
from rollq_schemas.status import QueueSettings
from rollq_schemas.text import counted, listing

Worker = Annotated[str | None, Option(metavar="ID", help="Only this worker.")]
OneAdapter = Annotated[str | None, Option(metavar="NAME", help="Only this adapter's jobs.")]
Timeout = Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for the workers.")]
Rollback = Annotated[bool, Option("--rollback", help="Allow a version that is not above the present one.")]
Version = Annotated[int, Argument(metavar="VERSION", help="A number above the present one.")]
Source = Annotated[str, Argument(metavar="SOURCE", help="A folder as the workers see it, a Hub id or an fsspec URL.")]
Name = Annotated[str, Argument(metavar="NAME", help="What jobs call the adapter.")]

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?)B?|B)?", re.IGNORECASE)


@dataclass
class Waiting(Address):
    """The options of a command that waits for the workers to follow."""

    timeout: Timeout = 600
    no_wait: Annotated[bool, Option("--no-wait", help="Return once the change is recorded.")] = False

    def reach(self, what: str, call: Callable[..., Awaitable[Reached]], *args: Any, **options: Any) -> Report:
        reached = self.on_client(lambda c: call(c, *args, **options, timeout=self.timeout, wait=not self.no_wait))
        if not reached.workers:
            return Report(reached, [f"recorded for the queue {self.queue!r}: {what}; no worker has confirmed it"])
        lines = [f"{what} on {counted(len(reached.workers), 'worker')}: {listing(reached.workers, 5)}"]
        if reached.lagging:
            lines.append(f"not yet on {listing(reached.lagging, 5)}; `rollq status` says why")
        return Report(reached, lines)


def pause(
    *,
    mode: Annotated[PauseMode, Option(help="Running jobs finish, stand still, or return to the queue.")] = "wait",
    clear_cache: Annotated[bool, Option("--clear-cache", help="Empty the prefix cache too.")] = False,
    worker: Worker = None,
    adapter: OneAdapter = None,
    fleet: Waiting,
) -> Report:
    """Start no more jobs."""
    return fleet.reach("paused", Client.pause, mode, clear_cache=clear_cache, worker=worker, adapter=adapter)


def resume(*, worker: Worker = None, adapter: OneAdapter = None, fleet: Waiting) -> Report:
    """Undo a pause."""
    return fleet.reach("resumed", Client.resume, worker=worker, adapter=adapter)


def update_weights(
    version: Version,
    source: Source,
    *,
    mode: Annotated[
        UpdateMode, Option(help="Running rollouts finish on the old weights, or go on under the new.")
    ] = "drain",
    keep_cache: Annotated[
        bool, Option("--keep-cache", help="With interrupt: they go on over their old KV cache, and are marked.")
    ] = False,
    rollback: Rollback = False,
    wake: Annotated[bool, Option("--wake", help="End a sleep in the same step.")] = False,
    fleet: Waiting,
) -> Report:
    """Move the fleet to a checkpoint."""
    options = {"mode": mode, "keep_cache": keep_cache, "rollback": rollback, "wake": wake}
    return fleet.reach(f"version {version}", Client.update_weights, version, source, **options)


def load_adapter(name: Name, version: Version, source: Source, *, rollback: Rollback = False, fleet: Waiting) -> Report:
    """Load or replace a LoRA adapter."""
    return fleet.reach(f"{name} version {version}", Client.load_adapter, name, version, source, rollback=rollback)


def unload_adapter(name: Name, fleet: Waiting) -> Report:
    """Unload an adapter. Its running jobs finish, and its waiting jobs fail."""
    return fleet.reach(f"{name} unloaded", Client.unload_adapter, name)


def sleep(
    *,
    level: Annotated[
        int, Option(min=1, max=2, metavar="1|2", help="1 moves the weights to the CPU; 2 drops them.")
    ] = 1,
    mode: Annotated[Literal["wait", "handback"], Option(help="Running jobs finish, or return to the queue.")] = "wait",
    worker: Worker = None,
    fleet: Waiting,
) -> Report:
    """Free the GPUs' memory."""
    return fleet.reach("asleep", Client.sleep, level, mode=mode, worker=worker)


def wake(
    *,
    only: Annotated[WakeTag | None, Option(help="Take back just this memory. Jobs need both.")] = None,
    worker: Worker = None,
    fleet: Waiting,
) -> Report:
    """End a sleep."""
    return fleet.reach(f"{only} awake" if only else "awake", Client.wake, only, worker=worker)


def reset_prefix_cache(at: Address, worker: Worker = None, timeout: Timeout = 60) -> None:
    """Empty the engines' prefix caches."""
    at.on_client(lambda client: client.reset_prefix_cache(worker=worker, timeout=timeout))
    say("the prefix cache is empty")


def start_profile(at: Address, worker: Worker = None, timeout: Timeout = 60) -> None:
    """Start vLLM's profiler."""
    at.on_client(lambda client: client.start_profile(worker=worker, timeout=timeout))
    say("profiling; `rollq profile stop` writes the traces")


def stop_profile(at: Address, worker: Worker = None, timeout: Timeout = 600) -> None:
    """Stop it and write the traces."""
    at.on_client(lambda client: client.stop_profile(worker=worker, timeout=timeout))
    say("the traces are where each worker's --profiler-config says")


def rpc(
    method: Annotated[str, Argument(metavar="METHOD", help="One that the workers' --allow-rpc lists.")],
    args: Annotated[str, Option(metavar="JSON", help="A list.")] = "[]",
    kwargs: Annotated[str, Option(metavar="JSON", help="An object.")] = "{}",
    *,
    worker: Worker = None,
    timeout: Timeout = 60,
    at: Address,
) -> Report:
    """Call a method on every engine rank."""
    given = _parse("--args", args, list), _parse("--kwargs", kwargs, dict)
    replies = at.on_client(lambda client: client.collective_rpc(method, *given, worker=worker, timeout=timeout))
    rows = ((id, encode_row(ranks).decode()) for id, ranks in sorted(replies.items()))
    return Report(replies, [table(("", ""), rows)])


def configure(
    at: Address,
    retention: Annotated[float | None, Option(metavar="SECONDS", help="How long read results are kept.")] = None,
    max_queued: Annotated[int | None, Option(metavar="N", help="Jobs that may wait.")] = None,
    result_budget: Annotated[str | None, Option(metavar="SIZE", help="Of ended jobs' results, such as 8GiB.")] = None,
    backlog_budget: Annotated[str | None, Option(metavar="SIZE", help="Of unfinished jobs and checkpoints.")] = None,
    max_retained: Annotated[int | None, Option(metavar="N", help="Jobs remembered after they were read.")] = None,
) -> Report:
    """Show or change the queue's limits."""
    changes: dict[str, Any] = {"retention": retention, "max_queued": max_queued, "max_retained": max_retained}
    changes["result_budget"] = None if result_budget is None else _bytes("--result-budget", result_budget)
    changes["backlog_budget"] = None if backlog_budget is None else _bytes("--backlog-budget", backlog_budget)

    async def call(client: Client) -> QueueSettings:
        if any(value is not None for value in changes.values()):
            await client.configure(**changes)
        return (await client.status()).settings

    limits = at.on_client(call)
    lines = [
        f"retention      {limits.retention:,.10g} s",
        f"max-queued     {limits.max_queued:,} jobs",
        f"result-budget  {limits.result_budget:,} bytes",
        f"backlog-budget {limits.backlog_budget:,} bytes",
        f"max-retained   {limits.max_retained:,} jobs",
    ]
    return Report(limits, lines)


def _parse(option: str, text: str, kind: type) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"{option} must be a JSON {'list' if kind is list else 'object'}: {error}") from None


def _bytes(option: str, size: str) -> int:
    if not (match := _SIZE.fullmatch(size)):
        raise ValueError(f"{option} cannot be {size!r}; write bytes, or a size such as 500MB or 8GiB")
    number, unit, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** ("KMGT".index(unit.upper()) + 1 if unit else 0))
