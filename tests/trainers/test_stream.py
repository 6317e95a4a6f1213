import itertools
import json

import pytest

from rollq import (
    InvalidJob,
    Job,
    RolloutStream,
    RollqError,
    Sampling,
    SyncClient,
    SyncRolloutStream,
    WaitTimeout,
)
from tests.support.audit import audit
from tests.support.waiting import until_status

SHORT = Sampling(max_tokens=6, seed=1)
ENDLESS = Sampling(max_tokens=100_000)


def source(count=None, sampling=lambda index: SHORT, **fields):
    for index in itertools.islice(itertools.count(), count):
        yield Job(prompt=[1, index % 200], n=2, sampling=sampling(index), meta=index, **fields)


def indices(batch):
    return [result.meta for result in batch]


def versions(batch):
    return {span.version for result in batch for rollout in result.rollouts for span in rollout.versions}


async def idle(client):
    return await until_status(client, lambda s: not s.queued and not s.running)


@pytest.mark.parametrize("mode", ["drain", "interrupt"])
@pytest.mark.parametrize("bound", [0, 1, 3])
async def test_every_job_is_yielded_within_the_bound_or_reported(client, fleet, checkpoint, bound, mode):
    await fleet.start(slots=8, sim_step_ms=1)
    jobs = source(42, lambda index: Sampling(max_tokens=150 if index % 7 == 0 else 5, seed=1))
    seen, dropped, version = [], [], 0
    options = {"on_stale": "drop", "on_drop": lambda job, why: dropped.append((job.meta, why))}
    stream = RolloutStream(client, jobs, batch_size=4, max_staleness=bound, **options)
    async for batch in stream:
        assert version - bound <= min(versions(batch)) and max(versions(batch)) <= version
        for result in batch:
            assert len(result.rollouts) == 2
            audit(result, seed=1)
        seen.append(indices(batch))
        version += 1
        await client.update_weights(version, checkpoint, mode=mode)
    assert all(len(batch) == 4 for batch in seen[:-1])
    assert sorted([*itertools.chain(*seen), *(index for index, _ in dropped)]) == list(range(42))
    assert {why for _, why in dropped} <= ({"stale"} if bound else set())
    assert stream.dropped.total() == len(dropped)


@pytest.mark.parametrize("bound", [0, 2])
async def test_the_fleet_works_ahead_as_far_as_the_bound_and_no_further(client, fleet, bound):
    await fleet.start()
    stream = RolloutStream(client, source(), batch_size=4, max_staleness=bound)
    for step in range(1, 4):
        await anext(stream)
        assert (await idle(client)).done == (step + bound) * 4


async def test_groups_that_age_while_they_wait_are_dropped(client, fleet, checkpoint):
    await fleet.start()
    stream = RolloutStream(client, source(), batch_size=3, max_staleness=1, on_stale="drop")
    await anext(stream)
    await idle(client)
    await client.update_weights(2, checkpoint)
    assert versions(await anext(stream)) == {2}
    assert stream.dropped == {"stale": 3}


async def test_an_adapters_version_counts_too(client, fleet, checkpoint):
    await fleet.start()
    await client.load_adapter("policy", 1, checkpoint)
    stream = RolloutStream(client, source(adapter="policy"), batch_size=3, max_staleness=1, on_stale="drop")
    await anext(stream)
    await idle(client)
    await client.load_adapter("policy", 3, checkpoint)
    assert {result.adapter_version for result in await anext(stream)} == {3}
    assert stream.dropped == {"stale": 3}


async def test_oversampling_takes_the_first_that_pass_and_cancels_the_rest(client, fleet):
    await fleet.start(slots=32, sim_step_ms=1)
    dropped = {}
    stream = RolloutStream(
        client,
        source(6, lambda index: ENDLESS if index in (0, 2) else SHORT),
        batch_size=3,
        max_staleness=0,
        oversample=2,
        keep=lambda result: result.meta != 1,
        on_drop=lambda job, why: dropped.update({job.meta: why}),
    )
    assert indices(await anext(stream)) == [3, 4, 5]
    assert dropped == {0: "surplus", 1: "filtered", 2: "surplus"}
    assert stream.dropped == {"surplus": 2, "filtered": 1}
    assert (await idle(client)).cancelled == 2


async def test_a_filter_that_passes_nothing_is_named(client, fleet):
    await fleet.start()
    stream = RolloutStream(client, source(), batch_size=2, max_staleness=0, keep=lambda _: False, timeout=2)
    with pytest.raises(WaitTimeout, match=r"0 of 2 groups .*'filtered'"):
        await anext(stream)


async def test_a_timeout_says_why_and_loses_nothing(client, fleet):
    stream = RolloutStream(client, source(2), batch_size=2, max_staleness=0, timeout=2)
    with pytest.raises(WaitTimeout, match="no live worker"):
        await anext(stream)
    await fleet.start()
    await idle(client)
    assert indices(await anext(stream)) == [0, 1]


async def test_a_failed_job_is_reported_and_a_batch_of_them_raises(client, fleet, caplog):
    await fleet.start()
    bad = Job(prompt=[2**30], sampling=SHORT)
    stream = RolloutStream(client, [bad, *source(3), bad, bad, bad], batch_size=3, max_staleness=0)
    assert indices(await anext(stream)) == [0, 1, 2]
    assert stream.dropped == {"failed": 1} and "vocabulary" in caplog.text
    with pytest.raises(RollqError, match=r"3 jobs in a row failed.*vocabulary"):
        await anext(stream)


@pytest.mark.parametrize("meanwhile", ["crash", "close", "redis loses all"])
async def test_a_restore_yields_exactly_what_the_state_does_not_cover(client, fleet, meanwhile):
    await fleet.start(slots=4, sim_step_ms=2)
    first = RolloutStream(client, source(24), batch_size=4, max_staleness=2)
    covered = indices(await anext(first)) + indices(await anext(first))
    state = json.loads(json.dumps(first.state_dict()))
    await anext(first)
    assert await first.ack(state) == 8
    if meanwhile != "crash":
        await first.close()
    if meanwhile == "redis loses all":
        await client.purge()
    second = RolloutStream(client, source(24), batch_size=4, max_staleness=2)
    second.load_state_dict(state)
    rest = [index async for batch in second for index in indices(batch)]
    assert sorted(covered + rest) == list(range(24))
    assert not second.dropped


async def test_results_outside_the_state_are_kept_and_not_made_twice(client, fleet):
    await fleet.start()
    first = RolloutStream(client, source(8), batch_size=4, max_staleness=1)
    await anext(first)
    state = first.state_dict()
    uncovered = await anext(first)
    await first.ack(state)
    assert {job.id for job in await client.jobs()} == {result.id for result in uncovered}
    await client.pause()
    second = RolloutStream(client, source(8), batch_size=4, max_staleness=1, timeout=30)
    second.load_state_dict(state)
    assert await anext(second) == uncovered


@pytest.mark.parametrize("restored_as", [0, 3])
async def test_rollouts_of_undone_steps_are_made_again(client, fleet, checkpoint, restored_as):
    await fleet.start()
    first = RolloutStream(client, source(12), batch_size=4, max_staleness=1)
    covered = indices(await anext(first))
    state = first.state_dict()
    for version in (1, 2):
        await client.update_weights(version, checkpoint)
        await anext(first)
    await client.update_weights(restored_as, checkpoint, rollback=True)
    second = RolloutStream(client, source(12), batch_size=4, max_staleness=1)
    second.load_state_dict(state)
    rest = [result async for batch in second for result in batch]
    assert sorted(covered + indices(rest)) == list(range(12))
    assert versions(rest) == {restored_as}


async def test_a_state_that_does_not_fit_is_refused(client, fleet):
    await fleet.start()
    first = RolloutStream(client, source(), batch_size=2, max_staleness=1)
    await anext(first)
    state = first.state_dict()
    with pytest.raises(RollqError, match="has begun"):
        first.load_state_dict(state)
    with pytest.raises(RollqError, match="the source has only 3"):
        RolloutStream(client, source(3), batch_size=2, max_staleness=1).load_state_dict(state)
    changed = RolloutStream(client, source(tag="other"), batch_size=2, max_staleness=1)
    with pytest.raises(ValueError, match="another stream's"):
        await changed.ack(state)
    with pytest.raises(ValueError, match="state_dict"):
        changed.load_state_dict({"step": 3})


async def test_bad_arguments_are_named(client):
    with pytest.raises(ValueError, match="batch_size"):
        RolloutStream(client, [], batch_size=0, max_staleness=0)
    with pytest.raises(ValueError, match="max_staleness"):
        RolloutStream(client, [], batch_size=1, max_staleness=None)
    for error, message, options in [
        (ValueError, "on_stale must be", {"on_stale": "skip"}),
        (TypeError, "environment is called", {"environment": "math"}),
        (TypeError, "reward takes a function", {"reward": 1.0}),
        (ValueError, "reward_timeout must be", {"reward_timeout": None}),
        (TypeError, "for each name", {"score": client}),
        (TypeError, "not a str", {"score": {"teacher": "queue"}}),
    ]:
        with pytest.raises(error, match=message):
            RolloutStream(client, [], batch_size=1, max_staleness=0, **options)
    with pytest.raises(ValueError, match="what environment returns must be a non-empty string, not 0"):
        await anext(RolloutStream(client, source(1), batch_size=1, max_staleness=0, environment=lambda job: job.meta))
    with pytest.raises(TypeError, match="takes a SyncClient"):
        SyncRolloutStream(client, [], batch_size=1, max_staleness=0)
    with pytest.raises(InvalidJob, match="wrap each prompt"):
        await anext(RolloutStream(client, ["text"], batch_size=1, max_staleness=0))
    with pytest.raises(InvalidJob, match="lower max_staleness"):
        await anext(RolloutStream(client, [Job(prompt=[1], max_staleness=0)], batch_size=1, max_staleness=2, timeout=5))


async def test_a_blocking_loop(client, fleet, server, queue):
    await fleet.spawn(client)
    with SyncClient(server.url, queue) as blocking:
        first = SyncRolloutStream(blocking, source(10), batch_size=4, max_staleness=1)
        covered = indices(next(first))
        state = first.state_dict()
        assert first.ack(state) == 4
        first.close()
        second = SyncRolloutStream(blocking, source(10), batch_size=4, max_staleness=1)
        second.load_state_dict(state)
        rest = [indices(batch) for batch in second]
    assert [len(batch) for batch in rest] == [4, 2] and not second.dropped
    assert sorted(itertools.chain(covered, *rest)) == list(range(10))
