"""Direct transfer over TCP to simulated workers, where members can be lost cheaply."""

import asyncio
import dataclasses
import math
import signal
import time

import pytest
import torch

from rollq import ControlError, ControlTimeout, Job, Sampling
from rollq.weights import sending
from rollq_worker.control import transfers
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.audit import versions
from tests.support.models import make_model
from tests.support.servers import free_port
from tests.support.updates import freeze_a_trainer
from tests.support.waiting import until, until_status

pytestmark = pytest.mark.slow

OPTIONS = {"host": "127.0.0.1", "bucket_bytes": 4096, "timeout": 120}
TENSORS = {f"layer{index}": torch.ones(1000, dtype=torch.bfloat16) for index in range(12)}


class Watched(SimEngine):
    """It notes the trainer's calls, and waits in each `update` until `may_answer` is set."""

    def __init__(self, settings):
        super().__init__(settings)
        self.calls, self.may_answer = [], asyncio.Event()
        self.may_answer.set()

    async def follow_trainer(self, name, info, **options):
        self.calls.append((name, info))
        answer = await super().follow_trainer(name, info, **options)
        if name == "update":
            await self.may_answer.wait()
        return answer

    def buckets(self):
        return [info["index"] for name, info in self.calls if name == "update"]


def serving(version, count):
    return lambda status: [(w.state, w.version) for w in status.workers] == [("serving", version)] * count


@pytest.mark.parametrize("fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.extra_models)])
async def test_a_member_that_dies_costs_the_rest_one_bucket_again(client, fleet, fate):
    doomed, other = await fleet.spawn(client, lease=4), await fleet.start(Watched)

    def tensors():
        for index, item in enumerate(TENSORS.items()):
            if index == 6:
                doomed.signal(fate)
            yield item

    reached = await client.send_weights(1, tensors(), **OPTIONS)
    assert (reached.workers, reached.vanished) == ([other.id], [doomed.id])
    buckets = other.host.engine.buckets()
    assert sorted(set(buckets)) == list(range(6)) and len(buckets) <= 7
    assert other.status().last_update.bytes == sum(tensor.nbytes for tensor in TENSORS.values())
    (result,) = await client.generate([[1]], Sampling(max_tokens=2), timeout=30)
    assert versions(result.rollouts[0]) == [1]
    doomed.signal(signal.SIGKILL)


@pytest.mark.parametrize("cause", ["draining", "receiving"])
async def test_a_slow_worker_is_left_out_and_is_in_the_next_transfer(client, fleet, monkeypatch, cause):
    slow = await fleet.start(Watched, sim_step_ms=20)
    if cause == "draining":
        batch = await client.submit(Job(prompt=[1], sampling=Sampling(max_tokens=100_000, ignore_eos=True)))
        await until_status(client, lambda status: status.running)
    else:
        slow.host.engine.may_answer.clear()
    sound = [await fleet.start(), await fleet.start()]
    # The second transfer knows that the worker is slow.
    for version, grace in ((1, 0.5), (2, math.inf)):
        monkeypatch.setattr(sending, "GRACE_SECONDS", grace)
        reached = await client.send_weights(version, iter(TENSORS.items()), **OPTIONS | {"timeout": 1e6})
        assert (sorted(reached.workers), reached.lagging) == (sorted(worker.id for worker in sound), [slow.id])
        await until_status(client, lambda s: any(w.lag and w.state != "receiving" for w in s.workers))
    if cause == "draining":
        assert slow.status().state == "draining"
        await client.cancel(batch.ids)
    slow.host.engine.may_answer.set()
    await until(lambda: "too slow" in (slow.status().detail or ""))
    await client.send_weights(3, TENSORS, **OPTIONS)
    await until_status(client, serving(3, 3))


async def test_a_pinned_worker_is_in_no_transfer(client, fleet):
    workers = [await fleet.start(Watched), await fleet.start(Watched)]
    async with client.pin(workers=1) as pinned:
        (reached,) = (await client.send_weights(1, TENSORS, **OPTIONS)).workers
        (result,) = await pinned.generate([[1]], Sampling(max_tokens=2), timeout=30)
        assert versions(result.rollouts[0]) == [0] and result.worker != reached
        assert [worker.id for worker in workers if worker.host.engine.calls] == [reached]


async def test_the_trainers_port_gives_nothing_to_a_caller_without_the_secret(client, fleet):
    port, callers = free_port(), []

    class Preceded(SimEngine):
        async def follow_trainer(self, name, info, **options):
            for said in (b"", b"x", bytes(32)) if name == "join" else ():
                callers.append(await asyncio.open_connection("127.0.0.1", port))
                callers[-1][1].write(said)
            return await super().follow_trainer(name, info, **options)

    worker = await fleet.start(Preceded)
    assert (await client.send_weights(1, TENSORS, port=port, **OPTIONS)).workers == [worker.id]
    assert [await reader.read() for reader, _ in callers] == [b""] * 3
    for _, writer in callers:
        writer.close()


async def test_a_worker_that_cannot_reach_the_trainer_names_the_remedy(client, fleet):
    class Elsewhere(SimEngine):
        async def follow_trainer(self, name, info, **options):
            return await super().follow_trainer(name, info | {"port": closed} if name == "join" else info, **options)

    closed = free_port()
    await fleet.start(Elsewhere)
    with pytest.raises(ControlError, match=r"cannot reach the trainer .* another `host`"):
        await client.send_weights(1, TENSORS, **OPTIONS)
    await until_status(client, serving(0, 1))


async def test_a_group_that_keeps_failing_is_tried_twice(client, fleet):
    class Cut(Watched):
        async def follow_trainer(self, name, info, **options):
            if name == "update":
                self._trainer.destroy()
            return await super().follow_trainer(name, info, **options)

    worker = await fleet.start(Cut)
    with pytest.raises(ControlError, match="do not get through"):
        await client.send_weights(1, TENSORS, **OPTIONS)
    assert [name for name, _ in worker.host.engine.calls].count("join") == 2
    await until_status(client, serving(0, 1))


async def test_a_timeout_that_the_control_record_cannot_hold_is_refused(client, fleet):
    await fleet.start(Watched)
    with pytest.raises(ValueError, match="timeout"):
        await client.send_weights(1, TENSORS, **OPTIONS | {"timeout": float("inf")})
    assert (await client.status()).version == 0


async def test_a_transfer_that_outlasts_its_timeout_lets_the_workers_go(client, fleet):
    worker = await fleet.start(Watched)
    worker.host.engine.may_answer.clear()
    with pytest.raises(ControlTimeout, match="not sent within 1 s"):
        await client.send_weights(1, TENSORS, **OPTIONS | {"timeout": 1})
    await until_status(client, lambda status: status.version == 0 and serving(0, 1)(status))


async def test_workers_outwait_a_slow_trainer_but_not_a_killed_one(client, fleet, checkpoint, monkeypatch):
    def slowly():
        for index, item in enumerate(TENSORS.items()):
            time.sleep(5 if index == 6 else 0)
            yield item

    monkeypatch.setattr(transfers, "SILENCE_SECONDS", 4)
    await fleet.start()
    await client.send_weights(1, slowly(), checkpoint=checkpoint, **OPTIONS)
    assert (await client.status()).workers[0].last_update.bytes == 24_000
    (await freeze_a_trainer(fleet, "dense", 2)).kill()
    status = await until_status(client, lambda status: status.version == 1 and serving(1, 1)(status))
    assert "the trainer went silent" in status.refusal


async def test_a_worker_that_missed_a_transfer_waits_for_the_next_or_loads_the_checkpoint(client, fleet, checkpoint):
    with pytest.raises(ControlError, match="no worker is ready"):
        await client.send_weights(1, TENSORS, **OPTIONS)
    member = await fleet.start()
    await client.send_weights(1, TENSORS, **OPTIONS)
    late = await fleet.start()
    await until(lambda: late.status().state == "needs_weights")
    results = await client.generate([[1]] * 20, Sampling(max_tokens=2), timeout=30)
    assert {result.worker for result in results} == {member.id}
    assert len((await client.send_weights(2, TENSORS, checkpoint=checkpoint, **OPTIONS)).workers) == 2
    await fleet.start()
    await until_status(client, serving(2, 3))


async def test_sent_weights_do_not_come_back_from_a_deep_sleep_until_they_are_sent_again(client, fleet):
    await fleet.start()
    await client.send_weights(1, TENSORS, **OPTIONS)
    await client.sleep(2)
    with pytest.raises(ControlError, match="sent directly and has no checkpoint"):
        await client.wake()
    await client.sleep(2)
    await client.send_weights(2, TENSORS, wake=True, **OPTIONS)
    await until_status(client, lambda status: (status.workers[0].state, status.workers[0].version) == ("serving", 2))


async def test_a_version_that_a_worker_missed_can_be_sent_again_from_the_port_of_a_refused_call(client, fleet):
    options = OPTIONS | {"port": free_port()}
    await fleet.start()
    await client.send_weights(1, TENSORS, **options)
    with pytest.raises(ControlError, match="not above") as refused:
        await client.send_weights(1, TENSORS, **options)
    late = await fleet.start()
    await until_status(client, lambda status: any("send it again" in (w.detail or "") for w in status.workers))
    assert late.id in (await client.send_weights(1, TENSORS, **options)).workers and refused.traceback
    assert [entry.fate for entry in (await client.status()).publications] == ["in_force", "replaced", "replaced"]


@pytest.mark.parametrize("newer", ["checkpoint", pytest.param("transfer", marks=pytest.mark.extra_models)])
async def test_a_newer_update_wins_over_a_trainer_that_froze_in_its_transfer(client, fleet, checkpoint, newer):
    await fleet.spawn(client)
    trainer = await freeze_a_trainer(fleet, "dense", 1)
    try:
        if newer == "checkpoint":
            await client.update_weights(2, checkpoint, timeout=10)
        else:
            await client.send_weights(2, TENSORS, **OPTIONS | {"timeout": 20})
    finally:
        trainer.kill()
    assert versions((await client.generate([[1]], Sampling(max_tokens=2), timeout=30))[0].rollouts[0]) == [2]


@pytest.mark.parametrize("as_state_dict", [False, True])
async def test_float32_master_weights_go_once_each_and_in_the_served_dtype(client, fleet, as_state_dict):
    class InHalfPrecision(SimEngine):
        def __init__(self, settings):
            super().__init__(settings)
            self.info = dataclasses.replace(self.info, dtype="bfloat16")

    worker, model = await fleet.start(InHalfPrecision), make_model("dense", 0)
    await client.send_weights(1, model.state_dict() if as_state_dict else model, **OPTIONS)
    assert worker.status().last_update.bytes == sum(p.numel() * (2 if p.ndim > 1 else 4) for p in model.parameters())
