"""Weight updates and version bounds, on a real Redis and the simulated engine."""

import asyncio
import contextlib
import dataclasses
import shutil
import threading
from functools import partial

import fsspec
import numpy as np
import pytest

from rollq import Client, ControlError, Job, Probe, Sampling
from rollq_schemas.control import NEEDS_MERGING
from rollq_worker.control import fetcher
from rollq_worker.engines.base import HalfLoaded, Refused
from rollq_worker.engines.sim import model
from rollq_worker.engines.sim.engine import SimEngine
from rollq_worker.settings import StartupError
from tests.support.audit import CHECKPOINT, audit, own_folder, versions
from tests.support.engines import Choosy, gated
from tests.support.waiting import freeze_after_progress, until, until_job, until_status

SHORT = Sampling(max_tokens=8, seed=1)
LONG = Sampling(max_tokens=800, seed=1)
SLOW = {"sim_step_ms": 1, "checkpoint_interval": 0.02, "sim_experts": "2x2x8"}


async def served_version(client):
    (result,) = await client.generate([[1]], SHORT, timeout=30)
    audit(result, seed=1)
    (version,) = versions(result.rollouts[0])
    return version


async def test_draining_gives_each_rollout_one_version(client, fleet, checkpoint):
    await fleet.start(slots=8, **SLOW)
    batch = await client.submit([Job(prompt=[index], sampling=LONG) for index in range(12)])
    await fleet.until_running(8)
    await client.update_weights(1, checkpoint)
    results = await batch.results(30)
    assert [versions(result.rollouts[0]) for result in results] == [[0]] * 8 + [[1]] * 4
    for result in results:
        audit(result, seed=1, experts=8)


async def test_each_worker_switches_as_soon_as_it_alone_is_empty(client, fleet, checkpoint):
    busy = await fleet.start(**SLOW)
    await client.submit(Job(id="long", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    await fleet.until_running(1)
    await fleet.start(**SLOW)
    assert (await client.update_weights(1, checkpoint)).lagging == [busy.id]
    assert busy.status().state == "draining"
    assert await served_version(client) == 1


async def test_interrupted_rollouts_have_exact_spans_and_one_row_per_position(client, fleet, checkpoint):
    await fleet.start(**SLOW)
    await client.submit(Job(id="a", prompt=[1, 2, 3], sampling=LONG, n=2))
    for version in (1, 2):
        await freeze_after_progress(client, ["a"])
        await client.update_weights(version, checkpoint, mode="interrupt")
        await client.pause("handback")
    await client.resume()
    result = await client.result("a", timeout=30)
    assert [(versions(r), r.continued, r.restarted) for r in result.rollouts] == [([0, 1, 2], 2, 0)] * 2
    assert len({span.weights_id for span in result.rollouts[0].versions}) == 3
    audit(result, seed=1, experts=8)


async def test_a_sample_starts_again_if_any_update_since_was_a_drain(client, fleet, checkpoint):
    await fleet.start(**SLOW)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG))
    await freeze_after_progress(client, ["a"])
    await client.update_weights(1, checkpoint)
    await client.update_weights(2, checkpoint, mode="interrupt")
    await client.resume()
    result = await client.result("a", timeout=30)
    assert (versions(result.rollouts[0]), result.rollouts[0].restarted, result.attempts) == ([2], 1, 1)
    audit(result, seed=1, experts=8)


async def test_the_audit_catches_a_worker_that_loads_the_wrong_folder(client, fleet, tmp_path):
    folder_of = partial(own_folder, tmp_path)

    class Forgetful(SimEngine):
        async def load_weights(self, folder, weights):
            await super().load_weights(folder_of(1), weights)

    await fleet.start(Forgetful)
    await client.update_weights(1, folder_of(1))
    audit((await client.generate([[1]], SHORT, timeout=30))[0], seed=1, folder_of=folder_of)
    await client.update_weights(2, folder_of(2))
    (mislabelled,) = await client.generate([[1]], SHORT, timeout=30)
    assert versions(mislabelled.rollouts[0]) == [2]
    with pytest.raises(AssertionError):
        audit(mislabelled, seed=1, folder_of=folder_of)


async def test_a_late_worker_has_the_current_weights_before_its_first_job(client, fleet, checkpoint):
    batch = await client.submit([Job(prompt=[index], sampling=SHORT) for index in range(20)])
    await client.update_weights(3, f"file://{checkpoint}", wait=False)
    await fleet.start(sim_load_ms=100)
    for result in await batch.results(30):
        assert versions(result.rollouts[0]) == [3]
        audit(result, seed=1)


async def test_versions_only_go_up_unless_rolled_back(client, fleet, checkpoint, server, queue, tmp_path):
    await fleet.start()
    await client.update_weights(5, checkpoint)
    async with Client(server.url, queue) as restarted:
        for version in (0, 5):
            with pytest.raises(ControlError, match=r"not above the queue's 5.*rollback=True"):
                await restarted.update_weights(version, checkpoint)
        assert (await restarted.status()).version == await served_version(restarted) == 5
        await restarted.update_weights(0, own_folder(tmp_path, 0), rollback=True)
    assert await served_version(client) == 0
    for bad in (6.0, "6", True, 10**13):
        with pytest.raises((ValueError, TypeError), match="version"):
            await client.update_weights(bad, checkpoint, rollback=True)


@pytest.mark.parametrize(("marker", "reason"), [("refuse-all", "does not fit"), ("half", "disk"), ("fatal", "memory")])
async def test_the_record_reverts_when_every_worker_refuses(client, fleet, checkpoint, tmp_path, marker, reason):
    workers = [await fleet.start(Choosy, **SLOW) for _ in range(2)]
    await client.update_weights(1, checkpoint)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG))
    await freeze_after_progress(client, ["a"])
    bad = shutil.copytree(checkpoint, tmp_path / "bad")
    (bad / marker).touch()
    with pytest.raises(ControlError, match=f"stays at version 1.*{reason}") as caught:
        await client.update_weights(2, bad, mode="interrupt")
    assert set(caught.value.workers) == {worker.id for worker in workers}
    await client.resume()
    result = await client.result("a", timeout=30)
    assert (versions(result.rollouts[0]), result.attempts, await served_version(client)) == ([1], 1, 1)
    audit(result, seed=1, experts=8)


async def test_refused_weights_are_not_loaded_again_when_the_record_reverts_between_two_steps(
    client, fleet, checkpoint
):
    loads = []

    class Engine(gated("thaw")):
        async def load_weights(self, folder, weights):
            loads.append(weights.version)
            raise Refused("this checkpoint does not fit")

    worker = await fleet.start(Engine, lease=1)
    with pytest.raises(ControlError, match="stays at version 0"):
        await client.update_weights(1, checkpoint, timeout=30)
    await until(lambda: worker._view.control.weights.version == 0)
    Engine.gate.set()
    assert (await served_version(client), loads, worker.status().refused) == (0, [1], {})


async def test_the_record_reverts_with_no_caller_waiting(client, fleet, tmp_path):
    await client.update_weights(1, tmp_path / "nowhere", wait=False)
    await fleet.start()
    assert await served_version(client) == 0


async def test_a_version_stands_when_only_some_refuse_it(client, fleet, checkpoint):
    able, unable = await fleet.start(Choosy, name="able"), await fleet.start(Choosy, name="unable")
    (checkpoint / "refuse-unable").touch()
    for publish in (lambda: client.load_adapter("a", 1, checkpoint), lambda: client.update_weights(1, checkpoint)):
        assert (await publish()).lagging == [unable.id]
        results = await client.generate([[index] for index in range(50)], SHORT, adapter="a", timeout=30)
        assert {result.worker for result in results} == {able.id}
    await until_status(client, lambda status: [one.state for one in status.workers] == ["serving", "needs_weights"])


async def test_a_source_that_has_changed_since_it_was_published_is_refused(client, fleet, checkpoint):
    await fleet.start()
    await client.update_weights(1, checkpoint)
    (checkpoint / "config.json").write_text('{"overwritten": true}')
    late = await fleet.start()
    await until(lambda: late.status().state == "needs_weights")
    assert "has changed since version 1" in late.status().detail


async def test_a_worker_serves_older_jobs_while_it_fetches(client, fleet, checkpoint, queue):
    fetching, fetched = threading.Event(), threading.Event()

    class SlowToFetch(SimEngine):
        def check_weights(self, folder):
            assert (folder / "config.json").exists() and folder != checkpoint
            fetching.set()
            fetched.wait(30)

    fsspec.filesystem("memory").pipe(f"/{queue}/config.json", b"{}")
    await fleet.start(SlowToFetch, slots=1, sim_step_ms=1)
    await client.submit(Job(id="in the way", prompt=[1], sampling=Sampling(max_tokens=100_000)))
    older = await client.submit([Job(prompt=[index], sampling=SHORT) for index in range(5)])
    await client.update_weights(1, f"memory://{queue}", wait=False)
    await until(fetching.is_set)
    newer = await client.submit(Job(prompt=[1], sampling=SHORT))
    await client.cancel("in the way")
    assert {versions(result.rollouts[0])[0] for result in await older.results(30)} == {0}
    fetched.set()
    assert versions((await newer.results(30))[0].rollouts[0]) == [1]


async def test_a_probe_passes_the_right_weights_and_stops_the_wrong_ones(client, fleet, checkpoint):
    def probe(version):
        scores = model.score(np.arange(50, dtype=np.int32), model.weights(version, checkpoint))
        return Probe(token_ids=[list(range(50))], logprobs=[scores.tolist()])

    await fleet.start(**SLOW)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG))
    await freeze_after_progress(client, ["a"])
    with pytest.raises(ControlError, match="the probe failed"):
        await client.update_weights(1, checkpoint, mode="interrupt", probe=probe(7))
    await client.update_weights(2, checkpoint, mode="interrupt", probe=probe(2))
    await client.resume()
    result = await client.result("a", timeout=30)
    assert 1 not in versions(result.rollouts[0])
    audit(result, seed=1, experts=8)


async def test_a_worker_with_another_model_refuses_to_join(client, fleet):
    await fleet.start(model="first")
    with pytest.raises(StartupError, match=r"serves simulated:first.*this worker has simulated:second"):
        await fleet.start(model="second")


async def test_a_job_waits_for_its_min_version_and_blocks_no_other(client, fleet, checkpoint):
    await fleet.start()
    waiting = await client.submit(
        [Job(prompt=[1], sampling=SHORT, min_version=2 + at % 200, priority=-1) for at in range(400)]
    )
    assert await served_version(client) == 0
    assert "version above 0" in (await client.status()).obstacle
    await client.update_weights(101, checkpoint)
    await until_status(client, lambda status: (status.done, status.queued) == (201, 200))
    await client.update_weights(201, checkpoint)
    assert {versions(result.rollouts[0])[0] for result in await waiting.results(30)} == {101, 201}


async def test_version_bounds_end_jobs_visibly_and_keep_their_rollouts(client, fleet, checkpoint):
    await fleet.start(**SLOW)
    bounds = {"capped": {"max_version": 1}, "strict": {"max_staleness": 1}, "patient": {"max_staleness": 2}, "free": {}}
    batch = await client.submit([Job(id=id, prompt=[1], sampling=LONG, **bound) for id, bound in bounds.items()])
    for version in (1, 2):
        await freeze_after_progress(client, batch.ids)
        await client.update_weights(version, checkpoint, mode="interrupt")
    late = await client.submit(
        [Job(prompt=[1], sampling=SHORT, **bound) for bound in ({"max_version": 1}, {"max_staleness": 0})]
    )
    await client.resume()
    capped, strict, patient, free = await batch.results(30)
    assert [(r.status, r.error.code) for r in (capped, strict)] == [("expired", "max_version"), ("expired", "stale")]
    assert [(versions(r.rollouts[0]), r.rollouts[0].finish_reason) for r in (capped, strict)] == [([0, 1], "abort")] * 2
    assert [(r.status, versions(r.rollouts[0])) for r in (patient, free)] == [("done", [0, 1, 2])] * 2
    for result in (capped, strict, patient, free):
        audit(result, seed=1, experts=8)
    assert [(r.status, len(r.rollouts)) for r in await late.results(30)] == [("expired", 0), ("done", 1)]


async def test_staleness_is_checked_at_the_finish_of_a_draining_job(client, fleet, checkpoint):
    await fleet.start(**SLOW)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG, max_staleness=0, meta="kept"))
    await until_job(client, "a", lambda job: job.tokens > 0)
    await client.update_weights(1, checkpoint)
    result = await client.result("a", timeout=30)
    assert (result.status, result.error.code, result.meta) == ("expired", "stale", "kept")
    assert result.rollouts[0].finish_reason == "length"


async def test_a_rollback_holds_a_running_job_whose_min_version_it_breaks(client, fleet, checkpoint):
    await fleet.start(**SLOW)
    await client.update_weights(2, checkpoint)
    await client.submit(Job(id="a", prompt=[1], sampling=LONG, min_version=2))
    await freeze_after_progress(client, ["a"])
    await client.update_weights(1, checkpoint, mode="interrupt", rollback=True)
    await client.resume()
    assert await served_version(client) == 1
    await client.update_weights(3, checkpoint, mode="interrupt")
    assert versions((await client.result("a", timeout=30)).rollouts[0]) == [2, 3]


async def test_publishing_a_model_prunes_only_what_no_worker_needs(client, fleet, tmp_path):
    class Model:
        fails = False

        def save_pretrained(self, folder):
            shutil.copy(CHECKPOINT / "config.json", folder)
            if self.fails:
                raise OSError("the disk is full")

    def saved():
        return sorted(path.name.partition("-")[0] for path in (tmp_path / "shelf").iterdir())

    (tmp_path / "shelf" / "unrelated").mkdir(parents=True)
    await fleet.start()
    sleeper, model = await fleet.start(), Model()
    assert await client.publish_model(model, tmp_path / "shelf", keep=1) == 1
    await client.sleep(worker=sleeper.id)
    for _ in range(3):
        await client.publish_model(model, tmp_path / "shelf", keep=1)
    assert saved() == ["unrelated", "v1", "v4"]
    model.fails = True
    with pytest.raises(OSError, match="disk is full"):
        await client.publish_model(model, tmp_path / "shelf")
    assert (saved(), await served_version(client)) == (["unrelated", "v1", "v4"], 4)


async def test_an_update_that_is_overtaken_says_so(client, checkpoint):
    first = asyncio.create_task(client.update_weights(1, checkpoint))
    await until_status(client, lambda status: status.version == 1)
    await client.update_weights(2, checkpoint, wait=False)
    with pytest.raises(ControlError, match="was replaced"):
        await first


async def test_a_drain_waits_for_a_group_that_is_still_entering_the_engine(client, fleet, checkpoint):
    engine = gated("start")
    worker = await fleet.start(engine, sim_step_ms=1)
    await client.submit(Job(id="a", prompt=[1], sampling=Sampling(max_tokens=100, seed=1), n=2))
    await engine.arrived.wait()
    await client.update_weights(1, checkpoint, wait=False)
    await until(lambda: worker._fetcher._ready)
    engine.gate.set()
    assert [versions(rollout) for rollout in (await client.result("a", timeout=30)).rollouts] == [[0], [0]]


async def test_a_worker_that_sleeps_alone_does_not_keep_a_refused_version_in_force(client, fleet, tmp_path):
    await fleet.start()
    await client.sleep(worker=(await fleet.start()).id)
    with pytest.raises(ControlError, match="stays at version 0"):
        await client.update_weights(1, tmp_path / "nowhere", timeout=30)


async def test_a_refused_replacement_leaves_the_adapter_that_worked(client, fleet, checkpoint):
    await fleet.start()
    await client.load_adapter("a", 1, checkpoint)
    shutil.rmtree(checkpoint)
    with pytest.raises(ControlError, match="stays at version 1"):
        await client.load_adapter("a", 2, checkpoint)
    assert (await client.generate([[1]], SHORT, adapter="a", timeout=30))[0].adapter_version == 1


async def test_the_kv_cache_sleeps_on_until_the_new_weights_have_loaded(client, fleet, checkpoint):
    steps = []

    class Engine(SimEngine):
        async def load_weights(self, folder, weights):
            steps.append("load")
            await super().load_weights(folder, weights)

        async def wake(self, tag):
            steps.append(tag)
            await super().wake(tag)

        def check_weights(self, folder):
            # The worker takes its next step while this check of the files is still under way.
            assert woken.wait(30)

    woken = threading.Event()
    service = await fleet.start(Engine)
    await client.sleep(2)
    await client.update_weights(1, checkpoint, wake=True, wait=False)
    await until(lambda: service.status().state == "fetching")
    woken.set()
    await until(lambda: service.status().state == "serving")
    assert steps == ["weights", "load", "kv_cache"]


async def test_an_engine_that_cannot_load_its_starting_weights_again_is_restarted(client, fleet, checkpoint):
    class Engine(SimEngine):
        async def load_weights(self, folder, weights):
            await super().load_weights(folder, weights)
            raise HalfLoaded("a layer took nothing")

    await fleet.start(Engine)
    with pytest.raises(ControlError, match="a layer took nothing"):
        await client.update_weights(1, checkpoint)
    (result,) = await client.generate([[1]], Sampling(max_tokens=4, seed=1), timeout=30)
    assert versions(result.rollouts[0]) == [0]
    audit(result, seed=1)


@pytest.mark.parametrize("quantised", [False, True])
async def test_a_probe_allows_a_quantised_engine_more(client, fleet, checkpoint, quantised):
    class Engine(SimEngine):
        async def score(self, tokens):
            self.info = dataclasses.replace(self.info, quantization="fp8" if quantised else None)
            return np.full(len(tokens) - 1, -1.31, np.float32)

    await fleet.start(Engine)
    with contextlib.nullcontext() if quantised else pytest.raises(ControlError, match="the probe failed"):
        await client.update_weights(1, checkpoint, probe=Probe(token_ids=[[1, 2]], logprobs=[[-1.0]]))
    assert (await client.status()).version == int(quantised)


@pytest.mark.parametrize("code", [NEEDS_MERGING, None])
@pytest.mark.parametrize("has_checksum", [False, True])
async def test_a_trainer_learns_whether_merging_would_help_an_adapter(
    client, fleet, checkpoint, tmp_path, code, has_checksum
):
    class Engine(SimEngine):
        def check_adapter(self, folder):
            refusal = Refused("it does not fit")
            refusal.code = code
            raise refusal

    class Model:
        def save_pretrained(self, folder):
            shutil.copytree(checkpoint, folder, dirs_exist_ok=True)

    await fleet.start(Engine)
    with pytest.raises(ControlError, match=r"it does not fit$") as caught:
        if has_checksum:
            await client.publish_model(Model(), tmp_path / "published", adapter="a")
        else:
            await client.load_adapter("a", 1, checkpoint)
    assert caught.value.code == code


async def test_all_tries_of_a_fetch_together_end_at_the_load_timeout(client, fleet, tmp_path):
    await fleet.start(fetch_patience=600, load_timeout=2)
    with pytest.raises(ControlError, match="fetching it took longer than --load-timeout"):
        await client.update_weights(1, tmp_path / "missing", timeout=30)


async def test_a_worker_notices_soon_that_a_long_fault_is_mended(client, fleet, checkpoint, monkeypatch):
    monkeypatch.setattr(fetcher, "_LEAST_REST_SECONDS", 0.05)
    is_mended = False

    class Engine(SimEngine):
        def check_weights(self, folder):
            if not is_mended:
                raise Refused("the disk is away")

    await fleet.start()
    unlucky = await fleet.start(Engine)
    await client.update_weights(1, checkpoint)
    await until(lambda: unlucky.status().refused)
    since = unlucky._fetcher._failing_since
    since.update({id: at - 3600 for id, at in since.items()})
    tries = set()
    await until(lambda: tries.update(unlucky._fetcher._tasks.values()) or len(tries) > 2)
    is_mended = True
    await until(lambda: unlucky.status().version == 1)
