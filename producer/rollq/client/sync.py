"""The blocking client: `Client` on an event loop of its own, so it works inside a running loop too."""

import asyncio
import concurrent.futures
import contextlib
import copy
import functools
import os
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollq.client.batch import Batch
from rollq.client.client import Client
from rollq.client.weight_calls import Location
from rollq_schemas.errors import RollqError
from rollq_schemas.jobs import Job
from rollq_schemas.results import Delta, Result

P = ParamSpec("P")
T = TypeVar("T")

# An interrupted call has this long to cancel its jobs, which takes at most three seconds.
_CLEAN_UP_SECONDS = 5.0


class LoopThread:
    """An event loop on a thread of its own. Any other thread may run work on it, and block until that ends."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollq", daemon=True)
        self._thread.start()
        self._process = os.getpid()
        self._calls: set[asyncio.Task[Any]] = set()

    @property
    def is_running(self) -> bool:
        return not self._loop.is_closed() and os.getpid() == self._process

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if not self.is_running:
            work.close()
            raise RollqError("this SyncClient is closed, or was made before a fork; make a new one")
        has_ended, cuda = threading.Event(), sys.modules.get("torch.cuda")
        gpu = cuda.current_device() if cuda and cuda.is_initialized() else None

        async def call() -> T:
            if cuda and gpu is not None:
                # The current GPU is a setting of each thread, and an iterator of weights may gather on it.
                cuda.set_device(gpu)
            task = asyncio.current_task()
            assert task is not None
            self._calls.add(task)
            try:
                return await work
            finally:
                self._calls.discard(task)
                has_ended.set()

        future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise RollqError("this SyncClient was closed while the call waited; close it after its last call") from None
        finally:
            # Ctrl-C interrupts only the caller, and the process may end next, so the call gets time to clean up.
            if future.cancel():
                has_ended.wait(_CLEAN_UP_SECONDS)

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        # A generator belongs to the loop on whose thread its first step is made.
        async def step() -> T | None:
            return await anext(items, None)

        try:
            while (item := self.run(step())) is not None:
                yield item
        finally:
            if self.is_running and threading.current_thread() is not self._thread:
                # After Ctrl-C the generator is still handling its cancellation, which closes it.
                with contextlib.suppress(RollqError, RuntimeError):
                    self.run(items.aclose())

    def end_calls(self) -> None:
        """Interrupt the calls of other threads, while the client that they clean up with is still open."""
        self.run(_cancel(lambda: self._calls, _CLEAN_UP_SECONDS))

    def stop(self) -> None:
        self.run(_cancel(asyncio.all_tasks, None))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel(tasks: Callable[[], set[asyncio.Task[Any]]], timeout: float | None) -> None:
    if others := tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=timeout)


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["SyncClient", P], T]:
    @functools.wraps(method)
    def call(self: "SyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.run(method(self._client, *args, **kwargs))

    return call


class SyncBatch:
    """`Batch`, without await."""

    def __init__(self, batch: Batch, thread: LoopThread) -> None:
        self.ids = batch.ids
        self.already_there = batch.already_there
        self._batch = batch
        self._thread = thread

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Result]:
        return self._thread.iterate(self._batch.__aiter__())

    def results(self, timeout: float | None = None) -> list[Result]:
        return self._thread.run(self._batch.results(timeout))


class SyncClient:
    """`Client`, without await. Threads may share it."""

    def __init__(self, url: str | None = None, queue: str | None = None, *, outage_timeout: float = 300) -> None:
        self._client = Client(url, queue, outage_timeout=outage_timeout)
        self.queue = self._client.queue
        self._thread = LoopThread()

    def __repr__(self) -> str:
        return f"Sync{self._client!r}"

    def __enter__(self) -> Self:
        try:
            self._thread.run(self._client.__aenter__())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._thread.is_running and not self._client._is_borrowed:
            self._thread.end_calls()
            self._thread.run(self._client.close())
            self._thread.stop()

    def submit(self, jobs: Job | Iterable[Job], *, timeout: float | None = 60) -> SyncBatch:
        return SyncBatch(self._thread.run(self._client.submit(jobs, timeout=timeout)), self._thread)

    def stream(self, job: Job, *, timeout: float | None = None) -> Iterator[Delta | Result]:
        return self._thread.iterate(self._client.stream(job, timeout=timeout))

    def attach(self, ids: Iterable[str]) -> SyncBatch:
        return SyncBatch(self._client.attach(ids), self._thread)

    def retry(self, ids: str | Iterable[str]) -> SyncBatch:
        return SyncBatch(self._thread.run(self._client.retry(ids)), self._thread)

    def consume(self, group: str, *, timeout: float | None = None) -> Iterator[Result]:
        return self._thread.iterate(self._client.consume(group, timeout=timeout))

    @contextlib.contextmanager
    def sharing_gpus(self, model: Any, folder: Location, *, timeout: float = 600) -> Iterator[None]:
        cycle = self._client.sharing_gpus(model, folder, timeout=timeout)
        self._thread.run(cycle.__aenter__())
        yield
        self._thread.run(cycle.__aexit__(None, None, None))

    @contextlib.contextmanager
    def pin(self, workers: int = 1, *, timeout: float = 600) -> Iterator["SyncClient"]:
        block, pinned = self._client.pin(workers, timeout=timeout), copy.copy(self)
        pinned._client = self._thread.run(block.__aenter__())
        pinned.queue = pinned._client.queue
        try:
            yield pinned
        finally:
            if self._thread.is_running:
                self._thread.run(block.__aexit__(None, None, None))

    generate = _blocking(Client.generate)
    score = _blocking(Client.score)
    _run_or_cancel = _blocking(Client._run_or_cancel)
    result = _blocking(Client.result)
    episode = _blocking(Client.episode)
    cancel = _blocking(Client.cancel)
    purge = _blocking(Client.purge)
    jobs = _blocking(Client.jobs)
    ack = _blocking(Client.ack)
    drop_group = _blocking(Client.drop_group)
    configure = _blocking(Client.configure)
    status = _blocking(Client.status)
    wait_for_workers = _blocking(Client.wait_for_workers)
    pause = _blocking(Client.pause)
    resume = _blocking(Client.resume)
    sleep = _blocking(Client.sleep)
    wake = _blocking(Client.wake)
    reset_prefix_cache = _blocking(Client.reset_prefix_cache)
    start_profile = _blocking(Client.start_profile)
    stop_profile = _blocking(Client.stop_profile)
    collective_rpc = _blocking(Client.collective_rpc)
    health = _blocking(Client.health)
    update_weights = _blocking(Client.update_weights)
    send_weights = _blocking(Client.send_weights)
    publish_model = _blocking(Client.publish_model)
    load_adapter = _blocking(Client.load_adapter)
    unload_adapter = _blocking(Client.unload_adapter)
