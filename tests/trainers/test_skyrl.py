"""The tests that take `skyrl` run SkyRL's own code, and are left out where it is not installed."""

import asyncio
import pickle
import typing

import numpy as np
import pytest
import torch

from rollq import InvalidJob, RollqError, collate
from rollq.integrations.skyrl import InferenceEngine
from tests.support.images import asking, file_of, picture
from tests.support.models import EOS, make_tokenizer
from tests.support.waiting import until_status


@pytest.fixture
async def engine(server, queue):
    engine = InferenceEngine(server.url, queue, model_name="policy", experts="lists")
    yield engine
    await engine.teardown()


@pytest.fixture
def skyrl(monkeypatch):
    # On Python 3.11, pydantic refuses the standard TypedDict that SkyRL 0.3.0 gives it.
    monkeypatch.setattr(typing, "TypedDict", pytest.importorskip("typing_extensions").TypedDict)
    pytest.importorskip("skyrl.train.generators.skyrl_gym_generator")


def request(*prompts, **params):
    return {"prompt_token_ids": list(prompts), "sampling_params": {"max_tokens": 4, "stop": None} | params}


async def test_generate_returns_the_rollouts_in_order(client, fleet, engine, checkpoint):
    await fleet.start(sim_experts="2x2x8")
    await client.load_adapter("lora", 1, checkpoint)
    output = await engine.generate(request([1], [2, 3], logprobs=0) | {"session_ids": [7, ("a", 1)]}, model="lora")
    jobs = await client.jobs()
    results = sorted(await client.attach(job.id for job in jobs).results(30), key=lambda r: len(r.prompt_ids))
    rollouts = [result.rollouts[0] for result in results]
    assert output == {
        "responses": [bytes(rollout.token_ids.tolist()).decode() for rollout in rollouts],
        "response_ids": [rollout.token_ids.tolist() for rollout in rollouts],
        "stop_reasons": ["length", "length"],
        "response_logprobs": [rollout.logprobs.tolist() for rollout in rollouts],
        "prompt_logprobs": None,
        "rollout_expert_indices": [rollout.experts.tolist() for rollout in rollouts],
    }
    assert {job.adapter for job in jobs} == {"lora"} and len({job.session for job in jobs}) == 2


async def test_what_skyrl_could_not_train_on_rightly_is_refused(fleet, engine):
    await fleet.start(sim_experts="2x2x8")
    with pytest.raises(InvalidJob, match="thinking budget"):
        await engine.generate(request([1], thinking_token_budget=5))
    with pytest.raises(InvalidJob, match="a chat's images"):
        await engine.generate({"prompts": [[asking(file_of(picture(0)))]], "sampling_params": {"max_tokens": 2}})


async def test_a_used_engine_can_be_pickled(fleet, server, queue):
    await fleet.start(sim_experts="2x2x300")
    engine = InferenceEngine(server.url, queue, model_name="policy", experts="arrays")
    await engine.generate(request([1]))
    copy = pickle.loads(pickle.dumps(engine))
    output = await copy.generate(request([1]), model="policy")
    (routes,) = output["rollout_expert_indices"]
    assert (routes.shape, routes.dtype, output["response_logprobs"]) == ((4, 2, 2), np.int16, None)
    await engine.teardown()
    await copy.teardown()


async def test_control_calls_reach_the_fleet(client, fleet, engine):
    await fleet.start()
    await fleet.start()
    await engine.pause_generation()
    assert (await client.status()).paused
    await engine.resume_generation()
    await engine.reset_prefix_cache(reset_running_requests=True)
    await engine.sleep(level=1)
    assert (await client.status()).asleep
    await engine.wake_up(tags=["weights", "kv_cache"])
    assert (await client.status()).obstacle is None
    assert await engine.get_world_size() == (2, 1)


async def test_a_cancelled_call_frees_its_slots(client, fleet, engine):
    await fleet.start(sim_step_ms=5, sim_experts="2x2x8")
    call = asyncio.create_task(engine.generate(request([1], max_tokens=100_000)))
    await fleet.until_running(1)
    call.cancel()
    await until_status(client, lambda status: status.cancelled == 1)


async def test_what_it_cannot_do_is_named(fleet, engine):
    await fleet.start()
    with pytest.raises(RollqError, match="no_experts"):
        await engine.generate(request([1]))
    with pytest.raises(InvalidJob, match="has no best_of"):
        await engine.generate(request([1], best_of=2))
    with pytest.raises(InvalidJob, match="repeat the prompt"):
        await engine.generate(request([1], n=2))
    with pytest.raises(InvalidJob, match="either prompts or"):
        await engine.generate({})
    with pytest.raises(NotImplementedError, match="send_weights"):
        await engine.update_named_weights(None)


async def test_it_has_skyrls_methods_and_output(skyrl, fleet, engine):
    from skyrl.backends.skyrl_train.inference_servers import base

    await fleet.start(sim_experts="2x2x8")
    assert [name for name in base.InferenceEngineInterface.__abstractmethods__ if not hasattr(engine, name)] == []
    output = await engine.generate(base.InferenceEngineInput(**request([1])))
    assert output.keys() == base.InferenceEngineOutput.__annotations__.keys()


async def test_skyrls_generator_builds_the_batch_that_collate_does(skyrl, client, fleet, engine):
    from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_vllm_sampling_params
    from skyrl.train.config import GeneratorConfig, SamplingParams, SkyRLGymConfig
    from skyrl.train.dataset.preprocess import convert_prompts_responses_to_batch_tensors
    from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator

    await fleet.start(sim_experts="3x2x8")
    sampling, tokenizer = SamplingParams(max_generate_length=6, logprobs=0), make_tokenizer()
    generator = SkyRLGymGenerator(
        GeneratorConfig(batched=True, sampling_params=sampling), SkyRLGymConfig(), engine, tokenizer
    )
    made = await generator.generate(
        {
            "prompts": [[{"role": "user", "content": text}] for text in ("a", "longer")],
            "env_classes": ["gsm8k"] * 2,
            "env_extras": [{"reward_spec": {"ground_truth": "4"}} for _ in range(2)],
            "sampling_params": get_vllm_sampling_params(sampling),
        }
    )
    ids, attention, _, _, loss_mask, logprobs, experts = convert_prompts_responses_to_batch_tensors(
        tokenizer,
        made["prompt_token_ids"],
        made["response_ids"],
        [[0.0] * 6] * 2,
        made["loss_masks"],
        made["rollout_logprobs"],
        made["rollout_expert_indices"],
    )

    results = await client.attach(job.id for job in await client.jobs()).results(30)
    results.sort(key=lambda result: len(result.prompt_ids))
    ours = collate(results, pad_id=EOS, padding="left", device="cpu")
    assert torch.equal(ids, ours.input_ids) and torch.equal(attention, ours.attention_mask)
    assert torch.equal(loss_mask.bool(), ours.loss_mask[:, -ours.response_width :])
    assert torch.equal(logprobs, ours.logprobs[:, -ours.response_width :])
    assert torch.equal(experts, ours.experts * ours.experts_mask[..., None, None])
