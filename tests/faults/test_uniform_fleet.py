"""One misconfigured or broken worker among good ones, on the simulated engine."""

import asyncio
import dataclasses
import json
import sys

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from rollq import ControlError, Job, Sampling, WaitTimeout
from rollq_schemas.status import RELEASE, WorkerStatus
from rollq_worker.engines.base import Refused
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.settings import StartupError
from tests.support.engines import POISON, with_outcome
from tests.support.releases import RELEASES
from tests.support.waiting import until, until_status

MOE = {"sim_experts": "4x2x8", "slots": 8, "sim_step_ms": 0.2}
SAMPLING = Sampling(max_tokens=40, ignore_eos=True)


def configured(**changes):
    class Engine(SimEngine):
        def __init__(self, settings):
            super().__init__(settings)
            self.info = dataclasses.replace(self.info, **changes)

    return Engine


def spoiling(change, spoils=lambda request: True):
    class Engine(SimEngine):
        async def start(self, request):
            generation = await super().start(request)
            honest = generation.outcome

            async def outcome():
                rollout = await honest()
                return replace(rollout, **change(rollout)) if spoils(request) else rollout

            generation.outcome = outcome
            return generation

    return Engine


def nan(rollout):
    return {"logprobs": np.full_like(rollout.logprobs, np.nan)}


def error(_):
    raise RuntimeError("a kernel failed")


def is_a_job(request):
    return request.max_tokens == SAMPLING.max_tokens


ODD_ONES = {
    "no expert capture": (configured(routing=None, no_experts="it is off"), "expert capture is off here"),
    "a shorter context": (configured(context=16), "--max-model-len) is 16 here"),
    "another dtype": (configured(full_precision=False), "full precision is off here"),
    "NaN logprobs": (spoiling(nan), "NaN"),
    "wrong experts": (spoiling(lambda rollout: {"experts": rollout.experts * 0}), "distinct experts"),
    "errors": (spoiling(error), "a kernel failed"),
    "NaN that a self-test misses": (spoiling(nan, is_a_job), "other workers completed"),
    "errors that a self-test misses": (spoiling(error, is_a_job), "other workers completed"),
}


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("kind", ODD_ONES)
async def test_no_job_suffers_and_the_worker_is_named(client, fleet, kind, place):
    engine, words = ODD_ONES[kind]
    services = [await fleet.start(engine if at == place else SimEngine, **MOE) for at in range(4)]
    odd = services[place].id
    results = await client.generate([[at] for at in range(200)], SAMPLING, experts=True, timeout=60)
    assert {(r.status, len(r.rollouts[0].token_ids), len(r.rollouts[0].experts)) for r in results} == {("done", 40, 40)}
    assert odd not in {result.worker for result in results}
    status = await until_status(client, lambda status: [w.id for w in status.workers if w.state == "halted"] == [odd])
    assert all(words in worker.detail for worker in status.workers if worker.id == odd)
    problems = {id: problem for id, problem in (await client.health()).items() if problem}
    assert list(problems) == [odd] and words in problems[odd]


@pytest.mark.extra_models
async def test_doctor_and_a_waiting_trainer_name_the_worker(client, fleet, server, queue):
    await fleet.start()
    odd = await fleet.start(configured(context=16))
    with pytest.raises(WaitTimeout, match=f"{odd.id} takes no jobs: the context"):
        await client.wait_for_workers(2, timeout=0.5)
    command = (sys.executable, "-m", "rollq", "doctor", "--json", "--redis", server.url, "--queue", queue)
    doctor = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    problems = [check for check in json.loads((await doctor.communicate())[0]) if check["level"] == "problem"]
    assert doctor.returncode == 1 and [check["message"].split()[0] for check in problems] == [odd.id]


async def test_the_record_outlasts_its_workers_until_an_operator_removes_it(client, fleet, server, queue):
    await fleet.stop(await fleet.start())
    await fleet.start(configured(context=16))
    batch = await client.submit(Job(prompt=[1], sampling=SAMPLING))
    status = await until_status(client, lambda status: "HDEL" in (status.obstacle or ""))
    assert status.queued == 1
    server.admin.hdel(f"rollq:{{{queue}}}:control", "traits")
    (result,) = await batch.results(30)
    assert len(result.rollouts[0].token_ids) == 15


async def test_a_worker_does_not_join_while_one_of_another_release_lives(client, fleet, monkeypatch):
    older = await fleet.start()
    with monkeypatch.context() as upgrade:
        upgrade.setattr("rollq_worker.host.model.RELEASE", RELEASE + 1)
        with pytest.raises(StartupError, match=rf"another release of rollq \({older.id}\); stop them"):
            await fleet.start()
        assert [worker.id for worker in (await client.status()).workers] == [older.id]
        batch = await client.submit(Job(prompt=[1], sampling=SAMPLING))
        await fleet.stop(older)
        await fleet.start()
    assert [result.status for result in await batch.results(30)] == ["done"]


def test_the_heartbeat_of_a_released_worker_is_of_another_release():
    assert msgspec.json.decode('{"id": "old", "state": "serving"}', type=WorkerStatus).release != RELEASE
    assert len(RELEASES) + 1 == RELEASE, "raise RELEASE after each release"


def test_an_engine_config_is_stored_under_the_labels_of_the_releases():
    stored = {"the context (--max-model-len)": "64", "the vocabulary": "99", "expert capture": "4x2x8"}
    stored |= {
        "--return-sampling-mask": "on",
        "full precision": "off",
        "the record format": "1",
        "--runner": "generate",
    }
    stored |= {"--dtype": "bfloat16", "--quantization": "none", "--kv-cache-dtype": "fp8", "unrounded tensors": "a b"}
    config = WorkerStatus(id="a", state="serving", traits=stored).engine_config
    assert (config.context, config.sampling_masks, config.dtype, config.quantization) == (64, True, "bfloat16", None)
    assert config.unrounded == {"a", "b"} and config.as_traits() == stored | {"--adapters": "none"}


async def test_a_worker_reports_the_labels_that_the_releases_stored(fleet):
    traits = (await fleet.start(**MOE)).status().traits
    labels = {"the context (--max-model-len)", "the vocabulary", "--return-sampling-mask", "full precision"}
    assert labels <= traits.keys() and (traits["expert capture"], traits["the record format"]) == ("4x2x8", "1")


async def test_a_setting_that_the_queue_has_not_recorded_yet_binds_the_next_worker(client, fleet):
    await fleet.stop(await fleet.start())
    first, second = [await fleet.start(configured(settings={"--tool-call-parser": name})) for name in ("a", "b")]
    await until_status(client, lambda status: [w.id for w in status.workers if w.state == "halted"] == [second.id])
    results = await client.generate([[at] for at in range(20)], SAMPLING, timeout=30)
    assert {result.worker for result in results} == {first.id}


async def test_a_worker_that_records_a_setting_keeps_those_that_only_others_have(fleet):
    for flag in ("--first", "--second"):
        service = await fleet.start(configured(settings={flag: "on"}))
    assert {"--first", "--second"} <= (await service.queue.control.read()).traits.keys()


async def test_a_job_that_two_workers_find_bad_fails_and_blames_neither(client, fleet):
    seen = []
    engine = with_outcome(lambda rollout: seen.append(1) or nan(rollout))
    services = [await fleet.start(engine, **MOE) for _ in range(3)]
    results = await client.generate([[POISON, at] for at in range(20)], SAMPLING, timeout=30)
    assert {result.error.code for result in results} == {"bad_logprobs"} and len(seen) == 40
    assert await client.health() == {service.id: None for service in services}


async def test_a_lone_broken_worker_fails_no_job_and_comes_back_with_good_weights(client, fleet, checkpoint):
    service = await fleet.start(spoiling(nan, lambda _: service.host.engine.version == 0))
    batch = await client.submit([Job(prompt=[at], sampling=SAMPLING) for at in range(2)])
    await until_status(client, lambda status: "self-test" in (status.obstacle or "") and status.queued == 2)
    await client.update_weights(1, checkpoint)
    assert [(result.status, result.attempts) for result in await batch.results(30)] == [("done", 1)] * 2


async def test_a_worker_that_takes_no_jobs_has_no_say_in_an_update(client, fleet, checkpoint):
    class Refusing(configured(context=16)):
        def check_weights(self, folder):
            raise Refused("it does not fit")

    good = await fleet.start()
    odd = await fleet.start(Refusing)
    for version in (1, 2):
        assert (await client.update_weights(version, checkpoint, timeout=30)).workers == [good.id]
    await client.sleep(1)
    await until(lambda: odd.status().state == "asleep")


async def test_weights_under_which_a_short_request_fails_are_refused(client, fleet, checkpoint):
    service = await fleet.start(spoiling(nan, lambda _: service.host.engine.version == 1))
    with pytest.raises(ControlError, match=r"under these weights.*NaN"):
        await client.update_weights(1, checkpoint)
    (result,) = await client.generate([[1]], SAMPLING, timeout=30)
    assert result.rollouts[0].versions[0].version == 0
