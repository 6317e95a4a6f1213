import pickle

import numpy as np
import pytest
import redis.asyncio

from rollq import InvalidJob, Job, RollqError, Sampling, Session, collate

THREE = Sampling(max_tokens=3)


async def test_turns_join_in_token_space_and_send_only_new_expert_rows(client, fleet, checkpoint):
    await fleet.start(sim_experts="2x2x8")
    session = Session([1, 2], tag="agent")
    first = await session.generate(client, THREE)
    session.extend([7, 8])
    await client.update_weights(4, checkpoint)
    second = await session.generate(client, THREE)
    session.extend(np.array([9]))
    session.extend([])

    batch = collate([session], pad_id=0)
    assert batch.input_ids[0].tolist() == [1, 2, *first.token_ids, 7, 8, *second.token_ids, 9]
    assert batch.versions[0].tolist() == [-1, -1, 0, 0, 0, -1, -1, 4, 4, 4, -1]
    assert batch.loss_mask[0].tolist() == [0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0]
    assert batch.logprobs[0].tolist() == [0, 0, *first.logprobs, 0, 0, *second.logprobs, 0]
    assert (len(first.experts), len(second.experts)) == (4, 5)
    assert batch.experts_mask[0].tolist() == [1] * 9 + [0, 0]
    assert np.array_equal(batch.experts[0, :9], np.concatenate([first.experts, second.experts]))
    assert session.turns == [first, second]
    assert len(await client.jobs(tag="agent")) == 2


async def test_a_pickled_session_goes_on_and_holds_each_token_once(client, fleet):
    await fleet.start()
    session = Session(np.arange(10_000))
    assert not collate([session], pad_id=0).loss_mask.any()
    for _ in range(10):
        await session.generate(client, THREE)
        session = pickle.loads(stored := pickle.dumps(session))
    assert collate([session], pad_id=0).token_count.tolist() == [30]
    assert len(stored) < 3 * session.token_ids.nbytes


async def test_split_padding_divides_a_session_after_the_prompt_that_it_began_with(client, fleet):
    await fleet.start()
    session = Session([1, 2])
    session.extend([7])
    assert collate([session], pad_id=0, padding="split").response_width == 1
    reply = await session.generate(client, THREE)
    batch = collate([session], pad_id=0, padding="split", widths=(2, 5))
    assert batch.input_ids.tolist() == [[1, 2, 7, *reply.token_ids, 0]]


async def test_a_text_prompt_is_tokenised_once_and_every_turn_has_text(client, fleet):
    await fleet.start()
    session = Session("hi")
    with pytest.raises(RollqError, match="run a turn first"):
        session.extend([1])
    first = await session.generate(client, THREE)
    session.extend(list(b"!"))
    second = await session.generate(client, THREE)
    assert bytes(session.token_ids.tolist()).decode() == f"hi{first.text}!{second.text}"


async def test_turns_stay_on_their_worker_and_move_when_it_is_gone(client, fleet):
    services = {service.status().id: service for service in [await fleet.start(), await fleet.start()]}
    session = Session([1])

    async def turn():
        (result,) = await (await client.submit(session.next_job(THREE))).results(30)
        session.record(result)
        return result.worker

    (home,) = {await turn() for _ in range(6)}
    await fleet.stop(services.pop(home))
    assert await turn() in services
    assert len(session.token_ids) == 22


async def test_a_failed_or_foreign_turn_leaves_the_session_as_it_was(client, fleet):
    await fleet.start()
    session = Session([1])
    with pytest.raises(RollqError, match=r"ended failed \(vocabulary"):
        await session.generate(client, Sampling(stop_token_ids=[2**30]))
    (result,) = await (await client.submit(session.next_job(THREE))).results(30)
    session.record(result)
    with pytest.raises(RollqError, match="does not continue this session"):
        session.record(result)
    assert len(session.token_ids) == 4 and len(session.turns) == 1


async def test_the_staleness_bound_covers_all_turns(client, fleet, checkpoint):
    await fleet.start()
    session = Session([1], max_staleness=1)
    for version in (1, 2):
        await session.generate(client, THREE)
        await client.update_weights(version, checkpoint)
    with pytest.raises(RollqError, match="its oldest token is from version 0 and the queue is at 2"):
        await session.generate(client, THREE)
    (result,) = await (await client.submit(session.next_job(THREE))).results(30)
    assert (result.error.code, len(session.turns)) == ("stale", 2)


async def test_a_turn_carries_what_is_new_and_the_whole_only_if_redis_has_lost_the_rest(client, fleet, server):
    worker, session = await fleet.start(), Session(np.arange(50_000), session="long")
    await session.generate(client, THREE)
    stored = (await client.status()).stored_bytes
    for _ in range(5):
        session.extend([7])
        await session.generate(client, THREE)
    assert (await client.status()).stored_bytes - stored < 10_000
    last = await client.result((await client.jobs(session="long"))[-1].id)
    assert np.array_equal(last.prompt_ids, session.token_ids[: len(last.prompt_ids)]) and len(last.prompt_ids) > 50_000

    await fleet.stop(worker)
    await client.purge()
    await fleet.start()
    await session.generate(client, THREE)
    assert len(session.token_ids) == 50_000 + 5 + 7 * 3


async def test_a_consumer_group_that_purges_what_it_reads_gets_every_turn_whole(client, fleet):
    await fleet.start()
    await client.generate([[1]], THREE)
    session, results = Session([1]), client.consume("archive", timeout=30)
    await anext(results)
    for turn in range(3):
        await session.generate(client, THREE)
        result = await anext(results)
        assert (result.status, len(result.prompt_ids)) == ("done", 1 + 3 * turn)
        await client.purge(result.id)
    await results.aclose()


async def test_a_sessions_jobs_are_found_without_reading_the_others(client, server):
    await client.submit([Job(prompt=[1], session="mine" if index < 2 else "other") for index in range(500)])
    async with redis.asyncio.from_url(server.url) as raw:
        before = (await raw.info("commandstats")).get("cmdstat_hgetall", {"calls": 0})["calls"]
        assert len(await client.jobs(session="mine")) == 2
        assert (await raw.info("commandstats"))["cmdstat_hgetall"]["calls"] - before < 100


def test_bad_input_is_named():
    with pytest.raises(InvalidJob, match="sets n for each turn"):
        Session([1], n=4)
    with pytest.raises(InvalidJob, match="fields of Job"):
        Session([1], temperature=1)
    with pytest.raises(InvalidJob, match="extended by token ids"):
        Session([1]).extend("text")
    with pytest.raises(InvalidJob, match="integer ids"):
        Session([1]).extend([1.5])
