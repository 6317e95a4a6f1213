"""Scoring on the simulated engine, whose logprobs the tests compute themselves."""

import asyncio
import pickle

import numpy as np
import pytest
from msgspec.structs import replace

from rollq import Client, Job, RollqError, Sampling, Session, SyncClient, collate
from rollq.client.scoring import Score, score_jobs, with_scores
from rollq_schemas.codec.results import decode_result, encode_result
from rollq_schemas.jobs import Scoring
from rollq_worker.engines.sim import model
from tests.support.agents import converse, only_episode

SHORT = Sampling(max_tokens=5, logprobs=3)


async def three_turns(episode, task):
    return len(await converse(episode.chat, task))


def expected(batch, row, weights=0):
    tokens = batch.input_ids[row, : batch.attention_mask[row].sum()][: np.flatnonzero(batch.loss_mask[row])[-1] + 1]
    return model.score(tokens.astype(np.int32), weights)[batch.loss_mask[row, 1 : len(tokens)]]


async def test_each_sequence_gets_the_scores_of_its_sampled_tokens(client, fleet):
    await fleet.start()
    (result,) = await client.generate([[1, 2, 3]], SHORT, n=2, timeout=30)
    session = Session([4, 5])
    for _ in range(2):
        await session.generate(client, SHORT, timeout=30)
        session.extend([6, 7])
    await converse((episode := await client.episode(sampling=SHORT)).chat, 0)
    groups = [result, session, [episode]]
    scores, batch = await client.score(groups, top_k=4, timeout=30), collate(groups, pad_id=0)
    assert [one.top_ids.shape for one in scores] == [(5, 4), (5, 4), (10, 4), (15, 4)]
    for row, one in enumerate(scores):
        assert np.array_equal(one.logprobs, expected(batch, row))
    padded = collate(groups, pad_id=0, scores={"teacher": scores}).scores["teacher"]
    assert np.array_equal(padded.top_ids[batch.loss_mask][:, 0], batch.input_ids[batch.loss_mask])


@pytest.mark.parametrize("top_k", [0, 2, "student"])
async def test_a_session_without_a_turn_has_no_scores_and_collates_with_the_others(client, fleet, top_k):
    await fleet.start()
    groups = [Session([1, 2]), *await client.generate([[1, 2, 3]], SHORT, timeout=30)]
    scores = await client.score(groups, top_k=top_k, timeout=30)
    batch = collate(groups, pad_id=0, scores={"teacher": scores})
    assert not len(scores[0].logprobs) and batch.scores["teacher"].logprobs[1].any()


async def test_the_students_ids_are_scored_and_not_sent_back(client, fleet):
    await fleet.start()
    (result,) = await client.generate([[1, 2, 3]], SHORT, timeout=30)
    jobs = await score_jobs(Score(client, top_k="student"), result, "run")
    (scored,) = results = await (await client.submit(jobs)).results(30)
    assert not scored.prompt_ids.size and not scored.rollouts[0].top_logprobs.token_ids.size
    (rollout,) = with_scores(result, "teacher", results).rollouts
    assert np.array_equal(rollout.scores["teacher"].top_ids, rollout.top_logprobs.token_ids)
    assert rollout.scores["teacher"].top_logprobs.shape == (5, 3)
    (plain,) = await client.generate([[1]], Sampling(max_tokens=2), timeout=30)
    with pytest.raises(RollqError, match=r"sample with Sampling\(logprobs=k\)"):
        await client.score([plain], top_k="student")


async def test_scores_sit_on_each_turn_and_their_jobs_have_fixed_ids(client, fleet):
    await fleet.start()
    group, score = [await only_episode(client, three_turns)], Score(client, top_k=2)
    (job,) = await score_jobs(score, group, "run")
    others = [await score_jobs(*given) for given in ((score, group, "other"), (Score(client), group, "run"))]
    assert job.id == (await score_jobs(score, group, "run"))[0].id and job.id not in [one.id for (one,) in others]
    results = await (await client.submit(job)).results(30)
    group = with_scores(with_scores(group, "first", results), "second", results)
    batch, turn = collate(pickle.loads(pickle.dumps(group)), pad_id=0), group[0].branches[0].turns[1]
    assert np.array_equal(batch.scores["first"].logprobs[batch.loss_mask], expected(batch, 0))
    assert turn.rollouts[0].scores.keys() == {"first", "second"}
    assert turn == group[0].turns[1] == decode_result(encode_result(turn))


async def test_an_adapter_scores_and_an_unknown_one_is_named(client, fleet, checkpoint):
    await fleet.start()
    results = await client.generate([[1, 2, 3]], SHORT, timeout=30)
    await client.load_adapter("expert", 1, checkpoint)
    assert await client.score(results, adapter="expert", timeout=30) != await client.score(results, timeout=30)
    with pytest.raises(RollqError, match="unknown_adapter"):
        await client.score(results, adapter="other", timeout=30)


@pytest.mark.parametrize("event", ["update", "handback"])
async def test_a_job_that_is_interrupted_is_scored_anew_under_one_version(client, fleet, checkpoint, event):
    await fleet.start(sim_prefill_ms=2)
    (result,) = await client.generate([[1, 2]], Sampling(max_tokens=3), timeout=30)
    result = replace(result, prompt_ids=np.arange(300, dtype=np.int32))
    batch = await client.submit(await score_jobs(Score(client), result, "run"))
    await fleet.until_running(1)
    await client.pause("freeze" if event == "update" else "handback")
    await client.update_weights(1, checkpoint, mode="interrupt")
    await client.resume()
    ((rollout,),) = [one.rollouts for one in await batch.results(30)]
    assert [(span.version, span.end) for span in rollout.versions] == [(1, 3)]
    assert np.array_equal(rollout.logprobs, expected(collate([result], pad_id=0), 0, model.weights(1, checkpoint)))


async def test_a_full_context_is_scored_and_a_longer_row_is_refused(client, fleet):
    await fleet.start(sim_cache_tokens=256)
    (full,) = await client.generate([list(range(250))], Sampling(max_tokens=6), timeout=30)
    assert len((await client.score([full], timeout=30))[0].logprobs) == 6
    with pytest.raises(RollqError, match=r"257 tokens, but the context .* holds 256"):
        await client.score([replace(full, prompt_ids=np.arange(251, dtype=np.int32))], timeout=30)


@pytest.mark.parametrize(
    "fields",
    [{"spans": spans} for spans in ([(0, 4)], [(1, 3)], [(1, 9)], [(2, 4), (1, 4)], [(4, 4)])]
    + [{"spans": [(1, 4)], "top_k": k, "top_ids": ids} for k, ids in ((2, bytes(4)), (0, b""))],
)
async def test_a_malformed_scoring_job_fails_alone(client, fleet, fields):
    await fleet.start()
    job = Job(prompt=[1, 2, 3, 4], scoring=Scoring(**fields), experts=False)
    (result,) = await (await client.submit(job)).results(30)
    assert (result.error.code, result.attempts) == ("invalid_job", 1)


@pytest.mark.parametrize("top_k", [-1, 1025, True, 2.0, "teacher", None])
def test_a_bad_top_k_is_refused_at_once(top_k):
    with pytest.raises(ValueError, match="top_k must be"):
        Score(Client("redis://127.0.0.1:1"), top_k=top_k)


async def test_the_blocking_client_scores(client, fleet):
    await fleet.start()
    results = await client.generate([[1, 2, 3]], SHORT, timeout=30)

    def score():
        with SyncClient(fleet.url, fleet.queue) as teacher:
            return teacher.score(results, top_k=2, timeout=30)

    assert await asyncio.to_thread(score) == await client.score(results, top_k=2, timeout=30)
