"""Longest first: a batch ends with its last rollout, so the long ones should not be the last to begin."""

import math
import statistics

from rollq_schemas.codec.jobs import EncodedJob
from rollq_schemas.jobs import Job
from rollq_schemas.queue import Queue


async def longest_first(queue: Queue, jobs: list[EncodedJob]) -> list[EncodedJob]:
    """Jobs of which nothing is known count as average ones, and equals keep their order."""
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
