"""The log's lines about jobs that have not gone wrong: slow ones, and on request their prompts."""

import asyncio
import logging
import time

import numpy as np

from rollq_schemas.text import printable
from rollq_worker.jobs.held_job import HeldJob
from rollq_worker.jobs.slots import Slots

log = logging.getLogger("rollq")

_LOOK_SECONDS = 5.0


def log_prompt(held: HeldJob, limit: int) -> None:
    prompt = held.job.prompt
    text = str(prompt[:limit].tolist() if isinstance(prompt, np.ndarray) else prompt)
    log.info("job %s starts with the prompt: %s", printable(held.claim.id), printable(text, limit))


async def log_slow_jobs(slots: Slots, limit: float) -> None:
    reported = set[HeldJob]()
    while True:
        await asyncio.sleep(min(_LOOK_SECONDS, limit / 2))
        now = time.monotonic()
        slow = {held for held in slots.in_engine() if now - held.started_at > limit}
        for held in slow - reported:
            tokens = sum(sample.count() for sample in held.samples)
            id, seconds = printable(held.claim.id), now - held.started_at
            log.warning("job %s has run for %.0f s and has %d tokens so far", id, seconds, tokens)
        reported = slow
