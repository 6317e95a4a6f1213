"""Real vLLM and a real Redis, judged by transformers."""

import numpy as np
import pytest

from rollq import Job, Sampling
from tests.support.audit import versions
from tests.support.models import VOCABULARY, assert_matches, long_prompt

PROMPTS = [long_prompt(seed) for seed in range(3)]


async def check_both_temperatures(rig):
    version = (await rig.client.status()).version
    for temperature in (1.0, 0.7):
        sampling = Sampling(max_tokens=24, temperature=temperature)
        for result in await rig.client.generate(PROMPTS, sampling, n=2, timeout=120):
            assert result.logprobs_mode == "processed_logprobs"
            assert [versions(rollout) for rollout in result.rollouts] == [[version]] * 2
            assert_matches(result, rig.models, lambda logits, _, t=temperature: logits / t)
    # The second round finds the first one's prefixes, so the cache is under test too.
    assert result.rollouts[0].cached_tokens >= 256


async def test_logprobs_and_experts_match_before_and_after_an_update(rig):
    await check_both_temperatures(rig)
    await rig.client.update_weights(*rig.next_checkpoint(max_shard_size="300KB"))
    await check_both_temperatures(rig)


async def test_the_comparison_tells_versions_apart(rig):
    (result,) = await rig.client.generate(PROMPTS[:1], Sampling(max_tokens=8, ignore_eos=True), timeout=120)
    with pytest.raises(AssertionError, match="logprobs are off"):
        assert_matches(result, {versions(result.rollouts[0])[0]: rig.next_model()[1]})


async def test_preempted_rollouts_keep_every_expert_row(moe):
    # Together they need 64 blocks, and the engine has 40.
    prompts = [long_prompt(seed, 250) for seed in range(10, 26)]
    for result in await moe.client.generate(prompts, Sampling(max_tokens=200, ignore_eos=True), timeout=300):
        assert_matches(result, moe.models)


async def test_experts_can_be_left_out_or_begin_later(moe):
    sampling = Sampling(max_tokens=4, temperature=0, ignore_eos=True)
    jobs = [
        Job(prompt=PROMPTS[0], sampling=sampling, **extra) for extra in ({}, {"experts_start": 290}, {"experts": False})
    ]
    whole, tail, none = (result.rollouts[0] for result in await (await moe.client.submit(jobs)).results(120))
    assert np.array_equal(tail.experts, whole.experts[290:])
    assert none.experts is None


async def test_bad_jobs_fail_once_and_the_engine_stays_up(dense, shared_server):
    client, short = dense.client, Sampling(max_tokens=4)
    bad = [
        (Job(prompt=[VOCABULARY]), "vocabulary"),
        (Job(prompt=[1], sampling=Sampling(logit_bias={VOCABULARY: 1})), "vocabulary"),
        (Job(prompt=long_prompt(0, 4096)), "context_length"),
        (Job(prompt="x" * 5000), "context_length"),
        (Job(prompt=[1], sampling=Sampling(min_tokens=4096)), "context_length"),
        (Job(prompt=[1], sampling=Sampling(logprobs=VOCABULARY + 1)), "invalid_job"),
        (Job(prompt=[1], experts=True), "no_experts"),
        (Job(id="undecodable", prompt=[1]), "corrupt_job"),
    ]
    good = [Job(prompt=prompt, sampling=short) for prompt in PROMPTS]
    await client.pause()
    batch = await client.submit([good[0], *(job for job, _ in bad), *good[1:]])
    shared_server.admin.set(f"rollq:{{{client.queue}}}:spec:undecodable", b"\xc1\xff")
    await client.resume()
    first, *failed, second, third = await batch.results(120)
    assert [(r.status, r.attempts, r.error.code) for r in failed] == [("failed", 1, code) for _, code in bad]
    for result in (first, second, third):
        assert_matches(result, dense.models)
    assert await client.health() == {dense.worker.id: None}
    assert "restarting" not in dense.worker.log


async def test_max_tokens_defaults_to_the_context_that_is_left_and_is_capped_to_it(dense):
    for max_tokens in (None, 1000):
        sampling = Sampling(max_tokens=max_tokens, ignore_eos=True)
        (result,) = await dense.client.generate([long_prompt(0, 4090)], sampling, timeout=120)
        assert (len(result.rollouts[0].token_ids), result.rollouts[0].finish_reason) == (6, "length")
