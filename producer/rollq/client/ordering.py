"""Preparing jobs for their submission: checking and encoding them, and putting the longest first."""

import asyncio
import math
import statistics
import time
from collections.abc import Iterable

from rollq_schemas.codec.jobs import EncodedJob, encode_job
from rollq_schemas.errors import InvalidJob
from rollq_schemas.jobs import Job
from rollq_schemas.queue import Queue
from rollq_schemas.text import listing

# Encoding many jobs holds the event loop for no longer than this at a time.
_TURN_SECONDS = 0.02


async def encode_all(jobs: Iterable[Job]) -> list[EncodedJob]:
    """Raises one `InvalidJob` that names every bad job."""
    encoded, problems, digests = [], [], dict[str, str]()
    turn_began = time.monotonic()
    for job in jobs:
        try:
            encoded.append(item := encode_job(job))
        except InvalidJob as error:
            problems.append(str(error))
        else:
            if digests.setdefault(item.job.id, item.digest) != item.digest:
                problems.append(f"job {item.job.id!r}: two different jobs have this id")
        if time.monotonic() - turn_began > _TURN_SECONDS:
            await asyncio.sleep(0)
            turn_began = time.monotonic()
    if problems:
        raise InvalidJob(f"nothing was submitted: {listing(problems, 5, '; ')}")
    return encoded


async def longest_first(queue: Queue, jobs: list[EncodedJob]) -> list[EncodedJob]:
    """A batch ends with its last rollout, so the long ones should not be the last to begin.

    Jobs of which nothing is known count as average ones, and equals keep their order.
    """
    # If a job can expire, the time at which it runs could decide whether its caller gets it.
    if len(jobs) < 2 or any((item.job.deadline, item.job.max_version) != (None, None) for item in jobs):
        return jobs
    learned = await queue.jobs.mean_lengths(jobs)
    lengths = [_expected(item.job, mean) for item, mean in zip(jobs, learned, strict=True)]
    if not (known := [length for length in lengths if length is not None]):
        return jobs
    average = statistics.fmean(known)

    def length_of(at: int) -> float:
        length = lengths[at]
        return min(average if length is None else length, jobs[at].job.sampling.max_tokens or math.inf)

    return [jobs[at] for at in sorted(range(len(jobs)), key=length_of, reverse=True)]


def _expected(job: Job, learned: float | None) -> float | None:
    if job.expected_tokens is not None:
        return job.expected_tokens
    return job.sampling.max_tokens if learned is None and job.sampling.ignore_eos else learned
