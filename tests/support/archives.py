"""Archives of any size and content, written by the product's own writer without a queue."""

import asyncio

import numpy as np

from rollq.training.archive import Archive
from rollq.training.samples import Generated, Rewardable
from rollq_schemas.results import Failure, Result, Rollout, Span, Timing

_TOKENS = np.arange(4, dtype=np.int32)


def rollout(group, number, reward, text="an answer", prompt="a question", error=None, **fields):
    made = Rollout(
        token_ids=_TOKENS,
        logprobs=np.zeros(len(_TOKENS), np.float32),
        text=text,
        finish_reason="stop",
        versions=[Span(3, "id", 0, len(_TOKENS))],
        timing=Timing(redis_queue=0.5, total=2),
    )
    parts = [Generated(Result(id=group, status="done", prompt_ids=_TOKENS), made, prompt)]
    fields = {"meta": None, "staleness": 0} | fields
    return Rewardable(
        group, number, made_by=set(), parts=parts, reward=reward, error=error and Failure(*error), **fields
    )


async def write_archive(folder, steps, stream="stream"):
    """`steps` gives each step's number and samples. Those that have `dropped` go where a stream would put them."""
    archive = Archive(folder)
    for step, samples in steps:
        if dropped := [sample for sample in samples if sample.dropped]:
            archive.drop(stream, step, dropped)
            archive.write_dropped()
        archive.add(stream, step, [sample for sample in samples if not sample.dropped], 1.5)
        await archive.flush()
        # Files tell their order by a time in milliseconds.
        await asyncio.sleep(0.002)
    assert archive.errors == 0
