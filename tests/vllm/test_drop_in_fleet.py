"""Trainers that know only a URL, on several real workers. The tests share the workers, and kill some."""

import asyncio
import json
import re
import signal
import sys
import time

import numpy as np
import pytest
from vllm.distributed.weight_transfer.base import ModuleSource
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

from rollq import Client
from tests.support.gateway import TOKENS, http_gateway, ok, tokens_request, trainers_gateway, url_of
from tests.support.models import TOLERANCE, assert_matches, long_prompt, make_model
from tests.support.resuming import check_a_streamed_chat
from tests.support.servers import free_port
from tests.support.vllm_flags import ENVIRONMENT, environment_of
from tests.support.waiting import freeze_after_progress, until, until_status
from tests.support.workers import Fleet
from tests.vllm import gloo_transfer
from tests.vllm.conftest import Rig

LORA = ("--enable-lora", "--max-loras", "4")


async def start_workers(rig, *names, flags=LORA):
    starts = (rig.start_worker(*flags, *gloo_transfer.FLAGS, name=name, lease=10) for name in names)
    rig.workers |= zip(names, await asyncio.gather(*starts), strict=True)


async def holder(rig, id):
    (job,) = await rig.client.jobs([id])
    return rig.workers[job.worker.rpartition("-")[0]]


async def kill_the_engine(rig, id):
    (await holder(rig, id)).engine_core().kill()


async def kill_the_worker(rig, id):
    (await holder(rig, id)).signal(signal.SIGKILL)


@pytest.fixture(scope="module")
async def pair(request, shared_server, tmp_path_factory):
    """Each start takes long, so there is a second worker only in a run that has the tests that need one."""
    users = [item for item in request.session.items if "pair" in item.fixturenames]
    names = "ab" if any(item.get_closest_marker("extra_models") for item in users) else "a"
    folder = tmp_path_factory.mktemp("pair")
    async with Client(shared_server.url, "pair") as client, Fleet(shared_server.url, "pair", folder) as fleet:
        rig = Rig("dense", client, fleet, environment_of("rebuild"))
        rig.workers = {}
        await start_workers(rig, *names)
        async with trainers_gateway(fleet) as rig.http:
            yield rig


class Trainer:
    """vLLM's own sender, in a group with the workers that the gateway counts now."""

    def __init__(self, rig):
        self.rig, self.model = rig, make_model(rig.kind, 0)
        self.source = ModuleSource(self.model)

    async def join(self):
        size = ok(await self.rig.http.get("/get_world_size"))["world_size"]
        info = gloo_transfer.InitInfo("127.0.0.1", free_port(), size + 1, packed=False, rank=0)
        client = HTTPVLLMWeightSyncClient(url_of(self.rig.http))
        with gloo_transfer.without_a_gpu():
            init = WeightTransferTrainerFactory.trainer_init
            self.sender = await asyncio.to_thread(init, info, client=client, source=self.source)
        return size

    async def send(self):
        """Returns the version that the weights get."""
        version = (await self.rig.client.status()).version + 1
        self.rig.models[version] = make_model(self.rig.kind, 100 + version)
        self.model.load_state_dict(self.rig.models[version].state_dict())
        with gloo_transfer.without_a_gpu():
            await asyncio.to_thread(self.sender.send_weights)
        return version


async def workers_that_match(rig, version, requests=40):
    """The workers that answer now, each with the logprobs that transformers gives for that version."""
    bodies = [tokens_request(long_prompt(seed % 2), max_tokens=12, ignore_eos=True) for seed in range(requests)]
    answers = await asyncio.gather(*(rig.http.post(TOKENS, json=body) for body in bodies))
    assert {answer.headers["x-rollq-versions"] for answer in answers} == {str(version)}
    results = await rig.client.attach(answer.headers["x-request-id"] for answer in answers).results(30)
    for result in results:
        assert_matches(result, rig.models)
    return {result.worker.rpartition("-")[0] for result in results}


async def test_vllms_own_sender_updates_every_worker_under_a_running_request(pair):
    http, trainer = pair.http, Trainer(pair)
    assert await trainer.join() == len(pair.workers)
    assert await workers_that_match(pair, await trainer.send()) == pair.workers.keys()

    body = tokens_request(max_tokens=400, ignore_eos=True) | {"request_id": "across"}
    asking = asyncio.create_task(http.post(TOKENS, json=body))
    await until(lambda: pair.client.jobs(["across"]))
    await freeze_after_progress(pair.client, ["across"])
    ok(await http.post("/pause", params={"mode": "keep"}))
    await trainer.send()
    ok(await http.post("/update_weight_version", json={"new_version": "step-70"}))
    ok(await http.post("/resume"))
    (choice,) = ok(await asking)["choices"]
    assert [span["version"] for span in choice["weight_versions"]] == ["1", "step-70"]
    assert_matches(await pair.client.result("across"), pair.models)
    newest = (await pair.client.status()).publications[0]
    assert (newest.version, newest.kind, newest.fate) == (2, "transfer", "in_force") and newest.bytes > 10**6


async def test_weights_that_do_not_fit_fail_the_call_and_are_never_served(pair):
    trainer = Trainer(pair)
    await trainer.join()
    del trainer.model.model.layers[1]
    with gloo_transfer.without_a_gpu(), pytest.raises(OSError, match="finish_weight_update") as caught:
        await asyncio.to_thread(trainer.sender.send_weights)
    assert "lack the tensor model.layers.1" in caught.value.response.text
    await until_status(pair.client, lambda status: {worker.state for worker in status.workers} == {"needs_weights"})
    ok(await pair.http.get("/health"))
    trainer.model.model.layers.append(make_model("dense", 0).model.layers[1])
    await workers_that_match(pair, await trainer.send(), requests=2)


async def test_a_trainer_that_hangs_in_its_broadcast_gives_way_without_a_restart(pair):
    http, hung = pair.http, Trainer(pair)
    await hung.join()
    first, second = list(hung.source)[:2]
    info = {"names": [first[0], second[0]], "shapes": [first[1].shape, second[1].shape], "dtype_names": ["float32"] * 2}
    ok(await http.post("/start_weight_update"))
    updating = asyncio.create_task(http.post("/update_weights", json={"update_info": info}))
    await asyncio.to_thread(hung.sender.model_update_group.broadcast, first[1], 0, None)
    await (successor := Trainer(pair)).join()
    assert (await updating).status_code == 500
    await workers_that_match(pair, await successor.send(), requests=2)
    assert not any("restarting" in worker.log for worker in pair.workers.values())


@pytest.mark.extra_models
async def test_a_late_worker_waits_for_weights_and_a_death_in_mid_transfer_is_an_error(pair):
    http, trainer = pair.http, Trainer(pair)
    await trainer.join()
    version = await trainer.send()
    await start_workers(pair, "c")
    await until_status(pair.client, lambda status: status.workers[2].state == "needs_weights")
    assert await workers_that_match(pair, version) == {"a", "b"}

    # The trainer has begun its call, and sends half of the tensors.
    meta = trainer.source.metadata()
    info = {
        "names": [one.name for one in meta],
        "shapes": [one.shape for one in meta],
        "dtype_names": ["float32"] * len(meta),
    }
    ok(await http.post("/start_weight_update"))
    updating = asyncio.create_task(http.post("/update_weights", json={"update_info": info}))
    for _, tensor in list(trainer.source)[: len(meta) // 2]:
        await asyncio.to_thread(trainer.sender.model_update_group.broadcast, tensor, 0, None)
    pair.workers["b"].signal(signal.SIGKILL)
    failed = await asyncio.wait_for(updating, 60)
    assert failed.status_code == 500 and "has failed" in failed.text
    trainer.sender.shutdown()

    # A restarted trainer gets the two that are left.
    trainer = Trainer(pair)
    await until_status(pair.client, lambda s: [w.state for w in s.workers] == ["needs_weights"] * 2, timeout=200)
    assert await trainer.join() == 2
    assert await workers_that_match(pair, await trainer.send()) == {"a", "c"}


async def train(rig, steps, kill_at):
    """The mean reward of each step. One worker is killed while it holds requests."""
    ok(await rig.http.post("/update_weights", json={"weight_dir": str(rig.first_folder)}))
    command = [sys.executable, "-m", "tests.vllm.async_trainer", url_of(rig.http), rig.first_folder]
    trainer = rig.fleet.run([*command, rig.fleet.folder / f"trl-{time.time_ns()}", steps], ENVIRONMENT)
    await until(lambda: f"step {kill_at} " in trainer.log or trainer.process.poll() is not None, 500)
    worker = rig.workers[max(rig.workers)]

    async def holds_requests():
        assert trainer.process.poll() is None, trainer.log
        worker.signal(signal.SIGSTOP)
        if not (held := [job.id for job in await rig.client.jobs(state="running") if job.worker == worker.id]):
            worker.signal(signal.SIGCONT)
        return held

    held = await until(holds_requests, 120)
    worker.signal(signal.SIGKILL)
    assert await trainer.exit_status(900) == 0, trainer.log
    jobs = await rig.client.jobs()
    assert {job.state for job in jobs if job.id in held} == {"done"}
    assert not [job for job in jobs if job.state == "failed" and job.adapter]
    assert len({job.worker for job in jobs if job.adapter and job.state == "done"}) == 2
    rewards, gaps = np.array(re.findall(r"^step \d+ reward (\S+) gap (\S+)", trainer.log, re.M), float).T
    print("rewards", json.dumps(np.round(rewards, 2).tolist()))
    # Only the first step's rollouts are all from the weights that it trains.
    assert len(rewards) == steps and gaps[0] < TOLERANCE
    return rewards


@pytest.mark.extra_models
async def test_trls_asynchronous_trainer_learns_through_the_death_of_a_worker(pair):
    rewards = await train(pair, steps=12, kill_at=4)
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.15
    await until_status(pair.client, lambda status: len(status.adapters) <= 4)


@pytest.mark.extra_models
async def test_a_stream_goes_on_at_the_other_worker_when_its_own_is_killed(pair):
    if sum(worker.process.poll() is None for worker in pair.workers.values()) < 2:
        await start_workers(pair, "d")
    await pair.serve()
    await check_a_streamed_chat(pair, pair.http, 400, kill_the_worker)


@pytest.mark.extra_models
@pytest.mark.timeout(1500)
async def test_trls_asynchronous_trainer_learns_the_task_in_a_long_run(own_rig):
    rig = own_rig("dense")
    rig.workers = {}
    await start_workers(rig, "a", "b")
    async with trainers_gateway(rig.fleet) as rig.http:
        rewards = await train(rig, steps=30, kill_at=6)
    assert np.mean(rewards[:3]) < 0.35 and np.mean(rewards[-10:]) > 0.8


@pytest.mark.extra_models
async def test_a_stream_goes_on_when_its_engine_or_its_worker_is_killed(own_rig):
    rig = own_rig("moe")
    rig.workers = {}
    await start_workers(rig, "a", "b", flags=())
    async with http_gateway(rig.fleet) as http:
        for death in (kill_the_engine, kill_the_worker):
            await check_a_streamed_chat(rig, http, 400, death)


@pytest.mark.extra_models
@pytest.mark.parametrize(("kind", "build"), [("moe", "rebuild"), ("moe", "official"), ("dense", "official")])
async def test_the_transfer_on_other_models_and_releases(own_rig, kind, build):
    rig = own_rig(kind, environment=environment_of(build))
    rig.workers = {}
    await start_workers(rig, "a", flags=())
    async with trainers_gateway(rig.fleet) as rig.http:
        trainer = Trainer(rig)
        await trainer.join()
        await workers_that_match(rig, await trainer.send(), requests=2)
        # This is the order of a trainer that shares its GPUs.
        for path in ("/sleep?level=2", "/wake_up?tags=weights"):
            ok(await rig.http.post(path))
        version = await trainer.send()
        ok(await rig.http.post("/wake_up?tags=kv_cache"))
        await workers_that_match(rig, version, requests=2)
