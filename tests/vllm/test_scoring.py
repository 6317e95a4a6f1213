"""A teacher on a queue of its own, beside transformers. The MoE is the student, and the dense model the teacher."""

import numpy as np
import pytest
import transformers
from msgspec.structs import replace
from PIL import Image

from rollq import RollqError, Sampling, collate
from rollq.client.scoring import Score, score_jobs, with_scores
from tests.support.agents import converse, user
from tests.support.images import asking, processor_of
from tests.support.models import adapted, long_prompt
from tests.support.scores import (
    assert_entries_match,
    assert_scores_match,
    check_a_full_context,
    check_a_padded_student,
    check_a_teacher,
)
from tests.support.vllm_flags import ENGINE_FLAGS, ENVIRONMENT, SMOLLM
from tests.support.waiting import until_job


async def test_a_teacher_gives_its_top_256_and_those_of_the_student(moe, dense):
    model = await dense.serve()
    result, *_ = await check_a_teacher(moe.client, dense.client, model)
    await check_a_padded_student(dense.client, result)
    await check_a_full_context(moe.client, dense.client, model, 4096)


async def test_an_episode_is_one_job_and_an_adapter_scores_it(moe, dense, tmp_path):
    model = adapted(await dense.serve(), 1)
    model.save_pretrained(tmp_path)
    await dense.client.load_adapter("teacher", 1, tmp_path)
    episode = await moe.client.episode(sampling=Sampling(max_tokens=5, logprobs=32))
    await converse(lambda messages: episode.chat(messages, logprobs=True, top_logprobs=2), 0)
    assert len(await score_jobs(Score(dense.client), [episode], "run")) == 1
    (scores,) = await dense.client.score([episode], top_k="student", adapter="teacher", timeout=120)
    await dense.client.unload_adapter("teacher")
    assert scores.top_ids.shape[1] == 32
    assert_scores_match(model, [episode], [scores], own_top=False)


async def test_another_tokenizer_and_a_longer_row_are_refused(moe, dense):
    (result,) = await moe.client.generate([[1, 2]], Sampling(max_tokens=2, ignore_eos=True), timeout=120)
    assert result.tokenizer == (await dense.client.status()).workers[0].traits["the tokenizer"]
    with pytest.raises(RollqError, match="has another tokenizer"):
        await dense.client.score([replace(result, tokenizer="0123456789ab")], timeout=120)
    with pytest.raises(RollqError, match=r"4,097 tokens, but the context .* holds 4,096"):
        await dense.client.score([replace(result, prompt_ids=long_prompt(0, 4095).astype(np.int32))], timeout=120)


async def test_jobs_that_an_update_interrupts_are_each_scored_under_one_version(moe, dense):
    client, sampling = dense.client, Sampling(max_tokens=2, ignore_eos=True)
    (result,) = await moe.client.generate([long_prompt(4, 2000)], sampling, n=6, timeout=120)
    await dense.serve()
    version, folder = dense.next_checkpoint()
    batch = await client.submit(await score_jobs(Score(client, top_k=4), result, "interrupted"))
    await until_job(client, batch.ids[-1], lambda job: job.state != "queued")
    await client.update_weights(version, folder, mode="interrupt", keep_cache=True)
    results = await batch.results(120)
    for scored, rollout in zip(results, with_scores(result, "teacher", results).rollouts, strict=True):
        (span,) = scored.rollouts[0].versions
        alone = replace(result, rollouts=[rollout])
        assert_scores_match(dense.models[span.version], [alone], [rollout.scores["teacher"]])


async def test_an_episode_is_scored_with_its_images(vision):
    episode = await vision.client.episode(sampling=Sampling(max_tokens=6, temperature=0.7, logprobs=16))
    messages = [user("ready?")]
    # Plain colours come out the same whichever library resizes them.
    for colour in ("red", "teal"):
        messages += [await episode.chat(messages), asking(Image.new("RGB", (84, 84), colour), "look")]
    await episode.chat(messages)
    batch = collate([episode], pad_id=0, processor=processor_of(vision.first_folder))
    assert len(batch.input_ids) == 1
    logits = vision.models[0](**batch.model_inputs).logits[0, :-1].detach()
    logprobs, tokens = logits.log_softmax(-1).numpy()[batch.loss_mask[0, 1:]], batch.input_ids[batch.loss_mask]
    for top_k in (16, "student"):
        (scores,) = await vision.client.score([episode], top_k=top_k, timeout=120)
        assert_entries_match(logprobs, tokens, scores, own_top=top_k != "student")


@pytest.mark.extra_models
async def test_ids_that_a_real_teacher_finds_unlikely_are_scored_too(client, fleet):
    flags = (*ENGINE_FLAGS, "--max-model-len", "512")
    await fleet.spawn(client, *flags, engine="vllm", model=SMOLLM, environment=ENVIRONMENT)
    name, revision = SMOLLM.split("@")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype="float32")
    # The bias puts these among the student's likeliest.
    sampling = Sampling(max_tokens=10, logprobs=8, ignore_eos=True, logit_bias={40_000: 15, 45_000: 15}, seed=0)
    results = await client.generate(["The capital of France is"], sampling, n=2, timeout=240)
    (own, _), named = [await client.score(results, top_k=top_k, timeout=240) for top_k in (512, "student")]
    assert (named[0].top_logprobs.min(axis=1) < own.top_logprobs[:, -1]).any()
    assert_scores_match(model, results, named, own_top=False)


@pytest.mark.extra_models
async def test_the_official_release_scores_from_its_prefix_cache(official_dense, official_moe):
    student, teacher, model = official_dense.client, official_moe.client, await official_moe.serve()
    result, *_ = await check_a_teacher(student, teacher, model)
    await check_a_padded_student(teacher, result)
    results = await (await teacher.submit(await score_jobs(Score(teacher, top_k=8), result, "cached"))).results(120)
    assert [one.rollouts[0].cached_tokens for one in results] == [256, 256]
    await check_a_full_context(student, teacher, model, 4096)
