"""From a claim to a job that is ready for the engine: fetched, checked, tokenised and restored."""

import asyncio
import logging

import numpy as np

from rollq_schemas.codec.jobs import decode_job
from rollq_schemas.codec.parts import Buffer
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.jobs import sample_count
from rollq_schemas.queue import Queue
from rollq_schemas.runtime.tasks import off_loop
from rollq_schemas.text import describe, printable
from rollq_worker.engines.base import Engine, Rejected, Rendered
from rollq_worker.engines.checks import check_fit, check_token_ids
from rollq_worker.jobs.api_call import ApiCall
from rollq_worker.jobs.continuation import Continuation
from rollq_worker.jobs.files import FileStore
from rollq_worker.jobs.held_job import HeldJob

log = logging.getLogger("rollq")


class Preparer:
    def __init__(self, queue: Queue, files: FileStore, engine: Engine) -> None:
        self._queue, self._files, self._engine = queue, files, engine

    async def prepare(self, held: HeldJob) -> None:
        """Raises `Rejected` for a job that can never run here."""
        await self._decode(held, held.claim.spec or await self._queue.jobs.payload(held.claim.id))
        if held.job.turn is not None:
            held.continuation = Continuation(held.job, held.job.turn, self._queue.conversations)
            await held.continuation.fetch()
        await (self._prepare_rollout(held) if held.job.request is None else self._prepare_request(held))

    async def _decode(self, held: HeldJob, spec: Buffer) -> None:
        try:
            job = await off_loop(len(spec), decode_job, spec)
        except CorruptRecord as error:
            remedy = "upgrade the workers if a newer rollq wrote it, and submit it again under a new id"
            raise Rejected("corrupt_job", f"{error}; {remedy}") from error
        if job.id != held.claim.id or sample_count(job) != held.claim.n:
            raise Rejected("corrupt_job", "the stored job belongs to another id; submit it again under a new id")
        held.job, info = job, self._engine.info
        if job.request is None and not info.generates:
            raise Rejected("unsupported", f"{info.model} does not generate from prompts; send it API requests")

    async def _prepare_rollout(self, held: HeldJob) -> None:
        job = held.job
        is_tokens = isinstance(job.prompt, np.ndarray)
        rendered = Rendered(np.asarray(job.prompt, np.int32)) if is_tokens else await self._engine.render(job)
        if held.continuation is not None:
            rendered = Rendered(held.continuation.after_earlier_tokens(rendered.tokens), rendered.media)
        check_fit(job, rendered.tokens, self._engine.info)
        if job.prompt_text:
            held.prompt_text = await self._engine.text_of(rendered.tokens)
        await held.adopt(rendered, await self._checkpoints(held) if held.claim.checkpoints else [])

    async def _prepare_request(self, held: HeldJob) -> None:
        if held.job.experts and self._engine.info.routing is None:
            raise Rejected("no_experts", f"the job needs experts, but {self._engine.info.no_experts}")
        if held.job.turn is not None:
            check_token_ids(held.job.sampling, self._engine.info)
        held.call = ApiCall(held.job, self._engine.info, held.continuation)
        if held.claim.checkpoints:
            stored = await self._checkpoints(held)
            await off_loop(sum(len(payload or b"") for payload in stored), held.call.restore, stored)

    async def _checkpoints(self, held: HeldJob) -> list[Buffer | None]:
        """None stands for one that cannot be read. Those after it still count, or the job could never get past it."""

        async def resolve(payload: Buffer) -> Buffer | None:
            try:
                return await self._files.resolve(payload) or None
            except RollqError as error:
                log.warning("job %s has lost a checkpoint: %s", printable(held.claim.id), describe(error))
                return None

        return await asyncio.gather(*map(resolve, await self._queue.results.checkpoints(held.claim.id)))
