"""From a claim to a job that is ready for the engine: fetched, checked, tokenised and restored."""

import logging

import numpy as np

from rollq_schemas.codec.jobs import decode_job
from rollq_schemas.errors import CorruptRecord, RollqError
from rollq_schemas.store import leases
from rollq_schemas.store.connection import Connection
from rollq_schemas.text import describe, printable
from rollq_worker.batching.checks import check_fit
from rollq_worker.batching.files import FileStore
from rollq_worker.batching.held_job import HeldJob
from rollq_worker.engines.base import Engine, Rejected

log = logging.getLogger("rollq")


class Preparer:
    def __init__(self, connection: Connection, files: FileStore, engine: Engine) -> None:
        self._connection = connection
        self._files = files
        self._engine = engine

    async def prepare(self, held: HeldJob) -> None:
        """Raises `Rejected` for a job that can never run here."""
        claim = held.claim
        try:
            job = decode_job(claim.spec or await leases.load_spec(self._connection, claim.id))
        except CorruptRecord as error:
            raise Rejected("corrupt_job", f"{error}; submit it again under a new id") from error
        if (job.id, job.n) != (claim.id, claim.n):
            raise Rejected("corrupt_job", "the stored job belongs to another id; submit it again under a new id")
        given = job.prompt
        prompt = np.asarray(given, np.int32) if isinstance(given, np.ndarray) else await self._engine.tokenize(given)  # type: ignore[arg-type]
        check_fit(job, prompt, self._engine.info)
        held.adopt(job, prompt, await self._checkpoints(held) if claim.checkpoints else [])

    async def _checkpoints(self, held: HeldJob) -> list[bytes] | None:
        claim = held.claim
        stored = await leases.load_checkpoints(self._connection, claim.id, claim.checkpoints)
        try:
            return [await self._files.resolve(payload) for payload in stored]
        except (RollqError, TimeoutError) as error:
            log.warning("job %s starts again: %s", printable(claim.id), describe(error))
            return None
