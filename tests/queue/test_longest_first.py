"""Of the jobs that are submitted together, the long ones start first."""

import pytest

from rollq import InvalidJob, Job, RolloutStream, Sampling
from rollq_schemas.codec.jobs import encode_job
from rollq_worker.engines.sim.engine import SimEngine

CAP = Sampling(max_tokens=100)


@pytest.fixture
async def started(fleet):
    """The prompts in the order in which they reach an engine. A prompt's first token is its length."""
    prompts = []

    class ByPrompt(SimEngine):
        async def start(self, request):
            prompts.append(int(request.prompt[0]))
            return await super().start(request._replace(max_tokens=min(prompts[-1], request.max_tokens)))

    await fleet.start(ByPrompt, slots=1)
    return prompts


async def order(client, started, jobs):
    started.clear()
    results = await (await client.submit(jobs)).results(30)
    assert [result.id for result in results] == [job.id for job in jobs]
    return list(started)


def jobs_of(*lengths, **fields):
    return [Job(prompt=[length], sampling=CAP, **fields) for length in lengths]


async def test_a_second_epoch_begins_with_its_longest_and_a_new_prompt_counts_as_average(client, started):
    assert await order(client, started, jobs_of(3, 90, 10, 60)) == [3, 90, 10, 60]
    assert await order(client, started, jobs_of(3, 1, 90, 10, 60)) == [90, 60, 1, 10, 3]


async def test_a_hint_outranks_what_was_learned_and_a_priority_outranks_both(client, started):
    await order(client, started, jobs_of(3, 90, 10))
    jobs = [*jobs_of(90, 10), *jobs_of(3, expected_tokens=95), *jobs_of(2, priority=-1, expected_tokens=0)]
    assert await order(client, started, jobs) == [2, 3, 90, 10]


@pytest.mark.parametrize("fields", [{"deadline": 100.0}, {"max_version": 5}, {"max_staleness": 1}])
async def test_jobs_that_may_expire_keep_their_order(client, started, fields):
    await order(client, started, jobs_of(3, 90))
    assert await order(client, started, jobs_of(3, 90, **fields)) == [3, 90]


@pytest.mark.parametrize(("options", "first"), [({}, 90), ({"oversample": 1}, 3), ({"max_staleness": 1}, 3)])
async def test_a_stream_yields_the_same_groups_whatever_is_known(client, started, options, first):
    await order(client, started, jobs_of(3, 90, 95, 99))
    started.clear()
    stream = RolloutStream(client, jobs_of(3, 90, 95, 99), batch_size=2, **{"max_staleness": 0} | options)
    assert [result.prompt_ids[0] for result in await anext(stream)] == [3, 90] and started[0] == first
    await stream.close()


async def test_the_table_of_lengths_is_bounded_and_expires(client, started, server, queue):
    await client.configure(max_retained=10)
    await order(client, started, jobs_of(*range(1, 10)))
    await order(client, started, jobs_of(*range(11, 20)))
    key = f"rollq:{{{queue}}}:lengths"
    assert server.admin.hlen(key) == 10 and 0 < server.admin.ttl(key) <= 86_401


def test_a_hint_is_checked_and_is_no_part_of_what_a_worker_gets():
    hinted, plain = (encode_job(Job(id="a", prompt=[1], expected_tokens=hint)) for hint in (50, None))
    assert (hinted.payload, hinted.digest) == (plain.payload, plain.digest)
    with pytest.raises(InvalidJob, match="expected_tokens"):
        encode_job(Job(prompt=[1], expected_tokens=-1))
