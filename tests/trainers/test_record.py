"""A stream's archive and metrics, and the gap between two sets of logprobs."""

import asyncio
import json
import shutil
import tempfile
import threading
from decimal import Decimal

import duckdb
import numpy as np
import pandas
import pytest
import torch

from rollq import (
    EpisodeStream,
    Job,
    Result,
    Rollout,
    RolloutStream,
    RollqError,
    Sampling,
    Span,
    SyncClient,
    SyncRolloutStream,
    WaitTimeout,
    collate,
    logprob_gap,
)
from rollq.training import archive


def jobs(count):
    return (Job(prompt=f"q{i}", n=2, sampling=Sampling(max_tokens=2 + i), meta={"gold": i}) for i in range(count))


async def test_the_archive_holds_what_was_yielded_with_its_weights_and_rewards(client, fleet, checkpoint, tmp_path):
    await fleet.start()
    stream = RolloutStream(client, jobs(6), batch_size=2, max_staleness=0, archive=tmp_path / "run", timeout=30)
    expected, step = [], 0
    async for groups in stream:
        step += 1
        rewards = torch.tensor([[step, number] for number in range(2)]) if step < 3 else None
        if rewards is not None:
            stream.set_rewards(rewards)
        for row, group in enumerate(groups):
            for number, one in enumerate(group.rollouts):
                reward = None if rewards is None else rewards[row, number].item()
                made = (one.text, one.token_ids.tolist(), one.logprobs.tolist(), step - 1, one.versions[0].weights_id)
                expected.append((step, f"q{group.meta['gold']}", group.meta["gold"], reward, *made))
        await client.update_weights(step, checkpoint)
    columns = (
        "step, prompt, (meta->>'gold')::int, reward, text, token_ids, logprobs, max_version, versions[1].weights_id"
    )
    query = f"SELECT {columns} FROM '{tmp_path}/run/*.parquet' ORDER BY prompt, sample"
    assert duckdb.sql(query).fetchall() == expected
    assert len(pandas.read_parquet(tmp_path / "run")) == 12


async def test_a_restored_stream_counts_on_and_keeps_the_steps_that_it_repeats(client, fleet, tmp_path):
    await fleet.start()
    options = {
        "batch_size": 2,
        "max_staleness": 0,
        "archive": f"file://{tmp_path}/run",
        "keep": lambda r: r.meta["gold"],
    }
    first = RolloutStream(client, jobs(7), **options)
    await anext(first)
    state = first.state_dict()
    await anext(first)
    await first.close()

    def go_on():
        with SyncClient(fleet.url, fleet.queue) as blocking:
            second = SyncRolloutStream(blocking, jobs(7), **options)
            second.load_state_dict(state)
            next(second)
            second.set_rewards([1, 1, 0, 0])
            return second.metrics()

    assert (await asyncio.to_thread(go_on))["rollq/step"] == 2
    steps = duckdb.sql(
        f"SELECT step, avg(reward) FROM '{tmp_path}/run/*.parquet' GROUP BY step, run ORDER BY min(time)"
    )
    assert steps.fetchall() == [(1, None), (2, None), (2, 0.5)]


async def test_an_episode_is_archived_turn_by_turn(client, fleet, tmp_path):
    await fleet.start()

    async def solve(episode, task):
        if episode.id.startswith("0-0-"):
            raise KeyError("no such tool")
        messages = [{"role": "user", "content": "first"}]
        messages += [await episode.chat(messages), {"role": "user", "content": "second"}]
        await episode.chat(messages)
        return 0.5

    options = {"group_size": 2, "batch_size": 1, "max_staleness": 0, "sampling": Sampling(max_tokens=4)}
    stream = EpisodeStream(client, [{"box": {1}}], solve, archive=tmp_path / "run", **options)
    (((_, sound),),) = [groups async for groups in stream]
    failed, *turns = pandas.read_parquet(tmp_path / "run").to_dict("records")
    assert "no such tool" in failed["error"] and json.loads(failed["meta"]) == {"box": [1]}
    assert [
        (row["episode"], row["turn"], row["episode_reward"], json.loads(row["prompt"]), row["text"]) for row in turns
    ] == [
        (sound.id, number, 0.5, [{"role": "user", "content": said}], sound.turns[number].rollouts[0].text)
        for number, said in enumerate(["first", "second"])
    ]
    assert duckdb.sql(f"SELECT count(reward), avg(reward) FROM '{tmp_path}/run/*.parquet'").fetchall() == [(1, 0.5)]
    joined = [id for row in turns for id in (*row["prompt_ids"], *row["token_ids"])]
    assert joined == sound.branches[0].token_ids.tolist()
    figures = {"turns/mean": 1, "failed_episodes": 0.5, "reward/mean": 0.5, "length/max": 8}
    assert {name: stream.metrics()[f"rollq/{name}"] for name in figures} == figures


async def test_the_metrics_describe_the_last_batch_and_the_drops(client, fleet, checkpoint):
    stream = RolloutStream(client, jobs(5), batch_size=2, max_staleness=1, keep=lambda r: r.meta["gold"], timeout=0.3)
    assert set(stream.metrics().values()) == {0}
    with pytest.raises(RollqError, match="yielded none"):
        stream.set_rewards([1])
    with pytest.raises(WaitTimeout):
        await anext(stream)
    await fleet.start()
    stream._options.timeout = 30
    await anext(stream)
    assert stream.metrics()["rollq/wait/seconds"] >= 0.3
    await client.attach(job.id for job in await client.jobs()).results(30)
    await client.update_weights(1, checkpoint)
    lengths = [rollout.token_count for group in await anext(stream) for rollout in group.rollouts]
    with pytest.raises(ValueError, match="needs 4 rewards"):
        stream.set_rewards([1, 2])
    for bad, message in (np.inf, "finite number, not inf"), (3e38, "too large"), ("1", "finite number, not '1'"):
        with pytest.raises(ValueError, match=message):
            stream.set_rewards([0, 0, 2, bad])
    stream.set_rewards([None, np.nan, Decimal(3), True])
    assert stream.metrics()["rollq/reward/batch_mean"] == 2
    stream.set_rewards(np.array([0, 0, 2, 2]))
    metrics = json.loads(json.dumps(stream.metrics()))
    figures = {"step": 2, "samples": 4, "tokens": sum(lengths), "length/mean": np.mean(lengths), "truncated": 1}
    figures |= {"staleness/max": 1, "dropped/filtered": 1, "dropped/stale": 0, "reward/mean": 1, "reward/std": 1}
    assert {name: metrics[f"rollq/{name}"] for name in figures} == figures
    assert 0 < metrics["rollq/wait/share"] < 1


async def test_an_archive_that_fails_or_hangs_stops_no_training_and_loses_no_step(
    client, fleet, tmp_path, caplog, monkeypatch
):
    await fleet.start()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "taken").touch()
    with pytest.raises(RollqError, match="cannot keep an archive in"):
        RolloutStream(client, [], batch_size=1, max_staleness=0, archive=tmp_path / "taken")
    stream = RolloutStream(client, jobs(2), batch_size=1, max_staleness=0, archive=tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    assert len([groups async for groups in stream]) == stream.metrics()["rollq/archive_errors"] == 2
    assert "step 2 is not in the archive" in caplog.text
    (tmp_path / "run").mkdir()
    await stream.close()
    assert set(pandas.read_parquet(tmp_path / "run")["step"]) == {1, 2} and not [*tmp_path.glob("rollq-archive-*")]

    answers = threading.Event()
    monkeypatch.setattr(archive, "_WRITE_SECONDS", 0.05)
    monkeypatch.setattr(archive.Archive, "_store", lambda *_: answers.wait(60))
    stream = RolloutStream(client, jobs(3), batch_size=1, max_staleness=0, archive=tmp_path / "run")
    assert (len([groups async for groups in stream]), stream.metrics()["rollq/archive_errors"]) == (3, 2)
    answers.set()


def result(prompt, logprobs):
    spans, tokens = [Span(0, "w", 0, len(logprobs))], np.ones(len(logprobs), np.int32)
    rollout = Rollout(token_ids=tokens, logprobs=np.array(logprobs, np.float32), versions=spans)
    return Result(id="-", status="done", prompt_ids=np.ones(prompt, np.int32), rollouts=[rollout])


SAMPLED = [result(3, [-1, -2]), result(1, [-0.5, -1, -3])]
TRAINED = [result(3, [-1, -1]), result(1, [-1, -1, -3])]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(("padding", "skipped"), [("right", 0), ("right", 1), ("left", 2), ("split", 3), ("packed", 1)])
def test_the_gap_and_the_ratios_in_every_layout(padding, skipped, device):
    batch, trained = (collate(results, pad_id=0, padding=padding) for results in (SAMPLED, TRAINED))
    own = np.where(trained.loss_mask, trained.logprobs, np.nan)[:, skipped:]
    own = own if device is None else torch.tensor(own, requires_grad=True)
    gap = logprob_gap(batch, own)
    assert gap.gap[gap.mask].tolist() == [0, 1, -0.5, 0, 0] and set(gap.ratio[~gap.mask].tolist()) == {1}
    assert gap.sequence_ratio.tolist() == pytest.approx([np.e, np.exp(-0.5)])
    figures = {"gap/mean": 0.3, "gap/max": 1, "ratio/max": np.e, "gap/kl": (np.e - 2 + np.exp(-0.5) - 0.5) / 5}
    assert {name: gap.metrics[f"rollq/{name}"] for name in figures} == pytest.approx(figures)
    if device is not None:
        gap.ratio.sum().backward()
        assert torch.equal(own.grad, gap.ratio.detach() * gap.mask)


@pytest.mark.parametrize(
    ("shape", "words"), [((2, 5, 9), "has the shape"), ((1, 4), "has the shape"), ((2, 3), "lie before")]
)
def test_logprobs_that_do_not_fit_the_batch_are_refused(shape, words):
    with pytest.raises(ValueError, match=words):
        logprob_gap(collate(SAMPLED, pad_id=0), np.zeros(shape))
