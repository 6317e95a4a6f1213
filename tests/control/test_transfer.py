"""Direct transfer over gloo to simulated workers, where members can be lost cheaply."""

import dataclasses
import signal

import pytest
import torch

from rollq import ControlError, Sampling
from rollq_worker.engines.sim.engine import SimEngine
from tests.support.audit import versions
from tests.support.models import make_model
from tests.support.servers import free_port
from tests.support.updates import freeze_a_trainer
from tests.support.waiting import until, until_status

pytestmark = pytest.mark.slow

OPTIONS = {"host": "127.0.0.1", "bucket_bytes": 4096, "timeout": 120}
TENSORS = {f"layer{index}": torch.ones(1000, dtype=torch.bfloat16) for index in range(12)}


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.extra_models)])
async def test_a_member_that_dies_does_not_hang_the_rest(client, fleet, fate):
    doomed, other = await fleet.spawn(client, lease=4), await fleet.start()

    def tensors():
        for index, item in enumerate(TENSORS.items()):
            if index == 6:
                doomed.signal(fate)
            yield item

    reached = await client.send_weights(1, tensors(), **OPTIONS)
    assert (reached.workers, reached.vanished) == ([other.id], [doomed.id])
    (result,) = await client.generate([[1]], Sampling(max_tokens=2), timeout=30)
    assert versions(result.rollouts[0]) == [1]
    doomed.signal(signal.SIGKILL)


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
    await until_status(client, lambda status: [(w.state, w.version) for w in status.workers] == [("serving", 2)] * 3)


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
