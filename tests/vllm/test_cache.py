"""What a worker knows of a real engine's KV cache."""

import asyncio

from rollq import Job, Sampling, Session
from tests.support.models import long_prompt
from tests.support.waiting import until


async def counts(rig):
    return (await rig.client.status()).workers[0].cache


async def test_the_prefill_that_a_worker_reports_is_what_the_engine_did_not_find(moe):
    before, computed = await counts(moe), []
    assert before.capacity == 40 * 128

    async def converse(seed):
        session = Session(long_prompt(seed))
        for turn in range(3):
            prompt = len(session.token_ids)
            job = session.next_job(Sampling(max_tokens=4, ignore_eos=True))
            (result,) = await (await moe.client.submit(job)).results(300)
            computed.append(prompt - session.record(result).cached_tokens)
            session.extend(long_prompt(100 * seed + turn))

    await asyncio.gather(*map(converse, range(1, 17)))

    async def is_reported():
        return (await counts(moe)).prefill_tokens - before.prefill_tokens >= sum(computed)

    await until(is_reported)
    redone = (await counts(moe)).recomputed_tokens - before.recomputed_tokens
    # With an endless cache, the three turns would compute 300, 348 and 396 tokens.
    assert redone >= sum(computed) - 16 * 1044 >= 0


async def test_a_prefix_that_was_evicted_counts_as_computed_again(moe):
    async def run(seed):
        job = Job(prompt=long_prompt(seed, 1000), sampling=Sampling(max_tokens=1))
        return (await (await moe.client.submit(job)).results(300))[0].rollouts[0].cached_tokens

    before = await counts(moe)
    assert [await run(seed) for seed in (9001, 9001, *range(9002, 9008), 9001)] == [0, 896, *[0] * 7]

    async def is_reported():
        return (await counts(moe)).recomputed_tokens - before.recomputed_tokens >= 896

    await until(is_reported)
