"""The calls of `Client` that watch and steer the fleet."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, get_args

import msgspec

from rollq import convergence
from rollq.convergence import Goal, Reached
from rollq_schemas.codec.jobs import check_name
from rollq_schemas.control import (
    SLEEP_REFUSAL,
    WAKE_TAGS,
    Command,
    ControlRecord,
    PauseMode,
    Reply,
    Sleep,
    WakeTag,
    adapter_pause_field,
    scoped_field,
)
from rollq_schemas.errors import ControlError, ControlTimeout, WaitTimeout
from rollq_schemas.jobs import new_id
from rollq_schemas.queue import Queue
from rollq_schemas.queue.control import Change, Snapshot, as_json
from rollq_schemas.status import QueueStatus, WorkerStatus
from rollq_schemas.text import listing

log = logging.getLogger("rollq")


def checked_name(what: str, name: str) -> str:
    check_name(what, name)
    return name


class ControlCalls:
    """Calls that take `worker` act on that one alone, and otherwise on the whole fleet."""

    _queue: Queue

    async def status(self) -> QueueStatus:
        return (await self._snapshot(tags=True)).status

    async def _snapshot(self, *, tags: bool = False) -> Snapshot:
        seen = await (await self._queue.ready()).control.snapshot(tags=tags)
        if seen.control.pin != self._queue.control.pin:
            raise ControlError(f"the pin of {self._queue.name!r} has ended, or never stood; make one with Client.pin")
        return seen

    async def wait_for_workers(self, count: int = 1, *, timeout: float = 600) -> list[WorkerStatus]:
        """Wait until `count` workers have an engine and have caught up with the wanted state."""
        began, ready, unhealthy = time.monotonic(), [], ""
        try:
            async with asyncio.timeout(max(timeout, 0.05)):
                async for seen in convergence.snapshots(self._queue):
                    ready = [w for w in seen.status.workers if w.state in ("serving", "paused", "asleep")]
                    if len(ready) >= count:
                        break
                    unhealthy = "".join(f"; {w.id} takes no jobs: {w.unfit}" for w in seen.status.workers if w.unfit)
                    if time.monotonic() - began > 2:
                        why = f"{len(ready)} are ready, of {len(seen.status.workers)} live ones{unhealthy}"
                        if seen.status.workers:
                            self._queue.notify(logging.INFO, f"{count} workers", why)
                        else:
                            self._queue.notify(logging.WARNING, f"{count} workers", f"{why}; {seen.status.obstacle}")
        except TimeoutError:
            why = unhealthy or await self._queue.explanation()
            raise WaitTimeout(f"{len(ready)} of {count} workers were ready after {timeout:g} s{why}") from None
        return ready

    async def pause(
        self,
        mode: PauseMode = "wait",
        *,
        clear_cache: bool = False,
        worker: str | None = None,
        adapter: str | None = None,
        timeout: float = 600,
        wait: bool = True,
    ) -> Reached:
        """Start no more jobs. Running ones finish (`wait`), stand still (`freeze`) or return to the
        queue with their tokens (`handback`). With `adapter`, only that adapter's jobs are held.
        """
        if mode not in get_args(PauseMode):
            raise ValueError(f"mode must be 'wait', 'freeze' or 'handback', not {mode!r}")
        if adapter is not None:
            if mode != "wait" or clear_cache or worker is not None:
                raise ValueError("an adapter is paused on the whole fleet, and its running jobs finish")
            field = adapter_pause_field(checked_name("adapter", adapter))
            goal = Goal(
                f"pausing {adapter!r}", lambda c: adapter in c.paused_adapters, lambda w: adapter not in w.busy_adapters
            )
            return await self._set(field, "wait", goal, timeout, wait)
        if clear_cache and not wait:
            raise ValueError("clear_cache needs wait=True, because the cache is cleared once the workers have paused")

        def has_paused(status: WorkerStatus) -> bool:
            return status.jobs == 0 or (mode == "freeze" and status.frozen)

        began, goal = time.monotonic(), Goal("the pause", lambda c: worker in c.pauses, has_paused, worker)
        reached = await self._set(scoped_field("paused", worker), mode, goal, timeout, wait)
        if clear_cache and reached.workers:
            await self.reset_prefix_cache(worker=worker, timeout=max(1, timeout - (time.monotonic() - began)))
        return reached

    async def resume(
        self, *, worker: str | None = None, adapter: str | None = None, timeout: float = 600, wait: bool = True
    ) -> Reached:
        """Undo the `pause` that had the same `worker` or `adapter`."""
        if worker is not None and adapter is not None:
            raise ValueError("give a worker or an adapter, not both")

        def plan(seen: Snapshot) -> Change:
            _require_scope(seen, worker, seen.control.pauses, "the whole queue is paused; resume it")
            if worker is None and adapter is None and (alone := sorted(filter(None, seen.control.pauses))):
                log.warning("these workers were paused alone, and stay so until each is resumed: %s", listing(alone))
            return Change({scoped_field("paused", worker) if adapter is None else adapter_pause_field(adapter): ""})

        def holds(control: ControlRecord) -> bool:
            return worker not in control.pauses if adapter is None else adapter not in control.paused_adapters

        return await convergence.reach(
            self._queue, plan, Goal("resuming", holds, lambda _: True, worker), timeout, wait
        )

    async def sleep(
        self,
        level: Literal[1, 2] = 1,
        *,
        mode: Literal["wait", "handback"] = "wait",
        worker: str | None = None,
        timeout: float = 600,
        wait: bool = True,
    ) -> Reached:
        """Free GPU memory once running jobs are out. Level 1 moves the weights to the CPU; 2 drops them."""
        if type(level) is not int or level not in (1, 2) or mode not in ("wait", "handback"):
            raise ValueError(f"level must be 1 or 2 and mode 'wait' or 'handback', not {level!r} and {mode!r}")

        def holds(control: ControlRecord) -> bool:
            return worker in control.sleeps and not control.sleeps[worker].awake

        def check(workers: list[WorkerStatus]) -> None:
            if reasons := {w.id: w.refused[SLEEP_REFUSAL] for w in workers if SLEEP_REFUSAL in w.refused}:
                raise convergence.refusal("some workers cannot sleep, and only take no jobs until wake", reasons)

        # An engine that is still starting holds memory too.
        goal = Goal(
            "the sleep",
            holds,
            lambda w: w.state == "asleep" and not w.jobs,
            worker,
            includes_starting=True,
            check=check,
        )
        return await self._set(scoped_field("asleep", worker), as_json(Sleep(level, mode)), goal, timeout, wait)

    async def wake(
        self,
        tags: Iterable[WakeTag] | None = None,
        *,
        worker: str | None = None,
        timeout: float = 600,
        wait: bool = True,
    ) -> Reached:
        """Take back the memory for `weights`, `kv_cache` or both. Jobs start once both are awake."""
        reached = await self._wake(tags, worker, timeout, wait)
        woken = (w for w in (await self.status()).workers if w.id in reached.workers)
        if reasons := {w.id: w.detail or "" for w in woken if w.state == "needs_weights"}:
            raise convergence.refusal("some workers woke without weights", reasons)
        return reached

    async def _wake(self, tags: Iterable[WakeTag] | None, worker: str | None, timeout: float, wait: bool) -> Reached:
        waking = WAKE_TAGS if tags is None else frozenset([tags] if isinstance(tags, str) else tags)
        if not waking <= WAKE_TAGS:
            raise ValueError(f"the tags are 'weights' and 'kv_cache', not {listing(map(repr, waking - WAKE_TAGS))}")

        def plan(seen: Snapshot) -> Change:
            sleeps, fields = seen.control.sleeps, {}
            _require_scope(seen, worker, sleeps, "the whole fleet is asleep; wake it")
            for scope in sleeps.keys() if worker is None else sleeps.keys() & {worker}:
                awake = sleeps[scope].awake | waking
                partly = as_json(msgspec.structs.replace(sleeps[scope], awake=awake))
                fields[scoped_field("asleep", scope)] = "" if awake == WAKE_TAGS else partly
            return Change(fields)

        def is_up(status: WorkerStatus) -> bool:
            return (
                "weights" not in waking or status.weights_id is not None or status.state in ("needs_weights", "asleep")
            )

        def holds(control: ControlRecord) -> bool:
            return (asleep := control.sleeps.get(worker)) is None or waking <= asleep.awake

        return await convergence.reach(self._queue, plan, Goal("waking", holds, is_up, worker), timeout, wait)

    async def reset_prefix_cache(self, *, worker: str | None = None, timeout: float = 60) -> None:
        await self._command(Command(new_id(), "reset_prefix_cache"), worker, timeout)

    async def start_profile(self, *, worker: str | None = None, timeout: float = 60) -> None:
        """Traces go where the worker's `--profiler-config` says."""
        await self._command(Command(new_id(), "start_profile"), worker, timeout)

    async def stop_profile(self, *, worker: str | None = None, timeout: float = 600) -> None:
        await self._command(Command(new_id(), "stop_profile"), worker, timeout)

    async def collective_rpc(
        self,
        method: str,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        worker: str | None = None,
        timeout: float = 60,
    ) -> dict[str, list[Any]]:
        """Call a method on every engine rank, if `--allow-rpc` lists it. Values travel as JSON."""
        return await self._command(Command(new_id(), "rpc", method, list(args), dict(kwargs or {})), worker, timeout)

    async def health(self, *, worker: str | None = None, timeout: float = 10) -> dict[str, str | None]:
        """For each live worker, what is wrong with its engine or its settings, or None if nothing is."""
        replies, silent = await self._ask(Command(new_id(), "health"), worker, timeout)
        problems, seen = {id: reply.error for id, reply in replies.items()}, await self._snapshot()
        lagging = (w for w in convergence.engaged(seen, worker) if w.lag and w.state != "draining")
        problems |= {w.id: problems.get(w.id) or f"it {w.lag}" for w in lagging}
        problems |= {id: f"it {problem}" for id, problem in seen.status.outdated.items() if id in problems}
        return problems | dict.fromkeys(silent, f"no answer within {timeout:g} s")

    async def _set(self, field: str, value: str, goal: Goal, timeout: float, wait: bool) -> Reached:
        def plan(seen: Snapshot) -> Change:
            _require_worker(seen, goal.worker)
            return Change({field: value})

        return await convergence.reach(self._queue, plan, goal, timeout, wait)

    async def _command(self, command: Command, worker: str | None, timeout: float) -> dict[str, Any]:
        replies, silent = await self._ask(command, worker, timeout)
        if silent:
            message = f"{listing(silent)} did not answer {command.name} within {timeout:g} s"
            raise ControlTimeout(message, dict.fromkeys(silent, "no answer"))
        if not replies:
            raise ControlError(f"no live worker could run {command.name}; start one with `rollq worker`")
        if errors := {id: reply.error for id, reply in replies.items() if reply.error}:
            raise convergence.refusal(f"{command.name} failed", errors)
        return {id: reply.value for id, reply in replies.items()}

    async def _ask(self, command: Command, worker: str | None, timeout: float) -> tuple[dict[str, Reply], list[str]]:
        """The replies, and the workers that gave none."""
        control, deadline = (await self._queue.ready()).control, time.monotonic() + timeout
        before = await control.snapshot()
        _require_worker(before, worker)
        # A stalled worker's health is known, and its next weights come with a cache salt of their own.
        is_spared = worker is None and command.name in ("health", "reset_prefix_cache")
        spared = convergence.stalled(before) if is_spared else set()
        asked = [w.id for w in convergence.engaged(before, worker) if w.id not in spared]
        await control.send_command(asked, command)
        try:
            async for seen in convergence.snapshots(self._queue):
                replies = await control.read_replies(command.id)
                silent = [id for id in asked if id not in replies]
                if time.monotonic() > deadline or not any(w.id in silent for w in seen.status.workers):
                    break
        finally:
            await control.drop_command(asked, command)
        return replies, silent


def _require_worker(seen: Snapshot, worker: str | None) -> None:
    live = [w.id for w in seen.status.workers]
    if worker is not None and worker not in live:
        raise ControlError(f"there is no live worker {worker!r}; the live ones are: {listing(live) or 'none'}")


def _require_scope(seen: Snapshot, worker: str | None, scopes: Collection[str | None], remedy: str) -> None:
    """A pause or a sleep of the whole fleet cannot be ended for one worker."""
    if worker is not None and worker not in scopes:
        _require_worker(seen, worker)
        if None in scopes:
            raise ControlError(f"{remedy} without naming a worker")
