"""Weight updates on real vLLM, judged by transformers."""

import asyncio
import copy
import json
import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollq import ControlError, Job, Sampling, StructuredOutputs, make_probe
from tests.support.audit import versions
from tests.support.models import adapted, assert_matches, long_prompt, make_model, make_tokenizer, penalised, save_model
from tests.support.waiting import freeze_after_progress

PROMPT = long_prompt(3)
LONG = Sampling(max_tokens=1200, ignore_eos=True)
DOWN = "model.layers.1.mlp.down_proj.weight"


async def assert_serves(rig, version):
    (result,) = await rig.client.generate([PROMPT], Sampling(max_tokens=12), timeout=120)
    assert versions(result.rollouts[0]) == [version] == [(await rig.client.status()).version]
    assert_matches(result, rig.models)


async def through_two_updates(rig, jobs):
    client, checkpoints = rig.client, [rig.next_checkpoint() for _ in range(2)]
    expected = [(await client.status()).version, *(version for version, _ in checkpoints)]
    batch = await client.submit(jobs)
    await freeze_after_progress(client, batch.ids)
    await client.update_weights(*checkpoints[0], mode="interrupt")
    # The second one comes while the engine is generating, and with a probe.
    probe = make_probe(rig.models[expected[2]])
    await freeze_after_progress(client, batch.ids)
    await client.resume()
    await client.update_weights(*checkpoints[1], mode="interrupt", probe=probe)
    results = await batch.results(300)
    assert all(versions(rollout) == expected for result in results for rollout in result.rollouts)
    return results


async def test_a_rollout_across_two_updates_matches_span_by_span(rig):
    (result,) = await through_two_updates(rig, [Job(prompt=PROMPT, sampling=LONG, n=2)])
    assert_matches(result, rig.models)
    assert {(len(r.token_ids), r.finish_reason, r.restarted) for r in result.rollouts} == {(1200, "length", 0)}


async def test_penalties_grammars_and_stop_strings_run_across_updates(dense):
    penalties = Sampling(
        max_tokens=1000, ignore_eos=True, repetition_penalty=1.2, presence_penalty=0.5, frequency_penalty=0.1
    )
    grammar = Sampling(max_tokens=1100, structured_outputs=StructuredOutputs(regex="x[ab]{998}y"))
    stop = Sampling(max_tokens=1100, stop="a" * 1000, allowed_token_ids=make_tokenizer().encode("a"))
    jobs = [Job(prompt=PROMPT, sampling=penalties), Job(prompt="x", sampling=grammar), Job(prompt="x", sampling=stop)]
    with_penalties, with_grammar, with_stop = await through_two_updates(dense, jobs)
    assert_matches(with_penalties, dense.models, lambda logits, r: penalised(logits, PROMPT, r, 1.2, 0.5, 0.1))
    assert re.fullmatch("x[ab]{998}y", with_grammar.rollouts[0].text)
    assert (len(with_stop.rollouts[0].token_ids), with_stop.rollouts[0].finish_reason) == (1000, "stop")


async def test_a_handed_back_rollout_goes_on_with_its_text_and_its_stop_string(dense):
    tokens = make_tokenizer().encode("aé")
    jobs = [
        Job(prompt="x", sampling=Sampling(max_tokens=700, stop="a" * 600, allowed_token_ids=tokens[:1])),
        Job(prompt="x", sampling=Sampling(max_tokens=600, allowed_token_ids=tokens, temperature=2, logprobs=2, seed=1)),
    ]
    batch = await dense.client.submit(jobs)
    await freeze_after_progress(dense.client, batch.ids)
    await dense.client.pause("handback")
    await dense.client.resume()
    stopped, accented = (result.rollouts[0] for result in await batch.results(120))
    assert (stopped.continued, len(stopped.token_ids), stopped.text, stopped.finish_reason) == (1, 600, "", "stop")
    assert (accented.continued, accented.top_logprobs.token_ids.shape) == (1, (600, 2))
    assert accented.text.rstrip("\ufffd") == make_tokenizer().decode(accented.token_ids).rstrip("\ufffd")


@pytest.mark.parametrize("rig", [pytest.param("dense", marks=pytest.mark.extra_models), "moe"], indirect=True)
async def test_a_sharded_trainer_sends_its_weights_into_a_running_rollout(rig, shared_server, tmp_path):
    before = (await rig.client.status()).version
    version, folder = rig.next_checkpoint()
    batch = await rig.client.submit(Job(prompt=PROMPT, sampling=Sampling(max_tokens=500, ignore_eos=True)))
    await freeze_after_progress(rig.client, batch.ids)
    script = Path(__file__).with_name("sharded_trainer.py")
    arguments = [tmp_path / "rendezvous", shared_server.url, rig.fleet.queue, str(version), folder]
    options = {"stdout": asyncio.subprocess.PIPE, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    ranks = [await asyncio.create_subprocess_exec(sys.executable, script, rank, *arguments, **options) for rank in "01"]
    outputs = [(await rank.communicate())[0].decode().splitlines()[-1:] for rank in ranks]
    await rig.client.resume()
    assert outputs == [[rig.worker.id]] * 2
    (result,) = await batch.results(120)
    assert versions(result.rollouts[0]) == [before, version]
    assert_matches(result, rig.models)
    await rig.client.update_weights(*rig.next_checkpoint())


def _edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _shard_missing(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="300KB")
    next(folder.glob("model-00002-*")).unlink()


def _other_config(folder, _):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))


DAMAGE = {
    "lacks the shard model-00002": _shard_missing,
    f"lack the tensor {DOWN}": lambda folder, _: _edit_tensors(folder, lambda tensors: tensors.pop(DOWN)),
    f"{DOWN} has shape": lambda folder, _: _edit_tensors(folder, lambda t: t.update({DOWN: torch.zeros(2, 2)})),
    "has no tensor extra": lambda folder, _: _edit_tensors(folder, lambda t: t.update(extra=torch.zeros(1))),
    "not as long as its header": lambda folder, _: os.truncate(folder / "model.safetensors", 100_000),
    "rms_norm_eps": _other_config,
    "there is no folder": lambda folder, _: shutil.rmtree(folder),
}


@pytest.mark.parametrize("reason", DAMAGE)
async def test_a_bad_checkpoint_fails_by_name_and_the_old_version_serves_on(dense, reason):
    before = (await dense.client.status()).version
    version, folder = dense.next_checkpoint()
    DAMAGE[reason](folder, dense.models[version])
    with pytest.raises(ControlError, match=reason) as caught:
        await dense.client.update_weights(version, folder, timeout=120)
    assert list(caught.value.workers) == [dense.worker.id]
    await assert_serves(dense, before)


def _ends_elsewhere(model):
    model.generation_config.eos_token_id = 5


def _attends_in_a_window(model):
    model.config.update({"use_sliding_window": True, "layer_types": ["sliding_attention"] * 2})


@pytest.mark.parametrize(
    ("change", "reason"), [(_ends_elsewhere, "eos_token_id"), (_attends_in_a_window, "layer_types")]
)
@pytest.mark.parametrize("way", ["folder", "url", "delta", "send_weights", "merged"])
async def test_a_trainer_that_changes_more_than_the_weights_is_refused(dense, tmp_path, way, change, reason):
    async def publish():
        dense.models[version := dense.next_version()] = unchanged
        if way in ("send_weights", "merged"):
            sent = adapted(model, 0, init_lora_weights=True) if way == "merged" else model
            await dense.client.send_weights(version, sent, host="127.0.0.1")
        else:
            place = f"file://{tmp_path}" if way == "url" else tmp_path
            await dense.client.publish_model(model, place, version=version, delta=way == "delta")
        return version

    unchanged = await dense.serve()
    model = copy.deepcopy(unchanged)
    model.config.update({"use_cache": False, "pad_token_id": 3})
    before = await publish()
    change(model)
    with pytest.raises(ControlError, match=reason):
        await publish()
    await assert_serves(dense, before)
    model = unchanged
    await assert_serves(dense, await publish())
    await dense.serve()


@pytest.mark.parametrize("kind", ["weights", "adapter"])
async def test_another_chat_template_beside_weights_or_an_adapter_is_refused(dense, tmp_path, kind):
    save_model(dense.models[0] if kind == "weights" else adapted(dense.models[0], 1), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    publish = dense.client.update_weights if kind == "weights" else partial(dense.client.load_adapter, "other")
    with pytest.raises(ControlError, match="chat template is not the running model's"):
        await publish(dense.next_version(), f"file://{tmp_path}")


async def test_a_wrong_probe_fails_the_update_and_no_token_of_it_is_delivered(rig):
    before = (await rig.client.status()).version
    checkpoint, probe = rig.next_checkpoint(), make_probe(rig.models[before])
    batch = await rig.client.submit(Job(prompt=PROMPT, sampling=Sampling(max_tokens=500, ignore_eos=True)))
    await freeze_after_progress(rig.client, batch.ids)
    with pytest.raises(ControlError, match="the probe failed"):
        await rig.client.update_weights(*checkpoint, mode="interrupt", probe=probe)
    await rig.client.resume()
    (result,) = await batch.results(120)
    assert (versions(result.rollouts[0]), result.rollouts[0].continued, result.attempts) == ([before], 1, 1)
    assert_matches(result, rig.models)
    await assert_serves(rig, before)


async def test_a_transfer_that_is_wrong_or_breaks_off_leaves_the_old_version_serving(rig):
    await assert_a_broken_transfer_leaves_the_old_version(rig)


async def assert_a_broken_transfer_leaves_the_old_version(rig):
    before = (await rig.client.status()).version
    version, model = rig.next_model()
    tensors = model.state_dict()

    def breaking():
        yield from list(tensors.items())[:9]
        raise OSError("the trainer broke")

    options = {"host": "127.0.0.1", "bucket_bytes": 100_000, "timeout": 120}
    with pytest.raises(ControlError, match=f"{DOWN} has shape"):
        await rig.client.send_weights(version, tensors | {DOWN: torch.zeros(2, 2)}, **options)
    with pytest.raises(ControlError, match=f"lack the tensor {DOWN}"):
        await rig.client.send_weights(version, (item for item in tensors.items() if item[0] != DOWN), **options)
    await assert_serves(rig, before)
    with pytest.raises(OSError, match="the trainer broke"):
        await rig.client.send_weights(version, breaking(), **options)
    await assert_serves(rig, before)
    assert "restarting" not in rig.worker.log


async def test_weights_come_from_an_fsspec_url(dense):
    version, folder = dense.next_checkpoint(max_shard_size="300KB")
    archive = shutil.make_archive(folder.with_name("archive"), "zip", folder.parent, folder.name)
    await dense.client.update_weights(version, f"zip://{folder.name}::file://{archive}")
    await assert_serves(dense, version)


@pytest.mark.parametrize("level", [1, 2])
async def test_the_current_weights_are_back_after_a_sleep(rig, level):
    version, folder = rig.next_checkpoint()
    await rig.client.update_weights(version, folder)
    await rig.client.sleep(level)
    waiting = await rig.client.submit(Job(prompt=PROMPT, sampling=Sampling(max_tokens=12)))
    await rig.client.wake(["weights"])
    assert (await rig.client.status()).queued == 1
    await rig.client.wake(["kv_cache"])
    (result,) = await waiting.results(120)
    assert versions(result.rollouts[0]) == [version]
    assert_matches(result, rig.models)


async def test_a_trainer_that_shares_the_gpus_wakes_the_fleet_into_its_new_weights(rig):
    client, model = rig.client, make_model(rig.kind, 1000)
    await client.update_weights(*rig.next_checkpoint())
    version, trained = rig.next_model()
    async with client.sharing_gpus(model, rig.fleet.folder / "shared"):
        assert [worker.state for worker in (await client.status()).workers] == ["asleep"]
        model.load_state_dict(trained.state_dict())
    await assert_serves(rig, version)


async def test_the_other_controls_reach_the_engine(dense):
    client, worker = dense.client, dense.worker.id

    async def cached_tokens():
        (result,) = await client.generate([PROMPT], Sampling(max_tokens=1), timeout=120)
        return result.rollouts[0].cached_tokens

    await cached_tokens()
    await client.pause("freeze")
    await client.resume()
    assert await cached_tokens() == 256
    await client.pause("freeze", clear_cache=True)
    await client.resume()
    assert await cached_tokens() == 0
    await client.reset_prefix_cache(worker=worker)
    await client.start_profile()
    assert await cached_tokens() == 0
    await client.stop_profile()
    assert list((dense.fleet.folder / "traces").iterdir())
    assert await client.collective_rpc("rollq_moe_layers") == {worker: [[]]}
    with pytest.raises(ControlError, match="'reload_weights' is not allowed"):
        await client.collective_rpc("reload_weights")
    assert (await client.status()).workers[0].parallel == {"tensor": 1, "pipeline": 1, "data": 1}
