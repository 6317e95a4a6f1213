"""What clients do to jobs: submit, cancel, retry, purge and list them."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from operator import attrgetter
from typing import Any, Literal

import msgspec

from rollq_schemas.codec.envelope import Buffer
from rollq_schemas.codec.jobs import EncodedJob, decode_job
from rollq_schemas.codec.results import encode_result
from rollq_schemas.episodes import BASE
from rollq_schemas.errors import ControlError, CorruptRecord
from rollq_schemas.jobs import Job, new_id, sample_count
from rollq_schemas.queue.connection import Connection, as_dict
from rollq_schemas.queue.control import Control
from rollq_schemas.queue.readers import Reader
from rollq_schemas.queue.scripts import BATCH_JOBS, Payloads, batches, run
from rollq_schemas.results import Result
from rollq_schemas.status import JobStatus

Acceptance = Literal["new", "known", "conflict", "full"]
"""A known id has a job of the same content, and a conflict one of other content."""

# A submitter renews its mark with every batch. One that has been silent for longer has stopped. Its mark must last as
# long as its unread results do, or they would pass for the whole file.
_MARK_SECONDS, _SILENCE_SECONDS = 3650 * 86_400, 15
_LENGTHS_AT_ONCE = 1024


class _Kind(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields of a job's hash that most jobs of a batch share, so that they are sent once."""

    settings: str
    n: str
    priority: str
    tag: str | None = None
    adapter: str | None = None
    session: str | None = None
    min_version: str | None = None
    max_staleness: str | None = None
    deadline: str | None = None
    keeps_spec: str | None = None
    abortable: str | None = None


_options = attrgetter(*_Kind.__struct_fields__[2:-2])


def _kind(item: EncodedJob) -> tuple[object, ...]:
    job = item.job
    # What a turn adds to its conversation is stored nowhere but in its job.
    keeps_spec = job.turn is not None and (job.request is not None or job.turn.after is not None)
    return item.settings, sample_count(job), *_options(job), 1 if keeps_spec else None, 1 if item.abortable else None


def _as_text(value: object) -> Any:
    return value if value is None else f"{value:.14g}" if isinstance(value, float) else str(value)


def parse_job_status(id: str, flat: Sequence[bytes]) -> JobStatus:
    try:
        return msgspec.convert({**as_dict(flat), "id": id}, JobStatus, strict=False)
    except msgspec.ValidationError as error:
        raise CorruptRecord(f"the hash of job {id!r} is not valid: {error}") from error


class Jobs:
    def __init__(self, connection: Connection, control: Control) -> None:
        self._redis, self._control = connection, control
        self._keys = connection.keys
        self.pin = control.pin
        self._pin = {"pin": control.pin} if control.pin else {}

    async def submit(
        self,
        jobs: Iterable[EncodedJob],
        reader: Reader | None = None,
        *,
        awaited: bool = False,
        waiter: str = "",
        past_the_limit: bool = False,
    ) -> list[Acceptance]:
        """Submit as many of the first jobs as one call can take, and return their outcomes. Raises `RedisFull`."""
        batch = next(batches(jobs, lambda item: len(item.payload)))
        payloads, kinds = Payloads(past_the_limit=past_the_limit), dict[tuple[object, ...], int]()
        args: dict[str, object] = {
            **self._pin,
            "awaited": awaited,
            "waiter": waiter,
            "ids": [item.job.id for item in batch],
            # The result of an equal job under other weights is no answer.
            "digests": [item.digest + self._control.pin for item in batch],
            "sizes": [str(len(item.payload)) for item in batch],
            "payloads": [payloads.add(item.payload) for item in batch],
            "prompts": [item.keys.whole for item in batch],
            "prefixes": [" ".join(item.keys.prefixes) for item in batch],
            "kind_of": [kinds.setdefault(_kind(item), len(kinds) + 1) for item in batch],
            "kinds": [_Kind(*map(_as_text, kind)) for kind in kinds],
        }
        if reader is not None and reader.is_owner:
            args["reader"] = {"name": reader.name, "lease_ms": reader.lease_ms}
        names = {BASE, *(item.job.adapter or BASE for item in batch)}
        while True:
            args["known"] = {name: self._control.known_version(name) for name in names}
            if isinstance(outcomes := await run(self._redis, "submit", args, payloads), bytes):
                raise ControlError(f"{outcomes.decode(errors='replace')}; make a new one with Client.pin")
            if outcomes:
                return [outcome.decode() for outcome in outcomes]
            await self._control.read_checked(names)

    async def mean_lengths(self, jobs: Sequence[EncodedJob]) -> list[float | None]:
        """For each job, the mean length of the earlier rollouts of its prompt."""
        stored = []
        for first in range(0, len(jobs), _LENGTHS_AT_ONCE):
            keys = [item.keys.whole for item in jobs[first : first + _LENGTHS_AT_ONCE]]
            stored += await self._redis.call("HMGET", self._keys("lengths"), *keys)
        return [entry and float(entry.split()[0]) for entry in stored]

    async def reject(self, failed: Result, digest: str) -> Acceptance:
        """Store the result of a request that cannot become a job, so that readers find it among the others."""
        args = {"id": failed.id, "tag": failed.tag, "error": failed.error, "digest": digest}
        payloads = Payloads(past_the_limit=True)
        outcome: Acceptance = (
            await run(self._redis, "reject", args | {"payload": payloads.add(encode_result(failed))}, payloads)
        ).decode()
        return outcome

    async def cancel(self, ids: Iterable[str]) -> list[str]:
        return await self._changed("cancel", ids)

    async def stop_waiting(self, ids: Iterable[str], waiter: str, *, keeps_progress: bool, purge: bool) -> None:
        """Cancel those of the jobs that have no other waiter, in any process."""
        args = {"waiter": waiter, "keeps_progress": keeps_progress, "purge": purge}
        for batch in batches(ids):
            await run(self._redis, "stop_waiting", args | {"ids": batch})

    async def cancel_tag(self, tag: str) -> list[str]:
        pages = self._members(self._keys("tagged", tag))
        return [id async for page in pages for id in await self.cancel(await self._of_this_pin(page))]

    async def abort(self, ids: Iterable[str] | None = None) -> list[str]:
        """Have the workers end these abortable jobs, or all of them, with the tokens that they have."""
        if ids is None:
            ids = [id async for page in self._members(self._keys("abortable")) for id in page]
        return await self._changed("abort", ids)

    async def count_aborted(self) -> int:
        """The aborted jobs that no worker has ended yet."""
        return int(await self._redis.call("SCARD", self._keys("aborted")))

    async def retry(self, ids: Iterable[str], waiter: str = "") -> list[str]:
        return await self._changed("retry", ids, token=new_id(), waiter=waiter, **self._pin)

    async def _changed(self, script: str, ids: Iterable[str], **args: str) -> list[str]:
        return [id.decode() for batch in batches(ids) for id in await run(self._redis, script, {"ids": batch, **args})]

    async def purge(self, ids: Iterable[str] | None, *, unless_held: bool = False) -> int:
        """Forget ended jobs: those of `ids`, or all. `unless_held` spares those of `ids` that a group holds."""
        if ids is not None:
            calls = ({"ids": batch, "unless_held": unless_held} for batch in batches(ids))
            return sum([(await run(self._redis, "purge", args))[0] for args in calls])
        if self._pin:
            return sum([await self.purge(page) async for page in self.scan()])
        total, seen = 0, 1
        while seen:
            purged, seen = await run(self._redis, "purge", {})
            total += purged
        return total

    async def sweep(self, worker: str | None = None, *, starved: bool = False) -> bool:
        """Handle a batch of what has fallen due. Returns whether more may be due."""
        args = {"starved": starved} if worker is None else {"starved": starved, "worker": worker}
        return bool(await run(self._redis, "sweep", args))

    async def statuses(self, ids: Iterable[str]) -> list[JobStatus]:
        """Ids that Redis does not know are left out."""
        statuses = []
        for batch in batches(ids):
            hashes = await self._redis.call_all([("HGETALL", self._keys("job", id)) for id in batch])
            statuses += [parse_job_status(id, flat) for id, flat in zip(batch, hashes, strict=True) if flat]
        return statuses

    async def find(
        self,
        ids: list[str] | None,
        state: str | None,
        tag: str | None,
        session: str | None = None,
        version: int | None = None,
    ) -> AsyncIterator[list[JobStatus]]:
        """Pages of the jobs that match all that is not None. Without ids, a session or a version it scans the queue."""
        has_indexes = ids is None and (session, version) != (None, None) and await self._has_indexes()
        if has_indexes and session is not None:
            ids = await self.of_session(session)
        of_version = self._keys("of_version", str(version))
        async for page in self._members(of_version) if has_indexes and ids is None else self.scan(ids):
            page = await self._of_this_pin(page) if has_indexes else page
            found = [j for j in await self.statuses(page) if state in (None, j.state) and tag in (None, j.tag)]
            if found and version is not None:
                listed = await self._redis.call("SMISMEMBER", of_version, *(j.id for j in found))
                found = [j for j, is_listed in zip(found, listed, strict=True) if is_listed or j.version == version]
            yield [j for j in found if session in (None, j.session)]

    async def of_session(self, session: str) -> list[str]:
        return [id.decode() for id in await self._redis.call("SMEMBERS", self._keys("of_session", session))]

    async def _of_this_pin(self, ids: list[str]) -> list[str]:
        """Under a pin, a choice of jobs by anything but their ids must not reach those of the training."""
        if not (self._pin and ids):
            return ids
        pins = await self._redis.call_all([("HGET", self._keys("job", id), "pin") for id in ids])
        return [id for id, pin in zip(ids, pins, strict=True) if pin == self._control.pin.encode()]

    async def _has_indexes(self) -> bool:
        """The first release listed no job under its session or version, so a queue that it has used is scanned."""
        accepted, indexed = await self._redis.call("HMGET", self._keys("counts"), "accepted", "indexed")
        return bool(accepted == indexed)

    async def _members(self, key: str) -> AsyncIterator[list[str]]:
        cursor = b"0"
        while True:
            cursor, ids = await self._redis.call("SSCAN", key, cursor, "COUNT", BATCH_JOBS)
            yield [id.decode() for id in ids]
            if int(cursor) == 0:
                return

    async def scan(self, ids: list[str] | None = None) -> AsyncIterator[list[str]]:
        """The ids of all jobs, a page at a time, or else just `ids`. As with SCAN, one may come twice."""
        if ids is not None:
            yield ids
            return
        async for page in self._redis.scan("job"):
            yield await self._of_this_pin(page)

    async def payload(self, id: str) -> Buffer:
        """The encoded job. It is empty once the job is done."""
        return await self._redis.read_string(self._keys("spec", id))

    async def load(self, id: str) -> Job | None:
        with contextlib.suppress(CorruptRecord):
            return decode_job(await self.payload(id))
        return None

    async def begin_submitting(self, tag: str) -> None:
        """Tell readers of `tag` that more jobs will come, until `end_submitting`."""
        await self._redis.call("SET", self._keys("submitting", tag), 1, "EX", _MARK_SECONDS)

    async def still_submitting(self, tag: str) -> None:
        # Unlike SET, EXPIRE works at maxmemory.
        await self._redis.call("EXPIRE", self._keys("submitting", tag), _MARK_SECONDS)

    async def end_submitting(self, tag: str) -> None:
        await self._redis.call("UNLINK", self._keys("submitting", tag))

    async def submitter(self, tag: str) -> Literal["finished", "working", "stopped"]:
        if (left := await self._redis.call("TTL", self._keys("submitting", tag))) < 0:
            return "finished"
        return "working" if _MARK_SECONDS - left <= _SILENCE_SECONDS else "stopped"

    async def note_submission(self, tag: str, record: bytes) -> None:
        await self._redis.call("SET", self._keys("submitted", tag), record, "EX", _MARK_SECONDS)

    async def submission(self, tag: str) -> bytes | None:
        record: bytes | None = await self._redis.call("GET", self._keys("submitted", tag))
        return record
