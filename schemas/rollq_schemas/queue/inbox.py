"""Hearing that jobs have ended, and fetching their results: small ones a page at a time, and large ones side by side.

A download that is slow, or fails and is tried again, keeps no other result waiting.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np
from msgspec import Struct

from rollq_schemas import blobs
from rollq_schemas.codec.envelope import Buffer
from rollq_schemas.codec.jobs import EncodedJob, decode_job
from rollq_schemas.codec.results import decode_result
from rollq_schemas.errors import CorruptRecord, RollqError, UnreadableStore
from rollq_schemas.queue.connection import READ_BYTES, Connection
from rollq_schemas.queue.jobs import parse_job_status
from rollq_schemas.queue.scripts import BATCH_JOBS, batches
from rollq_schemas.results import NO_TOKENS, TERMINAL_STATES, Failure, Result, TerminalState
from rollq_schemas.runtime.tasks import Pulse, Supervisor, off_loop
from rollq_schemas.status import JobStatus
from rollq_schemas.text import describe, listing, redact

log = logging.getLogger("rollq")

ARRIVING_SECONDS = 3.0
"""A result counts as on its way, and holds off a timeout, until no piece of it has come for this long."""
# A listener that has lost its last subscriber stops after this long.
_BLOCK_SECONDS = 1.0
# This much of a large result shows whether it is a pointer to the store.
_LONGEST_POINTER = 8192
# From Redis and from the store each, a few downloads run whatever their size, and more if they are small.
_FEW, _MANY, _BYTES_OF_MANY = 4, 32, 16 * 1024 * 1024
# A shared folder may show a new file late, so even a missing one gets several tries.
_TRIES_OF_A_MISSING_FILE = 4
# The pause between tries doubles, so a short fault costs little time and a long one few requests and log lines.
_FIRST_PAUSE, _LONGEST_PAUSE, _WARNING_SECONDS = 0.2, 5.0, 30.0
_JOB_FIELDS = ("id", "adapter", "session", "tag")


class Notice(Struct, frozen=True, gc=False):
    id: str
    size: int
    """The bytes of the job's stored result."""
    entry: bytes = b""


def parse_notices(entries: Any) -> list[Notice]:
    notices = []
    for entry, flat in entries:
        fields = dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}
        id, size = fields.get(b"id", b"").decode(errors="replace"), fields.get(b"bytes", b"")
        notices.append(Notice(id, int(size) if size.isdigit() else 0, entry))
    return notices


class Listener:
    """All waits of a process share one blocking read of the stream, which runs while any job has a subscriber."""

    def __init__(self, connection: Connection, stream: Literal["ended", "grown"]) -> None:
        self._redis = connection
        self._stream = connection.keys(stream)
        self._callbacks: dict[str, list[Callable[[Notice], None]]] = {}
        # Whoever needs the listener next meets the same error in a call of their own, and reports it.
        self._tasks = Supervisor(lambda error: log.debug("stopped listening: %s", error))
        self._listening = asyncio.Event()

    def subscribe(self, id: str, callback: Callable[[Notice], None]) -> None:
        self._callbacks.setdefault(id, []).append(callback)

    def unsubscribe(self, id: str, callback: Callable[[Notice], None]) -> None:
        self._callbacks[id].remove(callback)
        if not self._callbacks[id]:
            del self._callbacks[id]

    async def start(self) -> bool:
        """No notice is missed after this, while there are subscribers. Returns whether some may have been before."""
        if not self._tasks.is_busy:
            self._listening.clear()
            self._tasks.spawn(self._listen())
        was_listening = self._listening.is_set()
        await self._listening.wait()
        return not was_listening

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _listen(self) -> None:
        try:
            newest = await self._redis.call("XREVRANGE", self._stream, "+", "-", "COUNT", 1)
        finally:
            self._listening.set()
        cursor = newest[0][0] if newest else b"0-0"
        command = ("XREAD", "COUNT", 8 * BATCH_JOBS, "BLOCK", int(_BLOCK_SECONDS * 1000), "STREAMS", self._stream)
        while True:
            reply = await self._redis.call(*command, cursor, block=_BLOCK_SECONDS)
            for notice in parse_notices(reply[0][1] if reply else ()):
                cursor = notice.entry
                for callback in self._callbacks.get(notice.id, ()):
                    callback(notice)
            if not self._callbacks:
                return


@dataclass(eq=False)
class _Download:
    notice: Notice
    pointer: blobs.Pointer | None
    """This is None for a result that is in Redis itself."""
    pulse: Pulse = field(default_factory=Pulse)
    task: asyncio.Task[Result | Exception | None] | None = None
    failures: int = 0
    failing_since: float = 0.0
    due: float = 0.0


class Inbox:
    """`news` is set whenever a download has ended. Nothing here marks a result as read."""

    def __init__(self, connection: Connection, tasks: Supervisor, news: asyncio.Event) -> None:
        self._redis, self._keys, self._tasks, self._news = connection, connection.keys, tasks, news
        self._waiting: tuple[dict[str, _Download], dict[str, _Download]] = {}, {}
        """The downloads from Redis, and those from the store, that have yet to begin."""
        self._running: dict[str, _Download] = {}
        self._arrived: dict[str, Result | None] = {}
        self._warned_at = -_WARNING_SECONDS
        self._last_read: blobs.Pointer | None = None
        # Decoding may copy a record, so it takes turns.
        self._decoding = asyncio.Lock()

    def __len__(self) -> int:
        return len(self._running) + len(self._arrived) + sum(map(len, self._waiting))

    def __contains__(self, id: str) -> bool:
        return any(id in held for held in (self._running, self._arrived, *self._waiting))

    @property
    def has_arrivals(self) -> bool:
        return bool(self._arrived) or any(item.task and item.task.done() for item in self._running.values())

    @property
    def is_receiving(self) -> bool:
        """Whether results are on their way that have met no trouble."""
        return bool(self._arrived) or any(not item.failures for item in self._running.values())

    @property
    def moved_at(self) -> float:
        return max((item.pulse.at for item in self._running.values() if not item.failures), default=0.0)

    def discard(self, id: str) -> None:
        self._arrived.pop(id, None)
        for waiting in self._waiting:
            waiting.pop(id, None)
        if (item := self._running.pop(id, None)) and item.task:
            item.task.cancel()

    def clear(self) -> None:
        for id in [*self._running, *self._arrived, *self._waiting[0], *self._waiting[1]]:
            self.discard(id)

    async def order(self, ended: Iterable[Notice]) -> list[Notice]:
        """Begin to fetch as many of the first as one call can, and return those."""
        page = next(batches(ended, lambda item: item.size, READ_BYTES), [])
        small, large = [item for item in page if item.size <= READ_BYTES], [i for i in page if i.size > READ_BYTES]
        commands = [("GETRANGE", self._keys("result", item.id), 0, _LONGEST_POINTER) for item in large]
        gets = [("MGET", *(self._keys("result", item.id) for item in small))] if small else []
        replies = await self._redis.call_all([*commands, *gets], size=sum(item.size for item in small)) if page else []
        found: dict[str, Result | _Download | None] = {}
        for item, payload in zip(
            [*large, *small], [*replies[: len(large)], *(replies[-1] if small else ())], strict=True
        ):
            try:
                if payload and blobs.is_pointer(payload):
                    found[item.id] = _Download(item, blobs.decode_pointer(payload))
                elif payload and item.size > READ_BYTES:
                    found[item.id] = _Download(item, None)
                elif payload:
                    found[item.id] = await off_loop(len(payload), decode_result, payload)
            except CorruptRecord as error:
                found[item.id] = _failed(item.id, "corrupt_result", str(error))
        found |= await self._without_payloads([item for item in page if item.id not in found])
        for item in page:
            self.discard(item.id)
            if isinstance(outcome := found.get(item.id), _Download):
                self._waiting[outcome.pointer is not None][item.id] = outcome
            elif item.id in found:
                self._arrived[item.id] = outcome
        return page

    def take(self) -> tuple[list[Result], list[str]]:
        """The results that have arrived, and the ids whose result is gone. Raises `UnreadableStore`."""
        for id, item in list(self._running.items()):
            if item.task is None or not item.task.done():
                continue
            outcome = OSError("the client was closed") if item.task.cancelled() else item.task.result()
            item.task = None
            del self._running[id]
            if not isinstance(outcome, Exception):
                self._arrived[id] = outcome
                continue
            self._waiting[item.pointer is not None][id] = item
            if isinstance(outcome, RollqError):
                item.failures, ids = 0, [*self._waiting[1], *self._running]
                raise UnreadableStore(f"{outcome} (jobs: {listing(ids)})", ids) if item.pointer else outcome
        self._begin_downloads()
        arrived, self._arrived = self._arrived, {}
        return [r for r in arrived.values() if r is not None], [id for id, r in arrived.items() if r is None]

    def _begin_downloads(self) -> None:
        for from_store, waiting in enumerate(self._waiting):
            sizes = [item.notice.size for item in self._running.values() if (item.pointer is not None) == from_store]
            begun = []
            for item in waiting.values():
                if len(sizes) >= _MANY or (len(sizes) >= _FEW and sum(sizes) >= _BYTES_OF_MANY):
                    break
                if item.due <= time.monotonic():
                    sizes.append(item.notice.size)
                    begun.append(item)
            for item in begun:
                self._running[item.notice.id] = waiting.pop(item.notice.id)
                item.pulse = Pulse()
                item.task = self._tasks.spawn(self._download(item))
                item.task.add_done_callback(lambda _: self._news.set())

    async def _download(self, item: _Download) -> Result | Exception | None:
        """None stands for a result that is gone. A `RollqError` is for the caller, and any other asks for a new try."""
        id = item.notice.id
        try:
            if item.pointer is None:
                payload = await self._from_redis(item)
                item.pointer = blobs.decode_pointer(payload) if blobs.is_pointer(payload) else None
            if item.pointer is not None:
                payload = await blobs.read(item.pointer, item.pulse, blobs.SILENCE_SECONDS * min(1 + item.failures, 4))
                self._last_read = item.pointer
            async with self._decoding:
                return await off_loop(len(payload), decode_result, payload) if payload else None
        except CorruptRecord as error:
            # Raising would keep the reader from every result behind this one.
            return _failed(id, "corrupt_result", str(error))
        except RollqError as error:
            return error
        except Exception as error:
            if item.pointer is None:
                return RollqError(f"cannot fetch the result of {id!r}: {describe(error)}")
            return await self._after_failure(item, item.pointer, error)

    async def _from_redis(self, item: _Download) -> Buffer:
        """The job may be retried and end again between two pieces, and then the pieces would not belong together."""
        ending = ("HGET", self._keys("job", item.notice.id), "entry")
        while True:
            before = await self._redis.call(*ending)
            payload = await self._redis.read_string(self._keys("result", item.notice.id), item.pulse)
            if await self._redis.call(*ending) == before:
                return payload

    async def _after_failure(
        self, item: _Download, pointer: blobs.Pointer, error: Exception
    ) -> Result | Exception | None:
        now, id = time.monotonic(), item.notice.id
        item.failing_since = item.failing_since if item.failures else now
        item.due = now + min(_FIRST_PAUSE * 2 ** min(item.failures, 10), _LONGEST_PAUSE)
        item.failures += 1
        problem = f"cannot read {redact(pointer.url)} ({describe(error)})"
        is_lasting = isinstance(error, FileNotFoundError | PermissionError | ImportError | ValueError)
        if item.failures < _TRIES_OF_A_MISSING_FILE or not (
            is_lasting or now - item.failing_since >= self._redis.outage_timeout
        ):
            if now - item.failing_since >= 1 and now - self._warned_at >= _WARNING_SECONDS:
                self._warned_at = now
                log.warning("%s; still trying", problem)
            return OSError(problem)
        try:
            if await self._redis.call("HGET", self._keys("job", id), "result_file") != pointer.url.encode():
                return None
            # A reader without the store must not take every result for lost, and so give them all up.
            if await self._is_store_readable(pointer, error):
                return _failed(id, "lost_result", f"{problem}; purge the job, and submit it again")
        except Exception as cause:
            problem += f", nor anything else there ({describe(cause)})"
        return RollqError(f"{problem}; readers need access to the workers' --store")

    async def _is_store_readable(self, pointer: blobs.Pointer, error: Exception) -> bool:
        if isinstance(error, FileNotFoundError):
            return await blobs.has_place_for(pointer.url)
        return self._last_read is not None and await blobs.is_readable(self._last_read.url)

    async def _without_payloads(self, ended: list[Notice]) -> dict[str, Result | _Download | None]:
        """A job that Redis itself has ended has no stored result, so one is made from its hash."""
        found: dict[str, Result | _Download | None] = {}
        looks = [("HGETALL", "job"), ("MGET", "spec"), ("EXISTS", "result")]
        commands = [(command, self._keys(key, item.id)) for command, key in looks for item in ended]
        replies = await self._redis.call_all(commands, size=sum(item.size for item in ended)) if ended else []
        for index, item in enumerate(ended):
            flat, (spec,), has_result = replies[index :: len(ended)]
            status = parse_job_status(item.id, flat) if flat else None
            if status is not None and status.state not in TERMINAL_STATES:
                continue
            if status is not None and has_result:
                # It was retried, and has ended again since the notice.
                found[item.id] = _Download(item, None)
            elif status is None or status.state == "done" or b"dropped_at" in flat[::2]:
                found[item.id] = None
            else:
                found[item.id] = await off_loop(len(spec or b""), _from_status, status, spec or b"")
        return found


def purged_result(item: EncodedJob) -> Result:
    """The result of a job that was cancelled and then purged, for a reader that still has the job."""
    fields = {name: getattr(item.job, name) for name in _JOB_FIELDS}
    return _from_status(JobStatus(state="cancelled", error="a client cancelled and purged it", **fields), item.payload)


def _from_status(status: JobStatus, spec: bytes) -> Result:
    fields = {name: getattr(status, name) for name in ("worker", "attempts", "run", *_JOB_FIELDS)}
    error, prompt = Failure(status.error_code or status.state, status.error or ""), NO_TOKENS
    with contextlib.suppress(CorruptRecord):
        job = decode_job(spec)
        fields["meta"] = job.meta
        prompt = np.asarray(job.prompt, np.int32) if isinstance(job.prompt, np.ndarray) else NO_TOKENS
    return Result(status=cast(TerminalState, status.state), error=error, prompt_ids=prompt, **fields)


def _failed(id: str, code: str, message: str) -> Result:
    return Result(id=id, status="failed", error=Failure(code, message), prompt_ids=NO_TOKENS)
