"""Proofs of deltas and of a kept KV cache, for a rig of either build of vLLM."""

import copy
import sys
from pathlib import Path

import numpy as np
import psutil
import torch

from rollq import Job, Sampling
from tests.support.models import TOLERANCE, assert_matches, chosen, long_prompt, output_logits
from tests.support.training import nudge
from tests.support.waiting import freeze_after_progress, until
from tests.support.workers import python_path
from tests.vllm.engine_weights import digests

ROOT = Path(__file__).parents[2]


def served(model):
    """What a float32 engine holds of a model that was published in bfloat16."""
    twin = copy.deepcopy(model)
    for parameter in twin.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return twin


async def publish_a_step(rig, model, folder, **options):
    version = rig.next_version()
    rig.models[version] = served(nudge(model, version))
    await rig.client.publish_model(model, folder, version=version, delta=True, dtype="bfloat16", **options)
    return version


async def assert_every_worker_holds(rig, version, workers):
    held = await rig.client.collective_rpc("weight_digests")
    expected = digests(rig.models[version].named_parameters(remove_duplicate=False))
    assert held.keys() == {worker.id for worker in workers}
    for (found,) in held.values():
        assert {"lm_head": found["model.embed_tokens"]} | found == expected
    for worker in workers:
        others = [other.id for other in workers if other is not worker]
        for other in others:
            await rig.client.pause(worker=other)
        (result,) = await rig.client.generate([long_prompt(version)], Sampling(max_tokens=8), timeout=120)
        assert (result.worker, result.rollouts[0].versions[0].version) == (worker.id, version)
        assert_matches(result, rig.models)
        for other in others:
            await rig.client.resume(worker=other)


def through_one_cache(by_version, result, rollout):
    """The logprobs if each span's weights go on over the keys and values that those before them have left."""
    ids = torch.tensor([[*result.prompt_ids.tolist(), *rollout.token_ids.tolist()]])
    prompt, cache, logits = len(result.prompt_ids), None, []
    for span in rollout.versions:
        # The pass that makes a token reads the one before it.
        fed = ids[:, prompt + span.start - 1 if span.start else 0 : prompt + span.end - 1]
        with torch.no_grad():
            output = by_version[span.version](input_ids=fed, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[0, span.start - span.end :].double())
    return chosen(torch.cat(logits), rollout)


async def assert_a_kept_cache_is_marked_and_reproducible(rig, length):
    client, prompt = rig.client, long_prompt(41)
    await rig.serve()
    (before,) = (await client.collective_rpc("computed_tokens"))[rig.worker.id]
    batch = await client.submit(Job(prompt=prompt, sampling=Sampling(max_tokens=length, ignore_eos=True)))
    await freeze_after_progress(client, batch.ids)
    await client.update_weights(*rig.next_checkpoint(), mode="interrupt", keep_cache=True)
    await freeze_after_progress(client, batch.ids)
    await client.send_weights(*rig.next_model(), mode="interrupt", keep_cache=True, host="127.0.0.1")
    await client.resume()
    (result,) = await batch.results(280)
    (rollout,) = result.rollouts
    assert (await client.collective_rpc("computed_tokens"))[rig.worker.id] == [before + len(prompt) + length - 1]
    assert [span.stale_cache for span in rollout.versions] == [False, True, True]
    assert np.abs(through_one_cache(rig.models, result, rollout) - rollout.logprobs).max() < TOLERANCE
    last = rollout.versions[-1]
    plain = chosen(output_logits(rig.models[last.version], result, rollout), rollout)
    assert np.abs(plain - rollout.logprobs)[last.start :].mean() > 100 * TOLERANCE

    (fresh,) = await client.generate([prompt], Sampling(max_tokens=8), timeout=120)
    assert (fresh.rollouts[0].cached_tokens, fresh.rollouts[0].versions[0].stale_cache) == (0, False)
    assert_matches(fresh, rig.models)


async def freeze_a_trainer(fleet, kind, version):
    """A process that has stopped in the middle of its transfer. The caller kills it."""
    command = [sys.executable, "-m", "tests.support.frozen_trainer", fleet.url, fleet.queue, kind, version]
    trainer = fleet.run(command, {"PYTHONPATH": python_path(ROOT)})
    await until(lambda: psutil.Process(trainer.process.pid).status() == psutil.STATUS_STOPPED, 120)
    return trainer.process
