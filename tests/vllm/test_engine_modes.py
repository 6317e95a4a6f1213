"""Ways to run vLLM that need an engine of their own, so only `make test-all` runs this."""

import copy

import pytest
import torch

from rollq import ApiRequest, Job, Sampling
from rollq.verification.reference import measure
from tests.support.audit import versions
from tests.support.families import FAMILIES, make_family, save_as_on_the_hub
from tests.support.gateway import http_gateway
from tests.support.models import TOLERANCE, adapted, assert_matches, long_prompt, output_logits
from tests.support.resuming import assert_a_stop_string_cuts, check_a_streamed_chat
from tests.support.verification import assert_checks_pass
from tests.support.vllm_flags import ENGINE_FLAGS, environment_of
from tests.support.waiting import freeze_after_progress
from tests.support.workers import worker_command

pytestmark = pytest.mark.extra_models

NGRAM = '{"method": "ngram_gpu", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}'


async def test_speculative_decoding_gives_the_models_own_logprobs_and_experts(own_rig, client):
    rig = own_rig("moe", environment=environment_of("official", async_scheduling=True))
    await rig.start_worker("--speculative-config", NGRAM)
    # Among three tokens, the drafts that are looked up in the text are right often, and wrong often.
    allowed = [40, 41, 42]
    sampling = Sampling(max_tokens=80, ignore_eos=True, allowed_token_ids=allowed)
    batch = await client.submit(Job(prompt=[*long_prompt(0), *allowed * 3], sampling=sampling, n=2))
    await freeze_after_progress(client, batch.ids)
    await client.pause("handback")
    await freeze_after_progress(client, batch.ids)
    await client.update_weights(*rig.next_checkpoint(), mode="interrupt")
    await client.resume()
    (result,) = await batch.results(280)

    def among_the_allowed(logits, _):
        narrowed = logits.new_full(logits.shape, -float("inf"))
        narrowed[:, allowed] = logits[:, allowed]
        return narrowed

    assert_matches(result, rig.models, among_the_allowed)
    for rollout in result.rollouts:
        assert 0 < rollout.speculation.accepted < rollout.speculation.drafted
        assert (rollout.continued, len(rollout.versions), rollout.token_count) == (1, 2, 80)
    await assert_a_stop_string_cuts(rig, long_prompt(1))
    async with http_gateway(rig.fleet) as http:
        await check_a_streamed_chat(rig, http, 32)


async def test_the_sampling_mask_is_the_top_k_of_transformers_also_under_an_adapter(own_rig, client, tmp_path):
    rig, prompt = own_rig("dense", environment=environment_of("official")), long_prompt(1)
    await rig.start_worker("--enable-lora", "--return-sampling-mask")
    model = copy.deepcopy(rig.models[0])
    await assert_checks_pass(client, model, rig.first_folder, tmp_path, experts=False, adapter=True, requeues=True)
    base = await rig.serve()
    tuned = adapted(base, 1, rank_pattern={"v_proj": 4}, alpha_pattern={"q_proj": 24})
    await client.publish_model(tuned, tmp_path, adapter="tenant")
    models = {None: base, "tenant": tuned}
    batch = await client.submit(Job(prompt=prompt, sampling=Sampling(max_tokens=8, top_k=5), adapter=a) for a in models)
    for model, result in zip(models.values(), await batch.results(120), strict=True):
        (rollout,) = result.rollouts
        best = output_logits(model, result, rollout).topk(5)
        assert [sorted(row) for row in rollout.sampling_mask.token_ids.reshape(-1, 5).tolist()] == [
            sorted(row) for row in best.indices.tolist()
        ]
        fifth = best.values[:, -1:]
        by_version = {versions(rollout)[0]: model}
        assert_matches(
            result, by_version, lambda logits, _, least=fifth: logits.masked_fill(logits < least, -torch.inf)
        )
    await client.unload_adapter("tenant")

    body = {"prompt": prompt.tolist(), "max_tokens": 8, "top_k": 5, "stream": True}
    (streamed,) = await (await client.submit(Job(request=ApiRequest("/v1/completions", body)))).results(120)
    best = output_logits(base, streamed, rollout := streamed.rollouts[0]).topk(5).indices.sort().values
    assert [sorted(row) for row in rollout.sampling_mask.token_ids.reshape(-1, 5).tolist()] == best.tolist()


async def test_a_pipeline_of_two_ranks_is_right_and_says_why_it_has_no_experts(own_rig, client, tmp_path):
    rig = own_rig("moe", environment=environment_of("official"))
    await rig.start_worker("--pipeline-parallel-size", "2")
    (worker,) = (await client.status()).workers
    assert worker.parallel["pipeline"] == 2 and "pipeline parallelism" in worker.no_experts
    model = copy.deepcopy(rig.models[0])
    await assert_checks_pass(client, model, rig.first_folder, tmp_path, experts=False, adapter=False, requeues=True)


async def test_only_a_kernel_that_cannot_report_experts_makes_a_worker_start_without_them(own_rig, client, tmp_path):
    rig = own_rig("moe")
    flags = (*ENGINE_FLAGS, "--worker-extension-cls", "tests.vllm.sabotage.FailedStart")
    command = worker_command(rig.fleet.url, rig.fleet.queue, *flags, model=rig.first_folder, name="w")
    environment = environment_of("official") | {"ERROR_FILE": str(tmp_path / "error")}

    (tmp_path / "error").write_text("another process holds the GPU's memory")
    worker = rig.fleet.run(command, environment)
    assert await worker.exit_status(280) != 0 and (await client.status()).model is None
    assert "vLLM did not start: ValueError: another process holds the GPU's memory" in worker.log

    (tmp_path / "error").write_text("Routed-experts capture is not supported with monolithic MoE kernel X.")
    await rig.fleet.run(command, environment).joined(client, "w")
    assert "monolithic MoE kernel" in (await client.status()).workers[0].no_experts


async def test_latent_attention_without_yarn_is_right_on_a_cpu(client, fleet, tmp_path, monkeypatch):
    plain = {"rope_type": "default", "rope_theta": 10_000.0}
    monkeypatch.setitem(FAMILIES["deepseek-v3"][1], "rope_parameters", plain)
    start = save_as_on_the_hub("deepseek-v3", model := make_family("deepseek-v3", 0), tmp_path / "start")
    flags = (*ENGINE_FLAGS, "--max-model-len", "1024", "--attention-backend", "CPU_MLA")
    await fleet.spawn(client, *flags, engine="vllm", model=start, environment=environment_of("rebuild"))
    (result,) = await client.generate([long_prompt(0)], Sampling(max_tokens=8, ignore_eos=True), timeout=120)
    (rollout,) = result.rollouts
    assert measure(model, result, rollout, *rollout.versions).logprobs.max() < TOLERANCE
