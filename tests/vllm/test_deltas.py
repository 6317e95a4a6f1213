"""Deltas and a kept KV cache on real vLLM, judged by the engine's own tensors and by transformers."""

import copy
import math
import signal
from functools import partial

import pytest

from rollq import ApiRequest, ControlError, Job, Sampling
from tests.support.models import adapted, assert_matches, long_prompt, make_model
from tests.support.stores import BUCKET, S3Server
from tests.support.training import nudge
from tests.support.updates import (
    assert_a_kept_cache_is_marked_and_reproducible,
    assert_every_worker_holds,
    freeze_a_trainer,
    publish_a_step,
    through_one_cache,
)
from tests.support.vllm_flags import environment_of
from tests.support.waiting import freeze_after_progress, until_status


async def test_the_engine_holds_the_trainers_bits_after_deltas_and_after_a_deep_sleep(rig, tmp_path):
    await rig.serve()
    model = make_model(rig.kind, 500)
    for _ in range(4):
        version = await publish_a_step(rig, model, tmp_path)
    assert f"version {version} was applied in place" in rig.worker.log
    await assert_every_worker_holds(rig, version, [rig.worker])
    await rig.client.sleep(2)
    await rig.client.wake()
    await assert_every_worker_holds(rig, version, [rig.worker])


async def test_a_delta_that_cannot_go_in_place_is_reloaded_or_refused(dense, tmp_path):
    await dense.serve()
    model, publish = make_model("dense", 502), partial(dense.client.publish_model, folder=tmp_path, delta=True)
    await publish(model, version=dense.next_version())
    version = await publish(nudge(model, 1, share=0.3), version=dense.next_version())
    assert "because more than a quarter of the values have changed" in dense.worker.log
    dense.models[version] = copy.deepcopy(model)
    model.model.norm.weight.data[3] = math.nan
    with pytest.raises(ControlError, match="holds NaN"):
        await publish(model, version=dense.next_version())
    await until_status(dense.client, lambda status: status.workers[0].version == version)
    await assert_every_worker_holds(dense, version, [dense.worker])


async def test_a_delta_goes_in_place_again_once_a_parted_head_is_tied(dense, tmp_path):
    parted = adapted(await dense.serve(), 1, target_modules=["lm_head"])
    await dense.client.publish_model(parted, tmp_path, version=dense.next_version())
    model = make_model("dense", 503)
    for _ in range(2):
        version = await publish_a_step(dense, model, tmp_path)
    assert f"version {version} was applied in place" in dense.worker.log
    await assert_every_worker_holds(dense, version, [dense.worker])


async def test_a_merged_peft_model_goes_as_deltas(dense, tmp_path):
    await dense.serve()
    tuned = adapted(make_model("dense", 501), 1, target_modules=["q_proj", "embed_tokens"])
    for seed in range(2):
        version = await dense.client.publish_model(
            nudge(tuned, seed), tmp_path, version=dense.next_version(), delta=True
        )
    assert (await dense.client.status()).publications[0].kind == "delta"
    (result,) = await dense.client.generate([long_prompt(0)], Sampling(max_tokens=8), timeout=120)
    assert_matches(result, {version: tuned})


async def test_a_kept_cache_is_marked_and_reproducible(rig):
    await assert_a_kept_cache_is_marked_and_reproducible(rig, 500)


async def test_an_adapters_rollout_and_an_api_request_go_on_over_a_kept_cache(dense, tmp_path):
    client, first = dense.client, await dense.serve()
    before, prompt = (await client.status()).version, long_prompt(42)
    await client.publish_model(adapted(first, 1), tmp_path, adapter="kept")
    body = {"prompt": prompt.tolist(), "max_tokens": 300, "ignore_eos": True, "stream": True}
    jobs = [
        Job(prompt=prompt, adapter="kept", sampling=Sampling(max_tokens=300, ignore_eos=True)),
        Job(request=ApiRequest("/v1/completions", body), stream=True),
    ]
    batch = await client.submit(jobs)
    await freeze_after_progress(client, batch.ids)
    version, folder = dense.next_checkpoint()
    await client.update_weights(version, folder, mode="interrupt", keep_cache=True)
    await client.resume()
    results = await batch.results(280)
    await client.unload_adapter("kept")
    with_adapter = {at: adapted(dense.models[at], 1) for at in (before, version)}
    for result, models in zip(results, (with_adapter, dense.models), strict=True):
        (rollout,) = result.rollouts
        assert [span.stale_cache for span in rollout.versions] == [False, True]
        assert through_one_cache(models, result, rollout) == pytest.approx(rollout.logprobs, abs=1e-4)


@pytest.mark.extra_models
async def test_a_newer_update_wins_over_a_trainer_that_froze_in_its_transfer(dense):
    await dense.serve()
    trainer = await freeze_a_trainer(dense.fleet, "dense", dense.next_version())
    try:
        version, folder = dense.next_checkpoint()
        await dense.client.update_weights(version, folder, timeout=30)
    finally:
        trainer.kill()
    await assert_every_worker_holds(dense, version, [dense.worker])
    assert "restarting" not in dense.worker.log


@pytest.mark.extra_models
@pytest.mark.parametrize("build", ["rebuild", "official"])
@pytest.mark.parametrize("kind", ["dense", "moe"])
async def test_after_50_deltas_every_worker_holds_the_trainers_bits(own_rig, tmp_path, kind, build):
    with S3Server(tmp_path / "s3"):
        rig, model, url = own_rig(kind, environment=environment_of(build)), make_model(kind, 0), f"s3://{BUCKET}/run"
        doomed, absent = [await rig.start_worker(lease=5) for _ in range(2)]
        await publish_a_step(rig, model, url)
        for step in range(1, 51):
            version = await publish_a_step(rig, model, url, mode="interrupt", keep=1, wait=step % 10 > 4)
            assert (await rig.client.status()).publications[0].kind == "delta"
            if step == 7:
                absent.signal(signal.SIGSTOP)
            elif step == 15:
                added = await rig.start_worker()
            elif step == 21:
                doomed.signal(signal.SIGKILL)
            elif step == 46:
                absent.signal(signal.SIGCONT)
        workers = [absent, added, await rig.start_worker()]
        await until_status(rig.client, lambda status: [w.version for w in status.workers] == [version] * 3, 120)
        await assert_every_worker_holds(rig, version, workers)
        assert f"version {version} was applied in place" in added.log
        assert not any("refusing" in worker.log or "restarting" in worker.log for worker in workers)
